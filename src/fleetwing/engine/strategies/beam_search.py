"""Beam search, ranked and stopped as `transformers` does with `early_stopping=False`."""

import math
from typing import NamedTuple

from fleetwing.backends.step import NOT_FINITE, SampleRequest, SampleResult
from fleetwing.engine.request import EngineRequest
from fleetwing.engine.sequence import RequestFailure, Sequence, SequenceControl, SequenceGroup, guarded
from fleetwing.engine.strategies.rules import DecodeRules, RuledStrategy
from fleetwing.results import FinishReason

_LARGEST_EXPONENT = 600.0  # keeps any length penalty within a float's range


class _Path(NamedTuple):
    """The tokens that one beam has generated."""

    score: float  # the sum of its log-probabilities, with what bias and penalties changed
    tokens: list[SampleResult]
    rules: DecodeRules


class _Candidate(NamedTuple):
    """A token by which one beam could go on."""

    score: float
    sampled: SampleResult
    parent: Sequence
    path: _Path  # the parent's


class _Hypothesis(NamedTuple):
    """A finished answer."""

    score: float  # with the length penalty
    tokens: list[SampleResult]
    reason: FinishReason


class BeamStrategy(RuledStrategy):
    """One beam. It advances one token a round, forced or not, so that equal lengths are compared."""

    in_lockstep = True

    def __init__(self, search: "BeamSearch", path: _Path, place: int) -> None:
        self.num_sequences = 1 if path.tokens else search.request.beam_width
        self._search = search
        self._path = path
        self._place = place  # among the beams of its round, best first
        self._is_forced = False
        self.rules = path.rules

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
        path, forced = self._path, [(sampled.token, sampled.logprob, sampled.logprob)]
        top = sampled.best_allowed(self._search.request.allowed_logprobs) or sampled.top
        candidates = [
            _Candidate(path.score + score, SampleResult(token, logprob, top), sequence, path)
            for token, logprob, score in (forced if self._is_forced else sampled.candidates)
        ]
        self._search.offer(self._place, candidates, sequence.group, control)


class BeamSearch:
    """The beams of one request. A round ends when all have offered candidates, in however many steps."""

    def __init__(self, request: EngineRequest) -> None:
        self.request = request
        self._offers: dict[int, list[_Candidate]] = {}
        self._hypotheses: list[_Hypothesis] = []  # best first, and no more than the width

    def first_beam(self, rules: DecodeRules) -> BeamStrategy:
        return BeamStrategy(self, _Path(0.0, [], rules), 0)

    def offer(
        self, place: int, candidates: list[_Candidate], group: SequenceGroup, control: SequenceControl
    ) -> None:
        self._offers[place] = candidates
        if len(self._offers) < len(group.sequences):
            return
        # Ties go to the better beam, and so never depend on the order in which the beams ran.
        offered = [candidate for place in sorted(self._offers) for candidate in self._offers[place]]
        self._offers.clear()
        survivors = self._select(sorted(offered, key=lambda candidate: -candidate.score))
        if survivors and self._can_improve(survivors[0][1]):
            self._branch(survivors, group, control)
        else:
            self._conclude(group, control)

    def _select(self, ranked: list[_Candidate]) -> list[tuple[Sequence, _Path]]:
        """The next round's paths, with their parents. An answer counts only if it ranks within the width."""
        width = self.request.beam_width
        survivors: list[tuple[Sequence, _Path]] = []
        for rank, (score, sampled, parent, before) in enumerate(ranked):
            if len(survivors) == width:
                break
            path = _Path(score, [*before.tokens, sampled], before.rules.fork())
            reason = path.rules.accept(sampled.token)
            if reason is None:
                survivors.append((parent, path))
            elif rank < width:
                self._hypotheses.append(_Hypothesis(self._penalized(path), path.tokens, reason))
            elif len(path.tokens) == self.request.max_tokens:
                break
        self._hypotheses.sort(key=lambda hypothesis: -hypothesis.score)
        del self._hypotheses[width:]
        return survivors

    def _penalized(self, path: _Path) -> float:
        exponent = -self.request.length_penalty * math.log(len(path.tokens))
        return path.score * math.exp(min(max(exponent, -_LARGEST_EXPONENT), _LARGEST_EXPONENT))

    def _can_improve(self, best: _Path) -> bool:
        """Whether a better hypothesis may come. It judges the best open path as if that ended now."""
        is_full = len(self._hypotheses) == self.request.beam_width
        return not is_full or self._penalized(best) > self._hypotheses[-1].score

    def _branch(
        self, survivors: list[tuple[Sequence, _Path]], group: SequenceGroup, control: SequenceControl
    ) -> None:
        children: dict[Sequence, list[tuple[BeamStrategy, int]]] = {}
        for place, (parent, path) in enumerate(survivors):
            children.setdefault(parent, []).append((BeamStrategy(self, path, place), path.tokens[-1].token))
        for sequence in list(group.sequences.values()):  # First, so that the forks can have their room.
            if sequence not in children:
                control.prune(sequence)
        for parent, [(heir, heir_token), *others] in children.items():
            for beam, token in others:
                control.fork(parent, beam).tokens.append(token)
            parent.strategy = heir
            parent.tokens.append(heir_token)
            control.wake(parent)

    def _conclude(self, group: SequenceGroup, control: SequenceControl) -> None:
        if not self._hypotheses:
            raise RequestFailure("The request's constraints allow no next token in any beam")
        for sequence in list(group.sequences.values()):
            control.end(sequence)
        for choice, (_, tokens, reason) in enumerate(self._hypotheses[: self.request.choices]):
            stopped = any(guarded(group.listener.on_token, choice, sampled) for sampled in tokens)
            group.end_choice(choice, "stop" if stopped else reason)
