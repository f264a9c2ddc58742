"""The order in which sequences without blocks get them. Each call has a line, and the lines take turns."""

import itertools
import logging
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from heapq import heapify, heappop, heappush
from operator import attrgetter

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.adapters import AdapterSlots
from fleetwing.engine.request import FinishReason
from fleetwing.engine.sequence import CallId, DecodeStrategy, Sequence, SequenceGroup

MOST_OVERTAKES = 7
_STALE_ALLOWANCE = 64

_PLACE = attrgetter("place")


class _CallQueue:
    """One call's waiting sequences. Those under way resume first; new ones go by priority, then by arrival.

    After `MOST_OVERTAKES` in a row have passed the oldest, it goes next, so no priority can starve another.
    """

    def __init__(self, turn: int) -> None:
        self.turn = turn  # when it began to wait, or last had one admitted
        self.is_overdue = False  # Other lines have passed it so often that its priority no longer counts.
        self.place: tuple[float, ...] = ()  # among the lines, lowest first
        self.prompt_tokens = 0
        self._resuming: list[Sequence] = []  # by rank; short, as nothing new starts while it has any
        self._new: OrderedDict[int, Sequence] = OrderedDict()  # by arrival
        self._heap: list[tuple[int, int]] = []  # deleted from lazily
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._new) + len(self._resuming)

    def add(self, sequence: Sequence) -> None:
        self.prompt_tokens += len(sequence.task.request.prompt)
        if sequence.task.turn is None:
            self._new[sequence.id] = sequence
            heappush(self._heap, (-sequence.task.request.priority, sequence.id))
        else:
            insort(self._resuming, sequence, key=attrgetter("rank"))

    def head(self) -> Sequence:
        if self._resuming:
            return self._resuming[0]
        if self._overtakes >= MOST_OVERTAKES:
            return next(iter(self._new.values()))
        while self._heap[0][1] not in self._new:
            heappop(self._heap)
        return self._new[self._heap[0][1]]

    def pop(self) -> None:
        head = self.head()
        if not self._resuming:
            self._overtakes = 0 if head.id == next(iter(self._new)) else self._overtakes + 1
        self.discard(head)

    def discard(self, sequence: Sequence) -> None:
        if self._new.pop(sequence.id, None):
            if len(self._heap) > 2 * len(self._new) + _STALE_ALLOWANCE:
                self._heap = [entry for entry in self._heap if entry[1] in self._new]
                heapify(self._heap)
        elif sequence in self._resuming:
            self._resuming.remove(sequence)
        else:
            return
        self.prompt_tokens -= len(sequence.task.request.prompt)

    def find_place(self) -> None:
        if self._resuming:
            self.place = (0, *self._resuming[0].rank)
        else:
            self.place = (1, -math.inf if self.is_overdue else -self.head().task.request.priority, self.turn)


class WaitingQueue:
    """Lines go in the order of their heads, by the same rules as within a line. Among equals they alternate.

    A line is *held up* from when its head is refused or preempted until one of its sequences is admitted.
    """

    def __init__(self) -> None:
        self.size = 0
        self.held_up: dict[CallId, int] = {}  # with how many sequences have gone past each since
        self._lines: OrderedDict[CallId, _CallQueue] = OrderedDict()  # longest without its turn first
        self._order: list[_CallQueue] = []  # by place
        self._turns = itertools.count()
        self._overtakes = 0

    def __contains__(self, call: CallId) -> bool:
        return call in self._lines

    def head(self, call: CallId) -> Sequence:
        return self._lines[call].head()

    def heads(self, most: int) -> list[Sequence]:
        return [line.head() for line in self._order[:most]]

    def prompt_tokens(self, call: CallId) -> int:
        return self._lines[call].prompt_tokens if call in self._lines else 0

    def held_up_before(self, call: CallId) -> Iterator[CallId]:
        lines = self._lines
        return (other for other in self.held_up if lines[other].place < lines[call].place)

    def add(self, sequence: Sequence) -> None:
        call = sequence.task.call
        if call not in self._lines:
            self._lines[call] = _CallQueue(next(self._turns))
        self._take_out(call).add(sequence)
        self._put_back(call)

    def pop(self, call: CallId) -> None:
        """Removes the call's head, which has been admitted."""
        for other in list(self.held_up_before(call)):
            self.held_up[other] += 1
        self.held_up.pop(call, None)
        line, oldest = self._take_out(call), next(iter(self._lines))
        if line.head().task.turn is None and not line.is_overdue:
            self._overtakes = 0 if call == oldest else self._overtakes + 1
        line.pop()
        line.turn, line.is_overdue = next(self._turns), False
        self._lines.move_to_end(call)
        self._put_back(call)
        if self._overtakes == MOST_OVERTAKES:
            self._overtakes = 0
            self._take_out(oldest).is_overdue = True
            self._lines.move_to_end(oldest)
            self._put_back(oldest)

    def discard(self, sequence: Sequence) -> None:
        if (call := sequence.task.call) in self._lines:
            self._take_out(call).discard(sequence)
            self._put_back(call)

    def _take_out(self, call: CallId) -> _CallQueue:
        """A line leaves the order while it changes."""
        line = self._lines[call]
        if line:
            del self._order[bisect_left(self._order, line.place, key=_PLACE)]
            self.size -= len(line)
        return line

    def _put_back(self, call: CallId) -> None:
        if line := self._lines[call]:
            line.find_place()
            insort(self._order, line, key=_PLACE)
            self.size += len(line)
        else:
            del self._lines[call]
            self.held_up.pop(call, None)


