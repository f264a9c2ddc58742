"""Who is waiting, running or pinned. Every move between them is made here, and `Scheduler` says when."""

import logging
from bisect import insort
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter

from fleetwing.cache.lease import OutOfBlocks
from fleetwing.cache.manager import KVCache
from fleetwing.engine.adapters import AdapterSlots
from fleetwing.engine.request import FinishReason
from fleetwing.engine.sequence import Decoder, Sequence
from fleetwing.engine.task import Call, Task
from fleetwing.engine.waiting import WaitingQueue

logger = logging.getLogger("fleetwing")

_RANK = attrgetter("rank")


class Roster:
    """A sequence is running if it has a lease. One that has none is waiting, unless it has no gap either.

    A decoder knows it as `Branches`. If it `reserves`, it admits a request with room for the longest answer.
    """

    def __init__(
        self,
        cache: KVCache,
        adapters: AdapterSlots,
        ids: Iterator[int],
        clock: Callable[[], float],
        *,
        reserves: bool,
    ) -> None:
        self.tasks: dict[int, Task] = {}  # every request that has not ended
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

    def admit_next(self, call: Call) -> Sequence:
        """Gives the head of the call's line a lease on all that is cached of it, or raises `OutOfBlocks`."""
        sequence = self.waiting.head(call)
        task, request = sequence.task, sequence.task.request
        is_new, is_guided = task.turn is None, request.guide is not None
        try:
            sequence.lease = self._cache.admit(
                sequence.id,
                sequence.history,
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
            sequence.lease.slides_to = len(request.prompt) - 1
        self.waiting.pop(call)
        self._stuck.pop(sequence, None)
        if sequence.cached and not is_new:
            task.tokens_lost += max(sequence.cached - sequence.lease.reused, 0)
        if is_new:
            task.turn, task.admitted_at = next(self._ids), self._clock()
            task.cached_tokens = sequence.lease.reused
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

    def fork(self, parent: Sequence, decoder: Decoder) -> Sequence:
        child = Sequence(next(self._ids), parent.task, parent.history.copy(), decoder)
        if parent.id in self._cache.leases:
            with suppress(OutOfBlocks):
                child.lease = self._cache.fork(parent.id, child.id, child.history)
                insort(self.running, child, key=_RANK)
        self.wake(child)
        return child

    def wake(self, sequence: Sequence) -> None:
        if sequence.id not in self._cache.leases:
            self.waiting.add(sequence)

    def end(self, sequence: Sequence) -> None:
        if sequence.task.is_pin and sequence.task.id not in self.pinned:  # One choice holds for all.
            self.pinned[sequence.task.id] = sequence
            self._remove(sequence, self._cache.seal)
        else:
            self._remove(sequence, self._cache.release)

    def prune(self, sequence: Sequence) -> None:
        self._remove(sequence, self._cache.discard)

    def finish(self, task: Task, reason: FinishReason) -> None:
        for sequence in list(task.sequences.values()):
            self._remove(sequence, self._cache.release)
        self._cache.events.flush()  # Whoever hears of the end finds the cache up to date.
        if task.id not in self.pinned:
            self._release_adapter(task)
        del self.tasks[task.id]
        task.report(reason, self._clock())

    def fail(self, task: Task, error: str) -> None:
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
        if sequence.id in self._cache.leases:
            let_go(sequence.id)
            sequence.task.blocks.add(sequence.lease.stats)
            self.running.remove(sequence)
        else:
            self.waiting.discard(sequence)
        del sequence.task.sequences[sequence.id]
        self._stuck.clear()

    def _requeue(self, victim: Sequence) -> None:
        """What a step in flight draws for it is dropped, and drawn again when it resumes."""
        victim.task.blocks.add(victim.lease.stats)
        if victim.gap or victim.awaited:
            victim.placeholder, victim.awaited, victim.cached = 0, False, victim.lease.computed
            self.waiting.add(victim)
            self._note_stuck(victim)

    def _note_stuck(self, sequence: Sequence) -> None:
        self._stuck[sequence] = self._cache.free_blocks
        self.waiting.held_up.setdefault(sequence.task.call, 0)

    def _release_adapter(self, task: Task) -> None:
        if task.request.adapter:
            self._adapters.release(task.request.adapter)
