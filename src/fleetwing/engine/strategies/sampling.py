"""Greedy and sampled decoding, of one choice or of several from one prefill.

Random numbers come from a counter, so that a sample depends on nothing but seed, choice and position.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import islice

from fleetwing.backends.step import LogitEdits, SampleRequest, SampleResult
from fleetwing.engine.request import EngineRequest
from fleetwing.engine.sequence import DecodeStrategy, RequestFailure, Sequence, SequenceControl, guarded
from fleetwing.engine.strategies.rules import DecodeRules, RuledStrategy
from fleetwing.results import FinishReason

_READ_AHEAD = 256  # forced tokens at a time, since their listener then hears them all between two steps
_MASK = (1 << 64) - 1
_GOLDEN = 0x9E3779B97F4A7C15


def _mix(value: int) -> int:
    """SplitMix64's finalizer: a bijection on 64 bits in which every input bit affects every output bit."""
    value &= _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def stream_key(seed: int, choice: int) -> int:
    return _mix(_mix(seed + _GOLDEN) + (choice + 1) * _GOLDEN)


def uniform(key: int, position: int) -> float:
    """In [0, 1), for the token at `position` of the sequence."""
    return (_mix(key + position * _GOLDEN) >> 11) / (1 << 53)


class PrefillOnlyStrategy(DecodeStrategy):
    """The strategy of a request that only computes its prompt."""

    def sample_requests(self, sequence: Sequence, row: int) -> list[SampleRequest]:
        return []

    def advance(self, sequence: Sequence, results: list[SampleResult], control: SequenceControl) -> None:
        control.end(sequence)
        for choice in range(sequence.group.request.choices):
            sequence.group.end_choice(choice, "length")


