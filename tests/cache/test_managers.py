"""The coordinator against its managers: groups that disagree, and a source that stays."""

from cache.harness import Driver, SlotStore, group, span

from fleetwing.backends.step import Step
from fleetwing.cache.coordinator import GroupPlan, KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes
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
