"""A row's logits depend on its own sequence alone: not on chunks, threads, neighbours or stale memory."""

import itertools

import numpy as np
import pytest
from backends.probe import FORMATS, HEADS, KV_TYPES, probe_ids, probe_model
from backends.running import (
    EVERY_HEIGHT,
    assert_same_bits,
    cpu_runner,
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


def last_logits_together(runner, parts):
    """Each part is a sequence's new tokens, the context that they reach, and its block table."""
    pieces, contexts, tables = map(list, zip(*parts, strict=True))
    offsets = [0, *itertools.accumulate(map(len, pieces))]
    samples, groups = [SampleRequest(end - 1) for end in offsets[1:]], len(runner.store.groups)
    return runner.logits(Step(list(itertools.chain(*pieces)), offsets, contexts, [tables] * groups, samples))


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
@pytest.mark.parametrize(
    ("format", "kv_type"), [("bf16", "fp16"), ("int8", "int4"), ("int5", "int16"), ("int4", "int8")]
)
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
        for s, piece in zip(running, pieces, strict=True):
            done[s] += len(piece)
        parts = [(piece, done[s], tables[s]) for s, piece in zip(running, pieces, strict=True)]
        assert_same_bits(
            last_logits_together(runner, parts), np.stack([alone[s][done[s] - 1] for s in running])
        )


@pytest.mark.parametrize("kv_type", ["fp16", "int16", "int4"])
@pytest.mark.parametrize(("windows", "sink_tokens"), [([None, 500], 0), ([300, 600], 5)])
def test_one_pass_over_shared_blocks_changes_nothing(
    tmp_path, instruction_set, kv_type, windows, sink_tokens
):
    """Sequences branch off two texts at different blocks, so that a span has none, some or all of them."""
    model = probe_model(tmp_path, "f16", [Heads(6, 2, 16), Heads(2, 2, 40)], windows, sink_tokens)
    runner, rng = cpu_runner(model, kv_dtype=kv_type), np.random.default_rng(0)
    texts = [random_ids(model, 800, seed) for seed in (0, 1)]
    branches = [(text, blocks) for text in (0, 1) for blocks in (0, 8, 15, 16, 16, 24, 24, 25, 25, 25, 25)]
    runner.store.allocate([50 + 3 * len(branches)] * 2)
    for text, ids in enumerate(texts):
        fill(runner, ids, list(range(25 * text, 25 * text + 25)))

    parts, alone = [], []
    for index in rng.permutation(len(branches)).tolist():
        (text, blocks), new = branches[index], int(rng.choice([1, 1, 1, 2, 5]))
        ids = texts[text][: blocks * BLOCK_TOKENS] + random_ids(model, new + index, seed=index)
        table = [*range(25 * text, 25 * text + blocks), *range(50 + 3 * index, 53 + 3 * index)]
        alone.append(feed(runner, ids, table, start=blocks * BLOCK_TOKENS)[-1])
        parts.append((ids[-new:], len(ids), table))
    assert_same_bits(last_logits_together(runner, parts), np.stack(alone))


def test_more_long_contexts_than_have_room_for_their_partial_sums(tmp_path):
    model = probe_model(tmp_path, "f16", [Heads(16, 1, 256)], [None], 0)
    runner, ids = cpu_runner(model), probe_ids(1024)
    runner.store.allocate([64])
    fill(runner, ids, list(range(32)))
    tables = [[*range(32), own] for own in range(32, 64)]
    alone = [feed(runner, [*ids, 1, 2, table[-1]], table, start=1024)[-1] for table in tables]
    parts = [([1, 2, table[-1]], 1027, table) for table in tables]
    assert_same_bits(last_logits_together(runner, parts), np.stack(alone))


@pytest.mark.interpreted({"kv_type": "int4"}, {"kv_type": "fp8"})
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
