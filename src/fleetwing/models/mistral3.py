"""Ministral 3, whose queries grow with their position, and the text of checkpoints with a Pixtral tower."""

from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.attention import SelfAttention
from fleetwing.models.layers.decoder import ALONE, Host
from fleetwing.models.layers.mlp import MLP
from fleetwing.models.layers.rope import read_query_growth
from fleetwing.models.llama import llama_decoder, mistral
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 1e6,
        "factor": 16,
        "original_max_position_embeddings": 16384,
        "mscale": 1,
        "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1,
    },
}
UNREAD_TOWER = ("vision_tower.", "multi_modal_projector.")


def ministral3(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    attention = SelfAttention(text, tracer, query_growth=read_query_growth(text))
    window = text.count("sliding_window") if "sliding_window" in text else None
    return llama_decoder(text, tracer, attention, MLP.from_config(text, tracer), host, lambda index: window)


def mistral3(config: ModelConfig, tracer: Tracer) -> Program:
    """Mistral Small 3.1 and later have a Mistral inside, and the others a Ministral 3."""
    families = {"mistral": mistral, "ministral3": ministral3}
    forward = families[config.text().choice("model_type", families, "mistral")]
    tied = {} if "tie_word_embeddings" in config.text() else {"tie_word_embeddings": True}
    return forward(config.with_defaults(tied), tracer, Host.with_unread(tracer, UNREAD_TOWER))
