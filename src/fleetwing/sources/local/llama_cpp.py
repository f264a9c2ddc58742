"""llama.cpp's cache. Its present releases use the hub's layout, in the hub's cache unless LLAMA_CACHE is set.

Older ones keep `OWNER_REPO_FILE.gguf` in one folder, and `manifest=OWNER=REPO=TAG.json` names each model's
file and tower. A download by URL has only its file.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fleetwing.sources.gguf import names
from fleetwing.sources.local import hub_cache
from fleetwing.sources.local.model import PARTIAL, LocalModel, is_file, names_in, small_json
from fleetwing.system import expand_home

_UNFINISHED = ".downloadInProgress"


def stores() -> list[Path]:
    env = os.environ.get
    bases = {"win32": env("LOCALAPPDATA"), "darwin": "~/Library/Caches"}
    base = bases.get(sys.platform, env("XDG_CACHE_HOME")) or "~/.cache"
    return [expand_home(place) for place in (env("LLAMA_CACHE"), Path(base, "llama.cpp")) if place]


def models_in(store: Path) -> Iterator[LocalModel]:
    yield from hub_cache.models_in(store, "llamacpp")
    files = names_in(store)
    towers = _towers(store, files)
    for first in names.model_names([name.removesuffix(_UNFINISHED) for name in files]):
        parts = tuple(store / part for part in names.part_names(first))
        tower = store / towers[first] if towers.get(first) in files else None
        beside = [
            each
            for each in names.tower_names(files, first)
            if names.model_name(each) == names.model_name(first)
        ]
        own = [*parts, *(part.with_name(part.name + _UNFINISHED) for part in parts)]
        own += [tower] if tower else [store / each for each in beside]
        name = names.stem(first)
        problem = None if all(map(is_file, parts)) else PARTIAL
        listed = parts if tower else ()
        yield LocalModel(name, parts[0], "llamacpp", store, tuple(own), (), problem, None, listed, tower)


def _towers(store: Path, files: list[str]) -> dict[str, str]:
    """By the model's file."""
    towers = {}
    for name in files:
        if name.startswith("manifest=") and name.endswith(".json"):
            prefix = "_".join(name.split("=")[1:-1])
            manifest = small_json(store / name)
            with suppress(AttributeError, KeyError, TypeError):
                model, tower = (
                    f"{prefix}_{manifest[key]['rfilename'].replace('/', '_')}"
                    for key in ("ggufFile", "mmprojFile")
                )
                towers[model] = tower
    return towers
