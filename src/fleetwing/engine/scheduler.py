"""One loop, no phases: each step spends a token budget on the gaps between known and computed tokens."""

import logging
from typing import NamedTuple

from fleetwing.cache.lease import OutOfBlocks
from fleetwing.cache.manager import KVCache
from fleetwing.engine.options import EngineOptions
from fleetwing.engine.policy import Budget, Policy
from fleetwing.engine.roster import Roster
from fleetwing.engine.sequence import Sequence
from fleetwing.engine.task import Task

logger = logging.getLogger("fleetwing")

_SHORT_GAP = 8  # Up to this it is an answer's next step, and is served before any prompt.
_PIPELINED_CHUNK = 128  # the most tokens of prompts that go between two steps of answers


class _Room(NamedTuple):
    """What one step may take."""

    tokens: int
    seats: int  # sequences
    awaited: tuple[Sequence, ...] = ()  # They sit it out, until a step in flight gives them their tokens.
    takes_answers: bool = True


class Scheduler:
    """Serves answers, then prompts that are under way, then the queue.

    The newest sequence gives way when blocks run out, so the oldest always advances. If `pipelined`, the
    model lies on two machines, and answers and prompts take turns so that each has a step to work on.
    """

    def __init__(
        self, roster: Roster, cache: KVCache, options: EngineOptions, policy: Policy, *, pipelined: bool
    ) -> None:
        self._roster = roster
        self._cache = cache
        self._policy = policy
        self._pipelined = pipelined
        self._whole_step = _Room(options.max_step_tokens, options.max_batch_size)
        self._keeps_answers_together = options.tpot_target is not None and not pipelined

    def schedule(self, is_ahead: bool) -> list[Sequence]:
        """The next step's sequences. Each one's rows run from its lease's `computed` to its `length`.

        `is_ahead` says that a step is in flight, whose rows count as computed.
        """
        tokens, seats, awaited, takes_answers = self._room_ahead() if is_ahead else self._whole_step
        answers, prompts = [], []
        for sequence in self._roster.running:  # Preemption shortens the list only from its end.
            if gap := sequence.gap:
                seats -= sequence.decoder.seats
                if gap > _SHORT_GAP:
                    prompts.append(sequence)
                elif takes_answers and self._grow(sequence, rows := min(gap, tokens)):
                    answers.append(sequence)
                    tokens -= rows
                if seats <= 0 or not tokens:
                    break
        has_prompts = prompts or (self._roster.waiting.size and seats > 0)
        if not has_prompts or not tokens or (self._pipelined and answers):
            return answers
        # The policy must count in those that sit this step out, since they will be back in the next.
        batch = self._with_prompts([*awaited, *answers], prompts, tokens, seats)
        return [sequence for sequence in batch if not sequence.awaited]

    def _room_ahead(self) -> _Room:
        """Sequences that wait for the step in flight keep their seats."""
        running = self._roster.running
        awaited = tuple(sequence for sequence in running if sequence.awaited)
        if not awaited:
            return self._whole_step
        tokens = self._whole_step.tokens
        seats = self._whole_step.seats - sum(sequence.decoder.seats for sequence in awaited)
        left_behind = sum(sequence.is_in_mid_answer for sequence in awaited)
        if seats <= 0 or (left_behind and self._keeps_answers_together):
            return _Room(0, 0, awaited, takes_answers=False)
        # Answers left behind lose a whole step, so only a majority goes on. The groups then merge again.
        ready = sum(0 < sequence.gap <= _SHORT_GAP for sequence in running)
        takes_answers = min(ready, seats) > left_behind
        if self._pipelined and left_behind and not takes_answers:
            tokens = min(tokens, _PIPELINED_CHUNK)
        return _Room(tokens, seats, awaited, takes_answers)

    def _with_prompts(
        self, batch: list[Sequence], prompts: list[Sequence], tokens: int, seats: int
    ) -> list[Sequence]:
        waiting = self._roster.waiting
        first = prompts[0] if prompts else waiting.head()
        budget = self._policy.budget(batch, tokens, first, len(prompts) + waiting.size)
        for sequence in prompts:
            if budget.tokens and self._grow(sequence, budget.take(sequence)):
                batch.append(sequence)
        # A chunk may have preempted a sequence that was in the batch already.
        batch = [sequence for sequence in batch if sequence.id in self._cache.leases]
        self._admit_into(batch, budget, seats)
        return batch

    def _admit_into(self, batch: list[Sequence], budget: Budget, seats: int) -> None:
        waiting = self._roster.waiting
        while waiting.size and budget.tokens and seats > 0:
            sequence = waiting.head()
            if batch and self._must_wait(sequence, batch, seats):
                return
            try:
                self._roster.admit_next()
            except OutOfBlocks as shortage:
                if batch:
                    return
                self._break_deadlock(sequence.task, shortage)
            else:
                # Admission has proved that there is room, so this preempts no one.
                self._cache.grow(sequence.id, budget.take(sequence))
                batch.append(sequence)
                seats -= sequence.decoder.seats

    def _must_wait(self, sequence: Sequence, batch: list[Sequence], seats: int) -> bool:
        if self._roster.is_stuck(sequence):
            return True
        if not self._policy.admits(sequence, batch, min(seats, self._roster.waiting.size)):
            return True
        # Requests that arrive together compute their common prefix once, at the price of one step.
        return not sequence.unscored and self._cache.is_being_computed(sequence.history)

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Finds slots, preempting from the newest. False if that reached this sequence."""
        while sequence.id in self._cache.leases:
            try:
                self._cache.grow(sequence.id, tokens)
                return True
            except OutOfBlocks:
                self._roster.preempt_newest()
        return False

    def _break_deadlock(self, task: Task, shortage: OutOfBlocks) -> None:
        """Nothing can run, so waiting cannot help. Idle beams give way, then pins, but not to a later pin."""
        roster = self._roster
        if roster.running:
            roster.preempt_newest()
        elif roster.pinned and not task.is_pin:
            id, pin = next(reversed(roster.pinned.items()))
            logger.warning("Unpinned a prefix of %d tokens, as a request needs its blocks", len(pin.tokens))
            roster.cancel(id)
        else:
            roster.fail(task, str(shortage))
