"""SmolVLM 1 and 2, and Idefics3: a SigLIP tower before a Llama."""

from fleetwing.ir.program import Graph, Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.decoder import Host
from fleetwing.models.llama import llama
from fleetwing.models.vision import siglip, tower
from fleetwing.sources.config import ModelConfig

_DEFAULTS = siglip.DEFAULTS | {"hidden_size": 1152, "patch_size": 32, "num_attention_heads": 16}


def smolvlm(config: ModelConfig, tracer: Tracer) -> Program:
    config.text().choice("model_type", ("llama",), "llama")
    return llama(config, tracer, Host(prefix="model.text_model", encoder=_encoder(config, tracer.branch())))


def _encoder(config: ModelConfig, tracer: Tracer) -> Graph:
    x = siglip.siglip(config.section("vision_config").with_defaults(_DEFAULTS), tracer, "model.vision_model")
    x = tower.fold(tracer, x, config.count("scale_factor", 2) ** 2)
    text_width = config.text().count("hidden_size")
    return tracer.graph(tracer.linear(x, {"model.connector.modality_projection.proj": text_width}))
