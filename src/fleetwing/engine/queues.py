"""Which sequences are waiting, running or pinned. The scheduler says when they move, and they move here.

Each call has a queue of its own, and the calls take turns, so that one with many requests holds up no other.
"""

import itertools
import logging
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import suppress
from operator import attrgetter

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.adapters import AdapterSlots
from fleetwing.engine.sequence import (
    CallId,
    DecodeStrategy,
    Reparenting,
    Sequence,
    SequenceGroup,
    SequenceStatus,
)
from fleetwing.results import FinishReason

logger = logging.getLogger("fleetwing")

MOST_OVERTAKES = 7

_PLACE, _RANK = attrgetter("place"), attrgetter("rank")


class _CallQueue:
    """One call's waiting sequences. Preempted ones resume first; new ones go by priority, then by arrival.

    After `MOST_OVERTAKES` in a row have passed the oldest, it goes next, so no priority can starve another.
    """

    def __init__(self, turn: int) -> None:
        self.turn = turn  # when it began to wait, or last had one admitted
        self.is_overdue = False  # Other queues have passed it so often that its priority no longer counts.
        self.place: tuple[float, ...] = ()  # among the queues, lowest first
        self.prompt_tokens = 0
        self._sorted: list[Sequence] = []  # by `_queue_order`
        self._new: OrderedDict[Sequence, None] = OrderedDict()  # those never admitted, by arrival
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._sorted)

    def add(self, sequence: Sequence) -> None:
        self.prompt_tokens += len(sequence.group.request.prompt)
        insort(self._sorted, sequence, key=_queue_order)
        if sequence.group.admission_order is None:
            self._new[sequence] = None

    def head(self) -> Sequence:
        first = self._sorted[0]
        return next(iter(self._new)) if self._overtakes >= MOST_OVERTAKES and first in self._new else first

    def pop(self) -> None:
        if (head := self.head()) in self._new:
            self._overtakes = 0 if head is next(iter(self._new)) else self._overtakes + 1
        self.remove(head)

    def remove(self, sequence: Sequence) -> None:
        self.prompt_tokens -= len(sequence.group.request.prompt)
        del self._sorted[bisect_left(self._sorted, _queue_order(sequence), key=_queue_order)]
        self._new.pop(sequence, None)

    def find_place(self) -> None:
        if (head := self.head()) in self._new:
            self.place = (1, -math.inf if self.is_overdue else -head.group.request.priority, self.turn)
        else:
            self.place = _queue_order(head)


def _queue_order(sequence: Sequence) -> tuple[int, ...]:
    is_new = sequence.group.admission_order is None
    return (1, -sequence.group.request.priority, sequence.id) if is_new else (0, *sequence.rank)


class WaitingQueue:
    """The waiting sequences of all calls. Calls go in the order of their heads, and equals alternate.

    A call is *held up* from when its head is refused or preempted until one of its sequences is admitted.
    """

    def __init__(self) -> None:
        self.size = 0
        self.held_up: dict[CallId, int] = {}  # with how many sequences have gone past each since
        self._by_call: OrderedDict[CallId, _CallQueue] = OrderedDict()  # longest without its turn first
        self._order: list[_CallQueue] = []  # by place
        self._turns = itertools.count()
        self._overtakes = 0

    def __contains__(self, call: CallId) -> bool:
        return call in self._by_call

    def head(self, call: CallId) -> Sequence:
        return self._by_call[call].head()

    def heads(self, most: int) -> list[Sequence]:
        return [queue.head() for queue in self._order[:most]]

    def prompt_tokens(self, call: CallId) -> int:
        return self._by_call[call].prompt_tokens if call in self._by_call else 0

    def held_up_before(self, call: CallId) -> Iterator[CallId]:
        queues = self._by_call
        return (other for other in self.held_up if queues[other].place < queues[call].place)

    def add(self, sequence: Sequence) -> None:
        call = sequence.group.call
        if call not in self._by_call:
            self._by_call[call] = _CallQueue(next(self._turns))
        self._take_out(call).add(sequence)
        self._put_back(call)

    def pop(self, call: CallId) -> None:
        """Removes the call's head, which has been admitted."""
        for other in list(self.held_up_before(call)):
            self.held_up[other] += 1
        self.held_up.pop(call, None)
        queue, oldest = self._take_out(call), next(iter(self._by_call))
        if queue.head().group.admission_order is None and not queue.is_overdue:
            self._overtakes = 0 if call == oldest else self._overtakes + 1
        queue.pop()
        queue.turn, queue.is_overdue = next(self._turns), False
        self._by_call.move_to_end(call)
        self._put_back(call)
        if self._overtakes == MOST_OVERTAKES:
            self._overtakes = 0
            self._take_out(oldest).is_overdue = True
            self._by_call.move_to_end(oldest)
            self._put_back(oldest)

    def remove(self, sequence: Sequence) -> None:
        self._take_out(sequence.group.call).remove(sequence)
        self._put_back(sequence.group.call)

    def _take_out(self, call: CallId) -> _CallQueue:
        """Takes a call's queue out of the order while it changes."""
        queue = self._by_call[call]
        if queue:
            del self._order[bisect_left(self._order, queue.place, key=_PLACE)]
            self.size -= len(queue)
        return queue

    def _put_back(self, call: CallId) -> None:
        if queue := self._by_call[call]:
            queue.find_place()
            insort(self._order, queue, key=_PLACE)
            self.size += len(queue)
        else:
            del self._by_call[call]
            self.held_up.pop(call, None)


