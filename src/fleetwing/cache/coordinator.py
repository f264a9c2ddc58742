"""The KV cache as the engine sees it.

A sequence is admitted with whatever prefix of it is cached. Each step allocates slots for its next tokens and
commits those that were computed, and in the end it is released. A model's state falls into groups, one for
each `CacheSpec`, and each group has a manager. The coordinator knows no kind of state: it finds the prefix
that all managers agree on, proves that all have room before any acts, and keeps each sequence's counts.
"""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

from fleetwing.backends.base import BlocksLost, BlockStore
from fleetwing.backends.step import Step
from fleetwing.cache.blocks import BlockTable, OutOfBlocks, SequenceBlocks
from fleetwing.cache.events import CacheCreated, CacheStats, EventStream, RequestStats
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.managers import MANAGERS
from fleetwing.cache.managers.base import CacheHit, CacheManager, CacheSetup
from fleetwing.cache.pool import BlockPool
from fleetwing.cache.tiers.disk import DiskTier
from fleetwing.cache.tiers.transfer import KVTransfer, prefix_name
from fleetwing.ir.cache_spec import CacheSpec, widest
from fleetwing.params import Retention


class GroupPlan(NamedTuple):
    """One group's kind, and the sizes of its pool."""

    spec: CacheSpec
    blocks: int
    secondary_blocks: int = 0


