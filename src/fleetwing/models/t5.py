"""T5, T5 v1.1 and Flan-T5. A sequence is the source, then the decoder's start token, then the answer."""

import math

import numpy as np

from fleetwing.ir.ops import Heads, MaskKind, Value
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.decoder import ACTIVATIONS, adjusted_norm
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    # Relative positions set no limit, and no checkpoint states one. This is for source and answer together.
    "max_position_embeddings": 4096,
    "num_layers": 6,
    "num_heads": 8,
    "d_kv": 64,
    "d_model": 512,
    "d_ff": 2048,
    "vocab_size": 32128,
}
_TABLES = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
_FEED_FORWARDS = {name: name for name in ACTIVATIONS} | {f"gated-{name}": name for name in ACTIVATIONS}
_FEED_FORWARDS["gated-gelu"] = "gelu_new"  # what the name has always meant


def t5(config: ModelConfig, model: Tracer) -> Program:
    config = config.text(DEFAULTS)
    width, vocab_size = config.count("d_model"), config.count("vocab_size")
    layers = range(config.count("num_decoder_layers", config.count("num_layers")))
    encoder = _encoder(config, model.branch())

    stack = _Stack(config, model, "decoder")
    x = stack.embed()
    for index in layers:
        x = stack.self_attention(f"decoder.block.{index}.layer.0", x, "causal")
        x = stack.cross_attention(f"decoder.block.{index}.layer.1", x)
        x = stack.feed_forward(f"decoder.block.{index}.layer.2", x)

    # Before `transformers` 5, tying meant scaling too. Since then every config says that it is tied.
    tied, norm = config.flag("tie_word_embeddings", True), "decoder.final_layer_norm"
    if config.flag("scale_decoder_outputs", tied):
        norm = adjusted_norm(model, norm, width, scale=width**-0.5)
    return model.finish(
        model.norm(x, norm, stack.epsilon),
        "lm_head",
        vocab_size,
        tied_to=stack.shared if tied else None,
        spare=_is_spare,
        encoder=encoder,
        source=_source(model.branch(), layers, width, stack.heads),
    )


def decoder_start_token(config: ModelConfig) -> int:
    """T5 starts its answers with the padding token."""
    return config.index("decoder_start_token_id", config.index("pad_token_id", 0))


def _encoder(config: ModelConfig, model: Tracer) -> Graph:
    stack = _Stack(config, model, "encoder")
    x = stack.embed()
    for index in range(config.count("num_layers")):
        x = stack.self_attention(f"encoder.block.{index}.layer.0", x, "all")
        x = stack.feed_forward(f"encoder.block.{index}.layer.1", x)
    return model.graph(model.norm(x, "encoder.final_layer_norm", stack.epsilon))


def _source(model: Tracer, layers: range, width: int, heads: Heads) -> Graph:
    [encoded] = model.inputs(width)
    for index in layers:
        layer = f"decoder.block.{index}.layer.1.EncDecAttention"
        keys_and_values = model.linear(encoded, {f"{layer}.{name}": heads.kv * heads.size for name in "kv"})
        model.attention(keys_and_values, heads._replace(query=0), scale=1.0)
    return model.graph()


