"""Turns the tensors that each tool saves for a quantized layer into one `<layer>.weight`."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import FLOAT_TYPES, Checkpoint, StoredTensor
from fleetwing.sources.quantized import QuantizedMatrix, QuantizedRows
from fleetwing.sources.quantized.experts import cut_fp8_experts, cut_mxfp4_experts, cut_packed_experts
from fleetwing.sources.quantized.schemes import QuantScheme, scheme_in_config, scheme_in_own_file

_WORDS, _INTEGERS, _E4M3 = ("I32",), ("I32", "I64"), ("F8_E4M3",)
# Which nibble of a word holds each of eight neighbours, counted from the lowest.
_IN_ORDER, _AWQ_ORDER = tuple(range(8)), (0, 4, 1, 5, 2, 6, 3, 7)
_MIDDLE = 8  # the zero point of symmetric 4-bit levels
# For engines that round activations or the KV cache to 8-bit floats.
_SPARE = {
    *("input_scale", "input_scale_ub", "input_zero_point", "activation_scale", "output_scale"),
    *("kv_scale", "q_scale", "k_scale", "v_scale", "prob_scale", "k_zero_point", "v_zero_point"),
}

_Layer = tuple[int, QuantizedMatrix]  # with its number of rows


def merge_quantized_layers(checkpoint: Checkpoint) -> None:
    """Replaces each quantized layer's tensors by one `QuantizedMatrix`. A plain checkpoint is unchanged."""
    experts, has_mxfp4 = cut_fp8_experts(checkpoint), cut_mxfp4_experts(checkpoint)
    cut_packed_experts(checkpoint)
    found = {
        name: info.file
        for name, info in checkpoint.tensors.items()
        if name.endswith((".qweight", ".weight_packed"))
        or (name.endswith(".weight") and info.dtype not in (*FLOAT_TYPES, "MXFP4"))
    }
    source = checkpoint.source
    scheme = scheme_in_config(source.config) or (scheme_in_own_file(source.path) if found else None)
    if has_mxfp4 and not (scheme and scheme.method == "mxfp4"):
        raise ModelError("The experts are in MXFP4, but config.json has no quantization_config for mxfp4")
    if scheme is None:
        for name in found:
            if not name.endswith(".weight") or checkpoint.tensors[name].dtype in _E4M3:
                raise ModelError(f"Tensor {name} is quantized, but config.json has no quantization_config")
        return
    if not (found or has_mxfp4):
        raise ModelError(
            f"config.json has a quantization_config for {scheme.method}, but no weight is quantized; "
            "remove it if the weights were converted back"
        )
    for name, file in found.items():
        layer, _, part = name.rpartition(".")
        if part not in _READERS[scheme.method]:
            raise ModelError(f"Tensor {name} is not stored as quant_method {scheme.method} stores weights")
        own = scheme
        if layer in experts and "gate_up_proj" in layer:  # The gate and the up may each have one scale.
            height, columns = checkpoint.tensors[name].shape
            own = scheme._replace(blocks=(*scheme.blocks, (math.ceil(height / 2), columns)))
        rows, quantized = _READERS[scheme.method][part](checkpoint, layer, own)
        weight, bias = f"{layer}.weight", f"{layer}.bias"
        if weight in checkpoint.tensors:
            raise ModelError(f"The weights hold both {weight} and {name}")
        # AutoGPTQ gave every layer a bias, which is zero where the model has none.
        spare = (
            scheme.method == "gptq"
            and bias in checkpoint.tensors
            and not checkpoint.stored(bias, FLOAT_TYPES).map().any()
        )
        checkpoint.add_quantized(weight, file, rows, quantized, spare=[bias] if spare else [])
    for name in [name for name in checkpoint.tensors if name.rpartition(".")[2] in _SPARE]:
        del checkpoint.tensors[name]
    checkpoint.quant_method = scheme.method


