"""SigLIP: the tower of SmolVLM, Gemma 3 and Phi-4-multimodal, which takes square tiles of one size."""

from fleetwing.ir.ops import MaskKind, Value
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.vision import tower
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "image_size": 224,
    "patch_size": 16,
    "layer_norm_eps": 1e-6,
    "num_attention_heads": 12,
}


def patches_a_side(vision: ModelConfig) -> int:
    return tower.square_side(vision, "image_size") // tower.square_side(vision, "patch_size")


def siglip(vision: ModelConfig, tracer: Tracer, prefix: str) -> Value:
    """Traces the tower, whose output has a row for each patch. `vision` must have its defaults."""
    x = hidden_states(vision, tracer, prefix, vision.count("num_hidden_layers"))
    return tracer.norm(x, f"{prefix}.post_layernorm", vision.number("layer_norm_eps"), kind="layer")


def hidden_states(
    vision: ModelConfig, tracer: Tracer, prefix: str, layers: int, mask: MaskKind = "all"
) -> Value:
    """Traces the embeddings and so many of the layers."""
    width, patch = vision.count("hidden_size"), tower.square_side(vision, "patch_size")
    heads = tower.tower_heads(vision, "num_attention_heads", width)
    attention = tower.TowerAttention(tracer, heads, ("q_proj", "k_proj", "v_proj", "out_proj"))
    inner, activation = vision.count("intermediate_size"), read_activation(vision, "gelu_pytorch_tanh")
    mlp = MLP(tracer, inner, activation, ("fc1", "fc2"), bias=True)
    norm = Normalization(tracer, vision.number("layer_norm_eps"), "layer")
    tower.declare_positions(tracer, f"{prefix}.embeddings.position_embedding", patches_a_side(vision), width)
    x = tower.embed_patches(tracer, f"{prefix}.embeddings.patch_embedding", width, patch)
    for index in range(layers):
        path = f"{prefix}.encoder.layers.{index}"
        x = attention(f"{path}.self_attn", norm(f"{path}.layer_norm1", x), residual=x, mask=mask)
        x = mlp(f"{path}.mlp", norm(f"{path}.layer_norm2", x), residual=x)
    return x
