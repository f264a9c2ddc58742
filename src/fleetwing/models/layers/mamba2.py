"""The Mamba-2 mixer: a short convolution, a selective state space and a gated norm."""

import math
from dataclasses import dataclass
from typing import Any

from fleetwing.ir.ops import Activation, GatedNorm, Value
from fleetwing.ir.recurrent_ops import MOST_KEY_SIZE, Mamba2, StateHeads
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.recurrent import convolution, decay_rates, read_size
from fleetwing.sources.config import ModelConfig


@dataclass(frozen=True)
class Mamba2Mixer:
    """Three ops between in_proj and out_proj. Each reads its own columns of in_proj's output, in place.

    Those columns are the norm's gate, then the convolution's x, B and C, and last a step for each head.
    """

    tracer: Tracer
    heads: StateHeads  # Its key heads are what configs call groups.
    taps: int
    activation: Activation  # after the convolution
    epsilon: float
    step_limits: tuple[float, float]
    conv_bias: bool = True
    bias: bool = False  # of both projections

    def __call__(self, path: str, x: Value, residual: Value | None = None) -> Value:
        tracer, heads = self.tracer, self.heads
        inner = heads.values * heads.value_size
        channels = inner + 2 * heads.keys * heads.key_size
        projected = tracer.linear(x, {f"{path}.in_proj": inner + channels + heads.values}, bias=self.bias)
        fields: dict[str, Any] = {"bias": self.conv_bias, "start": inner, "activation": self.activation}
        h = convolution(tracer, f"{path}.conv1d", projected, channels, self.taps, **fields)
        scan = Mamba2(
            tracer.value(inner),
            h,
            gates=projected,
            start=inner + channels,
            heads=heads,
            rates=decay_rates(tracer, path, heads.values),
            step_bias=tracer.tensor(f"{path}.dt_bias", heads.values),
            skip=tracer.tensor(f"{path}.D", heads.values),
            step_limits=self.step_limits,
        )
        h, weight, group = tracer.add(scan), tracer.tensor(f"{path}.norm.weight", inner), inner // heads.keys
        norm = GatedNorm(tracer.value(inner), h, projected, 0, weight, group, self.epsilon, gates_first=True)
        return tracer.linear(
            tracer.add(norm), {f"{path}.out_proj": x.width}, bias=self.bias, residual=residual
        )


def read_state_heads(
    config: ModelConfig, heads: str, groups: str, state_size: str, head_size: str
) -> StateHeads:
    """Reads the sizes of a layer's states from these keys."""
    values, keys = config.count(heads), config.count(groups)
    if values % keys:
        config.refuse(groups, f"it must divide {heads} ({values})")
    return StateHeads(
        values, keys, read_size(config, state_size, MOST_KEY_SIZE), read_size(config, head_size)
    )


def read_step_limits(config: ModelConfig, key: str = "time_step_limit") -> tuple[float, float]:
    """The least and greatest step. Infinity is written bare or, by `transformers` 5, as an object."""
    limits = config.as_dict().get(key, [0, math.inf])
    low, high = limits if isinstance(limits, list) and len(limits) == 2 else (math.nan, math.nan)
    high = math.inf if high == {"__float__": "Infinity"} else high
    if not ({type(low), type(high)} <= {int, float} and 0 <= low <= high and low < math.inf):
        config.refuse(key, "it must be a lower and an upper limit, from 0 up")
    return low, high
