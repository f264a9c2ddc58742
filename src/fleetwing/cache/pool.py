"""The blocks of one cache group: who holds them, which are worth keeping, and at which level they are.

A block that is stored in the tree outlives its holders, and is evicted only when its room is needed: to the
secondary level, in host memory, if there is one. Storing, matching and evicting each take O(log n) time.
"""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BlocksLost, BlockStore
from fleetwing.cache.events import BlocksRemoved, BlockUpdated, EventStream
from fleetwing.cache.hashing import CELL_BYTES, HASH_BYTES, hash_key, shared_tokens

PRIMARY, SECONDARY = 0, 1
_RUN_LIMIT = 512
# Both heaps here delete lazily, and are rebuilt once stale entries outnumber live ones by this many.
_STALE_ALLOWANCE = 64


class RetentionPriority(NamedTuple):
    """How much a block is worth keeping. The lowest priority is evicted first."""

    priority: int
    seconds: float | None = None  # how long the priority lasts once the block is free


DEFAULT_PRIORITY = RetentionPriority(35)


@dataclass(slots=True, eq=False)
class KVBlock:
    """The record of one block. It is private until it is stored in the tree, and then never written."""

    block_id: int  # in the primary pool; meaningless at the secondary level
    holders: int = 1
    level: int = PRIMARY
    key: bytes = b""  # empty unless stored, and so is the hash
    hash: bytes = b""
    parent: bytes = b""  # the hash of a block that must outlive this one, if there is one
    retention: RetentionPriority = DEFAULT_PRIORITY
    released: int = 0  # when it last became free, on a counter
    data: NDArray[np.uint8] | None = None  # the exported contents, at the secondary level


class SortedKeys:
    """A sorted set, cut into short runs so that an insertion never shifts more than one of them."""

    def __init__(self) -> None:
        self._runs: list[list[bytes]] = [[]]  # only a lone run may be empty
        self._fences: list[bytes] = []  # run i holds the keys in (fence i - 1, fence i]

    def add(self, key: bytes) -> None:
        index = bisect_left(self._fences, key)
        run = self._runs[index]
        insort(run, key)
        if len(run) > _RUN_LIMIT:
            half = len(run) // 2
            self._runs[index : index + 1] = run[:half], run[half:]
            self._fences.insert(index, run[half - 1])

    def remove(self, key: bytes) -> None:
        index = bisect_left(self._fences, key)
        run = self._runs[index]
        del run[bisect_left(run, key)]
        if not run and self._fences:
            del self._runs[index]
            del self._fences[max(index - 1, 0)]

    def around(self, key: bytes) -> tuple[bytes, bytes]:
        """The last key below `key` and the first at or above it. Empty where there is none."""
        runs = self._runs
        index = bisect_left(self._fences, key)
        run = runs[index]
        at = bisect_left(run, key)
        below = run[at - 1] if at else runs[index - 1][-1] if index else b""
        above = run[at] if at < len(run) else runs[index + 1][0] if index + 1 < len(runs) else b""
        return below, above


class BlockTree:
    """The stored blocks of one group, found by hash or by the longest run of leading tokens.

    Blocks name their parents by hash, not by reference, so a window may leave gaps in a chain.
    """

    def __init__(self) -> None:
        self.by_hash: dict[bytes, KVBlock] = {}
        self._keys = SortedKeys()

    def add(self, block: KVBlock) -> None:
        self.by_hash[block.hash] = block
        self._keys.add(block.key)

    def remove(self, block: KVBlock) -> None:
        del self.by_hash[block.hash]
        self._keys.remove(block.key)
        block.key = block.hash = b""

    def longest_match(self, key: bytes, *, whole: bool = False) -> tuple[int, KVBlock | None]:
        """The sibling that shares most leading tokens with `key`, and how many.

        With `whole`, only a sibling counts whose tokens are all shared.
        """
        tokens, best = max((shared_tokens(key, other), other) for other in self._keys.around(key))
        if not whole:  # The best is always a neighbour in key order.
            return (tokens, self.by_hash[hash_key(best)]) if tokens else (0, None)
        for length in range(tokens, 0, -1):
            if block := self.by_hash.get(hash_key(key[: HASH_BYTES + length * CELL_BYTES])):
                return length, block
        return 0, None

    def relatives(self, key: bytes, *, whole: bool = False) -> tuple[KVBlock | None, KVBlock | None]:
        """A sibling that holds only a start of `key`'s tokens, and one that holds them all.

        With `whole`, the second must hold no more than those.
        """
        if whole:
            _, block = self.longest_match(key, whole=True)
            return (None, block) if block and block.key == key else (block, None)
        below, above = self._keys.around(key)
        return (
            self.by_hash[hash_key(below)] if below and key.startswith(below) else None,
            self.by_hash[hash_key(above)] if above.startswith(key) else None,
        )


