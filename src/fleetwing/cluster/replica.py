"""One engine of a fleet, as the driver and the other replicas call it. It knows nothing of Ray.

A `Replica` outlives connections. All that it holds for the driver (attempts, pins and adapters) is in a
`ReplicaSession`, which ends with the driver's stream of reports. So after any break both sides start afresh.
"""

import asyncio
import json
import logging
import os
import platform
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakValueDictionary

from fleetwing import __version__, system
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cache.tiers.transfer import KVTransfer, KVTransferRefused
from fleetwing.cluster.events import UNHURRIED, CacheMirror, EventBuffer, EventRelay
from fleetwing.cluster.messages import (
    VERSION,
    FileMismatchError,
    Json,
    ReplicaHandle,
    ReplicaSpec,
    StartAttempt,
    digest_model_files,
    dumps,
    unpack_images,
    unpack_params,
    unpack_pooling,
)
from fleetwing.config import EngineConfig
from fleetwing.engine.pins import Pin
from fleetwing.engine.request import AdapterHandle, EngineRequest
from fleetwing.errors import EngineError, FleetwingError, RequestError
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.runtime import ReplicaRuntime, Runtime
from fleetwing.ir.cache_spec import RecurrentSpec
from fleetwing.models import fetch_model
from fleetwing.sources.adapters import Adapter

logger = logging.getLogger("fleetwing")

PIN_SECONDS = 60.0
_PULL_SECONDS = 120.0
_PULLS = 2  # Transfers that may wait for room in the cache. The rest stay pinned where they are.
_STATES_OF_A_PIN = 2  # after its prompt, and before the last token
_CACHE_EVENT_CAPACITY = 1 << 16

Peers = Callable[[str], ReplicaHandle]  # by name


class Replica:
    """An engine that takes commands and streams reports. If it cannot start, its first report says why."""

    def __init__(self, spec: ReplicaSpec, peers: Peers) -> None:
        self.has_reported = False
        self._peers = peers
        self.load_failure: str | None = None
        self._session: ReplicaSession | None = None
        try:
            self.runtime = _load(spec)
        except (FleetwingError, MemoryError) as error:
            self.load_failure = _on_this_node(error)
        else:
            self._mirror = CacheMirror(self.runtime.engine)

    @property
    def failure(self) -> str | None:
        return self.load_failure or self.runtime.engine.status().failure

    async def reports(self, session_id: str, with_cache_events: bool) -> AsyncGenerator[str, None]:
        """Opens a session, which replaces any earlier one and lasts as long as this stream."""
        self.has_reported = True
        if self.failure:
            yield dumps({"failure": self.failure, "load_failure": self.load_failure})
            return
        if self._session:
            self._session.close()
        self._session = session = ReplicaSession(session_id, self.runtime, self._peers)
        engine, counters = self.runtime.engine, self._counters()
        hello = {
            "fingerprint": engine.runner.store.fingerprint,
            "settings": engine.runner.settings,
            "max_model_len": engine.max_model_len,
            "image_bytes": engine.image_bytes,
            "process": os.getpid(),
            "needs_snapshots": self._mirror.needs_snapshots,
            "stored": [*self._mirror.hashes],
        }
        try:
            yield dumps(hello | counters)
            while True:
                events = await session.events.take()
                # The errors of a failed engine are not for clients: the driver resumes their requests.
                if self.failure or self._session is not session:
                    raise EngineError(self.failure or "Another connection has taken over")
                for event in events:
                    if event[1] == "finish":
                        session.on_finished(event[0])
                before, counters = counters, self._counters()
                changes = self._mirror.changes(with_cache_events)
                if events or changes or counters != before:
                    yield dumps({"events": events} | changes | counters)
        finally:
            if self._session is session:
                session.close()
                self._session = None

    async def execute(self, session_id: str, commands: str) -> None:
        session = self._current(session_id)
        for kind, argument in json.loads(commands):
            if kind == "start":
                session.start(argument)
            elif kind == "cancel":
                session.cancel(argument)
            elif handle := session.adapters.pop(argument, None):
                self.runtime.engine.unload_adapter(handle)

    async def load_adapter(self, session_id: str, slot: int, adapter: Adapter) -> str | None:
        """Returns the reason if it is refused."""
        session, engine = self._current(session_id), self.runtime.engine
        try:
            handle = await asyncio.to_thread(engine.load_adapter, adapter)
        except (FleetwingError, MemoryError) as error:
            return str(error) or "out of memory"
        session.adapters[slot] = handle
        if session is not self._session:
            engine.unload_adapter(handle)
        return None

    async def export(self, attempt: int, fingerprint: str, skip: int) -> Json | str:
        """For a decode replica: see `ReplicaSession.export`."""
        session = self._session
        return await session.export(attempt, fingerprint, skip) if session else "its replica has restarted"

    async def profile(self) -> Json:
        return {"counts": self.runtime.engine.current_profile().counts(), "peak_memory": system.peak_memory()}

    def warn(self, message: str) -> None:
        """Sends a line to the driver's log. Safe on any thread."""
        if session := self._session:
            session.events.add([(None, "warning", message)])

    def close(self) -> None:
        if not self.load_failure:
            self.runtime.close()

    def _current(self, session_id: str) -> "ReplicaSession":
        if self._session is None or self._session.id != session_id:
            raise EngineError("The replica has restarted")
        return self._session

    def _counters(self) -> Json:
        status = self.runtime.engine.status()
        return {
            "status": vars(status) | {"batch_sizes": list(status.batch_sizes.items())},
            "cache": vars(self.runtime.engine.cache_stats()),
            "outage": self.runtime.outage(),
        }


