"""The models that a server offers: what the operator asked for, what is known of each, and their names."""

import math
import re
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, get_args

from fleetwing.config import EngineConfig
from fleetwing.engine.request import EngineClient
from fleetwing.errors import ConfigError, RequestError
from fleetwing.frontend.runtime import BaseRuntime
from fleetwing.frontend.tasks import Task, require_task
from fleetwing.models.facts import ModelFacts
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import HttpError
from fleetwing.server.budget import Place
from fleetwing.sources.local import LocalModel

_MOST_NAMES_SUGGESTED = 20
_ENDING = re.compile(r"(\.gguf|:latest)$")  # Ollama's clients leave that tag out.


@dataclass(frozen=True)
class ModelOffer:
    """A model that the operator offers, with its settings. `memory` and `threads` are the same in all."""

    name: str
    location: str  # a hub id, a path or a local name
    config: EngineConfig
    aliases: Sequence[str] = ()
    keep_loaded: bool = False
    found: LocalModel | None = None  # if --all-models offers it
    own_options: frozenset[str] = frozenset()  # those that were set for it alone

    @property
    def is_optional(self) -> bool:
        """Whether it is left out if it cannot run."""
        return self.found is not None

    def repeats(self, other: "ModelOffer") -> bool:
        """Whether --all-models found the very model that the other offer names."""
        return self.is_optional and self.name in (other.location, f"{other.location}:latest")


class Abilities(NamedTuple):
    """What clients may know of a model without loading it."""

    tasks: frozenset[Task]
    takes_images: bool
    max_model_len: int | None  # None where only loading it can tell


class TextFacts(NamedTuple):
    """What a model's tokenizer and chat template say about it."""

    template: str = ""
    thinks: bool = False
    fills_gaps: bool = False


@dataclass(eq=False)
class ServedModel:
    """An offered model while the server runs. The loader sets `runtime`, and the pool sets `state`."""

    offer: ModelOffer
    config: EngineConfig  # the offer's, with its share of the memory
    keep_loaded: bool
    adapters: dict[str, Path]  # with those from /admin, which come back with the model
    aliases: list[str] = field(default_factory=list)  # the offer's, and its short name
    abilities: Abilities | None = None  # None while its files cannot be read
    facts: ModelFacts = field(default_factory=ModelFacts)
    text_facts: TextFacts | None = None  # until someone asks
    state: Literal["unloaded", "loading", "loaded", "unloading"] = "unloaded"
    runtime: BaseRuntime[EngineClient] | None = None
    place: Place = "host"  # whose memory it takes
    share: int | None = None  # how much of it, once that is planned
    last_used: float = -math.inf  # by the pool's clock
    keep_alive: float | None = None  # the idle seconds last asked for since it loaded

    @property
    def name(self) -> str:
        return self.offer.name

    @property
    def failure(self) -> str | None:
        """Why its engine has stopped, if it has."""
        return runtime.engine.status().failure if (runtime := self.runtime) else None

    def require(self, task: Task | None) -> None:
        """Raises an error that says what the model is for, if it is known not to do this."""
        if task and self.abilities:
            require_task(self.abilities.tasks, task)


