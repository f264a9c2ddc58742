"""Qwen2 and 2.5, the DeepSeek-R1 distills of them, and Qwen3."""

from dataclasses import replace

from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.decoder import ALONE, Host, Style, decoder, sliding_layers
from fleetwing.sources.config import ModelConfig

DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096}


def qwen2(config: ModelConfig, model: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    return decoder(text, model, _with_windows(Style(qkv_bias=True), text), host)


def qwen3(config: ModelConfig, model: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS | {"head_dim": 128})
    bias = text.flag("attention_bias", False)
    style = Style(qkv_bias=bias, output_bias=bias, head_norms=True)
    return decoder(text, model, _with_windows(style, text), host)


def _with_windows(style: Style, config: ModelConfig) -> Style:
    """Most checkpoints name a window and switch it off."""
    if not (config.flag("use_sliding_window", False) and "sliding_window" in config):
        return style
    full_layers = config.index("max_window_layers", 28)
    slides = sliding_layers(config, lambda layer: layer >= full_layers)
    return replace(style, window=config.count("sliding_window"), slides=slides)
