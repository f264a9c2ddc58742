"""The one bridge between an event loop and our threads, for `AsyncLLM` and the server alike.

Work that grows with a request goes out to a worker thread through `run_in_thread`. Results come back from the
engine's thread through `results_of`, and a stream's deltas through an `OutputCollector`. The engine only ever
appends to that, so no reader can hold it up, and what a slow reader has yet to take is compressed.
"""

import asyncio
import pickle
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from fleetwing.engine.request import EngineClient
from fleetwing.errors import RequestError
from fleetwing.frontend.cancellation import cancellable
from fleetwing.frontend.handle import PoolingHandle, RequestHandle
from fleetwing.frontend.output_processor import OutputProcessor
from fleetwing.frontend.pooling import PoolingCall
from fleetwing.frontend.renderer import Renderer
from fleetwing.frontend.runtime import BaseRuntime
from fleetwing.frontend.text.messages import with_images
from fleetwing.results import Delta

# The engine hands out a step's tokens one by one, holding the GIL. Waiting this long lets it finish and
# return to native code, so the loop serves the whole step at once and does not fight it for the GIL.
_GATHER_SECONDS = 0.001
_DELTAS_AT_ONCE = 256  # With 20 alternatives to a token, writing so many takes the loop some 20 ms.
_MOST_PACED = 4096  # Beyond this the engine is far ahead of the pace, and memory matters more.

IndexedDelta = tuple[int, Delta]  # with the number of its prompt
_T = TypeVar("_T")
_wakers: WeakValueDictionary[asyncio.AbstractEventLoop, "_Waker"] = WeakValueDictionary()


async def run_in_thread(work: Callable[..., _T], *args: object, executor: Executor | None = None) -> _T:
    """Runs `work` off the loop. If the task is cancelled, a prompt that it is tokenizing is given up."""
    with cancellable():
        return await asyncio.get_running_loop().run_in_executor(executor, copy_context().run, work, *args)


async def load_images(renderer: Renderer, messages: object) -> Any:
    """The messages with each image loaded. Await it before preparing them, so no worker waits for one."""
    futures = []
    for future in renderer.image_futures(messages) if renderer.takes_images else ():
        with suppress(RequestError):  # The renderer raises it again, and says which part it is.
            await asyncio.wrap_future(future)
        futures.append(future)
    return with_images(messages, [future.result() for future in futures])


async def results_of(processors: Sequence[RequestHandle[_T]]) -> list[_T]:
    """Waits for every prompt to finish. If all have, it does not suspend, and so cannot be cancelled."""
    futures = (processor.future for processor in processors)
    return [future.result() if future.done() else await asyncio.wrap_future(future) for future in futures]


async def run_pooling(
    runtime: BaseRuntime[EngineClient],
    call: PoolingCall,
    submit: Callable[[list[PoolingHandle]], object] | None = None,
    check: Callable[[list[PoolingHandle]], object] | None = None,
) -> None:
    """Keeps the engine a batch ahead, and holds the loop for no longer than one batch takes to submit.

    However it ends, none of the call's requests is left in the engine. `submit` stands in for the runtime's,
    and `check` sees each finished batch first.
    """
    running: deque[list[PoolingHandle]] = deque()
    batches = call.batches(runtime.pooling_batch)
    try:
        while (batch := next(batches, None)) or running:
            if batch:
                running.append(batch)
                (submit or runtime.submit)(batch)
            if not batch or len(running) > 1:
                await results_of(running[0][::-1])  # The last ends last, so the loop wakes once.
                if check:
                    check(running[0])
                call.take(running.popleft())
                await asyncio.sleep(0)
    finally:
        if not runtime.is_forked:
            left = [handle for batch in running for handle in batch if handle.request_id is not None]
            runtime.cancel(left)
            await results_of(left)


