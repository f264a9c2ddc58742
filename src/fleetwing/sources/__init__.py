"""Where models come from. Only this package knows how a model is stored; the rest sees a `ModelSource`."""

import functools
import logging
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from fleetwing.errors import ConfigError, ModelError
from fleetwing.sources import edge_llm, hub, huggingface, local
from fleetwing.sources.base import ModelSource
from fleetwing.sources.gguf import names
from fleetwing.sources.gguf.header import is_gguf
from fleetwing.sources.gguf.repos import QuantFiles
from fleetwing.sources.gguf.source import files_in, open_file, open_in
from fleetwing.sources.local.listed import ListedSource
from fleetwing.sources.local.model import OWNERS
from fleetwing.sources.local.ollama import OllamaSource
from fleetwing.system import expand_home


def open_source(
    model: str | os.PathLike[str],
    revision: str | None = None,
    *,
    check: Callable[[ModelSource], object] | None = None,
    is_draft: bool = False,
    refresh: bool = False,
) -> ModelSource:
    """Opens a model by its path, its hub id or its local name. An existing path wins, and a cached model
    needs no network.

    `:QUANT` after a folder or a hub id chooses among its GGUF files. During a download, `check` sees the
    source before its weights are fetched, and may refuse it. A draft may lack a tokenizer, and may have only
    pickled weights. With `refresh`, the hub is asked for the newest commit of a cached model too.
    """
    if not isinstance(model, str | os.PathLike) or model == "":
        raise ConfigError(f"model must be a hub id, a folder or a GGUF file, not {model!r}")
    try:
        place, quant = split_quant(os.fspath(model))
        if (path := expand_home(place)).exists():
            if revision is not None:
                kind = "folder" if path.is_dir() else "file"
                raise ModelError(f"revision={revision!r} applies to a hub id, but {path} is a {kind}")
            return _open_folder(path, quant, is_draft) if path.is_dir() else _open_file(path, quant, is_draft)
        if isinstance(model, str) and (found := local_meaning(model)):
            _report_meaning(model, found)
            if not (entry := found.hub) or found.origin != "huggingface" or not entry.commit:
                if revision is not None:
                    raise ModelError(f"revision={revision!r} applies to a hub id, but {model} is not one")
                return open_local(found, is_draft)
            if not entry.is_main and revision is not None:
                raise ModelError(f"{model} names a revision already, so revision={revision!r} cannot apply")
            place, quant, revision = entry.repo, entry.quant, revision if entry.is_main else entry.commit
        elif path.suffix.lower() == ".gguf":
            raise ModelError(
                f"The model file {place} does not exist. One on the hub is written OWNER/NAME:QUANT."
            )
        elif not isinstance(model, str) or not hub.REPO_ID.fullmatch(place):
            raise ModelError(
                f"The model folder {model} does not exist. A hub id is written as OWNER/NAME."
                + local.suggestion(os.fspath(model))
            )
        files = _RepoFiles(place, quant, is_draft, check)
        try:
            return files.source(hub.find_snapshot(place, revision, files, refresh=refresh))
        except hub.DownloadError as error:
            near = "" if hub.storage_of(place).exists() else local.suggestion(os.fspath(model))
            if quant and "/" not in place:
                near += " If that is Ollama's name for a model, get it with `ollama pull` first."
            raise ModelError(f"{str(error).rstrip('.')}.{near}" if near else str(error)) from error.__cause__
    except OSError as error:
        raise ModelError(f"Cannot read the model {model}: {error}") from error


def local_meaning(name: str) -> local.LocalModel | None:
    """The local model that a name means, unless it is a hub id. One with no owner counts if it is cached."""
    place = name.rpartition(":")[0] or name
    with suppress(ConfigError):  # There is no home folder.
        if hub.REPO_ID.fullmatch(place) and (hub.storage_of(place) / "snapshots").is_dir():
            return None
    return None if local.is_hub_id(name) else local.find_local(name)


@functools.cache  # A start opens its model more than once.
def _report_meaning(name: str, found: local.LocalModel) -> None:
    """A bare word may have been meant as a folder. It gets a warning, which Python shows unasked."""
    logger = logging.getLogger("fleetwing")
    if hub.REPO_ID.fullmatch(name):
        logger.warning(
            "There is no folder %s here, so it is taken to mean %s, of %s",
            name,
            found.name,
            OWNERS[found.origin],
        )
    elif found.name != name:
        logger.info("Taking %s to mean %s", name, found.name)


