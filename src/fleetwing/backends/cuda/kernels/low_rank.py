"""Adapters, for tiles of rows that share one. `shrink` and then `expand` give what a Linear op adds.

A tile is a slot and then its rows, with -1 for none. `factors` has a record for each slot and each layer
that the op stacks: the addresses of the two factors, the rank, and the layer's first and last output.
"""

import triton
import triton.language as tl

from fleetwing.backends.cuda.kernels.linear import multiply

TILE_ROWS = tl.constexpr(16)
RANK_STEP = tl.constexpr(16)  # Ranks are padded to a multiple of it.
FACTOR_FIELDS = tl.constexpr(5)


@triton.jit(do_not_specialize=["rows"])
def shrink(
    hidden, x, factors, tiles, rows,
    COLUMNS: tl.constexpr, LAYERS: tl.constexpr, RANKS: tl.constexpr, SPLITS: tl.constexpr,
    OPERAND: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """`hidden` is [row, layer, split, rank]. A few ranks are little work, so the columns are split too."""
    tile, split = tiles + tl.program_id(0) * (TILE_ROWS + 1), tl.program_id(2)
    layer, first = tl.program_id(1) % LAYERS, tl.program_id(1) // LAYERS * RANK_STEP
    slot = tl.load(tile)
    if slot < 0:
        return
    record = factors + (slot * LAYERS + layer) * FACTOR_FIELDS
    if first >= tl.load(record + 2):
        return
    row = tl.load(tile + 1 + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    real, rank = (row >= 0) & (row < rows), first + tl.arange(0, RANK_STEP)[None, :]
    down = tl.multiple_of(tl.load(record).to(tl.pointer_type(OPERAND)), 16)
    total = tl.zeros([TILE_ROWS, RANK_STEP], tl.float32)
    for start in range(split * TILE_DEPTH, COLUMNS, SPLITS * TILE_DEPTH):
        column = start + tl.arange(0, TILE_DEPTH)
        given = tl.load(x + row * COLUMNS + column[None, :], real & (column < COLUMNS)[None, :], 0.0)
        factor = tl.load(down + rank * COLUMNS + column[:, None], (column < COLUMNS)[:, None], 0.0)
        total = multiply(given.to(OPERAND), factor, total)
    tl.store(hidden + ((row * LAYERS + layer) * SPLITS + split) * RANKS + rank, total, real)


@triton.jit(do_not_specialize=["first_row", "rows"])
def expand(
    deltas, hidden, factors, tiles, first_row, rows,
    HEIGHT: tl.constexpr, LAYERS: tl.constexpr, RANKS: tl.constexpr, SPLITS: tl.constexpr,
    OPERAND: tl.constexpr, TILE_OUTPUTS: tl.constexpr,
):  # fmt: skip
    """Multiplies by the adapters' second factors, which gives what they add to each output.

    For `rows` rows from `first_row` on. A layer that the adapter leaves alone gets zeros.
    """
    tile, layer = tiles + tl.program_id(0) * (TILE_ROWS + 1), tl.program_id(2)
    slot = tl.load(tile)
    if slot < 0:
        return
    record = factors + (slot * LAYERS + layer) * FACTOR_FIELDS
    begin, ranks = tl.load(record + 3), tl.load(record + 2).to(tl.int32)
    outputs = tl.load(record + 4) - begin
    if tl.program_id(1) * TILE_OUTPUTS >= outputs:
        return
    row = tl.load(tile + 1 + tl.arange(0, TILE_ROWS)).to(tl.int64)[:, None]
    real = (row >= first_row) & (row < first_row + rows)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)[None, :]
    up = tl.multiple_of(tl.load(record + 1).to(tl.pointer_type(OPERAND)), 16)
    total = tl.zeros([TILE_ROWS, TILE_OUTPUTS], tl.float32)
    for start in range(0, ranks, RANK_STEP):
        rank = tl.arange(0, RANK_STEP)
        shrunk = tl.zeros([TILE_ROWS, RANK_STEP], tl.float32)
        for split in tl.static_range(SPLITS):
            place = ((row * LAYERS + layer) * SPLITS + split) * RANKS + start + rank[None, :]
            shrunk += tl.load(hidden + place, real, 0.0)
        # The factor is [ranks / RANK_STEP, output, RANK_STEP].
        factor = tl.load(up + start * outputs + output * RANK_STEP + rank[:, None], output < outputs, 0.0)
        total = multiply(shrunk.to(OPERAND), factor, total)
    tl.store(deltas + (row - first_row) * HEIGHT + begin + output, total, real & (output < outputs))
