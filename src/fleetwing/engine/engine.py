"""Puts an engine together, and offers the calls that any thread may make on it."""

import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from fleetwing.backends.base import BLOCK_TOKENS, Backend, Step, StepHandle
from fleetwing.cache.disk import BlockFolder
from fleetwing.cache.events import CacheEvent
from fleetwing.cache.manager import KVCache
from fleetwing.cache.persistence import DiskTier
from fleetwing.cache.shipment import Shipment
from fleetwing.cache.stats import CacheStats
from fleetwing.config import EngineConfig
from fleetwing.engine.adapters import AdapterSlots
from fleetwing.engine.beams import BeamSearch
from fleetwing.engine.choices import Choice, NoAnswer
from fleetwing.engine.encoder_runs import EncoderRuns
from fleetwing.engine.encoding import Encoder
from fleetwing.engine.loop import Loop
from fleetwing.engine.memory import MemoryPlan, plan_memory
from fleetwing.engine.meter import Meter
from fleetwing.engine.pins import Pin, PinListener
from fleetwing.engine.policy import choose_policy
from fleetwing.engine.predictor import StepPredictor
from fleetwing.engine.profile import Profile
from fleetwing.engine.request import AdapterHandle, EngineStatus, Listener, TokenRequest
from fleetwing.engine.roster import Roster
from fleetwing.engine.rules import Rules
from fleetwing.engine.scheduler import Scheduler
from fleetwing.engine.sequence import Decoder, Sequence
from fleetwing.engine.stepping import Stepper
from fleetwing.engine.task import Task
from fleetwing.engine.verification import Verifier
from fleetwing.ir.program import Graph
from fleetwing.models.media import Media
from fleetwing.sources.adapters import Adapter
from fleetwing.speculation.speculator import Speculator

DEFAULT_DISK_BYTES = 4 << 30


def _open_cache(plan: MemoryPlan, backend: Backend, config: EngineConfig) -> KVCache:
    disk = None
    if config.kv_cache_dir is not None:
        folder = BlockFolder(config.kv_cache_dir, config.kv_disk_size or DEFAULT_DISK_BYTES)
        disk = DiskTier(folder, backend)
    cache = KVCache(
        plan.groups,
        backend,
        block_tokens=BLOCK_TOKENS,
        step_tokens=config.max_step_tokens,
        reuse=config.prefix_caching,
        disk=disk,
        event_capacity=config.cache_event_capacity,
    )
    cache.events.flush()
    return cache


def _first_sequence(task: Task, clock: Callable[[], float]) -> Sequence:
    request = task.request
    decoder: Decoder
    if not request.max_tokens:
        decoder = NoAnswer()
    elif request.beam_width:
        decoder = BeamSearch(request).first_beam(Rules(request, clock))
    else:
        decoder = Choice(request, Rules(request, clock))
    history = request.history(task.layout.extra_ids if task.layout else ())
    sequence = Sequence(task.id, task, history, decoder)
    if request.prompt_logprobs is not None:
        sequence.unscored = len(request.prompt) - request.source_length - 1
    return sequence


