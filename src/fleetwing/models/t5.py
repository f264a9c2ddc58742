"""T5, T5 v1.1 and Flan-T5. A sequence is the source, then the decoder's start token, then the answer.

The encoder runs over the whole source. The source's rows of a step then run a graph of their own in place of
the decoder, which stores each layer's cross-attention keys and values in those rows' ordinary KV slots. So
beams, preemption and the prefix cache need nothing new.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fleetwing.ir.cache_spec import CrossAttentionSpec
from fleetwing.ir.ops import CacheSlots, Heads, MaskKind, Value
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.decoder import tied
from fleetwing.models.layers.mlp import ACTIVATIONS, MLP, read_activation
from fleetwing.models.media import EncoderInput, MediaSpan, SequenceFormat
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


def t5(config: ModelConfig, tracer: Tracer) -> Program:
    config = config.text(DEFAULTS)
    width, vocab_size = config.count("d_model"), config.count("vocab_size")
    encoder = _encoder(config, tracer.branch())

    stack, slots = _Stack(config, tracer, "decoder"), []
    x = stack.embed()
    for index in range(config.count("num_decoder_layers", config.count("num_layers"))):
        tracer.begin_layer(x)
        slots.append(cache := tracer.kv_slots(spec=CrossAttentionSpec))
        x = stack.attention(f"decoder.block.{index}.layer.0", x, "causal", cache)
        x = stack.attention(f"decoder.block.{index}.layer.1", x, "cross", cache)
        x = stack.feed_forward(f"decoder.block.{index}.layer.2", x)

    # Before `transformers` 5, tying meant scaling too. Since then every config says that it is tied.
    is_tied = config.flag("tie_word_embeddings", True)
    scale = width**-0.5 if config.flag("scale_decoder_outputs", is_tied) else 1
    return tracer.finish(
        replace(stack.norm, scale=scale)("decoder.final_layer_norm", x),
        "lm_head",
        vocab_size,
        tied_to=tied(tracer, "lm_head", stack.shared) if is_tied else None,
        spare=_is_spare,
        encoder=encoder,
        before=(_source(tracer.branch(), slots, width, stack.heads),),
    )


class EncoderDecoderFormat(SequenceFormat):
    """The source as one span of media, then the decoder's start token, then the answer."""

    kind = "an encoder-decoder model"

    @property
    def separator(self) -> Sequence[int]:
        return [self._config.index("decoder_start_token_id", self._config.index("pad_token_id", 0))]

    def for_scoring(self, text: list[int]) -> tuple[list[int], list[MediaSpan]]:
        """The first half of the text is the source, and the second the answer."""
        half = len(text) // 2
        source = [*text[2 : half + 1], self._config.index("eos_token_id", 1)]
        return [*source, *self.separator, *text[half + 1 :]], [source_span(source, digest=b"never cached")]


def source_span(source: list[int], digest: bytes) -> MediaSpan:
    """The whole source is one span, since each of its rows depends on all its tokens."""
    load = partial(EncoderInput, token_ids=source)
    return MediaSpan(start=0, length=len(source), modality="text", digest=digest, load=load)


def _encoder(config: ModelConfig, tracer: Tracer) -> Graph:
    stack = _Stack(config, tracer, "encoder")
    x = stack.embed()
    for index in range(config.count("num_layers")):
        x = stack.attention(f"encoder.block.{index}.layer.0", x, "all")
        x = stack.feed_forward(f"encoder.block.{index}.layer.1", x)
    return tracer.graph(stack.norm("encoder.final_layer_norm", x))


def _source(tracer: Tracer, slots: list[CacheSlots], width: int, heads: Heads) -> Graph:
    [encoded] = tracer.inputs(width)
    for index, cache in enumerate(slots):
        tracer.begin_layer(encoded)
        path = f"decoder.block.{index}.layer.1.EncDecAttention"
        keys_and_values = tracer.linear(encoded, {f"{path}.{name}": heads.kv * heads.size for name in "kv"})
        tracer.attention(keys_and_values, heads._replace(query=0), scale=1.0, cache=cache)
    return tracer.graph(name="source")