class Catalog:
    """The offered models in order, by every name that a request may use. It opens no file."""

    def __init__(self, offers: Sequence[ModelOffer], *, keep_loaded: bool = False) -> None:
        self.models = [
            ServedModel(each, each.config, keep_loaded or each.keep_loaded, dict(each.config.adapters or {}))
            for each in offers
        ]
        self._by_name: dict[str, ServedModel] = {}
        self._created = int(time.time())
        self.settle_names()

    def settle_names(self) -> None:
        """Checks the names that the operator gave, and makes a short one for each model that lacks one."""
        given = [model for model in self.models if not model.offer.is_optional]
        names = Counter(name for model in given for name in {model.name, *model.offer.aliases})
        if twice := [name for name, count in names.items() if count > 1]:
            raise ConfigError(f"Two models are named {twice[0]!r}; offer each once, or name them in --config")
        adapters = {(name, path) for model in given for name, path in model.adapters.items()}
        if taken := [name for name, _ in adapters if name in names]:
            raise ConfigError(f"An adapter has the model's own name, {taken[0]!r}; give it another")
        taken_names = {*names, *(name for name, _ in adapters)}
        found = [each for each in self.models if each.offer.is_optional and each.name not in taken_names]
        self.models = [*given, *found]
        taken_names |= {model.name for model in found}
        for model in self.models:
            model.aliases = list(model.offer.aliases)
        for group in (given, found):  # A model that is pulled later takes no name from one that was given.
            _add_short_names(group, taken_names)
        self._by_name = {name: model for model in self.models for name in (model.name, *model.aliases)}

    @property
    def names(self) -> list[str]:
        """Each model's first name, and then its adapters'."""
        return [name for model in self.models for name in (model.name, *model.adapters)]

    def base_of(self, adapter: str | None) -> ServedModel | None:
        return next((model for model in self.models if adapter in model.adapters), None)

    def is_taken(self, name: str) -> bool:
        return name in self._by_name or self.base_of(name) is not None

    def find(self, name: str | None, task: Task | None = None) -> tuple[ServedModel, str | None]:
        """The model of this name, and the adapter if it is one's. With no name, the first for the task."""
        if not name:
            return self._first_for(task), None
        if not self.is_taken(name) and self.is_taken(untagged := name.removesuffix(":latest")):
            name = untagged  # Ollama's clients may add that tag.
        base = self.base_of(name)
        if (model := base or self._by_name.get(name)) is None:
            names = self.names
            use = " or ".join(names) if len(names) <= _MOST_NAMES_SUGGESTED else "one that /v1/models lists"
            message = f"The model {name[:200]!r} is not served here; use {use}"
            raise HttpError(404, message, code="model_not_found", param="model")
        model.require(task)
        return model, name if base else None

    def card(self, name: str) -> Json:
        """The entry of /v1/models for any name of a model or an adapter."""
        model, adapter = self.find(name)
        tasks, takes_images, length = model.abilities or Abilities(frozenset(), False, None)
        return {
            "id": adapter or model.name,
            "object": "model",
            "created": self._created,
            "owned_by": "fleetwing",
            "parent": adapter and model.name,
            "aliases": [] if adapter else model.aliases,
            "tasks": [task for task in get_args(Task) if task in tasks],
            "loaded": model.state == "loaded",
            "max_model_len": length,
            "input_modalities": ["text", "image"] if takes_images else ["text"],
        }

    def _first_for(self, task: Task | None) -> ServedModel:
        # One that cannot be read may be the first that can, and another must not answer in its place.
        for model in self.models:
            if task is None or model.abilities is None or task in model.abilities.tasks:
                return model
        if len(self.models) == 1:
            self.models[0].require(task)
        raise RequestError(f"No model here can {task}; /v1/models lists what each can do")


def _add_short_names(models: Sequence[ServedModel], taken: set[str]) -> None:
    """A short name is the last part of a name. Where that is ambiguous, it has as many as tell them apart."""
    parts = {
        model: [part for part in re.split(r"[/\\]", _ENDING.sub("", model.name)) if part.strip(".")]
        for model in models
        if re.search(r"[/\\]", model.name) or _ENDING.search(model.name)
    }
    for count in range(1, max(map(len, parts.values()), default=0) + 1):
        wanted = {model: "-".join(each[-count:]) for model, each in parts.items()}
        claims = Counter(wanted.values())
        for model, name in wanted.items():
            if name and claims[name] == 1 and name not in taken:
                taken.add(name)
                model.aliases.append(name)
                del parts[model]
    for model, each in parts.items():  # as for `./poet` beside `poet`
        stem = each[-1] if each else "model"
        name = next(name for n in range(2, len(taken) + 3) if (name := f"{stem}-{n}") not in taken)
        taken.add(name)
        model.aliases.append(name)
