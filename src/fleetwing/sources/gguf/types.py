"""GGUF's tensor types. The `gguf` package is slow to import, so only what needs it imports it."""

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class TensorType(NamedTuple):
    """A way to store a row: as superblocks that each hold so many weights in `size` bytes."""

    name: str
    weights: int
    size: int


# By their numbers in a file. The CPU has a weight format for each of these.
KERNEL_TYPES = {
    0: TensorType("F32", 1, 4),
    1: TensorType("F16", 1, 2),
    30: TensorType("BF16", 1, 2),
    2: TensorType("Q4_0", 32, 18),
    3: TensorType("Q4_1", 32, 20),
    6: TensorType("Q5_0", 32, 22),
    7: TensorType("Q5_1", 32, 24),
    8: TensorType("Q8_0", 32, 34),
    10: TensorType("Q2_K", 256, 84),
    11: TensorType("Q3_K", 256, 110),
    12: TensorType("Q4_K", 256, 144),
    13: TensorType("Q5_K", 256, 176),
    14: TensorType("Q6_K", 256, 210),
    20: TensorType("IQ4_NL", 32, 18),
    23: TensorType("IQ4_XS", 256, 136),
    39: TensorType("MXFP4", 32, 17),
}


@cache
def tensor_type(number: int) -> TensorType | None:
    """The type with this number, if we or the `gguf` package can decode it."""
    if number in KERNEL_TYPES:
        return KERNEL_TYPES[number]
    import gguf

    try:
        known = gguf.GGMLQuantizationType(number)
        found = TensorType(known.name, *gguf.GGML_QUANT_SIZES[known])
        dequantize(np.zeros((1, found.size), np.uint8), found.name)
    except (ValueError, NotImplementedError):
        return None
    return found


def type_name(number: int) -> str:
    import gguf

    names = {each.value: each.name for each in gguf.GGMLQuantizationType}
    return f"the type {names[number]}" if number in names else f"the unknown type {number}"


def dequantize(rows: NDArray[np.uint8], name: str) -> NDArray[np.float32]:
    import gguf

    with np.errstate(all="ignore"):  # The caller looks for NaN, and can name the tensor.
        values: NDArray[np.float32] = gguf.dequantize(rows, gguf.GGMLQuantizationType[name])
    return values
