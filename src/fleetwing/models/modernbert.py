"""ModernBERT: an encoder with rotary positions, most of whose layers see only nearby tokens."""

from dataclasses import replace

from fleetwing.ir.pooling import LayerNorm
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.attention import sliding_layers
from fleetwing.models.layers.encoder import (
    Classifier,
    LayerNormalization,
    attend_all,
    base_prefix,
    equal_heads,
    finish_encoder,
)
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.pooling import dense
from fleetwing.models.layers.rope import read_rope
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.pooling import DenseModule

DEFAULTS = {"max_position_embeddings": 8192}


def modernbert(config: ModelConfig, tracer: Tracer) -> Program:
    config, prefix = config.with_defaults(DEFAULTS), base_prefix(tracer, "model")
    if config.flag("causal_mask", False):
        config.refuse("causal_mask", "this family runs only as an encoder")
    width, bias = config.count("hidden_size"), config.flag("attention_bias", False)
    heads = equal_heads(config, width)
    norm = LayerNormalization(tracer, config.number("norm_eps", 1e-5), config.flag("norm_bias", False))
    inner, activation = (
        config.count("intermediate_size"),
        read_activation(config, "gelu", "hidden_activation"),
    )
    mlp = MLP(tracer, inner, activation, ("Wi", "Wo"), config.flag("mlp_bias", False), is_fused=True)
    period = config.count("global_attn_every_n_layers", 3)
    slides = sliding_layers(config, lambda index: index % period != 0)
    full, local = (read_rope(config, heads.size, rope, context=tracer.context) for rope in _ropes(config))

    x = tracer.embed(f"{prefix}embeddings.tok_embeddings", config.count("vocab_size"), width)
    x = norm(f"{prefix}embeddings.norm", x)
    for index in range(config.count("num_hidden_layers")):
        tracer.begin_layer(x)
        path, (frequencies, gain) = f"{prefix}layers.{index}", local if slides(index) else full
        radius = config.count("local_attention", 128) // 2 if slides(index) else None
        h = norm(f"{path}.attn_norm", x) if index else x
        qkv = tracer.linear(h, {f"{path}.attn.Wqkv": 3 * width}, bias=bias)
        scale = gain * heads.size**-0.5
        h = attend_all(tracer, qkv, heads, frequencies=frequencies, scale=scale, radius=radius)
        x = tracer.linear(h, {f"{path}.attn.Wo": width}, bias=bias, residual=x)
        x = mlp(f"{path}.mlp", norm(f"{path}.mlp_norm", x), residual=x)

    def classifier() -> Classifier:
        is_mean = config.choice("classifier_pooling", ("cls", "mean"), "cls") == "mean"
        first = dense(tracer, DenseModule("head.dense", width, config.flag("classifier_bias", False)), width)
        return "mean" if is_mean else "cls", [
            replace(first, activation=read_activation(config, "gelu", "classifier_activation")),
            LayerNorm(*norm.tensors("head.norm", width), norm.epsilon),
            dense(tracer, DenseModule("classifier", 1, has_bias=True), width),
        ]

    return finish_encoder(tracer, norm(f"{prefix}final_norm", x), prefix, classifier)


def _ropes(config: ModelConfig) -> list[ModelConfig]:
    """The settings of the full layers and of the local ones. The older rope_scaling is for both."""
    scaling = config.section("rope_scaling").as_dict()
    full = config.number("global_rope_theta", 160_000.0)
    # In `transformers` 4, a null leaves the local layers with the others' base.
    local = config.with_defaults({"local_rope_theta": 10_000.0}).number("local_rope_theta", full)
    return [
        config.section("rope_parameters")
        .section(kind)
        .with_values(scaling)
        .with_defaults({"rope_theta": theta})
        for kind, theta in (("full_attention", full), ("sliding_attention", local))
    ]
