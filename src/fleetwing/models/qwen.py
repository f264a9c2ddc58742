"""Qwen2 and 2.5, the DeepSeek-R1 distills of them, and Qwen3, dense or with experts."""

from collections.abc import Callable

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention, sliding_layers
from fleetwing.models.layers.decoder import ALONE, Host
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.moe import MoE, read_counts
from fleetwing.models.llama import llama_decoder
from fleetwing.sources.config import ModelConfig

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def qwen2(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    attention = SelfAttention(text, tracer, qkv_bias=True, axes=host.axes)
    return llama_decoder(text, tracer, attention, MLP.from_config(text, tracer), host, _windows(text))


def qwen3(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS | {"head_dim": 128})
    attention = _normed_attention(text, tracer, host)
    return llama_decoder(text, tracer, attention, MLP.from_config(text, tracer), host, _windows(text))


def qwen3_moe(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8})
    counts = read_counts(text, "num_local_experts" if "num_local_experts" in text else "num_experts")
    inner, renormalizes = text.count("moe_intermediate_size", 768), text.flag("norm_topk_prob", False)
    moe = MoE(tracer, *counts, inner, read_activation(text, "silu"), renormalizes)
    dense, period = text.indices("mlp_only_layers", 1 << 16), text.count("decoder_sparse_step", 1)

    def feed_forward(index: int, path: str, x: Value, residual: Value) -> Value:
        block = MLP.from_config(text, tracer) if index in dense or (index + 1) % period else moe
        return block(f"{path}.mlp", x, residual)

    slides = text.flag("use_sliding_window", False) and "sliding_window" in text
    window = text.count("sliding_window") if slides else None  # in every layer
    attention = _normed_attention(text, tracer, host)
    return llama_decoder(text, tracer, attention, feed_forward, host, lambda index: window)


def _normed_attention(config: ModelConfig, tracer: Tracer, host: Host) -> SelfAttention:
    bias, norm = config.flag("attention_bias", False), Normalization.from_config(config, tracer)
    return SelfAttention(config, tracer, qkv_bias=bias, output_bias=bias, head_norm=norm, axes=host.axes)


def _windows(config: ModelConfig) -> Callable[[int], int | None]:
    """Each layer's window. Most checkpoints name one and switch it off."""
    if not (config.flag("use_sliding_window", False) and "sliding_window" in config):
        return lambda index: None
    full_layers, window = config.index("max_window_layers", 28), config.count("sliding_window")
    slides = sliding_layers(config, lambda index: index >= full_layers)
    return lambda index: window if slides(index) else None
