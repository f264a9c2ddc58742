"""Choices, beams, penalties and guides give the same answers in any company and under any pressure."""

import random
from functools import partial

import numpy as np
import pytest
from engine.history_runner import ask
from engine.logit_runner import VOCABULARY, Answers, LogitRunner, Script, decode

from fleetwing.sources.adapters import Adapter

WINDOWS = {"full": [(None, 0)], "sinks": [(40, 4)], "mixed": [(33, 0), (None, 0)]}
SETTINGS = {
    "roomy": {},
    "tight": {"kv_cache_tokens": 256},
    "room for one": {"kv_cache_tokens": 128, "max_step_tokens": 20},
    "no reuse": {"kv_cache_tokens": 192, "prefix_caching": False},
    "one sequence": {"kv_cache_tokens": 320, "max_batch_size": 1},
    "tiny steps": {"kv_cache_tokens": 320, "max_step_tokens": 3},
    "reserve": {"kv_cache_tokens": 512, "max_step_tokens": 20, "admission": "reserve"},
    "targets": {"kv_cache_tokens": 320, "tpot_target": 1e-6, "ttft_target": 1e-2},
}


@pytest.fixture
def start(start):
    return partial(start, model=LogitRunner)


def workload(seed, adapter, count=10):
    rng = random.Random(seed)
    stem = rng.choices(range(VOCABULARY), k=64)
    penalties = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "repetition_penalty": 1.3}
    long_chunk = Script(chunk=(1,) * 12 + (3,), opening=(7, 9))
    for _ in range(count):
        width = rng.choice([0, 0, 2, 4])
        yield ask(
            stem[: rng.choice([0, 30, 31, 63])] + rng.choices(range(3), k=rng.randint(1, 20)),
            rng.randint(1, 40),
            beam_width=width,
            length_penalty=rng.choice([0.0, 1.0, 2.0]),
            choices=rng.randint(1, width or 5),
            temperature=0.0 if width else 1.0,
            min_p=rng.choice([0.0, 0.2]),
            seed=rng.randrange(100),
            stop_token_ids=frozenset(rng.choice([(), (2,), (2, 6)])),
            min_tokens=rng.choice([0, 8]),
            logit_bias=rng.choice([{}, {2: 1.5, 8: -100.0}]),
            guide=rng.choice([None, None, Script(), Script(last=5), Script(last=10), long_chunk]),
            logprobs=rng.choice([None, 0, 2]),
            prompt_logprobs=rng.choice([None, None, 0]),
            adapter=rng.choice([None, adapter]),
            priority=rng.randrange(3),
            **rng.choice([{}, penalties]),
        )


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize("windows", WINDOWS)
def test_every_feature_works_with_every_other(start, windows, settings):
    options = SETTINGS[settings]
    engine, runner = start(WINDOWS[windows], **options)
    decode(engine, runner, *workload(windows + settings, engine.load_adapter(Adapter({}, b"7"))))
    stats = engine.cache_stats()
    assert stats.held_blocks == 0
    assert max(map(sum, runner.steps)) <= options.get("max_step_tokens", 512)
    assert max(map(len, runner.steps)) <= options.get("max_batch_size", 64)
    assert all(all(rows) for rows in runner.steps)
    if settings in ("roomy", "reserve", "tight", "room for one"):
        assert bool(stats.preemptions) == (settings in ("tight", "room for one"))


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 2}, {"prefix_caching": False}])
def test_choices_come_from_one_prefill_and_the_first_is_the_lone_answer(start, options):
    engine, runner = start(**options)
    [many] = decode(engine, runner, ask([1] * 100, 10, temperature=1.0, choices=8))
    assert runner.rows == 100 + 8 * 9
    [one] = decode(engine, runner, ask([1] * 100, 10, temperature=1.0))
    assert one.tokens() == many.tokens(0)
    assert len({tuple(many.tokens(choice)) for choice in range(8)}) == 8


def test_a_choice_that_ends_frees_its_blocks_at_once(start):
    engine, runner = start()
    held = []
    runner.before_step = lambda: held.append(engine.cache_stats().held_blocks)
    answers = Answers(lambda choice, tokens: len(tokens) > choice)
    engine.submit([(ask([1] * 70, 9, temperature=1.0, choices=4), answers)])
    assert answers.outcome.finish_reason == "stop"
    assert held == [3, 2 + 3, 2 + 2, 2 + 1]


