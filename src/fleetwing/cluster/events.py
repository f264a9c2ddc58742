"""Gathers a replica's events for the driver, so that one report carries a step's worth or more."""

import asyncio
import dataclasses
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress

from fleetwing.backends.base import widest_group
from fleetwing.backends.step import BLOCK_TOKENS, SampleResult
from fleetwing.cache.events import BlocksRemoved, BlocksStored
from fleetwing.cluster.messages import Json, ReplicaEvent, pack_outcome
from fleetwing.cluster.router import snapshot_mark
from fleetwing.engine.engine import Engine
from fleetwing.engine.request import EngineRequest, FinishedRequest, Listener
from fleetwing.results import FinishReason

# The least time from one report to the next, by the kind of event that waits. A report costs the two
# processes some milliseconds, which on a CPU come out of the engines' time.
AT_ONCE, STREAMED, UNHURRIED = 0.0, 0.05, 0.25
_GATHER_SECONDS = 0.001  # lets the engine hand out the rest of its step


class EventBuffer:
    """The events that wait for the next report. Any thread may add, and the loop that made it takes."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._events: deque[ReplicaEvent] = deque()
        self._interval = UNHURRIED
        self._hurried = asyncio.Event()
        self._taken_at = self._loop.time()

    def add(self, events: Sequence[ReplicaEvent], interval: float = AT_ONCE) -> None:
        """Events that are added together are taken together."""
        self._events.extend(events)
        if interval < self._interval:
            self._interval = interval
            with suppress(RuntimeError):  # The loop has closed.
                self._loop.call_soon_threadsafe(self._hurried.set)

    async def take(self) -> list[ReplicaEvent]:
        while (due := self._taken_at + self._interval) > self._loop.time():
            self._hurried.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout_at(due):
                    await self._hurried.wait()
        await asyncio.sleep(_GATHER_SECONDS)
        # First: an event that is added meanwhile is either taken below or hurries the next report.
        self._interval, self._taken_at = UNHURRIED, self._loop.time()
        return [self._events.popleft() for _ in range(len(self._events))]


class EventRelay:
    """An attempt's listener, which turns the engine's calls into events.

    It passes tokens to a local `reader` too, so that a stop string ends a choice without a round trip. A
    pooling request has neither.
    """

    def __init__(
        self,
        attempt: int,
        request: EngineRequest,
        reader: Listener | None,
        buffer: EventBuffer,
        streams: bool,
    ) -> None:
        self._attempt = attempt
        self._reader = reader
        self._buffer = buffer
        self._interval = AT_ONCE if streams else UNHURRIED  # A first token is never held back.
        self._transfer = request.kv_transfer
        # The engine replays the tokens of earlier attempts, which the driver has.
        self._replayed = [len(tokens) for tokens in request.given] or [0] * request.choices
        # A beam search cannot be resumed, so the driver must get all of its answer or none.
        self._held: list[ReplicaEvent] | None = [] if request.beam_width else None

    def on_token(self, choice: int, sampled: SampleResult) -> bool:
        if self._replayed[choice]:
            self._replayed[choice] -= 1
        else:
            self._tell((self._attempt, "token", choice, *sampled[:3]))
        return self._reader is not None and self._reader.on_token(choice, sampled)

    def on_choice_end(self, choice: int, reason: FinishReason) -> None:
        self._tell((self._attempt, "end", choice, reason))

    def on_finish(self, outcome: FinishedRequest) -> None:
        if self._transfer:
            self._transfer.spend()
        self._buffer.add([*(self._held or ()), (self._attempt, "finish", pack_outcome(outcome))])

    def _tell(self, event: ReplicaEvent) -> None:
        if self._held is None:
            self._buffer.add([event], self._interval)
            self._interval = max(self._interval, STREAMED)
        else:
            self._held.append(event)


class CacheMirror:
    """The hashes of the widest group's cached blocks, and a mark for each snapshot, for the router."""

    def __init__(self, engine: Engine) -> None:
        self.hashes: set[str] = set()
        self._engine = engine
        groups = engine.runner.store.groups
        self._group = widest_group(groups)
        self._states = len(groups) - 1 if groups[-1].is_recurrent else None
        self.needs_snapshots = self._states is not None
        self._marks: dict[str, str] = {}  # by the snapshot's hash
        self._marked: Counter[str] = Counter()
        self._next_id = 0

    def changes(self, with_events: bool) -> Json:
        """The hashes stored and removed since the last call, or nothing if the cache has not changed."""
        events = self._engine.cache_events(0)
        if not events:
            return {}
        # After missed events it is safer to forget blocks that are there than to promise some that are not.
        present: dict[str, bool] = {}
        if events[0].id != self._next_id:
            present, self._marks, self._marked = dict.fromkeys(self.hashes, False), {}, Counter()
        self._next_id = events[-1].id + 1
        for event in events:
            if isinstance(event, BlocksStored) and event.group == self._group:
                present.update((block.hash, True) for block in event.blocks)
            elif isinstance(event, BlocksRemoved) and event.group == self._group:
                present.update((each, False) for each in event.hashes)
            elif isinstance(event, BlocksStored | BlocksRemoved) and event.group == self._states:
                present.update(self._changed_marks(event))
        stored = [each for each, is_there in present.items() if is_there]
        self.hashes.difference_update(present)
        self.hashes.update(stored)
        return {
            "stored": stored,
            "removed": [each for each, is_there in present.items() if not is_there],
            "cache_events": list(map(dataclasses.asdict, events)) if with_events else [],
        }

    def _changed_marks(self, event: BlocksStored | BlocksRemoved) -> Iterator[tuple[str, bool]]:
        """Each mark that the event touches, and whether it still stands for a snapshot."""
        if isinstance(event, BlocksStored):
            [block] = event.blocks
            if last_full := block.hash if len(block.tokens) == BLOCK_TOKENS else event.parent:
                mark = self._marks[block.hash] = snapshot_mark(last_full)
                self._marked[mark] += 1
                yield mark, True
            return
        for mark in (self._marks.pop(each) for each in event.hashes if each in self._marks):
            self._marked[mark] -= 1
            if not self._marked[mark]:
                del self._marked[mark]
                yield mark, False
