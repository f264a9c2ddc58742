"""Full attention: a sequence holds a block for every `block_tokens` of its tokens, until it ends.

A computed block goes into the pool's tree, where any prompt with the same start can share it. A stored or
shared block is never written again, so whoever appends to one first copies it.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from fleetwing.cache.blocks import BlockTable, OutOfBlocks, SequenceBlocks
from fleetwing.cache.hashing import TokenHashes, hash_key
from fleetwing.cache.managers.base import CacheHit, CacheManager, Geometry
from fleetwing.cache.pool import PRIMARY, SECONDARY, KVBlock
from fleetwing.ir.cache_spec import CacheSpec


class FullAttentionManager(CacheManager):
    """The manager of paged keys and values. Subclasses say which blocks they can do without."""

    @staticmethod
    def geometry_of(spec: CacheSpec, block_tokens: int) -> Geometry:
        return Geometry(block_tokens)

    def longest_hit(self, hashes: TokenHashes, tokens: int, reusable: int) -> CacheHit:
        full = tokens // self._block_tokens
        missing = self._first_missing(hashes, range(full))
        return self._hit_after(hashes, full if missing is None else missing, tokens, reusable)

    def hit_at(self, hashes: TokenHashes, tokens: int) -> CacheHit:
        attended = self.geometry(hashes).attended(tokens, tokens // self._block_tokens)
        return CacheHit(tokens, {index: self.pool.tree.by_hash.get(hashes.hash(index)) for index in attended})

    def lacks(self, block_hash: bytes) -> bool:
        return block_hash not in self.pool.tree.by_hash

    def blocks_to_admit(self, seq: SequenceBlocks, hit: CacheHit) -> int:
        claimed = sum(block is None or not block.holders for block in hit.blocks.values())
        added = self._geometry.blocks(seq.limit) - hit.tokens // self._block_tokens
        return claimed + min(added, seq.tables[self.group].peak)

    def outlook(self, seq: SequenceBlocks) -> tuple[int, int]:
        table = seq.tables[self.group]
        more = min(self.blocks_to_allocate(seq, seq.limit), table.peak)
        return more, max(len(table.blocks), table.peak if more else 0)

    def take_hit(self, seq: SequenceBlocks, hit: CacheHit, found: Counter[str]) -> bool:
        pool, table = self.pool, seq.tables[self.group]
        # Everything is held before anything moves, so that making room for one block cannot evict another.
        held = [block for block in (*hit.blocks.values(), hit.partial) if block]
        found.update("primary" if block.level == PRIMARY else "secondary" for block in held)
        for block in held:
            pool.hold(block)
        is_complete = self._gather(seq, hit, found)
        for block in reversed(held):
            pool.release(block)
        if not is_complete:
            return False

        full, tail = divmod(hit.tokens, self._block_tokens)
        if hit.partial:
            seq.stats.allocated_blocks += 1
            seq.stats.new_blocks += pool.blank > 0
            table.put(full, pool.allocate_copy(hit.partial, tail))
        elif hit.transfer and tail:
            table.put(full, pool.allocate_filled(hit.transfer.block(self.group, full)))
            found["transfer"] += 1
        elif hit.partial_file:
            table.put(full, blank := pool.allocate())
            if not (self._disk and self._disk.load(self.group, hit.partial_file, blank.block_id)):
                return False
            found["disk"] += 1
        table.pad(full)
        blocks = self._geometry.blocks
        seq.stats.missed_blocks += blocks(len(seq.hashes.tokens)) - blocks(hit.tokens)
        return True

    def blocks_to_allocate(self, seq: SequenceBlocks, length: int) -> int:
        if length <= seq.length:
            return 0
        return self._geometry.blocks(length) - len(seq.tables[self.group].block_ids) + self._must_copy(seq)

    def check_allocate(self, seq: SequenceBlocks, length: int) -> None:
        need = self.blocks_to_allocate(seq, length)
        # A block that only the tree shares can make way for its own copy.
        last = seq.tables[self.group].blocks.get(seq.length // self._block_tokens)
        if need > self.pool.free + bool(last and last.hash and last.holders == 1):
            raise OutOfBlocks(f"{need} more blocks are needed, and {self.pool.free} are free")

    def allocate(self, seq: SequenceBlocks, length: int) -> int:
        pool, table, blocks = self.pool, seq.tables[self.group], self._geometry.blocks
        need = self.blocks_to_allocate(seq, length)
        again = max(blocks(min(seq.rolled_back_from, length)) - len(table.block_ids), 0)
        seq.stats.allocated_blocks += need - again
        seq.stats.new_blocks += max(min(need, pool.blank) - again, 0)
        if self._must_copy(seq):
            index, tokens = divmod(seq.length, self._block_tokens)
            pool.release(shared := table.blocks[index])
            table.put(index, pool.allocate_copy(shared, tokens))
        for index in range(len(table.block_ids), blocks(length)):
            table.put(index, pool.allocate())
        return blocks(length) * self._block_tokens

    def keep_path(self, seq: SequenceBlocks, start: int, path: Sequence[int]) -> None:
        if moves := [(start + node, start + depth) for depth, node in enumerate(path) if node != depth]:
            self._block_store.move_slots(self.group, seq.tables[self.group].block_ids, moves)

    def commit(self, seq: SequenceBlocks, before: int) -> int:
        filled = range(before // self._block_tokens, seq.computed // self._block_tokens)
        if self._reuse:
            self._store(seq, filled, seq.computed)
        if self._disk:
            self._disk.keep(self.group, (seq.tables[self.group].blocks[index] for index in filled))
        return (filled.stop + 1) * self._block_tokens

    def roll_back(self, seq: SequenceBlocks, length: int) -> None:
        table, keep = seq.tables[self.group], self._geometry.blocks(length)
        while table.blocks and next(reversed(table.blocks)) >= keep:  # Last first, as they should be evicted.
            self.pool.release(table.blocks.popitem()[1])
        del table.block_ids[keep:]

    def fork(self, seq: SequenceBlocks) -> BlockTable:
        table = seq.tables[self.group]
        for block in table.blocks.values():
            self.pool.hold(block)
        return BlockTable(table.peak, table.blocks.copy(), table.block_ids.copy())

    def reparent(self, seq: SequenceBlocks, parent: SequenceBlocks) -> BlockTable:
        """It goes back only to the last block that both hold, since they agree on all tokens before that."""
        table, source = seq.tables[self.group], parent.tables[self.group]
        for index, block in reversed(source.blocks.items()):
            if (own := table.blocks[index]) is block:
                break
            self.pool.release(own)
            self.pool.hold(block)
            table.put(index, block)
        table.peak = source.peak
        return table

    def seal(self, seq: SequenceBlocks) -> None:
        self.roll_back(seq, seq.computed)
        blocks = seq.tables[self.group].blocks
        full, tail = divmod(seq.computed, self._block_tokens)
        # While a fork may still append to the block, storing it is left to that fork.
        if tail and blocks[full].holders == 1:
            self._store(seq, [full], seq.computed)
        if self._disk:  # Last to first, so that a chain is trimmed from its end.
            self._disk.keep(self.group, (blocks[index] for index in reversed(blocks) if index < full))

    def keep_end(self, seq: SequenceBlocks, length: int) -> None:
        """A partly filled block is otherwise stored only when its request ends, and never gets a file."""
        pool, (index, tail) = self.pool, divmod(length, self._block_tokens)
        if not tail:
            return
        key = seq.hashes.key(index, length)

        def find() -> KVBlock | None:
            tokens, block = pool.tree.longest_match(key)
            return block if tokens == tail else None

        # For a user it must not matter what else is cached, or the counts of blocks would test a guess.
        own, whole = seq.tables[self.group].blocks.get(index), seq.hashes.whole_blocks
        if own and not own.hash and pool.free and (whole or not find()):
            retention = seq.retention_at(index * self._block_tokens)
            copy = pool.allocate_copy(own, tail)
            stored = pool.store(copy, key, retention, shields=self._shields(index), whole=whole)
            self._announce(seq, index, [copy] if stored is copy else [])
            pool.release(stored)
        if self._disk:
            self._disk.keep_found(self.group, hash_key(key), find)

    def blocks_to_send(self, seq: SequenceBlocks, tokens: int, skip: int) -> list[int]:
        geometry = self.geometry(seq.hashes)
        return geometry.attended(tokens, geometry.blocks(tokens))[min(skip, tokens // self._block_tokens) :]

    def _first_missing(self, hashes: TokenHashes, indices: range) -> int | None:
        """The first of these full blocks that is in no tier."""
        for index in indices:
            name = hashes.hash(index)
            if name not in self.pool.tree.by_hash and not (self._disk and self._disk.has(self.group, name)):
                return index
        return None

    def _hit_after(self, hashes: TokenHashes, full: int, tokens: int, reusable: int) -> CacheHit:
        """The hit of `full` blocks and the best start of the next, up to `tokens` in all."""
        start, key = full * self._block_tokens, hashes.key(full, reusable)
        tail, partial = self.pool.tree.longest_match(key, whole=self._matches_whole(hashes))
        if self._disk and self._has_snapshots and start + tail < tokens:
            # A file has a whole block, or the tokens up to a snapshot.
            for end in range(min(start + self._block_tokens, reusable), start + tail, -1):
                if self._disk.has(self.group, name := hash_key(hashes.key(full, end))):
                    return self._hit_with_file(hashes, min(end, tokens), name)
        tail = min(tail, tokens - start)
        hit = self.hit_at(hashes, start + tail)
        return hit._replace(partial=partial) if tail else hit

    def _hit_with_file(self, hashes: TokenHashes, tokens: int, name: bytes) -> CacheHit:
        hit = self.hit_at(hashes, tokens)
        return hit._replace(partial_file=name) if tokens % self._block_tokens else hit

    def _matches_whole(self, hashes: TokenHashes) -> bool:
        """Where hits end only at snapshots, those already keep a user from guessing a token at a time."""
        return hashes.whole_blocks and not self._has_snapshots

    def _shields(self, index: int) -> bool:
        """Beyond the first window a block is of use without its ancestors, so it does not shield them."""
        return index > 0 and not self._geometry.passed(index * self._block_tokens)

    def _must_copy(self, seq: SequenceBlocks) -> bool:
        """Whether the next slot is in a block that others can read."""
        block = seq.tables[self.group].blocks.get(seq.length // self._block_tokens)
        return block is not None and (block.holders > 1 or bool(block.hash))

    def _gather(self, seq: SequenceBlocks, hit: CacheHit, found: Counter[str]) -> bool:
        """Brings the hit's full blocks into the primary pool and the table, the secondary tier's first."""
        pool, table = self.pool, seq.tables[self.group]
        for block in hit.blocks.values():
            if block and block.level == SECONDARY:
                pool.onboard(block)
        for index, block in hit.blocks.items():
            if block:
                pool.hold(block)
                pool.set_retention(block, seq.retention_at(index * self._block_tokens))
                table.put(index, block)
            elif hit.transfer:
                table.put(index, pool.allocate_filled(hit.transfer.block(self.group, index)))
            else:
                table.put(index, blank := pool.allocate())
                if not (self._disk and self._disk.load(self.group, seq.hashes.hash(index), blank.block_id)):
                    return False
        loaded = [index for index, block in hit.blocks.items() if not block]
        if self._reuse:
            self._store(seq, loaded, hit.tokens)
        found["transfer" if hit.transfer else "disk"] += len(loaded)
        return True

    def _store(self, seq: SequenceBlocks, indices: Iterable[int], end: int) -> None:
        """Puts these blocks, whose indices rise, into the tree. They hold the tokens before `end`."""
        table, hashes = seq.tables[self.group], seq.hashes
        first, added = 0, list[KVBlock]()
        for index in indices:
            if (block := table.blocks[index]).hash:
                continue
            key, retention = hashes.key(index, end), seq.retention_at(index * self._block_tokens)
            stored = self.pool.store(
                block, key, retention, shields=self._shields(index), whole=hashes.whole_blocks
            )
            table.put(index, stored)
            if stored is block:
                if first + len(added) != index:
                    self._announce(seq, first, added)
                    first, added = index, []
                added.append(block)
        self._announce(seq, first, added)
