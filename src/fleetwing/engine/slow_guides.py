"""Moves a request's guide to another thread while it is slow, so that only that request waits for it.

Timing decides where a guide works, and never what it is asked or what it answers.
"""

from collections import defaultdict
from concurrent.futures import Future, wait
from typing import NamedTuple
from weakref import WeakValueDictionary

from fleetwing.cache.manager import KVCache
from fleetwing.engine.beams import Beam
from fleetwing.engine.choices import Choice
from fleetwing.engine.roster import Roster
from fleetwing.engine.rules import GUIDE_SECONDS, Rules
from fleetwing.engine.sequence import Sequence
from fleetwing.engine.task import Call, RequestFailure, Task
from fleetwing.threads import Workers

_THREADS_A_CALL = 2
_IDLE_SECONDS = 0.005  # how long a new request may lie unseen while all others wait for their guides


class _Job(NamedTuple):
    """The work of one request's guides. They share llguidance's lexer, so they never work at once."""

    sequences: list[Sequence]
    future: Future[None]
    threads: Workers  # its call's, which last while a job holds them


class SlowGuides:
    """Each step calls `collect`, and then `supply` on what the scheduler chose."""

    def __init__(self, roster: Roster, cache: KVCache) -> None:
        self._roster = roster
        self._cache = cache
        self._jobs: dict[Task, _Job] = {}
        self._threads: WeakValueDictionary[Call, Workers] = WeakValueDictionary()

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
                    if isinstance(sequence.decoder, Choice):
                        sequence.decoder.catch_up(sequence, self._roster)
            except RequestFailure as failure:
                self._roster.fail(task, str(failure))
            else:
                if not task.sequences:
                    self._roster.finish(task, task.reason)

    def supply(self, batch: list[Sequence], *, may_wait: bool) -> list[Sequence]:
        """The batch, without the rows whose draws must wait for a guide."""
        guided = [sequence for sequence in batch if sequence.decoder.needs_guide]
        if not guided:
            return batch
        tasks: defaultdict[Task, list[Sequence]] = defaultdict(list)
        for sequence in guided:
            tasks[sequence.task].append(sequence)
        # Beside other calls, all the requests of one have the time of one.
        is_shared = any(sequence.task.call != batch[0].task.call for sequence in batch)
        seconds: defaultdict[Call, float] = defaultdict(float)
        for task, sequences in tasks.items():
            drawing = [sequence for sequence in sequences if sequence.lease.length == len(sequence.tokens)]
            effort = _rules(sequences[0]).effort
            if task not in self._jobs and self._prepare(task, drawing):
                seconds[task.call] += effort.seconds
                effort.start_step(is_crowded=is_shared and seconds[task.call] > GUIDE_SECONDS)
            else:
                for sequence in drawing:
                    self._cache.rewind(sequence.id, 1)
        batch = [sequence for sequence in batch if sequence.lease.computed < sequence.lease.length]
        if not batch and may_wait:
            wait([self._jobs[task].future for task in tasks], _IDLE_SECONDS)
        return batch

    def _prepare(self, task: Task, sequences: list[Sequence]) -> bool:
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
            threads = self._threads.get(task.call) or Workers(_THREADS_A_CALL, "fleetwing-guide")
            self._threads[task.call] = threads
            self._jobs[task] = _Job(late, threads.submit(_work, task, late), threads)
        return not late


def _work(task: Task, sequences: list[Sequence]) -> None:
    for sequence in sequences:
        if not task.sequences:  # It has been cancelled.
            return
        if isinstance(sequence.decoder, Choice) and sequence.decoder.is_behind:
            sequence.decoder.read_ahead()
        else:
            _rules(sequence).prepare()


def _is_behind(sequence: Sequence) -> bool:
    return isinstance(sequence.decoder, Choice) and sequence.decoder.is_behind


def _rules(sequence: Sequence) -> Rules:
    assert isinstance(sequence.decoder, Choice | Beam)
    return sequence.decoder.rules
