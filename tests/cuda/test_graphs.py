"""Padded steps, recorded graphs and placeholders give what plain launches give."""

from dataclasses import replace

import numpy as np
import pytest
from backends.encoded import adapter_for

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BODY, NO_ADAPTER, NOTHING_ALLOWED, LogitEdits, SampleRequest, Step
from fleetwing.sources.adapters import Adapter, LoRAFactors


def opened(target, model, **options):
    runner = target.open(model, **options)
    runner.store.allocate([6])
    return runner


def decoding(tokens, position, **fields):
    """A token for each sequence, which has the block of its own number."""
    count = len(tokens)
    samples = [SampleRequest(row, logprobs=0) for row in range(count)]
    tables = [[[block] for block in range(count)]]
    return Step(list(tokens), list(range(count + 1)), [position + 1] * count, tables, samples, **fields)


def assert_as_the_reference(runner, model, steps):
    reference = ReferenceRunner(model)
    reference.store.allocate([6])
    for step in steps:
        sampled, expected = (each.step(step).result() for each in (runner, reference))
        assert [each.token for each in sampled] == [each.token for each in expected]
        np.testing.assert_allclose(
            [each.logprob for each in sampled], [e.logprob for e in expected], atol=0.01
        )


def test_one_graph_serves_every_step_of_its_bucket(stand_in, small):
    runner = opened(stand_in, small)
    steps = [decoding(tokens, at) for at, tokens in enumerate([(1, 2, 3, 4), (5, 6, 7, 8), (9, 10, 11)])]
    assert_as_the_reference(runner, small, steps[:2])
    before = runner.store.export_blocks(0, [3, 4, 5])
    assert runner.step(steps[2]).result() and runner.device.cuda.replays == 2
    np.testing.assert_array_equal(runner.store.export_blocks(0, [3, 4, 5]), before)  # Padding writes nothing.


def test_replays_equal_plain_launches(gpu, small):
    recorded, plain = opened(gpu, small), opened(gpu, small)
    trees = [[-1, -1, 0], [-1, 0, 0], [-1, -1]]
    steps = [decoding(tokens, at) for at, tokens in enumerate([(1, 2, 3, 4), (5, 6, 7), (9, 10, 11)])]
    for tree in trees:
        rows = len(tree) + 1
        samples = [SampleRequest(row, temperature=1, uniform=0.3, logprobs=1) for row in range(rows)]
        steps.append(Step(list(range(rows)), [0, rows], [3 + rows], [[[0]]], samples, trees=[tree]))
    for step in steps:
        plain._passes[BODY]._launched.clear()
        assert recorded.step(step).result() == plain.step(step).result()
    assert len(recorded._passes[BODY]._recordings) == 2 and not plain._passes[BODY]._recordings


def test_the_warm_up_records_decoding_and_touches_no_block(gpu, small, monkeypatch):
    monkeypatch.setattr("fleetwing.backends.cuda.runner.WARM_BATCHES", (1, 2))
    monkeypatch.setattr("fleetwing.backends.cuda.runner.WARM_PROMPTS", (16, 64))
    runner = opened(gpu, small, max_step_tokens=40)
    assert not runner.store.export_blocks(0, range(6)).any()
    runner.device.launch = None  # so that only a replay can work
    assert_as_the_reference(runner, small, [decoding((1, 2), 0), decoding((3,), 1)])


def test_a_change_of_adapters_leaves_no_stale_graph(gpu, small):
    runner, reference = opened(gpu, small), ReferenceRunner(small)
    reference.store.allocate([6])
    wide = adapter_for(small)
    layer = "model.layers.0.mlp.up_proj"
    narrow = Adapter({layer: LoRAFactors(*(3 * factor for factor in wide.layers[layer]))}, b"")

    def check(slot, reference_slot):
        expected = reference.logits(decoding((1, 2), 0, adapters=[reference_slot, NO_ADAPTER]))
        for _ in range(2):
            logits = runner.logits(decoding((1, 2), 0, adapters=[slot, NO_ADAPTER]))
            np.testing.assert_allclose(logits, expected, atol=0.02)
        assert any(shape.adapted for shape in runner._passes[BODY]._recordings)

    check(runner.load_adapter(narrow), reference.load_adapter(narrow))
    step = decoding((1, 2), 0, adapters=[0, NO_ADAPTER])
    expected, running = runner.step(step).result(), runner.step(step)
    runner.unload_adapter(0)
    assert running.result() == expected
    check(runner.load_adapter(wide), reference.load_adapter(wide))
    with pytest.raises(ValueError, match="no such adapter"):
        runner.step(decoding((1,), 0, adapters=[1]))


