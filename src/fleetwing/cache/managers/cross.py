"""Cross-attention: the sequence of an encoder-decoder model is its source, and then its answer.

The source is the sequence's one span of media, and its slots hold each layer's cross-attention keys and
values. So reuse, beams, preemption and the tiers treat it like any other prefix. What differs is all here: it
never leaves a window, its own rows attend to nothing, and the kernels must be told where it ends.
"""

from collections.abc import Sequence

from fleetwing.backends.step import Step
from fleetwing.cache.blocks import SequenceBlocks
from fleetwing.cache.hashing import TokenHashes
from fleetwing.cache.managers.base import Geometry
from fleetwing.cache.managers.sliding_window import SlidingWindowManager, WindowGeometry


class CrossAttentionManager(SlidingWindowManager):
    """The manager of a source's keys and values, and of the decoder's own after them."""

    is_bounded_by_window = False  # A source may fill the context.

    def geometry(self, hashes: TokenHashes) -> Geometry:
        """To a window, the source is so many more sinks."""
        own, source = self._geometry, hashes.media_end
        if not isinstance(own, WindowGeometry):
            return own
        return WindowGeometry(own.block_tokens, own.window + source, own.sink_tokens + source)

    def attention_work(self, start: int, end: int, hashes: TokenHashes | None) -> tuple[float, float]:
        if hashes is None:
            return super().attention_work(start, end, hashes)
        source = hashes.media_end
        return self.geometry(hashes).attention_work(max(start, source), end) if end > source else (0, 0)

    def saved_tokens(self, seq: SequenceBlocks) -> int:
        """What the cache lacks of a source can be had only by encoding all of it again."""
        return seq.reused if seq.reused >= seq.hashes.media_end else 0

    def fill_step(self, step: Step, batch: Sequence[SequenceBlocks]) -> None:
        super().fill_step(step, batch)
        step.source_lengths = [seq.hashes.media_end for seq in batch]
