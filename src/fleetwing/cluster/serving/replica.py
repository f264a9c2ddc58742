"""One engine of a cluster, as the front and the other replicas call it. It knows nothing of Ray."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Callable
from typing import Any

from fleetwing import __version__
from fleetwing.cluster.serving.legs import Legs
from fleetwing.cluster.serving.messages import Link, describe_files, unpack_adapter
from fleetwing.cluster.serving.outbox import CacheWatch, Outbox
from fleetwing.cluster.wire import VERSION, Json, dumps
from fleetwing.config import EngineConfig
from fleetwing.errors import EngineError, FleetwingError
from fleetwing.frontend.runtime import Runtime

_CACHE_EVENTS_KEPT = 1 << 16


class Replica:
    """All that it holds for a front goes when that front's stream of reports ends, or another begins."""

    def __init__(self, model: str, options: dict[str, Any], peer: Callable[[str], Link]) -> None:
        """`options` are a config's wire form. If the model cannot load, the first report says why."""
        self.has_reported = False
        self._peer = peer
        self._failure: str | None = None
        self._connection: str | None = None
        self._legs: Legs | None = None
        self._outbox: Outbox | None = None
        options = options | {"cache_event_capacity": _CACHE_EVENTS_KEPT}
        try:
            self.runtime = Runtime(model, EngineConfig.resolve(**options))
            self._files = describe_files(self.runtime.folder, self.runtime.config)
        except FleetwingError as error:
            self._failure = str(error)
        else:
            self._watch = CacheWatch(self.runtime.engine)

    @property
    def failure(self) -> str | None:
        return self._failure or self.runtime.engine.status().failure

    async def reports(self, connection: str, with_cache_events: bool) -> AsyncGenerator[str, None]:
        self.has_reported = True
        hello: Json = {"version": [VERSION, __version__], "failure": self.failure}
        if hello["failure"]:
            yield dumps(hello)
            return
        engine = self.runtime.engine
        self._disconnect()
        self._outbox = outbox = Outbox()
        self._legs = legs = Legs(self.runtime, outbox, self._peer)
        self._connection, state = connection, self._state()
        hello |= {"fingerprint": engine.backend.fingerprint, "max_model_len": engine.max_model_len}
        hello |= {
            "settings": engine.backend.settings,
            "picture_bytes": engine.picture_bytes,
            "files": self._files,
            "process": os.getpid(),
            "stored": [*self._watch.hashes],
        }
        try:
            yield dumps(hello | state)
            while True:
                events = await outbox.take()
                # The errors of a failed engine are not for clients: the front resumes their requests.
                if self.failure or self._connection != connection:
                    raise EngineError(self.failure or "Another connection has taken over")
                for event in events:
                    if event[1] == "finish":
                        legs.finished(event[0])
                before, state, changes = state, self._state(), self._watch.changes(with_cache_events)
                if events or changes or state != before:
                    yield dumps({"events": events} | changes | state)
        finally:
            if self._connection == connection:
                self._disconnect()

    async def send(self, connection: str, orders: str) -> None:
        legs = self._connected(connection)
        for order in json.loads(orders):
            if order["kind"] == "start":
                legs.start(order)
            elif order["kind"] == "cancel":
                legs.cancel(order["leg"])
            elif handle := legs.adapters.pop(order["adapter"], None):
                self.runtime.engine.unload_adapter(handle)

    async def load_adapter(self, connection: str, number: int, adapter: Json) -> str | None:
        """Gives the reason if it is refused."""
        legs, engine = self._connected(connection), self.runtime.engine
        try:
            handle = await asyncio.to_thread(engine.load_adapter, unpack_adapter(adapter))
        except (FleetwingError, MemoryError) as error:
            return str(error) or "out of memory"
        legs.adapters[number] = handle
        if legs is not self._legs:
            engine.unload_adapter(handle)
        return None

    async def export(self, leg: int, fingerprint: str, skip: int) -> Json | str:
        return await self._legs.export(leg, fingerprint, skip) if self._legs else "its replica has restarted"

    def warn(self, message: str) -> None:
        """For the front's log. Safe on any thread."""
        if outbox := self._outbox:
            outbox.add([(None, "warning", message)])

    def close(self) -> None:
        if not self._failure:
            self.runtime.close()

    def _connected(self, connection: str) -> Legs:
        if self._legs is None or connection != self._connection:
            raise EngineError("The replica has restarted")
        return self._legs

    def _disconnect(self) -> None:
        if self._legs:
            self._legs.close()
        self._connection = self._legs = self._outbox = None

    def _state(self) -> Json:
        status = self.runtime.engine.status()
        return {
            "status": vars(status) | {"batch_sizes": list(status.batch_sizes.items())},
            "cache": vars(self.runtime.engine.cache_stats()),
            "outage": self.runtime.outage(),
        }
