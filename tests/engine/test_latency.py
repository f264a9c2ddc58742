"""The cost model, the stage policies and priorities, in simulated time."""

import math
import random
from functools import partial

import numpy as np
import pytest
from cache.harness import attention_work
from engine.history_runner import Collector, answer, ask
from engine.timed_runner import TimedRunner, Timer, step_seconds

from fleetwing.cache.hashing import TokenHashes
from fleetwing.config import EngineConfig
from fleetwing.engine.cost_model import CostModel
from fleetwing.engine.queues import MOST_OVERTAKES
from fleetwing.errors import ConfigError
from fleetwing.ir.cache_spec import CrossAttentionSpec, FullAttentionSpec

UNDISTURBED = step_seconds([(300, 301)] * 4, 4)
TARGET = 3 * UNDISTURBED
FULL_SPEED_PREFILL = 4 * step_seconds([(750, 1250)], 1)


@pytest.fixture
def timed(start):
    return partial(start, model=TimedRunner, trained_context=1 << 16, kv_cache_tokens=1 << 16)


def disturb(timed, arrivals=(1, 2, 3), slowness=lambda now: 1.0, length=2000, **options):
    """Long prompts arrive among four streams. Gives the engine, the streams' gaps and the prompts' timers."""
    engine, runner = timed(**options)
    runner.slowness = slowness
    prompts = [Timer(runner) for _ in arrivals]
    for index, (time, timer) in enumerate(zip(arrivals, prompts, strict=True)):
        runner.arrivals.append((time, partial(engine.submit, [(ask([10 + index] * length, 2), timer)])))
    streams = [Timer(runner, lambda: all(timer.done.is_set() for timer in prompts)) for _ in range(4)]
    engine.submit(
        [(ask([index] * 20, 10_000, call=str(index)), timer) for index, timer in enumerate(streams)]
    )
    assert {stream.outcome.finish_reason for stream in streams} == {"stop"}
    return engine, [gap for stream in streams for gap in stream.gaps], prompts


@pytest.mark.parametrize(
    "slowness",
    [lambda now: 1.0, lambda now: 1 + int(now / 5) % 2, lambda now: 2 ** math.sin(now / 2)],
    ids=["steady", "halving", "wandering"],
)
def test_long_prompts_keep_streams_within_their_target(timed, slowness):
    engine, gaps, _ = disturb(timed, slowness=slowness, tpot_target=TARGET)
    assert np.percentile(gaps, 95) <= 1.2 * TARGET
    assert np.percentile(gaps, 50) >= 0.75 * TARGET  # The time that the target allows is used.
    assert engine.status().predictor_error < 0.1


def test_prefill_first_trades_the_streams_for_the_first_token(timed):
    _, gaps, [prompt] = disturb(timed, [1], tpot_target=TARGET, stage_policy="prefill-first")
    assert max(gaps) > 10 * TARGET
    assert prompt.outcome.metrics.first_token_seconds < 1.1 * FULL_SPEED_PREFILL


def test_a_prompt_advances_under_a_target_that_nothing_can_meet(timed):
    _, gaps, [prompt] = disturb(
        timed, [1], length=300, tpot_target=UNDISTURBED * 1.2, slowness=lambda now: 1 + (now > 1.1)
    )
    assert prompt.outcome.finish_reason == "length" and max(gaps) < 4 * UNDISTURBED


@pytest.mark.parametrize("tpot_target", [1.5 * UNDISTURBED, None])
def test_a_first_token_with_less_slack_goes_first(timed, tpot_target):
    ttft_target = 1.25 * FULL_SPEED_PREFILL
    _, _, [prompt] = disturb(timed, [1], tpot_target=tpot_target, ttft_target=ttft_target)
    assert prompt.outcome.metrics.first_token_seconds <= ttft_target


def test_a_first_token_that_short_steps_bring_in_time_stalls_no_one(timed):
    ttft_target = 1.5 * FULL_SPEED_PREFILL
    _, gaps, [prompt] = disturb(timed, [1], tpot_target=TARGET, ttft_target=ttft_target)
    assert prompt.outcome.metrics.first_token_seconds <= ttft_target
    assert max(gaps) <= 1.2 * TARGET


@pytest.mark.parametrize("ttft_target", [FULL_SPEED_PREFILL / 4, FULL_SPEED_PREFILL * 4])
def test_a_first_token_that_is_lost_or_safe_disturbs_no_one(timed, ttft_target):
    _, gaps, _ = disturb(timed, [1], tpot_target=TARGET, ttft_target=ttft_target)
    assert max(gaps) < 1.5 * TARGET


