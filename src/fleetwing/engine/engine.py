"""Puts an engine together, and gives it a thread of its own.

Only that thread touches the queues, the cache and the runners. Other threads call `Engine`, which posts it
commands, and it runs those between two steps of the `EngineCore`.
"""

import itertools
import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from fleetwing.backends.base import BlocksLost, BlockStore, ModelRunner
from fleetwing.backends.step import BLOCK_TOKENS, MOST_RECURRENT_NODES, Step, StepHandle
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.cache.events import CacheEvent, CacheStats
from fleetwing.cache.tiers.disk import BlockFolder, DiskTier
from fleetwing.cache.tiers.transfer import KVTransfer
from fleetwing.config import EngineConfig
from fleetwing.engine.adapters import AdapterSlots
from fleetwing.engine.core import EngineCore
from fleetwing.engine.cost_model import CostModel
from fleetwing.engine.encoder import EncoderRuns, EncoderScheduler
from fleetwing.engine.fairness import FairShares
from fleetwing.engine.memory import MemoryPlan
from fleetwing.engine.pins import Pin, PinListener
from fleetwing.engine.policy import OverlapPolicy, PipelinePolicy, choose_policy
from fleetwing.engine.pooling import NO_POOLING_BESIDE_EAGLE, Pooler, PoolingStrategy
from fleetwing.engine.queues import RequestQueues
from fleetwing.engine.request import AdapterHandle, EngineRequest, EngineStatus, Listener
from fleetwing.engine.scheduler import Scheduler
from fleetwing.engine.sequence import CallId, Sequence, SequenceGroup
from fleetwing.engine.stats import Profile, StepRecorder
from fleetwing.engine.strategies import choose_strategy
from fleetwing.engine.strategies.guides import GuideScheduler
from fleetwing.engine.verifier import Verifier
from fleetwing.errors import EngineError, RequestError
from fleetwing.ir.program import Graph
from fleetwing.models.media import MediaSpan
from fleetwing.sources.adapters import Adapter
from fleetwing.speculation.drafters.base import Drafter
from fleetwing.speculation.drafters.model import DraftModel
from fleetwing.speculation.sizing import choose_sizer
from fleetwing.speculation.speculator import Speculator

logger = logging.getLogger("fleetwing")

DEFAULT_DISK_BYTES = 4 << 30
_DISK_POLL_SECONDS = 0.005  # how often an otherwise idle engine feeds the disk, while blocks wait for it

T = TypeVar("T")


