"""The formats that hold a quantized checkpoint's own levels. native/kernels.h gives their layouts."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import GROUP, PANEL, Format, Machine, Matrix, group_bytes
from fleetwing.ir.program import Graph, Program
from fleetwing.models import Model
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.quantized import QuantizedMatrix
from fleetwing.system import reserve_memory

# How many input channels share a scale, the smallest format of each kind first.
RUNS = {Format.uint4: GROUP, Format.uint4_32: GROUP // 2, Format.e4m3: GROUP}
_HALF = PANEL // 2
_E4M3_GAIN = np.float32(256)  # The kernel reads a code as fp16, which makes it this much too small.


class Arrangement(NamedTuple):
    format: Format
    order: NDArray[np.int32] | None  # the input channel for each packed column, if they are moved


def arrange(parts: Sequence[QuantizedMatrix | None]) -> Arrangement | None:
    """How to hold these stacked tensors, if any format can."""
    stored = [part for part in parts if part]
    if len(stored) < len(parts) or len({part.kind for part in stored}) > 1:
        return None
    groups, order = np.stack([part.groups for part in stored]), None
    if stored[0].kind == "e4m3":
        formats = [Format.e4m3]
    elif any(part.scale_dtype == "F32" for part in stored):  # Its last bits have no room for a zero point.
        return None
    else:
        formats = [Format.uint4, Format.uint4_32]
        if (np.diff(groups) < 0).any():
            order = np.lexsort(groups).astype(np.int32)
            groups = groups[:, order]
    starts = np.flatnonzero(np.diff(groups).any(axis=0)) + 1
    return next((Arrangement(each, order) for each in formats if not (starts % RUNS[each]).any()), None)


def in_runs(
    part: QuantizedMatrix, rows: slice, arrangement: Arrangement
) -> tuple[NDArray[np.uint8], NDArray[np.uint32]]:
    """Some rows' codes in packed order, and the word that goes with each run. Both fill whole groups."""
    format, order = arrangement
    codes, scales, zeros = part.read(rows)
    groups = part.groups
    if order is not None:
        codes, groups = codes.take(order, axis=1), groups[order]
    if padding := -len(groups) % GROUP:
        groups = np.pad(groups, (0, padding), "edge")
        filler = zeros[:, groups[-1:]].repeat(padding, axis=1)
        codes = np.concatenate([codes, filler], axis=1)
    words = (scales * _E4M3_GAIN if format is Format.e4m3 else scales).view(np.uint32) | zeros
    return codes, words.take(groups[:: RUNS[format]], axis=1)


def write_panels(
    format: Format, codes: NDArray[np.uint8], words: NDArray[np.uint32], panels: NDArray[np.uint8]
) -> None:
    """The rows are in panel order."""
    grid = panels.shape[:2]
    if format is Format.e4m3:
        halves = codes.reshape(grid[0], 2, _HALF, -1)
        cells = halves[:, 0] | halves[:, 1].astype(np.uint16) << 8
    else:
        fours = codes.view(np.uint32).reshape(grid[0], 2, _HALF, -1)
        cells = fours[:, 0] | fours[:, 1] << 4
    sections = (cells, words.reshape(grid[0], PANEL, -1))
    by_step = (
        np.ascontiguousarray(each.swapaxes(1, 2)).view(np.uint8).reshape(*grid, -1) for each in sections
    )
    np.concatenate(list(by_step), axis=2, out=panels)


