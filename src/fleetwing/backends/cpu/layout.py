"""Where each packed tensor lies in one block of memory. The Program and the format decide it alone."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import GROUP, PANEL, Format, Matrix, group_bytes
from fleetwing.models import Model
from fleetwing.models.program import Embed, Linear, Norm

Names = tuple[str, ...]
_STORED_FORMATS = {"BF16": Format.bf16, "F16": Format.f16, "F32": Format.f32}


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

    def within(self, memory: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return memory[self.offset : self.offset + math.prod(self.shape)].reshape(self.shape)

    def native(self, memory: NDArray[np.uint8]) -> Matrix:
        scales = self.input_scales.within(memory) if self.input_scales else None
        return Matrix(self.within(memory), self.format, scales)


class Layout:
    """Tensors are keyed by the checkpoint names that they stack, and lie in the order a step reads them."""

    def __init__(self, model: Model, quantization: str) -> None:
        self.size = 0
        self.matrices: dict[Names, MatrixSlot] = {}
        self.vectors: dict[Names, VectorSlot] = {}
        self._tensors = model.checkpoint.tensors
        body = None if quantization == "none" else Format[quantization]
        # An error in the head goes straight into the logits, so it keeps 8 bits.
        ends = body and Format.int8
        for op in model.program.body:
            match op:
                case Embed():
                    self._add_matrix((op.table,), ends, gated=False)
                case Norm():
                    self.vectors[(op.weight,)] = self._vector(op.input.width)
                case Linear():
                    panels = self._add_matrix(op.weights, body, op.gated).shape[0]
                    if op.biases:
                        self.vectors[op.biases] = self._vector(panels * PANEL)._replace(gated=op.gated)
        self._add_matrix(model.program.head.weights, ends, gated=False)

    def _add_matrix(self, names: Names, format: Format | None, gated: bool) -> MatrixSlot:
        if names not in self.matrices:
            parts = [self._tensors[name] for name in names]
            columns = round_up(parts[0].shape[1], GROUP)
            scales = self._vector(columns) if format else None
            if format is None:
                stored = {part.dtype for part in parts}
                format = _STORED_FORMATS[stored.pop()] if len(stored) == 1 else Format.f32
            rows = round_up(sum(part.shape[0] for part in parts), PANEL)
            shape = (rows // PANEL, columns // GROUP, group_bytes(format))
            self.matrices[names] = MatrixSlot(self._take(math.prod(shape)), format, shape, gated, scales)
        return self.matrices[names]

    def _vector(self, size: int) -> VectorSlot:
        size = round_up(size, GROUP)
        return VectorSlot(self._take(4 * size), size)

    def _take(self, size: int) -> int:
        self.size += size
        return self.size - size
