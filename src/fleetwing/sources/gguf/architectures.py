"""GGUF's architectures, and the names and the layout that their tensors had in `transformers`.

A new family is one more entry of `ARCHITECTURES`. Most need only `configs.decoder` with their `model_type`,
and the names of their own tensors.
"""

import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from fleetwing.sources.base import ROPE_FACTORS
from fleetwing.sources.checkpoint import TensorInfo
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf import configs
from fleetwing.sources.gguf.configs import Json, Tensors
from fleetwing.sources.gguf.header import Header
from fleetwing.sources.gguf.tensors import computed, some_rows, stacked, with_halves_apart

_MODULE = re.compile(r"((?:\w+\.)?\w+\.)(\d+)(\.\w+.*?)(?:\.(\d+))?")
_GATED = ("gate_proj", "up_proj", "down_proj")


class Architecture(NamedTuple):
    """How the converter stored one family."""

    config: Callable[[ModelConfig, Tensors], Json]  # from the metadata under the architecture's name
    modules: Mapping[str, str]  # from GGUF's names to those of `transformers`. N is a layer, and E an expert
    interleaves_heads: bool = False  # The rows of queries and keys that rotate together are neighbours.
    norm_offset: float = 0  # which the converter added to each norm's weights
    settings: tuple[str, ...] = ()  # the tensors that became part of the config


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
    own = {name: tensor for name, tensor in tensors.items() if name not in architecture.settings}
    if "blk.N.attn_qkv" not in architecture.modules:
        _cut_attention(own)
    if "blk.N.ffn_gate_up_shexp" in architecture.modules:
        _join_shared_experts(own)
    translated = {}
    for name, tensor in own.items():
        if is_interleaved(architecture, name):
            tensor = with_halves_apart(tensor, config["head_dim"])
        elif architecture.norm_offset and name.endswith("norm.weight"):
            tensor = computed([tensor], tensor.shape, lambda stored: stored - architecture.norm_offset)
        translated[renamed(name, architecture.modules)] = tensor
    return translated


def _cut_attention(tensors: dict[str, TensorInfo]) -> None:
    """Undoes the converter's --fuse-qkv. The output projection shows how many of the rows are queries."""
    for name in [name for name in tensors if ".attn_qkv." in name]:
        output = tensors.get(f"{name.partition('.attn_qkv.')[0]}.attn_output.weight")
        if output and (queries := output.shape[-1]) + 1 < (height := tensors[name].shape[0]):
            fused, cuts = tensors.pop(name), (0, queries, (queries + height) // 2, height)
            for part, first, end in zip("qkv", cuts, cuts[1:], strict=False):
                tensors[name.replace(".attn_qkv.", f".attn_{part}.")] = some_rows(fused, range(first, end))


def _join_shared_experts(tensors: dict[str, TensorInfo]) -> None:
    for gate in [name for name in tensors if ".ffn_gate_shexp." in name]:
        up, both = (gate.replace("_gate_", part) for part in ("_up_", "_gate_up_"))
        if up in tensors:
            tensors[both] = stacked(both, [tensors.pop(gate), tensors.pop(up)])


def is_interleaved(architecture: Architecture, name: str) -> bool:
    return architecture.interleaves_heads and (".attn_q." in name or ".attn_k." in name)


def architecture_of(header: Header) -> tuple[Architecture, ModelConfig]:
    """A file's architecture, and the metadata under its name."""
    name = header.settings("general.").choice("architecture", ARCHITECTURES)
    if "prism.hadamard.version" in header.metadata:
        header.settings().refuse("prism.hadamard.version", "its weights need their inputs rotated first")
    return ARCHITECTURES[name], header.settings(f"{name}.")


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
    return _LLAMA | in_layers("blk", "model.layers", layer)


def _experts(block: str, router: str, modules: tuple[str, ...] = _GATED) -> dict[str, str]:
    """The router of a layer's block of experts, and the gate, up and down of each."""
    own = (f"ffn_{name}.E" for name in ("gate", "up", "down"))
    experts = {name: f"{block}experts.E.{module}" for name, module in zip(own, modules, strict=True)}
    return experts | {"ffn_gate_inp": block + router}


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
_MIXTRAL = _llama_and(_experts("block_sparse_moe.", "gate", ("w1", "w3", "w2")))
_QWEN3_MOE = _llama_and(_experts("mlp.", "gate"))
_GRANITE = _llama_and(
    _experts("block_sparse_moe.", "router")
    | {"ffn_gate_up_shexp": "shared_mlp.input_linear", "ffn_down_shexp": "shared_mlp.output_linear"}
)
_GPT_OSS = _llama_and(
    _experts("mlp.", "router")
    | {"attn_sinks.weight": "self_attn.sinks", "post_attention_norm": "post_attention_layernorm"}
)
_PHI3 = _llama_and({"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"})
_GEMMA_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GEMMA4 = {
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

# By `general.architecture`. Mistral is stored as "llama". Without their towers the Qwen-VLs are plain Qwens.
ARCHITECTURES = {
    "llama": Architecture(configs.llama, _MIXTRAL, interleaves_heads=True),
    "qwen2": Architecture(partial(configs.decoder, "qwen2"), _LLAMA),
    "qwen3": Architecture(partial(configs.decoder, "qwen3"), _LLAMA),
    "qwen3moe": Architecture(configs.qwen3_moe, _QWEN3_MOE),
    "qwen2vl": Architecture(partial(configs.decoder, "qwen2"), _LLAMA),
    "qwen3vl": Architecture(partial(configs.decoder, "qwen3"), _LLAMA),
    "gemma3": Architecture(configs.gemma3, _llama_and(_GEMMA_NORMS), norm_offset=1),
    "gemma4": Architecture(configs.gemma4, _GEMMA4, settings=("rope_freqs.weight",)),
    "gpt-oss": Architecture(configs.gpt_oss, _GPT_OSS),
    "granite": Architecture(configs.granite, _GRANITE, interleaves_heads=True),
    "granitemoe": Architecture(configs.granite, _GRANITE, interleaves_heads=True),
    "mistral3": Architecture(configs.mistral3, _MIXTRAL, interleaves_heads=True),
    "phi3": Architecture(
        configs.phi3, _PHI3, settings=("rope_factors_long.weight", "rope_factors_short.weight")
    ),
    "smollm3": Architecture(configs.smollm3, _LLAMA, interleaves_heads=True),
    "t5": Architecture(configs.t5, _t5_modules()),
}
