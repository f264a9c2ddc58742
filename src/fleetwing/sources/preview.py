"""Opens a model without downloading its weights, to tell what it would take.

A model on the hub gets its small files in a temporary folder, and its tensors' names, shapes and types from
ranged reads of the headers. Such a source can be traced but not loaded. The hub's cache is never written.
"""

import io
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import FleetwingError, ModelError
from fleetwing.sources import (
    hub,
    huggingface,
    local,
    local_meaning,
    means_gguf,
    open_local,
    open_source,
    split_quant,
)
from fleetwing.sources.base import ModelSource
from fleetwing.sources.checkpoint import Checkpoint, DerivedTensor, StoredTensor
from fleetwing.sources.gguf import names
from fleetwing.sources.gguf.header import GGUFHeader, parse_header, read_header
from fleetwing.sources.gguf.repos import QuantFiles
from fleetwing.sources.gguf.source import GGUFSource, files_in, open_in
from fleetwing.sources.quantized.layers import merge_quantized_layers
from fleetwing.sources.safetensors import parse_safetensors
from fleetwing.sources.sentence_transformers import module_tensors
from fleetwing.system import expand_home

_READERS = 8
_FIRST_READ = 256 << 10  # enough for most safetensors headers, and for either end of a GGUF one
_MOST_HEADER_BYTES = 100 << 20  # the limit of the safetensors library
_OVERLAP = 1024
_VOCABULARY = b"tokenizer.ggml.tokens"
# A quantized layer may leave these out, and only their values would tell anything.
_OPTIONAL_PARTS = (".g_idx", ".weight_g_idx", ".weight_shape")


class Variant(NamedTuple):
    """One set of weights that a model's name can mean. Without a source, `problem` says why."""

    quant: str  # what to write after the model's name and a colon, or empty if there is no choice
    source: ModelSource | None
    download_bytes: int = 0
    is_default: bool = True
    problem: str | None = None


@contextmanager
def preview(model: str, revision: str | None = None) -> Iterator[list[Variant]]:
    """The model, or each quant of a folder or repository of GGUF files if the name chooses none."""
    place, quant = split_quant(model)
    path = expand_home(place)
    try:
        is_here = path.exists()
        files = files_in(path) if is_here and path.is_dir() and not quant and revision is None else set()
    except OSError as error:
        raise ModelError(f"Cannot read the model {model}: {error}") from error
    found = None if is_here else local_meaning(model)
    if found and found.problem and found.hub and found.origin == "huggingface":  # Opening would download it.
        place, quant, model, found = found.hub.repo, found.hub.quant, found.hub.repo, None
    if means_gguf(files, None, is_draft=False):
        yield _quants(place, files, None, lambda name: (open_in(path, name, files, False), 0))
    elif is_here or path.suffix.lower() == ".gguf" or not hub.REPO_ID.fullmatch(place) or found:
        yield [Variant("", open_source(model, revision))]
    else:
        with tempfile.TemporaryDirectory(prefix="fleetwing-") as folder:
            yield _Look(place, quant, Path(folder)).variants(revision)


def _quants(
    place: str, files: set[str], quant: str | None, open: Callable[[str], tuple[ModelSource, int]]
) -> list[Variant]:
    """`open` gives a file's source and the bytes to download. The first is opened before any other."""
    models = [names.choose_model(place, files, quant)] if quant else names.model_names(files)
    default = models[0] if quant else None
    with suppress(ModelError):
        default = default or names.choose_model(place, files, None)

    def variant(name: str, label: str) -> Variant:
        try:
            return Variant(label, *open(name), name == default)
        except ModelError as error:
            return Variant(label, None, 0, name == default, str(error))

    labels = names.labels(models)
    with ThreadPoolExecutor(_READERS) as pool:
        return [variant(models[0], labels[0]), *pool.map(variant, models[1:], labels[1:])]


class _Found(FleetwingError):
    """Ends a download that was only a look."""


