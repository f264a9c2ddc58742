"""For each of GGUF's architectures, the config that it had in `transformers`.

Each function takes the metadata under the architecture's name, and the tensors by their names in the file.
What the converter drops has the value that llama.cpp assumes, or that of the family's published models.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import TensorInfo
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf.tensors import MOST_TENSORS

Tensors = Mapping[str, TensorInfo]
Json = dict[str, Any]

MOST_LAYERS = 1 << 10
_MOST_HEAD_SIZE = 1 << 12
_NEVER_TURNS = 1e20  # A rotary factor above this stands for infinity.
_YARN = {
    "original_context_length": "original_max_position_embeddings",
    "yarn_truncate": "truncate",
    "yarn_ext_factor": "extrapolation_factor",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}


def decoder(model_type: str, meta: ModelConfig, tensors: Tensors) -> Json:
    head_size = _head_size(meta)
    for key in ("attention.value_length", "rope.dimension_count"):
        if meta.count(key, head_size) != head_size:
            meta.refuse(key, f"it must be the size of a head, {head_size}")
    heads = meta.count("attention.head_count")
    return {
        "model_type": model_type,
        "is_causal": None if meta.flag("attention.causal", True) else False,
        "vocab_size": vocab_size(tensors),
        "hidden_size": meta.count("embedding_length"),
        "intermediate_size": meta.count("feed_forward_length"),
        "num_hidden_layers": layer_count(meta),
        "num_attention_heads": heads,
        "num_key_value_heads": meta.count("attention.head_count_kv", heads),
        "head_dim": head_size,
        "max_position_embeddings": meta.count("context_length"),
        "rms_norm_eps": meta.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(meta),
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": in_any_layer(tensors, "attn_output.bias"),
        "mlp_bias": in_any_layer(tensors, "ffn_down.bias", "ffn_down_shexp.bias"),
    }


def llama(meta: ModelConfig, tensors: Tensors) -> Json:
    """Mixtral is stored as a Llama with experts."""
    if meta.index("expert_count", 0):
        return decoder("mixtral", meta, tensors) | experts(meta)
    return decoder("llama", meta, tensors)


def mistral3(meta: ModelConfig, tensors: Tensors) -> Json:
    """Ministral 3 scales its queries by position. Mistral Small 3 does not, and is a Llama."""
    if not (beta := meta.amount("attention.temperature_scale")):
        return llama(meta, tensors)
    config = decoder("ministral3", meta, tensors)
    original = meta.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    config["rope_parameters"] |= {"llama_4_scaling_beta": beta, "original_max_position_embeddings": original}
    return config


def smollm3(meta: ModelConfig, tensors: Tensors) -> Json:
    """Despite its name, no_rope_layers has 1 for a layer that rotates."""
    rotates = layer_flags(meta, "attention.rope_pattern", 4)
    return decoder("smollm3", meta, tensors) | {"no_rope_layers": [*map(int, rotates)]}


def qwen3_moe(meta: ModelConfig, tensors: Tensors) -> Json:
    config = decoder("qwen3_moe", meta, tensors) | experts(meta)
    return config | {
        "moe_intermediate_size": meta.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def granite(meta: ModelConfig, tensors: Tensors) -> Json:
    if not meta.flag("rope.scaling.finetuned", True):
        meta.refuse("rope.scaling.finetuned", "in Granite that switches the rotary positions off")
    kv_heads = "attention.head_count_kv"
    if kv_heads in meta:  # A Granite 4 without Mamba-2 is stored as a Granite 3, but lists each layer's.
        meta = meta.with_values({kv_heads: _two_counts(meta, kv_heads, [False] * layer_count(meta))[0]})
    config, shared = decoder("granite", meta, tensors), meta.index("expert_shared_feed_forward_length", 0)
    if meta.index("expert_count", 0):
        config |= experts(meta) | {"model_type": "granitemoe", "shared_intermediate_size": shared}
    elif shared:  # In Granite 4, that is the only MLP.
        config["intermediate_size"] = shared
    return config | {
        "attention_multiplier": meta.amount("attention.scale") or config["head_dim"] ** -0.5,
        "embedding_multiplier": meta.amount("embedding_scale") or 1,
        "residual_multiplier": meta.amount("residual_scale") or 1,
        "logits_scaling": meta.number("logit_scale"),
    }


def gpt_oss(meta: ModelConfig, tensors: Tensors) -> Json:
    config = decoder("gpt_oss", meta, tensors) | experts(meta)
    rope = {"truncate": False} | config["rope_parameters"]  # Early files do not say.
    if meta.number("rope.freq_base_swa", rope["rope_theta"]) != rope["rope_theta"]:
        meta.refuse("rope.freq_base_swa", "all layers must rotate alike")
    return config | {
        "intermediate_size": meta.count("expert_feed_forward_length"),
        "sliding_window": meta.count("attention.sliding_window"),
        "layer_types": layer_types(layer_flags(meta, "attention.sliding_window_pattern", 2)),
        "rope_parameters": rope,
        "swiglu_limit": 7.0,
    }


def phi3(meta: ModelConfig, tensors: Tensors) -> Json:
    share, is_long = turning_share(meta), "rope_factors_long.weight" in tensors
    own = ["dimension_count", *(("scaling.attn_factor", "scaling.type", "scaling.factor") if is_long else ())]
    config = decoder("phi3", meta.with_values({f"rope.{key}": None for key in own}), tensors)
    rope = config["rope_parameters"] | {"partial_rotary_factor": share}
    turning = int(share * config["head_dim"])
    original = meta.count("rope.scaling.original_context_length", config["max_position_embeddings"])
    if is_long:
        rope |= {"rope_type": "longrope", "attention_factor": meta.number("rope.scaling.attn_factor", 1)}
        for kind in ("long", "short"):
            rope[f"{kind}_factor"] = _rope_factors(meta, tensors, f"rope_factors_{kind}", turning // 2)
    return config | {
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": meta.index("attention.sliding_window", 0) or None,
    }


def gemma3(meta: ModelConfig, tensors: Tensors) -> Json:
    config = decoder("gemma3_text", meta, tensors)
    # The file does not state the scale of the scores. Only the 27B's is not a head's size.
    is_27b, window = config["num_hidden_layers"] == 62, meta.index("attention.sliding_window", 0)
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {
        "use_bidirectional_attention": config["is_causal"] is False or None,
        "query_pre_attn_scalar": scalar,
        "sliding_window": window or config["max_position_embeddings"],
        "sliding_window_pattern": meta.count("attention.sliding_window_pattern", 6) if window else 1,
        "rope_local_base_freq": meta.number("rope.freq_base_swa", 10_000.0),
        "final_logit_softcapping": meta.amount("final_logit_softcapping") or None,
    }


def gemma4(meta: ModelConfig, tensors: Tensors) -> Json:
    """The file's plain keys are those of the layers without a window, and the config's of those with one."""
    layers, shared = layer_count(meta), meta.index("attention.shared_kv_layers", 0)
    if shared >= layers:
        meta.refuse("attention.shared_kv_layers", f"it must be less than block_count ({layers})")
    slides = layer_flags(meta, "attention.sliding_window_pattern", 6)
    if slides[-1]:
        meta.refuse("attention.sliding_window_pattern", "the last layer must have no window")
    kv_heads, full_kv_heads = _two_counts(meta, "attention.head_count_kv", [not each for each in slides])
    inner, last_inner = _two_counts(
        meta, "feed_forward_length", [n >= layers - shared for n in range(layers)]
    )
    if last_inner not in (inner, 2 * inner):
        meta.refuse("feed_forward_length", "layers that share keys must be as wide as the others, or twice")
    uniform = meta.with_values({"attention.head_count_kv": kv_heads, "feed_forward_length": inner})
    config = decoder("gemma4_text", uniform, tensors)
    head_size = _head_size(meta, "attention.key_length_swa")
    for key in ("attention.value_length_swa", "rope.dimension_count_swa"):
        if meta.count(key, head_size) != head_size:
            meta.refuse(key, f"it must be the size of a head, {head_size}")
    full = config["rope_parameters"] | _proportional_rope(meta, tensors, config["head_dim"] // 2)
    sliding = {"rope_type": "default", "rope_theta": meta.number("rope.freq_base_swa", 10_000.0)}
    keys = (name for name in tensors if name.endswith(".attn_k.weight"))
    table = tensors.get("per_layer_token_embd.weight")
    if has_experts := "blk.0.ffn_gate_inp.weight" in tensors:
        count, chosen = experts(meta).values()
        config |= {"num_experts": count, "top_k_experts": chosen}
        config["moe_intermediate_size"] = meta.count("expert_feed_forward_length")
    return config | {
        # The models with an input for each layer are the small ones, which read an image in one direction.
        "use_bidirectional_attention": None if table else "vision",
        "head_dim": head_size,
        "global_head_dim": config["head_dim"],
        "num_global_key_value_heads": full_kv_heads,
        "attention_k_eq_v": any(name.replace(".attn_k.", ".attn_v.") not in tensors for name in keys),
        "num_kv_shared_layers": shared,
        "use_double_wide_mlp": last_inner != inner,
        "layer_types": layer_types(slides),
        "sliding_window": meta.count("attention.sliding_window"),
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
        "hidden_size_per_layer_input": meta.index("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": table.shape[0] if table else config["vocab_size"],
        "enable_moe_block": has_experts,
        "final_logit_softcapping": meta.amount("final_logit_softcapping") or None,
    }


def _proportional_rope(meta: ModelConfig, tensors: Tensors, pairs: int) -> Json:
    """The converter gives a factor of 1 to each pair of channels that turns, and a huge one to the rest."""
    factors = _rope_factors(meta, tensors, "rope_freqs", pairs)
    turning = factors.count(1)
    if not turning or min(factors[turning:], default=_NEVER_TURNS) < _NEVER_TURNS:
        raise ModelError(
            f"Tensor rope_freqs.weight in {meta.file} is not that of Gemma 4's proportional RoPE"
        )
    return {"rope_type": "proportional", "partial_rotary_factor": min((turning + 0.25) / pairs, 1)}


def t5(meta: ModelConfig, tensors: Tensors) -> Json:
    """The first T5 has no gates, and scales its output for a tied head. Later ones have gates and a head."""
    is_gated, is_tied = "enc.blk.0.ffn_gate.weight" in tensors, "output.weight" not in tensors
    return {
        "model_type": "t5",
        "vocab_size": vocab_size(tensors),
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


def layer_count(meta: ModelConfig) -> int:
    if (count := meta.count("block_count")) > MOST_LAYERS:
        meta.refuse("block_count", f"the limit is {MOST_LAYERS}")
    return count


def _head_size(meta: ModelConfig, key: str = "attention.key_length") -> int:
    usual = max(meta.count("embedding_length") // meta.count("attention.head_count"), 1)
    if (size := meta.count(key, usual)) > _MOST_HEAD_SIZE:
        meta.refuse(
            key if key in meta else "embedding_length", f"a head may have at most {_MOST_HEAD_SIZE} channels"
        )
    return size


def turning_share(meta: ModelConfig) -> float:
    """The `partial_rotary_factor`. Families round its product with a head's size down."""
    head_size = _head_size(meta)
    if (turning := meta.count("rope.dimension_count", head_size)) > head_size or turning % 2:
        meta.refuse("rope.dimension_count", f"it must be even, and at most the size of a head, {head_size}")
    return min((turning + 0.5) / head_size, 1)


