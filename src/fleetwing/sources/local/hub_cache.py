"""The models in a cache that has the Hugging Face hub's layout, which `sources/hub.py` describes.

The hub client's own scanner is slow to import, and leaves out a whole repository for one broken link.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from fleetwing.errors import ModelError
from fleetwing.sources.gguf import names
from fleetwing.sources.huggingface import RepoFiles
from fleetwing.sources.local.model import (
    PARTIAL,
    HubEntry,
    LocalModel,
    Origin,
    files_under,
    is_file,
    names_in,
    small_text,
)

_UNFINISHED = (".incomplete", ".downloadInProgress")  # the hub client's, and llama.cpp's
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".onnx", ".h5", ".msgpack", ".npz", ".engine", ".nemo")


def models_in(store: Path, origin: Origin) -> Iterator[LocalModel]:
    for name in names_in(store):
        if name.startswith("models--"):
            yield from _repository(store / name, origin)


def _repository(storage: Path, origin: Origin) -> list[LocalModel]:
    repo = storage.name.removeprefix("models--").replace("--", "/")
    refs = {ref: (small_text(storage / "refs" / ref) or "").strip() for ref in files_under(storage / "refs")}
    models, linked = [], set()
    commits = names_in(storage / "snapshots")
    for commit in commits:
        snapshot = storage / "snapshots" / commit
        files = files_under(snapshot)
        linked |= {_blob_name(snapshot / name) for name in files}
        for quant, path, own, problem in _snapshot(snapshot, files):
            # A download that broke off has no ref yet.
            is_main = refs.get("main") == commit or (problem == PARTIAL and not refs and len(commits) == 1)
            revision = next((ref for ref in refs if refs[ref] == commit), commit[:7])
            base = repo if is_main else f"{repo}@{revision}"
            name, short = (each + (f":{quant}" if quant else "") for each in (base, base.split("/", 1)[-1]))
            aliases = short, base.split("/", 1)[-1]
            paths, entry = tuple(snapshot / each for each in own), HubEntry(repo, commit, quant, is_main)
            models.append(LocalModel(name, path, origin, storage.parent, paths, aliases, problem, entry))

    blobs = storage / "blobs"
    loose = tuple(blobs / name for name in names_in(blobs) if name not in linked and name[0] != ".")
    if not loose:
        return models
    if len(models) == 1 and models[0].problem == PARTIAL:
        return [replace(models[0], files=models[0].files + loose)]
    problem = PARTIAL if any(path.name.endswith(_UNFINISHED) for path in loose) else "unused files"
    name, entry = f"{repo}@partial" if models else repo, HubEntry(repo, "", None, not models)
    short = name.split("/", 1)[-1]
    return [*models, LocalModel(name, blobs, origin, storage.parent, loose, (short,), problem, entry)]


def _snapshot(snapshot: Path, files: list[str]) -> Iterator[tuple[str | None, Path, list[str], str | None]]:
    """Each model's quant, path, files and problem."""
    quants = names.quant_names(names.model_names(files))
    parts = {part for first in quants for part in names.part_names(first)}
    towers = {tower for first in quants for tower in names.tower_names(files, first)}
    rest = [name for name in files if name not in parts and name not in towers]
    has_own = any(name.endswith((".safetensors", *_OTHER_WEIGHTS)) for name in rest)
    if rest and (has_own or not quants):
        yield None, snapshot, rest, _folder_problem(snapshot, rest)
    for first, quant in quants.items():
        own = names.part_names(first)
        problem = None if all(is_file(snapshot / part) for part in own) else PARTIAL
        own = [part for part in own if part in files] + names.tower_names(files, first)
        yield quant, snapshot / first, own if has_own else own + rest, problem


def _folder_problem(snapshot: Path, files: list[str]) -> str | None:
    try:
        if RepoFiles(is_draft=False).can_run(snapshot):
            return None
        if "adapter_config.json" in files:
            return "an adapter"
        has_weights = any(name in files for name in RepoFiles(is_draft=False).weights)
        if has_weights and RepoFiles(is_draft=True).can_run(snapshot):
            return "no tokenizer.json"
    except (ModelError, OSError):
        return "damaged or unreadable"
    if not has_weights and any(name.endswith(_OTHER_WEIGHTS) for name in files):
        return "no safetensors or GGUF"
    if not has_weights and any(name.endswith(".safetensors") for name in files):
        return "no model.safetensors"
    return PARTIAL


def _blob_name(link: Path) -> str | None:
    try:
        return link.readlink().name
    except OSError:  # Without links, as on Windows, the snapshot holds the file itself.
        return None