class Engine:
    """Owns the back end. Every method is safe on any thread."""

    def __init__(
        self,
        backend: Backend,
        config: EngineConfig,
        trained_context: int,
        clock: Callable[[], float] = time.perf_counter,
        speculator: Speculator | None = None,
        encoder: Graph | None = None,
        pipelined: bool = False,
        largest_piece: int = 0,
        vocab_size: int = 0,
    ) -> None:
        draft = speculator.draft if speculator else None
        drafting = draft.backend if draft else None
        plan = plan_memory(
            backend, config, trained_context, drafting, encoder, largest_piece, vocab_size=vocab_size
        )
        if draft:
            draft.allocate(plan.draft_blocks, config.max_step_tokens, config.prefix_caching)
        backend.allocate_kv([group.blocks for group in plan.groups])
        self.max_model_len = plan.max_model_len
        self.picture_bytes = plan.picture_bytes
        self.prompt_chars = plan.prompt_chars
        self._backend = backend
        self._cache = cache = _open_cache(plan, backend, config)
        self._clock = clock
        self._ids, self._calls = itertools.count(), itertools.count()
        self._adapters = AdapterSlots(backend, plan.spare_bytes)
        self._roster = roster = Roster(
            cache, self._adapters, self._ids, clock, reserves=config.admission == "reserve"
        )
        self._predictor = StepPredictor(backend.kv_groups, backend.weight_bytes)
        self._meter = Meter(self._predictor, clock(), has_draft=draft is not None)
        policy = choose_policy(config, self._predictor, clock, overlaps=backend.overlaps)
        # In a pipeline a step that needs the last one's token could not start any sooner.
        runs_ahead = backend.overlaps and not pipelined
        verifier = None
        if speculator:
            verifier = Verifier(speculator, cache, backend, config.max_step_tokens, rests=runs_ahead)
        runs = EncoderRuns(backend, self._adapters, clock)
        self._stepper = Stepper(
            Scheduler(roster, cache, config, policy, pipelined=pipelined),
            roster,
            cache,
            backend,
            self._meter,
            clock,
            verifier=verifier,
            encoder=Encoder(encoder, backend, roster, cache, plan, runs) if encoder else None,
            runs_ahead=runs_ahead,
        )
        backends = [backend, draft.backend] if draft else [backend]
        self._loop = Loop(roster, self._stepper, cache, backends, clock)

    def submit(self, requests: list[tuple[TokenRequest, Listener]], *, pinning: bool = False) -> list[int]:
        """Queues the requests together and gives their ids. The caller has checked tokens and lengths.

        With `pinning` each draws one token at most, and holds its prompt until `export` or `cancel`.
        """
        now, call = self._clock(), next(self._calls)
        tasks = [
            Task(next(self._ids), request.call or call, request, listener, now, is_pin=pinning)
            for request, listener in requests
        ]
        self._enqueue(tasks)
        return [task.id for task in tasks]

    def cancel(self, id: int) -> None:
        """Ends a request before the next step. One that has already ended is left alone."""
        self._loop.cancel(id)

    def pin(
        self,
        prompt: list[int],
        cache_salt: str | None,
        adapter: AdapterHandle | None = None,
        *,
        media: tuple[Media, ...] = (),
        source_length: int = 0,
    ) -> Future[Pin]:
        """Computes a prefix and holds it. One that cannot be held logs a warning and has no tokens."""
        id = next(self._ids)
        pin = Pin(len(prompt), lambda: id in self._roster.pinned, lambda: self._unpin(id))
        listener = PinListener(pin, lambda: self._loop.stopped)
        if not self._cache.reuse:
            listener.settle("prefix_caching is off")
        elif not 0 < len(prompt) <= self.max_model_len:
            listener.settle(f"it has {len(prompt)} tokens, and max_model_len is {self.max_model_len}")
        else:
            request = TokenRequest(
                prompt=prompt,
                max_tokens=0,
                media=media,
                source_length=source_length,
                cache_salt=cache_salt,
                adapter=adapter,
            )
            self._enqueue([Task(id, next(self._calls), request, listener, self._clock(), is_pin=True)])
        return listener.future

    def load_adapter(self, adapter: Adapter) -> AdapterHandle:
        """Waits for the step under way. If the back end refuses the adapter, that is raised here."""
        return self._loop.call(lambda: self._adapters.load(adapter))

    def export(self, id: int, skip: int = 0) -> Shipment | None:
        """Copies a pinned prompt, as in `Shipment.of`, and unpins it. None if it is pinned no longer."""

        def export() -> Shipment | None:
            pin = self._roster.pinned.get(id)
            try:
                return Shipment.of(pin.lease, self._backend, skip) if pin else None
            finally:
                self._roster.cancel(id)

        return self._loop.call(export)

    def unload_adapter(self, handle: AdapterHandle) -> None:
        """Frees its slot once no request or pin uses it. It does not wait for that."""

        def unload() -> None:
            if not self._loop.failure:
                self._adapters.unload(handle)

        self._loop.post(unload)

    @property
    def backend(self) -> Backend:
        """For measuring. Call it only while the engine is idle, or from a stand-in."""
        return self._backend

    @contextmanager
    def steps_through(self, stand_in: Callable[[Step], StepHandle]) -> Iterator[None]:
        """Meanwhile steps go to `stand_in`, on the engine's thread, and not to the back end."""
        self._stepper.stand_in = stand_in
        try:
            yield
        finally:
            self._stepper.stand_in = None

    def status(self) -> EngineStatus:
        running = len({sequence.task for sequence in self._roster.running.copy()})
        batch_sizes = dict(self._meter.batch_sizes)
        return EngineStatus(
            waiting=max(self._loop.unreceived + len(self._roster.tasks) - running, 0),
            running=running,
            failure=self._loop.failure,
            steps=sum(batch_sizes.values()),
            batch_sizes=batch_sizes,
            predictor_error=self._predictor.error,
        )

    def profile(self) -> dict[str, Any]:
        return self._current_profile().report()

    def profile_counts(self) -> dict[str, Any]:
        return self._current_profile().counts()

    def reset_profile(self) -> None:
        self._meter.reset_profile()

    def cache_stats(self) -> CacheStats:
        return self._cache.stats(self._roster.preemptions)

    def cache_events(self, timeout: float | None) -> list[CacheEvent]:
        return self._cache.events.read(timeout)

    def close(self) -> None:
        """Cancels open requests, finishes writing the disk tier, and closes the back end."""
        self._loop.close()

    def _current_profile(self) -> Profile:
        profile = self._meter.profile
        if card := self._backend.device_memory:
            profile.peak_gpu_bytes = card.peak()
            profile.gpu_has_own_memory = not card.is_shared
        return profile

    def _enqueue(self, tasks: list[Task]) -> None:
        sequences = [_first_sequence(task, self._clock) for task in tasks]
        for sequence in sequences:
            if shipment := sequence.task.request.shipment:
                shipment.check(self._backend, sequence.history, BLOCK_TOKENS)
        self._loop.enqueue(sequences)

    def _unpin(self, id: int) -> None:
        self.cancel(id)
        self._loop.catch_up()
