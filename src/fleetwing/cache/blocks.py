"""What one live sequence holds in the cache, and what it has been promised."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fleetwing.backends.step import NO_BLOCK
from fleetwing.cache.events import RequestStats
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.pool import KVBlock, RetentionPriority
from fleetwing.errors import FleetwingError
from fleetwing.params import Retention


class OutOfBlocks(FleetwingError):
    """The error of a call that needs more blocks than are free. The call changed nothing."""


@dataclass(slots=True, eq=False)
class BlockTable:
    """The blocks that one sequence holds in one group."""

    peak: int  # the most that it holds at once, up to the sequence's limit
    blocks: dict[int, KVBlock] = field(default_factory=dict)  # by index, rising; there may be gaps
    block_ids: list[int] = field(default_factory=list)  # what the runner reads: NO_BLOCK in the gaps

    def put(self, index: int, block: KVBlock) -> None:
        self.blocks[index] = block
        self.pad(index + 1)
        self.block_ids[index] = block.block_id

    def pad(self, width: int) -> None:
        self.block_ids += [NO_BLOCK] * (width - len(self.block_ids))


@dataclass(slots=True, eq=False)
class SequenceBlocks:
    """One sequence's block tables, and how far they are filled. `computed <= length`, always."""

    hashes: TokenHashes
    tables: list[BlockTable]  # one for each group
    prompt_length: int
    retention: Retention | None
    limit: int  # the length up to which later admissions leave it room
    boundaries: Sequence[int] = ()  # as in `EngineRequest`
    reused: int = 0  # tokens that admission found in the cache
    cached_tokens: int = 0  # those of them that its request may be told of
    length: int = 0  # tokens that have a slot
    computed: int = 0  # tokens whose slots are filled
    rolled_back_from: int = 0  # Blocks taken again up to this length are in `stats` already.
    stats: RequestStats = field(default_factory=RequestStats)
    slides_to: int | None = None  # A pin's windows stop here and its state is kept, to go on from.
    new_snapshots: list[int] = field(default_factory=list)  # lengths that the other groups must yet hear of
    # For each prompt that has waited beside it, by name: how much was cached. A search may take long.
    cached_of_waiting: dict[bytes, int] = field(default_factory=dict)
    # These two let most decode steps pass without a call to any manager.
    writable: int = 0  # It can grow to this length without a new block.
    quiet_until: int = 0  # Until so many tokens are computed, there is no block to store or give back.

    def retention_at(self, position: int) -> RetentionPriority | None:
        """What the request asks for the block that starts at `position`, if anything."""
        if (retention := self.retention) is None:
            return None
        if position >= self.prompt_length:
            priority = retention.decode_priority
            return None if priority is None else RetentionPriority(priority, retention.decode_seconds)
        for span in retention.ranges:
            if span.start <= position and (span.end is None or position < span.end):
                return RetentionPriority(span.priority, span.seconds)
        return None
