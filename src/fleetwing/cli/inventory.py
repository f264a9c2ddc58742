"""What `list` and `rm` both need: the local models, and which of our caches are whose."""

import os
from collections.abc import Iterable
from pathlib import Path

from fleetwing.models.support import local_support
from fleetwing.sources import cache
from fleetwing.sources.cache import Entry
from fleetwing.sources.local import LocalModel, local_models


class Inventory:
    """One look at the disk. Copies of a model share their caches, so an entry can have several owners."""

    def __init__(self) -> None:
        self.models = local_models()
        self.entries = cache.model_entries()
        self._owners = cache.owners()

    def caches_of(self, model: LocalModel) -> list[Entry]:
        found = self.caches_at(model.path)
        return found or (self.named(local_support(model).weights_key) if self.entries else [])

    def caches_at(self, path: Path) -> list[Entry]:
        """Those made from the model that was opened at this folder or file."""
        real = os.path.realpath(path)
        keys = {key for key, paths in self._owners.items() if real in map(os.path.realpath, paths)}
        return [entry for entry in self.entries if entry.key in keys]

    def named(self, key: str | None) -> list[Entry]:
        return [entry for entry in self.entries if entry.key == key]

    def own_models(self) -> dict[Path, list[Entry]]:
        """The user's own folders and files that are still there, with their caches."""
        listed = {os.path.realpath(model.path) for model in self.models}
        paths = {os.path.realpath(path): path for paths in self._owners.values() for path in paths}
        own = sorted(path for real, path in paths.items() if real not in listed and os.path.lexists(real))
        return {path: entries for path in own if (entries := self.caches_at(path))}

    def orphans(self) -> list[Entry]:
        """Those whose model is gone or unknown, and unfinished ones."""
        groups = (*map(self.caches_of, self.models), *self.own_models().values())
        owned = {entry.path for entries in groups for entry in entries}
        return [entry for entry in self.entries if entry.path not in owned]


def size_of(entries: Iterable[Entry]) -> int:
    return sum({entry.path: entry.size for entry in entries}.values())