def copy_rows(
    format: Format, source: NDArray[np.uint8], rows: NDArray[np.int32], target: NDArray[np.uint8]
) -> None:
    """Fills the target's panels with these rows of the source's, a panel at a time."""
    bits, cell = (8, np.uint16) if format is Format.e4m3 else (4, np.uint32)
    split = GROUP * PANEL * bits // 8
    cells = source[..., :split].view(cell).reshape(*source.shape[:2], -1, _HALF)
    words = source[..., split:].view(np.uint32).reshape(*source.shape[:2], -1, PANEL)
    for index, chosen in enumerate(rows.reshape(-1, PANEL)):
        panels, outputs = np.divmod(chosen, PANEL)
        shifts = (outputs // _HALF * bits).astype(cell)
        own = cells[panels, ..., outputs % _HALF].reshape(PANEL, -1) >> shifts[:, None]
        codes = own.astype(np.uint8) if format is Format.e4m3 else own.view(np.uint8) & np.uint8(15)
        write_panels(format, codes, words[panels, ..., outputs].reshape(PANEL, -1), target[index : index + 1])


# MERGED: Where each packed tensor lies in one block of memory. The Program and the format decide it alone.


Names = tuple[str, ...]
_FLOAT_FORMATS = {"BF16": Format.bf16, "F16": Format.f16, "F32": Format.f32}


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


class VectorSlot(NamedTuple):
    offset: int
    size: int
    gated: bool = False

    def within(self, memory: NDArray[np.uint8]) -> NDArray[np.float32]:
        return memory[self.offset : self.offset + 4 * self.size].view(np.float32)


class MatrixSlot(NamedTuple):
    offset: int
    format: Format
    shape: tuple[int, int, int]  # panels, groups, bytes of a group
    gated: bool
    input_scales: VectorSlot | None
    input_order: VectorSlot | None = None  # of int32

    def within(self, memory: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return memory[self.offset : self.offset + math.prod(self.shape)].reshape(self.shape)

    def native(self, memory: NDArray[np.uint8]) -> Matrix:
        return self._matrix(self.within(memory), memory)

    def native_rows(self, memory: NDArray[np.uint8], rows: NDArray[np.int32]) -> tuple[Matrix, int]:
        """A matrix of just these rows of a head, bit for bit, and its size. See native/kernels.h."""
        source, rows = self.within(memory), np.resize(rows, round_up(len(rows), PANEL))
        target = np.frombuffer(reserve_memory(len(rows) // PANEL * source[0].size), np.uint8)
        target = target.reshape(-1, *source.shape[1:])
        if self.format in RUNS:
            copy_rows(self.format, source, rows, target)
        else:
            self._copy_cells(source, rows, target)
        return self._matrix(target, memory), target.nbytes

    def _copy_cells(
        self, source: NDArray[np.uint8], rows: NDArray[np.int32], target: NDArray[np.uint8]
    ) -> None:
        outputs = np.arange(PANEL)
        if self.format is Format.bf16:
            outputs = outputs % (PANEL // 2) * 2 + outputs // (PANEL // 2)
        # Each section of a group is steps of one cell for each output: (first byte, steps, bytes of a cell).
        sections = {
            Format.int8: [(0, GROUP // 4, 4), (GROUP * PANEL, 1, 2)],
            Format.f32: [(0, GROUP, 4)],
        }.get(self.format, [(0, GROUP, 2)])
        places = np.arange(len(rows))
        for start, steps, size in sections:
            into, out_of = (
                panels[..., start : start + steps * PANEL * size]
                .view(f"u{size}")
                .reshape(len(panels), -1, steps, PANEL)
                for panels in (target, source)
            )
            into[places // PANEL, ..., outputs[places % PANEL]] = out_of[
                rows // PANEL, ..., outputs[rows % PANEL]
            ]

    def _matrix(self, panels: NDArray[np.uint8], memory: NDArray[np.uint8]) -> Matrix:
        scales = self.input_scales.within(memory) if self.input_scales else None
        order = self.input_order.within(memory).view(np.int32) if self.input_order else None
        return Matrix(panels, self.format, scales, order)


class WeightLayout:
    """Tensors are keyed by the checkpoint names that they stack, and lie in the order a step reads them."""

    def __init__(self, model: Model, quantization: str, graphs: Sequence[Graph] = ()) -> None:
        """`graphs` are the parts of the model to hold, if not all of it."""
        self.size = 0
        self.matrices: dict[Names, MatrixSlot] = {}
        self.vectors: dict[Names, VectorSlot] = {}
        self._tensors, self._quantized = model.checkpoint.tensors, model.checkpoint.quantized
        body = None if quantization == "none" else Format[quantization]
        # An error in the head goes straight into the logits, so it keeps 8 bits.
        ends = body and Format.int8
        program = model.program
        graphs = graphs or program.graphs
        for graph in graphs:
            # An encoder runs over many rows at once, where 4 bits would save no time.
            self._add_graph(graph, ends if graph is program.encoder else body, ends)
        if any(isinstance(graph, Program) for graph in graphs):
            self._add_matrix(program.head.weights, ends, gated=False)

    def count(self, name: str) -> int:
        return math.prod(self._tensors[name].shape)

    def _add_graph(self, graph: Graph, layers: Format | None, tables: Format | None) -> None:
        for role, names, gated, *_ in (tensor for op in graph.body for tensor in op.tensors):
            if role == "table":
                self._add_matrix(names, tables or self._float_format(names), gated)
            elif role == "matrix":
                panels = self._add_matrix(names, layers, gated).shape[0]
            elif names not in self.vectors:
                size = panels * PANEL if role == "bias" else sum(map(self.count, names))
                self.vectors[names] = self._vector(size)._replace(gated=gated)

    def _add_matrix(self, names: Names, format: Format | None, gated: bool) -> MatrixSlot:
        if names not in self.matrices:
            parts = [self._tensors[name] for name in names]
            columns = round_up(parts[0].shape[1], GROUP)
            scales, order = self._vector(columns) if format in (Format.int8, Format.int4) else None, None
            if format is None and (stored := arrange([self._quantized.get(name) for name in names])):
                format, order = stored.format, None if stored.order is None else self._vector(columns)
            format = format or self._float_format(names)
            rows = round_up(sum(part.shape[0] for part in parts), PANEL)
            shape = (rows // PANEL, columns // GROUP, group_bytes(format))
            self.matrices[names] = MatrixSlot(
                self._take(math.prod(shape)), format, shape, gated, scales, order
            )
        return self.matrices[names]

    def _float_format(self, names: Names) -> Format:
        stored = {self._tensors[name].dtype for name in names}
        return _FLOAT_FORMATS[stored.pop()] if len(stored) == 1 else Format.f32

    def _vector(self, size: int) -> VectorSlot:
        size = round_up(size, GROUP)
        return VectorSlot(self._take(4 * size), size)

    def _take(self, size: int) -> int:
        self.size += size
        return self.size - size


# MERGED: Reads a checkpoint into its Layout, a few megabytes at a time.


Energies = Mapping[Names, NDArray[np.float64]]  # the mean square of each input channel of a matrix

_CHUNK_WEIGHTS = 1 << 21


def pack_weights(
    machine: Machine,
    checkpoint: Checkpoint,
    layout: WeightLayout,
    memory: NDArray[np.uint8],
    input_scales: Energies,
) -> Energies:
    """Fills `memory`, and returns the energy of each matrix's columns. A matrix with no scales gets ones."""
    for names, vector in layout.vectors.items():
        slices = _slices(checkpoint, names, vector.gated, 0, vector.size)
        pieces = [checkpoint.read(name, rows).ravel() for name, rows in slices]
        vector.within(memory)[:] = _in_panel_order(pieces, vector.gated, vector.size)
    energies = {}
    for names, slot in layout.matrices.items():
        if slot.format in RUNS:
            _pack_levels(checkpoint, names, slot, memory)
            continue
        columns = checkpoint.tensors[names[0]].shape[1]
        scales = slot.input_scales.within(memory) if slot.input_scales else None
        if scales is not None:
            scales[:] = 1
            scales[:columns] = input_scales.get(names, 1)
        squares = np.zeros(columns)
        for first, weights in _chunks(checkpoint, names, slot):
            squares += np.square(weights[:, :columns]).sum(axis=0)
            machine.pack(
                slot.format, weights, scales, slot.within(memory)[first : first + len(weights) // PANEL]
            )
        energies[names] = squares / (slot.shape[0] * PANEL)
    return energies


def _pack_levels(checkpoint: Checkpoint, names: Names, slot: MatrixSlot, memory: NDArray[np.uint8]) -> None:
    arrangement = arrange([checkpoint.quantized[name] for name in names])
    assert arrangement
    if slot.input_order and arrangement.order is not None:
        order = slot.input_order.within(memory).view(np.int32)
        order[:] = np.concatenate([arrangement.order, np.arange(len(arrangement.order), len(order))])
    for first, count in _runs_of_panels(slot):
        pieces = [
            in_runs(checkpoint.quantized[name], rows, arrangement)
            for name, rows in _slices(checkpoint, names, slot.gated, first * PANEL, count * PANEL)
        ]
        codes, words = (
            _in_panel_order(parts, slot.gated, count * PANEL) for parts in zip(*pieces, strict=True)
        )
        write_panels(slot.format, codes, words, slot.within(memory)[first : first + count])


def _chunks(
    checkpoint: Checkpoint, names: Names, slot: MatrixSlot
) -> Iterator[tuple[int, NDArray[np.float32]]]:
    """Runs of whole panels, padded with zeros, each with the number of its first."""
    for first, count in _runs_of_panels(slot):
        slices = _slices(checkpoint, names, slot.gated, first * PANEL, count * PANEL)
        values = _in_panel_order([checkpoint.read(*each) for each in slices], slot.gated, count * PANEL)
        padding = slot.shape[1] * GROUP - values.shape[1]
        yield first, np.pad(values, ((0, 0), (0, padding))) if padding else values


def _runs_of_panels(slot: MatrixSlot) -> Iterator[tuple[int, int]]:
    panels, groups, _ = slot.shape
    most = max(1, _CHUNK_WEIGHTS // (PANEL * groups * GROUP))
    return ((first, min(most, panels - first)) for first in range(0, panels, most))


def _slices(
    checkpoint: Checkpoint, names: Names, gated: bool, start: int, count: int
) -> Iterator[tuple[str, slice]]:
    """Where `count` rows in panel order come from."""
    for name in names:
        height = checkpoint.tensors[name].shape[0]
        begin, end = (start // 2, (start + count) // 2) if gated else (max(start, 0), start + count)
        if begin < min(end, height):
            yield name, slice(begin, min(end, height))
        start -= 0 if gated else height


def _in_panel_order(pieces: Sequence[NDArray[Any]], gated: bool, count: int) -> NDArray[Any]:
    """Stacked or, if gated, by turns of half a panel. Rows of zeros make up the count."""
    row_shape, dtype = pieces[0].shape[1:], pieces[0].dtype
    if not gated:
        missing = np.zeros((count - sum(map(len, pieces)), *row_shape), dtype)
        return pieces[0] if len(pieces[0]) == count else np.concatenate([*pieces, missing])
    halves = np.zeros((2, count // 2, *row_shape), dtype)
    halves[:, : len(pieces[0])] = pieces
    return halves.reshape(2, -1, PANEL // 2, *row_shape).swapaxes(0, 1).reshape(count, *row_shape)
