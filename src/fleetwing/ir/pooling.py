"""How an embedding model or a reranker turns a sequence's hidden states into one vector.

The rows are reduced by each mode, those results are laid side by side, and the layers follow in order. That
is a few thousand numbers a sequence, so it runs on the host (`engine/pooling.py`) and has no ops.
"""

from dataclasses import dataclass
from typing import Literal

from fleetwing.ir.ops import Activation
from fleetwing.sources.pooling import PoolingMode, PoolingTask


@dataclass(frozen=True)
class Dense:
    """The `activation` of the matrix `weight` times the vector, plus `bias`."""

    weight: str
    bias: str | None = None
    activation: Activation | Literal["tanh", "sigmoid"] = "none"


@dataclass(frozen=True)
class LayerNorm:
    """A layer norm of the vector."""

    weight: str
    bias: str | None
    epsilon: float


@dataclass(frozen=True)
class Normalize:
    """The vector divided by its length."""


PoolingLayer = Dense | LayerNorm | Normalize


@dataclass(frozen=True)
class Pooling:
    """What follows a Program's tap. It gives `width` numbers: an embedding, or a reranker's one score."""

    task: PoolingTask
    modes: tuple[PoolingMode, ...]
    layers: tuple[PoolingLayer, ...]
    width: int

    @property
    def tensors(self) -> list[str]:
        weighted = (layer for layer in self.layers if not isinstance(layer, Normalize))
        return [name for layer in weighted for name in (layer.weight, layer.bias) if name]

    @property
    def normalizes(self) -> bool:
        return self.layers[-1:] == (Normalize(),)
