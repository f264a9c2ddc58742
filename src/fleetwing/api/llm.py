"""`LLM`: the API for ordinary, blocking code."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from queue import Empty, SimpleQueue
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from fleetwing.cache.events import CacheEvent, CacheStats
from fleetwing.config import DEFAULT_MODEL, EngineArgs, EngineConfig
from fleetwing.engine.pins import Pin
from fleetwing.errors import RequestError
from fleetwing.frontend.handle import PoolingHandle
from fleetwing.frontend.inputs import (
    ChatOptions,
    Conversation,
    MapOptions,
    Params,
    Prompt,
    as_conversations,
    as_prompts,
    as_stream_params,
    check_chat_options,
    check_timeout,
    params_for_each,
)
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.pooling import PoolingCall, PoolingRequest, as_texts, rerank_request
from fleetwing.frontend.runtime import Runtime
from fleetwing.params import SamplingParams
from fleetwing.results import Delta, Output, Result

# On Windows, Ctrl-C is noticed only between waits.
_WAIT_SECONDS = 0.5


class LLM:
    """A model from a hub id or a folder, ready to answer.

    Any number of threads may call it at once, and their requests run in the same batches.
    """

    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **options: Unpack[EngineArgs]) -> None:
        self._loaded = Runtime(model, EngineConfig.resolve(**options))

    def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Result]:
        """Continues each string or list of token ids. A bad one gets `Result.error`; the rest finish."""
        return run_batch(self._runtime, RequestBatch.from_prompts(self._runtime, prompts, params))

    def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Like `generate`, for lists of OpenAI-style messages."""
        batch = RequestBatch.from_chats(self._runtime, conversations, params, options)
        return run_batch(self._runtime, batch)

    def stream(
        self,
        prompt_or_messages: Prompt | Conversation,
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Delta, None, None]:
        """Yields one reply in pieces. Work starts at the first `next`; closing the iterator cancels it."""
        params = as_stream_params(params)
        return self._deltas(self._runtime.prepare_either(prompt_or_messages, params, **options))

    def embed(
        self,
        texts: str | Iterable[str],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate: bool = False,
        adapter: str | None = None,
        cache_salt: str | None = None,
    ) -> NDArray[np.float32]:
        """A row for each text, pooled and normalized as the model's files say. A bad text fails the call."""
        request = PoolingRequest(
            texts=as_texts(texts, "texts"),
            dimensions=dimensions,
            prompt_name=prompt_name,
            truncate=truncate,
            adapter=adapter,
            cache_salt=cache_salt,
        )
        return run_pooling(self._runtime, request).vectors

    def rerank(
        self,
        query: str,
        documents: str | Iterable[str],
        *,
        truncate: bool = False,
        adapter: str | None = None,
        cache_salt: str | None = None,
    ) -> NDArray[np.float32]:
        """A score for each document, in their order. A higher one is more relevant to the query."""
        request = rerank_request(query, documents, truncate=truncate, adapter=adapter, cache_salt=cache_salt)
        return run_pooling(self._runtime, request).scores

    def map(
        self,
        rows: Iterable[Mapping[Any, Any]],
        prompt: str,
        params: SamplingParams | None = None,
        **options: Unpack[MapOptions],
    ) -> list[dict[Any, Any]]:
        """A copy of each dict, with the answer to `prompt` added. That names keys in braces."""
        from fleetwing.batch.tables.mapping import map_rows

        return map_rows(self._runtime, rows, prompt, params, **options)

    def pin_prefix(
        self,
        prompt_or_messages: Prompt | Conversation,
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> Pin:
        """Computes a prefix now, and holds it in the cache until the handle is closed."""
        prefix = self._runtime.renderer.prefix(prompt_or_messages, **options)
        pending = self._runtime.pin(prefix, cache_salt, adapter)
        try:
            _wait_for(pending)
            return pending.result()
        except BaseException:  # An interrupted caller never gets the handle to close.
            if not pending.cancel() and pending.exception() is None:
                pending.result().close()
            raise

    def load_adapter(self, name: str, path: str | PathLike[str]) -> None:
        """Reads a LoRA adapter, which requests can then ask for by name."""
        self._runtime.adapters.load(name, path)

    def unload_adapter(self, name: str) -> None:
        """Requests that already use the adapter finish with it."""
        self._runtime.adapters.unload(name)

    def profile(self) -> dict[str, Any]:
        """Token counts, speeds and step times so far."""
        return self._runtime.engine.profile()

    def cache_stats(self) -> CacheStats:
        return self._runtime.engine.cache_stats()

    def cache_events(self, timeout: float | None = 0) -> list[CacheEvent]:
        """The events since the last call. If none, waits up to `timeout` seconds (None: no limit)."""
        return self._runtime.engine.cache_events(check_timeout(timeout))

    def close(self) -> None:
        """Cancels what is running and frees the model. Closing again does nothing."""
        self._loaded.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    @property
    def _runtime(self) -> Runtime:
        return self._loaded.unless_forked()

    def _deltas(self, processor: OutputProcessor) -> Generator[Delta, None, None]:
        deltas: SimpleQueue[Delta] = SimpleQueue()
        processor.on_delta = deltas.put
        with submitted(self._runtime, [processor]):
            while (delta := _take(deltas)).result is None:
                yield delta
                self._loaded.unless_forked()
            yield delta


class RequestBatch:
    """The prepared requests of one `generate` or `chat` call.

    A fault in the call itself is raised. A fault in one prompt becomes that prompt's result.
    """

    def __init__(
        self, prepare: Callable[[Any, SamplingParams], OutputProcessor], prompts: list[Any], params: object
    ) -> None:
        self.entries: list[OutputProcessor | Result] = []
        for prompt, each in zip(prompts, params_for_each(params, len(prompts)), strict=True):
            try:
                self.entries.append(prepare(prompt, each))
            except RequestError as error:
                output = Output(text="", token_ids=[], finish_reason="error")
                self.entries.append(Result(outputs=[output], prompt_token_ids=[], error=str(error)))
        self.processors = [entry for entry in self.entries if isinstance(entry, OutputProcessor)]

    @classmethod
    def from_prompts(cls, runtime: Runtime, prompts: object, params: object) -> Self:
        runtime.require("generate")
        return cls(partial(runtime.prepare, splits_reasoning=True), as_prompts(prompts), params)

    @classmethod
    def from_chats(
        cls, runtime: Runtime, conversations: object, params: object, options: ChatOptions
    ) -> Self:
        runtime.require("generate")
        check_chat_options(options)
        return cls(partial(runtime.prepare_chat, **options), as_conversations(conversations), params)

    def results(self) -> list[Result]:
        """The result of each prompt, in order. Call it once they have all finished."""
        return [entry if isinstance(entry, Result) else entry.future.result() for entry in self.entries]


@contextmanager
def submitted(runtime: Runtime, processors: Sequence[OutputProcessor]) -> Iterator[None]:
    """Submits requests, and cancels those that are unfinished when the block is left."""
    try:
        runtime.submit(processors)
        yield
    finally:
        if not runtime.is_forked:
            runtime.cancel(processors)


def run_batch(runtime: Runtime, batch: RequestBatch) -> list[Result]:
    with submitted(runtime, batch.processors):
        for processor in batch.processors:
            _wait_for(processor.future)
    return batch.results()


def run_pooling(runtime: Runtime, request: PoolingRequest) -> PoolingCall:
    """Keeps the engine a batch ahead, so that it never waits for this thread."""
    call = runtime.prepare_pooling(request)
    running: deque[list[PoolingHandle]] = deque()
    batches = call.batches(runtime.pooling_batch)
    try:
        while (batch := next(batches, None)) or running:
            if batch:
                running.append(batch)
                runtime.submit(batch)
            if not batch or len(running) > 1:
                for handle in reversed(running[0]):  # The last ends last, so this thread wakes once.
                    _wait_for(handle.future)
                call.take(running.popleft())
    finally:
        if not runtime.is_forked:
            runtime.cancel(handle for batch in running for handle in batch)
    return call


def _wait_for(future: Future[Any]) -> None:
    while not future.done() and not wait([future], _WAIT_SECONDS).done:
        pass


def _take(deltas: SimpleQueue[Delta]) -> Delta:
    while True:
        with suppress(Empty):
            return deltas.get(timeout=_WAIT_SECONDS)
