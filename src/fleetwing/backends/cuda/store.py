"""The GPU's block store: where each layer lies in a block, moves and replays, and transfers."""

import weakref
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.cuda import Event

from fleetwing.backends.base import BlockStore, KVGroup
from fleetwing.backends.cuda.device import CUDADevice, StagingRing, room_for
from fleetwing.backends.cuda.kernels import store
from fleetwing.backends.cuda.kernels.store import SCALED_CHANNELS, SHIFT_WORDS
from fleetwing.backends.sizes import ceil_div, power_of_two, round_up
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.errors import ModelError
from fleetwing.ir.cache_spec import FullAttentionSpec, RecurrentSpec
from fleetwing.ir.ops import Attention, Heads, Value
from fleetwing.ir.program import Graph

if TYPE_CHECKING:
    from fleetwing.backends.cuda.runner import GraphExecutor

_KV_BITS = {"fp16": 16, "int8": 8, "fp8": 8, "int4": 4}
_MAX_HEAD_SIZE = 512
_RUN: int = SCALED_CHANNELS.value
_SLAB_BLOCKS, _LEAST_SLAB_BLOCKS = 16, 4
_AMPLE_SLAB_BYTES = 256 << 20  # Beyond this a slab has fewer blocks, as one state can take 150 MB.
_MOVED_WORDS = 128  # of each slot, by one program
_OUTSTANDING_MOVES = 4


class LayerLayout(NamedTuple):
    """Where one layer's keys and values lie in a block.

    It has two planes, each [slot, key heads and then value heads, cell]: the levels, then their fp16 scales.
    In fp16 the levels are the values, and there are no scales. Otherwise keys are Hadamard-transformed.
    An integer level is stored with 128 or 8 added, at 4 bits with an even channel in the low half of a byte.
    In fp8 a level is an e4m3 code, and a scale is 256 times the true one.
    Where a key bias turns on three axes, a third plane has each slot's shifts; see backends/key_bias.py.
    """

    group: int
    start: int  # in bytes
    heads: Heads
    dtype: str
    keeps_shifts: bool

    @property
    def bits(self) -> int:
        return _KV_BITS[self.dtype]

    @property
    def stored(self) -> int:
        """Channels of a head in the cache: whole loads of 16 bytes, or whole runs that share a scale."""
        return round_up(self.heads.size, 8 if self.bits == 16 else _RUN)

    @property
    def padded(self) -> int:
        """Channels of a head in a kernel."""
        return max(power_of_two(self.stored), 16)

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Where each starts, and the bytes of one of its slots."""
        channels = 2 * self.heads.kv * self.stored
        levels = channels * self.bits // 8
        scales = [2 * channels // _RUN] if self.bits < 16 else []
        sizes = [levels, *scales, *([4 * SHIFT_WORDS.value] if self.keeps_shifts else [])]
        return [(self.start + BLOCK_TOKENS * sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    @property
    def end(self) -> int:
        start, size = self.planes[-1]
        return start + BLOCK_TOKENS * size


class KVLayout(NamedTuple):
    """The groups of a cache, and the place in them of every attention op and recurrent op."""

    groups: Sequence[KVGroup]
    layers: dict[Value, LayerLayout]  # by the op's output
    states: dict[Value, int]  # the same: where its state starts in a block of the last group, in fp32 numbers


def cache_layout(graph: Graph, dtype: str) -> KVLayout:
    """The layout for all the passes of a graph. Ops that have the same cache slots share a place."""
    groups, places = [], {}
    for group, (spec, ops) in enumerate(graph.attention_groups.items()):
        end = 0
        for op in ops:
            places[op.cache] = _layer(op, group, end, dtype)
            end = places[op.cache].end
        groups.append(KVGroup(spec, len(ops), end))
    layers = {op.output: places[op.cache] for each in graph.passes for op in each.ops_of(Attention)}
    states, end = {}, 0
    for each in graph.recurrent_ops:
        states[each.output], end = end, end + each.state_size
    if states:  # To a move, a state is one plane of equal slots.
        groups.append(KVGroup(RecurrentSpec(), len(states), 4 * round_up(end, 4 * BLOCK_TOKENS)))
    return KVLayout(groups, layers, states)


def encoder_layout(encoder: Graph) -> KVLayout:
    """An encoder's layout. Keys and values live for one layer only, so all share one place, in fp16."""
    layers = {op.output: _layer(op, 0, 0, "fp16") for op in encoder.ops_of(Attention)}
    size = max((layer.end for layer in layers.values()), default=16)
    return KVLayout([KVGroup(FullAttentionSpec(), 1, size)], layers, {})


