"""A loaded model with its engine. `LLM`, `AsyncLLM` and the commands are thin layers over this.

A request is prepared on the caller's thread, where all that can be wrong with it is found, and then
submitted. Nothing here waits for the engine.
"""

import dataclasses
import logging
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeVar, Unpack

from fleetwing.checks import check_name
from fleetwing.config import EngineConfig
from fleetwing.engine.engine import Engine
from fleetwing.engine.pins import Pin
from fleetwing.engine.request import EngineClient
from fleetwing.errors import ConfigError, EngineError, ModelError, RequestError
from fleetwing.frontend.adapters import AdapterRegistry
from fleetwing.frontend.encoder_decoder import renderer_class
from fleetwing.frontend.handle import RequestHandle
from fleetwing.frontend.input_processor import InputProcessor, ReplyOptions
from fleetwing.frontend.inputs import ChatOptions, is_conversation, refuse_chat_options, template_variables
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.renderer import Renderer, TokenPrompt
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.loader import fetch_if_usable, may_drop_tower, open_engine, trace_to_fit
from fleetwing.models import Model
from fleetwing.models.media import ImageMemory
from fleetwing.params import SamplingParams
from fleetwing.sources.vocab_map import find_vocab_map

if TYPE_CHECKING:
    from fleetwing.frontend.vision.image_loader import ImageLoader

logger = logging.getLogger("fleetwing")

Task = Literal["generate", "embed", "rerank"]
_DOING = {"generate": "generate text", "embed": "embed texts", "rerank": "rerank documents"}

AnyEngine = TypeVar("AnyEngine", bound=EngineClient, covariant=True)


class BaseRuntime(ABC, Generic[AnyEngine]):
    """A model's renderer, input processor and adapters, before an engine that may be remote. Thread-safe."""

    _has_engine_here = False

    def __init__(self, model: str | os.PathLike[str], config: EngineConfig) -> None:
        self.config = config
        self._process = os.getpid()
        self.source = source = fetch_if_usable(model, config, is_here=self._has_engine_here)
        loaded = trace_to_fit(source, config, is_here=self._has_engine_here)
        self.vocab_size = loaded.vocab_size
        self.tasks = tasks_of(loaded)
        self._renderer: Renderer | None = None
        is_started = False
        while not is_started:
            try:
                self._start(os.fspath(model), loaded)
                is_started = True
            except (ModelError, ConfigError) as error:  # If the tower is not at fault, it comes again.
                is_remote = isinstance(error, ConfigError) and not self._has_engine_here
                if is_remote or not may_drop_tower(loaded, config):  # A replica drops its own tower.
                    raise
                loaded = loaded.without_tower(f"the model cannot start with its vision tower. {error}")
        may_see = self._renderer and loaded.is_tower_optional and config.max_image_tokens is None
        if may_see and not self.renderer.takes_images:
            logger.warning("Images will be refused, as %s", self.renderer.why_no_images)
        if self._renderer:
            self._renderer.max_model_len = self.engine.max_model_len
        if loader := self.image_loader:
            loader.memory = ImageMemory.of(self.engine.image_bytes)
        # The engine's thread refers to requests and never to us, so an abandoned runtime can be collected.
        self._finalizer = weakref.finalize(self, _close_abandoned, self.engine, self._process)
        self.adapters = AdapterRegistry(self.engine, loaded)
        try:
            for name, path in (config.adapters or {}).items():
                self.adapters.load(name, path)
        except BaseException:
            self.close()
            raise

    def require(self, task: Task) -> None:
        """Raises a RequestError that says what the model is for, unless it can do this."""
        require_task(self.tasks, task)

    @property
    def renderer(self) -> Renderer:
        self.require("generate")
        assert self._renderer
        return self._renderer

    @property
    def tokenizer(self) -> Tokenizer:
        return self.renderer.tokenizer

    @property
    def image_loader(self) -> "ImageLoader | None":
        return self._renderer.image_loader if self._renderer else None

    def prepare(
        self, prompt: object, params: SamplingParams, *, splits_reasoning: bool = False
    ) -> OutputProcessor:
        """A request that continues text, token ids or a `TokenPrompt`, ready to submit."""
        self.require("generate")
        return self._inputs.process(prompt, params, self.adapters, ReplyOptions(splits_reasoning))

    def prepare_chat(
        self, messages: object, params: SamplingParams, **options: Unpack[ChatOptions]
    ) -> OutputProcessor:
        toolset = self.renderer.toolset(options)
        prompt = self.renderer.chat_prompt(messages, options, toolset, has_user=bool(params.cache_user))
        thinking = template_variables(options).get("enable_thinking")
        starts_text = not options.get("continue_final_message")
        reply = ReplyOptions(starts_text=starts_text, enable_thinking=thinking, toolset=toolset)
        return self._inputs.process(prompt, params, self.adapters, reply)

    def prepare_untemplated(self, messages: object, params: SamplingParams) -> OutputProcessor:
        """A request that continues the messages' contents, joined with no chat template around them."""
        prompt = self.renderer.untemplated_prompt(messages)
        return self._inputs.process(prompt, params, self.adapters, ReplyOptions(splits_reasoning=False))

    def prepare_either(
        self, given: object, params: SamplingParams, **options: Unpack[ChatOptions]
    ) -> OutputProcessor:
        """A request for a prompt or for messages, whichever is given."""
        if is_conversation(given):
            return self.prepare_chat(given, params, **options)
        refuse_chat_options(options)
        return self.prepare(given, params, splits_reasoning=True)

    def submit(self, processors: Sequence[RequestHandle[Any]]) -> None:
        """Requests given together reach the scheduler together. Each ends by setting its `future`."""
        with self.adapters.rebinding(processors):
            request_ids = self.engine.submit([(processor.request, processor) for processor in processors])
        for processor, request_id in zip(processors, request_ids, strict=True):
            processor.request_id = request_id
        self.cancel([each for each in processors if each.cancelled])  # by another thread, before it had an id

    def cancel(self, processors: Iterable[RequestHandle[Any]]) -> None:
        """Unfinished requests end within a step, with what they have so far."""
        for processor in processors:
            processor.cancelled = True
            if processor.request_id is not None and not processor.future.done():
                self.engine.cancel(processor.request_id)

    @property
    def records_events(self) -> bool:
        """Whether more cache events can come."""
        capacity = self.config.cache_event_capacity
        return capacity > 0 and self._finalizer.alive and self.engine.status().failure is None

    @property
    def is_forked(self) -> bool:
        """Whether this is a copy in a forked child. It has no threads, and its locks may be held for ever."""
        return os.getpid() != self._process

    def unless_forked(self) -> Self:
        if self.is_forked:
            raise EngineError(
                f"This model was loaded in process {self._process}, and a fork does not copy its threads. "
                'Load it in the child, or start children with the "spawn" method'
            )
        return self

    def close(self) -> None:
        if not self.is_forked:
            self._finalizer.detach()
            self.engine.close()

    def _start(self, name: str, model: Model) -> None:
        """The small files go first, so that a fault in one shows before the weights are read."""
        if "generate" in self.tasks:
            generation = GenerationConfig.load(self.source)
            self._renderer = renderer_class(model)(model, self.config)
            self._inputs = InputProcessor(self._renderer, generation, self.config)
            vocab_map = find_vocab_map(self.source, self.config.vocab_map, self.vocab_size)
            model = dataclasses.replace(model, vocab_map=vocab_map)
        self.engine = self._open_engine(name, model)

    @abstractmethod
    def outage(self) -> str | None:
        """Why a request would now wait for another machine. Unlike an engine's failure, this can pass."""

    @abstractmethod
    def _open_engine(self, name: str, model: Model) -> AnyEngine:
        """`name` is the model as the user gave it."""


