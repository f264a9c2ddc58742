"""One loop, no phases: each step spends a token budget on the gaps between known and computed tokens."""

import logging
from collections import OrderedDict
from time import perf_counter

from fleetwing.cache.lease import OutOfBlocks
from fleetwing.cache.manager import KVCache
from fleetwing.engine.options import EngineOptions
from fleetwing.engine.request import FinishReason
from fleetwing.engine.sequence import Sequence

logger = logging.getLogger("fleetwing")


class Scheduler:
    """First come, first served. The newest gives way when blocks run out, so the oldest always advances."""

    def __init__(self, cache: KVCache, options: EngineOptions) -> None:
        self.waiting: OrderedDict[int, Sequence] = OrderedDict()
        self.running: dict[int, Sequence] = {}  # oldest first
        self.pinned: dict[int, Sequence] = {}  # computed, and still holding their blocks
        self.preemptions = 0
        self._cache = cache
        self._options = options
        # How many blocks were free when the head of the queue last failed to fit. It is not matched against
        # the cache again until more are, or until a sequence ends.
        self._too_few = -1

    def schedule(self) -> list[Sequence]:
        """The next step's sequences. Each one's rows run from its lease's `computed` to its `length`."""
        batch = []
        budget = self._options.max_step_tokens
        # A sequence is admitted only out of budget that all before it left over. So only the newest can have
        # a gap of several tokens, and a long prompt never starves a running answer.
        for sequence in list(self.running.values()):
            tokens = min(len(sequence.tokens) - sequence.lease.computed, budget)
            if not self._grow(sequence, tokens):
                break
            batch.append(sequence)
            budget -= tokens

        while self.waiting and budget and len(batch) < self._options.max_batch_size:
            sequence = next(iter(self.waiting.values()))
            if batch and (self._cache.free_blocks <= self._too_few or self._is_worth_waiting(sequence)):
                break
            try:
                self._admit(sequence, budget)
            except OutOfBlocks as shortage:
                self._too_few = self._cache.free_blocks
                if not batch:
                    self._break_deadlock(sequence, shortage)
            else:
                batch.append(sequence)
                budget -= sequence.lease.length - sequence.lease.computed
        return batch

    def finish(self, sequence: Sequence, reason: FinishReason) -> None:
        if sequence.id not in self.running:
            del self.waiting[sequence.id]
        else:
            if sequence.is_pin and reason == "length":
                self._cache.seal(sequence.id)
                self.pinned[sequence.id] = sequence
            else:
                self._cache.release(sequence.id)
            del self.running[sequence.id]
            self._cache.events.flush()  # Whoever hears of the end finds the cache up to date.
        self._too_few = -1
        sequence.report(reason)

    def cancel(self, id: int) -> None:
        if sequence := self.running.get(id) or self.waiting.get(id):
            self.finish(sequence, "cancelled")
        elif self.pinned.pop(id, None):
            self._cache.release(id)
            self._too_few = -1

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Finds slots, preempting from the newest. False if that reached this sequence."""
        while sequence.id in self.running:
            try:
                self._cache.grow(sequence.id, tokens)
                return True
            except OutOfBlocks:
                # Releasing stores the victim's blocks, so it resumes from whatever of them survives.
                id, victim = self.running.popitem()
                self.waiting[id] = victim
                self.waiting.move_to_end(id, last=False)
                self._cache.release(id)
                self.preemptions += 1
                self._too_few = self._cache.free_blocks
        return False

    def _is_worth_waiting(self, sequence: Sequence) -> bool:
        """Requests that arrive together compute their common prefix once, at the price of one step."""
        return not sequence.unscored and self._cache.is_being_computed(sequence.history)

    def _admit(self, sequence: Sequence, budget: int) -> None:
        request = sequence.request
        longest = len(request.prompt) + request.max_tokens - 1  # The last token is never computed.
        sequence.lease = self._cache.admit(
            sequence.id,
            sequence.history,
            budget=budget,
            limit=longest if self._options.admission == "reserve" else 0,
            max_reuse=sequence.max_reuse,
            prompt_length=len(request.prompt),
            retention=request.retention,
        )
        self.running[sequence.id] = self.waiting.pop(sequence.id)
        self._too_few = -1
        if sequence.admitted_at is None:
            sequence.admitted_at = perf_counter()
            sequence.cached_tokens = sequence.lease.reused

    def _break_deadlock(self, sequence: Sequence, shortage: OutOfBlocks) -> None:
        """Nothing is running, so waiting cannot help. A request outranks a pin, and a pin a later pin."""
        if self.pinned and not sequence.is_pin:
            pin = self.pinned[next(reversed(self.pinned))]
            logger.warning("Unpinned a prefix of %d tokens, as a request needs its blocks", len(pin.tokens))
            self.cancel(pin.id)
        else:
            sequence.error = str(shortage)
            self.finish(sequence, "error")
