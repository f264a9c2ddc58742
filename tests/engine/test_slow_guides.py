"""A slow guide holds up no other request, and changes no answer. Guides advance the clock."""

import itertools
import random
import threading
from contextlib import ExitStack
from dataclasses import replace

import pytest
from engine.history_runner import PATIENCE, ask, start_engine
from engine.logit_runner import Answers, LogitRunner, Script, decode
from engine.test_decoding import SETTINGS, WINDOWS, Faulty, workload
from support.deferred import Deferred

from fleetwing.config import EngineConfig
from fleetwing.speculation.drafters.base import ROOT


class Pace:
    """The time, which passes for a thread only when a guide is slow on it."""

    def __init__(self, chance=1.0, seed=0):
        self.gate = threading.Event()  # Guides on other threads than the engine's wait for it.
        self.gate.set()
        self.is_held = threading.Event()
        self.engine_thread = None
        self.calls_on_engine = self.calls_elsewhere = 0
        self._chance, self._rng = chance, random.Random(seed)
        self._time = threading.local()
        self._ticks = itertools.count()

    def clock(self):
        return getattr(self._time, "spent", 0) + next(self._ticks) * 1e-9

    def spend(self):
        if threading.current_thread() is self.engine_thread:
            self.calls_on_engine += 1
        else:
            self.calls_elsewhere += 1
            self.is_held.set()
            assert self.gate.wait(PATIENCE)
        self._time.spent = getattr(self._time, "spent", 0) + 0.01 * (self._rng.random() < self._chance)


class Slow:
    """Fails if it is called on two threads at once with its forks."""

    def __init__(self, inner, pace, lock=None):
        self._inner, self._pace, self._lock = inner, pace, lock or threading.Lock()

    def __getattr__(self, name):
        member = getattr(self._inner, name)
        if not callable(member):
            return member

        def call(*arguments):
            if threading.current_thread() is threading.main_thread():  # The test is working out the answer.
                return member(*arguments)
            assert self._lock.acquire(blocking=False)
            try:
                self._pace.spend()
                result = member(*arguments)
            finally:
                self._lock.release()
            return Slow(result, self._pace, self._lock) if name == "fork" else result

        return call


@pytest.fixture
def start():
    with ExitStack() as cleanup:

        def start(pace, windows=((None, 0),), overlaps=False, drafters=None, **options):
            runner = LogitRunner(windows)
            inner = Deferred(runner) if overlaps else runner
            engine = start_engine(inner, EngineConfig(**options), 1024, pace.clock, drafters=drafters)
            cleanup.callback(engine.close)
            cleanup.callback(pace.gate.set)
            pace.engine_thread = engine._loop.call(threading.current_thread)
            return engine, runner

        yield start


def hold(engine, pace, **fields):
    """Starts a request whose guide gets stuck."""
    pace.gate.clear()
    request = ask([1] * 20, 12, guide=Slow(Script(), pace), **fields)
    [id] = engine.submit([(request, answers := Answers())])
    assert pace.is_held.wait(PATIENCE)
    return request, id, answers


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("search", [{}, {"choices": 3, "temperature": 1.0}, {"beam_width": 3}])
def test_others_finish_while_a_guide_is_stuck(start, overlaps, search):
    engine, runner = start(pace := Pace(), overlaps=overlaps)
    request, _, answers = hold(engine, pace, **search)
    decode(engine, runner, ask([2], 30), ask([3], 30, guide=Script()))
    assert not answers.reasons
    pace.gate.set()
    assert answers.outcome.finish_reason == "length"
    [quick] = decode(engine, runner, replace(request, guide=Script()))
    assert repr(sorted(answers.sampled.items())) == repr(sorted(quick.sampled.items()))


def test_a_guide_that_stays_slow_stays_off_the_engines_thread(start):
    engine, runner = start(pace := Pace())
    decode(engine, runner, ask([1], 60, guide=Slow(Script(), pace)))
    assert pace.calls_on_engine <= 2
    assert pace.calls_elsewhere > 120


