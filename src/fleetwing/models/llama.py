"""Llama 2 and 3, SmolLM2 and all else saved as LlamaForCausalLM; and Mistral, whose layers have a window."""

from collections.abc import Callable

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention, sliding_layers
from fleetwing.models.layers.decoder import ALONE, Host, decoder
from fleetwing.models.layers.mlp import MLP
from fleetwing.sources.config import ModelConfig

MISTRAL_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def llama(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text()
    bias = text.flag("attention_bias", False)
    attention = SelfAttention(text, tracer, qkv_bias=bias, output_bias=bias, axes=host.axes)
    mlp = MLP.from_config(text, tracer, bias=text.flag("mlp_bias", False))
    return llama_decoder(text, tracer, attention, mlp, host)


def mistral(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(MISTRAL_DEFAULTS)
    window = text.count("sliding_window") if "sliding_window" in text else None
    slides = sliding_layers(text, lambda index: True)
    attention, mlp = SelfAttention(text, tracer), MLP.from_config(text, tracer)
    return llama_decoder(text, tracer, attention, mlp, ALONE, lambda index: window if slides(index) else None)


def llama_decoder(
    config: ModelConfig,
    tracer: Tracer,
    attention: SelfAttention,
    feed_forward: Callable[[str, Value, Value], Value],
    host: Host,
    window: Callable[[int], int | None] = lambda index: None,
) -> Program:
    """A model whose layers are laid out and named as Llama's, whatever their two blocks."""
    norm = Normalization.from_config(config, tracer)

    def layer(index: int, path: str, x: Value) -> Value:
        x = attention(f"{path}.self_attn", norm(f"{path}.input_layernorm", x), x, window(index))
        return feed_forward(f"{path}.mlp", norm(f"{path}.post_attention_layernorm", x), x)

    return decoder(config, tracer, layer, norm, host)
