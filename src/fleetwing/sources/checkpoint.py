"""A model's tensors by name, whatever file format holds them.

A tensor is either stored, as plain values at an offset in a file, or derived from others by a function: a
quantized matrix, or one that a family rearranges. Both give fp32 values a slice of rows at a time, so no
whole copy of the weights is ever held.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.digest import FileHeader, model_digest, remembered_equality
from fleetwing.sources.quantized import QuantizedMatrix, QuantizedRows

if TYPE_CHECKING:
    from fleetwing.sources.base import ModelSource

FLOAT_TYPES = ("BF16", "F16", "F32")
# Types go by their names in safetensors. 8-bit floats are mapped as their codes.
_NUMPY_TYPES = {"BF16": "bfloat16", "F16": "f2", "F32": "f4", "F64": "f8", "F8_E4M3": "u1"} | {
    f"{kind}{8 * size}": f"{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}
_COMPARED_ROWS = 512

_T = TypeVar("_T", NDArray[np.float32], NDArray[np.uint8], QuantizedRows)
RowReader = Callable[[slice], NDArray[np.float32]]


class StoredTensor(NamedTuple):
    """A tensor whose values lie in a file, row after row."""

    name: str
    file: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    header: FileHeader

    @property
    def read_encoded(self) -> None:
        """Its values are plain; see `DerivedTensor`."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (
            2 if self.dtype == "BF16" else np.dtype(_NUMPY_TYPES[self.dtype]).itemsize
        )

    def map(self) -> NDArray[Any]:
        """Maps the file afresh, since a lasting map would keep every page that was read resident."""
        if self.dtype == "BF16":
            import ml_dtypes  # noqa: F401 - it teaches NumPy bfloat16, and takes half a second
        dtype = _NUMPY_TYPES[self.require_type(_NUMPY_TYPES).dtype]
        try:
            with self.file.open("rb") as stream:
                if not self.header.is_in(stream):
                    raise ModelError(f"{self.file} changed while it was loaded; try again")
                if 0 in self.shape:
                    return np.empty(self.shape, dtype)
                return np.asarray(np.memmap(stream, dtype, "r", self.offset, self.shape))
        except (OSError, ValueError) as error:
            raise ModelError(f"Cannot read tensor {self.name} in {self.file}: {error}") from error

    def read(self, rows: slice) -> NDArray[np.float32]:
        return self._finite(self.values(rows))

    def values(self, rows: slice, *, slab: int | None = None) -> NDArray[np.float32]:
        """Some rows in fp32, finite or not, of the whole or of one entry along its first axis."""
        is_bf16 = self.dtype == "BF16"  # It is the upper half of fp32, so a start need not import ml_dtypes.
        whole = (self._replace(dtype="U16") if is_bf16 else self).map()
        part = np.atleast_1d(whole if slab is None else whole[slab])[rows]
        if is_bf16:
            return np.asarray(np.left_shift(part, 16, dtype=np.uint32, order="C")).view(np.float32)
        return np.array(part, np.float32, order="C")

    def widened(self, part: NDArray[Any]) -> NDArray[np.float32]:
        """A part of its map, as fp32 values that are all finite."""
        return self._finite(np.array(part, np.float32, order="C"))

    def _finite(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        if not np.isfinite(values).all():
            raise ModelError(f"Tensor {self.name} holds NaN or infinity; {self.file} is damaged")
        return values

    def require_type(self, dtypes: Collection[str]) -> Self:
        if self.dtype not in dtypes:
            raise ModelError(f"Tensor {self.name} has type {self.dtype}; supported: {', '.join(dtypes)}")
        return self

    def require_shape(self, *shape: int) -> Self:
        if self.shape != shape:
            self.refuse(f"has shape {list(self.shape)}, but the rest of its layer implies {list(shape)}")
        return self

    def matrix_shape(self) -> tuple[int, int]:
        if len(self.shape) != 2 or 0 in self.shape:
            self.refuse(f"has shape {list(self.shape)}, but must be a matrix")
        return self.shape[0], self.shape[1]

    def refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"Tensor {self.name} {problem}; {self.file} is damaged, or does not fit its config")


