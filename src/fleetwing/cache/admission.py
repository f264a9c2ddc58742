"""Turning a match into held blocks: first the proof that there is room, then the moves."""

from collections import Counter
from collections.abc import Collection

from fleetwing.cache.blocks import OutOfBlocks, SequenceBlocks
from fleetwing.cache.matching import Match
from fleetwing.cache.pool import PRIMARY, SECONDARY, BlockPool
from fleetwing.cache.tiers.disk import DiskTier


def require_room(lease: SequenceBlocks, match: Match, others: Collection[SequenceBlocks]) -> None:
    """Raises unless the newcomer and all the others can reach their limits, in any order of steps.

    There are two upper bounds on the blocks held from now on, and either will do. What is held now plus
    what each sequence adds gives credit for sharing. The sum of the peaks gives credit for sliding.
    """
    for table, matched, peak in zip(lease.tables, match.blocks, lease.peaks, strict=True):
        pool = table.pool
        claimed = sum(block is None or not block.holders for block in matched.values())
        added = pool.geometry.blocks(lease.limit) - match.tokens // pool.geometry.block_tokens
        need = claimed + min(added, peak)
        outlooks = [other.outlook(pool.group) for other in others]
        spare = pool.free - sum(more for more, _ in outlooks)
        if need > spare and peak + sum(most for _, most in outlooks) > pool.size:
            raise OutOfBlocks(f"{min(need, peak)} KV blocks are needed, and {max(spare, 0)} are to spare")


def can_all_finish(pools: Collection[BlockPool], live: Collection[SequenceBlocks]) -> bool:
    """The same two bounds, for sequences that all hold their blocks already."""
    for pool in pools:
        outlooks = [lease.outlook(pool.group) for lease in live]
        if sum(more for more, _ in outlooks) > pool.free and sum(most for _, most in outlooks) > pool.size:
            return False
    return True


def take_match(
    lease: SequenceBlocks, match: Match, disk: DiskTier | None, reuse: bool
) -> Counter[str] | None:
    """Fills an empty lease, and counts its hits by tier. If a file is bad, leaves it empty and gives None."""
    # Everything is held before anything moves, so that making room for one block cannot evict another.
    held = [
        (table.pool, block)
        for table, matched in zip(lease.tables, match.blocks, strict=True)
        for block in matched.values()
        if block
    ]
    held += [(table.pool, source) for table, source in zip(lease.tables, match.partial, strict=False)]
    hits = Counter("primary" if block.level == PRIMARY else "secondary" for _, block in held)
    for pool, block in held:
        pool.hold(block)
    complete = _gather(lease, match, disk, hits, reuse)
    for pool, block in reversed(held):
        pool.release(block)
    if not complete:
        for table in lease.tables:
            table.truncate(0)
        return None

    full, tail = divmod(match.tokens, lease.tables[0].pool.geometry.block_tokens)
    for table, source in zip(lease.tables, match.partial, strict=False):
        lease.stats.allocated_blocks += 1
        lease.stats.new_blocks += table.pool.blank > 0
        table.put(full, table.pool.allocate_copy(source, tail))
    for table in lease.tables:
        if match.shipment and tail:
            table.put(full, table.pool.allocate_filled(match.shipment.block(table.pool.group, full)))
            hits["shipped"] += 1
        table.pad(full)
        blocks = table.pool.geometry.blocks
        lease.stats.missed_blocks += blocks(len(lease.hashes.tokens)) - blocks(match.tokens)
    lease.stats.reused_blocks = hits.total()
    lease.reused = lease.length = lease.computed = match.tokens
    return hits


def _gather(
    lease: SequenceBlocks, match: Match, disk: DiskTier | None, hits: Counter[str], reuse: bool
) -> bool:
    """Brings the matched full blocks into the primary pool and the tables, the secondary tier's first."""
    hashes = lease.hashes
    for table, matched in zip(lease.tables, match.blocks, strict=True):
        pool = table.pool
        for block in matched.values():
            if block and block.level == SECONDARY:
                pool.onboard(block)
        loaded = []
        for index, block in matched.items():
            if block:
                pool.hold(block)
                pool.set_worth(block, lease.worth(index))
                table.put(index, block)
                continue
            if match.shipment:
                table.put(index, pool.allocate_filled(match.shipment.block(pool.group, index)))
            else:
                table.put(index, pool.allocate())
                if not (disk and disk.load(pool.group, hashes.hash(index), table.slots[index])):
                    return False
            loaded.append((index, hashes.key(index, match.tokens)))
        if reuse:
            table.store(hashes, loaded, lease.worth)
        hits["shipped" if match.shipment else "disk"] += len(loaded)
    return True