def test_a_quick_guide_never_leaves_it(start):
    engine, runner = start(pace := Pace(chance=0))
    decode(engine, runner, ask([1], 60, guide=Slow(Script(), pace)))
    assert (pace.calls_on_engine > 120, pace.calls_elsewhere) == (True, 0)


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_every_answer_is_what_a_quick_guide_gives(start, seed, overlaps):
    name, options = [*SETTINGS.items()][seed]
    pace = Pace([1.0, 0.3, 0.05][seed % 3], seed)
    engine, runner = start(pace, [*WINDOWS.values()][seed // 3], overlaps, **options)
    requests = [replace(each, guide=Slow(each.guide or Script(), pace)) for each in workload(seed, None, 6)]
    decode(engine, runner, *requests, ask([2], 30))
    stats = engine.cache_stats()
    assert stats.held_blocks == 0
    assert stats.preemptions or name != "room for one"
    assert pace.calls_elsewhere


class KnowingDrafter:
    """Drafts three tokens of an answer that it knows, and then any token."""

    prefill_seconds = 0.0

    def __init__(self):
        self.answers, self.hits = [], 0

    def propose(self, drafts, budget):
        for draft in drafts:
            known, node = draft.tokens[1:], ROOT
            answer = next((each for each in self.answers if each[: len(known)] == known), [])
            for token in [*answer[len(known) :][:3], 0][: draft.room]:
                node = draft.tree.add(token, node, 0.5, self)

    def learn(self, verified):
        self.hits += len(verified.path)

    def runner_ups(self, budget):
        return 0

    def forget(self, draft):
        pass


@pytest.mark.parametrize("overlaps", [False, True])
@pytest.mark.parametrize("chance", [0.01, 0.05])
def test_drafts_change_no_answer_of_a_guide_that_is_slow_now_and_then(start, chance, overlaps):
    engine, runner = start(
        pace := Pace(chance), overlaps=overlaps, drafters=[drafter := KnowingDrafter()], draft_steps=4
    )
    request = ask([1], 50, guide=Script(), choices=3, temperature=1.0)
    [plain] = decode(engine, runner, request)
    drafter.answers = [plain.tokens(choice) for choice in range(3)]
    slow = [replace(request, guide=Slow(Script(), pace), logprobs=each, speculate=True) for each in (None, 0)]
    decode(engine, runner, *slow)
    assert pace.calls_elsewhere
    assert drafter.hits


@pytest.mark.parametrize("logprobs", [None, 0])
def test_a_long_forced_run_arrives_whole_and_the_listener_can_stop_within_it(start, logprobs):
    engine, _ = start(pace := Pace())
    request = ask([9], 700, guide=Slow(Script(opening=(1,) * 600 + (3,), last=3), pace), logprobs=logprobs)
    whole, cut = Answers(), Answers(lambda _, tokens: len(tokens) == 300)
    for answers in (whole, cut):
        engine.submit([(request, answers)])
        assert answers.outcome.finish_reason == "stop"
    assert (whole.tokens(), cut.tokens()) == ([1] * 600 + [3], [1] * 300)


@pytest.mark.parametrize("width", [0, 3])
def test_cancelling_does_not_wait_for_the_guide(start, width):
    engine, runner = start(pace := Pace())
    _, id, answers = hold(engine, pace, choices=3, beam_width=width)
    engine.cancel(id)
    assert answers.outcome.finish_reason == "cancelled"
    assert engine.cache_stats().held_blocks == 0
    heard = repr(answers.sampled)
    pace.gate.set()
    decode(engine, runner, ask([2], 30))
    assert repr(answers.sampled) == heard


@pytest.mark.parametrize("width", [0, 3])
@pytest.mark.parametrize("method", ["forced", "allowed", "accept", "fork"])
def test_a_slow_guide_that_goes_wrong_fails_only_its_request(start, method, width):
    engine, runner = start(pace := Pace())
    guide = Slow(Faulty(method, 0 if method == "fork" else 2), pace)
    engine.submit([(ask([1], 9, guide=guide, choices=3, beam_width=width), failing := Answers())])
    decode(engine, runner, ask([2], 12))
    assert "KeyError" in failing.outcome.error
    assert engine.cache_stats().held_blocks == 0


def test_a_resumed_answer_is_read_off_the_engines_thread(start):
    engine, runner = start(pace := Pace())
    request = ask([1], 60, guide=Script(), temperature=1.0, choices=2)
    [whole] = decode(engine, runner, request)
    given = [whole.tokens(choice)[:40] for choice in range(2)]
    engine.submit([(replace(request, guide=Slow(Script(), pace), given=given), resumed := Answers())])
    assert resumed.outcome.finish_reason == "length"
    assert [resumed.tokens(choice) for choice in range(2)] == [whole.tokens(choice) for choice in range(2)]
    assert pace.calls_on_engine <= 2
