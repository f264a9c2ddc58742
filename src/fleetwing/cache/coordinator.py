"""The cache as the scheduler sees it: admit, then grow and commit each step, then release."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from fleetwing.cache.admission import can_all_finish, require_room, take_match
from fleetwing.cache.blocks import OutOfBlocks, SequenceBlocks
from fleetwing.cache.capacity import Geometry
from fleetwing.cache.events import CacheCreated, CacheStats, EventStream, RequestStats
from fleetwing.cache.hashing import HASH_BYTES, TokenHashes, hash_key
from fleetwing.cache.matching import Match, find_match, match_shipment
from fleetwing.cache.pool import PRIMARY, BlockMover, BlockPool
from fleetwing.cache.table import BlockTable
from fleetwing.cache.tiers.disk import DiskTier
from fleetwing.cache.tiers.transfer import KVTransfer
from fleetwing.params import Retention


class GroupPlan(NamedTuple):
    blocks: int
    secondary_blocks: int = 0
    window: int | None = None
    sink_tokens: int = 0


class KVCacheCoordinator:
    """One thread calls it, except that any may read `events` and `stats`. A call that raises changes nothing.

    `step_tokens` is the most that a sequence grows by between two commits.
    """

    def __init__(
        self,
        groups: Sequence[GroupPlan],
        mover: BlockMover,
        *,
        block_tokens: int,
        step_tokens: int,
        reuse: bool = True,
        disk: DiskTier | None = None,
        event_capacity: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.block_tokens = block_tokens
        self.reuse = reuse
        self.disk = disk
        self.events = EventStream(event_capacity)
        self.live: dict[int, SequenceBlocks] = {}
        self.pools = [
            BlockPool(
                group, Geometry(block_tokens, window, sinks), size, secondary_size, mover, self.events, clock
            )
            for group, (size, secondary_size, window, sinks) in enumerate(groups)
        ]
        self._step_tokens = step_tokens
        self._counts: Counter[str] = Counter()
        sizes = tuple((pool.size, pool.secondary_size) for pool in self.pools)
        self.events.emit(CacheCreated, block_tokens=block_tokens, blocks=sizes)

    @property
    def free_blocks(self) -> int:
        return sum(pool.free for pool in self.pools)

    def admit(
        self,
        id: int,
        hashes: TokenHashes,
        *,
        limit: int = 0,
        in_chunks: bool = False,
        max_reuse: int | None = None,
        prompt_length: int | None = None,
        retention: Retention | None = None,
        shipment: KVTransfer | None = None,
    ) -> SequenceBlocks:
        """Takes what can be reused of the history. `allocate_slots` then adds slots for the rest.

        It succeeds only if every live sequence can still reach its limit, and this one the greater of
        `limit` and its present length. `prompt_length` says where generated tokens start, if it has any.
        Past its present length it grows by one token a step, unless `in_chunks`.
        A `shipment`, checked against this history, is taken even if reuse is off.
        """
        self._require_unused(id)
        known = len(hashes.tokens)
        limit = max(limit, known)
        chunked = limit if in_chunks else known
        geometries = [pool.geometry.after_source(hashes.source_length) for pool in self.pools]
        peaks = [each.request_blocks(chunked, limit - chunked, self._step_tokens) for each in geometries]
        while True:
            match = match_shipment(self.pools, hashes, shipment, known - 1) if shipment else None
            match = match or self._find(hashes, max_reuse)
            tables = list(map(BlockTable, self.pools, geometries))
            lease = SequenceBlocks(hashes, tables, prompt_length or known, retention, limit, peaks)
            require_room(lease, match, self.live.values())
            hits = take_match(lease, match, self.disk, self.reuse)
            if hits is not None:  # Otherwise a bad file is now gone, and the next match will be shorter.
                break
        reused = match.tokens - (match.tokens % self.block_tokens if hashes.whole_blocks else 0)
        self._counts.update(hits, queried=known, reused=reused, missed=lease.stats.missed_blocks)
        self.live[id] = lease
        return lease

    def allocate_slots(self, id: int, tokens: int) -> None:
        """Adds slots. A block that others can read is copied before it is written."""
        lease = self.live[id]
        length = lease.length + tokens
        if length > lease.writable and tokens:
            needs = [table.blocks_to_grow(lease.length, length) for table in lease.tables]
            for table, need in zip(lease.tables, needs, strict=True):
                # A block that only the tree shares can make way for its own copy.
                last = table.blocks.get(lease.length // self.block_tokens)
                if need > table.pool.free + bool(last and last.hash and last.holders == 1):
                    raise OutOfBlocks(f"{need} more blocks are needed, and {table.pool.free} are free")
            for table, need in zip(lease.tables, needs, strict=True):
                again = max(table.geometry.blocks(min(lease.rewound_from, length)) - len(table.slots), 0)
                lease.stats.allocated_blocks += need - again
                lease.stats.new_blocks += max(min(need, table.pool.blank) - again, 0)
                table.allocate_slots(lease.length, length)
            lease.writable = length + -length % self.block_tokens
        lease.length = length

    def commit(self, id: int, computed: int) -> None:
        """Records that the first `computed` tokens are final and their slots filled.

        Their full blocks become reusable, and blocks that have left a window are given back.
        """
        lease = self.live[id]
        before = lease.computed
        if not before <= computed <= min(lease.length, len(lease.hashes.tokens)):
            raise ValueError(f"Cannot commit {computed} tokens: {before} are, and {lease.length} have slots")
        lease.computed = computed
        if computed < lease.quiet_until:
            return
        filled = range(before // self.block_tokens, computed // self.block_tokens)
        keys = [(index, lease.hashes.key(index, computed)) for index in filled] if self.reuse else []
        lease.quiet_until = (filled.stop + 1) * self.block_tokens
        for table in lease.tables:
            table.store(lease.hashes, keys, lease.worth)
            if self.disk:
                self.disk.keep(table.pool.group, (table.blocks[index] for index in filled))
            table.slide(before, computed if lease.slides_to is None else min(computed, lease.slides_to))
            if next_pass := table.geometry.next_pass(computed):
                lease.quiet_until = min(lease.quiet_until, next_pass)

    def roll_back(self, id: int, tokens: int) -> None:
        """Removes the last slots. The owner may then replace the history's tokens from there on."""
        lease = self.live[id]
        length = lease.length - tokens
        if not 0 <= length <= lease.length:
            raise ValueError(f"Cannot rewind {tokens} of {lease.length} tokens")
        for table in lease.tables:
            if length and len(table.geometry.passed(length)) < len(table.geometry.passed(lease.computed)):
                raise ValueError(f"Cannot rewind to {length} tokens: its window has been given back")
        for table in lease.tables:
            table.truncate(length)
        lease.hashes.forget_from(length)
        lease.rewound_from = max(lease.rewound_from, lease.length)
        lease.length, lease.computed = length, min(lease.computed, length)
        lease.writable = lease.quiet_until = 0

    def fork(self, id: int, new_id: int, hashes: TokenHashes) -> SequenceBlocks:
        """A second sequence with the same computed tokens and limit, and `hashes`, a copy of the first's.

        It takes no block until it grows, but succeeds only if every live sequence can still reach its limit.
        """
        self._require_unused(new_id)
        lease = self.live[id]
        if lease.computed < lease.length:
            raise ValueError("Cannot fork a sequence that has slots still to be filled")
        lease.writable = 0
        tables = [table.fork() for table in lease.tables]
        twin = replace(lease, hashes=hashes, tables=tables, stats=RequestStats())
        self.live[new_id] = twin
        if twin.limit > twin.length and not can_all_finish(self.pools, self.live.values()):
            self.discard(new_id)
            raise OutOfBlocks("The blocks that a fork would need are promised to other sequences")
        return twin

    def seal(self, id: int) -> None:
        """Makes every computed token reusable, those of a partly filled block too, and keeps holding them."""
        lease = self.live[id]
        if not self.reuse:
            return
        full, tail = divmod(lease.computed, self.block_tokens)
        for table in lease.tables:
            table.truncate(lease.computed)
            # While a fork may still append to the block, storing it is left to that fork.
            if tail and table.blocks[full].holders == 1:
                table.store(lease.hashes, [(full, lease.hashes.key(full, lease.computed))], lease.worth)
            if self.disk:  # Last to first, so that a chain is trimmed from its end.
                blocks = (block for index, block in reversed(table.blocks.items()) if index < full)
                self.disk.keep(table.pool.group, blocks)
        lease.length = lease.limit = lease.computed
        lease.writable = 0

    def release(self, id: int) -> None:
        self.seal(id)
        self.discard(id)

    def discard(self, id: int) -> None:
        """Releases a sequence without storing its partly filled block."""
        for table in self.live.pop(id).tables:
            table.truncate(0)

    def forget(self) -> None:
        """Ends every lease and empties the tiers in memory. It holds even after a call that broke off."""
        self.live.clear()
        for pool in self.pools:
            pool.forget()
        if self.disk:
            self.disk.backlog.clear()

    def refresh(self) -> None:
        """Housekeeping, once a step: expires priorities, feeds the disk and makes events readable."""
        for pool in self.pools:
            if pool.deadlines:
                pool.expire()
        if self.disk:
            self.disk.drain()
        self.events.flush()

    def count_cached(self, hashes: TokenHashes, max_reuse: int | None) -> int:
        """How many of its tokens `admit` would find now."""
        return self._find(hashes, max_reuse).tokens

    def is_being_computed(self, hashes: TokenHashes, live: Iterable[SequenceBlocks]) -> bool:
        """Whether one of these is about to fill a new block, which this history could then reuse."""
        reusable = (len(hashes.tokens) - 1) // self.block_tokens if self.reuse else 0
        for lease in live:
            index = lease.computed // self.block_tokens
            if index < min(len(lease.hashes.tokens) // self.block_tokens, reusable):
                name = hashes.hash(index)
                if lease.hashes.hash(index) == name and any(
                    name not in each.tree.by_hash for each in self.pools
                ):
                    return True
        return False

    def find(self, group: int, block_hash: bytes) -> list[tuple[int, bytes]]:
        """The slot and the predecessor's hash of each primary block, stored or live, that has this hash."""
        found = {}
        if (stored := self.pools[group].tree.by_hash.get(block_hash)) and stored.level == PRIMARY:
            found[stored.slot] = stored.key[:HASH_BYTES]
        for lease in self.live.values():
            for index, block in lease.tables[group].blocks.items():
                if not block.hash and index * self.block_tokens < len(lease.hashes.tokens):
                    key = lease.hashes.key(index, lease.length)
                    if hash_key(key) == block_hash:
                        found[block.slot] = key[:HASH_BYTES]
        return list(found.items())

    def stats(self, preemptions: int = 0) -> CacheStats:
        total = sum(pool.size for pool in self.pools)
        cached = sum(pool.cached for pool in self.pools)
        blank = sum(pool.blank for pool in self.pools)
        counts = self._counts
        return CacheStats(
            block_tokens=self.block_tokens,
            total_blocks=total,
            held_blocks=total - cached - blank,
            free_blocks=cached + blank,
            cached_blocks=cached,
            blank_blocks=blank,
            secondary_blocks=sum(pool.secondary_size for pool in self.pools),
            secondary_used_blocks=sum(pool.secondary_used for pool in self.pools),
            queried_tokens=counts["queried"],
            reused_tokens=counts["reused"],
            primary_hits=counts["primary"],
            secondary_hits=counts["secondary"],
            disk_hits=counts["disk"],
            misses=counts["missed"],
            evictions=sum(pool.evictions for pool in self.pools),
            preemptions=preemptions,
        )

    def _find(self, hashes: TokenHashes, max_reuse: int | None) -> Match:
        known = len(hashes.tokens)
        # The last token is always computed, for its logits.
        most = min(known - 1, known if max_reuse is None else max_reuse) if self.reuse else 0
        return find_match(self.pools, hashes, most, self.disk.has if self.disk else lambda *_: False)

    def _require_unused(self, id: int) -> None:
        if id in self.live:
            raise ValueError(f"Sequence {id} is already in the cache")
