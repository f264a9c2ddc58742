"""Feeds a file's items to a loaded model, and hands back each result as it ends.

Only a window of the items is tokenized and in the engine at a time, and each one that ends is replaced at
once. So batches stay full, and the engine's memory does not depend on the size of the file.
"""

import logging
import secrets
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

from fleetwing import __version__
from fleetwing.batch.items import (
    BatchItem,
    ChatPrompt,
    EngineSetup,
    ItemError,
    ItemResult,
    Outcome,
    PooledResult,
    Record,
    RowPrompt,
)
from fleetwing.engine.request import BATCH_FILE, EngineClient, EngineRequest
from fleetwing.errors import ConfigError, EngineError, ModelError, RequestError
from fleetwing.frontend.cancellation import check_cancelled
from fleetwing.frontend.handle import PoolingHandle, RequestHandle
from fleetwing.frontend.inputs import ChatOptions
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.pooling import PoolingCall, PoolingRequest
from fleetwing.frontend.renderer import Renderer, TokenPrompt
from fleetwing.frontend.runtime import BaseRuntime, Runtime
from fleetwing.frontend.tasks import Task
from fleetwing.params import Retention, RetentionRange, SamplingParams
from fleetwing.protocols.common.chat_builder import without_message_paths
from fleetwing.results import Result

log = logging.getLogger("fleetwing")

Outcomes = Generator[tuple[int, Outcome], None, None]

_WAIT_SECONDS = 0.5  # On Windows, Ctrl-C is noticed only between waits.
_EVICT_FIRST = Retention(ranges=[RetentionRange(0, None, 0)], decode_priority=0)


class PreparedItem(NamedTuple):
    """An item that is rendered and tokenized, with the texts that its record will show."""

    processor: OutputProcessor
    params: SamplingParams
    prompt_text: str
    system_prompt_text: str

    @property
    def handles(self) -> list[OutputProcessor]:
        return [self.processor]


class PreparedPooling(NamedTuple):
    """An item that embeds or reranks, with a request for each of its texts."""

    call: PoolingCall
    handles: list[PoolingHandle]


