"""Capacity arithmetic: how many blocks of one group a request can need. It assumes no reuse."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True)
class Geometry:
    """Position p is always in block p // block_tokens. A window drops old blocks, and never wraps."""

    block_tokens: int
    window: int | None = None
    sink_tokens: int = 0

    def blocks(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def after_source(self, tokens: int) -> "Geometry":
        """For a sequence whose sinks and window start after a source, which is attended to throughout."""
        if self.window is None or not tokens:
            return self
        return Geometry(self.block_tokens, self.window + tokens, self.sink_tokens + tokens)

    def passed(self, position: int) -> range:
        """The blocks that no token from `position` onwards attends to."""
        if self.window is None:
            return range(0)
        sinks = self.blocks(self.sink_tokens)
        oldest = position - (self.window - self.sink_tokens) + 1
        return range(sinks, max(oldest // self.block_tokens, sinks))

    def next_pass(self, position: int) -> int | None:
        """The first position after this one at which another block is passed."""
        if self.window is None:
            return None
        return (self.passed(position).stop + 1) * self.block_tokens + self.window - self.sink_tokens - 1

    def attended(self, position: int, blocks: int) -> list[int]:
        """Those of the first `blocks` blocks that are not passed at `position`."""
        passed = self.passed(position)
        return [*range(min(passed.start, blocks)), *range(passed.stop, blocks)]

    def beam_blocks(self, length: int, step_tokens: int = 1) -> int:
        """The most that one beam holds at once on its way to `length`, in steps of up to `step_tokens`."""
        if self.window is None:
            return self.blocks(length)
        # A step reads its own tokens and the window of its first. At worst they start on a block's last slot.
        span = step_tokens + self.window - self.sink_tokens - 1
        return min(self.blocks(length), self.blocks(self.sink_tokens) + 1 + self.blocks(span - 1))

    def request_blocks(self, prompt: int, new_tokens: int, step_tokens: int, beams: int = 1) -> int:
        """The most that a request holds at once: the prompt in steps, then one token a step in each beam."""
        prefill = self.beam_blocks(prompt, step_tokens)
        if not new_tokens:
            return prefill
        length = prompt + new_tokens
        per_beam = self.beam_blocks(length)
        # Beams share what they hold of the prompt's full blocks, and own all they hold after those.
        private = min(self.blocks(length) - prompt // self.block_tokens, per_beam)
        return max(prefill, per_beam + (beams - 1) * private)

    def largest_window(
        self, capacity: int, prompt: int, new_tokens: int, step_tokens: int, beams: int
    ) -> int:
        """The largest window, up to the whole sequence, in which the request fits `capacity`. 0 if none."""
        fits, too_large = self.sink_tokens, prompt + new_tokens + 1
        while too_large - fits > 1:  # Bisection is sound: without a ring, need never falls as a window grows.
            window = (fits + too_large) // 2
            need = replace(self, window=window).request_blocks(prompt, new_tokens, step_tokens, beams)
            fits, too_large = (window, too_large) if need <= capacity else (fits, window)
        return fits if fits > self.sink_tokens else 0


def apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` in proportion to the weights. What rounding leaves goes one each to the first ones."""
    shares = [total * weight // sum(weights) for weight in weights]
    leftover = total - sum(shares)
    return [share + (index < leftover) for index, share in enumerate(shares)]
