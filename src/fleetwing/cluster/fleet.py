"""Many replicas behind the interface of one engine, so that the server needs to know of none of them."""

import asyncio
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any

from fleetwing.cache.events import CacheStats
from fleetwing.cluster.client import ReplicaClient
from fleetwing.cluster.dispatcher import Dispatcher, PortableRequest, RoutedRequest
from fleetwing.cluster.messages import ReplicaHandle, pack_adapter
from fleetwing.cluster.router import ReplicaInfo, Router
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.cluster.stats import FleetStats
from fleetwing.cluster.wire import Json
from fleetwing.engine.request import AdapterHandle, EngineRequest, EngineStatus, Listener
from fleetwing.errors import ConfigError, EngineError, ModelError
from fleetwing.sources.adapters import Adapter

logger = logging.getLogger("fleetwing")

_CLOSED = "The engine is closed"


class Fleet:
    """Every method is safe on any thread. Listeners are called on the fleet's own, as on an engine's."""

    def __init__(
        self,
        links: Mapping[str, ReplicaHandle],
        settings: ClusterSettings,
        files: Json,
        cache_events: int = 0,
    ) -> None:
        """Waits until every replica is up with these `files`. So many `cache_events` are kept."""
        self._members = [ReplicaInfo(name, role) for name, role in settings.roles.items()]
        self.totals = FleetStats(self._members)
        self._adapters: dict[int, Json] = {}  # An open request keeps its adapter here, in case it must move.
        self._adapter_users: Counter[int] = Counter()  # of which the load itself is one
        self._lines = {
            each.name: ReplicaClient(each, links[each.name], self._adapters, files) for each in self._members
        }
        self._router = Router(self._members, follows_prefixes=settings.router != "round-robin")
        self._dispatcher = Dispatcher(self._lines, self._router, self.totals, self._release_adapter)
        self._cache_events: queue.Queue[Json] = queue.Queue(cache_events)
        self._causes: dict[str, str] = {}  # why each replica was last down
        self._ids = count()
        self._gate = threading.RLock()  # Once `_is_closed` is set under this, nothing more is posted.
        self._is_closed = False
        self._started: Future[None] = Future()
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._thread = threading.Thread(target=self._run, name="fleetwing-fleet", daemon=True)
        self._thread.start()
        try:
            self._started.result()
        except BaseException:
            self.close()
            raise
        self.max_model_len = min(member.max_model_len for member in self._members)
        self.picture_bytes = min(member.picture_bytes for member in self._members)

    def submit(self, requests: list[tuple[EngineRequest, Listener]]) -> list[int]:
        flights, call = [], str(next(self._ids))
        for request, listener in requests:
            assert isinstance(request, PortableRequest)
            flights.append(RoutedRequest(next(self._ids), call, request, listener))
        if not self._post(self._receive, flights):
            raise EngineError(_CLOSED)
        return [flight.id for flight in flights]

    def cancel(self, id: int) -> None:
        self._post(self._cancel, id)

    def load_adapter(self, adapter: Adapter) -> AdapterHandle:
        """Waits until every replica that is up has it. The weights travel, so they need no shared folder."""
        handle = AdapterHandle(next(self._ids), adapter.digest, frozenset(adapter.layers))
        with self._gate:
            if self._is_closed:
                raise EngineError(_CLOSED)
            loading = asyncio.run_coroutine_threadsafe(self._load(handle.slot, adapter), self._loop)
        loading.result()
        return handle

    def unload_adapter(self, handle: AdapterHandle) -> None:
        self._post(self._count_adapter, handle.slot, -1)

    def status(self) -> EngineStatus:
        is_up = any(member.is_up for member in self._members)
        failure = None if is_up else "No replica is running; Ray is restarting them"
        return self.totals.status(len(self._dispatcher.flights), failure)

    def cache_stats(self) -> CacheStats:
        return self.totals.cache_stats()

    def cache_events(self, timeout: float | None) -> list[Json]:
        """Each names its replica, whose ids count on their own."""
        events = []
        with suppress(queue.Empty):
            events.append(self._cache_events.get(timeout=timeout))
            while True:
                events.append(self._cache_events.get_nowait())
        return events

    def close(self) -> None:
        """Cancels open requests. The replicas are their maker's to stop."""
        with self._gate:
            self._post(self._closing.set)
            self._is_closed = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def on_up(self, line: ReplicaClient, hello: Json) -> None:
        member = line.member
        known = {each.fingerprint for each in self._members if each.fingerprint}
        if known and hello["fingerprint"] not in known:
            logger.warning("%s has other formats or kernels, so its answers may differ", member.name)
        member.fingerprint, member.max_model_len = hello["fingerprint"], hello["max_model_len"]
        member.picture_bytes = hello["picture_bytes"]
        settings = hello["settings"] | {key: hello[key] for key in ("max_model_len", "process")}
        logger.info(
            "%s is up: %s", member.name, ", ".join(f"{key}={value}" for key, value in settings.items())
        )
        self._causes.pop(member.name, None)
        self.totals.update(member.name, hello)
        self._router.welcome(member)
        self._dispatcher.on_up()
        if not self._started.done() and all(each.is_up for each in self._members):
            self._started.set_result(None)

    def on_report(self, line: ReplicaClient, report: Json) -> None:
        self.totals.update(line.member.name, report)
        for event in report.get("cache_events", ()):
            if self._cache_events.full():
                with suppress(queue.Empty):
                    self._cache_events.get_nowait()
            self._cache_events.put_nowait(event | {"replica": line.member.name})
        for event in report["events"]:
            self._dispatcher.on_event(line.member, event)

    def on_down(self, line: ReplicaClient, cause: str) -> None:
        member = line.member
        if not self._started.done():
            self._started.set_exception(ConfigError(f"{member.name} could not start: {cause}"))
        elif self._causes.get(member.name) != cause and not self._started.exception():
            logger.warning("%s is down: %s", member.name, cause)
        self._causes[member.name] = cause
        if member.is_up:
            member.is_up = False
            self.totals.forget(member.name)
            self._dispatcher.on_lost(member)

    def _post(self, call: Callable[..., object], *arguments: Any) -> bool:
        with self._gate:
            if not self._is_closed:
                self._loop.call_soon_threadsafe(call, *arguments)
            return not self._is_closed

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # It cancels the lines as it ends.
            runner.run(self._serve())

    async def _serve(self) -> None:
        with_events = self._cache_events.maxsize > 0
        lines = [asyncio.create_task(line.keep_open(self, with_events)) for line in self._lines.values()]
        await self._closing.wait()
        for flight in list(self._dispatcher.flights.values()):
            self._dispatcher.cut_short(flight)
        for line in lines:
            line.cancel()

    def _receive(self, flights: list[RoutedRequest]) -> None:
        for flight in flights:
            adapter = flight.request.adapter
            if adapter and adapter.slot not in self._adapters:
                flight.cut_short("The request's adapter has been unloaded")
                continue
            if adapter:
                self._count_adapter(adapter.slot, 1)
            self._dispatcher.add(flight)

    def _cancel(self, id: int) -> None:
        if flight := self._dispatcher.flights.get(id):
            self._dispatcher.cut_short(flight)

    async def _load(self, number: int, adapter: Adapter) -> None:
        self._adapters[number] = pack_adapter(adapter)
        self._count_adapter(number, 1)
        refusals = await asyncio.gather(*(line.adapter_refusal(number) for line in self._lines.values()))
        for name, refusal in zip(self._lines, refusals, strict=True):
            if refusal:
                self._count_adapter(number, -1)
                raise ModelError(f"{name} refused the adapter: {refusal}")

    def _release_adapter(self, flight: RoutedRequest) -> None:
        if flight.request.adapter:
            self._count_adapter(flight.request.adapter.slot, -1)

    def _count_adapter(self, number: int, change: int) -> None:
        self._adapter_users[number] += change
        if not self._adapter_users[number]:
            del self._adapter_users[number], self._adapters[number]
            for line in self._lines.values():
                line.send()
