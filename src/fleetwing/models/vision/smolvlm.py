"""SmolVLM 1 and 2, and Idefics3: a SigLIP tower before a Llama."""

from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.decoder import Host
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.llama import llama
from fleetwing.models.vision import tower
from fleetwing.sources.config import ModelConfig

_TOWER = "model.vision_model"


def smolvlm(config: ModelConfig, tracer: Tracer) -> Program:
    config.text().choice("model_type", ("llama",), "llama")
    return llama(config, tracer, Host(prefix="model.text_model", encoder=_encoder(config, tracer.branch())))


def _encoder(config: ModelConfig, tracer: Tracer) -> Graph:
    vision = config.section("vision_config")
    width, patch = vision.count("hidden_size", 1152), tower.square_side(vision, "patch_size", 32)
    heads = tower.tower_heads(vision, "num_attention_heads", width, 16)
    attention = tower.TowerAttention(tracer, heads, ("q_proj", "k_proj", "v_proj", "out_proj"))
    inner, activation = vision.count("intermediate_size", 3072), read_activation(vision, "gelu_pytorch_tanh")
    mlp = MLP(tracer, inner, activation, ("fc1", "fc2"), bias=True)
    norm = Normalization(tracer, vision.number("layer_norm_eps", 1e-6), "layer")
    side = tower.square_side(vision, "image_size", 224) // patch
    tower.declare_positions(tracer, f"{_TOWER}.embeddings.position_embedding", side, width)
    x = tower.embed_patches(tracer, f"{_TOWER}.embeddings.patch_embedding", width, patch)
    for index in range(vision.count("num_hidden_layers", 12)):
        path = f"{_TOWER}.encoder.layers.{index}"
        x = attention(f"{path}.self_attn", norm(f"{path}.layer_norm1", x), residual=x)
        x = mlp(f"{path}.mlp", norm(f"{path}.layer_norm2", x), residual=x)
    x = tower.fold(tracer, norm(f"{_TOWER}.post_layernorm", x), config.count("scale_factor", 2) ** 2)
    text_width = config.text().count("hidden_size")
    return tracer.graph(tracer.linear(x, {"model.connector.modality_projection.proj": text_width}))
