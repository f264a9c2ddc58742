"""The CPU's block store. The layout of a tile is described in native/formats/kv_tiles.h."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BlockStore, KVGroup
from fleetwing.backends.cpu._native import TILE, copy_slots, tile_bytes
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.sizes import ceil_div
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.system import reserve_memory

assert BLOCK_TOKENS == TILE, "a block is one tile long"


class CPUBlockStore(BlockStore):
    """Pools of KV tiles and of states in host memory, for a Program's `passes`. The last is the body."""

    def __init__(self, passes: Sequence[LoweredProgram], fingerprint: str) -> None:
        self._passes, self.fingerprint = list(passes), fingerprint
        self._pools: list[NDArray[np.uint8]] = []  # each [block, byte], without the padding
        self.groups = [
            KVGroup(spec, len(layers), passes[-1].plan.block_bytes(index))
            for index, (spec, layers) in enumerate(passes[-1].graph.cache_groups.items())
        ]

    def allocate(self, blocks: Sequence[int]) -> None:
        self._pools = [
            allocate_pool(self._passes, index, count)[:, : group.block_bytes]
            for index, (group, count) in enumerate(zip(self.groups, blocks, strict=True))
        ]

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        pool = self._pools[group]
        if self.groups[group].is_recurrent:
            pool[target] = pool[source]
        else:
            copy_slots(self._passes[-1].kv_type, pool[source], pool[target], tokens)

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        self._passes[-1].plan.move_slots(group, table, moves)

    def replay(self, group: int, block: int, path: Sequence[int]) -> None:
        self._passes[-1].plan.replay(block, path)

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return self._pools[group][list(blocks)]

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._pools[group][list(blocks)] = data

    def close(self) -> None:
        self._passes, self._pools = [], []


def allocate_pool(passes: Sequence[LoweredProgram], index: int, blocks: int) -> NDArray[np.uint8]:
    """A new pool of padded blocks, as [block, byte]. It is bound to the passes, which keep it alive."""
    # With an odd number of tile pairs between blocks, one head's tiles spread over all of a CPU cache's sets.
    pair = 2 * tile_bytes(passes[-1].kv_type)
    stride = (ceil_div(passes[-1].plan.block_bytes(index), pair) | 1) * pair
    pool = np.frombuffer(reserve_memory(blocks * stride), np.uint8).reshape(blocks, stride)
    for each in passes:
        each.plan.bind_pool(index, pool)
    return pool
