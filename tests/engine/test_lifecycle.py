"""Every request ends exactly once, whatever ends it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from engine.history_runner import PATIENCE, POISON, Collector, answer, ask, right_answer

from fleetwing.errors import EngineError


def test_a_stop_token_or_the_listener_ends_a_request(start):
    engine, runner = start()
    tokens = right_answer(runner, ask([1, 2], 9))
    by_token, by_listener = Collector(), Collector(lambda self: len(self.tokens) == 2)
    engine.submit(
        [(ask([1, 2], 9, stop_token_ids=frozenset({tokens[2]})), by_token), (ask([1, 2], 9), by_listener)]
    )
    assert (by_token.outcome.finish_reason, by_token.tokens) == ("stop", tokens[:3])
    assert (by_listener.outcome.finish_reason, by_listener.tokens) == ("stop", tokens[:2])


def test_a_prompt_can_be_scored_without_generating(start):
    engine, runner = start(max_step_tokens=16)
    [scored, _] = answer(engine, runner, ask(range(50), 0, prompt_logprobs=0), ask([7], 1, prompt_logprobs=0))
    assert len(scored.outcome.prompt_scores) == 49


def test_cancelling_stops_a_prefill_within_a_step_and_keeps_its_work(start):
    engine, runner = start(max_step_tokens=10)
    running, queued = Collector(), Collector()
    submitted = threading.Event()

    def cancel_both():
        submitted.wait(PATIENCE)
        for id in [*reversed(ids), *ids]:
            engine.cancel(id)

    runner.before_step = cancel_both
    ids = engine.submit([(ask(range(500)), running), (ask([5]), queued)])
    submitted.set()
    assert running.outcome.finish_reason == queued.outcome.finish_reason == "cancelled"
    assert (runner.steps, engine.cache_stats().held_blocks) == ([[10]], 0)
    assert answer(engine, runner, ask(range(20)))[0].outcome.num_cached_tokens == 10


class FailsAtTheEnd(Collector):
    def on_finish(self, outcome):
        super().on_finish(outcome)
        raise SystemExit


def test_bad_logits_and_bad_listeners_fail_only_their_own_requests(start):
    engine, runner = start()
    cases = [
        (ask([1, POISON]), Collector(), "not finite"),
        (ask([POISON, 1], prompt_logprobs=0), Collector(), "not finite"),
        (ask([2]), FailsAtTheEnd(lambda _: 1 / 0), "ZeroDivisionError"),
    ]
    neighbour = Collector()
    engine.submit([*((request, collector) for request, collector, _ in cases), (ask([3]), neighbour)])
    for _, collector, message in cases:
        assert collector.outcome.finish_reason == "error" and message in collector.outcome.error
    assert neighbour.outcome.finish_reason == "length"
    assert neighbour.tokens == right_answer(runner, ask([3]))
    assert engine.cache_stats().held_blocks == 0


def test_when_the_runner_fails_nothing_hangs(start):
    engine, runner = start(max_batch_size=1, cache_event_capacity=8)
    pin = engine.pin([1, 2, 3], None).result(PATIENCE)
    collectors, futures = [Collector() for _ in range(3)], []

    def fail():
        engine.submit([(ask([9]), collectors[2])])
        futures.append(engine.pin([4], None))
        raise MemoryError("no room")

    runner.before_step = fail
    engine.submit([(ask([index]), collectors[index]) for index in range(2)])
    for collector in collectors:
        assert collector.outcome.finish_reason == "error" and "no room" in collector.outcome.error
    with pytest.raises(EngineError, match="no room"):
        futures[0].result(PATIENCE)
    with pytest.raises(EngineError, match="no room"):
        engine.submit([(ask([1]), Collector())])
    assert "no room" in engine.status().failure
    pin.close()
    engine.cache_events(None)
    assert engine.cache_events(None) == []
    engine.close()
    assert runner.closed == 1


def test_closing_cancels_open_requests_even_from_a_listener(start):
    engine, runner = start(max_batch_size=1)
    running, queued = Collector(lambda _: engine.close()), Collector()
    engine.submit([(ask([1], 500), running), (ask([2]), queued)])
    assert running.outcome.finish_reason == queued.outcome.finish_reason == "cancelled"
    engine.close()
    engine.close()
    assert (len(running.tokens), runner.closed, engine.cache_stats().held_blocks) == (1, 1, 0)
    with pytest.raises(EngineError, match="closed"):
        engine.submit([(ask([1]), Collector())])


def test_many_threads_may_submit(start):
    engine, runner = start(kv_cache_tokens=128)
    with ThreadPoolExecutor(8) as threads:
        replies = threads.map(lambda n: answer(engine, runner, ask([n % 5] * 40, 30)), range(32))
        assert [len(reply.tokens) for [reply] in replies] == [30] * 32


def test_an_idle_engine_waits_without_polling(start, monkeypatch):
    engine, runner = start()
    answer(engine, runner, ask([1]))
    turns = threading.Semaphore(0)
    monkeypatch.setattr(engine._cache, "refresh", turns.release)
    turns.acquire(timeout=0.05)  # It may not have reached its sleep yet.
    assert not turns.acquire(timeout=0.05)


def test_events_are_readable_by_the_time_a_request_ends(start):
    engine, runner = start(cache_event_capacity=16)
    assert [event.kind for event in engine.cache_events(0)] == ["created"]
    answer(engine, runner, ask(range(40), 1))
    assert [len(block.tokens) for event in engine.cache_events(0) for block in event.blocks] == [32, 8]


def test_profile(start):
    engine, runner = start(max_step_tokens=64)
    assert set(engine.profile()) == {
        f"peak_{d}_memory_{unit}" for d in ("cpu", "gpu", "unified") for unit in ("bytes", "mb")
    }
    answer(engine, runner, ask(range(100), 1))
    assert "generation" not in engine.profile()
    engine.reset_profile()

    answer(engine, runner, ask(range(110), 5), ask([500] * 80, 3))
    profile = engine.profile()
    prefill, generation = profile["prefill"], profile["generation"]
    assert (prefill["total_runs"], prefill["reused_tokens"], prefill["computed_tokens"]) == (2, 100, 90)
    assert (generation["total_runs"], generation["generated_tokens"]) == (2, 6)
    assert [(stage["stage_id"], stage["total_runs"]) for stage in profile["stages"]] == [
        ("llm_prefill", 2),
        ("llm_generation", 4),
    ]
    for section, stage, tokens in zip((prefill, generation), profile["stages"], (190, 6), strict=True):
        assert section["tokens_per_second"] == pytest.approx(1000 * tokens / stage["total_gpu_time_ms"])
        stats = stage["gpu_time_stats"]
        assert (
            0 < stats["min_ms"] <= stats["median_ms"] <= stats["p95_ms"] <= stats["p99_ms"] <= stats["max_ms"]
        )
