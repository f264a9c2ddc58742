"""Priorities, eviction and the secondary tier: scenarios K10 to K15 and K30."""

import pytest
from cache.harness import Driver, group, span

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.params import Retention, RetentionRange


def at(priority, seconds=None, **decode):
    return Retention(ranges=[RetentionRange(0, None, priority, seconds)], **decode)


def test_k10_ranges():
    d = Driver(4)
    ranges = Retention(ranges=[RetentionRange(0, 4, 90), RetentionRange(4, 8, 10)])
    d.release(d.admit(span(0, 7), retention=ranges), d.admit(span(8, 15)))
    d.run(span(16, 23), retention=at(20))
    assert d.run(span(8, 15))[0] == 4
    assert d.reused(d.admit(span(0, 7))) == 4
    assert d.reused(d.admit(span(16, 23))) == 0


def test_k11_decode_priority():
    d = Driver(8)
    ids = []
    for first, prompt, decode, free in ((0, 5, 90, 5), (12, 90, 5, 1)):
        ids.append(d.admit(span(first, first + 11), retention=at(prompt, decode_priority=decode)))
        assert d.free == free
        d.gen(ids[-1], 0, 0)
        assert d.free == free - 1
    d.release(*ids)
    d.run(span(24, 35))
    assert d.reused(d.admit(span(0, 11))) == 8


@pytest.mark.parametrize(("wait", "reused"), [(0.05, 11), (0.005, 8)])
def test_k12_prompt_expiry(wait, reused):
    d = Driver(8)
    d.run(span(0, 11), retention=at(80, 0.01))
    d.run(span(12, 23), retention=at(50))
    d.now += wait
    d.cache.refresh()
    d.run([1] * 12)
    assert d.reused(d.admit(span(12, 23))) == reused


@pytest.mark.parametrize(("wait", "reused"), [(0.05, 8), (0.005, 11)])
def test_k13_decode_expiry(wait, reused):
    d = Driver(8)
    d.run([1, *span(1, 11)], 0, 0, 0, retention=at(50, decode_priority=50))
    d.run(span(0, 11), 0, 0, 0, retention=Retention(decode_priority=100, decode_seconds=0.02))
    d.now += wait
    d.cache.refresh()
    d.run([0] * 8)
    assert d.reused(d.admit(span(0, 11))) == reused


def test_a_duration_runs_only_while_the_block_is_free():
    d = Driver(8)
    d.run(span(0, 4), retention=at(80, 1))
    [block] = d.cache.pools[0].tree.by_hash.values()
    id = d.admit(span(0, 4))
    priorities = []
    for wait in (5, 0.9, 0.2):
        d.now += wait
        d.cache.refresh()
        priorities.append(block.retention.priority)
        if d.cache.live:
            d.release(id)
    assert priorities == [80, 80, 35]


def test_k14_a_chain_matches_across_levels():
    d = Driver(group(4, 4))
    d.run(span(0, 11))
    d.run([1, *span(1, 11)])
    assert d.cache.stats().secondary_used_blocks == 2
    assert d.run(span(0, 3), 4, 5, 6, 7, 0, 0)[0] == 3
    assert d.reused(d.admit([*span(0, 7), 0, 0])) == 9


def test_k15_leaves_and_exhaustion():
    d = Driver(4)
    d.run(span(0, 3), 0)
    first, second = d.admit([1, 1, 2, 3]), d.admit([2, *span(1, 11)])
    assert d.reused(first) == 0
    d.release(first, second)
    id = d.admit([2, *span(1, 11)])
    assert (d.reused(id), d.free) == (11, 1)
    d.gen(id, 0)
    assert d.free == 0
    with pytest.raises(OutOfBlocks):
        d.admit([42])


def test_k30_copies_through_one_slot_at_each_level_keep_their_order():
    d = Driver(group(2, 1))
    prompts = [span(0, 4), span(10, 14)]
    for prompt in prompts:
        id = d.admit(prompt)
        d.publish(id)
        d.cache.release(id)
    for prompt in prompts * 3:  # Each onboards its own block and offloads the other's. The driver reads it.
        assert d.run(prompt)[0] == 4
    assert d.cache.stats().secondary_hits == 6


def test_a_short_match_does_not_cost_a_valuable_block():
    d = Driver(3)
    d.run(span(0, 4), retention=at(90))
    d.run(span(10, 17))
    assert d.run([0, 9, 9, 9, 9])[0] == 1
    assert d.run(span(0, 4))[0] == 4
