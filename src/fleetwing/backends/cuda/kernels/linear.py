"""Matrix products, with all that follows them in a Linear op. `CUDAMatrix` describes the formats.

Weights are the left operand, so that one row of activations wastes the least of a tensor core's tile.
"""

import triton
import triton.language as tl

from fleetwing.backends.cpu._native import weight_formats

# The quantizer's 4-bit levels from 0 up, as bytes with 64 added. Flipping seven bits makes m into -m - 1.
_TABLE = int.from_bytes(
    bytes(64 + level for level in weight_formats("portable")["int4"].levels[8:]), "little"
)
# Eight look-ups at once. `prmt` picks bytes by nibbles or, with 8 added, spreads their top bits.
_LOOK_UP = tl.constexpr(f"""{{
    .reg .b32 index, first, second, signs;
    and.b32 index, $2, 0x77777777;
    prmt.b32 first, {_TABLE % 2**32}, {_TABLE >> 32}, index;
    shr.b32 index, index, 16;
    prmt.b32 second, {_TABLE % 2**32}, {_TABLE >> 32}, index;
    prmt.b32 signs, $2, 0, 0xBA98;
    shl.b32 index, $2, 4;
    and.b32 signs, signs, 0x7F7F7F7F;
    prmt.b32 $1, first, second, 0x7531;
    xor.b32 $1, $1, signs;
    prmt.b32 signs, index, 0, 0xBA98;
    and.b32 signs, signs, 0x7F7F7F7F;
    prmt.b32 $0, first, second, 0x6420;
    xor.b32 $0, $0, signs;
}}""")


