"""Beam search, ranked and stopped as `transformers` does with `early_stopping=False`.

A round costs no more with a longer prompt or answer. Paths are linked lists with common starts, and a beam
that loses is turned into a copy of one that branches, by replacing only the tokens in which they differ.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from operator import itemgetter
from typing import NamedTuple

from fleetwing.backends.step import NOT_FINITE, SampleRequest, SampleResult
from fleetwing.engine.request import EngineRequest
from fleetwing.engine.sequence import (
    Reparenting,
    RequestFailure,
    Sequence,
    SequenceControl,
    SequenceGroup,
    guarded,
)
from fleetwing.engine.strategies.rules import DecodeRules, RuledStrategy
from fleetwing.results import FinishReason

_LARGEST_EXPONENT = 600.0  # keeps any length penalty within a float's range


@dataclass(slots=True, eq=False, repr=False)
class _Path:
    """The tokens that one beam has generated: the last of them, and the path before it."""

    before: "_Path | None"  # None for the empty path, whose `sampled` means nothing
    sampled: SampleResult
    length: int
    score: float  # the sum of its log-probabilities, with what bias and penalties changed

    def tokens(self) -> list[SampleResult]:
        path, tokens = self, []
        while path.before:
            tokens.append(path.sampled)
            path = path.before
        return tokens[::-1]

    def common_length(self, other: "_Path") -> int:
        """How many leading tokens it shares with a path that is as long."""
        path = self
        while path is not other and path.before and other.before:
            path, other = path.before, other.before
        return path.length


class _Offer(NamedTuple):
    """One beam's part of a round."""

    sequence: Sequence
    beam: "BeamStrategy"
    top: list[tuple[int, float]]  # as in `SampleResult`, like the next
    candidates: Iterable[tuple[int, float, float]]


class _Hypothesis(NamedTuple):
    """A finished answer."""

    score: float  # with the length penalty
    path: _Path
    reason: FinishReason


class BeamStrategy(RuledStrategy):
    """One beam. It advances one token a round, forced or not, so that equal lengths are compared."""

    in_lockstep = True

    def __init__(self, search: "BeamSearch", path: _Path, rules: DecodeRules, place: int) -> None:
        self.num_sequences = 1 if path.length else search.request.beam_width
        self.path = path
        self.rules = rules
        self.place = place  # among the beams of its round, best first
        self._search = search
        self._is_forced = False

    def sample_requests(self, sequence: Sequence, row: int) -> list[SampleRequest]:
        request, rules = self._search.request, self.rules
        listed, forced = request.logprobs or 0, rules.forced()
        self._is_forced = forced >= 0
        if self._is_forced:
            return [SampleRequest(row, token=forced, logprobs=listed)]
        # Enough to fill the next round from this beam alone, whichever of them end an answer.
        count = request.beam_width + max(
            request.beam_width, len(request.stop_token_ids), request.allowed_logprobs
        )
        return [SampleRequest(row, logprobs=listed, candidates=count, edits=rules.edits())]

    def advance(self, sequence: Sequence, results: list[SampleResult], control: SequenceControl) -> None:
        [sampled] = results
        if sampled.token == NOT_FINITE:
            raise RequestFailure.of(sampled)
        top = sampled.best_allowed(self._search.request.allowed_logprobs) or sampled.top
        forced = [(sampled.token, sampled.logprob, sampled.logprob)]
        offer = _Offer(sequence, self, top, forced if self._is_forced else sampled.candidates)
        self._search.offer(offer, control)


