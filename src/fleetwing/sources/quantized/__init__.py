"""A quantized matrix in one form, whichever tool saved it. Back ends pack from this."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Encoding = Literal["uint4", "e4m3"]


class QuantizedRows(NamedTuple):
    """Rows of a matrix. A weight is `(code - zero) * scale` in uint4, and `e4m3(code) * scale` in e4m3."""

    codes: NDArray[np.uint8]  # [row, column], one a byte
    scales: NDArray[np.float32]  # [row, group]
    zeros: NDArray[np.uint8]  # [row, group]; all 0 in e4m3


@dataclass(frozen=True, eq=False)
class QuantizedMatrix:
    """A matrix as its stored codes, with a scale for each group of columns in a row."""

    kind: Encoding
    groups: NDArray[np.int32]  # each column's group; not ascending if the tool reordered the columns
    scale_dtype: str  # as stored: F16, BF16 or F32
    read: Callable[[slice], QuantizedRows]  # reads no other rows than these

    def dequantize(self, rows: slice) -> NDArray[np.float32]:
        import ml_dtypes

        codes, scales, zeros = self.read(rows)
        values: NDArray[np.float32]
        if self.kind == "e4m3":
            values = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)[codes]
        else:
            values = np.subtract(codes, zeros.take(self.groups, axis=1), dtype=np.float32)
        values *= scales.take(self.groups, axis=1)
        return values
