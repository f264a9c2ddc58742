"""A batch written down as a `Step`, with the notes by which its results find their sequences."""

import logging
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from fleetwing.backends.step import (
    NO_ADAPTER,
    BlocksLost,
    ModelRunner,
    SampleRequest,
    SampleResult,
    Step,
    StepHandle,
)
from fleetwing.cache.blocks import SequenceBlocks
from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.cost_model import CostModel
from fleetwing.engine.encoder import EncoderScheduler
from fleetwing.engine.queues import RequestQueues
from fleetwing.engine.scheduler import Scheduler
from fleetwing.engine.sequence import RequestFailure, Sequence
from fleetwing.engine.stats import Profile
from fleetwing.engine.strategies.guides import GuideScheduler
from fleetwing.engine.verifier import Verifier
from fleetwing.speculation.drafters.base import DraftState

# A sequence's share of a step: the lease that it had, the start and end of its positions without any
# guesses, and which of the draws are its own. It is a plain tuple because one is made for every token.
Part = tuple[Sequence, SequenceBlocks, int, int, slice]


@dataclass(slots=True)
class PendingStep:
    """A step, from its launch until its results are handed out."""

    handle: StepHandle
    parts: list[Part]
    tracks: dict[int, DraftState]  # by their ids, of the sequences that speculate
    started: float  # on the engine's clock, moved up by the time that drafts and encoders took

    def guesses(self, sequence: Sequence) -> int:
        return len(self.tracks[sequence.id].tree) if sequence.id in self.tracks else 0


def write_step(
    batch: list[Sequence], tracks: dict[int, DraftState], verifier: Verifier | None
) -> tuple[Step, list[Part]]:
    """A sequence whose guide fails has its rows run all the same. It loses its track, and ends after them."""
    token_ids: list[int] = []
    query_offsets = [0]
    context_lengths = []
    block_tables: list[list[list[int]]] = [[] for _ in batch[0].blocks.tables]
    samples: list[SampleRequest] = []
    adapters: list[int] = []
    parts = []
    for sequence in batch:
        blocks = sequence.blocks
        start, end, first_draw = blocks.computed, blocks.length, len(samples)
        try:
            sequence.add_draws(samples, len(token_ids), start, end)
        except RequestFailure as failure:
            sequence.task.error = str(failure)
            tracks.pop(sequence.id, None)
        token_ids += [sequence.placeholder] if sequence.placeholder else sequence.tokens[start:end]
        if verifier and (track := tracks.get(sequence.id)):
            verifier.attach(sequence, track, samples)
            token_ids += track.tree.tokens
        parts.append((sequence, blocks, start, end, slice(first_draw, len(samples))))
        query_offsets.append(len(token_ids))
        context_lengths.append(blocks.length)
        for table in blocks.tables:
            block_tables[table.pool.group].append(table.slots)
        if sequence.adapter_slot != NO_ADAPTER and not adapters:
            adapters = [other.adapter_slot for other in batch]
    step = Step(token_ids, query_offsets, context_lengths, block_tables, samples, adapters)
    if tracks and any(track.tree for track in tracks.values()):
        step.trees = [tracks[each.id].tree.parents if each.id in tracks else [] for each in batch]
    return step, parts


# MERGED: Books each step: to its requests' metrics, to the profile, and to the predictor.


# The predictor sees at most one step in this time, so that learning stays under 1% of the shortest steps.
_OBSERVATION_SECONDS = 0.003


