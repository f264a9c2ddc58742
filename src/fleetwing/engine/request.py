"""What goes into the engine and what comes out of it: token ids, never text."""

from dataclasses import dataclass
from typing import Literal, Protocol

from fleetwing.backends.base import Drawn
from fleetwing.params import Retention

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True, kw_only=True)
class TokenRequest:
    """A request with every default filled in."""

    prompt: list[int]
    max_tokens: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    retention: Retention | None = None
    cache_salt: str | None = None


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """How a request ended."""

    finish_reason: FinishReason
    error: str | None
    prompt_scores: list[Drawn]  # for the prompt's second token onwards, if asked for
    num_cached_tokens: int
    queue_seconds: float
    first_token_seconds: float  # from submission
    decode_seconds: float  # from the first token to the last
    mean_batch_size: float
    tokens_per_step: float


class Listener(Protocol):
    """Follows one request. It is called on the engine's thread, so it must be quick and never block."""

    def on_token(self, drawn: Drawn) -> bool:
        """Takes each generated token, a final stop token included. True ends the request with "stop"."""

    def on_finish(self, outcome: Outcome) -> None:
        """Called exactly once, last."""