class KVCacheCoordinator:
    """The cache of one model. A call that raises changes nothing.

    One thread calls it, except that any may read `events` and `stats`. `step_tokens` is the most that a
    sequence grows by between two commits.
    """

    def __init__(
        self,
        groups: Sequence[GroupPlan],
        store: BlockStore,
        *,
        block_tokens: int,
        step_tokens: int,
        reuse: bool = True,
        disk: DiskTier | None = None,
        event_capacity: int = 0,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.block_tokens = block_tokens
        kinds = [MANAGERS[type(plan.spec)] for plan in groups]
        self.reuse = reuse = reuse and all(kind.keeps_prefixes for kind in kinds)
        self.disk = disk
        self.events = EventStream(event_capacity)
        self.live: dict[int, SequenceBlocks] = {}
        self.pools = [
            BlockPool(group, plan.blocks, plan.secondary_blocks, store, self.events, clock)
            for group, plan in enumerate(groups)
        ]
        longest = widest([plan.spec for plan in groups])
        self.has_snapshots = any(kind.needs_snapshots for kind in kinds)
        setup = CacheSetup(store, block_tokens, disk, reuse, groups[longest].blocks, self.has_snapshots)
        self.managers = [
            kind(plan.spec, pool, setup) for kind, plan, pool in zip(kinds, groups, self.pools, strict=True)
        ]
        # For the cost model. The group that looks furthest back stands for all.
        self.attention_work = self.managers[longest].attention_work
        self._store = store
        self._step_tokens = step_tokens
        self._counts: Counter[str] = Counter()
        sizes = tuple((pool.size, pool.secondary_size) for pool in self.pools)
        self.events.emit(CacheCreated, block_tokens=block_tokens, blocks=sizes)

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
        boundaries: Sequence[int] = (),
        kv_transfer: KVTransfer | None = None,
    ) -> SequenceBlocks:
        """Takes what can be reused of these tokens. `allocate_slots` then adds slots for the rest.

        It succeeds only if every live sequence can still reach its limit, and this one the greater of
        `limit` and its present length. `prompt_length` says where generated tokens start, if it has any.
        Past its present length it grows by one token a step, unless `in_chunks`.
        A `kv_transfer`, checked against these tokens, is taken even if reuse is off.
        """
        self._require_unused(id)
        known = len(hashes.tokens)
        limit = max(limit, known)
        chunked = limit if in_chunks else known
        geometries = [manager.geometry(hashes) for manager in self.managers]
        peaks = [each.request_blocks(chunked, limit - chunked, self._step_tokens) for each in geometries]
        while True:
            hits = self._hits_with(kv_transfer, hashes) if kv_transfer else None
            hits = hits or self._longest_hits(hashes, max_reuse)
            tables = [manager.new_table(peak) for manager, peak in zip(self.managers, peaks, strict=True)]
            seq = SequenceBlocks(hashes, tables, prompt_length or known, retention, limit, boundaries)
            for manager, hit, peak in zip(self.managers, hits, peaks, strict=True):
                headroom = manager.headroom(self.live.values())
                self._require_room(manager, manager.blocks_to_admit(seq, hit) + headroom, peak + headroom)
            found: Counter[str] = Counter()
            if all(each.take_hit(seq, hit, found) for each, hit in zip(self.managers, hits, strict=True)):
                break
            for manager in self.managers:  # A bad file is now gone, so the next hit will be shorter.
                manager.roll_back(seq, 0)
        seq.reused = seq.length = seq.computed = hits[0].tokens
        seq.cached_tokens = hashes.reportable(min(manager.saved_tokens(seq) for manager in self.managers))
        seq.stats.reused_blocks = found.total()
        self._counts.update(
            found, queried=known, reused=hashes.reportable(seq.reused), missed=seq.stats.missed_blocks
        )
        self.live[id] = seq
        return seq

    def allocate_slots(self, id: int, tokens: int) -> None:
        """Adds slots for so many more tokens, or raises `OutOfBlocks`."""
        seq = self.live[id]
        length = seq.length + tokens
        if length > seq.writable and tokens:
            for manager in self.managers:
                manager.check_allocate(seq, length)
            seq.writable = min(manager.allocate(seq, length) for manager in self.managers)
        seq.length = length

    def fill_step(self, step: Step, batch: Sequence[SequenceBlocks]) -> None:
        """Gives a step its block tables, and whatever else the groups' kernels need. It must then run.

        It has its rows and trees already, and `batch` is its sequences.
        """
        for manager in self.managers:
            manager.fill_step(step, batch)

    def commit(self, id: int, computed: int) -> None:
        """Records that the first `computed` tokens are final, and their slots filled and reusable."""
        seq = self.live[id]
        before = seq.computed
        if not before <= computed <= min(seq.length, len(seq.hashes.tokens)):
            raise ValueError(f"Cannot commit {computed} tokens: {before} are, and {seq.length} have slots")
        seq.computed = computed
        if computed >= seq.quiet_until:
            seq.quiet_until = min(manager.commit(seq, before) for manager in self.managers)
            self._keep_ends(seq)

    def keep_path(self, id: int, nodes: int, path: Sequence[int]) -> None:
        """Of a tree in the last so many slots, makes `path` the next tokens, and gives up the other slots."""
        seq = self.live[id]
        for manager in self.managers:
            manager.keep_path(seq, seq.length - nodes, path)
        if len(path) < nodes:
            self.roll_back(id, nodes - len(path))

    def roll_back(self, id: int, tokens: int) -> None:
        """Removes the last slots. The owner may then replace the sequence's tokens from there on."""
        seq = self.live[id]
        length = seq.length - tokens
        if not 0 <= length <= seq.length:
            raise ValueError(f"Cannot roll back {tokens} of {seq.length} tokens")
        for manager in self.managers:
            manager.check_roll_back(seq, length)
        for manager in self.managers:
            manager.roll_back(seq, length)
        seq.hashes.forget_from(length)
        seq.rolled_back_from = max(seq.rolled_back_from, seq.length)
        seq.length, seq.computed = length, min(seq.computed, length)
        seq.writable = seq.quiet_until = 0

    def fork(self, id: int, new_id: int, hashes: TokenHashes) -> SequenceBlocks:
        """A second sequence with the same computed tokens and limit, and `hashes`, a copy of the first's.

        It takes no block until it grows, but succeeds only if every live sequence can still reach its limit.
        """
        self._require_unused(new_id)
        seq = self.live[id]
        if seq.computed < seq.length:
            raise ValueError("Cannot fork a sequence that has slots still to be filled")
        tables = [manager.fork(seq) for manager in self.managers]
        twin = self.live[new_id] = _twin(seq, hashes, tables, RequestStats())
        if self._breaks_promises(twin):
            self.discard(new_id)
            raise OutOfBlocks("The blocks that a fork would need are promised to other sequences")
        return twin

    def reparent(self, parents: Mapping[int, int]) -> None:
        """Turns each of these sequences into a fork of its parent, which is as long and not among them.

        Unlike `fork`, it costs only as much as the two differ. The owner must then have each one's hashes
        `follow` its parent's. The last are discarded until every live sequence can reach its limit.
        """
        pairs = {id: (self.live[id], self.live[parent]) for id, parent in parents.items()}
        if not all(own.computed == own.length == seq.computed == seq.length for own, seq in pairs.values()):
            raise ValueError("Cannot reparent unless both sequences are equally long and wholly computed")
        for id, (own, seq) in pairs.items():
            tables = [manager.reparent(own, seq) for manager in self.managers]
            self.live[id] = _twin(seq, own.hashes, tables, own.stats)
        for id in reversed(pairs):
            if not self._breaks_promises(self.live[id]):
                break
            self.discard(id)

    def seal(self, id: int) -> None:
        """Makes every computed token reusable, those of a partly filled block too, and keeps holding them."""
        seq = self.live[id]
        if self.reuse:
            # A step in flight may have taken a state past the end of the answer.
            filled = max(manager.filled_tokens(seq) for manager in self.managers)
            if seq.computed < filled <= len(seq.hashes.tokens):
                self.commit(id, filled)
            for manager in self.managers:
                manager.seal(seq)
            self._keep_ends(seq)
            seq.length = seq.limit = seq.computed
            seq.writable = 0

    def release(self, id: int) -> None:
        """Ends a sequence, and leaves its tokens cached."""
        self.seal(id)
        self.discard(id)

    def discard(self, id: int) -> None:
        """Ends a sequence without storing its partly filled block."""
        seq = self.live.pop(id)
        for manager in self.managers:
            manager.roll_back(seq, 0)

    def export(self, id: int, skip: int = 0) -> KVTransfer:
        """Copies a computed prompt for another cache, which has the first `skip` blocks."""
        seq = self.live[id]
        tokens = seq.prompt_length - 1
        indices = [manager.blocks_to_send(seq, tokens, skip) for manager in self.managers]
        data = [
            self._store.export_blocks(group, [table.block_ids[index] for index in indices[group]])
            for group, table in enumerate(seq.tables)
        ]
        return KVTransfer(self._store.fingerprint, prefix_name(seq.hashes, tokens), indices, data)

    def forget(self) -> None:
        """Ends every sequence and empties the tiers in memory. It works even after a call that broke off."""
        self.live.clear()
        for manager in self.managers:
            manager.forget()
            manager.pool.forget()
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

    def flush(self) -> None:
        """Waits until the disk tier, if there is one, has all that a later process could reuse."""
        if self.disk:
            for manager in self.managers:
                manager.keep_all()
            self.disk.flush()

    def close(self) -> None:
        """Gives back the secondary tier's memory, even if someone still holds this object."""
        for pool in self.pools:
            for block in pool.tree.by_hash.values():
                block.data = None

    @property
    def free_blocks(self) -> int:
        return sum(pool.free for pool in self.pools)

    def blocks_needed(self, hashes: TokenHashes, length: int) -> int:
        """The blocks that a sequence would be promised for this length, if it shared none."""
        return sum(each.weight * each.geometry(hashes).beam_blocks(length) for each in self.managers)

    def blocks_claimed(self, seqs: Sequence[SequenceBlocks]) -> int:
        """The blocks that these sequences hold or have been promised."""

        def claimed(manager: CacheManager) -> int:
            held = {block.block_id for seq in seqs for block in seq.tables[manager.group].blocks.values()}
            return len(held) + sum(manager.outlook(seq)[0] for seq in seqs)

        return sum(manager.weight * claimed(manager) for manager in self.managers)

    def count_cached(self, hashes: TokenHashes, max_reuse: int | None) -> int:
        """How many of these tokens `admit` would find now."""
        return self._longest_hits(hashes, max_reuse)[0].tokens

    def is_being_computed(self, hashes: TokenHashes, seqs: Sequence[SequenceBlocks]) -> bool:
        """Whether one of `seqs` is about to fill a new block that these tokens could then reuse."""
        if self.has_snapshots:
            return self.ask_for_snapshot(hashes, seqs)
        reusable = (len(hashes.tokens) - 1) // self.block_tokens if self.reuse else 0
        for seq in seqs:
            index = seq.computed // self.block_tokens
            if index < min(len(seq.hashes.tokens) // self.block_tokens, reusable):
                name = hashes.hash(index)
                if seq.hashes.hash(index) == name and any(each.lacks(name) for each in self.managers):
                    return True
        return False

    def ask_for_snapshot(self, hashes: TokenHashes, seqs: Sequence[SequenceBlocks]) -> bool:
        """Has one of `seqs` leave a snapshot where these tokens part from it, if that is worth their wait."""

        def shared(seq: SequenceBlocks) -> int:
            length = min(hashes.common_length(seq.hashes), len(hashes.tokens) - 1)
            # The end of a system prompt serves more prompts than the few words by which two happen to agree.
            near = [end for end in seq.boundaries if length - self.block_tokens < end <= length]
            return max(near, default=hashes.reportable(length))

        prefills = (seq for seq in seqs if seq.computed + 1 < len(seq.hashes.tokens))
        ahead = {seq: length for seq in prefills if (length := shared(seq)) > seq.computed}
        if not (ahead and self.reuse):
            return False
        seq = max(ahead, key=ahead.__getitem__)
        if (name := prefix_name(hashes, len(hashes.tokens))) not in seq.cached_of_waiting:
            seq.cached_of_waiting[name] = self.count_cached(hashes, None)
        is_worth_waiting = ahead[seq] >= seq.cached_of_waiting[name] + self.block_tokens
        return is_worth_waiting and any(manager.ask_for(seq, ahead[seq]) for manager in self.managers)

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

    def _longest_hits(self, hashes: TokenHashes, max_reuse: int | None) -> list[CacheHit]:
        """Each group's hit for the longest prefix that all have. They shorten it in turn until all agree."""
        known = len(hashes.tokens)
        # The last token is always computed, for its logits.
        tokens = reusable = min(known - 1, known if max_reuse is None else max_reuse) if self.reuse else 0
        agreed: dict[int, CacheHit] = {}
        managers = cycle(self.managers)
        while len(agreed) < len(self.managers):
            manager = next(managers)
            hit = manager.longest_hit(hashes, tokens, reusable)
            if hit.tokens < tokens:
                tokens, agreed = hit.tokens, {}
            agreed[manager.group] = hit
        return [agreed[manager.group] for manager in self.managers]

    def _keep_ends(self, seq: SequenceBlocks) -> None:
        """Has every group keep what goes with the sequence's new snapshots, the longest first."""
        while seq.new_snapshots:
            length = seq.new_snapshots.pop()
            for manager in self.managers:
                with suppress(BlocksLost):  # A commit or a release must not break off. The next step says it.
                    manager.keep_end(seq, length)

    def _hits_with(self, transfer: KVTransfer, hashes: TokenHashes) -> list[CacheHit] | None:
        """None if the transfer leaves out a block that has since been evicted here."""
        hits = [manager.hit_at(hashes, len(hashes.tokens) - 1) for manager in self.managers]
        for hit, sent in zip(hits, transfer.indices, strict=True):
            if not {index for index, block in hit.blocks.items() if block is None} <= set(sent):
                return None
        return [hit._replace(transfer=transfer) for hit in hits]

    def _room(self, manager: CacheManager) -> tuple[int, int]:
        """What a group has left once every live sequence has reached its limit, in any order of steps.

        These are two lower bounds, and either will do. The first, the free blocks less what each sequence
        adds, gives credit for sharing. The second, the pool less each one's peak, for blocks given back.
        """
        outlooks = [manager.outlook(seq) for seq in self.live.values()]
        pool = manager.pool
        return pool.free - sum(more for more, _ in outlooks), pool.size - sum(most for _, most in outlooks)

    def _breaks_promises(self, fork: SequenceBlocks) -> bool:
        return fork.limit > fork.length and any(max(self._room(manager)) < 0 for manager in self.managers)

    def _require_room(self, manager: CacheManager, need: int, peak: int) -> None:
        spare, beside_peaks = self._room(manager)
        if need > spare and peak > beside_peaks:
            raise OutOfBlocks(f"{min(need, peak)} KV blocks are needed, and {max(spare, 0)} are to spare")

    def _require_unused(self, id: int) -> None:
        if id in self.live:
            raise ValueError(f"Sequence {id} is already in the cache")


def _twin(
    seq: SequenceBlocks, hashes: TokenHashes, tables: list[BlockTable], stats: RequestStats
) -> SequenceBlocks:
    seq.writable = 0  # Its last block is now shared.
    return replace(seq, hashes=hashes, tables=tables, stats=stats, new_snapshots=[])
