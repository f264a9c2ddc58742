"""The engine's thread, and the calls that other threads may make on it."""

import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from queue import Empty, SimpleQueue
from typing import Any

from fleetwing.backends.base import BLOCK_TOKENS, Backend
from fleetwing.cache.disk import BlockFolder
from fleetwing.cache.events import CacheEvent
from fleetwing.cache.manager import KVCache
from fleetwing.cache.persistence import DiskTier
from fleetwing.cache.stats import CacheStats
from fleetwing.engine.memory import plan_memory
from fleetwing.engine.options import EngineOptions
from fleetwing.engine.pins import Pin, PinListener
from fleetwing.engine.profile import Profile
from fleetwing.engine.request import Listener, TokenRequest
from fleetwing.engine.scheduler import Scheduler
from fleetwing.engine.sequence import Sequence
from fleetwing.engine.stepping import run_step
from fleetwing.errors import EngineError

logger = logging.getLogger("fleetwing")

DEFAULT_DISK_BYTES = 4 << 30
_DISK_POLL_SECONDS = 0.005  # how often an otherwise idle engine feeds the disk, while blocks wait for it


class Engine:
    """Owns the back end. Every method is safe on any thread.

    Only the engine's own thread touches the scheduler, the cache and the back end. Others post it
    commands, which it runs between steps.
    """

    def __init__(self, backend: Backend, options: EngineOptions, trained_context: int) -> None:
        plan = plan_memory(backend, options, trained_context)
        backend.allocate_kv([group.blocks for group in plan.groups])
        disk = None
        if options.kv_cache_dir is not None:
            folder = BlockFolder(options.kv_cache_dir, options.kv_disk_size or DEFAULT_DISK_BYTES)
            disk = DiskTier(folder, backend)
        self.max_model_len = plan.max_model_len
        self._backend = backend
        self._cache = KVCache(
            plan.groups,
            backend,
            block_tokens=BLOCK_TOKENS,
            step_tokens=options.max_step_tokens,
            reuse=options.prefix_caching,
            disk=disk,
            event_capacity=options.cache_event_capacity,
        )
        self._cache.events.flush()
        self._scheduler = Scheduler(self._cache, options)
        self._profile = Profile()
        self._ids = itertools.count()
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        # Once `_stopped` is set, under this lock, no command that needs an answer is posted.
        # It is reentrant because a finalizer may call `close` on a thread that is inside `submit`.
        self._gate = threading.RLock()
        self._stopped: str | None = None
        self._thread = threading.Thread(target=self._run, name="fleetwing-engine", daemon=True)
        self._thread.start()

    def submit(self, requests: list[tuple[TokenRequest, Listener]]) -> list[int]:
        """Queues the requests together and gives their ids. The caller has checked tokens and lengths."""
        sequences = [Sequence(next(self._ids), request, listener) for request, listener in requests]
        self._enqueue(sequences)
        return [sequence.id for sequence in sequences]

    def cancel(self, id: int) -> None:
        """Ends a request before the next step. One that has already ended is left alone."""
        if not self._stopped:
            self._commands.put(lambda: self._scheduler.cancel(id))

    def pin(self, prompt: list[int], cache_salt: str | None) -> Future[Pin]:
        """Computes a prefix and holds it. One that cannot be held logs a warning and has no tokens."""
        id = next(self._ids)
        pin = Pin(len(prompt), lambda: id in self._scheduler.pinned, lambda: self._unpin(id))
        listener = PinListener(pin, lambda: self._stopped)
        if not self._cache.reuse:
            listener.settle("prefix_caching is off")
        elif not 0 < len(prompt) <= self.max_model_len:
            listener.settle(f"it has {len(prompt)} tokens, and max_model_len is {self.max_model_len}")
        else:
            request = TokenRequest(prompt=prompt, max_tokens=0, cache_salt=cache_salt)
            self._enqueue([Sequence(id, request, listener, is_pin=True)])
        return listener.future

    def profile(self) -> dict[str, Any]:
        return self._profile.report()

    def reset_profile(self) -> None:
        self._profile = Profile()

    def cache_stats(self) -> CacheStats:
        return self._cache.stats(self._scheduler.preemptions)

    def cache_events(self, timeout: float | None) -> list[CacheEvent]:
        return self._cache.events.read(timeout)

    def close(self) -> None:
        """Cancels open requests, finishes writing the disk tier, and closes the back end."""
        with self._gate:
            self._stopped = self._stopped or "The engine is closed"
        self._commands.put(lambda: None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _post(self, command: Callable[[], object]) -> bool:
        with self._gate:
            if self._stopped:
                return False
            self._commands.put(command)
            return True

    def _enqueue(self, sequences: list[Sequence]) -> None:
        by_id = {sequence.id: sequence for sequence in sequences}
        if not self._post(lambda: self._scheduler.waiting.update(by_id)):
            raise EngineError(self._stopped)

    def _unpin(self, id: int) -> None:
        self.cancel(id)
        done = threading.Event()
        if threading.current_thread() is not self._thread and self._post(done.set):
            done.wait()

    def _run(self) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(self._backend.close)
            cleanup.callback(self._cache.events.close)
            if disk := self._cache.disk:
                cleanup.callback(disk.close)
            try:
                self._loop()
                self._cancel_all()
                if disk:
                    disk.flush()
            except BaseException as error:
                logger.exception("The engine failed")
                self._fail_all(f"The engine failed: {type(error).__name__}: {error}")

    def _loop(self) -> None:
        scheduler, cache, commands = self._scheduler, self._cache, self._commands
        while not self._stopped:
            if not commands.empty():
                commands.get()()
                continue
            cache.refresh()
            if scheduler.running or scheduler.waiting:
                run_step(scheduler, cache, self._backend, self._profile)
            else:
                self._sleep()

    def _sleep(self) -> None:
        disk = self._cache.disk
        try:
            command = self._commands.get(timeout=_DISK_POLL_SECONDS if disk and disk.backlog else None)
        except Empty:
            return
        command()

    def _cancel_all(self) -> None:
        while not self._commands.empty():
            self._commands.get()()
        scheduler = self._scheduler
        for id in [*scheduler.running, *scheduler.waiting, *scheduler.pinned]:
            scheduler.cancel(id)

    def _fail_all(self, message: str) -> None:
        """Answers every open request without touching the cache, whose state is now unknown."""
        with self._gate:
            self._stopped = message
        scheduler = self._scheduler
        scheduler.pinned.clear()
        while True:  # Commands run only with nothing running, so that they cannot reach the cache either.
            sequences = [*scheduler.running.values(), *scheduler.waiting.values()]
            scheduler.running.clear()
            scheduler.waiting.clear()
            for sequence in sequences:
                sequence.error = message
                sequence.report("error")
            if self._commands.empty():
                return
            self._commands.get()()
