"""Beside any one call, another's short request is soon answered. Time is simulated."""

import random
from contextlib import ExitStack
from functools import partial

import numpy as np
import pytest
from engine import test_media as media
from engine.history_runner import Collector, HistoryRunner, answer, ask, right_answer, start_engine
from engine.logit_runner import Answers, LogitRunner, decode
from engine.test_decoding import SETTINGS, WINDOWS, workload
from engine.timed_runner import TimedRunner, Timer, step_seconds
from support.deferred import Deferred

from fleetwing.backends.step import FinishedStep
from fleetwing.config import EngineConfig
from fleetwing.engine.queues import MOST_OVERTAKES
from fleetwing.sources.adapters import Adapter

CONTEXT = 8192
SHORT = 30  # tokens of a newcomer's prompt


class Model(TimedRunner):
    """It also serves beams and an encoder. A tile takes as long as on two cores."""

    encodes_concurrently = False

    def __init__(self, size=1):
        super().__init__([(None, 0)])
        self.slowness = lambda now: size
        self.weight_bytes = size * 350 << 20

    def step(self, step):
        sampled = super().step(step).result()
        options = [(token, -1.0, -1.0) for token in range(64)]
        return FinishedStep([each._replace(candidates=options) for each in sampled])

    def encode(self, input, adapter=None):
        while self.arrivals and self.arrivals[0][0] <= self.now:
            self.arrivals.pop(0)[1]()
        self.now += 0.7
        return input.features


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr("fleetwing.system.available_memory", lambda: 1 << 40)
    with ExitStack() as cleanup:

        def start(runner, mode="plain", encoder=None, context=CONTEXT, **options):
            engine = start_engine(
                runner if mode == "plain" else Deferred(runner),
                EngineConfig(**{"kv_cache_tokens": 4 * CONTEXT} | options),
                context,
                runner.clock,
                encoder=encoder,
                round_trip=(lambda: 0.0) if mode == "pipelined" else None,
            )
            cleanup.callback(engine.close)
            return engine

        yield start


def text(length, seed=0):
    return random.Random(seed).choices(range(1000), k=length)


def submit_apart(engine, pairs):
    """As calls of their own, which arrive before the same step."""
    engine._loop.call(lambda: [engine.submit([pair]) for pair in pairs])


class Heavy(Timer):
    def on_choice_end(self, choice, reason):
        pass


def newcomers_beside(engine, runner, heavy, moments=(0.0, 2.1, 5.3, 8.7), newcomer=None):
    """Gives their timers. The heavy call is cancelled after the last, or when they have waited too long."""
    timers, ids = [Timer(runner) for _ in moments], []

    def cancel():
        for id in ids:
            engine.cancel(id)

    for index, (moment, timer) in enumerate(zip(moments, timers, strict=True)):
        request = newcomer or ask(text(SHORT, -1 - index), 4)
        runner.arrivals.append((moment, partial(engine.submit, [(request, timer)])))
    runner.arrivals.append((moments[-1] + 12, cancel))
    listeners = [Heavy(runner) for _ in heavy]
    engine._loop.call(lambda: ids.extend(engine.submit(list(zip(heavy, listeners, strict=True)))))
    assert all(timer.outcome.error is None for timer in timers)
    cancel()
    assert all(listener.outcome.error is None for listener in listeners)
    return timers


def longest_wait(timers):
    return max(timer.outcome.metrics.first_token_seconds for timer in timers)


def choices(count, **fields):
    return [ask(text(20), 2000, choices=count, temperature=1.0, **fields)]


def prompts(length, max_tokens, **fields):
    return [ask(text(length, seed), max_tokens, **fields) for seed in range(256)]


ONE_CONTEXT = {"kv_cache_tokens": CONTEXT}
HEAVY = {
    "64 choices": (lambda: choices(64), {}),
    "128 choices": (lambda: choices(128), {}),
    "32 beams": (lambda: [ask(text(20), 2000, beam_width=32)], {"max_batch_size": 32}),
    "256 answers": (lambda: prompts(10, 2000), {}),
    "256 tiny prompts": (lambda: prompts(28, 1), {"max_step_tokens": 64}),
    "256 long prompts": (lambda: prompts(700, 1), {}),
    "a high priority": (lambda: prompts(10, 2000, priority=9), {}),
    "a long prompt": (lambda: [ask(text(8000), 1)], {}),
    "a scored prompt": (lambda: [ask(text(8000), 1, prompt_logprobs=0)], {}),
    "answers that take every token": (lambda: choices(64), {"max_step_tokens": 32}),
    "choices that fill the cache": (lambda: choices(64), {"kv_cache_tokens": 2048, "context": 2048}),
    "beams that fill the cache": (
        lambda: [ask(text(1800), 200, beam_width=32)],
        {"kv_cache_tokens": 2048, "context": 2048},
    ),
    "a prompt that fills the cache": (lambda: [ask(text(CONTEXT - 10), 9)], ONE_CONTEXT),
    "choices that reserve it": (lambda: choices(64), {"kv_cache_tokens": 6144, "admission": "reserve"}),
    "an answer that reserves it": (lambda: [ask([1], CONTEXT - 1)], ONE_CONTEXT | {"admission": "reserve"}),
    "throughput-first": (lambda: choices(60), {"stage_policy": "throughput-first"}),
    "a target that prompts use up": (lambda: prompts(10, 2000), {"tpot_target": 0.06}),
    "a target that choices use up": (lambda: choices(64), {"tpot_target": 0.06}),
    "a first-token target": (lambda: [ask(text(8000), 1)], {"ttft_target": 60}),
}


