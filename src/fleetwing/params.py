"""What a caller can ask of one request."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RetentionRange:
    """A priority for the prompt's tokens from `start` up to, not including, `end` (None: all the rest)."""

    start: int
    end: int | None
    priority: int
    seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class Retention:
    """How long a request's blocks should outlive others in the cache: 0 to 100, where 35 is ordinary."""

    ranges: Sequence[RetentionRange] = ()
    decode_priority: int | None = None
    decode_seconds: float | None = None


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    retention: Retention | None = None
    cache_salt: str | None = None
