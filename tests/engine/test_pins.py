"""Pinned prefixes stay, count against admission, and never keep a request from running."""

import threading

import pytest
from engine.history_runner import PATIENCE, answer, ask


def pin(engine, prompt, salt=None):
    return engine.pin(list(prompt), salt).result(PATIENCE)


def flood(engine, runner):
    answer(engine, runner, *(ask([500 + index] * 90) for index in range(6)))


@pytest.mark.parametrize("windows", [[(None, 0)], [(40, 4), (None, 0)]])
def test_a_pin_outlasts_pressure_until_it_is_closed(start, windows):
    engine, runner = start(windows, kv_cache_tokens=256)
    request = ask([*range(70), 999], cache_salt="a")
    with pin(engine, range(70), "a") as held:
        assert held.num_tokens == 70
        flood(engine, runner)
        assert answer(engine, runner, request)[0].outcome.num_cached_tokens == 70
    held.close()
    assert (held.num_tokens, engine.cache_stats().held_blocks) == (0, 0)
    flood(engine, runner)
    assert answer(engine, runner, request)[0].outcome.num_cached_tokens == 0


def test_two_pins_of_one_prefix_share_its_blocks(start):
    engine, _ = start()
    first, second = pin(engine, range(70)), pin(engine, range(70))
    first.close()
    assert (second.num_tokens, engine.cache_stats().held_blocks) == (70, 3)


@pytest.mark.parametrize(
    ("options", "length"), [({"kv_cache_tokens": 128}, 200), ({"prefix_caching": False}, 10), ({}, 0)]
)
def test_a_pin_that_cannot_be_held_only_warns(start, caplog, options, length):
    engine, _ = start(**options)
    assert pin(engine, range(length)).num_tokens == 0
    assert "not pinned" in caplog.text


def test_a_later_pin_does_not_displace_an_earlier_one(start, caplog):
    engine, _ = start(kv_cache_tokens=128)
    first, second = pin(engine, range(70)), pin(engine, [9] * 70)
    assert (first.num_tokens, second.num_tokens) == (70, 0)
    assert "not pinned" in caplog.text


@pytest.mark.parametrize("admission", ["fill", "reserve"])
def test_the_newest_pin_gives_way_to_a_request_that_could_not_run_otherwise(start, caplog, admission):
    engine, runner = start(kv_cache_tokens=160, admission=admission)
    older, newer = pin(engine, [1] * 32), pin(engine, [2] * 64)
    answer(engine, runner, ask([3] * 10, 100))
    assert (older.num_tokens, newer.num_tokens) == (32, 0)
    assert "Unpinned" in caplog.text


def test_a_pin_that_no_one_waits_for_is_given_back(start):
    engine, runner = start()
    resume = threading.Event()
    runner.before_step = lambda: resume.wait(PATIENCE)
    assert engine.pin(list(range(70)), None).cancel()
    resume.set()
    answer(engine, runner, ask([999]))
    assert engine.cache_stats().held_blocks == 0
