"""Every tensor that some graphs of a model name, on the card, in the format that the options ask for."""

from collections.abc import Sequence
from importlib.metadata import version

import numpy as np
import torch
import triton
from xxhash import xxh3_128_hexdigest

from fleetwing.backends.cuda.device import Device
from fleetwing.backends.cuda.matrix import Format, Matrix
from fleetwing.ir.program import Attention, Embed, Graph, Linear, Norm, Op
from fleetwing.models import Model
from fleetwing.sources.digest import checkpoint_digest, require_unchanged

Names = tuple[str, ...]
_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Weights:
    """Keyed by the names that they stack. Memory is taken before any is filled, so a misfit shows at once."""

    def __init__(self, device: Device, model: Model, quantization: str, graphs: Sequence[Graph]) -> None:
        self._device, self.checkpoint, self._quantization = device, model.checkpoint, quantization
        program, tensors = model.program, model.checkpoint.tensors
        ops = [op for graph in graphs for op in graph.ops]
        # Formats follow from the whole model, so that a part of it computes as the whole does.
        self._tables = {(op.table,) for each in program.graphs for op in each.ops if isinstance(op, Embed)}
        self._ends = {*self._tables, program.head.weights}
        self._usual_type = _TYPES[tensors[min(self._tables)[0]].dtype]
        tables = sorted({(op.table,) for op in ops if isinstance(op, Embed)})
        stacks = dict.fromkeys([*(op.weights for op in ops if isinstance(op, Linear)), *tables])
        self.matrices = {names: self._matrix(names) for names in stacks}
        self.vectors = {
            names: device.empty(sum(int(np.prod(tensors[n].shape)) for n in names), dtype=torch.float32)
            for names in dict.fromkeys(names for op in ops for names in _vectors(op) if names)
        }
        self.nbytes = sum(each.nbytes for held in (self.matrices, self.vectors) for each in held.values())

    def load(self) -> str:
        """Gives a digest of the checkpoint, of its formats here, and of the kernels that will use it."""
        digest = checkpoint_digest(self.checkpoint)
        for matrix in self.matrices.values():
            matrix.load()
        for names, vector in self.vectors.items():
            values = np.concatenate([self.checkpoint.read(name).ravel() for name in names])
            vector.copy_(torch.from_numpy(values))
        require_unchanged(self.checkpoint, digest)
        kernels = version("fleetwing"), triton.__version__, self._device.capability
        formats = [(matrix.format, matrix.operand) for matrix in self.matrices.values()]
        return xxh3_128_hexdigest(repr((digest, formats, kernels)).encode())

    def vector(self, *names: str | None) -> torch.Tensor | None:
        return self.vectors[tuple(filter(None, names))] if any(names) else None

    def _matrix(self, names: Names) -> Matrix:
        checkpoint, asked = self.checkpoint, self._quantization
        parts = [checkpoint.quantized.get(name) for name in names]
        types = {
            self._usual_type if part else _TYPES[checkpoint.tensors[name].dtype]
            for name, part in zip(names, parts, strict=True)
        }
        own_type = types.pop() if len(types) == 1 else torch.float32
        short_type = torch.float16 if own_type is torch.float16 else torch.bfloat16
        if (
            (stored := parts[0])
            and names not in self._tables
            and (asked in ("auto", "none") or (asked, stored.kind) in (("int4", "uint4"), ("int8", "e4m3")))
            and all(p and p.kind == stored.kind and np.array_equal(p.groups, stored.groups) for p in parts)
        ):
            return Matrix(self._device, checkpoint, names, stored.kind, short_type, stored)
        if asked in ("auto", "none"):
            return Matrix(self._device, checkpoint, names, "float", own_type)
        # An error in the head goes straight into the logits, so it keeps 8 bits.
        format: Format = "int8" if asked == "int8" or names in self._ends else "uint4"
        return Matrix(self._device, checkpoint, names, format, short_type)


def _vectors(op: Op) -> list[Names]:
    match op:
        case Norm():
            return [(op.weight,), (op.bias,) if op.bias else ()]
        case Linear():
            return [op.biases]
        case Attention():
            return [(op.norms.query, op.norms.key) if op.norms else (), (op.bias,) if op.bias else ()]
        case _:
            return []
