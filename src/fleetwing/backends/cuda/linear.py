"""Launches a Linear op: its adapters, and its product in tiles that suit the number of rows."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton.language as tl

from fleetwing.backends.cuda.adapters import RANK_STEP, CUDAAdapters
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels import low_rank, rotation
from fleetwing.backends.cuda.kernels.linear import linear
from fleetwing.backends.cuda.kernels.rows import launch_gather
from fleetwing.backends.cuda.matrix import CUDAMatrix
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.sizes import ceil_div, power_of_two
from fleetwing.ir.ops import Linear

LOGIT_ROWS = 64
ROW_CLASSES = (16, 64, 256, 512)  # Tiles differ only between these, which bounds the kernels to compile.
_TRITON_TYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_STAGE_BYTES = 24 << 10  # Four stages fit the 99 KiB of shared memory that the smallest GPUs have.
_SHRINK_DEPTH, _SHRINK_SPLITS, _EXPAND_OUTPUTS = 128, 8, 128


class LinearTile(NamedTuple):
    """The part of a product that one program computes, and how it is compiled."""

    rows: int
    outputs: int
    depth: int
    warps: int
    stages: int


class AdaptedRows(NamedTuple):
    """Which adapter each row has, and the tiles of rows that share one."""

    slots: torch.Tensor
    tiles: torch.Tensor
    tile_count: int


def row_class(rows: int) -> int:
    """The number of rows that tiles are chosen for."""
    return next((size for size in ROW_CLASSES if rows <= size), ROW_CLASSES[-1])


def choose_tile(
    matrix: CUDAMatrix, x: torch.Tensor, outputs: int, rows: int, device: CUDADevice
) -> LinearTile:
    """The widest tile that still gives each processor work.

    A few rows are bound by memory. Their tiles are narrow and deep, which keeps megabytes of loads in flight
    without splitting a sum among programs.
    """
    like = row_class(rows)
    has_levels, is_short = matrix.format != "float", matrix.operand is not torch.float32
    height = min(like, 128 if like > 256 and is_short and not has_levels else 64)
    is_thin = height == ROW_CLASSES[0]
    widest = (32 if has_levels else 64) if is_thin else 128 if is_short and not has_levels else 64
    widths, busy = (width for width in (128, 64, 32) if width <= widest), 0.9 * device.processors
    enough = (width for width in widths if ceil_div(outputs, width) * like // height >= busy)
    width = next(enough, 16 if is_thin else 64 if has_levels else 32)
    if has_levels:
        parts = _parts(matrix)
        pairs_up = matrix.group < 128 and not matrix.depth // matrix.group // parts % 2
        warps = 4 if not is_thin else parts if parts > 1 else width // 16
        if device.has_warp_groups and not is_thin:
            height, warps = height // 2, warps // 2
        return LinearTile(height, width, matrix.group * (1 + pairs_up), warps, 3)
    column_bytes = width * matrix.operand.itemsize + height * x.itemsize
    # In fp32 three products are added tile by tile, so the depth may not vary.
    depth = max(64, power_of_two(_STAGE_BYTES // column_bytes + 1) // 2) if is_short else 32
    warps = 8 if width * height >= 128 * 128 else 2 if width * height <= 16 * 16 else 4
    stages = 3 if column_bytes * depth > _STAGE_BYTES else 4
    return LinearTile(height, width, min(depth, power_of_two(matrix.depth)), warps, stages)


class LinearLauncher:
    """Launches the Linear ops of one graph, and holds their scratch.

    `capacities` has the most rows for each. The head's are written LOGIT_ROWS at a time.
    """

    def __init__(
        self, device: CUDADevice, weights: CUDAWeights, capacities: Mapping[Linear, int], head: Linear | None
    ) -> None:
        self._device, self._weights, self._capacities, self._head = device, weights, capacities, head
        matrices = [(weights.matrices[op.weights], rows) for op, rows in capacities.items()]
        changed = max((rows * m.depth for m, rows in matrices if m.changes_input), default=0)
        self._changed = device.empty(2 * changed, dtype=torch.uint8)
        self.nbytes = self._changed.nbytes

    def adapt(self, adapters: CUDAAdapters) -> None:
        """Takes the adapters as they are now, and the memory that applying them needs."""
        tables, hidden, deltas = adapters.tables, 0, 0
        for op, rows in self._capacities.items():
            if table := tables.get(op.modules):
                hidden = max(hidden, rows * len(op.modules) * _SHRINK_SPLITS * table.ranks)
                written = min(rows, LOGIT_ROWS) if op == self._head else rows
                deltas = max(deltas, written * self._weights.matrices[op.weights].height)
        self._hidden, self._deltas = (self._device.empty(n, dtype=torch.float32) for n in (hidden, deltas))
        self._tables = tables

    def shrink(self, op: Linear, x: torch.Tensor, rows: int, adapted: AdaptedRows | None) -> None:
        """Multiplies by the adapters' first factors. Call it before `run`, once for all the rows."""
        if adapted and (table := self._tables.get(op.modules)):
            matrix, layers = self._weights.matrices[op.weights], len(op.modules)
            self._device.launch(
                low_rank.shrink,
                (adapted.tile_count, layers * table.ranks // RANK_STEP, _splits(matrix)),
                *(self._hidden, x, table.records, adapted.tiles, rows),
                COLUMNS=matrix.columns,
                TILE_DEPTH=_SHRINK_DEPTH,
                **_low_rank_constants(matrix, table.ranks),
            )

    def run(
        self,
        op: Linear,
        out: torch.Tensor,
        x: torch.Tensor,
        rows: range,
        adapted: AdaptedRows | None,
        residual: torch.Tensor | None = None,
        chosen: torch.Tensor | None = None,
    ) -> None:
        """Multiplies some `rows` of `x` into the first rows of `out`. `chosen` picks some of the outputs."""
        device, matrix, count = self._device, self._weights.matrices[op.weights], len(rows)
        x, deltas, slots = x[rows.start :], None, None
        if adapted and (table := self._tables.get(op.modules)):
            deltas, slots = self._deltas, adapted.slots[rows.start :]
            device.launch(
                low_rank.expand,
                (adapted.tile_count, ceil_div(max(matrix.heights), _EXPAND_OUTPUTS), len(op.modules)),
                *(deltas, self._hidden, table.records, adapted.tiles, rows.start, count),
                HEIGHT=matrix.height,
                TILE_OUTPUTS=_EXPAND_OUTPUTS,
                **_low_rank_constants(matrix, table.ranks),
            )
        x = changed_input(device, matrix, x, count, self._changed)
        outputs = op.output.width if chosen is None else len(chosen)
        tile = choose_tile(matrix, x, outputs, count, device)
        device.launch(
            linear,
            (ceil_div(count, tile.rows), ceil_div(outputs, tile.outputs)),
            *(out, x, matrix.weights, matrix.scales, self._weights.vector(*op.biases), residual),
            *(deltas, slots, chosen, count),
            OUTPUTS=outputs,
            OUT_STRIDE=out.stride(0),
            GATED=op.gated,
            ACTIVATION=op.activation,
            SOFT_CAP=float(op.soft_cap),
            **product_constants(matrix, x, tile),
        )


def changed_input(
    device: CUDADevice, matrix: CUDAMatrix, x: torch.Tensor, rows: int, scratch: torch.Tensor
) -> torch.Tensor:
    """The first rows of `x` as the matrix takes them: scaled, and rotated or in its first expert's order."""
    if not matrix.changes_input:
        return x
    width = matrix.depth if matrix.rotation or matrix.order is not None else matrix.columns
    out = matrix_in(scratch, matrix.operand, rows, width)
    if matrix.rotation:
        launch_rotated(device, rotation.rotate, matrix, rows, out, x, COLUMNS=x.shape[1])
    else:
        order = None if matrix.order is None else matrix.order[0]
        launch_gather(device, out, x, rows, which_columns=order, factors=matrix.input_scales)
    return out


def launch_rotated(
    device: CUDADevice, kernel: Any, matrix: CUDAMatrix, rows: int, *arguments: Any, **constants: Any
) -> None:
    """Launches a kernel of kernels/rotation.py."""
    assert matrix.rotation
    side = len(matrix.rotation.across)
    grid = ceil_div(rows, rotation.TILE_ROWS.value), side // rotation.TILE_GROUPS.value
    arguments = *arguments, matrix.input_scales, *matrix.rotation, rows
    device.launch(kernel, grid, *arguments, **constants, DEPTH=matrix.depth, SIDE=side, num_stages=2)


def matrix_in(scratch: torch.Tensor, dtype: torch.dtype, rows: int, columns: int) -> torch.Tensor:
    return scratch[: rows * columns * dtype.itemsize // scratch.itemsize].view(dtype).view(rows, columns)


def product_constants(matrix: CUDAMatrix, x: torch.Tensor, tile: LinearTile) -> dict[str, object]:
    """What a kernel is compiled with to multiply `x` by a matrix."""
    return {
        "COLUMNS": x.shape[1],
        "HEIGHT": matrix.height,
        "DEPTH": matrix.depth,
        "FORMAT": matrix.format,
        "GROUP": matrix.group,
        "OPERAND": _TRITON_TYPES[matrix.operand],
        "PARTS": _parts(matrix),
        "TILE_ROWS": tile.rows,
        "TILE_OUTPUTS": tile.outputs,
        "TILE_DEPTH": tile.depth,
        "num_warps": tile.warps,
        "num_stages": tile.stages,
    }


def _parts(matrix: CUDAMatrix) -> int:
    return math.gcd(matrix.depth // matrix.group, 4)


def _splits(matrix: CUDAMatrix) -> int:
    return min(_SHRINK_SPLITS, ceil_div(matrix.columns, _SHRINK_DEPTH))


def _low_rank_constants(matrix: CUDAMatrix, ranks: int) -> dict[str, object]:
    layers, operand = len(matrix.heights), _TRITON_TYPES[matrix.operand]
    return {"LAYERS": layers, "RANKS": ranks, "SPLITS": _splits(matrix), "OPERAND": operand}
