"""Divides the rows of a step among the programs of the recurrent kernels.

A chain is some rows that a state takes in, one after another. Its record has: where in the step's tail its
rows are listed; how many there are; how many of the first give no output; the block that the state comes
from, or NO_BLOCK for zeros; and the block that it ends in, if any. After the rows, the tail has for each the
block of its snapshot, if any.

A sequence's rows before its tree are one chain, its trunk. Each leaf of the tree is another, from the state
that the trunk left, and ends in no block. A replay is a chain over the inputs that were kept of the nodes.
"""

from collections.abc import Mapping, Sequence

from fleetwing.backends.cuda.kernels import recurrent
from fleetwing.backends.step import NO_BLOCK, Snapshot

CHAIN_FIELDS: int = recurrent.CHAIN_FIELDS.value


class StateChains:
    """The chains of one step, or of some replays. Their rows are added to `tail`."""

    def __init__(self, tail: list[int]) -> None:
        self.trunks: list[int] = []
        self.leaves: list[int] = []
        self.nodes: list[int] = []  # the rows whose inputs are kept
        self.trees: dict[int, range] = {}  # by a state's block: where its nodes are among those
        self._tail = tail

    def add(
        self, block: int, rows: range, context: int, tree: Sequence[int], snapshots: Sequence[Snapshot]
    ) -> None:
        before, trunk = context - len(rows), rows[: len(rows) - len(tree)]
        self.trunks += self._chain(trunk, 0, block if before else NO_BLOCK, block)
        for length, copy in snapshots:
            self._tail[length - before - 1 - len(trunk)] = copy
        if tree:
            self._add_leaves(block, rows[len(trunk) :], tree)

    def add_replays(self, paths: Mapping[int, Sequence[int]]) -> None:
        """`paths` has the kept nodes that each block is to take in."""
        for block, path in paths.items():
            self.trunks += self._chain(path, len(path), block, block)

    def _add_leaves(self, block: int, rows: range, tree: Sequence[int]) -> None:
        """Leaves share their first nodes. Only one gives the output of each."""
        self.trees[block] = range(len(self.nodes), len(self.nodes) + len(tree))
        self.nodes += rows
        paths: list[list[int]] = []
        for row, parent in zip(rows, tree, strict=True):
            paths.append([*paths[parent], row] if parent >= 0 else [row])
        given: set[int] = set()
        for path in reversed(paths):
            if path[-1] not in given:
                self.leaves += self._chain(path, len(given.intersection(path)), block, NO_BLOCK)
                given.update(path)

    def _chain(self, rows: Sequence[int], quiet: int, source: int, target: int) -> tuple[int, ...]:
        start = len(self._tail)
        self._tail += *rows, *[NO_BLOCK] * len(rows)
        return start, len(rows), quiet, source, target
