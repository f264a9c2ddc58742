"""Greedy and sampled decoding, of one answer or of several from one prefill."""

import math

from fleetwing.backends.base import Draw, Drawn, Edits
from fleetwing.engine.randomness import stream_key, uniform
from fleetwing.engine.request import FinishReason, TokenRequest
from fleetwing.engine.rules import Rules
from fleetwing.engine.sequence import Branches, Sequence
from fleetwing.engine.task import RequestFailure, guarded


class NoAnswer:
    """For a request that only computes its prompt."""

    seats = 1
    can_run_ahead = False

    def draws(self, sequence: Sequence, row: int) -> list[Draw]:
        return []

    def advance(self, sequence: Sequence, results: list[Drawn], branches: Branches) -> None:
        branches.end(sequence)
        for choice in range(sequence.task.request.choices):
            sequence.task.end_choice(choice, "length")


class Choice:
    """Choice 0 computes the prompt, and draws the first token of every other choice from the same row."""

    __slots__ = ("_ending", "_index", "_key", "_listed", "_request", "rules", "seats")

    def __init__(self, request: TokenRequest, rules: Rules, index: int = 0) -> None:
        self.seats = 1 if index else request.choices
        self._request = request
        self.rules = rules
        self._index = index
        self._key = stream_key(request.seed, index)
        self._listed = -1 if request.logprobs is None else request.logprobs  # as in `Draw.logprobs`
        self._ending: FinishReason | None = None  # set while only its last forced tokens' scores are awaited

    @property
    def takes_guesses(self) -> bool:
        return self._request.speculate and self.rules.generated > 0 and not self._ending

    @property
    def can_run_ahead(self) -> bool:
        request, generated = self._request, self.rules.generated
        if self.seats > 1 or self.rules.need_tokens or (request.given and not generated):
            return False
        return generated + 1 < request.max_tokens

    def draws(self, sequence: Sequence, row: int) -> list[Draw]:
        if self._ending:
            return []
        rules, position = self.rules, sequence.lease.length
        if not rules.generated and (forced := rules.forced()) >= 0:  # Later ones never wait for a row.
            return [Draw(row, token=forced, logprobs=self._listed)] * self.seats
        draw = self.draw_at(row, position, rules.edits(unseen=1 if sequence.placeholder else 0))
        return [draw] if self.seats == 1 else self._for_each_choice(draw, position)

    def draw_at(self, row: int, position: int, edits: Edits | None, candidates: int = 0) -> Draw:
        """For the token that is to stand at `position`."""
        request = self._request
        return Draw(  # By position, since keywords take more than twice as long.
            row,
            request.temperature,
            request.top_k,
            request.top_p,
            uniform(self._key, position) if request.temperature else 0.0,
            -1,  # token: none is given
            self._listed,
            request.min_p,
            candidates,
            False,  # in_prompt
            edits,
        )

    def advance(self, sequence: Sequence, results: list[Drawn], branches: Branches) -> None:
        if self.seats > 1:
            self._fan_out(sequence, results, branches)
            return
        reason = self._release_scores(sequence) if sequence.scores else None
        if not self.rules.generated and self._request.given and self._request.given[self._index]:
            reason = self._retake(sequence)
        else:
            reason = reason or self._take(sequence, results[0])
        if reason:
            branches.end(sequence)
            sequence.task.end_choice(self._index, reason)

    def _for_each_choice(self, draw: Draw, position: int) -> list[Draw]:
        if not draw.temperature:
            return [draw] * self.seats
        keys = [stream_key(self._request.seed, index) for index in range(self.seats)]
        return [draw._replace(uniform=uniform(key, position)) for key in keys]

    def _fan_out(self, sequence: Sequence, results: list[Drawn], branches: Branches) -> None:
        others = [Choice(self._request, self.rules.fork(), index) for index in range(1, self.seats)]
        sequences = [sequence, *(branches.fork(sequence, choice) for choice in others)]
        self.seats = 1
        for branch, drawn in zip(sequences, results, strict=True):
            branch.decoder.advance(branch, [drawn], branches)

    def _release_scores(self, sequence: Sequence) -> FinishReason | None:
        scores, sequence.scores = sequence.scores, []
        stopped = any(guarded(sequence.task.listener.on_token, self._index, score) for score in scores)
        return "stop" if stopped else self._ending

    def _take(self, sequence: Sequence, drawn: Drawn) -> FinishReason | None:
        if drawn.token < 0:
            raise RequestFailure.of(drawn)
        sequence.tokens.append(drawn.token)
        if guarded(sequence.task.listener.on_token, self._index, drawn):
            return "stop"
        reason = self.rules.accept(drawn.token)
        return reason if reason or self.rules.guide is None else self._take_forced(sequence)

    def _retake(self, sequence: Sequence) -> FinishReason | None:
        """Given tokens widen the gap. Draws are keyed by position, so the next is what it would have been."""
        for token in self._request.given[self._index]:
            self.rules.forced()  # The rules must know of a forced token before they accept it.
            sequence.tokens.append(token)
            if guarded(sequence.task.listener.on_token, self._index, Drawn(token, math.nan, [])):
                return "stop"
            if reason := self.rules.accept(token):
                return reason
        return self._take_forced(sequence)

    def _take_forced(self, sequence: Sequence) -> FinishReason | None:
        """Forced tokens widen the gap. The listener has them at once, unless it wants their scores."""
        reason = None
        while not reason and (token := self.rules.forced()) >= 0:
            sequence.tokens.append(token)
            sequence.task.free_tokens += 1
            if self._request.logprobs is not None:
                sequence.unscored += 1
            elif guarded(sequence.task.listener.on_token, self._index, Drawn(token, math.nan, [])):
                return "stop"
            reason = self.rules.accept(token)
        if sequence.unscored:
            self._ending, reason = reason, None
        return reason
