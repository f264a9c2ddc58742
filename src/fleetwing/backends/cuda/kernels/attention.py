"""Paged attention, for prefill, decoding and trees alike.

What a row sees is cut into pieces at fixed positions: its sinks, and then each span. Every piece is reduced
alone and they are merged in order, either by the program that reduced them or, if several programs share a
long context, by `merge`. Both give the same bits. tiles.py decides which, and describes a tile.
"""

import triton
import triton.language as tl

from fleetwing.backends.cuda.kernels.linear import byte_levels, shifted
from fleetwing.backends.cuda.kernels.store import (
    BLOCK_TOKENS,
    SCALED_CHANNELS,
    SHIFT_WORDS,
    WAVE_FIELDS,
    wave_at,
)

SPAN = tl.constexpr(256)
TILE_FIELDS = tl.constexpr(8)
WAVE_RUN = tl.constexpr(16)
NEVER = tl.constexpr(2**31 - 1)
_LOWEST = tl.constexpr(-1e30)  # Finite, so that merging an empty piece changes no bit.
_LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def attend(
    out, partials, queries, levels, scales, bias, sink_logits, waves, kept_shifts,
    tiles, positions, floors, ceilings, firsts, lookahead, starts, tail, scale,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, MASK: tl.constexpr,
    WINDOW: tl.constexpr, SINKS: tl.constexpr, RADIUS: tl.constexpr, REACH: tl.constexpr, TREES: tl.constexpr,
    BITS: tl.constexpr, STORED: tl.constexpr, PADDED: tl.constexpr, BLOCK_BYTES: tl.constexpr,
    SLICES: tl.constexpr, LANES: tl.constexpr, KEYS: tl.constexpr, WAVES: tl.constexpr, FORMAT: tl.constexpr,
):  # fmt: skip
    """A lane is one query head of one row. With `partials`, pieces are left there for `merge`."""
    tile, kv_head = tiles + tl.program_id(0) * TILE_FIELDS, tl.program_id(1) // SLICES
    SHARING: tl.constexpr = HEADS // KV_HEADS
    count, first_lane = tl.load(tile + 1), tl.program_id(1) % SLICES * LANES
    if first_lane >= count * SHARING:
        return
    HAS_SINKS: tl.constexpr = SINKS > 0
    # Triton lays the warps of all three products along the longer side of the sums. A warp takes 16 lanes.
    SUMS: tl.constexpr = 2 * LANES if LANES < 64 else 16
    lane, channel = first_lane + tl.arange(0, LANES), tl.arange(0, PADDED)[None, :]
    row, head = tl.load(tile) + lane // SHARING, kv_head * SHARING + lane % SHARING
    real = lane < count * SHARING
    position, low, high = _seen(
        row, real, positions, floors, ceilings, lookahead, MASK, WINDOW, SINKS, RADIUS
    )
    lowest, highest = tl.min(tl.where(real, low, NEVER)), tl.max(tl.where(real, high, 0))
    sinks_at = tl.load(floors + tl.load(tile))
    sequence, span_limit = tl.load(tile + 2), tl.load(tile + 4)
    first = tl.maximum(lowest // SPAN, tl.load(tile + 3))
    last = tl.maximum(tl.minimum((highest + SPAN - 1) // SPAN, span_limit), first)
    table, skipped = tail + tl.load(starts + 2 * sequence), tl.load(starts + 2 * sequence + 1)
    tree_start, path = tl.load(tile + 5), tail + tl.load(tile + 6)
    QUERY: tl.constexpr = PADDED if waves is None else 2 * PADDED
    queries += (row * HEADS + head).to(tl.int64)[:, None] * ((1 + HAS_SINKS) * QUERY)
    query = tl.load(queries + channel, real[:, None], 0.0)

    peak, total = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, PADDED], tl.float32)
    opening = first
    if HAS_SINKS:  # They count as the piece before the first span, in the tile that has the last.
        opening -= (span_limit == NEVER).to(tl.int32)
    for piece in range(opening + tl.program_id(2), last, tl.num_programs(2)):
        begin, end = tl.maximum(piece * SPAN, lowest), tl.minimum(piece * SPAN + SPAN, highest)
        own_low, own_high, scored_from, own_queries = low, high, position, queries
        if HAS_SINKS:
            is_sinks = piece < first
            begin = tl.where(is_sinks, sinks_at, begin)
            end = tl.where(is_sinks, tl.minimum(highest, sinks_at + SINKS), end)
            own_low = tl.where(is_sinks, sinks_at, low)
            own_high = tl.where(is_sinks, tl.minimum(high, sinks_at + SINKS), high)
            scored_from = tl.where(is_sinks, tl.minimum(position, sinks_at + WINDOW - 1), position)
            own_queries = queries + tl.where(is_sinks, QUERY, 0)
            query = tl.load(own_queries + channel, real[:, None], 0.0)

        top = tl.full([LANES], _LOWEST, tl.float32)
        # Sums go through `dot` too, as the order of a reduction would depend on the number of lanes.
        sums, part = tl.zeros([LANES, SUMS], tl.float32), tl.zeros([LANES, PADDED], tl.float32)
        for start in range(begin // KEYS * KEYS, end, KEYS):
            at = start + tl.arange(0, KEYS)
            inside, slot = (at >= begin) & (at < end), at
            if TREES:
                on_path = inside & (at >= tree_start)
                slot = tl.where(on_path, tl.load(path + (at - tree_start), on_path, 0), at)
            entry = slot // BLOCK_TOKENS
            if WINDOW:
                entry -= tl.where(entry * BLOCK_TOKENS >= sinks_at + SINKS, skipped, 0)
            block = tl.load(table + entry, inside, 0).to(tl.int64)
            line = slot % BLOCK_TOKENS * (2 * KV_HEADS) + kv_head
            keys = _cached(levels, scales, block, line, inside, FORMAT, BITS, STORED, PADDED, BLOCK_BYTES)
            scores = tl.dot(query, tl.trans(keys))
            if waves is not None:
                own_waves, plain = waves + kv_head * (WAVE_FIELDS * PADDED), own_queries + PADDED
                cell = block * (BLOCK_BYTES // 4) + slot % BLOCK_TOKENS * SHIFT_WORDS
                scores = _with_waves(
                    scores, plain, real, own_waves, at, kept_shifts, cell, inside, WAVES, PADDED
                )
            scores *= scale * _LOG2_E
            if bias is not None:
                distance = tl.minimum(tl.maximum(at[None, :] - scored_from[:, None], -REACH), REACH)
                scores += tl.load(bias + head[:, None] * (2 * REACH + 1) + REACH + distance) * _LOG2_E
            seen = (at[None, :] >= own_low[:, None]) & (at[None, :] < own_high[:, None])
            scores = tl.where(seen, scores, float("-inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            fade, weights = tl.exp2(top - higher)[:, None], tl.exp2(scores - higher[:, None]).to(tl.float16)
            line += KV_HEADS
            values = _cached(levels, scales, block, line, inside, FORMAT, BITS, STORED, PADDED, BLOCK_BYTES)
            part = tl.dot(weights, values, part * fade)
            sums = tl.dot(weights, tl.full([KEYS, SUMS], 1.0, tl.float16), sums * fade)
            top = higher

        if partials is None:
            peak, total, mixed = _merged(peak, total, mixed, top, tl.max(sums, 1), part)
        else:
            index = piece - low // SPAN
            wanted = real & (index >= 0) & (piece * SPAN < high)
            if HAS_SINKS:
                index, wanted = tl.where(is_sinks, 0, index + 1), tl.where(is_sinks, real, wanted)
            kept = partials + ((tl.load(firsts + row, real, 0) + index) * HEADS + head) * (PADDED + 16)
            tl.store(kept[:, None] + channel, part, wanted[:, None])
            tl.store(kept + PADDED, top, wanted)
            tl.store(kept + PADDED + 1, tl.max(sums, 1), wanted)
    if partials is None:
        _finish(out, row * HEADS + head, real, peak, total, mixed, sink_logits, HEADS, SIZE)


@triton.jit(do_not_specialize=["rows"])
def merge(
    out, partials, sink_logits, positions, floors, ceilings, firsts, lookahead, rows,
    HEADS: tl.constexpr, SIZE: tl.constexpr, MASK: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr,
    RADIUS: tl.constexpr, PADDED: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A row's pieces start at `firsts[row]`, which is -1 if `attend` has finished it."""
    lane = tl.program_id(0) * LANES + tl.arange(0, LANES)
    row, channel = lane // HEADS, tl.arange(0, PADDED)[None, :]
    first = tl.load(firsts + row, row < rows, -1)
    real = first >= 0
    _, low, high = _seen(row, real, positions, floors, ceilings, lookahead, MASK, WINDOW, SINKS, RADIUS)
    pieces = tl.where(real, tl.maximum((high + SPAN - 1) // SPAN - low // SPAN, 0) + (1 if SINKS else 0), 0)
    peak, total = tl.full([LANES], _LOWEST, tl.float32), tl.zeros([LANES], tl.float32)
    mixed = tl.zeros([LANES, PADDED], tl.float32)
    for index in tl.range(0, tl.max(pieces), loop_unroll_factor=4):
        kept, wanted = partials + ((first + index) * HEADS + lane % HEADS) * (PADDED + 16), index < pieces
        top, sums = tl.load(kept + PADDED, wanted, _LOWEST), tl.load(kept + PADDED + 1, wanted, 0.0)
        part = tl.load(kept[:, None] + channel, wanted[:, None], 0.0)
        peak, total, mixed = _merged(peak, total, mixed, top, sums, part)
    _finish(out, lane, real, peak, total, mixed, sink_logits, HEADS, SIZE)


@triton.jit
def _seen(
    row, real, positions, floors, ceilings, lookahead,
    MASK: tl.constexpr, WINDOW: tl.constexpr, SINKS: tl.constexpr, RADIUS: tl.constexpr,
):  # fmt: skip
    """Each row's position, and the range that it sees besides its sinks.

    A row's floor is where its own run of positions starts. A cross mask sees those before it.
    Its ceiling is the end of its segment or, under the mask "all", of its sequence.
    """
    position, floor = tl.load(positions + row, real, 0), tl.load(floors + row, real, 0)
    if MASK == "causal":
        low, high = floor + SINKS, position + 1
        if WINDOW:
            low = tl.maximum(low, high - (WINDOW - SINKS))
        if lookahead is not None:
            high += tl.load(lookahead + row, real, 0)
    elif MASK == "cross":
        low, high = tl.zeros_like(floor), floor
    elif MASK == "segment":
        low, high = floor, tl.load(ceilings + row, real, 0)
    else:
        low, high = tl.zeros_like(floor), tl.load(ceilings + row, real, 0)
        if RADIUS is not None:
            low, high = tl.maximum(low, position - RADIUS), tl.minimum(high, position + (RADIUS + 1))
    return position, low, high


@triton.jit
def _cached(
    levels, scales, block, line, inside, FORMAT: tl.constexpr,
    BITS: tl.constexpr, STORED: tl.constexpr, PADDED: tl.constexpr, BLOCK_BYTES: tl.constexpr,
):  # fmt: skip
    """Keys or values in fp16, as [position, channel]. What is not `inside` is never read, and gives zeros."""
    CELLS: tl.constexpr = STORED // 2 if BITS == 4 else STORED
    cell = tl.arange(0, PADDED // 2 if BITS == 4 else PADDED)[None, :]
    levels += (block * (BLOCK_BYTES // 2 if BITS == 16 else BLOCK_BYTES) + line * CELLS)[:, None]
    x = tl.load(levels + cell, inside[:, None] & (cell < CELLS), 0)
    if BITS < 16:
        if BITS == 4:
            x = tl.interleave(x & 15, x >> 4)
        RUNS: tl.constexpr = PADDED // SCALED_CHANNELS
        run = tl.arange(0, RUNS)[None, :]
        scales += (block * (BLOCK_BYTES // 2) + line * (STORED // SCALED_CHANNELS))[:, None]
        step = tl.load(scales + run, inside[:, None] & (run < STORED // SCALED_CHANNELS), 0.0)
        step = tl.broadcast_to(step[:, :, None], [x.shape[0], RUNS, SCALED_CHANNELS])
        MIDDLE: tl.constexpr = 1 << (BITS - 1)
        x = byte_levels(x, "e4m3") if FORMAT == "fp8" else shifted(x, tl.float16) - (1024.0 + MIDDLE)
        x *= tl.reshape(step, x.shape)
    return x


@triton.jit
def _with_waves(
    scores, queries, real, waves, at, kept_shifts, cell, inside, WAVES: tl.constexpr, PADDED: tl.constexpr
):
    """Gives the scores back what `store` took from the keys. More waves at a time would spill registers."""
    for first in range(0, WAVES, WAVE_RUN):
        channel = tl.load(waves + (WAVE_FIELDS - 1) * PADDED + first + tl.arange(0, WAVE_RUN))[None, :]
        position = at[:, None]
        if kept_shifts is not None:
            axis = tl.load(waves + PADDED + channel)
            position += tl.load(kept_shifts + cell[:, None] + axis, inside[:, None], 0)
        taken = wave_at(waves + channel, position, channel < PADDED, PADDED)
        scores = tl.dot(tl.load(queries + channel, real[:, None], 0.0), tl.trans(taken), scores)
    return scores


@triton.jit
def _merged(peak, total, mixed, top, sums, part):
    higher = tl.maximum(peak, top)
    old, new = tl.exp2(peak - higher), tl.exp2(top - higher)
    return higher, total * old + sums * new, mixed * old[:, None] + part * new[:, None]


@triton.jit
def _finish(out, head, real, peak, total, mixed, sink_logits, HEADS: tl.constexpr, SIZE: tl.constexpr):
    """`head` counts on from row to row. A sink logit is one more piece, which has no values."""
    if sink_logits is not None:
        top = tl.load(sink_logits + head % HEADS) * _LOG2_E
        _, total, mixed = _merged(peak, total, mixed, top, 1.0, tl.zeros_like(mixed))
    channel = tl.arange(0, mixed.shape[1])[None, :]
    out += head.to(tl.int64)[:, None] * SIZE + channel
    tl.store(out, mixed * (1 / total)[:, None], real[:, None] & (channel < SIZE))
