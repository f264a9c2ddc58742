"""One loop, no phases: each step spends a token budget on the gaps between known and computed tokens."""

import logging
from collections import defaultdict, deque
from collections.abc import Iterable, Set
from dataclasses import dataclass
from typing import NamedTuple

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.config import EngineConfig
from fleetwing.engine.fairness import BlockShares, deal_seats
from fleetwing.engine.policy import PrefillBudget, SchedulingPolicy
from fleetwing.engine.queues import RequestQueues
from fleetwing.engine.sequence import CallId, Sequence, SequenceGroup

logger = logging.getLogger("fleetwing")

_SHORT_GAP = 8  # Up to this it is an answer's next step, and is served before any prompt.
_PIPELINED_CHUNK = 128  # the most tokens of prompts that go between two steps of answers
_SHORTER_PART = 0.75  # of what a step has for prompts, for calls with less to compute than the one in front


class _Room(NamedTuple):
    """What one step may take."""

    tokens: int
    seats: int  # sequences
    awaited: tuple[Sequence, ...] = ()  # They sit it out, until a step in flight gives them their tokens.
    takes_answers: bool = True


@dataclass(slots=True)
class _Plan:
    """A step while its prompts are being chosen."""

    company: dict[Sequence, None]  # all that have a seat, in order
    prompts: list[Sequence]
    lines: dict[CallId, None]  # those whose heads have a seat, in order
    spare: int  # seats
    stalled: Set[CallId]