def _load(spec: ReplicaSpec) -> Runtime:
    """Loads the model, unless this node's release or files differ from the driver's."""
    if spec["version"] != (VERSION, __version__):
        raise FleetwingError(f"this is Fleetwing {spec['version'][1]}, but a node has {__version__}")
    config = EngineConfig.resolve(**spec["config"] | {"cache_event_capacity": _CACHE_EVENT_CAPACITY})
    for name, digest in digest_model_files(fetch_model(spec["model"], config.revision), config).items():
        if digest != spec["files"][name]:
            raise FileMismatchError(f"the {name}")
    return ReplicaRuntime(spec["model"], config)


def _on_this_node(error: BaseException) -> str:
    return f"{str(error) or 'out of memory'} (in a replica on {platform.node()})"


@dataclass
class _Attempt:
    """An attempt that is starting, running, or holding its prompt for a decode replica."""

    starting: asyncio.Task[None]
    call: str
    request_id: int | None = None  # the engine's
    pinned_tokens: int = 0
    expiry: asyncio.TimerHandle | None = None


class ReplicaSession:
    """The attempts, pins and adapters of one connection to the driver. Only its event loop calls it."""

    def __init__(self, id: str, runtime: Runtime, peers: Peers) -> None:
        self.id = id
        self.events = EventBuffer()
        self.adapters: dict[int, AdapterHandle] = {}
        self._runtime = runtime
        self._engine = engine = runtime.engine
        self._peers = peers
        self._attempts: dict[int, _Attempt] = {}
        self._prefix_pins: dict[object, Pin] = {}
        # A call's attempts start one by one, so it has one place in each queue: for threads, pins and pulls.
        self._turns: WeakValueDictionary[tuple[str, bool], asyncio.Lock] = WeakValueDictionary()
        self._pulls = asyncio.Semaphore(_PULLS)
        paged = [group.blocks for group in engine.groups if not isinstance(group.spec, RecurrentSpec)]
        self._states = sum(group.blocks for group in engine.groups) - sum(paged)
        self._pin_room = sum(paged) * BLOCK_TOKENS // len(paged)
        self._pin_queue = asyncio.Lock()
        self._unpinned = asyncio.Event()

    def start(self, command: StartAttempt) -> None:
        starting = asyncio.create_task(self._start(command))
        self._attempts[command["attempt"]] = _Attempt(starting, command["call"])

    def cancel(self, id: int) -> None:
        if attempt := self._forget(id):
            attempt.starting.cancel()
            if attempt.request_id is not None:
                self._engine.cancel(attempt.request_id)

    def on_finished(self, id: int) -> None:
        attempt = self._attempts.get(id)
        if attempt and attempt.pinned_tokens:
            attempt.expiry = asyncio.get_running_loop().call_later(PIN_SECONDS, self.cancel, id)
        else:
            self._forget(id)

    async def export(self, id: int, fingerprint: str, skip: int) -> Json | str:
        """Unpins a prefill attempt's blocks, and returns all but the first `skip`, or else why it cannot."""
        request_id = attempt.request_id if (attempt := self._attempts.get(id)) else None
        try:
            if fingerprint != self._engine.runner.store.fingerprint:
                return "the replicas have different weights, formats or kernels"
            if request_id is not None and (
                transfer := await asyncio.to_thread(self._engine.export, request_id, skip)
            ):
                return {name: getattr(transfer, name) for name in ("fingerprint", "name", "indices", "data")}
            return "its blocks were pinned no longer"
        finally:
            self.cancel(id)

    def close(self) -> None:
        for id in list(self._attempts):
            self.cancel(id)
        for pin in self._prefix_pins.values():
            pin.close()
        for handle in self.adapters.values():
            self._engine.unload_adapter(handle)

    def _forget(self, id: int) -> _Attempt | None:
        attempt = self._attempts.pop(id, None)
        if attempt and attempt.expiry:
            attempt.expiry.cancel()
        self._unpinned.set()
        return attempt

    async def _start(self, command: StartAttempt) -> None:
        id = command["attempt"]
        try:
            turn = self._turns.setdefault((command["call"], command["is_prefill"]), asyncio.Lock())
            async with turn:
                inputs, processor = json.loads(command["inputs"]), None
                if inputs["kind"] == "pooling":  # Without a wait, so that a call's texts share steps.
                    request = unpack_pooling(inputs["fields"], command["prompt"])
                else:
                    processor = await asyncio.to_thread(self._prepare, inputs, command["prompt"])
                    request = processor.request
                request = self._settled(request, command)
                submit = partial(self._submit, command, processor)
                if command["pinned_prefix"]:
                    await self._pin_prefix(request, command["pinned_prefix"])
                if command["is_prefill"]:
                    # The first token takes a slot too, and each of several choices a copy of the last block.
                    copies = request.choices if request.choices > 1 else 0
                    tokens = len(request.prompt) + 1 + copies * BLOCK_TOKENS
                    await self._wait_to_pin(self._attempts[id], tokens)
                    # A beam search gives no token until it is over.
                    submit(replace(request, max_tokens=0 if request.beam_width else 1))
                elif source := command["pull_from"]:
                    async with self._pulls:
                        await self._take_over(id, source, command["cached_blocks"], request, submit)
                else:
                    submit(request)
        except Exception as error:
            if not isinstance(error, FleetwingError):
                logger.exception("A request could not be started")
            is_node_fault = isinstance(error, FileMismatchError)
            cause = _on_this_node(error) if is_node_fault else str(error)
            self.events.add([(id, "refused", cause, is_node_fault)])
            self._forget(id)

    def _prepare(self, inputs: Json, prompt: list[int]) -> OutputProcessor:
        """Prepares a request again from its inputs."""
        source, params, options = inputs["source"], unpack_params(inputs["params"]), inputs["options"]
        if inputs["kind"] == "prompt":
            processor = self._runtime.prepare(source, params, **options)
        elif inputs["kind"] == "chat":
            processor = self._runtime.prepare_chat(unpack_images(source), params, **options)
        elif inputs["kind"] == "row":
            processor = self._runtime.prepare_row(unpack_images(source), params, **options)
        else:
            processor = self._runtime.prepare_untemplated(unpack_images(source), params)
        # A template may show the time, and then the driver's prompt is the one that counts.
        if processor.request.media and len(processor.request.prompt) != len(prompt):
            raise RequestError("The chat template gave a replica another prompt than it gave the server")
        return processor

    def _settled(self, request: EngineRequest, command: StartAttempt) -> EngineRequest:
        """The request, with what the driver has settled."""
        if (slot := command["adapter"]) is not None and slot not in self.adapters:
            raise RequestError("The request's adapter could not be loaded on its replica")
        return replace(
            request,
            prompt=command["prompt"],
            boundaries=command["boundaries"],
            call=command["call"],
            seed=command["seed"],
            given=command["given"],
            prompt_logprobs=command["prompt_logprobs"],
            adapter=None if slot is None else self.adapters[slot],
        )

    def _submit(
        self, command: StartAttempt, processor: OutputProcessor | None, request: EngineRequest
    ) -> None:
        relay = EventRelay(command["attempt"], request, processor, self.events, command["streams"])
        [request_id] = self._engine.submit([(request, relay)], pinning=command["is_prefill"])
        self._attempts[command["attempt"]].request_id = request_id

    async def _pin_prefix(self, request: EngineRequest, length: int) -> None:
        """Computes and pins the start of a prompt, the first time that the session meets it."""
        tokens, media = request.prompt[:length], tuple(span for span in request.media if span.end <= length)
        key = tuple(tokens), tuple(span.digest for span in media), request.cache_salt, request.adapter
        if key not in self._prefix_pins:
            pinning = self._engine.pin(tokens, request.cache_salt, request.adapter, media=media)
            self._prefix_pins[key] = await asyncio.wrap_future(pinning)

    async def _wait_to_pin(self, attempt: _Attempt, tokens: int) -> None:
        """Waits for room to pin a prompt, so that slow decode replicas cost no earlier prompt its pin.

        One call may fill half of the room. A single prompt may be longer, and then counts as that half.
        However short it is, it counts for no less than its share of the recurrent states.
        """
        tokens += -tokens % BLOCK_TOKENS
        if self._states:
            tokens = max(tokens, self._pin_room // max(self._states // _STATES_OF_A_PIN, 1))
        share = self._pin_room // 2
        while (own := self._pinned_by_call()[attempt.call]) and own + tokens > share:
            await self._next_unpinning()
        async with self._pin_queue:
            while (taken := sum(min(each, share) for each in self._pinned_by_call().values())) and (
                taken + tokens > self._pin_room
            ):
                await self._next_unpinning()
            attempt.pinned_tokens = tokens

    def _pinned_by_call(self) -> Counter[str]:
        tokens: Counter[str] = Counter()
        for attempt in self._attempts.values():
            tokens[attempt.call] += attempt.pinned_tokens
        return tokens

    async def _next_unpinning(self) -> None:
        self._unpinned.clear()
        await self._unpinned.wait()

    async def _take_over(
        self,
        id: int,
        source: tuple[str, int],
        skip: int,
        request: EngineRequest,
        submit: Callable[[EngineRequest], None],
    ) -> None:
        """Submits a request with its prompt's blocks from a prefill replica, or without if that fails."""
        try:
            transfer = await self._pull(*source, skip)
            if self._states and len(request.prompt) > 1 and not transfer.indices[-1]:
                raise KVTransferRefused("its prefill replica had no recurrent state to spare for a snapshot")
            size = sum(data.nbytes for data in transfer.data)
            submit(replace(request, kv_transfer=transfer))
        except KVTransferRefused as refusal:
            self.events.add([(id, "recomputed", str(refusal))])
            submit(request)
        else:
            self.events.add([(id, "pulled", size)], UNHURRIED)
            await asyncio.to_thread(transfer.spent.wait)

    async def _pull(self, name: str, attempt: int, skip: int) -> KVTransfer:
        try:
            async with asyncio.timeout(_PULL_SECONDS):
                reply = await self._peers(name).call(
                    "export", attempt, self._engine.runner.store.fingerprint, skip
                )
        except Exception as error:
            raise KVTransferRefused(f"the pull from {name} failed: {type(error).__name__}") from error
        if isinstance(reply, str):
            raise KVTransferRefused(reply)
        return KVTransfer(**reply)
