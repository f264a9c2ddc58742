"""The models as the routes see them: one bounded queue in front of them all, used from one event loop.

Every route that uses a model goes the same way:

    with service.ticket() as ticket:                     # a place in the queue
        asked = await ticket.parse(body, check)
        runtime = await ticket.hold(asked.model, "embed")  # the model is loaded until the block ends
        handles = await service.off_loop(prepare, runtime, asked)
        async with ticket.running(handles):
            results = await results_of(handles)
        ticket.check_results(handles)

A body whose prompts go a batch at a time gives each batch to `ticket.submit`.
"""

import asyncio
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from fleetwing.config import EngineConfig
from fleetwing.engine.memory import PROMPT_BYTES
from fleetwing.engine.request import EngineClient
from fleetwing.errors import ConfigError
from fleetwing.frontend.async_bridge import results_of, run_in_thread
from fleetwing.frontend.handle import RequestHandle
from fleetwing.frontend.runtime import BaseRuntime, Runtime
from fleetwing.frontend.tasks import Task
from fleetwing.protocols.common.protocol import HttpError
from fleetwing.protocols.common.store import ResponseStore
from fleetwing.results import Result
from fleetwing.server.loading import ModelLoader
from fleetwing.server.metrics import ModelMetrics, ServerMetrics
from fleetwing.server.models import Catalog, ModelOffer, ServedModel
from fleetwing.server.pool import ModelPool
from fleetwing.server.settings import IDLE_SECONDS, ServerSettings
from fleetwing.server.transport import BodyReader, RawBody, parse_body, parsing_bytes, queue_full

_WORKERS = 4  # enough that one slow grammar holds up no one, and few enough to leave the kernels their cores
_CACHE_EVENTS_KEPT = 16_384
_PACE_SHARE = 0.95  # of the between-token target, so that timer jitter does not push a gap over it
_SHUTTING_DOWN = "The server is shutting down"

T = TypeVar("T")


