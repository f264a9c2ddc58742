"""Tensors as they lie in a file. The safetensors library cannot hand 8-bit floats to NumPy."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import FLOAT_TYPES, Checkpoint, TensorInfo

_TYPES = {
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "uint8",
    "I8": "int8",
    "I32": "int32",
    "I64": "int64",
}
_COMPARED_ROWS = 512


class RawTensor:
    def __init__(self, name: str, info: TensorInfo, offset: int) -> None:
        self.name, self.dtype, self.shape = name, info.dtype, info.shape
        self._file, self._offset = info.file, offset

    def map(self) -> NDArray[Any]:
        """Only the pages that are then used are read, and they are let go with the array."""
        import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16

        try:
            return np.asarray(np.memmap(self._file, _TYPES[self.dtype], "r", self._offset, self.shape))
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read tensor {self.name} in {self._file}: {error}") from error

    def require_shape(self, *shape: int) -> "RawTensor":
        if self.shape != shape:
            self.refuse(f"has shape {list(self.shape)}, but the rest of its layer implies {list(shape)}")
        return self

    def matrix_shape(self) -> tuple[int, int]:
        if len(self.shape) != 2 or 0 in self.shape:
            self.refuse(f"has shape {list(self.shape)}, but must be a matrix")
        return self.shape[0], self.shape[1]

    def refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"Tensor {self.name} {problem}; {self._file} is damaged, or does not fit its config")


class RawTensors:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._offsets = {name: at for file in checkpoint.files for name, at in _offsets(file).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._checkpoint.tensors

    def peek(self, name: str, dtypes: Collection[str]) -> RawTensor:
        info = self._checkpoint.tensors.get(name)
        if info is None:
            raise ModelError(f"Tensor {name} is missing from the weights in {self._checkpoint.folder}")
        if info.dtype not in dtypes:
            raise ModelError(f"Tensor {name} has type {info.dtype}; supported: {', '.join(dtypes)}")
        return RawTensor(name, info, self._offsets[name])

    def take(self, name: str, dtypes: Collection[str]) -> RawTensor:
        """The checkpoint no longer lists it."""
        tensor = self.peek(name, dtypes)
        del self._checkpoint.tensors[name]
        return tensor


def are_equal(checkpoint: Checkpoint, first: str, second: str) -> bool:
    """Whether two matrices hold the same values. Every row counts, since training may change only a few."""
    one, other = checkpoint.tensors[first], checkpoint.tensors[second]
    if one.shape != other.shape or len(one.shape) != 2:
        return False
    raw = RawTensors(checkpoint)
    are_alike = one.dtype == other.dtype and not {first, second} & checkpoint.quantized.keys()

    def read(name: str, rows: slice) -> NDArray[Any]:
        """Bytes are several times quicker to compare than values."""
        return (
            raw.peek(name, FLOAT_TYPES).map()[rows].view(np.uint8)
            if are_alike
            else checkpoint.read(name, rows)
        )

    parts = (
        slice(row, min(row + _COMPARED_ROWS, one.shape[0])) for row in range(0, one.shape[0], _COMPARED_ROWS)
    )
    return all(np.array_equal(read(first, rows), read(second, rows)) for rows in parts)


def _offsets(file: Path) -> dict[str, int]:
    """The library has checked this header already."""
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(size))
    header.pop("__metadata__", None)
    return {name: 8 + size + entry["data_offsets"][0] for name, entry in header.items()}
