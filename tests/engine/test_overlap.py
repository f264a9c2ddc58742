"""A step in flight, and the loss of every block, change when tokens are computed and never which."""

import itertools
import random
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest
from engine import test_media as media
from engine.history_runner import (
    PATIENCE,
    POISON,
    Collector,
    HistoryRunner,
    answer,
    ask,
    right_answer,
    start_engine,
)
from engine.logit_runner import Answers, LogitRunner, Script
from engine.test_decoding import SETTINGS, WINDOWS, workload
from support.deferred import Deferred

from fleetwing.backends.base import BlocksLost
from fleetwing.config import EngineConfig
from fleetwing.sources.adapters import Adapter


@pytest.fixture
def start():
    with ExitStack() as cleanup:

        def start(runner, pipelined=False, encoder=None, clock=time.perf_counter, **options):
            round_trip = (lambda: 0.0) if pipelined else None
            engine = start_engine(
                runner, EngineConfig(**options), 1024, clock, encoder=encoder, round_trip=round_trip
            )
            cleanup.callback(engine.close)
            return engine

        yield start


def transcript(engine, seed):
    """All that the listeners hear. Some stop their answer as a stop string would, and some cancel."""
    rng, adapter = random.Random(seed), engine.load_adapter(Adapter({}, b"7"))
    requests = list(workload(seed, adapter, count=6))
    plain = {"guide": None, "beam_width": 0, "temperature": 1.0, "max_tokens": 45}
    plain |= {"presence_penalty": 0, "frequency_penalty": 0, "repetition_penalty": 1}
    requests += [replace(request, **plain) for request in workload(seed + 1000, adapter, count=6)]
    rng.shuffle(requests)
    stops = rng.choices(range(48), k=len(requests))
    listeners = [Answers(lambda _, tokens, stop=stop: tokens[-1] == stop) for stop in stops]
    ids = []
    quitter = Answers(lambda _, tokens: len(tokens) == 5 and bool(engine.cancel(ids[0])))
    pairs = [*zip(requests, listeners, strict=True), (ask([1] * 30, 60), quitter)]
    engine._loop.call(lambda: ids.append(engine.submit(pairs)[-1]))
    heard = [
        (
            each.outcome.error,
            each.outcome.prompt_scores,
            sorted(each.reasons.items()),
            sorted(each.sampled.items()),
        )
        for each in [*listeners, quitter]
    ]
    assert quitter.outcome.finish_reason == "cancelled"
    assert engine.cache_stats().held_blocks == 0
    return repr(heard)  # in which NaN equals NaN


def losing_now_and_then(seed):
    chances = itertools.count(seed)
    return lambda: next(chances) % 97 == 40 and BlocksLost("gone")


