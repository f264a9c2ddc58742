"""Many replicas behind the interface of one engine, so that the server and the batch runner need no other.

One thread runs an event loop, which owns the clients, the router and the dispatcher. Other threads post calls
to it, as they do to an engine's thread.
"""

import asyncio
import logging
import queue
import threading
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from fleetwing.cache.events import CacheStats
from fleetwing.cluster.client import ReplicaClient
from fleetwing.cluster.dispatcher import Dispatcher, PortableRequest, RoutedRequest
from fleetwing.cluster.messages import Json, ReplicaHandle
from fleetwing.cluster.router import ReplicaInfo, Router
from fleetwing.cluster.settings import ClusterSettings
from fleetwing.cluster.stats import FleetStats
from fleetwing.engine.request import AdapterHandle, EngineRequest, EngineStatus, Listener
from fleetwing.engine.stats import Profile
from fleetwing.errors import ConfigError, EngineError, ModelError
from fleetwing.sources.adapters import Adapter

logger = logging.getLogger("fleetwing")

T = TypeVar("T")

_CLOSED = "The engine is closed"
_RETRIES, _FILE_RETRIES = 2, 8  # A file's request has more, as giving it up stops the whole run.
_PROFILE_SECONDS = 30  # A call to a replica that has just died would wait for its restart.


