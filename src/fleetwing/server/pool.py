"""Which models are loaded: the policy that swaps them, on the event loop.

A request holds its model, and a model that anyone holds is never unloaded. Models load in the order of their
longest-waiting requests. If one lacks room, victims are chosen, least recently used first. A victim takes no
new holders, and goes when the last one has left, so no stream of requests to it can starve the waiting model.

Whoever waited for a model holds it from the moment it is loaded. It then has a turn, which is several times
as long as loading it took, and in which it is a victim only if it falls idle. So however the requests for
models interleave, most of the time goes to answering them.
"""

import asyncio
import itertools
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetwing.errors import FleetwingError
from fleetwing.protocols.common.protocol import HttpError
from fleetwing.server.loading import ModelLoader
from fleetwing.server.metrics import ServerMetrics
from fleetwing.server.models import Catalog, ServedModel
from fleetwing.server.settings import ServerSettings

log = logging.getLogger("fleetwing")

_LOADS_PER_TURN = 4
_PAUSE_SECONDS = 0.2  # A model is not idle between one client's reply and its next request.
_MOST_RETRY_SECONDS = 120


class _Waiter(NamedTuple):
    """A request that waits for a model."""

    number: int  # in the order of arrival
    admitted: "asyncio.Future[str | None]"  # why it was not, if the model failed to load


@dataclass
class _ModelUse:
    """Who holds one model and who waits for it, and what the pool has decided about it."""

    holders: set[object] = field(default_factory=set)
    waiters: dict[object, _Waiter] = field(default_factory=dict)
    is_victim: bool = False
    turn_ends: float = -math.inf
    load_failures: int = 0  # in a row
    reason: str = ""  # for the last of them
    retry_at: float = -math.inf


