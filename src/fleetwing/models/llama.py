"""Llama 2 and 3, SmolLM2, and every other checkpoint saved as LlamaForCausalLM."""

from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.decoder import ALONE, Host, Style, decoder, sliding_layers
from fleetwing.sources.config import ModelConfig


def llama(config: ModelConfig, model: Tracer, host: Host = ALONE) -> Program:
    text = config.text()
    return decoder(text, model, llama_style(text), host)


def llama_style(config: ModelConfig) -> Style:
    bias = config.flag("attention_bias", False)
    return Style(qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))


# MERGED: Mistral: a Llama whose layers may have a window.


DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def mistral(config: ModelConfig, model: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    window = text.count("sliding_window") if "sliding_window" in text else None
    return decoder(text, model, Style(window=window, slides=sliding_layers(text, lambda layer: True)), host)
