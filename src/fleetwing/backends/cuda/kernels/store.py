"""Writes to the KV cache. cuda/store.py describes the layout."""

import triton
import triton.language as tl

from fleetwing.backends import step as host

BLOCK_TOKENS = tl.constexpr(host.BLOCK_TOKENS)
SCALED_CHANNELS = tl.constexpr(32)  # So many channels of one token share a scale.
SHIFT_WORDS = tl.constexpr(4)  # of a slot: its three shifts, and one for alignment
# For each channel of a KV head: amplitude, axis, phase, the rate's high and low words, and, in place i,
# the channel of the head's wave i. Each field is a row.
WAVE_FIELDS = tl.constexpr(6)
_LARGEST_E4M3 = tl.constexpr(448 / 256)  # A code is read as 1/256 of its value.
_LARGEST_HALF = tl.constexpr(65504.0)


@triton.jit(do_not_specialize=["rows"])
def turn(
    out, rates, axes, positions, shifts, rows,
    LAST_IN_WINDOW: tl.constexpr, HALF: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Cosines and sines as [row, for sinks or not, 2, channel], once a step. `rates` are turns a position."""
    row = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None]
    channel = tl.arange(0, TILE_COLUMNS)[None, :]
    real, for_sinks = (row < rows) & (channel < HALF), tl.program_id(1)
    position = tl.load(positions + row, row < rows, 0)
    position = tl.where(for_sinks > 0, tl.minimum(position, LAST_IN_WINDOW), position)
    if shifts is not None:
        position += tl.load(shifts + 3 * row + tl.load(axes + channel, channel < HALF, 0), real, 0)
    # In double precision, since a chat with a window can run to positions that a float cannot tell apart.
    turns = position.to(tl.float64) * tl.load(rates + channel, channel < HALF, 0.0)
    angle = (turns - tl.floor(turns + 0.5)).to(tl.float32) * 6.283185307179586
    out += (row * 2 + for_sinks) * 2 * HALF + channel
    tl.store(out, tl.cos(angle), real)
    tl.store(out + HALF, tl.sin(angle), real)


@triton.jit(do_not_specialize=["rows"])
def store(
    queries, levels, scales, qkv, query_norm, key_norm, turns, places, waves, positions, shifts, kept_shifts,
    epsilon, rotary_gain, growth_rate, rows,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HAS_SINKS: tl.constexpr,
    KEYS_ARE_VALUES: tl.constexpr, NORMS_VALUES: tl.constexpr, PAIRS: tl.constexpr,
    GROWTH_PERIOD: tl.constexpr, LANES: tl.constexpr, FORMAT: tl.constexpr,
    BITS: tl.constexpr, STORED: tl.constexpr, PADDED: tl.constexpr, BLOCK_BYTES: tl.constexpr,
):  # fmt: skip
    """Norms each head, and rotates its first 2 * `PAIRS` channels.

    Keys and values go to their row's place, unless that is -1.
    `queries` is [row, head, for sinks or not, PADDED]. With `waves`, keys lose them, and each query is
    followed by a copy that is not spread.
    """
    COPIES: tl.constexpr = 1 if waves is None else 2
    lane = (tl.program_id(0) * LANES + tl.arange(0, LANES))[:, None]
    row, head = lane // (HEADS + 2 * KV_HEADS), lane % (HEADS + 2 * KV_HEADS)
    channel = tl.arange(0, PADDED)[None, :]
    real, is_query, is_value = (row < rows) & (channel < SIZE), head < HEADS, head >= HEADS + KV_HEADS
    is_turned = channel < 2 * PAIRS
    partner = tl.where(channel < PAIRS, channel + PAIRS, tl.where(is_turned, channel - PAIRS, channel))
    source = lane
    if KEYS_ARE_VALUES:
        source = row * (HEADS + KV_HEADS) + tl.where(is_value, head - KV_HEADS, head)
    qkv += source.to(tl.int64) * SIZE
    given = tl.load(qkv + channel, real, 0.0)
    x, other = given, tl.load(qkv + partner, real, 0.0)
    if query_norm is not None:
        gain = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + epsilon)
        x *= _norm_factor(gain, query_norm, key_norm, channel, is_query, SIZE)
        other *= _norm_factor(gain, query_norm, key_norm, partner, is_query, SIZE)
        if NORMS_VALUES:
            given *= gain
    other = tl.where(channel < PAIRS, -other, other)
    query_gain = tl.where(is_turned, rotary_gain, 1.0)
    if GROWTH_PERIOD:
        periods = tl.load(positions + row, row < rows, 0) // GROWTH_PERIOD
        query_gain *= 1 + growth_rate * tl.log((1 + periods).to(tl.float32))

    for which in tl.static_range(1 + HAS_SINKS):
        y = x
        if turns is not None:
            cosines = turns + (row * 2 + which) * (2 * PAIRS) + tl.minimum(channel, partner)
            is_read = real & is_turned
            y = x * tl.load(cosines, is_read, 1.0) + other * tl.load(cosines + PAIRS, is_read, 0.0)
        y *= tl.where(is_query, query_gain, 1.0)
        query = ((row * HEADS + head).to(tl.int64) * (1 + HAS_SINKS) + which) * (COPIES * PADDED)
        if waves is not None:
            tl.store(queries + query + PADDED + channel, _saturated(y), (row < rows) & is_query)
            if which == 0:
                is_key = real & ~is_query & ~is_value
                wave = waves + (head - HEADS) * (WAVE_FIELDS * PADDED) + channel
                position = tl.load(positions + row, row < rows, 0)
                if kept_shifts is not None and shifts is not None:
                    position += tl.load(shifts + 3 * row + tl.load(wave + PADDED, is_key, 0), is_key, 0)
                y -= wave_at(wave, position, is_key, PADDED).to(tl.float32)
        if BITS < 16:
            y = _spread(y, LANES, PADDED)
        tl.store(queries + query + channel, _saturated(y), (row < rows) & is_query)
        if which == 0:
            kept = tl.where(is_value, given, y)

    if KV_HEADS > 0:
        place = tl.load(places + row, row < rows, -1)
        block, line = (place // BLOCK_TOKENS).to(tl.int64), place % BLOCK_TOKENS * 2 * KV_HEADS + head - HEADS
        _put(levels, scales, kept, block, line, (place >= 0) & ~is_query, FORMAT, BITS, STORED, BLOCK_BYTES)
        if kept_shifts is not None:
            axis = tl.arange(0, SHIFT_WORDS)[None, :]
            wanted = (place >= 0) & (head == HEADS) & (axis < 3)
            kept_shifts += block * (BLOCK_BYTES // 4) + place % BLOCK_TOKENS * SHIFT_WORDS + axis
            tl.store(
                kept_shifts, 0 if shifts is None else tl.load(shifts + 3 * row + axis, wanted, 0), wanted
            )


@triton.jit
def _saturated(x):
    """Holds `x` within the range of fp16, where it would otherwise become infinite. NaN stays NaN."""
    return tl.where(x > _LARGEST_HALF, _LARGEST_HALF, tl.where(x < -_LARGEST_HALF, -_LARGEST_HALF, x))


@triton.jit
def _norm_factor(gain, query_norm, key_norm, channel, is_query, SIZE: tl.constexpr):
    for_key = 1.0 if key_norm is None else gain * tl.load(key_norm + channel, channel < SIZE, 0.0)
    return tl.where(is_query, gain * tl.load(query_norm + channel, channel < SIZE, 0.0), for_key)


@triton.jit
def wave_at(wave, position, real, PADDED: tl.constexpr):
    """A wave's value in fp16. The compiler is left nothing to fuse, so every kernel gets the same bits."""
    amplitude = tl.load(wave, real, 0).to(tl.float32, bitcast=True)
    phase, high = tl.load(wave + 2 * PADDED, real, 0), tl.load(wave + 3 * PADDED, real, 0)
    low = tl.load(wave + 4 * PADDED, real, 0).to(tl.uint32, bitcast=True)
    position, low = tl.broadcast(position, low)
    carried = tl.umulhi(position.to(tl.uint32, bitcast=True), low).to(tl.int32, bitcast=True)
    turns = (phase + position * high + carried).to(tl.float32) * 2.3283064365386963e-10
    square = turns * turns
    cosine = tl.fma(square, 45.595549, -82.378033)
    cosine = tl.fma(cosine, square, 64.669441)
    cosine = tl.fma(cosine, square, -19.730842)
    return (tl.fma(cosine, square, 0.99995823) * amplitude).to(tl.float16)


@triton.jit
def _put(
    levels, scales, x, block, line, real,
    FORMAT: tl.constexpr, BITS: tl.constexpr, STORED: tl.constexpr, BLOCK_BYTES: tl.constexpr,
):  # fmt: skip
    LANES: tl.constexpr = x.shape[0]
    PADDED: tl.constexpr = x.shape[1]
    if BITS == 16:
        levels += block * (BLOCK_BYTES // 2)
        x = _saturated(x)
    else:
        levels += block * BLOCK_BYTES
        MIDDLE: tl.constexpr = 1 << (BITS - 1)
        runs = tl.reshape(x, [LANES, PADDED // SCALED_CHANNELS, SCALED_CHANNELS])
        # With few levels, clipping the largest value a little costs less than a coarser step for all.
        EXTENT: tl.constexpr = _LARGEST_E4M3 if FORMAT == "fp8" else 7.5 if BITS == 4 else 127.0
        # Attention multiplies a level by its step in fp16. Up to this step, every such product is finite.
        LARGEST_STEP: tl.constexpr = 37408.0 if FORMAT == "fp8" else _LARGEST_HALF / MIDDLE
        step = tl.clamp(tl.max(tl.abs(runs), 2) / EXTENT, 6e-8, LARGEST_STEP).to(tl.float16)
        run = tl.arange(0, PADDED // SCALED_CHANNELS)[None, :]
        scales += block * (BLOCK_BYTES // 2) + line * (STORED // SCALED_CHANNELS)
        tl.store(scales + run, step, real & (run < STORED // SCALED_CHANNELS))
        runs /= step.to(tl.float32)[:, :, None]
        if FORMAT == "fp8":
            codes = _e4m3_codes(runs)
        else:
            codes = tl.clamp(runs + (MIDDLE + 0.5), 0.0, 2.0 * MIDDLE - 1).to(tl.int32)
        x = tl.reshape(codes, [LANES, PADDED])
        if BITS == 4:
            even, odd = tl.split(tl.reshape(x, [LANES, PADDED // 2, 2]))
            x = even | odd << 4
    CELLS: tl.constexpr = STORED // 2 if BITS == 4 else STORED
    cell = tl.arange(0, x.shape[1])[None, :]
    tl.store(levels + line * CELLS + cell, x, real & (cell < CELLS))


@triton.jit
def _e4m3_codes(x):
    """The codes of 256 times `x`, rounded to nearest even. They saturate, for NaN too.

    GPUs before compute capability 8.9 have no instruction for it.
    """
    bits = x.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x3FE00000)  # the bits of _LARGEST_E4M3
    # Adding 64 leaves a subnormal's multiple of 2**-17 in the low bits.
    subnormal = (size.to(tl.float32, bitcast=True) + 64.0).to(tl.int32, bitcast=True) - (133 << 23)
    normal = (size - (112 << 23) + 0x7FFFF + (size >> 20 & 1)) >> 20
    return tl.where(size < 113 << 23, subnormal, normal) | bits >> 24 & 0x80


@triton.jit
def _spread(x, LANES: tl.constexpr, PADDED: tl.constexpr):
    """A Hadamard transform of each run of channels. It leaves scores as they are, and evens out outliers."""
    channel = tl.arange(0, SCALED_CHANNELS)
    bits = channel[:, None] & channel[None, :]
    bits ^= bits >> 4
    bits ^= bits >> 2
    signs = (1 - 2 * ((bits ^ bits >> 1) & 1)).to(tl.float16)
    runs = tl.reshape(_saturated(x).to(tl.float16), [LANES * PADDED // SCALED_CHANNELS, SCALED_CHANNELS])
    return tl.reshape(tl.dot(runs, signs), [LANES, PADDED]) * 0.1767766953


@triton.jit(do_not_specialize=["count"])
def move(pool, planes, moves, count, BLOCK_WORDS: tl.constexpr, TILE_WORDS: tl.constexpr):
    """Makes each move in turn: a source place, a target place, and a number of slots within their blocks.

    A plane is where it starts in a block and the size of a slot, both in words of 32 bits.
    """
    start, size = tl.load(planes + 2 * tl.program_id(0)), tl.load(planes + 2 * tl.program_id(0) + 1)
    if tl.program_id(1) * TILE_WORDS >= size:
        return
    word = (tl.program_id(1) * TILE_WORDS + tl.arange(0, TILE_WORDS))[None, :]
    slot = tl.arange(0, BLOCK_TOKENS)[:, None]
    pool += start + slot * size + word
    for index in range(count):
        source, target = tl.load(moves + 3 * index).to(tl.int64), tl.load(moves + 3 * index + 1).to(tl.int64)
        real = (slot < tl.load(moves + 3 * index + 2)) & (word < size)
        words = tl.load(pool + source // BLOCK_TOKENS * BLOCK_WORDS + source % BLOCK_TOKENS * size, real)
        tl.store(pool + target // BLOCK_TOKENS * BLOCK_WORDS + target % BLOCK_TOKENS * size, words, real)
        tl.debug_barrier()  # The next move may read what another thread has just written.