class Engine:
    """A model's runner, cache and scheduler, on their own thread. Every method is safe on any thread."""

    def __init__(
        self,
        runner: ModelRunner,
        config: EngineConfig,
        plan: MemoryPlan,
        clock: Callable[[], float] = time.perf_counter,
        *,
        drafters: list[Drafter] | None = None,
        draft: DraftModel | None = None,
        encoder: Graph | None = None,
        pooler: Pooler | None = None,
        round_trip: Callable[[], float] | None = None,
    ) -> None:
        """`draft` is the model behind one of the `drafters`. `round_trip` is for a model on two machines."""
        if draft:
            draft.allocate(
                plan.draft_blocks, plan.draft_states, config.max_step_tokens, config.prefix_caching
            )
        runner.store.allocate([group.blocks for group in plan.groups])
        self.max_model_len = plan.max_model_len
        self.groups = plan.groups
        self.image_bytes = plan.image_bytes
        self.prompt_chars = plan.prompt_chars
        self.runner = runner  # for measuring: step it only while the engine is idle, or from a stand-in
        self._cache = cache = _open_cache(plan, runner.store, config)
        self._clock, self.pooler = clock, pooler
        self._ids, self._calls = itertools.count(), itertools.count()
        self._adapters = AdapterSlots(runner, plan.spare_bytes)
        reserves = config.admission == "reserve"
        self._queues = queues = RequestQueues(cache, self._adapters, self._ids, clock, reserves)

        self._cost_model = cost_model = CostModel(
            cache.attention_work,
            runner.weight_bytes,
            round_trip,
            runner.cheap_rows,
            runner.program.reading_factor,
        )
        self._has_draft = draft is not None
        self._recorder = recorder = StepRecorder(Profile(self._has_draft), cost_model, clock())
        policy = choose_policy(config, cost_model, clock, overlaps=runner.overlaps)
        overlap = PipelinePolicy(config) if round_trip else OverlapPolicy(config)
        shares = FairShares(queues, cache, config.max_batch_size)
        scheduler = Scheduler(queues, cache, shares, policy, overlap)

        verifier = encoding = None
        if drafters:
            rests = runner.overlaps and overlap.runs_ahead
            nodes = MOST_RECURRENT_NODES if runner.program.recurrent_ops else config.max_step_tokens
            speculator = Speculator(drafters, choose_sizer(config, cost_model, nodes))
            verifier = Verifier(speculator, cost_model, cache, config.max_step_tokens, nodes, rests)
        if encoder:
            runs = EncoderRuns(runner, self._adapters, clock)
            encoding = EncoderScheduler(encoder, runner, queues, cache, plan, runs)
        guides = GuideScheduler(queues, cache)
        self._core = EngineCore(
            scheduler, queues, cache, runner, guides, encoding, verifier, recorder, clock, pooler
        )
        self._loop = EngineLoop(self._core, [runner, draft.runner] if draft else [runner])

    def submit(self, requests: list[tuple[EngineRequest, Listener]], *, pinning: bool = False) -> list[int]:
        """Queues the requests together and returns their ids. The caller has checked tokens and lengths.

        With `pinning` each samples one token at most, and holds its prompt until `export` or `cancel`.
        """
        now, call = self._clock(), next(self._calls)
        sequences = [
            self._first_sequence(next(self._ids), request.call or call, request, listener, now, pinning)
            for request, listener in requests
        ]
        self._loop.enqueue(sequences)
        return [sequence.id for sequence in sequences]

    def cancel(self, id: int) -> None:
        """Ends a request before the next step. One that has already ended is left alone."""
        self._loop.cancel(id)

    def pin(
        self,
        prompt: list[int],
        cache_salt: str | None,
        adapter: AdapterHandle | None = None,
        *,
        media: tuple[MediaSpan, ...] = (),
        boundaries: tuple[int, ...] = (),
    ) -> Future[Pin]:
        """Computes a prefix and holds it. One that cannot be held logs a warning and has no tokens."""
        id = next(self._ids)
        pin = Pin(len(prompt), lambda: id in self._queues.pinned, lambda: self._unpin(id))
        listener = PinListener(pin, lambda: self._loop.stopped)
        if not self._cache.reuse:
            listener.settle("prefix_caching is off")
        elif not 0 < len(prompt) <= self.max_model_len:
            listener.settle(f"it has {len(prompt)} tokens, and max_model_len is {self.max_model_len}")
        else:
            request = EngineRequest(
                prompt=prompt,
                max_tokens=0,
                media=media,
                cache_salt=cache_salt,
                adapter=adapter,
                boundaries=boundaries,
            )
            sequence = self._first_sequence(id, next(self._calls), request, listener, self._clock(), True)
            self._loop.enqueue([sequence])
        return listener.future

    def load_adapter(self, adapter: Adapter) -> AdapterHandle:
        """Waits for the step under way. If the runner refuses the adapter, that is raised here."""
        return self._loop.call(lambda: self._adapters.load(adapter))

    def export(self, id: int, skip: int = 0) -> KVTransfer | None:
        """Copies a pinned prompt, less its first `skip` blocks, and unpins it. None if it is not pinned."""

        def export() -> KVTransfer | None:
            pin = self._queues.pinned.get(id)
            try:
                return self._cache.export(pin.id, skip) if pin else None
            finally:
                self._queues.cancel(id)

        return self._loop.call(export)

    def unload_adapter(self, handle: AdapterHandle) -> None:
        """Frees its slot once no request or pin uses it. It does not wait for that."""

        def unload() -> None:
            if not self._loop.failure:
                self._adapters.unload(handle)

        self._loop.post(unload)

    @contextmanager
    def steps_through(self, stand_in: Callable[[Step], StepHandle]) -> Iterator[None]:
        """Meanwhile steps go to `stand_in`, on the engine's thread, and not to the runner."""
        self._core.stand_in = stand_in
        try:
            yield
        finally:
            self._core.stand_in = None

    def status(self) -> EngineStatus:
        running = len({sequence.group for sequence in self._queues.running.copy()})
        batch_sizes = dict(self._recorder.batch_sizes)
        return EngineStatus(
            waiting=max(self._loop.unreceived + len(self._queues.groups) - running, 0),
            running=running,
            failure=self._loop.failure,
            steps=sum(batch_sizes.values()),
            batch_sizes=batch_sizes,
            predictor_error=self._cost_model.error,
        )

    def profile(self) -> dict[str, Any]:
        return self.current_profile().report()

    def current_profile(self) -> Profile:
        profile = self._recorder.profile
        if gpu := self.runner.device.memory:
            profile.peak_gpu_bytes = gpu.peak()
            profile.gpu_has_own_memory = not gpu.is_shared
        return profile

    def reset_profile(self) -> None:
        self._recorder.profile = Profile(self._has_draft)

    def cache_stats(self) -> CacheStats:
        return self._cache.stats(self._queues.preemptions)

    def cache_events(self, timeout: float | None) -> list[CacheEvent]:
        return self._cache.events.read(timeout)

    def close(self) -> None:
        """Cancels open requests, finishes writing the disk tier, and closes the runners."""
        self._loop.close()

    def _first_sequence(
        self, id: int, call: CallId, request: EngineRequest, listener: Listener, now: float, is_pin: bool
    ) -> Sequence:
        group = SequenceGroup(id, call, request, listener, now, is_pin=is_pin)
        hashes = request.hashes(group.layout.extra_ids if group.layout else ())
        if request.kv_transfer:
            request.kv_transfer.check(self.runner.store, hashes)
        if request.pool_from is not None:
            if not self.pooler:
                raise RequestError(NO_POOLING_BESIDE_EAGLE)
            return Sequence(id, group, hashes, PoolingStrategy(self.pooler, request.pool_from))
        sequence = Sequence(id, group, hashes, choose_strategy(request, self._clock))
        if request.prompt_logprobs is not None:
            sequence.unscored = len(request.prompt) - request.prompt_logprobs_from
        return sequence

    def _unpin(self, id: int) -> None:
        self.cancel(id)
        with suppress(EngineError):  # An engine that stops lets go of its pins.
            self._loop.call(lambda: None)  # Commands run in order, so this waits for the cancellation.


