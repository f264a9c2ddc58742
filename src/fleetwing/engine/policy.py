"""The stage policies. A policy decides how long a step may take, and what prompts get beside answers."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from fleetwing.config import EngineConfig
from fleetwing.engine.cost_model import CostModel
from fleetwing.engine.request import BATCH_FILE
from fleetwing.engine.sequence import CallId, Sequence

_LONGEST_STEP = 1.0  # seconds; half of it while several calls have prompts
_SHORT_PROMPT = 32  # tokens. However slow the model, a step may take half as long again as theirs.
_LEAST_STRETCH = 1.15  # Whatever the target, prompts may lengthen a step this much, so they always advance.
_DEFAULT_STRETCH = 3.0  # and this much, when only first tokens have a target
_DEADLINE_MARGIN = 1.25  # on the predicted time to finish a prompt
_FIRST_BATCH = 4  # admitted under a target before any step has been timed
# Steps aim short of the target by the predictor's mean error times this, which 1 normal error in 20 exceeds.
_ERRORS_OF_CAUTION = 2.0
_MOST_CAUTION = 0.35


class PrefillBudget:
    """The tokens and the seconds that one step has left for prompts."""

    def __init__(self, policy: "SchedulingPolicy", tokens: int, seconds: float) -> None:
        self.tokens = tokens
        self._seconds = seconds
        self._policy = policy

    @contextmanager
    def part(self, fraction: float) -> Iterator["PrefillBudget"]:
        """A budget within this one, which gets back what the part leaves. It keeps a token for itself."""
        part = PrefillBudget(self._policy, int(self.tokens * fraction), self._seconds * fraction)
        tokens, seconds = self.tokens - part.tokens, self._seconds * (1 - fraction)
        yield part
        self.tokens, self._seconds = tokens + part.tokens, seconds + max(part._seconds, 0)

    def take(self, prompt: Sequence) -> int:
        """How many more of its tokens to compute now. At least one, if it has any and `tokens` is not 0."""
        start, end = prompt.blocks.length, len(prompt.tokens)
        taken, cost = min(end - start, self.tokens), partial(self._policy.seconds, prompt, start)
        if self._seconds < math.inf:
            if cost(start + taken) > self._seconds:
                taken = max(bisect_right(range(start + 1, start + taken), self._seconds, key=cost), 1)
            self._seconds -= cost(start + taken)
        is_spent = start + taken < end or self._seconds <= 0  # No prompt passes one that was cut short.
        self.tokens = 0 if is_spent else self.tokens - taken
        return taken


class SchedulingPolicy:
    """As it stands it is "prefill-first": prompts get all that is left of a step. The others refine it.

    With `overlaps`, two steps may be under way at once.
    """

    def __init__(
        self, config: EngineConfig, predictor: CostModel, clock: Callable[[], float], *, overlaps: bool
    ) -> None:
        self._config = config
        self._cost_model = predictor
        self._clock = clock
        self._longest_step = _LONGEST_STEP / 2 if overlaps else _LONGEST_STEP

    def seconds(self, sequence: Sequence, start: int, end: int) -> float:
        """What computing these of its positions adds to a step."""
        samples = end - start if sequence.unscored else 1
        return self._cost_model.span(start, end, sequence.hashes.source_length, samples)

    def longest_step(self, calls: set[CallId], with_prompts: int) -> float:
        """The seconds that a step for these calls may take. A newcomer waits for it, and then for its own."""
        if calls == {BATCH_FILE}:
            return math.inf
        short_prompt = self._cost_model.overhead + self._cost_model.span(0, _SHORT_PROMPT)
        return max(self._longest_step / (2 if with_prompts > 1 else 1), 1.5 * short_prompt)

    def answers(self, seated: list[Sequence], tokens: int, seconds: float, calls: int) -> list[Sequence]:
        """Each call's first answer, and of its others those that fit in so many tokens and seconds."""
        firsts = {answer.task.call: answer for answer in reversed(seated)}
        if len(firsts) == len(seated) or seconds == math.inf:
            return seated
        spent = self._cost_model.overhead + sum(map(self._gap_seconds, firsts.values()))
        if calls > 1 and (target := self._config.tpot_target):
            seconds = min(seconds, max(target, spent * _LEAST_STRETCH))
        tokens -= sum(answer.gap for answer in firsts.values())
        kept = []
        for answer in seated:
            if firsts[answer.task.call] is not answer:
                spent += self._gap_seconds(answer)
                if spent > seconds or tokens <= 0:
                    continue
                tokens -= answer.gap
            kept.append(answer)
        return kept

    def budget(
        self, answers: list[Sequence], tokens: int, seconds: float, prompt: Sequence, prompts: int
    ) -> PrefillBudget:
        """For a step of so many seconds that has `answers`, while `prompt` is the first of so many."""
        spans = (self.seconds(answer, answer.blocks.computed, answer.blocks.length) for answer in answers)
        base = self._cost_model.overhead + sum(spans)
        aim = min(self._aim(answers, base, prompt, prompts), max(seconds, base + seconds / 2))
        return PrefillBudget(self, tokens, aim - base)

    def admits(self, sequence: Sequence, batch: list[Sequence], fillable: int) -> bool:
        """Whether it may join a batch that is not empty, in which the queue could fill so many seats."""
        target = self._config.tpot_target
        if target is None:
            return True
        if len(batch) >= max(2 * self._cost_model.widest, _FIRST_BATCH):
            return False  # An admission cannot be taken back, so it must not rest on a far extrapolation.
        # A target that one answer alone would miss is no reason to give up the rows that are nearly free.
        seats = _fair_seats(sequence, batch)
        others = [each for each in seats if each.task.call != sequence.task.call]
        alone = max(self._decode_seconds({each: seats[each]}) for each in (sequence, *others))
        return self._decode_seconds(seats) <= max(target / _LEAST_STRETCH, alone * _LEAST_STRETCH)

    def _aim(self, answers: list[Sequence], base: float, prompt: Sequence, prompts: int) -> float:
        """The seconds that the targets allow a step, of which its answers take `base`."""
        return math.inf

    def _gap_seconds(self, sequence: Sequence) -> float:
        return self.seconds(sequence, sequence.blocks.computed, sequence.blocks.computed + sequence.gap)

    def _decode_seconds(self, seats: Mapping[Sequence, int]) -> float:
        span = self._cost_model.span
        return self._cost_model.overhead + sum(
            span(len(each.tokens) - 1, len(each.tokens), each.hashes.source_length) * count
            for each, count in seats.items()
        )

    def _prefill_seconds(self, prompt: Sequence) -> float:
        """Until its first token, in full steps. What is cached of it is known only once it is admitted."""
        start, end, source = _still_to_compute(prompt)
        steps = math.ceil((end - start) / self._config.max_step_tokens)
        return steps * self._cost_model.overhead + self._cost_model.span(start, end, source)


