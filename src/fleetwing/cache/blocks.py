"""What one live sequence has of the cache, and what it has been promised."""

from dataclasses import dataclass, field

from fleetwing.cache.events import RequestStats
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.pool import RetentionPriority, requested_worth
from fleetwing.cache.table import BlockTable
from fleetwing.errors import FleetwingError
from fleetwing.params import Retention


class OutOfBlocks(FleetwingError):
    """The call needs more blocks than are free. It changed nothing."""


@dataclass(slots=True, eq=False)
class SequenceBlocks:
    """Read it freely; only the cache changes it. `computed <= length`, always."""

    hashes: TokenHashes
    tables: list[BlockTable]  # one for each group
    prompt_length: int
    retention: Retention | None
    limit: int  # the length up to which later admissions leave it room
    peaks: list[int]  # for each group, the most blocks it holds at once on its way there
    reused: int = 0
    length: int = 0  # tokens that have a slot
    computed: int = 0  # tokens whose slots are filled
    rewound_from: int = 0  # Blocks taken again up to this length are in `stats` already.
    stats: RequestStats = field(default_factory=RequestStats)
    slides_to: int | None = None  # Windows stop here, so that a request can go on from this position.
    # These two let most decode steps pass without a look at any table.
    writable: int = 0  # it can grow to this length without a new block
    quiet_until: int = 0  # until so many tokens are computed, there is no block to store or pass

    def worth(self, index: int) -> RetentionPriority | None:
        position = index * self.tables[0].pool.geometry.block_tokens
        return requested_worth(self.retention, position, self.prompt_length)

    def outlook(self, group: int) -> tuple[int, int]:
        """Two bounds that hold up to its limit: on the blocks it will add, and on all it will hold."""
        table = self.tables[group]
        more = min(table.blocks_to_grow(self.length, self.limit), self.peaks[group])
        return more, max(len(table.blocks), self.peaks[group] if more else 0)