class _Stack:
    """The blocks of the encoder or of the decoder. Each norms its input, and adds its output to it."""

    def __init__(self, config: ModelConfig, tracer: Tracer, name: str) -> None:
        self._tracer, self._table_shape = tracer, (config.count("vocab_size"), config.count("d_model"))
        self.norm = Normalization(tracer, config.number("layer_norm_epsilon", 1e-6))
        self.heads = Heads(config.count("num_heads"), config.count("num_heads"), config.count("d_kv"))
        heads = ["lm_head"] if config.flag("tie_word_embeddings", True) else []
        self.shared = tracer.saved_as(*_TABLES, *heads)
        self._table = tied(tracer, f"{name}.embed_tokens", self.shared)
        self._bias = _position_bias(config, tracer, name)
        kind = config.choice("feed_forward_proj", _FEED_FORWARDS, "relu")
        activation = read_activation(config, _FEED_FORWARDS[kind], "dense_act_fn")
        ups = ("wi_0", "wi_1") if config.flag("is_gated_act", kind.startswith("gated-")) else ("wi",)
        self._mlp = MLP(tracer, config.count("d_ff"), activation, (*ups, "wo"))

    def embed(self) -> Value:
        return self._tracer.embed(self._table, *self._table_shape)

    def attention(self, path: str, x: Value, mask: MaskKind, cache: CacheSlots | None = None) -> Value:
        tracer, heads, h = self._tracer, self.heads, self.norm(f"{path}.layer_norm", x)
        module, parts, bias = ("EncDec", "q", None) if mask == "cross" else ("Self", "qkv", self._bias)
        h = tracer.linear(h, {f"{path}.{module}Attention.{part}": heads.query * heads.size for part in parts})
        h = tracer.attention(h, heads, scale=1.0, cache=cache, mask=mask, bias=bias)
        return tracer.linear(h, {f"{path}.{module}Attention.o": x.width}, residual=x)

    def feed_forward(self, path: str, x: Value) -> Value:
        return self._mlp(f"{path}.DenseReluDense", self.norm(f"{path}.layer_norm", x), residual=x)


def _position_bias(config: ModelConfig, tracer: Tracer, stack: str) -> str:
    """The first layer's buckets, which all layers share, spelled out for each distance."""
    path, heads = f"{stack}.block.0.layer.0.SelfAttention", config.count("num_heads")
    count = config.count("relative_attention_num_buckets", 32)
    radius = config.count("relative_attention_max_distance", 128)
    if count < 4:
        config.refuse("relative_attention_num_buckets", "it must be at least 4")
    if not count // 2 < radius <= 1 << 16:
        config.refuse("relative_attention_max_distance", f"it must be from {count // 2 + 1} to {1 << 16}")
    return bias_by_distance(tracer, path, heads, count, radius, is_causal=stack != "encoder")


def bias_by_distance(
    tracer: Tracer, path: str, heads: int, count: int, radius: int, *, is_causal: bool
) -> str:
    """An Attention op's bias, from a table of `count` buckets that reach as far as `radius`."""
    stored = tracer.tensor(f"{path}.relative_attention_bias.weight", count, heads)
    offsets = range(-radius, radius + 1)
    if not is_causal:
        buckets = [
            _bucket(abs(offset), count // 2, radius) + (offset > 0) * (count // 2) for offset in offsets
        ]
    else:
        buckets = [_bucket(max(-offset, 0), count, radius) for offset in offsets]
    return tracer.derive(f"{path}.bias_by_distance", (heads, len(buckets)), [stored], lambda b: b[buckets].T)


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
    module = tensor.removesuffix(".weight")
    return module in (*_TABLES, "lm_head") or module.endswith("EncDecAttention.relative_attention_bias")