def _rank(block: KVBlock) -> int:
    return block.retention.priority << 56 | block.released


class EvictionQueue:
    """The free stored blocks of one level. Leaves go first: the lowest priority, then the longest free.

    Only free children shield a parent, so while the queue has any block it has a leaf.
    A block's priority and release time must not change while it is queued.
    """

    def __init__(self) -> None:
        self._blocks: dict[bytes, KVBlock] = {}
        self._children: dict[bytes, int] = {}
        self._leaves: dict[int, KVBlock] = {}  # by rank
        self._heap: list[int] = []

    def __len__(self) -> int:
        return len(self._blocks)

    def add(self, block: KVBlock) -> None:
        self._blocks[block.hash] = block
        if block.hash not in self._children:
            self._add_leaf(block)
        if block.parent:
            self._children[block.parent] = self._children.get(block.parent, 0) + 1
            if parent := self._blocks.get(block.parent):
                self._leaves.pop(_rank(parent), None)

    def remove(self, block: KVBlock) -> None:
        del self._blocks[block.hash]
        self._leaves.pop(_rank(block), None)
        if not block.parent:
            return
        if siblings := self._children.pop(block.parent) - 1:
            self._children[block.parent] = siblings
        elif parent := self._blocks.get(block.parent):
            self._add_leaf(parent)

    def pop(self) -> KVBlock:
        while (block := self._leaves.get(heappop(self._heap))) is None:
            pass
        self.remove(block)
        return block

    def _add_leaf(self, block: KVBlock) -> None:
        rank = _rank(block)
        self._leaves[rank] = block
        heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self._leaves) + _STALE_ALLOWANCE:
            self._heap = list(self._leaves)
            heapify(self._heap)


class Deadlines:
    """The free blocks whose priority lasts only for a time."""

    def __init__(self) -> None:
        self._blocks: dict[int, KVBlock] = {}  # by release time, which is unique
        self._heap: list[tuple[float, int]] = []

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def add(self, block: KVBlock, deadline: float) -> None:
        self._blocks[block.released] = block
        heappush(self._heap, (deadline, block.released))
        if len(self._heap) > 2 * len(self._blocks) + _STALE_ALLOWANCE:
            self._heap = [entry for entry in self._heap if entry[1] in self._blocks]
            heapify(self._heap)

    def discard(self, block: KVBlock) -> None:
        self._blocks.pop(block.released, None)

    def pop_due(self, now: float) -> Iterator[KVBlock]:
        while self._heap and self._heap[0][0] <= now:
            if block := self._blocks.pop(heappop(self._heap)[1], None):
                yield block


