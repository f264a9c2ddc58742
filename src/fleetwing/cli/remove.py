"""`fleetwing rm`"""

import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

from fleetwing.cli.display import short_size
from fleetwing.cli.flags import Debug
from fleetwing.errors import ConfigError, FleetwingError, ModelError

if TYPE_CHECKING:
    from fleetwing.cli.inventory import Inventory
    from fleetwing.sources.cache import Entry
    from fleetwing.sources.local import LocalModel


def remove(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="Names that list shows, or paths.", show_default=False),
    ] = None,
    caches: Annotated[
        bool, typer.Option("--caches", help="Free only our caches: those of these models, or else all.")
    ] = False,
    orphans: Annotated[bool, typer.Option("--orphans", help="Free the caches of no known model.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    debug: Debug = False,
) -> int:
    """Remove downloaded models, or only our caches for them."""
    from fleetwing.cli.inventory import Inventory, size_of
    from fleetwing.sources import cache
    from fleetwing.sources.local.removal import Removal

    if not (models or caches or orphans):
        raise ConfigError("name a model that `fleetwing list` shows, or pass --caches or --orphans")
    is_all = caches and not models and not orphans

    def look() -> tuple[_Plan, Removal]:
        plan = _Plan(inventory := Inventory(), keeps_downloads=caches)
        for name in models or ():
            plan.add(name)
        if is_all:
            plan.add_caches("All models", inventory.entries)
        elif orphans:
            plan.add_caches("Orphans", inventory.orphans())
        return plan, Removal(plan.downloads, inventory.models)

    plan, downloads = look()
    print("\n".join(plan.lines))
    if not plan.downloads and not plan.entries:
        print("There is nothing to remove.")
        return 0
    if plan.downloads:
        print("Other programs share the Hugging Face cache, and would have to download again.")
    print(f"This frees {short_size(downloads.size + size_of(plan.entries))}.", flush=True)
    if not yes:
        if not _is_confirmed():
            print("Nothing was removed.")
            return 1
        agreed, (plan, downloads) = plan, look()  # The question may have stood for hours.
        if (plan.lines, plan.downloads) != (agreed.lines, agreed.downloads):
            raise ConfigError("the files changed meanwhile, so nothing was removed. Run this again")

    left = [entry for entry in plan.entries if not cache.remove(entry)]
    if is_all:
        cache.forget_records()
    cache.forget_owners()
    if plan.downloads:
        downloads.execute()
    print(f"Freed {short_size(downloads.size + size_of(plan.entries) - size_of(left))}.")
    if left:
        raise ConfigError(f"{left[0].path} is in use now, or this user may not delete it")
    return 0


class _Plan:
    """The downloads and caches that will go, with a line about each."""

    def __init__(self, inventory: "Inventory", keeps_downloads: bool) -> None:
        self._inventory, self._keeps_downloads = inventory, keeps_downloads
        self.downloads: list[LocalModel] = []
        self.entries: list[Entry] = []
        self.lines: list[str] = []

    def add(self, name: str) -> None:
        from fleetwing.sources.local import suggestion
        from fleetwing.sources.local.model import printable

        if (entries := _caches_of_path(name, self._inventory)) is not None:
            self.add_caches(printable(name), entries, "Its files are your own, and stay")
        elif models := _models_named(name, self._inventory.models):
            for model in models:
                self._add_model(model)
        else:
            near = suggestion(name, self._inventory.models) or " `fleetwing list` shows those that are."
            raise ModelError(f"There is no model {printable(name)} on this machine.{near}")

    def add_caches(self, title: str, entries: "list[Entry]", *notes: str) -> None:
        from fleetwing.cli.inventory import size_of

        busy = [entry for entry in entries if entry.is_in_use()]
        free = [entry for entry in entries if entry not in busy]
        self.entries += [entry for entry in free if entry not in self.entries]
        self.lines += [title, *(f"  {note}" for note in notes)]
        if free or not busy:
            self.lines.append(f"  Our caches: {short_size(size_of(free)) if free else 'none'}")
        if busy:
            self.lines.append(
                f"  {short_size(size_of(busy))} of our caches is in use by a process, and stays"
            )

    def _add_model(self, model: "LocalModel") -> None:
        from fleetwing.sources.local.model import OWNERS

        entries = self._inventory.caches_of(model)
        if model.origin != "huggingface":
            self.add_caches(model.name, entries, f"Its files belong to {OWNERS[model.origin]}, and stay")
        elif self._keeps_downloads:
            self.add_caches(model.name, entries)
        elif any(entry.is_in_use() for entry in entries):  # That process may read the files again.
            raise ModelError(f"A running process is using {model.name}. Stop it first")
        elif model not in self.downloads:
            self.downloads.append(model)
            self.add_caches(model.name, entries, f"The download: {short_size(model.size)}")


def _caches_of_path(name: str, inventory: "Inventory") -> "list[Entry] | None":
    """None unless the name is a path that exists, or that caches were made from."""
    from fleetwing.models.support import weights_key
    from fleetwing.sources import open_source, split_quant
    from fleetwing.system import expand_home

    if not name:
        return None
    place, quant = split_quant(name)
    if not os.path.exists(path := expand_home(place)):  # noqa: PTH110 - it never raises
        return inventory.caches_at(path) or None
    entries = [] if quant else inventory.caches_at(path)
    for own, found in inventory.own_models().items():
        if not quant and own.is_file() and own.parent.resolve() == path.resolve():  # its GGUF files
            entries += found
    with suppress(FleetwingError):
        source = open_source(name)
        entries += inventory.caches_at(source.path) + inventory.named(weights_key(source))
    return list({entry.path: entry for entry in entries}.values())


def _models_named(name: str, models: "list[LocalModel]") -> "list[LocalModel]":
    """A hub id means all its revisions. Where it has only GGUF files, one with no quant means all of them."""
    from fleetwing.sources.local import find_local, is_hub_id

    cached = [(model, model.hub) for model in models if model.hub and model.origin == "huggingface"]
    repo, _, quant = name.partition(":")
    if not is_hub_id(name) and all(entry.repo != repo for _, entry in cached):
        found = find_local(name, models)
        if not (found and found.hub and found.origin == "huggingface" and found.hub.is_main):
            return [found] if found else []
        repo, quant = found.hub.repo, found.hub.quant or ""
    own = [(model, entry) for model, entry in cached if entry.repo == repo]
    if quant:
        for wanted in (quant.lower(), f"ud-{quant.lower()}"):
            if named := [
                m for m, entry in own if wanted in ((entry.quant or "").lower(), m.path.name.lower())
            ]:
                return named
        return []
    has_folder = any(entry.commit and not entry.quant for _, entry in own)
    return [model for model, entry in own if not (has_folder and entry.quant)]


def _is_confirmed() -> bool:
    if not sys.stdin.isatty():
        raise ConfigError("there is no terminal to ask on, so nothing was removed. Pass --yes")
    print("Remove? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
