"""Phi-3, 3.5, 4 and 4-mini: Llama's layers with fused matrices, where only part of a head may turn."""

from dataclasses import replace

from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.attention import SelfAttention
from fleetwing.models.layers.decoder import ALONE, Host
from fleetwing.models.layers.mlp import MLP
from fleetwing.models.llama import llama_decoder
from fleetwing.sources.config import ModelConfig

DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}


def phi3(config: ModelConfig, tracer: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    attention = SelfAttention(text, tracer, is_fused=True, may_turn_part=True)
    mlp = replace(MLP.from_config(text, tracer), modules=("gate_up_proj", "down_proj"), is_fused=True)
    window = text.count("sliding_window") if "sliding_window" in text else None
    return llama_decoder(text, tracer, attention, mlp, host, lambda index: window)
