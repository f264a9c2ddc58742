"""The architectures with recurrent layers: their configs, and their tensors as `transformers` has them.

The functions for configs take what those of `configs` take. The `restore` functions change a table of tensors
that still has the file's names, and leave a tensor of a wrong shape for tracing to refuse.
"""

import math
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.base import TILED_KEY
from fleetwing.sources.checkpoint import TensorInfo
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf import configs
from fleetwing.sources.gguf.configs import Json, Tensors
from fleetwing.sources.gguf.tensors import computed, gathered, some_rows

_KV_HEADS, _MTP_LAYERS = "attention.head_count_kv", "nextn_predict_layers"
_SIGMOID = 2  # as `expert_gating_func`


def qwen3_next(meta: ModelConfig, tensors: Tensors) -> Json:
    return _qwen("qwen3_next", meta, tensors)


def qwen3_5(model_type: str, meta: ModelConfig, tensors: Tensors) -> Json:
    """The value heads stay in the converter's order, as the columns of a quantized matrix cannot move."""
    return _qwen(model_type, meta, tensors) | {TILED_KEY: True}


def _qwen(model_type: str, meta: ModelConfig, tensors: Tensors) -> Json:
    layers, mtp_layers = _own_and_mtp_layers(meta, tensors)
    key = "attention.recurrent_layers"
    recurrent = configs.layer_flags(meta, key if key in meta else "full_attention_interval", 4)
    own: Json = {"block_count": layers, "rope.dimension_count": None}
    experts: Json = {}
    if model_type != "qwen3_5_text":
        count, chosen = configs.experts(meta).values()
        own["feed_forward_length"] = meta.count("feed_forward_length", 1)  # which no layer may have
        experts = {
            "num_experts": count,
            "num_experts_per_tok": chosen,
            "moe_intermediate_size": meta.count("expert_feed_forward_length"),
            "shared_expert_intermediate_size": meta.count("expert_shared_feed_forward_length"),
        }
    config = configs.decoder(model_type, meta.with_values(own), tensors) | experts
    config["rope_parameters"]["partial_rotary_factor"] = configs.turning_share(meta)
    keys = "linear_num_value_heads", "linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim"
    return config | {
        **dict(zip(keys, _state_heads(meta), strict=True)),
        "linear_conv_kernel_dim": meta.count("ssm.conv_kernel"),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "attn_output_gate": True,
        "mtp_num_hidden_layers": mtp_layers,
    }


