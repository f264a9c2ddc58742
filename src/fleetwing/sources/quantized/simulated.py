"""Layers whose quantization ModelOpt only simulated, as in the folders that Edge-LLM's first releases write.

Such a layer has 16-bit weights, and the largest magnitudes that calibration chose for them. The codes are
made here, by the rounding that ModelOpt applies to those weights on every use.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import FLOAT_TYPES, Checkpoint, StoredTensor
from fleetwing.sources.quantized import CODE_TYPES, Encoding, QuantizedMatrix, QuantizedRows, code_values
from fleetwing.sources.quantized.readers import MIDDLE, Layer, even_groups, symmetric_rows
from fleetwing.sources.quantized.schemes import MXFP8_GROUP, NVFP4_GROUP, QuantScheme

AMAX = "weight_quantizer._amax"
_E2M1_MAX, _E4M3_MAX, _E4M3_LEAST = np.float32(6), np.float32(448), np.float32(2**-9)
_NEGLIGIBLE = 2**-24  # A range up to this holds only zeros.

Floats = NDArray[np.float32]


def settle_ranges(checkpoint: Checkpoint) -> None:
    """Gives each range a matrix. A tied head gets the embedding's, and a convolution is left unrounded."""
    tensors = checkpoint.tensors
    for name in [name for name in tensors if name.endswith(f".{AMAX}")]:
        weight = name.replace(AMAX, "weight")
        if weight.endswith("lm_head.weight") and weight not in tensors:
            tables = (table for table in tensors if table.endswith("embed_tokens.weight"))
            tensors[weight] = checkpoint.stored(next(tables, weight), FLOAT_TYPES)
        elif weight in tensors and len(tensors[weight].shape) > 2:
            del tensors[name]


def rounded_layer(checkpoint: Checkpoint, layer: str, scheme: QuantScheme) -> Layer:
    weight, amax = (checkpoint.take(f"{layer}.{part}", FLOAT_TYPES) for part in ("weight", AMAX))
    algorithm, group = scheme.algorithm_of(layer)
    if algorithm not in _ROUNDINGS:
        raise ModelError(
            f"Tensor {amax.name} is for rounding weights that are stored in full, but the quantization's "
            f"settings give that layer the quant_algo {algorithm}; supported so: {', '.join(_ROUNDINGS)}"
        )
    return weight.matrix_shape()[0], _ROUNDINGS[algorithm](weight, amax, group)


def _int4(weight: StoredTensor, amax: StoredTensor, group: int) -> QuantizedMatrix:
    groups = even_groups(weight.shape[1], group)
    read_levels = _integers(weight, amax, groups, MIDDLE - 1)

    def read(rows: slice) -> QuantizedRows:
        levels, scales = read_levels(rows)
        return QuantizedRows((levels + MIDDLE).view(np.uint8), scales, np.full_like(scales, MIDDLE, np.uint8))

    return QuantizedMatrix("uint4", groups, read)


def _int8(weight: StoredTensor, amax: StoredTensor, _: int) -> QuantizedMatrix:
    groups = even_groups(weight.shape[1], weight.shape[1])
    read_levels = _integers(weight, amax, groups, 127)
    return QuantizedMatrix("sint8", groups, lambda rows: symmetric_rows(*read_levels(rows)))


def _integers(
    weight: StoredTensor, amax: StoredTensor, groups: NDArray[np.int32], highest: int
) -> Callable[[slice], tuple[NDArray[np.int8], Floats]]:
    """What reads some rows' levels and scales."""
    read_ranges = _range_reader(amax, weight.shape[0], int(groups[-1]) + 1)

    def read(rows: slice) -> tuple[NDArray[np.int8], Floats]:
        ranges = read_ranges(rows)
        inverses = np.divide(highest, ranges, out=np.zeros_like(ranges), where=ranges > _NEGLIGIBLE)
        levels = np.rint(weight.read(rows) * inverses.take(groups, axis=1)).clip(-highest - 1, highest)
        return levels.astype(np.int8), ranges / np.float32(highest)

    return read


