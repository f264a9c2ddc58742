"""What the files of an embedding model or a reranker say about it, in sentence-transformers' terms."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

PoolingTask = Literal["embed", "rerank"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
ModuleActivation = Literal["none", "tanh", "sigmoid", "relu", "gelu", "silu"]

MODULE_TENSORS = "pooling_modules."  # what the names of the modules' tensors start with
ONLY_POOLS_KEY = "fleetwing_only_pools"  # A config has it if the model cannot generate, whatever its class.


class DenseModule(NamedTuple):
    """A linear layer after the pooling. Its tensors are `path`.weight and `path`.bias."""

    path: str
    width: int  # of its output
    has_bias: bool = False
    activation: ModuleActivation = "none"


class LayerNormModule(NamedTuple):
    """A layer norm after the pooling. Its tensors are `path`.weight and `path`.bias."""

    path: str


class NormalizeModule(NamedTuple):
    """A division by the vector's length, which other modules follow."""


PoolingModule = DenseModule | LayerNormModule | NormalizeModule


@dataclass(frozen=True, kw_only=True)
class PoolingConfig:
    """How a model's texts are prepared, and how their hidden states are pooled.

    A reranker's score comes from its `score_tokens`, or else its `modules`, or else its family's classifier.
    """

    task: PoolingTask
    modes: tuple[PoolingMode, ...] = ("mean",)
    modules: tuple[PoolingModule, ...] = ()
    normalizes: bool = False  # after the modules
    dimensions: int | None = None  # how many of an embedding's numbers are kept, unless a request says
    score_tokens: tuple[int, ...] = ()  # The score is the logit of the first, less that of any second.
    score_activation: ModuleActivation = "none"

    max_tokens: int | None = None  # in one text, unless the user allows more
    lowercases: bool = False
    prompts: Mapping[str, str] = field(default_factory=dict)  # what may go before a text, by name
    default_prompt_name: str | None = None
    includes_prompt: bool = True  # whether a prompt's tokens are pooled
    # The chat template renders a text as a "user" message, a pair as "query" and "document", and a prompt as
    # "system". It gets the `template_options`, such as add_generation_prompt.
    uses_chat_template: bool = False
    template_options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def takes_chat_template(self) -> bool:
        """Whether a user's template may render its texts. Many rerankers are published without theirs."""
        return self.uses_chat_template or self.task == "rerank"

    @property
    def has_classifier(self) -> bool:
        return self.task == "rerank" and not (self.score_tokens or self.modules)
