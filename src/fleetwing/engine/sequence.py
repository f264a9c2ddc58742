"""The engine's view of a request: a `SequenceGroup` of `Sequence`s, and their parts in a step.

A sequence is a list of known tokens, of which the cache has computed the first so many. The scheduler only
ever computes more of them. When all are computed, its `DecodeStrategy` says what to sample from the
last, and then appends a token, forks the sequence or ends it.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol, TypeVar, TypeVarTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import NO_ADAPTER, NOTHING_ALLOWED, SampleRequest, SampleResult
from fleetwing.cache.blocks import SequenceBlocks
from fleetwing.cache.events import RequestStats
from fleetwing.cache.hashing import TokenHashes
from fleetwing.engine.media import MediaLayout
from fleetwing.engine.request import EngineRequest, FinishedRequest, Listener, LogprobArrays
from fleetwing.errors import RequestError
from fleetwing.results import FinishReason, Metrics
from fleetwing.speculation.drafters.base import DraftState

logger = logging.getLogger("fleetwing")

_Arguments = TypeVarTuple("_Arguments")
_Returned = TypeVar("_Returned")
CallId = int | str  # `EngineRequest.call`, or else a number for the requests that were submitted together

MAX_DECODE_TOKENS = 8  # A sequence with more uncomputed tokens is a prefill.


class RequestFailure(Exception):
    """An error that ends one request. Any other exception on the engine's thread ends them all."""

    @classmethod
    def of(cls, sampled: SampleResult) -> "RequestFailure":
        if sampled.token == NOTHING_ALLOWED:
            return cls("The request's constraints allow no next token")
        return cls("The model's logits were not finite")


def guarded(call: Callable[[*_Arguments], _Returned], *arguments: *_Arguments) -> _Returned:
    """Calls a listener, a guide or an encoder, whose faults are its request's alone."""
    try:
        return call(*arguments)
    except RequestError as error:
        raise RequestFailure(str(error)) from error
    except BaseException as error:  # No signal reaches this thread, so it is the callee's own.
        logger.debug("A call on behalf of a request failed", exc_info=True)
        raise RequestFailure(f"{type(error).__name__}: {error}") from error


class SequenceGroup:
    """The sequences of one request: its choices or beams. It finishes when the last of them does."""

    def __init__(
        self, id: int, call: CallId, request: EngineRequest, listener: Listener, now: float, *, is_pin: bool
    ) -> None:
        self.id = id
        self.call = call
        self.request = request
        self.listener = listener
        self.layout = MediaLayout(request.media) if request.media else None
        self.can_stall = bool(request.media)  # Its scheduled tokens may have to wait for their inputs.
        self.is_pin = is_pin  # Its blocks stay held after it finishes.
        self.sequences: dict[int, Sequence] = {}
        self.admission_order: int | None = None  # None until it is first admitted
        self.tokens_lost = 0  # to preemptions, and so computed again
        self.preempted_at = 0  # its length when one of its sequences was last preempted for another call
        self.error: str | None = None
        self.is_outage = False
        self.reason: FinishReason = "length"  # why the latest choice ended
        self.prompt_scores = LogprobArrays()
        self.pooled: NDArray[np.float32] | None = None
        self._ended_choices: set[int] = set()

        self.submitted_at = now
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.cached_tokens = 0
        self.encoded = False  # whether an encoder has run for it
        self.block_stats = RequestStats()
        self.steps = self.batch_sizes = 0  # summed over its sequences, like the next two
        self.decode_rows = 0
        self.free_tokens = 0  # generated without a step of their own

    def end_choice(self, choice: int, reason: FinishReason) -> None:
        self._ended_choices.add(choice)
        self.reason = reason
        guarded(self.listener.on_choice_end, choice, reason)

    def refuse(self, error: str, now: float) -> None:
        """Reports an error without touching the cache."""
        self.error = error
        self.report("error", now)

    def report(self, reason: FinishReason, now: float) -> None:
        """Tells the listener that the request has finished."""
        if reason in ("cancelled", "error"):
            for choice in range(self.request.choices):
                if choice not in self._ended_choices:
                    self._tell(self.listener.on_choice_end, choice, reason)
        first = self.first_token_at
        stepped = self.request.choices + self.decode_rows
        metrics = Metrics(
            queue_seconds=(now if self.admitted_at is None else self.admitted_at) - self.submitted_at,
            first_token_seconds=0.0 if first is None else first - self.submitted_at,
            decode_seconds=0.0 if first is None else self.last_token_at - first,
            mean_batch_size=self.batch_sizes / max(self.steps, 1),
            tokens_per_step=0.0 if first is None else 1 + self.free_tokens / stepped,
            **asdict(self.block_stats),
        )
        outcome = FinishedRequest(
            finish_reason=reason,
            error=self.error,
            is_outage=self.is_outage,
            prompt_scores=self.prompt_scores,
            num_cached_tokens=self.cached_tokens,
            metrics=metrics,
            pooled=self.pooled,
        )
        self._tell(self.listener.on_finish, outcome)

    @staticmethod
    def _tell(call: Callable[[*_Arguments], None], *arguments: *_Arguments) -> None:
        try:
            call(*arguments)
        except BaseException:
            logger.exception("A listener failed at the end of its request")