class RequestQueues:
    """Every open request, by the status of its sequences. It is also the strategies' `SequenceControl`.

    If it `reserves`, it admits a request only with room for its longest answer.
    """

    def __init__(
        self,
        cache: KVCacheCoordinator,
        adapters: AdapterSlots,
        ids: Iterator[int],
        clock: Callable[[], float],
        reserves: bool,
    ) -> None:
        self.groups: dict[int, SequenceGroup] = {}  # every request that has not finished
        self.waiting = WaitingQueue()
        self.running: list[Sequence] = []  # by rank
        self.pinned: dict[int, Sequence] = {}  # by request: finished, and still holding their blocks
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
        group, adapter = sequence.group, sequence.group.request.adapter
        if adapter and not self._adapters.acquire(adapter):
            group.refuse("The request's adapter has been unloaded", self._clock())
        else:
            self.groups[group.id] = group
            self.wake(sequence)

    def reservation(self, sequence: Sequence) -> int:
        """The length that it is to be promised room for, beyond the tokens that it has."""
        request = sequence.group.request
        # An answer grows by one token a step, and its last is never computed, unless tokens are forced.
        return len(request.prompt) + request.max_tokens - (request.guide is None) if self._reserves else 0

    def admit_next(self, call: CallId) -> Sequence:
        """Gives the call's first waiting sequence all that is cached of it, or raises `OutOfBlocks`."""
        sequence = self.waiting.head(call)
        group, request = sequence.group, sequence.group.request
        is_new, is_guided = group.admission_order is None, request.guide is not None
        try:
            sequence.blocks = self._cache.admit(
                sequence.id,
                sequence.hashes,
                limit=self.reservation(sequence),
                in_chunks=is_guided or bool(request.given),
                max_reuse=sequence.max_reuse,
                prompt_length=len(request.prompt),
                retention=request.retention,
                boundaries=request.boundaries,
                kv_transfer=request.kv_transfer if is_new and sequence.can_skip_cached else None,
            )
        except OutOfBlocks:
            self._note_stuck(sequence)
            raise
        if request.kv_transfer:
            request.kv_transfer.spend()
        if group.is_pin:  # Whoever takes the prompt up computes its last token again.
            sequence.blocks.slides_to = len(request.prompt) - 1
        self.waiting.pop(call)
        self._stuck.pop(sequence, None)
        if sequence.num_cached and not is_new:
            group.tokens_lost += max(sequence.num_cached - sequence.blocks.reused, 0)
        if is_new:
            group.admission_order, group.admitted_at = next(self._ids), self._clock()
            group.cached_tokens = sequence.blocks.cached_tokens
        self._run(sequence)
        return sequence

    def is_stuck(self, sequence: Sequence) -> bool:
        """Whether it did not fit, and nothing has come free since. Trying again would search the cache."""
        return self._cache.free_blocks <= self._stuck.get(sequence, -1)

    def preempt(self, victim: Sequence) -> None:
        """Frees the victim's blocks. They stay cached, so it resumes from whatever of them survives."""
        self._cache.release(victim.id)
        self.preemptions += 1
        self._stuck.clear()
        self._requeue(victim)

    def free_idle_blocks(self, group: SequenceGroup) -> bool:
        """Makes room when nothing can run: idle sequences give way, and then pins, but not to a later pin."""
        if self.running:
            self.preempt(self.running[-1])
        elif self.pinned and not group.is_pin:
            id, pin = next(reversed(self.pinned.items()))
            logger.warning("Unpinned a prefix of %d tokens, as a request needs its blocks", len(pin.tokens))
            self.cancel(id)
        else:
            return False
        return True

    def fork(self, parent: Sequence, strategy: DecodeStrategy) -> Sequence:
        child = Sequence(next(self._ids), parent.group, parent.hashes.copy(), strategy)
        self._share_blocks(parent, child)
        self.wake(child)
        return child

    def reparent(self, moves: list[Reparenting]) -> None:
        cache, parents = self._cache, {}
        running = [move.sequence for move in moves if move.sequence.has_blocks]
        for sequence, parent, _ in moves:
            if sequence.has_blocks and parent.has_blocks:
                parents[sequence.id] = parent.id
            elif sequence.has_blocks:
                cache.discard(sequence.id)
        cache.reparent(parents)
        for sequence in running:
            if blocks := cache.live.get(sequence.id):
                sequence.blocks = blocks
            else:
                self._stop_running(sequence)
        for sequence, parent, common in moves:
            sequence.hashes.follow(parent.hashes, common)
            sequence.num_cached = None
            if not sequence.has_blocks:
                self._share_blocks(parent, sequence)
        self._stuck.clear()

    def wake(self, sequence: Sequence) -> None:
        if not sequence.has_blocks:
            sequence.status = SequenceStatus.WAITING
            self.waiting.add(sequence)

    def end(self, sequence: Sequence) -> None:
        if sequence.group.is_pin and sequence.group.id not in self.pinned:  # One choice holds for all.
            self.pinned[sequence.group.id] = sequence
            self._remove(sequence, self._cache.seal)
        else:
            self._remove(sequence, self._cache.release)

    def prune(self, sequence: Sequence) -> None:
        self._remove(sequence, self._cache.discard)

    def finish(self, group: SequenceGroup, reason: FinishReason) -> None:
        for sequence in list(group.sequences.values()):
            self._remove(sequence, self._cache.release)
        self._cache.events.flush()  # Whoever hears of the end finds the cache up to date.
        if group.id not in self.pinned:
            self._release_adapter(group)
        del self.groups[group.id]
        group.report(reason, self._clock())

    def fail(self, group: SequenceGroup, error: str) -> None:
        group.error = error
        self.finish(group, "error")

    def cancel(self, id: int) -> None:
        """Ends a request, or lets go of a pin."""
        if group := self.groups.get(id):
            self.finish(group, "cancelled")
        elif pin := self.pinned.pop(id, None):
            self._cache.release(pin.id)
            self._release_adapter(pin.group)
            self._stuck.clear()

    def start_over(self) -> None:
        """Forgets all blocks, which the runner has lost, so that every sequence resumes from its tokens."""
        self._cache.forget()
        while self.running:
            self._requeue(self.running[-1])
        while self.pinned:
            _, pin = self.pinned.popitem()
            logger.warning("Unpinned a prefix of %d tokens, as its blocks are lost", len(pin.tokens))
            self._release_adapter(pin.group)
        self._stuck.clear()

    def abandon(self, error: str) -> None:
        """Answers every request without touching the cache. A later `cancel` finds nothing to release."""
        groups = list(self.groups.values())
        self.groups.clear()
        self.running.clear()
        self.pinned.clear()
        for group in groups:
            group.refuse(error, self._clock())

    def _run(self, sequence: Sequence) -> None:
        sequence.status = SequenceStatus.RUNNING
        insort(self.running, sequence, key=_RANK)

    def _stop_running(self, sequence: Sequence) -> None:
        """Follows the loss of its blocks."""
        sequence.status = SequenceStatus.IDLE
        sequence.group.block_stats.add(sequence.blocks.stats)
        self.running.remove(sequence)

    def _share_blocks(self, parent: Sequence, child: Sequence) -> None:
        """Runs the child on its parent's blocks, if there are any and the cache has room for both."""
        if parent.has_blocks:
            with suppress(OutOfBlocks):
                child.blocks = self._cache.fork(parent.id, child.id, child.hashes)
                self._run(child)

    def _remove(self, sequence: Sequence, let_go: Callable[[int], None]) -> None:
        if sequence.has_blocks:
            let_go(sequence.id)
            self._stop_running(sequence)
        elif sequence.status is SequenceStatus.WAITING:
            self.waiting.remove(sequence)
        sequence.status = SequenceStatus.FINISHED
        del sequence.group.sequences[sequence.id]
        self._stuck.clear()

    def _requeue(self, victim: Sequence) -> None:
        """Queues a sequence that has lost its blocks. Whatever a step in flight samples for it is dropped."""
        has_work = victim.num_uncomputed or victim.status is SequenceStatus.AWAITING
        self._stop_running(victim)
        if has_work:
            victim.placeholder, victim.num_cached = 0, victim.blocks.computed
            self.wake(victim)
            self._note_stuck(victim)

    def _note_stuck(self, sequence: Sequence) -> None:
        self._stuck[sequence] = self._cache.free_blocks
        self.waiting.held_up.setdefault(sequence.group.call, 0)

    def _release_adapter(self, group: SequenceGroup) -> None:
        if group.request.adapter:
            self._adapters.release(group.request.adapter)
