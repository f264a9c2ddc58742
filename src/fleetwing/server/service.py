"""The model as the routes see it: a bounded queue in front of a `Runtime`, used from one event loop."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from typing import Any, TypeVar

from fleetwing.config import EngineConfig
from fleetwing.engine.request import EngineClient
from fleetwing.errors import ConfigError
from fleetwing.frontend.async_bridge import results_of, run_in_thread
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.runtime import BaseRuntime, Runtime
from fleetwing.protocols.common.protocol import GenerationRequest, HttpError
from fleetwing.results import Result
from fleetwing.server.limits import with_bounded_prompts, with_bounded_replies
from fleetwing.server.metrics import ServerMetrics
from fleetwing.server.settings import ServerSettings
from fleetwing.server.transport import BodyReader, RawBody, parse_body, parsing_bytes, queue_full

_WORKERS = 4  # enough that one slow grammar holds up no one, and few enough to leave the kernels their cores
_CACHE_EVENTS_KEPT = 16_384
_PACE_SHARE = 0.95  # of the between-token target, so that timer jitter does not push a gap over it

T = TypeVar("T")


class Service:
    """A served model: its runtime, the places in its queue, and the threads that prepare its requests.

    A body holds one place while it is prepared, and then one for each unfinished prompt, but never more than
    half of them all.
    """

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
        loader = self.runtime.renderer.image_loader
        self.bodies = BodyReader(settings, loader.memory.queued if loader else None)
        self.started = int(time.time())
        self.draining = False
        self._capacity: int = engines * config.max_batch_size + settings.max_queue
        self._share = max(self._capacity // 2, 1)  # the most places that one body takes
        self._preparing = 0
        # A prompt leaves when the engine finishes it, so a slow reader takes no one's place.
        self._open: dict[Future[Result], tuple[OutputProcessor, object]] = {}  # each with its body's mark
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

    def check_results(self, finished: Iterable[OutputProcessor]) -> None:
        """Raises the error of the first prompt that failed or was cancelled."""
        for processor in finished:
            result = processor.future.result()
            if result.error and processor.is_outage:
                raise HttpError(503, result.error, code="cloud_lost")
            if result.error or any(output.finish_reason == "cancelled" for output in result.outputs):
                self.check_health()
                # The engine is well, so the request failed by itself, as one can through its grammar.
                raise HttpError(400, result.error or "The request was cancelled")

    @contextmanager
    def queue_slot(self) -> Iterator[None]:
        """Holds a place in the queue while a body is checked and tokenized."""
        self._check_room(self._preparing)
        self._preparing += 1
        try:
            yield
        finally:
            self._preparing -= 1

    async def off_loop(self, work: Callable[..., T], *args: Any, is_large: bool = False) -> T:
        return await run_in_thread(work, *args, executor=self._large_worker if is_large else self._workers)

    async def parse(self, body: RawBody, check: Callable[[Any], T]) -> T:
        """Parses a body off the loop, and returns what `check` makes of it."""
        loader = self.runtime.renderer.image_loader
        if loader is None or not body.is_large:
            return await self.off_loop(lambda: check(parse_body(body)), is_large=body.is_large)
        # A body of photos takes as much memory as decoding one does, so it waits in the same line.
        from fleetwing.frontend.vision.images import require_memory

        def work(room: int) -> T:
            require_memory("The body", parsing_bytes(body), room)
            return check(parse_body(body))

        return await asyncio.wrap_future(loader.submit(work))

    def prepare(self, request: GenerationRequest) -> tuple[GenerationRequest, list[OutputProcessor]]:
        """Renders, tokenizes and compiles, so call it off the loop."""
        self.check_model(request.model)
        if request.model and request.model != self.name:
            request = request.with_adapter(request.model)
        request = with_bounded_replies(request, self.runtime.engine.max_model_len)
        return request, with_bounded_prompts(request, self._processors(request))

    @asynccontextmanager
    async def running(
        self, processors: list[OutputProcessor], on_end: Callable[[list[Result]], None]
    ) -> AsyncIterator[None]:
        """Submits a body's prompts. However the block is left, all have finished when it returns."""
        # A body holds one place until it is read, so others may since have turned out to need many.
        self._check_room(preparing=0)
        for processor in processors:
            processor.pack()
        self.runtime.submit(processors)
        body = object()
        for processor in processors:
            self._open[processor.future] = processor, body
            processor.future.add_done_callback(self._on_finish)
        try:
            yield
        finally:
            self.runtime.cancel(processors)
            on_end(await results_of(processors))

    def cancel_all(self) -> None:
        self.runtime.cancel(processor for processor, _ in list(self._open.values()))

    def close(self) -> None:
        for workers in (self._workers, self._large_worker):
            workers.shutdown(cancel_futures=True)
        self.runtime.close()

    def _processors(self, request: GenerationRequest) -> Iterator[OutputProcessor]:
        if request.messages:
            yield self.runtime.prepare_chat(request.messages, request.params, **request.chat_options)
        for prompt in request.prompts:
            yield self.runtime.prepare(prompt, request.params)

    def _open_runtime(self, model: str, config: EngineConfig) -> tuple[BaseRuntime[EngineClient], int]:
        """Returns the runtime and the number of its engines, each with a batch of its own."""
        return Runtime(model, replace(config, is_served=True)), 1

    def _check_room(self, preparing: int) -> None:
        self.check_health()
        prompts = Counter(body for _, body in list(self._open.values()))  # The engine's thread removes some.
        if preparing + sum(min(count, self._share) for count in prompts.values()) >= self._capacity:
            raise queue_full()

    def _on_finish(self, future: Future[Result]) -> None:
        self.metrics.add_result(future.result())
        del self._open[future]
