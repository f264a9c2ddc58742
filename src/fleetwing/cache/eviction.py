"""Which free block goes next, and when a priority runs out."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush

from fleetwing.cache.block import Block

# Both heaps here delete lazily, and are rebuilt once stale entries outnumber live ones by this many.
_STALE_ALLOWANCE = 64


def _rank(block: Block) -> int:
    return block.worth.priority << 56 | block.released


class EvictionQueue:
    """The free stored blocks of one level. Leaves go first: the lowest priority, then the longest free.

    Only free children shield a parent, so while the queue has any block it has a leaf.
    A block's priority and release time must not change while it is queued.
    """

    def __init__(self) -> None:
        self._blocks: dict[bytes, Block] = {}
        self._children: dict[bytes, int] = {}
        self._leaves: dict[int, Block] = {}  # by rank
        self._heap: list[int] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, block: Block) -> None:
        self._blocks[block.hash] = block
        if block.hash not in self._children:
            self._add_leaf(block)
        if block.parent:
            self._children[block.parent] = self._children.get(block.parent, 0) + 1
            if parent := self._blocks.get(block.parent):
                self._leaves.pop(_rank(parent), None)

    def remove(self, block: Block) -> None:
        del self._blocks[block.hash]
        self._leaves.pop(_rank(block), None)
        if not block.parent:
            return
        if siblings := self._children.pop(block.parent) - 1:
            self._children[block.parent] = siblings
        elif parent := self._blocks.get(block.parent):
            self._add_leaf(parent)

    def pop(self) -> Block:
        while (block := self._leaves.get(heappop(self._heap))) is None:
            pass
        self.remove(block)
        return block

    def _add_leaf(self, block: Block) -> None:
        rank = _rank(block)
        self._leaves[rank] = block
        heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self._leaves) + _STALE_ALLOWANCE:
            self._heap = list(self._leaves)
            heapify(self._heap)


class Deadlines:
    """The free blocks whose priority lasts only for a time."""

    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}  # by release time, which is unique
        self._heap: list[tuple[float, int]] = []

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def add(self, block: Block, deadline: float) -> None:
        self._blocks[block.released] = block
        heappush(self._heap, (deadline, block.released))
        if len(self._heap) > 2 * len(self._blocks) + _STALE_ALLOWANCE:
            self._heap = [entry for entry in self._heap if entry[1] in self._blocks]
            heapify(self._heap)

    def discard(self, block: Block) -> None:
        self._blocks.pop(block.released, None)

    def pop_due(self, now: float) -> Iterator[Block]:
        while self._heap and self._heap[0][0] <= now:
            if block := self._blocks.pop(heappop(self._heap)[1], None):
                yield block
