"""A model's weights on the CPU: where each tensor lies in one block of memory, and how it gets there.

Python chooses each matrix's format and reads the checkpoint. How the bytes lie within a panel of 32 rows is
known only to the table in native/formats, which this module asks for sizes and traits, and packs through.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from hashlib import shake_128
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import GROUP, PANEL, CPUContext, Matrix, WeightFormat, weight_formats
from fleetwing.backends.sizes import ceil_div, round_up
from fleetwing.errors import ModelError
from fleetwing.ir.ops import Experts, Linear, Tensor, by_expert
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.quantization import Recipe, recipe_for
from fleetwing.sources.checkpoint import FLOAT_TYPES, Checkpoint
from fleetwing.sources.quantized import QuantizedMatrix
from fleetwing.system import reserve_memory

Names = tuple[str, ...]  # of the checkpoint's tensors that a matrix or a vector stacks
PerChannel = Mapping[Names, NDArray[np.float64]]  # a number for each input channel of each matrix

_CHUNK_WEIGHTS = 1 << 21  # that are read and packed at a time


class VectorSlot(NamedTuple):
    """The place of an fp32 vector in the weights' memory."""

    offset: int
    size: int
    gated: bool = False
    experts: int = 1  # Each has an equal part, of whole panels.

    def within(self, memory: NDArray[np.uint8]) -> NDArray[np.float32]:
        return memory[self.offset : self.offset + 4 * self.size].view(np.float32)


