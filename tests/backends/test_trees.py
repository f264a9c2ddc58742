"""A tree's node gets the logits of plain decoding along its path, and a path can be moved into line."""

import numpy as np
import pytest
from backends.probe import KV_TYPES, probe_ids, probe_model
from backends.running import assert_same_bits, feed, fill, random_ids, scattered_table

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import SampleRequest, Step
from fleetwing.ir.ops import Heads

NODES = 30
WINDOWS = [([None], 0), ([7, 40], 3), ([20, 300], 12)]


def random_tree(seed, nodes):
    rng = np.random.default_rng(seed)
    return [int(rng.integers(max(-1, node - 5), node)) if node > 2 else node - 1 for node in range(nodes)]


def path_to(tree, node):
    return [*path_to(tree, tree[node]), node] if node >= 0 else []


def run_tree(runner, table, start, tokens, tree, cuts):
    """Computes the nodes in one step for each cut, so that later ones find ancestors from earlier steps."""
    logits = []
    for begin, end in zip([0, *cuts], cuts, strict=False):
        samples = [SampleRequest(row) for row in range(end - begin)]
        tables = [[table]] * len(runner.store.groups)
        step = Step(tokens[begin:end], [0, end - begin], [start + end], tables, samples, trees=[tree[:end]])
        logits.append(runner.logits(step))
    return np.concatenate(logits)


def check_trees(runner, model, starts, assert_equal, nodes=NODES):
    table = scattered_table(max(starts) + NODES + 1)
    runner.store.allocate([len(table)] * len(runner.store.groups))
    prompt, tokens = probe_ids(max(starts)), random_ids(model, nodes)
    fill(runner, prompt, table)
    for start in sorted(starts, reverse=True):
        tree = random_tree(start, nodes)
        paths = [path_to(tree, node) for node in range(nodes)]
        lines = [prompt[:start] + [tokens[node] for node in path] for path in paths]
        plain = np.stack([feed(runner, line, table, start=start)[-1] for line in lines])
        following = feed(runner, [*lines[-1], 5], table, start=len(lines[-1]))
        for cuts in ([nodes], [*(cut for cut in (1, 4, 5, 17) if cut < nodes), nodes]):
            assert_equal(run_tree(runner, table, start, tokens, tree, cuts), plain)

        moves = [(start + node, start + depth) for depth, node in enumerate(paths[-1])]
        assert any(source != target for source, target in moves)
        for group in range(len(runner.store.groups)):
            runner.store.move_slots(group, table, moves)
        assert_equal(feed(runner, [*lines[-1], 5], table, start=len(lines[-1])), following)


@pytest.mark.interpreted({"kv_type": "int8", "sink_tokens": 12})
@pytest.mark.parametrize("kv_type", KV_TYPES)
@pytest.mark.parametrize(("windows", "sink_tokens"), WINDOWS)
def test_trees_are_exact(tmp_path, each_target, kv_type, windows, sink_tokens):
    heads = each_target.sized([Heads(5, 1, 48), Heads(2, 2, 32)], [Heads(2, 1, 16)])
    model = probe_model(tmp_path, "f16", heads, windows, sink_tokens)
    # Trees among the sinks, and across the edges of a block and of a span.
    starts, nodes = each_target.sized(([1, 9, 27, 250, 530], NODES), ([9, 258], 6))
    check_trees(each_target.open(model, kv_dtype=kv_type), model, starts, assert_same_bits, nodes)


@pytest.mark.parametrize(("windows", "sink_tokens"), WINDOWS)
def test_reference_trees(tmp_path, windows, sink_tokens):
    def assert_close(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max())

    model = probe_model(tmp_path, "f16", [Heads(5, 1, 48), Heads(2, 2, 32)], windows, sink_tokens)
    check_trees(ReferenceRunner(model), model, [1, 27], assert_close)


def test_bad_trees_and_moves_are_refused(probe, target):
    runner = target.open(probe())
    runner.store.allocate([1, 1])
    for trees, message in [
        ([[-1, 1]], "parent"),
        ([[-2]], "parent"),
        ([[-1] * 3], "longer"),
        ([[], []], "each"),
    ]:
        with pytest.raises(ValueError, match=message):
            runner.step(Step([1, 2], [0, 2], [2], [[[0]]] * 2, trees=trees))
    for table, move in [([0], (32, 0)), ([0], (0, -1)), ([1], (1, 0))]:
        with pytest.raises(ValueError, match="out of range"):
            runner.store.move_slots(0, table, [move])
