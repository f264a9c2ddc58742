"""Phi-4-multimodal: SigLIP, the mean of each four patches and an MLP, before a Phi-4-mini. Audio is left out.

`phi4mm` is the published layout, and `phi4_multimodal` is that of `transformers`. The tower takes one crop.
Its patches of padding are seen by none, so they come last, under the mask "cross". The two learned separators
take the place of patches before the mean, and the processor finds them under the name SEPARATORS.
"""

import re
from dataclasses import replace

import numpy as np

from fleetwing.ir.ops import Overlay
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models import phi3
from fleetwing.models.layers.decoder import Host
from fleetwing.models.layers.mlp import MLP
from fleetwing.models.vision import siglip, tower
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.vision_lora import unwrap_layers

SEPARATORS = "tower.separators"  # [2, width]: what ends a row of tokens, and what opens the global view
ARCHITECTURES = {"phi4mm": "Phi4MMForCausalLM", "phi4_multimodal": "Phi4MultimodalForCausalLM"}
DEFAULTS = phi3.DEFAULTS | {"max_position_embeddings": 131072, "num_key_value_heads": 8}

_TOWERS = "model.embed_tokens_extend"
_IMAGES = f"{_TOWERS}.image_embed"
_SIGLIP = f"{_IMAGES}.img_processor"
_LORA = re.compile(r".+\.lora_[AB]\.(vision|speech)\.weight")
_MOST_PATCHES_A_SIDE = 32  # so that every crop fits the scratch, as the runs of one span must all or none
# The published config has none of these, as its code holds them.
_VISION = siglip.DEFAULTS | {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 448,
    "patch_size": 14,
}
# Its code has other ways, which no published model takes.
_PUBLISHED = {
    "hd_transform_order": "sub_glb",
    "image_token_compression_cls": "avg_pool_2d",
    "projection_cls": "mlp",
    "use_hd_transform": True,
    "with_learnable_separator": True,
}


def phi4_multimodal(config: ModelConfig, tracer: Tracer) -> Program:
    vision = _vision_config(config)
    layers = vision.count("num_hidden_layers")
    [read] = vision.numbers("feature_layer", 1, (-2,))  # among the embeddings and each layer's output
    if read not in range(-layers, layers + 1) or not read:
        vision.refuse("feature_layer", f"it must name one of the {layers} layers")
    depth = int(read) % (layers + 1)
    unread = ("head", "post_layernorm", *(f"encoder.layers.{index}" for index in range(depth, layers)))
    encoder = _encoder(vision, tracer.branch(), depth, config.count("hidden_size"))
    return _text(config, tracer, encoder, (f"{_TOWERS}.audio_embed.", *(f"{_SIGLIP}.{n}." for n in unread)))


def phi4_without_tower(config: ModelConfig, tracer: Tracer) -> Program:
    return _text(config, tracer, None, (f"{_TOWERS}.",))


def _text(config: ModelConfig, tracer: Tracer, encoder: Graph | None, unread: tuple[str, ...]) -> Program:
    unwrap_layers(tracer.checkpoint)
    host = Host(encoder=encoder, spare=lambda name: name.startswith(unread) or bool(_LORA.fullmatch(name)))
    return phi3.phi3(config.with_defaults(DEFAULTS), tracer, host)


def _vision_config(config: ModelConfig) -> ModelConfig:
    """The tower's settings as `transformers` has them, in either layout."""
    vision = cropping = config.section("vision_config").with_defaults(_VISION)
    if config.as_dict().get("model_type") == "phi4mm":
        cropping = config.section("embd_layer").section("image_embd_layer")
        for key, published in _PUBLISHED.items():
            if cropping.as_dict().get(key) != published:
                cropping.refuse(key, f"supported: {published}")
        features = config.section("img_processor")
        features.choice("type_feature", ("patch",), "patch")
        vision = vision.with_values({"feature_layer": features.as_dict().get("layer_idx")})
    size, patch = tower.square_side(vision, "image_size"), tower.square_side(vision, "patch_size")
    if size % (2 * patch) or size > _MOST_PATCHES_A_SIDE * patch:
        vision.refuse("image_size", f"it must be an even number of patches, up to {_MOST_PATCHES_A_SIDE}")
    if cropping.count("crop_size", 448) != size:
        cropping.refuse("crop_size", f"the tower takes {size} x {size} pixels")
    return vision


def _encoder(vision: ModelConfig, tracer: Tracer, depth: int, text_width: int) -> Graph:
    x = siglip.hidden_states(vision, tracer, _SIGLIP, depth, mask="cross")
    x = tower.pool(tracer, tracer.add(Overlay(tracer.value(x.width), x)), 4, _IMAGES)
    separators = "sub_img_feature_extensor", "global_img_feature_extensor"
    mlp = MLP(tracer, text_width, "gelu", ("img_projection_up", "img_projection_down"), True, text_width)
    if f"{_IMAGES}.sub_GN" in tracer.checkpoint.tensors:
        separators, mlp = ("sub_GN", "glb_GN"), replace(mlp, modules=("img_projection.0", "img_projection.2"))
    stored = [
        tracer.tensor(f"{_IMAGES}.{separators[0]}", 1, 1, 1, x.width),
        tracer.tensor(f"{_IMAGES}.{separators[1]}", 1, 1, x.width),
    ]
    tracer.derive(SEPARATORS, (2, x.width), stored, np.append)
    return tracer.graph(mlp(_IMAGES, x))
