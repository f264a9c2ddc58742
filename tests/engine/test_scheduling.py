"""Batching, chunking, reuse and preemption change the work done, and never an answer."""

import random
from dataclasses import replace

import pytest
from engine.history_runner import Collector, answer, ask

from fleetwing.engine.strategies.sampling import stream_key, uniform

WINDOWS = {
    "full": [(None, 0)],
    "sinks": [(50, 4)],
    "mixed": [(40, 0), (None, 0)],
    "two windows": [(33, 1), (100, 40)],
}
SETTINGS = {
    "roomy": {},
    "tight": {"kv_cache_tokens": 320},
    "small steps": {"kv_cache_tokens": 320, "max_step_tokens": 7},
    "no reuse": {"kv_cache_tokens": 320, "max_step_tokens": 45, "prefix_caching": False},
    "reserve": {"kv_cache_tokens": 400, "max_step_tokens": 45, "admission": "reserve"},
    "secondary": {"kv_cache_tokens": 320, "max_step_tokens": 45, "kv_host_memory": 40_000},
}


def workload(seed, count=16):
    rng = random.Random(seed)
    stems = [rng.choices(range(1000), k=150) for _ in range(3)]
    return [
        ask(
            rng.choice(stems)[: rng.choice([0, 31, 32, 33, 64, 150])]
            + rng.choices(range(3), k=rng.randint(1, 40)),
            rng.randint(1, 110),
            temperature=rng.choice([0.0, 1.0]),
            seed=rng.randrange(3),
            prompt_logprobs=rng.choice([None, None, 0]),
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("windows", WINDOWS)
def test_answers_do_not_depend_on_the_schedule(start, windows, settings):
    options = SETTINGS[settings]
    engine, runner = start(WINDOWS[windows], **options)
    answer(engine, runner, *workload(seed=1))
    stats = engine.cache_stats()
    assert stats.held_blocks == 0
    assert max(map(sum, runner.steps)) <= options.get("max_step_tokens", 512)
    assert all(all(rows) for rows in runner.steps)
    assert bool(stats.preemptions) == (settings not in ("roomy", "reserve"))
    assert bool(stats.reused_tokens) == (settings != "no reuse")
    assert bool(stats.secondary_hits) == (settings == "secondary")


def test_a_prompt_preempted_while_it_is_scored_gets_each_score_once(start):
    engine, runner = start(kv_cache_tokens=256, max_step_tokens=4)
    answer(engine, runner, ask([1] * 20, 150), ask(range(220), 2, prompt_logprobs=0))
    assert engine.cache_stats().preemptions == 1


def test_a_long_prompt_is_chunked_beside_a_running_answer(start):
    engine, runner = start(max_step_tokens=10)
    answer(engine, runner, ask([1, 2], 5), ask(range(100, 130), 1))
    assert runner.steps == [[2, 8], [1, 9], [1, 9], [1, 4], [1]]


def test_a_finished_row_is_refilled_at_once(start):
    engine, runner = start(max_batch_size=2)
    first, *_ = answer(engine, runner, ask([1], 4), ask([2], 1), ask([3, 3], 2))
    assert runner.steps == [[1, 1], [1, 2], [1, 1], [1]]
    assert first.outcome.metrics.mean_batch_size == 7 / 4


@pytest.mark.parametrize("shared", [31, 32, 33, 99])
def test_reuse_is_to_the_token(start, shared):
    engine, runner = start()
    answer(engine, runner, ask(range(100)))
    prompt = [*range(shared), 999]
    again, salted = answer(engine, runner, ask(prompt), ask(prompt, cache_salt="tenant"))
    assert (again.outcome.num_cached_tokens, salted.outcome.num_cached_tokens) == (shared, 0)


def test_requests_that_arrive_together_compute_their_common_prefix_once(start):
    engine, runner = start()
    answer(engine, runner, *(ask([*range(128), last], 1) for last in range(8)))
    assert runner.steps == [[129], [1] * 7]


def test_a_chat_with_sinks_runs_past_the_trained_context_in_fixed_memory(start):
    engine, runner = start([(64, 4)], trained_context=128, kv_cache_tokens=160, max_step_tokens=32)
    chat = []
    for turn in range(20):
        [reply] = answer(engine, runner, ask(chat + [turn] * 40, 30))
        assert reply.outcome.num_cached_tokens == max(len(chat) - 1, 0)
        chat += [turn] * 40 + reply.tokens
    assert engine.cache_stats().total_blocks == 5


def test_with_mixed_windows_a_chat_reuses_its_previous_turn_even_if_its_end_is_rewritten(start):
    engine, runner = start([(64, 0), (None, 0)])
    [reply] = answer(engine, runner, ask(range(200), 56))
    [second] = answer(engine, runner, ask([*range(200), *reply.tokens[:-5], 999, 999]))
    assert second.outcome.num_cached_tokens == 251


@pytest.mark.parametrize("windows", WINDOWS)
def test_a_later_engine_reuses_the_disk_tier(start, tmp_path, windows):
    for cached in (0, 192):
        engine, runner = start(WINDOWS[windows], kv_cache_dir=tmp_path / "new")
        [reply] = answer(engine, runner, ask(range(200)))
        engine.close()
        assert reply.outcome.num_cached_tokens == cached
        assert bool(engine.cache_stats().disk_hits) == bool(cached)


def test_a_long_queue_is_not_searched(start, monkeypatch):
    engine, _ = start(kv_cache_tokens=64)
    attempts, admit = [], engine._cache.admit
    monkeypatch.setattr(engine._cache, "admit", lambda *args, **kw: attempts.append(1) or admit(*args, **kw))
    collectors = [Collector() for _ in range(500)]
    engine.submit([(ask([index], 8), collector) for index, collector in enumerate(collectors)])
    assert {collector.outcome.finish_reason for collector in collectors} == {"length"}
    assert len(attempts) <= 2 * len(collectors)


def test_random_numbers_are_uniform_and_keyed_by_seed_choice_and_position():
    keys = [stream_key(seed, choice) for seed in (0, 1, 2, -1, 1 << 63) for choice in (0, 1)]
    samples = [uniform(key, position) for key in keys for position in range(1000)]
    assert len(set(samples)) == len(samples)
    counts = [sum(int(value * 10) == tenth for value in samples) for tenth in range(10)]
    assert sum(counts) == len(samples)
    assert sum((count - 1000) ** 2 / 1000 for count in counts) < 27.9  # chi-square, 9 degrees, p = 0.001


def test_a_request_reports_its_blocks(start):
    engine, runner = start()
    cold, warm = (answer(engine, runner, ask(range(65), 40))[0].outcome.metrics for _ in range(2))
    assert cold == replace(cold, reused_blocks=0, missed_blocks=3, allocated_blocks=4, new_blocks=4)
    assert warm == replace(warm, reused_blocks=2, missed_blocks=1, allocated_blocks=2, new_blocks=2)
