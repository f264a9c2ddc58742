"""The engine's thread. Only it touches the roster, the cache and the back ends.

Other threads post it commands, which it runs between steps.
"""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from fleetwing.backends.base import Backend, BlocksLost
from fleetwing.cache.manager import KVCache
from fleetwing.engine.roster import Roster
from fleetwing.engine.sequence import Sequence
from fleetwing.engine.stepping import Stepper
from fleetwing.errors import EngineError

logger = logging.getLogger("fleetwing")

_DISK_POLL_SECONDS = 0.005  # how often an otherwise idle engine feeds the disk, while blocks wait for it

T = TypeVar("T")


class Loop:
    """Runs from the moment it is made, and closes the back ends when it stops."""

    def __init__(
        self,
        roster: Roster,
        stepper: Stepper,
        cache: KVCache,
        backends: list[Backend],
        clock: Callable[[], float],
    ) -> None:
        self._roster = roster
        self._stepper = stepper
        self._cache = cache
        self._backends = backends
        self._clock = clock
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
            self._commands.put(lambda: self._roster.cancel(id))

    def post(self, command: Callable[[], object]) -> bool:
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

    def catch_up(self) -> None:
        """Waits until the commands posted so far have run."""
        done = threading.Event()
        if threading.current_thread() is not self._thread and self.post(done.set):
            done.wait()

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
                sequence.task.refuse(self.failure, self._clock())
            else:
                self._roster.add(sequence)

    def _run(self) -> None:
        with ExitStack() as cleanup:
            for backend in self._backends:
                cleanup.callback(backend.close)
            cleanup.callback(self._stepper.close)
            cleanup.callback(self._cache.events.close)
            if disk := self._cache.disk:
                cleanup.callback(disk.close)
            try:
                self._turn_until_stopped()
                self._cancel_all()
                if disk:
                    with suppress(BlocksLost):
                        disk.flush()
            except BaseException as error:
                logger.exception("The engine failed")
                self._fail_all(f"The engine failed: {type(error).__name__}: {error}")

    def _turn_until_stopped(self) -> None:
        roster, stepper, cache, commands = self._roster, self._stepper, self._cache, self._commands
        while not self.stopped:
            if not commands.empty():
                commands.get()()
                continue
            try:
                cache.refresh()
                if roster.tasks or stepper.in_flight:
                    stepper.step()
                else:
                    self._sleep()
            except BlocksLost as loss:
                stepper.start_over(loss)

    def _sleep(self) -> None:
        disk = self._cache.disk
        try:
            command = self._commands.get(timeout=_DISK_POLL_SECONDS if disk and disk.backlog else None)
        except Empty:
            return
        command()

    def _cancel_all(self) -> None:
        self._run_last_commands()
        for id in [*self._roster.tasks, *self._roster.pinned]:
            self._roster.cancel(id)

    def _fail_all(self, message: str) -> None:
        """The cache's state is now unknown, so nothing may touch it."""
        with self._gate:
            self.stopped = self.failure = message
        self._roster.abandon(message)
        self._run_last_commands()

    def _run_last_commands(self) -> None:
        while not self._commands.empty():
            self._commands.get()()
