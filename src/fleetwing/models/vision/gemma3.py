"""Gemma 3's encoder: SigLIP, the mean of each square of patches, and a projection."""

import math

import numpy as np

from fleetwing.ir.program import Graph
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.vision import siglip, tower
from fleetwing.sources.config import ModelConfig


def gemma3_encoder(config: ModelConfig, tracer: Tracer, text_width: int) -> Graph:
    vision = config.section("vision_config").with_defaults(siglip.DEFAULTS)
    vision.choice("model_type", ("siglip_vision_model",), "siglip_vision_model")
    side, tokens = siglip.patches_a_side(vision), config.count("mm_tokens_per_image", 256)
    if math.isqrt(tokens) ** 2 != tokens or side % math.isqrt(tokens):
        config.refuse("mm_tokens_per_image", f"it must be the square of a divisor of {side}")
    # `transformers` has moved these modules over the years.
    outer = tracer.saved_as("model.vision_tower", "vision_tower")
    prefix = tracer.saved_as(f"{outer}.vision_model", outer)
    projector = tracer.saved_as("model.multi_modal_projector", "multi_modal_projector")

    x = tower.pool(tracer, siglip.siglip(vision, tracer, prefix), side**2 // tokens, prefix)
    x = Normalization(tracer, vision.number("layer_norm_eps"), offset=1)(f"{projector}.mm_soft_emb_norm", x)
    stored = tracer.tensor(f"{projector}.mm_input_projection_weight", x.width, text_width)
    tracer.derive(f"{projector}.matrix.weight", (text_width, x.width), [stored], np.transpose)
    return tracer.graph(tracer.linear(x, {f"{projector}.matrix": text_width}))
