"""Runs a draft, be it a small model or an EAGLE head, over a paged cache of its own.

It computes nothing until it is asked for guesses, and then catches up with the sequence.
"""

import itertools
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BLOCK_TOKENS, Backend, Draw, Step, widest
from fleetwing.cache.keys import History
from fleetwing.cache.lease import Lease, OutOfBlocks
from fleetwing.cache.manager import GroupPlan, KVCache
from fleetwing.speculation.drafter import Track
from fleetwing.speculation.merged_groups import MergedGroups
from fleetwing.speculation.tree import ROOT

if TYPE_CHECKING:
    from fleetwing.speculation.features import FeatureKeeper

STEP_TOKENS = 128
Guesses = list[tuple[int, float]]  # ids of the base model with their log-probabilities, best first


class Level(NamedTuple):
    """Guesses to continue. A track's are numbered through the round, and `parents` are such numbers."""

    track: Track
    tokens: list[int]
    parents: list[int]


@dataclass(slots=True, eq=False)
class _Follower:
    track: Track
    id: int
    lease: Lease
    is_new: bool = True
    # Of the present round:
    parents: list[int] = field(default_factory=list)
    hidden: list[NDArray[np.float32]] = field(default_factory=list)  # a head's; the root's, then each node's


class _Rows(NamedTuple):
    """One follower's part of a step. Its slots are already granted."""

    follower: _Follower
    tokens: list[int]
    draws: int  # for so many of the last rows


