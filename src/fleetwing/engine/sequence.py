"""One request inside the engine: what its sequences share, and what its listener is told."""

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar, TypeVarTuple

from fleetwing.backends.step import BLOCK_TOKENS, NO_ADAPTER, NOTHING_ALLOWED, SampleRequest, SampleResult
from fleetwing.cache.blocks import SequenceBlocks
from fleetwing.cache.events import RequestStats
from fleetwing.cache.hashing import TokenHashes
from fleetwing.engine.media import MediaLayout
from fleetwing.engine.request import EngineRequest, FinishedRequest, FinishReason, Listener, LogprobArrays
from fleetwing.errors import RequestError

logger = logging.getLogger("fleetwing")

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
CallId = int | str  # as a request names it, or else a number for those that were submitted together


class RequestFailure(Exception):
    """Ends one request. Any other exception on the engine's thread ends them all."""

    @classmethod
    def of(cls, sampled: SampleResult) -> "RequestFailure":
        if sampled.token == NOTHING_ALLOWED:
            return cls("The request's constraints allow no next token")
        return cls("The model's logits were not finite")


def guarded(call: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
    """Calls a listener, a guide or an encoder, whose faults are its request's alone."""
    try:
        return call(*arguments)
    except RequestError as error:
        raise RequestFailure(str(error)) from error
    except BaseException as error:  # No signal reaches this thread, so it is the callee's own.
        logger.debug("A call on behalf of a request failed", exc_info=True)
        raise RequestFailure(f"{type(error).__name__}: {error}") from error


class SequenceGroup:
    """It is over when its last sequence ends."""

    def __init__(
        self, id: int, call: CallId, request: EngineRequest, listener: Listener, now: float, *, is_pin: bool
    ) -> None:
        self.id = id
        self.call = call
        self.request = request
        self.listener = listener
        self.layout = MediaLayout(request.media) if request.media else None
        self.is_pin = is_pin  # Its blocks stay held after it ends.
        self.sequences: dict[int, Sequence] = {}
        self.turn: int | None = None  # its place in the order of admission, once it has one
        self.tokens_lost = 0  # to preemptions, and so computed again
        self.gave_way_at = 0  # its length when another call last took the blocks of one of its sequences
        self.error: str | None = None
        self.is_outage = False
        self.reason: FinishReason = "length"  # why the latest choice ended
        self.prompt_scores = LogprobArrays()
        self._ended_choices: set[int] = set()

        self.submitted_at = now
        self.admitted_at: float | None = None
        self.first_token_at: float | None = None
        self.last_token_at = 0.0
        self.cached_tokens = 0
        self.encoded = False  # whether an encoder has run for it
        self.blocks = RequestStats()
        self.steps = self.batch_sizes = 0  # summed over its sequences, like the next two
        self.decode_rows = 0
        self.free_tokens = 0  # generated without a step of their own

    def end_choice(self, choice: int, reason: FinishReason) -> None:
        self._ended_choices.add(choice)
        self.reason = reason
        guarded(self.listener.on_choice_end, choice, reason)

    def refuse(self, error: str, now: float) -> None:
        """Reports an error, and gives nothing back to the cache."""
        self.error = error
        self.report("error", now)

    def report(self, reason: FinishReason, now: float) -> None:
        if reason in ("cancelled", "error"):
            for choice in range(self.request.choices):
                if choice not in self._ended_choices:
                    self._tell(self.listener.on_choice_end, choice, reason)
        first = self.first_token_at
        # What the cache lacks of a source can be had only by encoding all of it again.
        cached = self.cached_tokens if self.cached_tokens >= self.request.source_length else 0
        if self.request.cache_user is not None:
            cached -= cached % BLOCK_TOKENS
        sampled = self.request.choices + self.decode_rows
        outcome = FinishedRequest(
            finish_reason=reason,
            error=self.error,
            is_outage=self.is_outage,
            prompt_scores=self.prompt_scores,
            num_cached_tokens=cached,
            blocks=self.blocks,
            queue_seconds=(now if self.admitted_at is None else self.admitted_at) - self.submitted_at,
            first_token_seconds=0.0 if first is None else first - self.submitted_at,
            decode_seconds=0.0 if first is None else self.last_token_at - first,
            mean_batch_size=self.batch_sizes / max(self.steps, 1),
            tokens_per_step=0.0 if first is None else 1 + self.free_tokens / sampled,
        )
        self._tell(self.listener.on_finish, outcome)

    @staticmethod
    def _tell(call: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        try:
            call(*arguments)
        except BaseException:
            logger.exception("A listener failed at the end of its request")


# MERGED: The unit of scheduling, and the two protocols through which a decoding strategy plugs into the loop.


class SequenceControl(Protocol):
    """What a decoder may do to its request's sequences. None of it can fail for want of room."""

    def fork(self, parent: "Sequence", strategy: "DecodeStrategy") -> "Sequence":
        """A copy that shares the parent's blocks, or queues for its own. Give it a token, or end it."""

    def wake(self, sequence: "Sequence") -> None:
        """Says that a sequence which was left without a gap in an earlier step has one again."""

    def end(self, sequence: "Sequence") -> None:
        """Frees its blocks, and leaves its tokens cached."""

    def prune(self, sequence: "Sequence") -> None:
        """The same for a sequence that no later prompt will continue."""


class DecodeStrategy(Protocol):
    """Decides what follows one sequence. Either method may raise `RequestFailure`."""

    seats: int  # how many sequences this one is about to become

    @property
    def can_run_ahead(self) -> bool:
        """Whether its one draw adds one token, and the next draw is due and the same whichever that is."""

    @property
    def needs_guide(self) -> bool:
        """Whether its next draw depends on a guide."""

    def samples(self, sequence: "Sequence", row: int) -> list[SampleRequest]:
        """What it wants of the row that closes the sequence's gap."""

    def advance(self, sequence: "Sequence", results: list[SampleResult], branches: SequenceControl) -> None:
        """Takes their results. A sequence that gets no new token keeps its place, and waits to be woken."""


class Sequence:
    """Its lease says how many of `tokens` are computed. When that gap closes, its decoder adds more."""

    __slots__ = (
        "adapter_slot",
        "awaited",
        "blocks",
        "cached",
        "hashes",
        "id",
        "placeholder",
        "scores",
        "strategy",
        "task",
        "tokens",
        "unscored",
    )  # fmt: skip
    blocks: SequenceBlocks  # set each time it gets blocks

    def __init__(self, id: int, task: SequenceGroup, hashes: TokenHashes, strategy: DecodeStrategy) -> None:
        self.id = id
        self.task = task
        self.hashes = hashes
        self.tokens = hashes.tokens
        self.strategy = strategy
        self.adapter_slot = task.request.adapter.slot if task.request.adapter else NO_ADAPTER
        # So many of the last tokens were given and not drawn, and are still owed a log-probability.
        self.unscored = 0
        self.scores: list[SampleResult] = []  # where those go, unless they are the prompt's
        # While a step that closes its gap is in flight, it has a placeholder for its next token, or waits.
        self.placeholder = 0
        self.awaited = False
        self.cached: int | None = None  # while it waits: its tokens that the cache had, if that is known
        task.sequences[id] = self

    @property
    def rank(self) -> tuple[int, int]:
        """Lower ranks are served first and preempted last."""
        return self.task.turn or 0, self.id

    @property
    def gap(self) -> int:
        """How many tokens it could compute now."""
        return 1 if self.placeholder else len(self.tokens) - self.blocks.computed

    @property
    def is_in_mid_answer(self) -> bool:
        """Whether its next token is neither the first of its answer nor bound to be the last."""
        request = self.task.request
        return 0 < len(self.tokens) - len(request.prompt) < request.max_tokens - 1

    @property
    def max_reuse(self) -> int | None:
        """The cache holds no logits, so rows that still owe a score must be computed."""
        asked = self.task.request.max_reuse
        if not self.unscored:
            return asked
        scored = len(self.tokens) - self.unscored - 1
        return scored if asked is None else min(asked, scored)

    def add_draws(self, samples: list[SampleRequest], first_row: int, start: int, end: int) -> None:
        """Asks for what it needs of a step whose rows from `first_row` are its positions `start` to `end`."""
        known = len(self.tokens)
        if self.unscored:
            request = self.task.request
            in_prompt = known == len(request.prompt)
            listed = (request.prompt_logprobs if in_prompt else request.logprobs) or 0
            for position in range(max(start, known - self.unscored - 1), min(end, known - 1)):
                row, token = first_row + position - start, self.tokens[position + 1]
                samples.append(SampleRequest(row, token=token, logprobs=listed, in_prompt=in_prompt))
        if end >= known:
            samples += self.strategy.samples(self, first_row + end - start - 1)

    def advance(self, results: list[SampleResult], branches: SequenceControl, now: float) -> None:
        """Takes the results of its draws, once the step is committed."""
        task = self.task
        if self.unscored:
            scores, results = results[: self.unscored], results[self.unscored :]
            for score in scores:
                if score.token < 0:
                    raise RequestFailure.of(score)
            in_prompt = len(self.tokens) == len(task.request.prompt)
            (task.prompt_scores if in_prompt else self.scores).extend(scores)
            self.unscored -= len(scores)
        if self.blocks.computed == len(self.tokens):
            if results:
                task.last_token_at = now
                if task.first_token_at is None:
                    task.first_token_at = now
            self.strategy.advance(self, results, branches)