class Service:
    """A server's models, the places in its queue, and the threads that prepare its requests.

    A body holds one place while it waits for its model and is prepared, and then one for each unfinished
    prompt, but never more than half of them all. One thread calls `start` and then `loader.work`.
    """

    def __init__(self, offers: Sequence[ModelOffer], settings: ServerSettings, *, engines: int = 1) -> None:
        """Checks the settings, and opens no model yet. Each of the `engines` has a batch of its own."""
        if settings.pace and not any(offer.config.tpot_target for offer in offers):
            raise ConfigError("--pace keeps to the between-token target, so it needs tpot_target")
        self.settings = settings
        self.is_lone = is_lone = len(offers) == 1 and not offers[0].is_optional
        idle_seconds = settings.idle_seconds or (math.inf if is_lone else IDLE_SECONDS)
        self.catalog = Catalog(offers, keep_loaded=is_lone and idle_seconds == math.inf)
        for model in self.catalog.models:
            if settings.management and not model.config.cache_event_capacity:
                model.config = replace(model.config, cache_event_capacity=_CACHE_EVENTS_KEPT)
        self.metrics = metrics = ServerMetrics(has_model_label=not is_lone)
        self.loader = ModelLoader(self.catalog, self._open_runtime, metrics, is_lone=is_lone)
        self.pool = ModelPool(
            self.catalog,
            self.loader,
            settings,
            metrics,
            idle_seconds=idle_seconds,
            replaces_engines=not is_lone,
        )
        self.bodies = BodyReader(settings)
        self.store = store = ResponseStore()
        metrics.stored_bytes.set_function(lambda: store.size)
        self.draining = False
        self._is_cut_short = False
        self._started: Future[None] = Future()
        self._started.set_running_or_notify_cancel()  # so that no one who waits for it can cancel it
        self._capacity = engines * max(offer.config.max_batch_size for offer in offers) + settings.max_queue
        self._share = max(self._capacity // 2, 1)  # the most places that one body takes
        self._preparing: set[Ticket] = set()
        # A prompt leaves when the engine finishes it, so a slow reader takes no one's place.
        self._open: dict[Future[Any], tuple[RequestHandle[Any], Ticket]] = {}
        self._replying: dict[Ticket, float] = {}  # with the last time that each was seen in the engine
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="fleetwing-prepare")
        # Large bodies take turns, so that the memory for one is enough, and small ones never wait for them.
        self._large_worker = ThreadPoolExecutor(1, thread_name_prefix="fleetwing-prepare-large")

    def start(self) -> None:
        """Blocks while the models are fetched, and while those that are to be ready at once load."""
        self.loader.start()
        image_bytes = self.loader.budget.body_bytes if self.loader.budget else None
        if (runtime := self.lone_runtime) and runtime.image_loader:
            image_bytes = runtime.image_loader.memory.queued
        self.bodies.set_limits(image_bytes)
        for model in self.catalog.models:
            self.metrics.of(model.name).waiting.set_function(partial(self.pool.waiting_for, model))
        self._started.set_result(None)

    @property
    def has_started(self) -> bool:
        return self._started.done() and not self._started.exception()

    @property
    def lone_runtime(self) -> BaseRuntime[EngineClient] | None:
        """The runtime of a server's only model, while that is loaded."""
        return self.catalog.models[0].runtime if self.is_lone else None

    @property
    def failure(self) -> str | None:
        """Why the server can answer no more. Among several models, an engine that fails is replaced."""
        return self.catalog.models[0].failure if self.is_lone else None

    async def until_started(self) -> None:
        """Await it before reading the catalog."""
        if not self._started.done():
            await asyncio.wrap_future(self._started)
        self._started.result()

    def check_health(self) -> None:
        if failure := self.failure:
            raise HttpError(503, failure, code="engine_stopped")
        if self.draining:
            raise _shutting_down()

    @contextmanager
    def ticket(self, *, is_queued: bool = True) -> Iterator["Ticket"]:
        """Takes a place in the queue, or raises 429. The block's end frees it, and any model that it held."""
        self.check_health()
        ticket = Ticket(self)
        if is_queued:  # The operator's own calls go one at a time, and need no place.
            self._check_room(len(self._preparing))
            self._preparing.add(ticket)
        try:
            yield ticket
        finally:
            self._preparing.discard(ticket)
            self._replying.pop(ticket, None)
            ticket.release()

    async def off_loop(self, work: Callable[..., T], *args: Any, is_large: bool = False) -> T:
        return await run_in_thread(work, *args, executor=self._large_worker if is_large else self._workers)

    def tick(self) -> None:
        """Call it on the loop several times a second."""
        if not self.has_started:
            return
        now = self.pool.clock()
        in_engine = {ticket for _, ticket in list(self._open.values())}
        for ticket, seen in list(self._replying.items()):
            if ticket in in_engine:
                self._replying[ticket] = now
            elif now - seen > self.settings.stall_seconds and self.pool.is_victim(ticket.model):
                ticket.release()  # A slow reader of a whole reply needs no engine, and must starve no one.
        self.pool.advance()

    def cancel_all(self) -> None:
        """Ends every open request with an error. Call it on the loop if any may be waiting for a model."""
        self._is_cut_short = True
        if not self._started.done():
            self._started.set_exception(_shutting_down())
        self.pool.turn_away_all(_SHUTTING_DOWN)
        for handle, ticket in list(self._open.values()):
            ticket.runtime.cancel([handle])

    def close(self) -> None:
        for workers in (self._workers, self._large_worker):
            workers.shutdown(cancel_futures=True)
        with ExitStack() as stack:
            for model in self.catalog.models:
                if model.runtime:
                    stack.callback(model.runtime.close)

    def _open_runtime(self, model: str, config: EngineConfig) -> BaseRuntime[EngineClient]:
        return Runtime(model, replace(config, is_served=True))

    def _check_room(self, preparing: int) -> None:
        prompts = Counter(ticket for _, ticket in list(self._open.values()))  # Engines' threads remove some.
        if preparing + sum(min(count, self._share) for count in prompts.values()) >= self._capacity:
            raise queue_full()

    def _on_finish(self, future: Future[Any]) -> None:
        handle, ticket = self._open[future]
        ticket.metrics.add_result(len(handle.request.prompt), future.result())
        del self._open[future]


