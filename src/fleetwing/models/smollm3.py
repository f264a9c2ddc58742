"""SmolLM3: Llama's layers, of which every fourth has no rotary positions."""

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention, sliding_layers
from fleetwing.models.layers.decoder import decoder
from fleetwing.models.layers.mlp import MLP
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def smollm3(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(DEFAULTS)
    count, period = text.count("num_hidden_layers"), text.count("no_rope_layer_interval", 4)
    # Despite the name, a 1 there means that the layer has them.
    turns = text.indices("no_rope_layers", 2) or [(index + 1) % period for index in range(count)]
    if len(turns) < count:
        text.refuse("no_rope_layers", f"it must have an entry for each of {count} layers")
    has_windows = text.flag("use_sliding_window", False) and "sliding_window" in text
    slides = sliding_layers(text, lambda index: has_windows and not turns[index])
    norm, bias = Normalization.from_config(text, tracer), text.flag("attention_bias", False)
    attention = SelfAttention(text, tracer, qkv_bias=bias, output_bias=bias)
    mlp = MLP.from_config(text, tracer, bias=text.flag("mlp_bias", False))

    def layer(index: int, path: str, x: Value) -> Value:
        window = text.count("sliding_window") if slides(index) else None
        h = norm(f"{path}.input_layernorm", x)
        x = attention(f"{path}.self_attn", h, x, window, turns=bool(turns[index]))
        return mlp(f"{path}.mlp", norm(f"{path}.post_attention_layernorm", x), x)

    return decoder(text, tracer, layer, norm)