@triton.jit(do_not_specialize=["rows"])
def linear(
    out, x, weights, scales, bias, residual, deltas, slots, chosen, rows,
    OUTPUTS: tl.constexpr, OUT_STRIDE: tl.constexpr, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr,
    DEPTH: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, OPERAND: tl.constexpr,
    PARTS: tl.constexpr, GATED: tl.constexpr, ACTIVATION: tl.constexpr, SOFT_CAP: tl.constexpr,
    TILE_ROWS: tl.constexpr, TILE_OUTPUTS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """Multiplies rows by a matrix, and applies any bias, adapter, activation and residual.

    With `chosen`, only the outputs that it lists are computed, and each is written where it belongs.
    """
    # Rows vary fastest, so that programs which run together read the same weights.
    row = tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    wide_row, real_row = row.to(tl.int64)[None, :], (row < rows)[None, :]
    real = (output < OUTPUTS)[:, None] & real_row
    if chosen is not None:
        output = tl.load(chosen + output, output < OUTPUTS, 0)
    x += wide_row * COLUMNS

    for part in tl.static_range(1 + GATED):
        stacked = output + part * OUTPUTS
        total = product(
            x, real_row, weights, scales, tl.minimum(stacked, HEIGHT - 1),
            COLUMNS, HEIGHT, DEPTH, FORMAT, GROUP, OPERAND, PARTS, TILE_DEPTH,
        )  # fmt: skip
        if deltas is not None:
            adapted = tl.load(slots + row, row < rows, -1) >= 0
            total += tl.load(deltas + wide_row * HEIGHT + stacked[:, None], real & adapted[None, :], 0.0)
        if bias is not None:
            total += tl.load(bias + stacked, stacked < HEIGHT, 0.0)[:, None]
        if part == 0:
            y = activate(total, ACTIVATION)
        else:
            y *= total
    if SOFT_CAP > 0:  # tanh(y) is 1 - 2 / (exp(2y) + 1).
        y = SOFT_CAP - 2 * SOFT_CAP / (tl.exp(y * (2 / SOFT_CAP)) + 1)
    place = wide_row * OUT_STRIDE + output[:, None]
    if residual is not None:
        y += tl.load(residual + place, real, 0.0)
    tl.store(out + place, y, real)


@triton.jit
def product(
    x, real, weights, scales, output,
    COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, OPERAND: tl.constexpr, PARTS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """The matrix's rows `output` times the `real` rows of activations that start at `x`, as [output, row]."""
    if FORMAT == "float":
        total = _float_product(x, real, weights, output, COLUMNS, DEPTH, TILE_DEPTH)
    else:
        total = _level_product(
            x,
            real,
            weights,
            scales,
            output,
            COLUMNS,
            HEIGHT,
            DEPTH,
            FORMAT,
            GROUP,
            OPERAND,
            PARTS,
            TILE_DEPTH,
        )
    return total


@triton.jit
def _float_product(
    x, real, weights, output, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, TILE_DEPTH: tl.constexpr
):
    total, column = tl.zeros([output.shape[0], x.shape[1]], tl.float32), tl.arange(0, TILE_DEPTH)
    weights += output.to(tl.int64)[:, None] * DEPTH + column[None, :]
    for start in range(0, DEPTH, TILE_DEPTH):
        if DEPTH % TILE_DEPTH:
            w = tl.load(weights + start, (start + column < DEPTH)[None, :], 0.0)
        else:
            w = tl.load(weights + start)
        given = _activations(x, real, start + column[:, None], COLUMNS, COLUMNS % TILE_DEPTH == 0)
        total = multiply(w, given.to(w.dtype), total)
    return total


@triton.jit
def _level_product(
    x, real, weights, scales, output,
    COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, OPERAND: tl.constexpr, PARTS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """The columns are cut into parts, whose sums are added in order.

    With few rows, unpacking takes longer than loading, so each part has a warp of its own.
    """
    GROUPS: tl.constexpr = DEPTH // GROUP // PARTS
    total = tl.zeros([output.shape[0], x.shape[1]], tl.float32)
    if x.shape[1] <= 16 and PARTS > 1:
        parts = tl.arange(0, PARTS)[:, None, None]
        sums = _add_groups(
            tl.zeros([PARTS, output.shape[0], x.shape[1]], tl.float32), parts * GROUPS, x, real, weights,
            scales, output[:, None], COLUMNS, HEIGHT, DEPTH, FORMAT, GROUP, OPERAND, GROUPS, TILE_DEPTH,
        )  # fmt: skip
        for part in tl.static_range(PARTS):
            total += tl.sum(tl.where(parts == part, sums, 0.0), 0)
    else:
        for part in range(PARTS):
            total += _add_groups(
                tl.zeros_like(total), part * GROUPS, x, real, weights,
                scales, output[:, None], COLUMNS, HEIGHT, DEPTH, FORMAT, GROUP, OPERAND, GROUPS, TILE_DEPTH,
            )  # fmt: skip
    return total


@triton.jit
def _add_groups(
    total, first, x, real, weights, scales, output,
    COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, DEPTH: tl.constexpr, FORMAT: tl.constexpr,
    GROUP: tl.constexpr, OPERAND: tl.constexpr, GROUPS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    """The operands hold the levels exactly, and a group's sum is scaled afterwards."""
    HAS_BYTES: tl.constexpr = FORMAT == "int8" or FORMAT == "e4m3" or FORMAT == "rotated8"
    HAS_ROW_SCALE: tl.constexpr = FORMAT == "nvfp4" or FORMAT == "rotated8" or FORMAT == "rotated4"
    CELLS: tl.constexpr = GROUP if HAS_BYTES else GROUP // 2
    row_scale = tl.load(scales + 0 * first + output)  # with the rank of a group's
    cell = tl.arange(0, CELLS)
    weights += output.to(tl.int64) * (DEPTH // GROUP * CELLS) + cell[None, :]
    for start in tl.range(0, GROUPS, TILE_DEPTH // GROUP, num_stages=3):
        for offset in tl.static_range(TILE_DEPTH // GROUP):
            group = first + start + offset
            codes = tl.load(weights + group * CELLS)
            scale = row_scale if HAS_ROW_SCALE else tl.load(scales + group * HEIGHT + output)
            column = group * GROUP + cell[:, None]
            given = _activations(x, real, column, COLUMNS, COLUMNS == DEPTH).to(OPERAND)
            if HAS_BYTES:
                levels = tl.dot(byte_levels(codes, FORMAT).to(OPERAND), given)
            else:
                if FORMAT == "uint4":
                    bits = scale.to(tl.int32, bitcast=True)
                    zero, scale = shifted(bits & 15, OPERAND), (bits & -16).to(tl.float32, bitcast=True)
                    low, high = shifted(codes & 15, OPERAND) - zero, shifted(codes >> 4, OPERAND) - zero
                elif FORMAT == "rotated4":
                    low, high = _table_levels(codes, OPERAND)
                else:
                    low, high = _e2m1_levels(codes), _e2m1_levels(codes >> 4)
                if FORMAT == "nvfp4":  # A level times an e4m3 scale has six bits, which either operand holds.
                    four = tl.load(scales + (1 + group) * HEIGHT + output).to(tl.int32, bitcast=True)
                    low, high = _times_block_scales(low, four), _times_block_scales(high, four >> 16)
                levels = tl.dot(low.to(OPERAND), given)
                given = _activations(x, real, column + CELLS, COLUMNS, COLUMNS == DEPTH).to(OPERAND)
                levels = tl.dot(high.to(OPERAND), given, levels)
            total = tl.fma(levels, tl.broadcast_to(scale, levels.shape), total)
    return total


@triton.jit
def multiply(left, right, total):
    """`total` plus a product, in which fp32 operands keep their precision."""
    if left.dtype == tl.float32:
        total = tl.dot(left, right, total, input_precision="tf32x3")
    else:
        total = tl.dot(left, right, total)
    return total


@triton.jit
def shifted(level, TYPE: tl.constexpr):
    """A small number plus 1024 in fp16, or plus 128 in bf16. Setting bits is faster than converting."""
    return (level.to(tl.int16) | (0x6400 if tl.float16 == TYPE else 0x4300)).to(TYPE, bitcast=True)


@triton.jit
def byte_levels(codes, FORMAT: tl.constexpr):
    """The value of each code in fp16: an int8 level, or 1/256 of an e4m3 one."""
    if FORMAT == "e4m3":
        wide = codes.to(tl.uint16)
        levels = ((wide & 0x80) << 8 | (wide & 0x7F) << 7).to(tl.float16, bitcast=True)
    else:
        levels = shifted(codes, tl.float16) - 1152.0
    return levels


@triton.jit
def _e2m1_levels(codes):
    """In fp16, 2**-14 times the 4-bit float in the low half of each byte."""
    wide = codes.to(tl.uint16)
    return ((wide & 8) << 12 | (wide & 7) << 9).to(tl.float16, bitcast=True)


@triton.jit
def _times_block_scales(levels, two):
    """Two blocks of `_e2m1_levels` times their e4m3 scales, which are the lowest bytes of `two`."""
    first, second = byte_levels(two & 0x7F, "e4m3") * 256.0, byte_levels(two >> 8 & 0x7F, "e4m3") * 256.0
    return levels * 16384.0 * tl.where(tl.arange(0, 32)[None, :] < 16, first, second)


@triton.jit
def _table_levels(codes, TYPE: tl.constexpr):
    """The levels of the low and the high half of each byte, in "rotated4"."""
    low, high = tl.inline_asm_elementwise(_LOOK_UP, "=r,=r,r", [codes], (tl.uint8, tl.uint8), True, 4)
    middle = shifted(tl.full([], 64, tl.uint8), TYPE)
    return shifted(low, TYPE) - middle, shifted(high, TYPE) - middle


@triton.jit
def _activations(x, real, column, COLUMNS: tl.constexpr, INSIDE: tl.constexpr):
    if not INSIDE:
        real &= column < COLUMNS
    return tl.load(x + column, real, 0.0)


@triton.jit
def activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "silu":
        x /= 1 + tl.exp(-x)
    elif ACTIVATION == "quick_gelu":
        x /= 1 + tl.exp(-1.702 * x)
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(y)) / 2 is the sigmoid of 2y.
        x /= 1 + tl.exp(-1.5957691216 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.7071067812)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    else:
        tl.static_assert(ACTIVATION == "none")
    return x