class StepRecorder:
    def __init__(self, predictor: CostModel, now: float, *, has_draft: bool) -> None:
        self.profile = Profile(has_draft)
        self.batch_sizes: defaultdict[int, int] = defaultdict(int)  # how many steps had each
        self._cost_model = predictor
        self._has_draft = has_draft
        self._observe_at = self._landed_at = now

    def reset_profile(self) -> None:
        self.profile = Profile(self._has_draft)

    def record(self, flight: PendingStep, wanted: list[Part], samples: int, now: float) -> None:
        """For a step whose results have just come. Only the parts that are still `wanted` count as work."""
        # A step that was launched early began when the one before it ended.
        seconds = now - max(flight.started, self._landed_at)
        self._landed_at = now
        profile, batch_size = self.profile, len(flight.parts)
        self.batch_sizes[batch_size] += 1
        rows = decode_rows = 0
        for sequence, blocks, start, end, _ in wanted:
            task = sequence.task
            rows += end - start
            if not task.steps:
                profile.prefill_runs += 1
                profile.reused_tokens += blocks.reused
            elif task.first_token_at is not None and end == len(sequence.tokens):
                if not task.decode_rows:
                    profile.generation_runs += 1
                task.decode_rows += 1
                decode_rows += 1
            task.steps += 1
            task.batch_sizes += batch_size
        if rows:
            guesses = sum(flight.guesses(sequence) for sequence, *_ in wanted) if flight.tracks else 0
            # A GPU times its own steps. The predictor wants what a request waits, with the host's part.
            profile.add_step(getattr(flight.handle, "device_seconds", seconds), rows, decode_rows, guesses)
        if now >= self._observe_at and seconds > 0:
            self._observe_at = now + _OBSERVATION_SECONDS
            spans = [
                (start, end + flight.guesses(sequence), sequence.hashes.source_length)
                for sequence, _, start, end, _ in flight.parts
            ]
            self._cost_model.observe(spans, samples, seconds)


# MERGED: One turn of the loop: launch a step, and land it, which gives each sequence its results.
# MERGED:
# MERGED: Where the back end overlaps, a turn lands the step before its own, and leaves its own in flight. Back ends
# MERGED: work in order, so the cache counts the rows in flight as computed. What they draw for a sequence that has
# MERGED: meanwhile ended or been preempted is dropped.


logger = logging.getLogger("fleetwing")


