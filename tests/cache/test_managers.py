"""The coordinator against its managers: groups that disagree, and a kind of state that it has never met."""

from dataclasses import dataclass

import pytest
from cache.harness import Driver, SlotStore, group, span

from fleetwing.backends.step import Step
from fleetwing.cache.blocks import BlockTable, OutOfBlocks
from fleetwing.cache.coordinator import GroupPlan, KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes, hash_key
from fleetwing.cache.managers import MANAGERS
from fleetwing.cache.managers.base import CacheHit, CacheManager, Geometry
from fleetwing.cache.tiers.transfer import prefix_name
from fleetwing.ir.cache_spec import CrossAttentionSpec


def coordinator(*plans):
    store = SlotStore(4, [(None, 0)] * len(plans))
    store.allocate([plan.blocks for plan in plans])
    return KVCacheCoordinator(plans, store, block_tokens=4, step_tokens=64)


def compute(cache, id, tokens, **names):
    seq = cache.admit(id, TokenHashes(list(tokens), 4, **names))
    cache.allocate_slots(id, len(tokens) - seq.length)
    cache.commit(id, len(tokens))
    return seq


def test_a_users_hit_may_end_within_a_block_that_another_group_has_whole():
    d = Driver(group(3, window=4), 16)
    d.run(span(0, 6), user="one")
    first = d.cache.pools[0].tree.by_hash.copy()
    # Only the full group goes on to store the whole second block.
    seq = d.cache.admit(9, TokenHashes(span(0, 8), 4, user="one", shared_length=5))
    d.cache.allocate_slots(9, 2)
    seq.computed = 8
    d.cache.managers[1].commit(seq, 6)
    d.cache.discard(9)
    assert d.cache.pools[0].tree.by_hash == first
    assert d.cache.count_cached(TokenHashes(span(0, 8), 4, user="one", shared_length=5), None) == 6


def test_a_source_outlives_the_window_and_the_step_is_told_its_length():
    cache = coordinator(GroupPlan(CrossAttentionSpec(window=4), 16))
    seq = compute(cache, 0, span(0, 29), extra_ids=[7] * 10)
    assert list(seq.tables[0].blocks) == [0, 1, 2, 6, 7]
    cache.fill_step(step := Step([], [0], [], []), [seq])
    assert (step.block_tables, step.source_lengths) == ([[seq.tables[0].block_ids]], [10])
    # A part of a source is reused, but spares nothing, since all of it is encoded again.
    other = cache.admit(1, TokenHashes(span(0, 29), 4, extra_ids=[7] * 8 + [8] * 2))
    assert (other.reused, other.cached_tokens) == (8, 0)


@dataclass(frozen=True)
class StateSpec:
    window = 1


class OneBlock(Geometry):
    def beam_blocks(self, length, step_tokens=1):
        return 1


class StateManager(CacheManager):
    """One block a sequence, whatever its length, which is kept as a snapshot when the sequence ends."""

    @staticmethod
    def geometry_of(spec, block_tokens):
        return OneBlock(block_tokens)

    def longest_hit(self, hashes, tokens, reusable):
        hits = (self.hit_at(hashes, length) for length in range(tokens, 0, -1))
        return next((hit for hit in hits if hit.blocks[0]), CacheHit(0, {}))

    def hit_at(self, hashes, tokens):
        return CacheHit(tokens, {0: self.pool.tree.by_hash.get(hash_key(prefix_name(hashes, tokens)))})

    def lacks(self, block_hash):
        return False

    def blocks_to_admit(self, seq, hit):
        return 1

    def outlook(self, seq):
        return self._is_shared(seq), 1

    def _is_shared(self, seq):
        return seq.tables[self.group].blocks[0].holders > 1

    def take_hit(self, seq, hit, found):
        pool = self.pool
        seq.tables[self.group].put(0, pool.allocate_copy(hit.blocks[0], 4) if hit.tokens else pool.allocate())
        return True

    def check_allocate(self, seq, length):
        if self._is_shared(seq) and not self.pool.free:
            raise OutOfBlocks("No block is free")

    def allocate(self, seq, length):
        if self._is_shared(seq):
            self.pool.release(shared := seq.tables[self.group].blocks[0])
            seq.tables[self.group].put(0, self.pool.allocate_copy(shared, 4))
        return 1 << 30

    def commit(self, seq, before):
        return 1 << 30

    def roll_back(self, seq, length):
        assert length == 0
        self.pool.release(seq.tables[self.group].blocks.pop(0))

    def fork(self, seq):
        self.pool.hold(block := seq.tables[self.group].blocks[0])
        (table := BlockTable(1)).put(0, block)
        return table

    def seal(self, seq):
        table, key = seq.tables[self.group], prefix_name(seq.hashes, seq.computed)
        if not self._is_shared(seq):
            table.put(0, self.pool.store(table.blocks[0], key, None, shields=False, whole=False))

    def blocks_to_send(self, seq, tokens, skip):
        return [0]


def test_a_new_kind_of_state_needs_only_a_spec_and_a_manager(monkeypatch):
    monkeypatch.setitem(MANAGERS, StateSpec, StateManager)
    cache = coordinator(group(32), GroupPlan(StateSpec(), 3))
    for id, length in enumerate((6, 13)):
        assert compute(cache, id, range(length)).reused == 6 * id
        cache.release(id)
    # Attention has 11 of these tokens, but the last snapshot within them is after 6.
    seq = compute(cache, 2, [*range(11), 99, 99])
    assert (seq.reused, [len(table.blocks) for table in seq.tables]) == (6, [4, 1])
    assert cache.blocks_needed(seq.hashes, 40) == 10 + 1
    cache.fork(2, 3, seq.hashes.copy())
    cache.allocate_slots(3, 1)
    assert cache.live[3].tables[1].block_ids != seq.tables[1].block_ids
    compute(cache, 4, [50])
    before = cache.stats()
    with pytest.raises(OutOfBlocks):
        compute(cache, 5, [60])
    cache.fork(4, 6, cache.live[4].hashes.copy())
    with pytest.raises(OutOfBlocks):  # Attention has room for its copy, but must not make it.
        cache.allocate_slots(6, 1)
    assert cache.stats() == before
    for id in (2, 3, 4, 6):
        cache.release(id)
    assert cache.stats().held_blocks == 0