def _fp8(weight: StoredTensor, amax: StoredTensor, _: int) -> QuantizedMatrix:
    height, columns = weight.shape
    read_ranges = _range_reader(amax, height, 1)

    def read(rows: slice) -> QuantizedRows:
        ranges = read_ranges(rows)
        inverses = np.reciprocal(ranges, out=np.ones_like(ranges), where=ranges > 0)
        inverses *= _E4M3_MAX  # In PyTorch's order, so that ties go the same way.
        return symmetric_rows(
            _codes(weight.read(rows) * inverses, "e4m3", _E4M3_MAX), np.reciprocal(inverses)
        )

    return QuantizedMatrix("e4m3", even_groups(columns, columns), read)


def _mxfp8(weight: StoredTensor, _amax: StoredTensor, _: int) -> QuantizedMatrix:
    groups = even_groups(weight.shape[1], MXFP8_GROUP)

    def read(rows: slice) -> QuantizedRows:
        values = weight.read(rows)
        needed = np.maximum(_largest(values, MXFP8_GROUP) / _E4M3_MAX, np.float32(2**-127))
        scales: Floats = np.exp2(np.ceil(np.log2(needed)))
        return symmetric_rows(_codes(values / scales.take(groups, axis=1), "e4m3", _E4M3_MAX), scales)

    return QuantizedMatrix("e4m3", groups, read)


def _nvfp4(weight: StoredTensor, amax: StoredTensor, _: int) -> QuantizedMatrix:
    groups, read_range = even_groups(weight.shape[1], NVFP4_GROUP), _range_reader(amax, 1, 1)

    def read_global_scale() -> float:
        return float(read_range(slice(1))[0, 0] / (_E2M1_MAX * _E4M3_MAX)) or 1.0

    def read(rows: slice) -> QuantizedRows:
        values, overall = weight.read(rows), np.float32(read_global_scale())
        needed = np.maximum(_largest(values, NVFP4_GROUP) / (_E2M1_MAX * overall), _E4M3_LEAST)
        scales = code_values("e4m3")[_codes(needed, "e4m3", _E4M3_MAX)]
        levels = values / (scales * overall).take(groups, axis=1)
        return symmetric_rows(_codes(levels, "nvfp4", _E2M1_MAX), scales)

    return QuantizedMatrix("nvfp4", groups, read, read_global_scale)


_ROUNDINGS: dict[str, Callable[[StoredTensor, StoredTensor, int], QuantizedMatrix]] = {
    "W4A16_AWQ": _int4,
    **dict.fromkeys(("W8A8_SQ_PER_CHANNEL", "W8A16"), _int8),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), _fp8),
    "MXFP8": _mxfp8,
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "W4A16_NVFP4"), _nvfp4),
}


def _range_reader(amax: StoredTensor, height: int, count: int) -> Callable[[slice], Floats]:
    """What reads `count` ranges for each of some rows. One may stand for them all."""
    size = math.prod(amax.shape)
    if size not in (1, height * count):
        amax.refuse(f"has shape {list(amax.shape)}, but its layer has {height * count} groups of weights")

    def read(rows: slice) -> Floats:
        ranges = amax.widened(np.broadcast_to(amax.map().ravel(), height * count).reshape(height, -1)[rows])
        if (ranges < 0).any():
            amax.refuse("holds a negative magnitude")
        return ranges

    return read


def _largest(values: Floats, group: int) -> Floats:
    return np.maximum.reduceat(np.abs(values), range(0, values.shape[1], group), axis=1)


def _codes(values: Floats, kind: Encoding, largest: np.float32) -> NDArray[np.uint8]:
    import ml_dtypes  # noqa: F401 - it teaches NumPy the small floats

    return values.clip(-largest, largest).astype(CODE_TYPES[kind]).view(np.uint8)
