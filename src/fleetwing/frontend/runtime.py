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
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar, Unpack

from fleetwing import system
from fleetwing.checks import check_name
from fleetwing.config import EngineConfig
from fleetwing.engine.engine import Engine
from fleetwing.engine.pins import Pin
from fleetwing.engine.pooling import NO_POOLING_BESIDE_EAGLE
from fleetwing.engine.request import EngineClient
from fleetwing.errors import ConfigError, EngineError, ModelError
from fleetwing.frontend.adapters import AdapterRegistry
from fleetwing.frontend.encoder_decoder import renderer_class
from fleetwing.frontend.handle import RequestHandle
from fleetwing.frontend.input_processor import InputProcessor, ReplyOptions
from fleetwing.frontend.inputs import ChatOptions, is_conversation, refuse_chat_options, template_variables
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.pooling import PoolingCall, PoolingRequest
from fleetwing.frontend.pooling_renderer import PoolingRenderer, open_pooling_renderer
from fleetwing.frontend.renderer import Renderer, TokenPrompt
from fleetwing.frontend.tasks import Task, require_task, tasks_of
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.frontend.text.infill import Infill, LineLimits
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.loader import applicable_config, fetch_if_usable, may_drop_tower, open_engine, trace_to_fit
from fleetwing.models import Model
from fleetwing.models.facts import ModelFacts
from fleetwing.models.media import ImageMemory
from fleetwing.params import SamplingParams
from fleetwing.sources.vocab_map import find_vocab_map

if TYPE_CHECKING:
    from fleetwing.frontend.vision.image_loader import ImageLoader

logger = logging.getLogger("fleetwing")


AnyEngine = TypeVar("AnyEngine", bound=EngineClient, covariant=True)


