"""Stands between a running engine and its back end, to time the steps that a benchmark is about."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import pairwise
from math import ceil, nan
from time import perf_counter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BLOCK_TOKENS, Drawn, FinishedStep, Step
from fleetwing.backends.cpu.backend import CPUBackend
from fleetwing.backends.cpu.profiling import OpTimer
from fleetwing.engine.engine import Engine


class TimedStep(NamedTuple):
    step: Step
    seconds: float  # since the step before it ended, so with all that the engine did in between
    op_seconds: dict[str, float]


class Probe:
    """Use its methods only while the engine is idle."""

    def __init__(self, engine: Engine) -> None:
        assert isinstance(engine.backend, CPUBackend)
        self.backend = engine.backend
        self._engine = engine
        self._timer = OpTimer(self.backend)
        self._sample_blocks: list[NDArray[np.uint8]] = []  # for each group
        self._last_ended = 0.0

    @contextmanager
    def keeping_blocks(self) -> Iterator[None]:
        """Remembers the KV blocks of a lone prompt, from which `timing_decode` makes its contexts."""

        def compute_and_keep(step: Step) -> FinishedStep:
            finished = self.backend.step(step)
            whole = step.context_lengths[0] // BLOCK_TOKENS
            self._sample_blocks = [
                self.backend.export_blocks(group, table[:whole])
                for group, [table] in enumerate(step.block_tables)
            ]
            return finished

        with self._handling(compute_and_keep):
            yield

    @contextmanager
    def timing_all(self) -> Iterator[list[TimedStep]]:
        timed: list[TimedStep] = []
        with self._handling(lambda step: self._time(step, timed)):
            yield timed

    @contextmanager
    def timing_decode(self, streams: int, steps: int) -> Iterator[list[TimedStep]]:
        """Computes the first `steps` steps that hold one token of each stream, and only pretends the others.

        Prefilling a long context would take far longer than the decoding that is to be measured.
        """
        timed: list[TimedStep] = []

        def time_or_pretend(step: Step) -> FinishedStep:
            if len(step.token_ids) == len(step.context_lengths) == streams and len(timed) < steps:
                return self._time(step, timed)
            return self._pretend(step)

        with self._handling(time_or_pretend):
            yield timed

    def _handling(self, handler: Callable[[Step], FinishedStep]) -> AbstractContextManager[None]:
        self._timer.forget()
        self._last_ended = perf_counter()
        return self._engine.steps_through(handler)

    def _time(self, step: Step, timed: list[TimedStep]) -> FinishedStep:
        finished, op_seconds = self._timer.time(step)
        started, self._last_ended = self._last_ended, perf_counter()
        timed.append(TimedStep(step, self._last_ended - started, op_seconds))
        return finished

    def _pretend(self, step: Step) -> FinishedStep:
        """Fills the step's new blocks with real keys and values, so that reading them costs in full."""
        for sequence, (start, end) in enumerate(pairwise(step.query_offsets)):
            length = step.context_lengths[sequence]
            new = range(ceil((length - (end - start)) / BLOCK_TOKENS), ceil(length / BLOCK_TOKENS))
            for group, samples in enumerate(self._sample_blocks):
                table = step.block_tables[group][sequence]
                for index in new:
                    self.backend.import_blocks(group, [table[index]], samples[index % len(samples)][None])
        self._timer.forget()
        self._last_ended = perf_counter()
        return FinishedStep([Drawn(step.token_ids[draw.row], nan, []) for draw in step.draws])
