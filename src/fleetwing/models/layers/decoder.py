"""The decoder that Llama and its relatives share. A family says how it differs, and a host where it lies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fleetwing.ir.ops import Activation, Heads, Value
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.rope import ThreeAxes, read_rope, rope_axes, trained_context
from fleetwing.sources.config import ModelConfig

# By the names in config.json.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
}


@dataclass(frozen=True, kw_only=True)
class Style:
    """How a family's layers differ from the plainest Llama's."""

    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # q_norm and k_norm
    output_norms: bool = False  # Attention and the MLP are each normed again before they are added.
    norm_offset: float = 0.0  # added to every norm's stored weights
    activation: Activation | None = None  # by default, that of hidden_act
    embedding_scale: float = 1.0
    score_scale: float | None = None  # by default, one over the root of a head's size
    window: int | None = None
    slides: Callable[[int], bool] = lambda layer: True  # whether a layer has the window
    ropes: tuple[ModelConfig, ModelConfig] | None = (
        None  # for full layers and for sliding ones, if they differ
    )


@dataclass(frozen=True, kw_only=True)
class Host:
    """What a larger model, such as one with a vision tower, puts around its text model."""

    prefix: str = "model"
    head: str = "lm_head"
    encoder: Graph | None = None  # The first part of its output replaces the embeddings of its tokens.
    added_layers: int = 0  # Its further parts are added after each of this many first layers.
    axes: ThreeAxes | None = None
    spare: Callable[[str], bool] = lambda tensor: False


ALONE = Host()


class Block:
    """Attention and a gated MLP, each added to the residual stream."""

    def __init__(
        self, config: ModelConfig, model: Tracer, style: Style, axes: ThreeAxes | None = None
    ) -> None:
        self._model, self._style = model, style
        self._epsilon = config.number("rms_norm_eps", 1e-6)
        self._heads = heads = attention_heads(config)
        self._ropes = [read_rope(config, heads.size, settings) for settings in style.ropes or (None, None)]
        self._axes = rope_axes(config, heads.size, axes) if axes else ()
        self._inner = config.count("intermediate_size")
        self._activation = style.activation or ACTIVATIONS[config.choice("hidden_act", ACTIVATIONS, "silu")]
        # A window that holds the whole context never moves, and the cache has less to do without it.
        self._window = style.window if style.window and style.window < trained_context(config) else None

    def __call__(self, layer: str, x: Value, normed: Value, *, slides: bool = False) -> Value:
        style, mlp = self._style, f"{layer}.mlp"
        after_attention = f"{layer}.post_attention_layernorm"
        h = self._attention(f"{layer}.self_attn", normed, slides)
        x = self._add(x, h, f"{layer}.self_attn.o_proj", style.output_bias, after_attention)

        h = self.norm(x, f"{layer}.pre_feedforward_layernorm" if style.output_norms else after_attention)
        h = self._model.gated_linear(
            h,
            f"{mlp}.gate_proj",
            f"{mlp}.up_proj",
            self._inner,
            bias=style.mlp_bias,
            activation=self._activation,
        )
        return self._add(x, h, f"{mlp}.down_proj", style.mlp_bias, f"{layer}.post_feedforward_layernorm")

    def norm(self, x: Value, layer: str, residual: Value | None = None) -> Value:
        return self._model.norm(x, self._offset(layer, x.width), self._epsilon, residual=residual)

    def _attention(self, layer: str, x: Value, slides: bool) -> Value:
        model, heads, style, rope = self._model, self._heads, self._style, self._ropes[slides]
        counts = {"q": heads.query, "k": heads.kv, "v": heads.kv}
        widths = {f"{layer}.{name}_proj": count * heads.size for name, count in counts.items()}
        qkv, norms = model.linear(x, widths, bias=style.qkv_bias), None
        if style.head_norms:
            query, key = (self._offset(f"{layer}.{name}_norm", heads.size) for name in "qk")
            norms = model.head_norms(query, key, heads.size, self._epsilon)
        return model.attention(
            qkv,
            heads,
            rope.frequencies,
            scale=rope.gain * (style.score_scale or heads.size**-0.5),
            window=self._window if slides else None,
            axes=self._axes,
            norms=norms,
        )

    def _add(self, x: Value, h: Value, projection: str, bias: bool, output_norm: str) -> Value:
        if self._style.output_norms:
            return self.norm(self._model.linear(h, {projection: x.width}, bias=bias), output_norm, residual=x)
        return self._model.linear(h, {projection: x.width}, bias=bias, residual=x)

    def _offset(self, norm: str, width: int) -> str:
        offset = self._style.norm_offset
        return adjusted_norm(self._model, norm, width, offset=offset) if offset else norm


def decoder(config: ModelConfig, model: Tracer, style: Style, host: Host = ALONE) -> Program:
    """`config` is the text model's own, from `ModelConfig.text`."""
    if not config.flag("is_causal", True):
        config.refuse("is_causal", "that is an embedding model, which writes no text")
    width, vocab_size = config.count("hidden_size"), config.count("vocab_size")
    block, table = Block(config, model, style, host.axes), f"{host.prefix}.embed_tokens"
    if is_tied := _is_tied(config):
        table = model.first_saved(table, host.head)
    x = model.embed(table, vocab_size, width, scale=style.embedding_scale)
    if host.encoder:
        x = model.overlay(x)
    for index in range(config.count("num_hidden_layers")):
        layer = f"{host.prefix}.layers.{index}"
        x = block(layer, x, block.norm(x, f"{layer}.input_layernorm"), slides=style.slides(index))
        if index < host.added_layers:
            x = model.overlay(x, start=(index + 1) * width, adds=True)

    def spare(tensor: str) -> bool:
        """Some tools save a tied head a second time, and old ones saved the rotary table."""
        return tensor == f"{host.head}.weight" or tensor.endswith("rotary_emb.inv_freq") or host.spare(tensor)

    x = block.norm(x, f"{host.prefix}.norm")
    tied_to = table if is_tied else None
    return model.finish(x, host.head, vocab_size, tied_to=tied_to, spare=spare, encoder=host.encoder)


