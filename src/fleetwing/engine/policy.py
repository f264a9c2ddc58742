"""The scheduler's policies.

A `SchedulingPolicy` is what `stage_policy` names. By the cost model it decides how long a step may take, how
much of that prefills get beside the decodes, and whether a batch may grow. An `OverlapPolicy` decides
what a step may hold while another is in flight.
"""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from fleetwing.cache.hashing import TokenHashes
from fleetwing.config import EngineConfig
from fleetwing.engine.cost_model import CostModel
from fleetwing.engine.fairness import StepCandidates
from fleetwing.engine.request import BATCH_FILE
from fleetwing.engine.sequence import MAX_DECODE_TOKENS, CallId, Sequence, SequenceStatus

_LONGEST_STEP = 1.0  # seconds; half of it while several calls have prefills
_SHORT_PROMPT = 32  # tokens. However slow the model, a step may take half as long again as theirs.
_LEAST_STRETCH = 1.15  # Whatever the target, prefills may lengthen a step this much, so they always advance.
_DEFAULT_STRETCH = 3.0  # and this much, when only first tokens have a target
_DEADLINE_MARGIN = 1.25  # on the predicted time to finish a prefill
_FIRST_BATCH = 4  # admitted under a target before any step has been timed
# Steps aim short of the target by the cost model's mean error times this, which 1 normal error in 20 exceeds.
_ERRORS_OF_CAUTION = 2.0
_MOST_CAUTION = 0.35
_PIPELINED_CHUNK = 128  # the most prefill tokens that go between two steps of decodes


class PrefillBudget:
    """The tokens and the seconds that one step has left for prefills.

    Only its first chunk may exceed it, by the rest of a run of tokens that cannot be cut.
    """

    def __init__(self, policy: "SchedulingPolicy", tokens: int, seconds: float) -> None:
        self.tokens = tokens
        self._seconds = seconds
        self._policy = policy
        self._is_untouched = True  # by its parts too
        self.first_chunk: int | None = None  # the size of the first that was asked of it, and not of a part

    @contextmanager
    def part(self, fraction: float) -> Iterator["PrefillBudget"]:
        """A budget within this one, which gets back what the part leaves. It keeps a token for itself."""
        part = PrefillBudget(self._policy, int(self.tokens * fraction), self._seconds * fraction)
        tokens, seconds = self.tokens - part.tokens, self._seconds * (1 - fraction)
        yield part
        self._is_untouched = part._is_untouched
        self.tokens, self._seconds = tokens + part.tokens, seconds + max(part._seconds, 0)

    def take(self, prefill: Sequence) -> int:
        """How many more of its tokens to compute now. The step's first chunk has at least one."""
        start, end = prefill.blocks.length, len(prefill.tokens)
        taken, cost = min(end - start, self.tokens), partial(self._policy.seconds, prefill, start)
        if self._seconds < math.inf and cost(start + taken) > self._seconds:
            taken = max(bisect_right(range(start + 1, start + taken), self._seconds, key=cost), 1)
        taken = prefill.fit_chunk(taken, may_grow=self._is_untouched)
        if self._seconds < math.inf:
            self._seconds -= cost(start + taken)
        is_spent = start + taken < end or self._seconds <= 0  # No prefill passes one that was cut short.
        self.tokens = 0 if is_spent else max(self.tokens - taken, 0)
        self._is_untouched = False
        if self.first_chunk is None:
            self.first_chunk = taken
        return taken


