"""What a prompt's media change about its tokens: their names in the cache, and their rotary positions."""

from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from hashlib import shake_128
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import OverlayRows
from fleetwing.cache.hashing import hash_fields
from fleetwing.models.media import MediaSpan

_START, _END = attrgetter("start"), attrgetter("end")


class MediaLayout:
    """It never changes, so all of a request's sequences share one."""

    def __init__(self, spans: Sequence[MediaSpan]) -> None:
        self._spans = spans
        self.end = spans[-1].end
        self.extra_ids = _extra_ids(spans)
        self.has_grids = any(span.grid for span in spans)
        self._shifts = _shifts(spans) if self.has_grids else np.zeros((1, 3), np.int32)

    def within(self, start: int, end: int) -> Sequence[MediaSpan]:
        """The pieces that have a token at any of these positions."""
        spans = self._spans
        return spans[bisect_right(spans, start, key=_END) : bisect_right(spans, end - 1, key=_START)]

    def overlay(self, start: int, end: int, outputs: Mapping[int, NDArray[np.float32]]) -> list[OverlayRows]:
        """A part for each piece at these positions, with rows from 0. `outputs` go by a piece's start."""
        parts = []
        for span in self.within(start, end):
            low, high = max(span.start, start), min(span.end, end)
            rows = np.arange(low - start, high - start, dtype=np.int32)
            parts.append(OverlayRows(rows, outputs[span.start][low - span.start : high - span.start]))
        return parts

    def shifts(self, start: int, end: int) -> NDArray[np.int32]:
        """As in `Step.shifts`. All that follows the last piece is shifted alike, guesses in a tree too."""
        return self._shifts.take(np.arange(start, end), axis=0, mode="clip")


def join_overlays(parts: Sequence[OverlayRows]) -> OverlayRows | None:
    """As in `Step.overlay`."""
    if not parts:
        return None
    rows, values = zip(*parts, strict=True)
    return OverlayRows(np.concatenate(rows), np.concatenate(values))


def _extra_ids(spans: Sequence[MediaSpan]) -> "array[int]":
    """Each token has 64 bits of its own, so a false match of n tokens needs a collision in 64 n bits."""
    ids = array("Q")
    for span in spans:
        name = hash_fields(digest=span.digest, shape=repr((span.length, span.grid)))
        ids.frombytes(bytes(8 * (span.start - len(ids))) + shake_128(name).digest(8 * span.length))
    return ids


def _shifts(spans: Sequence[MediaSpan]) -> NDArray[np.int32]:
    """A row for each position up to the one after the last piece.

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
