"""What moves between a prefill and a decode replica, and what happens when it cannot."""

import asyncio
import threading
from dataclasses import replace

import pytest
from cluster.local_replicas import answer_of, start, wait_until
from cluster.requests_of_every_kind import SAMPLED, STORY

from fleetwing.cluster import replica

SPLIT = {"prefill_replicas": 1, "decode_replicas": 1}


@pytest.fixture(scope="module")
def expected(one_engine):
    return answer_of(start(one_engine, STORY, SAMPLED))


def hold_pulls(cluster):
    """Gives two events: one that says a pull is waiting, and one that lets it go."""
    waiting, released = threading.Event(), threading.Event()

    async def wait():
        waiting.set()
        while not released.is_set():
            await asyncio.sleep(0.005)

    cluster.handles["prefill-0"].before["export"] = wait
    return waiting, released


def test_only_the_blocks_that_the_decoder_lacks_move(open_cluster):
    cluster = open_cluster(SPLIT)
    decoder, block = cluster.engine("decode-0"), cluster.engine("decode-0").runner.store.groups[0].block_bytes
    prompt = list(range(100, 300))
    first = start(cluster.driver, prompt[:100], SAMPLED).future.result(60)
    assert (first.num_cached_tokens, decoder.cache_stats().reused_tokens) == (0, 99)
    assert cluster.stats.hand_off_bytes == 4 * block
    second = start(cluster.driver, prompt, SAMPLED).future.result(60)
    assert (second.num_cached_tokens, decoder.cache_stats().reused_tokens) == (100, 99 + 199)
    assert cluster.stats.hand_off_bytes == (4 + 4) * block
    assert 0 < second.metrics.queue_seconds < second.metrics.first_token_seconds


def test_nothing_moves_if_the_first_token_ends_the_request(open_cluster, one_engine, expected):
    cluster, first = open_cluster(SPLIT), expected[1][0].token_ids[0]
    for params in (replace(SAMPLED, max_tokens=1), replace(SAMPLED, stop_token_ids=[first])):
        assert answer_of(start(cluster.driver, STORY, params)) == answer_of(start(one_engine, STORY, params))
    assert cluster.engine("decode-0").status().steps == 0
    cluster.wait_until_nothing_is_held()


def test_the_first_token_comes_while_the_blocks_are_pinned(open_cluster, expected):
    cluster = open_cluster(SPLIT)
    waiting, released = hold_pulls(cluster)
    processor = start(cluster.driver, STORY, SAMPLED)
    assert waiting.wait(60)
    assert [delta.token_ids for delta in processor.deltas] == [expected[1][0].token_ids[:1]]
    assert cluster.engine("prefill-0").cache_stats().held_blocks > 0
    released.set()
    assert answer_of(processor) == expected
    cluster.wait_until_nothing_is_held()


def test_cancelling_unpins(open_cluster):
    cluster = open_cluster(SPLIT)
    waiting, _ = hold_pulls(cluster)
    processor = start(cluster.driver, STORY, SAMPLED)
    assert waiting.wait(60)
    cluster.driver.cancel([processor])
    assert processor.future.result(60).outputs[0].finish_reason == "cancelled"
    cluster.wait_until_nothing_is_held()


def test_a_pin_expires_and_the_prompt_is_computed_again(open_cluster, expected, monkeypatch, caplog):
    cluster = open_cluster(SPLIT)
    waiting, released = hold_pulls(cluster)
    monkeypatch.setattr(replica, "PIN_SECONDS", 0.05)
    processor = start(cluster.driver, STORY, SAMPLED)
    assert waiting.wait(60)
    cluster.wait_until_nothing_is_held()
    released.set()
    assert answer_of(processor) == expected
    assert cluster.stats.hand_offs == {"pulled": 0, "recomputed": 1}
    assert "pinned no longer" in caplog.text


def test_a_failed_pull_falls_back_to_computing(open_cluster, expected):
    cluster = open_cluster(SPLIT)

    async def fail():
        raise ConnectionError

    cluster.handles["prefill-0"].before["export"] = fail
    assert answer_of(start(cluster.driver, STORY, SAMPLED)) == expected
    assert cluster.stats.hand_offs == {"pulled": 0, "recomputed": 1}
    cluster.wait_until_nothing_is_held()


def test_a_decoder_does_not_wait_for_a_prefill_replica_that_has_died(open_cluster, expected):
    cluster = open_cluster(SPLIT)
    waiting, _ = hold_pulls(cluster)
    processor = start(cluster.driver, STORY, SAMPLED)
    assert waiting.wait(60)
    cluster.break_engine("prefill-0")
    wait_until(processor.future.done, 30)
    assert answer_of(processor) == expected
    assert cluster.stats.hand_offs == {"pulled": 0, "recomputed": 1}


def test_blocks_with_another_fingerprint_are_refused(open_cluster, expected, caplog):
    cluster = open_cluster(SPLIT, differences={"decode-0": {"kv_dtype": "int8"}})
    assert "its answers may differ" in caplog.text
    [output] = start(cluster.driver, STORY, SAMPLED).future.result(60).outputs
    assert len(output.token_ids) == SAMPLED.max_tokens
    assert output.logprobs[0] == expected[1][0].logprobs[0] and output.logprobs != expected[1][0].logprobs
    assert (cluster.stats.hand_off_bytes, cluster.stats.mixed) == (0, 1)
    assert "different weights, formats or kernels" in caplog.text
    cluster.wait_until_nothing_is_held()
