"""A quantized matrix in one form, whichever tool saved it. Back ends pack from this."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Encoding = Literal["uint4", "sint8", "e4m3", "nvfp4"]
CODE_TYPES: dict[Encoding, str] = {  # as NumPy knows them, with ml_dtypes
    "uint4": "uint8",
    "sint8": "int8",
    "e4m3": "float8_e4m3fn",
    "nvfp4": "float4_e2m1fn",
}


class QuantizedRows(NamedTuple):
    """Rows of a matrix. A weight is its code's value, less the zero point, times the scale."""

    codes: NDArray[np.uint8]  # [row, column], one a byte
    scales: NDArray[np.float32]  # [row, group]; in nvfp4, e4m3 holds them
    zeros: NDArray[np.uint8]  # [row, group]; all 0 except in uint4


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A matrix as its stored codes, with a scale for each group of columns in a row."""

    kind: Encoding
    groups: NDArray[np.int32]  # each column's group; not ascending if the tool reordered the columns
    read: Callable[[slice], QuantizedRows]  # reads no other rows than these
    read_global_scale: Callable[[], float] | None = None  # by which nvfp4's scales are multiplied
    input_scales: NDArray[np.float32] | None = None  # by which each column's input is multiplied first

    def dequantize(self, rows: slice) -> NDArray[np.float32]:
        """The weights that the layer's own input meets, so with the input scales in them."""
        codes, scales, zeros = self.read(rows)
        values: NDArray[np.float32]
        if self.kind == "uint4":
            values = np.subtract(codes, zeros.take(self.groups, axis=1), dtype=np.float32)
        else:
            values = code_values(self.kind)[codes]
        if self.read_global_scale:
            scales = scales * np.float32(self.read_global_scale())
        values *= scales.take(self.groups, axis=1)
        if self.input_scales is not None:
            values *= self.input_scales
        return values

    def takes_same_input(self, other: "QuantizedMatrix") -> bool:
        """Whether both scale their inputs alike."""
        own, others = self.input_scales, other.input_scales
        return own is others or (own is not None and others is not None and np.array_equal(own, others))

    def stacks_with(self, other: "QuantizedMatrix") -> bool:
        """Whether one matrix can hold the codes of both."""
        is_alike = self.kind == other.kind and np.array_equal(self.groups, other.groups)
        return is_alike and self.takes_same_input(other)


@cache
def code_values(kind: Encoding) -> NDArray[np.float32]:
    """The value of each code."""
    import ml_dtypes  # noqa: F401 - it teaches NumPy the small floats, and takes half a second

    return np.arange(256, dtype=np.uint8).view(CODE_TYPES[kind]).astype(np.float32)
