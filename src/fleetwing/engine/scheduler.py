"""Chooses the tokens that the next step computes.

There is no prefill phase and no decode phase. A sequence knows some tokens and has computed some of them, and
each step spends a budget of tokens on the difference: first on decodes, which lack only a few, then on the
prefills that are under way, then on the queue. Chunked prefill and resuming after preemption follow.

A sequence may have runs of tokens that must be computed in one step. A chunk stops short of one that does not
fit, unless it is the step's first, which then exceeds the budget. So whoever is in front always advances.

When blocks run out the newest sequence is preempted, so the oldest always advances. How long a step may take
is decided in `policy.py`, and how concurrent calls share it in `fairness.py`.
"""

from collections import deque
from collections.abc import Set
from dataclasses import dataclass
from operator import attrgetter

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.fairness import SHORTER_CALLS_SHARE, FairShares
from fleetwing.engine.policy import OverlapPolicy, PrefillBudget, SchedulingPolicy, StepBudget
from fleetwing.engine.queues import RequestQueues
from fleetwing.engine.sequence import CallId, SchedulerOutput, Sequence


@dataclass(slots=True)
class _Batch:
    """A step's sequences while its prefills are being chosen. The dicts are ordered sets."""

    members: dict[Sequence, None]  # all that count against the sequence budget
    prefills: list[Sequence]
    admitting: dict[CallId, None]  # the calls that may start a waiting sequence
    spare_sequences: int  # what the sequence budget leaves after one for each of those
    stalled: Set[CallId]