def _layer(op: Attention, group: int, start: int, dtype: str) -> LayerLayout:
    if op.heads.size > _MAX_HEAD_SIZE:
        raise ModelError(f"head_dim is {op.heads.size}; the GPU kernels take at most {_MAX_HEAD_SIZE}")
    keeps_shifts = dtype != "fp16" and bool(op.key_bias and op.axes)
    return LayerLayout(group, start, op.heads, dtype, keeps_shifts)


class TouchedBlocks(NamedTuple):
    """The blocks of one group that some queued work reads or writes."""

    blocks: list[int]
    written_places: list[int]  # block times BLOCK_TOKENS, plus slot

    @classmethod
    def states(cls, written: list[int]) -> "TouchedBlocks":
        return cls(written, [block * BLOCK_TOKENS for block in written])


class PinnedBlocks:
    """Pinned cells of one size, cut from slabs, since PyTorch would round each up to a power of two."""

    def __init__(self, device: CUDADevice, size: int) -> None:
        self._device, self._size = device, size
        self.slab_blocks = min(max(_AMPLE_SLAB_BYTES // size, _LEAST_SLAB_BLOCKS), _SLAB_BLOCKS)
        self._free: list[torch.Tensor] = []
        self._cells: dict[int, torch.Tensor] = {}  # by address

    def take(self) -> NDArray[np.uint8]:
        """A cell as an array. It is free again once that and its views are gone, on whichever thread."""
        if not self._free:
            slab = self._device.pinned(power_of_two(self.slab_blocks * self._size), torch.uint8)
            cells = [slab[end - self._size : end] for end in range(self._size, len(slab) + 1, self._size)]
            self._cells |= {cell.data_ptr(): cell for cell in cells}
            self._free += cells
        cell = self._free.pop()
        array: NDArray[np.uint8] = cell.numpy()
        weakref.finalize(array, self._free.append, cell)
        return array

    def pin(self, array: NDArray[np.uint8]) -> NDArray[np.uint8]:
        """The array itself if it is a cell, or else a copy in one."""
        if array.flags.c_contiguous and array.ctypes.data in self._cells:
            return array
        pinned = self.take()
        pinned[:] = array
        return pinned

    def cell_of(self, array: NDArray[np.uint8]) -> torch.Tensor:
        return self._cells[array.ctypes.data]


class CUDABlockStore(BlockStore):
    """Pools in the GPU's memory, bound to the `executors` that use them, of which the last runs the body.

    A transfer runs on a stream of its own, and waits only for the work that touches its blocks. That
    wait is `Event.wait`, which holds back the stream and not the caller.
    """

    def __init__(
        self, device: CUDADevice, layout: KVLayout, executors: "Sequence[GraphExecutor]", fingerprint: str
    ) -> None:
        self.groups, self.fingerprint = layout.groups, fingerprint
        self._device, self._layout, self._executors = device, layout, executors
        self._clear()

    def allocate(self, blocks: Sequence[int]) -> None:
        self._clear()
        for executor in self._executors:
            executor.bind([])
        states = ", kv_cache_states" if self._layout.states else ""
        with room_for("The KV cache", f"Ask for less with memory, kv_cache_tokens{states} or max_model_len"):
            self._take_memory(blocks)
        for executor in self._executors:
            executor.bind(self.memory)
        if not self._device.is_on_trial:
            self._executors[-1].warm_up()

    def close(self) -> None:
        self._clear()
        self._executors = ()

    def _clear(self) -> None:
        self.memory: list[torch.Tensor] = []
        self.block_counts = [0] * len(self.groups)
        self._host = [PinnedBlocks(self._device, group.block_bytes) for group in self.groups]
        self._planes: list[torch.Tensor] = []
        self._ring: StagingRing | None = None
        self._moves: list[list[int]] = [[] for _ in self.groups]
        self.trees: dict[int, range] = {}  # of the last step that had any: each block's nodes among the kept
        self._replays: dict[int, list[int]] = {}  # by block: kept nodes, which it takes in after the moves
        self._queued: deque[tuple[Event, dict[int, TouchedBlocks]]] = deque()
        self._arriving: deque[tuple[Event, list[NDArray[np.uint8]]]] = deque()

    def _take_memory(self, blocks: Sequence[int]) -> None:
        device, layers = self._device, self._layout.layers.values()
        groups = zip(self.groups, blocks, strict=True)
        memory = [device.empty(n, group.block_bytes, dtype=torch.uint8).zero_() for group, n in groups]
        planes = [
            [(0, group.block_bytes // BLOCK_TOKENS)]
            if group.is_recurrent
            else sorted({plane for layer in layers if layer.group == index for plane in layer.planes})
            for index, group in enumerate(self.groups)
        ]
        self._planes = [device.upload(np.array(each, np.int32) // 4) for each in planes]
        self._widest = [max(size for _, size in each) // 4 for each in planes]
        self._ring = StagingRing(device, _OUTSTANDING_MOVES)
        self.memory, self.block_counts = memory, list(blocks)
        device.finish()

    def note(self, done: Event, touched: dict[int, TouchedBlocks]) -> None:
        """Records work that has just been queued, so that a transfer of its blocks can wait for it."""
        self._queued.append((done, touched))
        for waiting in (self._queued, self._arriving):
            while waiting and waiting[0][0].query():
                waiting.popleft()

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._check(group, [source, target])
        if self.groups[group].is_recurrent:
            tokens = BLOCK_TOKENS
            if source in self._replays or target in self._replays:
                self.flush()
        self._moves[group] += source * BLOCK_TOKENS, target * BLOCK_TOKENS, tokens

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        def place(slot: int) -> int:
            if not 0 <= slot < len(table) * BLOCK_TOKENS:
                raise ValueError("a moved slot is out of range")
            self._check(group, [table[slot // BLOCK_TOKENS]])
            return table[slot // BLOCK_TOKENS] * BLOCK_TOKENS + slot % BLOCK_TOKENS

        self._moves[group] += [word for source, target in moves for word in (place(source), place(target), 1)]

    def replay(self, group: int, block: int, path: Sequence[int]) -> None:
        if not self.groups[group].is_recurrent or (nodes := self.trees.get(block)) is None:
            raise ValueError("the block's state has no tree to replay")
        if not all(0 <= node < len(nodes) for node in path):
            raise ValueError("a replayed node is out of range")
        self._replays.setdefault(block, []).extend(nodes[node] for node in path)

    def flush(self) -> None:
        """Launches the gathered moves and replays. They wait until they are needed, to share a launch."""
        for group, moves in enumerate(self._moves):
            if not moves:
                continue
            assert self._ring is not None
            self._moves[group] = []
            buffer, pool, planes = self._ring.blank(len(moves)), self.memory[group], self._planes[group]
            buffer.words[: len(moves)] = moves
            self._ring.send(buffer, len(moves))
            self._device.launch(
                store.move,
                (len(planes), ceil_div(self._widest[group], _MOVED_WORDS)),
                *(pool.view(torch.int32), planes, self._ring.words, len(moves) // 3),
                BLOCK_WORDS=pool.shape[1] // 4,
                TILE_WORDS=_MOVED_WORDS,
            )
            blocks = [place // BLOCK_TOKENS for place in moves[::3] + moves[1::3]]
            self.note(self._ring.seal(buffer), {group: TouchedBlocks(blocks, moves[1::3])})
        if self._replays:
            body, paths, self._replays = self._executors[-1], self._replays, {}
            staged = body.stager.stage_replays(paths)
            self.note(body.run(staged)[1], staged.touched)

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        """One block, as the secondary tier asks for, stays in the pinned memory that it arrives in."""
        self._check(group, blocks)
        if len(blocks) == 1:
            return self._export(group, blocks)[0][None]
        data = np.empty((len(blocks), self.memory[group].shape[1]), np.uint8)
        at_once = self._host[group].slab_blocks
        for start in range(0, len(blocks), at_once):
            some = slice(start, start + at_once)
            np.stack(self._export(group, blocks[some]), out=data[some])
        return data

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._check(group, blocks)
        pool, host, device = self.memory[group], self._host[group], self._device
        if data.shape != (len(blocks), pool.shape[1]):
            raise ValueError("the data does not have the blocks' size")
        self.flush()
        held = []
        with device.transferring():
            for done, touched in self._queued:
                if group in touched and not set(blocks).isdisjoint(touched[group].blocks):
                    done.wait()
            for block, content in zip(blocks, data, strict=True):
                held.append(host.pin(content))
                device.copy(pool[block], host.cell_of(held[-1]))
            arrived = device.mark()
        arrived.wait()
        self._arriving.append((arrived, held))

    def _export(self, group: int, blocks: Sequence[int]) -> list[NDArray[np.uint8]]:
        self.flush()
        arrays, device, wanted = [self._host[group].take() for _ in blocks], self._device, set(blocks)
        with device.transferring():
            for done, touched in self._queued:
                places = touched[group].written_places if group in touched else ()
                if any(place // BLOCK_TOKENS in wanted for place in places):
                    done.wait()
            for block, array in zip(blocks, arrays, strict=True):
                device.copy(self._host[group].cell_of(array), self.memory[group][block])
            device.mark().synchronize()
        self._arriving.clear()
        return arrays

    def _check(self, group: int, blocks: Sequence[int]) -> None:
        if not all(0 <= block < self.block_counts[group] for block in blocks):
            raise ValueError("a block id is out of range")
