"""The activation functions, in plain NumPy."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_erf = np.vectorize(math.erf, otypes=[np.float32])


def sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "none": lambda x: x,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * _erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: x * (0.5 + 0.5 * np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.square(np.maximum(x, 0)),
    "sigmoid": sigmoid,
}
