"""Deleting models from the Hugging Face cache: the only store of another program that we change."""

import dataclasses
import os
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fleetwing.errors import ModelError
from fleetwing.sources import hub
from fleetwing.sources.local.model import OWNERS, LocalModel, disk_size, files_under, printable, small_text


class Removal:
    """What deleting some of the cache's models takes. Making one deletes nothing, and may refuse.

    A link is deleted and never followed, except to a blob of its own repository that no other link needs.
    """

    def __init__(self, going: Collection[LocalModel], models: Iterable[LocalModel]) -> None:
        staying = [model for model in models if model not in going]
        kept = {file for model in staying for file in model.files}
        self._links = {file for model in going for file in model.files} - kept
        self._storages = {_storage(model) for model in going}
        self._whole = self._storages - {_storage(model) for model in staying if model.origin == "huggingface"}
        for model in going:
            _require_inside(model)
        store = _real(hub.cache_folder()) if going else Path()
        freed = {real for real in map(_real, self._links) if real.is_relative_to(store)}
        for model in staying:
            shared = freed & set(map(_real, model.files))
            freed -= shared
            if shared and self._would_break(model, shared):
                raise ModelError(
                    f"{model.name}, of {OWNERS[model.origin]}, is a link to files that would be deleted. "
                    "Remove that model first"
                )
        self._kept_blobs = set(map(_blob, kept))
        self.size = disk_size(freed)

    def execute(self) -> None:
        """The hub client deletes the blobs, since its newer releases share some among repositories."""
        from huggingface_hub import DeleteCacheStrategy

        links = {link for link in self._links if not any(map(link.is_relative_to, self._whole))}
        in_part = self._storages - self._whole
        blobs = {_blob(link) for link in links} - self._kept_blobs
        blobs = {blob for blob in blobs if blob.parent in {storage / "blobs" for storage in in_part}}
        for link in links - blobs:
            link.unlink(missing_ok=True)
        snapshots, refs = set(), set()
        for storage in in_part:
            touched = {
                path for link in links for path in link.parents if path.parent == storage / "snapshots"
            }
            snapshots |= (emptied := {path for path in touched if not files_under(path)})
            for ref in (storage / "refs" / name for name in files_under(storage / "refs")):
                if storage / "snapshots" / (small_text(ref) or "").strip() in emptied:
                    refs.add(ref)
        plan: dict[str, Any] = {"blobs": blobs, "refs": refs, "repos": self._whole, "snapshots": snapshots}
        plan = {name: frozenset(paths) for name, paths in plan.items()}
        if any(field.name == "cache_dir" for field in dataclasses.fields(DeleteCacheStrategy)):
            plan["cache_dir"] = hub.cache_folder().absolute()
        DeleteCacheStrategy(self.size, **plan).execute()
        if left := next(filter(os.path.lexists, (*self._whole, *blobs)), None):
            raise ModelError(f"Cannot delete {printable(left)}. Check who may write to its folder")

    def _would_break(self, model: LocalModel, shared: set[Path]) -> bool:
        """A model of the same cache has links of its own, unless they lead into another repository."""
        if model.origin != "huggingface":
            return True
        others = [_real(storage) for storage in self._storages - {_storage(model)}]
        return any(path.is_relative_to(storage) for path in shared for storage in others)


def _storage(model: LocalModel) -> Path:
    return model.store / model.path.relative_to(model.store).parts[0]


def _require_inside(model: LocalModel) -> None:
    storage = _storage(model)
    for folder in {storage, storage / "blobs", storage / "refs", *(file.parent for file in model.files)}:
        if _real(folder) != _real(model.store) / folder.relative_to(model.store):
            raise ModelError(
                f"{printable(folder)} leads to {printable(_real(folder))}, and rm does not follow links. "
                "Delete it there, or free only our caches with --caches"
            )


def _blob(link: Path) -> Path:
    """One step along a link. A blob is itself, though it may be a link to one that repositories share."""
    with suppress(OSError):
        if not (link.parent.name == "blobs" and link.parents[1].name.startswith("models--")):
            return Path(os.path.normpath(link.parent / link.readlink()))
    return link


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
