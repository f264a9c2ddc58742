"""The steps of an Experts op: routing, sorting, the grouped products, and the weighted sum.

A visit is one row's use of one expert. Its number is row * CHOSEN + rank, where rank 0 has the best score.
Values are kept by that number. Only the lists from which the products take their tiles are sorted by expert.
"""

import triton
import triton.language as tl

from fleetwing.backends.cuda.kernels.linear import activate, product
from fleetwing.backends.cuda.kernels.rows import clamped, row_tile

_INFINITY = tl.constexpr(float("inf"))


@triton.jit(do_not_specialize=["rows"])
def route(
    scores, experts, shares, gains, choice_bias, real_rows, rows,
    CHOSEN: tl.constexpr, RENORMALIZES: tl.constexpr, SIGMOID: tl.constexpr,
    WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Gives each visit its expert and its share of the sum. A row that pads the step gets the expert -1."""
    row, expert, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    given = tl.load(scores + row * WIDTH + expert, real, -_INFINITY)
    merit = given
    if choice_bias is not None:
        merit = activate(given, "sigmoid") + tl.load(choice_bias + expert, expert < WIDTH, 0.0)
    ordered = tl.where(merit > -_INFINITY, merit, -_INFINITY)  # A row of NaNs must find distinct experts too.
    ranks = tl.full([TILE_ROWS, TILE_COLUMNS], -1, tl.int32)
    for rank in range(CHOSEN):
        is_free = real & (ranks < 0)
        best = tl.max(tl.where(is_free, ordered, -_INFINITY), 1, keep_dims=True)
        first = tl.min(tl.where(is_free & (ordered == best), expert, TILE_COLUMNS), 1, keep_dims=True)
        ranks = tl.where(expert == first, rank, ranks)
    is_chosen = ranks >= 0
    share = activate(given, "sigmoid") if SIGMOID else tl.exp(given - tl.max(ordered, 1, keep_dims=True))
    if RENORMALIZES:  # Every sigmoid may be 0.
        share /= tl.sum(tl.where(is_chosen, share, 0.0), 1, keep_dims=True) + 1e-20
    elif not SIGMOID:
        share /= tl.sum(share, 1, keep_dims=True)
    if gains is not None:
        share *= tl.load(gains + expert, expert < WIDTH, 0.0)
    visit = row * CHOSEN + ranks
    tl.store(experts + visit, tl.where(row < tl.load(real_rows), expert, -1), is_chosen)
    tl.store(shares + visit, share, is_chosen)


@triton.jit(do_not_specialize=["rows"])
def sort(
    lists, lengths, experts, rows,
    COUNT: tl.constexpr, CHOSEN: tl.constexpr, TILE_EXPERTS: tl.constexpr, TILE_VISITS: tl.constexpr,
):  # fmt: skip
    """Lists each expert's visits in order. `lists` is [expert, `rows`], as no row visits one twice."""
    expert = (tl.program_id(0) * TILE_EXPERTS + tl.arange(0, TILE_EXPERTS))[:, None]
    length = tl.zeros([TILE_EXPERTS, 1], tl.int32)
    for start in range(0, rows * CHOSEN, TILE_VISITS):
        visit = (start + tl.arange(0, TILE_VISITS))[None, :]
        is_own = tl.load(experts + visit, visit < rows * CHOSEN, -1) == expert
        found = is_own.to(tl.int32)
        tl.store(lists + expert * rows + length + tl.cumsum(found, 1) - 1, visit, is_own)
        length += tl.sum(found, 1, keep_dims=True)
    tl.store(lengths + expert, length, expert < COUNT)


@triton.jit(do_not_specialize=["rows"])
def reorder(
    out, given, orders, factors, experts, rows,
    COLUMNS: tl.constexpr, SHARING: tl.constexpr,
    WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each visit's input, with columns in its expert's order. `SHARING` visits read one row of `given`."""
    visit, column, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    expert = tl.load(experts + visit, visit < rows, -1)
    source = tl.load(orders + expert * WIDTH + column, real & (expert >= 0), -1)
    x = tl.load(given + visit // SHARING * COLUMNS + source, source >= 0, 0.0)
    if factors is not None:
        x = x.to(tl.float32) * tl.load(factors + source, source >= 0, 0.0)
    tl.store(out + visit * WIDTH + column, x, real)


@triton.jit(do_not_specialize=["rows"])
def grouped(
    out, x, weights, scales, bias, lists, lengths, rows,
    COUNT: tl.constexpr, PADDED_COUNT: tl.constexpr, SHARING: tl.constexpr, OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, OPERAND: tl.constexpr, PARTS: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """Multiplies each visit's input by its expert's matrix. `SHARING` visits read one row of `x`.

    Each expert's list is cut into tiles. The host does not know how many that makes, so it launches the most
    that there can be, and the programs that are left over end before they read a weight.
    """
    tile, each = tl.program_id(0), tl.arange(0, PADDED_COUNT)
    tiles = (tl.load(lengths + each, each < COUNT, 0) + TILE_ROWS - 1) // TILE_ROWS
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32))
    if expert >= COUNT:
        return
    place = (tile - tl.sum(tl.where(is_before, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_listed = place < tl.load(lengths + expert)
    visit = tl.load(lists + expert * rows + place, is_listed, 0).to(tl.int64)[None, :]
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    x += visit // SHARING * COLUMNS

    for part in tl.static_range(1 + GATED):
        stacked = (expert * (1 + GATED) + part) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
        total = product(
            x, is_listed[None, :], weights, scales, stacked,
            COLUMNS, HEIGHT, DEPTH, FORMAT, GROUP, OPERAND, PARTS, TILE_DEPTH,
        )  # fmt: skip
        if bias is not None:
            total += tl.load(bias + stacked)[:, None]
        if part == 0:
            y = activate(tl.where(total > LIMIT, LIMIT, total) if LIMIT > 0 else total, ACTIVATION)
        else:
            y *= clamped(total, -LIMIT, LIMIT) + 1 if LIMIT > 0 else total
    tl.store(out + visit * OUTPUTS + output[:, None], y, (output < OUTPUTS)[:, None] & is_listed[None, :])


@triton.jit(do_not_specialize=["rows"])
def mix(
    out, terms, shares, residual, rows,
    CHOSEN: tl.constexpr, WIDTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Adds up each row's visits in the order of their ranks, and then the residual."""
    row, column, real = row_tile(rows, WIDTH, TILE_ROWS, TILE_COLUMNS)
    total = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
    for rank in tl.range(0, CHOSEN, loop_unroll_factor=4):
        visit = row * CHOSEN + rank
        total += tl.load(terms + visit * WIDTH + column, real, 0.0) * tl.load(shares + visit, row < rows, 0.0)
    if residual is not None:
        total += tl.load(residual + row * WIDTH + column, real, 0.0)
    tl.store(out + row * WIDTH + column, total, real)
