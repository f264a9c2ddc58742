"""For each of GGUF's architectures: the config and the tensor names that it had in `transformers`.

A new family is one more entry of `ARCHITECTURES`. Most need only `_decoder`'s config with their `model_type`,
and the names of their own tensors.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from fleetwing.sources.base import ROPE_FACTORS
from fleetwing.sources.checkpoint import TensorInfo
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf.header import Header
from fleetwing.sources.gguf.tensors import computed, with_halves_apart

Tensors = Mapping[str, TensorInfo]
Json = dict[str, Any]

_MOST_HEAD_SIZE = 1 << 12
_MODULE = re.compile(r"((?:\w+\.)?\w+\.)(\d+)(\.\w+.*?)(?:\.(\d+))?")


class Architecture(NamedTuple):
    """How the converter stored one family."""

    config: Callable[[ModelConfig, Tensors], Json]  # from the metadata under the architecture's name
    modules: Mapping[str, str]  # from GGUF's names to those of `transformers`. N is a layer, and E an expert
    interleaves_heads: bool = False  # The rows of queries and keys that rotate together are neighbours.
    norm_offset: float = 0  # which the converter added to each norm's weights


def renamed(name: str, modules: Mapping[str, str]) -> str:
    """A tensor's name in `transformers`. One that is unknown keeps its own, for tracing to refuse."""
    module, dot, part = name.rpartition(".")
    if name in modules or module in modules:
        return modules.get(name) or modules[module] + dot + part
    for own, rest in ((name, ""), (module, dot + part)):
        if match := _MODULE.fullmatch(own):
            before, layer, after, expert = match.groups()
            if found := modules.get(f"{before}N{after}{'.E' if expert else ''}"):
                return found.replace(".N.", f".{layer}.").replace(".E.", f".{expert}.") + rest
    return name


