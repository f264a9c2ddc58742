"""LFM2 and LFM2.5, dense or with experts: gated short convolutions, and attention in some layers."""

from collections.abc import Callable

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Block, Normalization
from fleetwing.models.layers.attention import SelfAttention
from fleetwing.models.layers.decoder import decoder, read_layer_types
from fleetwing.models.layers.mlp import MLP
from fleetwing.models.layers.moe import MoE, read_counts
from fleetwing.models.layers.recurrent import read_size, read_taps
from fleetwing.models.layers.short_conv import GatedConvolution
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 128_000,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "conv_L_cache": 3,
    "block_ffn_dim_multiplier": 1.0,
}
MOE_DEFAULTS = DEFAULTS | {"num_experts": 32, "num_experts_per_tok": 4}
_MODULES = ("w1", "w3", "w2")


def lfm2(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(DEFAULTS)
    mlp = MLP(tracer, _adjusted_width(text), "silu", _MODULES)
    return _lfm2_decoder(text, tracer, lambda index: mlp)


def lfm2_moe(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(MOE_DEFAULTS)
    mlp = MLP(tracer, text.count("intermediate_size"), "silu", _MODULES)
    dense = text.index("num_dense_layers", 2)
    moe = MoE(
        tracer,
        *read_counts(text, "num_experts"),
        text.count("moe_intermediate_size"),
        "silu",
        renormalizes=text.flag("norm_topk_prob", True),
        modules=_MODULES,
        sigmoid=True,
        choice_bias="expert_bias" if text.flag("use_expert_bias", True) else None,
        scale=text.number("routed_scaling_factor", 1),
    )
    return _lfm2_decoder(text, tracer, lambda index: mlp if index < dense else moe)


def _lfm2_decoder(config: ModelConfig, tracer: Tracer, feed_forward: Callable[[int], Block]) -> Program:
    for key, reason in ("block_use_swiglu", "its MLPs are gated"), ("use_pos_enc", "its attention has RoPE"):
        if not config.flag(key, True):
            config.refuse(key, reason)
    if "tie_embedding" in config:
        config = config.with_values({"tie_word_embeddings": config.flag("tie_embedding", True)})
    read_size(config, "hidden_size")
    attends, norm = _attention_layers(config), Normalization(tracer, config.number("norm_eps", 1e-5))
    attention = SelfAttention(
        config, tracer, head_norm=norm, norm_names=("q_layernorm", "k_layernorm"), output="out_proj"
    )
    conv = GatedConvolution(tracer, read_taps(config, "conv_L_cache"), config.flag("conv_bias", False))

    def layer(index: int, path: str, x: Value) -> Value:
        h = norm(f"{path}.operator_norm", x)
        x = attention(f"{path}.self_attn", h, x) if attends(index) else conv(f"{path}.conv", h, x)
        return feed_forward(index)(f"{path}.feed_forward", norm(f"{path}.ffn_norm", x), x)

    return decoder(config, tracer, layer, norm, final_norm="embedding_norm")


def _attention_layers(config: ModelConfig) -> Callable[[int], bool]:
    """The first checkpoints list their indices, and later ones the type of every layer."""
    if "layer_types" in config:
        kinds = read_layer_types(config, ("conv", "full_attention"))
        return lambda index: kinds[index] != "conv"
    indices = config.indices("full_attn_idxs", config.count("num_hidden_layers"))
    return lambda index: index in indices or "full_attn_idxs" not in config


def _adjusted_width(config: ModelConfig) -> int:
    """The width of a dense model's MLPs. The config gives that of an ungated one with as many weights."""
    width = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if "block_ffn_dim_multiplier" not in config:
        return width
    multiple = config.count("block_multiple_of", 256)
    return -(-int(config.number("block_ffn_dim_multiplier") * width) // multiple) * multiple
