"""Granite 3, dense or with experts: Llama's layers, with four multipliers."""

from collections.abc import Callable
from dataclasses import replace

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention
from fleetwing.models.layers.decoder import decoder
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.moe import Fused, MoE, read_counts
from fleetwing.sources.config import ModelConfig

MOE_DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2}


def granite(config: ModelConfig, tracer: Tracer) -> Program:
    mlp = MLP.from_config(config, tracer, bias=config.flag("mlp_bias", False))
    return _granite_decoder(config, tracer, lambda path, x, residual: mlp(f"{path}.mlp", x, residual))


def granitemoe(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(MOE_DEFAULTS)
    counts, activation = read_counts(text, "num_local_experts"), read_activation(text, "silu")
    moe = MoE(tracer, *counts, text.count("intermediate_size"), activation, router="router")
    if "model.layers.0.block_sparse_moe.router.layer.weight" in tracer.checkpoint.tensors:  # as published
        moe = replace(moe, router="router.layer", fused=Fused("input_linear.weight", "output_linear.weight"))
    inner = text.index("shared_intermediate_size", 0)
    shared = MLP(tracer, inner, activation, ("input_linear", "output_linear"), is_fused=True)

    def feed_forward(path: str, x: Value, residual: Value) -> Value:
        residual = shared(f"{path}.shared_mlp", x, residual) if inner else residual
        return moe(f"{path}.block_sparse_moe", x, residual)

    return _granite_decoder(text, tracer, feed_forward)


def _granite_decoder(
    config: ModelConfig, tracer: Tracer, feed_forward: Callable[[str, Value, Value], Value]
) -> Program:
    """The model multiplies each block's output before it is added. We divide the stream instead, once.

    Only norms read the stream, and with their epsilon divided too they give the same values.
    """
    multiplier, bias = config.number("residual_multiplier", 1), config.flag("attention_bias", False)
    norm = Normalization(tracer, config.number("rms_norm_eps", 1e-6) / multiplier**2)
    scale = config.number("attention_multiplier", 1)
    attention = SelfAttention(config, tracer, qkv_bias=bias, output_bias=bias, scale=scale)

    def layer(index: int, path: str, x: Value) -> Value:
        x = attention(f"{path}.self_attn", norm(f"{path}.input_layernorm", x), x)
        return feed_forward(path, norm(f"{path}.post_attention_layernorm", x), x)

    final_norm = replace(norm, scale=1 / config.number("logits_scaling", 1))
    embedding_scale = config.number("embedding_multiplier", 1) / multiplier
    program = decoder(config, tracer, layer, final_norm, embedding_scale=embedding_scale)
    return replace(program, stream_scale=multiplier)