def test_throughput_first_holds_a_prompt_until_its_empty_place_has_cost_more(timed):
    def queued(arrivals, length=200, **options):
        _, _, prompts = disturb(timed, arrivals, length=length, stage_policy="throughput-first", **options)
        return prompts[0].outcome.metrics.queue_seconds

    prefill = step_seconds([(0, 200)], 1)
    assert 3 * prefill < queued([1]) < 5.5 * prefill
    assert queued([1], length=600) < 2 * UNDISTURBED
    assert queued([1] * 4) < 1.5 * prefill
    assert queued([1], ttft_target=2 * prefill) < prefill


@pytest.mark.parametrize("policy", ["prefill-first", "throughput-first", "latency-first"])
def test_the_batch_grows_only_as_far_as_the_target_allows(timed, policy):
    engine, runner = timed(tpot_target=0.04, stage_policy=policy)
    timers = [Timer(runner) for _ in range(100)]
    engine.submit([(ask([index], 60 + index), timer) for index, timer in enumerate(timers)])
    assert np.percentile([gap for timer in timers for gap in timer.gaps], 90) <= 1.2 * 0.04
    assert 15 <= np.median([len(rows) for rows in runner.steps]) <= 30
    assert engine.cache_stats().preemptions == 0


@pytest.mark.parametrize("speed", [0.01, 1, 30])
def test_the_cost_model_learns_any_machine_and_follows_its_drift(speed):
    rng, model = random.Random(0), CostModel(attention_work(FullAttentionSpec()))

    def run(steps, slowness):
        for _ in range(steps):
            spans = [(start, start + 1) for start in rng.choices(range(2000), k=rng.randint(1, 8))]
            if rng.random() < 0.5:
                spans.append((start := rng.randrange(2000), start + rng.randint(16, 256)))
            model.observe(
                [(*span, None) for span in spans],
                len(spans),
                step_seconds(spans, len(spans)) * slowness / speed,
            )

    def predicted():
        return (model.overhead + model.span(1000, 1100)) * speed / step_seconds([(1000, 1100)], 1)

    run(100, 1)
    assert predicted() == pytest.approx(1, rel=0.15)
    run(1, 50)  # one stall
    assert predicted() < 1.4
    run(15, 2)
    assert predicted() == pytest.approx(2, rel=0.15)


def test_a_source_is_attended_to_whatever_the_window():
    windowed, whole = (CostModel(attention_work(CrossAttentionSpec(window))) for window in (32, None))
    hashes = TokenHashes([], 32, extra_ids=[1] * 2000)
    assert windowed.span(2010, 2011, hashes) == whole.span(2010, 2011)
    assert windowed.span(2500, 2501, hashes) == pytest.approx(whole.span(2031, 2032), rel=1e-3)
    # Its own rows only store keys and values.
    assert whole.span(1900, 2000, hashes) == whole.span(0, 100, hashes) < whole.span(0, 100)


def order_of_service(engine, priorities):
    order = []
    collectors = [Collector(lambda _, index=index: order.append(index)) for index in range(len(priorities))]
    requests = [ask([1], 1, priority=priority) for priority in priorities]
    engine.submit(list(zip(requests, collectors, strict=True)))
    assert all(collector.outcome.error is None for collector in collectors)
    return order


def test_higher_priorities_go_first_and_equals_in_order_of_arrival(start):
    engine, _ = start(max_batch_size=1)
    assert order_of_service(engine, [0, 5, -1, 5, 9, 0]) == [4, 1, 3, 0, 5, 2]


def test_no_priority_starves_another(start):
    engine, _ = start(max_batch_size=1)
    order = order_of_service(engine, [0, 0] + [10**9] * 200)
    assert (order.index(0), order.index(1)) == (MOST_OVERTAKES, 2 * MOST_OVERTAKES + 1)
    assert sorted(order) == list(range(202))


def test_status_counts_requests_and_steps(start):
    engine, runner = start(max_batch_size=2)
    seen = []
    runner.before_step = lambda: seen.append(engine.status())
    answer(engine, runner, ask([1], 3), ask([2], 1), ask([3], 1))
    assert [(status.waiting, status.running) for status in seen] == [(1, 2), (0, 2), (0, 1)]
    status = engine.status()
    assert (status.waiting, status.running, status.failure) == (0, 0, None)
    assert (status.steps, status.batch_sizes) == (3, {2: 2, 1: 1})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stage_policy": "latency-first"}, "needs ttft_target or tpot_target"),
        ({"stage_policy": "prefill-first", "ttft_target": 1}, "ttft_target changes nothing"),
    ],
)
def test_bad_targets_are_refused_by_name(options, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig(**options)
