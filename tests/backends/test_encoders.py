"""Encoders, overlays and sources mean on every back end what they do in the reference."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from backends.encoded import adapter_for, encoder_decoder, encoder_input, logits_after, traced_model, vision
from backends.running import EVERY_HEIGHT, assert_same_bits, cpu_runner, random_ids

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import OverlayRows, SampleRequest, Step


@pytest.fixture(scope="module", params=[vision, encoder_decoder])
def model(request, tmp_path_factory):
    return traced_model(tmp_path_factory.mktemp("encoded"), request.param)


@pytest.mark.interpreted({"rows": 6, "adapted": True})
@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("rows", [1, 6, 70, 290])
def test_results_match_the_reference(model, each_target, rows, adapted):
    given, ids, results = encoder_input(model, rows), random_ids(model, each_target.sized(50, 18)), []
    for runner in (each_target.open(model, kv_dtype="fp16"), ReferenceRunner(model)):
        slot = runner.load_adapter(adapter_for(model)) if adapted else -1
        encoded = runner.encode(given, slot)
        results.append((encoded, logits_after(runner, model, encoded, ids, adapter=slot)))
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=0.005 * expected.std())


@pytest.mark.interpreted()
@pytest.mark.parametrize(("quantization", "kv_type"), [("none", "int8"), ("int8", "int8"), ("none", "fp8")])
def test_threads_and_chunks_change_no_bit(model, target, quantization, kv_type):
    given, ids, results = encoder_input(model, 270), random_ids(model, 60), []
    for threads, sizes in ((1, (32,)), (3, EVERY_HEIGHT)):
        runner = target.open(model, quantization=quantization, threads=threads, kv_dtype=kv_type)
        results.append(logits_after(runner, model, runner.encode(given), ids, sizes))
    assert_same_bits(*results)


def test_an_input_beyond_the_kept_buffers_gives_the_same_bits(model, monkeypatch):
    given, results = encoder_input(model, 40), []
    for kept in (2048, 8):
        monkeypatch.setattr("fleetwing.backends.cpu.runner._KEPT_ROWS", kept)
        runner = cpu_runner(model)
        slot = runner.load_adapter(adapter_for(model))
        results.append(runner.encode(given, slot))
        assert not np.allclose(results[-1], runner.encode(given))
    assert_same_bits(*results)


def test_a_small_run_a_large_one_and_steps_can_go_on_at_once(model, monkeypatch):
    monkeypatch.setattr("fleetwing.backends.cpu.runner._KEPT_ROWS", 64)
    runner, adapter = cpu_runner(model), adapter_for(model)
    slot, ids = runner.load_adapter(adapter), random_ids(model, 20)
    inputs = [encoder_input(model, rows) for rows in (40, 270)]
    alone = [runner.encode(each, slot) for each in inputs]
    logits = logits_after(runner, model, alone[0], ids)
    with ThreadPoolExecutor(2) as threads:
        runs = [threads.submit(lambda x: [runner.encode(x, slot) for _ in range(10)], x) for x in inputs]
        for _ in range(10):
            runner.unload_adapter(runner.load_adapter(adapter))
            assert_same_bits(logits_after(runner, model, alone[0], ids), logits)
    for run, expected in zip(runs, alone, strict=True):
        assert_same_bits(np.stack(run.result()), np.stack([expected] * 10))


def test_sources_and_answers_share_a_step(tmp_path, target):
    model = traced_model(tmp_path, encoder_decoder)
    runner, ids = target.open(model), random_ids(model, 3)
    short, long = (runner.encode(encoder_input(model, rows)) for rows in (5, 9))
    alone = [logits_after(runner, model, encoded, ids) for encoded in (short, long)]
    runner.store.allocate([3])
    # The first and last sequences run whole, and the one between has only a part of its source.
    rows = np.array([*range(5), *range(8, 21)], np.int32)
    step = Step(
        [0] * 5 + ids + [0] * 13 + ids,
        [0, 8, 12, 24],
        [8, 4, 12],
        [[[0], [1], [2]]],
        [SampleRequest(row) for row in (5, 6, 7, 21, 22, 23)],
        overlay=OverlayRows(rows, np.concatenate([short, long[:4], long])),
        source_lengths=[5, 9, 9],
    )
    assert_same_bits(runner.logits(step), np.concatenate(alone))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"overlay": OverlayRows(np.array([2], np.int32), np.zeros((1, 144), np.float32))}, "out of range"),
        ({"overlay": OverlayRows(np.array([0], np.int32), np.zeros((1, 72), np.float32))}, "too narrow"),
        ({"overlay": OverlayRows(np.array([0], np.int32), np.zeros((0, 144), np.float32))}, "needs values"),
        ({"shifts": np.zeros((1, 3), np.int32)}, "needs its shifts"),
        ({"source_lengths": [1]}, "before the rows"),
    ],
)
def test_a_back_end_checks_what_it_is_given(tmp_path, target, fields, message):
    runner = target.open(traced_model(tmp_path, vision))
    runner.store.allocate([1, 1])
    with pytest.raises(ValueError, match=message):
        runner.step(Step([1, 2], [0, 2], [2], [[[0]]] * 2, **fields))
    with pytest.raises(ValueError, match="segments must cover"):
        runner.encode(replace(encoder_input(runner, 4), segments=[0, 9]))