def test_a_failed_capture_is_one_warning_and_plain_launches(stand_in, small, caplog):
    runner = opened(stand_in, small)
    runner.device.cuda.refuses_captures = True
    assert_as_the_reference(runner, small, [decoding((at,), at) for at in range(3)])
    assert caplog.text.count("Cannot capture a CUDA graph") == 1 and not runner.device.cuda.replays


def test_graphs_follow_buffers_that_are_outgrown(gpu, small):
    runner, step = opened(gpu, small, max_step_tokens=2), decoding((1,), 0)
    expected = [runner.step(step).result() for _ in range(2)][-1]
    everything = LogitEdits(allowed=np.full(70_000, -1, np.int32))
    many = [SampleRequest(0, logprobs=0)] * 70  # more than the step has rows, and than the head takes at once
    for samples in ([SampleRequest(0, logprobs=0, edits=everything)], step.samples, many, step.samples):
        assert runner.step(replace(step, samples=samples)).result() == expected * len(samples)


def test_placeholders_stand_for_tokens_that_are_not_known_yet(gpu, small):
    runner, plain = opened(gpu, small), opened(gpu, small)
    first = decoding((1, 2, 3), 0)
    first.samples[1] = SampleRequest(1, edits=LogitEdits(allowed=np.zeros(1, np.int32)))
    one, failed, three = (sampled.token for sampled in plain.step(first).result())
    second = plain.step(decoding((three, 0, one), 1)).result()
    third = plain.step(decoding((second[0].token, second[0].token, 7), 2)).result()

    # One more is outstanding than the engine ever has.
    handles = [runner.step(step) for step in (first, decoding((-3, -2, -1), 1), decoding((-1, -1, 7), 2))]
    assert handles[0].result()[1].token == failed == NOTHING_ALLOWED
    assert [handle.result() for handle in handles[1:]] == [second, third]
    assert handles[2].device_seconds > 0
    with pytest.raises(ValueError, match="token id"):
        runner.step(decoding((-4,), 3))


def test_a_step_waits_for_nothing_and_takes_one_copy_each_way(stand_in, small):
    runner = opened(stand_in, small)
    for at in range(2):
        runner.step(decoding((1,), at)).result()
    copies, copy = [], runner.device.copy
    runner.device.copy = lambda *tensors: copies.append(copy(*tensors))
    handles = [runner.step(decoding((-1,), at)) for at in (2, 3)]
    assert len(copies) == 4 and not handles[0].started.query()
    handles[0].result()
    assert not handles[1].started.query()


def test_contexts_beyond_the_room_for_pieces_give_the_same_bits(gpu, small, monkeypatch):
    runner = opened(gpu, small)
    step = Step(
        [1, 2, 3, 4],
        [0, 1, 4],
        [1, 3],
        [[[0], [1]]],
        [SampleRequest(0), SampleRequest(3)],
        trees=[[], [-1, -1]],
    )
    expected = runner.logits(step)
    monkeypatch.setattr("fleetwing.backends.cuda.tiles.MOST_PIECES", 3)
    np.testing.assert_array_equal(runner.logits(step), expected)


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_the_tiles_of_a_large_gpu_give_the_same_bits(stand_in, small, quantization):
    results = []
    for major, processors in ((8, 1), (9, 132)):
        stand_in.properties |= {"major": major, "multi_processor_count": processors}
        runner = opened(stand_in, small, quantization=quantization)
        prompt = Step(list(range(20)), [0, 20], [20], [[[0]]], [SampleRequest(19)])
        results.append([runner.logits(step) for step in (prompt, decoding((1,), 20))])
    np.testing.assert_array_equal(*results)


def test_the_stand_in_notices_a_graph_that_outlives_its_memory(stand_in, small):
    runner = opened(stand_in, small)
    step = decoding((1,), 0, adapters=[runner.load_adapter(adapter_for(small))])
    for _ in range(2):
        runner.step(step).result()
    runner._passes[BODY]._forget = lambda shapes=None: None
    runner.load_adapter(adapter_for(small))
    with pytest.raises(AssertionError, match="freed"):
        runner.step(step).result()
