"""A draft's cache has one block table, which serves all its layers, whatever their windows."""

import itertools
import math
import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import KVGroup, ModelRunner, widest_group
from fleetwing.backends.step import BLOCK_TOKENS, SampleRequest, Step
from fleetwing.backends.store import JoinedStore, PayloadStore
from fleetwing.cache.blocks import OutOfBlocks, SequenceBlocks
from fleetwing.cache.coordinator import GroupPlan, KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes
from fleetwing.ir.cache_spec import CacheSpec, attention_spec
from fleetwing.ir.program import Program
from fleetwing.speculation.drafters.base import (
    ROOT,
    AcceptanceRates,
    DraftBudget,
    DraftState,
    Offers,
    TokenPath,
    VerifiedDraft,
    rates_by_salt,
)


def within_window(program: Program, group: KVGroup) -> Program:
    """The draft gets as many blocks as `group`, so no layer may look further back. Narrower windows stay."""

    def narrowed(spec: CacheSpec) -> CacheSpec:
        if group.spec.window is None or (
            spec.window and spec.window <= group.spec.window - group.spec.sink_tokens
        ):
            return spec
        return attention_spec(group.spec.window, group.spec.sink_tokens)

    return program.with_cache(narrowed)


# MERGED: Runs a draft, be it a small model or an EAGLE head, over a paged cache of its own.
# MERGED:
# MERGED: It computes nothing until it is asked for guesses, and then catches up with the sequence.


STEP_TOKENS = 128
Candidates = list[tuple[int, float]]  # ids of the base model with their log-probabilities, best first


class TreeLevel(NamedTuple):
    """Guesses to continue. A track's are numbered through the round, and `parents` are such numbers."""

    track: DraftState
    tokens: list[int]
    parents: list[int]


@dataclass(slots=True, eq=False)
class _DraftSequence:
    track: DraftState
    id: int
    blocks: SequenceBlocks
    is_new: bool = True
    # Of the present round:
    parents: list[int] = field(default_factory=list)
    hidden: list[NDArray[np.float32]] = field(default_factory=list)  # a head's; the root's, then each node's


class _Rows(NamedTuple):
    """One follower's part of a step. Its slots are already granted."""

    follower: _DraftSequence
    tokens: list[int]
    samples: int  # for so many of the last rows