@pytest.mark.parametrize("mode", ["plain", "overlapped", "pipelined"])
@pytest.mark.parametrize("kind", HEAVY)
def test_a_short_request_is_answered_beside_any_one_call(start, kind, mode):
    heavy, options = HEAVY[kind]
    engine = start(runner := Model(), mode, **options)
    timers = newcomers_beside(engine, runner, heavy())
    assert longest_wait(timers) < 2
    assert max(gap for timer in timers for gap in timer.gaps) < 2
    assert engine.cache_stats().held_blocks == 0


@pytest.mark.parametrize("size", [4, 20])
@pytest.mark.parametrize("kind", ["a long prompt", "a scored prompt", "256 long prompts", "128 choices"])
def test_steps_shrink_on_a_larger_model_from_the_first(start, kind, size):
    timers = newcomers_beside(start(runner := Model(size)), runner, HEAVY[kind][0]())
    assert longest_wait(timers) < max(2, 5 * size * step_seconds([(0, SHORT)], 1))


@pytest.mark.parametrize("count", [1, 128])
def test_steps_shrink_deep_in_a_long_context(start, count):
    engine = start(runner := Model(), context=1 << 15, kv_cache_tokens=1 << 16)
    heavy = [ask(text(16_000), 500, choices=count)]
    assert longest_wait(newcomers_beside(engine, runner, heavy, np.arange(60, 95, 4.3))) < 2


def test_a_lone_prompt_keeps_its_whole_step(start):
    engine = start(runner := Model())
    engine.submit([(ask(text(512), 1), timer := Timer(runner))])
    assert timer.outcome.error is None and runner.steps == [[512]]


def test_a_batch_file_keeps_whole_steps_however_long_they_take(start):
    engine = start(runner := Model(20))
    engine.submit([(ask(text(1024), 1, call="batch file"), timer := Timer(runner))])
    assert timer.outcome.error is None and runner.steps == [[512], [512]]


def test_a_cached_chat_counts_as_short(start):
    engine, chat = start(runner := Model()), text(3000, 5)
    engine.submit([(ask(chat, 1), first := Timer(runner))])
    assert first.outcome.error is None
    turn = ask(chat + text(SHORT, 6), 1)
    assert longest_wait(newcomers_beside(engine, runner, [ask(text(3000), 1)], [runner.now], turn)) < 2


@pytest.mark.parametrize("own", [(), (99,)], ids=["text", "image"])
def test_tiles_take_turns_with_a_newcomer(start, own):
    engine = start(runner := Model(), encoder=media.TOWER)
    newcomer = media.about(*own, grid=(4, 4), question=text(SHORT))
    timers = newcomers_beside(engine, runner, [media.about(*range(40), grid=(8, 8))], [3.0], newcomer)
    assert longest_wait(timers) < 1.2 + 0.7 * len(own)


def test_calls_divide_the_sequence_budget_and_one_alone_has_them_all(start):
    engine, heard = start(runner := HistoryRunner(), max_batch_size=8), []
    listeners = [Answers(lambda *_, name=name: heard.append(name)) for name in "ab"]
    submit_apart(engine, zip([ask([1], 30, choices=16), ask([2], 10, choices=8)], listeners, strict=True))
    assert all(listener.outcome.error is None for listener in listeners)
    assert heard[24:64].count("a") == 20
    assert sum(len(rows) < 8 for rows in runner.steps) < 30


def test_equal_calls_go_in_order_and_compute_their_common_prefix_once(start):
    engine, order = start(runner := HistoryRunner()), []
    requests = [ask(text(640) + text(300, index + 1), 1) for index in range(8)]
    collectors = [Collector(lambda _, index=index: order.append(index)) for index in range(8)]
    submit_apart(engine, zip(requests, collectors, strict=True))
    assert all(collector.outcome.error is None for collector in collectors)
    assert (order, runner.rows) == ([*range(8)], 640 + 8 * 300)


