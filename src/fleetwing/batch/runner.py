"""Feeds jobs to a loaded model, and hands back each answer as it ends."""

import dataclasses
import logging
import secrets
import threading
from collections.abc import Generator, Iterable, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import NamedTuple

from fleetwing import __version__
from fleetwing.batch.items import BatchItem, ChatPrompt, EngineSetup, ItemError, ItemResult, Record
from fleetwing.engine.request import BATCH_FILE
from fleetwing.engine.stats import Profile
from fleetwing.errors import ConfigError, ModelError, RequestError
from fleetwing.frontend.inputs import ChatOptions
from fleetwing.frontend.output_processor import OutputProcessor as EngineJob
from fleetwing.frontend.runtime import Runtime
from fleetwing.params import Retention, RetentionRange, SamplingParams
from fleetwing.results import Result

log = logging.getLogger("fleetwing")

_WAIT_SECONDS = 0.5  # On Windows, Ctrl-C is noticed only between waits.
_EVICT_FIRST = Retention(ranges=[RetentionRange(0, None, 0)], decode_priority=0)


class _Prepared(NamedTuple):
    engine_job: EngineJob
    params: SamplingParams
    prompt_text: str
    system_prompt_text: str


class BatchRunner:
    """Several threads may answer at once, and their jobs batch together."""

    def __init__(
        self, runtime: Runtime, model_name: str, concurrency: int, *, reuses_only_pins: bool = False
    ) -> None:
        """With `reuses_only_pins`, a job that does not ask for more reuses only a saved system prompt."""
        self._reuses_only_pins = reuses_only_pins
        self._runtime = runtime
        self.setup = _engine_setup(runtime)
        self._model_name = model_name
        self._concurrency = concurrency
        # The text, images, salt and adapter of each pin, and its length. The pins end with the runtime.
        self._pinned: dict[tuple[str, tuple[bytes, ...], str | None, str | None], int] = {}
        self._is_profiling_batches = False
        self._adapter_faults: dict[str, str | None] = {}  # for each one that has been tried
        self._preparing = threading.Lock()

    def warm_up(self, jobs: Sequence[BatchItem], times: int) -> None:
        """Runs the jobs without leaving anything that later ones could reuse, or any trace in the profile."""
        private = [dataclasses.replace(job, bypass_cache=True) for job in jobs]
        for _ in range(times):
            for _outcome in self.answer(enumerate(private)):
                pass
        self._runtime.engine.reset_profile()

    def answer(
        self, jobs: Iterable[tuple[int, BatchItem]]
    ) -> Generator[tuple[int, ItemResult | ItemError], None, None]:
        """Gives each job's index with its outcome, in order of ending.

        Only `concurrency` jobs are tokenized and in the engine at a time, whatever the size of the file.
        """
        waiting = iter(jobs)
        running: dict[int, _Prepared] = {}
        ended: SimpleQueue[int] = SimpleQueue()
        try:
            while True:
                fresh = []
                while len(running) < self._concurrency and (entry := next(waiting, None)):
                    index, job = entry
                    try:
                        with self._preparing:
                            running[index] = self._prepare(job)
                    except RequestError as error:
                        yield index, ItemError(str(error))
                        continue
                    fresh.append(running[index].engine_job)
                    fresh[-1].request = dataclasses.replace(fresh[-1].request, call=BATCH_FILE)
                    _announce_end(fresh[-1], ended, index)
                if not running:
                    return
                self._runtime.submit(fresh)
                for index in _take_all(ended):
                    yield index, self._outcome(running.pop(index))
        finally:
            self._runtime.cancel(prepared.engine_job for prepared in running.values())

    def answer_in_batches(
        self, jobs: Iterable[tuple[int, BatchItem]], profile: Profile
    ) -> Generator[tuple[int, ItemResult | ItemError], None, None]:
        """Like `answer`, but `concurrency` jobs at a time. Each such batch is one run of `profile`."""
        engine, self._is_profiling_batches = self._runtime.engine, True
        waiting = iter(jobs)
        while batch := list(islice(waiting, self._concurrency)):
            yield from self.answer(batch)
            profile.add_batch(engine.profile_counts())
            engine.reset_profile()

    def _prepare(self, job: BatchItem) -> _Prepared:
        runtime, prompt = self._runtime, job.prompt
        params = _private(job.params) if job.bypass_cache else job.params
        if params.adapter is not None and job.adapter_path is not None:
            self._load_adapter(params.adapter, job.adapter_path)
        if not isinstance(prompt, ChatPrompt):
            engine_job = runtime.prepare(prompt, params)
            text = prompt if isinstance(prompt, str) else "".join(map(runtime.tokenizer.token_text, prompt))
            self._limit_reuse(job, engine_job, 0)
            return _Prepared(engine_job, params, text, "")

        text = self._render(prompt)
        if prompt.apply_template:
            engine_job = runtime.prepare_chat(prompt.messages, params, **prompt.options)
        else:
            pictures = runtime.renderer.load_images(prompt.messages)
            engine_job = runtime.prepare(runtime.renderer.tokenize(text, pictures, templated=False), params)
        system_text = self._system_prompt_text(prompt, text)
        saved, saves = 0, job.pin_system_prompt and not job.bypass_cache
        if saves or (self._reuses_only_pins and self._pinned):
            saved = self._saved_tokens(system_text, prompt, engine_job.request.prompt, params, saves=saves)
        self._limit_reuse(job, engine_job, saved)
        return _Prepared(engine_job, params, *map(runtime.renderer.controls.unescape, (text, system_text)))

    def _limit_reuse(self, job: BatchItem, engine_job: EngineJob, saved: int) -> None:
        params, request = job.params, engine_job.request
        if not self._reuses_only_pins or job.asks_for_reuse or params.cache_salt or params.retention:
            return
        if saved:
            engine_job.request = dataclasses.replace(request, max_reuse=saved)
        else:  # A salt also keeps it from the outputs of a vision tower.
            engine_job.request = dataclasses.replace(request, cache_salt=_private(params).cache_salt)

    def _load_adapter(self, name: str, path: Path) -> None:
        """On first use, so that an adapter costs and breaks only the requests that name it."""
        if name not in self._adapter_faults:
            try:
                self._runtime.adapters.load(name, path)
                self._adapter_faults[name] = None
            except (ModelError, ConfigError, OSError) as error:
                self._adapter_faults[name] = f"adapter {name[:64]!r}: {error}"
        if fault := self._adapter_faults[name]:
            raise RequestError(fault)

    def _render(self, chat: ChatPrompt) -> str:
        if not chat.apply_template:
            return self._runtime.renderer.join(chat.messages)
        return self._runtime.renderer.render(chat.messages, chat.options)

    def _system_prompt_text(self, chat: ChatPrompt, whole_text: str) -> str:
        first = chat.messages[0]
        if first["role"] != "system":
            return ""
        content = self._runtime.renderer.join([first]).strip()
        unescape = self._runtime.renderer.controls.unescape
        with suppress(RequestError):
            options = chat.options | ChatOptions(add_generation_prompt=False, continue_final_message=False)
            alone = unescape(self._render(ChatPrompt([first], options, chat.apply_template)))
            if unescape(whole_text).startswith(alone) and content in alone:
                return whole_text[: len(alone)]
        # Some templates refuse a system message on its own, or fold it into the first user turn.
        start = unescape(whole_text).find(content)
        return whole_text[: start + len(content)] if start >= 0 else ""

    def _saved_tokens(
        self,
        system_text: str,
        chat: ChatPrompt,
        prompt_ids: list[int],
        params: SamplingParams,
        *,
        saves: bool,
    ) -> int:
        """How many tokens of its system prompt are pinned. If it `saves`, they are pinned first."""
        renderer = self._runtime.renderer
        pictures = renderer.load_images(chat.messages[:1]) if system_text else []
        images = tuple(picture.digest for picture in pictures)
        if (key := (system_text, images, params.cache_salt, params.adapter)) in self._pinned or not saves:
            return self._pinned.get(key, 0)
        self._pinned[key] = 0
        # The last token of the text alone may merge with what follows it in the whole prompt.
        prefix = renderer.tokenize(system_text, pictures, templated=chat.apply_template).shared_with(
            prompt_ids
        )
        if renderer.why_no_prefixes:
            log.warning("save_system_prompt_kv_cache holds nothing, as %s", renderer.why_no_prefixes)
        elif system_text and prefix.ids:
            self._runtime.pin(prefix, cache_salt=params.cache_salt, adapter=params.adapter).result()
            self._pinned[key] = len(prefix.ids)
            if self._is_profiling_batches:  # Edge-LLM leaves this work out. The batch itself has not begun.
                self._runtime.engine.reset_profile()
        else:
            log.warning(
                "save_system_prompt_kv_cache holds nothing for a request with no leading system message"
            )
        return self._pinned[key]

    def _outcome(self, prepared: _Prepared) -> ItemResult | ItemError:
        result = prepared.engine_job.future.result()
        if any(output.finish_reason in ("error", "cancelled") for output in result.outputs):
            return ItemError(result.error or "the request was cancelled")
        origin: Record = {"release": __version__, "hardware": self.setup.hardware}
        if _is_cut_by_context(prepared.params, prepared.engine_job.request.max_tokens, result):
            origin["cut_at"] = self.setup.max_model_len
        return ItemResult(
            result,
            prepared.prompt_text,
            prepared.system_prompt_text,
            self._model_name,
            self._runtime.tokenizer,
            origin,
        )


