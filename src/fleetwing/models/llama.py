"""Llama 2 and 3, SmolLM2, and every other checkpoint saved as LlamaForCausalLM."""

from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.config import Config
from fleetwing.models.decoder import ALONE, Host, Style, decoder


def llama(config: Config, model: Tracer, host: Host = ALONE) -> Program:
    text = config.text()
    return decoder(text, model, llama_style(text), host)


def llama_style(config: Config) -> Style:
    bias = config.flag("attention_bias", False)
    return Style(qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias", False))
