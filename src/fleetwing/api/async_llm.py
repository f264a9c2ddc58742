"""`AsyncLLM`: the API for asyncio."""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Iterable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from os import PathLike
from typing import Any, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from fleetwing.api.llm import RequestBatch, submitted
from fleetwing.cache.events import CacheEvent, CacheStats
from fleetwing.config import DEFAULT_MODEL, EngineArgs, EngineConfig
from fleetwing.engine.pins import Pin
from fleetwing.errors import RequestError
from fleetwing.frontend.async_bridge import (
    OutputCollector,
    load_images,
    results_of,
    run_in_thread,
    run_pooling,
)
from fleetwing.frontend.inputs import (
    ChatOptions,
    Conversation,
    MapOptions,
    Params,
    Prompt,
    as_conversations,
    as_stream_params,
    check_timeout,
)
from fleetwing.frontend.pooling import PoolingCall, PoolingRequest, as_texts, rerank_request
from fleetwing.frontend.runtime import Runtime
from fleetwing.params import SamplingParams
from fleetwing.results import Delta, Result

_EVENT_POLL_SECONDS = 0.05


class AsyncPin:
    """A `Pin` for asyncio. Closing one waits for the step under way, so that is done on a worker thread."""

    def __init__(self, pin: Pin) -> None:
        self._pin = pin
        self._loop = asyncio.get_running_loop()
        self._closed: asyncio.Future[None] | None = None

    @property
    def num_tokens(self) -> int:
        """How many tokens it holds now: all of the prefix, or none."""
        return self._pin.num_tokens if self._closed is None else 0

    def close(self) -> Awaitable[None]:
        """Starts to give the blocks back. Await the result to know that they are free."""
        if self._closed is None and not self._pin.num_tokens:  # as in a forked child, which has no workers
            self._closed = self._loop.create_future()
            self._closed.set_result(None)
        if self._closed is None:
            self._closed = self._loop.run_in_executor(None, self._pin.close)
        return asyncio.shield(self._closed)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class AsyncLLM:
    """`LLM` with methods to await. Cancelling a task cancels its requests.

    The constructor blocks while the model loads. After that, rendering, tokenizing and reading images happen
    on worker threads, so a long prompt does not hold up the event loop.
    """

    def __init__(self, model: str | PathLike[str] = DEFAULT_MODEL, **options: Unpack[EngineArgs]) -> None:
        self._loaded = Runtime(model, EngineConfig.resolve(**options))

    async def generate(self, prompts: Prompt | Iterable[Prompt], params: Params = None) -> list[Result]:
        """Continues each string or list of token ids. A bad one gets `Result.error`; the rest finish."""
        return await self._run(await run_in_thread(RequestBatch.from_prompts, self._runtime, prompts, params))

    async def chat(
        self,
        conversations: Conversation | Iterable[Conversation],
        params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Like `generate`, for lists of OpenAI-style messages."""
        chats = [await self._with_images(chat) for chat in as_conversations(conversations)]
        batch = await run_in_thread(RequestBatch.from_chats, self._runtime, chats, params, options)
        return await self._run(batch)

    async def stream(
        self,
        prompt_or_messages: Prompt | Conversation,
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Delta, None]:
        """Yields one reply in pieces. Closing the iterator cancels it."""
        params = as_stream_params(params)
        given = await self._with_images(prompt_or_messages)
        processor = await run_in_thread(partial(self._runtime.prepare_either, given, params, **options))
        outputs = OutputCollector([processor])
        with submitted(self._runtime, [processor]):
            async with aclosing(outputs.deltas()) as batches:
                async for deltas in batches:
                    for _, delta in deltas:
                        yield delta
                        self._loaded.unless_forked()

    async def embed(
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
        return (await self._pool(request)).vectors

    async def rerank(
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
        return (await self._pool(request)).scores

    async def map(
        self,
        rows: Iterable[Mapping[Any, Any]],
        prompt: str,
        params: SamplingParams | None = None,
        **options: Unpack[MapOptions],
    ) -> list[dict[Any, Any]]:
        """A copy of each dict, with the answer to `prompt` added. That names keys in braces."""
        from fleetwing.batch.tables.mapping import map_rows

        return await run_in_thread(partial(map_rows, self._runtime, rows, prompt, params, **options))

    async def pin_prefix(
        self,
        prompt_or_messages: Prompt | Conversation,
        *,
        adapter: str | None = None,
        cache_salt: str | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncPin:
        """Computes a prefix now, and holds it in the cache until the handle is closed."""
        given = await self._with_images(prompt_or_messages)
        prefix = await run_in_thread(partial(self._runtime.renderer.prefix, given, **options))
        pending = self._runtime.pin(prefix, cache_salt, adapter)
        try:
            return AsyncPin(await asyncio.wrap_future(pending))
        except BaseException:  # A cancelled caller never gets the handle to close.
            if not pending.cancel() and pending.exception() is None:
                AsyncPin(pending.result()).close()
            raise

    async def load_adapter(self, name: str, path: str | PathLike[str]) -> None:
        """Reads a LoRA adapter, which requests can then ask for by name."""
        await asyncio.to_thread(self._runtime.adapters.load, name, path)

    async def unload_adapter(self, name: str) -> None:
        """Requests that already use the adapter finish with it."""
        await asyncio.to_thread(self._runtime.adapters.unload, name)

    async def profile(self) -> dict[str, Any]:
        """Token counts, speeds and step times so far."""
        return await asyncio.to_thread(self._runtime.engine.profile)

    async def cache_stats(self) -> CacheStats:
        return await asyncio.to_thread(self._runtime.engine.cache_stats)

    async def cache_events(self, timeout: float | None = 0) -> list[CacheEvent]:
        """The events since the last call. If none, waits up to `timeout` seconds (None: no limit)."""
        now = asyncio.get_running_loop().time
        timeout = check_timeout(timeout)
        deadline = math.inf if timeout is None else now() + timeout
        # A thread left waiting by a cancelled task would take events and drop them, so this polls.
        while not (events := self._runtime.engine.cache_events(0)):
            if now() >= deadline or not self._runtime.records_events:
                break
            await asyncio.sleep(min(_EVENT_POLL_SECONDS, deadline - now()))
        return events

    async def close(self) -> None:
        """Cancels what is running and frees the model. Closing again does nothing."""
        if not self._loaded.is_forked:
            await asyncio.to_thread(self._loaded.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    @property
    def _runtime(self) -> Runtime:
        return self._loaded.unless_forked()

    async def _with_images(self, given: object) -> Any:
        self._runtime.require("generate")
        with suppress(RequestError):  # Preparing the request finds the fault again, and reports it.
            return await load_images(self._runtime.renderer, given)
        return given

    async def _pool(self, request: PoolingRequest) -> PoolingCall:
        call = await run_in_thread(self._runtime.prepare_pooling, request)
        await run_pooling(self._runtime, call)
        return call

    async def _run(self, batch: RequestBatch) -> list[Result]:
        with submitted(self._runtime, batch.processors):
            await results_of(batch.processors)
        return batch.results()
