"""The tensors of a model folder, read a slice at a time so that no whole copy is ever held."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fleetwing.errors import ModelError
from fleetwing.sources.json_files import shard_names
from fleetwing.sources.quantized import QuantizedMatrix

FLOAT_TYPES = ("BF16", "F16", "F32")
_LFS_POINTER = b"version https://git-lfs"


class TensorInfo(NamedTuple):
    file: Path
    dtype: str
    shape: tuple[int, ...]


class _Derived(NamedTuple):
    sources: tuple[str, ...]
    read: Callable[[slice], NDArray[np.float32]]


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = self._find_files()
        self.tensors: dict[str, TensorInfo] = {}
        self.quantized: dict[str, QuantizedMatrix] = {}  # the stored form of those tensors that have one
        self.quant_method: str | None = None
        self._derived: dict[str, _Derived] = {}
        for file in self.files:
            with open_tensors(file) as tensors:
                for name in tensors.keys():  # noqa: SIM118 - not a dict
                    if name in self.tensors:
                        raise ModelError(f"Tensor {name} is in both {self.tensors[name].file} and {file}")
                    view = tensors.get_slice(name)
                    self.tensors[name] = TensorInfo(file, view.get_dtype(), tuple(view.get_shape()))

    def _find_files(self) -> list[Path]:
        return weight_files(self.folder)

    def borrow(self, name: str, lender: "Checkpoint", lent: str) -> None:
        """Adds the lender's tensor `lent`, as `name`."""
        self.tensors[name] = lender.tensors[lent]
        self.files.append(self.tensors[name].file)
        self._derived[name] = _Derived((), lambda rows: lender.read(lent, rows))
        if lent in lender.quantized:
            self.quantized[name] = lender.quantized[lent]

    def add_quantized(
        self, name: str, info: TensorInfo, quantized: QuantizedMatrix, spare: Sequence[str]
    ) -> None:
        """`read` gives its dequantized values. The `spare` tensors count as used along with it."""
        self.tensors[name], self.quantized[name] = info, quantized
        self._derived[name] = _Derived(tuple(spare), quantized.dequantize)

    def derive(
        self,
        name: str,
        shape: tuple[int, ...],
        sources: Sequence[str],
        read: Callable[[slice], NDArray[np.float32]],
        dtype: str = "F32",
    ) -> str:
        """Adds a tensor whose rows `read` computes from others. `dtype` must hold its values exactly."""
        self.tensors[name] = TensorInfo(self.tensors[sources[0]].file, dtype, shape)
        self._derived[name] = _Derived(tuple(sources), read)
        return name

    def lineage(self, name: str) -> list[str]:
        """A tensor, and all that it is derived from."""
        sources = self._derived[name].sources if name in self._derived else ()
        return [name, *(each for source in sources for each in self.lineage(source))]

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        found = self.tensors.get(name)
        if found is None:
            raise ModelError(f"Tensor {name} is missing from the weights in {self.folder}")
        if found.shape != shape:
            raise ModelError(
                f"Tensor {name} has shape {list(found.shape)}, but config.json implies {list(shape)}"
            )
        if found.dtype not in FLOAT_TYPES:
            raise ModelError(f"Tensor {name} has type {found.dtype}; supported: {', '.join(FLOAT_TYPES)}")

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16

        if name in self._derived:
            return self._derived[name].read(rows)
        # Opened afresh each time: an open file keeps every page that was read resident.
        with open_tensors(self.tensors[name].file) as tensors:
            values: NDArray[np.float32] = tensors.get_slice(name)[rows].astype(np.float32, copy=False)
        if not np.isfinite(values).all():
            raise ModelError(f"Tensor {name} holds NaN or infinity; {self.tensors[name].file} is damaged")
        return values


class AssumedCheckpoint(Checkpoint):
    """Stands for weights that are not downloaded yet: it has each tensor that is required, in 16 bits."""

    def _find_files(self) -> list[Path]:
        return []

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        self.tensors.setdefault(name, TensorInfo(self.folder, "BF16", shape))

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return np.broadcast_to(np.float32(0), self.tensors[name].shape)[rows]


def weight_files(folder: Path) -> list[Path]:
    single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise ModelError(f"{folder} has neither {single.name} nor {index.name}")
    return [folder / name for name in shard_names(index)]


@contextmanager
def open_tensors(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as tensors:
            yield tensors
    except FileNotFoundError as error:
        raise ModelError(f"{file} is missing") from error
    except OSError as error:
        raise ModelError(f"Cannot read {file}: {error}") from error
    except SafetensorError as error:
        with file.open("rb") as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise ModelError(f"{file} is only a Git LFS pointer; run `git lfs pull` there") from error
        raise ModelError(f"{file} is truncated or damaged ({error}); download it again") from error
