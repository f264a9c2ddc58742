"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length", "tool_calls", "cancelled", "error"]


@dataclass(frozen=True, kw_only=True)
class ToolCall:
    """A call that the model asks for. In a `Delta` it is a fragment, and only the first has id and name."""

    index: int  # its place among the output's calls
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON text
    text_offset: int = field(default=0, compare=False, repr=False)  # how much of `text` came before it


@dataclass(frozen=True, kw_only=True)
class Output:
    """One continuation of a prompt. The log-probability fields are None unless `logprobs` was set."""

    text: str  # the answer: without reasoning, tool calls and special tokens, and cut before a stop string
    reasoning: str | None = None  # what came between the thinking tags, if anything did
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int]  # all that were generated, a final EOS included
    num_reasoning_tokens: int = 0  # how many of them it took to write `reasoning`
    finish_reason: FinishReason
    stop_reason: str | int | None = None  # the string or id of `stop` or `stop_token_ids` that ended it
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None  # for each position, best first
    cumulative_logprob: float | None = None  # also given for beams and `best_of`


@dataclass(frozen=True, kw_only=True)
class Metrics:
    """The timings and cache use of one request."""

    queue_seconds: float = 0.0
    first_token_seconds: float = 0.0  # from submission
    decode_seconds: float = 0.0  # from the first token to the last
    mean_batch_size: float = 0.0
    tokens_per_step: float = 0.0
    # KV blocks, over all its sequences. One that resumes after a preemption is looked up again.
    reused_blocks: int = 0
    missed_blocks: int = 0
    allocated_blocks: int = 0
    new_blocks: int = 0  # those of the allocated that evicted nothing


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
    """A piece of a streamed reply. Each output's last has `finish_reason`, and the last of all `result`."""

    index: int = 0  # which of the result's outputs this belongs to
    text: str  # empty while a character or a possible stop string is incomplete
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    token_ids: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    cumulative_logprob: float | None = None  # of this output's tokens so far
    finish_reason: FinishReason | None = None
    result: Result | None = None