class SchedulingPolicy:
    """The "prefill-first" policy, in which prefills get all that is left of a step. The others refine it.

    With `overlaps`, two steps may be under way at once.
    """

    def __init__(
        self, config: EngineConfig, cost_model: CostModel, clock: Callable[[], float], *, overlaps: bool
    ) -> None:
        self._config = config
        self._cost_model = cost_model
        self._clock = clock
        self._longest_step = _LONGEST_STEP / 2 if overlaps else _LONGEST_STEP

    def seconds(self, sequence: Sequence, start: int, end: int) -> float:
        """What computing these of its positions adds to a step."""
        samples = end - start if sequence.unscored else 1
        return self._cost_model.span(start, end, sequence.hashes, samples)

    def longest_step(self, candidates: StepCandidates) -> float:
        """The seconds that the step may take. A new request waits for it, and then for its own."""
        if candidates.calls == {BATCH_FILE}:
            return math.inf
        short_prompt = self._cost_model.overhead + self._cost_model.span(0, _SHORT_PROMPT)
        return max(self._longest_step / (2 if candidates.num_prefill_calls > 1 else 1), 1.5 * short_prompt)

    def has_time_for(self, decodes: list[Sequence]) -> bool:
        """True only if `select_decodes` would keep all of these, which lack a token each. It is quicker."""
        keys = sum([decode.blocks.computed for decode in decodes]) + len(decodes)
        seconds = self._cost_model.most_for_decodes(len(decodes), keys)
        return seconds <= min(self._longest_step, self._config.tpot_target or math.inf)

    def select_decodes(
        self, decodes: list[Sequence], candidates: StepCandidates, tokens: int, seconds: float
    ) -> list[Sequence]:
        """Each call's first decode, and those of its others that fit in the decodes' share of the step."""
        firsts = {decode.group.call: decode for decode in reversed(decodes)}
        if len(firsts) == len(decodes) or seconds == math.inf:
            return decodes
        is_shared = len(candidates.calls) > 1
        if candidates.num_prefill_calls:
            tokens, seconds = tokens // 2 if is_shared else tokens, seconds / 2
        spent = self._cost_model.overhead + sum(map(self._uncomputed_seconds, firsts.values()))
        if is_shared and (target := self._config.tpot_target):
            seconds = min(seconds, max(target, spent * _LEAST_STRETCH))
        tokens -= sum(decode.num_uncomputed for decode in firsts.values())
        kept = []
        for decode in decodes:
            if firsts[decode.group.call] is not decode:
                spent += self._uncomputed_seconds(decode)
                if spent > seconds or tokens <= 0:
                    continue
                tokens -= decode.num_uncomputed
            kept.append(decode)
        return kept

    def prefill_budget(
        self, decodes: list[Sequence], tokens: int, seconds: float, prefill: Sequence, prefills: int
    ) -> PrefillBudget:
        """What `decodes` leave of a step of so many seconds. `prefill` is the first of so many `prefills`."""
        spans = (self.seconds(decode, decode.blocks.computed, decode.blocks.length) for decode in decodes)
        base = self._cost_model.overhead + sum(spans)
        aim = min(self._aim(decodes, base, prefill, prefills), max(seconds, base + seconds / 2))
        return PrefillBudget(self, tokens, aim - base)

    def admits(self, sequence: Sequence, batch: list[Sequence], openings: int) -> bool:
        """Whether it may join a batch that is not empty, in which the queue could fill so many places."""
        target = self._config.tpot_target
        if target is None:
            return True
        if len(batch) >= max(2 * self._cost_model.widest, _FIRST_BATCH):
            return False  # An admission cannot be taken back, so it must not rest on a far extrapolation.
        # A target that one decode alone would miss is no reason to give up the rows that are nearly free.
        places = _fair_places(sequence, batch)
        others = [each for each in places if each.group.call != sequence.group.call]
        alone = max(self._decode_seconds({each: places[each]}) for each in (sequence, *others))
        return self._decode_seconds(places) <= max(target / _LEAST_STRETCH, alone * _LEAST_STRETCH)

    def _aim(self, decodes: list[Sequence], base: float, prefill: Sequence, prefills: int) -> float:
        """The seconds that the targets allow a step, of which its decodes take `base`."""
        return math.inf

    def _uncomputed_seconds(self, sequence: Sequence) -> float:
        start = sequence.blocks.computed
        return self.seconds(sequence, start, start + sequence.num_uncomputed)

    def _decode_seconds(self, places: Mapping[Sequence, int]) -> float:
        span = self._cost_model.span
        return self._cost_model.overhead + sum(
            span(len(each.tokens) - 1, len(each.tokens), each.hashes) * count
            for each, count in places.items()
        )

    def _prefill_seconds(self, prefill: Sequence) -> float:
        """The time to its first token, in full steps. What is cached of it counts once it is admitted."""
        start, end, hashes = _still_to_compute(prefill)
        steps = math.ceil((end - start) / self._config.max_step_tokens)
        return steps * self._cost_model.overhead + self._cost_model.span(start, end, hashes)


class ThroughputFirst(SchedulingPolicy):
    """The "throughput-first" policy: new prefills wait, so that they start together.

    They start once their empty places in the batch have lost as much time as a prefill would cost the others.
    """

    def admits(self, sequence: Sequence, batch: list[Sequence], openings: int) -> bool:
        return self._is_due(sequence, batch, openings) and super().admits(sequence, batch, openings)

    def _is_due(self, sequence: Sequence, batch: list[Sequence], openings: int) -> bool:
        is_resuming = sequence.group.admission_order is not None
        if is_resuming or any(other.group.first_token_at is None for other in batch):
            return True  # The step is held up by a prefill already.
        if len(sequence.tokens) >= self._config.max_step_tokens:
            return True  # It fills a step alone, so no company is worth waiting for.
        waited, needed = self._clock() - sequence.group.submitted_at, self._prefill_seconds(sequence)
        deadline = self._config.ttft_target or math.inf
        decoding = self._decode_seconds({each: each.strategy.num_sequences for each in batch})
        ready_in = (needed + decoding) * _DEADLINE_MARGIN
        others = len(_fair_places(sequence, batch)) - 1
        return waited * openings >= needed * others or waited + ready_in >= deadline