class Scheduler:
    """Serves answers, then prompts that are under way, then the queue. Calls have fair shares of each step.

    The newest sequence gives way when blocks run out, so the oldest always advances. If `pipelined`, the
    model lies on two machines, and answers and prompts take turns so that each has a step to work on.
    """

    def __init__(
        self,
        roster: RequestQueues,
        cache: KVCacheCoordinator,
        config: EngineConfig,
        policy: SchedulingPolicy,
        *,
        pipelined: bool,
    ) -> None:
        self._queues = roster
        self._cache = cache
        self._policy = policy
        self._blocks = BlockShares(roster, cache)
        self._pipelined = pipelined
        self._whole_step = _Room(config.max_step_tokens, config.max_batch_size)
        self._keeps_answers_together = config.tpot_target is not None and not pipelined

    def schedule(self, is_ahead: bool, stalled: Set[CallId]) -> list[Sequence]:
        """The next step's sequences. Each one's rows run from its lease's `computed` to its `length`.

        `is_ahead` says that a step is in flight, whose rows count as computed. Calls that are `stalled`
        wait for the encoder and may not use their rows, so their prompts get only what others leave.
        """
        running, waiting = self._queues.running, self._queues.waiting
        if len(running) == 1 and not waiting.size and running[0].gap == 1:  # a lone stream
            return [sequence for sequence in running[:] if self._grow(sequence, 1)]
        tokens, seats, awaited, takes_answers = self._room_ahead() if is_ahead else self._whole_step
        ready = [sequence for sequence in running if sequence.gap]
        # The first lines may be those of calls that have their share already, which are fewer than the seats.
        seating = deal_seats(seats, awaited, ready, waiting.heads(2 * self._whole_step.seats))
        calls = {sequence.task.call for sequence in (*awaited, *seating.running, *seating.heads)}
        if not calls:
            return []
        prompts = sorted(
            (each for each in seating.running if each.gap > _SHORT_GAP), key=lambda each: each.rank
        )
        with_prompts = len({sequence.task.call for sequence in (*prompts, *seating.heads)})
        seconds, has_prompts = self._policy.longest_step(calls, with_prompts), with_prompts > 0
        if (
            self._pipelined
            and has_prompts
            and len(calls) > 1
            and any(each.is_in_mid_answer for each in awaited)
        ):
            takes_answers, tokens = False, min(tokens, _PIPELINED_CHUNK)

        answers = [each for each in seating.running if each.gap <= _SHORT_GAP] if takes_answers else []
        share = 2 if has_prompts and len(calls) > 1 else 1
        for sequence in self._policy.answers(
            answers, tokens // share, seconds / (1 + has_prompts), len(calls)
        ):
            if tokens and self._grow(sequence, rows := min(sequence.gap, tokens)):
                tokens -= rows
        batch = self._with_rows(answers)
        if not has_prompts or not tokens or (self._pipelined and batch):
            return batch

        # The policy must count in those that sit this step out, since they will be back in the next.
        first = (prompts or seating.heads)[0]
        budget = self._policy.budget([*awaited, *batch], tokens, seconds, first, len(prompts) + waiting.size)
        lines = dict.fromkeys(head.task.call for head in seating.heads)
        plan = _Plan(dict.fromkeys([*awaited, *answers, *prompts]), prompts, lines, seating.spare, stalled)
        if with_prompts > 1:
            with budget.part(_SHORTER_PART) as part:
                for call in self._shorter_calls(prompts, seating.heads, stalled):
                    self._serve_prompts(plan, {call}, part)
        self._serve_prompts(plan, calls - stalled, budget)
        self._serve_prompts(plan, calls & stalled, budget)
        return self._with_rows(plan.company)

    def _room_ahead(self) -> _Room:
        """Sequences that wait for the step in flight keep their seats."""
        running = self._queues.running
        awaited = tuple(sequence for sequence in running if sequence.awaited)
        if not awaited:
            return self._whole_step
        tokens = self._whole_step.tokens
        seats = self._whole_step.seats - sum(sequence.strategy.seats for sequence in awaited)
        left_behind = sum(sequence.is_in_mid_answer for sequence in awaited)
        if seats <= 0 or (left_behind and self._keeps_answers_together):
            return _Room(0, 0, awaited, takes_answers=False)
        # Answers left behind lose a whole step, so only a majority goes on. The groups then merge again.
        ready = sum(0 < sequence.gap <= _SHORT_GAP for sequence in running)
        takes_answers = min(ready, seats) > left_behind
        if self._pipelined and left_behind and not takes_answers:
            tokens = min(tokens, _PIPELINED_CHUNK)
        return _Room(tokens, seats, awaited, takes_answers)

    def _with_rows(self, sequences: Iterable[Sequence]) -> list[Sequence]:
        """Finding slots for one may have preempted another that had its own already."""
        live = self._cache.live
        return [
            each
            for each in sequences
            if each.id in live and each.blocks.length > each.blocks.computed and not each.awaited
        ]

    def _serve_prompts(self, plan: _Plan, calls: set[CallId], budget: PrefillBudget) -> None:
        """Those of these calls that are under way, and then new ones from each of their lines in turn."""
        for sequence in plan.prompts:
            if sequence.task.call in calls:
                self._extend(sequence, budget)
        waiting = self._queues.waiting
        turns = deque(call for call in plan.lines if call in calls)
        while turns and budget.tokens:
            call = turns.popleft()
            if head := self._admit(call, plan):
                plan.company[head] = None
                plan.prompts.append(head)
                self._extend(head, budget)
                if plan.spare > 0 and call in waiting:
                    plan.spare -= waiting.head(call).strategy.seats
                    turns.append(call)
                else:
                    del plan.lines[call]

    def _shorter_calls(
        self, prompts: list[Sequence], heads: list[Sequence], stalled: Set[CallId]
    ) -> list[CallId]:
        """Those whose prompts would take less time than the prompts of the call in front, shortest first."""
        seconds, waiting = self._policy.seconds, self._queues.waiting
        work: defaultdict[CallId, float] = defaultdict(float)
        for each in prompts:
            work[each.task.call] += seconds(each, each.blocks.computed, len(each.tokens))
        for each in heads:
            if each.cached is None:
                each.cached = self._cache.count_cached(each.hashes, each.max_reuse)
            # At worst those behind it are as one prompt with it, and not cached.
            behind = waiting.prompt_tokens(each.task.call) - len(each.task.request.prompt)
            work[each.task.call] += seconds(each, each.cached, len(each.tokens) + max(behind, 0))
        calls = [call for call in work if call not in stalled]
        return sorted((call for call in calls if work[call] < work[calls[0]]), key=work.__getitem__)

    def _extend(self, prompt: Sequence, budget: PrefillBudget) -> None:
        if budget.tokens and prompt.id in self._cache.live and prompt.blocks.length < len(prompt.tokens):
            self._grow(prompt, budget.take(prompt))

    def _admit(self, call: CallId, plan: _Plan) -> Sequence | None:
        """The head of the call's line, if it could start."""
        roster, live = self._queues, self._cache.live
        if call not in roster.waiting:
            return None
        sequence, batch = roster.waiting.head(call), [each for each in plan.company if each.id in live]
        if self._must_wait(sequence, batch, plan):
            return None
        has_begun = False
        while sequence.id in sequence.task.sequences:
            try:
                return roster.admit_next(call)
            except OutOfBlocks as shortage:
                if self._blocks.take_back(call, self._blocks.need(sequence), has_begun=has_begun):
                    has_begun = True
                elif any(each.id in live for each in batch):
                    break
                else:
                    self._break_deadlock(sequence.task, shortage)
        return None

    def _must_wait(self, sequence: Sequence, batch: list[Sequence], plan: _Plan) -> bool:
        waiting = self._queues.waiting
        if waiting.held_up and not self._blocks.may_pass(sequence, {each.task.call for each in batch}):
            return True
        if not batch:
            return False
        fillable = min(max(plan.spare, 0) + len(plan.lines), waiting.size)
        if self._queues.is_stuck(sequence) or not self._policy.admits(sequence, batch, fillable):
            waiting.held_up.setdefault(sequence.task.call, 0)
            return True
        # Requests that arrive together compute their common prefix once, at the price of one step.
        # None waits for a sequence that sits out, and only one with media waits for the encoder.
        advancing = (
            each.blocks
            for each in batch
            if (each.gap > _SHORT_GAP or each.blocks.length > each.blocks.computed)
            and (sequence.task.layout or each.task.call not in plan.stalled)
        )
        return not sequence.unscored and self._cache.is_being_computed(sequence.hashes, advancing)

    def _grow(self, sequence: Sequence, tokens: int) -> bool:
        """Finds slots, preempting from the newest. False if that reached this sequence."""
        roster = self._queues
        while sequence.id in self._cache.live:
            try:
                self._cache.allocate_slots(sequence.id, tokens)
                return True
            except OutOfBlocks:
                if not self._blocks.take_back(roster.running[-1].task.call):
                    roster.preempt(roster.running[-1])
        return False

    def _break_deadlock(self, task: SequenceGroup, shortage: OutOfBlocks) -> None:
        """Nothing can run, so waiting cannot help. Idle beams give way, then pins, but not to a later pin."""
        roster = self._queues
        if roster.running:
            roster.preempt(roster.running[-1])
        elif roster.pinned and not task.is_pin:
            id, pin = next(reversed(roster.pinned.items()))
            logger.warning("Unpinned a prefix of %d tokens, as a request needs its blocks", len(pin.tokens))
            roster.cancel(id)
        else:
            roster.fail(task, str(shortage))
