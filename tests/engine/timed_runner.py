"""A runner that computes nothing, and whose steps move a simulated clock."""

import itertools
import math
import random
import threading

from engine.history_runner import PATIENCE, FakeRunner

from fleetwing.backends.step import FinishedStep, SampleResult


def step_seconds(spans, samples):
    """Not of the cost model's form: as on a CPU, the first rows hide behind reading the weights."""
    rows = sum(end - start for start, end in spans)
    attention = sum((end - start) * (start + end) / 2 * 6e-7 + end * 2e-6 for start, end in spans)
    return math.hypot(0.015, 0.0012 * rows) + attention + (0.003 + 0.0002 * samples if samples else 0)


class TimedRunner(FakeRunner):
    weight_bytes = scratch_bytes = 0

    def __init__(self, windows) -> None:
        super().__init__(windows)
        self.now = 0.0
        self.slowness = lambda now: 1.0
        self.steps: list[list[int]] = []
        self.arrivals = []  # (time, call), soonest first; each is made during the first step after its time
        self._rng = random.Random(0)

    def clock(self) -> float:
        return self.now

    def step(self, step):
        while self.arrivals and self.arrivals[0][0] <= self.now:
            self.arrivals.pop(0)[1]()
        rows = [end - start for start, end in itertools.pairwise(step.query_offsets)]
        spans = [(end - count, end) for count, end in zip(rows, step.context_lengths, strict=True)]
        noise = self._rng.lognormvariate(0, 0.05)
        self.now += step_seconds(spans, len(step.samples)) * self.slowness(self.now) * noise
        self.steps.append(rows)
        return FinishedStep([SampleResult(1, math.nan, [])] * len(step.samples))

    def close(self) -> None:
        self.arrivals.clear()


class Timer:
    """Notes when each token comes, and stops when `until` says so."""

    def __init__(self, runner, until=lambda: False) -> None:
        self.times: list[float] = []
        self.done = threading.Event()
        self._runner = runner
        self._until = until

    def on_token(self, choice, sampled):
        self.times.append(self._runner.now)
        return self._until()

    def on_choice_end(self, choice, reason):
        assert reason in ("stop", "length")

    def on_finish(self, outcome):
        self._outcome = outcome
        self.done.set()

    @property
    def outcome(self):
        assert self.done.wait(PATIENCE)
        return self._outcome

    @property
    def gaps(self) -> list[float]:
        assert self.outcome.error is None
        return [later - earlier for earlier, later in itertools.pairwise(self.times)]