class DraftModel:
    """With `features` it is an EAGLE head, whose position n pairs the features of n with token n + 1."""

    def __init__(
        self,
        runner: ModelRunner,
        vocab_size: int,
        token_ids: Sequence[int],
        features: PayloadStore | None = None,
    ) -> None:
        self.runner = runner
        self.prefill_seconds = 0.0
        self._vocab_size = vocab_size  # of its embedding, which padding can make shorter than the base's
        self._token_ids = token_ids  # the base model's id for each logit that has one
        self._features = features
        self._shift = int(features is not None)
        self._followers: dict[DraftState, _DraftSequence] = {}
        self._ids = itertools.count()

    def allocate(self, blocks: int, step_tokens: int, reuse: bool) -> None:
        """Under a window, `blocks` hold a sequence only if it is read in chunks of `step_tokens`."""
        self._chunk = min(step_tokens, STEP_TOKENS)
        # One block table serves all its layers, whatever their windows.
        groups = self.runner.store.groups
        spec = groups[widest_group(groups)].spec
        store = JoinedStore((self.runner.store, [0] * len(groups)))
        store.allocate([blocks])
        self._cache = KVCacheCoordinator(
            [GroupPlan(spec, blocks)],
            store,
            block_tokens=BLOCK_TOKENS,
            step_tokens=self._chunk,
            # What a head makes of features that have left the window is of no use to a shorter prompt.
            reuse=reuse and not (self._features and spec.window),
        )

    def begin(
        self, tracks: list[DraftState], children: int, prefill_tokens: float
    ) -> dict[DraftState, Candidates]:
        """Starts a round: what may follow each track. One that it cannot catch up with yet is left out."""
        # A head needs the features of every token but the last, and forced tokens have none yet.
        ready = [t for t in tracks if not self._features or t.computed == len(t.tokens) - 1]
        guesses: dict[DraftState, Candidates] = {}
        known = [
            follower for track in ready if track in self._followers and (follower := self._follow(track))
        ]
        prefill_tokens = self._catch_up(sorted(known, key=_gap), children, prefill_tokens, guesses)
        for track in ready:  # One by one, so that each finds what it shares with the last in the cache.
            if prefill_tokens > 0 and track not in self._followers and (follower := self._follow(track)):
                prefill_tokens = self._catch_up([follower], children, prefill_tokens, guesses)
        return guesses

    def backlog(self, track: DraftState) -> int:
        """How many tokens it would have to read first, at most."""
        follower = self._followers.get(track)
        return len(track.tokens) - (follower.blocks.computed if follower else 0)

    def extend(self, levels: list[TreeLevel], children: int) -> dict[DraftState, list[Candidates]]:
        """What may follow each token of each level. A track that the cache has no room for is left out."""
        batches: list[list[_Rows]] = [[]]
        for track, tokens, parents in levels:
            follower = self._followers[track]
            if self._grow(follower, len(tokens)):
                follower.parents += parents
                if sum(rows.samples for rows in batches[-1]) + len(tokens) > STEP_TOKENS:
                    batches.append([])
                batches[-1].append(_Rows(follower, tokens, len(tokens)))
        return {
            rows.follower.track: found
            for batch in batches
            for rows, found in zip(batch, self._run(batch, children), strict=True)
        }

    def end(self, track: DraftState) -> None:
        """Accepted guesses are computed again in the next round, where their rows are nearly free."""
        follower = self._followers[track]
        if follower.parents:
            self._cache.roll_back(follower.id, len(follower.parents))
        follower.parents, follower.hidden = [], []

    def forget(self, track: DraftState) -> None:
        if follower := self._followers.pop(track, None):
            self._cache.release(follower.id)

    def _catch_up(
        self,
        behind: list[_DraftSequence],
        children: int,
        allowance: float,
        guesses: dict[DraftState, Candidates],
    ) -> float:
        """Adds to `guesses`, and gives what is left of the allowance of tokens."""
        while behind and allowance > 0:
            started, batch, room = time.perf_counter(), [], STEP_TOKENS
            while behind and room and allowance > 0:
                follower, gap = behind[0], _gap(behind[0])
                count, start = int(min(gap, room, self._chunk, allowance)), follower.blocks.computed
                if self._grow(follower, count):
                    tokens = follower.blocks.hashes.tokens[start : start + count]
                    batch.append(_Rows(follower, tokens, samples=int(count == gap)))
                    room -= count
                    allowance -= count - (count == gap)
                    if count < gap:
                        break
                else:
                    self.forget(follower.track)
                del behind[0]
            is_prefill = any(rows.follower.is_new for rows in batch)
            for (follower, _, _), found in zip(batch, self._run(batch, children), strict=True):
                self._cache.commit(follower.id, follower.blocks.length)
                if found:
                    guesses[follower.track], follower.is_new = found[0], False
            if is_prefill:
                self.prefill_seconds += time.perf_counter() - started
        return allowance

    def _follow(self, track: DraftState) -> _DraftSequence | None:
        if follower := self._followers.get(track):
            tokens = follower.blocks.hashes.tokens
            tokens += track.tokens[len(tokens) + self._shift :]
            return follower
        hashes = TokenHashes(
            track.tokens[self._shift :],
            BLOCK_TOKENS,
            adapter=track.adapter if self._features else None,
            salt=repr((track.salt, track.tokens[: self._shift])),
            # A draft sees only an image's placeholders, but a head's features come from its pixels.
            extra_ids=track.extra_ids if self._features else (),
        )
        try:
            blocks = self._cache.admit(id := next(self._ids), hashes)
        except OutOfBlocks:
            return None
        return self._followers.setdefault(track, _DraftSequence(track, id, blocks))

    def _grow(self, follower: _DraftSequence, tokens: int) -> bool:
        try:
            self._cache.allocate_slots(follower.id, tokens)
        except OutOfBlocks:
            return False
        return True

    def _run(self, batch: list[_Rows], children: int) -> list[list[Candidates]]:
        if not batch:
            return []
        tables = [rows.follower.blocks.tables[0].slots for rows in batch]
        step = Step([], [0], [], [tables] * len(self.runner.store.groups))
        for follower, tokens, samples in batch:
            step.token_ids += [token if token < self._vocab_size else 0 for token in tokens]
            end = len(step.token_ids)
            step.query_offsets.append(end)
            step.context_lengths.append(follower.blocks.length)
            step.trees.append(follower.parents)
            step.samples += [SampleRequest(row, candidates=children) for row in range(end - samples, end)]
        if self._features:
            step.features = self._gather_features(batch, self._features)
        sampled = iter(self.runner.step(step).result())
        if self._features:
            hidden = iter(self.runner.taps(len(step.samples)))
            for rows in batch:
                rows.follower.hidden += itertools.islice(hidden, rows.samples)
        ids = self._token_ids
        return [
            [
                [(ids[index], logprob) for index, logprob, _ in row.candidates if index < len(ids)]
                for row in itertools.islice(sampled, rows.samples)
            ]
            for rows in batch
        ]

    def _gather_features(self, batch: list[_Rows], keeper: PayloadStore) -> NDArray[np.float32]:
        total = sum(len(rows.tokens) for rows in batch)
        features = np.zeros((total, keeper.width + self.runner.taps(0).shape[1]), np.float32)
        row = 0
        for follower, tokens, _ in batch:
            own, blocks = features[row : row + len(tokens)], follower.blocks
            row += len(tokens)
            if follower.parents:
                own[:, keeper.width :] = [follower.hidden[p - ROOT] for p in follower.parents[-len(tokens) :]]
            else:
                own[:, : keeper.width] = keeper.read(follower.track.tables, blocks.computed, blocks.length)
        return features


