"""InternVL3 and 3.5, as `transformers` saves them: an InternViT tower before a Qwen or a Llama."""

import numpy as np
from numpy.typing import NDArray

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import llama, qwen
from fleetwing.models.layers.decoder import Host
from fleetwing.models.vision import tower
from fleetwing.sources.config import ModelConfig

# The original layout builds its prompts in Python code of its own, and its chat template has no images.
USE_CONVERTED = "use the same model's -hf checkpoint, such as OpenGVLab/InternVL3-1B-hf"
_TEXT_MODELS = {"qwen2": qwen.qwen2, "qwen3": qwen.qwen3, "llama": llama.llama}
_NAMES = tower.ModuleNames(
    norms=("layernorm_before", "layernorm_after"),
    qkv=("attention.q_proj", "attention.k_proj", "attention.v_proj"),
    output="attention.projection_layer",
    mlp=("mlp.fc1", "mlp.fc2"),
    scales=("lambda_1", "lambda_2"),
)
_QK_NORMS = ("attention.q_norm", "attention.k_norm")


def internvl(config: ModelConfig, model: Tracer) -> Program:
    forward = _TEXT_MODELS[config.text().choice("model_type", _TEXT_MODELS, "qwen2")]
    head = tower.saved_as(model, "lm_head", "language_model.lm_head")
    host = Host(
        prefix=tower.saved_as(model, "model.language_model", "language_model.model"),
        head=head,
        encoder=_encoder(config, model.branch()),
        spare=lambda tensor: tensor.endswith("embeddings.mask_token"),
    )
    tied = {"tie_word_embeddings": f"{head}.weight" not in model.checkpoint.tensors}
    return forward(config.with_defaults(tied), model, host)


def _encoder(config: ModelConfig, model: Tracer) -> Graph:
    vision = config.section("vision_config")
    prefix = tower.saved_as(model, "model.vision_tower", "vision_tower")
    config.choice("vision_feature_select_strategy", ("default",), "default")
    if config.numbers("vision_feature_layer", 1, (-1,)) != (-1,):
        config.refuse("vision_feature_layer", "only the last layer, -1, is read")
    width, epsilon = vision.count("hidden_size", 1024), vision.number("layer_norm_eps", 1e-6)
    is_rms = vision.choice("norm_type", ("layer_norm", "rms_norm"), "layer_norm") == "rms_norm"
    block = tower.TowerBlock(
        model=model,
        names=_NAMES._replace(qk_norms=_QK_NORMS if vision.flag("use_qk_norm", False) else None),
        heads=tower.tower_heads(vision, "num_attention_heads", width, 16),
        inner=vision.count("intermediate_size", 4096),
        activation=tower.activation_of(vision, "gelu"),
        epsilon=epsilon,
        norm_kind="rms" if is_rms else "layer",
        qkv_bias=vision.flag("attention_bias", False),
    )
    patch, merge = tower.square_side(vision, "patch_size", 14), 1 / config.number("downsample_ratio", 0.5)
    side = tower.square_side(vision, "image_size", 448) // patch
    if merge % 1 or side % merge:
        config.refuse("downsample_ratio", f"it must be one over a divisor of {side}")
    x = _embed(model, f"{prefix}.embeddings", side, width, patch)
    for index in range(vision.count("num_hidden_layers", 24)):
        x = block(f"{prefix}.encoder.layer.{index}", x)
    if not vision.flag("use_mean_pooling", True):
        x = model.norm(x, f"{prefix}.layernorm", epsilon, kind="layer")

    projector = tower.saved_as(model, "model.multi_modal_projector", "multi_modal_projector")
    x = model.norm(model.fold(x, int(merge) ** 2), f"{projector}.layer_norm", 1e-5, kind="layer")
    text_width = config.text().count("hidden_size")
    activation = tower.activation_of(config, "gelu", "projector_hidden_act")
    layers = f"{projector}.linear_1", f"{projector}.linear_2"
    return model.graph(tower.two_layers(model, x, *layers, (text_width, text_width), activation))


def _embed(model: Tracer, layer: str, side: int, width: int, patch: int) -> Value:
    """The class token goes last, where the Fold drops it, as a patch of zeros with an embedding to suit."""
    projection = f"{layer}.patch_embeddings.projection"
    sources = [
        model.tensor(f"{layer}.position_embeddings", 1, side * side + 1, width),
        model.tensor(f"{layer}.cls_token", 1, 1, width),
        model.tensor(f"{projection}.bias", width),
    ]

    def class_last(*stored: NDArray[np.float32]) -> NDArray[np.float32]:
        [table], [token], bias = stored
        return np.concatenate([table[1:], table[:1] + token - bias])

    tower.derive(model, tower.POSITIONS, (side * side + 1, width), sources, class_last)
    return tower.embed_patches(model, projection, width, patch)
