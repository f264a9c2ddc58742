"""A replica's share of the requests: it prepares them, and pulls or pins their prompts' blocks."""

import asyncio
import json
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from fleetwing.backends.base import BLOCK_TOKENS
from fleetwing.cache.shipment import Shipment, ShipmentRefused
from fleetwing.cluster.serving.messages import Link, pack_shipment
from fleetwing.cluster.serving.outbox import UNHURRIED, Outbox, Relay
from fleetwing.cluster.wire import Json, unpack_params
from fleetwing.engine.request import AdapterHandle, TokenRequest
from fleetwing.errors import FleetwingError, RequestError
from fleetwing.frontend.job import Job
from fleetwing.frontend.runtime import Runtime
from fleetwing.frontend.text.messages import image_parts, with_images

logger = logging.getLogger("fleetwing")

PIN_SECONDS = 60.0
_PULL_SECONDS = 120.0
_PULLS = 2  # Shipments that may wait for room in the cache. The rest stay pinned where they are.


@dataclass
class _Leg:
    starting: asyncio.Task[None]
    call: str
    id: int | None = None  # the engine's
    pinned_tokens: int = 0
    expiry: asyncio.TimerHandle | None = None


class Legs:
    """Those of one connection to the front. Only its event loop calls this."""

    def __init__(self, runtime: Runtime, outbox: Outbox, peer: Callable[[str], Link]) -> None:
        self.adapters: dict[int, AdapterHandle] = {}
        self._runtime = runtime
        self._engine = engine = runtime.engine
        self._outbox = outbox
        self._peer = peer
        self._open: dict[int, _Leg] = {}
        # A call's legs start one by one, so that it has one place in each queue: for threads, pins and pulls.
        self._turns: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()
        self._pulls = asyncio.Semaphore(_PULLS)
        self._pin_room = engine.cache_stats().total_blocks * BLOCK_TOKENS // len(engine.backend.kv_groups)
        self._pin_queue = asyncio.Lock()
        self._unpinned = asyncio.Event()

    def start(self, order: Json) -> None:
        self._open[order["leg"]] = _Leg(asyncio.create_task(self._start(order)), order["call"])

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
            if fingerprint != self._engine.backend.fingerprint:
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

    def _forget(self, number: int) -> _Leg | None:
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

    def _prepare(self, order: Json) -> tuple[Job, TokenRequest]:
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

    def _submit(self, order: Json, job: Job, request: TokenRequest) -> None:
        relay = Relay(order["leg"], request, job, self._outbox, order["streams"])
        [self._open[order["leg"]].id] = self._engine.submit([(request, relay)], pinning=order["prefills"])

    async def _wait_to_pin(self, leg: _Leg, tokens: int) -> None:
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
        self, order: Json, request: TokenRequest, submit: Callable[[TokenRequest], None]
    ) -> None:
        try:
            shipment = await self._pull(order["source"])
            size = sum(data.nbytes for data in shipment.data)
            submit(replace(request, shipment=shipment))
        except ShipmentRefused as refusal:
            self._outbox.add([(order["leg"], "recomputed", str(refusal))])
            submit(request)
        else:
            self._outbox.add([(order["leg"], "pulled", size)], UNHURRIED)
            await asyncio.to_thread(shipment.spent.wait)

    async def _pull(self, source: Json) -> Shipment:
        arguments = source["leg"], self._engine.backend.fingerprint, source["skip"]
        try:
            async with asyncio.timeout(_PULL_SECONDS):
                answer = await self._peer(source["replica"]).call("export", *arguments)
        except Exception as error:
            raise ShipmentRefused(
                f"the pull from {source['replica']} failed: {type(error).__name__}"
            ) from error
        if isinstance(answer, str):
            raise ShipmentRefused(answer)
        return Shipment(**answer)


def _with_pictures(messages: list[Json]) -> Any:
    """The front sends each image as the fields of its `Picture`."""
    found: list[Any] = [part.source for part in image_parts(messages)]
    if not found:
        return messages
    from fleetwing.vision.pictures import Picture

    return with_images(
        messages, [Picture(**each | {"digest": bytes.fromhex(each["digest"])}) for each in found]
    )