class DerivedTensor(NamedTuple):
    """A tensor whose rows a function computes."""

    file: Path
    dtype: str  # one that holds its values exactly
    shape: tuple[int, ...]
    read: RowReader
    parents: Sequence[str] = ()  # the tensors that count as used along with it
    # Its rows as they are stored, if `dtype` is one of GGUF's quantized types.
    read_encoded: Callable[[slice], NDArray[np.uint8]] | None = None
    # If its rows are stored in several types: itself in the type of some runs, for reading only those.
    narrowed: Callable[[Sequence[range]], "DerivedTensor"] | None = None


TensorInfo = StoredTensor | DerivedTensor


def stored_bytes(tensor: TensorInfo) -> int:
    """The size of a tensor in its own type."""
    if tensor.read_encoded:
        return tensor.shape[0] * tensor.read_encoded(slice(1)).nbytes
    return math.prod(tensor.shape) * (4 if tensor.dtype == "F32" else 2)


def _slices_of(runs: Sequence[range], wanted: range) -> list[slice]:
    """Where the `wanted` rows of runs that are laid end to end come from. There is always one slice."""
    found, start = [], 0
    for run in runs:
        within = wanted[bisect_left(wanted, start) : bisect_left(wanted, start + len(run))]
        if rows := within and run[within.start - start : within.stop - start : within.step]:
            found.append(slice(rows.start, rows[-1] + 1, rows.step))
        start += len(run)
    return found or [slice(0)]


def _joined(parts: list[_T]) -> _T:
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], QuantizedRows):
        return QuantizedRows(*map(np.concatenate, zip(*parts, strict=True)))
    return np.concatenate(parts)


def _rearranged(whole: TensorInfo, name: str, wrap: Callable[[Any], Any], height: int) -> DerivedTensor:
    """A tensor of rows from `whole`, which has this `name`. `wrap` turns each of its readers into ours."""
    encoded = wrap(whole.read_encoded) if whole.read_encoded else None
    return DerivedTensor(
        whole.file, whole.dtype, (height, *whole.shape[1:]), wrap(whole.read), [name], encoded
    )


