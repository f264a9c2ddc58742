"""Recurrent state: a sequence holds one block, which each step advances in place.

A state cannot be taken back, so a prefix can be reused only where a snapshot was kept. A snapshot is a block
of the same pool, stored in its tree under the exact tokens that led to it. Steps make them on their way, in
free blocks, and a sequence that ends leaves its own state as one. The pool evicts, offloads and announces
them like any other block. Admissions leave some blocks free, or a busy pool would have no snapshot at all.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from fleetwing.backends.step import Snapshot, Step
from fleetwing.cache.blocks import BlockTable, OutOfBlocks, SequenceBlocks
from fleetwing.cache.hashing import CELL_BYTES, HASH_BYTES, TokenHashes, hash_key, key_tokens
from fleetwing.cache.managers.base import CacheHit, CacheManager, CacheSetup, Geometry
from fleetwing.cache.pool import PRIMARY, BlockPool, KVBlock, RetentionPriority
from fleetwing.cache.snapshots import Favourites, SnapshotPlan, plan_snapshots, snapshot_interval
from fleetwing.ir.cache_spec import CacheSpec

logger = logging.getLogger("fleetwing")

_LIVE, _PINNED = 0, 1  # in a table: the sequence's state, and the snapshot that a pin holds besides
_FOREVER = 1 << 62
_KEPT_FOR_BOUNDARIES = 3  # free blocks, which no routine snapshot takes
_RUNNING_PER_FREE, _MOST_HEADROOM = 5, 16  # Admissions leave a block free for so many sequences that run.
_LOSS_TO_REPORT = 16384  # tokens
_MOST_FILE_RATIO = 4  # of a snapshot's size to that of the keys and values since the last one with a file


@dataclass(frozen=True, slots=True)
class StateGeometry(Geometry):
    """The capacity arithmetic of a group in which a sequence of any length holds one block."""

    def blocks(self, tokens: int) -> int:
        return 1

    def request_blocks(self, prompt: int, new_tokens: int, step_tokens: int, beams: int = 1) -> int:
        return beams if new_tokens else 1


@dataclass(slots=True, eq=False)
class StateTable(BlockTable):
    """One sequence's state, and the snapshots that it is to leave."""

    position: int = 0  # the tokens that the state has taken in, once the runner has done all it was given
    plan: SnapshotPlan = field(default_factory=SnapshotPlan)
    taken: list[tuple[int, KVBlock]] = field(default_factory=list)  # by a step that is not committed yet
    starts: set[bytes] = field(default_factory=set)  # the names of its hit and of its boundaries
    filed: int = 0  # the length of its last snapshot that was given to the disk tier


