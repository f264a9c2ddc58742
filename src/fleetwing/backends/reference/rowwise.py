"""What norms and activations mean."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fleetwing.ir.program import Activation, NormKind

Floats = NDArray[np.float32]

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "none": lambda x: x,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * _erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: x * (0.5 + 0.5 * np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
}


def normalize(x: Floats, epsilon: float, kind: NormKind = "rms") -> Floats:
    if kind == "scale":
        return x
    if kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon))
