"""One turn of the loop: schedule, run the model, and give each sequence its results."""

from collections import defaultdict
from collections.abc import Callable

from fleetwing.backends.base import NO_ADAPTER, Backend, Draw, Drawn, Step, StepHandle
from fleetwing.cache.manager import KVCache
from fleetwing.engine.predictor import StepPredictor
from fleetwing.engine.profile import Profile
from fleetwing.engine.scheduler import Scheduler
from fleetwing.engine.sequence import Sequence
from fleetwing.engine.task import RequestFailure

# The predictor sees at most one step in this time, so that learning stays under 1% of the shortest steps.
_OBSERVATION_SECONDS = 0.003


class Stepper:
    """It runs once for every token of a lone stream, so nothing in it may cost more with a longer context."""

    def __init__(
        self,
        scheduler: Scheduler,
        cache: KVCache,
        backend: Backend,
        predictor: StepPredictor,
        clock: Callable[[], float],
    ) -> None:
        self.profile = Profile()
        self.batch_sizes: defaultdict[int, int] = defaultdict(int)
        self.stand_in: Callable[[Step], StepHandle] | None = None
        self._scheduler = scheduler
        self._cache = cache
        self._backend = backend
        self._predictor = predictor
        self._clock = clock
        self._observe_at = clock()

    def step(self) -> None:
        started = self._clock()  # Loading a prefix from another tier is part of its prefill.
        batch = self._scheduler.schedule()
        if not batch:
            return
        profile = self.profile
        step, draw_ends, decode_rows = self._describe(batch, profile)
        results = (self.stand_in or self._backend.step)(step).result()
        now = self._clock()

        self.batch_sizes[len(batch)] += 1
        profile.generated_tokens += decode_rows
        profile.add_step(now - started, len(step.token_ids), decode_rows)
        if now >= self._observe_at and now > started:
            self._observe_at = now + _OBSERVATION_SECONDS
            spans = [(sequence.lease.computed, sequence.lease.length) for sequence in batch]
            self._predictor.observe(spans, len(results), now - started)
        self._deliver(batch, results, draw_ends, now)

    def _describe(self, batch: list[Sequence], profile: Profile) -> tuple[Step, list[int], int]:
        """The step, where each sequence's draws end, and how many of its rows yield a later token."""
        token_ids: list[int] = []
        query_offsets = [0]
        context_lengths = []
        block_tables: list[list[list[int]]] = [[] for _ in self._cache.pools]
        draws: list[Draw] = []
        adapters: list[int] = []
        draw_ends = []
        decode_rows = 0
        for sequence in batch:
            lease, task = sequence.lease, sequence.task
            start, end = lease.computed, lease.length
            try:
                sequence.add_draws(draws, len(token_ids), start, end)
            except RequestFailure as failure:  # Its rows run all the same, and it ends after them.
                task.error = str(failure)
            draw_ends.append(len(draws))
            token_ids += sequence.tokens[start:end]
            query_offsets.append(len(token_ids))
            context_lengths.append(end)
            for table in lease.tables:
                block_tables[table.pool.group].append(table.slots)
            if sequence.adapter_slot != NO_ADAPTER and not adapters:
                adapters = [other.adapter_slot for other in batch]
            if not task.steps:
                profile.prefill_runs += 1
                profile.reused_tokens += lease.reused
            elif task.first_token_at is not None and end == len(sequence.tokens):
                decode_rows += 1
                profile.generation_runs += not task.decode_rows
                task.decode_rows += 1
        step = Step(token_ids, query_offsets, context_lengths, block_tables, draws, adapters)
        return step, draw_ends, decode_rows

    def _deliver(self, batch: list[Sequence], results: list[Drawn], draw_ends: list[int], now: float) -> None:
        scheduler = self._scheduler
        draw_start = 0
        for index, sequence in enumerate(batch):
            task, own = sequence.task, results[draw_start : draw_ends[index]]
            draw_start = draw_ends[index]
            if not task.sequences:  # An earlier one of this batch failed, and took it along.
                continue
            task.steps += 1
            task.batch_sizes += len(batch)
            self._cache.commit(sequence.id, sequence.lease.length)
            if task.error is None:
                try:
                    sequence.advance(own, scheduler, now)
                except RequestFailure as failure:
                    task.error = str(failure)
            if task.error is not None:
                scheduler.finish(task, "error")
            elif not task.sequences:
                scheduler.finish(task, task.reason)