class DraftModel:
    """With `features` it is an EAGLE head, whose position n pairs the features of n with token n + 1."""

    def __init__(
        self,
        backend: Backend,
        vocab_size: int,
        token_ids: Sequence[int],
        features: "FeatureKeeper | None" = None,
    ) -> None:
        self.backend = backend
        self.prefill_seconds = 0.0
        self._vocab_size = vocab_size  # of its embedding, which padding can make shorter than the base's
        self._token_ids = token_ids  # the base model's id for each logit that has one
        self._features = features
        self._shift = int(features is not None)
        self._followers: dict[Track, _Follower] = {}
        self._ids = itertools.count()

    def allocate(self, blocks: int, step_tokens: int, reuse: bool) -> None:
        """Under a window, `blocks` hold a sequence only if it is read in chunks of `step_tokens`."""
        self._chunk = min(step_tokens, STEP_TOKENS)
        groups = self.backend.kv_groups
        group = groups[widest(groups)]
        self.backend.allocate_kv([blocks] * len(groups))
        self._cache = KVCache(
            [GroupPlan(blocks, 0, group.window, group.sink_tokens)],
            MergedGroups(self.backend),
            block_tokens=BLOCK_TOKENS,
            step_tokens=self._chunk,
            # What a head makes of features that have left the window is of no use to a shorter prompt.
            reuse=reuse and not (self._features and group.window),
        )

    def begin(self, tracks: list[Track], children: int, prefill_tokens: float) -> dict[Track, Guesses]:
        """Starts a round: what may follow each track. One that it cannot catch up with yet is left out."""
        # A head needs the features of every token but the last, and forced tokens have none yet.
        ready = [t for t in tracks if not self._features or t.computed == len(t.tokens) - 1]
        guesses: dict[Track, Guesses] = {}
        known = [
            follower for track in ready if track in self._followers and (follower := self._follow(track))
        ]
        prefill_tokens = self._catch_up(sorted(known, key=_gap), children, prefill_tokens, guesses)
        for track in ready:  # One by one, so that each finds what it shares with the last in the cache.
            if prefill_tokens > 0 and track not in self._followers and (follower := self._follow(track)):
                prefill_tokens = self._catch_up([follower], children, prefill_tokens, guesses)
        return guesses

    def backlog(self, track: Track) -> int:
        """How many tokens it would have to read first, at most."""
        follower = self._followers.get(track)
        return len(track.tokens) - (follower.lease.computed if follower else 0)

    def extend(self, levels: list[Level], children: int) -> dict[Track, list[Guesses]]:
        """What may follow each token of each level. A track that the cache has no room for is left out."""
        batches: list[list[_Rows]] = [[]]
        for track, tokens, parents in levels:
            follower = self._followers[track]
            if self._grow(follower, len(tokens)):
                follower.parents += parents
                if sum(rows.draws for rows in batches[-1]) + len(tokens) > STEP_TOKENS:
                    batches.append([])
                batches[-1].append(_Rows(follower, tokens, len(tokens)))
        return {
            rows.follower.track: found
            for batch in batches
            for rows, found in zip(batch, self._run(batch, children), strict=True)
        }

    def end(self, track: Track) -> None:
        """Accepted guesses are computed again in the next round, where their rows are nearly free."""
        follower = self._followers[track]
        if follower.parents:
            self._cache.rewind(follower.id, len(follower.parents))
        follower.parents, follower.hidden = [], []

    def forget(self, track: Track) -> None:
        if follower := self._followers.pop(track, None):
            self._cache.release(follower.id)

    def _catch_up(
        self, behind: list[_Follower], children: int, allowance: float, guesses: dict[Track, Guesses]
    ) -> float:
        """Adds to `guesses`, and gives what is left of the allowance of tokens."""
        while behind and allowance > 0:
            started, batch, room = time.perf_counter(), [], STEP_TOKENS
            while behind and room and allowance > 0:
                follower, gap = behind[0], _gap(behind[0])
                count, start = int(min(gap, room, self._chunk, allowance)), follower.lease.computed
                if self._grow(follower, count):
                    tokens = follower.lease.history.tokens[start : start + count]
                    batch.append(_Rows(follower, tokens, draws=int(count == gap)))
                    room -= count
                    allowance -= count - (count == gap)
                    if count < gap:
                        break
                else:
                    self.forget(follower.track)
                del behind[0]
            is_prefill = any(rows.follower.is_new for rows in batch)
            for (follower, _, _), found in zip(batch, self._run(batch, children), strict=True):
                self._cache.commit(follower.id, follower.lease.length)
                if found:
                    guesses[follower.track], follower.is_new = found[0], False
            if is_prefill:
                self.prefill_seconds += time.perf_counter() - started
        return allowance

    def _follow(self, track: Track) -> _Follower | None:
        if follower := self._followers.get(track):
            tokens = follower.lease.history.tokens
            tokens += track.tokens[len(tokens) + self._shift :]
            return follower
        history = History(
            track.tokens[self._shift :],
            BLOCK_TOKENS,
            adapter=track.adapter if self._features else None,
            salt=repr((track.salt, track.tokens[: self._shift])),
            # A draft sees only an image's placeholders, but a head's features come from its pixels.
            extra_ids=track.extra_ids if self._features else (),
        )
        try:
            lease = self._cache.admit(id := next(self._ids), history)
        except OutOfBlocks:
            return None
        return self._followers.setdefault(track, _Follower(track, id, lease))

    def _grow(self, follower: _Follower, tokens: int) -> bool:
        try:
            self._cache.grow(follower.id, tokens)
        except OutOfBlocks:
            return False
        return True

    def _run(self, batch: list[_Rows], children: int) -> list[list[Guesses]]:
        if not batch:
            return []
        tables = [rows.follower.lease.tables[0].slots for rows in batch]
        step = Step([], [0], [], [tables] * len(self.backend.kv_groups))
        for follower, tokens, draws in batch:
            step.token_ids += [token if token < self._vocab_size else 0 for token in tokens]
            end = len(step.token_ids)
            step.query_offsets.append(end)
            step.context_lengths.append(follower.lease.length)
            step.trees.append(follower.parents)
            step.draws += [Draw(row, candidates=children) for row in range(end - draws, end)]
        if self._features:
            step.features = self._gather_features(batch, self._features)
        drawn = iter(self.backend.step(step).result())
        if self._features:
            hidden = iter(self.backend.taps(len(step.draws)))
            for rows in batch:
                rows.follower.hidden += itertools.islice(hidden, rows.draws)
        ids = self._token_ids
        return [
            [
                [(ids[index], logprob) for index, logprob, _ in row.candidates if index < len(ids)]
                for row in itertools.islice(drawn, rows.draws)
            ]
            for rows in batch
        ]

    def _gather_features(self, batch: list[_Rows], keeper: "FeatureKeeper") -> NDArray[np.float32]:
        total = sum(len(rows.tokens) for rows in batch)
        features = np.zeros((total, keeper.width + self.backend.taps(0).shape[1]), np.float32)
        row = 0
        for follower, tokens, _ in batch:
            own, lease = features[row : row + len(tokens)], follower.lease
            row += len(tokens)
            if follower.parents:
                own[:, keeper.width :] = [follower.hidden[p - ROOT] for p in follower.parents[-len(tokens) :]]
            else:
                own[:, : keeper.width] = keeper.read(follower.track.tables, lease.computed, lease.length)
        return features


def _gap(follower: _Follower) -> int:
    return len(follower.lease.history.tokens) - follower.lease.computed
