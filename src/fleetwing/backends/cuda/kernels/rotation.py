"""The rotation of whole rows, for the formats that the CPU's quantizer makes.

Laid out as [group, channel], a row is multiplied by `across` from the left and by `within` from the right.
Tiles have one shape for each width, so a row's bits do not depend on the batch.
"""

import triton
import triton.language as tl

from fleetwing.backends.cuda.kernels.linear import byte_levels
from fleetwing.backends.cuda.kernels.rows import token_of

TILE_ROWS, TILE_GROUPS = tl.constexpr(4), tl.constexpr(16)
_GROUP = tl.constexpr(64)


@triton.jit(do_not_specialize=["rows"])
def rotate(
    out, given, factors, across, within, rows, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SIDE: tl.constexpr
):
    """Multiplies each column by its factor, and rotates each row. `across` is a square of this `SIDE`."""
    row = _row_of(tl.arange(0, TILE_ROWS * _GROUP)[None, :] // _GROUP)
    y = _rotated(given + row * COLUMNS, row < rows, factors, across, within, COLUMNS, SIDE)
    row, column = _places()
    tl.store(out + row * DEPTH + column, y, (row < rows) & (column < DEPTH))


@triton.jit(do_not_specialize=["rows"])
def embed_rotated(
    out, table, scales, tokens, last_sampled, scale, factors, across, within, rows,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, SIDE: tl.constexpr,
):  # fmt: skip
    """Looks up rows of 8-bit levels, and undoes their rotation."""
    row = _row_of(tl.arange(0, TILE_ROWS * _GROUP)[None, :] // _GROUP)
    starts = table + token_of(tokens, last_sampled, row, rows) * DEPTH
    y = _rotated(starts, row < rows, None, across, within, DEPTH, SIDE)
    row, column = _places()
    y *= tl.load(scales + token_of(tokens, last_sampled, row, rows)) * scale
    y *= tl.load(factors + column, column < WIDTH, 0.0)
    tl.store(out + row * WIDTH + column, y, (row < rows) & (column < WIDTH))


@triton.jit
def _rotated(starts, real, factors, across, within, COLUMNS: tl.constexpr, SIDE: tl.constexpr):
    """Some groups of some rows, as `_places` lists them. With no `factors`, it turns levels back."""
    STEP: tl.constexpr = 16 if SIDE % 32 else 32
    OPERAND: tl.constexpr = across.dtype.element_ty
    made, channel = (
        (tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS))[:, None],
        tl.arange(0, _GROUP),
    )
    total = tl.zeros([TILE_GROUPS, TILE_ROWS * _GROUP], tl.float32)
    for start in range(0, SIDE, STEP):
        group = start + tl.arange(0, STEP)
        column = group[:, None] * _GROUP + tl.arange(0, TILE_ROWS * _GROUP)[None, :] % _GROUP
        if factors is None:
            x = byte_levels(tl.load(starts + column, real & (column < COLUMNS), 128), "int8")
            mix = tl.load(across + group[None, :] * SIDE + made)
        else:
            x = tl.load(starts + column, real & (column < COLUMNS), 0.0).to(tl.float32)
            x *= tl.load(factors + column, column < COLUMNS, 0.0)
            mix = tl.load(across + made * SIDE + group[None, :])
        total = tl.dot(mix, x.to(OPERAND), total)
    groups = tl.reshape(total.to(OPERAND), [TILE_GROUPS * TILE_ROWS, _GROUP])
    return tl.dot(groups, tl.load(within + channel[:, None] * _GROUP + channel[None, :]))  # Its own inverse.


@triton.jit
def _places():
    each = tl.arange(0, TILE_GROUPS * TILE_ROWS)[:, None]
    group = tl.program_id(1) * TILE_GROUPS + each // TILE_ROWS
    return _row_of(each % TILE_ROWS), group * _GROUP + tl.arange(0, _GROUP)[None, :]


@triton.jit
def _row_of(index):
    return (tl.program_id(0) * TILE_ROWS + index).to(tl.int64)
