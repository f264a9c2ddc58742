"""Sliding windows: a sequence holds only its sinks and the blocks in its window.

A block that leaves the window is given back and stays cached. None is overwritten in place, as in a ring, so
a prefix of any length can be reused as long as the blocks that its next token attends to are there.
"""

from bisect import bisect_right
from dataclasses import dataclass

from fleetwing.backends.step import NO_BLOCK
from fleetwing.cache.blocks import SequenceBlocks
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.managers.base import CacheHit, Geometry
from fleetwing.cache.managers.full import FullAttentionManager
from fleetwing.ir.cache_spec import CacheSpec


@dataclass(frozen=True, slots=True)
class WindowGeometry(Geometry):
    """The capacity arithmetic of a group with a window."""

    window: int
    sink_tokens: int = 0

    def passed(self, position: int) -> range:
        sinks = self.blocks(self.sink_tokens)
        oldest = position - (self.window - self.sink_tokens) + 1
        return range(sinks, max(oldest // self.block_tokens, sinks))

    def next_pass(self, position: int) -> int:
        """The first position after this one at which another block is passed."""
        return (self.passed(position).stop + 1) * self.block_tokens + self.window - self.sink_tokens - 1

    def beam_blocks(self, length: int, step_tokens: int = 1) -> int:
        # A step reads its own tokens and the window of its first. At worst they start on a block's last slot.
        span = step_tokens + self.window - self.sink_tokens - 1
        return min(self.blocks(length), self.blocks(self.sink_tokens) + 1 + self.blocks(span - 1))

    def attention_work(self, start: int, end: int) -> tuple[float, float]:
        return (end - start) * min((start + end) / 2, self.window), min(end, self.window + end - start)


def largest_window(
    block_tokens: int,
    sinks: int,
    capacity: int,
    prompt: int,
    new_tokens: int,
    step_tokens: int,
    beams: int = 1,
) -> int:
    """The largest window, up to the whole sequence, in which a request fits `capacity` blocks. 0 if none."""

    def need(window: int) -> int:
        return WindowGeometry(block_tokens, window, sinks).request_blocks(
            prompt, new_tokens, step_tokens, beams
        )

    # Bisection is sound: without a ring, the need never falls as the window grows.
    fitting = bisect_right(range(sinks + 1, prompt + new_tokens + 1), capacity, key=need)
    return sinks + fitting if fitting else 0


class SlidingWindowManager(FullAttentionManager):
    """The manager of keys and values under a window. Without one, it acts as for full attention."""

    @staticmethod
    def geometry_of(spec: CacheSpec, block_tokens: int) -> Geometry:
        if spec.window is None:
            return Geometry(block_tokens)
        return WindowGeometry(block_tokens, spec.window, spec.sink_tokens)

    def longest_hit(self, hashes: TokenHashes, tokens: int, reusable: int) -> CacheHit:
        """A long prefix can match where a shorter one does not, so it retries below each missing block."""
        geometry, full = self.geometry(hashes), tokens // self._block_tokens
        missing = self._first_missing(hashes, range(min(geometry.passed(0).start, full)))  # among the sinks
        while True:
            full = full if missing is None else missing
            hit = self._hit_after(hashes, full, tokens, reusable)
            missing = self._first_missing(hashes, range(geometry.passed(hit.tokens).stop, full))
            if missing is None:
                return hit

    def commit(self, seq: SequenceBlocks, before: int) -> int:
        quiet_until = super().commit(seq, before)
        geometry, table = self.geometry(seq.hashes), seq.tables[self.group]
        if not isinstance(geometry, WindowGeometry):
            return quiet_until
        position = seq.computed if seq.slides_to is None else min(seq.computed, seq.slides_to)
        for index in range(geometry.passed(before).stop, geometry.passed(position).stop):
            if block := table.blocks.pop(index, None):
                self.pool.release(block)
                table.block_ids[index] = NO_BLOCK
        return min(quiet_until, geometry.next_pass(seq.computed))

    def check_roll_back(self, seq: SequenceBlocks, length: int) -> None:
        passed = self.geometry(seq.hashes).passed
        if length and len(passed(length)) < len(passed(seq.computed)):
            raise ValueError(f"Cannot roll back to {length} tokens: its window has been given back")

    def blocks_to_send(self, seq: SequenceBlocks, tokens: int, skip: int) -> list[int]:
        # Under a window, to have a late block says nothing of the earlier ones.
        return super().blocks_to_send(seq, tokens, 0 if isinstance(self._geometry, WindowGeometry) else skip)