class SequenceStatus(Enum):
    """Where a sequence is in its life."""

    WAITING = auto()  # in the queue for blocks: new, preempted, or forked when none were free
    RUNNING = auto()  # It has blocks.
    AWAITING = auto()  # It has blocks, and sits steps out until the one in flight gives it a token.
    IDLE = auto()  # It has no blocks and nothing to compute, until its strategy wakes it.
    FINISHED = auto()


_RUNNING = SequenceStatus.RUNNING  # Looking up a member costs more than the checks that use it.
_WITH_BLOCKS = _RUNNING, SequenceStatus.AWAITING


class Sequence:
    """One stream of tokens, and the unit of scheduling. `blocks.computed` of its `tokens` are computed."""

    __slots__ = (
        "adapter_slot", "blocks", "group", "hashes", "id", "num_cached", "placeholder", "scores", "status",
        "strategy", "tokens", "unscored",
    )  # fmt: skip
    blocks: SequenceBlocks  # a new object each time it is admitted

    def __init__(
        self, id: int, group: SequenceGroup, hashes: TokenHashes, strategy: "DecodeStrategy"
    ) -> None:
        self.id = id
        self.group = group
        self.status = SequenceStatus.IDLE
        self.hashes = hashes
        self.tokens = hashes.tokens
        self.strategy = strategy
        self.adapter_slot = group.request.adapter.slot if group.request.adapter else NO_ADAPTER
        self.unscored = 0  # how many of the last tokens were not sampled, and still need a log-probability
        self.scores: list[SampleResult] = []  # where those go, unless they are the prompt's
        self.placeholder = 0  # if not 0, it stands for the next token, which a step in flight is sampling
        self.num_cached: int | None = None  # while it waits: its tokens that the cache had, if that is known
        group.sequences[id] = self

    @property
    def has_blocks(self) -> bool:
        return self.status in _WITH_BLOCKS

    @property
    def is_finished(self) -> bool:
        return self.status is SequenceStatus.FINISHED

    @property
    def rank(self) -> tuple[int, int]:
        """Lower ranks are scheduled first and preempted last."""
        return self.group.admission_order or 0, self.id

    @property
    def num_uncomputed(self) -> int:
        return 1 if self.placeholder else len(self.tokens) - self.blocks.computed

    @property
    def is_prefill(self) -> bool:
        return self.num_uncomputed > MAX_DECODE_TOKENS

    @property
    def is_mid_decode(self) -> bool:
        """Whether its next token is neither the first that it generates nor bound to be the last."""
        request = self.group.request
        return 0 < len(self.tokens) - len(request.prompt) < request.max_tokens - 1

    @property
    def can_skip_cached(self) -> bool:
        """False if it needs its known tokens' logits or hidden states, which the cache does not hold."""
        return not (self.unscored or self.strategy.reads_every_row)

    @property
    def max_reuse(self) -> int | None:
        """The most tokens that it may take from the cache, if there is a limit."""
        asked = 0 if self.strategy.reads_every_row else self.group.request.max_reuse
        if not self.unscored:
            return asked
        scored = len(self.tokens) - self.unscored - 1
        return scored if asked is None else min(asked, scored)

    def fit_chunk(self, count: int, *, may_grow: bool) -> int:
        """How many more tokens to give slots, in place of `count`, if some must be computed in one step.

        The chunk stops short of such a run. If that leaves nothing, it takes the whole run if it `may_grow`.
        """
        layout, start = self.group.layout, self.blocks.length
        run = layout.unbroken_at(start + count) if layout else None
        if self.strategy.is_unbroken and count < len(self.tokens):
            run = range(len(self.tokens))
        if not count or run is None:
            return count
        return run.stop - start if may_grow and run.start <= start else max(run.start - start, 0)

    def add_samples(self, samples: list[SampleRequest], first_row: int, start: int, end: int) -> None:
        """Adds what it needs sampled from its positions `start` to `end`, which begin at `first_row`."""
        known = len(self.tokens)
        if self.unscored:
            request = self.group.request
            in_prompt = known == len(request.prompt)
            listed = (request.prompt_logprobs if in_prompt else request.logprobs) or 0
            for position in range(max(start, known - self.unscored - 1), min(end, known - 1)):
                row, token = first_row + position - start, self.tokens[position + 1]
                samples.append(SampleRequest(row, token=token, logprobs=listed, in_prompt=in_prompt))
        if end >= known:
            samples += self.strategy.sample_requests(self, first_row + end - start - 1)

    def advance(self, results: list[SampleResult], control: "SequenceControl", now: float) -> None:
        """Takes the results of its samples, once the step's tokens are committed."""
        group = self.group
        if self.unscored:
            scores, results = results[: self.unscored], results[self.unscored :]
            for score in scores:
                if score.token < 0:
                    raise RequestFailure.of(score)
            in_prompt = len(self.tokens) == len(group.request.prompt)
            (group.prompt_scores if in_prompt else self.scores).extend(scores)
            self.unscored -= len(scores)
        if self.blocks.computed == len(self.tokens):
            if results:
                group.last_token_at = now
                if group.first_token_at is None:
                    group.first_token_at = now
            self.strategy.advance(self, results, control)


