"""Stands between a running engine and its runner, to time the steps that a benchmark is about."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, nan
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu.profiling import OpTimer
from fleetwing.backends.cpu.runner import CPURunner
from fleetwing.backends.step import BLOCK_TOKENS, FinishedStep, SampleResult, Step, StepHandle
from fleetwing.engine.engine import Engine

if TYPE_CHECKING:
    from fleetwing.backends.cuda.runner import CUDARunner


class TimedStep(NamedTuple):
    """A step, and how long it took."""

    step: Step
    seconds: float  # since the step before it ended, so with all that the engine did in between
    kernel_seconds: float
    op_seconds: dict[str, float]  # Empty on a GPU, where a step is one graph.


@dataclass
class _TimedHandle:
    """A step on a GPU, which is timed when its result first comes, so that steps overlap as ever."""

    running: StepHandle
    record: Callable[[float], None]
    sampled: list[SampleResult] | None = None
    device_seconds = None

    def result(self) -> list[SampleResult]:
        if self.sampled is None:
            self.sampled = self.running.result()
            self.record(self.running.device_seconds or 0.0)
        return self.sampled


class Probe:
    """A stand-in for an engine's runner that times its steps. Use it only while the engine is idle."""

    def __init__(self, engine: Engine) -> None:
        self.runner = cast("CPURunner | CUDARunner", engine.runner)
        self._engine = engine
        self._timer = OpTimer(self.runner) if isinstance(self.runner, CPURunner) else None
        self._latest: StepHandle = FinishedStep([])
        self._kept_blocks: list[NDArray[np.uint8]] = []  # for each group
        self._last_ended = 0.0

    @contextmanager
    def keeping_blocks(self) -> Iterator[None]:
        """Remembers the KV blocks of a lone prompt, from which `timing_decode` makes its contexts."""

        def compute_and_keep(step: Step) -> StepHandle:
            finished = self.runner.step(step)
            whole = step.context_lengths[0] // BLOCK_TOKENS
            self._kept_blocks = [
                self.runner.store.export_blocks(group, table[:whole])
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
        left = steps

        def time_or_pretend(step: Step) -> StepHandle:
            nonlocal left
            if len(step.token_ids) == len(step.context_lengths) == streams and left:
                left -= 1
                return self._time(step, timed)
            return self._pretend(step)

        with self._handling(time_or_pretend):
            yield timed

    def _handling(self, handler: Callable[[Step], StepHandle]) -> AbstractContextManager[None]:
        self._start_clock()
        return self._engine.steps_through(handler)

    def _start_clock(self) -> None:
        if self._timer:
            self._timer.forget()
        elif not isinstance(self.runner, CPURunner):
            self.runner.device.finish()
        self._last_ended = perf_counter()

    def _time(self, step: Step, timed: list[TimedStep]) -> StepHandle:
        def record(kernel_seconds: float, op_seconds: dict[str, float] | None = None) -> None:
            started, self._last_ended = self._last_ended, perf_counter()
            timed.append(TimedStep(step, self._last_ended - started, kernel_seconds, op_seconds or {}))

        if self._timer:
            self._timer.start()
            finished, stepped = self.runner.step(step), perf_counter()
            op_seconds = self._timer.stop()
            self._last_ended += perf_counter() - stepped  # Adding up the ops is not the engine's work.
            record(sum(op_seconds.values()), op_seconds)
            return finished
        assert not isinstance(self.runner, CPURunner)
        if isinstance(self._latest, FinishedStep):  # The GPU has not seen what a pretended step sampled.
            step = step.resolved(self._latest.result())
        self._latest = _TimedHandle(self.runner.step(step), record)
        return self._latest

    def _pretend(self, step: Step) -> FinishedStep:
        """Fills the step's new blocks with real keys and values, so that reading them costs in full."""
        tokens = step.resolved(self._latest.result()).token_ids
        for sequence, (start, end) in enumerate(pairwise(step.query_offsets)):
            length = step.context_lengths[sequence]
            new = range(ceil((length - (end - start)) / BLOCK_TOKENS), ceil(length / BLOCK_TOKENS))
            for group, kept in enumerate(self._kept_blocks):
                table = step.block_tables[group][sequence]
                for index in new:
                    self.runner.store.import_blocks(group, [table[index]], kept[index % len(kept)][None])
        self._start_clock()
        self._latest = FinishedStep([SampleResult(tokens[sample.row], nan, []) for sample in step.samples])
        return self._latest