def _engine_setup(runtime: Runtime) -> EngineSetup:
    settings = {name: str(value) for name, value in runtime.settings.items()}
    formats = {name: settings[name] for name in ("quantization", "kv_dtype")}
    if (in_cloud := settings.get("cloud_quantization")) not in (None, formats["quantization"]):
        formats["quantization"] += f" with {in_cloud} in the cloud"
    chips = ("instruction_set", "card", "cloud_instruction_set", "cloud_card")
    hardware = " and ".join(dict.fromkeys(settings[name] for name in chips if name in settings))
    return EngineSetup(formats, hardware, runtime.engine.max_model_len)


def _is_cut_by_context(params: SamplingParams, most_tokens: int, result: Result) -> bool:
    """`most_tokens` is the limit that the engine had. Candidates that lost may have met it unseen."""
    if most_tokens == params.max_tokens:
        return False
    has_losers = params.searches_beams or (params.best_of or 0) > params.n
    return has_losers or any(len(output.token_ids) >= most_tokens for output in result.outputs)


def _private(params: SamplingParams) -> SamplingParams:
    """No other request has this salt, so its blocks match nothing, and they are the first to be evicted."""
    return dataclasses.replace(params, cache_salt=secrets.token_hex(16), retention=_EVICT_FIRST)


def _announce_end(job: EngineJob, ended: SimpleQueue[int], index: int) -> None:
    job.future.add_done_callback(lambda _: ended.put(index))


def _take_all(ended: SimpleQueue[int]) -> list[int]:
    """Waits for one, then takes any others that are there, so that their successors start together."""
    indices: list[int] = []
    while not indices or not ended.empty():
        with suppress(Empty):
            indices.append(ended.get(timeout=_WAIT_SECONDS))
    return indices
