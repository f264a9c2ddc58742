"""Gemma 3, alone or behind a vision tower. The tokens of one image attend to each other in every layer."""

from dataclasses import replace
from functools import partial

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import SelfAttention, sliding_layers
from fleetwing.models.layers.decoder import ALONE, Host, decoder
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.rope import rope_settings
from fleetwing.models.vision.gemma3 import gemma3_encoder
from fleetwing.sources.config import ModelConfig

# The larger checkpoints state only what differs from these.
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
    "sliding_window": 4096,
}
_TOWER = ("vision_tower.", "multi_modal_projector.")


def gemma3_text(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if key in text:
            text.refuse(key, "soft-capping is not implemented, and Gemma 3 is trained without it")
    bias, period = text.flag("attention_bias", False), text.count("sliding_window_pattern", 6)
    scale, window = text.number("query_pre_attn_scalar", 256) ** -0.5, text.count("sliding_window")
    if text.flag("use_bidirectional_attention", False):  # as in EmbeddingGemma
        if tracer.pooling is None or host is not ALONE:
            text.refuse("use_bidirectional_attention", "only a text model that embeds or reranks has it")
        text, window = text.with_values({"is_causal": False}), window // 2
    slides = sliding_layers(text, lambda index: (index + 1) % period != 0)
    norm = Normalization.from_config(text, tracer, offset=1.0)
    full, sliding = (
        SelfAttention(
            text,
            tracer,
            qkv_bias=bias,
            output_bias=bias,
            head_norm=norm,
            scale=scale,
            rope=rope,
            looks_ahead=host.encoder is not None,
        )
        for rope in _ropes(text)
    )
    mlp = MLP.from_config(text, tracer, read_activation(text, "gelu_pytorch_tanh", "hidden_activation"))

    def layer(index: int, path: str, x: Value) -> Value:
        """Each block's output is normed too, before it is added."""
        attention = partial(sliding, window=window) if slides(index) else full
        h = attention(f"{path}.self_attn", norm(f"{path}.input_layernorm", x))
        x = norm(f"{path}.post_attention_layernorm", h, residual=x)
        h = mlp(f"{path}.mlp", norm(f"{path}.pre_feedforward_layernorm", x))
        return norm(f"{path}.post_feedforward_layernorm", h, residual=x)

    return decoder(text, tracer, layer, norm, host, embedding_scale=text.count("hidden_size") ** 0.5)


def gemma3(config: ModelConfig, tracer: Tracer) -> Program:
    encoder = gemma3_encoder(config, tracer.branch(), config.text(DEFAULTS).count("hidden_size"))
    host = Host.with_unread(tracer, ("vision_tower.head.", "vision_tower.vision_model.head."))
    return gemma3_text(config, tracer, replace(host, encoder=encoder))


def gemma3_without_tower(config: ModelConfig, tracer: Tracer) -> Program:
    return gemma3_text(config, tracer, Host.with_unread(tracer, _TOWER))


def _ropes(config: ModelConfig) -> tuple[ModelConfig, ModelConfig]:
    """The settings of the full layers and of the sliding ones. The older rope_scaling is for the first."""
    sliding = config.section("rope_parameters").section("sliding_attention")
    return (
        rope_settings(config).with_defaults({"rope_theta": config.number("rope_theta", 1e6)}),
        sliding.with_defaults({"rope_theta": config.number("rope_local_base_freq", 1e4)}),
    )