def lfm2(meta: ModelConfig, tensors: Tensors) -> Json:
    if meta.index("attention.sliding_window", 0):
        meta.refuse("attention.sliding_window", "this family attends to the whole context")
    meta, kinds = _with_layer_types(meta, "conv")
    config = configs.decoder("lfm2", meta, tensors)
    return config | {
        "layer_types": kinds,
        "norm_eps": config["rms_norm_eps"],
        "conv_L_cache": meta.count("shortconv.l_cache"),
        "conv_bias": configs.in_any_layer(tensors, "shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": False,
    }


def lfm2_moe(meta: ModelConfig, tensors: Tensors) -> Json:
    count, chosen, scale = _sigmoid_experts(meta)
    return lfm2(meta, tensors) | {
        "model_type": "lfm2_moe",
        "num_dense_layers": meta.index("leading_dense_block_count", 0),
        "num_experts": count,
        "num_experts_per_tok": chosen,
        "routed_scaling_factor": scale,
        "moe_intermediate_size": meta.count("expert_feed_forward_length"),
        "use_expert_bias": configs.in_any_layer(tensors, "exp_probs_b.bias"),
    }


def granite(meta: ModelConfig, tensors: Tensors) -> Json:
    """The key rope.scaling.finetuned says whether its attention has rotary positions."""
    meta, kinds = _with_layer_types(meta, "linear_attention")
    config = configs.granite(meta.with_values({"rope.scaling.finetuned": None}), tensors)
    heads = _state_heads(meta)
    expansion, rest = divmod(meta.count("ssm.inner_size"), config["hidden_size"])
    if rest:
        meta.refuse("ssm.inner_size", f"it must be a multiple of embedding_length ({config['hidden_size']})")
    return {"num_local_experts": 0, "shared_intermediate_size": config["intermediate_size"]} | {
        **config,
        **dict(zip(("mamba_n_heads", "mamba_n_groups", "mamba_d_state", "mamba_d_head"), heads, strict=True)),
        "model_type": "granitemoehybrid",
        "layer_types": kinds,
        "position_embedding_type": "rope" if meta.flag("rope.scaling.finetuned", True) else "nope",
        "mamba_expand": expansion,
        "mamba_d_conv": meta.count("ssm.conv_kernel"),
        "mamba_conv_bias": configs.in_any_layer(tensors, "ssm_conv1d.bias"),
        "mamba_proj_bias": configs.in_any_layer(tensors, "ssm_in.bias"),
    }


def nemotron_h(meta: ModelConfig, tensors: Tensors) -> Json:
    """The tensors tell which layers are MLPs. The converter can leave those out of feed_forward_length."""
    layers, mtp_layers = _own_and_mtp_layers(meta, tensors)
    if mtp_layers > 1:
        meta.refuse(_MTP_LAYERS, "this family's head is one block")
    meta, kinds = _with_layer_types(meta, "linear_attention")
    inner = 1
    for layer in range(layers):
        if up := tensors.get(f"blk.{layer}.ffn_up.weight"):
            kinds[layer], inner = "mlp", up.shape[0]
        elif f"blk.{layer}.ffn_gate_inp.weight" in tensors:
            kinds[layer] = "moe"
    rms = "attention.layer_norm_rms_epsilon"
    epsilon = meta.number(rms if rms in meta else "attention.layer_norm_epsilon")
    own = {"block_count": layers, "feed_forward_length": inner, "rope.dimension_count": None, rms: epsilon}
    config = configs.decoder("nemotron_h", meta.with_values(own), tensors)
    keys = "mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim"
    return config | {
        **dict(zip(keys, _state_heads(meta), strict=True)),
        **(_nemotron_experts(meta) if "moe" in kinds or mtp_layers else {}),
        "layers_block_type": kinds[:layers],
        "layer_norm_epsilon": epsilon,
        "conv_kernel": meta.count("ssm.conv_kernel"),
        "use_conv_bias": configs.in_any_layer(tensors, "ssm_conv1d.bias"),
        "use_bias": configs.in_any_layer(tensors, "ssm_in.bias"),
        "num_nextn_predict_layers": mtp_layers,
        "mtp_layers_block_type": ["full_attention", "moe"],
    }


def _nemotron_experts(meta: ModelConfig) -> Json:
    count, chosen, scale = _sigmoid_experts(meta)
    return {
        "n_routed_experts": count,
        "num_experts_per_tok": chosen,
        "routed_scaling_factor": scale,
        "norm_topk_prob": meta.flag("expert_weights_norm", False),
        "moe_intermediate_size": meta.count("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": meta.count("expert_shared_feed_forward_length"),
        "moe_latent_size": meta.index("moe_latent_size", 0) or None,
    }


def _sigmoid_experts(meta: ModelConfig) -> tuple[int, int, float]:
    """How many experts there are, how many a token takes, and what multiplies their sum."""
    if meta.index("expert_gating_func", _SIGMOID) != _SIGMOID:
        meta.refuse("expert_gating_func", f"this family's router has sigmoids, which is {_SIGMOID}")
    if meta.index("expert_group_count", 1) > max(meta.index("expert_group_used_count", 1), 1):
        meta.refuse("expert_group_count", "a router chooses among all experts, not among groups of them")
    count, chosen = configs.experts(meta.with_values({"expert_weights_scale": None})).values()
    return count, chosen, meta.amount("expert_weights_scale") or 1


def _own_and_mtp_layers(meta: ModelConfig, tensors: Tensors) -> tuple[int, int]:
    """`block_count` includes the multi-token-prediction head's layers, even if a file leaves those out."""
    blocks, extra = configs.layer_count(meta), meta.index(_MTP_LAYERS, 0)
    if extra >= blocks:
        meta.refuse(_MTP_LAYERS, f"it must be less than block_count ({blocks})")
    has_head = f"blk.{blocks - extra}.nextn.eh_proj.weight" in tensors
    if has_head and "blk.0.attn_norm.weight" not in tensors:
        raise ModelError(
            f"{meta.file} holds only a multi-token-prediction head, which cannot be a model or a draft "
            "model. A head is used if it is in the model's own file"
        )
    return blocks - extra, extra * has_head


def _with_layer_types(meta: ModelConfig, recurrent: str) -> tuple[ModelConfig, list[str]]:
    """A file lists each layer's KV heads, with 0 where it has no attention. Also gives it with one count."""
    counts, layers = meta.indices(_KV_HEADS, 1 << 32), configs.layer_count(meta)
    if len(counts) != layers or len(set(counts) - {0}) != 1:
        meta.refuse(_KV_HEADS, f"it must list {layers} counts, the same for each layer with attention")
    return meta.with_values({_KV_HEADS: max(counts)}), ["full_attention" if n else recurrent for n in counts]


def _state_heads(meta: ModelConfig) -> tuple[int, int, int, int]:
    """The numbers of value heads and of key heads, and the sizes of a key and of a value."""
    values, keys = meta.count("ssm.time_step_rank"), meta.count("ssm.group_count")
    size, rest = divmod(meta.count("ssm.inner_size"), values)
    for key, is_uneven in ("ssm.inner_size", rest), ("ssm.group_count", values % keys):
        if is_uneven:
            meta.refuse(key, f"it does not fit the {values} heads of ssm.time_step_rank")
    return values, keys, meta.count("ssm.state_size"), size


def restore(config: Json, tensors: dict[str, TensorInfo]) -> None:
    """Undoes the shapes that suit ggml's operators, and takes the rates of decay back to logarithms."""
    for name, tensor in tensors.items():
        kind, flat = name.split(".", 2)[-1], (math.prod(tensor.shape),)
        if kind == "ssm_a":
            tensors[name] = computed([tensor], flat, partial(_log_rates, name, tensor))
        elif kind in ("ssm_d", "ssm_norm.weight"):
            tensors[name] = computed([tensor], flat, np.asarray)
        elif kind == "ffn_gate_inp_shexp.weight":
            tensors[name] = computed([tensor], (1, *flat), np.asarray)
        elif kind in ("ssm_conv1d.weight", "shortconv.conv.weight") and len(tensor.shape) == 2:
            tensors[name] = computed([tensor], (tensor.shape[0], 1, tensor.shape[1]), np.asarray)


def _log_rates(name: str, tensor: TensorInfo, negated: NDArray[np.float32]) -> NDArray[np.float32]:
    if (negated > 0).any():
        raise ModelError(f"Tensor {name} has values above 0, so states would grow; {tensor.file} is damaged")
    return np.log(np.maximum(-negated, np.finfo(np.float32).tiny))


def restore_qwen3_5(config: Json, tensors: dict[str, TensorInfo]) -> None:
    """Newer files of the dense models stack the projections that read the same input."""
    restore(config, tensors)
    heads = config["linear_num_value_heads"]
    for path in _layer_paths(config):
        _cut_last_rows(tensors, path, "ssm_beta_alpha", "ssm_beta", "ssm_alpha", heads)
        values = heads * config["linear_value_head_dim"]
        _cut_last_rows(tensors, path, "attn_qkv_gate", "attn_qkv", "attn_gate", values)
        # These are one product, and too short to be cut between two types. In fp32 they lose nothing.
        names = f"{path}.ssm_beta.weight", f"{path}.ssm_alpha.weight"
        gates = {name: tensors[name] for name in names if name in tensors}
        if len({gate.dtype for gate in gates.values()}) > 1:
            tensors |= {name: computed([gate], gate.shape, np.asarray) for name, gate in gates.items()}


def _cut_last_rows(
    tensors: dict[str, TensorInfo], path: str, both: str, first: str, last: str, rows: int
) -> None:
    if (whole := tensors.get(f"{path}.{both}.weight")) and (height := whole.shape[0]) > rows:
        del tensors[f"{path}.{both}.weight"]
        tensors[f"{path}.{first}.weight"] = some_rows(whole, range(height - rows))
        tensors[f"{path}.{last}.weight"] = some_rows(whole, range(height - rows, height))


def restore_qwen3_next(config: Json, tensors: dict[str, TensorInfo]) -> None:
    """Early files have `ssm_in`, with all the rows of a key head together. Later ones sort them by kind."""
    restore(config, tensors)
    heads = config["linear_num_key_heads"]
    keys = heads * config["linear_key_head_dim"]
    values = config["linear_num_value_heads"] * config["linear_value_head_dim"]
    shapes = [(rows, config["hidden_size"]) for rows in (2 * keys + values, values)]

    def order() -> NDArray[np.intp]:
        kinds = np.split(np.arange(2 * (keys + values)), [keys, 2 * keys, 2 * keys + values])
        return np.hstack([rows.reshape(heads, -1) for rows in kinds]).ravel()

    for path in _layer_paths(config):
        names = f"{path}.attn_qkv.weight", f"{path}.attn_gate.weight"
        if all(name in tensors for name in names):
            if [tensors[name].shape for name in names] != shapes:
                raise ModelError(
                    f"Tensors {' and '.join(names)} do not fit the sizes under ssm; "
                    f"{tensors[names[0]].file} is damaged"
                )
            tensors[f"{path}.ssm_in.weight"] = gathered([tensors.pop(name) for name in names], order())


def _layer_paths(config: Json) -> list[str]:
    return [f"blk.{layer}" for layer in range(config["num_hidden_layers"])]
