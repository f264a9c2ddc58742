"""The recurrent ops. A program takes one piece of a state along one chain of rows; see chains.py.

Prefill, decoding, trees and replays differ only in their chains, which are data. So one compiled kernel does
all four, and a token gets the same bits in each.
"""

import triton
import triton.language as tl

from fleetwing.backends.cuda.kernels.linear import activate
from fleetwing.backends.cuda.kernels.rows import clamped
from fleetwing.ir.recurrent_ops import SIZE_MULTIPLE

CHAIN_FIELDS = tl.constexpr(5)
STRIP = tl.constexpr(SIZE_MULTIPLE)  # value columns of one head


@triton.jit
def _chain(chains, tail):
    record = chains + tl.program_id(0) * CHAIN_FIELDS
    source, target = tl.load(record + 3).to(tl.int64), tl.load(record + 4).to(tl.int64)
    return tail + tl.load(record), tl.load(record + 1), tl.load(record + 2), source, target


@triton.jit
def convolve(
    out, x, stride, states, chains, tail, weight, bias,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, PADDED_TAPS: tl.constexpr, GATED: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK_WORDS: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """A state is [token, channel], the oldest first. No row needs another's result, so many go at once."""
    rows, length, quiet, source, target = _chain(chains, tail)
    if length < 0:
        return
    column = (tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS))[None, :]
    is_column = column < WIDTH
    x, states = x + column, states + column
    history = states + source * BLOCK_WORDS + (TAPS - 1) * WIDTH
    for start in range(0, length, TILE_ROWS):
        index = (start + tl.arange(0, TILE_ROWS))[:, None]
        real = (index < length) & is_column
        row = tl.load(rows + index, index < length, 0).to(tl.int64)
        snapshot = tl.load(rows + length + index, index < length, -1).to(tl.int64)
        total = tl.zeros([TILE_ROWS, TILE_COLUMNS], tl.float32)
        for tap in tl.static_range(TAPS):
            earlier = index + (tap + 1 - TAPS)
            given = _inputs(x, stride, rows, length, history, source, earlier, is_column, WIDTH, GATED)
            factor = tl.load(weight + tap * WIDTH + column, is_column, 0.0)
            total = tl.fma(given, tl.broadcast_to(factor, given.shape), total)
            if tap > 0:
                tl.store(states + snapshot * BLOCK_WORDS + (tap - 1) * WIDTH, given, real & (snapshot >= 0))
        if bias is not None:
            total += tl.load(bias + column, is_column, 0.0)
        total = activate(total, ACTIVATION)
        if GATED:
            total *= tl.load(x + row * stride + WIDTH, real, 0.0)
        tl.store(out + row * WIDTH + column, total, real & (index >= quiet))
    if target >= 0:
        place = tl.arange(0, PADDED_TAPS)[:, None]
        last = length + 1 - TAPS + place
        newest = _inputs(x, stride, rows, length, history, source, last, is_column, WIDTH, GATED)
        tl.debug_barrier()  # Other threads may still be reading the old state.
        tl.store(states + target * BLOCK_WORDS + place * WIDTH, newest, (last < length) & is_column)


@triton.jit
def _inputs(x, stride, rows, length, history, source, index, real, WIDTH: tl.constexpr, GATED: tl.constexpr):
    """What is convolved at these places of a chain. Those before its start come from the state."""
    is_new = (index >= 0) & (index < length)
    x += tl.load(rows + index, is_new, 0).to(tl.int64) * stride
    new = tl.load(x, real & is_new, 0.0)
    if GATED:
        new *= tl.load(x + 2 * WIDTH, real & is_new, 0.0)
    return tl.where(is_new, new, tl.load(history + index * WIDTH, real & (index < 0) & (source >= 0), 0.0))


# A sum's order follows the layout, which follows the alignment. So that of the gates may not count.
@triton.jit(do_not_specialize=["gates", "gate_stride"])
def scan(
    out, x, gates, gate_stride, states, chains, tail, rates, step_bias, skip, least_step, most_step,
    STRIDE: tl.constexpr, HEADS: tl.constexpr, KEY_HEADS: tl.constexpr, KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr, TILED: tl.constexpr, BLOCK_WORDS: tl.constexpr,
    PADDED: tl.constexpr, STRIPS: tl.constexpr,
):  # fmt: skip
    """Mamba-2 if there is a `skip`, and otherwise the gated delta rule.

    A state is [strip, key, column]. Strips do not depend on each other, and a program keeps `STRIPS` of them
    in registers from the first row to the last.
    """
    rows, length, quiet, source, target = _chain(chains, tail)
    if length < 0:
        return
    WIDTH: tl.constexpr = HEADS * VALUE_SIZE
    KEYS: tl.constexpr = KEY_HEADS * KEY_SIZE
    strip = (tl.program_id(1) * STRIPS + tl.arange(0, STRIPS))[:, None, None]
    key, column = tl.arange(0, PADDED)[None, :, None], tl.arange(0, STRIP)[None, None, :]
    head, value, is_key = strip // (VALUE_SIZE // STRIP), strip * STRIP + column, key < KEY_SIZE
    channel = (head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)) * KEY_SIZE + key
    if skip is None:
        queries, keys, values = x + channel, x + KEYS + channel, x + 2 * KEYS + value
    else:
        queries, keys, values = x + WIDTH + KEYS + channel, x + WIDTH + channel, x + value
        passed = tl.load(skip + head)
    rate, bias = tl.load(rates + head), tl.load(step_bias + head)
    out, gates, states = out + value, gates + head, states + (strip * KEY_SIZE + key) * STRIP + column

    state = tl.load(states + source * BLOCK_WORDS, is_key & (source >= 0), 0.0)
    for index in tl.range(0, length, num_stages=3):
        row, snapshot = tl.load(rows + index).to(tl.int64), tl.load(rows + length + index).to(tl.int64)
        at, own_gates = row * STRIDE, gates + row * gate_stride
        q, k, v = tl.load(queries + at, is_key, 0.0), tl.load(keys + at, is_key, 0.0), tl.load(values + at)
        step = _softplus(tl.load(own_gates) + bias)
        if skip is None:
            q *= tl.rsqrt((tl.sum(q * q, 1, keep_dims=True) + 1e-6) * KEY_SIZE)
            k *= tl.rsqrt(tl.sum(k * k, 1, keep_dims=True) + 1e-6)
            state *= tl.exp(-step * rate)
            strength = activate(tl.load(own_gates + HEADS), "sigmoid")
            change = (v - tl.sum(state * k, 1, keep_dims=True)) * strength
        else:
            step = clamped(step, least_step, most_step)
            state *= tl.exp(-step * rate)
            change = v * step
        state = tl.fma(tl.broadcast_to(k, state.shape), tl.broadcast_to(change, state.shape), state)
        y = tl.sum(state * q, 1, keep_dims=True)
        if skip is not None:
            y += passed * v
        tl.store(out + row * WIDTH, y, index >= quiet)
        if snapshot >= 0:
            tl.store(states + snapshot * BLOCK_WORDS, state, is_key)
    if target >= 0:
        tl.store(states + target * BLOCK_WORDS, state, is_key)


@triton.jit
def _softplus(x):
    """Slow heads have tiny steps. The quotient undoes the rounding of 1 + `small`, which would lose them."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    return tl.where(x < 0, 0.0, x) + tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
