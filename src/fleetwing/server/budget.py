"""One memory budget for several models: what the process takes for itself, and each model's share.

A share follows from the budget and from which models are offered, and never from which are loaded. So a model
has the same context length each time. Models are loaded together as far as their shares fit the room.
"""

import logging
from collections.abc import Mapping
from typing import Literal, NamedTuple

from fleetwing import system
from fleetwing.backends.base import DeviceMemory
from fleetwing.engine.memory import INTERPRETER_BYTES, PROMPT_BYTES, STORED_RESPONSE_BYTES
from fleetwing.errors import ConfigError, format_size

log = logging.getLogger("fleetwing")

Place = Literal["host", "gpu"]

# One model at a time packs its weights. That takes more than this (215 MiB at 1.7B weights), and has the rest
# from the model's own share, whose scratch and KV cache are not touched yet.
_LOADING_BYTES = 64 << 20
_OWN_BYTES = INTERPRETER_BYTES + PROMPT_BYTES + STORED_RESPONSE_BYTES + _LOADING_BYTES
_MOST_BODY_BYTES = 768 << 20


class Demand(NamedTuple):
    """What one model asks of the budget."""

    place: Place
    task: str  # what it is mainly for
    least: int  # bytes, with a context that is ample
    most: int  # and with all the KV cache that it has a use for
    keep_loaded: bool
    is_optional: bool = False  # only --all-models offers it


class MemoryBudget:
    """The room that models have on the host, and on a GPU with memory of its own."""

    def __init__(self, memory: int | None, gpu: DeviceMemory | None) -> None:
        """`memory` is the GPU's budget if there is one, as for a lone model."""
        available = system.available_memory() * 9 // 10
        if (space := system.free_address_space()) is not None:
            available = min(available, space * 9 // 10)
        self._available: dict[Place, int] = {"host": available and available + INTERPRETER_BYTES}
        self.host = _within(None if gpu else memory, self._available["host"])
        self.rooms: dict[Place, int] = {"host": self.host - _OWN_BYTES}
        self.body_bytes: int | None = None  # for bodies with images, if any model takes those
        if gpu:
            self._available["gpu"] = gpu.free() * 9 // 10
            self.rooms["gpu"] = _within(memory, self._available["gpu"])
        elif self.host <= _OWN_BYTES:
            raise ConfigError(
                f"memory is {format_size(self.host)}, but a server of several models takes "
                f"{format_size(_OWN_BYTES)} before it loads any. Give it more memory"
            )

    def set_aside_for_images(self) -> None:
        """Pays for bodies, which wait outside any model's share, and as much again for parsing one."""
        if self.body_bytes is None:
            self.body_bytes = min(max(self.rooms["host"], 0) // 16, _MOST_BODY_BYTES)
            self.rooms["host"] -= 2 * self.body_bytes

    def holding(self, place: Place, room: int, *, takes_images: bool = False) -> str:
        """The budget that leaves models this much room, as the subject of a sentence."""
        size = room
        if place == "host":
            has_bodies = takes_images or self.body_bytes is not None
            size += _OWN_BYTES + has_bodies * min(room // 7, 2 * _MOST_BODY_BYTES)
        if 0 < self._available[place] < size:  # No flag would help.
            return f"A {'GPU' if place == 'gpu' else 'machine'} with {format_size(size * 10 // 9)} free"
        return f"--memory {(size >> 20) + 1}MiB"

    def share(self, name: str, demands: Mapping[str, Demand], shares: Mapping[str, int]) -> int:
        """The share of one of the `demands`. Settle first the `shares` of the models that stay loaded.

        A model gets its least, or all that those leave. One that generates gets more only after room is kept
        for all that were named, if they fit together, and for an embedder, a reranker and a second generator:
        the largest of each that fits.
        """
        own = demands[name]
        room = self.rooms[own.place]
        others = {key: each for key, each in demands.items() if key != name and each.place == own.place}
        staying = {key: each for key, each in others.items() if each.keep_loaded}
        left = room - own.least - sum(shares.get(key, each.least) for key, each in staying.items())
        passing = sorted((each for each in others.values() if not each.keep_loaded), key=lambda d: -d.least)
        largest = passing[0] if own.keep_loaded and passing else None  # It must never be crowded out.
        spare = left - (largest.least if largest else 0)
        if spare < 0 or own.task != "generate":
            return own.least + min(left, 0)
        beside = [each for each in passing if not each.is_optional]
        if own.is_optional or sum(each.least for each in beside) > left:
            beside = []
        left -= sum(each.least for each in beside)
        for task in (largest.task if largest else "embed", "embed", "rerank", "generate"):
            fitting = [each for each in passing if each.task == task and each.least <= left]
            if fitting and all(each.task != task for each in beside):
                beside.append(fitting[0])
                left -= fitting[0].least
        unsettled = [each for key, each in staying.items() if key not in shares]
        growing = 1 + sum(each.task == "generate" for each in (*unsettled, *beside))
        return own.least + min(min(left, spare) // growing, room // 4, own.most - own.least)


def _within(asked: int | None, available: int) -> int:
    if asked is None and not available:
        raise ConfigError("memory must be set, as this system does not tell how much is available")
    if asked and 0 < available < asked:
        log.warning("memory is %s, but only %s is available", format_size(asked), format_size(available))
    return min(size for size in (asked, available) if size)