def attention_heads(config: ModelConfig) -> Heads:
    query = config.count("num_attention_heads")
    kv = config.count("num_key_value_heads", query)
    size = config.count("head_dim", config.count("hidden_size") // query)
    if query % kv:
        config.refuse("num_key_value_heads", f"it must divide num_attention_heads ({query})")
    if size % 2:
        config.refuse("head_dim" if "head_dim" in config else "hidden_size", "heads must have an even size")
    return Heads(query, kv, size)


def sliding_layers(config: ModelConfig, otherwise: Callable[[int], bool]) -> Callable[[int], bool]:
    """Newer configs list each layer's kind. Older ones leave it to a rule of the family."""
    if "layer_types" not in config:
        return otherwise
    kinds: Sequence[str] = config.names("layer_types")
    layers = config.count("num_hidden_layers")
    if len(kinds) != layers or not set(kinds) <= {"full_attention", "sliding_attention"}:
        config.refuse("layer_types", f"it must say full_attention or sliding_attention for {layers} layers")
    return lambda layer: kinds[layer] == "sliding_attention"


def adjusted_norm(model: Tracer, norm: str, width: int, *, offset: float = 0, scale: float = 1) -> str:
    """The name of a norm whose weights are those stored, plus `offset`, times `scale`."""
    checkpoint, stored = model.checkpoint, model.tensor(f"{norm}.weight", width)
    checkpoint.derive(
        f"{norm}.adjusted.weight",
        (width,),
        [stored],
        lambda rows: (checkpoint.read(stored, rows) + offset) * scale,
    )
    return f"{norm}.adjusted"


def _is_tied(config: ModelConfig) -> bool:
    """A nested config may contradict the one around it. Then the weights decide."""
    key = "tie_word_embeddings"
    claims = {scope.flag(key, False) for scope in (config, config.outer) if scope and key in scope}
    return True in claims
