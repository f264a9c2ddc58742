"""Gated DeltaNet: the recurrent mixer of Qwen3-Next and Qwen3.5."""

import numpy as np

from fleetwing.ir.ops import GatedNorm, Value
from fleetwing.ir.recurrent_ops import MOST_KEY_SIZE, DeltaNet, StateHeads
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.mlp import read_activation
from fleetwing.models.layers.recurrent import convolution, decay_rates, read_size, read_taps
from fleetwing.sources.base import TILED_KEY
from fleetwing.sources.config import ModelConfig


class GatedDeltaNet:
    """A convolution of queries, keys and values, the delta rule, and a norm that z gates.

    The projections are in_proj_qkv, in_proj_z, in_proj_a, in_proj_b and out_proj. If it `is_fused`, the first
    four are in_proj_qkvz and in_proj_ba, which have all the rows of one key head together.
    """

    def __init__(self, config: ModelConfig, tracer: Tracer, *, is_fused: bool = False) -> None:
        self._tracer, self._is_fused = tracer, is_fused
        self._heads = _read_heads(config)
        self._taps = read_taps(config, "linear_conv_kernel_dim")
        self._activation = read_activation(config, "silu")
        self._epsilon = config.number("rms_norm_eps", 1e-6)
        config.choice("output_gate_type", ("swish", "silu"), "swish")

    def __call__(self, path: str, x: Value, residual: Value | None = None) -> Value:
        tracer, heads = self._tracer, self._heads
        keys, values = heads.keys * heads.key_size, heads.values * heads.value_size
        convolved = 2 * keys + values
        projected = tracer.linear(x, self._projections(path, x.width, keys, values))
        gates = tracer.linear(x, self._gates(path, x.width))
        h = convolution(
            tracer, f"{path}.conv1d", projected, convolved, self._taps, activation=self._activation
        )
        rates, bias = decay_rates(tracer, path, heads.values), tracer.tensor(f"{path}.dt_bias", heads.values)
        h = tracer.add(DeltaNet(tracer.value(values), h, gates, 0, heads, rates, bias))
        shared = tracer.tensor(f"{path}.norm.weight", heads.value_size)
        weight = tracer.derive(f"{path}.norm.repeated", (values,), [shared], lambda w: np.resize(w, values))
        h = tracer.add(
            GatedNorm(tracer.value(values), h, projected, convolved, weight, heads.value_size, self._epsilon)
        )
        return tracer.linear(h, {f"{path}.out_proj": x.width}, residual=residual)

    def _projections(self, path: str, width: int, keys: int, values: int) -> dict[str, int]:
        """The modules that give queries, keys, values and z."""
        if not self._is_fused:
            return {f"{path}.in_proj_qkv": 2 * keys + values, f"{path}.in_proj_z": values}
        parts = {"in_q": keys, "in_k": keys, "in_v": values, "in_z": values}
        modules = self._tracer.split(f"{path}.in_proj_qkvz", width, parts, turns=self._heads.keys)
        return dict(zip(modules, parts.values(), strict=True))

    def _gates(self, path: str, width: int) -> dict[str, int]:
        """The modules that give each head's decay, and then how much it writes."""
        count, b, a = self._heads.values, f"{path}.in_proj_b", f"{path}.in_proj_a"
        if self._is_fused:
            parts = {"in_b": count, "in_a": count}
            b, a = self._tracer.split(f"{path}.in_proj_ba", width, parts, turns=self._heads.keys)
        return {a: count, b: count}


def _read_heads(config: ModelConfig) -> StateHeads:
    values, keys = config.count("linear_num_value_heads"), config.count("linear_num_key_heads")
    if values % keys:
        config.refuse("linear_num_key_heads", f"it must divide linear_num_value_heads ({values})")
    key_size = read_size(config, "linear_key_head_dim", MOST_KEY_SIZE)
    value_size = read_size(config, "linear_value_head_dim")
    return StateHeads(values, keys, key_size, value_size, config.flag(TILED_KEY, False))