class _Stack:
    """The sublayers of the encoder or of the decoder. Each norms its input, and adds its output to it."""

    def __init__(self, config: ModelConfig, model: Tracer, name: str) -> None:
        self._config, self._model = config, model
        self.epsilon = config.number("layer_norm_epsilon", 1e-6)
        self.heads = Heads(config.count("num_heads"), config.count("num_heads"), config.count("d_kv"))
        heads = ["lm_head"] if config.flag("tie_word_embeddings", True) else []
        self.shared = model.first_saved(*_TABLES, *heads)
        self._table = model.tied(f"{name}.embed_tokens", self.shared)
        self._bias = _position_bias(config, model, name)

    def embed(self) -> Value:
        return self._model.embed(self._table, self._config.count("vocab_size"), self._config.count("d_model"))

    def self_attention(self, layer: str, x: Value, mask: MaskKind) -> Value:
        return self._attention(f"{layer}.SelfAttention", x, self._norm(layer, x), "qkv", mask, self._bias)

    def cross_attention(self, layer: str, x: Value) -> Value:
        return self._attention(f"{layer}.EncDecAttention", x, self._norm(layer, x), "q", "source", None)

    def feed_forward(self, layer: str, x: Value) -> Value:
        model, mlp, inner = self._model, f"{layer}.DenseReluDense", self._config.count("d_ff")
        kind = self._config.choice("feed_forward_proj", _FEED_FORWARDS, "relu")
        activation = ACTIVATIONS[self._config.choice("dense_act_fn", ACTIVATIONS, _FEED_FORWARDS[kind])]
        h = self._norm(layer, x)
        if self._config.flag("is_gated_act", kind.startswith("gated-")):
            h = model.gated_linear(h, f"{mlp}.wi_0", f"{mlp}.wi_1", inner, activation=activation)
        else:
            h = model.linear(h, {f"{mlp}.wi": inner}, activation=activation)
        return model.linear(h, {f"{mlp}.wo": x.width}, residual=x)

    def _norm(self, layer: str, x: Value) -> Value:
        return self._model.norm(x, f"{layer}.layer_norm", self.epsilon)

    def _attention(
        self, layer: str, x: Value, h: Value, parts: str, mask: MaskKind, bias: str | None
    ) -> Value:
        model, heads = self._model, self.heads
        h = model.linear(h, {f"{layer}.{part}": heads.query * heads.size for part in parts})
        h = model.attention(h, heads, scale=1.0, mask=mask, bias=bias)
        return model.linear(h, {f"{layer}.o": x.width}, residual=x)


def _position_bias(config: ModelConfig, model: Tracer, stack: str) -> str:
    """The first layer's buckets, which all layers share, spelled out for each distance."""
    layer, heads = f"{stack}.block.0.layer.0.SelfAttention", config.count("num_heads")
    count = config.count("relative_attention_num_buckets", 32)
    radius = config.count("relative_attention_max_distance", 128)
    if count < 4:
        config.refuse("relative_attention_num_buckets", "it must be at least 4")
    if not count // 2 < radius <= 1 << 16:
        config.refuse("relative_attention_max_distance", f"it must be from {count // 2 + 1} to {1 << 16}")
    stored, offsets = (
        model.tensor(f"{layer}.relative_attention_bias.weight", count, heads),
        range(-radius, radius + 1),
    )
    if stack == "encoder":
        buckets = [
            _bucket(abs(offset), count // 2, radius) + (offset > 0) * (count // 2) for offset in offsets
        ]
    else:
        buckets = [_bucket(max(-offset, 0), count, radius) for offset in offsets]
    checkpoint, shape = model.checkpoint, (heads, len(buckets))
    name = checkpoint.derive(
        f"{layer}.bias_by_distance",
        shape,
        [stored],
        lambda rows: checkpoint.read(stored)[buckets].T[rows].copy(),
    )
    return model.tensor(name, *shape)


def _bucket(distance: int, count: int, radius: int) -> int:
    """Half of the buckets hold one distance each. The others widen geometrically up to `radius`."""
    exact = count // 2
    if distance < exact:
        return distance
    # In single precision, as in training: some distances lie right on the edge of a bucket.
    share = np.float32(math.log(np.float32(distance / exact))) / np.float32(math.log(radius / exact))
    return min(exact + int(share * np.float32(count - exact)), count - 1)


def _is_spare(tensor: str) -> bool:
    """Copies of the embedding, and a bias that the first T5 checkpoints hold but never used."""
    layer = tensor.removesuffix(".weight")
    return layer in (*_TABLES, "lm_head") or layer.endswith("EncDecAttention.relative_attention_bias")
