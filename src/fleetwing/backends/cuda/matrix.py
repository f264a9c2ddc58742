"""A matrix on the GPU: the layout of each format, and how it is filled."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import GROUP, WeightFormat
from fleetwing.backends.cpu.weights import MatrixSlot, read_codes
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels.rotation import TILE_GROUPS
from fleetwing.backends.sizes import round_up
from fleetwing.errors import ModelError
from fleetwing.ir.ops import Tensor, by_expert
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.quantized import QuantizedMatrix, code_values
from fleetwing.sources.quantized.schemes import NVFP4_GROUP

Format = Literal["float", "int8", "uint4", "e4m3", "e2m1", "nvfp4", "rotated8", "rotated4"]

_FOUR_BITS = ("uint4", "e2m1", "nvfp4", "rotated4")
_GGUF_GROUP = 32  # as in its types, so that Q8_0 keeps its levels
_LARGEST_EXPONENT = 240  # of MXFP4's scales, with 127 added. A larger one would overflow in "e2m1".
_GROUPS = (128, 64, 32)  # that the kernel takes
_PIECE = 1 << 24  # weights that are converted at a time


class Rotation(NamedTuple):
    """The quantizer's rotation of a row, as the two factors that kernels/rotation.py takes."""

    across: torch.Tensor  # [group made, group taken], padded with zeros
    within: torch.Tensor


def rotation_of(device: CUDADevice, format: WeightFormat, depth: int, operand: torch.dtype) -> Rotation:
    """Finds the factors by having the quantizer rotate unit vectors."""
    count = depth // GROUP
    within, firsts = np.eye(GROUP, dtype=np.float32), np.zeros((count, depth), np.float32)
    firsts[:, ::GROUP] = np.eye(count)
    for rows in (within, firsts):
        format.rotate(rows)
    across = np.pad(firsts[:, ::GROUP].T / within[0, 0], (0, -count % TILE_GROUPS.value))
    return Rotation(device.upload(across, operand), device.upload(within, operand))


