"""The engine's inner loop: schedule a step, execute it, and update each sequence with its results.

On a runner that overlaps, such as a GPU's, `step` leaves its own step in flight and updates from the one
before. Runners work in order, so the cache counts the tokens in flight as computed. What they sample for a
sequence that has meanwhile finished or been preempted is dropped.

This runs once for every token of a lone stream, so nothing in it may cost more with a longer context.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from fleetwing.backends.base import BlocksLost, ModelRunner
from fleetwing.backends.step import NO_ADAPTER, SampleResult, Step, StepHandle
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.encoder import EncoderScheduler
from fleetwing.engine.pooling import Pooler
from fleetwing.engine.queues import RequestQueues
from fleetwing.engine.scheduler import Scheduler
from fleetwing.engine.sequence import RequestFailure, ScheduledSequence, SchedulerOutput, SequenceStatus
from fleetwing.engine.stats import StepRecorder
from fleetwing.engine.strategies.guides import GuideScheduler
from fleetwing.engine.verifier import Verifier

logger = logging.getLogger("fleetwing")


class PendingStep(NamedTuple):
    """A step that the runner has been given, and whose results have not been handed out."""

    output: SchedulerOutput
    handle: StepHandle
    started: float  # on the engine's clock, plus the time that the encoder, drafters and other models took


@dataclass(eq=False)
class EngineCore:
    """Runs an engine's steps. Only the engine's thread calls it."""

    scheduler: Scheduler
    queues: RequestQueues
    cache: KVCacheCoordinator
    runner: ModelRunner
    guides: GuideScheduler
    encoder: EncoderScheduler | None
    verifier: Verifier | None
    recorder: StepRecorder
    clock: Callable[[], float]
    pooler: Pooler | None = None
    in_flight: PendingStep | None = None
    stand_in: Callable[[Step], StepHandle] | None = None  # for the runner's `step`

    def step(self) -> None:
        output = self._schedule()
        pending = self._execute(output) if output else None
        if self.runner.overlaps:  # This step stays in flight, and the one before it is due.
            pending, self.in_flight = self.in_flight, pending
        if pending:
            self._update(pending)
        if self.in_flight:
            self._look_ahead(self.in_flight.output)

    def _schedule(self) -> SchedulerOutput:
        """Chooses the step's tokens, takes back those whose inputs are not ready, and adds draft tokens."""
        self.guides.collect()
        started = self.clock()
        output = self.scheduler.schedule(self.encoder.stalled_calls() if self.encoder else frozenset())
        self.guides.prepare(output, may_wait=self.in_flight is None)
        output.seconds = self.clock() - started
        if self.encoder:
            self.encoder.supply(output, self.recorder.profile)
        # One round of speculation at a time.
        if self.verifier and output and not (self.in_flight and self.in_flight.output.num_speculating):
            started = self.clock()
            if self.verifier.propose(output):
                prefill_seconds = self.verifier.speculator.prefill_seconds
                self.recorder.profile.add_drafting(self.clock() - started, prefill_seconds)
        return output

    def _execute(self, output: SchedulerOutput) -> PendingStep:
        """Writes the step down as flat lists, and hands it to the runner."""
        started = self.clock() - output.seconds
        step = Step([], [0], [], [])
        token_ids, samples = step.token_ids, step.samples
        for scheduled in output.scheduled:
            sequence, start, end = scheduled.sequence, scheduled.start, scheduled.end
            first_sample = len(samples)
            try:
                sequence.add_samples(samples, len(token_ids), start, end)
            except RequestFailure as failure:  # Its tokens run all the same, and it ends after them.
                sequence.group.error, scheduled.draft = str(failure), None
            token_ids += [sequence.placeholder] if sequence.placeholder else sequence.tokens[start:end]
            if self.verifier and scheduled.draft:
                token_ids += self.verifier.attach(sequence, scheduled.draft, samples)
                scheduled.num_drafts = len(scheduled.draft.tree)
            scheduled.samples = slice(first_sample, len(samples))
            step.query_offsets.append(len(token_ids))
            step.context_lengths.append(scheduled.blocks.length)
            if sequence.adapter_slot != NO_ADAPTER and not step.adapters:
                step.adapters = [each.adapter_slot for each in output.sequences]
        if len(token_ids) > output.num_tokens:
            step.trees = [each.draft.tree.parents if each.draft else [] for each in output.scheduled]
        self.cache.fill_step(step, [scheduled.blocks for scheduled in output.scheduled])
        if self.encoder:
            self.encoder.attach(step, output.sequences)
        if self.pooler:
            self.pooler.attach(step, output)
        handle = (self.stand_in or self.runner.step)(step)
        if self.pooler:
            self.pooler.collect(self.runner, step, output)
        return PendingStep(output, handle, started + self.runner.waited_seconds)

    def _update(self, pending: PendingStep) -> None:
        """Waits for the step's results, and gives each sequence its own."""
        output, handle, started = pending
        results = handle.result()
        now = self.clock()
        current = output.scheduled
        if self.runner.overlaps:
            current = [scheduled for scheduled in current if scheduled.is_current]
            for scheduled in current:
                scheduled.sequence.placeholder, scheduled.sequence.status = 0, SequenceStatus.RUNNING
        self.recorder.record(output, current, handle, started, now)  # before a listener can read the profile
        accepted = 0
        for scheduled in current:
            if scheduled.sequence.has_blocks:  # Its request may have failed earlier in this loop.
                accepted += self._advance(scheduled, results[scheduled.samples], now)
        if self.verifier and output.num_speculating:
            self.verifier.end_round(accepted / output.num_speculating, now - started)

    def _advance(self, scheduled: ScheduledSequence, results: list[SampleResult], now: float) -> int:
        """Commits one sequence's tokens and appends what follows. Returns the draft tokens that it kept."""
        sequence, group = scheduled.sequence, scheduled.sequence.group
        after_drafts: list[SampleResult] = []
        if self.verifier and scheduled.draft:
            results, after_drafts = self.verifier.accept(sequence, scheduled.draft, results)
        self.cache.commit(sequence.id, scheduled.end)
        kept = 0
        if group.error is None:
            try:
                sequence.advance(results, self.queues, now)
                for result in after_drafts:  # as if each accepted draft token had had a step of its own
                    if sequence.is_finished:
                        break
                    self.cache.commit(sequence.id, len(sequence.tokens))
                    kept += 1
                    group.free_tokens += 1
                    self.recorder.profile.accepted_tokens += 1
                    sequence.advance([result], self.queues, now)
            except RequestFailure as failure:
                group.error = str(failure)
        if group.error is not None or not group.sequences:
            self.queues.finish(group, group.reason if group.error is None else "error")
        return kept

    def _look_ahead(self, output: SchedulerOutput) -> None:
        """Lets the next step be scheduled as if this one, which is in flight, had run.

        The previous step's results are applied, so this one's tokens are all known, and can name its blocks.
        """
        for scheduled in output.scheduled:
            if not scheduled.is_current:
                continue
            sequence = scheduled.sequence
            self.cache.commit(sequence.id, scheduled.end)
            if scheduled.end < len(sequence.tokens):  # Its next chunk can follow at once.
                continue
            speculates = scheduled.draft or (self.verifier and self.verifier.waits_for(sequence))
            if self.scheduler.overlap.runs_ahead and sequence.strategy.can_run_ahead and not speculates:
                sequence.placeholder = -scheduled.samples.stop  # In a `Step`, -1 - j stands for sample j.
            else:
                sequence.status = SequenceStatus.AWAITING

    def start_over(self, loss: BlocksLost) -> None:
        """Recomputes every sequence after the loss of the KV memory, or fails them if the loss is final."""
        logger.log(logging.ERROR if loss.is_final else logging.DEBUG, "%s", loss)
        self.in_flight = None
        self.queues.start_over()
        self.runner.store.allocate([pool.size for pool in self.cache.pools])
        if loss.is_final:
            for group in list(self.queues.groups.values()):
                group.is_outage = True
                self.queues.fail(group, str(loss))

    def close(self) -> None:
        """Waits for whatever still uses the runner on another thread."""
        if self.encoder:
            self.encoder.close()
