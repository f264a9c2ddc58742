"""Recurrent state in the cache: no answer changes, and snapshots are where later prompts need them."""

import random
from contextlib import ExitStack
from dataclasses import replace

import pytest
from cache.harness import STATE
from engine.history_runner import Collector, HistoryRunner, answer, ask, right_answer, start_engine
from engine.logit_runner import LogitRunner
from engine.test_decoding import SETTINGS
from engine.test_overlap import losing_now_and_then, transcript
from support.deferred import Deferred

from fleetwing.config import EngineConfig
from fleetwing.params import Retention, RetentionRange

HYBRID = (None, 0), STATE
SYSTEM = list(range(500, 803))


@pytest.fixture
def start():
    with ExitStack() as cleanup:

        def start(runner=None, pipelined=False, **options):
            runner, round_trip = runner or HistoryRunner(HYBRID), (lambda: 0.0) if pipelined else None
            engine = start_engine(runner, EngineConfig(**options), 8192, round_trip=round_trip)
            cleanup.callback(engine.close)
            return engine

        yield start


def computed(engine, *requests):
    """The rows that the prompts took. Their answers are checked."""
    before = engine.runner.rows
    answer(engine, engine.runner, *requests)
    return engine.runner.rows - before - sum(request.max_tokens - 1 for request in requests)


def text(count, seed=0):
    return random.Random(seed).choices(range(1000), k=count)


@pytest.mark.parametrize("seed", range(2 * len(SETTINGS)))
def test_no_pool_of_states_changes_what_listeners_hear(start, tmp_path, seed):
    rng, groups = random.Random(seed), [HYBRID, ((40, 4), (None, 0), STATE)][seed % 3 == 0]
    alone = {"prefix_caching": False, "max_batch_size": 1}
    expected = transcript(start(LogitRunner(groups), **alone), seed)
    options = {"max_step_tokens": 100} | [*SETTINGS.values()][seed % len(SETTINGS)]
    options["kv_cache_states"] = [30, 1, 2, 3, 5][seed % 5]
    if options.get("prefix_caching", True):
        options |= rng.choice([{}, {"kv_host_memory": 200_000}, {"kv_cache_dir": tmp_path}])
    assert transcript(start(LogitRunner(groups), **options), seed) == expected
    runner = Deferred(LogitRunner(groups))
    if pipelined := seed % 2:
        runner.loses = losing_now_and_then(seed)
    assert transcript(start(runner, pipelined, **options), seed) == expected


@pytest.mark.parametrize("length", [3968, 4000, 4031, 4032, 4159])
def test_a_long_prompt_whose_end_changes_goes_on_from_near_there(start, length):
    engine, prompt = start(kv_cache_states=16), text(length)
    assert computed(engine, ask(prompt)) == length
    assert computed(engine, ask(prompt)) == 1
    assert computed(engine, ask(prompt[:-50] + text(50, 1))) < 192
    assert computed(engine, ask(prompt[:-49] + text(9, 2))) <= 10  # The last one left a snapshot there.


@pytest.mark.parametrize("user", [None, "one"])
@pytest.mark.parametrize("together", [False, True])
def test_a_system_prompt_is_computed_once(start, user, together):
    engine, fields = start(), {"boundaries": [len(SYSTEM)], "cache_user": user, "shared_length": len(SYSTEM)}
    questions = [ask([*SYSTEM, index, 1, 2], 40, **fields) for index in range(5)]
    rows = computed(engine, *questions) if together else sum(computed(engine, each) for each in questions)
    assert rows == len(SYSTEM) + 5 * 3


def test_prompts_that_arrive_together_compute_their_common_start_once_unasked(start):
    engine = start(max_step_tokens=128)
    assert computed(engine, *(ask([*SYSTEM, index, *text(90)]) for index in range(6))) == len(SYSTEM) + 6 * 91


def test_a_user_cannot_place_a_snapshot_to_learn_a_token_at_a_time(start):
    """Timing would show how far the guess matched the other user's system prompt."""
    rows = set()
    for right in (70, 71, 95):
        engine, names = start(), {"shared_length": len(SYSTEM), "boundaries": [len(SYSTEM)]}
        answer(engine, engine.runner, ask([*SYSTEM, 1], cache_user="one", **names))
        guesses = [ask([*SYSTEM[:right], *[n] * (120 - right)], cache_user="two", **names) for n in (1, 2)]
        rows.add(tuple(computed(engine, guess) for guess in guesses))
    assert rows == {(120, 120 - 64)}


