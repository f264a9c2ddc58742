"""The requests of one `generate` or `chat` call."""

from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from os import PathLike
from queue import Empty, SimpleQueue
from typing import Any, Self, Unpack

from fleetwing.cache.events import CacheEvent, CacheStats
from fleetwing.config import DEFAULT_MODEL, EngineArgs, EngineConfig
from fleetwing.engine.pins import Pin
from fleetwing.errors import RequestError
from fleetwing.frontend.inputs import (
    ChatOptions,
    Conversation,
    Params,
    Prompt,
    as_conversations,
    as_prompts,
    check_chat_options,
    check_streamable,
    check_timeout,
    params_for_each,
)
from fleetwing.frontend.output_processor import OutputProcessor, rejected_result
from fleetwing.frontend.runtime import Runtime
from fleetwing.params import SamplingParams
from fleetwing.results import Delta, Result


class RequestBatch:
    """A fault in the call itself is raised. A fault in one prompt becomes that prompt's result."""

    def __init__(
        self, prepare: Callable[[Any, SamplingParams], OutputProcessor], sources: list[Any], params: object
    ) -> None:
        self.entries: list[OutputProcessor | Result] = []
        for source, each in zip(sources, params_for_each(params, len(sources)), strict=True):
            try:
                self.entries.append(prepare(source, each))
            except RequestError as error:
                self.entries.append(rejected_result(error))
        self.processors = [entry for entry in self.entries if isinstance(entry, OutputProcessor)]

    @classmethod
    def from_prompts(cls, runtime: Runtime, prompts: object, params: object) -> Self:
        return cls(partial(runtime.prepare, splits_reasoning=True), as_prompts(prompts), params)

    @classmethod
    def from_chats(
        cls, runtime: Runtime, conversations: object, params: object, options: ChatOptions
    ) -> Self:
        check_chat_options(options)
        return cls(partial(runtime.prepare_chat, **options), as_conversations(conversations), params)

    def results(self) -> list[Result]:
        """In the order of the prompts, once every job has ended."""
        return [
            entry.future.result() if isinstance(entry, OutputProcessor) else entry for entry in self.entries
        ]


# MERGED: `LLM`: the API for ordinary, blocking code.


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
        return run_batch(
            self._runtime, RequestBatch.from_chats(self._runtime, conversations, params, options)
        )

    def stream(
        self,
        prompt_or_messages: Prompt | Conversation,
        params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Delta, None, None]:
        """Yields one reply in pieces. Work starts at the first `next`; closing the iterator cancels it."""
        [params] = params_for_each(params, 1)
        check_streamable(params)
        return self._deltas(self._runtime.prepare_either(prompt_or_messages, params, **options))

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

    def _deltas(self, job: OutputProcessor) -> Generator[Delta, None, None]:
        deltas: SimpleQueue[Delta] = SimpleQueue()
        job.on_delta = deltas.put
        try:
            self._runtime.submit([job])
            while (delta := _take(deltas)).result is None:
                yield delta
                self._loaded.unless_forked()
            yield delta
        finally:
            if not self._loaded.is_forked:
                self._loaded.cancel([job])


def run_batch(runtime: Runtime, batch: RequestBatch) -> list[Result]:
    try:
        runtime.submit(batch.processors)
        for job in batch.processors:
            _wait_for(job.future)
    finally:
        runtime.cancel(batch.processors)
    return batch.results()


def _wait_for(future: Future[Any]) -> None:
    while not wait([future], _WAIT_SECONDS).done:
        pass


def _take(deltas: SimpleQueue[Delta]) -> Delta:
    while True:
        with suppress(Empty):
            return deltas.get(timeout=_WAIT_SECONDS)
