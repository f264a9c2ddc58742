"""A model's weights on the GPU: the format of each matrix, and how a checkpoint's tensors are converted."""

from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from typing import Literal

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from fleetwing.backends.base import warn_of_rounded
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.sizes import round_up
from fleetwing.errors import ModelError
from fleetwing.ir.ops import Attention, Tensor, TensorRole, by_expert
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.quantization import RECIPES
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.quantized import Encoding

Names = tuple[str, ...]
Format = Literal["float", "int8", "uint4", "e4m3", "e2m1"]

_TYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}
_STORED_BITS = {"uint4": 4, "e4m3": 8}  # of the kinds of quantized tensor that the kernel reads as they are
_OWN_GROUP = 64
_GGUF_GROUP = 32  # as in its types, so that Q8_0 keeps its levels
_LARGEST_EXPONENT = 240  # of MXFP4's scales, with 127 added. A larger one would overflow in "e2m1".
_GROUPS = (128, 64, 32)  # that the kernel takes
_PIECE = 1 << 24  # weights that are converted at a time
_CLIPS = (1.0, 0.95, 0.9, 0.85, 0.8)  # At 4 bits, the shares of a group's range that are tried.


class CUDAMatrix:
    """Some stacked weight matrices on the GPU, in one format.

    `weights` is [output, depth]. If they are quantized, `scales` is [group of columns, output].

    - "int8": a byte is its level plus 128.
    - "e4m3": a byte is the code, and the scale is 256 times the true one.
    - "uint4": byte j of a group has column j in its low half, and j + group / 2 in its high half. The lowest
      four bits of the scale are the zero point.
    - "e2m1": MXFP4's 4-bit floats, placed as in "uint4". The scale is 2**14 times the true one.

    Several `experts` lie one below the other. If there is an `order`, it gives for each expert the input
    column for each of ours, or -1 for one that is padding.
    """

    def __init__(
        self,
        device: CUDADevice,
        checkpoint: Checkpoint,
        tensor: Tensor,
        format: Format,
        operand: torch.dtype,
        *,
        keeps_codes: bool = False,
    ) -> None:
        """With `keeps_codes`, the levels and scales are those of the checkpoint's `quantized` matrices."""
        self.format, self.operand, names = format, operand, tensor.names
        self.heights = [checkpoint.tensors[name].shape[0] for name in names]
        self.height, self.columns = sum(self.heights), checkpoint.tensors[names[0]].shape[1]
        self._device, self._checkpoint, self._names, self._keeps_codes = (
            device,
            checkpoint,
            names,
            keeps_codes,
        )
        self.group = _GGUF_GROUP if format != "uint4" and _is_encoded(checkpoint, names) else _OWN_GROUP
        orders = np.arange(self.columns)[None]
        if keeps_codes:
            firsts = (checkpoint.quantized[own[0]] for own in by_expert(names, tensor.experts))
            self.group, orders = _arrange([first.groups for first in firsts])
        self.depth = round_up(orders.shape[1], 16 if format == "float" else self.group)
        padded = np.pad(orders, ((0, 0), (0, self.depth - orders.shape[1])), constant_values=-1)
        self._orders = np.broadcast_to(padded.astype(np.int32), (tensor.experts, self.depth))
        self.order = None
        if not np.array_equal(orders, np.arange(self.columns)[None]):
            self.order = device.upload(self._orders)
        cells = self.depth // 2 if format in ("uint4", "e2m1") else self.depth
        self.weights = device.empty(self.height, cells, dtype=operand if format == "float" else torch.uint8)
        self.scales = None
        if format != "float":
            self.scales = device.empty(self.depth // self.group, self.height, dtype=torch.float32)

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in (self.weights, self.scales, self.order) if part is not None)

    def load(self) -> None:
        step, top = max(1, _PIECE // self.depth), 0
        for name, height in zip(self._names, self.heights, strict=True):
            for start in range(0, height, step):
                rows = slice(start, min(start + step, height))
                self._load_rows(name, rows, slice(top + rows.start, top + rows.stop))
            top += height

    def _load_rows(self, name: str, rows: slice, into: slice) -> None:
        if self.format == "e2m1":
            codes, scales = map(self._upload, _mxfp4_rows(self._checkpoint, name, rows))
        elif self._keeps_codes:
            stored = self._checkpoint.quantized[name]
            order, levels = self._orders[into.start * len(self._orders) // self.height], stored.read(rows)
            groups = stored.groups[order[:: self.group]]
            ordered = levels.codes if self.order is None else levels.codes.take(order, axis=1)
            arrays = ordered, levels.scales[:, groups], levels.zeros[:, groups]
            codes, scales, zeros = map(self._upload, arrays)
            codes = self._padded(codes)
        else:
            values = self._padded(self._upload(self._checkpoint.read(name, rows)))
            if self.format == "float":
                self.weights[into] = values
                return
            grouped = values.view(len(values), -1, self.group)
            codes, scales, zeros = _to_8_bits(grouped) if self.format == "int8" else _to_4_bits(grouped)
        if self.format == "uint4":
            low, high = codes.reshape(len(codes), -1, 2, self.group // 2).unbind(2)
            codes = low | high << 4
            scales = (scales.view(torch.int32) & -16 | zeros.int()).view(torch.float32)
        assert self.scales is not None
        self.weights[into] = codes.reshape(len(codes), -1)
        self.scales[:, into] = (scales * 256 if self.format == "e4m3" else scales).T

    def _upload(self, values: object) -> torch.Tensor:
        return self._device.upload(np.asarray(values))

    def _padded(self, values: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(values, (0, self.depth - values.shape[1]))


def _is_encoded(checkpoint: Checkpoint, names: Sequence[str]) -> bool:
    """Whether any of these has one of GGUF's quantized types."""
    return any(checkpoint.tensors[name].dtype not in _TYPES for name in names)


def _mxfp4_rows(
    checkpoint: Checkpoint, name: str, rows: slice
) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
    """Codes and scales for "e2m1". In a GGUF file, 32 weights are an exponent and then 16 bytes like ours."""
    tensor = checkpoint.tensors[name]
    assert tensor.read_encoded
    runs = tensor.read_encoded(rows).reshape(-1, tensor.shape[1] // _GGUF_GROUP, 1 + _GGUF_GROUP // 2)
    if runs[..., 0].max() > _LARGEST_EXPONENT:
        raise ModelError(f"Tensor {name} has a scale that is out of range; {tensor.file} is damaged")
    return runs[..., 1:], np.ldexp(np.float32(1), runs[..., 0].astype(np.int32) - 127 + 14)


def _shared_encoding(checkpoint: Checkpoint, tensor: Tensor) -> Encoding | None:
    """How a stack's tensors are quantized, if one matrix can hold their codes.

    Those of one expert must have the same groups. Another expert's may be in another order.
    """
    parts = [checkpoint.quantized[name] for name in tensor.names if name in checkpoint.quantized]
    if len(parts) < len(tensor.names) or any(part.kind != parts[0].kind for part in parts):
        return None
    sizes = np.bincount(parts[0].groups)
    for own in by_expert(tensor.names, tensor.experts):
        first, *others = (checkpoint.quantized[name].groups for name in own)
        if not np.array_equal(np.bincount(first), sizes) or any((other != first).any() for other in others):
            return None
    return parts[0].kind


def _arrange(experts: Sequence[NDArray[np.int32]]) -> tuple[int, NDArray[np.intp]]:
    """A size of group, and orders of the columns in which none of ours spans two of the checkpoint's.

    It takes the groups of each expert. There is an order for each, or one for all if they are alike.
    """
    if all(np.array_equal(groups, experts[0]) for groups in experts):
        experts = experts[:1]
    sizes = np.unique(experts[0], return_counts=True)[1]
    filled = sizes + -sizes % _GROUPS[-1]
    group = next(size for size in _GROUPS if not (filled % size).any())
    runs = np.split(np.argsort(experts, kind="stable"), np.cumsum(sizes)[:-1], axis=1)
    padded = [np.pad(run, ((0, 0), (0, -run.shape[1] % group)), constant_values=-1) for run in runs[:-1]]
    return group, np.concatenate([*padded, runs[-1]], axis=1)


def _to_8_bits(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    scales = (groups.abs().amax(2, keepdim=True) / 127).clamp_min(1e-30)
    return ((groups / scales).round() + 128).to(torch.uint8), scales[..., 0], scales[:0]


def _to_4_bits(groups: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Codes, scales and zero points. Each group's range is the best of several by squared error."""
    low, high = groups.amin(2, keepdim=True).clamp_max(0), groups.amax(2, keepdim=True).clamp_min(0)
    whole = ((high - low) / 15).clamp_min(1e-30)
    zeros = (-low / whole).round()

    def codes(scales: torch.Tensor) -> torch.Tensor:
        return ((groups / scales).round() + zeros).clamp(0, 15)

    tried = torch.stack([whole * clip for clip in _CLIPS])
    errors = [((codes(scales) - zeros) * scales - groups).square().sum(2, keepdim=True) for scales in tried]
    best = tried.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]
    return codes(best).to(torch.uint8), best[..., 0], zeros[..., 0]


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
    ) -> None:
        self._device, self.checkpoint, self._digest = device, model.checkpoint, ""
        self._recipe, graphs = RECIPES[quantization], [graph for part in parts for graph in part.graphs]
        program, tensors = model.program, model.checkpoint.tensors
        # Formats follow from the whole model, so that a part of it computes as the whole does.
        self._tables = {table.names for table in program.all_tensors("table")}
        self._ends = self._tables | ({program.head.weights} if program.head else set())
        self._unrounded = {op.weights for graph in program.graphs for op in graph.unrounded}
        self._usual_type = _TYPES.get(tensors[min(self._tables)[0]].dtype, torch.bfloat16)

        def stacks(*roles: TensorRole) -> dict[Names, Tensor]:
            return {tensor.names: tensor for graph in graphs for tensor in graph.tensors(*roles)}

        needed, lent = stacks("matrix") | stacks("table"), lender.matrices if lender else {}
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
        digest = self.checkpoint.digest()
        if self._recipe.layers is None:
            rounded = {names: m.nbytes for names, m in self._own.items() if m.format == "int8"}
            warn_of_rounded(self.checkpoint, rounded)
        for matrix in self._own.values():
            matrix.load()
        for names, vector in self.vectors.items():
            values = np.concatenate([self.checkpoint.read(name).ravel() for name in names])
            vector.copy_(torch.from_numpy(values))
        self.checkpoint.require_unchanged(digest)
        kernels = version("fleetwing"), triton.__version__, self._device.capability
        formats = [(matrix.format, matrix.operand) for matrix in self.matrices.values()]
        self._digest = xxh3_128_hexdigest(repr((digest, formats, kernels)).encode())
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
            if (kind := _shared_encoding(checkpoint, tensor)) and (is_exact or bits == _STORED_BITS[kind]):
                return hold(kind, short_type, keeps_codes=True)
            # Any other format would hold MXFP4 worse, and hardly smaller.
            stored = (checkpoint.tensors[name] for name in names)
            if all(each.dtype == "MXFP4" and each.read_encoded for each in stored):
                return hold("e2m1", short_type)
        if is_exact and not _is_encoded(checkpoint, names):
            return hold("float", own_type)
        if is_unrounded:
            return hold("float", torch.float32)
        # An error in the head goes straight into the logits, so it keeps 8 bits.
        return hold("int8" if bits > 4 or names in self._ends else "uint4", short_type)
