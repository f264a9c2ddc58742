"""Pools, forks, prefix reuse and keys: scenarios K1 to K9, K24 and K25."""

import random

import pytest
from cache.harness import Driver, group, span

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.cache.hashing import HASH_BYTES, TokenHashes, hash_fields, hash_key
from fleetwing.cache.pool import SortedKeys
from fleetwing.engine.memory import apportion

T = [*span(100, 105), 0, 1, 2]
E1, E2, E3 = [1, 1, 2, 2, 3, 3], [4, 4, 5, 5, 6, 6], [1, 1, 2, 2, 4, 4]


def beams(d, length, width):
    first = d.admit(range(length))
    return [first, *(d.fork(first) for _ in range(width - 1))]


def test_k1_beams_share_the_prompt_until_they_write():
    d = Driver(24, block=64, reuse=False)
    shared = beams(d, 192, 8)
    assert d.held == 3
    assert len({tuple(d.seq(id).tables[0].block_ids) for id in shared}) == 1
    with pytest.raises(ValueError, match="already"):
        d.cache.admit(shared[0], TokenHashes([1], 64))
    d.release(*shared)

    for held in (10, 20):
        for id in beams(d, 191, 8):
            d.gen(id, id)
            assert len(d.seq(id).tables[0].block_ids) == 3
        assert d.held == held
    with pytest.raises(ValueError, match="already"):
        d.cache.admit(id, TokenHashes([1], 64))
    with pytest.raises(OutOfBlocks):
        for id in beams(d, 191, 8):
            d.gen(id, id)


def test_k2_blocks_survive_the_secondary_tier_and_a_partial_copy_leaves_other_slots_alone():
    d = Driver(group(4, 4), block=8)
    assert d.run(span(0, 16)) == (0, 3)
    d.run(span(100, 131))
    first = d.admit(span(0, 16))
    assert (d.reused(first), d.cache.stats().secondary_hits) == (16, 2)
    d.publish(first)

    pool = d.store.pools[0]
    before = pool.copy()
    seq = d.cache.admit(-1, TokenHashes(span(0, 11), 8))
    d.cache.allocate_slots(-1, 1)
    source, target = d.seq(first).tables[0].block_ids[1], seq.tables[0].block_ids[1]
    assert seq.reused == 11 and source != target
    assert list(pool[target]) == [*before[source, :3], *before[target, 3:]]
    assert list(pool[source]) == list(before[source])


def test_k3_split_between_windows():
    assert apportion(16384, [4096]) == [16384]
    assert apportion(16384, [1024 * 1, 4096 * 3, 8192 * 2]) == [565, 6780, 9039]


def test_k5_full_and_partial_reuse():
    d = Driver(8)
    assert d.run(span(0, 8), 9, 10) == (0, 3)
    assert d.run(span(0, 8), 9, 10) == (8, 3)

    first = d.admit(span(0, 9))
    assert (d.reused(first), d.held) == (9, 3)
    second = d.admit(span(0, 10))
    d.gen(second, 10)
    assert (d.reused(second), d.held) == (10, 4)
    d.release(first)
    assert d.held == 3
    d.release(second)

    first = d.admit(span(0, 4))
    d.gen(first, 5)
    assert (d.reused(first), d.held) == (4, 2)
    second = d.admit([*span(0, 9), 11])
    d.gen(second, 11)
    assert (d.reused(second), d.held) == (10, 4)
    d.release(first, second)

    cut = d.admit([*span(0, 9), 12])
    assert (d.reused(cut), d.held) == (10, 3)
    d.cache.roll_back(cut, 2)
    d.release(cut)
    assert d.run([*span(0, 9), 12]) == (10, 3)

    assert d.run([0] * 31, 0) == (1, 8)
    assert d.run([0], 0) == (0, 1)


def test_k6_extra_ids():
    d = Driver(16)
    assert d.run(T, 3, 4, extra=E1) == (0, 3)
    assert d.run(T, 3, 4, extra=E1) == (8, 3)
    first, second = d.admit(T, extra=E1), d.admit([*T, 3, 4], extra=E1)
    d.gen(first, 3)
    d.gen(second, 5)
    assert (d.reused(first), d.reused(second), d.held) == (8, 10, 4)
    d.release(first)
    assert d.held == 3
    d.release(second)
    assert (d.reused(d.admit(T, extra=E2)), d.held) == (0, 3)
    assert (d.reused(d.admit(T, extra=E3)), d.held) == (4, 6)


def test_k7_adapters():
    d = Driver(16)
    assert d.run(span(0, 8), 9, 10, adapter="0") == (0, 3)
    assert d.run(span(0, 8), 9, 10, adapter="0") == (8, 3)
    first, second = d.admit(span(0, 8), adapter="0"), d.admit(span(0, 10), adapter="0")
    d.gen(first, 9)
    d.gen(second, 10)
    assert (d.reused(first), d.reused(second), d.held) == (8, 10, 4)
    d.release(first, second)
    assert d.run(span(0, 8), 9, adapter="1") == (0, 3)
    assert d.run([*span(0, 9), 11], 11, adapter="1") == (9, 3)
    assert d.run(span(0, 4), 5, adapter="0") == (4, 2)
    assert d.run(span(0, 8), 9) == (0, 3)


