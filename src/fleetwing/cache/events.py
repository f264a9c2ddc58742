"""What the cache tells the outside: its counters, and the events from which a router can mirror its tree.

Block counts are sums over the cache groups. Hashes are in hex.
"""

import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class CacheCreated:
    """The first event, which gives the sizes of the pools."""

    id: int
    kind: Literal["created"] = field(default="created", init=False)
    block_tokens: int
    blocks: tuple[tuple[int, int], ...]  # for each group: primary, secondary


@dataclass(frozen=True)
class StoredBlock:
    """One block of a `BlocksStored` event."""

    hash: str
    tokens: tuple[int, ...]
    level: int
    priority: int


@dataclass(frozen=True, kw_only=True)
class BlocksStored:
    """The event for consecutive blocks that joined the tree."""

    id: int
    kind: Literal["stored"] = field(default="stored", init=False)
    group: int
    parent: str | None  # of the first block; each of the others follows the one before it
    adapter: str | None
    blocks: tuple[StoredBlock, ...]


@dataclass(frozen=True, kw_only=True)
class BlockUpdated:
    """The event for a stored block whose level or priority changed."""

    id: int
    kind: Literal["updated"] = field(default="updated", init=False)
    group: int
    hash: str
    level: tuple[int, int] | None = None  # old, new
    priority: tuple[int, int] | None = None


@dataclass(frozen=True, kw_only=True)
class BlocksRemoved:
    """The event for blocks that left the tree."""

    id: int
    kind: Literal["removed"] = field(default="removed", init=False)
    group: int
    hashes: tuple[str, ...]


CacheEvent = CacheCreated | BlocksStored | BlockUpdated | BlocksRemoved


class EventStream:
    """A bounded queue of events that loses the oldest. One thread emits and flushes; any may read."""

    def __init__(self, capacity: int) -> None:
        self.enabled = capacity > 0
        self._next_id = 0
        self._unflushed: deque[CacheEvent] = deque(maxlen=capacity)
        self._readable: deque[CacheEvent] = deque(maxlen=capacity)
        self._changed = threading.Condition()
        self._closed = not self.enabled

    def emit(self, kind: Callable[..., CacheEvent], **contents: object) -> None:
        if self.enabled:
            self._unflushed.append(kind(id=self._next_id, **contents))
            self._next_id += 1

    def flush(self) -> None:
        if self._unflushed:
            with self._changed:
                self._readable.extend(self._unflushed)
                self._changed.notify_all()
            self._unflushed.clear()

    def read(self, timeout: float | None) -> list[CacheEvent]:
        """Takes all that is waiting. If nothing is, waits for an event, the timeout or the stream's end."""
        with self._changed:
            self._changed.wait_for(lambda: self._readable or self._closed, timeout)
            events = list(self._readable)
            self._readable.clear()
        return events

    def close(self) -> None:
        self.flush()
        with self._changed:
            self._closed = True
            self._changed.notify_all()


@dataclass(slots=True)
class RequestStats:
    """One request's counts of blocks."""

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
    """The state of the KV cache, and its totals since the start."""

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
