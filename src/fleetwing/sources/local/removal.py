"""Deleting models from the Hugging Face cache: the only store of another program that we change."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fleetwing import system
from fleetwing.errors import ModelError
from fleetwing.sources import hub
from fleetwing.sources.local.model import (
    OWNERS,
    LocalModel,
    disk_size,
    files_under,
    is_file,
    names_in,
    printable,
    small_text,
)

# Within a repository's folder: what the hub client writes, and what desktops and Python leave behind.
_NOT_THE_USERS = re.compile(
    r"blobs/([0-9a-f]+(\.[\w.]+)?|\..*)|(refs|trees|\.[^/]+)/.*"
    r"|(.*/)?(\.DS_Store|Thumbs\.db|__pycache__/.*)"
)
_MOST_HOPS = 40  # of a chain of links, which may be a loop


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
        for storage in self._storages:
            _require_idle(storage)
        in_part = self._storages - self._whole
        self._links_in_part = {link for link in self._links if any(map(link.is_relative_to, in_part))}
        blobs = set(map(_blob, self._links_in_part)) - set(map(_blob, kept))
        self._blobs = {blob for blob in blobs if blob.parent in {storage / "blobs" for storage in in_part}}
        doomed = self._links | self._blobs
        doomed |= {storage / name for storage in self._whole for name in files_under(storage)}
        _require_downloads(doomed, self._storages)

        store = _real(hub.cache_folder()) if going else Path()
        doomed = set(map(_place, doomed))
        # The hub client also deletes a blob that repositories share, once none of them needs it.
        freed = {real for real in map(_real, doomed) if real.is_relative_to(store)}
        freed -= {_real(file) for model in staying if model.origin == "huggingface" for file in model.files}
        for model in staying:
            if any(hop in doomed or hop in freed for file in model.files for hop in _hops(file)):
                raise ModelError(
                    f"{model.name}, of {OWNERS[model.origin]}, is a link to files that would be deleted. "
                    "Remove that model first"
                )
        self.size = _freed_size(freed)

    def execute(self) -> None:
        """The hub client deletes the blobs, since its newer releases share some among repositories."""
        from huggingface_hub import DeleteCacheStrategy

        links, blobs, in_part = self._links_in_part, self._blobs, self._storages - self._whole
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


def _require_idle(storage: Path) -> None:
    """The hub client holds a lock for each file that it is fetching."""
    locks = storage.parent / ".locks" / storage.name
    if any(system.is_in_use(locks / name) for name in names_in(locks)):
        raise ModelError(f"A running process is downloading into {printable(storage)}. Stop it first")


def _require_downloads(files: set[Path], storages: set[Path]) -> None:
    """People save conversions and adapters beside a model, and no download would bring those back."""
    for storage in storages:
        # Where links cannot be made, as on Windows, a snapshot holds the downloads themselves.
        has_links = any(
            (storage / "snapshots" / name).is_symlink() for name in files_under(storage / "snapshots")
        )
        for file in sorted(file for file in files if file.is_relative_to(storage) and os.path.lexists(file)):
            name = file.relative_to(storage).as_posix()
            is_copy = name.startswith("snapshots/") and not has_links
            if not (file.is_symlink() or is_copy or _NOT_THE_USERS.fullmatch(name)):
                raise ModelError(
                    f"{printable(file)} is not a download, and would be lost. Move or delete it first, or "
                    "free only our caches with --caches"
                )


def _freed_size(files: set[Path]) -> int:
    """A file that has a hard link elsewhere frees nothing."""
    found = {file: file.stat() for file in files if is_file(file)}
    going = Counter((each.st_dev, each.st_ino) for each in found.values())
    return disk_size(file for file, each in found.items() if going[each.st_dev, each.st_ino] >= each.st_nlink)


def _hops(file: Path) -> Iterator[Path]:
    """The file, and each link or file that it leads through."""
    for _ in range(_MOST_HOPS):
        yield (file := _place(file))
        try:
            file = file.parent / file.readlink()
        except OSError:
            return


def _place(file: Path) -> Path:
    """Where it lies itself, even if it is a link."""
    return _real(file.parent) / file.name


def _blob(link: Path) -> Path:
    """One step along a link. A blob is itself, though it may be a link to one that repositories share."""
    with suppress(OSError):
        if not (link.parent.name == "blobs" and link.parents[1].name.startswith("models--")):
            return Path(os.path.normpath(link.parent / link.readlink()))
    return link


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))