class Checkpoint:
    """The table of a source's tensors. Tracing a model checks them against its config, and adds to them."""

    def __init__(self, source: "ModelSource", files: Iterable[Path], tensors: Iterable[StoredTensor]) -> None:
        self.source = source
        self.tensors: dict[str, TensorInfo] = {}
        self.quantized: dict[str, QuantizedMatrix] = {}  # the stored form of those tensors that have one
        self.cuts: dict[str, tuple[str, tuple[range, ...]]] = {}  # where those from `add_rows` come from
        self.row_orders: dict[str, NDArray[np.intp]] = {}  # of those from `add_reordered`
        self.quant_method: str | None = None
        self.variant = ""  # which of several ways to run these weights a setting has chosen, if not the usual
        self.files = list(files)
        for tensor in tensors:
            if (first := self.tensors.setdefault(tensor.name, tensor)) is not tensor:
                raise ModelError(f"Tensor {tensor.name} is in both {first.file} and {tensor.file}")

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return self.tensors[name].read(rows)

    def size(self, names: Iterable[str]) -> int:
        """How many values these tensors hold."""
        return sum(math.prod(self.tensors[name].shape) for name in names)

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        """Raises ModelError unless there is a floating-point tensor of this name and shape."""
        if (found := self._find(name)).shape != shape:
            config = self.source.config.file
            raise ModelError(
                f"Tensor {name} has shape {list(found.shape)}, but {config} implies {list(shape)}"
            )
        if isinstance(found, StoredTensor):
            found.require_type(FLOAT_TYPES)

    def stored(self, name: str, dtypes: Collection[str]) -> StoredTensor:
        tensor = self._find(name)
        assert isinstance(tensor, StoredTensor)
        return tensor.require_type(dtypes)

    def take(self, name: str, dtypes: Collection[str]) -> StoredTensor:
        """Removes a stored tensor from the table, to become part of a quantized matrix."""
        tensor = self.stored(name, dtypes)
        del self.tensors[name]
        return tensor

    def add_quantized(
        self, name: str, file: Path, rows: int, matrix: QuantizedMatrix, spare: Sequence[str]
    ) -> None:
        """Adds a matrix that reads as its dequantized values. The `spare` tensors count as used with it."""
        self.tensors[name] = DerivedTensor(file, "F32", (rows, len(matrix.groups)), matrix.dequantize, spare)
        self.quantized[name] = matrix

    def quantized_parts(self, names: Sequence[str]) -> list[QuantizedMatrix]:
        """These tensors as the checkpoint quantized them, or none unless it quantized them all."""
        parts = [self.quantized[name] for name in names if name in self.quantized]
        return parts if len(parts) == len(names) else []

    def can_stack(self, names: Sequence[str], *, gated: bool) -> bool:
        """Whether one product can multiply these matrices as they are stored.

        Where GGUF's types differ, it takes a matrix of each. But a gated product has only one.
        """
        first, *others = map(self.quantized.get, names)
        if first or any(others):
            return all(first and other and first.stacks_with(other) for other in others)
        tensors = [self.tensors[name] for name in names]
        is_mixed = len({each.dtype for each in tensors}) > 1 and any(each.read_encoded for each in tensors)
        return not (gated and is_mixed)

    def derive(
        self, name: str, shape: tuple[int, ...], parents: Sequence[str], read: RowReader, dtype: str = "F32"
    ) -> str:
        """Adds a tensor whose rows `read` computes from others, and returns its name."""
        self.tensors[name] = DerivedTensor(self.tensors[parents[0]].file, dtype, shape, read, tuple(parents))
        return name

    def add_rows(self, name: str, parent: str, *runs: range) -> str:
        """Adds some runs of evenly spaced rows of a tensor, in the form that they are stored in."""
        whole, height = self.tensors[parent], sum(map(len, runs))
        if isinstance(whole, DerivedTensor) and whole.narrowed:
            whole = whole.narrowed(runs)

        def part_of(read: Callable[[slice], _T]) -> Callable[[slice], _T]:
            return lambda part: _joined([read(rows) for rows in _slices_of(runs, range(height)[part])])

        self.tensors[name] = _rearranged(whole, parent, part_of, height)
        if matrix := self.quantized.get(parent):
            self.quantized[name] = replace(matrix, read=part_of(matrix.read))
        self.cuts[name] = parent, runs
        return name

    def add_with_row(self, name: str, parent: str, row: int, copied: int) -> str:
        """Adds a table that is its parent, in the form that it is stored in, with one row from elsewhere."""
        whole = self.tensors[parent]

        def patched(read: Callable[[slice], NDArray[Any]]) -> Callable[[slice], NDArray[Any]]:
            def read_rows(rows: slice) -> NDArray[Any]:
                values, wanted = read(rows), range(whole.shape[0])[rows]
                if row in wanted:
                    values = np.array(values)
                    values[wanted.index(row)] = read(slice(copied, copied + 1))[0]
                return values

            return read_rows

        self.tensors[name] = _rearranged(whole, parent, patched, whole.shape[0])
        return name

    def add_reordered(self, name: str, parent: str, order: NDArray[np.intp]) -> str:
        """Adds a small tensor whose row i is its parent's row `order[i]`."""
        whole = self.tensors[parent]

        def reordered(read: Callable[[slice], NDArray[Any]]) -> Callable[[slice], NDArray[Any]]:
            return lambda rows: read(slice(None))[order[rows]]

        self.tensors[name] = _rearranged(whole, parent, reordered, whole.shape[0])
        self.row_orders[name] = order
        return name

    def add_slab(self, name: str, parent: str, index: int, *, transposed: bool = False) -> str:
        """Adds one entry along the first axis of a plain tensor, such as an expert's matrix."""
        whole = self.tensors[parent]
        shape = whole.shape[:0:-1] if transposed else whole.shape[1:]

        def read(rows: slice) -> NDArray[np.float32]:
            if isinstance(whole, StoredTensor):
                return whole.widened(
                    whole.map()[index].T[rows] if transposed else whole.values(rows, slab=index)
                )
            slab = whole.read(slice(index, index + 1))[0]
            return np.ascontiguousarray((slab.T if transposed else slab)[rows])

        return self.derive(name, shape, [parent], read, whole.dtype)

    def borrow(self, name: str, lender: "Checkpoint", lent: str) -> None:
        """Adds the lender's tensor `lent`, as `name`."""
        tensor = lender.tensors[lent]
        self.tensors[name] = DerivedTensor(
            tensor.file, tensor.dtype, tensor.shape, tensor.read, read_encoded=tensor.read_encoded
        )
        self.files.append(tensor.file)
        if lent in lender.quantized:
            self.quantized[name] = lender.quantized[lent]

    def lineage(self, name: str) -> list[str]:
        """A tensor, and all that it is derived from."""
        tensor = self.tensors.get(name)
        parents = tensor.parents if isinstance(tensor, DerivedTensor) else ()
        return [name, *(each for parent in parents for each in self.lineage(parent))]

    def digest(self) -> str:
        """The source's digest without its tokenizer and the like: all that decides logits from tokens."""
        digest = model_digest(self.source.config_files(), self.files)
        return sha256(f"{digest} {self.variant}".encode()).hexdigest() if self.variant else digest

    def require_unchanged(self, digest: str) -> None:
        """Call this after reading the tensors, so that nothing is kept under the digest of other bytes."""
        if self.digest() != digest:
            raise ModelError(f"The model in {self.source.path} changed while it was loaded; try again")

    def holds_copy(self, first: str, second: str) -> bool:
        """Whether two matrices are equal. The answer is remembered, as a warm start reads no other tensor."""

        def compare() -> bool:
            is_copy = self._are_equal(first, second)
            self.require_unchanged(digest)
            return is_copy

        digest = self.digest()
        return remembered_equality([digest, first, second], compare)

    def _are_equal(self, first: str, second: str) -> bool:
        """Every row counts, since training may change only a few."""
        one, other = self.tensors[first], self.tensors[second]
        if one.shape != other.shape or len(one.shape) != 2:
            return False
        parts = (slice(row, row + _COMPARED_ROWS) for row in range(0, one.shape[0], _COMPARED_ROWS))
        if isinstance(one, StoredTensor) and isinstance(other, StoredTensor) and one.dtype == other.dtype:
            # Bytes are several times quicker to compare than values.
            pairs = ((one.map()[rows].view(np.uint8), other.map()[rows].view(np.uint8)) for rows in parts)
            return all(np.array_equal(*pair) for pair in pairs)
        return all(np.array_equal(one.read(rows), other.read(rows)) for rows in parts)

    def _find(self, name: str) -> TensorInfo:
        if name not in self.tensors:
            raise ModelError(f"Tensor {name} is missing from the weights in {self.source.path}")
        return self.tensors[name]


class AssumedCheckpoint(Checkpoint):
    """A stand-in for weights that are not downloaded yet: it has each required tensor, as 16-bit zeros."""

    def __init__(self, source: "ModelSource") -> None:
        super().__init__(source, (), ())

    def require(self, name: str, shape: tuple[int, ...]) -> None:
        zeros = np.broadcast_to(np.float32(0), shape)
        self.tensors.setdefault(name, DerivedTensor(self.source.path, "BF16", shape, zeros.__getitem__))

    def read(self, name: str, rows: slice = slice(None)) -> NDArray[np.float32]:
        return np.broadcast_to(np.float32(0), self.tensors[name].shape)[rows]
