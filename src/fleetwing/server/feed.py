"""Carries a request's tokens from the engine's thread to the event loop.

The engine only ever appends, so no reader can hold it up. What a slow reader has yet to take is compressed.
"""

import asyncio
import pickle
import threading
import time
import zlib
from collections import deque
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import suppress
from functools import partial

from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.results import Delta, Result
from fleetwing.server.pacing import IndexedDelta, Pacer

# The engine hands out a step's tokens one by one, holding the GIL. Waiting this long lets it finish and
# return to native code, so the loop serves the whole step at once and does not fight it for the GIL.
_GATHER_SECONDS = 0.001
_PIECES_AT_ONCE = 256  # With 20 alternatives to a token, writing so many takes the loop some 20 ms.


class Waker:
    """Sets events from another thread, waking the loop once for all those of a step."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._due: deque[asyncio.Event] = deque()
        self._scheduled = False

    def set_soon(self, event: asyncio.Event) -> None:
        self._due.append(event)
        if not self._scheduled:
            self._scheduled = True
            with suppress(RuntimeError):  # The loop has closed, so no one is waiting.
                self._loop.call_soon_threadsafe(self._loop.call_later, _GATHER_SECONDS, self._set_due)

    def _set_due(self) -> None:
        # Cleared first: an event that is added meanwhile is either seen below or schedules another call.
        self._scheduled = False
        while self._due:
            self._due.popleft().set()


class _Backlog:
    """Pieces in order, from one thread to another. Few stay objects, which take up to 2 KB each."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: list[IndexedDelta] = []
        # Compressed pieces, with those that carry a result, and so end their prompts, beside them.
        self._earlier: deque[tuple[bytes, list[IndexedDelta]]] = deque()

    def append(self, piece: IndexedDelta) -> None:
        with self._lock:
            if len(self._latest) == _PIECES_AT_ONCE:
                plain = pickle.dumps([each for each in self._latest if not each[1].result])
                self._earlier.append(
                    (zlib.compress(plain, 1), [each for each in self._latest if each[1].result])
                )
                self._latest = []
            self._latest.append(piece)

    def take(self) -> list[IndexedDelta]:
        """The earliest ones."""
        with self._lock:
            if not self._earlier:
                taken, self._latest = self._latest, []
                return taken
            compressed, ending = self._earlier.popleft()
        return [*pickle.loads(zlib.decompress(compressed)), *ending]

    def __bool__(self) -> bool:
        return bool(self._latest or self._earlier)


class OutputCollector:
    """The jobs of one HTTP request. Make it before submitting them."""

    def __init__(self, processors: Sequence[OutputProcessor], waker: Waker) -> None:
        self._jobs = processors
        self._waker = waker
        self._changed = asyncio.Event()
        self._pieces = _Backlog()
        self._drawn_at: dict[tuple[int, int], float] = {}
        for job in processors:
            job.future.add_done_callback(lambda _: waker.set_soon(self._changed))

    async def results(self) -> list[Result]:
        while not self._has_ended():
            await self._next_change()
        return [job.future.result() for job in self._jobs]

    def record_deltas(self, observe_gap: Callable[[float], None]) -> None:
        """Call this before submitting, to use `pieces`."""
        for number, job in enumerate(self._jobs):
            job.on_delta = partial(self._add, observe_gap, number)

    async def pieces(self, pace: float | None) -> AsyncGenerator[list[IndexedDelta], None]:
        """Yields what has come since the last time, until every job has given its result.

        With `pace`, a choice's tokens come at least that many seconds apart, which smooths bursts. First
        tokens are never held, and neither is the rest once the jobs have ended.
        """
        unfinished = len(self._jobs)
        pacer = Pacer(pace) if pace else None
        while unfinished:
            pieces = self._pieces.take()
            unfinished -= sum(delta.result is not None for _, delta in pieces)
            if pacer:
                pieces = pacer.release(pieces, time.monotonic(), flush=not unfinished or self._has_ended())
            if pieces:
                yield pieces
            if self._pieces:
                await asyncio.sleep(0)  # Sending waits only for a slow reader, and others need the loop too.
            elif not unfinished:
                return
            elif pacer and pacer.next_release is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._next_change(), pacer.next_release - time.monotonic())
            else:
                await self._next_change()

    def close(self) -> None:
        """Breaks the cycles through the jobs, so that a reply is freed now and not at some collection."""
        self._jobs = ()

    def _has_ended(self) -> bool:
        return all(job.future.done() for job in self._jobs)

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    def _add(self, observe_gap: Callable[[float], None], number: int, delta: Delta) -> None:
        self._pieces.append((number, delta))
        self._waker.set_soon(self._changed)
        if delta.token_ids:
            now, choice = time.perf_counter(), (number, delta.index)
            if choice in self._drawn_at:
                observe_gap(now - self._drawn_at[choice])
            self._drawn_at[choice] = now
