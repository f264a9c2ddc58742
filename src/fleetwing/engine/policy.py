"""The stage policies. Running answers always get their rows; a policy decides what prompts get too."""

import math
from bisect import bisect_right
from collections.abc import Callable

from fleetwing.engine.options import EngineOptions
from fleetwing.engine.predictor import StepPredictor
from fleetwing.engine.sequence import Sequence

_LEAST_STRETCH = 1.15  # Whatever the target, prompts may lengthen a step this much, so they always advance.
_DEFAULT_STRETCH = 3.0  # and this much, when only first tokens have a target
_DEADLINE_MARGIN = 1.25  # on the predicted time to finish a prompt
_FIRST_BATCH = 4  # admitted under a target before any step has been timed
# Steps aim short of the target by the predictor's mean error times this, which 1 normal error in 20 exceeds.
_ERRORS_OF_CAUTION = 2.0
_MOST_CAUTION = 0.35


class Budget:
    """The tokens and the seconds that one step has left for prompts."""

    def __init__(self, predictor: StepPredictor, tokens: int, seconds: float = math.inf) -> None:
        self.tokens = tokens
        self._seconds = seconds
        self._predictor = predictor

    def take(self, prompt: Sequence) -> int:
        """How much of its gap to compute now. At least one token, as long as `tokens` is not 0."""
        start, end, source = prompt.lease.computed, len(prompt.tokens), prompt.history.source_length
        taken = min(end - start, self.tokens)
        if self._seconds < math.inf:
            ends, span = range(start + 1, start + taken + 1), self._predictor.span
            taken = max(bisect_right(ends, self._seconds, key=lambda end: span(start, end, source)), 1)
            self._seconds -= span(start, start + taken, source)
        is_spent = start + taken < end or self._seconds <= 0  # No prompt passes one that was cut short.
        self.tokens = 0 if is_spent else self.tokens - taken
        return taken


class Policy:
    """As it stands it is "prefill-first": prompts get every token that is left. The others refine it."""

    def __init__(self, options: EngineOptions, predictor: StepPredictor, clock: Callable[[], float]) -> None:
        self._options = options
        self._predictor = predictor
        self._clock = clock

    def budget(self, answers: list[Sequence], tokens: int, prompt: Sequence, prompts: int) -> Budget:
        """For a step that already has `answers`, while `prompt` is the first of so many with work to do."""
        return Budget(self._predictor, tokens)

    def admits(self, sequence: Sequence, batch: list[Sequence], fillable: int) -> bool:
        """Whether it may join a batch that is not empty, in which the queue could fill so many seats."""
        target = self._options.tpot_target
        if target is None:
            return True
        if len(batch) >= max(2 * self._predictor.widest, _FIRST_BATCH):
            return False  # An admission cannot be taken back, so it must not rest on a far extrapolation.
        # A target that one answer alone would miss is no reason to give up the rows that are nearly free.
        allowed = max(target / _LEAST_STRETCH, self._decode_seconds([sequence]) * _LEAST_STRETCH)
        return self._decode_seconds([*batch, sequence]) <= allowed

    def _decode_seconds(self, sequences: list[Sequence]) -> float:
        span = self._predictor.span
        return self._predictor.overhead + sum(
            span(len(each.tokens) - 1, len(each.tokens), each.history.source_length) * each.decoder.seats
            for each in sequences
        )

    def _prefill_seconds(self, prompt: Sequence) -> float:
        """Until its first token, in full steps. What is cached of it is known only once it is admitted."""
        start, end, source = _still_to_compute(prompt)
        steps = math.ceil((end - start) / self._options.max_step_tokens)
        return steps * self._predictor.overhead + self._predictor.span(start, end, source)


class ThroughputFirst(Policy):
    """New prompts wait until their empty seats have lost as much time as a prefill would cost the others."""

    def admits(self, sequence: Sequence, batch: list[Sequence], fillable: int) -> bool:
        return self._is_due(sequence, batch, fillable) and super().admits(sequence, batch, fillable)

    def _is_due(self, sequence: Sequence, batch: list[Sequence], fillable: int) -> bool:
        if sequence.task.turn is not None or any(other.task.first_token_at is None for other in batch):
            return True  # The step is held up by a prompt already.
        if len(sequence.tokens) >= self._options.max_step_tokens:
            return True  # It fills a step alone, so no company is worth waiting for.
        waited, needed = self._clock() - sequence.task.submitted_at, self._prefill_seconds(sequence)
        deadline = self._options.ttft_target or math.inf
        ready_in = (needed + self._decode_seconds(batch)) * _DEADLINE_MARGIN
        return waited * fillable >= needed * len(batch) or waited + ready_in >= deadline


class LatencyFirst(Policy):
    """Chunks keep steps within `tpot_target`, until a first token has no slack left."""

    def budget(self, answers: list[Sequence], tokens: int, prompt: Sequence, prompts: int) -> Budget:
        predictor, target = self._predictor, self._options.tpot_target
        if all(answer.task.first_token_at is None for answer in answers):
            return Budget(predictor, tokens)
        spans = (
            predictor.span(answer.lease.computed, answer.lease.length, answer.history.source_length)
            for answer in answers
        )
        base = predictor.overhead + sum(spans)
        caution = min(_ERRORS_OF_CAUTION * predictor.error, _MOST_CAUTION)
        aim = base * _DEFAULT_STRETCH if target is None else target / (1 + caution)
        aim = max(aim, base * _LEAST_STRETCH)
        return Budget(predictor, tokens, math.inf if self._is_urgent(prompt, prompts, aim) else aim - base)

    def _is_urgent(self, prompt: Sequence, prompts: int, step_seconds: float) -> bool:
        """Whether one more short step would use up the first token's slack.

        Hurrying any earlier would stall answers for prompts that were to be in time anyway.
        """
        target = self._options.ttft_target
        if target is None or prompt.task.first_token_at is not None:
            return False
        left, needed = prompt.task.submitted_at + target - self._clock(), self._prefill_seconds(prompt)
        if left * _DEADLINE_MARGIN < needed and self._options.tpot_target:
            return False  # This target is lost, which is no reason to miss the other.
        # Those behind it are nearly as pressed.
        margin = max(_DEADLINE_MARGIN, self._predictor.doubt(*_still_to_compute(prompt)))
        return left < (step_seconds + needed * prompts) * margin


def _still_to_compute(prompt: Sequence) -> tuple[int, int, int]:
    start = 0 if prompt.task.turn is None else prompt.lease.computed
    return start, len(prompt.tokens), prompt.history.source_length


def choose_policy(options: EngineOptions, predictor: StepPredictor, clock: Callable[[], float]) -> Policy:
    policies = {"prefill-first": Policy, "throughput-first": ThroughputFirst, "latency-first": LatencyFirst}
    default = "latency-first" if options.ttft_target or options.tpot_target else "prefill-first"
    return policies[options.stage_policy or default](options, predictor, clock)
