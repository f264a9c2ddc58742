"""Divides the rows of a step among the programs of the attention kernel.

A tile is some consecutive rows of one sequence: the first, how many, the sequence, the first span to read and
the one to stop at, where a tree starts, and where in the step's tail the slots of its row's path lie.
"""

from collections.abc import Sequence

from fleetwing.backends.cuda.kernels import attention
from fleetwing.backends.sizes import ceil_div, power_of_two
from fleetwing.ir.ops import Attention
from fleetwing.ir.program import Graph

SPAN: int = attention.SPAN.value
NEVER: int = attention.NEVER.value
TILE_FIELDS: int = attention.TILE_FIELDS.value
MOST_PIECES = 2048  # that a step leaves for `merge`; one row takes a piece for each span of its context

_NARROW_LANES, _WIDE_LANES = 16, 64
_MOST_SUMS = 64 * 256  # lanes times channels, beyond which a program would run out of registers
_FEW_ROWS = 16


class AttentionTiling:
    """The sizes of a graph's two kinds of tile.

    Narrow tiles are for few rows, and several programs share each one's context. A wide tile has one program.
    But all layers use the same tiles, so one with more or larger heads than the others may take a tile's
    lanes in several slices, with a program for each.
    """

    def __init__(self, graph: Graph, avoids_warp_groups: bool) -> None:
        ops = [op for op in graph.ops_of(Attention) if op.heads.query]
        sharing = [op.heads.query // op.heads.kv for op in ops] or [1]
        self._most_lanes = _WIDE_LANES // 2 if avoids_warp_groups else _WIDE_LANES
        self.narrow_rows = max(1, _NARROW_LANES // max(sharing))
        self.wide_rows = max(1, self._most_lanes // min(sharing))
        # The most positions that a row of a narrow tile sees, besides its sinks.
        self.longest_reach = max(((op.window or NEVER) + _FEW_ROWS * op.looks_ahead for op in ops), default=0)

    def slices(self, op: Attention, narrow: bool) -> tuple[int, int]:
        """How many slices a tile has for one KV head, and the lanes of each."""
        lanes = (self.narrow_rows if narrow else self.wide_rows) * op.heads.query // op.heads.kv
        each = min(power_of_two(lanes), self._most_lanes, _MOST_SUMS // power_of_two(op.heads.size))
        return ceil_div(lanes, each), max(each, _NARROW_LANES)


class AttentionTiles:
    """The tiles of one step. Paths are added to `tail`, and a tile has their place within it."""

    def __init__(self, tiling: AttentionTiling, tail: list[int]) -> None:
        self.narrow: list[int] = []
        self.wide: list[int] = []
        self.positions: list[int] = []
        self.firsts: list[int] = []  # each row's first piece, or -1 in a wide tile
        self.has_paths = False
        self._tiling, self._tail = tiling, tail
        self._pieces = 0

    def add(self, sequence: int, rows: int, context: int, tree: Sequence[int]) -> None:
        # A tree's first nodes are ordinary tokens for as long as they form a chain.
        chain = next((node for node, parent in enumerate(tree) if parent != node - 1), len(tree))
        branching = min(len(tree) - chain, rows)
        if rows > branching:
            self._add_chain(sequence, rows - branching, context - branching)
        if branching:
            self._add_branches(sequence, branching, context, tree)

    def _add_chain(self, sequence: int, rows: int, end: int) -> None:
        first = len(self.positions)
        self.positions += range(end - rows, end)
        narrow = self._reserve(rows, end, wanted=rows <= _FEW_ROWS)
        self._cover(narrow, sequence, first, rows, NEVER)

    def _add_branches(self, sequence: int, rows: int, context: int, tree: Sequence[int]) -> None:
        """Rows share the spans before the tree. Each reads the rest alone, with its ancestors in order."""
        start, first, self.has_paths = context - len(tree), len(self.positions), True
        paths: list[list[int]] = []
        for slot, parent in enumerate(tree, start):
            paths.append([*paths[parent], slot] if parent >= 0 else [slot])
        narrow = self._reserve(rows, context, wanted=True)
        shared = start // SPAN if narrow else 0
        if shared:
            self._cover(narrow, sequence, first, rows, shared)
        tiles = self.narrow if narrow else self.wide
        for row, path in enumerate(paths[-rows:], first):
            self.positions.append(start + len(path) - 1)
            tiles += row, 1, sequence, shared, NEVER, start, len(self._tail), 0
            self._tail += path

    def _reserve(self, rows: int, context: int, wanted: bool) -> bool:
        # One more for the sinks, and one since a window need not start where a span does.
        each = ceil_div(min(context, self._tiling.longest_reach), SPAN) + 2
        if not wanted or self._pieces + rows * each > MOST_PIECES:
            self.firsts += [-1] * rows
            return False
        self.firsts += range(self._pieces, self._pieces + rows * each, each)
        self._pieces += rows * each
        return True

    def _cover(self, narrow: bool, sequence: int, first: int, rows: int, span_limit: int) -> None:
        tiles = self.narrow if narrow else self.wide
        size = self._tiling.narrow_rows if narrow else self._tiling.wide_rows
        for row in range(first, first + rows, size):
            tiles += row, min(size, first + rows - row), sequence, 0, span_limit, NEVER, 0, 0