class BatchRunner(ABC):
    """Answers items on a runtime, `concurrency` requests at a time. A subclass says where the engine is."""

    def __init__(
        self, runtime: BaseRuntime[EngineClient], setup: EngineSetup, model_name: str, concurrency: int
    ) -> None:
        if "generate" not in runtime.tasks and runtime.pooling_renderer:
            setup = setup._replace(max_model_len=runtime.pooling_renderer.max_tokens)
        self.setup = setup
        self._runtime = runtime
        self._model_name = model_name
        self._concurrency = concurrency
        self._call = BATCH_FILE
        # The length of each pinned system prompt, by its text, images, salt and adapter.
        self._pinned: dict[tuple[str, tuple[bytes, ...], str | None, bytes | None], int] = {}
        self._adapter_faults: dict[str, str | None] = {}  # for each one that has been tried

    @property
    def tasks(self) -> frozenset[Task]:
        return self._runtime.tasks

    def check(self, item: BatchItem) -> None:
        """Raises the RequestError that the item would fail with, if any. It loads the item's adapter."""
        self._prepare(item)

    def adapter_digest(self, name: str | None) -> str | None:
        """The digest of a loaded adapter's weights."""
        handle = self._runtime.adapters.find(name)
        return handle.digest.hex() if handle else None

    def require_any(self, tasks: set[Task]) -> None:
        """Refuses a whole file if the model can do none of its tasks. Else each item fails by itself."""
        if tasks and tasks.isdisjoint(self._runtime.tasks):
            self._runtime.require(min(tasks))

    def answer(self, items: Iterable[tuple[int, BatchItem]]) -> Outcomes:
        """Yields each item's index with its outcome, in order of ending. Closing it cancels the rest."""
        waiting = iter(items)
        running: dict[int, PreparedItem | PreparedPooling] = {}
        unfinished: Counter[int] = Counter()  # the requests of each running item
        load = 0  # their sum
        ended: SimpleQueue[int] = SimpleQueue()

        def announce_end(index: int, future: object) -> None:
            ended.put(index)

        try:
            while True:
                fresh: list[RequestHandle[Any]] = []
                while load < self._concurrency and (entry := next(waiting, None)):
                    index, item = entry
                    try:
                        prepared = self._prepare(item)
                    except RequestError as error:
                        yield index, _refusal(item, str(error))
                        continue
                    if not prepared.handles:
                        yield index, self._outcome(prepared)
                        continue
                    running[index], unfinished[index] = prepared, len(prepared.handles)
                    load += unfinished[index]
                    for handle in prepared.handles:
                        fresh.append(handle)
                        handle.future.add_done_callback(partial(announce_end, index))
                if not running:
                    return
                self._runtime.submit(fresh)
                for index in self._take_all(ended):
                    load, unfinished[index] = load - 1, unfinished[index] - 1
                    if not unfinished[index]:
                        del unfinished[index]
                        yield index, self._outcome(running.pop(index))
        finally:
            self._runtime.cancel(handle for prepared in running.values() for handle in prepared.handles)

    @property
    def _renderer(self) -> Renderer:
        return self._runtime.renderer

    @abstractmethod
    def profile(self) -> dict[str, Any]:
        """Where the time went, in the layout of the profile file."""

    @abstractmethod
    def _pin(self, prefix: TokenPrompt, params: SamplingParams, for_images: bool) -> None:
        """Keeps a system prompt cached until the runtime closes. It is called once for each."""

    def _check_engine(self) -> None:  # noqa: B027 - a local engine's faults end its requests
        """Raises if the run must stop. It is called again and again while items are awaited."""

    def _wants_pinned_length(self, item: BatchItem) -> bool:
        return is_pinning(item)

    def _engine_request(self, item: BatchItem, request: EngineRequest, pinned: int) -> EngineRequest:
        """The request as it is submitted. Its first `pinned` tokens are a pinned system prompt."""
        return request

    def _take_all(self, ended: SimpleQueue[int]) -> list[int]:
        """Waits for one, then takes any others that are there, so that their successors start together."""
        indices: list[int] = []
        while not indices or not ended.empty():
            if not indices:
                self._check_engine()
            with suppress(Empty):
                indices.append(ended.get(timeout=_WAIT_SECONDS))
        return indices

    def _prepare(self, item: BatchItem) -> PreparedItem | PreparedPooling:
        runtime, prompt = self._runtime, item.prompt
        params = unshared(item.params) if item.bypass_cache else item.params
        if params.adapter is not None and item.adapter_path is not None:
            self._load_adapter(params.adapter, item.adapter_path)
        if isinstance(prompt, PoolingRequest):
            call = runtime.prepare_pooling(prompt)
            batches = call.batches(runtime.pooling_batch, self._call)
            return PreparedPooling(call, [handle for batch in batches for handle in batch])
        pinned = 0
        if isinstance(prompt, RowPrompt):  # Its record shows no prompt.
            processor, text, system_text = (
                runtime.prepare_row(prompt.messages, params, **prompt.options),
                "",
                "",
            )
        elif isinstance(prompt, ChatPrompt):
            text = self._render(prompt, params)
            if prompt.apply_template:
                processor = runtime.prepare_chat(prompt.messages, params, **prompt.options)
            else:
                processor = runtime.prepare_untemplated(prompt.messages, params)
            system_text = self._system_prompt_text(prompt, text)
            if self._wants_pinned_length(item):
                pinned = self._pinned_length(system_text, prompt, processor.request, params, is_pinning(item))
            text, system_text = map(self._renderer.controls.unescape, (text, system_text))
        else:
            processor, system_text = runtime.prepare_raw(prompt, params), ""
            ids = prompt if isinstance(prompt, list) else processor.request.prompt
            text = prompt if isinstance(prompt, str) else "".join(map(runtime.tokenizer.token_text, ids))
        processor.request = self._engine_request(item, replace(processor.request, call=self._call), pinned)
        return PreparedItem(processor, params, text, system_text)

    def _load_adapter(self, name: str, path: Path) -> None:
        """Loads an adapter on first use, so that it costs and breaks only the requests that name it."""
        if name not in self._adapter_faults:
            try:
                self._runtime.adapters.load(name, path)
                self._adapter_faults[name] = None
            except (ModelError, ConfigError, OSError) as error:
                self._adapter_faults[name] = f"adapter {name[:64]!r}: {error}"
        if fault := self._adapter_faults[name]:
            raise RequestError(fault)

    def _render(self, chat: ChatPrompt, params: SamplingParams | None = None) -> str:
        if not chat.apply_template:
            return self._renderer.join(chat.messages)
        return self._renderer.render(
            chat.messages, chat.options, self._renderer.toolset(chat.options, params)
        )

    def _system_prompt_text(self, chat: ChatPrompt, whole_text: str) -> str:
        """The start of a rendered chat that its leading system message gives."""
        first = chat.messages[0]
        if first["role"] != "system":
            return ""
        content = self._renderer.join([first]).strip()
        unescape = self._renderer.controls.unescape
        with suppress(RequestError):
            options = chat.options | ChatOptions(add_generation_prompt=False, continue_final_message=False)
            alone = unescape(self._render(ChatPrompt([first], options, chat.apply_template)))
            if unescape(whole_text).startswith(alone) and content in alone:
                return whole_text[: len(alone)]
        # Some templates refuse a system message on its own, or fold it into the first user turn.
        start = unescape(whole_text).find(content)
        return whole_text[: start + len(content)] if start >= 0 else ""

    def _pinned_length(
        self, system_text: str, chat: ChatPrompt, request: EngineRequest, params: SamplingParams, pins: bool
    ) -> int:
        """How many tokens of a chat's system prompt are pinned. If it `pins`, they are pinned first."""
        renderer = self._renderer
        images = renderer.load_images(chat.messages[:1]) if system_text else []
        adapter = request.adapter.digest if request.adapter else None  # An image may bring one of its own.
        key = system_text, tuple(image.digest for image in images), params.cache_salt, adapter
        if key in self._pinned or not pins:
            return self._pinned.get(key, 0)
        self._pinned[key] = 0
        # The last token of the text alone may merge with what follows it in the whole prompt.
        prefix = renderer.tokenize(system_text, images, templated=chat.apply_template)
        prefix = prefix.shared_with(request.prompt)
        if renderer.why_no_prefixes:
            log.warning("save_system_prompt_kv_cache holds nothing, as %s", renderer.why_no_prefixes)
        elif system_text and prefix.ids:
            self._pin(prefix, params, bool(request.media))
            self._pinned[key] = len(prefix.ids)
        else:
            log.warning(
                "save_system_prompt_kv_cache holds nothing for a request with no leading system message"
            )
        return self._pinned[key]

    def _outcome(self, prepared: PreparedItem | PreparedPooling) -> Outcome:
        origin: Record = {"release": __version__, "hardware": self.setup.hardware}
        if isinstance(prepared, PreparedPooling):
            try:
                prepared.call.take(prepared.handles)
            except EngineError as error:
                return ItemError(str(error))
            cut = {"cut_at": prepared.call.cut_at} if prepared.call.cut_at else {}
            return PooledResult(prepared.call, self._model_name, origin | cut)
        processor, params, text, system_text = prepared
        result = processor.future.result()
        if any(output.finish_reason in ("error", "cancelled") for output in result.outputs):
            return ItemError(result.error or "the request was cancelled")
        if _is_cut_by_context(params, processor.request.max_tokens, result):
            origin["cut_at"] = self.setup.max_model_len
        choice = processor.choice_tree.weigh(result.outputs[0]) if processor.choice_tree else None
        return ItemResult(
            result, text, system_text, self._model_name, self._runtime.tokenizer, origin, choice
        )


