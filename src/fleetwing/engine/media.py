"""What a prompt's media change about its tokens: their hashes, embeddings, rotary positions and masks."""

from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import shake_128
from itertools import pairwise
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import ModelRunner
from fleetwing.backends.step import BLOCK_TOKENS, NO_ADAPTER, OverlayRows, Step
from fleetwing.cache.coordinator import GroupPlan, KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes, hash_fields
from fleetwing.config import EngineConfig
from fleetwing.ir.program import Graph
from fleetwing.models.media import MediaSpan

EncoderOutput = NDArray[np.float32]  # a row for each token of a span
_START, _END = attrgetter("start"), attrgetter("end")


class MediaLayout:
    """The media spans of one prompt. It never changes, so all of a request's sequences share one."""

    def __init__(self, spans: Sequence[MediaSpan]) -> None:
        self._spans = spans
        self.end = spans[-1].end
        self.extra_ids = _extra_ids(spans)
        self._has_grids = any(span.grid for span in spans)
        self._shifts = _shifts(spans) if self._has_grids else np.zeros((1, 3), np.int32)

    def within(self, start: int, end: int) -> Sequence[MediaSpan]:
        """The spans that have a token at any of these positions."""
        spans = self._spans
        return spans[bisect_right(spans, start, key=_END) : bisect_right(spans, end - 1, key=_START)]

    def unbroken_at(self, end: int) -> range | None:
        """The bidirectional span that a chunk would cut in two by ending here, if any."""
        for span in self.within(end, end + 1):
            if span.is_bidirectional and span.start < end:
                return range(span.start, span.end)
        return None

    def attach(
        self, step: Step, row: int, start: int, end: int, outputs: Mapping[int, EncoderOutput]
    ) -> None:
        """Adds positions `start` to `end` to the step's overlay, shifts and lookahead, from `row` on.

        `outputs` are the encoder's, by the start of their spans.
        """
        if self._has_grids:
            if step.shifts is None:
                step.shifts = np.zeros((len(step.token_ids), 3), np.int32)
            step.shifts[row : row + end - start] = self.shifts(start, end)
        parts = []
        for span in self.within(start, end):
            low, high = max(span.start, start), min(span.end, end)
            rows = np.arange(row + low - start, row + high - start, dtype=np.int32)
            parts.append(OverlayRows(rows, outputs[span.start][low - span.start : high - span.start]))
            if span.is_bidirectional:
                # A prefix hit may end inside it, as those keys and values were made with the rest in view.
                assert high == span.end, "A chunk ends inside a bidirectional span"
                step.lookahead = step.lookahead or [0] * len(step.token_ids)
                step.lookahead[row + low - start : row + high - start] = reversed(range(high - low))
        if parts:
            all_rows, values = zip(*filter(None, (step.overlay, *parts)), strict=True)
            step.overlay = OverlayRows(np.concatenate(all_rows), np.concatenate(values))

    def shifts(self, start: int, end: int) -> NDArray[np.int32]:
        """As in `Step.shifts`. All that follows the last span is shifted alike, draft tokens too."""
        return self._shifts.take(np.arange(start, end), axis=0, mode="clip")


def with_room_for_spans(config: EngineConfig, program: Graph, largest_span: int) -> EngineConfig:
    """The config by which runners and caches are sized.

    A step that has one token left for a bidirectional span computes all of it, so it can exceed its budget.
    In an encoder-only model each text is such a span.
    """
    excess = max(largest_span - 1, 0) if program.looks_ahead or program.is_encoder_only else 0
    return replace(config, max_step_tokens=config.max_step_tokens + excess)


def prompt_steps(
    runner: ModelRunner,
    ids: list[int],
    media: Sequence[MediaSpan],
    cuts: Sequence[int],
    adapter: int = NO_ADAPTER,
) -> Iterator[Step]:
    """The steps that read one prompt without an engine, from each of the rising `cuts` to the next.

    A cut inside a bidirectional span moves to its end. Each pool of the runner's store must have room for the
    whole prompt.
    """
    layout = MediaLayout(media) if media else None
    if layout:
        cuts = sorted({run.stop if (run := layout.unbroken_at(cut)) else cut for cut in cuts})
    outputs = {span.start: runner.encode(span.load(), adapter) for span in media}
    plans = [GroupPlan(group.spec, group.blocks_for(len(ids))) for group in runner.store.groups]
    cache = KVCacheCoordinator(
        plans, runner.store, block_tokens=BLOCK_TOKENS, step_tokens=len(ids), reuse=False
    )
    blocks = cache.admit(0, TokenHashes(ids, BLOCK_TOKENS, extra_ids=layout.extra_ids if layout else ()))
    cache.allocate_slots(0, len(ids))
    for start, end in pairwise(cuts):
        step = Step(ids[start:end], [0, end - start], [end], [], adapters=[adapter] * (adapter != NO_ADAPTER))
        cache.fill_step(step, [blocks])
        if layout:
            layout.attach(step, 0, start, end, outputs)
        yield step


def _extra_ids(spans: Sequence[MediaSpan]) -> "array[int]":
    """64 bits for each token of the spans, so a false match of n tokens needs a collision in 64 n bits."""
    ids = array("Q")
    for span in spans:
        name = hash_fields(digest=span.digest, shape=repr((span.length, span.grid)))
        ids.frombytes(bytes(8 * (span.start - len(ids))) + shake_128(name).digest(8 * span.length))
    return ids


def _shifts(spans: Sequence[MediaSpan]) -> NDArray[np.int32]:
    """A row for each position up to the one after the last span.

    A grid's tokens count their row and column on the second and third axes, from the position at which it
    starts. The text after it goes on from the largest of them.
    """
    shifts = np.zeros((spans[-1].end + 1, 3), np.int32)
    jumps = np.zeros((len(shifts), 1), np.int32)  # by how much all from each position on moves
    for span in spans:
        if span.grid:
            index = np.arange(span.length, dtype=np.int32)
            places = np.stack([np.zeros_like(index), *np.divmod(index, span.grid[1])], axis=1)
            shifts[span.start : span.end] = places - index[:, None]
            jumps[span.end] = max(span.grid) - span.length
    shifts += jumps.cumsum(axis=0, dtype=np.int32)
    return shifts
