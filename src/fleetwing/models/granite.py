"""Granite 3 and 4, dense or with experts: Llama's layers with four multipliers, and Mamba-2 in Granite 4."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Block, Normalization
from fleetwing.models.layers.attention import SelfAttention
from fleetwing.models.layers.decoder import decoder, read_layer_types
from fleetwing.models.layers.mamba2 import Mamba2Mixer, read_state_heads, read_step_limits
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.moe import Fused, MoE, read_counts
from fleetwing.models.layers.recurrent import read_taps
from fleetwing.sources.config import ModelConfig

MOE_DEFAULTS = {"num_local_experts": 8, "num_experts_per_tok": 2}
HYBRID_DEFAULTS = MOE_DEFAULTS | {
    "shared_intermediate_size": 1024,
    "mamba_n_heads": 128,
    "mamba_n_groups": 1,
    "mamba_d_state": 256,
    "mamba_d_conv": 4,
}


def granite(config: ModelConfig, tracer: Tracer) -> Program:
    mlp = MLP.from_config(config, tracer, bias=config.flag("mlp_bias", False))
    attention = _attention(config, tracer)
    return _granite_decoder(config, tracer, lambda index: attention, _under("mlp", mlp))


def granitemoe(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(MOE_DEFAULTS)
    feed_forward, attention = _experts(text, tracer), _attention(text, tracer)
    return _granite_decoder(text, tracer, lambda index: attention, feed_forward)


def granitemoehybrid(config: ModelConfig, tracer: Tracer) -> Program:
    """Granite 4. Some of its models have no experts, and some have attention in every layer."""
    text = config.text(HYBRID_DEFAULTS)
    key = "layers_block_type" if "layers_block_type" in text else "layer_types"
    kinds = read_layer_types(text, ("linear_attention", "full_attention"), key)
    turns = text.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope"
    mixers = {"full_attention": _attention(text, tracer, turns=turns)}
    if "linear_attention" in kinds:
        mixers["linear_attention"] = _mamba(text, tracer)
    feed_forward = (_experts if text.index("num_local_experts", 0) else _shared_mlp)(text, tracer)
    return _granite_decoder(text, tracer, lambda index: mixers[kinds[index]], feed_forward)


def _under(module: str, block: Block) -> Block:
    return lambda path, x, residual: block(f"{path}.{module}", x, residual)


def _attention(config: ModelConfig, tracer: Tracer, *, turns: bool = True) -> Block:
    bias, scale = config.flag("attention_bias", False), config.number("attention_multiplier", 1)
    attention = SelfAttention(config, tracer, qkv_bias=bias, output_bias=bias, scale=scale)
    return _under("self_attn", partial(attention, turns=turns))


def _mamba(config: ModelConfig, tracer: Tracer) -> Block:
    inner = config.count("mamba_expand", 2) * config.count("hidden_size")
    if inner % (count := config.count("mamba_n_heads")):
        config.refuse("mamba_n_heads", f"it must divide mamba_expand * hidden_size ({inner})")
    if config.as_dict().get("mamba_d_head", "auto") == "auto":
        config = config.with_values({"mamba_d_head": inner // count})
    heads = read_state_heads(config, "mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head")
    if count * heads.value_size != inner:
        config.refuse(
            "mamba_d_head", f"{count} heads must have mamba_expand * hidden_size ({inner}) channels"
        )
    mixer = Mamba2Mixer(
        tracer,
        heads,
        read_taps(config, "mamba_d_conv"),
        read_activation(config, "silu"),
        config.number("rms_norm_eps", 1e-6),
        read_step_limits(config),
        conv_bias=config.flag("mamba_conv_bias", True),
        bias=config.flag("mamba_proj_bias", False),
    )
    return _under("mamba", mixer)


def _shared_mlp(config: ModelConfig, tracer: Tracer) -> Block:
    inner, activation = config.count("shared_intermediate_size"), read_activation(config, "silu")
    return _under(
        "shared_mlp", MLP(tracer, inner, activation, ("input_linear", "output_linear"), is_fused=True)
    )


def _experts(config: ModelConfig, tracer: Tracer) -> Block:
    counts, activation = read_counts(config, "num_local_experts"), read_activation(config, "silu")
    moe = MoE(tracer, *counts, config.count("intermediate_size"), activation, router="router")
    if "model.layers.0.block_sparse_moe.router.layer.weight" in tracer.checkpoint.tensors:  # as published
        moe = replace(moe, router="router.layer", fused=Fused("input_linear.weight", "output_linear.weight"))
    shared = _shared_mlp(config, tracer) if config.index("shared_intermediate_size", 0) else None

    def feed_forward(path: str, x: Value, residual: Value) -> Value:
        return moe(f"{path}.block_sparse_moe", x, shared(path, x, residual) if shared else residual)

    return feed_forward


def _granite_decoder(
    config: ModelConfig, tracer: Tracer, mixer: Callable[[int], Block], feed_forward: Block
) -> Program:
    """The model multiplies each block's output before it is added. We divide the stream instead, once.

    Only norms read the stream, and with their epsilon divided too they give the same values.
    """
    multiplier = config.number("residual_multiplier", 1)
    norm = Normalization(tracer, config.number("rms_norm_eps", 1e-6) / multiplier**2)

    def layer(index: int, path: str, x: Value) -> Value:
        x = mixer(index)(path, norm(f"{path}.input_layernorm", x), x)
        return feed_forward(path, norm(f"{path}.post_attention_layernorm", x), x)

    final_norm = replace(norm, scale=1 / config.number("logits_scaling", 1))
    embedding_scale = config.number("embedding_multiplier", 1) / multiplier
    program = decoder(config, tracer, layer, final_norm, embedding_scale=embedding_scale)
    return replace(program, stream_scale=multiplier)