class Runtime(BaseRuntime[Engine]):
    """A runtime whose engine is in this process, and so can pin prefixes."""

    _has_engine_here = True

    def pin(
        self, prefix: TokenPrompt, cache_salt: str | None = None, adapter: str | None = None
    ) -> Future[Pin]:
        check_name("cache_salt", cache_salt)
        handle = self.adapters.find(adapter)
        return self.engine.pin(
            prefix.ids, cache_salt, handle, media=prefix.media, boundaries=prefix.boundaries
        )

    def outage(self) -> str | None:
        return self._split.outage() if self._split else None

    def _open_engine(self, name: str, model: Model) -> Engine:
        renderer = self._renderer
        engine, self._split = open_engine(name, model, self.config, renderer.largest_span if renderer else 0)
        if renderer:
            renderer.affordable_chars = engine.prompt_chars
        settings = {**engine.runner.settings, "max_model_len": engine.max_model_len}
        settings["speculation"] = self.config.speculation or "auto"
        self.settings = settings  # what the options came to
        logger.info("Loaded %s: %s", name, ", ".join(f"{key}={value}" for key, value in settings.items()))
        return engine


def tasks_of(model: Model) -> frozenset[Task]:
    generating: list[Task] = ["generate"] if model.program.head else []
    return frozenset([*generating, model.program.pooling.task] if model.program.pooling else generating)


def require_task(tasks: frozenset[Task], task: Task) -> None:
    if task in tasks:
        return
    kind = (
        "an embedding model"
        if "embed" in tasks
        else "a reranker"
        if "rerank" in tasks
        else "a text generator"
    )
    can = " and ".join(doing for each, doing in _DOING.items() if each in tasks)
    raise RequestError(f"This model is {kind}: it can {can}, but cannot {_DOING[task]}")


def _close_abandoned(engine: EngineClient, process: int) -> None:
    """Closes a collected runtime's engine. This may be a thread that `close` waits for, as the disk's is."""
    if os.getpid() != process:
        return
    if threading.current_thread() is threading.main_thread():
        engine.close()
    else:
        threading.Thread(target=engine.close, name="fleetwing-close", daemon=False).start()
