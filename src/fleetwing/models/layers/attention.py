"""Self-attention with rotary positions: the mixer of Llama and its relatives."""

from collections.abc import Callable
from operator import truediv

from fleetwing.errors import ModelError
from fleetwing.ir.ops import CacheSlots, Gate, HeadNorms, Heads, QueryGrowth, Value
from fleetwing.ir.tracer import ENCODER_ONLY_SLOTS, Tracer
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
        is_fused: bool = False,  # The first three are one, qkv_proj.
        keys_are_values: bool = False,  # There is no v_proj.
        has_output_gate: bool = False,  # In q_proj, each head's queries are followed by its output's gates.
        head_norm: Normalization | None = None,  # for q_norm and k_norm
        norms_values: bool = False,  # with its epsilon, and no weights
        scale: float | None = None,  # of the scores; by default, one over the root of a head's size
        has_sink_logits: bool = False,
        rope: ModelConfig | None = None,  # its own settings, if layers do not all turn alike
        may_turn_part: bool = False,
        query_growth: QueryGrowth | None = None,
        axes: ThreeAxes | None = None,
        looks_ahead: bool = False,
        output: str = "o_proj",
        norm_names: tuple[str, str] = ("q_norm", "k_norm"),
    ) -> None:
        self._tracer, self._head_norm, self._norms_values = tracer, head_norm, norms_values
        self._qkv_bias, self._output_bias, self._is_fused = qkv_bias, output_bias, is_fused
        self._projections, self._has_sink_logits = "qk" if keys_are_values else "qkv", has_sink_logits
        self._query_growth, self._looks_ahead = query_growth, looks_ahead
        self._has_output_gate = has_output_gate
        # Then tokens see both ways, and a window is how far to each side.
        self._is_encoder_only = tracer.pooling is not None and not config.flag("is_causal", True)
        self._heads = heads = _read_heads(config)
        self._frequencies, self._gain = read_rope(
            config,
            heads.size,
            rope,
            context=tracer.context,
            may_turn_part=may_turn_part,
            grows_queries=query_growth is not None,
        )
        if ROPE_FACTORS in tracer.checkpoint.tensors:
            factors = tracer.checkpoint.read(tracer.tensor(ROPE_FACTORS, len(self._frequencies)))
            if factors.min() <= 0:
                raise ModelError(f"{config.file} has rotary factors that are not above 0, so it is damaged")
            self._frequencies = tuple(map(truediv, self._frequencies, factors.tolist()))
        self._scale = scale or heads.size**-0.5
        self._axes = rope_axes(config, 2 * len(self._frequencies), axes) if axes else ()
        self._context = trained_context(config)
        self._slots: CacheSlots | None = None
        self._output, self._norm_names = output, norm_names

    def __call__(
        self,
        path: str,
        x: Value,
        residual: Value | None = None,
        window: int | None = None,
        *,
        turns: bool = True,  # whether the layer has rotary positions
        shares_kv: bool = False,  # It has only queries, and attends to what this mixer stored last.
    ) -> Value:
        tracer, heads, norm = self._tracer, self._heads, self._head_norm
        qkv = self._project(path, x, "q" if shares_kv else self._projections)
        if self._is_encoder_only:
            self._slots = ENCODER_ONLY_SLOTS
        elif not shares_kv:
            # A window that holds the whole context never moves, and the cache has less to do without it.
            self._slots = tracer.kv_slots(window if window and window < self._context else None)
        frequencies, gain = (self._frequencies, self._gain) if turns else ((), 1)
        is_whole = 2 * len(frequencies) == heads.size
        norms = norm and head_norms(norm, path, heads.size, self._norm_names, has_keys=not shares_kv)
        h = tracer.attention(
            qkv,
            heads,
            frequencies,
            scale=self._scale * (gain if is_whole else 1),
            rotary_gain=1 if is_whole else gain,
            cache=self._slots,
            mask="all" if self._is_encoder_only else "causal",
            radius=window if self._is_encoder_only else None,
            axes=self._axes,
            norms=norms and norms._replace(values=self._norms_values and not shares_kv),
            sink_logits=tracer.tensor(f"{path}.sinks", heads.query) if self._has_sink_logits else None,
            query_growth=self._query_growth,
            looks_ahead=self._looks_ahead,
        )
        if self._has_output_gate:
            gate = tracer.linear(x, {f"{path}.q_proj.output_gate": h.width}, bias=self._qkv_bias)
            h = tracer.add(Gate(tracer.value(h.width), h, gate, "sigmoid"))
        width = (residual or x).width
        return tracer.linear(h, {f"{path}.{self._output}": width}, bias=self._output_bias, residual=residual)

    def _project(self, path: str, x: Value, names: str) -> Value:
        tracer, (query, kv, size) = self._tracer, self._heads
        rows = {name: size * (query if name == "q" else kv) for name in names}
        modules = [f"{path}.{name}_proj" for name in names]
        modules = tracer.split(f"{path}.qkv_proj", x.width, rows) if self._is_fused else modules
        if self._has_output_gate:
            halves = dict.fromkeys(("q", "output_gate"), rows["q"])
            modules[0], _ = tracer.split(modules[0], x.width, halves, turns=query, bias=self._qkv_bias)
        return tracer.linear(x, dict(zip(modules, rows.values(), strict=True)), bias=self._qkv_bias)


def head_norms(
    norm: Normalization,
    path: str,
    size: int,
    names: tuple[str, str] = ("q_norm", "k_norm"),
    *,
    has_keys: bool = True,
) -> HeadNorms:
    def weight(name: str) -> str:
        return norm.tracer.tensor(norm.module(f"{path}.{name}", size) + ".weight", size)

    return HeadNorms(weight(names[0]), weight(names[1]) if has_keys else None, norm.epsilon)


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
