"""The models on this machine, and their names. Nothing here writes a file or uses the network.

A model's full name starts with its program, as in `ollama:llama3.2:3b`, and means it alone. It is shown by a
shorter name if that means nothing else: no other model, no path, and no model on the hub.
"""

import difflib
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from fleetwing.errors import ConfigError, ModelError
from fleetwing.sources import hub
from fleetwing.sources.local import hub_cache, llama_cpp, lm_studio, ollama
from fleetwing.sources.local.model import LocalModel, printable
from fleetwing.system import expand_home

__all__ = ["LocalModel", "find_local", "is_hub_id", "local_models", "suggestion", "unreadable_stores"]

_MOST_SUGGESTED = 3


def local_models() -> list[LocalModel]:
    """All of them, store by store. A folder that cannot be read is passed over."""
    models, taken = [], Counter[str]()
    for store, models_in in _stores():
        for model in models_in(store):
            name, program = printable(model.name), "hf" if model.origin == "huggingface" else model.origin
            taken[key := f"{program}:{name.lower()}"] += 1
            prefix = f"{program}{taken[key] if taken[key] > 1 else ''}:"  # Two stores can have one name.
            own = list(dict.fromkeys([name, *map(printable, model.aliases)]))
            aliases = (*own, *(prefix + each for each in own))
            problem = model.problem and printable(model.problem)
            models.append(replace(model, name=prefix + name, aliases=aliases, problem=problem))
    meanings = Counter(name for model in models for name in {alias.lower() for alias in model.aliases})
    cached = {model.hub.repo for model in models if model.hub and model.origin == "huggingface"}
    return [replace(model, name=_shortest_name(model, meanings, cached)) for model in models]


def find_local(name: str, models: Iterable[LocalModel] | None = None) -> LocalModel | None:
    """The model of this name, in any case of letters. A name that could mean two is a ModelError."""
    models = local_models() if models is None else list(models)
    found = [model for model in models if model.name == name]
    found = found or [model for model in models if name.lower() in map(str.lower, model.aliases)]
    if len(found) > 1:
        choices = ", ".join(model.name for model in found)
        raise ModelError(f"{printable(name)} could mean several models. Write one of: {choices}")
    return found[0] if found else None


def is_hub_id(name: str) -> bool:
    """Whether it is OWNER/NAME, with or without a quant. That never means another program's model."""
    place = name.rpartition(":")[0] or name
    return "/" in place and bool(hub.REPO_ID.fullmatch(place))


def suggestion(name: str, models: Iterable[LocalModel] | None = None) -> str:
    """A sentence, after a space, with the local names that are near this one. Empty if there are none."""
    wanted, scores = name.lower(), {}
    for model in local_models() if models is None else models:
        aliases = [alias.lower() for alias in model.aliases]
        score = max(difflib.SequenceMatcher(None, wanted[:200], alias).ratio() for alias in aliases)
        is_part = len(wanted) > 3 and any(wanted in alias for alias in aliases)
        if model.name != name and not model.problem and (is_part or score >= 0.75):
            scores[model.name] = score + is_part
    near = sorted(scores, key=lambda each: -scores[each])[:_MOST_SUGGESTED]
    return f" Did you mean {' or '.join(near)}? `fleetwing list` shows the models here." if near else ""


def unreadable_stores() -> list[Path]:
    """The stores that this user may not read, such as that of an Ollama service."""
    closed = []
    for store, _ in _stores():
        try:
            for name in ("", *ollama.MANIFEST_FOLDERS):
                with suppress(FileNotFoundError):
                    os.scandir(store / name).close()
        except PermissionError:
            closed.append(store)
        except OSError:
            continue
    return closed


def _stores() -> Iterator[tuple[Path, Callable[[Path], Iterable[LocalModel]]]]:
    """Each folder once, with its reader."""
    stores: list[tuple[Path, Callable[[Path], Iterable[LocalModel]]]] = []
    with suppress(ConfigError):  # There is no home folder.
        stores.append((hub.cache_folder().absolute(), partial(hub_cache.models_in, origin="huggingface")))
    stores += [(store, ollama.models_in) for store in ollama.stores()]
    stores += [(store, lm_studio.models_in) for store in lm_studio.stores()]
    stores += [(store, llama_cpp.models_in) for store in llama_cpp.stores()]
    seen = set()
    for store, models_in in stores:
        if "\0" in str(store) or store.parts[:1] == ("~",):
            continue
        # Programs can share a folder, and of these two, each reads the hub's layout.
        layout = models_in if models_in in (ollama.models_in, lm_studio.models_in) else None
        if (key := (os.path.realpath(store), layout)) not in seen:
            seen.add(key)
            yield store.absolute(), models_in


def _shortest_name(model: LocalModel, meanings: Counter[str], cached: set[str]) -> str:
    """`model.name` is its full name."""
    name = model.aliases[0]
    if model.origin == "huggingface":
        is_free = "\\" not in name and name.count(":") < 2
    else:
        if model.origin != "ollama" and "/" in name.partition(":")[0]:
            name = model.aliases[1]  # without its owner
        is_free = meanings[name.lower()] == 1 and not is_hub_id(name) and name.partition(":")[0] not in cached
    is_path = any(os.path.lexists(expand_home(each)) for each in (name, name.rpartition(":")[0] or name))
    return name if is_free and not is_path and not name.startswith("-") else model.name
