"""Moves a request's guide to another thread while it is slow, so that only that request waits for it.

Timing decides where a guide works, and never what it is asked or what it answers.
"""

from collections import defaultdict
from concurrent.futures import Future, wait
from typing import NamedTuple
from weakref import WeakValueDictionary

from fleetwing.cache.coordinator import KVCacheCoordinator
from fleetwing.engine.queues import RequestQueues
from fleetwing.engine.sequence import CallId, RequestFailure, SchedulerOutput, Sequence, SequenceGroup
from fleetwing.engine.strategies.rules import GUIDE_SECONDS, RuledStrategy
from fleetwing.threads import WorkerPool

_THREADS_A_CALL = 2
_IDLE_SECONDS = 0.005  # how long a new request may lie unseen while all others wait for their guides


class _GuideJob(NamedTuple):
    """The work of one request's guides. They share llguidance's lexer, so they never work at once."""

    sequences: list[Sequence]
    future: Future[None]
    threads: WorkerPool  # its call's, which last while a job holds them


class GuideScheduler:
    """Decides where guides work. Each step calls `collect`, and then `prepare` on what was scheduled."""

    def __init__(self, queues: RequestQueues, cache: KVCacheCoordinator) -> None:
        self._queues = queues
        self._cache = cache
        self._jobs: dict[SequenceGroup, _GuideJob] = {}
        self._threads: WeakValueDictionary[CallId, WorkerPool] = WeakValueDictionary()

    def collect(self) -> None:
        """Gives sequences the forced tokens and the endings that were found for them."""
        if not self._jobs:
            return
        for group in [group for group, job in self._jobs.items() if job.future.done()]:
            job = self._jobs.pop(group)
            if not group.sequences:
                continue
            try:
                job.future.result()
                for sequence in job.sequences:
                    _strategy(sequence).catch_up(sequence, self._queues)
            except RequestFailure as failure:
                self._queues.fail(group, str(failure))
            else:
                if not group.sequences:
                    self._queues.finish(group, group.reason)

    def prepare(self, output: SchedulerOutput, *, may_wait: bool) -> None:
        """Asks the guides for this step's masks, and takes back the tokens that must wait for one."""
        batch = output.sequences
        guided = [sequence for sequence in batch if sequence.strategy.needs_guide]
        if not guided:
            return
        groups: defaultdict[SequenceGroup, list[Sequence]] = defaultdict(list)
        for sequence in guided:
            groups[sequence.group].append(sequence)
        # Beside other calls, all the requests of one have the time of one.
        is_shared = any(sequence.group.call != batch[0].group.call for sequence in batch)
        seconds: defaultdict[CallId, float] = defaultdict(float)
        for group, sequences in groups.items():
            sampling = [sequence for sequence in sequences if sequence.blocks.length == len(sequence.tokens)]
            timer = _strategy(sequences[0]).rules.timer
            if group not in self._jobs and self._prepare_group(group, sampling):
                seconds[group.call] += timer.seconds
                timer.start_step(is_crowded=is_shared and seconds[group.call] > GUIDE_SECONDS)
            else:
                for sequence in sampling:
                    blocks = sequence.blocks  # Its last token waits, with any span that ends there.
                    run = group.layout and group.layout.unbroken_at(blocks.length - 1)
                    self._cache.roll_back(
                        sequence.id, blocks.length - max(run.start, blocks.computed) if run else 1
                    )
        output.trim()
        if not output and may_wait:
            wait([self._jobs[group].future for group in groups], _IDLE_SECONDS)

    def _prepare_group(self, group: SequenceGroup, sequences: list[Sequence]) -> bool:
        """Whether they can all sample now. If not, they have a job."""
        late = []
        for sequence in sequences:
            strategy = _strategy(sequence)
            rules = strategy.rules
            if strategy.is_behind or (rules.timer.is_slow and not rules.is_prepared):
                late.append(sequence)
            else:
                rules.prepare()
        if late:
            _strategy(late[0]).rules.timer.is_slow = True  # so that no step in flight calls its guides
            threads = self._threads.get(group.call) or WorkerPool(_THREADS_A_CALL, "fleetwing-guide")
            self._threads[group.call] = threads
            self._jobs[group] = _GuideJob(late, threads.submit(_work, group, late), threads)
        return not late


def _work(group: SequenceGroup, sequences: list[Sequence]) -> None:
    for sequence in sequences:
        if group.sequences:  # It may have been cancelled.
            _strategy(sequence).read_ahead()


def _strategy(sequence: Sequence) -> RuledStrategy:
    assert isinstance(sequence.strategy, RuledStrategy)
    return sequence.strategy
