"""A block store whose slots hold a hash of the token history, and a driver that checks every slot it reads.

A wrong table entry, a missed copy, a block overwritten while shared or a bad tier all show as a wrong hash.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fleetwing.backends.base import KVGroup
from fleetwing.backends.step import NO_BLOCK
from fleetwing.cache.coordinator import GroupPlan, KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.pool import PRIMARY, SECONDARY
from fleetwing.cache.tiers.disk import BlockFolder, DiskTier
from fleetwing.ir.cache_spec import RecurrentSpec, attention_spec

MODULUS = (1 << 61) - 1
STATE = RecurrentSpec()  # in place of a window and its sinks


def chain(previous: int, token: int) -> int:
    return (previous * 1_000_003 + token + 1) % MODULUS


def span(first: int, last: int) -> list[int]:
    return list(range(first, last + 1))


def attended_positions(group: KVGroup, position: int) -> list[int]:
    if group.spec.window is None:
        return list(range(position + 1))
    sinks = min(group.spec.sink_tokens, position + 1)
    return [
        *range(sinks),
        *range(max(position - (group.spec.window - group.spec.sink_tokens) + 1, sinks), position + 1),
    ]


def group(blocks: int, secondary: int = 0, window: int | None = None, sink_tokens: int = 0) -> GroupPlan:
    return GroupPlan(attention_spec(window, sink_tokens), blocks, secondary)


def attention_work(spec):
    """What a cost model asks of a cache with one such group."""
    cache = KVCacheCoordinator([GroupPlan(spec, 1)], None, block_tokens=32, step_tokens=1)
    return cache.attention_work


class SlotStore:
    """A block store with one integer a slot."""

    fingerprint = "slots"

    def __init__(self, block_tokens: int, windows: Sequence[tuple[int | None, int]]) -> None:
        self.block_tokens = block_tokens
        self.groups = [
            KVGroup(each if each == STATE else attention_spec(*each), 1, 8 * block_tokens) for each in windows
        ]

    def allocate(self, blocks):
        self.pools = [np.zeros((count, self.block_tokens), np.int64) for count in blocks]

    def copy_block(self, group, source, target, tokens):
        assert source != target
        self.pools[group][target, :tokens] = self.pools[group][source, :tokens]

    def export_blocks(self, group, blocks):
        return self.pools[group][list(blocks)].view(np.uint8)

    def import_blocks(self, group, blocks, data):
        self.pools[group][list(blocks)] = data.view(np.int64)

    def read(self, group: int, table: list[int], position: int) -> int:
        block = table[position // self.block_tokens]
        assert block != NO_BLOCK
        return int(self.pools[group][block, position % self.block_tokens])

    def write(self, group: int, table: list[int], position: int, value: int) -> None:
        block = table[position // self.block_tokens]
        assert block != NO_BLOCK
        self.pools[group][block, position % self.block_tokens] = value


class Driver:
    """Plays the engine's part, in the scenarios' words: admit, publish, gen, release and run."""

    def __init__(self, *groups: GroupPlan | int, block=4, step=1 << 20, folder=None, **options) -> None:
        plans = [group(each) if isinstance(each, int) else each for each in groups]
        self.store = SlotStore(block, [(plan.spec.window, plan.spec.sink_tokens) for plan in plans])
        self.store.allocate([plan.blocks for plan in plans])
        self.now, self._step = 0.0, step
        self.disk = DiskTier(BlockFolder(folder, 1 << 30), self.store) if folder else None
        self.cache = KVCacheCoordinator(
            plans,
            self.store,
            block_tokens=block,
            step_tokens=step,
            disk=self.disk,
            clock=lambda: self.now,
            **options,
        )
        self._ids = itertools.count()
        self._scopes = {}

    @property
    def held(self) -> int:
        return self.cache.stats().held_blocks

    @property
    def free(self) -> int:
        return self.cache.stats().free_blocks

    def seq(self, id):
        return self.cache.live[id]

    def reused(self, id) -> int:
        return self.seq(id).reused

    def events(self):
        self.cache.refresh()
        return self.cache.events.read(0)

    def admit(
        self, tokens, *, adapter=None, salt=None, user=None, extra=(), budget=math.inf, **options
    ) -> int:
        id = next(self._ids)
        names = {"adapter": adapter, "salt": salt, "user": user, "shared_length": 5, "extra_ids": extra}
        hashes = TokenHashes(list(tokens), self.cache.block_tokens, **names)
        seq = self.cache.admit(id, hashes, **options)
        self.cache.allocate_slots(id, min(len(hashes.tokens) - seq.length, budget, self._step))
        self._scopes[id] = (hash((adapter, salt)), extra)
        self.compute(id, seq.reused)
        return id

    def fork(self, id) -> int:
        self.cache.commit(id, self.seq(id).length)
        twin = next(self._ids)
        self.cache.fork(id, twin, self.seq(id).hashes.copy())
        self._scopes[twin] = self._scopes[id]
        return twin

    def reparent(self, id, parent) -> None:
        own, other = self.seq(id).hashes, self.seq(parent).hashes
        self.cache.reparent({id: parent})
        own.follow(other, own.common_length(other))

    def allocate_slots(self, id, count) -> None:
        start = self.seq(id).length
        self.cache.allocate_slots(id, count)
        self.compute(id, start)

    def gen(self, id, *tokens) -> None:
        """Appends each token and grows by one. What came before it is computed by then."""
        for token in tokens:
            seq = self.seq(id)
            self.cache.commit(id, seq.length)
            seq.hashes.tokens.append(token)
            self.allocate_slots(id, 1)

    def publish(self, id) -> None:
        seq = self.seq(id)
        self.cache.commit(id, max(seq.length - 1, seq.computed))

    def release(self, *ids) -> None:
        for id in ids:
            self.publish(id)
            self.cache.release(id)
        if not self.cache.live:
            assert self.held == 0

    def run(self, tokens, *generated, **options) -> tuple[int, int]:
        """Gives the tokens reused, and the blocks held just before the release."""
        id = self.admit(tokens, **options)
        self.gen(id, *generated)
        result = self.reused(id), self.held
        self.release(id)
        return result

    def expected(self, id) -> list[int]:
        scope, extra = self._scopes[id]
        cells = itertools.zip_longest(self.seq(id).hashes.tokens, extra, fillvalue=0)
        return list(itertools.accumulate(map(hash, cells), chain, initial=scope))[1:]

    def compute(self, id, start) -> None:
        """Fills the slots from `start` on, as a step would, after checking those that it reads."""
        seq, values = self.seq(id), self.expected(id)
        self.verify(id, start)
        for group, table in enumerate(seq.tables):
            for position in range(start, seq.length):
                block = table.blocks[position // self.cache.block_tokens]
                assert block.holders == 1 and not block.hash, "a shared block is about to be written"
                self.store.write(group, table.block_ids, position, values[position])

    def verify(self, id, next_position) -> None:
        seq, values = self.seq(id), self.expected(id)
        for group, table in enumerate(seq.tables):
            for position in attended_positions(self.store.groups[group], next_position)[:-1]:
                assert self.store.read(group, table.block_ids, position) == values[position]

    def audit(self) -> None:
        """Every slot has exactly one owner, and every count agrees with the blocks themselves."""
        for group, pool in enumerate(self.cache.pools):
            tables = [seq.tables[group] for seq in self.cache.live.values()]
            holds = [block for table in tables for block in table.blocks.values()]
            stored = list(pool.tree.by_hash.values())
            primary = {block for block in holds + stored if block.level == PRIMARY}
            assert all(block.holders == holds.count(block) for block in holds + stored)
            assert all(block.level == PRIMARY for block in holds)
            assert sorted([block.block_id for block in primary] + pool._blank) == list(range(pool.size))
            assert pool.cached == len(primary) - len(set(holds))
            assert (
                pool.secondary_used
                == sum(block.level == SECONDARY for block in stored)
                <= pool.secondary_size
            )
            for table in tables:
                live = {index: slot for index, slot in enumerate(table.block_ids) if slot != NO_BLOCK}
                assert list(live.items()) == [
                    (index, block.block_id) for index, block in table.blocks.items()
                ]