class LatencyFirst(SchedulingPolicy):
    """The "latency-first" policy: chunks keep steps within `tpot_target` until a first token is pressed."""

    def _aim(self, decodes: list[Sequence], base: float, prefill: Sequence, prefills: int) -> float:
        cost_model, target = self._cost_model, self._config.tpot_target
        if all(decode.group.first_token_at is None for decode in decodes):
            return math.inf
        caution = min(_ERRORS_OF_CAUTION * cost_model.error, _MOST_CAUTION)
        aim = base * _DEFAULT_STRETCH if target is None else target / (1 + caution)
        aim = max(aim, base * _LEAST_STRETCH)
        return math.inf if self._is_urgent(prefill, prefills, aim) else aim

    def _is_urgent(self, prefill: Sequence, prefills: int, step_seconds: float) -> bool:
        """Whether one more short step would use up the first token's slack.

        Hurrying any earlier would stall decodes for prefills that were to be in time anyway.
        """
        target = self._config.ttft_target
        if target is None or prefill.group.first_token_at is not None:
            return False
        left, needed = prefill.group.submitted_at + target - self._clock(), self._prefill_seconds(prefill)
        if left * _DEADLINE_MARGIN < needed and self._config.tpot_target:
            return False  # This target is lost, which is no reason to miss the other.
        # Those behind it are nearly as pressed.
        margin = max(_DEADLINE_MARGIN, self._cost_model.doubt(*_still_to_compute(prefill)))
        return left < (step_seconds + needed * prefills) * margin


def _fair_places(sequence: Sequence, batch: list[Sequence]) -> dict[Sequence, int]:
    """The places that each would have in a batch with this sequence, where no call has more than its call."""
    own = [each for each in batch if each.group.call == sequence.group.call]
    places = {each: each.strategy.num_sequences for each in (*own, sequence)}
    if len(own) < len(batch):
        places[sequence] = 1
        share, taken = sum(places.values()), Counter[CallId]()
        for each in batch:
            if each not in places and (
                count := min(each.strategy.num_sequences, share - taken[each.group.call])
            ):
                places[each] = count
                taken[each.group.call] += count
    return places


def _still_to_compute(prefill: Sequence) -> tuple[int, int, TokenHashes]:
    start = 0 if prefill.group.admission_order is None else prefill.blocks.computed
    return start, len(prefill.tokens), prefill.hashes


def choose_policy(
    config: EngineConfig, cost_model: CostModel, clock: Callable[[], float], *, overlaps: bool
) -> SchedulingPolicy:
    policies = {
        "prefill-first": SchedulingPolicy,
        "throughput-first": ThroughputFirst,
        "latency-first": LatencyFirst,
    }
    default = "latency-first" if config.ttft_target or config.tpot_target else "prefill-first"
    return policies[config.stage_policy or default](config, cost_model, clock, overlaps=overlaps)


class StepBudget(NamedTuple):
    """What one step may hold."""

    tokens: int
    sequences: int
    awaiting: tuple[Sequence, ...] = ()  # They keep their places in the batch, and sit this step out.
    num_left_behind: int = 0  # how many of those are in the middle of decoding
    takes_decodes: bool = True


class OverlapPolicy:
    """The policy for one device, which is kept busy by whatever need not wait for the step in flight."""

    runs_ahead = True  # whether a sequence may go on with a placeholder for the token in flight
    mixes_stages = True  # whether decodes and prefills may share a step

    def __init__(self, config: EngineConfig) -> None:
        self._whole_step = StepBudget(config.max_step_tokens, config.max_batch_size)
        # A decode that is left behind has a token only every second step, which would miss the target.
        self._keeps_decodes_together = config.tpot_target is not None and self.runs_ahead

    def step_budget(self, running: list[Sequence]) -> StepBudget:
        status = SequenceStatus.AWAITING
        if not (awaiting := [sequence for sequence in running if sequence.status is status]):
            return self._whole_step
        places = self._whole_step.sequences - sum(sequence.strategy.num_sequences for sequence in awaiting)
        left_behind = sum(sequence.is_mid_decode for sequence in awaiting)
        if places <= 0 or (left_behind and self._keeps_decodes_together):
            return StepBudget(0, 0, tuple(awaiting), left_behind, takes_decodes=False)
        # Decodes left behind lose a whole step, so only a majority goes on. The two sets then merge again.
        ready = sum(0 < sequence.num_uncomputed <= MAX_DECODE_TOKENS for sequence in running)
        takes_decodes = min(ready, places) > left_behind
        return StepBudget(self._whole_step.tokens, places, tuple(awaiting), left_behind, takes_decodes)

    def with_prefills(self, budget: StepBudget, num_calls: int) -> StepBudget:
        """The budget, given that prefills want a part of the step."""
        return budget


class PipelinePolicy(OverlapPolicy):
    """The policy for a model on two machines: decodes and prefills alternate, so that both have work."""

    runs_ahead = False  # A step that needs the last one's token could not start any sooner.
    mixes_stages = False

    def with_prefills(self, budget: StepBudget, num_calls: int) -> StepBudget:
        if budget.num_left_behind and (num_calls > 1 or not budget.takes_decodes):
            return budget._replace(tokens=min(budget.tokens, _PIPELINED_CHUNK), takes_decodes=False)
        return budget
