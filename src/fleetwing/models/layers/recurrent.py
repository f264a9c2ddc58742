"""What the recurrent mixers share: a short convolution, the rates of decay, and the checks of their sizes."""

from typing import Any

import numpy as np

from fleetwing.ir.ops import Value
from fleetwing.ir.recurrent_ops import SIZE_MULTIPLE, ShortConv
from fleetwing.ir.tracer import Tracer
from fleetwing.sources.config import ModelConfig

_MOST_LOG_RATE = 88  # Beyond fp32 a rate would be infinite, and NaN when multiplied by a step of 0.


def read_size(config: ModelConfig, key: str, most: int | None = None) -> int:
    """A number of channels that the recurrent kernels can take."""
    size = config.count(key)
    if size % SIZE_MULTIPLE or (most and size > most):
        limit = f", up to {most}" if most else ""
        config.refuse(key, f"recurrent layers take multiples of {SIZE_MULTIPLE}{limit}")
    return size


def read_taps(config: ModelConfig, key: str) -> int:
    if (taps := config.count(key)) < 2:
        config.refuse(key, "a convolution must span at least 2 tokens")
    return taps


def convolution(
    tracer: Tracer, module: str, x: Value, width: int, taps: int, *, bias: bool = False, **fields: Any
) -> Value:
    """Adds a `ShortConv`, with any other `fields` of the op, for a depthwise `Conv1d`."""
    stored = tracer.tensor(f"{module}.weight", width, 1, taps)
    weight = tracer.derive(f"{module}.taps", (taps, width), [stored], lambda w: w.reshape(width, taps).T)
    own_bias = tracer.tensor(f"{module}.bias", width) if bias else None
    return tracer.add(ShortConv(tracer.value(width), x, weight, taps, bias=own_bias, **fields))


def decay_rates(tracer: Tracer, path: str, heads: int) -> str:
    """The `rates` of a `Recurrence`, which checkpoints store as logarithms."""
    stored = tracer.tensor(f"{path}.A_log", heads)
    return tracer.derive(f"{path}.rates", (heads,), [stored], lambda w: np.exp(np.minimum(w, _MOST_LOG_RATE)))
