"""For each of GGUF's architectures, the names that its tensors had in `transformers`.

A table maps the name of a module, or of one tensor, to that name. N stands for a layer, and E for an expert.
"""

import re
from collections.abc import Mapping

from fleetwing.sources.base import ROPE_FACTORS

_MODULE = re.compile(r"((?:\w+\.)?\w+\.)(\d+)(\.\w+.*?)(?:\.(\d+))?")
_GATED = ("gate_proj", "up_proj", "down_proj")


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


def _llama_and(layer: Mapping[str, str]) -> dict[str, str]:
    return LLAMA | in_layers("blk", "model.layers", layer)


def _under(path: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {name: f"{path}.{module}" for name, module in modules.items()}


def _experts(block: str, router: str, modules: tuple[str, ...] = _GATED) -> dict[str, str]:
    """The router of a layer's block of experts, and the gate, up and down of each."""
    own = (f"ffn_{name}.E" for name in ("gate", "up", "down"))
    experts = {name: f"{block}experts.E.{module}" for name, module in zip(own, modules, strict=True)}
    return experts | {"ffn_gate_inp": block + router}


_T5_FEED_FORWARD = {"gate": "wi_0", "up": "wi_1", "down": "wo"}
T5 = _t5_modules()
_ATTENTION = {f"attn_{name}": f"{name}_proj" for name in "qkv"} | {"attn_output": "o_proj"}
_LLAMA_LAYER = {
    "attn_norm": "input_layernorm",
    **_under("self_attn", _ATTENTION | {f"attn_{name}_norm": f"{name}_norm" for name in "qk"}),
    "ffn_norm": "post_attention_layernorm",
    **{f"ffn_{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "rope_freqs.weight": ROPE_FACTORS,
} | in_layers("blk", "model.layers", _LLAMA_LAYER)
MIXTRAL = _llama_and(_experts("block_sparse_moe.", "gate", ("w1", "w3", "w2")))
QWEN3_MOE = _llama_and(_experts("mlp.", "gate"))
GRANITE = _llama_and(
    _experts("block_sparse_moe.", "router")
    | {"ffn_gate_up_shexp": "shared_mlp.input_linear", "ffn_down_shexp": "shared_mlp.output_linear"}
)
GPT_OSS = _llama_and(
    _experts("mlp.", "router")
    | {"attn_sinks.weight": "self_attn.sinks", "post_attention_norm": "post_attention_layernorm"}
)
PHI3 = _llama_and({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
GEMMA3 = _llama_and(_GEMMA_NORMS)
GEMMA4 = {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
} | _llama_and(
    {
        **_GEMMA_NORMS,
        **_experts("", "router.proj"),
        "ffn_gate_inp.scale": "router.scale",
        "ffn_down_exps.scale": "router.per_expert_scale",
        "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        **{f"post_ffw_norm_{n}": f"post_feedforward_layernorm_{n}" for n in (1, 2)},
        "inp_gate": "per_layer_input_gate",
        "proj": "per_layer_projection",
        "post_norm": "post_per_layer_input_norm",
        "layer_output_scale.weight": "layer_scalar",
    }
)
_STATE_SPACE = {
    "ssm_conv1d": "conv1d",
    "ssm_dt.bias": "dt_bias",
    "ssm_a": "A_log",
    "ssm_norm": "norm",
    "ssm_out": "out_proj",
}
_MAMBA2 = _STATE_SPACE | {"ssm_in": "in_proj", "ssm_d": "D"}
_DELTA_NET = {"attn_qkv": "qkv", "attn_gate": "z", "ssm_alpha": "a", "ssm_beta": "b"}
_DELTA_NET |= {"ssm_in": "qkvz", "ssm_ba": "ba"}
_QWEN_HYBRID_LAYER = {
    **_LLAMA_LAYER,
    **_under("linear_attn", _STATE_SPACE | {own: f"in_proj_{part}" for own, part in _DELTA_NET.items()}),
    **_experts("mlp.", "gate"),
    **{f"ffn_{name}_shexp": f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")},
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "post_attention_norm": "post_attention_layernorm",
}
QWEN_HYBRID = _llama_and(_QWEN_HYBRID_LAYER)
QWEN_MTP = in_layers("blk", "mtp.layers", _QWEN_HYBRID_LAYER) | {
    "blk.N.nextn.eh_proj": "mtp.fc",
    "blk.N.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "blk.N.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "blk.N.nextn.shared_head_norm": "mtp.norm",
}
LFM2 = {"token_embd_norm": "model.embedding_norm"} | _llama_and(
    {
        "attn_norm": "operator_norm",
        "attn_output": "self_attn.out_proj",
        **{f"attn_{name}_norm": f"self_attn.{name}_layernorm" for name in "qk"},
        **{f"shortconv.{name}": f"conv.{name}" for name in ("conv", "in_proj", "out_proj")},
        "ffn_norm": "ffn_norm",
        **_under("feed_forward", {"ffn_gate": "w1", "ffn_up": "w3", "ffn_down": "w2"}),
        **_experts("feed_forward.", "gate", ("w1", "w3", "w2")),
        "exp_probs_b.bias": "feed_forward.expert_bias",
    }
)
GRANITE_HYBRID = GRANITE | in_layers(
    "blk",
    "model.layers",
    _under("mamba", _MAMBA2)
    | _under("shared_mlp", {"ffn_gate_up": "input_linear", "ffn_down": "output_linear"}),
)
_NEMOTRON_EXPERTS = _experts("", "gate") | {
    **{f"ffn_{name}_shexp": f"shared_experts.{name}_proj" for name in ("up", "down")},
    "ffn_latent_down": "fc1_latent_proj",
    "ffn_latent_up": "fc2_latent_proj",
    "exp_probs_b.bias": "gate.e_score_correction_bias",
}
_NEMOTRON_MIXERS = _MAMBA2 | _ATTENTION | _NEMOTRON_EXPERTS | {"ffn_up": "up_proj", "ffn_down": "down_proj"}
NEMOTRON = {
    "token_embd": "backbone.embeddings",
    "output_norm": "backbone.norm_f",
    "output": "lm_head",
} | in_layers("blk", "backbone.layers", {"attn_norm": "norm"} | _under("mixer", _NEMOTRON_MIXERS))
# The converter folds the head's two layers into one block.
NEMOTRON_MTP = {
    f"blk.N.{own}": f"mtp.layers.{name}"
    for own, name in {
        **{f"nextn.{name}": f"0.{name}" for name in ("enorm", "hnorm", "eh_proj")},
        "attn_norm": "0.norm",
        **_under("0.mixer", _ATTENTION),
        "post_attention_norm": "1.norm",
        **_under("1.mixer", _NEMOTRON_EXPERTS),
        "nextn.shared_head_norm": "1.final_layernorm",
    }.items()
}

_BERT_EMBEDDINGS = _under(
    "embeddings",
    {"token_embd": "word_embeddings", "token_types": "token_type_embeddings", "token_embd_norm": "LayerNorm"},
)
BERT = {**_BERT_EMBEDDINGS, "position_embd": "embeddings.position_embeddings"} | in_layers(
    "blk",
    "encoder.layer",
    {
        **_under("attention.self", {"attn_q": "query", "attn_k": "key", "attn_v": "value"}),
        **_under("attention.output", {"attn_output": "dense", "attn_output_norm": "LayerNorm"}),
        "ffn_up": "intermediate.dense",
        **_under("output", {"ffn_down": "dense", "layer_output_norm": "LayerNorm"}),
    },
)
NOMIC_BERT = _BERT_EMBEDDINGS | in_layers(
    "blk",
    "layers",
    _LLAMA_LAYER
    | {"attn_output_norm": "post_attention_layernorm", "layer_output_norm": "post_mlp_layernorm"},
)
MODERN_BERT = {
    **_under("embeddings", {"token_embd": "tok_embeddings", "token_embd_norm": "norm"}),
    "output_norm": "final_norm",
    **_under("head", {"cls": "dense", "cls.norm": "norm"}),
    "cls.output": "classifier",
} | in_layers(
    "blk",
    "layers",
    {
        "attn_norm": "attn_norm",
        **_under("attn", {"attn_qkv": "Wqkv", "attn_output": "Wo"}),
        "ffn_norm": "mlp_norm",
        **_under("mlp", {"ffn_up": "Wi", "ffn_down": "Wo"}),
    },
)
