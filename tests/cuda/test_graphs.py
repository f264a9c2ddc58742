"""Padded steps, recorded graphs and placeholders give what plain launches give."""

from dataclasses import replace

import numpy as np
import pytest
from backends.encoded import adapter_for

from fleetwing.backends.base import NO_ADAPTER, NOTHING_ALLOWED, Draw, Edits, Step
from fleetwing.backends.reference import ReferenceBackend
from fleetwing.sources.adapters import Adapter, LowRank


def opened(target, model, **options):
    backend = target.open(model, **options)
    backend.allocate_kv([6])
    return backend


def decoding(tokens, position, **fields):
    """A token for each sequence, which has the block of its own number."""
    count = len(tokens)
    draws = [Draw(row, logprobs=0) for row in range(count)]
    tables = [[[block] for block in range(count)]]
    return Step(list(tokens), list(range(count + 1)), [position + 1] * count, tables, draws, **fields)


def assert_as_the_reference(backend, model, steps):
    reference = ReferenceBackend(model)
    reference.allocate_kv([6])
    for step in steps:
        drawn, expected = (each.step(step).result() for each in (backend, reference))
        assert [each.token for each in drawn] == [each.token for each in expected]
        np.testing.assert_allclose([each.logprob for each in drawn], [e.logprob for e in expected], atol=0.01)


def test_one_graph_serves_every_step_of_its_bucket(stand_in, small):
    backend = opened(stand_in, small)
    steps = [decoding(tokens, at) for at, tokens in enumerate([(1, 2, 3, 4), (5, 6, 7, 8), (9, 10, 11)])]
    assert_as_the_reference(backend, small, steps[:2])
    before = backend.export_blocks(0, [3, 4, 5])
    assert backend.step(steps[2]).result() and backend.device.cuda.replays == 2
    np.testing.assert_array_equal(backend.export_blocks(0, [3, 4, 5]), before)  # Padding writes nothing.


def test_replays_equal_plain_launches(card, small):
    recorded, plain = opened(card, small), opened(card, small)
    trees = [[-1, -1, 0], [-1, 0, 0], [-1, -1]]
    steps = [decoding(tokens, at) for at, tokens in enumerate([(1, 2, 3, 4), (5, 6, 7), (9, 10, 11)])]
    for tree in trees:
        rows = len(tree) + 1
        draws = [Draw(row, temperature=1, uniform=0.3, logprobs=1) for row in range(rows)]
        steps.append(Step(list(range(rows)), [0, rows], [3 + rows], [[[0]]], draws, trees=[tree]))
    for step in steps:
        plain._body._launched.clear()
        assert recorded.step(step).result() == plain.step(step).result()
    assert len(recorded._body._recordings) == 2 and not plain._body._recordings


def test_the_warm_up_records_decoding_and_touches_no_block(card, small, monkeypatch):
    monkeypatch.setattr("fleetwing.backends.cuda.stage.WARM_BATCHES", (1, 2))
    monkeypatch.setattr("fleetwing.backends.cuda.stage.WARM_PROMPTS", (16, 64))
    backend = opened(card, small, max_step_tokens=40)
    assert not backend.export_blocks(0, range(6)).any()
    backend.device.launch = None  # so that only a replay can work
    assert_as_the_reference(backend, small, [decoding((1, 2), 0), decoding((3,), 1)])


def test_a_change_of_adapters_leaves_no_stale_graph(card, small):
    backend, reference = opened(card, small), ReferenceBackend(small)
    reference.allocate_kv([6])
    wide = adapter_for(small)
    layer = "model.layers.0.mlp.up_proj"
    narrow = Adapter({layer: LowRank(*(3 * factor for factor in wide.layers[layer]))}, b"")

    def check(slot, reference_slot):
        expected = reference.logits(decoding((1, 2), 0, adapters=[reference_slot, NO_ADAPTER]))
        for _ in range(2):
            logits = backend.logits(decoding((1, 2), 0, adapters=[slot, NO_ADAPTER]))
            np.testing.assert_allclose(logits, expected, atol=0.02)
        assert any(shape.adapted for shape in backend._body._recordings)

    check(backend.load_adapter(narrow), reference.load_adapter(narrow))
    step = decoding((1, 2), 0, adapters=[0, NO_ADAPTER])
    expected, running = backend.step(step).result(), backend.step(step)
    backend.unload_adapter(0)
    assert running.result() == expected
    check(backend.load_adapter(wide), reference.load_adapter(wide))
    with pytest.raises(ValueError, match="no such adapter"):
        backend.step(decoding((1,), 0, adapters=[1]))


