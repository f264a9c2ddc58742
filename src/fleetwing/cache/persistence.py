"""The disk tier: full blocks are written behind the engine's back, and read when memory lacks them."""

from collections import OrderedDict
from collections.abc import Iterable

import numpy as np

from fleetwing.backends.base import Backend
from fleetwing.cache.block import Block
from fleetwing.cache.disk import BlockFolder
from fleetwing.cache.keys import hash_fields

# Exporting is a copy on the engine's thread, so a step takes on only so much of it.
_EXPORT_BYTES_PER_STEP = 32 << 20


class DiskTier:
    def __init__(self, folder: BlockFolder, backend: Backend) -> None:
        self._folder = folder
        self._backend = backend
        self._buffers = [np.empty((1, group.block_bytes), np.uint8) for group in backend.kv_groups]
        # Blocks wait here uncopied, and unheld: one that is dropped before its turn is not written.
        self.backlog: OrderedDict[tuple[int, bytes], Block] = OrderedDict()

    def has(self, group: int, block_hash: bytes) -> bool:
        return self._name(group, block_hash) in self._folder

    def load(self, group: int, block_hash: bytes, slot: int) -> bool:
        buffer = self._buffers[group]
        if not self._folder.read(self._name(group, block_hash), buffer):
            return False
        self._backend.import_blocks(group, [slot], buffer)
        return True

    def keep(self, group: int, blocks: Iterable[Block]) -> None:
        """Queues full blocks to be written or, if they are on disk, to be marked as used, in this order.

        A request gives priority 0 to what no one will ask for again, so those are not worth a file.
        """
        for block in blocks:
            if block.hash and block.worth.priority:
                self.backlog[group, block.hash] = block
                self.backlog.move_to_end((group, block.hash))

    def drain(self) -> None:
        """Hands the writer as much of the backlog as it has room for. It never waits."""
        exported = 0
        while self.backlog and exported < _EXPORT_BYTES_PER_STEP:
            (group, block_hash), block = next(iter(self.backlog.items()))
            if block.hash and self._folder.busy:
                return
            del self.backlog[group, block_hash]
            name = self._name(group, block_hash)
            if block.hash and not self._folder.touch(name):
                data = self._backend.export_blocks(group, [block.slot]) if block.data is None else block.data
                self._folder.write(name, data)
                exported += data.nbytes

    def flush(self) -> None:
        self._folder.wait()
        while self.backlog:
            self.drain()
            self._folder.wait()

    def close(self) -> None:
        self._folder.close()

    def _name(self, group: int, block_hash: bytes) -> bytes:
        return hash_fields(model=self._backend.fingerprint, group=str(group), block=block_hash)