def in_any_layer(tensors: Tensors, *endings: str) -> bool:
    return any(name.endswith(endings) for name in tensors)


def vocab_size(tensors: Tensors) -> int:
    """The height of the embedding table. If that is missing any size will do, as tracing reports it."""
    return tensors["token_embd.weight"].shape[0] if "token_embd.weight" in tensors else 1


def rope_parameters(meta: ModelConfig) -> Json:
    """Llama 3's scaling is not here: the converter works it out, as the tensor ROPE_FACTORS."""
    rope: Json = {"rope_type": "default", "rope_theta": meta.number("rope.freq_base", 10_000.0)}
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
    if slope := meta.amount("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1, "mscale_all_dim": slope}
    # The converter gives two settings one key. Only the one that multiplies YaRN's own factor is set below 1.
    if factor := meta.amount("rope.scaling.yarn_attn_factor"):
        rope["attn_factor" if factor < 1 else "attention_factor"] = factor
    return rope


def _rope_factors(meta: ModelConfig, tensors: Tensors, name: str, count: int) -> list[float]:
    """Settings that the converter stores as a tensor. Until the file is downloaded, any will do."""
    if (tensor := tensors.get(f"{name}.weight")) is None or tensor.shape != (count,):
        raise ModelError(f"{meta.file} is damaged: it must have a tensor {name}.weight of {count} values")
    return tensor.read(slice(None)).tolist() if tensor.file.is_file() else [1.0] * count


def experts(meta: ModelConfig) -> Json:
    count, chosen = meta.count("expert_count"), meta.count("expert_used_count")
    if 3 * count * layer_count(meta) > MOST_TENSORS:
        meta.refuse("expert_count", f"the limit is {MOST_TENSORS:,} tensors in all")
    if chosen > count:
        meta.refuse("expert_used_count", f"it cannot exceed expert_count ({count})")
    if meta.amount("expert_weights_scale") not in (0, 1):
        meta.refuse("expert_weights_scale", "it must be 1")
    return {"num_local_experts": count, "num_experts_per_tok": chosen}


def layer_flags(meta: ModelConfig, key: str, period: int) -> list[bool]:
    """A flag for each layer. A file lists them, or gives a period whose last layer alone has none."""
    layers = layer_count(meta)
    if not isinstance(flags := meta.as_dict().get(key), list):
        period = meta.count(key, period)
        return [(n + 1) % period > 0 for n in range(layers)]
    if len(flags) != layers or not set(flags) <= {False, True}:
        meta.refuse(key, f"it must be true or false for each of {layers} layers")
    return [*map(bool, flags)]


def layer_types(slides: Sequence[bool]) -> list[str]:
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _two_counts(meta: ModelConfig, key: str, is_second: Sequence[bool]) -> tuple[int, int]:
    """A count for each of two kinds of layer. A file has one for all layers, or lists each layer's."""
    if not isinstance(meta.as_dict().get(key), list):
        return meta.count(key), meta.count(key)
    counts = meta.indices(key, 1 << 32)
    by_kind = dict(zip(is_second, counts, strict=False))
    if 0 in counts or counts != [by_kind.get(kind) for kind in is_second]:
        meta.refuse(key, f"it must list {len(is_second)} counts, the same for all layers of a kind")
    return by_kind.get(False, counts[0]), by_kind.get(True, counts[0])