class BeamSearch:
    """The beams of one request. A round ends when all have offered candidates, in however many steps."""

    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self._offers: dict[Sequence, _Offer] = {}
        self._hypotheses: list[_Hypothesis] = []  # best first, and no more than the width

    def first_beam(self, rules: DecodeRules) -> BeamStrategy:
        return BeamStrategy(self, _Path(None, SampleResult(0, 0.0, []), 0, 0.0), rules, 0)

    def offer(self, offer: _Offer, control: SequenceControl) -> None:
        group, offers = offer.sequence.group, self._offers
        offers[offer.sequence] = offer
        if len(offers) < len(group.sequences):
            return
        self._offers = {}
        survivors = self._select(offers.values())
        if survivors and self._can_improve(survivors[0][1].path):
            _branch(offers, survivors, control)
        else:
            self._conclude(group, control)

    def _select(self, offers: Iterable[_Offer]) -> list[tuple[Sequence, BeamStrategy]]:
        """The next round's beams, with their parents. An answer counts only if it ranks within the width."""
        # Ties go to the better beam, and so never depend on the order in which the beams ran.
        candidates = [
            (offer.beam.path.score + gain, token, logprob, offer)
            for offer in sorted(offers, key=lambda offer: offer.beam.place)
            for token, logprob, gain in offer.candidates
        ]
        candidates.sort(key=itemgetter(0), reverse=True)
        width = self.request.beam_width
        survivors: list[tuple[Sequence, BeamStrategy]] = []
        for rank, (score, token, logprob, (parent, beam, top, _)) in enumerate(candidates):
            if len(survivors) == width:
                break
            path = _Path(beam.path, SampleResult(token, logprob, top), beam.path.length + 1, score)
            rules = beam.rules.fork()
            reason = rules.accept(token)
            if reason is None:
                survivors.append((parent, BeamStrategy(self, path, rules, len(survivors))))
            elif rank < width:
                self._hypotheses.append(_Hypothesis(self._penalized(path), path, reason))
            elif path.length == self.request.max_tokens:
                break
        self._hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
        del self._hypotheses[width:]
        return survivors

    def _penalized(self, path: _Path) -> float:
        exponent = -self.request.length_penalty * math.log(path.length)
        return path.score * math.exp(min(max(exponent, -_LARGEST_EXPONENT), _LARGEST_EXPONENT))

    def _can_improve(self, best: _Path) -> bool:
        """Whether a better hypothesis may come. It judges the best open path as if that ended now."""
        is_full = len(self._hypotheses) == self.request.beam_width
        return not is_full or self._penalized(best) > self._hypotheses[-1].score

    def _conclude(self, group: SequenceGroup, control: SequenceControl) -> None:
        if not self._hypotheses:
            raise RequestFailure("The request's constraints allow no next token in any beam")
        for sequence in list(group.sequences.values()):
            control.end(sequence)
        for choice, (_, path, reason) in enumerate(self._hypotheses[: self.request.choices]):
            stopped = any(guarded(group.listener.on_token, choice, sampled) for sampled in path.tokens())
            group.end_choice(choice, "stop" if stopped else reason)


def _branch(
    offers: dict[Sequence, _Offer], survivors: list[tuple[Sequence, BeamStrategy]], control: SequenceControl
) -> None:
    """Gives each survivor a sequence: its parent's if it is the first child, else a loser's, else a fork."""
    heirs = dict(reversed(survivors))
    others = [(parent, beam) for parent, beam in survivors if heirs[parent] is not beam]
    losers = [sequence for sequence in offers if sequence not in heirs]
    while len(losers) > len(others):  # First, so that the forks can have their room.
        control.prune(losers.pop())
    moves = []
    for loser, (parent, beam) in zip(losers, others, strict=False):
        common = offers[loser].beam.path.common_length(offers[parent].beam.path)
        moves.append(Reparenting(loser, parent, len(loser.group.request.prompt) + common))
        heirs[loser] = beam
    control.reparent(moves)
    for parent, beam in others[len(losers) :]:
        control.fork(parent, beam).tokens.append(beam.path.sampled.token)
    for sequence, beam in heirs.items():
        sequence.strategy = beam
        sequence.tokens.append(beam.path.sampled.token)
        control.wake(sequence)