def test_k8_adapters_and_extra_ids():
    d = Driver(16)
    assert d.run(T, 3, 4, extra=E1, adapter="1")[0] == 0
    assert d.run(T, 3, 4, extra=E1, adapter="2")[0] == 0
    first, second = d.admit(T, extra=E1, adapter="1"), d.admit([*T, 3, 4], extra=E1, adapter="2")
    d.gen(first, 3)
    d.gen(second, 5)
    assert (d.reused(first), d.reused(second), d.held) == (8, 10, 6)
    d.release(first, second)
    assert (d.reused(d.admit(T, extra=E2, adapter="1")), d.held) == (0, 3)
    assert (d.reused(d.admit(T, extra=E3, adapter="1")), d.held) == (4, 6)
    assert (d.reused(d.admit(T, extra=E3, adapter="2")), d.held) == (4, 9)


def test_k9_statistics():
    d = Driver(16)
    for expected in ((0, 3, 3, 3), (2, 1, 1, 1)):
        id = d.admit(span(0, 8))
        stats = d.seq(id).stats
        assert (
            stats.reused_blocks,
            stats.allocated_blocks,
            stats.new_blocks,
            stats.missed_blocks,
        ) == expected
        d.release(id)
    assert stats.hit_rate == pytest.approx(2 / 3)
    assert d.cache.stats().hit_rate == pytest.approx(8 / 18)


def prompt_hashes(seq):
    """Each block's hash, with its predecessor's."""
    hashes = seq.hashes
    indices = range(len(seq.tables[0].block_ids))
    return [(hash_key(hashes.key(index, seq.length)), hashes.hash(index - 1)) for index in indices]


def find(d, block_hash):
    """The slot and the predecessor's hash of each block, stored or live, that has this hash."""
    stored = d.cache.pools[0].tree.by_hash.get(block_hash)
    found = {(stored.block_id, stored.key[:HASH_BYTES])} if stored else set()
    for seq in d.cache.live.values():
        for block, (own, before) in zip(seq.tables[0].blocks.values(), prompt_hashes(seq), strict=True):
            if not block.hash and own == block_hash:
                found.add((block.block_id, before))
    return list(found)


def test_k24_live_blocks_are_found_by_hash_with_reuse_off():
    d = Driver(16, reuse=False)
    id = d.admit(span(1000, 1015))
    hashes = prompt_hashes(d.seq(id))
    for slot, (block_hash, before) in zip(d.seq(id).tables[0].block_ids, hashes, strict=True):
        assert find(d, block_hash) == [(slot, before)]
    d.release(id)
    assert [find(d, block_hash) for block_hash, _ in hashes] == [[]] * 4


def test_k25_blocks_are_found_by_hash_with_reuse_on():
    d = Driver(16)
    id = d.admit(span(1000, 1015))
    noted = prompt_hashes(d.seq(id))
    d.release(id)
    id = d.admit(span(1000, 1019))
    assert (d.reused(id), d.held) == (15, 5)
    hashes = prompt_hashes(d.seq(id))
    assert hashes[:4] == noted
    for slot, (block_hash, before) in zip(d.seq(id).tables[0].block_ids, hashes, strict=True):
        assert find(d, block_hash) == [(slot, before)]
    assert find(d, bytes(16)) == []


def test_a_salt_keeps_caches_apart():
    d = Driver(32)
    scopes = [{}, {"salt": ""}, {"salt": "a"}, {"adapter": "a"}, {"salt": "\ud800"}]
    assert [d.run(span(0, 8), **scope)[0] for scope in scopes] == [0] * 5
    assert [d.run(span(0, 8), **scope)[0] for scope in scopes] == [8] * 5


def test_fields_cannot_run_into_each_other():
    assert hash_fields(adapter="a", salt="b") != hash_fields(adapter="asalt:1:b")
    assert hash_fields(adapter="ab", salt="") != hash_fields(adapter="a", salt="b")


def test_discarded_tokens_never_match():
    d = Driver(8)
    id = d.admit(span(0, 9))
    d.cache.roll_back(id, 4)
    d.cache.commit(id, 6)
    d.cache.release(id)
    assert d.run(span(0, 9))[0] == 6


def test_a_longer_block_replaces_its_own_start():
    d = Driver(8)
    for last in (1, 2, 3, 4):
        d.run(span(0, last))
    assert d.cache.stats().cached_blocks == 1


def test_bad_calls_raise():
    d = Driver(8)
    id = d.admit(span(0, 5))
    for call in (d.cache.roll_back, d.cache.commit):
        with pytest.raises(ValueError, match="Cannot"):
            call(id, 7)
    with pytest.raises(ValueError, match="fork"):
        d.cache.fork(id, 99, d.seq(id).hashes.copy())
    with pytest.raises(KeyError):
        d.cache.release(99)


def test_sorted_keys_agree_with_a_sorted_list_as_runs_split_and_empty():
    rng = random.Random(0)
    keys, ordered = SortedKeys(), sorted({rng.randbytes(4) for _ in range(3000)})
    for key in rng.sample(ordered, len(ordered)):
        keys.add(key)
    while ordered:
        at = rng.choice([0, len(ordered) // 2, len(ordered) - 1])
        key = ordered.pop(at)
        below, above = ordered[at - 1] if at else b"", ordered[at] if at < len(ordered) else b""
        assert keys.around(key) == (below, key)
        keys.remove(key)
        assert keys.around(key) == (below, above)
