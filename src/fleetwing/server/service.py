"""The model as the routes see it: a bounded queue in front of a `Runtime`, used from one event loop."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

from fleetwing.config import EngineConfig
from fleetwing.engine.request import EngineClient
from fleetwing.errors import ConfigError
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.renderer import cancellable
from fleetwing.frontend.runtime import BaseRuntime, Runtime
from fleetwing.protocols.common.protocol import GenerationRequest
from fleetwing.results import Result
from fleetwing.server.errors import HttpError, queue_full
from fleetwing.server.feed import OutputCollector, Waker
from fleetwing.server.limits import with_bounded_prompts, with_bounded_replies
from fleetwing.server.metrics import ServerMetrics
from fleetwing.server.settings import ServerSettings
from fleetwing.server.transport import BodyReader, RawBody, parse_body, parsing_bytes

_WORKERS = 4  # enough that one slow grammar holds up no one, and few enough to leave the kernels their cores
_CACHE_EVENTS_KEPT = 16_384
_PACE_SHARE = 0.95  # of the between-token target, so that timer jitter does not push a gap over it

T = TypeVar("T")


class Service:
    def __init__(self, model: str, settings: ServerSettings, config: EngineConfig) -> None:
        """Blocks while the model loads."""
        if settings.management and not config.cache_event_capacity:
            config = replace(config, cache_event_capacity=_CACHE_EVENTS_KEPT)
        if settings.pace and config.tpot_target is None:
            raise ConfigError("--pace keeps to the between-token target, so it needs tpot_target")
        self.settings = settings
        self.name = settings.served_name or model
        if self.name in (config.adapters or ()):
            raise ConfigError(f"An adapter has the model's own name, {self.name!r}; give it another")
        self.pace = _PACE_SHARE * config.tpot_target if settings.pace and config.tpot_target else None
        self.runtime, engines = self._open_runtime(model, config)
        self.metrics = ServerMetrics(self.runtime.engine)
        reader = self.runtime.renderer.reader
        self.bodies = BodyReader(settings, reader.memory.queued if reader else None)
        self.started = int(time.time())
        self.draining = False
        self._capacity: int = engines * config.max_batch_size + settings.max_queue
        self._share = max(self._capacity // 2, 1)  # the most places that one body takes
        self._preparing = 0
        # A job leaves when the engine ends it, so a client that is slow to read it takes no one's place.
        self._open: dict[Future[Result], OutputProcessor] = {}
        self._large: dict[
            OutputCollector, list[OutputProcessor]
        ] = {}  # the bodies that have more prompts than they take places
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="fleetwing-prepare")
        # Large bodies take turns, so that the memory for one is enough, and small ones never wait for them.
        self._large_worker = ThreadPoolExecutor(1, thread_name_prefix="fleetwing-prepare-large")

    @property
    def model_names(self) -> list[str]:
        return [self.name, *self.runtime.adapters.names()]

    def check_model(self, name: str | None) -> None:
        if name and name not in self.model_names:
            message = f"The model {name[:200]!r} is not served here; use {' or '.join(self.model_names)}"
            raise HttpError(404, message, code="model_not_found", param="model")

    def check_health(self) -> None:
        if failure := self.runtime.engine.status().failure:
            raise HttpError(503, failure, code="engine_stopped")
        if self.draining:
            raise HttpError(503, "The server is shutting down", code="shutting_down")

    def check_result(self, job: OutputProcessor, result: Result) -> None:
        if result.error and job.is_outage:
            raise HttpError(503, result.error, code="cloud_lost")
        if result.error or any(output.finish_reason == "cancelled" for output in result.outputs):
            self.check_health()
            # The engine is well, so the request failed by itself, as one can through its grammar.
            raise HttpError(400, result.error or "The request was cancelled")

    @contextmanager
    def place(self) -> Iterator[None]:
        """Holds a place in the queue while a body is checked and tokenized."""
        self._check_room(taken=self._preparing + len(self._open))
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    async def off_loop(self, work: Callable[..., T], *args: Any, is_large: bool = False) -> T:
        workers = self._large_worker if is_large else self._workers
        with cancellable():
            return await asyncio.wrap_future(workers.submit(copy_context().run, work, *args))

    async def parse(self, body: RawBody, check: Callable[[Any], T]) -> T:
        """What `check` makes of the JSON. A body of photos takes as much memory as decoding one does."""
        reader = self.runtime.renderer.reader
        if reader is None or not body.is_large:
            return await self.off_loop(lambda: check(parse_body(body)), is_large=body.is_large)
        from fleetwing.frontend.vision.images import require_memory

        def work(room: int) -> T:
            require_memory("The body", parsing_bytes(body), room)
            return check(parse_body(body))

        return await asyncio.wrap_future(reader.submit(work))

    async def read_pictures(self, query: GenerationRequest) -> GenerationRequest:
        """Before `prepare`, so that none of its few threads waits for a picture."""
        return replace(query, messages=await self.runtime.renderer.with_pictures(query.messages))

    def prepare(self, query: GenerationRequest) -> tuple[GenerationRequest, list[OutputProcessor]]:
        """Renders, tokenizes and compiles, so call it off the loop."""
        self.check_model(query.model)
        if query.model and query.model != self.name:
            query = query.with_adapter(query.model)
        query = with_bounded_replies(query, self.runtime.engine.max_model_len)
        return query, with_bounded_prompts(query, self._jobs(query))

    @asynccontextmanager
    async def running(
        self, processors: list[OutputProcessor], *, stream: bool, on_end: Callable[[list[Result]], None]
    ) -> AsyncIterator[OutputCollector]:
        """Submits the jobs. However the block is left, they have all ended by the time it returns."""
        # A body holds one place until it is read, so others may since have turned out to need many.
        self._check_room(taken=len(self._open))
        feed = OutputCollector(processors, self._waker)
        if stream:
            feed.record_deltas(self.metrics.between_tokens.observe)
        for job in processors:
            job.pack()
        self.runtime.submit(processors)
        for job in processors:
            self._open[job.future] = job
            job.future.add_done_callback(self._on_job_end)
        if len(processors) > self._share:
            self._large[feed] = processors
        try:
            yield feed
        finally:
            self.runtime.cancel(processors)
            on_end(await feed.results())
            self._large.pop(feed, None)  # Until now its jobs were open, and would have filled the queue.
            feed.close()

    def cancel_all(self) -> None:
        self.runtime.cancel(list(self._open.values()))

    def close(self) -> None:
        for workers in (self._workers, self._large_worker):
            workers.shutdown(cancel_futures=True)
        self.runtime.close()

    def _jobs(self, query: GenerationRequest) -> Iterator[OutputProcessor]:
        if query.messages:
            yield self.runtime.prepare_chat(query.messages, query.params, **query.chat_options)
        for prompt in query.prompts:
            yield self.runtime.prepare(prompt, query.params)

    def _open_runtime(self, model: str, config: EngineConfig) -> tuple[BaseRuntime[EngineClient], int]:
        """Also gives how many engines it has, each with a batch of its own."""
        return Runtime(model, replace(config, is_served=True)), 1

    @cached_property
    def _waker(self) -> Waker:
        return Waker()

    def _check_room(self, taken: int) -> None:
        self.check_health()
        for processors in self._large.values():
            taken -= max(sum(job.future in self._open for job in processors) - self._share, 0)
        if taken >= self._capacity:
            raise queue_full()

    def _on_job_end(self, future: Future[Result]) -> None:
        self.metrics.add_result(future.result())
        del self._open[future]