class MatrixSlot(NamedTuple):
    """The place and the format of a packed matrix in the weights' memory."""

    offset: int
    format: WeightFormat
    panels: int
    columns: int  # padded to whole groups
    gated: bool
    input_scales: VectorSlot | None
    input_order: VectorSlot | None  # of int32
    experts: int = 1  # Each has an equal run of the panels.

    @property
    def nbytes(self) -> int:
        return self.panels * self.format.panel_bytes(self.columns)

    def within(self, memory: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return memory[self.offset : self.offset + self.nbytes].reshape(self.panels, -1)

    def native(self, memory: NDArray[np.uint8]) -> Matrix:
        return self._matrix(self.within(memory), memory)

    def native_rows(self, memory: NDArray[np.uint8], rows: NDArray[np.int32]) -> tuple[Matrix, int]:
        """A matrix of just these ascending rows, bit for bit, and the memory that it adds."""
        count = ceil_div(len(rows), PANEL)
        if rows[-1] + 1 == len(rows) == count * PANEL:
            return self._matrix(self.within(memory)[:count], memory), 0
        panels = np.frombuffer(reserve_memory(count * self.format.panel_bytes(self.columns)), np.uint8)
        panels = panels.reshape(count, -1)
        self.native(memory).copy_rows(np.resize(rows, count * PANEL), panels)
        return self._matrix(panels, memory), panels.nbytes

    def _matrix(self, panels: NDArray[np.uint8], memory: NDArray[np.uint8]) -> Matrix:
        scales = self.input_scales.within(memory) if self.input_scales else None
        order = self.input_order.within(memory).view(np.int32) if self.input_order else None
        return Matrix(self.format, self.columns, panels, scales, order)


class WeightLayout:
    """The slots of a model's tensors, in the order that a step reads them. Making one reads no weights.

    `parts` are the runs of layers to hold, if not the whole model. The tensors that an op stacks are one
    matrix, unless they are stored in different types. `borrowed` stacks lie in another layout.
    """

    def __init__(
        self,
        model: Model,
        quantization: str,
        instruction_set: str,
        parts: Sequence[Graph] = (),
        borrowed: Collection[Names] = (),
    ) -> None:
        self.model, self.quantization, self.instruction_set = model, quantization, instruction_set
        self.formats = weight_formats(instruction_set)
        self.size = 0
        self.matrices: dict[Names, MatrixSlot] = {}
        self.stacks: dict[Names, list[Names]] = {}  # the matrices that an op's tensors became
        self.vectors: dict[Names, VectorSlot] = {}
        program, checkpoint = model.program, model.checkpoint
        recipe = recipe_for(quantization, program.hidden_size, checkpoint.quant_method)
        head = program.head and program.head.weights
        for graph in (graph for part in parts or [program] for graph in part.graphs):
            special = _feed_forward_formats(graph, recipe)
            for tensor in (tensor for tensor in graph.tensors() if tensor.names not in borrowed):
                if tensor.role in ("matrix", "table"):
                    format = (
                        recipe.encoder
                        if graph is program.encoder
                        else special.get(tensor.names, recipe.layers)
                    )
                    is_head = tensor.role == "table" or tensor.names == head
                    panels = self._add_stack(tensor, recipe.head if is_head else format)
                elif tensor.names not in self.vectors:
                    size = panels * PANEL if tensor.role == "bias" else checkpoint.size(tensor.names)
                    self.vectors[tensor.names] = self._vector(size, tensor.gated, tensor.experts)

    def slots(self, names: Names) -> list[MatrixSlot]:
        return [self.matrices[part] for part in self.stacks[names]]

    def _add_stack(self, tensor: Tensor, format_name: str | None) -> int:
        """Returns its number of panels."""
        tensors = self.model.checkpoint.tensors
        parts = [tuple(run) for _, run in groupby(tensor.names, lambda name: tensors[name].dtype)]
        is_cut_at_panels = not any(tensors[name].shape[0] % PANEL for name in tensor.names[:-1])
        if format_name or tensor.gated or tensor.experts > 1 or not is_cut_at_panels:
            parts = [tensor.names]
        self.stacks[tensor.names] = parts
        return sum(self._add_matrix(tensor._replace(names=part), format_name).panels for part in parts)

    def _add_matrix(self, tensor: Tensor, format_name: str | None) -> MatrixSlot:
        checkpoint, names = self.model.checkpoint, tensor.names
        if names not in self.matrices:
            shapes = [checkpoint.tensors[name].shape for name in by_expert(names, tensor.experts)[0]]
            # Experts keep their inner values in shared scratch, so they must write the padding too.
            multiple = PANEL if tensor.experts == 1 else GROUP * (1 + tensor.gated)
            panels = tensor.experts * round_up(sum(shape[0] for shape in shapes), multiple) // PANEL
            columns = round_up(shapes[0][1], GROUP)
            format = self.formats[format_name] if format_name else self._format_as_stored(tensor, columns)
            parts = checkpoint.quantized_parts(names)
            is_scaled = format.is_rotated or (format.stored_run and parts[0].input_scales is not None)
            scales = self._vector(columns) if is_scaled else None
            order = None if _input_order(format, parts) is None else self._vector(columns)
            offset = self._take(panels * format.panel_bytes(columns))
            self.matrices[names] = MatrixSlot(
                offset, format, panels, columns, tensor.gated, scales, order, tensor.experts
            )
        return self.matrices[names]

    def _format_as_stored(self, tensor: Tensor, columns: int) -> WeightFormat:
        """The smallest format that holds the checkpoint's values as they are.

        Where none does, fp32 serves. But GGUF's other types are for models that barely fit, and quantized
        experts are nearly all of a large model, so they get int8.
        """
        checkpoint = self.model.checkpoint
        dtypes = {checkpoint.tensors[name].dtype for name in tensor.names}
        parts = checkpoint.quantized_parts(tensor.names)
        fitting = (
            format
            for format in self.formats.values()
            if (_holds_codes(format, parts) if format.stored_run else dtypes == {format.holds})
            and (format.can_be_table or tensor.role != "table")
        )
        otherwise = self.formats["f32" if dtypes <= set(FLOAT_TYPES) else "int8"]
        best = min(fitting, key=lambda format: format.panel_bytes(columns), default=otherwise)
        is_widened = best.name == "f32" and any(name in checkpoint.quantized for name in tensor.names)
        return self.formats["int8"] if is_widened and tensor.experts > 1 else best

    def _vector(self, size: int, gated: bool = False, experts: int = 1) -> VectorSlot:
        size = round_up(size, GROUP)
        return VectorSlot(self._take(4 * size), size, gated, experts)

    def _take(self, size: int) -> int:
        self.size += size
        return self.size - size


def _feed_forward_formats(graph: Graph, recipe: Recipe) -> dict[Names, str | None]:
    """The formats of the matrices that have an activation, and of those that read one's output.

    The graph's `unrounded` products are kept as they are stored.
    """
    ups = {op.output: op for op in graph.ops_of(Linear) if op.activation != "none"}
    downs = {op.weights: recipe.down for op in graph.ops_of(Linear) if op.input in ups}
    formats = downs | {op.weights: recipe.up for op in ups.values()}
    formats |= {op.weights: None for op in graph.unrounded}
    for experts in graph.ops_of(Experts):
        formats |= {experts.ups: recipe.up, experts.downs: recipe.down}
    return formats


def _holds_codes(format: WeightFormat, parts: Sequence[QuantizedMatrix]) -> bool:
    """Whether a format can keep these tensors' codes and scales: none of its runs may span two groups."""
    if {part.kind for part in parts} != {format.holds}:
        return False
    if not all(map(parts[0].takes_same_input, parts)):
        return False
    groups, order = np.stack([part.groups for part in parts]), _input_order(format, parts)
    starts = np.flatnonzero(np.diff(groups if order is None else groups[:, order]).any(axis=0)) + 1
    return not (starts % format.stored_run).any()


def _input_order(format: WeightFormat, parts: Sequence[QuantizedMatrix]) -> NDArray[np.intp] | None:
    """The columns sorted by their groups, if the checkpoint mixes the groups and the format can sort them."""
    if not format.takes_input_order or not any((np.diff(part.groups) < 0).any() for part in parts):
        return None
    return np.lexsort([part.groups for part in parts])


def pack_weights(
    context: CPUContext,
    layout: WeightLayout,
    memory: NDArray[np.uint8],
    input_scales: PerChannel,
    matrices: Collection[Names] | None = None,
    advance: Callable[[int], None] = lambda _: None,
) -> PerChannel:
    """Fills `memory`, and returns the mean square of each column of the rotated matrices.

    A matrix that `input_scales` lacks gets only the random signs. Given `matrices`, it packs no others.
    `advance` is told the bytes of each piece that is done.
    """
    checkpoint, energies = layout.model.checkpoint, {}
    for names, vector in layout.vectors.items():
        parts = vector.within(memory).reshape(vector.experts, -1)
        for own, part in zip(by_expert(names, vector.experts), parts, strict=True):
            slices = _slices(checkpoint, own, vector.gated, 0, len(part))
            pieces = [checkpoint.read(name, rows).ravel() for name, rows in slices]
            part[:] = _in_panel_order(pieces, vector.gated, len(part))
    for names, slot in layout.matrices.items():
        if matrices is not None and names not in matrices:
            continue
        columns, scales = checkpoint.tensors[names[0]].shape[1], None
        stored = checkpoint.quantized_parts(names)
        order = _input_order(slot.format, stored)
        if slot.input_order and order is not None:
            slot.input_order.within(memory).view(np.int32)[:] = np.r_[order, columns : slot.columns]
        if slot.input_scales:
            scales = slot.input_scales.within(memory)
            if slot.format.is_rotated:
                scales[:] = _random_signs(slot.columns)
                scales[:columns] *= input_scales.get(names, 1)
            elif (own_scales := stored[0].input_scales) is not None:
                scales[:columns] = own_scales if order is None else own_scales[order]
        squares = np.zeros(columns)
        for first, rows in _source_rows(checkpoint, names, slot, order):
            if slot.format.is_rotated:
                squares += np.einsum("rc,rc->c", rows, rows)[:columns]
            panels = slot.within(memory)[first : first + len(rows) // PANEL]
            source = np.ascontiguousarray(rows).view(np.uint8)
            if not context.pack(slot.format, slot.columns, source, scales, panels):
                own = by_expert(names, slot.experts)[first * slot.experts // slot.panels]
                file = checkpoint.tensors[own[0]].file
                raise ModelError(f"Tensor {' or '.join(own)} holds NaN or infinity; {file} is damaged")
            advance(panels.nbytes)
        if slot.format.is_rotated:
            energies[names] = squares / (slot.panels * PANEL)
    return energies


def read_codes(
    slot: MatrixSlot, memory: NDArray[np.uint8], heights: Sequence[int]
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.uint8], NDArray[np.float32]]]:
    """A rotated matrix's codes and row scales, in pieces, each with its rows' places in the stack."""
    rows = np.split(np.arange(1, sum(heights) + 1), np.cumsum(heights)[:-1])  # Padding will be 0.
    each, count = len(rows) // slot.experts, slot.panels // slot.experts * PANEL
    experts = (rows[first : first + each] for first in range(0, len(rows), each))
    places = np.concatenate([_in_panel_order(own, slot.gated, count) for own in experts])
    most = ceil_div(4 * _CHUNK_WEIGHTS, PANEL * slot.columns)
    for first in range(0, slot.panels, most):
        own = places[first * PANEL : (first + most) * PANEL]
        codes, scales = np.empty((len(own), slot.columns), np.uint8), np.empty(len(own), np.float32)
        slot.format.read_codes(slot.within(memory)[first : first + most], codes, scales)
        if own.all():
            yield own - 1, codes, scales
        elif (real := own > 0).any():
            yield own[real] - 1, codes[real], scales[real]


def _random_signs(count: int) -> NDArray[np.float64]:
    """Always the same ones. Without them, the rotation would gather a row's mean into one channel."""
    return 1.0 - 2.0 * np.unpackbits(np.frombuffer(shake_128().digest(count // 8), np.uint8))


def _source_rows(
    checkpoint: Checkpoint, names: Names, slot: MatrixSlot, order: NDArray[np.intp] | None
) -> Iterator[tuple[int, NDArray[Any]]]:
    """The rows that a format packs, for a few panels at a time, with the number of the first panel."""

    def read(name: str, rows: slice) -> NDArray[Any]:
        if slot.format.stored_run:
            return _stored_rows(checkpoint.quantized[name], rows, slot.format.stored_run, order)
        tensor = checkpoint.tensors[name]
        values = (_reader_as_stored(checkpoint, name, slot) or tensor.read)(rows)
        padding = values.shape[1] * slot.columns // tensor.shape[1] - values.shape[1]
        return np.pad(values, ((0, 0), (0, padding))) if padding else values

    # Rows that stay encoded are smaller. And threads that fill the same huge page would wait for each other.
    is_encoded = all(_reader_as_stored(checkpoint, name, slot) for name in names)
    most = max(1, _CHUNK_WEIGHTS * (4 if is_encoded else 1) // (PANEL * slot.columns))
    most, panels = round_up(most, 4), slot.panels // slot.experts  # so that no chunk is all padding
    for expert, own in enumerate(by_expert(names, slot.experts)):
        for first in range(0, panels, most):
            count = min(most, panels - first) * PANEL
            pieces = [read(*each) for each in _slices(checkpoint, own, slot.gated, first * PANEL, count)]
            yield expert * panels + first, _in_panel_order(pieces, slot.gated, count)


def _reader_as_stored(checkpoint: Checkpoint, name: str, slot: MatrixSlot) -> Callable[[slice], Any] | None:
    """What reads a GGUF tensor's own bytes, if its format is packed from those."""
    tensor = checkpoint.tensors[name]
    return tensor.read_encoded if tensor.dtype == slot.format.holds else None


def _stored_rows(
    part: QuantizedMatrix, rows: slice, run: int, order: NDArray[np.intp] | None
) -> NDArray[np.uint8]:
    """Rows of codes, then a scale for each `run` columns, then as many zero points, in whole groups.

    A global scale comes last.
    """
    codes, scales, zeros = part.read(rows)
    groups = part.groups
    if order is not None:
        codes, groups = codes.take(order, axis=1), groups[order]
    filler = zeros[:, groups[-1:]].repeat(-len(groups) % GROUP, axis=1)
    runs = np.pad(groups, (0, filler.shape[1]), "edge")[::run]
    sections = [codes, filler, scales.take(runs, axis=1).view(np.uint8), zeros.take(runs, axis=1)]
    if part.read_global_scale:
        sections.append(np.full((len(codes), 1), part.read_global_scale(), np.float32).view(np.uint8))
    return np.hstack(sections)


def _slices(
    checkpoint: Checkpoint, names: Names, gated: bool, start: int, count: int
) -> Iterator[tuple[str, slice]]:
    """The tensors and rows that `count` rows in panel order come from."""
    for name in names:
        height = checkpoint.tensors[name].shape[0]
        begin, end = (start // 2, (start + count) // 2) if gated else (max(start, 0), start + count)
        if begin < min(end, height):
            yield name, slice(begin, min(end, height))
        start -= 0 if gated else height


def _in_panel_order(pieces: Sequence[NDArray[Any]], gated: bool, count: int) -> NDArray[Any]:
    """The pieces stacked or, if gated, interleaved by half a panel. Rows of zeros make up the count."""
    row_shape, dtype = pieces[0].shape[1:], pieces[0].dtype
    if not gated:
        missing = np.zeros((count - sum(map(len, pieces)), *row_shape), dtype)
        return pieces[0] if len(pieces[0]) == count else np.concatenate([*pieces, missing])
    half = PANEL // 2
    panels = np.empty((count // PANEL, 2, half, *row_shape), dtype)
    for index, piece in enumerate(pieces):
        panels[:, index] = _in_panel_order([piece], False, count // 2).reshape(-1, half, *row_shape)
    return panels.reshape(count, *row_shape)