class RecurrentManager(CacheManager):
    """The manager of recurrent states and their snapshots."""

    needs_snapshots = True

    def __init__(self, spec: CacheSpec, pool: BlockPool, setup: CacheSetup) -> None:
        super().__init__(spec, pool, setup)
        self.weight = max(setup.capacity // pool.size, 1)
        self._most_headroom = min(pool.size // (_RUNNING_PER_FREE + 1), _MOST_HEADROOM) if setup.reuse else 0
        self._favourites = Favourites(self._most_headroom)
        self._loss: int | None = 0  # tokens that lacked only a snapshot, less those reused; None once told
        sizes = [group.block_bytes for group in setup.store.groups]
        state_bytes = sizes.pop(self.group)
        self._least_file_gain = setup.block_tokens * state_bytes // (_MOST_FILE_RATIO * max(sum(sizes), 1))
        self._interval = snapshot_interval(setup.capacity * setup.block_tokens, pool.size)
        self._paths: dict[SequenceBlocks, Sequence[int]] = {}  # accepted nodes that are yet to be replayed

    @staticmethod
    def geometry_of(spec: CacheSpec, block_tokens: int) -> Geometry:
        return StateGeometry(block_tokens)

    def new_table(self, peak: int) -> BlockTable:
        return StateTable(peak)

    def longest_hit(self, hashes: TokenHashes, tokens: int, reusable: int) -> CacheHit:
        """It looks back from `tokens`, so it costs far less than computing what it passes over."""
        tree, size, disk = self.pool.tree, self._block_tokens, self._disk
        for index in reversed(range(-(-tokens // size))):
            key = hashes.key(index, tokens)
            in_memory, block = tree.longest_match(key, whole=True)
            for count in range(len(key_tokens(key)), in_memory, -1) if disk else ():
                if disk and disk.has(self.group, hash_key(key[: HASH_BYTES + count * CELL_BYTES])):
                    return CacheHit(index * size + count, {_PINNED: None}, offered=tokens)
            if block:
                return CacheHit(index * size + in_memory, {_PINNED: block}, offered=tokens)
        return CacheHit(0, {}, offered=tokens)

    def hit_at(self, hashes: TokenHashes, tokens: int) -> CacheHit:
        return CacheHit(tokens, {_PINNED: self._find(hashes, tokens)} if tokens else {})

    def lacks(self, block_hash: bytes) -> bool:
        return False

    def ask_for(self, seq: SequenceBlocks, length: int) -> bool:
        table = self._table(seq)
        if is_ahead := length > table.position:
            table.plan.ahead[length] = True
        return is_ahead

    def blocks_to_admit(self, seq: SequenceBlocks, hit: CacheHit) -> int:
        return 1

    def headroom(self, live: Iterable[SequenceBlocks]) -> int:
        return min(sum(seq.slides_to is None for seq in live) // _RUNNING_PER_FREE, self._most_headroom)

    def outlook(self, seq: SequenceBlocks) -> tuple[int, int]:
        table = self._table(seq)
        more = int(seq.limit > seq.length and self._needs_block(table))
        return more, max(len(table.blocks) + len(table.taken), more)

    def take_hit(self, seq: SequenceBlocks, hit: CacheHit, found: Counter[str]) -> bool:
        pool, table, hashes = self.pool, self._table(seq), seq.hashes
        if self._reuse:
            table.plan = plan_snapshots(seq, hit.tokens, hashes.reportable(hit.offered), self._interval)
            table.starts = {self._name(hashes, end) for end in (hit.tokens, *table.plan.boundaries) if end}
            self._favourites.begin_use(table.starts)
            self._renew_favourites()
            self._renew(seq, hit.tokens)
        if snapshot := hit.blocks.get(_PINNED):
            found["primary" if snapshot.level == PRIMARY else "secondary"] += 1
            self._touch(snapshot, self._retention(seq, hit.tokens))
            if self._disk:
                self._disk.keep(self.group, [snapshot])
            self._renew(seq, hit.tokens, only_boundaries=True)  # They must outlast the one that it passes.
            table.put(_LIVE, pool.allocate_copy(snapshot, self._block_tokens))
        elif hit.tokens and hit.transfer:
            found["transfer"] += 1
            table.put(_LIVE, pool.allocate_filled(hit.transfer.block(self.group, _PINNED)))
        else:
            table.put(_LIVE, blank := pool.allocate())
            if hit.tokens:
                name = self._name(hashes, hit.tokens)
                if not (self._disk and self._disk.load(self.group, name, blank.block_id)):
                    return False
                found["disk"] += 1
        if self._reuse and hit.tokens and not snapshot:  # so that the next hit is in memory
            table.plan.ahead[hit.tokens] = True
        table.position = table.filed = hit.tokens
        self._watch_losses(hit)
        return True

    def check_allocate(self, seq: SequenceBlocks, length: int) -> None:
        if self._needs_block(self._table(seq)) and not self.pool.free:
            raise OutOfBlocks("A recurrent state is needed, and none is free")

    def allocate(self, seq: SequenceBlocks, length: int) -> int:
        pool, table = self.pool, self._table(seq)
        if (shared := table.blocks.get(_LIVE)) is None:
            table.put(_LIVE, pool.allocate())
        elif shared.holders > 1 or shared.hash:
            pool.release(shared)
            table.put(_LIVE, pool.allocate_copy(shared, self._block_tokens))
        return _FOREVER

    def fill_step(self, step: Step, batch: Sequence[SequenceBlocks]) -> None:
        for seq in list(self._paths):  # This step may overwrite what the runner kept of their trees.
            self._replay(seq)
        for index, seq in enumerate(batch):
            table, end = self._table(seq), step.context_lengths[index]
            assert table.position == end - (step.query_offsets[index + 1] - step.query_offsets[index])
            end -= len(step.trees[index]) if step.trees else 0
            if end >= table.plan.next_routine:  # A preemption may cost it its last KV blocks.
                table.plan.ahead.setdefault(end, False)
                table.plan.next_routine += self._interval
            if table.plan.ahead or seq.slides_to:
                owed = sum(map(self._is_pin_due, batch[index + 1 :], step.context_lengths[index + 1 :]))
                if snapshots := self._take_snapshots(seq, end, owed):
                    step.snapshots = step.snapshots or [[] for _ in batch]
                    step.snapshots[index] = snapshots
            table.position = end
        super().fill_step(step, batch)

    def keep_path(self, seq: SequenceBlocks, start: int, path: Sequence[int]) -> None:
        """The replay waits, since the answer may end before the path does."""
        if path:
            self._paths[seq] = path

    def filled_tokens(self, seq: SequenceBlocks) -> int:
        return self._table(seq).position

    def commit(self, seq: SequenceBlocks, before: int) -> int:
        table = self._table(seq)
        while table.taken and table.taken[0][0] <= seq.computed:
            length, block = table.taken.pop(0)
            block = self._store_snapshot(seq, block, length) if self._reuse else block
            if length == seq.slides_to:
                table.put(_PINNED, block)
            else:
                self.pool.release(block)
        return table.taken[0][0] if table.taken else _FOREVER

    def check_roll_back(self, seq: SequenceBlocks, length: int) -> None:
        if 0 < length < self._table(seq).position:
            raise ValueError(f"Cannot roll back to {length} tokens: the recurrent state is past them")

    def roll_back(self, seq: SequenceBlocks, length: int) -> None:
        if length:
            return
        table = self._table(seq)
        for block in (*(block for _, block in table.taken), *table.blocks.values()):
            self.pool.release(block)
        if self._reuse:
            self._renew(seq, seq.computed, only_boundaries=True)
        self._favourites.end_use(table.starts)
        table.taken, table.blocks, table.block_ids, table.position, table.starts = [], {}, [], 0, set()
        self._paths.pop(seq, None)

    def fork(self, seq: SequenceBlocks) -> BlockTable:
        self._replay(seq)
        table = self._table(seq)
        for block in table.blocks.values():
            self.pool.hold(block)
        plan = SnapshotPlan(boundaries=table.plan.boundaries)
        blocks, ids = table.blocks.copy(), table.block_ids.copy()
        return StateTable(table.peak, blocks, ids, table.position, plan, filed=table.filed)

    def seal(self, seq: SequenceBlocks) -> None:
        self._replay(seq)
        table = self._table(seq)
        if seq.computed and table.position == seq.computed and not table.blocks[_LIVE].hash:
            table.put(_LIVE, self._store_snapshot(seq, table.blocks[_LIVE], seq.computed))
        ends = (end for end in (*table.plan.boundaries[-1:], seq.computed) if 0 < end <= seq.computed)
        lengths = {block.hash: end for end in ends if (block := self._find(seq.hashes, end))}
        self._favourites.add_ends(lengths, seq.computed - seq.reused)

    def blocks_to_send(self, seq: SequenceBlocks, tokens: int, skip: int) -> list[int]:
        """Nothing, if no block was free for the pin's snapshot. The other cache then computes the prompt."""
        return [_PINNED] if tokens == seq.slides_to and _PINNED in self._table(seq).blocks else []

    def forget(self) -> None:
        self._paths.clear()
        self._favourites = Favourites(self._most_headroom)

    def keep_all(self) -> None:
        if self._disk:
            self._disk.keep(self.group, sorted(self.pool.tree.by_hash.values(), key=attrgetter("released")))

    def _table(self, seq: SequenceBlocks) -> StateTable:
        table = seq.tables[self.group]
        assert isinstance(table, StateTable)
        return table

    @staticmethod
    def _needs_block(table: StateTable) -> bool:
        """A state that only the tree shares can make way for its own copy."""
        return _LIVE not in table.blocks or table.blocks[_LIVE].holders > 1

    @staticmethod
    def _name(hashes: TokenHashes, length: int) -> bytes:
        return hash_key(hashes.key_of_end(length))

    def _find(self, hashes: TokenHashes, length: int) -> KVBlock | None:
        return self.pool.tree.by_hash.get(self._name(hashes, length))

    def _retention(self, seq: SequenceBlocks, length: int) -> RetentionPriority | None:
        """That of the KV block which has its last token."""
        return seq.retention_at((length - 1) // self._block_tokens * self._block_tokens)

    def _watch_losses(self, hit: CacheHit) -> None:
        """Warns once, if a full pool keeps leaving more cached keys and values unused than used."""
        if self._loss is None or not self.pool.evictions or hit.transfer:
            return
        missed = min(hit.offered - hit.tokens, _LOSS_TO_REPORT // 4)  # One long prompt is no pattern.
        self._loss = max(self._loss + missed - hit.tokens, 0)
        if self._loss >= _LOSS_TO_REPORT:
            self._loss = None
            logger.warning(
                "Prompts are being computed again, as %d recurrent states are too few to keep their "
                "snapshots. Raise kv_cache_states to four for each chat, or set kv_cache_dir",
                self.pool.size,
            )

    def _replay(self, seq: SequenceBlocks) -> None:
        """Takes the state along as much of its accepted path as has been committed."""
        table = self._table(seq)
        if path := self._paths.pop(seq, ())[: max(seq.computed - table.position, 0)]:
            self._block_store.replay(self.group, table.block_ids[_LIVE], path)
            table.position += len(path)

    def _is_pin_due(self, seq: SequenceBlocks, end: int) -> bool:
        if not seq.slides_to:
            return False
        table = self._table(seq)
        return table.position <= seq.slides_to <= end and _PINNED not in table.blocks

    def _take_snapshots(self, seq: SequenceBlocks, end: int, owed: int) -> list[Snapshot]:
        """Finds blocks for the snapshots up to `end`. Returns those that the step must fill.

        It leaves the favourites, and the blocks that are `owed` to pins later in the step.
        """
        pool, table = self.pool, self._table(seq)
        ahead = table.plan.ahead
        due = {length: ahead.pop(length) for length in list(ahead) if length <= end}
        due = {length: matters for length, matters in due.items() if not self._find(seq.hashes, length)}
        pinned = seq.slides_to or 0
        if self._is_pin_due(seq, end):
            due[pinned] = True
        blocks, kept = {}, owed + self._renew_favourites() if due else 0
        for length in sorted(due, key=lambda length: (length != pinned, not due[length], length)):
            if pool.free <= kept * (length != pinned) + (0 if due[length] else _KEPT_FOR_BOUNDARIES):
                continue
            if length == table.position:
                blocks[length] = pool.allocate_copy(table.blocks[_LIVE], self._block_tokens)
            else:
                blocks[length] = pool.allocate()
        table.taken += sorted(blocks.items())
        if blocks:
            seq.quiet_until = 0
        return [
            Snapshot(length, blocks[length].block_id) for length in sorted(blocks) if length > table.position
        ]

    def _store_snapshot(self, seq: SequenceBlocks, block: KVBlock, length: int) -> KVBlock:
        """Offers a held block to the tree. Returns it, or its duplicate to hold in its place."""
        pool, key = self.pool, seq.hashes.key_of_end(length)
        stored = pool.store_exact(block, key, self._retention(seq, length))
        if stored is block and block.hash:
            self._announce(seq, (length - 1) // self._block_tokens, [block])
        # Files for every snapshot of short requests would wear the disk, and push all else out of the folder.
        if self._disk and length - (table := self._table(seq)).filed >= self._least_file_gain:
            table.filed = length
            self._disk.keep(self.group, [stored])
        seq.new_snapshots.append(length)
        return stored

    def _renew(self, seq: SequenceBlocks, end: int, *, only_boundaries: bool = False) -> None:
        """Counts the planned snapshots up to `end` as just used, the boundaries last.

        A chat hits only its latest snapshot. This keeps the few older ones that it may fall back on, while
        those of its earlier turns grow old and are evicted.
        """
        plan = self._table(seq).plan
        for length in (*(() if only_boundaries else plan.routine), *reversed(plan.boundaries)):
            if length > end:
                continue
            if block := self._find(seq.hashes, length):
                self._touch(block, None)
            if self._disk:
                self._disk.touch(self.group, self._name(seq.hashes, length))

    def _renew_favourites(self) -> int:
        """Makes the free ones the last of their priority to be evicted, and returns their number."""
        count = 0
        for block in map(self.pool.tree.by_hash.get, self._favourites.names()):
            # A priority that lasts for a time would never run out.
            if block and block.level == PRIMARY and not block.holders and block.retention.seconds is None:
                self._touch(block, None)
                count += 1
        return count

    def _touch(self, block: KVBlock, retention: RetentionPriority | None) -> None:
        self.pool.hold(block)
        self.pool.set_retention(block, retention)
        self.pool.release(block)