class _Look:
    """A `hub.Selection` that fetches no weights."""

    def __init__(self, repo: str, quant: str | None, folder: Path) -> None:
        self._repo, self._quant, self._folder = repo, quant, folder
        self._gguf = QuantFiles(repo, quant, False, None)
        self._variants: list[Variant] = []

    def variants(self, revision: str | None) -> list[Variant]:
        try:
            snapshot = hub.find_snapshot(self._repo, revision, self)
        except _Found:
            return self._variants
        except hub.DownloadError:
            if self._quant or revision or not (cached := self._cached_quants()):
                raise
            hub.logger.warning("The hub could not be asked, so only the quants that are here are shown")
            return cached
        return [Variant(self._quant or "", self._gguf.source or huggingface.HuggingFaceSource(snapshot))]

    def can_run(self, snapshot: Path) -> bool:
        """With no quant named, only the hub knows which others there are."""
        return self._gguf.can_run(snapshot) if self._quant else huggingface.RepoFiles(False).can_run(snapshot)

    def optional_files(self, snapshot: Path) -> list[str]:
        return []

    def download(self, repo: hub.Repository) -> None:
        if means_gguf(repo.files, self._quant, is_draft=False):
            self._variants = _quants(self._repo, repo.files, self._quant, _RemoteQuants(repo).open)
        else:
            self._variants = [self._safetensors(repo)]
        raise _Found

    def _cached_quants(self) -> list[Variant]:
        own = [each for each in local.local_models() if each.hub and each.hub.repo == self._repo]
        usable = [each for each in own if each.path.is_file() and not each.problem]
        labels = names.labels([each.path.name for each in usable])
        return [
            Variant(label, open_local(each), 0, False) for label, each in zip(labels, usable, strict=True)
        ]

    def _safetensors(self, repo: hub.Repository) -> Variant:
        small = _SmallFiles(repo, self._folder)
        huggingface.RepoFiles(False).download(small)
        with ThreadPoolExecutor(_READERS) as pool:
            headers = list(pool.map(lambda name: _safetensors_header(repo, name), small.weights))
        sizes = {name: (small.snapshot / name).stat().st_size for name in small.fetched}
        sizes |= {name: size for name, (size, _) in zip(small.weights, headers, strict=True)}
        missing = sum(size for name, size in sizes.items() if not (repo.snapshot / name).is_file())
        return Variant(
            "", _RemoteFolder(small.snapshot, [each for _, own in headers for each in own]), missing
        )


class _SmallFiles(hub.Repository):
    """A repository that downloads into `folder`, and only notes which `weights` it was asked for."""

    def __init__(self, repo: hub.Repository, folder: Path) -> None:
        vars(self).update(vars(repo))
        self._storage = folder / self._storage.name
        self.snapshot = self._storage / "snapshots" / self.commit
        self._has_begun = True  # The folder is no news to a user.
        self.fetched: list[str] = []
        self.weights: list[str] = []

    def fetch(self, *names: str) -> None:
        for name in names:
            is_shard = "model.safetensors.index.json" in self.fetched and "/" not in name
            if is_shard or name == "model.safetensors":
                self.weights.append(name)
            else:
                super().fetch(name)
                self.fetched.append(name)


class _UnreadTensor(StoredTensor):
    """A tensor of a file that is not here. It reads as zeros."""

    def map(self) -> NDArray[Any]:
        return np.broadcast_to(np.uint8(0), self.shape)


class _UnreadCheckpoint(Checkpoint):
    """A table of tensors that are not here."""

    def holds_copy(self, first: str, second: str) -> bool:
        """Compares only the shapes, as the values are not here."""
        return self.tensors[first].shape == self.tensors[second].shape


def _safetensors_header(repo: hub.Repository, name: str) -> tuple[int, list[StoredTensor]]:
    """The size of a file on the hub, and its tensors."""
    try:
        with repo.open(name) as stream:
            length = int.from_bytes(start := stream.read(8), "little")
            if length > min(stream.size - 8, _MOST_HEADER_BYTES):
                raise ValueError("its header is too long")
            tensors = parse_safetensors(start + stream.read(length), Path(name)).tensors
        return stream.size, [_UnreadTensor(*each) for each in tensors.values()]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ModelError(f"{name} of {repo.name} is damaged: {error}") from error


