"""The kernels that work on each row alone, and how they are launched."""

from typing import Any

import torch
import triton
import triton.language as tl

from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels.linear import activate, byte_levels
from fleetwing.backends.sizes import ceil_div, power_of_two

TILE_SIZE = 2048  # values


@triton.jit
def row_tile(rows, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr):
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    return row, column, (row < rows) & (column < WIDTH)


@triton.jit
def token_of(tokens, last_sampled, row, rows):
    """A negative token is a placeholder for one that the last step sampled."""
    token = tl.load(tokens + row, row < rows, 0)
    return tl.where(token < 0, tl.load(last_sampled - 1 - token, token < 0, 0), token).to(tl.int64)


@triton.jit(do_not_specialize=["rows"])
def embed(
    out, table, scales, tokens, last_sampled, scale, rows,
    HEIGHT: tl.constexpr, DEPTH: tl.constexpr, GROUP: tl.constexpr,
    WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    token = token_of(tokens, last_sampled, row, rows)
    x = tl.load(table + token * DEPTH + column, real, 0)
    if scales is not None:
        x = byte_levels(x, "int8").to(tl.float32) * tl.load(scales + column // GROUP * HEIGHT + token, real)
    tl.store(out + row * WIDTH + column, x.to(tl.float32) * scale, real)


@triton.jit(do_not_specialize=["rows"])
def norm(
    out, given, weight, bias, residual, epsilon, rows,
    KIND: tl.constexpr, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    place = row * WIDTH + column
    x, gain = tl.load(given + place, real, 0.0), tl.load(weight + column, column < WIDTH, 0.0)
    if KIND == "layer":
        x = tl.where(real, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    if KIND != "scale":
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + epsilon)
    x *= gain
    if bias is not None:
        x += tl.load(bias + column, column < WIDTH, 0.0)
    if residual is not None:
        x += tl.load(residual + place, real, 0.0)
    tl.store(out + place, x, real)


@triton.jit(do_not_specialize=["rows"])
def gate(
    out, given, gates, rows,
    ACTIVATION: tl.constexpr, ONE_COLUMN: tl.constexpr,
    WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    row, column, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    place = row * WIDTH + column
    own = tl.load(gates + row, row < rows, 0.0) if ONE_COLUMN else tl.load(gates + place, real, 0.0)
    tl.store(out + place, tl.load(given + place, real, 0.0) * activate(own, ACTIVATION), real)


@triton.jit(do_not_specialize=["rows"])
def gated_norm(
    out, given, gates, weight, epsilon, rows,
    GROUPS: tl.constexpr, GATE_STRIDE: tl.constexpr, GATES_FIRST: tl.constexpr,
    WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """A row here is one of the `GROUPS` groups of a token."""
    row, column, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    place, channel = row * WIDTH + column, row % GROUPS * WIDTH + column
    x = tl.load(given + place, real, 0.0)
    gated = x * activate(tl.load(gates + row // GROUPS * GATE_STRIDE + channel, real, 0.0), "silu")
    scale = tl.rsqrt(tl.sum(gated * gated if GATES_FIRST else x * x, 1, keep_dims=True) / WIDTH + epsilon)
    tl.store(out + place, gated * scale * tl.load(weight + channel, real, 0.0), real)


@triton.jit(do_not_specialize=["rows"])
def clamp(
    out, given, low, high, rows, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr
):
    row, column, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    place = row * WIDTH + column
    tl.store(out + place, clamped(tl.load(given + place, real, 0.0), low, high), real)


@triton.jit
def clamped(x, low, high):
    """NaN stays NaN, so that the sampler still notices it."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit(do_not_specialize=["rows"])
def gather(
    out, given, which_rows, which_columns, factors, under, rows,
    OUT_STRIDE: tl.constexpr, STRIDE: tl.constexpr, ADDS: tl.constexpr,
    WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Copies rows and columns: all, or the listed ones. Where one is -1 it gives `under`, or else zero.

    `factors` has one for each column of `given`.
    """
    row, column, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    from_row, from_column, found = row, column, real
    if which_rows is not None:
        from_row = tl.load(which_rows + row, row < rows, -1).to(tl.int64)
        found &= from_row >= 0
    if which_columns is not None:
        from_column = tl.load(which_columns + column, column < WIDTH, -1)
        found &= from_column >= 0
    x = tl.load(given + from_row * STRIDE + from_column, found, 0.0)
    if factors is not None:
        x = x.to(tl.float32) * tl.load(factors + from_column, (from_column >= 0) & (column < WIDTH), 0.0)
    if under is not None:
        x += tl.load(under + row * WIDTH + column, real if ADDS else real & ~found, 0.0)
    tl.store(out + row * OUT_STRIDE + column, x, real)


def launch_by_rows(
    device: CUDADevice,
    kernel: Any,
    out: torch.Tensor,
    rows: int,
    *arguments: Any,
    whole_rows: bool = False,
    **constants: Any,
) -> None:
    """Launches a kernel in tiles that the width alone decides. A wide row is cut up, unless `whole_rows`."""
    width = out.shape[1]
    columns = power_of_two(width if whole_rows else min(width, TILE_SIZE))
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


def launch_gather(
    device: CUDADevice,
    out: torch.Tensor,
    given: torch.Tensor,
    rows: int,
    *,
    which_rows: torch.Tensor | None = None,
    which_columns: torch.Tensor | None = None,
    factors: torch.Tensor | None = None,
    under: torch.Tensor | None = None,
    adds: bool = False,
) -> None:
    strides: dict[str, Any] = {"OUT_STRIDE": out.stride(0), "STRIDE": given.stride(0)}
    arguments = given, which_rows, which_columns, factors, under
    launch_by_rows(device, gather, out, rows, *arguments, ADDS=adds, **strides)
