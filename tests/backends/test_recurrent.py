"""The recurrent ops in models traced by hand, at odd sizes: chunks, batches, snapshots and trees."""

import functools

import numpy as np
import pytest
from backends.encoded import VOCAB, WIDTH, traced_model
from backends.running import assert_same_bits, cpu_runner, logits_of, random_ids
from backends.test_op_options import attend, finish

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BLOCK_TOKENS, MOST_RECURRENT_NODES, SampleRequest, Snapshot, Step
from fleetwing.ir import ops
from fleetwing.ir.recurrent_ops import DeltaNet, Mamba2, ShortConv, StateHeads

STATES = 1  # the recurrent group


def convolve(model, name, x, width, taps, **fields):
    weight = model.tensor(f"{name}.taps", taps, width)
    return model.add(ShortConv(model.value(width), x, weight, taps, **fields))


def recur(model, kind, name, x, gates, start, heads, *others):
    vectors = [model.tensor(f"{name}.{each}", heads.values) for each in ("rates", "step_bias")]
    output = model.value(heads.values * heads.value_size)
    return model.add(kind(output, x, gates, start, heads, *vectors, *others))


def gated_norm(model, name, x, gate, start, group, **fields):
    weight = model.tensor(f"{name}.gain", x.width)
    return model.add(ops.GatedNorm(model.value(x.width), x, gate, start, weight, group, 1e-5, **fields))


def start(model):
    return attend(model, model.embed("embed", VOCAB, WIDTH, scale=6.0), "0", ops.Heads(1, 1, 16))


def short_conv(model):
    """The first has two parts on a CPU, and the second may write over its input."""
    x = start(model)
    h = convolve(model, "1", model.linear(x, {"1.in": 3 * 528}), 528, 3, gated=True)
    h = convolve(model, "2", h, 528, 2, activation="silu", bias=model.tensor("2.bias", 528))
    return finish(model, model.linear(h, {"1.out": WIDTH}, residual=x))


def delta_net(model, tiled=False):
    x, heads = start(model), StateHeads(4, 2, 32, 48, tiled)
    projected = model.linear(x, {"1.qkv": 320, "1.z": 192})
    h = convolve(model, "1", projected, 320, 4, activation="silu")
    h = recur(model, DeltaNet, "1", h, model.linear(x, {"1.a": 4, "1.b": 4}), 0, heads)
    h = gated_norm(model, "1", h, projected, 320, 48)
    return finish(model, model.linear(h, {"1.out": WIDTH}, residual=x))


def tiled_delta_net(model):
    return delta_net(model, tiled=True)


def mamba2(model):
    x, heads = start(model), StateHeads(6, 2, 48, 16)
    projected = model.linear(x, {"1.in": 96 + 288 + 6})
    h = convolve(model, "1", projected, 288, 4, start=96, activation="silu", bias=model.tensor("1.bias", 288))
    h = recur(model, Mamba2, "1", h, projected, 384, heads, model.tensor("1.skip", 6), (0.7, 2.0))
    h = gated_norm(model, "1", h, projected, 0, 48, gates_first=True)
    return finish(model, model.linear(h, {"1.out": WIDTH}, residual=x))


def other_experts(model):
    """Experts without gates, chosen by sigmoids, and a shared one that one column gates."""
    x = model.norm(start(model), "1.norm", 1e-5)
    shared = model.linear(x, {"shared": WIDTH}, activation="relu2")
    y = model.add(ops.Gate(model.value(WIDTH), shared, model.linear(x, {"shared_gate": 1}), "sigmoid"))
    for name, renormalizes, bias in ("1", True, model.tensor("choice", 5)), ("2", False, None):
        ups = tuple(model.tensor(f"{name}.{n}.up.weight", 24, WIDTH) for n in range(5))
        downs = tuple(model.tensor(f"{name}.{n}.down.weight", WIDTH, 24) for n in range(5))
        scores = model.linear(x, {f"{name}.router": 5})
        fields = {"residual": y, "gated": False, "sigmoid": True, "choice_bias": bias}
        y = model.add(
            ops.Experts(model.value(WIDTH), x, scores, 2, 24, ups, downs, "relu2", renormalizes, **fields)
        )
    return finish(model, y)


@pytest.fixture(scope="module")
def traced(tmp_path_factory):
    return functools.cache(lambda forward: traced_model(tmp_path_factory.mktemp("traced"), forward))


def run(runner, *sequences, **fields):
    """Each sequence is its tokens, its length after them, and the number of both of its blocks."""
    step = Step([], [0], [], [[], []], **fields)
    for tokens, length, block in sequences:
        step.token_ids += tokens
        step.query_offsets.append(len(step.token_ids))
        step.context_lengths.append(length)
        for tables in step.block_tables:
            tables.append([block])
    step.samples = [SampleRequest(row) for row in range(len(step.token_ids))]
    return runner.logits(step)


