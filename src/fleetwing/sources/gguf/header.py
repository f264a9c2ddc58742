"""The header of a GGUF file: its metadata, and where each tensor lies.

The `gguf` package has a reader too, but it takes seconds over a vocabulary and trusts what it reads. Here
every count, offset and size is checked against the file and the limits below before it is used.
"""

import math
import os
import struct
from collections.abc import Collection
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, NoReturn

import numpy as np

from fleetwing.errors import ModelError, format_size
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf.types import TensorType, tensor_type, type_name
from fleetwing.sources.safetensors import refuse_lfs_pointer

MAGIC = b"GGUF"
# The largest vocabularies take a fifth of each of the first two.
MOST_HEADER_BYTES = 96 << 20
MOST_ARRAY_ITEMS = 8 << 20  # in all arrays together
MOST_ENTRIES = 1 << 16  # of metadata, and of tensors
MOST_NAME_BYTES = 256
_MOST_AXES = 4
_FIRST_READ = 1 << 20

_STRING, _ARRAY = 8, 9
# The other kinds of value, as `struct` and NumPy both spell them.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


class TensorEntry(NamedTuple):
    """A tensor's entry in the header. Its shape has the rows first, as in NumPy."""

    type: TensorType
    shape: tuple[int, ...]
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) // self.type.weights * self.type.size


class GGUFHeader(NamedTuple):
    """A parsed header. Arrays are lists."""

    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, TensorEntry]
    table_at: int  # where the tensors' entries lie,
    table: bytes  # and their bytes, by which a later read knows the file

    def settings(self, prefix: str = "") -> ModelConfig:
        """The metadata under a prefix such as "llama.", with errors that name the file and the whole key."""
        own = {key.removeprefix(prefix): v for key, v in self.metadata.items() if key.startswith(prefix)}
        return ModelConfig(own, prefix, file=str(self.path))

    def require_kind(self, kinds: Collection[str]) -> None:
        """Refuses a file that is another of a model, an adapter and a vision tower than the caller wants."""
        general = self.settings("general.").as_dict()
        is_tower = general.get("architecture") == "clip"
        kind = "mmproj" if is_tower else "adapter" if general.get("type") == "adapter" else "model"
        if kind not in kinds:
            advice = {
                "mmproj": "a vision tower. Pass the model's own file, and keep this one beside it",
                "adapter": "an adapter. Pass its base model as the model, and this file among the adapters",
                "model": f"a whole model, where an {' or '.join(kinds)} file is wanted",
            }
            raise ModelError(f"{self.path} is {advice[kind]}")


def is_gguf(path: Path) -> bool:
    """Whether a file is GGUF, whatever its name. One that is only named so counts, and is refused later."""
    if not path.is_file():
        return False
    with path.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC or path.suffix.lower() == ".gguf"


def read_header(path: Path) -> GGUFHeader:
    try:
        with path.open("rb") as stream:
            return parse_header(stream, os.fstat(stream.fileno()).st_size, path)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}") from error


def parse_header(stream: BinaryIO, size: int, path: Path) -> GGUFHeader:
    """Reads little more than the header from a file of `size` bytes."""
    return _HeaderParser(stream, size, path).parse()