class Ticket:
    """One body's way through the server: its place in the queue, its hold on a model, and its prompts."""

    # `hold` sets these.
    model: ServedModel
    runtime: BaseRuntime[EngineClient]
    metrics: ModelMetrics
    adapter: str | None  # if the name was an adapter's

    def __init__(self, service: Service) -> None:
        self._service = service

    @property
    def pace(self) -> float | None:
        """The least seconds between the tokens of a stream."""
        target = self.model.config.tpot_target
        return _PACE_SHARE * target if target and self._service.settings.pace else None

    async def parse(self, body: RawBody, check: Callable[[Any], T]) -> T:
        """Parses a body off the loop, and returns what `check` makes of it."""
        service = self._service
        await service.until_started()
        service.bodies.check_size(len(body.data))  # It may have come before the limit was known.
        if not (body.is_large and service.bodies.takes_images):
            return await service.off_loop(lambda: check(parse_body(body)), is_large=body.is_large)
        from fleetwing.frontend.vision.images import require_memory

        def work(room: int) -> T:
            require_memory("The body", parsing_bytes(body), room)
            return check(parse_body(body))

        # A body of photos takes as much memory as decoding one does, so it waits in the same line.
        if (runtime := service.lone_runtime) and runtime.image_loader:
            return await asyncio.wrap_future(runtime.image_loader.submit(work))
        return await service.off_loop(work, PROMPT_BYTES + service.bodies.room, is_large=True)

    async def hold(
        self, name: str | None, task: Task | None, keep_alive: float | None = None
    ) -> BaseRuntime[EngineClient]:
        """Waits until the model or adapter of this name is loaded. With no name, the first for the task."""
        service = self._service
        await service.until_started()
        self._check_not_cut_short()
        self.model, self.adapter = service.catalog.find(name, task)
        try:
            await service.pool.hold(self.model, self)
        except HttpError:
            self._check_not_cut_short()
            raise
        self.model.require(task)  # Its files may have been unreadable before.
        assert self.model.runtime
        if keep_alive is not None:
            self.model.keep_alive = keep_alive
        self.runtime, self.metrics = self.model.runtime, service.metrics.of(self.model.name)
        return self.runtime

    def release(self) -> None:
        if hasattr(self, "model"):
            self._service.pool.release(self.model, self)

    def submit(self, handles: Sequence[RequestHandle[Any]]) -> None:
        """Gives the engine some of the body's prompts. Only the first of them can be refused a place."""
        service = self._service
        self._check_engine()
        if self in service._preparing:
            service._preparing.remove(self)
            # A body holds one place until it is read, so others may since have turned out to need many.
            service._check_room(preparing=0)
        self.runtime.submit(handles)
        service._replying[self] = service.pool.clock()
        for handle in handles:
            service._open[handle.future] = handle, self
            handle.future.add_done_callback(service._on_finish)

    @asynccontextmanager
    async def running(
        self, handles: Sequence[RequestHandle[T]], on_end: Callable[[list[T]], None] | None = None
    ) -> AsyncIterator[None]:
        """Submits the body's prompts. However the block is left, all have finished when it returns."""
        self.submit(handles)
        try:
            yield
        finally:
            self.runtime.cancel(handles)
            results = await results_of(handles)
            if on_end:
                on_end(results)

    def check_results(self, finished: Iterable[RequestHandle[Any]]) -> None:
        """Raises the error of the first prompt that failed or was cancelled."""
        for handle in finished:
            result = handle.future.result()
            if result.error and handle.is_outage:
                raise HttpError(503, result.error, code="cloud_lost")
            if isinstance(result, Result):
                is_cancelled = any(output.finish_reason == "cancelled" for output in result.outputs)
            else:
                is_cancelled = result.pooled is None
            if result.error or is_cancelled:
                self._check_engine()
                # The engine is well, so the request failed by itself, as one can through its grammar.
                raise HttpError(400, result.error or "The request was cancelled")

    def _check_engine(self) -> None:
        if failure := self.runtime.engine.status().failure:
            raise HttpError(503, failure, code="engine_stopped")
        self._check_not_cut_short()

    def _check_not_cut_short(self) -> None:
        if self._service._is_cut_short:
            raise _shutting_down()


def _shutting_down() -> HttpError:
    return HttpError(503, _SHUTTING_DOWN, code="shutting_down")