class ModelPool:
    """Lets requests hold models, and has the loader swap them. Call `advance` as time passes."""

    def __init__(
        self,
        catalog: Catalog,
        loader: ModelLoader,
        settings: ServerSettings,
        metrics: ServerMetrics,
        *,
        idle_seconds: float,
        replaces_engines: bool,
    ) -> None:
        self._catalog, self._loader, self._settings, self._metrics = catalog, loader, settings, metrics
        self._idle_seconds, self._replaces_engines = idle_seconds, replaces_engines
        self.clock: Callable[[], float] = time.monotonic
        self._uses: defaultdict[ServedModel, _ModelUse] = defaultdict(_ModelUse)
        self._numbers = itertools.count()
        self._is_busy = False  # the loader has a job

    async def hold(self, model: ServedModel, holder: object) -> None:
        """Returns once the model is loaded. However it ends, call `release` afterwards."""
        use, since = self._uses[model], self.clock()
        if self._takes_holders(model):
            use.holders.add(holder)
            return
        reason: str | None = use.reason
        if since >= use.retry_at:  # Until then a model that cannot load evicts no others.
            admitted = asyncio.get_running_loop().create_future()
            use.waiters[holder] = _Waiter(next(self._numbers), admitted)
            self.advance()
            reason = await admitted
        if reason is not None:
            retry = {"Retry-After": str(math.ceil(max(use.retry_at - self.clock(), 1)))}
            message = f"The model {model.name} could not be loaded. {reason}"
            raise HttpError(503, message, code="model_load_failed", headers=retry)
        self._metrics.of(model.name).wait.observe(self.clock() - since)

    def release(self, model: ServedModel, holder: object) -> None:
        """Ends a hold or a wait, if there is one."""
        use = self._uses[model]
        use.waiters.pop(holder, None)
        if holder in use.holders:
            use.holders.remove(holder)
            model.last_used = self.clock()
        if any(each.waiters or each.is_victim for each in self._uses.values()):
            self.advance()

    def waiting_for(self, model: ServedModel) -> int:
        return len(self._uses[model].waiters)

    def is_victim(self, model: ServedModel) -> bool:
        """Whether it is to be unloaded once no one holds it."""
        return model.state == "loaded" and not self._takes_holders(model)

    def idle_left(self, model: ServedModel) -> float:
        """The seconds until it is unloaded for being idle, if no more requests come."""
        if model.keep_loaded:
            return math.inf
        allowed = self._idle_seconds if model.keep_alive is None else model.keep_alive
        is_in_use = self._uses[model].holders or model.last_used == -math.inf
        return allowed if is_in_use else model.last_used + allowed - self.clock()

    def turn_away_all(self, reason: str) -> None:
        for use in self._uses.values():
            _answer(use, reason)

    def advance(self) -> None:
        """Gives the loader its next job, if it is free and there is one."""
        now, loaded = self.clock(), [model for model in self._catalog.models if model.state == "loaded"]
        if not self._is_busy:
            if spent := [model for model in loaded if self._is_spent(model, now)]:
                self._swap(spent, None)
            else:
                self._make_room(loaded, now)
        for model in loaded:
            if self._uses[model].waiters and self._takes_holders(model):
                _answer(self._uses[model], None)

    def _takes_holders(self, model: ServedModel) -> bool:
        is_open = model.state == "loaded" and not self._uses[model].is_victim
        return is_open and not (self._replaces_engines and model.failure)

    def _is_spent(self, model: ServedModel, now: float) -> bool:
        """Whether it has been idle for long enough, or its engine has failed and is to be replaced."""
        use = self._uses[model]
        if model.last_used == -math.inf:
            model.last_used = now
        if use.holders:
            return False
        if model.failure:
            return self._replaces_engines
        return not use.waiters and self.idle_left(model) <= 0

    def _make_room(self, loaded: list[ServedModel], now: float) -> None:
        uses = self._uses
        wanted = [
            model for model in self._catalog.models if model.state == "unloaded" and uses[model].waiters
        ]
        wanted.sort(key=lambda model: next(iter(uses[model].waiters.values())).number)
        owed: dict[str, int] = {}  # by place: the free room that the first in line counts on
        for model in wanted:
            if self._loader.budget is None or model.share is None or model.keep_loaded:
                self._swap([], model)
                return
            free = self._free(model.place)
            if model.place in owed:  # It may pass the first in line, if that costs it nothing.
                if model.share <= free - owed[model.place]:
                    self._swap([], model)
                    return
                continue
            victims = self._victims(loaded, model.place, model.share - free, now)
            for victim in victims:
                use = uses[victim]
                if not use.is_victim and (now >= use.turn_ends or self._can_go(victim, now)):
                    use.is_victim = True
                    if use.holders:
                        log.info("%s waits until %s ends its open requests", model.name, victim.name)
            if all(self._can_go(victim, now) for victim in victims):
                self._spare(each for each in loaded if each.place == model.place)
                self._swap(victims, model)
                return
            owed[model.place] = max(model.share - sum(victim.share or 0 for victim in victims), 0)
        self._spare(model for model in loaded if model.place not in owed)  # Whoever waited has left.

    def _free(self, place: str) -> int:
        """The models that stay loaded always have their room, even while one is replaced."""
        assert self._loader.budget
        here = [model for model in self._catalog.models if model.place == place]
        taken = sum(model.share or 0 for model in here if model.keep_loaded or model.state == "loaded")
        return self._loader.budget.rooms[here[0].place] - taken

    def _victims(self, loaded: list[ServedModel], place: str, lack: int, now: float) -> list[ServedModel]:
        """The models to unload for so many bytes. Those that can go soonest come first."""

        def order(model: ServedModel) -> tuple[bool, bool, bool, float]:
            use = self._uses[model]
            return not self._can_go(model, now), not use.is_victim, now < use.turn_ends, model.last_used

        victims = sorted((each for each in loaded if each.place == place and not each.keep_loaded), key=order)
        for model in victims[::-1]:
            if sum(each.share or 0 for each in victims if each is not model) >= lack:
                victims.remove(model)
        return victims

    def _can_go(self, model: ServedModel, now: float) -> bool:
        use = self._uses[model]
        is_due = use.is_victim or now >= min(use.turn_ends, model.last_used + _PAUSE_SECONDS)
        return is_due and not use.holders

    def _spare(self, models: Iterable[ServedModel]) -> None:
        for model in models:
            self._uses[model].is_victim = False

    def _swap(self, leaving: Sequence[ServedModel], coming: ServedModel | None) -> None:
        """One job of the loader's. A model that has no share yet is only planned, and then waits for room."""
        loop, loader = asyncio.get_running_loop(), self._loader
        loads = coming is not None and (loader.budget is None or coming.share is not None)
        self._is_busy = True
        for model in leaving:
            why = "its engine failed" if model.failure else "it is idle"
            log.info("Unloading %s, as %s", model.name, f"{coming.name} needs room" if coming else why)
            model.state, self._uses[model].is_victim = "unloading", False
        if coming:
            coming.state = "loading"

        def job() -> None:
            began, reason = time.monotonic(), None
            for model in leaving:
                try:
                    loader.unload(model)
                except Exception:
                    log.exception("Unloading %s met a bug", model.name)
                    model.runtime = None
            if coming:
                try:
                    (loader.load if loads else loader.plan)(coming)
                except Exception as error:
                    is_bug = not isinstance(error, FleetwingError | OSError | MemoryError)
                    log.error("Cannot load %s. %s", coming.name, error, exc_info=is_bug)
                    reason = loader.public_reason(coming, error)
                if reason is not None:
                    loader.unload(coming)  # The error's frames have gone, and with them what it had loaded.
            with suppress(RuntimeError):  # The loop has closed, so no one is waiting.
                loop.call_soon_threadsafe(done, reason, time.monotonic() - began)

        def done(reason: str | None, seconds: float) -> None:
            self._is_busy = False
            for model in leaving:
                model.state = "unloaded"
            if coming:
                coming.state = "loaded" if loads and reason is None else "unloaded"
                if loads or reason is not None:
                    self._after_load(coming, reason, seconds)
            self.advance()

        loader.submit(job)

    def _after_load(self, model: ServedModel, reason: str | None, seconds: float) -> None:
        use, now, settings = self._uses[model], self.clock(), self._settings
        if reason is None:
            least, most = settings.turn_seconds
            use.load_failures, model.last_used, model.keep_alive = 0, now, None
            use.turn_ends = now + min(max(_LOADS_PER_TURN * seconds, least), most)
        else:
            delay = min(settings.retry_seconds * 2 ** min(use.load_failures, 16), _MOST_RETRY_SECONDS)
            use.load_failures, use.reason, use.retry_at = use.load_failures + 1, reason, now + delay
            self._metrics.of(model.name).load_failures.inc()
        _answer(use, reason)


def _answer(use: _ModelUse, reason: str | None) -> None:
    """Makes holders of all who wait, or turns them away for this reason."""
    waiters, use.waiters = use.waiters, {}
    for holder, waiter in waiters.items():
        if not waiter.admitted.cancelled():
            waiter.admitted.set_result(reason)
            if reason is None:
                use.holders.add(holder)
