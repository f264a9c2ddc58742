"""Launches the kernels that work on each row alone. Their tiles depend on the width alone."""

from typing import Any

import torch

from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels import rows as kernels
from fleetwing.backends.cuda.sizes import ceil_div, power_of_two

TILE_SIZE = 2048


def launch_by_rows(
    device: CUDADevice, kernel: Any, out: torch.Tensor, rows: int, *arguments: Any, **constants: Any
) -> None:
    """A norm needs whole rows. For the others a wide row is cut up."""
    width = out.shape[1]
    columns = power_of_two(width if kernel is kernels.norm else min(width, TILE_SIZE))
    height = max(1, TILE_SIZE // columns)
    device.launch(
        kernel,
        (ceil_div(rows, height), ceil_div(width, columns)),
        *(out, *arguments, rows),
        **constants,
        WIDTH=width,
        TILE_ROWS=height,
        TILE_COLUMNS=columns,
        num_warps=8 if columns > TILE_SIZE else 4,
    )


def gather(
    device: CUDADevice,
    out: torch.Tensor,
    given: torch.Tensor,
    rows: int,
    *,
    which_rows: torch.Tensor | None = None,
    which_columns: torch.Tensor | None = None,
    under: torch.Tensor | None = None,
    adds: bool = False,
) -> None:
    strides = {"OUT_STRIDE": out.stride(0), "STRIDE": given.stride(0)}
    launch_by_rows(
        device, kernels.gather, out, rows, given, which_rows, which_columns, under, ADDS=adds, **strides
    )
