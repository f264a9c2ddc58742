"""A replica's share of the requests: it prepares them, and pulls or pins their prompts' blocks."""

import asyncio
import json
import logging
import os
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from fleetwing import __version__
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cache.tiers.transfer import KVTransfer, KVTransferRefused
from fleetwing.cluster.events import UNHURRIED, CacheMirror, EventBuffer, EventRelay
from fleetwing.cluster.messages import ReplicaHandle, describe_files, pack_shipment, unpack_adapter
from fleetwing.cluster.wire import VERSION, Json, dumps, unpack_params
from fleetwing.config import EngineConfig
from fleetwing.engine.request import AdapterHandle, EngineRequest
from fleetwing.errors import EngineError, FleetwingError, RequestError
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.runtime import Runtime
from fleetwing.frontend.text.messages import image_parts, with_images

logger = logging.getLogger("fleetwing")

PIN_SECONDS = 60.0
_PULL_SECONDS = 120.0
_PULLS = 2  # Shipments that may wait for room in the cache. The rest stay pinned where they are.


@dataclass
class _Attempt:
    starting: asyncio.Task[None]
    call: str
    id: int | None = None  # the engine's
    pinned_tokens: int = 0
    expiry: asyncio.TimerHandle | None = None


class ReplicaSession:
    """Those of one connection to the front. Only its event loop calls this."""

    def __init__(self, runtime: Runtime, outbox: EventBuffer, peer: Callable[[str], ReplicaHandle]) -> None:
        self.adapters: dict[int, AdapterHandle] = {}
        self._runtime = runtime
        self._engine = engine = runtime.engine
        self._outbox = outbox
        self._peer = peer
        self._open: dict[int, _Attempt] = {}
        # A call's legs start one by one, so that it has one place in each queue: for threads, pins and pulls.
        self._turns: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()
        self._pulls = asyncio.Semaphore(_PULLS)
        self._pin_room = engine.cache_stats().total_blocks * BLOCK_TOKENS // len(engine.runner.store.groups)
        self._pin_queue = asyncio.Lock()
        self._unpinned = asyncio.Event()

    def start(self, order: Json) -> None:
        self._open[order["leg"]] = _Attempt(asyncio.create_task(self._start(order)), order["call"])

    def cancel(self, number: int) -> None:
        if leg := self._forget(number):
            leg.starting.cancel()
            if leg.id is not None:
                self._engine.cancel(leg.id)

    def finished(self, number: int) -> None:
        leg = self._open.get(number)
        if leg and leg.pinned_tokens:
            leg.expiry = asyncio.get_running_loop().call_later(PIN_SECONDS, self.cancel, number)
        else:
            self._forget(number)

    async def export(self, number: int, fingerprint: str, skip: int) -> Json | str:
        """A leg's pinned blocks, or why not. Either way they are pinned no longer."""
        leg = self._open.get(number)
        try:
            if fingerprint != self._engine.runner.store.fingerprint:
                return "the replicas have different weights, formats or kernels"
            if (
                leg
                and leg.id is not None
                and (blocks := await asyncio.to_thread(self._engine.export, leg.id, skip))
            ):
                return pack_shipment(blocks)
            return "its blocks were pinned no longer"
        finally:
            self.cancel(number)

    def close(self) -> None:
        for number in list(self._open):
            self.cancel(number)
        for handle in self.adapters.values():
            self._engine.unload_adapter(handle)

    def _forget(self, number: int) -> _Attempt | None:
        leg = self._open.pop(number, None)
        if leg and leg.expiry:
            leg.expiry.cancel()
        self._unpinned.set()
        return leg

    async def _start(self, order: Json) -> None:
        try:
            turn = self._turns.setdefault((order["call"], order["prefills"]), asyncio.Lock())
            async with turn:
                job, request = await asyncio.to_thread(self._prepare, order)
                submit = partial(self._submit, order, job)
                if order["prefills"]:
                    await self._wait_to_pin(self._open[order["leg"]], len(request.prompt))
                    # A search draws no token until it is over.
                    submit(replace(request, max_tokens=0 if request.beam_width else 1))
                elif order["source"]:
                    async with self._pulls:
                        await self._take_over(order, request, submit)
                else:
                    submit(request)
        except Exception as error:
            if not isinstance(error, FleetwingError):
                logger.exception("A request could not be started")
            self._outbox.add([(order["leg"], "refused", str(error))])
            self._forget(order["leg"])

    def _prepare(self, order: Json) -> tuple[OutputProcessor, EngineRequest]:
        """Grammars and pixels cannot travel, so the job is made again from what the client sent."""
        origin, prompt = json.loads(order["origin"]), order["prompt"]
        params = unpack_params(origin["params"])
        if "messages" in origin:
            job = self._runtime.prepare_chat(_with_pictures(origin["messages"]), params, **origin["options"])
        else:
            job = self._runtime.prepare(origin["prompt"], params, **origin["options"])
        # A template may show the time, and then the front's prompt is the one that counts.
        if job.request.media and len(job.request.prompt) != len(prompt):
            raise RequestError("The chat template gave a replica another prompt than it gave the server")
        if order["adapter"] is not None and order["adapter"] not in self.adapters:
            raise RequestError("The request's adapter could not be loaded on its replica")
        return job, replace(
            job.request,
            prompt=prompt,
            call=order["call"],
            seed=order["seed"],
            given=order["given"],
            prompt_logprobs=order["prompt_logprobs"],
            adapter=self.adapters.get(order["adapter"]),
        )

    def _submit(self, order: Json, job: OutputProcessor, request: EngineRequest) -> None:
        relay = EventRelay(order["leg"], request, job, self._outbox, order["streams"])
        [self._open[order["leg"]].id] = self._engine.submit([(request, relay)], pinning=order["prefills"])

    async def _wait_to_pin(self, leg: _Attempt, tokens: int) -> None:
        """When decoders fall behind, prompts wait here and do not push out the pins of earlier ones.

        A call has half of the room, and a prompt that is longer still counts for no more.
        """
        share = self._pin_room // 2
        while (own := self._pinned()[leg.call]) and own + tokens > share:
            await self._next_unpinning()
        async with self._pin_queue:
            while (taken := sum(min(each, share) for each in self._pinned().values())) and (
                taken + tokens > self._pin_room
            ):
                await self._next_unpinning()
            leg.pinned_tokens = tokens + -tokens % BLOCK_TOKENS

    def _pinned(self) -> Counter[str]:
        tokens: Counter[str] = Counter()
        for leg in self._open.values():
            tokens[leg.call] += leg.pinned_tokens
        return tokens

    async def _next_unpinning(self) -> None:
        self._unpinned.clear()
        await self._unpinned.wait()

    async def _take_over(
        self, order: Json, request: EngineRequest, submit: Callable[[EngineRequest], None]
    ) -> None:
        try:
            shipment = await self._pull(order["source"])
            size = sum(data.nbytes for data in shipment.data)
            submit(replace(request, shipment=shipment))
        except KVTransferRefused as refusal:
            self._outbox.add([(order["leg"], "recomputed", str(refusal))])
            submit(request)
        else:
            self._outbox.add([(order["leg"], "pulled", size)], UNHURRIED)
            await asyncio.to_thread(shipment.spent.wait)

    async def _pull(self, source: Json) -> KVTransfer:
        arguments = source["leg"], self._engine.runner.store.fingerprint, source["skip"]
        try:
            async with asyncio.timeout(_PULL_SECONDS):
                answer = await self._peer(source["replica"]).call("export", *arguments)
        except Exception as error:
            raise KVTransferRefused(
                f"the pull from {source['replica']} failed: {type(error).__name__}"
            ) from error
        if isinstance(answer, str):
            raise KVTransferRefused(answer)
        return KVTransfer(**answer)