def test_a_newcomer_does_not_wait_for_the_prompt_whose_place_it_took(start):
    engine, ended = start(runner := HistoryRunner(), max_batch_size=2, max_step_tokens=32), []
    heavy, newcomer = (
        [ask([1], 500), ask(text(200), 1)],
        Collector(lambda _: ended.append(len(runner.steps))),
    )
    runner.before_step = lambda: runner.steps or engine.submit([(heavy[1], newcomer)])
    answer(engine, runner, *heavy)
    assert newcomer.tokens == right_answer(runner, heavy[1])
    assert ended[0] < 20


def test_equal_calls_do_not_preempt_each_other_to_start(start):
    engine = start(HistoryRunner(), kv_cache_tokens=640, admission="reserve")
    collectors = [Collector() for _ in range(12)]
    submit_apart(engine, [(ask(text(20, index), 100), each) for index, each in enumerate(collectors)])
    assert all(collector.outcome.error is None for collector in collectors)
    assert engine.cache_stats().preemptions == 0


def test_priorities_order_calls_and_starve_none(start):
    engine, order = start(HistoryRunner(), max_batch_size=1), []
    priorities = [0, 0, 5, *[9] * 30]
    collectors = [Collector(lambda _, index=index: order.append(index)) for index in range(len(priorities))]
    requests = [ask(text(40 if priority else 2), 1, priority=priority) for priority in priorities]
    submit_apart(engine, zip(requests, collectors, strict=True))
    assert all(collector.outcome.error is None for collector in collectors)
    assert [order.index(index) for index in range(3)] == [n * (MOST_OVERTAKES + 1) - 1 for n in (1, 2, 3)]


@pytest.mark.parametrize("options", [{}, {"prefix_caching": False}, {"admission": "reserve"}])
def test_a_request_that_needs_the_whole_cache_ends_among_endless_short_ones(start, options):
    engine = start(runner := HistoryRunner(), kv_cache_tokens=1024, max_step_tokens=64, **options)
    large, collector, short = ask(text(960), 60), Collector(), []

    def add_one():
        assert runner.rows < 20_000
        if not collector.outcomes and len(runner.steps) % 2 and sum(not each.outcomes for each in short) < 3:
            short.append(Collector())
            engine.submit([(ask(text(SHORT, len(short)), 5), short[-1])])

    runner.before_step = add_one
    engine.submit([(large, collector)])
    assert collector.outcome.error is None and collector.tokens == right_answer(runner, large)
    assert all(each.outcome.error is None for each in short)
    assert runner.rows - sum(SHORT + 4 for _ in short) < 3 * 1024


@pytest.mark.parametrize("width", [2, 4])
def test_a_beam_search_that_needs_the_whole_cache_ends_among_endless_short_requests(start, width):
    engine, short = start(runner := LogitRunner(), context=512, kv_cache_tokens=512, max_step_tokens=64), []

    def add_one():
        if len(runner.steps) < 2000 and sum(not each.outcomes for each in short) < 3:
            short.append(Collector())
            engine.submit([(ask(text(SHORT, len(short)), 5), short[-1])])

    runner.before_step = add_one
    engine.submit([(ask(text(440), 24, beam_width=width), search := Answers())])
    assert search.outcome.error is None
    assert len(runner.steps) < 2000  # while they were still coming


class Apart:
    """An engine to which `decode` makes several calls."""

    def __init__(self, engine, seed):
        self._engine, self._rng = engine, random.Random(seed)

    def submit(self, pairs):
        calls = []
        while pairs:
            size = self._rng.choice([1, 1, 3])
            calls, pairs = [*calls, pairs[:size]], pairs[size:]
        self._engine._loop.call(lambda: [self._engine.submit(call) for call in calls])


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_sharing_changes_no_answer(start, seed):
    windows, options = [*WINDOWS.values()][seed % len(WINDOWS)], [*SETTINGS.values()][seed % len(SETTINGS)]
    mode = ["plain", "overlapped", "pipelined"][seed // 2 % 3]
    engine = start(runner := LogitRunner(windows), mode, context=1024, **options)
    decode(Apart(engine, seed), runner, *workload(seed, engine.load_adapter(Adapter({}, b"7"))))
    assert engine.cache_stats().held_blocks == 0
    assert max(map(sum, runner.steps)) <= options.get("max_step_tokens", 512)
    assert max(map(len, runner.steps)) <= options.get("max_batch_size", 64)
    assert all(all(rows) for rows in runner.steps)
