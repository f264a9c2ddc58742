"""The front's line to one replica: orders out, reports in, and a new line whenever that one breaks."""

import asyncio
import json
import logging
import secrets
from collections.abc import Mapping
from contextlib import aclosing
from typing import Protocol

from fleetwing import __version__
from fleetwing.cluster.messages import ReplicaHandle
from fleetwing.cluster.router import ReplicaInfo
from fleetwing.cluster.wire import VERSION, Json, dumps
from fleetwing.errors import EngineError

logger = logging.getLogger("fleetwing")

_RETRY_SECONDS = 0.5


class ReplicaObserver(Protocol):
    def on_up(self, line: "ReplicaClient", hello: Json) -> None: ...

    def on_report(self, line: "ReplicaClient", report: Json) -> None: ...

    def on_down(self, line: "ReplicaClient", cause: str) -> None:
        """Also when an attempt to connect fails."""


class ReplicaClient:
    """Only the fleet's event loop calls it. The replica is kept in step with `adapters` as they change."""

    def __init__(
        self, member: ReplicaInfo, link: ReplicaHandle, adapters: Mapping[int, Json], files: Json
    ) -> None:
        self.member = member
        self._link = link
        self._files = files
        self._adapters = adapters
        self._loaded: dict[int, str | None] = {}  # with the reason, if the replica refused it
        self._orders: list[Json] = []
        self._pending = asyncio.Event()
        self._changed = asyncio.Event()

    def send(self, *orders: Json) -> None:
        """They are dropped if the line breaks, and so is all that the replica held for us."""
        if self.member.is_up:
            self._orders += orders
            self._pending.set()

    async def adapter_refusal(self, number: int) -> str | None:
        """Waits until the replica has a new adapter, unless it is down: then it gets it when it is back."""
        self.send()
        while self.member.is_up and number not in self._loaded:
            self._changed.clear()
            await self._changed.wait()
        return self._loaded.get(number)

    async def keep_open(self, observer: ReplicaObserver, with_cache_events: bool) -> None:
        while True:
            cause = "it closed the connection"
            try:
                await self._converse(observer, with_cache_events)
            except Exception as error:
                logger.debug("The connection to %s broke", self.member.name, exc_info=True)
                cause = _first_line(error)
            self._orders, self._loaded = [], {}
            observer.on_down(self, cause)
            self._changed.set()
            await asyncio.sleep(_RETRY_SECONDS)

    async def _converse(self, observer: ReplicaObserver, with_cache_events: bool) -> None:
        name = secrets.token_hex(8)  # Orders for this line must not reach a restarted replica.
        async with aclosing(self._link.stream("reports", name, with_cache_events)) as reports:
            hello = json.loads(await anext(reports))
            if hello["version"] != [VERSION, __version__]:
                raise EngineError(f"its node has Fleetwing {hello['version'][1]}, and this is {__version__}")
            if hello["failure"]:
                raise EngineError(hello["failure"])
            for what, digest in self._files.items():
                if hello["files"][what] != digest:
                    raise EngineError(f"its {what} differs from the front's; every node needs the same files")
            self.member.cached = set(hello["stored"])
            observer.on_up(self, hello)
            async with asyncio.TaskGroup() as group:
                sending = group.create_task(self._keep_sending(name))
                async for text in reports:
                    report = json.loads(text)
                    self.member.cached.difference_update(report.get("removed", ()))
                    self.member.cached.update(report.get("stored", ()))
                    observer.on_report(self, report)
                sending.cancel()

    async def _keep_sending(self, name: str) -> None:
        """One call at a time, since Ray Serve does not keep calls in order."""
        while True:
            self._pending.clear()
            while missing := self._adapters.keys() - self._loaded.keys():
                number = min(missing)
                self._loaded[number] = await self._link.call(
                    "load_adapter", name, number, self._adapters[number]
                )
                self._changed.set()
            orders, self._orders = self._orders, []
            for number in self._loaded.keys() - self._adapters.keys():
                orders.append({"kind": "unload", "adapter": number})
                del self._loaded[number]
            await self._link.call("send", name, dumps(orders))
            await self._pending.wait()


def _first_line(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    error = getattr(error, "cause", None) or error  # Ray wraps what a replica raised.
    return str(error).strip().partition("\n")[0] or type(error).__name__