class EngineCore:
    """It runs once for every token of a lone stream, so nothing in it may cost more with a longer context.

    If it `runs_ahead`, a sequence goes on with a placeholder for a token that is still being drawn.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        roster: RequestQueues,
        cache: KVCacheCoordinator,
        runner: ModelRunner,
        meter: StepRecorder,
        clock: Callable[[], float],
        *,
        verifier: Verifier | None,
        encoder: EncoderScheduler | None,
        runs_ahead: bool,
    ) -> None:
        self.in_flight: PendingStep | None = None
        self.stand_in: Callable[[Step], StepHandle] | None = None  # for the back end's `step`
        self._scheduler = scheduler
        self._queues = roster
        self._cache = cache
        self._runner = runner
        self._recorder = meter
        self._clock = clock
        self._verifier = verifier
        self._encoder = encoder
        self._runs_ahead = runs_ahead
        self._guides = GuideScheduler(roster, cache)

    def step(self) -> None:
        launched = self._launch()
        if self.in_flight:
            self._land(self.in_flight)
        if not launched:
            return
        if self._runner.overlaps:
            self._leave_in_flight(launched)
        else:
            self._land(launched)

    def close(self) -> None:
        """Waits for what still uses the back end on another thread."""
        if self._encoder:
            self._encoder.close()

    def start_over(self, loss: BlocksLost) -> None:
        logger.log(logging.ERROR if loss.is_final else logging.DEBUG, "%s", loss)
        self.in_flight = None
        self._queues.start_over()
        self._runner.allocate_kv([pool.size for pool in self._cache.pools])
        if loss.is_final:
            for task in list(self._queues.tasks.values()):
                task.is_outage = True
                self._queues.fail(task, str(loss))

    def _launch(self) -> PendingStep | None:
        self._guides.collect()
        # The step's time includes loading a prefix from another tier, but not encoding or drafting.
        started = self._clock()
        stalled = self._encoder.stalled_calls() if self._encoder else frozenset()
        batch = self._scheduler.schedule(self.in_flight is not None, stalled)
        batch = self._guides.supply(batch, may_wait=self.in_flight is None)
        if self._encoder:
            before = self._clock()
            batch = self._encoder.supply(batch, self._recorder.profile)
            started += self._clock() - before
        if not batch:
            return None
        tracks = {}
        if self._verifier and not (self.in_flight and self.in_flight.tracks):  # One round at a time.
            before = self._clock()
            if tracks := self._verifier.draft(batch):
                drafting = self._clock() - before
                self._recorder.profile.add_drafting(drafting, self._verifier.speculator.prefill_seconds)
                started += drafting
        step, parts = write_step(batch, tracks, self._verifier)
        if self._encoder:
            self._encoder.attach(step, batch)
        return PendingStep((self.stand_in or self._runner.step)(step), parts, tracks, started)

    def _land(self, flight: PendingStep) -> None:
        results = flight.handle.result()
        now = self._clock()
        parts = self._recall(flight) if self.in_flight else flight.parts
        self._recorder.record(flight, parts, len(results), now)  # before any listener can ask for the profile
        kept_guesses = 0
        for sequence, blocks, _, end, own_draws in parts:
            if self._cache.live.get(sequence.id) is not blocks:  # Its request failed earlier in this loop.
                continue
            task, sampled, confirmed = sequence.task, results[own_draws], None
            if self._verifier and (track := flight.tracks.get(sequence.id)):
                sampled, confirmed = self._verifier.accept(sequence, track, sampled)
            self._cache.commit(sequence.id, end)
            if task.error is None:
                try:
                    sequence.advance(sampled, self._queues, now)
                    if confirmed:
                        kept_guesses += self._replay(sequence, confirmed, now)
                except RequestFailure as failure:
                    task.error = str(failure)
            if task.error is not None:
                self._queues.finish(task, "error")
            elif not task.sequences:
                self._queues.finish(task, task.reason)
        if self._verifier and flight.tracks:
            self._verifier.settle(kept_guesses / len(flight.tracks), now - flight.started)

    def _replay(self, sequence: Sequence, confirmed: list[SampleResult], now: float) -> int:
        """Advances past each confirmed guess as if it had had its own step. Gives how many were used."""
        for used, sampled in enumerate(confirmed):
            if sequence.id not in sequence.task.sequences:  # The answer has ended.
                return used
            self._cache.commit(sequence.id, len(sequence.tokens))
            sequence.task.free_tokens += 1
            self._recorder.profile.accepted_tokens += 1
            sequence.advance([sampled], self._queues, now)
        return len(confirmed)

    def _leave_in_flight(self, flight: PendingStep) -> None:
        """The step before has landed, so this one's tokens are all known, and can name its blocks."""
        self.in_flight, verifier = flight, self._verifier
        for sequence, _, _, end, own_draws in self._still_wanted(flight):
            self._cache.commit(sequence.id, end)
            if end < len(sequence.tokens):  # More of its prompt can follow at once.
                continue
            speculates = sequence.id in flight.tracks or (verifier and verifier.waits_for(sequence))
            if self._runs_ahead and sequence.strategy.can_run_ahead and not speculates:
                sequence.placeholder = -own_draws.stop  # In a `Step`, -1 - j stands for draw j: its last.
            else:
                sequence.awaited = True

    def _recall(self, flight: PendingStep) -> list[Part]:
        """Ends the wait for the step in flight, whose results have come."""
        self.in_flight = None
        parts = self._still_wanted(flight)
        for sequence, *_ in parts:
            sequence.placeholder, sequence.awaited = 0, False
        return parts

    def _still_wanted(self, flight: PendingStep) -> list[Part]:
        """A sequence that has ended has no lease, and one that was preempted and is back has another."""
        live = self._cache.live
        return [part for part in flight.parts if live.get(part[0].id) is part[1]]
