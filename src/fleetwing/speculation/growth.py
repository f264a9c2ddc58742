"""Makes trees of a draft model's guesses, a level at a time, continuing the likeliest nodes of each."""

import math
import time
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetwing.speculation.draft_model import DraftModel, Guesses, Level
from fleetwing.speculation.drafter import Terms, Track, Verdict
from fleetwing.speculation.odds import Odds, Offers, Path, odds_by_salt
from fleetwing.speculation.tree import ROOT

_DEAR = 0.7  # At a higher price for a row, too few guesses are sure enough to repay the draft's own rows.
_PLENTY = 2.5  # A tree that already promises so many tokens is not worth a draft's steps.
_LEAST_ROOM = 1 / 16  # of the tokens that a draft must first read; a shorter answer cannot repay that
_USUAL_ANSWER = 256  # tokens; `max_tokens` is often far more than an answer takes
_SMOOTHING = 0.05


class _Node(NamedTuple):
    chance: float
    place: int  # in the tree
    path: Path
    parent: int  # as the draft numbers the nodes that it has continued


@dataclass(slots=True)
class _Round:
    odds: Odds
    offers: Offers = field(default_factory=dict)
    frontier: list[_Node] = field(default_factory=list)
    continued: int = 0


class ModelDrafter:
    def __init__(self, model: DraftModel) -> None:
        self._model = model
        self._odds = odds_by_salt()
        self._rounds: dict[Track, _Round] = {}
        self._level_seconds = 0.0
        self._best_share = 0.5  # how likely a node's best child usually is, given the node

    @property
    def prefill_seconds(self) -> float:
        return self._model.prefill_seconds

    def runner_ups(self, terms: Terms) -> int:
        return 0

    def propose(self, tracks: list[Track], terms: Terms) -> None:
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

    def learn(self, verdict: Verdict) -> None:
        if round := self._rounds.get(verdict.track):
            round.odds.learn(round.offers, verdict.taken)

    def forget(self, track: Track) -> None:
        self._model.forget(track)

    def _is_worth_a_round(self, track: Track, terms: Terms) -> bool:
        if not terms.prices:
            return True
        to_come = min(track.room, _USUAL_ANSWER + track.generated)
        can_repay = to_come >= _LEAST_ROOM * self._model.backlog(track)
        return can_repay and terms.price(0) < _DEAR and sum(track.tree.chances) < _PLENTY

    def _add_level(self, terms: Terms) -> bool:
        chosen: dict[Track, list[_Node]] = {}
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
            Level(track, [node.path[-1] for node in nodes], [node.parent for node in nodes])
            for track, nodes in chosen.items()
        ]
        for track, found in self._model.extend(levels, terms.shape.children).items():
            round = self._rounds[track]
            for node, guesses in zip(chosen[track], found, strict=True):
                self._add(track, node, round.continued, guesses, terms)
                round.continued += 1
        self._level_seconds += _SMOOTHING * (time.perf_counter() - started - self._level_seconds)
        return True

    def _add(self, track: Track, node: _Node, number: int, guesses: Guesses, terms: Terms) -> None:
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
