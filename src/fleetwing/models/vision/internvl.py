"""InternVL3 and 3.5, as `transformers` saves them: an InternViT tower before a Qwen or a Llama."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import llama, qwen
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.decoder import Host
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.vision import tower
from fleetwing.sources.config import ModelConfig

# The original layout builds its prompts in Python code of its own, and its chat template has no images.
USE_CONVERTED = "use the same model's -hf checkpoint, such as OpenGVLab/InternVL3-1B-hf"
_TEXT_MODELS = {"qwen2": qwen.qwen2, "qwen3": qwen.qwen3, "llama": llama.llama}


def internvl(config: ModelConfig, tracer: Tracer) -> Program:
    forward = _TEXT_MODELS[config.text().choice("model_type", _TEXT_MODELS, "qwen2")]
    # `transformers` has moved these modules over the years.
    head = tracer.saved_as("lm_head", "language_model.lm_head")
    host = Host(
        prefix=tracer.saved_as("model.language_model", "language_model.model"),
        head=head,
        encoder=_encoder(config, tracer.branch()),
        spare=lambda tensor: tensor.endswith("embeddings.mask_token"),
    )
    tied = {"tie_word_embeddings": f"{head}.weight" not in tracer.checkpoint.tensors}
    return forward(config.with_defaults(tied), tracer, host)


def _encoder(config: ModelConfig, tracer: Tracer) -> Graph:
    vision = config.section("vision_config")
    prefix = tracer.saved_as("model.vision_tower", "vision_tower")
    config.choice("vision_feature_select_strategy", ("default",), "default")
    if config.numbers("vision_feature_layer", 1, (-1,)) != (-1,):
        config.refuse("vision_feature_layer", "only the last layer, -1, is read")
    width, epsilon = vision.count("hidden_size", 1024), vision.number("layer_norm_eps", 1e-6)
    layer = _layer(vision, tracer, width, epsilon)
    patch, merge = tower.square_side(vision, "patch_size", 14), 1 / config.number("downsample_ratio", 0.5)
    side = tower.square_side(vision, "image_size", 448) // patch
    if merge % 1 or side % merge:
        config.refuse("downsample_ratio", f"it must be one over a divisor of {side}")
    x = _embed(tracer, f"{prefix}.embeddings", side, width, patch)
    for index in range(vision.count("num_hidden_layers", 24)):
        x = layer(f"{prefix}.encoder.layer.{index}", x)
    if not vision.flag("use_mean_pooling", True):
        x = tracer.norm(x, f"{prefix}.layernorm", epsilon, kind="layer")

    projector = tracer.saved_as("model.multi_modal_projector", "multi_modal_projector")
    x = tracer.norm(tower.fold(tracer, x, int(merge) ** 2), f"{projector}.layer_norm", 1e-5, kind="layer")
    text_width = config.text().count("hidden_size")
    activation = read_activation(config, "gelu", "projector_hidden_act")
    mlp = MLP(tracer, text_width, activation, ("linear_1", "linear_2"), bias=True, width=text_width)
    return tracer.graph(mlp(projector, x))


def _layer(vision: ModelConfig, tracer: Tracer, width: int, epsilon: float) -> Callable[[str, Value], Value]:
    """InternViT's layer. A vector scales each block's output, and q and k may be normed across all heads."""
    is_rms = vision.choice("norm_type", ("layer_norm", "rms_norm"), "layer_norm") == "rms_norm"
    norm = Normalization(tracer, epsilon, "rms" if is_rms else "layer")
    heads = tower.tower_heads(vision, "num_attention_heads", width, 16)
    bias, has_qk_norms = vision.flag("attention_bias", False), vision.flag("use_qk_norm", False)
    inner = vision.count("intermediate_size", 4096)
    mlp = MLP(tracer, inner, read_activation(vision, "gelu"), ("fc1", "fc2"), bias=True)

    def attention(path: str, x: Value) -> Value:
        widths = {f"{path}.{name}_proj": width for name in "qkv"}
        if has_qk_norms:
            q, k, v = (tracer.linear(x, {module: width}, bias=bias) for module in widths)
            q, k = tracer.norm(q, f"{path}.q_norm", 1e-6), tracer.norm(k, f"{path}.k_norm", 1e-6)
            qkv = tracer.join(tracer.join(q, k), v)
        else:
            qkv = tracer.linear(x, widths, bias=bias)
        h = tracer.attention(qkv, heads, mask="all")
        return tracer.linear(h, {f"{path}.projection_layer": width}, bias=True)

    def add_scaled(x: Value, h: Value, scale: str) -> Value:
        tracer.derive(f"{scale}.weight", (width,), [tracer.tensor(scale, width)], lambda stored: stored)
        return tracer.norm(h, scale, 0, kind="scale", residual=x)

    def layer(path: str, x: Value) -> Value:
        h = attention(f"{path}.attention", norm(f"{path}.layernorm_before", x))
        x = add_scaled(x, h, f"{path}.lambda_1")
        return add_scaled(x, mlp(f"{path}.mlp", norm(f"{path}.layernorm_after", x)), f"{path}.lambda_2")

    return layer


def _embed(tracer: Tracer, path: str, side: int, width: int, patch: int) -> Value:
    """The class token goes last, where the Fold drops it, as a patch of zeros with an embedding to suit."""
    projection = f"{path}.patch_embeddings.projection"
    sources = [
        tracer.tensor(f"{path}.position_embeddings", 1, side * side + 1, width),
        tracer.tensor(f"{path}.cls_token", 1, 1, width),
        tracer.tensor(f"{projection}.bias", width),
    ]

    def class_last(*stored: NDArray[np.float32]) -> NDArray[np.float32]:
        [table], [token], bias = stored
        return np.concatenate([table[1:], table[:1] + token - bias])

    tracer.derive(tower.POSITIONS, (side * side + 1, width), sources, class_last)
    return tower.embed_patches(tracer, projection, width, patch)
