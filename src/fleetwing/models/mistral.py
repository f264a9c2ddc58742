"""Mistral: a Llama whose layers may have a window."""

from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.config import Config
from fleetwing.models.decoder import ALONE, Host, Style, decoder, sliding_layers

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def mistral(config: Config, model: Tracer, host: Host = ALONE) -> Program:
    text = config.text(DEFAULTS)
    window = text.count("sliding_window") if "sliding_window" in text else None
    return decoder(text, model, Style(window=window, slides=sliding_layers(text, lambda layer: True)), host)
