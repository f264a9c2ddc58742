"""One request inside the engine: what its sequences share, and what its listener is told."""

import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, TypeVarTuple

from fleetwing.backends.base import BLOCK_TOKENS, NOTHING_ALLOWED, Drawn
from fleetwing.cache.stats import RequestStats
from fleetwing.engine.layout import MediaLayout
from fleetwing.engine.request import FinishReason, Listener, Outcome, TokenRequest
from fleetwing.engine.scores import Scores
from fleetwing.errors import RequestError

if TYPE_CHECKING:
    from fleetwing.engine.sequence import Sequence

logger = logging.getLogger("fleetwing")

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")
Call = int | str  # as a request names it, or else a number for those that were submitted together


class RequestFailure(Exception):
    """Ends one request. Any other exception on the engine's thread ends them all."""

    @classmethod
    def of(cls, drawn: Drawn) -> "RequestFailure":
        if drawn.token == NOTHING_ALLOWED:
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


class Task:
    """It is over when its last sequence ends."""

    def __init__(
        self, id: int, call: Call, request: TokenRequest, listener: Listener, now: float, *, is_pin: bool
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
        self.prompt_scores = Scores()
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
        drawn = self.request.choices + self.decode_rows
        outcome = Outcome(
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
            tokens_per_step=0.0 if first is None else 1 + self.free_tokens / drawn,
        )
        self._tell(self.listener.on_finish, outcome)

    @staticmethod
    def _tell(call: Callable[[*Arguments], None], *arguments: *Arguments) -> None:
        try:
            call(*arguments)
        except BaseException:
            logger.exception("A listener failed at the end of its request")
