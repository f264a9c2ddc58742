"""The typed events from which every protocol writes its replies.

A reply has one or more choices: choice `i` of prompt `p` has the index `p * n + i`. An `Update` gives one
choice some events, in the order reasoning, text, tool calls, log-probabilities, finish. A stream has an
update for each token, and a whole reply one for each choice. The `Usage` comes last.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

from fleetwing.results import FinishReason, Metrics, ToolCall


@dataclass(slots=True)
class Reasoning:
    """More of a choice's reasoning. It is never empty."""

    text: str


@dataclass(slots=True)
class Text:
    """More of a choice's answer. It is never empty."""

    text: str


class TokenScore(NamedTuple):
    """A token with its log-probability, and the likeliest tokens in its place."""

    token_id: int
    logprob: float | None  # None for a prompt's first token
    alternatives: dict[int, float] | None  # best first


@dataclass(slots=True)
class Logprobs:
    """The scores of a choice's latest tokens, or of its whole prompt. They can be iterated many times."""

    token_ids: Sequence[int]
    logprobs: Iterable[float | None]
    alternatives: Iterable[dict[int, float] | None] | None
    of_prompt: bool = False

    def __iter__(self) -> Iterator[TokenScore]:
        return map(TokenScore, self.token_ids, self.logprobs, self.alternatives or repeat(None))


@dataclass(slots=True)
class Finish:
    """The end of a choice. A failed or cancelled one has none: the protocol is given an error instead."""

    reason: FinishReason


@dataclass(slots=True)
class Usage:
    """The token counts of a reply, over all its prompts and choices."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    metrics: Metrics | None = None  # of a lone prompt, on the server


# In a stream, a `ToolCall` is a fragment, and only a call's first has its id and name.
Event = Reasoning | Text | ToolCall | Logprobs | Finish
Update = tuple[int, list[Event]]  # a choice's index, and its events
