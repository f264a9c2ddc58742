"""One request inside the engine: the tokens it knows, what it wants drawn, and when it is done."""

import logging
from time import perf_counter

from fleetwing.backends.base import BLOCK_TOKENS, Draw, Drawn
from fleetwing.cache.keys import History
from fleetwing.cache.lease import Lease
from fleetwing.engine.randomness import stream_key, uniform
from fleetwing.engine.request import FinishReason, Listener, Outcome, TokenRequest

logger = logging.getLogger("fleetwing")

_NOT_FINITE = "The model's logits were not finite"


class Sequence:
    """Its lease says how many of `tokens` are computed. Closing that gap yields the next token."""

    __slots__ = (
        "_batch_sizes",
        "_first_token_at",
        "_last_token_at",
        "_random_key",
        "_scores",
        "_submitted_at",
        "admitted_at",
        "cached_tokens",
        "error",
        "generated",
        "history",
        "id",
        "is_pin",
        "lease",
        "listener",
        "request",
        "steps",
        "tokens",
        "unscored",
    )
    lease: Lease  # set each time it is admitted

    def __init__(self, id: int, request: TokenRequest, listener: Listener, *, is_pin: bool = False) -> None:
        self.id = id
        self.request = request
        self.listener = listener
        self.is_pin = is_pin  # Its blocks stay held after it ends.
        self.tokens = list(request.prompt)
        self.history = History(self.tokens, BLOCK_TOKENS, salt=request.cache_salt)
        self.generated = 0
        self.unscored = 0 if request.prompt_logprobs is None else len(self.tokens) - 1
        self.cached_tokens = 0
        self.error: str | None = None
        self.admitted_at: float | None = None
        self._scores: list[Drawn] = []
        self._random_key = stream_key(request.seed, choice=0)
        self._submitted_at = perf_counter()
        self._first_token_at = self._last_token_at = 0.0
        self.steps = self._batch_sizes = 0

    @property
    def max_reuse(self) -> int | None:
        """The cache holds no logits, so rows that still owe a score must be computed."""
        return len(self._scores) if self.unscored else None

    def add_draws(self, draws: list[Draw], first_row: int, start: int, end: int) -> None:
        """Asks for what it needs of a step whose rows from `first_row` are its positions `start` to `end`."""
        request = self.request
        if self.unscored:
            scored, alternatives = len(self._scores), request.prompt_logprobs or 0
            for position in range(scored, min(end, scored + self.unscored)):
                row = first_row + position - start
                draws.append(Draw(row, token=self.tokens[position + 1], logprobs=alternatives))
        if end == len(self.tokens) and request.max_tokens:
            row = first_row + end - start - 1
            random = uniform(self._random_key, end) if request.temperature else 0.0
            alternatives = -1 if request.logprobs is None else request.logprobs
            draws.append(
                Draw(row, request.temperature, request.top_k, request.top_p, random, -1, alternatives)
            )

    def advance(self, results: list[Drawn], batch_size: int, now: float) -> FinishReason | None:
        """Takes the results of its draws, once the step is committed. Gives a reason if that ends it."""
        request = self.request
        self.steps += 1
        self._batch_sizes += batch_size
        if self.unscored:
            scores = results[: self.unscored]
            if any(score.token < 0 for score in scores):
                return self._fail(_NOT_FINITE)
            self._scores += scores
            self.unscored -= len(scores)
        if self.lease.computed < len(self.tokens):
            return None
        if not request.max_tokens:
            return "length"

        drawn = results[-1]
        if drawn.token < 0:
            return self._fail(_NOT_FINITE)
        self.tokens.append(drawn.token)
        if not self.generated:
            self._first_token_at = now
        self._last_token_at = now
        self.generated += 1
        try:
            stop = self.listener.on_token(0, drawn)
        except BaseException as error:  # No signal reaches this thread, so it is the listener's own.
            logger.debug("A listener failed", exc_info=True)
            return self._fail(f"{type(error).__name__}: {error}")
        if stop or drawn.token in request.stop_token_ids:
            return "stop"
        return "length" if self.generated >= request.max_tokens else None

    def report(self, reason: FinishReason) -> None:
        admitted_at = perf_counter() if self.admitted_at is None else self.admitted_at
        outcome = Outcome(
            finish_reason=reason,
            error=self.error,
            prompt_scores=self._scores,
            num_cached_tokens=self.cached_tokens,
            queue_seconds=admitted_at - self._submitted_at,
            first_token_seconds=self._first_token_at - self._submitted_at if self.generated else 0.0,
            decode_seconds=self._last_token_at - self._first_token_at,
            mean_batch_size=self._batch_sizes / max(self.steps, 1),
            tokens_per_step=1.0 if self.generated else 0.0,
        )
        try:
            self.listener.on_choice_end(0, reason)
            self.listener.on_finish(outcome)
        except BaseException:
            logger.exception("A listener failed at the end of its request")

    def _fail(self, error: str) -> FinishReason:
        self.error = error
        return "error"