class _RemoteFolder(huggingface.HuggingFaceSource):
    """A folder with only the small files of a model, whose weights would hold these tensors."""

    def __init__(self, folder: Path, tensors: list[StoredTensor]) -> None:
        super().__init__(folder)
        self._tensors = [each for each in tensors if not each.name.endswith(_OPTIONAL_PARTS)]

    def checkpoint(self) -> Checkpoint:
        checkpoint = _UnreadCheckpoint(self, (), [*self._tensors, *module_tensors(self.path)])
        merge_quantized_layers(checkpoint)
        return checkpoint


class _RemoteGGUF(GGUFSource):
    """A GGUF model of which only the headers were read. Its tensors read as ones."""

    def checkpoint(self) -> Checkpoint:
        stored, unread = super().checkpoint(), _UnreadCheckpoint(self, (), ())
        unread.quant_method = stored.quant_method
        for name, tensor in stored.tensors.items():
            if isinstance(tensor, DerivedTensor):
                unread.tensors[name] = tensor._replace(read=_ones(tensor.shape))
            else:
                unread.tensors[name] = DerivedTensor(
                    tensor.file, tensor.dtype, tensor.shape, _ones(tensor.shape)
                )
        return unread


@cache
def _ones(shape: tuple[int, ...]) -> Callable[[slice], NDArray[np.float32]]:
    return np.broadcast_to(np.float32(1), shape or (1,)).__getitem__


class _RemoteQuants:
    """Opens a repository's GGUF files. Their headers are mostly one vocabulary, which is fetched once."""

    def __init__(self, repo: hub.Repository) -> None:
        self._repo, self._read = repo, cache(self._read_header)
        self._sizes: dict[Path, int] = {}  # of the files that are not here
        self._vocabulary = b""  # as it lies in the first header that has one
        self._metadata: dict[str, Any] = {}

    def open(self, name: str) -> tuple[ModelSource, int]:
        source = _RemoteGGUF(self._repo.snapshot, name, self._repo.files, self._read, False)
        return source, sum(self._sizes.get(file, 0) for file in source.weight_files())

    def _read_header(self, name: str) -> GGUFHeader:
        if (path := self._repo.snapshot / name).is_file():
            return read_header(path)
        with self._repo.open(name) as stream:
            self._sizes[path] = stream.size
            if header := self._with_known_vocabulary(stream, path):
                return header
            stream.seek(0)
            header = parse_header(recorded := _Recorded(stream), stream.size, path)  # type: ignore[arg-type]
        data = recorded.data[: header.table_at]
        if not self._vocabulary and _VOCABULARY in data:
            self._vocabulary = data[data.index(_VOCABULARY) : data.rindex(b"tokenizer.ggml.")]
            self._metadata = header.metadata
        return header

    def _with_known_vocabulary(self, stream: Any, path: Path) -> GGUFHeader | None:
        """Reads only what lies around the vocabulary, if that starts and ends as the known one does."""
        known = self._vocabulary
        if not known or (start := (head := stream.read(_FIRST_READ)).find(known[:_OVERLAP])) < 0:
            return None
        end = known[-_OVERLAP:]
        stream.seek(start + len(known) - len(end))
        if not (tail := stream.read(_FIRST_READ)).startswith(end):
            return None
        with suppress(ModelError):  # The header may go on beyond the tail.
            header = parse_header(io.BytesIO(head[:start] + known + tail[len(end) :]), stream.size, path)
            same = {key: value for key, value in self._metadata.items() if header.metadata.get(key) == value}
            return header._replace(metadata=header.metadata | same)  # so that memory holds it once
        return None


class _Recorded:
    """A stream that keeps what was read from it."""

    def __init__(self, stream: Any) -> None:
        self._stream, self.data = stream, b""

    def read(self, count: int) -> bytes:
        self.data += (piece := self._stream.read(count))
        return bytes(piece)
