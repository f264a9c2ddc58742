"""A malformed step is an exception, never a stray access, and the back end works afterwards."""

import contextlib
import random
from dataclasses import replace

import pytest
from backends.probe import VOCAB, probe_model
from backends.running import assert_same_bits

from fleetwing.backends.step import NO_BLOCK, SampleRequest, Step
from fleetwing.ir.ops import Heads

GOOD = Step([5, 6, 7], [0, 2, 3], [2, 1], [[[0], [1]]] * 2, [SampleRequest(1), SampleRequest(2)])
LARGEST = 2**31 - 1


@pytest.fixture
def runner(probe, target, tmp_path):
    model = probe_model(tmp_path, heads=[Heads(1, 1, 16)] * 2) if target.is_interpreted else probe()
    runner = target.open(model, max_step_tokens=8)
    runner.store.allocate([4, 4])
    return runner


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        ({"token_ids": []}, "no tokens"),
        ({"token_ids": [5] * 9, "query_offsets": [0, 8, 9], "context_lengths": [8, 1]}, "too many"),
        ({"token_ids": [5, -1, 7]}, "token id"),  # also as a placeholder, since no sample comes before it
        ({"token_ids": [5, 6, LARGEST]}, "token id"),
        ({"query_offsets": []}, "offsets"),
        ({"query_offsets": [1, 2, 3]}, "offsets"),
        ({"query_offsets": [0, 2, 4]}, "offsets"),
        ({"query_offsets": [0, 0, 3]}, "offsets"),
        ({"query_offsets": [0, -LARGEST, 3]}, "offsets"),
        ({"context_lengths": [2]}, "offsets"),
        ({"context_lengths": [1, 1]}, "context length"),
        ({"context_lengths": [2, -1]}, "context length"),
        ({"context_lengths": [2, LARGEST]}, "context length"),
        ({"context_lengths": [33, 1]}, "shorter than its context"),
        ({"block_tables": [[[0], [1]]]}, "each group"),
        ({"block_tables": [[[0], [1]], [[0]]]}, "each sequence"),
        ({"block_tables": [[[0], [1]], [[0], [4]]]}, "block id"),
        ({"block_tables": [[[NO_BLOCK], [1]]] * 2}, "block id"),
        # The window has left the first block, but the sinks are still in it.
        (
            {"context_lengths": [128, 1], "block_tables": [[[0] * 4, [1]], [[NO_BLOCK, 0, 2, 3], [1]]]},
            "block id",
        ),
        ({"samples": [SampleRequest(3)]}, "row"),
        ({"samples": [SampleRequest(-1)]}, "row"),
        ({"samples": [SampleRequest(0, token=VOCAB)]}, "token"),
        ({"samples": [SampleRequest(0), SampleRequest(1)] * 50_000}, "too many samples"),
    ],
)
def test_a_malformed_step_is_refused(runner, target, fault, complaint):
    expected = None if target.is_interpreted else runner.logits(GOOD)  # The last test covers it there.
    runner.step(replace(GOOD, samples=[]))
    with pytest.raises(ValueError, match=complaint):
        runner.step(replace(GOOD, **fault)).result()
    if expected is not None:
        assert_same_bits(runner.logits(GOOD), expected)


def test_a_number_beyond_32_bits_is_not_cut_down(runner):
    with pytest.raises((TypeError, ValueError)):
        runner.step(replace(GOOD, token_ids=[5, 6, 2**32 + 7])).result()


def test_a_step_needs_its_pools(probe, target):
    with pytest.raises(ValueError, match="block id"):
        target.open(probe()).step(GOOD).result()


def test_a_step_may_sample_nothing(runner):
    assert runner.step(replace(GOOD, samples=[])).result() == []


def test_steps_with_random_faults_leave_the_back_end_sound(runner, target):
    expected, rng = runner.logits(GOOD), random.Random(0)

    def spoiled(value):
        if isinstance(value, list):
            return [spoiled(item) for item in value for _ in range(rng.choices([0, 1, 2], [1, 60, 1])[0])]
        return rng.choice([-LARGEST - 1, -1, 0, 1, 3, 32, 33, LARGEST]) if rng.random() < 0.1 else value

    accepted, tries = 0, target.sized(3000, 30)
    for _ in range(tries):
        fields = (GOOD.token_ids, GOOD.query_offsets, GOOD.context_lengths, GOOD.block_tables)
        with contextlib.suppress(ValueError):
            runner.step(Step(*map(spoiled, fields), [SampleRequest(row) for row in spoiled([1, 2])])).result()
            accepted += 1
    assert tries / 30 < accepted < tries * 29 / 30
    assert_same_bits(runner.logits(GOOD), expected)
