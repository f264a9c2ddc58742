"""The way that memory is read changes no bit, and the fastest way is found whatever the drift."""

import random

import pytest
from backends.probe import long_rows_model, probe_ids
from backends.running import EVERY_HEIGHT, assert_same_bits, cpu_runner, logits_of

from fleetwing.backends.cpu.reading import READ_PATTERNS, ReadTuner


@pytest.mark.parametrize("quantization", ["int8", "int5", "int4"])
def test_every_pattern_gives_the_same_bits(tmp_path, instruction_set, monkeypatch, quantization):
    model, results = long_rows_model(tmp_path), []
    for pattern in READ_PATTERNS:
        monkeypatch.setattr(ReadTuner, "observe", lambda self, *_, own=pattern: setattr(self, "pattern", own))
        runner = cpu_runner(model, quantization=quantization)
        results.append(logits_of(runner, probe_ids(300), EVERY_HEIGHT))
        assert_same_bits(results[-1], results[0])


def drive(tuner, slowness, steps, rng):
    """The mean slowness of the patterns used, on a machine that drifts, stalls and changes its batch."""
    speed, total = 1.0, 0.0
    for _ in range(steps):
        speed = min(max(speed * rng.uniform(0.98, 1.02), 0.5), 2)
        rows, own = rng.choice([2, 2, 2, 3]), slowness[READ_PATTERNS.index(tuner.pattern)]
        tuner.observe(rows, rows * own / speed * (3 if rng.random() < 0.03 else 1))
        total += own
    return total / steps


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "slowness", [(1.5, 1, 1.9, 1.1), (1.08, 1.7, 1, 1.7), (1.3, 1.07, 1.3, 1), (1, 1.2, 1.1, 1.2)]
)
def test_the_fastest_pattern_is_soon_found_and_trials_cost_little(slowness, seed):
    tuner, rng = ReadTuner(), random.Random(seed)
    drive(tuner, slowness, 100, rng)
    assert slowness[READ_PATTERNS.index(tuner.best)] == 1
    assert drive(tuner, slowness, 5000, rng) < 1.01


def test_a_machine_that_changes_is_followed():
    tuner, rng = ReadTuner(), random.Random(0)
    drive(tuner, (1, 1.5, 1.5, 1.5), 100, rng)
    drive(tuner, (1.5, 1.5, 1.5, 1), 1200, rng)
    assert tuner.best == READ_PATTERNS[3]