class OutputCollector:
    """The deltas of one call's prompts, as an event loop awaits them. Make it before submitting them.

    It holds only their futures. A cycle through the processors would keep a reply until some collection.
    """

    def __init__(
        self, processors: Sequence[OutputProcessor], observe_gap: Callable[[float], None] | None = None
    ) -> None:
        """`observe_gap` is given the seconds between a choice's tokens."""
        self._futures = [processor.future for processor in processors]
        loop = asyncio.get_running_loop()
        self._waker = _wakers.setdefault(loop, _Waker(loop))
        self._changed = asyncio.Event()
        self._backlog = _Backlog()
        self._observe_gap = observe_gap
        self._is_woken = False
        self._last_token_at: dict[tuple[int, int], float] = {}
        for number, processor in enumerate(processors):
            processor.on_delta = partial(self._add, number)

    async def deltas(self, pace: float | None = None) -> AsyncGenerator[list[IndexedDelta], None]:
        """Yields the deltas that have come since the last time, until every prompt has given its result.

        With `pace`, a choice's tokens come at least that many seconds apart, which smooths bursts. First
        tokens are never held, and neither is the rest once all prompts have finished.
        """
        unfinished = len(self._futures)
        pacer = Pacer(pace) if pace else None
        while unfinished:
            deltas = self._backlog.take()
            unfinished -= sum(delta.result is not None for _, delta in deltas)
            if pacer:
                flush = not unfinished or all(future.done() for future in self._futures)
                deltas = pacer.release(deltas, time.monotonic(), flush=flush)
            if deltas or self._is_woken:
                self._is_woken = False
                yield deltas
            if self._backlog:
                await asyncio.sleep(0)  # Sending waits only for a slow reader, and others need the loop too.
            elif pacer and pacer.next_release is not None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._next_change(), pacer.next_release - time.monotonic())
            elif unfinished:
                await self._next_change()

    def wake(self) -> None:
        """Makes `deltas` yield soon, even if nothing has come. Call it on the loop."""
        self._is_woken = True
        self._changed.set()

    async def _next_change(self) -> None:
        await self._changed.wait()
        self._changed.clear()

    def _add(self, number: int, delta: Delta) -> None:
        self._backlog.append((number, delta))
        self._waker.set_soon(self._changed)
        if self._observe_gap and delta.token_ids:
            now, choice = time.perf_counter(), (number, delta.index)
            if choice in self._last_token_at:
                self._observe_gap(now - self._last_token_at[choice])
            self._last_token_at[choice] = now


class Pacer:
    """Spaces out a stream: one delta of each choice per interval. A choice's first is never held."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._held: defaultdict[tuple[int, int], deque[IndexedDelta]] = defaultdict(deque)
        self._due: dict[tuple[int, int], float] = {}

    @property
    def next_release(self) -> float | None:
        return min((self._due[choice] for choice, held in self._held.items() if held), default=None)

    def release(self, arrived: Iterable[IndexedDelta], now: float, *, flush: bool) -> list[IndexedDelta]:
        """Takes new deltas, and gives those whose time has come."""
        for number, delta in arrived:
            self._held[number, delta.index].append((number, delta))
        flush = flush or sum(map(len, self._held.values())) > _MOST_PACED
        released: list[IndexedDelta] = []
        for choice, held in self._held.items():
            while held and (flush or now >= self._due.setdefault(choice, now)):
                released.append(held.popleft())
                _, delta = released[-1]
                # A token that shows nothing, such as half a character, must not delay the one that does.
                if delta.text or delta.reasoning or delta.tool_calls:
                    self._due[choice] = now + self._interval
        return released


class _Waker:
    """Sets a loop's events from another thread, waking the loop once for all those of a step."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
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
    """A queue of deltas from one thread to another. Few stay objects, which take up to 2 KB each."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._latest: list[IndexedDelta] = []
        # Compressed deltas, with those that carry a result, and so end their prompts, beside them.
        self._earlier: deque[tuple[bytes, list[IndexedDelta]]] = deque()

    def append(self, delta: IndexedDelta) -> None:
        with self._lock:
            if len(self._latest) == _DELTAS_AT_ONCE:
                plain = pickle.dumps([each for each in self._latest if not each[1].result])
                endings = [each for each in self._latest if each[1].result]
                self._earlier.append((zlib.compress(plain, 1), endings))
                self._latest = []
            self._latest.append(delta)

    def take(self) -> list[IndexedDelta]:
        """Removes and returns the earliest deltas."""
        with self._lock:
            if not self._earlier:
                taken, self._latest = self._latest, []
                return taken
            compressed, endings = self._earlier.popleft()
        return [*pickle.loads(zlib.decompress(compressed)), *endings]

    def __bool__(self) -> bool:
        return bool(self._latest or self._earlier)
