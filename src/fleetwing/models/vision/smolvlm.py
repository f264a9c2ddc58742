"""SmolVLM 1 and 2, and Idefics3: a SigLIP tower before a Llama."""

from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.decoder import Host
from fleetwing.models.llama import llama
from fleetwing.models.vision import tower
from fleetwing.sources.config import ModelConfig

_TOWER = "model.vision_model"
_NAMES = tower.ModuleNames(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    output="self_attn.out_proj",
    mlp=("mlp.fc1", "mlp.fc2"),
)


def smolvlm(config: ModelConfig, model: Tracer) -> Program:
    config.text().choice("model_type", ("llama",), "llama")
    return llama(config, model, Host(prefix="model.text_model", encoder=_encoder(config, model.branch())))


def _encoder(config: ModelConfig, model: Tracer) -> Graph:
    vision = config.section("vision_config")
    width, patch = vision.count("hidden_size", 1152), tower.square_side(vision, "patch_size", 32)
    block = tower.TowerBlock(
        model=model,
        names=_NAMES,
        heads=tower.tower_heads(vision, "num_attention_heads", width, 16),
        inner=vision.count("intermediate_size", 3072),
        activation=tower.activation_of(vision, "gelu_pytorch_tanh"),
        epsilon=vision.number("layer_norm_eps", 1e-6),
    )
    side = tower.square_side(vision, "image_size", 224) // patch
    tower.declare_positions(model, f"{_TOWER}.embeddings.position_embedding", side, width)
    x = tower.embed_patches(model, f"{_TOWER}.embeddings.patch_embedding", width, patch)
    for index in range(vision.count("num_hidden_layers", 12)):
        x = block(f"{_TOWER}.encoder.layers.{index}", x)
    x = model.fold(block.norm(x, f"{_TOWER}.post_layernorm"), config.count("scale_factor", 2) ** 2)
    text_width = config.text().count("hidden_size")
    return model.graph(model.linear(x, {"model.connector.modality_projection.proj": text_width}))
