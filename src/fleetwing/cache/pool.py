"""The blocks of one group: who holds them, which are worth keeping, and at which level they are."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fleetwing.cache.block import ORDINARY, PRIMARY, SECONDARY, Block, Worth
from fleetwing.cache.capacity import Geometry
from fleetwing.cache.events import BlocksRemoved, BlockUpdated, EventStream
from fleetwing.cache.eviction import Deadlines, EvictionQueue
from fleetwing.cache.keys import HASH_BYTES, hash_key
from fleetwing.cache.tree import BlockTree


class BlockMover(Protocol):
    """The part of a back end that the cache uses. Calls take effect in the order made."""

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None: ...

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]: ...

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None: ...


class BlockPool:
    """Each primary slot is blank, cached (free, but still in the tree) or held.

    Nothing here checks for room. The cache does, before it changes anything.
    """

    def __init__(
        self,
        group: int,
        geometry: Geometry,
        size: int,
        secondary_size: int,
        mover: BlockMover,
        events: EventStream,
        clock: Callable[[], float],
    ) -> None:
        self.group = group
        self.geometry = geometry
        self.size = size
        self.secondary_size = secondary_size
        self.events = events
        self.evictions = 0
        self._mover = mover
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
        """Makes every slot blank, whoever holds it."""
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

    def allocate(self) -> Block:
        return Block(self._take_slot())

    def allocate_filled(self, data: NDArray[np.uint8]) -> Block:
        block = self.allocate()
        self._mover.import_blocks(self.group, [block.slot], data)
        return block

    def allocate_copy(self, source: Block, tokens: int) -> Block:
        """A private block that starts with the source's first tokens.

        A free source may itself be the victim. Its slot then has the tokens already, so a copy
        never needs more room than a blank block would.
        """
        slot, data = source.slot, source.data
        block = self.allocate()
        if data is not None:
            self._mover.import_blocks(self.group, [block.slot], data)
        elif block.slot != slot:
            self._mover.copy_block(self.group, slot, block.slot, tokens)
        return block

    def hold(self, block: Block) -> None:
        if not block.holders:
            self._free[block.level].remove(block)
            self.deadlines.discard(block)
        block.holders += 1

    def release(self, block: Block) -> None:
        block.holders -= 1
        if block.holders:
            return
        if not block.hash:
            self._blank.append(block.slot)
            return
        self._releases += 1
        block.released = self._releases
        self._free[block.level].add(block)
        if block.worth.seconds is not None:
            self.deadlines.add(block, self._clock() + block.worth.seconds)

    def store(
        self, block: Block, index: int, key: bytes, worth: Worth | None, *, whole: bool
    ) -> tuple[Block, bool]:
        """Offers an unshared block to the tree. Gives the block to hold now, and whether it is new there.

        Trading a duplicate for the original at once means that whoever holds a stored block also holds
        its ancestors, so in a group without a window no block ever loses its parent.
        `whole` is as in `BlockTree.relatives`.
        """
        shorter, existing = self.tree.relatives(key, whole=whole)
        if existing is not None:
            self.release(block)
            self.hold(existing)
            if existing.level == SECONDARY:
                self.onboard(existing)  # into the slot just given back
            self.set_worth(existing, worth)
            return existing, False
        block.key, block.hash, block.worth = key, hash_key(key), worth or ORDINARY
        # Beyond the first window a block is of use without its ancestors, so it does not shield them.
        shields = index > 0 and not self.geometry.passed(index * self.geometry.block_tokens)
        block.parent = key[:HASH_BYTES] if shields else b""
        self.tree.add(block)
        if shorter is not None and not shorter.holders:
            block.worth = worth or shorter.worth
            self._free[shorter.level].remove(shorter)
            self._drop(shorter)
        return block, True

    def set_worth(self, block: Block, worth: Worth | None) -> None:
        """For a stored block that is in no eviction queue. None leaves it as it is."""
        if worth is None:
            return
        if worth.priority != block.worth.priority:
            change = (block.worth.priority, worth.priority)
            self.events.emit(BlockUpdated, group=self.group, hash=block.hash.hex(), priority=change)
        block.worth = worth

    def expire(self) -> None:
        for block in self.deadlines.pop_due(self._clock()):
            self._free[block.level].remove(block)
            self.set_worth(block, ORDINARY)
            self._free[block.level].add(block)

    def onboard(self, block: Block) -> None:
        """Brings a held block up to the primary level. The victim, if any, takes the place it leaves."""
        data = block.data
        assert data is not None
        self.secondary_used -= 1
        block.slot, block.data = self._take_slot(), None
        self._mover.import_blocks(self.group, [block.slot], data)
        self._set_level(block, PRIMARY)

    def _take_slot(self) -> int:
        if not self._blank:
            victim = self._free[PRIMARY].pop()
            self.evictions += 1
            if self.secondary_used < self.secondary_size or self._free[SECONDARY]:
                self._offload(victim)
            else:
                self._drop(victim)
        return self._blank.pop()

    def _offload(self, block: Block) -> None:
        if self.secondary_used == self.secondary_size:
            self._drop(self._free[SECONDARY].pop())
        block.data = self._mover.export_blocks(self.group, [block.slot])
        self._blank.append(block.slot)
        self.secondary_used += 1
        self._set_level(block, SECONDARY)
        self._free[SECONDARY].add(block)

    def _set_level(self, block: Block, level: int) -> None:
        self.events.emit(BlockUpdated, group=self.group, hash=block.hash.hex(), level=(block.level, level))
        block.level = level

    def _drop(self, block: Block) -> None:
        """Forgets a free block that is in no eviction queue."""
        self.events.emit(BlocksRemoved, group=self.group, hashes=(block.hash.hex(),))
        self.deadlines.discard(block)
        self.tree.remove(block)
        if block.level == PRIMARY:
            self._blank.append(block.slot)
        else:
            block.data = None
            self.secondary_used -= 1