class ThroughputFirst(SchedulingPolicy):
    """New prompts wait until their empty seats have lost as much time as a prefill would cost the others."""

    def admits(self, sequence: Sequence, batch: list[Sequence], fillable: int) -> bool:
        return self._is_due(sequence, batch, fillable) and super().admits(sequence, batch, fillable)

    def _is_due(self, sequence: Sequence, batch: list[Sequence], fillable: int) -> bool:
        if sequence.task.turn is not None or any(other.task.first_token_at is None for other in batch):
            return True  # The step is held up by a prompt already.
        if len(sequence.tokens) >= self._config.max_step_tokens:
            return True  # It fills a step alone, so no company is worth waiting for.
        waited, needed = self._clock() - sequence.task.submitted_at, self._prefill_seconds(sequence)
        deadline = self._config.ttft_target or math.inf
        ready_in = (
            needed + self._decode_seconds({each: each.strategy.seats for each in batch})
        ) * _DEADLINE_MARGIN
        others = len(_fair_seats(sequence, batch)) - 1
        return waited * fillable >= needed * others or waited + ready_in >= deadline


class LatencyFirst(SchedulingPolicy):
    """Chunks keep steps within `tpot_target`, until a first token has no slack left."""

    def _aim(self, answers: list[Sequence], base: float, prompt: Sequence, prompts: int) -> float:
        predictor, target = self._cost_model, self._config.tpot_target
        if all(answer.task.first_token_at is None for answer in answers):
            return math.inf
        caution = min(_ERRORS_OF_CAUTION * predictor.error, _MOST_CAUTION)
        aim = base * _DEFAULT_STRETCH if target is None else target / (1 + caution)
        aim = max(aim, base * _LEAST_STRETCH)
        return math.inf if self._is_urgent(prompt, prompts, aim) else aim

    def _is_urgent(self, prompt: Sequence, prompts: int, step_seconds: float) -> bool:
        """Whether one more short step would use up the first token's slack.

        Hurrying any earlier would stall answers for prompts that were to be in time anyway.
        """
        target = self._config.ttft_target
        if target is None or prompt.task.first_token_at is not None:
            return False
        left, needed = prompt.task.submitted_at + target - self._clock(), self._prefill_seconds(prompt)
        if left * _DEADLINE_MARGIN < needed and self._config.tpot_target:
            return False  # This target is lost, which is no reason to miss the other.
        # Those behind it are nearly as pressed.
        margin = max(_DEADLINE_MARGIN, self._cost_model.doubt(*_still_to_compute(prompt)))
        return left < (step_seconds + needed * prompts) * margin


def _fair_seats(sequence: Sequence, batch: list[Sequence]) -> dict[Sequence, int]:
    """The seats in a batch with this sequence, if no other call had more than its own. More would sit out."""
    own = [each for each in batch if each.task.call == sequence.task.call]
    seats = {each: each.strategy.seats for each in (*own, sequence)}
    if len(own) < len(batch):
        seats[sequence] = 1
        share, taken = sum(seats.values()), Counter[CallId]()
        for each in batch:
            if each not in seats and (count := min(each.strategy.seats, share - taken[each.task.call])):
                seats[each] = count
                taken[each.task.call] += count
    return seats


def _still_to_compute(prompt: Sequence) -> tuple[int, int, int]:
    start = 0 if prompt.task.turn is None else prompt.blocks.computed
    return start, len(prompt.tokens), prompt.hashes.source_length


def choose_policy(
    config: EngineConfig, predictor: CostModel, clock: Callable[[], float], *, overlaps: bool
) -> SchedulingPolicy:
    policies = {
        "prefill-first": SchedulingPolicy,
        "throughput-first": ThroughputFirst,
        "latency-first": LatencyFirst,
    }
    default = "latency-first" if config.ttft_target or config.tpot_target else "prefill-first"
    return policies[config.stage_policy or default](config, predictor, clock, overlaps=overlaps)