class _HeaderParser:
    """A cursor over the start of a file, which reads more as it is needed."""

    def __init__(self, stream: BinaryIO, size: int, path: Path) -> None:
        self._stream, self._size, self._path = stream, size, path
        self._data, self._at = stream.read(min(size, _FIRST_READ)), 0
        self._items_left = MOST_ARRAY_ITEMS

    def parse(self) -> GGUFHeader:
        self._check_kind()
        tensor_count, key_count = (self._count(what, MOST_ENTRIES) for what in ("tensors", "metadata keys"))
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self._name(metadata)
            metadata[key] = self._value(key)
        table_at = self._at
        entries: dict[str, TensorEntry] = {}
        for _ in range(tensor_count):
            name = self._name(entries)
            entries[name] = self._entry(name)
        tensors = self._placed(entries, metadata.get("general.alignment", 32))
        return GGUFHeader(self._path, metadata, tensors, table_at, self._data[table_at : self._at])

    def _check_kind(self) -> None:
        if not MAGIC.startswith(self._data[:4]):
            refuse_lfs_pointer(self._path, self._data)
            raise ModelError(f"{self._path} is not a GGUF file: it starts with {self._data[:16]!r}")
        self._take(len(MAGIC))
        version = self._number("I")
        if version in (2 << 24, 3 << 24):
            raise ModelError(f"{self._path} is big-endian. Use a file that was made for x86 or Arm")
        if version not in (2, 3):
            raise ModelError(f"{self._path} has GGUF version {version}; supported: 2, 3")

    def _value(self, key: str) -> Any:
        kind = self._number("I")
        if kind != _ARRAY:
            return self._items(key, kind, 1, is_array=False)[0]
        kind, count = self._number("I"), self._count(f"items in {key}", self._items_left)
        self._items_left -= count
        return self._items(key, kind, count, is_array=True)

    def _items(self, key: str, kind: int, count: int, *, is_array: bool) -> list[Any]:
        if kind == _STRING:
            return self._strings(count)
        if kind not in _NUMBERS:
            self._refuse(f"{key} holds values of kind {kind}, which are neither numbers nor strings")
        dtype = np.dtype(f"<{_NUMBERS[kind]}")
        numbers = np.frombuffer(self._take(count * dtype.itemsize), dtype)
        # A setting's fewest digits are those that its author wrote: 0.7, and not 0.699999988.
        return [float(str(numbers[0]))] if dtype.kind == "f" and not is_array else numbers.tolist()

    def _strings(self, count: int) -> list[str]:
        """Most of a header is these, so the loop calls nothing of ours until it runs out of data."""
        self._require(self._at + 8 * count)
        strings, data, at, unpack = [], self._data, self._at, _LENGTH.unpack_from
        for _ in range(count):
            if (start := at + 8) > len(data):
                data = self._require(start)
            if (at := start + unpack(data, at)[0]) > len(data):
                data = self._require(at)
            strings.append(data[start:at].decode(errors="replace"))
        self._at = at
        return strings

    def _name(self, taken: Collection[str]) -> str:
        name = self._take(self._count("bytes in a name", MOST_NAME_BYTES)).decode(errors="replace")
        if not name.isprintable():
            self._refuse(f"it has the name {name!r}")
        if name in taken:
            self._refuse(f"it has {name} twice")
        return name

    def _entry(self, name: str) -> TensorEntry:
        if not 0 < (axes := self._number("I")) <= _MOST_AXES:
            self._refuse(f"tensor {name} has {axes} axes")
        shape = tuple(reversed([self._number("Q") for _ in range(axes)]))
        if (type := tensor_type(number := self._number("I"))) is None:
            raise ModelError(
                f"Tensor {name} in {self._path} has {type_name(number)}, which is not supported. Use another "
                "quant of the model, such as Q4_K_M"
            )
        if 0 in shape or shape[-1] % type.weights:
            self._refuse(f"tensor {name} has shape {list(shape)}, which {type.name} cannot hold")
        return TensorEntry(type, shape, self._number("Q"))

    def _placed(self, entries: dict[str, TensorEntry], alignment: object) -> dict[str, TensorEntry]:
        """The entries with their offsets in the file, where they must lie apart from each other."""
        if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
            self._refuse("general.alignment is no power of two")
        start = self._at + -self._at % alignment
        placed = {name: entry._replace(offset=start + entry.offset) for name, entry in entries.items()}
        spans = sorted((entry.offset, entry.offset + entry.nbytes, name) for name, entry in placed.items())
        for (_, end, first), (offset, _, second) in pairwise(spans):
            if end > offset:
                self._refuse(f"the tensors {first} and {second} overlap")
        for offset, end, name in spans:
            if offset % alignment:
                self._refuse(f"tensor {name} is not aligned")
            if end > self._size:
                self._refuse_truncated(f"tensor {name} and those after it need {spans[-1][1]:,}")
        return placed

    def _count(self, what: str, most: int) -> int:
        if (count := self._number("Q")) > most:
            self._refuse(f"it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(code)), "little")

    def _take(self, count: int) -> bytes:
        start, self._at = self._at, self._at + count
        return self._require(self._at)[start : self._at]

    def _require(self, end: int) -> bytes:
        """The data, read at least up to `end`."""
        if end > len(self._data):
            if end > self._size:
                self._refuse_truncated(f"its header alone needs at least {end:,}")
            if end > MOST_HEADER_BYTES:
                self._refuse(f"its header is larger than the limit of {format_size(MOST_HEADER_BYTES)}")
            self._data += self._stream.read(min(max(end, 2 * len(self._data)), self._size) - len(self._data))
            if end > len(self._data):
                raise ModelError(f"{self._path} changed while it was loaded; try again")
        return self._data

    def _refuse_truncated(self, need: str) -> NoReturn:
        raise ModelError(
            f"{self._path} is truncated or damaged: it has {self._size:,} bytes, but {need}. "
            "Download it again"
        )

    def _refuse(self, problem: str) -> NoReturn:
        raise ModelError(f"{self._path} is damaged: {problem}. Download it again")
