"""Nemotron-H, Nemotron Nano 2 and Nemotron 3. A layer is one block: Mamba-2, attention, an MLP or experts."""

from collections.abc import Iterable
from functools import partial

from fleetwing.ir.ops import Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Block, Normalization
from fleetwing.models.layers.attention import SelfAttention
from fleetwing.models.layers.decoder import Host, decoder, read_layer_types
from fleetwing.models.layers.mamba2 import Mamba2Mixer, read_state_heads, read_step_limits
from fleetwing.models.layers.mlp import MLP, read_activation
from fleetwing.models.layers.moe import Fused, MoE, read_counts
from fleetwing.models.layers.recurrent import read_taps
from fleetwing.sources.config import ModelConfig

DEFAULTS = {
    "num_key_value_heads": 8,
    "max_position_embeddings": 4096,
    "mamba_num_heads": 128,
    "mamba_head_dim": 64,
    "ssm_state_size": 128,
    "n_groups": 8,
    "conv_kernel": 4,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
}
_LETTERS = {"M": "linear_attention", "*": "full_attention", "-": "mlp", "E": "moe"}
_MODULES = ("up_proj", "down_proj")


def nemotron_h(config: ModelConfig, tracer: Tracer) -> Program:
    text = config.text(DEFAULTS)
    kinds = read_kinds(text)
    text = text.with_values({"num_hidden_layers": len(kinds)})
    norm, blocks = read_norm(text, tracer), read_blocks(text, tracer, kinds)

    def layer(index: int, path: str, x: Value) -> Value:
        return blocks[kinds[index]](f"{path}.mixer", norm(f"{path}.norm", x), x)

    host = Host(prefix=tracer.saved_as("backbone", "model"), spare=lambda name: name.startswith("mtp."))
    return decoder(text, tracer, layer, norm, host, embedding="embeddings", final_norm="norm_f")


def read_kinds(config: ModelConfig, prefix: str = "") -> list[str]:
    """The kind of each layer or, with the prefix "mtp_", of each in the multi-token-prediction head."""
    for key in (f"{prefix}layers_block_type", f"{prefix}layer_types"):
        if key in config:
            counted = config.with_values({"num_hidden_layers": len(config.names(key)) or 1})
            return read_layer_types(counted, _LETTERS.values(), key)
    key = f"{prefix}hybrid_override_pattern"
    pattern = config.as_dict().get(key)
    if not (pattern and isinstance(pattern, str) and set(pattern) <= _LETTERS.keys()):
        config.refuse(key, f"it must have one of {' '.join(_LETTERS)} for each layer")
    return [_LETTERS[letter] for letter in pattern]


def read_norm(config: ModelConfig, tracer: Tracer) -> Normalization:
    return Normalization(tracer, config.number("layer_norm_epsilon", 1e-5))


def read_blocks(config: ModelConfig, tracer: Tracer, kinds: Iterable[str]) -> dict[str, Block]:
    """The block for each of these kinds. The settings of other kinds are not checked."""
    readers = {"linear_attention": _mamba, "full_attention": _attention, "mlp": _mlp, "moe": _experts}
    return {kind: readers[kind](config, tracer) for kind in dict.fromkeys(kinds)}


def _mamba(config: ModelConfig, tracer: Tracer) -> Block:
    def key(current: str, older: str) -> str:
        return older if older in config else current

    groups = key("n_groups", "mamba_n_groups")
    return Mamba2Mixer(
        tracer,
        read_state_heads(config, "mamba_num_heads", groups, "ssm_state_size", "mamba_head_dim"),
        read_taps(config, key("conv_kernel", "mamba_d_conv")),
        read_activation(config, "silu", "mamba_hidden_act"),
        read_norm(config, tracer).epsilon,
        read_step_limits(config, key("time_step_limit", "mamba_dt_limit")),
        conv_bias=config.flag(key("use_conv_bias", "mamba_conv_bias"), True),
        bias=config.flag("use_bias", False),
    )


def _attention(config: ModelConfig, tracer: Tracer) -> Block:
    if "sliding_window" in config:
        config.refuse("sliding_window", "this family attends to the whole context")
    if "head_dim" not in config and "attention_head_dim" in config:  # as the first checkpoints have it
        config = config.with_values({"head_dim": config.count("attention_head_dim")})
    config = config.with_defaults({"head_dim": 128})
    bias = config.flag("attention_bias", False)
    return partial(SelfAttention(config, tracer, qkv_bias=bias, output_bias=bias), turns=False)


def _mlp(config: ModelConfig, tracer: Tracer, key: str = "intermediate_size") -> MLP:
    activation = read_activation(config, "relu2", "mlp_hidden_act")
    return MLP(tracer, config.count(key), activation, _MODULES, bias=config.flag("mlp_bias", False))


def _experts(config: ModelConfig, tracer: Tracer) -> Block:
    if config.count("n_group", 1) > config.count("topk_group", 1):
        config.refuse("n_group", "a router chooses among all experts, not among the best groups of them")
    shared = _mlp(config, tracer, "moe_shared_expert_intermediate_size")
    moe = MoE(
        tracer,
        *read_counts(config, "n_routed_experts"),
        config.count("moe_intermediate_size"),
        shared.activation,
        renormalizes=config.flag("norm_topk_prob", True),
        modules=_MODULES,
        fused=Fused("experts.up_proj"),
        sigmoid=True,
        choice_bias="gate.e_score_correction_bias",
        scale=config.number("routed_scaling_factor", 1),
    )
    latent = config.count("moe_latent_size") if "moe_latent_size" in config else None

    def block(path: str, x: Value, residual: Value) -> Value:
        residual = shared(f"{path}.shared_experts", x, residual)
        if latent is None:
            return moe(path, x, residual)
        scores = moe.scores(path, x)  # The router reads the whole stream, and the experts a narrower one.
        h = moe.experts(path, tracer.linear(x, {f"{path}.fc1_latent_proj": latent}, bias=shared.bias), scores)
        return tracer.linear(h, {f"{path}.fc2_latent_proj": x.width}, bias=shared.bias, residual=residual)

    return block
