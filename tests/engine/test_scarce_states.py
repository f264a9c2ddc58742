"""Traffic in which recurrent states are what runs short."""

import random

import pytest
from engine import test_recurrent_state
from engine.history_runner import Collector, HistoryRunner, answer, ask, right_answer
from engine.test_recurrent_state import HYBRID, SYSTEM, computed, text
from support.deferred import Deferred

from fleetwing.backends.base import BlocksLost, KVGroup
from fleetwing.cache.managers.recurrent import RecurrentManager
from fleetwing.params import Retention, RetentionRange

INSTRUCTION = SYSTEM[:70]
start = test_recurrent_state.start


def rows(count, first=0):
    rng = random.Random(first)
    return [ask([*INSTRUCTION, first + row, *text(12)], rng.randint(2, 9)) for row in range(count)]


def test_a_batch_that_is_wider_than_the_pool_computes_its_instruction_once(start):
    engine = start(kv_cache_states=12)
    assert computed(engine, *rows(60)) == len(INSTRUCTION) + 60 * 13
    assert max(map(len, engine.runner.steps)) == 10


def test_a_long_chat_outlasts_a_burst_of_short_requests(start):
    engine, request = start(kv_cache_states=24), ask(text(2000), boundaries=[1900])
    computed(engine, request)
    computed(engine, *rows(40))
    assert computed(engine, ask([*request.prompt, *right_answer(engine.runner, request), 1], 1)) == 2
    assert computed(engine, ask([*request.prompt[:1900], 1], 1)) == 1


def test_pins_that_fill_the_pool_leave_the_rest_of_it_to_requests(start):
    engine = start(kv_cache_states=24)
    pins = [engine.pin(text(5, seed), None).result() for seed in range(10)]
    computed(engine, *(ask([row]) for row in range(4)))
    assert engine.runner.steps[-1] == [1] * 4 and all(pin.num_tokens for pin in pins)


@pytest.mark.parametrize(("states", "warnings"), [(6, 1), (40, 0)])
def test_chats_that_evict_each_others_snapshots_are_reported_once(
    start, caplog, monkeypatch, states, warnings
):
    monkeypatch.setattr("fleetwing.cache.managers.recurrent._LOSS_TO_REPORT", 100)
    engine = start(kv_cache_states=states)
    for turn in range(1, 4):
        for chat in range(6):
            computed(engine, ask(text(40 * turn, chat), 1))
    assert caplog.text.count("Raise kv_cache_states") == warnings


def test_a_prompt_that_waits_for_a_snapshot_does_not_search_in_every_step(start, monkeypatch):
    searches, search = [], RecurrentManager.longest_hit
    monkeypatch.setattr(RecurrentManager, "longest_hit", lambda *each: searches.append(1) or search(*each))
    engine = start(max_step_tokens=8)
    assert computed(engine, ask([*SYSTEM, 1], 1), ask([*SYSTEM, 2], 1)) == len(SYSTEM) + 2
    assert len(searches) == 3


def test_a_preempted_answer_that_loses_its_last_blocks_keeps_most_of_its_tokens(start):
    engine = start(kv_cache_tokens=640)
    assert computed(engine, ask([1], 360), ask([2], 360)) == 2 + 320 - 256
    assert engine.cache_stats().preemptions == 1


def test_short_requests_write_their_snapshots_only_at_the_close(start, tmp_path):
    def large_states():
        runner = HistoryRunner(HYBRID)
        kv, state = runner.store.groups
        runner.store.groups = [kv, KVGroup(state.spec, 1, 16 * state.block_bytes)]  # a file for 128 tokens
        allocate = runner.store.allocate

        def widened(blocks):
            allocate(blocks)
            runner.store.pools[1] = runner.store.pools[1].repeat(16, axis=1)

        runner.store.allocate = widened
        runner.store.copy_block = lambda group, source, target, _: runner.store.import_blocks(
            group, [target], runner.store.export_blocks(group, [source])
        )
        return start(runner, kv_cache_states=6, kv_cache_dir=tmp_path)

    def snapshot_files():
        return sum(file.stat().st_size > 4096 for file in tmp_path.iterdir())

    engine, requests = large_states(), rows(20)
    computed(engine, *requests, ask(text(128), 1))
    engine._loop.call(engine._cache.disk.flush)
    assert snapshot_files() == 2  # the instruction, and the long prompt
    computed(engine, requests[0])
    engine.close()
    assert snapshot_files() <= 2 + 6
    assert computed(large_states(), requests[0]) == 1


def test_a_user_cannot_place_a_snapshot_within_a_block_by_a_retention_range(start):
    engine, names = start(), {"cache_user": "one", "shared_length": len(SYSTEM)}
    computed(engine, ask(SYSTEM[:60], retention=Retention(ranges=[RetentionRange(0, 41, 90)]), **names))
    assert computed(engine, ask([*SYSTEM[:41], 1], **names)) == 42 - 32


@pytest.mark.parametrize("cancels", [False, True])
def test_blocks_that_are_lost_while_a_snapshots_last_block_is_kept_cost_only_time(start, cancels):
    """Keeping it offloads another block, in the middle of a commit or a release."""
    runner = Deferred(HistoryRunner(HYBRID))
    engine = start(runner, pipelined=True, kv_cache_tokens=128, kv_host_memory=1 << 20)
    computed(engine, ask(text(120), 1))
    kv, keep_end = engine._cache.managers[0], engine._cache.managers[0].keep_end

    def losing(seq, length):
        runner.loses = lambda: not runner.losses and BlocksLost("gone")
        keep_end(seq, length)

    kv.keep_end = losing
    request = ask(text(70, 1), 5, boundaries=[40])
    if cancels:
        ids, quitter = [], Collector(lambda _: bool(engine.cancel(ids[0])))
        engine._loop.call(lambda: ids.extend(engine.submit([(request, quitter)])))
        assert quitter.outcome.finish_reason == "cancelled"
    answer(engine, runner, request)
    assert runner.losses == 1 and engine.cache_stats().held_blocks == 0
