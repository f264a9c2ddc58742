"""One memory budget for several models: what the process takes for itself, and each model's share.

A share follows from the budget and from which models are offered, and never from which are loaded. So a model
has the same context length each time. Models are loaded together as far as their shares fit the room.
"""

import logging
from collections.abc import Mapping
from typing import Literal, NamedTuple

from fleetwing import system
from fleetwing.backends.base import DeviceMemory
from fleetwing.engine.memory import INTERPRETER_BYTES, PROMPT_BYTES
from fleetwing.errors import ConfigError, format_size

log = logging.getLogger("fleetwing")

Place = Literal["host", "gpu"]

_LOADING_BYTES = 64 << 20  # for packing and calibrating weights, which one model does at a time
_MOST_BODY_BYTES = 768 << 20


class Demand(NamedTuple):
    """What one model asks of the budget."""

    place: Place
    task: str  # what it is mainly for
    least: int  # bytes, with a context that is ample
    most: int  # and with all the KV cache that it has a use for
    keep_loaded: bool


class MemoryBudget:
    """The room that models have on the host, and on a GPU with memory of its own."""

    def __init__(self, memory: int | None, gpu: DeviceMemory | None) -> None:
        """`memory` is the GPU's budget if there is one, as for a lone model."""
        available = system.available_memory() * 9 // 10
        if (space := system.free_address_space()) is not None:
            available = min(available, space * 9 // 10)
        self.host = _within(None if gpu else memory, available and available + INTERPRETER_BYTES)
        own = INTERPRETER_BYTES + PROMPT_BYTES + _LOADING_BYTES
        self.rooms: dict[Place, int] = {"host": self.host - own}
        self.body_bytes: int | None = None  # for bodies with images, if any model takes those
        if gpu:
            self.rooms["gpu"] = _within(memory, gpu.free() * 9 // 10)
        elif self.host <= own:
            raise ConfigError(
                f"memory is {format_size(self.host)}, but a server of several models takes "
                f"{format_size(own)} before it loads any. Give it more memory"
            )

    def set_aside_for_images(self) -> None:
        """Pays for bodies, which wait outside any model's share, and as much again for parsing one."""
        if self.body_bytes is None:
            self.body_bytes = min(max(self.rooms["host"], 0) // 16, _MOST_BODY_BYTES)
            self.rooms["host"] -= 2 * self.body_bytes

    def share(self, name: str, demands: Mapping[str, Demand], shares: Mapping[str, int]) -> int:
        """The share of one of the `demands`. Settle first the `shares` of the models that stay loaded.

        A model gets its least, or all that those leave. One that generates gets more only after room is kept
        for an embedder, a reranker and a second generator: the largest of each that fits.
        """
        own = demands[name]
        room = self.rooms[own.place]
        others = {key: each for key, each in demands.items() if key != name and each.place == own.place}
        staying = {key: each for key, each in others.items() if each.keep_loaded}
        left = room - own.least - sum(shares.get(key, each.least) for key, each in staying.items())
        passing = sorted((each for each in others.values() if not each.keep_loaded), key=lambda d: -d.least)
        crowds_out = own.keep_loaded and passing and passing[0].least > left
        if left < 0 or own.task != "generate" or crowds_out:
            return own.least + min(left, 0)
        growing = 1 + sum(each.task == "generate" for key, each in staying.items() if key not in shares)
        largest = passing[0].task if own.keep_loaded and passing else "embed"
        for task in dict.fromkeys([largest, "embed", "rerank", "generate"]):
            if beside := next((each for each in passing if each.task == task and each.least <= left), None):
                left -= beside.least
                growing += task == "generate"
        return own.least + min(left // growing, room // 4, own.most - own.least)


def _within(asked: int | None, available: int) -> int:
    if asked is None and not available:
        raise ConfigError("memory must be set, as this system does not tell how much is available")
    if asked and 0 < available < asked:
        log.warning("memory is %s, but only %s is available", format_size(asked), format_size(available))
    return min(size for size in (asked, available) if size)