@pytest.mark.parametrize("forward", [short_conv, delta_net, tiled_delta_net, mamba2, other_experts])
def test_it_matches_the_reference_with_the_same_bits_in_any_chunks(target, traced, forward):
    model = traced(forward)
    ids, runner = random_ids(model, target.sized(70, 20)), target.open(model, kv_dtype="fp16")
    whole = logits_of(runner, ids)
    np.testing.assert_allclose(whole, logits_of(ReferenceRunner(model), ids), atol=0.01)
    assert_same_bits(logits_of(runner, ids, [1, 17, 2]), whole)


@pytest.mark.parametrize("forward", [short_conv, delta_net, mamba2])
def test_every_instruction_set_matches_the_reference(instruction_set, traced, forward):
    model = traced(forward)
    ids = random_ids(model, 40)
    whole = logits_of(cpu_runner(model, kv_dtype="fp16", threads=3), ids)
    np.testing.assert_allclose(whole, logits_of(ReferenceRunner(model), ids), atol=0.01)
    assert_same_bits(logits_of(cpu_runner(model, kv_dtype="fp16", threads=1), ids, [1, 17, 2]), whole)


@pytest.mark.parametrize("forward", [short_conv, delta_net, mamba2])
def test_a_sequence_goes_on_from_a_snapshot_or_a_copy_beside_others(target, traced, forward):
    model = traced(forward)
    runner, ids = target.open(model), random_ids(model, 9)
    expected, store = logits_of(runner, ids), runner.store
    store.allocate([5, 5])
    run(runner, ([3, 1], 2, 3))  # A new sequence does not start from what its block held.
    first = run(runner, ([5], 1, 4), (ids[:7], 7, 3), snapshots=[[], [Snapshot(2, 0), Snapshot(7, 1)]])
    assert_same_bits(first[1:], expected[:7])
    store.copy_block(STATES, 1, 2, BLOCK_TOKENS)
    store.import_blocks(STATES, [4], store.export_blocks(STATES, [0]))
    for block in (2, 4):
        store.copy_block(0, 3, block, 7)
    later = run(runner, (ids[2:], 9, 4), (ids[7:8], 8, 2), (ids[7:], 9, 3))
    assert_same_bits(later, np.concatenate([expected[2:], expected[7:8], expected[7:]]))


@pytest.mark.parametrize("forward", [short_conv, delta_net, mamba2])
def test_a_tree_leaves_the_state_alone_and_its_accepted_path_is_replayed(target, traced, forward):
    model, trunk = traced(forward), [7, 8, 9]
    runner, tree, tokens = target.open(model), [-1, -1, 0, 0, 1, 3, 2], [11, 12, 13, 14, 15, 16, 17]
    paths = [[0, 3, 5], [1, 4], [0, 2, 6]]
    expected = [logits_of(runner, [*trunk, *(tokens[node] for node in path), 20, 21]) for path in paths]
    runner.store.allocate([3, 3])
    sequences = ([4, 5], 2, 2), ([*trunk, *tokens], 10, 1), ([*trunk, 12, 15], 5, 0)
    logits = run(runner, *sequences, trees=[[], tree, [-1, 0]])
    for path, along in zip(paths, expected, strict=True):
        assert_same_bits(logits[np.add(path, 5)], along[3:-2])
    run(runner, ([6], 3, 2))  # A step with no tree may come between.
    runner.store.move_slots(0, [1], [(6, 4), (8, 5)])
    runner.store.replay(STATES, 1, paths[0])
    runner.store.replay(STATES, 0, [0])
    after = run(runner, ([20, 21], 8, 1), ([15, 20], 6, 0))
    assert_same_bits(after, np.concatenate([expected[0][-2:], expected[1][4:6]]))


@pytest.mark.parametrize(
    ("fault", "why"),
    [
        ({"trees": [[-1, 0, 1], []]}, "within one step"),
        ({"snapshots": [[Snapshot(2, 2)], []]}, "snapshot"),
        ({"snapshots": [[Snapshot(4, 2)], []], "trees": [[-1], []]}, "snapshot"),
        ({"snapshots": [[Snapshot(3, 3)], []]}, "out of range"),
        ({"snapshots": [[Snapshot(3, 1)], []]}, "one block"),
        ({"snapshots": [[]]}, "snapshots"),
    ],
)
def test_a_malformed_step_is_refused(target, traced, fault, why):
    runner = target.open(traced(mamba2))
    runner.store.allocate([3, 3])
    with pytest.raises(ValueError, match=why):
        run(runner, ([1, 2], 4, 0), ([3], 1, 1), **fault)


def test_trees_with_too_many_nodes_are_refused(target, traced):
    runner, nodes = target.open(traced(mamba2)), MOST_RECURRENT_NODES + 1
    runner.store.allocate([3, 1])
    with pytest.raises(ValueError, match="too many nodes"):
        runner.step(
            Step([1] * (nodes + 1), [0, nodes + 1], [nodes + 1], [[[0, 1, 2]], [[0]]], trees=[[-1] * nodes])
        )
