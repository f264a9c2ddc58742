"""The cache's counters. Block counts are sums over the window groups."""

from dataclasses import dataclass


@dataclass(slots=True)
class RequestStats:
    reused_blocks: int = 0  # a partial match counts as one
    missed_blocks: int = 0
    allocated_blocks: int = 0
    new_blocks: int = 0  # those of the allocated that were blank, and so evicted nothing

    def add(self, other: "RequestStats") -> None:
        self.reused_blocks += other.reused_blocks
        self.missed_blocks += other.missed_blocks
        self.allocated_blocks += other.allocated_blocks
        self.new_blocks += other.new_blocks

    @property
    def hit_rate(self) -> float:
        return self.reused_blocks / max(self.reused_blocks + self.missed_blocks, 1)


@dataclass(frozen=True, kw_only=True)
class CacheStats:
    block_tokens: int
    total_blocks: int  # held + free
    held_blocks: int  # by running requests and by pins
    free_blocks: int  # cached + blank
    cached_blocks: int
    blank_blocks: int
    secondary_blocks: int
    secondary_used_blocks: int
    # The rest count from the start. A preempted request is looked up again when it resumes.
    queried_tokens: int
    reused_tokens: int
    primary_hits: int  # in blocks, like the next four
    secondary_hits: int
    disk_hits: int
    misses: int
    evictions: int
    preemptions: int

    @property
    def hit_rate(self) -> float:
        """The share of prompt tokens that did not have to be computed."""
        return self.reused_tokens / max(self.queried_tokens, 1)