def _with_pictures(messages: list[Json]) -> Any:
    """The front sends each image as the fields of its `ImageHandle`."""
    found: list[Any] = [part.source for part in image_parts(messages)]
    if not found:
        return messages
    from fleetwing.frontend.vision.images import ImageHandle

    return with_images(
        messages, [ImageHandle(**each | {"digest": bytes.fromhex(each["digest"])}) for each in found]
    )


# MERGED: One engine of a cluster, as the front and the other replicas call it. It knows nothing of Ray.


_CACHE_EVENTS_KEPT = 1 << 16


class Replica:
    """All that it holds for a front goes when that front's stream of reports ends, or another begins."""

    def __init__(self, model: str, options: dict[str, Any], peer: Callable[[str], ReplicaHandle]) -> None:
        """`options` are a config's wire form. If the model cannot load, the first report says why."""
        self.has_reported = False
        self._peer = peer
        self._failure: str | None = None
        self._connection: str | None = None
        self._legs: ReplicaSession | None = None
        self._outbox: EventBuffer | None = None
        options = options | {"cache_event_capacity": _CACHE_EVENTS_KEPT}
        try:
            self.runtime = Runtime(model, EngineConfig.resolve(**options))
            self._files = describe_files(self.runtime.source, self.runtime.config)
        except FleetwingError as error:
            self._failure = str(error)
        else:
            self._watch = CacheMirror(self.runtime.engine)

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
        self._outbox = outbox = EventBuffer()
        self._legs = legs = ReplicaSession(self.runtime, outbox, self._peer)
        self._connection, state = connection, self._state()
        hello |= {"fingerprint": engine.runner.store.fingerprint, "max_model_len": engine.max_model_len}
        hello |= {
            "settings": engine.runner.settings,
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

    def _connected(self, connection: str) -> ReplicaSession:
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
