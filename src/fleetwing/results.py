"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "cancelled", "error"]


@dataclass(frozen=True, kw_only=True)
class Output:
    """One continuation of a prompt. The log-probability fields are None unless `logprobs` was set."""

    text: str  # without special tokens, and cut before a stop string
    token_ids: list[int]  # all that were generated, a final EOS included
    finish_reason: FinishReason
    stop_reason: str | None = None  # the stop string that ended it; None after an EOS
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None  # for each position, best first
    cumulative_logprob: float | None = None


@dataclass(frozen=True, kw_only=True)
class Metrics:
    queue_seconds: float = 0.0
    first_token_seconds: float = 0.0  # from submission
    decode_seconds: float = 0.0  # from the first token to the last
    mean_batch_size: float = 0.0
    tokens_per_step: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Result:
    """How one request went. A failed one still has an output, whose finish reason is "error"."""

    outputs: list[Output]
    prompt_token_ids: list[int]
    prompt_logprobs: list[float | None] | None = None  # nothing predicts the first token, so it has None
    prompt_top_logprobs: list[dict[int, float] | None] | None = None
    num_cached_tokens: int = 0
    error: str | None = None
    metrics: Metrics = field(default_factory=Metrics)


@dataclass(frozen=True, kw_only=True)
class Delta:
    """A piece of a streamed reply. Only the last has `finish_reason` and `result`."""

    index: int = 0  # which of the result's outputs this belongs to
    text: str  # empty while a character or a possible stop string is incomplete
    token_ids: list[int]
    logprobs: list[float] | None = None
    finish_reason: FinishReason | None = None
    result: Result | None = None
