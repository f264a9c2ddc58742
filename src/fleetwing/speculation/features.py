"""Keeps the hidden states that an EAGLE head reads inside the base model's KV blocks.

Like keys and values, they depend only on the tokens so far. So they are shared, copied, offloaded and
written to disk with them, and a head can start from any prefix hit.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import (
    BLOCK_TOKENS,
    NO_ADAPTER,
    NO_BLOCK,
    BlocksLost,
    KVGroup,
    ModelRunner,
    Step,
    StepHandle,
    widest_group,
)
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter
from fleetwing.system import reserve_memory

STORED_TYPE = np.dtype(ml_dtypes.bfloat16)  # Residual streams can outgrow fp16.


class FeatureKeeper:
    """A back end that adds the taps of each position to the blocks of its widest group.

    A step's taps are fetched by the next call that needs them, so that `step` itself need not wait.
    """

    def __init__(self, inner: ModelRunner, width: int) -> None:
        self.width = width
        self.overlaps, self.device_memory = inner.overlaps, inner.device_memory
        self.encodes_concurrently = inner.encodes_concurrently
        self._inner = inner
        self._due: tuple[list[int], list[int]] | None = None  # the block and slot of the last step's rows
        self._group = widest_group(inner.kv_groups)
        self._extra_bytes = BLOCK_TOKENS * width * STORED_TYPE.itemsize
        self._pool = np.empty((0, BLOCK_TOKENS, width), STORED_TYPE)
        self.kv_groups: Sequence[KVGroup] = [
            replace(group, block_bytes=group.block_bytes + self._extra_bytes * (index == self._group))
            for index, group in enumerate(inner.kv_groups)
        ]
        self.weight_bytes, self.scratch_bytes = inner.weight_bytes, inner.scratch_bytes
        self.fingerprint, self.settings = inner.fingerprint, inner.settings  # It covers the taps.

    def read(self, tables: list[list[int]], start: int, end: int) -> NDArray[np.float32]:
        """Positions that a window has given back read as zeros."""
        self._collect()
        blocks, slots = self._places(tables[self._group], start, end)
        features: NDArray[np.float32] = self._pool[blocks, slots].astype(np.float32)
        if NO_BLOCK in blocks:
            features[np.equal(blocks, NO_BLOCK)] = 0
        return features

    def allocate_kv(self, blocks: Sequence[int]) -> None:
        self._due = None
        self._inner.allocate_kv(blocks)
        memory = reserve_memory(blocks[self._group] * self._extra_bytes)
        self._pool = np.frombuffer(memory, STORED_TYPE).reshape(-1, BLOCK_TOKENS, self.width)

    def step(self, step: Step) -> StepHandle:
        self._collect()
        handle = self._inner.step(step)
        self._due = blocks, slots = [], []
        for (first, last), end, table in zip(
            pairwise(step.query_offsets), step.context_lengths, step.block_tables[self._group], strict=True
        ):
            own_blocks, own_slots = self._places(table, end - (last - first), end)
            blocks += own_blocks
            slots += own_slots
        return handle

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]:
        return self._inner.encode(input, adapter)

    def encoding_bytes(self, tokens: int) -> int:
        return self._inner.encoding_bytes(tokens)

    def taps(self, rows: int) -> NDArray[np.float32]:
        return self._inner.taps(rows)

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._collect()
        self._inner.copy_block(group, source, target, tokens)
        if group == self._group:
            self._pool[target, :tokens] = self._pool[source, :tokens]

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        self._collect()
        self._inner.move_slots(group, table, moves)
        if group == self._group:
            for move in moves:
                source, target = ((table[slot // BLOCK_TOKENS], slot % BLOCK_TOKENS) for slot in move)
                self._pool[target] = self._pool[source]

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        self._collect()
        data = self._inner.export_blocks(group, blocks)
        if group != self._group:
            return data
        features = self._pool[list(blocks)].reshape(len(blocks), -1).view(np.uint8)
        return np.concatenate([data, features], axis=1)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._collect()
        split = self._inner.kv_groups[group].block_bytes
        self._inner.import_blocks(group, blocks, data[:, :split])
        if group == self._group:
            features = np.ascontiguousarray(data[:, split:]).view(STORED_TYPE)
            self._pool[list(blocks)] = features.reshape(len(blocks), BLOCK_TOKENS, self.width)

    def load_adapter(self, adapter: Adapter) -> int:
        return self._inner.load_adapter(adapter)

    def unload_adapter(self, slot: int) -> None:
        self._inner.unload_adapter(slot)

    def close(self) -> None:
        self._pool = self._pool[:0].copy()
        self._inner.close()

    def _collect(self) -> None:
        due, self._due = self._due, None
        if due:
            with suppress(BlocksLost):  # The engine hears of it from the step.
                self._pool[due] = self._inner.taps(len(due[0]))

    @staticmethod
    def _places(table: list[int], start: int, end: int) -> tuple[list[int], list[int]]:
        positions = range(start, end)
        return [table[at // BLOCK_TOKENS] for at in positions], [at % BLOCK_TOKENS for at in positions]
