"""Recurrent states under padding, recorded graphs, gathered replays and transfers, and what they take."""

import gc
import math

import numpy as np
import pytest
from backends.encoded import VOCAB, WIDTH, traced_model
from backends.running import assert_same_bits, logits_of
from backends.test_op_options import finish
from backends.test_recurrent import convolve, recur
from support.interpreter import MEMORY

from fleetwing import ConfigError
from fleetwing.backends.cuda.store import PinnedBlocks
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BODY, SampleRequest, Snapshot, Step
from fleetwing.ir.recurrent_ops import DeltaNet, StateHeads

BLOCKS = 8


def without_attention(model):
    x = model.embed("embed", VOCAB, WIDTH, scale=6.0)
    h = convolve(model, "1", model.linear(x, {"1.qkv": 64}), 64, 3, activation="silu")
    h = recur(model, DeltaNet, "1", h, model.linear(x, {"1.gates": 4}), 0, StateHeads(2, 1, 16, 16))
    return finish(model, model.linear(h, {"1.out": WIDTH}))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return traced_model(tmp_path_factory.mktemp("traced"), without_attention)


def opened(target, model, **options):
    """Every block has a state of its own, which a stray write would change."""
    runner = target.open(model, **options)
    runner.store.allocate([BLOCKS])
    states = np.random.default_rng(0).normal(size=(BLOCKS, runner.store.groups[0].block_bytes // 4))
    runner.store.import_blocks(0, range(BLOCKS), states.astype(np.float32).view(np.uint8))
    return runner


def states_of(runner):
    return runner.store.export_blocks(0, range(BLOCKS))


def step_of(sequences, **fields):
    """`sequences` has the tokens for each block, which all follow 10 others."""
    step = Step([], [0], [], [[]], **fields)
    for block, tokens in sequences.items():
        step.token_ids += tokens
        step.query_offsets.append(len(step.token_ids))
        step.context_lengths.append(10 + len(tokens))
        step.block_tables[0].append([block])
    step.samples = [SampleRequest(row, logprobs=0) for row in range(len(step.token_ids))]
    return step


def test_a_graph_follows_each_steps_own_blocks_snapshots_and_trees(gpu, model):
    recorded, plain = opened(gpu, model), opened(gpu, model)
    rounds = [  # All have one padded shape: the sequences, their trees and snapshots, and a path to replay.
        ({0: [1, 2, 3], 1: [4], 2: [5], 3: [6]}, [[-1, -1], [], [], []], [[], [], [], []], (0, [1])),
        (
            {4: [1, 2], 2: [3, 4, 5, 6], 0: [7]},
            [[], [-1, 0, 0], []],
            [[Snapshot(11, 5)], [], []],
            (2, [0, 2]),
        ),
        ({6: [8, 9], 5: [1], 1: [2, 3]}, [[-1], [-1], []], [[], [], [Snapshot(12, 7)]], (5, [0])),
    ]
    for sequences, trees, snapshots, (block, path) in rounds:
        step, before = step_of(sequences, trees=trees, snapshots=snapshots), states_of(recorded)
        plain._passes[BODY]._launched.clear()
        assert recorded.step(step).result() == plain.step(step).result()
        for runner in recorded, plain:
            runner.store.replay(0, block, path)
        after = states_of(recorded)
        np.testing.assert_array_equal(after, states_of(plain))
        changed = set(np.flatnonzero((after != before).any(axis=1)))
        assert changed == {*sequences, *(each.block for own in snapshots for each in own)}
    assert len(recorded._passes[BODY]._recordings) == 2 and not plain._passes[BODY]._recordings


def test_the_warm_up_records_decoding_and_touches_no_state(gpu, model, monkeypatch):
    runner, plain = opened(gpu, model), opened(gpu, model)
    monkeypatch.setattr("fleetwing.backends.cuda.runner.WARM_BATCHES", (2,))
    monkeypatch.setattr("fleetwing.backends.cuda.runner.WARM_PROMPTS", (16,))
    runner._passes[BODY].warm_up()
    np.testing.assert_array_equal(states_of(runner), states_of(plain))
    runner.device.launch = None  # so that only a graph can work
    assert_same_bits(runner.logits(step_of({3: [1], 1: [2]})), plain.logits(step_of({3: [1], 1: [2]})))


@pytest.mark.parametrize("hasty", [False, True])
def test_replays_copies_and_transfers_take_effect_in_the_order_of_the_calls(gpu, model, hasty):
    gpu.properties["hasty_transfers"] = hasty
    plain, runner = opened(gpu, model), opened(gpu, model, max_step_tokens=8)
    plain.step(step_of({0: [1, 2, 3], 1: [4]}, snapshots=[[Snapshot(11, 2), Snapshot(12, 3)], []]))
    plain.step(step_of({4: [5]}))
    expected, store = states_of(plain), runner.store

    runner.step(step_of({0: [1, 9, 2, 3], 1: [4], 6: [7]}, trees=[[-1, -1, 1], [-1], [-1]]))
    between = step_of({4: [5]})
    between.samples *= 9  # The buffers are outgrown, but the trees must stay.
    runner.step(between)
    store.copy_block(0, 0, 2, 1)  # A state is copied whole.
    store.replay(0, 0, [1])
    store.copy_block(0, 0, 3, 1)
    store.replay(0, 0, [2])
    store.replay(0, 1, [0])
    store.replay(0, 6, [0])
    store.import_blocks(0, [6], expected[6:7])
    np.testing.assert_array_equal(states_of(runner), expected)


def test_a_replay_of_what_was_not_kept_is_refused(gpu, model):
    runner = opened(gpu, model)
    runner.step(step_of({0: [1, 2], 1: [3]}, trees=[[-1], []]))
    for block, path, why in (0, [1], "out of range"), (0, [-1], "out of range"), (1, [0], "no tree"):
        with pytest.raises(ValueError, match=why):
            runner.store.replay(0, block, path)
    runner.store.allocate([1])
    with pytest.raises(ValueError, match="no tree"):
        runner.store.replay(0, 0, [0])


def test_a_step_far_below_the_rounding_of_one_still_decays_the_state(gpu, tmp_path):
    model = traced_model(tmp_path, without_attention)
    for name, value in ("1.step_bias", -18), ("1.rates", math.exp(17)):
        model.checkpoint.derive(name, (2,), [name], np.full(2, value, np.float32).__getitem__)
    ours, expected = (logits_of(runner, range(8)) for runner in (gpu.open(model), ReferenceRunner(model)))
    np.testing.assert_allclose(ours, expected, atol=0.01)


def test_the_scratch_is_counted_and_states_that_do_not_fit_are_named(stand_in, model):
    gc.collect()
    before, runner = MEMORY.in_use(), stand_in.open(model)
    taken = MEMORY.in_use() - before - runner._passes[BODY]._ring.words.nbytes
    assert runner.weight_bytes + runner.scratch_bytes == pytest.approx(taken, abs=4096)
    with pytest.raises(ConfigError, match="kv_cache_states"):
        runner.store.allocate([1 << 20])
    runner.store.allocate([1])
    assert runner.step(step_of({0: [1]})).result()


def test_large_states_are_pinned_a_few_at_a_time(stand_in, model, monkeypatch):
    monkeypatch.setattr("fleetwing.backends.cuda.store._AMPLE_SLAB_BYTES", 4096)
    device = stand_in.open(model).device
    cells = PinnedBlocks(device, 2048)
    before, held = device._host.in_use(), cells.take()
    assert device._host.in_use() - before == 4 * held.nbytes