class SamplingStrategy(RuledStrategy):
    """One choice. Choice 0 computes the prompt, and samples each other choice's first token from its row."""

    def __init__(self, request: EngineRequest, rules: DecodeRules, index: int = 0) -> None:
        self.num_sequences = 1 if index else request.choices
        self._request = request
        self.rules = rules
        self._index = index
        self._key = stream_key(request.seed, index)
        self._listed = -1 if request.logprobs is None else request.logprobs  # as in `SampleRequest.logprobs`
        self._ending: FinishReason | None = None  # set while only its last forced tokens' scores are awaited
        self._unread: list[int] = []  # the last tokens, which a slow guide has yet to take
        self._ahead: list[int] = []  # forced tokens that the rules have, and the sequence does not
        self._reason: FinishReason | None = None  # why the rules ended the answer
        self._failure: RequestFailure | None = None

    @property
    def is_behind(self) -> bool:
        return bool(self._unread)

    @property
    def needs_guide(self) -> bool:
        return self.rules.guide is not None and not self._ending

    @property
    def takes_drafts(self) -> bool:
        is_decoding = self.rules.generated > 0 and not self._ending
        return self._request.speculate and is_decoding and not self.rules.timer.is_slow

    @property
    def can_run_ahead(self) -> bool:
        request, generated = self._request, self.rules.generated
        if self.num_sequences > 1 or self.rules.needs_tokens or (request.given and not generated):
            return False
        return generated + 1 < request.max_tokens

    def sample_requests(self, sequence: Sequence, row: int) -> list[SampleRequest]:
        if self._ending:
            return []
        rules, position = self.rules, sequence.blocks.length
        if not rules.generated and (forced := rules.forced()) >= 0:  # Later ones never wait for a row.
            return [SampleRequest(row, token=forced, logprobs=self._listed)] * self.num_sequences
        sample = self.sample_at(row, position, rules.edits(unseen=1 if sequence.placeholder else 0))
        return [sample] if self.num_sequences == 1 else self._for_each_choice(sample, position)

    def sample_at(
        self, row: int, position: int, edits: LogitEdits | None, candidates: int = 0
    ) -> SampleRequest:
        """The sample request for the token that is to stand at `position`."""
        request = self._request
        return SampleRequest(  # By position, since keywords take more than twice as long.
            row,
            request.temperature,
            request.top_k,
            request.top_p,
            uniform(self._key, position) if request.temperature else 0.0,
            -1,  # token: none is given
            self._listed,
            request.min_p,
            candidates or request.allowed_logprobs,
            False,  # in_prompt
            edits,
        )

    def advance(self, sequence: Sequence, results: list[SampleResult], control: SequenceControl) -> None:
        if self.num_sequences > 1:
            self._fan_out(sequence, results, control)
            return
        reason = self._release_scores(sequence) if sequence.scores else None
        if not self.rules.generated and self._request.given and self._request.given[self._index]:
            reason = self._retake(sequence)
        else:
            reason = reason or self._take(sequence, results[0])
        self._end_if(reason, sequence, control)

    def read_ahead(self) -> None:
        try:
            for token in islice(self._read(while_quick=False), _READ_AHEAD):
                self._ahead.append(token)
        except RequestFailure as failure:
            self._failure = failure  # A stop string among those tokens would still come first.
        if not (self._reason or self._failure or self.is_behind):
            self.rules.prepare()

    def catch_up(self, sequence: Sequence, control: SequenceControl) -> None:
        ahead, self._ahead = self._ahead, []
        reason = self._take_forced(sequence, ahead)
        if self._failure and not reason:
            raise self._failure
        self._end_if(reason, sequence, control)

    def _end_if(self, reason: FinishReason | None, sequence: Sequence, control: SequenceControl) -> None:
        if reason:
            control.end(sequence)
            sequence.group.end_choice(self._index, reason)

    def _for_each_choice(self, sample: SampleRequest, position: int) -> list[SampleRequest]:
        if not sample.temperature:
            return [sample] * self.num_sequences
        keys = [stream_key(self._request.seed, index) for index in range(self.num_sequences)]
        return [sample._replace(uniform=uniform(key, position)) for key in keys]

    def _fan_out(self, sequence: Sequence, results: list[SampleResult], control: SequenceControl) -> None:
        indices = range(1, self.num_sequences)
        others = [SamplingStrategy(self._request, self.rules.fork(), index) for index in indices]
        sequences = [sequence, *(control.fork(sequence, choice) for choice in others)]
        self.num_sequences = 1
        for branch, sampled in zip(sequences, results, strict=True):
            branch.strategy.advance(branch, [sampled], control)

    def _release_scores(self, sequence: Sequence) -> FinishReason | None:
        scores, sequence.scores = sequence.scores, []
        stopped = any(guarded(sequence.group.listener.on_token, self._index, score) for score in scores)
        return "stop" if stopped else self._ending

    def _take(self, sequence: Sequence, sampled: SampleResult) -> FinishReason | None:
        if sampled.token < 0:
            raise RequestFailure.of(sampled)
        sequence.tokens.append(sampled.token)
        if listed := self._request.allowed_logprobs:
            sampled = sampled._replace(top=sampled.best_allowed(listed))
        if guarded(sequence.group.listener.on_token, self._index, sampled):
            return "stop"
        if self.rules.guide is None:
            return self.rules.accept(sampled.token)
        self._unread.append(sampled.token)  # Any before it were accepted drafts, which end and force nothing.
        return self._take_forced(sequence, self._read(while_quick=True))

    def _retake(self, sequence: Sequence) -> FinishReason | None:
        """Appends the `given` tokens. Samples are keyed by position, so the next one is unchanged."""
        for token in self._request.given[self._index]:
            sequence.tokens.append(token)
            if guarded(sequence.group.listener.on_token, self._index, SampleResult(token, math.nan, [])):
                return "stop"
            self._unread.append(token)
        return self._take_forced(sequence, self._read(while_quick=True))

    def _read(self, *, while_quick: bool) -> Iterator[int]:
        """Gives the rules the unread tokens, and yields those that are then forced."""
        while self._unread and not (while_quick and self.rules.timer.is_slow):
            self._reason = self.rules.accept(self._unread.pop(0))
            if self._reason:
                self._unread.clear()
            # The rules must know of a forced token before they accept it, even if it was given.
            elif (token := self.rules.forced()) >= 0 and not self._unread:
                self._unread.append(token)
                yield token

    def _take_forced(self, sequence: Sequence, tokens: Iterable[int]) -> FinishReason | None:
        """Appends forced tokens. The listener has them at once, unless it wants their scores."""
        for token in tokens:
            sequence.tokens.append(token)
            sequence.group.free_tokens += 1
            if self._request.logprobs is not None:
                sequence.unscored += 1
            elif guarded(sequence.group.listener.on_token, self._index, SampleResult(token, math.nan, [])):
                return "stop"
        if sequence.unscored or sequence.scores:
            self._ending = self._reason
            return None
        return self._reason
