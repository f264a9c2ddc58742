"""One turn of the loop: launch a step, and land it, which gives each sequence its results.

Where the back end overlaps, a turn lands the step before its own, and leaves its own in flight. Back ends
work in order, so the cache counts the rows in flight as computed. What they draw for a sequence that has
meanwhile ended or been preempted is dropped.
"""

import logging
from collections.abc import Callable

from fleetwing.backends.base import Backend, BlocksLost, Drawn, Step, StepHandle
from fleetwing.cache.manager import KVCache
from fleetwing.engine.encoding import Encoder
from fleetwing.engine.flight import Flight, Part, write_step
from fleetwing.engine.meter import Meter
from fleetwing.engine.roster import Roster
from fleetwing.engine.scheduler import Scheduler
from fleetwing.engine.sequence import Sequence
from fleetwing.engine.slow_guides import SlowGuides
from fleetwing.engine.task import RequestFailure
from fleetwing.engine.verification import Verifier

logger = logging.getLogger("fleetwing")


class Stepper:
    """It runs once for every token of a lone stream, so nothing in it may cost more with a longer context.

    If it `runs_ahead`, a sequence goes on with a placeholder for a token that is still being drawn.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        roster: Roster,
        cache: KVCache,
        backend: Backend,
        meter: Meter,
        clock: Callable[[], float],
        *,
        verifier: Verifier | None,
        encoder: Encoder | None,
        runs_ahead: bool,
    ) -> None:
        self.in_flight: Flight | None = None
        self.stand_in: Callable[[Step], StepHandle] | None = None  # for the back end's `step`
        self._scheduler = scheduler
        self._roster = roster
        self._cache = cache
        self._backend = backend
        self._meter = meter
        self._clock = clock
        self._verifier = verifier
        self._encoder = encoder
        self._runs_ahead = runs_ahead
        self._guides = SlowGuides(roster, cache)

    def step(self) -> None:
        launched = self._launch()
        if self.in_flight:
            self._land(self.in_flight)
        if not launched:
            return
        if self._backend.overlaps:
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
        self._roster.start_over()
        self._backend.allocate_kv([pool.size for pool in self._cache.pools])
        if loss.is_final:
            for task in list(self._roster.tasks.values()):
                task.is_outage = True
                self._roster.fail(task, str(loss))

    def _launch(self) -> Flight | None:
        self._guides.collect()
        # The step's time includes loading a prefix from another tier, but not encoding or drafting.
        started = self._clock()
        stalled = self._encoder.stalled_calls() if self._encoder else frozenset()
        batch = self._scheduler.schedule(self.in_flight is not None, stalled)
        batch = self._guides.supply(batch, may_wait=self.in_flight is None)
        if self._encoder:
            before = self._clock()
            batch = self._encoder.supply(batch, self._meter.profile)
            started += self._clock() - before
        if not batch:
            return None
        tracks = {}
        if self._verifier and not (self.in_flight and self.in_flight.tracks):  # One round at a time.
            before = self._clock()
            if tracks := self._verifier.draft(batch):
                drafting = self._clock() - before
                self._meter.profile.add_drafting(drafting, self._verifier.speculator.prefill_seconds)
                started += drafting
        step, parts = write_step(batch, tracks, self._verifier)
        if self._encoder:
            self._encoder.attach(step, batch)
        return Flight((self.stand_in or self._backend.step)(step), parts, tracks, started)

    def _land(self, flight: Flight) -> None:
        results = flight.handle.result()
        now = self._clock()
        parts = self._recall(flight) if self.in_flight else flight.parts
        self._meter.record(flight, parts, len(results), now)  # before any listener can ask for the profile
        kept_guesses = 0
        for sequence, lease, _, end, own_draws in parts:
            if self._cache.leases.get(sequence.id) is not lease:  # Its request failed earlier in this loop.
                continue
            task, drawn, confirmed = sequence.task, results[own_draws], None
            if self._verifier and (track := flight.tracks.get(sequence.id)):
                drawn, confirmed = self._verifier.accept(sequence, track, drawn)
            self._cache.commit(sequence.id, end)
            if task.error is None:
                try:
                    sequence.advance(drawn, self._roster, now)
                    if confirmed:
                        kept_guesses += self._replay(sequence, confirmed, now)
                except RequestFailure as failure:
                    task.error = str(failure)
            if task.error is not None:
                self._roster.finish(task, "error")
            elif not task.sequences:
                self._roster.finish(task, task.reason)
        if self._verifier and flight.tracks:
            self._verifier.settle(kept_guesses / len(flight.tracks), now - flight.started)

    def _replay(self, sequence: Sequence, confirmed: list[Drawn], now: float) -> int:
        """Advances past each confirmed guess as if it had had its own step. Gives how many were used."""
        for used, drawn in enumerate(confirmed):
            if sequence.id not in sequence.task.sequences:  # The answer has ended.
                return used
            self._cache.commit(sequence.id, len(sequence.tokens))
            sequence.task.free_tokens += 1
            self._meter.profile.accepted_tokens += 1
            sequence.advance([drawn], self._roster, now)
        return len(confirmed)

    def _leave_in_flight(self, flight: Flight) -> None:
        """The step before has landed, so this one's tokens are all known, and can name its blocks."""
        self.in_flight, verifier = flight, self._verifier
        for sequence, _, _, end, own_draws in self._still_wanted(flight):
            self._cache.commit(sequence.id, end)
            if end < len(sequence.tokens):  # More of its prompt can follow at once.
                continue
            speculates = sequence.id in flight.tracks or (verifier and verifier.waits_for(sequence))
            if self._runs_ahead and sequence.decoder.can_run_ahead and not speculates:
                sequence.placeholder = -own_draws.stop  # In a `Step`, -1 - j stands for draw j: its last.
            else:
                sequence.awaited = True

    def _recall(self, flight: Flight) -> list[Part]:
        """Ends the wait for the step in flight, whose results have come."""
        self.in_flight = None
        parts = self._still_wanted(flight)
        for sequence, *_ in parts:
            sequence.placeholder, sequence.awaited = 0, False
        return parts

    def _still_wanted(self, flight: Flight) -> list[Part]:
        """A sequence that has ended has no lease, and one that was preempted and is back has another."""
        leases = self._cache.leases
        return [part for part in flight.parts if leases.get(part[0].id) is part[1]]
