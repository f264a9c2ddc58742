"""A span whose tokens see each other is computed in one step, whatever the budgets, and no one starves."""

import random
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from engine import test_fair_shares as timed
from engine.history_runner import HistoryRunner, ask
from engine.logit_runner import Answers, Script
from engine.test_decoding import SETTINGS, WINDOWS, workload
from engine.test_media import TOWER, about, run
from engine.test_media_under_load import ADAPTER, Overlapped, SlowModel, heard, slow_to_decode
from engine.timed_runner import Timer

from fleetwing.config import EngineConfig
from fleetwing.engine.engine import Engine
from fleetwing.engine.memory import plan_memory
from fleetwing.engine.strategies.guides import GuideScheduler

MODES = ("plain", "overlapped", "pipelined")


class Model(SlowModel):
    """A row of a span depends on the last row that it sees."""

    def __init__(self, windows=WINDOWS["full"]):
        super().__init__()
        self.store = HistoryRunner(windows).store

    def step(self, step):
        if step.overlay:
            rows, values = step.overlay
            last_seen = np.searchsorted(
                rows, rows + np.array(step.lookahead or [0] * len(step.token_ids))[rows]
            )
            step = replace(step, overlay=step.overlay._replace(values=values + 1000 * values[last_seen]))
        return super().step(step)


def unbroken(request):
    return replace(request, media=[replace(span, is_bidirectional=True) for span in request.media])


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr("fleetwing.engine.encoder._PATIENCE_SECONDS", 0.001)
    monkeypatch.setattr("fleetwing.system.available_memory", lambda: 1 << 40)
    with ExitStack() as cleanup:

        def start(runner, longest, mode="plain", context=1024, **options):
            config, stepped = EngineConfig(**options), runner if mode == "plain" else Overlapped(runner)
            sized = replace(config, max_step_tokens=config.max_step_tokens + longest - 1)
            plan = plan_memory(stepped, sized, context, encoder=TOWER)
            round_trip = (lambda: 0.0) if mode == "pipelined" else None
            engine = Engine(stepped, config, plan, runner.clock, encoder=TOWER, round_trip=round_trip)
            cleanup.callback(engine.close)
            return engine

        yield start


def with_spans(request, rng):
    """Some prompts end with a span, and some spans are as short as a decode."""
    grid = rng.choice([(2, 3), (4, 5)])
    shown = unbroken(about(*(10 * grid[0] + rng.randrange(3) for _ in range(rng.randrange(3))), grid=grid))
    ends_with_one = shown.media and rng.random() < 0.3
    return replace(
        request,
        prompt=shown.prompt[: shown.media[-1].end] if ends_with_one else shown.prompt + request.prompt[-20:],
        media=[slow_to_decode(each, rng) if rng.random() < 0.3 else each for each in shown.media],
        call=rng.choice([None, "a", "b", "c"]),
        max_reuse=rng.choice([None, None, 5, 19]),
        max_tokens=min(request.max_tokens, 20),
        min_tokens=0,
    )


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_answers_do_not_depend_on_the_schedule(start, seed):
    rng, options = random.Random(seed), [*SETTINGS.values()][seed % len(SETTINGS)]
    if "tpot_target" not in options:
        options = options | rng.choice([{}, {"stage_policy": "throughput-first"}])
    windows = rng.choice([*WINDOWS.values(), [(9, 0)]])
    engine = start(runner := Model(windows), 20, MODES[seed % 3], **options)
    alone = start(Model(windows), 20, prefix_caching=False)
    adapter, twin = engine.load_adapter(ADAPTER), alone.load_adapter(ADAPTER)
    requests = [with_spans(each, rng) for each in workload(seed, adapter)]
    listeners = [Answers() for _ in requests]
    engine.submit(list(zip(requests, listeners, strict=True)))
    for request, listener in zip(requests, listeners, strict=True):
        alone.submit([(replace(request, adapter=request.adapter and twin), right := Answers())])
        assert heard(listener) == heard(right)
    assert max(map(sum, runner.steps)) < options.get("max_step_tokens", 512) + 20
    assert engine.cache_stats().held_blocks == 0


def test_a_chunk_stops_short_of_a_span_unless_that_leaves_the_step_nothing(start):
    engine = start(runner := Model(), 40, max_step_tokens=30)
    [both_ways] = run(engine, unbroken(about(1, 2, question=range(40), max_tokens=1)))
    assert runner.steps == [[2], [40], [1], [40], [30], [11]]
    [causal] = run(engine, about(1, 2, question=range(40), max_tokens=1, cache_salt="apart"))
    assert causal.tokens != both_ways.tokens


def test_a_prefix_hit_may_end_inside_a_span(start):
    engine = start(runner := Model(), 40, max_step_tokens=4)
    request = unbroken(about(1))
    [whole] = run(engine, request)
    for reused in (3, 32, 41):
        runner.steps.clear()
        [again] = run(engine, replace(request, max_reuse=reused))
        assert (again.tokens, again.outcome.num_cached_tokens) == (whole.tokens, reused)
        assert runner.steps[0][0] >= 42 - reused


def test_a_slow_guide_takes_back_the_whole_span_that_ends_a_prompt(start, monkeypatch):
    engine, request = start(Model(), 40), unbroken(about(1, guide=Script()))
    request = replace(request, prompt=request.prompt[:42])
    [quick] = run(engine, request)
    monkeypatch.setattr(GuideScheduler, "_prepare_group", late_once())
    [slow] = run(engine, replace(request, cache_salt="apart"))
    assert (slow.tokens, slow.outcome.error) == (quick.tokens, None)


def late_once():
    prepare, late = GuideScheduler._prepare_group, []

    def prepare_late(self, group, sequences):
        if sequences and not late:
            late.append(group)
            sequences[0].strategy.rules.timer.is_slow = True
        return prepare(self, group, sequences)

    return prepare_late


BUDGETS = [{}, {"max_step_tokens": 64}, {"max_step_tokens": 256, "ttft_target": 100.0}]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", BUDGETS, ids=str)
def test_an_endless_stream_of_shorter_calls_starves_no_span(start, mode, options):
    """Each short call begins with a span too, and a stream decodes throughout."""
    engine = start(runner := timed.Model(), 256, mode, 8192, kv_cache_tokens=32768, **options)
    long, served = Timer(runner), []

    def another(number):
        request = unbroken(about(100, grid=(16, 16), question=[number], max_tokens=1, cache_salt=str(number)))
        timer = timed.Heavy(runner, lambda: bool(served.append(number) or long.times or another(number + 3)))
        if number < 100:
            engine.submit([(request, timer)])

    def begin():
        engine.submit([(ask([1], 4000), timed.Heavy(runner, lambda: bool(long.times)))])
        engine.submit([(unbroken(about(*range(6), grid=(16, 16), max_tokens=1)), long)])
        for number in range(3):
            another(number)

    engine._loop.call(begin)
    assert long.outcome.error is None
    assert 3 <= len(served) < 30
    assert max(map(sum, runner.steps)) < options.get("max_step_tokens", 512) + 256


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("options", BUDGETS, ids=str)
def test_a_span_is_soon_computed_beside_long_prompts(start, mode, options):
    engine = start(runner := timed.Model(), 256, mode, 8192, kv_cache_tokens=32768, **options)
    newcomer = unbroken(about(1, grid=(16, 16)))
    heavy = [ask(timed.text(8000, seed)) for seed in range(4)]
    assert timed.longest_wait(timed.newcomers_beside(engine, runner, heavy, (2.1,), newcomer)) < 4
