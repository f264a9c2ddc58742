"""Lays an adapter's factors out for one packed matrix, as `LowRank` in native/kernels/kernels.h."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import GROUP, PANEL, RANK_STEP
from fleetwing.backends.sizes import round_up
from fleetwing.ir.ops import Linear
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.sources.adapters import Adapter, LoRAFactors
from fleetwing.system import reserve_memory

_HALF = PANEL // 2
_CACHE_LINE = 64
_Number = TypeVar("_Number", bound=np.generic)


class PackedLowRank(NamedTuple):
    """One adapter's factors for one matrix, in fp16, with a scale for each rank."""

    down: NDArray[np.uint16]
    scales: NDArray[np.float32]
    up: NDArray[np.uint16]
    panels: NDArray[np.int32]


def pack_adapter(adapter: Adapter, graph: Graph, model: Model) -> dict[int, PackedLowRank]:
    """The factors for each Linear that it changes, by number. A reduced head's is after the full head's."""
    packed, tensors, vocab_map = {}, model.checkpoint.tensors, model.vocab_map
    for index, matrix in enumerate(op.tensors[0] for op in graph.ops_of(Linear)):
        parts = [adapter.layers.get(module) for module in matrix.modules]
        if not any(parts):
            continue
        packed[index] = _pack_low_rank(parts, [tensors[name].shape[0] for name in matrix.names], matrix.gated)
        if vocab_map and graph.head and matrix in graph.head.tensors:
            reduced = [LoRAFactors(part.down, part.up[list(vocab_map)]) for part in parts if part]
            packed[index + 1] = _pack_low_rank(reduced, [len(vocab_map)], False)
    return _gathered(packed)


def _pack_low_rank(parts: Sequence[LoRAFactors | None], heights: Sequence[int], gated: bool) -> PackedLowRank:
    """`parts` go with the modules that the matrix stacks, whose numbers of outputs are `heights`."""
    present = [part for part in parts if part]
    ranks = round_up(sum(len(part.down) for part in present), RANK_STEP)
    inputs = present[0].down.shape[1]
    down = np.zeros((ranks, round_up(inputs, GROUP)), np.float32)
    if gated:
        heights = [round_up(height, _HALF) for height in heights]
    up = np.zeros((round_up(sum(heights), PANEL), ranks), np.float32)
    row = rank = 0
    for part, height in zip(parts, heights, strict=True):
        if part:
            down[rank : rank + len(part.down), :inputs] = part.down
            up[row : row + len(part.up), rank : rank + len(part.down)] = part.up
            rank += len(part.down)
        row += height

    down_peaks, up_peaks = _peaks(down), _peaks(up.T)
    up = up / up_peaks
    halves = up.reshape(2, -1, _HALF, ranks).swapaxes(0, 1) if gated else up.reshape(-1, 2, _HALF, ranks)
    steps, panels = _without_zeros(halves)
    return PackedLowRank(
        _as_halves(down / down_peaks[:, None]), down_peaks * up_peaks, _as_halves(steps), panels
    )


def _gathered(packed: Mapping[int, PackedLowRank]) -> dict[int, PackedLowRank]:
    """Copies into one run of huge pages, in the order of reading. Scattered, each would miss the TLB."""
    sizes = (round_up(array.nbytes, _CACHE_LINE) for factors in packed.values() for array in factors)
    free = reserve_memory(sum(sizes))

    def moved(array: NDArray[_Number]) -> NDArray[_Number]:
        nonlocal free
        copy = np.frombuffer(free, array.dtype, array.size).reshape(array.shape)
        copy[...] = array
        free = free[round_up(array.nbytes, _CACHE_LINE) :]
        return copy

    return {
        index: PackedLowRank(moved(down), moved(scales), moved(up), moved(panels))
        for index, (down, scales, up, panels) in packed.items()
    }


def _without_zeros(halves: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """From [panel][half][output][rank], keeps only the run of ranks that each half uses."""
    ranks = halves.shape[-1]
    used = (halves != 0).any(axis=2)
    begins = used.argmax(axis=2)
    lengths = np.where(used.any(axis=2), ranks - used[..., ::-1].argmax(axis=2) - begins, 0)
    depths = (lengths.max(axis=1) + 1) // 2 * 2
    begins = np.minimum(begins, ranks - depths[:, None])
    offsets = np.arange(depths.max())
    chosen = np.minimum(begins[:, :, None, None] + offsets, ranks - 1)
    steps = np.take_along_axis(halves, chosen, axis=3).transpose(0, 3, 1, 2)[offsets < depths[:, None]]
    panels = np.column_stack([begins, depths, depths.cumsum() - depths])
    return steps.reshape(-1, PANEL), panels.astype(np.int32)


def _peaks(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    """A power of two near each row's largest magnitude, so that dividing by it rounds nothing."""
    _, exponents = np.frexp(np.abs(rows).max(axis=1))
    return np.asarray(np.ldexp(np.float32(1), exponents, dtype=np.float32))


def _as_halves(values: NDArray[np.float32]) -> NDArray[np.uint16]:
    return np.ascontiguousarray(values, np.float16).view(np.uint16)
