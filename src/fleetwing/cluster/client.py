"""The driver's connection to one replica: commands out, reports in, and a reconnection whenever it breaks."""

import asyncio
import json
import logging
import secrets
from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any, Protocol

from fleetwing.cluster.messages import Json, ReplicaHandle, dumps
from fleetwing.cluster.router import ReplicaInfo
from fleetwing.errors import EngineError
from fleetwing.sources.adapters import Adapter

logger = logging.getLogger("fleetwing")

_RETRY_SECONDS = 0.5


class ReplicaObserver(Protocol):
    """Hears what a `ReplicaClient` hears. `on_down` also follows each failure to connect."""

    def on_up(self, replica: ReplicaInfo, hello: Json) -> None: ...

    def on_report(self, replica: ReplicaInfo, report: Json) -> None: ...

    def on_down(self, replica: ReplicaInfo, cause: str) -> None: ...


class ReplicaClient:
    """The driver's end of a replica's session. It keeps the replica's adapters equal to `adapters`.

    Only the fleet's event loop calls it, but for `check_restart`.
    """

    def __init__(self, replica: ReplicaInfo, handle: ReplicaHandle, adapters: Mapping[int, Adapter]) -> None:
        self.replica = replica
        self.handle = handle
        self._adapters = adapters
        self._loaded: dict[int, str | None] = {}  # each with the reason, if the replica refused it
        self._load_failure: str | None = None  # why its latest process could not load the model
        self._commands: list[Sequence[Any]] = []
        self._has_work = asyncio.Event()
        self._loaded_changed = asyncio.Event()

    def send(self, *commands: Sequence[Any]) -> None:
        """Queues commands, and syncs the adapters. A broken connection drops them, with its session."""
        if self.replica.is_up:
            self._commands += commands
            self._has_work.set()

    def check_restart(self) -> None:
        """Raises EngineError if the replica is down, and a restart cannot bring it back."""
        if not self.replica.is_up:
            if self._load_failure:
                raise EngineError(self._load_failure)
            self.handle.check_room()

    async def wait_for_adapter(self, slot: int) -> str | None:
        """Returns why the replica refused a new adapter, if it did. One that is down loads it once back."""
        self.send()
        while self.replica.is_up and slot not in self._loaded:
            self._loaded_changed.clear()
            await self._loaded_changed.wait()
        return self._loaded.get(slot)

    async def stay_connected(self, observer: ReplicaObserver, with_cache_events: bool) -> None:
        while True:
            cause = "it closed the connection"
            try:
                await self._run_session(observer, with_cache_events)
            except Exception as error:
                logger.debug("The connection to %s broke", self.replica.name, exc_info=True)
                cause = _first_line(error)
            self._commands, self._loaded = [], {}
            observer.on_down(self.replica, cause)
            self._loaded_changed.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _run_session(self, observer: ReplicaObserver, with_cache_events: bool) -> None:
        session = secrets.token_hex(8)  # so that a restarted replica takes no earlier command
        async with aclosing(self.handle.stream("reports", session, with_cache_events)) as reports:
            hello = json.loads(await anext(reports))
            self._load_failure = hello.get("load_failure")
            if "failure" in hello:
                raise EngineError(hello["failure"])
            observer.on_up(self.replica, hello)
            async with asyncio.TaskGroup() as tasks:
                sending = tasks.create_task(self._keep_sending(session))
                async for text in reports:
                    observer.on_report(self.replica, json.loads(text))
                sending.cancel()

    async def _keep_sending(self, session: str) -> None:
        """Makes one call at a time, since Ray Serve does not keep calls in order."""
        while True:
            self._has_work.clear()
            while missing := self._adapters.keys() - self._loaded.keys():
                slot = min(missing)
                refusal = await self.handle.call("load_adapter", session, slot, self._adapters[slot])
                self._loaded[slot] = refusal
                self._loaded_changed.set()
            commands, self._commands = self._commands, []
            for slot in self._loaded.keys() - self._adapters.keys():
                commands.append(("unload", slot))
                del self._loaded[slot]
            await self.handle.call("execute", session, dumps(commands))
            await self._has_work.wait()


def _first_line(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    error = getattr(error, "cause", None) or error  # Ray wraps what a replica raised.
    return str(error).strip().partition("\n")[0] or type(error).__name__