# MERGED: Who is waiting, running or pinned. Every move between them is made here, and `Scheduler` says when.


logger = logging.getLogger("fleetwing")

_RANK = attrgetter("rank")


class RequestQueues:
    """A sequence is running if it has a lease. One that has none is waiting, unless it has no gap either.

    A decoder knows it as `Branches`. If it `reserves`, it admits a request with room for the longest answer.
    """

    def __init__(
        self,
        cache: KVCacheCoordinator,
        adapters: AdapterSlots,
        ids: Iterator[int],
        clock: Callable[[], float],
        *,
        reserves: bool,
    ) -> None:
        self.tasks: dict[int, SequenceGroup] = {}  # every request that has not ended
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # by rank
        self.pinned: dict[int, Sequence] = {}  # by task: computed, and still holding their blocks
        self.preemptions = 0
        self._cache = cache
        self._adapters = adapters
        self._ids = ids
        self._clock = clock
        self._reserves = reserves
        # Sequences that did not fit, and how many blocks were free then. Any end clears it.
        self._stuck: dict[Sequence, int] = {}

    def add(self, sequence: Sequence) -> None:
        """Takes a new request, by its first sequence."""
        task, adapter = sequence.task, sequence.task.request.adapter
        if adapter and not self._adapters.acquire(adapter):
            task.refuse("The request's adapter has been unloaded", self._clock())
        else:
            self.tasks[task.id] = task
            self.waiting.add(sequence)

    def reservation(self, sequence: Sequence) -> int:
        """The length that it is to be promised room for, beyond the tokens that it has."""
        request = sequence.task.request
        # An answer grows by one token a step, and its last is never computed, unless tokens are forced.
        return len(request.prompt) + request.max_tokens - (request.guide is None) if self._reserves else 0

    def admit_next(self, call: CallId) -> Sequence:
        """Gives the head of the call's line a lease on all that is cached of it, or raises `OutOfBlocks`."""
        sequence = self.waiting.head(call)
        task, request = sequence.task, sequence.task.request
        is_new, is_guided = task.turn is None, request.guide is not None
        try:
            sequence.blocks = self._cache.admit(
                sequence.id,
                sequence.hashes,
                limit=self.reservation(sequence),
                in_chunks=is_guided or bool(request.given),
                max_reuse=sequence.max_reuse,
                prompt_length=len(request.prompt),
                retention=request.retention,
                shipment=request.shipment if is_new and not sequence.unscored else None,
            )
        except OutOfBlocks:
            self._note_stuck(sequence)
            raise
        if request.shipment:
            request.shipment.spend()
        if task.is_pin:  # Whoever takes the prompt up computes its last token again.
            sequence.blocks.slides_to = len(request.prompt) - 1
        self.waiting.pop(call)
        self._stuck.pop(sequence, None)
        if sequence.cached and not is_new:
            task.tokens_lost += max(sequence.cached - sequence.blocks.reused, 0)
        if is_new:
            task.turn, task.admitted_at = next(self._ids), self._clock()
            task.cached_tokens = sequence.blocks.reused
        insort(self.running, sequence, key=_RANK)
        return sequence

    def is_stuck(self, sequence: Sequence) -> bool:
        """Whether it did not fit, and nothing has come free since. Trying again would search the cache."""
        return self._cache.free_blocks <= self._stuck.get(sequence, -1)

    def preempt(self, victim: Sequence) -> None:
        """Releasing stores the victim's blocks, so it resumes from whatever of them survives."""
        self.running.remove(victim)
        self._cache.release(victim.id)
        self.preemptions += 1
        self._stuck.clear()
        self._requeue(victim)

    def fork(self, parent: Sequence, strategy: DecodeStrategy) -> Sequence:
        child = Sequence(next(self._ids), parent.task, parent.hashes.copy(), strategy)
        if parent.id in self._cache.live:
            with suppress(OutOfBlocks):
                child.blocks = self._cache.fork(parent.id, child.id, child.hashes)
                insort(self.running, child, key=_RANK)
        self.wake(child)
        return child

    def wake(self, sequence: Sequence) -> None:
        if sequence.id not in self._cache.live:
            self.waiting.add(sequence)

    def end(self, sequence: Sequence) -> None:
        if sequence.task.is_pin and sequence.task.id not in self.pinned:  # One choice holds for all.
            self.pinned[sequence.task.id] = sequence
            self._remove(sequence, self._cache.seal)
        else:
            self._remove(sequence, self._cache.release)

    def prune(self, sequence: Sequence) -> None:
        self._remove(sequence, self._cache.discard)

    def finish(self, task: SequenceGroup, reason: FinishReason) -> None:
        for sequence in list(task.sequences.values()):
            self._remove(sequence, self._cache.release)
        self._cache.events.flush()  # Whoever hears of the end finds the cache up to date.
        if task.id not in self.pinned:
            self._release_adapter(task)
        del self.tasks[task.id]
        task.report(reason, self._clock())

    def fail(self, task: SequenceGroup, error: str) -> None:
        task.error = error
        self.finish(task, "error")

    def cancel(self, id: int) -> None:
        """Ends a request, or lets go of a pin."""
        if task := self.tasks.get(id):
            self.finish(task, "cancelled")
        elif pin := self.pinned.pop(id, None):
            self._cache.release(pin.id)
            self._release_adapter(pin.task)
            self._stuck.clear()

    def start_over(self) -> None:
        """The back end has lost its blocks, so every sequence resumes from its tokens."""
        self._cache.forget()
        while self.running:
            self._requeue(self.running.pop())
        while self.pinned:
            _, pin = self.pinned.popitem()
            logger.warning("Unpinned a prefix of %d tokens, as its blocks are lost", len(pin.tokens))
            self._release_adapter(pin.task)
        self._stuck.clear()

    def abandon(self, error: str) -> None:
        """Answers every request without touching the cache. A later `cancel` finds nothing to release."""
        tasks = list(self.tasks.values())
        self.tasks.clear()
        self.running.clear()
        self.pinned.clear()
        for task in tasks:
            task.refuse(error, self._clock())

    def _remove(self, sequence: Sequence, let_go: Callable[[int], None]) -> None:
        if sequence.id in self._cache.live:
            let_go(sequence.id)
            sequence.task.blocks.add(sequence.blocks.stats)
            self.running.remove(sequence)
        else:
            self.waiting.discard(sequence)
        del sequence.task.sequences[sequence.id]
        self._stuck.clear()

    def _requeue(self, victim: Sequence) -> None:
        """What a step in flight draws for it is dropped, and drawn again when it resumes."""
        victim.task.blocks.add(victim.blocks.stats)
        if victim.gap or victim.awaited:
            victim.placeholder, victim.awaited, victim.cached = 0, False, victim.blocks.computed
            self.waiting.add(victim)
            self._note_stuck(victim)

    def _note_stuck(self, sequence: Sequence) -> None:
        self._stuck[sequence] = self._cache.free_blocks
        self.waiting.held_up.setdefault(sequence.task.call, 0)

    def _release_adapter(self, task: SequenceGroup) -> None:
        if task.request.adapter:
            self._adapters.release(task.request.adapter)