class EngineLoop:
    """The engine's thread. It runs from the moment it is made, and closes the runners when it stops."""

    def __init__(self, core: EngineCore, runners: list[ModelRunner]) -> None:
        self._core, self._queues, self._cache = core, core.queues, core.cache
        self._runners = runners
        self._submitted = self._received = 0
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        # Once `stopped` is set, under this lock, no command that needs an answer is posted.
        # It is reentrant because a finalizer may call `close` on a thread that is inside `submit`.
        self._gate = threading.RLock()
        self.stopped: str | None = None
        self.failure: str | None = None
        self._thread = threading.Thread(target=self._run, name="fleetwing-engine", daemon=True)
        self._thread.start()

    @property
    def unreceived(self) -> int:
        """How many requests are still among the commands."""
        return self._submitted - self._received

    def enqueue(self, sequences: list[Sequence]) -> None:
        with self._gate:
            if not self.post(lambda: self._receive(sequences)):
                raise EngineError(self.stopped)
            self._submitted += len(sequences)

    def cancel(self, id: int) -> None:
        if not self.stopped:
            self._commands.put(lambda: self._queues.cancel(id))

    def post(self, command: Callable[[], object]) -> bool:
        """Has the command run between steps. False if the engine has stopped."""
        with self._gate:
            if self.stopped:
                return False
            self._commands.put(command)
            return True

    def call(self, work: Callable[[], T]) -> T:
        """Does the work between steps, and waits for its result or its exception."""
        done: Future[T] = Future()

        def command() -> None:
            try:
                if self.stopped:
                    raise EngineError(self.stopped)
                done.set_result(work())
            except Exception as error:
                done.set_exception(error)

        if threading.current_thread() is self._thread:
            command()
        elif not self.post(command):
            raise EngineError(self.stopped)
        return done.result()

    def close(self) -> None:
        with self._gate:
            self.stopped = self.stopped or "The engine is closed"
        self._commands.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _receive(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            self._received += 1
            if self.failure:
                sequence.group.refuse(self.failure, self._core.clock())
            else:
                self._queues.add(sequence)

    def _run(self) -> None:
        with ExitStack() as cleanup:
            for runner in self._runners:
                cleanup.callback(runner.close)
            cleanup.callback(self._cache.close)
            cleanup.callback(self._core.close)
            cleanup.callback(self._cache.events.close)
            if disk := self._cache.disk:
                cleanup.callback(disk.close)
            try:
                self._step_until_stopped()
                self._run_last_commands()
                for id in [*self._queues.groups, *self._queues.pinned]:
                    self._queues.cancel(id)
                with suppress(BlocksLost):
                    self._cache.flush()
            except BaseException as error:
                logger.exception("The engine failed")
                self._fail_all(f"The engine failed: {type(error).__name__}: {error}")

    def _step_until_stopped(self) -> None:
        queues, core, cache, commands = self._queues, self._core, self._cache, self._commands
        while not self.stopped:
            if not commands.empty():
                commands.get()()
                continue
            try:
                cache.refresh()
                if queues.groups or core.in_flight:
                    core.step()
                else:
                    self._sleep()
            except BlocksLost as loss:
                core.start_over(loss)

    def _sleep(self) -> None:
        disk = self._cache.disk
        try:
            command = self._commands.get(timeout=_DISK_POLL_SECONDS if disk and disk.backlog else None)
        except Empty:
            return
        command()

    def _fail_all(self, message: str) -> None:
        """Answers every request without touching the cache, whose state is unknown."""
        with self._gate:
            self.stopped = self.failure = message
        self._queues.abandon(message)
        self._run_last_commands()

    def _run_last_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()


def _open_cache(plan: MemoryPlan, store: BlockStore, config: EngineConfig) -> KVCacheCoordinator:
    disk = None
    if config.kv_cache_dir is not None:
        folder = BlockFolder(config.kv_cache_dir, config.kv_disk_size or DEFAULT_DISK_BYTES)
        disk = DiskTier(folder, store)
    cache = KVCacheCoordinator(
        plan.groups,
        store,
        block_tokens=BLOCK_TOKENS,
        step_tokens=plan.step_tokens,
        reuse=config.prefix_caching,
        disk=disk,
        event_capacity=config.cache_event_capacity,
    )
    cache.events.flush()
    return cache
