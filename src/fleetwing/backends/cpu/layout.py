"""Where each packed tensor lies in one block of memory. The Program and the format decide it alone."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import GROUP, PANEL, Format, Matrix, group_bytes
from fleetwing.backends.cpu.stored import RUNS, arrange, copy_rows
from fleetwing.ir.program import Attention, Embed, Graph, Linear, Norm, Program
from fleetwing.models import Model
from fleetwing.system import reserve_memory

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


class Layout:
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
        for op in graph.body:
            match op:
                case Embed():
                    self._add_matrix((op.table,), tables or self._float_format((op.table,)), gated=False)
                case Norm():
                    self._add_vectors(op.weight, op.bias)
                case Attention():
                    self._add_vectors(op.bias, op.key_bias, *(op.norms[:2] if op.norms else ()))
                case Linear():
                    panels = self._add_matrix(op.weights, layers, op.gated).shape[0]
                    if op.biases:
                        self.vectors[op.biases] = self._vector(panels * PANEL)._replace(gated=op.gated)

    def _add_vectors(self, *names: str | None) -> None:
        for name in names:
            if name and (name,) not in self.vectors:
                self.vectors[(name,)] = self._vector(self.count(name))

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