@pytest.mark.parametrize("user", [None, "one"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_chat_that_drops_its_reasoning_keeps_its_place_with_a_handful_of_states(
    start, tmp_path, user, restarts
):
    """Each turn is a loop of tool calls, which the next turn has in other words."""
    options = {"kv_cache_states": 6} | ({"kv_cache_dir": tmp_path} if restarts else {})
    engine, history, known = start(**options), SYSTEM, 0
    for turn in range(5):
        prompt = history = history + text(17, turn)
        fields = {"boundaries": [len(SYSTEM), len(history)], "cache_user": user}
        prompt = [*prompt, 7, 8]
        for call in range(7):
            if restarts and call % 3 == 0:
                engine.close()
                engine = start(**options)
            request = ask(prompt, 21, **fields)
            assert computed(engine, request) == len(prompt) - known
            known = len(prompt) + 20
            prompt = prompt + right_answer(engine.runner, request) + text(45, call)
        history, known = history + text(60, 99), len(history)
    assert computed(engine, ask([*SYSTEM, 1], **fields)) == 1
    stats = engine.cache_stats()
    assert stats.held_blocks == 0 and bool(stats.disk_hits) == restarts


def test_the_counts_of_blocks_do_not_tell_a_user_whether_a_guess_was_right(start):
    counts = set()
    for guess in (SYSTEM[69], 0):
        engine, names = start(), {"cache_user": "", "max_tokens": 1}
        answer(engine, engine.runner, ask(SYSTEM, **names))
        answer(engine, engine.runner, ask([*SYSTEM[:69], guess], **names))
        counts.add(engine.cache_stats())
    assert len(counts) == 1


def test_a_damaged_file_of_either_kind_is_only_a_miss(start, tmp_path):
    request = ask([*SYSTEM[:40], 1, 2], 2, boundaries=[40])
    engine = start(kv_cache_dir=tmp_path)
    answer(engine, engine.runner, request)
    engine.close()
    files, rows = {file: file.read_bytes() for file in tmp_path.iterdir()}, []
    for damaged in files:
        for file, content in files.items():
            file.write_bytes(content[:-1] if file == damaged else content)
        engine = start(kv_cache_dir=tmp_path)
        rows.append(computed(engine, replace(request, prompt=[*SYSTEM[:40], 3])))
        engine.close()
    assert set(rows) == {1, 41}


def test_a_step_that_ran_past_a_stop_token_still_leaves_the_answers_end(start):
    engine = start(Deferred(HistoryRunner(HYBRID)))
    tokens, collector = right_answer(engine.runner, ask(range(28), 9)), Collector()
    engine.submit([(ask(range(28), 20, stop_token_ids=frozenset(tokens[8:])), collector)])
    assert collector.outcome.finish_reason == "stop"
    [later] = answer(engine, engine.runner, ask([*range(28), *tokens, 1]))
    assert later.outcome.num_cached_tokens == 28 + 9


def test_a_preempted_sequence_resumes_from_its_state(start):
    engine = start(kv_cache_tokens=256, kv_host_memory=1 << 20)
    assert computed(engine, ask(text(40), 100), ask(text(40, 1), 100)) == 80
    assert engine.cache_stats().preemptions == 1


def test_a_pin_a_priority_and_the_host_tier_each_keep_a_snapshot(start):
    def after_other_work(engine):
        for seed in range(8):
            computed(engine, ask(text(20, seed)))
        return computed(engine, ask([*SYSTEM, 1]))

    engine = start(kv_cache_states=4)
    computed(engine, ask(SYSTEM, 1))
    assert after_other_work(engine) == len(SYSTEM) + 1
    engine = start(kv_cache_states=4)
    with engine.pin(SYSTEM, None).result():
        assert after_other_work(engine) == 1
        assert computed(engine, ask(SYSTEM)) == 1
    assert engine.cache_stats().held_blocks == 0
    engine = start(kv_cache_states=4)
    computed(engine, ask([*SYSTEM, 9], retention=Retention(ranges=[RetentionRange(0, len(SYSTEM), 90)])))
    assert after_other_work(engine) == 1
    engine = start(kv_cache_states=4, kv_cache_tokens=1024, kv_host_memory=1 << 20)
    computed(engine, ask(SYSTEM, 1))
    assert after_other_work(engine) == 1 and engine.cache_stats().secondary_hits == 1


def test_events_mirror_the_snapshots(start):
    engine, mirror = start(kv_cache_states=5, cache_event_capacity=1000), [{}, {}]
    for seed in range(4):
        computed(engine, ask([*SYSTEM[:70], *text(9, seed)], boundaries=[70]))
    for event in engine.cache_events(0)[1:]:
        if event.kind == "stored":
            mirror[event.group] |= {block.hash: block.tokens for block in event.blocks}
        for name in event.hashes if event.kind == "removed" else ():
            del mirror[event.group][name]
    assert [set(each) for each in mirror] == [{h.hex() for h in p.tree.by_hash} for p in engine._cache.pools]
    assert tuple(SYSTEM[64:70]) in mirror[1].values()


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize(("length", "states"), [(1, 4), (2, 4), (33, 4), (70, 4), (70, 1)])
def test_a_hand_off_carries_the_state_if_there_was_room_for_it(start, length, states, reuse):
    first, second = start(kv_cache_states=states, prefix_caching=reuse), start(prefix_caching=reuse)
    for _ in range(2):  # The second time, a hit is already where the snapshot is needed.
        request, collector = ask(text(length), 1), Collector()
        [id] = first.submit([(request, collector)], pinning=True)
        assert collector.outcome.error is None
        rest = replace(request, max_tokens=5, kv_transfer=first.export(id), max_reuse=0)
        assert computed(second, rest) == 1 or states == 1
    assert first.cache_stats().held_blocks == second.cache_stats().held_blocks == 0