def _gap(follower: _DraftSequence) -> int:
    return len(follower.blocks.hashes.tokens) - follower.blocks.computed


# MERGED: Makes trees of a draft model's guesses, a level at a time, continuing the likeliest nodes of each.


_DEAR = 0.7  # At a higher price for a row, too few guesses are sure enough to repay the draft's own rows.
_PLENTY = 2.5  # A tree that already promises so many tokens is not worth a draft's steps.
_LEAST_ROOM = 1 / 16  # of the tokens that a draft must first read; a shorter answer cannot repay that
_USUAL_ANSWER = 256  # tokens; `max_tokens` is often far more than an answer takes
_SMOOTHING = 0.05


class _Node(NamedTuple):
    chance: float
    place: int  # in the tree
    path: TokenPath
    parent: int  # as the draft numbers the nodes that it has continued


@dataclass(slots=True)
class _Round:
    odds: AcceptanceRates
    offers: Offers = field(default_factory=dict)
    frontier: list[_Node] = field(default_factory=list)
    continued: int = 0


class ModelDrafter:
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._odds = rates_by_salt()
        self._rounds: dict[DraftState, _Round] = {}
        self._level_seconds = 0.0
        self._best_share = 0.5  # how likely a node's best child usually is, given the node

    @property
    def prefill_seconds(self) -> float:
        return self._model.prefill_seconds

    def runner_ups(self, terms: DraftBudget) -> int:
        return 0

    def propose(self, tracks: list[DraftState], terms: DraftBudget) -> None:
        tracks = [track for track in tracks if track.room and self._is_worth_a_round(track, terms)]
        self._rounds = {}
        for track, guesses in self._model.begin(tracks, terms.shape.children, terms.prefill_tokens).items():
            self._rounds[track] = _Round(self._odds(track.salt, track.is_greedy))
            self._add(track, _Node(1.0, ROOT, (), ROOT), ROOT, guesses, terms)
        for _ in range(terms.shape.levels - 1):
            if not self._add_level(terms):
                break
        for track in self._rounds:
            self._model.end(track)

    def learn(self, verdict: VerifiedDraft) -> None:
        if round := self._rounds.get(verdict.track):
            round.odds.learn(round.offers, verdict.taken)

    def forget(self, track: DraftState) -> None:
        self._model.forget(track)

    def _is_worth_a_round(self, track: DraftState, terms: DraftBudget) -> bool:
        if not terms.prices:
            return True
        to_come = min(track.room, _USUAL_ANSWER + track.generated)
        can_repay = to_come >= _LEAST_ROOM * self._model.backlog(track)
        return can_repay and terms.price(0) < _DEAR and sum(track.tree.chances) < _PLENTY

    def _add_level(self, terms: DraftBudget) -> bool:
        chosen: dict[DraftState, list[_Node]] = {}
        gain = 0.0
        for track, round in self._rounds.items():
            best, round.frontier = sorted(round.frontier, reverse=True)[: terms.shape.children], []
            price = terms.price(sum(chance > self._best_share / 2 for chance in track.tree.chances))
            if nodes := [node for node in best if node.chance * self._best_share >= price]:
                chosen[track] = nodes
                gain += sum(node.chance * self._best_share - price for node in nodes)
        if not chosen or gain < self._level_seconds * terms.tokens_per_second:
            self._level_seconds *= 1 - _SMOOTHING / 10  # so that one slow reading is not final
            return False
        started = time.perf_counter()
        levels = [
            TreeLevel(track, [node.path[-1] for node in nodes], [node.parent for node in nodes])
            for track, nodes in chosen.items()
        ]
        for track, found in self._model.extend(levels, terms.shape.children).items():
            round = self._rounds[track]
            for node, guesses in zip(chosen[track], found, strict=True):
                self._add(track, node, round.continued, guesses, terms)
                round.continued += 1
        self._level_seconds += _SMOOTHING * (time.perf_counter() - started - self._level_seconds)
        return True

    def _add(
        self, track: DraftState, node: _Node, number: int, guesses: Candidates, terms: DraftBudget
    ) -> None:
        """With prices, a chance is what such guesses have come to so far. Without, it is the draft's word."""
        round, tree = self._rounds[track], track.tree
        offers: list[tuple[int, Hashable]] = []
        for rank, (token, logprob) in enumerate(guesses):
            share = min(math.exp(logprob), 1.0)
            if terms.prices:
                kind = rank == 0, int(10 * share), (node.place, token) in tree.children
                known = round.odds.chance(kind)
                share = round.odds.start(kind, share) if known is None else known
                offers.append((token, kind))
                if rank == 0:
                    self._best_share += _SMOOTHING * (share - self._best_share)
            chance, path = node.chance * share, (*node.path, token)
            place = tree.add(token, node.place, chance, self)
            if len(path) < track.room:
                round.frontier.append(_Node(chance, place, path, number))
        round.offers[node.path] = offers
