"""A GGUF file's tensors as a `Checkpoint` holds them, and the moves of rows that undo the converter's."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import FLOAT_TYPES, DerivedTensor, StoredTensor, TensorInfo
from fleetwing.sources.digest import FileHeader
from fleetwing.sources.gguf.header import GGUFHeader, TensorEntry
from fleetwing.sources.gguf.types import dequantize

Reader = Callable[[slice], NDArray[Any]]

MOST_TENSORS = 1 << 18  # once each expert's are counted. The largest models have a third of that.
_ALL_EXPERTS = re.compile(r"(blk\.\d+\.ffn)_(gate|up|down|gate_up)_exps\.(weight|bias)")
# Matrices that may have one row. llama-quantize and older converters then write a vector.
_MAY_BE_ONE_ROW = ("token_types.weight", "cls.output.weight")


def read_tensors(headers: Sequence[GGUFHeader]) -> dict[str, TensorInfo]:
    """The tensors of a file's parts, by their names there. No weight is read."""
    tensors: dict[str, TensorInfo] = {}
    for header in headers:
        table = FileHeader(header.table, header.table_at)
        for stored_name, whole in header.tensors.items():
            for name, entry in _by_expert(stored_name, whole):
                if name in tensors:
                    raise ModelError(f"Tensor {name} is in both {tensors[name].file} and {header.path}")
                if len(tensors) == MOST_TENSORS:
                    raise ModelError(
                        f"{header.path} has too many experts: the limit is {MOST_TENSORS:,} tensors in all"
                    )
                tensors[name] = _tensor(header, table, stored_name, entry)
    return tensors


def _by_expert(name: str, entry: TensorEntry) -> Iterator[tuple[str, TensorEntry]]:
    """Cuts a tensor that stacks a layer's experts into those of early files, such as blk.0.ffn_up.7.weight.

    In `ffn_gate_up_exps` each expert has its gate's rows, and then its up's.
    """
    match = _ALL_EXPERTS.fullmatch(name)
    parts = match[2].split("_") if match else []
    if not match or len(entry.shape) != 2 + (match[3] == "weight") or entry.shape[1] % len(parts):
        yield name, entry
        return
    count, rows, *width = entry.shape
    one = entry._replace(shape=(rows // len(parts), *width))
    if one.shape[-1] % one.type.weights:
        yield name, entry  # Tracing refuses it.
        return
    size = one.nbytes
    for index in range(count * len(parts)):
        expert, part = divmod(index, len(parts))
        own = TensorEntry(one.type, one.shape, one.offset + index * size)
        yield f"{match[1]}_{parts[part]}.{expert}.{match[3]}", own


def _tensor(header: GGUFHeader, table: FileHeader, name: str, entry: TensorEntry) -> TensorInfo:
    type, shape, offset = entry
    if name in _MAY_BE_ONE_ROW and len(shape) == 1:
        shape = (1, *shape)
    stored = StoredTensor(name, header.path, type.name, shape, offset, table)
    if type.name in FLOAT_TYPES:
        return stored
    encoded = stored._replace(dtype="U8", shape=(*shape[:-1], shape[-1] // type.weights * type.size))

    def read(rows: slice) -> NDArray[np.float32]:
        is_vector = len(shape) == 1
        values = dequantize(encoded.map()[slice(None) if is_vector else rows], type.name)
        if not np.isfinite(values).all():
            raise ModelError(f"Tensor {name} holds NaN or infinity; {header.path} is damaged")
        return values[rows] if is_vector else values

    return DerivedTensor(header.path, type.name, shape, read, read_encoded=lambda rows: encoded.map()[rows])


def rotary_order(height: int, head_size: int) -> NDArray[np.intp]:
    """Where each row of a query or key projection is stored, if each head's halves are interleaved."""
    return np.arange(height).reshape(-1, head_size // 2, 2).swapaxes(1, 2).ravel()


def with_halves_apart(tensor: TensorInfo, head_size: int) -> TensorInfo:
    """A projection whose heads rotate neighbouring rows together, as one whose heads rotate their halves."""
    if head_size % 2 or tensor.shape[0] % head_size:
        return tensor  # Tracing refuses it, with the shape that it should have.
    return gathered([tensor], rotary_order(tensor.shape[0], head_size))


def some_rows(tensor: TensorInfo, kept: range) -> TensorInfo:
    return gathered([tensor], np.arange(kept.start, kept.stop))


def stacked(name: str, parts: Sequence[TensorInfo]) -> TensorInfo:
    """Tensors of one shape, each below the last."""
    if len({part.shape for part in parts}) > 1:
        raise ModelError(f"The parts of tensor {name} differ in shape; {parts[0].file} is damaged")
    return gathered(parts, np.arange(len(parts) * parts[0].shape[0]))


def gathered(parts: Sequence[TensorInfo], order: NDArray[np.intp]) -> TensorInfo:
    """A tensor whose row i is row `order[i]` of the parts, laid each below the last.

    Rows move without being decoded. Those of a part keep its type when they are cut out again.
    """
    starts = np.cumsum([0, *(part.shape[0] for part in parts)])

    def owners(rows: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.searchsorted(starts, rows, "right") - 1

    def read(readers: Sequence[Reader | None], rows: slice) -> NDArray[Any]:
        wanted, places = order[rows], np.empty_like(order[rows])
        pieces: list[NDArray[Any]] = []  # from each part, all rows from the first to the last that is wanted
        for index in np.unique(owner := owners(wanted)):
            own, reader = wanted[owner == index] - starts[index], readers[index]
            assert reader
            places[owner == index] = own - own.min() + sum(map(len, pieces))
            pieces.append(reader(slice(own.min(), own.max() + 1)))
        return (np.concatenate(pieces) if len(pieces) > 1 else pieces[0])[places]

    def narrowed(runs: Sequence[range]) -> DerivedTensor:
        used = [parts[index] for index in np.unique(owners(order[np.concatenate(runs)]))]
        is_mixed = len({part.dtype for part in used}) > 1
        read_encoded = partial(read, [part.read_encoded for part in parts])
        return DerivedTensor(
            parts[0].file,
            "F32" if is_mixed else used[0].dtype,
            (len(order), *parts[0].shape[1:]),
            partial(read, [part.read for part in parts]),
            read_encoded=read_encoded if used[0].read_encoded and not is_mixed else None,
        )

    return narrowed([range(len(order))])._replace(narrowed=narrowed)


def computed(
    parts: Sequence[TensorInfo], shape: tuple[int, ...], compute: Callable[..., NDArray[np.float32]]
) -> TensorInfo:
    """A tensor that is small enough to compute whole from others."""

    def read(rows: slice) -> NDArray[np.float32]:
        return compute(*(part.read(slice(None)) for part in parts)).reshape(shape)[rows]

    return DerivedTensor(parts[0].file, "F32", shape, read)