def _awq(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> _Layer:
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

    return 8 * width, QuantizedMatrix("uint4", _runs(scales, columns, count, scheme), scales.dtype, read)


def _gptq(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> _Layer:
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
    return height, QuantizedMatrix("uint4", groups, scales.dtype, read)


def _packed(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> _Layer:
    """compressed-tensors: a word holds the levels of eight inputs, or the zeros of eight outputs."""
    words = checkpoint.take(f"{layer}.weight_packed", _WORDS)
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
        elif (points := (zeros.map()[rows] + _MIDDLE).astype(np.uint8)).max(initial=0) > 15:
            zeros.refuse("holds a zero point beyond 4 bits")
        return QuantizedRows(_columns_of(words.map()[rows])[:, :columns], steps, points)

    groups = _runs(scales, columns, count, scheme) if groups is None else groups
    return height, QuantizedMatrix("uint4", groups, scales.dtype, read)


def _fp8(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> _Layer:
    weight = checkpoint.take(f"{layer}.weight", _E4M3)
    height, columns = weight.matrix_shape()
    # Under either name it is what the codes are multiplied by.
    name = f"{layer}.weight_scale_inv"
    scales = checkpoint.take(name if name in checkpoint.tensors else f"{layer}.weight_scale", FLOAT_TYPES)
    count, read_scales = _scale_grid(scales, height, scheme)

    def read(rows: slice) -> QuantizedRows:
        codes, steps = np.array(weight.map()[rows]), read_scales(rows)
        if (codes & 0x7F).max(initial=0) == 0x7F:
            weight.refuse("holds NaN")
        return QuantizedRows(codes, steps, np.zeros(steps.shape, np.uint8))

    return height, QuantizedMatrix("e4m3", _runs(scales, columns, count, scheme), scales.dtype, read)


# By method, then by the last part of the name of the tensor that holds the levels.
_READERS: dict[str, dict[str, Callable[[Checkpoint, str, QuantScheme], _Layer]]] = {
    "awq": {"qweight": _awq},
    "gptq": {"qweight": _gptq},
    "compressed-tensors": {"weight_packed": _packed, "weight": _fp8},
    **{method: {"weight": _fp8} for method in ("fp8", "fbgemm_fp8", "modelopt")},
    "mxfp4": {},  # It has only experts.
}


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
    return _even_groups(columns, _run_length(scales, columns, count, [width for _, width in scheme.blocks]))


@lru_cache(64)
def _even_groups(columns: int, length: int) -> NDArray[np.int32]:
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
    if np.array_equal(groups, even := _even_groups(columns, math.ceil(columns / count))):
        return even
    if (groups == -1).all():  # never filled in
        return None
    if groups.min() < 0 or groups.max() >= count:
        tensor.refuse(f"names a group that is not among the layer's {count}")
    return groups.astype(np.int32)


def _columns_of(words: NDArray[np.int32]) -> NDArray[np.uint8]:
    """Unpacks words that each hold eight columns."""
    pairs = np.ascontiguousarray(words).view(np.uint8).astype(np.uint16)
    nibbles: NDArray[np.uint8] = ((pairs | pairs << 4) & 0x0F0F).view(np.uint8)
    return nibbles


def _rows_of(
    words: NDArray[np.int32], rows: slice, height: int, order: Sequence[int] = _IN_ORDER
) -> NDArray[np.uint8]:
    """Unpacks some rows from words that each hold eight rows."""
    start, stop, step = rows.indices(height)
    part = np.ascontiguousarray(words[start // 8 : math.ceil(stop / 8)])
    nibbles = np.stack([(part >> 4 * place).astype(np.uint8) & np.uint8(15) for place in order], axis=1)
    return nibbles.reshape(-1, part.shape[1])[start % 8 : start % 8 + stop - start : step]


def _middles(scales: NDArray[np.float32]) -> NDArray[np.uint8]:
    return np.full(scales.shape, _MIDDLE, np.uint8)


def _finite(tensor: StoredTensor, values: NDArray[Any]) -> NDArray[np.float32]:
    floats = np.array(values, np.float32, order="C")
    if not np.isfinite(floats).all():
        tensor.refuse("holds NaN or infinity")
    return floats
