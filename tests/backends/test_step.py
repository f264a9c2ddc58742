"""A step slices, routes, copies and serializes itself."""

from dataclasses import fields, replace

import numpy as np

from fleetwing.backends.split.connection import pack, unpack
from fleetwing.backends.step import BODY, LogitEdits, OverlayRows, SampleRequest, SampleResult, Step


def full_step():
    """Two sequences, of three rows and of two, with something in every field."""
    return Step(
        token_ids=[10, 11, 12, 20, 21],
        query_offsets=[0, 3, 5],
        context_lengths=[3, 40],
        block_tables=[[[7], [8, 9]]],
        samples=[SampleRequest(2), SampleRequest(4, edits=LogitEdits(allowed=np.array([5], np.int32)))],
        adapters=[0, 1],
        trees=[[], [-1]],
        features=np.arange(5, dtype=np.float32)[:, None],
        overlay=OverlayRows(np.array([0, 1], np.int32), np.array([[0.5], [1.5]], np.float32)),
        shifts=np.arange(15, dtype=np.int32).reshape(5, 3),
        source_lengths=[2, 6],
        segments=[0, 5],
    )


def assert_equal(step, expected):
    for each in fields(Step):
        np.testing.assert_equal(getattr(step, each.name), getattr(expected, each.name), err_msg=each.name)


def test_taking_every_row_changes_nothing():
    assert all(getattr(full_step(), each.name) is not None for each in fields(Step))
    assert_equal(full_step().take([range(3), range(3, 5)]), full_step())


def test_some_rows_keep_what_is_theirs():
    part = full_step().take([range(1, 2), range(3, 3)])
    assert (part.token_ids, part.query_offsets, part.context_lengths) == ([11], [0, 1], [2])
    assert (part.block_tables, part.adapters, part.samples) == ([[[7]]], [0], [])
    assert (part.features.tolist(), part.shifts.tolist()) == ([[1]], [[3, 4, 5]])
    assert (part.overlay.rows.tolist(), part.overlay.values.tolist()) == ([0], [[1.5]])


def test_a_plain_step_goes_to_the_body_as_it_is():
    step = replace(full_step(), source_lengths=[])
    assert list(step.route()) == [BODY] and step.route()[BODY] is step


def test_a_sources_rows_go_first_and_read_the_encoders_output():
    (name, source), (_, body) = full_step().route().items()
    assert name == "source" and (source.token_ids, source.context_lengths) == ([10, 11], [2])
    assert source.features.tolist() == [[0.5], [1.5]]
    assert not (source.samples or source.trees or source.source_lengths or source.overlay)
    assert (body.token_ids, body.query_offsets, body.context_lengths) == ([12, 20, 21], [0, 1, 3], [3, 40])
    assert [sample.row for sample in body.samples] == [0, 2] and body.overlay is None


def test_a_copy_outlives_changes_to_the_step():
    step = full_step()
    copy = step.copy()
    for changed in (step.token_ids, step.block_tables[0][1], step.trees[1], step.overlay.values, step.shifts):
        changed[0] = 99
    step.samples[1].edits.allowed[0] = 0
    assert_equal(copy, full_step())


def test_placeholders_become_the_tokens_of_the_step_before():
    previous = [SampleResult(7, 0.0, []), SampleResult(-1, 0.0, [])]
    assert Step([-2, 5, -1], [0, 3], [3], []).resolved(previous).token_ids == [0, 5, 7]


def test_all_but_tokens_and_samples_crosses_the_wire():
    assert_equal(unpack(pack(full_step())), replace(full_step(), token_ids=[0] * 5, samples=[]))
