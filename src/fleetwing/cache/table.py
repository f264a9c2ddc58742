"""The blocks that one sequence holds in one group."""

from collections.abc import Callable, Iterable

from fleetwing.backends.step import NO_BLOCK
from fleetwing.cache.capacity import Geometry
from fleetwing.cache.events import BlocksStored, StoredBlock
from fleetwing.cache.hashing import TokenHashes, key_tokens
from fleetwing.cache.pool import BlockPool, KVBlock, RetentionPriority


class BlockTable:
    __slots__ = ("blocks", "geometry", "pool", "slots")

    def __init__(self, pool: BlockPool, geometry: Geometry) -> None:
        self.pool = pool
        self.geometry = geometry  # the pool's, as it is for this sequence
        self.blocks: dict[int, KVBlock] = {}  # by index, rising; without those that the window has passed
        self.slots: list[int] = []  # what the back end reads

    def put(self, index: int, block: KVBlock) -> None:
        self.blocks[index] = block
        self.pad(index + 1)
        self.slots[index] = block.slot

    def pad(self, width: int) -> None:
        self.slots += [NO_BLOCK] * (width - len(self.slots))

    def must_copy(self, position: int) -> bool:
        """Whether writing at `position` would change a block that others can read."""
        block = self.blocks.get(position // self.geometry.block_tokens)
        return block is not None and (block.holders > 1 or bool(block.hash))

    def blocks_to_grow(self, length: int, new_length: int) -> int:
        if new_length <= length:
            return 0
        return self.geometry.blocks(new_length) - len(self.slots) + self.must_copy(length)

    def allocate_slots(self, length: int, new_length: int) -> None:
        pool = self.pool
        if self.must_copy(length):
            index, tokens = divmod(length, self.geometry.block_tokens)
            source = self.blocks[index]
            pool.release(source)
            self.put(index, pool.allocate_copy(source, tokens))
        for index in range(len(self.slots), self.geometry.blocks(new_length)):
            self.put(index, pool.allocate())

    def truncate(self, length: int) -> None:
        """Gives back the blocks beyond `length` tokens, the last first, so that it is evicted first."""
        keep = self.geometry.blocks(length)
        while self.blocks and next(reversed(self.blocks)) >= keep:
            self.pool.release(self.blocks.popitem()[1])
        del self.slots[keep:]

    def slide(self, old_position: int, position: int) -> None:
        passed = self.geometry.passed
        for index in range(passed(old_position).stop, passed(position).stop):
            if block := self.blocks.pop(index, None):
                self.pool.release(block)
                self.slots[index] = NO_BLOCK

    def fork(self) -> "BlockTable":
        twin = BlockTable(self.pool, self.geometry)
        twin.blocks, twin.slots = self.blocks.copy(), self.slots.copy()
        for block in self.blocks.values():
            self.pool.hold(block)
        return twin

    def store(
        self,
        hashes: TokenHashes,
        keys: Iterable[tuple[int, bytes]],
        worth: Callable[[int], RetentionPriority | None],
    ) -> None:
        """Puts blocks into the tree under these keys, which come with their indices in rising order."""
        added: list[int] = []
        for index, key in keys:
            block = self.blocks[index]
            if block.hash:
                continue
            block, is_new = self.pool.store(block, index, key, worth(index), whole=hashes.whole_blocks)
            self.put(index, block)
            if is_new:
                if added and added[-1] != index - 1:
                    self._announce(hashes, added)
                    added = []
                added.append(index)
        self._announce(hashes, added)

    def _announce(self, hashes: TokenHashes, indices: list[int]) -> None:
        if not indices or not self.pool.events.enabled:
            return
        blocks = (self.blocks[index] for index in indices)
        self.pool.events.emit(
            BlocksStored,
            group=self.pool.group,
            parent=hashes.hash(indices[0] - 1).hex() if indices[0] else None,
            adapter=hashes.adapter,
            blocks=tuple(
                StoredBlock(block.hash.hex(), key_tokens(block.key), block.level, block.worth.priority)
                for block in blocks
            ),
        )
