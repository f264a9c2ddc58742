"""What a prompt's media change about its tokens: their names in the cache, and their rotary positions."""

from array import array
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from hashlib import shake_128
from operator import attrgetter

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import Overlaid
from fleetwing.cache.keys import hash_fields
from fleetwing.models.media import Media

_START, _END = attrgetter("start"), attrgetter("end")


class MediaLayout:
    """It never changes, so all of a request's sequences share one."""

    def __init__(self, pieces: Sequence[Media]) -> None:
        self._pieces = pieces
        self.end = pieces[-1].end
        self.extra_ids = _extra_ids(pieces)
        self.has_grids = any(piece.grid for piece in pieces)
        self._shifts = _shifts(pieces) if self.has_grids else np.zeros((1, 3), np.int32)

    def within(self, start: int, end: int) -> Sequence[Media]:
        """The pieces that have a token at any of these positions."""
        pieces = self._pieces
        return pieces[bisect_right(pieces, start, key=_END) : bisect_right(pieces, end - 1, key=_START)]

    def overlay(self, start: int, end: int, outputs: Mapping[int, NDArray[np.float32]]) -> list[Overlaid]:
        """A part for each piece at these positions, with rows from 0. `outputs` go by a piece's start."""
        parts = []
        for piece in self.within(start, end):
            low, high = max(piece.start, start), min(piece.end, end)
            rows = np.arange(low - start, high - start, dtype=np.int32)
            parts.append(Overlaid(rows, outputs[piece.start][low - piece.start : high - piece.start]))
        return parts

    def shifts(self, start: int, end: int) -> NDArray[np.int32]:
        """As in `Step.shifts`. All that follows the last piece is shifted alike, guesses in a tree too."""
        return self._shifts.take(np.arange(start, end), axis=0, mode="clip")


def joined(parts: Sequence[Overlaid]) -> Overlaid | None:
    """As in `Step.overlay`."""
    if not parts:
        return None
    rows, values = zip(*parts, strict=True)
    return Overlaid(np.concatenate(rows), np.concatenate(values))


def _extra_ids(pieces: Sequence[Media]) -> "array[int]":
    """Each token has 64 bits of its own, so a false match of n tokens needs a collision in 64 n bits."""
    ids = array("Q")
    for piece in pieces:
        name = hash_fields(digest=piece.digest, shape=repr((piece.length, piece.grid)))
        ids.frombytes(bytes(8 * (piece.start - len(ids))) + shake_128(name).digest(8 * piece.length))
    return ids


def _shifts(pieces: Sequence[Media]) -> NDArray[np.int32]:
    """A row for each position up to the one after the last piece.

    A grid's tokens count their row and column on the second and third axes, from the position at which it
    starts. The text after it goes on from the largest of them.
    """
    shifts = np.zeros((pieces[-1].end + 1, 3), np.int32)
    jumps = np.zeros((len(shifts), 1), np.int32)  # by how much all from each position on moves
    for piece in pieces:
        if piece.grid:
            index = np.arange(piece.length, dtype=np.int32)
            places = np.stack([np.zeros_like(index), *np.divmod(index, piece.grid[1])], axis=1)
            shifts[piece.start : piece.end] = places - index[:, None]
            jumps[piece.end] = max(piece.grid) - piece.length
    shifts += jumps.cumsum(axis=0, dtype=np.int32)
    return shifts
