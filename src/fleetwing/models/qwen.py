"""Qwen2 and 2.5, the DeepSeek-R1 distills of them, and Qwen3."""

from collections.abc import Callable

from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention, sliding_layers
from fleetwing.models.layers.decoder import ALONE, Host
from fleetwing.models.layers.mlp import MLP
from fleetwing.models.llama import llama_decoder
from fleetwing.sources.config import ModelConfig

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def qwen2(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    attention = SelfAttention(text, tracer, qkv_bias=True, axes=host.axes)
    return llama_decoder(text, tracer, attention, MLP.from_config(text, tracer), host, _windows(text))


def qwen3(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS | {"head_dim": 128})
    bias, norm = text.flag("attention_bias", False), Normalization.from_config(text, tracer)
    attention = SelfAttention(text, tracer, qkv_bias=bias, output_bias=bias, head_norm=norm, axes=host.axes)
    return llama_decoder(text, tracer, attention, MLP.from_config(text, tracer), host, _windows(text))


def _windows(config: ModelConfig) -> Callable[[int], int | None]:
    """Each layer's window. Most checkpoints name one and switch it off."""
    if not (config.flag("use_sliding_window", False) and "sliding_window" in config):
        return lambda index: None
    full_layers, window = config.index("max_window_layers", 28), config.count("sliding_window")
    slides = sliding_layers(config, lambda index: index >= full_layers)
    return lambda index: window if slides(index) else None
