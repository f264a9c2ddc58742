"""Causal self-attention with rotary positions: the mixer of Llama and its relatives."""

from collections.abc import Callable
from operator import truediv

from fleetwing.errors import ModelError
from fleetwing.ir.ops import HeadNorms, Heads, Value
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.rope import ThreeAxes, read_rope, rope_axes, trained_context
from fleetwing.sources.base import ROPE_FACTORS
from fleetwing.sources.config import ModelConfig


class SelfAttention:
    """The projections q_proj, k_proj, v_proj and o_proj around one Attention op."""

    def __init__(
        self,
        config: ModelConfig,
        tracer: Tracer,
        *,
        qkv_bias: bool = False,
        output_bias: bool = False,
        head_norm: Normalization | None = None,  # for q_norm and k_norm
        scale: float | None = None,  # of the scores; by default, one over the root of a head's size
        rope: ModelConfig | None = None,  # its own settings, if layers do not all turn alike
        axes: ThreeAxes | None = None,
    ) -> None:
        self._tracer, self._head_norm = tracer, head_norm
        self._qkv_bias, self._output_bias = qkv_bias, output_bias
        self._heads = heads = _read_heads(config)
        self._frequencies, gain = read_rope(config, heads.size, rope)
        if ROPE_FACTORS in tracer.checkpoint.tensors:
            factors = tracer.checkpoint.read(tracer.tensor(ROPE_FACTORS, heads.size // 2))
            if factors.min() <= 0:
                raise ModelError(f"{config.file} has rotary factors that are not above 0, so it is damaged")
            self._frequencies = tuple(map(truediv, self._frequencies, factors.tolist()))
        self._scale = gain * (scale or heads.size**-0.5)
        self._axes = rope_axes(config, heads.size, axes) if axes else ()
        self._context = trained_context(config)

    def __call__(
        self, path: str, x: Value, residual: Value | None = None, window: int | None = None
    ) -> Value:
        tracer, heads = self._tracer, self._heads
        counts = {"q": heads.query, "k": heads.kv, "v": heads.kv}
        widths = {f"{path}.{name}_proj": count * heads.size for name, count in counts.items()}
        h = tracer.attention(
            tracer.linear(x, widths, bias=self._qkv_bias),
            heads,
            self._frequencies,
            scale=self._scale,
            # A window that holds the whole context never moves, and the cache has less to do without it.
            cache=tracer.kv_slots(window if window and window < self._context else None),
            axes=self._axes,
            norms=head_norms(self._head_norm, path, heads.size) if self._head_norm else None,
        )
        width = (residual or x).width
        return tracer.linear(h, {f"{path}.o_proj": width}, bias=self._output_bias, residual=residual)


def head_norms(norm: Normalization, path: str, size: int) -> HeadNorms:
    modules = [norm.module(f"{path}.{name}", size) for name in ("q_norm", "k_norm")]
    query, key = (norm.tracer.tensor(f"{module}.weight", size) for module in modules)
    return HeadNorms(query, key, norm.epsilon)


def sliding_layers(config: ModelConfig, otherwise: Callable[[int], bool]) -> Callable[[int], bool]:
    """Whether a layer has a window. Newer configs list that, and older ones leave it to the family."""
    if "layer_types" not in config:
        return otherwise
    kinds, layers = config.names("layer_types"), config.count("num_hidden_layers")
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        config.refuse("layer_types", f"it must say full_attention or sliding_attention for {layers} layers")
    return lambda index: kinds[index] == "sliding_attention"


def _read_heads(config: ModelConfig) -> Heads:
    query = config.count("num_attention_heads")
    kv = config.count("num_key_value_heads", query)
    size = config.count("head_dim", config.count("hidden_size") // query)
    if query % kv:
        config.refuse("num_key_value_heads", f"it must divide num_attention_heads ({query})")
    if size % 2:
        config.refuse("head_dim" if "head_dim" in config else "hidden_size", "heads must have an even size")
    return Heads(query, kv, size)