def in_layers(own: str, theirs: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {f"{own}.N.{name}": f"{theirs}.N.{module}" for name, module in modules.items()}


def translate_tensors(architecture: Architecture, config: Json, tensors: Tensors) -> dict[str, TensorInfo]:
    """A text model's tensors, with the names and the values that they had before the converter."""
    translated = {}
    for name, tensor in tensors.items():
        if is_interleaved(architecture, name):
            tensor = with_halves_apart(tensor, config["head_dim"])
        elif architecture.norm_offset and name.endswith("norm.weight"):
            tensor = computed([tensor], tensor.shape, lambda stored: stored - architecture.norm_offset)
        translated[renamed(name, architecture.modules)] = tensor
    return translated


def is_interleaved(architecture: Architecture, name: str) -> bool:
    return architecture.interleaves_heads and (".attn_q." in name or ".attn_k." in name)


def architecture_of(header: Header) -> tuple[Architecture, ModelConfig]:
    """A file's architecture, and the metadata under its name."""
    name = header.settings("general.").choice("architecture", ARCHITECTURES)
    return ARCHITECTURES[name], header.settings(f"{name}.")


def _decoder(model_type: str, meta: ModelConfig, tensors: Tensors) -> Json:
    width, heads = meta.count("embedding_length"), meta.count("attention.head_count")
    if (head_size := meta.count("attention.key_length", max(width // heads, 1))) > _MOST_HEAD_SIZE:
        key = "attention.key_length" if "attention.key_length" in meta else "embedding_length"
        meta.refuse(key, f"a head may have at most {_MOST_HEAD_SIZE} channels")
    for key in ("attention.value_length", "rope.dimension_count"):
        if meta.count(key, head_size) != head_size:
            meta.refuse(key, f"it must be the size of a head, {head_size}")
    if not meta.flag("attention.causal", True) or meta.index("pooling_type", 0):
        key = "pooling_type" if meta.index("pooling_type", 0) else "attention.causal"
        meta.refuse(key, "that is an embedding model, which writes no text")
    return {
        "model_type": model_type,
        "vocab_size": _vocab_size(tensors),
        "hidden_size": width,
        "intermediate_size": meta.count("feed_forward_length"),
        "num_hidden_layers": meta.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": meta.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": meta.count("context_length"),
        "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(meta),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }


def _vocab_size(tensors: Tensors) -> int:
    """Without the table any size will do, as tracing then names what is missing."""
    return tensors["token_embd.weight"].shape[0] if "token_embd.weight" in tensors else 1


def _rope(meta: ModelConfig) -> Json:
    """Llama 3's scaling is not here: the converter works it out, as the tensor ROPE_FACTORS."""
    rope: Json = {"rope_theta": meta.number("rope.freq_base", 10_000.0)}
    if meta.number("rope.scaling.attn_factor", 1) != 1:
        meta.refuse("rope.scaling.attn_factor", "it must be 1")
    if sections := meta.indices("rope.dimension_sections", 1 << 16):
        rope["mrope_section"] = sections[:3]
    kind = meta.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = meta.amount("rope.scaling.factor") or meta.amount("rope.scale_linear")
    if kind == "none" or not factor:
        return rope
    rope |= {"rope_type": kind, "factor": factor}
    stored = meta.as_dict()
    rope |= {
        key: stored[f"rope.scaling.{own}"] for own, key in _YARN.items() if f"rope.scaling.{own}" in meta
    }
    # The converter gives two settings one key. Only the one that multiplies YaRN's own factor is set below 1.
    if factor := meta.amount("rope.scaling.yarn_attn_factor"):
        rope["attn_factor" if factor < 1 else "attention_factor"] = factor
    return rope


def _gemma3(meta: ModelConfig, tensors: Tensors) -> Json:
    config = _decoder("gemma3_text", meta, tensors)
    # The file does not state the scale of the scores. Only the 27B's is not a head's size.
    is_27b, window = config["num_hidden_layers"] == 62, meta.index("attention.sliding_window", 0)
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or config["max_position_embeddings"],
        "sliding_window_pattern": meta.count("attention.sliding_window_pattern", 6) if window else 1,
        "rope_local_base_freq": meta.number("rope.freq_base_swa", 10_000.0),
        "final_logit_softcapping": meta.amount("final_logit_softcapping") or None,
    }


def _experts(meta: ModelConfig) -> Json:
    if meta.amount("expert_weights_scale") not in (0, 1):
        meta.refuse("expert_weights_scale", "it must be 1")
    return {
        "num_local_experts": meta.count("expert_count"),
        "num_experts_per_tok": meta.count("expert_used_count"),
    }


def _llama(meta: ModelConfig, tensors: Tensors) -> Json:
    config = _decoder("llama", meta, tensors)
    return config | _experts(meta) | {"model_type": "mixtral"} if meta.index("expert_count", 0) else config


def _granite(meta: ModelConfig, tensors: Tensors) -> Json:
    if not meta.flag("rope.scaling.finetuned", True):
        meta.refuse("rope.scaling.finetuned", "in Granite that switches the rotary positions off")
    config = _decoder("granite", meta, tensors)
    if meta.index("expert_count", 0):
        shared = meta.index("expert_shared_feed_forward_length", 0)
        config |= _experts(meta) | {"model_type": "granitemoe", "shared_intermediate_size": shared}
    return config | {
        "attention_multiplier": meta.amount("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": meta.amount("embedding_scale") or 1,
        "residual_multiplier": meta.amount("residual_scale") or 1,
        "logits_scaling": meta.number("logit_scale"),
    }


def _t5(meta: ModelConfig, tensors: Tensors) -> Json:
    """The first T5 has no gates, and scales its output for a tied head. Later ones have gates and a head."""
    is_gated, is_tied = "enc.blk.0.ffn_gate.weight" in tensors, "output.weight" not in tensors
    return {
        "model_type": "t5",
        "vocab_size": _vocab_size(tensors),
        "d_model": meta.count("embedding_length"),
        "d_ff": meta.count("feed_forward_length"),
        "d_kv": meta.count("attention.key_length"),
        "num_heads": meta.count("attention.head_count"),
        "num_layers": meta.count("block_count"),
        "num_decoder_layers": meta.count("decoder_block_count", meta.count("block_count")),
        "layer_norm_epsilon": meta.number("attention.layer_norm_rms_epsilon"),
        "relative_attention_num_buckets": meta.count("attention.relative_buckets_count"),
        "decoder_start_token_id": meta.index("decoder_start_token_id", 0),
        "feed_forward_proj": "gated-gelu" if is_gated else "relu",
        "tie_word_embeddings": is_tied,
        "scale_decoder_outputs": is_tied or not is_gated,
    }


def _t5_modules() -> dict[str, str]:
    modules = {"token_embd": "shared", "output": "lm_head"}
    for own, stack, mixers in (("enc", "encoder", ["attn"]), ("dec", "decoder", ["attn", "cross_attn"])):
        last = f"layer.{len(mixers)}"
        layer = {f"ffn_{a}": f"{last}.DenseReluDense.{b}" for a, b in _T5_FEED_FORWARD.items()}
        layer["ffn_norm"] = f"{last}.layer_norm"
        for index, mixer in enumerate(mixers):
            path = f"layer.{index}.{'EncDec' if index else 'Self'}Attention"
            layer |= {f"{mixer}_{part}": f"{path}.{part}" for part in "qkvo"}
            layer[f"{mixer}_rel_b"] = f"{path}.relative_attention_bias"
            layer[f"{mixer}_norm"] = f"layer.{index}.layer_norm"
        modules |= in_layers(f"{own}.blk", f"{stack}.block", layer)
        modules[f"{own}.output_norm"] = f"{stack}.final_layer_norm"
    return modules


_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_truncate": "truncate",
    "yarn_ext_factor": "extrapolation_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_T5_FEED_FORWARD = {"gate": "wi_0", "up": "wi_1", "down": "wo"}
_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs.weight": ROPE_FACTORS,
} | in_layers(
    "blk",
    "model.layers",
    {
        "attn_norm": "input_layernorm",
        **{f"attn_{name}": f"self_attn.{name}_proj" for name in "qkv"},
        **{f"attn_{name}_norm": f"self_attn.{name}_norm" for name in "qk"},
        "attn_output": "self_attn.o_proj",
        "ffn_norm": "post_attention_layernorm",
        **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
    },
)
_MIXTRAL = _LLAMA | in_layers(
    "blk",
    "model.layers",
    {
        "ffn_gate_inp": "block_sparse_moe.gate",
        **{f"ffn_{a}.E": f"block_sparse_moe.experts.E.w{n}" for n, a in enumerate(("gate", "down", "up"), 1)},
    },
)
_GRANITE = _LLAMA | in_layers(
    "blk",
    "model.layers",
    {
        "ffn_gate_inp": "block_sparse_moe.router",
        **{f"ffn_{name}.E": f"block_sparse_moe.experts.E.{name}_proj" for name in ("gate", "up", "down")},
    },
)
_GEMMA = _LLAMA | in_layers(
    "blk",
    "model.layers",
    {
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffw_norm": "post_feedforward_layernorm",
    },
)

# By `general.architecture`. Mistral is stored as "llama". Without their towers the Qwen-VLs are plain Qwens.
ARCHITECTURES = {
    "llama": Architecture(_llama, _MIXTRAL, interleaves_heads=True),
    "qwen2": Architecture(partial(_decoder, "qwen2"), _LLAMA),
    "qwen3": Architecture(partial(_decoder, "qwen3"), _LLAMA),
    "qwen2vl": Architecture(partial(_decoder, "qwen2"), _LLAMA),
    "qwen3vl": Architecture(partial(_decoder, "qwen3"), _LLAMA),
    "gemma3": Architecture(_gemma3, _GEMMA, norm_offset=1),
    "granite": Architecture(_granite, _GRANITE, interleaves_heads=True),
    "granitemoe": Architecture(_granite, _GRANITE, interleaves_heads=True),
    "t5": Architecture(_t5, _t5_modules()),
}