@dataclass(eq=False)
class Scheduler:
    """Spends each step's budgets of tokens, sequences and KV blocks."""

    queues: RequestQueues
    cache: KVCacheCoordinator
    shares: FairShares
    policy: SchedulingPolicy
    overlap: OverlapPolicy
    _owes_front: bool = False  # Shorter calls left the one in front no room for its next run.

    def schedule(self, stalled: Set[CallId]) -> SchedulerOutput:
        """Chooses the next step's tokens, and allocates their KV slots.

        A `stalled` call may be unable to use its tokens, so its prefills get only what the others leave.
        """
        running, waiting = self.queues.running, self.queues.waiting
        if len(running) == 1 and not waiting.size and running[0].num_uncomputed == 1:  # a lone stream
            self._allocate_slots(running[0], 1)
            return SchedulerOutput(running)

        budget = self.overlap.step_budget(running)
        if not waiting.size and self._can_all_decode(running, budget):  # Then there is nothing to share out.
            for sequence in running.copy():
                self._allocate_slots(sequence, 1)
            return SchedulerOutput(running)

        candidates = self.shares.share_sequences(budget.sequences, budget.awaiting)
        if not candidates.calls:
            return SchedulerOutput([])
        if candidates.num_prefill_calls:
            budget = self.overlap.with_prefills(budget, len(candidates.calls))
        seconds = self.policy.longest_step(candidates)

        # Decodes come first.
        decodes = candidates.decodes if budget.takes_decodes else []
        tokens = budget.tokens
        for sequence in self.policy.select_decodes(decodes, candidates, tokens, seconds):
            count = sequence.fit_chunk(min(sequence.num_uncomputed, tokens), may_grow=True)
            if count and self._allocate_slots(sequence, count):
                tokens = max(tokens - count, 0)
        output = SchedulerOutput(decodes)
        if not candidates.num_prefill_calls or not tokens or (output and not self.overlap.mixes_stages):
            return output

        # Prefills get the rest. The policy counts the awaiting sequences, which are back in the next step.
        prefills, heads = sorted(candidates.prefills, key=attrgetter("rank")), candidates.heads
        beside, first = [*budget.awaiting, *output.sequences], (prefills or heads)[0]
        left = self.policy.prefill_budget(beside, tokens, seconds, first, len(prefills) + waiting.size)
        members = dict.fromkeys([*budget.awaiting, *decodes, *prefills])
        admitting = dict.fromkeys(head.group.call for head in heads)
        batch = _Batch(members, prefills, admitting, candidates.spare_sequences, stalled)
        if candidates.num_prefill_calls > 1 and not self._owes_front:
            with left.part(SHORTER_CALLS_SHARE) as part:
                for call in self.shares.shorter_calls(prefills, heads, stalled, self.policy.seconds):
                    self._schedule_prefills(batch, {call}, part)
        self._schedule_prefills(batch, candidates.calls - stalled, left)
        self._schedule_prefills(batch, candidates.calls & stalled, left)
        self._owes_front = left.first_chunk == 0
        if self.cache.has_snapshots:  # Those next in line may need one from a chunk that left them no room.
            under_way = [prefill.blocks for prefill in batch.prefills if prefill.has_blocks]
            for head in waiting.heads(len(heads)):
                self.cache.ask_for_snapshot(head.hashes, under_way)
        return SchedulerOutput(batch.members)

    def _can_all_decode(self, running: list[Sequence], budget: StepBudget) -> bool:
        """Whether each lacks one token, and the step has room and time for all of those."""
        return (
            len(running) <= min(budget.sequences, budget.tokens)
            and {sequence.num_uncomputed for sequence in running} == {1}
            and self.policy.has_time_for(running)
        )

    def _schedule_prefills(self, batch: _Batch, calls: Set[CallId], budget: PrefillBudget) -> None:
        """Continues these calls' prefills, and then admits a waiting sequence of each call in turn."""
        for prefill in batch.prefills:
            if prefill.group.call in calls:
                self._schedule_chunk(prefill, budget)
        waiting = self.queues.waiting
        turns = deque(call for call in batch.admitting if call in calls)
        while turns and budget.tokens:
            call = turns.popleft()
            if call not in waiting or not (sequence := self._admit(waiting.head(call), batch)):
                continue
            batch.members[sequence] = None
            batch.prefills.append(sequence)
            self._schedule_chunk(sequence, budget)
            if batch.spare_sequences > 0 and call in waiting:
                batch.spare_sequences -= waiting.head(call).strategy.num_sequences
                turns.append(call)
            else:
                del batch.admitting[call]

    def _schedule_chunk(self, sequence: Sequence, budget: PrefillBudget) -> None:
        if budget.tokens and sequence.has_blocks and sequence.blocks.length < len(sequence.tokens):
            self._allocate_slots(sequence, budget.take(sequence))

    def _allocate_slots(self, sequence: Sequence, count: int) -> bool:
        """Preempts the newest sequences until the slots fit. False if this one was preempted too."""
        running = self.queues.running
        while sequence.has_blocks:
            try:
                self.cache.allocate_slots(sequence.id, count)
                return True
            except OutOfBlocks:
                if not self.shares.preempt_for(running[-1].group.call):
                    self.queues.preempt(running[-1])
        return False

    def _admit(self, head: Sequence, batch: _Batch) -> Sequence | None:
        """Starts the first waiting sequence of this one's call, if it may start and its blocks fit."""
        queues, group = self.queues, head.group
        others = [sequence for sequence in batch.members if sequence.has_blocks]
        if self._must_wait(head, others, batch):
            return None
        has_preempted = False
        while not head.is_finished:
            try:
                return queues.admit_next(group.call)
            except OutOfBlocks as shortage:
                if self.shares.preempt_for(group.call, head, has_begun=has_preempted):
                    has_preempted = True
                elif any(sequence.has_blocks for sequence in others):
                    break  # They will free their blocks in time.
                elif not queues.free_idle_blocks(group):  # Nothing can run, so waiting cannot help.
                    queues.fail(group, str(shortage))
        return None

    def _must_wait(self, head: Sequence, others: list[Sequence], batch: _Batch) -> bool:
        waiting = self.queues.waiting
        if waiting.held_up and not self.shares.may_overtake(head, {each.group.call for each in others}):
            return True
        if not others:
            return False
        openings = min(max(batch.spare_sequences, 0) + len(batch.admitting), waiting.size)
        if self.queues.is_stuck(head) or not self.policy.admits(head, others, openings):
            waiting.held_up.setdefault(head.group.call, 0)
            return True
        # Requests that arrive together compute their common prefix once, at the price of one step.
        # None waits for a sequence that sits out, nor for a stalled one unless it could stall itself.
        advancing = [
            each.blocks
            for each in others
            if (each.is_prefill or each.blocks.length > each.blocks.computed)
            and (head.group.can_stall or each.group.call not in batch.stalled)
        ]
        return head.can_skip_cached and self.cache.is_being_computed(head.hashes, advancing)