def open_local(model: local.LocalModel, is_draft: bool = False) -> ModelSource:
    """Opens it as it lies, and never asks the hub."""
    if model.problem:
        advice = f"Pass the blob {model.path} as the model, and its adapter among the adapters"
        advice = advice if "adapter" in dict(model.layers) else f"It lies in {model.store}"
        raise ModelError(f"Cannot run {model.name}: {model.problem}. {advice}")
    if model.parts:
        return (OllamaSource if model.origin == "ollama" else ListedSource)(model, is_draft)
    if model.path.is_dir():
        return huggingface.HuggingFaceSource(model.path, is_draft)
    folder = Path(os.path.commonpath([file.parent for file in model.files]))
    files = {file.relative_to(folder).as_posix() for file in model.files}
    return open_in(folder, model.path.relative_to(folder).as_posix(), files, is_draft)


def split_quant(model: str) -> tuple[str, str | None]:
    """A model's path or hub id, and the quant after it."""
    place, _, quant = model.rpartition(":")
    is_drive = os.name == "nt" and len(place) == 1
    return (
        (model, None) if not (place and quant) or is_drive or expand_home(model).exists() else (place, quant)
    )


def _open_file(file: Path, quant: str | None, is_draft: bool) -> ModelSource:
    if not is_gguf(file):
        advice = huggingface.other_format([file.name])
        if file.suffix in edge_llm.KINDS:
            advice = edge_llm.describe_exports(file.parent, wants_draft=is_draft)
        advice = advice or "not a model. Pass the folder that holds config.json, or a GGUF file."
        raise ModelError(f"The file {file} is {advice}")
    if quant:
        raise ModelError(f"{file} is one file, so :{quant} has nothing to choose among")
    return open_file(file, is_draft)


def _open_folder(folder: Path, quant: str | None, is_draft: bool) -> ModelSource:
    files = {entry.name for entry in folder.iterdir()}
    if quant or files.isdisjoint(huggingface.RepoFiles(is_draft).weights):
        files = files_in(folder)
    if means_gguf(files, quant, is_draft):
        return open_in(folder, names.choose_model(str(folder), files, quant), files, is_draft)
    # Pickled weights beside an export are the model itself, which only needs converting.
    has_model = not files.isdisjoint(huggingface.RepoFiles(is_draft=True).weights)
    if not has_model and (advice := edge_llm.describe_exports(folder, wants_draft=is_draft)):
        raise ModelError(f"{folder} holds {advice}")
    huggingface.RepoFiles(is_draft).check_names(str(folder), files)
    return huggingface.HuggingFaceSource(folder, is_draft)


def means_gguf(files: set[str], quant: str | None, is_draft: bool) -> bool:
    """Where there are both kinds of weights, only a quant asks for GGUF."""
    has_others = not files.isdisjoint(huggingface.RepoFiles(is_draft).weights)
    return quant is not None or (not has_others and bool(names.model_names(files)))


class _RepoFiles:
    """The `hub.Selection` of whichever format a repository turns out to have."""

    def __init__(
        self, repo: str, quant: str | None, is_draft: bool, check: Callable[[ModelSource], object] | None
    ) -> None:
        self._quant, self._is_draft = quant, is_draft
        self._folder, self._gguf = (
            huggingface.RepoFiles(is_draft, check),
            QuantFiles(repo, quant, is_draft, check),
        )

    def can_run(self, snapshot: Path) -> bool:
        return (not self._quant and self._folder.can_run(snapshot)) or self._gguf.can_run(snapshot)

    def optional_files(self, snapshot: Path) -> list[str]:
        return (self._gguf if self._gguf.source else self._folder).optional_files(snapshot)

    def download(self, repo: hub.Repository) -> None:
        self._gguf.source = None  # An earlier commit's
        (self._gguf if means_gguf(repo.files, self._quant, self._is_draft) else self._folder).download(repo)

    def source(self, snapshot: Path) -> ModelSource:
        return self._gguf.source or huggingface.HuggingFaceSource(snapshot, self._is_draft)
