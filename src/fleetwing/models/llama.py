"""Llama 2 and 3, SmolLM2 and all else saved as LlamaForCausalLM; Mistral, which has windows; and Mixtral."""

from collections.abc import Callable

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention, sliding_layers
from fleetwing.models.layers.decoder import ALONE, Host, decoder
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.moe import MoE, read_counts
from fleetwing.sources.config import ModelConfig

MISTRAL_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
MIXTRAL_DEFAULTS = MISTRAL_DEFAULTS | {
    "sliding_window": None,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-5,
    "num_local_experts": 8,
    "num_experts_per_tok": 2,
}


def llama(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text()
    bias = text.flag("attention_bias", False)
    attention = SelfAttention(text, tracer, qkv_bias=bias, output_bias=bias, axes=host.axes)
    mlp = MLP.from_config(text, tracer, bias=text.flag("mlp_bias", False))
    return llama_decoder(text, tracer, attention, mlp, host)


def mistral(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(MISTRAL_DEFAULTS)
    attention, mlp = SelfAttention(text, tracer), MLP.from_config(text, tracer)
    return llama_decoder(text, tracer, attention, mlp, host, _windows(text))


def mixtral(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(MIXTRAL_DEFAULTS)
    sizes = *read_counts(text, "num_local_experts"), text.count("intermediate_size")
    moe = MoE(tracer, *sizes, read_activation(text, "silu"), modules=("w1", "w3", "w2"))
    # `transformers` saves the older name, and has the newer one in memory.
    block = "mlp" if "model.layers.0.mlp.gate.weight" in tracer.checkpoint.tensors else "block_sparse_moe"

    def feed_forward(index: int, path: str, x: Value, residual: Value) -> Value:
        return moe(f"{path}.{block}", x, residual)

    return llama_decoder(text, tracer, SelfAttention(text, tracer), feed_forward, ALONE, _windows(text))


def _windows(config: ModelConfig) -> Callable[[int], int | None]:
    window = config.count("sliding_window") if "sliding_window" in config else None
    slides = sliding_layers(config, lambda index: True)
    return lambda index: window if slides(index) else None


def llama_decoder(
    config: ModelConfig,
    tracer: Tracer,
    attention: SelfAttention,
    feed_forward: MLP | Callable[[int, str, Value, Value], Value],
    host: Host,
    window: Callable[[int], int | None] = lambda index: None,
) -> Program:
    """A model whose layers are laid out and named as Llama's, whatever their two blocks.

    A `feed_forward` that is no MLP gets a layer's index and path, its input and the residual stream.
    """
    norm = Normalization.from_config(config, tracer)

    def layer(index: int, path: str, x: Value) -> Value:
        x = attention(f"{path}.self_attn", norm(f"{path}.input_layernorm", x), x, window(index))
        h = norm(f"{path}.post_attention_layernorm", x)
        return (
            feed_forward(f"{path}.mlp", h, x)
            if isinstance(feed_forward, MLP)
            else feed_forward(index, path, h, x)
        )

    return decoder(config, tracer, layer, norm, host)
