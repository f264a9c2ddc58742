"""What follows the last hidden states of an embedding model or a reranker."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.ir.pooling import Dense, LayerNorm, Normalize, Pooling, PoolingLayer
from fleetwing.ir.tracer import Tracer
from fleetwing.sources.pooling import DenseModule, LayerNormModule, PoolingConfig, PoolingMode

_MODULE_EPSILON = 1e-5  # PyTorch's default


def dense(tracer: Tracer, module: DenseModule, inputs: int) -> Dense:
    weight = tracer.tensor(f"{module.path}.weight", module.width, inputs)
    bias = tracer.tensor(f"{module.path}.bias", module.width) if module.has_bias else None
    return Dense(weight, bias, module.activation)


def stored_pooling(tracer: Tracer, stored: PoolingConfig, hidden_size: int) -> Pooling:
    """The modes and the modules that the model's files list."""
    width = len(stored.modes) * hidden_size
    layers: list[PoolingLayer] = []
    for module in stored.modules:
        if isinstance(module, DenseModule):
            layers.append(dense(tracer, module, width))
            width = module.width
        elif isinstance(module, LayerNormModule):
            weight, bias = (tracer.tensor(f"{module.path}.{kind}", width) for kind in ("weight", "bias"))
            layers.append(LayerNorm(weight, bias, _MODULE_EPSILON))
        else:
            layers.append(Normalize())
    if stored.task == "rerank":
        return scoring(stored, stored.modes, layers)
    return Pooling("embed", stored.modes, (*layers, *[Normalize()] * stored.normalizes), width)


def scoring(stored: PoolingConfig, modes: tuple[PoolingMode, ...], layers: Sequence[PoolingLayer]) -> Pooling:
    """A reranker's pooling. The last of its `layers` gives the score, and takes on its activation."""
    *first, last = layers
    assert isinstance(last, Dense)
    if stored.score_activation != "none":
        if last.activation != "none":
            raise ModelError(
                f"The reranker's last Dense module has the activation {last.activation}, and its "
                f"activation_fn is {stored.score_activation}, which is not supported; only one may be set"
            )
        last = replace(last, activation=stored.score_activation)
    return Pooling("rerank", modes, (*first, last), 1)


def logit_score(tracer: Tracer, tokens: tuple[int, ...], head: str, vocab_size: int, width: int) -> Dense:
    """One token's logit, less any other's, as a product with the difference of their rows in the head."""
    if max(tokens) >= vocab_size:
        raise ModelError(f"The reranker is scored by token {max(tokens)}, but it has {vocab_size} tokens")
    checkpoint, weight = tracer.checkpoint, tracer.tensor(f"{head}.weight", vocab_size, width)

    def read(rows: slice) -> NDArray[np.float32]:
        true, *false = (checkpoint.read(weight, slice(token, token + 1)) for token in tokens)
        return (true - false[0] if false else true)[rows]

    return Dense(tracer.tensor(checkpoint.derive("logit_score.weight", (1, width), [weight], read), 1, width))