class BlockPool:
    """The blocks of one group. Each primary one is blank, cached (free, but still in the tree) or held.

    Nothing here checks for room.
    """

    def __init__(
        self,
        group: int,
        size: int,
        secondary_size: int,
        store: BlockStore,
        events: EventStream,
        clock: Callable[[], float],
    ) -> None:
        self.group = group
        self.size = size
        self.secondary_size = secondary_size
        self.events = events
        self.evictions = 0
        self._store = store
        self._clock = clock
        self._releases = 0
        self._start_empty()

    def _start_empty(self) -> None:
        self.tree = BlockTree()
        self.deadlines = Deadlines()
        self.secondary_used = 0
        self._free = (EvictionQueue(), EvictionQueue())  # by level
        self._blank = list(reversed(range(self.size)))  # a stack, so that untouched memory is used last

    def forget(self) -> None:
        """Makes every block blank, whoever holds it."""
        if hashes := tuple(block_hash.hex() for block_hash in self.tree.by_hash):
            self.events.emit(BlocksRemoved, group=self.group, hashes=hashes)
        self._start_empty()

    @property
    def blank(self) -> int:
        return len(self._blank)

    @property
    def cached(self) -> int:
        return len(self._free[PRIMARY])

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._free[PRIMARY])

    def allocate(self) -> KVBlock:
        return KVBlock(self._take_id())

    def allocate_filled(self, data: NDArray[np.uint8]) -> KVBlock:
        block = self.allocate()
        self._store.import_blocks(self.group, [block.block_id], data)
        return block

    def allocate_copy(self, source: KVBlock, tokens: int) -> KVBlock:
        """A private block that starts with the source's first tokens.

        A free source may itself be the victim. Its memory then has the tokens already, so a copy
        never needs more room than a blank block would.
        """
        block_id, data = source.block_id, source.data
        block = self.allocate()
        if data is not None:
            self._store.import_blocks(self.group, [block.block_id], data)
        elif block.block_id != block_id:
            self._store.copy_block(self.group, block_id, block.block_id, tokens)
        return block

    def hold(self, block: KVBlock) -> None:
        if not block.holders:
            self._free[block.level].remove(block)
            self.deadlines.discard(block)
        block.holders += 1

    def release(self, block: KVBlock) -> None:
        block.holders -= 1
        if block.holders:
            return
        if not block.hash:
            self._blank.append(block.block_id)
            return
        self._releases += 1
        block.released = self._releases
        self._free[block.level].add(block)
        if block.retention.seconds is not None:
            self.deadlines.add(block, self._clock() + block.retention.seconds)

    def store(
        self, block: KVBlock, key: bytes, retention: RetentionPriority | None, *, shields: bool, whole: bool
    ) -> KVBlock:
        """Offers an unshared block to the tree. Returns it, or the stored duplicate to hold in its place.

        Trading a duplicate for the original at once means that whoever holds a stored block also holds
        its ancestors. A block that `shields` its parent is evicted before it.
        `whole` is as in `BlockTree.relatives`.
        """
        shorter, existing = self.tree.relatives(key, whole=whole)
        if existing is not None:
            return self._trade(block, existing, retention)
        self._add(block, key, retention, key[:HASH_BYTES] if shields else b"")
        if shorter is not None and not shorter.holders:
            block.retention = retention or shorter.retention
            self._free[shorter.level].remove(shorter)
            self._drop(shorter)
        return block

    def store_exact(self, block: KVBlock, key: bytes, retention: RetentionPriority | None) -> KVBlock:
        """As `store`, for a block that serves only the tokens of its key, and needs no other block."""
        if existing := self.tree.by_hash.get(hash_key(key)):
            return self._trade(block, existing, retention)
        self._add(block, key, retention, b"")
        return block

    def set_retention(self, block: KVBlock, retention: RetentionPriority | None) -> None:
        """For a stored block that is in no eviction queue. None leaves it as it is."""
        if retention is None:
            return
        if retention.priority != block.retention.priority:
            change = (block.retention.priority, retention.priority)
            self.events.emit(BlockUpdated, group=self.group, hash=block.hash.hex(), priority=change)
        block.retention = retention

    def expire(self) -> None:
        for block in self.deadlines.pop_due(self._clock()):
            self._free[block.level].remove(block)
            self.set_retention(block, DEFAULT_PRIORITY)
            self._free[block.level].add(block)

    def onboard(self, block: KVBlock) -> None:
        """Brings a held block up to the primary level. The victim, if any, takes the place it leaves."""
        data = block.data
        assert data is not None
        self.secondary_used -= 1
        block.block_id, block.data = self._take_id(), None
        self._store.import_blocks(self.group, [block.block_id], data)
        self._set_level(block, PRIMARY)

    def _add(self, block: KVBlock, key: bytes, retention: RetentionPriority | None, parent: bytes) -> None:
        block.key, block.hash, block.parent = key, hash_key(key), parent
        block.retention = retention or DEFAULT_PRIORITY
        self.tree.add(block)

    def _trade(self, block: KVBlock, existing: KVBlock, retention: RetentionPriority | None) -> KVBlock:
        if existing.level == SECONDARY and block.holders > 1:  # There is no block to bring it up into.
            return block
        self.release(block)
        self.hold(existing)
        if existing.level == SECONDARY:
            self.onboard(existing)  # into the block just given back
        self.set_retention(existing, retention)
        return existing

    def _take_id(self) -> int:
        if not self._blank:
            victim = self._free[PRIMARY].pop()
            self.evictions += 1
            if self.secondary_used < self.secondary_size or self._free[SECONDARY]:
                self._offload(victim)
            else:
                self._drop(victim)
        return self._blank.pop()

    def _offload(self, block: KVBlock) -> None:
        try:
            block.data = self._store.export_blocks(self.group, [block.block_id])
        except BlocksLost:  # The pool may be used until the engine hears of it.
            self._free[PRIMARY].add(block)
            raise
        if self.secondary_used == self.secondary_size:
            self._drop(self._free[SECONDARY].pop())
        self._blank.append(block.block_id)
        self.secondary_used += 1
        self._set_level(block, SECONDARY)
        self._free[SECONDARY].add(block)

    def _set_level(self, block: KVBlock, level: int) -> None:
        self.events.emit(BlockUpdated, group=self.group, hash=block.hash.hex(), level=(block.level, level))
        block.level = level

    def _drop(self, block: KVBlock) -> None:
        """Forgets a free block that is in no eviction queue."""
        self.events.emit(BlocksRemoved, group=self.group, hashes=(block.hash.hex(),))
        self.deadlines.discard(block)
        self.tree.remove(block)
        if block.level == PRIMARY:
            self._blank.append(block.block_id)
        else:
            block.data = None
            self.secondary_used -= 1
