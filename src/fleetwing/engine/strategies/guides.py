"""Moves a request's guide to another thread while it is slow, so that only that request waits for it.

Timing decides where a guide works, and never what it is asked or what it answers.
"""

from collections import defaultdict
from concurrent.futures import Future, wait
from typing import NamedTuple
from weakref import WeakValueDictionary

from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.queues import RequestQueues
from fleetwing.engine.sequence import CallId, RequestFailure, Sequence, SequenceGroup
from fleetwing.engine.strategies.beam_search import BeamStrategy
from fleetwing.engine.strategies.rules import GUIDE_SECONDS, DecodeRules
from fleetwing.engine.strategies.sampling import SamplingStrategy
from fleetwing.threads import WorkerPool

_THREADS_A_CALL = 2
_IDLE_SECONDS = 0.005  # how long a new request may lie unseen while all others wait for their guides


class _GuideJob(NamedTuple):
    """The work of one request's guides. They share llguidance's lexer, so they never work at once."""

    sequences: list[Sequence]
    future: Future[None]
    threads: WorkerPool  # its call's, which last while a job holds them


class GuideScheduler:
    """Each step calls `collect`, and then `supply` on what the scheduler chose."""

    def __init__(self, roster: RequestQueues, cache: KVCacheCoordinator) -> None:
        self._queues = roster
        self._cache = cache
        self._jobs: dict[SequenceGroup, _GuideJob] = {}
        self._threads: WeakValueDictionary[CallId, WorkerPool] = WeakValueDictionary()

    def collect(self) -> None:
        """Gives sequences the forced tokens and the endings that were found for them."""
        if not self._jobs:
            return
        for task in [task for task, job in self._jobs.items() if job.future.done()]:
            job = self._jobs.pop(task)
            if not task.sequences:
                continue
            try:
                job.future.result()
                for sequence in job.sequences:
                    if isinstance(sequence.strategy, SamplingStrategy):
                        sequence.strategy.catch_up(sequence, self._queues)
            except RequestFailure as failure:
                self._queues.fail(task, str(failure))
            else:
                if not task.sequences:
                    self._queues.finish(task, task.reason)

    def supply(self, batch: list[Sequence], *, may_wait: bool) -> list[Sequence]:
        """The batch, without the rows whose draws must wait for a guide."""
        guided = [sequence for sequence in batch if sequence.strategy.needs_guide]
        if not guided:
            return batch
        tasks: defaultdict[SequenceGroup, list[Sequence]] = defaultdict(list)
        for sequence in guided:
            tasks[sequence.task].append(sequence)
        # Beside other calls, all the requests of one have the time of one.
        is_shared = any(sequence.task.call != batch[0].task.call for sequence in batch)
        seconds: defaultdict[CallId, float] = defaultdict(float)
        for task, sequences in tasks.items():
            drawing = [sequence for sequence in sequences if sequence.blocks.length == len(sequence.tokens)]
            effort = _rules(sequences[0]).effort
            if task not in self._jobs and self._prepare(task, drawing):
                seconds[task.call] += effort.seconds
                effort.start_step(is_crowded=is_shared and seconds[task.call] > GUIDE_SECONDS)
            else:
                for sequence in drawing:
                    self._cache.roll_back(sequence.id, 1)
        batch = [sequence for sequence in batch if sequence.blocks.computed < sequence.blocks.length]
        if not batch and may_wait:
            wait([self._jobs[task].future for task in tasks], _IDLE_SECONDS)
        return batch

    def _prepare(self, task: SequenceGroup, sequences: list[Sequence]) -> bool:
        """Whether they can all draw now. If not, they have a job."""
        late = []
        for sequence in sequences:
            rules = _rules(sequence)
            if _is_behind(sequence) or (rules.effort.is_slow and not rules.is_prepared):
                late.append(sequence)
            else:
                rules.prepare()
        if late:
            _rules(late[0]).effort.is_slow = True  # so that no step in flight lands on its guides meanwhile
            threads = self._threads.get(task.call) or WorkerPool(_THREADS_A_CALL, "fleetwing-guide")
            self._threads[task.call] = threads
            self._jobs[task] = _GuideJob(late, threads.submit(_work, task, late), threads)
        return not late


def _work(task: SequenceGroup, sequences: list[Sequence]) -> None:
    for sequence in sequences:
        if not task.sequences:  # It has been cancelled.
            return
        if isinstance(sequence.strategy, SamplingStrategy) and sequence.strategy.is_behind:
            sequence.strategy.read_ahead()
        else:
            _rules(sequence).prepare()


def _is_behind(sequence: Sequence) -> bool:
    return isinstance(sequence.strategy, SamplingStrategy) and sequence.strategy.is_behind


def _rules(sequence: Sequence) -> DecodeRules:
    assert isinstance(sequence.strategy, SamplingStrategy | BeamStrategy)
    return sequence.strategy.rules
