"""Block stores that serve every back end.

A block need not lie in one place. A `JoinedStore` lays the blocks of several stores end to end, and that is
how a payload rides with the keys and values, how a model split over two machines has one cache, and how all
the groups of a draft model share one block table.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import xxhash
from numpy.typing import DTypeLike, NDArray

from fleetwing.backends.base import BlocksLost, BlockStore, KVGroup, widest_group
from fleetwing.backends.step import BLOCK_TOKENS, NO_BLOCK, Step
from fleetwing.ir.cache_spec import PayloadSpec
from fleetwing.system import reserve_memory


class ArrayStore(BlockStore):
    """A store in plain host arrays, each [block, slot, channel]."""

    def __init__(self, groups: Sequence[KVGroup], dtype: DTypeLike, fingerprint: str = "") -> None:
        self.groups, self.fingerprint, self._dtype = groups, fingerprint, np.dtype(dtype)
        self.pools: list[NDArray[Any]] = []

    def allocate(self, blocks: Sequence[int]) -> None:
        self.pools = [
            self._as_blocks(np.frombuffer(reserve_memory(count * group.block_bytes), np.uint8), group)
            for group, count in zip(self.groups, blocks, strict=True)
        ]

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        pool = self._pool(group)
        pool[target, :tokens] = pool[source, :tokens]

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        pool = self._pool(group)
        for move in moves:
            source, target = ((table[slot // BLOCK_TOKENS], slot % BLOCK_TOKENS) for slot in move)
            pool[target] = pool[source]

    def replay(self, group: int, block: int, path: Sequence[int]) -> None:
        raise TypeError("This group has slots, and no recurrent state")

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return self._pool(group)[list(blocks)].view(np.uint8).reshape(-1, self.groups[group].block_bytes)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._pool(group)[list(blocks)] = self._as_blocks(data, self.groups[group])

    def close(self) -> None:
        self.pools = []

    def _pool(self, group: int) -> NDArray[Any]:
        return self.pools[group]

    def _as_blocks(self, data: NDArray[np.uint8], group: KVGroup) -> NDArray[Any]:
        channels = group.block_bytes // BLOCK_TOKENS // self._dtype.itemsize
        return data.view(self._dtype).reshape(-1, BLOCK_TOKENS, channels)


class JoinedStore(BlockStore):
    """A store whose every block is the blocks with that number in some groups of other stores, end to end.

    Each part is a store and, for each of its groups, the number of the joined group that it belongs to.
    """

    def __init__(self, *parts: tuple[BlockStore, Sequence[int]]) -> None:
        self._parts = parts
        count = 1 + max(number for _, numbers in parts for number in numbers)
        self._pieces: list[list[tuple[BlockStore, int]]] = [[] for _ in range(count)]
        for store, numbers in parts:
            for own, number in enumerate(numbers):
                self._pieces[number].append((store, own))
        rooms = (group.remote_room for store, _ in parts for group in store.groups)
        room = next(filter(None, rooms), None)
        self.groups = [_joined([store.groups[own] for store, own in each], room) for each in self._pieces]
        self.fingerprint = xxhash.xxh3_128_hexdigest(" ".join(each.fingerprint for each, _ in parts).encode())

    def allocate(self, blocks: Sequence[int]) -> None:
        for store, numbers in self._parts:
            store.allocate([blocks[number] for number in numbers])

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        for store, own in self._pieces[group]:
            store.copy_block(own, source, target, tokens)

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        for store, own in self._pieces[group]:
            store.move_slots(own, table, moves)

    def replay(self, group: int, block: int, path: Sequence[int]) -> None:
        for store, own in self._pieces[group]:
            store.replay(own, block, path)

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        pieces = [store.export_blocks(own, blocks) for store, own in self._pieces[group]]
        return np.concatenate(pieces, axis=1) if len(pieces) > 1 else pieces[0]  # A lone one may be pinned.

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        end = 0
        for store, own in self._pieces[group]:
            start, end = end, end + store.groups[own].block_bytes
            store.import_blocks(own, blocks, np.ascontiguousarray(data[:, start:end]))

    def close(self) -> None:
        for store, _ in self._parts:
            store.close()


def _joined(groups: Sequence[KVGroup], remote_room: int | None) -> KVGroup:
    """The sum of some groups. It has the widest spec, since a block must stay while any piece is needed."""
    return replace(
        groups[widest_group(groups)],
        layers=sum(group.layers for group in groups),
        block_bytes=sum(group.block_bytes for group in groups),
        remote_bytes=sum(group.remote_bytes for group in groups),
        remote_room=remote_room,
    )


class PayloadStore(ArrayStore):
    """A Program's taps for every cached token, such as the hidden states that an EAGLE head reads.

    They are joined to the blocks of the widest of `groups`, so a head can start from any prefix hit. A step's
    taps are fetched by the next call that needs them, so that the step itself need not wait for a GPU.
    """

    def __init__(
        self, spec: PayloadSpec, groups: Sequence[KVGroup], taps: Callable[[int], NDArray[np.float32]]
    ) -> None:
        from ml_dtypes import bfloat16  # Residual streams can outgrow fp16.

        self.width, self._taps, self.group = spec.width, taps, widest_group(groups)
        size = BLOCK_TOKENS * spec.width * np.dtype(bfloat16).itemsize
        super().__init__([replace(groups[self.group], layers=0, block_bytes=size, remote_bytes=0)], bfloat16)
        self._due: tuple[list[int], list[int]] | None = None  # the block and slot of the last step's rows

    def expect(self, step: Step) -> None:
        """Notes where the taps of a step that has just started belong."""
        self._due = blocks, slots = [], []
        for (first, last), end, table in zip(
            pairwise(step.query_offsets), step.context_lengths, step.block_tables[self.group], strict=True
        ):
            own_blocks, own_slots = _places(table, end - (last - first), end)
            blocks += own_blocks
            slots += own_slots

    def read(self, tables: list[list[int]], start: int, end: int) -> NDArray[np.float32]:
        """The payload of a sequence's positions. Those that a window has given back read as zeros."""
        blocks, slots = _places(tables[self.group], start, end)
        values: NDArray[np.float32] = self._pool(0)[blocks, slots].astype(np.float32)
        if NO_BLOCK in blocks:
            values[np.equal(blocks, NO_BLOCK)] = 0
        return values

    def allocate(self, blocks: Sequence[int]) -> None:
        self._due = None
        super().allocate(blocks)

    def _pool(self, group: int) -> NDArray[Any]:
        self.collect()
        return self.pools[group]

    def collect(self) -> None:
        """Fetches the taps of the last step, if that is still to do."""
        due, self._due = self._due, None
        if due:
            with suppress(BlocksLost):  # The engine hears of it from the step.
                self.pools[0][due] = self._taps(len(due[0]))


def _places(table: list[int], start: int, end: int) -> tuple[list[int], list[int]]:
    positions = range(start, end)
    return [table[at // BLOCK_TOKENS] for at in positions], [at % BLOCK_TOKENS for at in positions]
