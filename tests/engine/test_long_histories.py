"""A decode step's work in Python does not grow with the prompt or the answer. It is counted, not timed."""

import random
import sys
import tracemalloc
from statistics import mean
from typing import NamedTuple

import pytest
from cache.harness import STATE
from engine.history_runner import HistoryRunner, ask, start_engine
from engine.logit_runner import Answers

from fleetwing.backends.step import FinishedStep, SampleResult
from fleetwing.config import EngineConfig

VOCABULARY = 16  # of answers. A prompt has these, and then tokens that all differ.
STEPS = 32  # that are counted: a block's worth
FULL, WINDOW = (None, 0), (64, 4)
PENALTIES = {"repetition_penalty": 1.2, "frequency_penalty": 0.1}
JOBS = {
    "plain": {},
    "penalties": PENALTIES,
    "choices": {"choices": 4, "temperature": 1.0},
    "beams": {"beam_width": 4},
    "beams with penalties": {"beam_width": 4, **PENALTIES},
    "beams with recent penalties": {"beam_width": 4, "repeat_last_n": 1 << 20, **PENALTIES},
}


class Work(NamedTuple):
    lines: float  # of Python that ran
    bytes: float  # the most that were newly allocated at once, which shows a copy made in one line


class CountingRunner(HistoryRunner):
    """It samples at random, and counts what the engine does between the steps that end in `counted`."""

    def __init__(self, windows, counted: range) -> None:
        super().__init__(windows)
        self.work: list[Work] = []
        self._counted = counted
        self._lines = 0

    def step(self, step):
        sys.settrace(None)
        if tracemalloc.is_tracing():
            self.work.append(Work(self._lines, tracemalloc.get_traced_memory()[1]))
            tracemalloc.stop()
        length = step.context_lengths[0]
        rng = random.Random(length - self._counted.start)
        results = [self._sample(rng, asked.candidates) for asked in step.samples]
        if length in self._counted:
            self._lines = 0
            tracemalloc.start()
            sys.settrace(self._count)
        return FinishedStep(results)

    def _count(self, frame, event, argument):
        self._lines += 1
        return self._count

    def _sample(self, rng, candidates):
        scores = sorted((-8 * rng.random() for _ in range(candidates)), reverse=True)
        best = zip(rng.sample(range(VOCABULARY), candidates), scores, scores, strict=True)
        return SampleResult(rng.randrange(VOCABULARY), 0.0, [], list(best))


def work_of_a_step(fields, windows, prompt, generated=8) -> Work:
    runner = CountingRunner(windows, range(prompt + generated, prompt + generated + STEPS))
    engine = start_engine(runner, EngineConfig(kv_cache_tokens=1 << 15), 1 << 14, lambda: 0.0)
    try:
        engine.submit([(ask(range(prompt), generated + STEPS + 2, **fields), answers := Answers())])
        assert answers.outcome.error is None
    finally:
        engine.close()
    assert len(runner.work) == STEPS
    return Work(*map(mean, zip(*runner.work, strict=True)))


def assert_flat(short: Work, long: Work) -> None:
    assert long.lines < 1.1 * short.lines
    assert long.bytes < short.bytes + 1000  # Python keeps no integer above 256 ready.


@pytest.mark.parametrize("job", JOBS)
def test_a_step_costs_no_more_after_a_long_prompt(job):
    assert_flat(*(work_of_a_step(JOBS[job], [FULL], prompt) for prompt in (320, 12800)))


@pytest.mark.parametrize("windows", [[WINDOW], [FULL, STATE]], ids=["window", "hybrid"])
def test_nor_does_a_step_of_beams_with_other_kinds_of_state(windows):
    assert_flat(*(work_of_a_step(JOBS["beams"], windows, prompt) for prompt in (320, 12800)))


def test_nor_does_a_step_of_beams_late_in_a_long_answer():
    assert_flat(*(work_of_a_step(JOBS["beams"], [FULL], 320, generated) for generated in (32, 1600)))
