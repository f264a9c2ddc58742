"""Gemma 4, dense or with experts: alone, or as the text model of a checkpoint with towers.

Its layers are Gemma 3's, with wider heads where they see the whole context. In the small models each layer
also has an input of its own for every token, and the later layers attend to an earlier one's keys and values.
"""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from fleetwing.ir.ops import Activation, Embed, Gate, Slice, Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention, sliding_layers
from fleetwing.models.layers.decoder import ALONE, Host, decoder
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.moe import MoE, read_counts
from fleetwing.models.vision.gemma4 import gemma4_encoder, gemma4_unified_encoder
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 512,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
UNIFIED_DEFAULTS = DEFAULTS | {
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
_VISION, _AUDIO = ("vision_tower.", "embed_vision."), ("audio_tower.", "embed_audio.")
_HEAD_KEYS = ("head_dim", "num_key_value_heads")
_KV_TENSOR = re.compile(r"\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.\w+")


def gemma4_text(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    count, window = text.count("num_hidden_layers"), text.count("sliding_window")
    listed = sliding_layers(text, lambda index: (index + 1) % 6 != 0)
    slides = [index < count - 1 and listed(index) for index in range(count)]  # The last never does.
    first_shared = count - text.index("num_kv_shared_layers", 0)
    if set(slides[: max(first_shared, 0)]) != set(slides):
        text.refuse("num_kv_shared_layers", "an earlier layer of each type must have keys and values")
    norm = Normalization.from_config(text, tracer)
    activation = read_activation(text, "gelu_pytorch_tanh", "hidden_activation")
    attentions = {kind: _attention(text, norm, host, slides, kind) for kind in set(slides)}
    mlp = MLP.from_config(text, tracer, activation)
    shared_mlp = replace(mlp, inner=2 * mlp.inner) if text.flag("use_double_wide_mlp", False) else mlp
    experts = _experts(text, norm, activation) if text.flag("enable_moe_block", False) else None
    own_inputs = _PerLayerInputs(text, norm, activation, host)

    def layer(index: int, path: str, x: Value) -> Value:
        if index == 0:
            own_inputs.look_up(x)
        is_shared, own_window = index >= first_shared, window if slides[index] else None
        h = norm(f"{path}.input_layernorm", x)
        h = attentions[slides[index]](f"{path}.self_attn", h, window=own_window, shares_kv=is_shared)
        x = norm(f"{path}.post_attention_layernorm", h, residual=x)
        h = (shared_mlp if is_shared else mlp)(f"{path}.mlp", norm(f"{path}.pre_feedforward_layernorm", x))
        if experts:
            h = experts(path, x, norm(f"{path}.post_feedforward_layernorm_1", h))
        x = norm(f"{path}.post_feedforward_layernorm", h, residual=x)
        return _scaled(tracer, f"{path}.layer_scalar", own_inputs.add(index, path, x))

    def spare(tensor: str) -> bool:
        """The published files have weights for the keys and values of layers that compute none."""
        match = _KV_TENSOR.fullmatch(tensor.removeprefix(host.prefix))
        return host.spare(tensor) or bool(match and first_shared <= int(match[1]) < count)

    scale, soft_cap = text.count("hidden_size") ** 0.5, text.amount("final_logit_softcapping")
    lenient = replace(host, spare=spare)
    return decoder(text, tracer, layer, norm, lenient, embedding_scale=scale, soft_cap=soft_cap)


def gemma4(config: ModelConfig, tracer: Tracer) -> Program:
    encoder = gemma4_encoder(config, tracer.branch(), config.text(DEFAULTS).count("hidden_size"))
    return gemma4_text(config, tracer, replace(Host.with_unread(tracer, _AUDIO), encoder=encoder))


def gemma4_without_tower(config: ModelConfig, tracer: Tracer) -> Program:
    return gemma4_text(config, tracer, Host.with_unread(tracer, (*_VISION, *_AUDIO)))


def gemma4_unified_text(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    return gemma4_text(config.text(UNIFIED_DEFAULTS), tracer, host)


def gemma4_unified(config: ModelConfig, tracer: Tracer) -> Program:
    """The model whose layers read an image's pixels after no more than an embedding."""
    encoder = gemma4_unified_encoder(config, tracer.branch(), config.text(DEFAULTS).count("hidden_size"))
    return gemma4_unified_text(config, tracer, replace(Host.with_unread(tracer, _AUDIO), encoder=encoder))


def gemma4_unified_without_tower(config: ModelConfig, tracer: Tracer) -> Program:
    return gemma4_unified_text(
        config, tracer, Host.with_unread(tracer, (*_VISION, *_AUDIO, "vision_embedder."))
    )


def _attention(
    config: ModelConfig, norm: Normalization, host: Host, slides: list[bool], is_sliding: bool
) -> SelfAttention:
    """The mixer of the sliding layers, or of the full ones."""
    key, bias = "use_bidirectional_attention", config.flag("attention_bias", False)
    if key in config and config.choice(key, ["vision", "all"]) == "all":
        config.refuse(key, "in this family, text tokens attend only to earlier ones")
    kind = "sliding_attention" if is_sliding else "full_attention"
    if kind not in config.section("rope_parameters"):
        config.refuse("rope_parameters", f"it must have a section for {kind}")
    keys_are_values = config.flag("attention_k_eq_v", False) and not is_sliding
    if "per_layer_config" in config:
        sizes = _listed_heads(config, [index for index, kind in enumerate(slides) if kind == is_sliding])
    else:
        sizes = {} if is_sliding else {"head_dim": config.count("global_head_dim", 512)}
        if keys_are_values and "num_global_key_value_heads" in config:
            sizes["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return SelfAttention(
        config.with_values(sizes),
        norm.tracer,
        qkv_bias=bias,
        output_bias=bias,
        head_norm=norm,
        norms_values=True,
        keys_are_values=keys_are_values,
        scale=1.0,
        rope=config.section("rope_parameters").section(kind),
        looks_ahead=is_sliding and key in config and host.encoder is not None,
    )


def _listed_heads(config: ModelConfig, layers: list[int]) -> dict[str, int]:
    """Newer configs have no global_head_dim, and list the layers that differ by their numbers."""
    listed = config.section("per_layer_config")
    by_number = {int(name): listed.section(name) for name in listed.as_dict() if name.isdecimal()}
    if len(by_number) < len(listed.as_dict()):
        config.refuse("per_layer_config", "its keys must be the numbers of layers")
    found = []
    for own in (by_number.get(index, ModelConfig({})) for index in layers):
        for key in sorted(own.as_dict().keys() - set(_HEAD_KEYS)):
            own.refuse(key, f"layers may differ only in {' and '.join(_HEAD_KEYS)}")
        found.append({key: own.count(key, config.count(key)) for key in _HEAD_KEYS})
    if any(sizes != found[0] for sizes in found):
        config.refuse("per_layer_config", "the layers of one type must have the same heads")
    return found[0]


def _experts(
    config: ModelConfig, norm: Normalization, activation: Activation
) -> Callable[[str, Value, Value], Value]:
    """The block beside the MLP, whose output it is added to. It and its router each norm the stream."""
    tracer, counts = norm.tracer, read_counts(config, "num_experts", "top_k_experts")
    older = "expert_intermediate_size"
    moe = MoE(
        tracer, *counts, config.count(older if older in config else "moe_intermediate_size"), activation
    )

    def block(path: str, x: Value, residual: Value) -> Value:
        router, width = f"{path}.router", x.width
        scale = tracer.tensor(f"{router}.scale", width)
        tracer.derive(f"{router}.norm.weight", (width,), [scale], lambda values: values * width**-0.5)
        scores = tracer.linear(norm(f"{router}.norm", x), {f"{router}.proj": moe.count})
        gains = tracer.tensor(f"{router}.per_expert_scale", moe.count)
        h = moe.experts(path, norm(f"{path}.pre_feedforward_layernorm_2", x), scores, gains=gains)
        return norm(f"{path}.post_feedforward_layernorm_2", h, residual)

    return block


def _scaled(tracer: Tracer, scalar: str, x: Value) -> Value:
    width = x.width
    tracer.derive(f"{scalar}.row.weight", (width,), [tracer.tensor(scalar, 1)], lambda s: np.repeat(s, width))
    return tracer.norm(x, f"{scalar}.row", 0, kind="scale")


class _PerLayerInputs:
    """Each layer's own input: its columns of a second embedding, and of a projection of the first."""

    def __init__(self, config: ModelConfig, norm: Normalization, activation: Activation, host: Host) -> None:
        self._config, self._norm, self._activation, self._host = config, norm, activation, host
        self._width = config.index("hidden_size_per_layer_input", 0)

    def look_up(self, embedded: Value) -> None:
        """Traces the two for all layers at once."""
        if not self._width:
            return
        config, tracer, prefix = self._config, self._norm.tracer, self._host.prefix
        rows, width = config.count("vocab_size_per_layer_input", 262144), self._width
        if rows < config.count("vocab_size"):
            config.refuse("vocab_size_per_layer_input", "every token needs a row")
        width *= config.count("num_hidden_layers")
        table = tracer.tensor(f"{prefix}.embed_tokens_per_layer.weight", rows, width)
        if self._host.encoder and config.outer:  # An image's tokens are looked up as padding.
            image, pad = config.outer.index("image_token_id", 258880), config.index("pad_token_id", 0)
            if max(image, pad) >= rows:
                config.refuse("vocab_size_per_layer_input", "image_token_id and pad_token_id need a row")
            table = tracer.checkpoint.add_with_row(f"{table}.for_images", table, image, pad)
            tracer.tensor(table, rows, width)
        self._embedded = tracer.add(Embed(tracer.value(width), table, (self._width / 2) ** 0.5))
        self._projected = tracer.linear(embedded, {f"{prefix}.per_layer_model_projection": width})

    def add(self, index: int, path: str, x: Value) -> Value:
        """The stream, with a layer's input gated by it and added."""
        if not self._width:
            return x
        norm, tracer, width = self._norm, self._norm.tracer, self._width
        projected, embedded = (
            tracer.add(Slice(tracer.value(width), whole, index * width))
            for whole in (self._projected, self._embedded)
        )
        # The model divides the projection by the root of the stream's width, and the sum by that of 2.
        own_norm = replace(norm, epsilon=norm.epsilon * x.width, scale=0.5**0.5)
        own = own_norm(f"{self._host.prefix}.per_layer_projection_norm", projected, residual=embedded)
        gate = tracer.linear(x, {f"{path}.per_layer_input_gate": width})
        h = tracer.add(Gate(tracer.value(width), own, gate, self._activation))
        h = tracer.linear(h, {f"{path}.per_layer_projection": x.width})
        return norm(f"{path}.post_per_layer_input_norm", h, residual=x)
