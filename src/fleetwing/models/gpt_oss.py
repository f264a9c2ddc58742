"""gpt-oss: biases throughout, a learned sink for each head, short windows, and experts that clamp."""

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.attention import SelfAttention, sliding_layers
from fleetwing.models.layers.decoder import ALONE
from fleetwing.models.layers.moe import Fused, MoE, read_counts
from fleetwing.models.llama import llama_decoder
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "num_local_experts": 128,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}
_ALPHA = 1.702  # x * sigmoid(1.702 * x) is "quick_gelu". The config's hidden_act is never read.


def gpt_oss(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(DEFAULTS)
    if text.number("swiglu_alpha", _ALPHA) != _ALPHA:
        text.refuse("swiglu_alpha", f"only {_ALPHA} is implemented")
    bias, slides = text.flag("attention_bias", True), sliding_layers(text, lambda index: index % 2 == 0)
    attention = SelfAttention(text, tracer, qkv_bias=bias, output_bias=bias, has_sink_logits=True)
    moe = MoE(
        tracer,
        *read_counts(text, "num_experts" if "num_experts" in text else "num_local_experts"),
        text.count("intermediate_size"),
        "quick_gelu",
        limit=text.number("swiglu_limit", 7),
        bias=True,
        router="router",
        fused=Fused(is_transposed=True, is_interleaved=True),
    )

    def feed_forward(index: int, path: str, x: Value, residual: Value) -> Value:
        return moe(f"{path}.mlp", x, residual)

    def window(index: int) -> int | None:
        return text.count("sliding_window") if slides(index) else None

    return llama_decoder(text, tracer, attention, feed_forward, ALONE, window)