class Fleet:
    """An `EngineClient` whose requests run on replicas.

    Every public method is safe on any thread. Listeners are called on the fleet's own.
    """

    def __init__(
        self, handles: Mapping[str, ReplicaHandle], settings: ClusterSettings, cache_event_capacity: int = 0
    ) -> None:
        """Waits until every replica is up, or raises why one could not start."""
        self.replicas = [ReplicaInfo(name, role) for name, role in settings.roles.items()]
        self.stats = FleetStats(self.replicas)
        self._adapters: dict[int, Adapter] = {}  # An open request keeps its own here, in case it must move.
        self._adapter_users: Counter[int] = Counter()  # open requests, and one more until it is unloaded
        self._clients = {
            each.name: ReplicaClient(each, handles[each.name], self._adapters) for each in self.replicas
        }
        self._router = Router(self.replicas, follows_prefixes=settings.router != "round-robin")
        attempts = 1 + (_FILE_RETRIES if settings.is_file_run else _RETRIES)
        self._dispatcher = Dispatcher(
            self._clients, self._router, self.stats, self._release_adapter, attempts
        )
        self._cache_events: queue.Queue[Json] = queue.Queue(cache_event_capacity)
        self._warns_of_unlike = not settings.is_file_run  # `FleetRunner` has a warning of its own.
        self._down_causes: dict[str, str] = {}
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
        # Any replica may get any request, so only the least is sure.
        self.max_model_len = min(each.max_model_len for each in self.replicas)
        self.image_bytes = min(each.image_bytes for each in self.replicas)

    def submit(self, requests: list[tuple[EngineRequest, Listener]]) -> list[int]:
        batch, call = [], str(next(self._ids))
        for request, listener in requests:
            assert isinstance(request, PortableRequest)
            batch.append(RoutedRequest(next(self._ids), request.call or call, request, listener))
        if not self._post(self._add, batch):
            raise EngineError(_CLOSED)
        return [routed.id for routed in batch]

    def cancel(self, id: int) -> None:
        self._post(self._cancel, id)

    def load_adapter(self, adapter: Adapter) -> AdapterHandle:
        """Waits until every replica that is up has it. The weights travel, so they need no shared folder."""
        handle = AdapterHandle(next(self._ids), adapter.digest, frozenset(adapter.layers))
        self._wait_for(lambda: self._load_adapter(handle.slot, adapter))
        return handle

    def unload_adapter(self, handle: AdapterHandle) -> None:
        self._post(self._count_adapter_users, handle.slot, -1)

    def status(self) -> EngineStatus:
        is_up = any(each.is_up for each in self.replicas)
        failure = None if is_up else "No replica is running; Ray is restarting them"
        return self.stats.status(len(self._dispatcher.requests), failure)

    def cache_stats(self) -> CacheStats:
        return self.stats.cache_stats()

    def cache_events(self, timeout: float | None) -> list[Json]:
        """The replicas' events since the last call. Each names its replica, and is numbered by that one."""
        events = []
        with suppress(queue.Empty):
            events.append(self._cache_events.get(timeout=timeout))
            while True:
                events.append(self._cache_events.get_nowait())
        return events

    def profile(self) -> dict[str, Any]:
        """Sums the counts, times and memory of the replicas that are up, so a rate is that of one replica."""
        merged, peak_memory = Profile(), 0
        for reply in self._wait_for(self._gather_profiles):
            if not isinstance(reply, BaseException):
                merged.add_counts(reply["counts"])
                peak_memory += reply["peak_memory"]
        return {"replicas": len(self.replicas)} | merged.report(peak_memory)

    def check_restarts(self) -> None:
        """Raises EngineError if a replica is down for good. Ray would try to restart it without end."""
        for client in self._clients.values():
            client.check_restart()

    def close(self) -> None:
        """Cancels open requests. Whoever deployed the replicas stops them."""
        with self._gate:
            self._post(self._closing.set)
            self._is_closed = True
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, call: Callable[..., object], *arguments: Any) -> bool:
        with self._gate:
            if not self._is_closed:
                self._loop.call_soon_threadsafe(call, *arguments)
            return not self._is_closed

    def _wait_for(self, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        with self._gate:
            if self._is_closed:
                raise EngineError(_CLOSED)
            future = asyncio.run_coroutine_threadsafe(work(), self._loop)
        return future.result()

    # All that follows runs on the fleet's thread.

    def on_up(self, replica: ReplicaInfo, hello: Json) -> None:
        known = {each.fingerprint for each in self.replicas if each.fingerprint}
        if known and hello["fingerprint"] not in known and self._warns_of_unlike:
            logger.warning("%s has other formats or kernels, so its answers may differ", replica.name)
        replica.fingerprint, replica.settings = hello["fingerprint"], hello["settings"]
        replica.max_model_len, replica.image_bytes = hello["max_model_len"], hello["image_bytes"]
        replica.cached, replica.needs_snapshots = set(hello["stored"]), hello["needs_snapshots"]
        shown = replica.settings | {key: hello[key] for key in ("max_model_len", "process")}
        logger.info("%s is up: %s", replica.name, ", ".join(f"{key}={value}" for key, value in shown.items()))
        self._down_causes.pop(replica.name, None)
        self.stats.update(replica.name, hello)
        self._router.mark_up(replica)
        self._dispatcher.on_replica_up()
        if not self._started.done() and all(each.is_up for each in self.replicas):
            self._started.set_result(None)

    def on_report(self, replica: ReplicaInfo, report: Json) -> None:
        replica.cached.difference_update(report.get("removed", ()))
        replica.cached.update(report.get("stored", ()))
        self.stats.update(replica.name, report)
        for event in report.get("cache_events", ()):
            if self._cache_events.full():
                with suppress(queue.Empty):
                    self._cache_events.get_nowait()
            self._cache_events.put_nowait(event | {"replica": replica.name})
        for event in report["events"]:
            self._dispatcher.on_event(replica, event)

    def on_down(self, replica: ReplicaInfo, cause: str) -> None:
        if not self._started.done():
            self._started.set_exception(ConfigError(f"{replica.name} could not start: {cause}"))
        elif self._down_causes.get(replica.name) != cause and not self._started.exception():
            logger.warning("%s is down: %s", replica.name, cause)
        self._down_causes[replica.name] = cause
        if replica.is_up:
            replica.is_up = False
            self.stats.forget(replica.name)
            self._dispatcher.on_replica_lost(replica)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # It awaits the cancelled tasks.
            runner.run(self._serve())

    async def _serve(self) -> None:
        with_events = self._cache_events.maxsize > 0
        tasks = [asyncio.create_task(it.stay_connected(self, with_events)) for it in self._clients.values()]
        await self._closing.wait()
        for routed in list(self._dispatcher.requests.values()):
            self._dispatcher.abort(routed)
        for task in tasks:
            task.cancel()

    def _add(self, batch: list[RoutedRequest]) -> None:
        for routed in batch:
            adapter = routed.request.adapter
            if adapter and adapter.slot not in self._adapters:
                routed.abort("The request's adapter has been unloaded")
                continue
            if adapter:
                self._count_adapter_users(adapter.slot, 1)
            self._dispatcher.add(routed)

    def _cancel(self, id: int) -> None:
        if routed := self._dispatcher.requests.get(id):
            self._dispatcher.abort(routed)

    async def _gather_profiles(self) -> list[Any]:
        calls = (client.handle.call("profile") for client in self._clients.values() if client.replica.is_up)
        timed = (asyncio.wait_for(call, _PROFILE_SECONDS) for call in calls)
        return await asyncio.gather(*timed, return_exceptions=True)

    async def _load_adapter(self, slot: int, adapter: Adapter) -> None:
        self._adapters[slot] = adapter
        self._count_adapter_users(slot, 1)
        refusals = await asyncio.gather(*(client.wait_for_adapter(slot) for client in self._clients.values()))
        for name, refusal in zip(self._clients, refusals, strict=True):
            if refusal:
                self._count_adapter_users(slot, -1)
                raise ModelError(f"{name} refused the adapter: {refusal}")

    def _release_adapter(self, routed: RoutedRequest) -> None:
        if routed.request.adapter:
            self._count_adapter_users(routed.request.adapter.slot, -1)

    def _count_adapter_users(self, slot: int, change: int) -> None:
        self._adapter_users[slot] += change
        if not self._adapter_users[slot]:
            del self._adapter_users[slot], self._adapters[slot]
            for client in self._clients.values():
                client.send()