class BaseRuntime(ABC, Generic[AnyEngine]):
    """A model's renderer, input processor and adapters, before an engine that may be remote. Thread-safe."""

    _has_engine_here = False
    _chooses_adapters = True

    def __init__(self, model: str | os.PathLike[str], config: EngineConfig) -> None:
        self._process = os.getpid()
        self.source = source = fetch_if_usable(model, config, is_here=self._has_engine_here)
        self.config = config = applicable_config(source, config, logs=True)
        loaded = trace_to_fit(source, config, is_here=self._has_engine_here, logs=True)
        self.vocab_size = loaded.vocab_size
        self.tasks, self.facts = tasks_of(loaded), ModelFacts.of(loaded)
        self._renderer: Renderer | None = None
        self._pooling = loaded.program.pooling
        self.pooling_renderer: PoolingRenderer | None = None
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
        if texts := self.pooling_renderer:
            usual = None if config.max_model_len else texts.files.max_tokens
            texts.max_tokens = min(usual or self.engine.max_model_len, self.engine.max_model_len)
        if loader := self.image_loader:
            loader.memory = ImageMemory.of(self.engine.image_bytes)
        # The engine's thread refers to requests and never to us, so an abandoned runtime can be collected.
        self._finalizer = weakref.finalize(self, _close_abandoned, self.engine, self._process)
        self.adapters = AdapterRegistry(self.engine, loaded)
        try:
            if loaded.vision_lora and self.image_loader and self._chooses_adapters:
                self.adapters.load_vision_lora()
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
        self,
        prompt: object,
        params: SamplingParams,
        *,
        splits_reasoning: bool = False,
        line_limits: LineLimits | None = None,
    ) -> OutputProcessor:
        """A request that continues text, token ids or a `TokenPrompt`, ready to submit."""
        self.require("generate")
        reply = ReplyOptions(splits_reasoning, line_limits=line_limits)
        return self._inputs.process(prompt, params, self.adapters, reply)

    def prepare_raw(self, prompt: str | list[int] | Infill, params: SamplingParams) -> OutputProcessor:
        """A request that continues text or token ids, or that fills a gap."""
        if not isinstance(prompt, Infill):
            return self.prepare(prompt, params)
        ids, end_ids = self.renderer.infill_prompt(prompt)
        if not params.ignore_eos:
            params = dataclasses.replace(params, stop_token_ids=[*(params.stop_token_ids or ()), *end_ids])
        return self.prepare(ids, params, line_limits=prompt.line_limits)

    def prepare_chat(
        self, messages: object, params: SamplingParams, **options: Unpack[ChatOptions]
    ) -> OutputProcessor:
        return self._prepare_chat(messages, params, options, is_row=False)

    def prepare_row(
        self, messages: object, params: SamplingParams, **options: Unpack[ChatOptions]
    ) -> OutputProcessor:
        """The chat of a table's row. If it has a `choice`, the request's `choice_tree` weighs the answer."""
        processor = self._prepare_chat(messages, params, options, is_row=True)
        if processor.choice_tree and self._vocab_map:
            processor.choice_tree.check_within(self._vocab_map)
        return processor

    def _prepare_chat(
        self, messages: object, params: SamplingParams, options: ChatOptions, *, is_row: bool
    ) -> OutputProcessor:
        toolset = self.renderer.toolset(options, params)
        prompt = self.renderer.chat_prompt(messages, options, toolset, has_user=bool(params.cache_user))
        thinking = template_variables(options).get("enable_thinking")
        starts_text = not options.get("continue_final_message")
        reply = ReplyOptions(
            starts_text=starts_text, enable_thinking=thinking, toolset=toolset, is_row=is_row
        )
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

    @property
    def pooling_batch(self) -> int:
        """How many texts of a call to submit at a time."""
        return self.config.max_batch_size

    def prepare_pooling(self, request: PoolingRequest) -> PoolingCall:
        """A call that embeds texts or scores documents, with all of them checked and tokenized."""
        self.require(request.task)
        assert self.pooling_renderer and self._pooling
        adapter, threads = self.adapters.find(request.adapter), self.config.threads or system.usable_cpus()
        threads = 1 if self.config.is_served else threads  # There, other requests are using the cores.
        return PoolingCall(request, self.pooling_renderer, self._pooling, adapter, threads)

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
            self._start_generation(model)
            vocab_map = find_vocab_map(self.source, self.config.vocab_map, self.vocab_size)
            model = dataclasses.replace(model, vocab_map=vocab_map)
            self._vocab_map = frozenset(vocab_map or ())
        if self._pooling:
            try:
                self.pooling_renderer = open_pooling_renderer(model, self.config, self._renderer)
            except ModelError as error:
                if "generate" not in self.tasks:
                    raise
                self._only_generate(str(error))
        self.engine = self._open_engine(name, model)

    def _only_generate(self, why: str) -> None:
        logger.warning("The model generates, but cannot embed or rerank. %s", why)
        self.tasks &= {"generate"}
        self._pooling = self.pooling_renderer = None

    def _start_generation(self, model: Model) -> None:
        """A model that also pools does that alone if its files or its tokenizer are of no use for writing."""
        try:
            generation = GenerationConfig.load(self.source)
            renderer = renderer_class(model)(model, self.config)
            self._renderer, self._inputs = renderer, InputProcessor(renderer, generation, self.config)
        except ModelError as error:
            if not self._pooling:
                raise
            logger.warning("The model can %s, but cannot generate. %s", self._pooling.task, error)
            self.tasks -= {"generate"}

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
        self,
        prefix: TokenPrompt,
        cache_salt: str | None = None,
        adapter: str | None = None,
        for_images: bool = False,
    ) -> Future[Pin]:
        """`for_images`: the prompts that start so have an image, even if the prefix has none."""
        check_name("cache_salt", cache_salt)
        handle = self.adapters.find(adapter, for_images or bool(prefix.media))
        return self.engine.pin(
            prefix.ids, cache_salt, handle, media=prefix.media, boundaries=prefix.boundaries
        )

    def outage(self) -> str | None:
        return self._split.outage() if self._split else None

    def _open_engine(self, name: str, model: Model) -> Engine:
        renderer = self._renderer
        engine, self._split = open_engine(name, model, self.config, renderer.largest_span if renderer else 0)
        if self._pooling and not engine.pooler:
            self._only_generate(NO_POOLING_BESIDE_EAGLE)
        for each in (renderer, self.pooling_renderer):
            if each:
                each.affordable_chars = engine.prompt_chars
        settings = {**engine.runner.settings, "max_model_len": engine.max_model_len}
        if renderer:
            settings["speculation"] = self.config.speculation or "auto"
        self.settings = settings  # what the options came to
        logger.info("Loaded %s: %s", name, ", ".join(f"{key}={value}" for key, value in settings.items()))
        return engine


class ReplicaRuntime(Runtime):
    """The runtime of a fleet's replica. Its driver sends it every adapter, the model's own included."""

    _chooses_adapters = False


def _close_abandoned(engine: EngineClient, process: int) -> None:
    """Closes a collected runtime's engine. This may be a thread that `close` waits for, as the disk's is."""
    if os.getpid() != process:
        return
    if threading.current_thread() is threading.main_thread():
        engine.close()
    else:
        threading.Thread(target=engine.close, name="fleetwing-close", daemon=False).start()
