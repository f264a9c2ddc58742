"""Random calls on small caches. The driver checks every slot read, and that no shared block is written."""

import random

import pytest
from cache.harness import Driver, group

from fleetwing.cache.blocks import OutOfBlocks
from fleetwing.cache.hashing import key_tokens
from fleetwing.params import Retention, RetentionRange

LAYOUTS = {
    "plain": [group(12)],
    "secondary": [group(10, 5)],
    "one secondary block": [group(8, 1)],
    "sinks": [group(10, 3, 9, 2)],
    "mixed": [group(8, 2, 6), group(14, 3)],
}
STEP = 6


class Walk:
    def __init__(self, groups, seed, folder, reserve):
        self.d = Driver(*groups, step=STEP, folder=folder, event_capacity=1 << 16)
        self.rng = random.Random(seed)
        self.reserve = reserve
        self.seen = [[]]
        self.mirror = {}
        self.next_event = 0

    def tokens(self, most):
        return self.rng.choices(range(3), k=self.rng.randint(1, most))

    def admit(self, _):
        rng = self.rng
        old = rng.choice(self.seen[-12:])
        prompt = old[: rng.choice([rng.randint(0, 24), 24])] + self.tokens(8)
        ranges = [RetentionRange(rng.randrange(8), None, rng.choice([10, 90]), rng.choice([None, 3]))]
        self.d.admit(
            prompt,
            salt=rng.choice([None, None, "other"]),
            user=rng.choice([None, None, "", "one"]),
            budget=rng.randint(1, STEP),
            limit=len(prompt) + rng.randrange(12) if self.reserve else 0,
            retention=rng.choice([None, Retention(ranges=ranges, decode_priority=rng.choice([None, 60]))]),
        )

    def step(self, id):
        seq = self.d.seq(id)
        if seq.computed < seq.length:
            self.d.cache.commit(id, seq.length)
        elif gap := len(seq.hashes.tokens) - seq.length:
            self.d.allocate_slots(id, self.rng.randint(1, min(gap, STEP)))
        elif not self.reserve:
            seq.hashes.tokens += self.tokens(3)
        elif seq.length < seq.limit:
            seq.hashes.tokens += self.tokens(1)

    def fork(self, id):
        seq = self.d.seq(id)
        if seq.computed == seq.length:
            self.d.fork(id)

    def roll_back(self, id):
        seq = self.d.seq(id)
        self.d.cache.roll_back(id, self.rng.randint(0, 6))
        seq.hashes.tokens[seq.length :] = self.tokens(3)

    def seal(self, id):
        self.d.cache.seal(id)

    def release(self, id):
        self.seen.append(self.d.seq(id).hashes.tokens)
        self.d.cache.release(id)

    def tree(self):
        return {
            (pool.group, block.hash.hex()): [key_tokens(block.key), block.level, block.retention.priority]
            for pool in self.d.cache.pools
            for block in pool.tree.by_hash.values()
        }

    def state(self):
        cache = self.d.cache
        live = {
            id: (seq.length, seq.computed, [table.block_ids.copy() for table in seq.tables])
            for id, seq in cache.live.items()
        }
        order = [[block.released for block in pool.tree.by_hash.values()] for pool in cache.pools]
        return self.tree(), live, order, cache.stats(), [pool.tobytes() for pool in self.d.store.pools]

    def follow_events(self):
        for event in self.d.events():
            assert event.id == self.next_event
            self.next_event += 1
            if event.kind == "stored":
                for block in event.blocks:
                    assert (event.group, block.hash) not in self.mirror
                    self.mirror[event.group, block.hash] = [block.tokens, block.level, block.priority]
            elif event.kind == "removed":
                for block_hash in event.hashes:
                    del self.mirror[event.group, block_hash]
            elif event.kind == "updated":
                field, (old, new) = (1, event.level) if event.level else (2, event.priority)
                assert self.mirror[event.group, event.hash][field] == old
                self.mirror[event.group, event.hash][field] = new

    def move(self):
        d, rng = self.d, self.rng
        moves = [self.admit] * 2 + [self.step] * 12 + [self.release] * 2 + [self.fork]
        if not self.reserve:
            moves += [self.roll_back, self.seal]
        move = rng.choice(moves) if d.cache.live else self.admit
        before = self.state()
        try:
            move(rng.choice(list(d.cache.live) or [None]))
        except (OutOfBlocks, ValueError):
            assert not self.reserve or move in (self.admit, self.fork), "a promise was broken"
            assert self.state() == before
        d.now += 1
        self.follow_events()
        assert self.mirror == self.tree()
        d.audit()
        for id, seq in d.cache.live.items():
            d.verify(id, seq.computed)
        if d.disk:
            d.disk.flush()


@pytest.mark.parametrize("mode", ["fill", "reserve", "disk"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("seed", range(2))
def test_random_calls_keep_every_invariant(seed, layout, mode, tmp_path):
    walk = Walk(LAYOUTS[layout], seed, tmp_path if mode == "disk" else None, reserve=mode == "reserve")
    for _ in range(500):
        walk.move()
    walk.d.release(*walk.d.cache.live)
    stats = walk.d.cache.stats()
    assert stats.held_blocks == 0 and stats.primary_hits and stats.evictions
    if walk.d.disk:
        walk.d.disk.close()


@pytest.mark.parametrize("reuse", [True, False])
@pytest.mark.parametrize("window", [(), (9, 2)])
def test_a_reparented_sequence_holds_what_a_fork_would(window, reuse):
    d, rng = Driver(group(64, 0, *window), reuse=reuse), random.Random(0)
    first = d.admit(range(10))
    beams = [first, d.fork(first), d.fork(first)]
    for _ in range(60):
        for id in beams:
            d.gen(id, rng.randrange(2))
            d.cache.commit(id, d.seq(id).length)
        if rng.random() < 0.25:  # Rarely, so that they differ in several blocks, or in a whole window.
            d.reparent(*(pair := rng.sample(beams, 2)))
            own, parent = map(d.seq, pair)
            assert own.tables[0].block_ids == parent.tables[0].block_ids
            assert own.hashes.key_of_end(own.length) == parent.hashes.key_of_end(own.length)
        d.audit()
    d.release(*beams)


def test_a_reparented_sequence_is_discarded_if_it_would_break_a_promise():
    d = Driver(4)
    first = d.admit(range(5), limit=8)
    second = d.fork(first)
    for id in (first, second):
        d.gen(id, id)
        d.cache.commit(id, 6)
    d.admit([9], limit=4)
    d.cache.reparent({second: first})  # Each of the two is counted as having to copy the shared block.
    assert first in d.cache.live and second not in d.cache.live
    d.audit()
