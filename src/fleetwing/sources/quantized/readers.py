"""A reader for each layout of a quantized layer. It takes the layer's tensors out of the checkpoint."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.sources.checkpoint import FLOAT_TYPES, Checkpoint, StoredTensor
from fleetwing.sources.quantized import QuantizedMatrix, QuantizedRows, code_values
from fleetwing.sources.quantized.schemes import NVFP4_GROUP, QuantScheme

MIDDLE = 8  # the zero point of symmetric 4-bit levels
_WORDS, _INTEGERS, _BYTES, _E4M3 = ("I32",), ("I32", "I64"), ("U8",), ("F8_E4M3",)
# Which nibble of a word holds each of eight neighbours, counted from the lowest.
_IN_ORDER, _AWQ_ORDER = tuple(range(8)), (0, 4, 1, 5, 2, 6, 3, 7)

Layer = tuple[int, QuantizedMatrix]  # with its number of rows


def awq(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> Layer:
    """AWQ: everything is transposed, and a word holds eight outputs."""
    words = checkpoint.take(f"{layer}.qweight", _WORDS)
    scales = checkpoint.take(f"{layer}.scales", FLOAT_TYPES)
    (columns, width), (count, _) = words.matrix_shape(), scales.matrix_shape()
    scales.require_shape(count, 8 * width)
    zeros = None
    if f"{layer}.qzeros" in checkpoint.tensors or not scheme.symmetric:
        zeros = checkpoint.take(f"{layer}.qzeros", _WORDS).require_shape(count, width)

    def read(rows: slice) -> QuantizedRows:
        steps = _finite(scales, scales.map().T[rows])
        points = _rows_of(zeros.map().T, rows, 8 * width, _AWQ_ORDER) if zeros else _middles(steps)
        return QuantizedRows(_rows_of(words.map().T, rows, 8 * width, _AWQ_ORDER), steps, points)

    return 8 * width, QuantizedMatrix("uint4", _runs(scales, columns, count, scheme), read)


def gptq(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> Layer:
    """GPTQ: all is transposed. A word holds the levels of eight inputs, or the zeros of eight outputs."""
    words = checkpoint.take(f"{layer}.qweight", _WORDS)
    scales = checkpoint.take(f"{layer}.scales", FLOAT_TYPES)
    (depth, height), (count, _) = words.matrix_shape(), scales.matrix_shape()
    scales.require_shape(count, height)
    zeros = checkpoint.take(f"{layer}.qzeros", _WORDS).require_shape(count, math.ceil(height / 8))
    groups = _listed_groups(checkpoint, f"{layer}.g_idx", 8 * depth, count)

    def read(rows: slice) -> QuantizedRows:
        points = (_rows_of(zeros.map().T, rows, height) + np.uint8(scheme.zero_offset)) & np.uint8(15)
        return QuantizedRows(_columns_of(words.map().T[rows]), _finite(scales, scales.map().T[rows]), points)

    groups = _runs(scales, 8 * depth, count, scheme) if groups is None else groups
    return height, QuantizedMatrix("uint4", groups, read)


def packed(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> Layer:
    """compressed-tensors: a word holds the levels of eight inputs, or the zeros of eight outputs."""
    words = checkpoint.take(f"{layer}.weight_packed", _WORDS + _BYTES)
    if words.dtype in _BYTES:
        return _nvfp4(checkpoint, layer, words, "weight_global_scale", is_divisor=True)
    height, columns = words.matrix_shape()[0], 8 * words.shape[1]
    if (stated := f"{layer}.weight_shape") in checkpoint.tensors:  # Fused experts have none.
        height, columns = checkpoint.take(stated, _INTEGERS).require_shape(2).map().tolist()
    words.require_shape(height, math.ceil(columns / 8))
    scales = checkpoint.take(f"{layer}.weight_scale", FLOAT_TYPES)
    count, read_scales = _scale_grid(scales, height, scheme)
    zeros = None
    if f"{layer}.weight_zero_point" in checkpoint.tensors or not scheme.symmetric:
        zeros = checkpoint.take(f"{layer}.weight_zero_point", ("I32", "I8"))  # I8: early versions, unpacked
        zeros.require_shape(height if zeros.dtype == "I8" else math.ceil(height / 8), count)
    groups = _listed_groups(checkpoint, f"{layer}.weight_g_idx", columns, count)

    def read(rows: slice) -> QuantizedRows:
        steps = read_scales(rows)
        if zeros is None:
            points = _middles(steps)
        elif zeros.dtype == "I32":
            points = _rows_of(zeros.map(), rows, height)
        elif (points := (zeros.map()[rows] + MIDDLE).astype(np.uint8)).max(initial=0) > 15:
            zeros.refuse("holds a zero point beyond 4 bits")
        return QuantizedRows(_columns_of(words.map()[rows])[:, :columns], steps, points)

    groups = _runs(scales, columns, count, scheme) if groups is None else groups
    return height, QuantizedMatrix("uint4", groups, read)


def fp8(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> Layer:
    weight = checkpoint.take(f"{layer}.weight", _E4M3)
    height, columns = weight.matrix_shape()
    # Under either name it is what the codes are multiplied by.
    name = f"{layer}.weight_scale_inv"
    name = name if name in checkpoint.tensors else f"{layer}.weight_scale"
    scales = checkpoint.take(name, FLOAT_TYPES + (_BYTES if scheme.method == "modelopt" else ()))  # for MXFP8
    count, read_scales = _scale_grid(scales, height, scheme)

    def read(rows: slice) -> QuantizedRows:
        codes = np.array(weight.map()[rows])
        if (codes & 0x7F).max(initial=0) == 0x7F:
            weight.refuse("holds NaN")
        return symmetric_rows(codes, read_scales(rows))

    return height, QuantizedMatrix("e4m3", _runs(scales, columns, count, scheme), read)


def fp8_or_int8(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> Layer:
    if checkpoint.stored(f"{layer}.weight", (*_E4M3, "I8")).dtype in _E4M3:
        return fp8(checkpoint, layer, scheme)
    weight = checkpoint.take(f"{layer}.weight", ("I8",))
    height, columns = weight.matrix_shape()
    scales = checkpoint.take(f"{layer}.weight_scale", FLOAT_TYPES)
    count, read_scales = _scale_grid(scales, height, scheme)

    def read(rows: slice) -> QuantizedRows:
        return symmetric_rows(np.array(weight.map()[rows]), read_scales(rows))

    return height, QuantizedMatrix("sint8", _runs(scales, columns, count, scheme), read)


def modelopt(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> Layer:
    """ModelOpt's export, where the types of a layer's tensors tell its algorithm."""
    if checkpoint.stored(f"{layer}.weight", (*_E4M3, "I8", *_BYTES)).dtype not in _BYTES:
        return fp8_or_int8(checkpoint, layer, scheme)
    pairs = checkpoint.take(f"{layer}.weight", _BYTES)
    if checkpoint.stored(f"{layer}.weight_scale", FLOAT_TYPES + _E4M3).dtype in _E4M3:
        return _nvfp4(checkpoint, layer, pairs, "weight_scale_2", is_divisor=False)
    # INT4-AWQ: a byte holds the signed levels of two outputs.
    height, columns = 2 * pairs.matrix_shape()[0], pairs.shape[1]
    scales = checkpoint.take(f"{layer}.weight_scale", FLOAT_TYPES)
    count = scales.require_shape(height, scales.matrix_shape()[1]).shape[1]
    checkpoint.tensors.pop(f"{layer}.weight_scale_2", None)  # for engines that multiply the levels in FP8

    def read(rows: slice) -> QuantizedRows:
        steps, levels = _finite(scales, scales.map()[rows]), _rows_of(pairs.map(), rows, height, (0, 1))
        return QuantizedRows(levels ^ np.uint8(MIDDLE), steps, _middles(steps))

    return height, QuantizedMatrix("uint4", _runs(scales, columns, count, scheme), read)


def _nvfp4(checkpoint: Checkpoint, layer: str, pairs: StoredTensor, part: str, *, is_divisor: bool) -> Layer:
    """NVFP4: a byte holds the codes of two inputs. `part` names the global scale."""
    height, columns = pairs.matrix_shape()[0], 2 * pairs.shape[1]
    scales = checkpoint.take(f"{layer}.weight_scale", _E4M3)
    scales.require_shape(height, math.ceil(columns / NVFP4_GROUP))
    overall = checkpoint.take(f"{layer}.{part}", FLOAT_TYPES)
    if math.prod(overall.shape) != 1:
        overall.refuse(f"has shape {list(overall.shape)}, but must be one number")

    def read_global_scale() -> float:
        value = _finite(overall, overall.map()).item()
        if is_divisor and not value:
            overall.refuse("is zero")
        return 1 / value if is_divisor else value

    def read(rows: slice) -> QuantizedRows:
        if (steps := scales.map()[rows]).max(initial=0) >= 0x7F:
            scales.refuse("holds NaN or a negative scale")
        return symmetric_rows(_columns_of(pairs.map()[rows]), code_values("e4m3")[steps])

    return height, QuantizedMatrix("nvfp4", even_groups(columns, NVFP4_GROUP), read, read_global_scale)


def symmetric_rows(codes: NDArray[Any], scales: NDArray[np.float32]) -> QuantizedRows:
    """Rows of codes that have no zero points."""
    return QuantizedRows(codes.view(np.uint8), scales, np.zeros(scales.shape, np.uint8))


def _scale_grid(
    scales: StoredTensor, height: int, scheme: QuantScheme
) -> tuple[int, Callable[[slice], NDArray[np.float32]]]:
    """For scales by tensor, row, group or block: how many a row has, and how to read some rows' own."""
    match scales.shape:
        case ():
            grid = 1, 1
        case (down,):
            grid = down, 1
        case (down, 1, across, 1):  # ModelOpt's blocks
            grid = down, across
        case _:
            grid = scales.matrix_shape()
    band = _run_length(scales, height, grid[0], [1, *(rows for rows, _ in scheme.blocks)])
    return grid[1], lambda rows: _finite(scales, scales.map().reshape(grid)[np.arange(height)[rows] // band])


def _runs(scales: StoredTensor, columns: int, count: int, scheme: QuantScheme) -> NDArray[np.int32]:
    return even_groups(columns, _run_length(scales, columns, count, [width for _, width in scheme.blocks]))


@lru_cache(64)
def even_groups(columns: int, length: int) -> NDArray[np.int32]:
    """One array serves all the layers of a shape. With experts, one for each would take 100 MB."""
    return np.arange(columns, dtype=np.int32) // length


def _run_length(scales: StoredTensor, size: int, count: int, lengths: Sequence[int]) -> int:
    """The last run may be short, so only the config can say how long the others are."""
    fitting = [length for length in (*lengths, size) if math.ceil(size / length) == count]
    if not fitting:
        scales.refuse(f"has shape {list(scales.shape)}, which is {count} scales for a side of {size} weights")
    return fitting[0]


def _listed_groups(checkpoint: Checkpoint, name: str, columns: int, count: int) -> NDArray[np.int32] | None:
    if name not in checkpoint.tensors:
        return None
    tensor = checkpoint.take(name, _INTEGERS).require_shape(columns)
    groups = tensor.map()
    if np.array_equal(groups, even := even_groups(columns, math.ceil(columns / count))):
        return even
    if (groups == -1).all():  # never filled in
        return None
    if groups.min() < 0 or groups.max() >= count:
        tensor.refuse(f"names a group that is not among the layer's {count}")
    return groups.astype(np.int32)


def _columns_of(words: NDArray[Any]) -> NDArray[np.uint8]:
    """Unpacks words or bytes whose nibbles are columns."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    nibbles: NDArray[np.uint8] = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return nibbles


def _rows_of(
    words: NDArray[Any], rows: slice, height: int, order: Sequence[int] = _IN_ORDER
) -> NDArray[np.uint8]:
    """Unpacks some rows from words or bytes whose nibbles are rows."""
    (start, stop, step), count = rows.indices(height), len(order)
    part = np.ascontiguousarray(words[start // count : math.ceil(stop / count)])
    nibbles = np.stack([(part >> 4 * place).astype(np.uint8) & np.uint8(15) for place in order], axis=1)
    return nibbles.reshape(-1, part.shape[1])[start % count : start % count + stop - start : step]


def _middles(scales: NDArray[np.float32]) -> NDArray[np.uint8]:
    return np.full(scales.shape, MIDDLE, np.uint8)


def _finite(tensor: StoredTensor, values: NDArray[Any]) -> NDArray[np.float32]:
    """Scales in fp32. Bytes are the exponents of powers of two, as in MXFP8."""
    if tensor.dtype in _BYTES:
        values = np.where(values < 255, np.exp2(values - 127.0), np.nan)
    floats = np.array(values, np.float32, order="C")
    if not np.isfinite(floats).all():
        tensor.refuse("holds NaN or infinity")
    return floats
