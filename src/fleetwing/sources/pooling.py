"""What the files of an embedding model or a reranker say about it, in sentence-transformers' terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

PoolingTask = Literal["embed", "rerank"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """How a model's texts are prepared, and how their hidden states are pooled."""

    task: PoolingTask
    modes: tuple[PoolingMode, ...] = ("mean",)
    normalizes: bool = False
    max_tokens: int | None = None  # in one text, unless the user allows more
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # what may go before a text, by name
    default_prompt_name: str | None = None
    includes_prompt: bool = True  # whether a prompt's tokens are pooled
