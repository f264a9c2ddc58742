"""The memory of one group's KV blocks. The tile layout is described in native/kernels.h."""

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import TILE, KVType, tile_bytes
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.system import reserve_memory

assert BLOCK_TOKENS == TILE, "a block is one tile long"


class KVPool:
    def __init__(self, kv_type: KVType, block_bytes: int, blocks: int) -> None:
        self._type = kv_type
        # With an odd number of tile pairs between blocks, one head's tiles spread over all of a cache's sets.
        pair = 2 * tile_bytes(kv_type)
        stride = (block_bytes // pair | 1) * pair
        self.padded = np.frombuffer(reserve_memory(blocks * stride), np.uint8).reshape(blocks, stride)
        self.blocks = self.padded[:, :block_bytes]

    def copy_slots(self, source: int, target: int, tokens: int) -> None:
        mask = self._mask(tokens)
        into, out_of = (self.blocks[block].reshape(-1, mask.size) for block in (target, source))
        into ^= (into ^ out_of) & mask

    def _mask(self, tokens: int) -> NDArray[np.uint8]:
        """The bits of a key tile and a value tile that belong to the first `tokens` positions."""
        chosen = np.where(np.arange(TILE) < tokens, 0xFF, 0).astype(np.uint8)
        keys: NDArray[np.uint8] = np.tile(chosen, (TILE, 1))
        parts: list[NDArray[np.integer]] = []
        for tile in (keys, keys.T):
            if self._type is KVType.fp16:
                parts.append(tile.repeat(2))
            else:
                low, high = np.split(tile, 2, axis=1)
                levels = tile if self._type is KVType.int8 else (low & 0x0F) | (high & 0xF0)
                parts += [levels.ravel(), chosen.repeat(2)]
        return np.concatenate(parts, dtype=np.uint8)