class Reparenting(NamedTuple):
    """A sequence that is to give up its own last tokens, and become a copy of another as long."""

    sequence: Sequence
    parent: Sequence
    common: int  # how many leading tokens the two have alike


class SequenceControl(Protocol):
    """What a strategy may do to its request's sequences. None of it can fail for want of room."""

    def fork(self, parent: Sequence, strategy: "DecodeStrategy") -> Sequence:
        """Makes a copy that shares the parent's blocks, or queues for its own. Give it a token, or end it."""

    def reparent(self, moves: list[Reparenting]) -> None:
        """As `prune` and then `fork`, but its cost is that of the tokens that differ. Each must be woken."""

    def wake(self, sequence: Sequence) -> None:
        """Says that a sequence which got no token in an earlier step has been given one."""

    def end(self, sequence: Sequence) -> None:
        """Frees its blocks, and leaves its tokens cached."""

    def prune(self, sequence: Sequence) -> None:
        """Ends a sequence that no later prompt will continue."""


class DecodeStrategy(ABC):
    """Decides what follows one sequence. Its methods may raise `RequestFailure`."""

    num_sequences = 1  # how many sequences this one is about to become
    in_lockstep = False  # whether no sequence of its request advances until all have been computed
    reads_every_row = False  # whether it needs the hidden states of tokens before the last
    is_unbroken = False  # whether all its tokens must be computed in one step

    @property
    def can_run_ahead(self) -> bool:
        """Whether its one sample adds one token, and the next is due and the same whichever that is."""
        return False

    @property
    def needs_guide(self) -> bool:
        """Whether its next sample depends on a guide."""
        return False

    @abstractmethod
    def sample_requests(self, sequence: Sequence, row: int) -> list[SampleRequest]:
        """What to sample from the row of the sequence's last token."""

    @abstractmethod
    def advance(self, sequence: Sequence, results: list[SampleResult], control: SequenceControl) -> None:
        """Takes the results. A sequence that gets no new token keeps its place, and waits to be woken."""


@dataclass(slots=True)
class ScheduledSequence:
    """One sequence's part of a step: its positions from `start` to `end`, and then any draft tokens."""

    sequence: Sequence
    blocks: SequenceBlocks  # those that it had when it was scheduled
    start: int
    end: int
    samples: slice = field(init=False)  # which of the step's are its own, once the step is written
    draft: DraftState | None = None  # if it speculates
    num_drafts: int = 0  # the draft tokens that the step verifies for it

    @property
    def is_current(self) -> bool:
        """False once the sequence has finished or been preempted, even if it has been admitted again."""
        return self.sequence.blocks is self.blocks and self.sequence.has_blocks


class SchedulerOutput:
    """What one step computes: of these sequences, each token that has a KV slot and is not yet computed."""

    __slots__ = ("num_speculating", "num_tokens", "scheduled", "seconds", "sequences")

    def __init__(self, sequences: Iterable[Sequence]) -> None:
        self.seconds = 0.0  # that scheduling took, which includes loading prefixes from other tiers
        self.num_speculating = 0  # sequences
        self._fill(sequences)

    def __bool__(self) -> bool:
        return self.num_tokens > 0

    def trim(self) -> None:
        """Leaves out the tokens whose slots have been given back since they were scheduled."""
        self._fill(self.sequences)

    def _fill(self, sequences: Iterable[Sequence]) -> None:
        self.sequences: list[Sequence] = []
        self.scheduled: list[ScheduledSequence] = []
        self.num_tokens = 0  # without draft tokens
        for sequence in sequences:
            # Allocating for one sequence may have preempted another that had its slots already.
            if sequence.status is _RUNNING and (blocks := sequence.blocks).computed < blocks.length:
                self.sequences.append(sequence)
                self.scheduled.append(ScheduledSequence(sequence, blocks, blocks.computed, blocks.length))
                self.num_tokens += blocks.length - blocks.computed