@pytest.mark.parametrize("seed", range(len(SETTINGS)))
def test_listeners_hear_what_they_do_from_the_plain_loop(start, tmp_path, seed):
    windows, options = [*WINDOWS.values()][seed % len(WINDOWS)], [*SETTINGS.values()][seed % len(SETTINGS)]
    options = {"max_step_tokens": 100} | options
    expected = transcript(start(LogitRunner(windows), **options), seed)
    if options.get("prefix_caching", True):
        options = options | [{}, {"kv_host_memory": 40_000}, {"kv_cache_dir": tmp_path}][seed // 2 % 3]
    for pipelined in (False, True):
        runner = Deferred(LogitRunner(windows))
        if pipelined:
            runner.loses = losing_now_and_then(seed)
        assert transcript(start(runner, pipelined, **options), seed) == expected
        assert runner.overlapped or (pipelined and options.get("max_batch_size") == 1)
        assert bool(runner.placeholders) != pipelined
        assert bool(runner.losses) == pipelined
        assert max(len(step.context_lengths) for step, _ in runner.launched) <= options.get(
            "max_batch_size", 64
        )


def test_plain_requests_never_leave_the_device_idle_and_waste_no_row(start):
    runner = Deferred(HistoryRunner())
    engine = start(runner, max_step_tokens=16)
    answer(engine, runner, ask(range(40), 70, prompt_logprobs=0), ask([5], 50, temperature=1.0))
    assert runner.overlapped == len(runner.launched) - 1
    assert runner.placeholders == 69 + 49
    assert runner.rows == 41 + 69 + 49


def test_the_row_after_a_stop_token_is_neither_heard_nor_counted_nor_cached(start):
    runner = Deferred(HistoryRunner())
    engine, collector = start(runner), Collector()
    tokens = right_answer(runner, ask(range(28), 4))
    engine.submit([(ask(range(28), 20, stop_token_ids=frozenset(tokens[3:])), collector)])
    assert (collector.outcome.finish_reason, collector.tokens) == ("stop", tokens)
    assert engine.profile()["generation"]["generated_tokens"] == 3
    assert engine.profile()["prefill"]["computed_tokens"] == 28
    [later] = answer(engine, runner, ask([*range(28), *tokens, 1]))
    assert runner.steps[:5] == [[28], [1], [1], [1], [1]]
    assert later.outcome.num_cached_tokens == 31


def test_a_sample_that_fails_under_a_placeholder_ends_only_its_request(start):
    runner = Deferred(HistoryRunner())
    engine = start(runner)
    bad, good = media.run(engine, ask([1, POISON], 9), ask([2], 9))
    assert (bad.outcome.error, bad.tokens) == ("The model's logits were not finite", [])
    assert good.tokens == right_answer(runner, ask([2], 9))
    assert engine.cache_stats().held_blocks == 0


@pytest.mark.parametrize(
    ("others", "options", "ahead"), [(3, {}, 39), (1, {}, 0), (3, {"tpot_target": 99}, 0)]
)
def test_others_go_on_past_a_guided_request_if_they_are_the_majority(start, others, options, ahead):
    runner = Deferred(LogitRunner())
    requests = [ask([1], 40, guide=Script(cue=None)), *(ask([2 + n], 40) for n in range(others))]
    media.run(start(runner, clock=lambda: 0.0, **options), *requests)  # A stall would make the guide slow.
    assert ahead <= runner.overlapped <= ahead + 2


def test_in_a_pipeline_decodes_pass_between_the_chunks_of_a_prefill(start):
    runner = Deferred(HistoryRunner())
    engine, later = start(runner, pipelined=True), Collector()

    def arrive(first):
        if len(first.tokens) == 2:
            engine.submit([(ask(range(300), 2), later)])

    engine.submit([(ask([7], 9), first := Collector(arrive))])
    assert first.outcome.error is later.outcome.error is None
    assert later.tokens == right_answer(runner, ask(range(300), 2))
    assert runner.steps[2:10] == [[1], [128], [1], [128], [1], [44], [1], [1, 1]]
    assert all(is_ahead for _, is_ahead in runner.launched[3:9])


@pytest.mark.parametrize("step_tokens", [13, 512])
def test_images_are_encoded_and_shifted_with_a_step_in_flight(start, step_tokens):
    runner = Deferred(media.SeeingRunner())
    engine = start(runner, encoder=media.TOWER, max_step_tokens=step_tokens, kv_cache_tokens=256)
    media.check(engine, runner, *(media.about(content, 9, max_tokens=60) for content in (1, 2, 3)))
    assert runner.placeholders
    assert engine.cache_stats().preemptions


def test_a_final_loss_fails_open_requests_frees_pins_and_leaves_the_engine_usable(start):
    runner = Deferred(HistoryRunner())
    engine = start(runner, cache_event_capacity=99)
    pin = engine.pin(list(range(70)), None).result(PATIENCE)
    runner.loses = lambda: len(runner.launched) > 5 and BlocksLost("The cloud is gone", is_final=True)
    [failed] = media.run(engine, ask([1], 20))
    assert failed.outcome.error == "The cloud is gone"
    assert (pin.num_tokens, engine.cache_stats().held_blocks, engine.cache_stats().cached_blocks) == (0, 0, 0)
    events = engine.cache_events(0)
    stored = {block.hash for event in events if event.kind == "stored" for block in event.blocks}
    assert stored == set(events[-1].hashes)
    runner.loses = lambda: None
    assert answer(engine, runner, ask(range(70)))[0].outcome.num_cached_tokens == 0
