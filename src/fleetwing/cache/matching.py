"""How much of a prompt need not be computed. Looking changes nothing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fleetwing.cache.capacity import Geometry
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.pool import BlockPool, KVBlock
from fleetwing.cache.tiers.transfer import KVTransfer


class Match(NamedTuple):
    tokens: int
    # For each group: the full blocks that the next token attends to, by index. None is one that is on disk.
    blocks: list[dict[int, KVBlock | None]]
    # For each group: the block to copy the last tokens from. Empty if the match ends on a block's edge.
    partial: list[KVBlock]
    shipment: KVTransfer | None = None  # If there is one, it has the last tokens and each block that is None.


def match_shipment(
    pools: Sequence[BlockPool], hashes: TokenHashes, shipment: KVTransfer, tokens: int
) -> Match | None:
    """None if the shipment leaves out a block that has since been evicted here."""
    blocks = _attended(pools, hashes, tokens)
    for group, found in enumerate(blocks):
        if not shipment.has(group, [index for index, block in found.items() if block is None]):
            return None
    return Match(tokens, blocks, [], shipment)


def find_match(
    pools: Sequence[BlockPool], hashes: TokenHashes, most: int, on_disk: Callable[[int, bytes], bool]
) -> Match:
    """The longest prefix, of at most `most` tokens, from which every group can carry on.

    A group with a window needs only its sinks and the blocks in the window, so a long prefix can match
    where a shorter one does not. The search therefore runs downwards, jumping below each gap it meets.
    """
    block_tokens = pools[0].geometry.block_tokens

    def exists(pool: BlockPool, index: int) -> bool:
        block_hash = hashes.hash(index)
        return block_hash in pool.tree.by_hash or on_disk(pool.group, block_hash)

    groups = _with_geometries(pools, hashes)
    full = most // block_tokens
    for pool, geometry in groups:  # Blocks that are never passed must be there whatever the length.
        kept = full if geometry.window is None else min(geometry.blocks(geometry.sink_tokens), full)
        full = next((index for index in range(kept) if not exists(pool, index)), full)

    while True:
        key = hashes.key(full, most)
        siblings = [pool.tree.longest_match(key, whole=hashes.whole_blocks) for pool in pools]
        tail = min(tokens for tokens, _ in siblings)
        tokens = full * block_tokens + tail
        gaps = (
            index
            for pool, geometry in groups
            if geometry.window is not None
            for index in range(geometry.passed(tokens).stop, full)
            if not exists(pool, index)
        )
        gap = next(gaps, None)
        if gap is None:
            break
        full = gap

    return Match(tokens, _attended(pools, hashes, tokens), [block for _, block in siblings if block and tail])


def _attended(
    pools: Sequence[BlockPool], hashes: TokenHashes, tokens: int
) -> list[dict[int, KVBlock | None]]:
    full = tokens // pools[0].geometry.block_tokens
    return [
        {index: pool.tree.by_hash.get(hashes.hash(index)) for index in geometry.attended(tokens, full)}
        for pool, geometry in _with_geometries(pools, hashes)
    ]


def _with_geometries(pools: Sequence[BlockPool], hashes: TokenHashes) -> list[tuple[BlockPool, Geometry]]:
    return [(pool, pool.geometry.after_source(hashes.source_length)) for pool in pools]