class CUDAMatrix:
    """Some stacked weight matrices on the GPU, in one format.

    `weights` is [output, depth]. If they are quantized, `scales` is [group of columns, output]. In 4 bits,
    byte j of a group has column j in its low half, and j + group / 2 in its high half.

    - "int8": a byte is its level plus 128.
    - "e4m3": a byte is the code, and the scale is 256 times the true one.
    - "uint4": the lowest four bits of the scale are the zero point.
    - "e2m1": MXFP4's 4-bit floats. The scale is 2**14 times the true one.
    - "nvfp4": the same floats. `scales[0]` is the global scale, and each later word has a group's four e4m3
      scales.
    - "rotated8" and "rotated4": the CPU's int8 and int4, with only `scales[0]`. A byte is as in "int8". Three
      bits of a nibble choose one of the levels m from 0 up, and the highest one makes it -m - 1.

    Several `experts` lie one below the other. An input is first multiplied by any `input_scales`. Then it is
    turned by any `rotation`, or put in any `order`, which gives for each expert the input column for each of
    ours, or -1 for one that is padding.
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
        rotated: tuple[MatrixSlot, Rotation] | None = None,
    ) -> None:
        """With `keeps_codes`, the levels and scales are those of the checkpoint's `quantized` matrices.

        If it is `rotated`, they are those in that slot of the CPU's weights.
        """
        self.format, self.operand, names = format, operand, tensor.names
        self.heights = [checkpoint.tensors[name].shape[0] for name in names]
        self.height, self.columns = sum(self.heights), checkpoint.tensors[names[0]].shape[1]
        self._device, self._checkpoint, self._names = device, checkpoint, names
        self._stored = [checkpoint.quantized[name] for name in names] if keeps_codes else []
        self._slot, self.rotation = rotated and rotated[0], rotated and rotated[1]
        self.group, orders = _GGUF_GROUP, np.arange(self.columns)[None]
        if format == "nvfp4":
            self.group = 4 * NVFP4_GROUP
        elif self._slot:
            self.group = next(size for size in _GROUPS if not self._slot.columns % size)
        elif keeps_codes:
            firsts = (checkpoint.quantized[own[0]] for own in by_expert(names, tensor.experts))
            self.group, orders = _arrange([first.groups for first in firsts])
        self.depth = round_up(orders.shape[1], 16 if format == "float" else self.group)
        padded = np.pad(orders, ((0, 0), (0, self.depth - orders.shape[1])), constant_values=-1)
        self._orders = np.broadcast_to(padded.astype(np.int32), (tensor.experts, self.depth))
        self.order = self.scales = self.input_scales = None
        if not np.array_equal(orders, np.arange(self.columns)[None]):
            self.order = device.upload(self._orders)
        if rotated:
            self.input_scales = device.empty(self.columns, dtype=torch.float32)
        elif keeps_codes and (factors := self._stored[0].input_scales) is not None:
            self.input_scales = device.upload(factors)
        cells = self.depth // 2 if format in _FOUR_BITS else self.depth
        self.weights = device.empty(self.height, cells, dtype=operand if format == "float" else torch.uint8)
        if format != "float":
            count = 1 if rotated else self.depth // self.group + (format == "nvfp4")
            self.scales = device.empty(count, self.height, dtype=torch.float32)

    @property
    def nbytes(self) -> int:
        parts = self.weights, self.scales, self.order, self.input_scales
        return sum(part.nbytes for part in parts if part is not None)

    @property
    def changes_input(self) -> bool:
        """Whether a kernel must copy an input before it is multiplied."""
        return self.order is not None or self.input_scales is not None

    def load(self) -> None:
        """Fills it from the checkpoint."""
        step, top = max(1, _PIECE // self.depth), 0
        for index, height in enumerate(self.heights):
            for start in range(0, height, step):
                rows = slice(start, min(start + step, height))
                self._load_rows(index, rows, slice(top + rows.start, top + rows.stop))
            top += height

    def load_rotated(self, packed: NDArray[np.uint8]) -> None:
        """Fills it from the memory of the CPU's weights."""
        slot = self._slot
        assert slot and slot.input_scales and self.input_scales is not None
        factors = slot.input_scales.within(packed)[: self.columns]
        gain = np.exp2(
            np.ceil(np.log2(np.abs(factors).max()))
        )  # With no factor above 1, fp16 cannot overflow.
        self.input_scales.copy_(self._upload(factors / gain))
        for rows, stored, scales in read_codes(slot, packed, self.heights):
            codes = self._upload(stored)
            codes = codes ^ 128 if self.format == "rotated8" else codes ^ torch.where(codes < 8, 15, 8).byte()
            self._store(self._upload(rows), codes, self._upload(scales * gain)[:, None])

    def _load_rows(self, index: int, rows: slice, into: slice) -> None:
        name = self._names[index]
        if self.format == "e2m1":
            runs, powers = _mxfp4_rows(self._checkpoint, name, rows)
            pairs = self._upload(runs)
            self._store(into, torch.cat([pairs & 15, pairs >> 4], 2), self._upload(powers))
        elif self._stored:
            self._load_codes(self._stored[index], rows, into)
        elif self.format == "float":
            self.weights[into] = self._padded(self._checkpoint.read(name, rows))
        else:  # One of GGUF's types. Its groups are no wider, so little is lost.
            groups = self._padded(self._checkpoint.read(name, rows)).view(
                rows.stop - rows.start, -1, self.group
            )
            scales = (groups.abs().amax(2, keepdim=True) / 127).clamp_min(1e-30)
            self._store(into, ((groups / scales).round() + 128).byte(), scales[..., 0])

    def _load_codes(self, stored: QuantizedMatrix, rows: slice, into: slice) -> None:
        order, levels = self._orders[into.start * len(self._orders) // self.height], stored.read(rows)
        codes = self._padded(levels.codes if self.order is None else levels.codes.take(order, axis=1))
        if stored.read_global_scale:
            words = np.searchsorted(code_values("e4m3")[:127], levels.scales).astype(np.uint8)
            words = np.pad(words, ((0, 0), (0, -words.shape[1] % 4))).view(np.float32)
            scales = np.insert(words, 0, stored.read_global_scale(), axis=1)
        else:
            groups = stored.groups[order[:: self.group]]
            scales = levels.scales.take(groups, axis=1) * np.float32(256 if self.format == "e4m3" else 1)
            if self.format == "uint4":
                scales = (scales.view(np.int32) & -16 | levels.zeros[:, groups]).view(np.float32)
        self._store(into, codes ^ 128 if self.format == "int8" else codes, self._upload(scales))

    def _store(self, into: slice | torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
        """Takes a byte for each code, and scales as [output, group]."""
        if self.format in _FOUR_BITS:
            low, high = codes.reshape(len(codes), -1, 2, self.group // 2).unbind(2)
            codes = low | high << 4
        assert self.scales is not None
        self.weights[into], self.scales[:, into] = codes.reshape(len(codes), -1), scales.T

    def _upload(self, values: NDArray[Any]) -> torch.Tensor:
        return self._device.upload(values)

    def _padded(self, values: NDArray[Any]) -> torch.Tensor:
        return torch.nn.functional.pad(self._upload(values), (0, self.depth - values.shape[1]))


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