def test_reserving_makes_choices_take_turns_when_the_pool_cannot_hold_them_all(start):
    engine, runner = start(kv_cache_tokens=256, admission="reserve")
    decode(engine, runner, ask([1] * 40, 60, temperature=1.0, choices=6), ask([2], 60))
    assert engine.cache_stats().preemptions == 0


def test_beams_share_the_prompt_and_pruned_ones_are_freed_at_once(start):
    engine, runner = start()
    held = []
    runner.before_step = lambda: held.append(engine.cache_stats().held_blocks)
    decode(engine, runner, ask([1] * 70, 20, beam_width=4))
    assert runner.steps == [[70]] + [[1] * 4] * 19
    assert held == [3] + [2 + 4] * 19
    assert engine.cache_stats().cached_blocks <= 2 + 4


@pytest.mark.parametrize("length_penalty", [-1e6, 1e6])
def test_any_length_penalty_is_safe(start, length_penalty):
    engine, _ = start()
    engine.submit([(ask([1], 5, beam_width=2, length_penalty=length_penalty), answers := Answers())])
    assert answers.outcome.finish_reason == "length"


@pytest.mark.parametrize("logprobs", [None, 0])
def test_forced_tokens_are_one_chunk_and_count_towards_the_limit(start, logprobs):
    engine, runner = start()
    guide = Script(cue=None, opening=(1, 3, 5, 7))
    [answers] = decode(engine, runner, ask([9, 9], 6, guide=guide, logprobs=logprobs))
    assert runner.steps == [[2], [4], [1]]
    assert answers.outcome.metrics.tokens_per_step == 2
    [cut] = decode(engine, runner, ask([9, 9], 3, guide=guide, logprobs=logprobs))
    assert (cut.tokens(), guide.due) == ([1, 3, 5], (1, 3, 5, 7))


@pytest.mark.parametrize("logprobs", [None, 0])
def test_the_listener_can_stop_within_a_forced_chunk(start, logprobs):
    engine, _ = start()
    answers = Answers(lambda _, tokens: len(tokens) == 2)
    engine.submit([(ask([9], 9, guide=Script(opening=(1, 3, 5)), logprobs=logprobs), answers)])
    assert (answers.outcome.finish_reason, answers.tokens()) == ("stop", [1, 3])


class Faulty:
    """Goes wrong in one method, once it has had `after` tokens."""

    def __init__(self, method, after):
        self.method, self.after = method, after

    def _call(self, method, value):
        if method == self.method and self.after <= 0:
            raise KeyError(method)
        return value

    def forced(self):
        return self._call("forced", ())

    def allowed(self):
        return self._call(
            "allowed", np.zeros(1, np.int32) if (self.method, self.after) == ("no", 0) else None
        )

    def accept(self, token):
        self.after -= 1
        return self._call("accept", False)

    def fork(self):
        return self._call("fork", Faulty(self.method, self.after))


@pytest.mark.parametrize("width", [0, 3])
@pytest.mark.parametrize(
    ("method", "after"),
    [("fork", 0), *((method, after) for method in ("forced", "allowed", "accept", "no") for after in (0, 2))],
)
def test_a_bad_guide_fails_only_its_request(start, method, after, width):
    engine, runner = start()
    failing = Answers()
    engine.submit([(ask([1], 9, guide=Faulty(method, after), choices=3, beam_width=width), failing)])
    decode(engine, runner, ask([2], 12))
    assert ("allow no next token" if method == "no" else "KeyError") in failing.outcome.error
    assert failing.reasons == dict.fromkeys(range(3), "error")
    assert engine.cache_stats().held_blocks == 0


@pytest.mark.parametrize("width", [0, 4])
@pytest.mark.parametrize("steps", range(1, 8))
def test_cancelling_ends_running_idle_and_waiting_sequences_alike(start, width, steps):
    engine, runner = start(kv_cache_tokens=96, max_step_tokens=3)
    runner.before_step = lambda: len(runner.steps) == 12 + steps and engine.cancel(0)
    engine.submit([(ask([1] * 39, 30, choices=4, beam_width=width), answers := Answers())])
    assert answers.outcome.finish_reason == "cancelled"
    assert answers.reasons == dict.fromkeys(range(4), "cancelled")
    assert (engine.cache_stats().held_blocks, engine.status().waiting) == (0, 0)
    decode(engine, runner, ask([2], 3))
