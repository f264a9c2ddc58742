"""A row's logits depend on its own sequence alone: not on chunks, threads, neighbours or stale memory."""

import itertools

import numpy as np
import pytest
from backends.probe import FORMATS, HEADS, KV_TYPES, probe_ids, probe_model
from backends.running import (
    EVERY_HEIGHT,
    assert_same_bits,
    feed,
    fill,
    logits_of,
    random_ids,
    scattered_table,
)

from fleetwing.backends.step import BLOCK_TOKENS, NO_BLOCK, SampleRequest, Step
from fleetwing.ir.ops import Heads


def last_logits_of_one_step(runner, ids, count=32):
    table = list(range(-(-len(ids) // BLOCK_TOKENS)))
    runner.store.allocate([len(table)] * len(runner.store.groups))
    samples = [SampleRequest(row) for row in range(len(ids) - count, len(ids))]
    return runner.logits(Step(ids, [0, len(ids)], [len(ids)], [[table]] * len(runner.store.groups), samples))


def assert_same_however_run(target, model, ids, **options):
    at_once = last_logits_of_one_step(target.open(model, max_step_tokens=len(ids), **options), ids)
    if target.is_interpreted:  # It has time for the last tokens alone, in each kind of tile.
        runner, table = target.open(model, **options), scattered_table(len(ids))
        runner.store.allocate([len(table)] * len(runner.store.groups))
        fill(runner, ids[:-32], table)
        assert_same_bits(feed(runner, ids, table, [1, 24, 7], start=len(ids) - 32), at_once)
        return
    expected = logits_of(target.open(model, threads=1, **options), ids)
    for threads, sizes in ((2, [1]), (3, EVERY_HEIGHT), (5, EVERY_HEIGHT[::-1])):
        assert_same_bits(logits_of(target.open(model, threads=threads, **options), ids, sizes), expected)
    assert_same_bits(at_once, expected[-32:])


@pytest.mark.interpreted({"format": "int4", "kv_type": "int8"})
@pytest.mark.parametrize("kv_type", KV_TYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_any_chunks_and_threads(probe, each_target, format, kv_type):
    ids, options = probe_ids(each_target.sized(300, 36)), {"quantization": FORMATS[format][1]}
    assert_same_however_run(each_target, probe(format), ids, kv_dtype=kv_type, **options)


@pytest.mark.interpreted({"kv_type": "fp16", "sink_tokens": 5})
@pytest.mark.parametrize("kv_type", KV_TYPES)
@pytest.mark.parametrize(("windows", "sink_tokens"), [([None, 257], 0), ([40, 700], 5), ([300, 600], 290)])
def test_contexts_of_several_spans(tmp_path, each_target, kv_type, windows, sink_tokens):
    model = probe_model(tmp_path, "f16", [Heads(3, 1, 16), Heads(2, 2, 32)], windows, sink_tokens)
    assert_same_however_run(each_target, model, probe_ids(each_target.sized(1100, 295)), kv_dtype=kv_type)


@pytest.mark.interpreted({"format": "bf16"})
@pytest.mark.parametrize(("format", "kv_type"), [("bf16", "fp16"), ("int8", "int4"), ("int4", "int8")])
def test_neighbours_in_a_step_change_nothing(probe, each_target, format, kv_type):
    model, rng = probe(format), np.random.default_rng(0)
    runner = each_target.open(model, quantization=FORMATS[format][1], kv_dtype=kv_type)
    lengths = each_target.sized((1, 31, 33, 290, 530), (1, 2, 18))
    prompts = [random_ids(model, length, seed=length) for length in lengths]
    alone = [logits_of(runner, ids) for ids in prompts]

    runner.store.allocate([100, 100])
    tables, done = rng.permutation(100).reshape(5, 20).tolist(), [0] * 5
    while running := [s for s in rng.permutation(len(prompts)) if done[s] < len(prompts[s])]:
        pieces = [prompts[s][done[s] : done[s] + rng.choice([1, 1, 2, 7, 45])] for s in running]
        offsets = [0, *itertools.accumulate(map(len, pieces))]
        for s, piece in zip(running, pieces, strict=True):
            done[s] += len(piece)
        step = Step(
            list(itertools.chain(*pieces)),
            offsets,
            [done[s] for s in running],
            [[tables[s] for s in running]] * 2,
            [SampleRequest(end - 1) for end in offsets[1:]],
        )
        assert_same_bits(runner.logits(step), np.stack([alone[s][done[s] - 1] for s in running]))


@pytest.mark.interpreted({"kv_type": "int4"})
@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_what_a_block_held_before_is_never_seen(probe, each_target, kv_type):
    runner, table = each_target.open(probe(), kv_dtype=kv_type), [0, 1, 2, 3]
    ids = probe_ids(each_target.sized(110, 3))
    expected = logits_of(runner, ids)
    runner.store.allocate([4, 4])
    for index, group in enumerate(runner.store.groups):
        runner.store.import_blocks(index, table, np.full((4, group.block_bytes), 0xFF, np.uint8))  # all NaN
    assert_same_bits(feed(runner, ids, table, EVERY_HEIGHT), expected)


def test_blocks_behind_the_window_may_be_gone(tmp_path, each_target):
    heads = each_target.sized(HEADS, [Heads(1, 1, 16)])
    runner = each_target.open(probe_model(tmp_path, heads=heads, windows=[70], sink_tokens=3))
    ids = probe_ids(330)
    expected = last_logits_of_one_step(runner, ids, count=8)
    # Position 322 sees 0 to 2, and 256 onwards.
    assert_same_bits(feed(runner, ids, [0, *[NO_BLOCK] * 7, 8, 9, 10], [1, 7], start=322), expected)
