"""A model's weights on the GPU, and the format that each matrix gets.

There is one quantizer, which is the CPU's. For int8 and int4 it packs and caches the weights as it would for
itself, and the GPU takes its levels and scales from there.
"""

from collections.abc import Sequence
from functools import cache, partial
from importlib.metadata import version

import numpy as np
import torch
import triton
from xxhash import xxh3_128_hexdigest

from fleetwing.backends.base import warn_of_rounded
from fleetwing.backends.cpu.loading import Balancing, load_weights
from fleetwing.backends.cpu.runner import CPUDevice
from fleetwing.backends.cpu.weights import Names, WeightLayout
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.matrix import CUDAMatrix, Format, rotation_of
from fleetwing.ir.ops import Attention, Tensor, TensorRole, by_expert
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.quantization import RECIPES
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.quantized import Encoding

_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
# The format that holds each kind of a checkpoint's codes, and their bits.
_AS_STORED: dict[Encoding, tuple[Format, int]] = {
    "uint4": ("uint4", 4),
    "nvfp4": ("nvfp4", 4),
    "sint8": ("int8", 8),
    "e4m3": ("e4m3", 8),
}
_ROTATED: dict[str, Format] = {"int8": "rotated8", "int4": "rotated4"}  # by the CPU's names


class CUDAWeights:
    """The tensors of some parts of a model, keyed by the names that they stack.

    All their memory is allocated before any is filled, so a model that does not fit fails at once. The
    matrices that a `lender` has are shared with it, and count as its memory.
    """

    def __init__(
        self,
        device: CUDADevice,
        model: Model,
        quantization: str,
        parts: Sequence[Graph],
        lender: "CUDAWeights | None" = None,
        balancing: Balancing | None = None,  # for a part of a split model
    ) -> None:
        self._device, self.checkpoint, self._digest = device, model.checkpoint, ""
        self._recipe, graphs = RECIPES[quantization], [graph for part in parts for graph in part.graphs]
        program, tensors = model.program, model.checkpoint.tensors
        # Formats follow from the whole model, so that a part of it computes as the whole does.
        self._tables = {table.names for table in program.all_tensors("table")}
        self._unrounded = {op.weights for graph in program.graphs for op in graph.unrounded}
        self._usual_type = _TYPES.get(tensors[min(self._tables)[0]].dtype, torch.bfloat16)

        def stacks(*roles: TensorRole) -> dict[Names, Tensor]:
            return {tensor.names: tensor for graph in graphs for tensor in graph.tensors(*roles)}

        needed, lent = stacks("matrix") | stacks("table"), lender.matrices if lender else {}
        self._balancing, self._rotation_of = balancing, cache(partial(rotation_of, device))
        self._layout = None
        if self._recipe.layers:
            self._layout = WeightLayout(model, quantization, CPUDevice().instruction_set, parts, lent)
        self._own = {names: self._matrix(each) for names, each in needed.items() if names not in lent}
        self.matrices: dict[Names, CUDAMatrix] = {
            names: lent.get(names) or self._own[names] for names in needed
        }
        # The kernels read a key bias as waves, which the attention's launcher makes from the checkpoint.
        unread = {(op.key_bias,) for graph in graphs for op in graph.ops_of(Attention)}
        vectors = [names for names in stacks("vector") if names not in unread]
        self.vectors = {
            names: device.empty(self.checkpoint.size(names), dtype=torch.float32)
            for names in dict.fromkeys([*vectors, *stacks("bias")])
        }
        self.nbytes = sum(each.nbytes for held in (self._own, self.vectors) for each in held.values())

    def load(self) -> str:
        """Fills the memory, once. Returns a digest of the checkpoint, its formats here and the kernels."""
        if self._digest:
            return self._digest
        digest, packed = self.checkpoint.digest(), None
        if self._layout:
            packed = load_weights(CPUDevice().start_threads(), self._layout, self._balancing)
        rounded = {names: m.nbytes for names, m in self._own.items() if m.format == "int8"}
        warn_of_rounded(
            self.checkpoint, {k: v for k, v in rounded.items() if _is_encoded(self.checkpoint, k)}
        )
        for matrix in self._own.values():
            if packed and matrix.rotation:
                matrix.load_rotated(packed.memory)
            else:
                matrix.load()
        for names, vector in self.vectors.items():
            values = np.concatenate([self.checkpoint.read(name).ravel() for name in names])
            vector.copy_(torch.from_numpy(values))
        self.checkpoint.require_unchanged(digest)
        kernels = version("fleetwing"), triton.__version__, self._device.capability
        formats = [(matrix.format, matrix.operand) for matrix in self.matrices.values()]
        self._digest = xxh3_128_hexdigest(
            repr((digest, packed and packed.checksum, formats, kernels)).encode()
        )
        return self._digest

    def vector(self, *names: str | None) -> torch.Tensor | None:
        return self.vectors[tuple(filter(None, names))] if any(names) else None

    def _matrix(self, tensor: Tensor) -> CUDAMatrix:
        checkpoint, names, bits = self.checkpoint, tensor.names, self._recipe.bits
        # A router is never rounded: it is small, and an error in it changes which experts run.
        is_unrounded = names in self._unrounded
        is_exact = is_unrounded or self._recipe.layers is None
        hold = partial(CUDAMatrix, self._device, checkpoint, tensor)
        parts = [checkpoint.quantized.get(name) for name in names]
        types = {
            self._usual_type if part else _TYPES.get(checkpoint.tensors[name].dtype, self._usual_type)
            for name, part in zip(names, parts, strict=True)
        }
        own_type = types.pop() if len(types) == 1 else torch.float32
        short_type = torch.float16 if own_type is torch.float16 else torch.bfloat16
        if names not in self._tables:
            if (kind := _shared_encoding(checkpoint, tensor)) and (is_exact or bits == _AS_STORED[kind][1]):
                return hold(_AS_STORED[kind][0], short_type, keeps_codes=True)
            # Any other format would hold MXFP4 worse, and hardly smaller.
            stored = (checkpoint.tensors[name] for name in names)
            if all(each.dtype == "MXFP4" and each.read_encoded for each in stored):
                return hold("e2m1", short_type)
        if self._layout and not is_unrounded and (slot := self._layout.slots(names)[0]).format.is_rotated:
            rotation = self._rotation_of(slot.format, slot.columns, short_type)
            return hold(_ROTATED[slot.format.name], short_type, rotated=(slot, rotation))
        if not _is_encoded(checkpoint, names):
            return hold("float", own_type)
        return hold("float", torch.float32) if is_unrounded else hold("int8", short_type)


def _is_encoded(checkpoint: Checkpoint, names: Sequence[str]) -> bool:
    """Whether any of these has one of GGUF's quantized types."""
    return any(checkpoint.tensors[name].dtype not in _TYPES for name in names)


def _shared_encoding(checkpoint: Checkpoint, tensor: Tensor) -> Encoding | None:
    """How a stack's tensors are quantized, if one matrix can hold their codes.

    Those of one expert must have the same groups. Another expert's may be in another order.
    """
    parts = checkpoint.quantized_parts(tensor.names)
    if not parts or any(part.kind != parts[0].kind for part in parts):
        return None
    if not all(map(parts[0].takes_same_input, parts)):
        return None
    sizes = np.bincount(parts[0].groups)
    for own in by_expert(tensor.names, tensor.experts):
        first, *others = (checkpoint.quantized[name].groups for name in own)
        if not np.array_equal(np.bincount(first), sizes) or any((other != first).any() for other in others):
            return None
    return parts[0].kind