class LocalRunner(BatchRunner):
    """The batch runner on an engine in this process."""

    _runtime: Runtime

    def __init__(self, runtime: Runtime, model_name: str, concurrency: int) -> None:
        setup = EngineSetup.of(runtime.settings, runtime.engine.max_model_len)
        super().__init__(runtime, setup, model_name, concurrency)

    def profile(self) -> dict[str, Any]:
        return self._runtime.engine.profile()

    def _pin(self, prefix: TokenPrompt, params: SamplingParams, for_images: bool) -> None:
        self._runtime.pin(prefix, params.cache_salt, adapter=params.adapter, for_images=for_images).result()


class SharedRunner(LocalRunner):
    """The batch runner on an engine that has other callers too. Its items have one fair share."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime, "", 2 * runtime.config.max_batch_size)
        self._call = secrets.token_hex(8)

    def _check_engine(self) -> None:
        check_cancelled()


def is_pinning(item: BatchItem) -> bool:
    return item.pin_system_prompt and not item.bypass_cache


def unshared(params: SamplingParams) -> SamplingParams:
    """Gives a salt that no other request has, so its blocks match nothing. They are also evicted first."""
    return replace(params, cache_salt=secrets.token_hex(16), retention=_EVICT_FIRST)


def _refusal(item: BatchItem, error: str) -> ItemError:
    if isinstance(item.prompt, ChatPrompt) and not item.has_files_messages:
        error = without_message_paths(error, item.prompt.messages)
    return ItemError(error)


def _is_cut_by_context(params: SamplingParams, most_tokens: int, result: Result) -> bool:
    """`most_tokens` is the limit that the engine had. Candidates that lost may have met it unseen."""
    if most_tokens == params.max_tokens:
        return False
    has_losers = params.searches_beams or (params.best_of or 0) > params.n
    return has_losers or any(len(output.token_ids) >= most_tokens for output in result.outputs)