def test_a_failed_capture_is_one_warning_and_plain_launches(stand_in, small, caplog):
    backend = opened(stand_in, small)
    backend.device.cuda.refuses_captures = True
    assert_as_the_reference(backend, small, [decoding((at,), at) for at in range(3)])
    assert caplog.text.count("Cannot capture a CUDA graph") == 1 and not backend.device.cuda.replays


def test_graphs_follow_buffers_that_are_outgrown(card, small):
    backend, step = opened(card, small, max_step_tokens=2), decoding((1,), 0)
    expected = [backend.step(step).result() for _ in range(2)][-1]
    everything = Edits(allowed=np.full(70_000, -1, np.int32))
    many = [Draw(0, logprobs=0)] * 70  # more than the step has rows, and than the head takes at once
    for draws in ([Draw(0, logprobs=0, edits=everything)], step.draws, many, step.draws):
        assert backend.step(replace(step, draws=draws)).result() == expected * len(draws)


def test_placeholders_stand_for_tokens_that_are_not_known_yet(card, small):
    backend, plain = opened(card, small), opened(card, small)
    first = decoding((1, 2, 3), 0)
    first.draws[1] = Draw(1, edits=Edits(allowed=np.zeros(1, np.int32)))
    one, failed, three = (drawn.token for drawn in plain.step(first).result())
    second = plain.step(decoding((three, 0, one), 1)).result()
    third = plain.step(decoding((second[0].token, second[0].token, 7), 2)).result()

    # One more is outstanding than the engine ever has.
    handles = [backend.step(step) for step in (first, decoding((-3, -2, -1), 1), decoding((-1, -1, 7), 2))]
    assert handles[0].result()[1].token == failed == NOTHING_ALLOWED
    assert [handle.result() for handle in handles[1:]] == [second, third]
    assert handles[2].device_seconds > 0
    with pytest.raises(ValueError, match="token id"):
        backend.step(decoding((-4,), 3))


def test_a_step_waits_for_nothing_and_takes_one_copy_each_way(stand_in, small):
    backend = opened(stand_in, small)
    for at in range(2):
        backend.step(decoding((1,), at)).result()
    copies, copy = [], backend.device.copy
    backend.device.copy = lambda *tensors: copies.append(copy(*tensors))
    handles = [backend.step(decoding((-1,), at)) for at in (2, 3)]
    assert len(copies) == 4 and not handles[0].started.query()
    handles[0].result()
    assert not handles[1].started.query()


def test_contexts_beyond_the_room_for_pieces_give_the_same_bits(card, small, monkeypatch):
    backend = opened(card, small)
    step = Step([1, 2, 3, 4], [0, 1, 4], [1, 3], [[[0], [1]]], [Draw(0), Draw(3)], trees=[[], [-1, -1]])
    expected = backend.logits(step)
    monkeypatch.setattr("fleetwing.backends.cuda.tiles.MOST_PIECES", 3)
    np.testing.assert_array_equal(backend.logits(step), expected)


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_the_tiles_of_a_large_card_give_the_same_bits(stand_in, small, quantization):
    results = []
    for major, processors in ((8, 1), (9, 132)):
        stand_in.properties |= {"major": major, "multi_processor_count": processors}
        backend = opened(stand_in, small, quantization=quantization)
        prompt = Step(list(range(20)), [0, 20], [20], [[[0]]], [Draw(19)])
        results.append([backend.logits(step) for step in (prompt, decoding((1,), 20))])
    np.testing.assert_array_equal(*results)


def test_the_stand_in_notices_a_graph_that_outlives_its_memory(stand_in, small):
    backend = opened(stand_in, small)
    step = decoding((1,), 0, adapters=[backend.load_adapter(adapter_for(small))])
    for _ in range(2):
        backend.step(step).result()
    backend._body._forget = lambda shapes=None: None
    backend.load_adapter(adapter_for(small))
    with pytest.raises(AssertionError, match="freed"):
        backend.step(step).result()
