"""The CPU's block store. The layout of a tile is described in native/formats/kv_tiles.h."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BlockStore
from fleetwing.backends.cpu._native import TILE, KVType, copy_slots, tile_bytes
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.system import reserve_memory

assert BLOCK_TOKENS == TILE, "a block is one tile long"


class CPUBlockStore(BlockStore):
    """Pools of KV tiles in host memory, bound to the plans that use them, of which the body's is last."""

    def __init__(self, passes: Sequence[LoweredProgram], fingerprint: str = "") -> None:
        self.groups, self.fingerprint = passes[-1].kv_groups, fingerprint
        self._type, self._plans = passes[-1].kv_type, [each.plan for each in passes]
        self._pools: list[KVPool] = []

    def allocate(self, blocks: Sequence[int]) -> None:
        groups = zip(self.groups, blocks, strict=True)
        self._pools = [KVPool(self._type, group.block_bytes, count) for group, count in groups]
        for index, pool in enumerate(self._pools):
            for plan in self._plans:
                plan.bind_pool(index, pool.padded)

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        blocks = self._pools[group].blocks
        copy_slots(self._type, blocks[source], blocks[target], tokens)

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        self._plans[-1].move_slots(group, table, moves)

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return self._pools[group].blocks[list(blocks)]

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._pools[group].blocks[list(blocks)] = data

    def close(self) -> None:
        self._plans, self._pools = [], []


class KVPool:
    """The blocks of one group. `padded` is what the kernels see, and `blocks` leaves out the padding."""

    def __init__(self, kv_type: KVType, block_bytes: int, blocks: int) -> None:
        # With an odd number of tile pairs between blocks, one head's tiles spread over all of a cache's sets.
        pair = 2 * tile_bytes(kv_type)
        stride = (block_bytes // pair | 1) * pair
        self.padded = np.frombuffer(reserve_memory(blocks * stride), np.uint8).reshape(blocks, stride)
        self.blocks = self.padded[:, :block_bytes]
