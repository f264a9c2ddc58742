"""GGUF's architectures, and how their tensors get back the names and the layout that they had.

A new family is one more entry of `ARCHITECTURES`. Most need only `configs.decoder` with their `model_type`,
and the names of their own tensors in `modules`.
"""

import re
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import NamedTuple

from fleetwing.sources.checkpoint import TensorInfo
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.gguf import configs, encoders, hybrids, modules
from fleetwing.sources.gguf.configs import Json, Tensors
from fleetwing.sources.gguf.header import GGUFHeader
from fleetwing.sources.gguf.modules import renamed
from fleetwing.sources.gguf.tensors import computed, some_rows, stacked, with_halves_apart

_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")


class Architecture(NamedTuple):
    """How the converter stored one family."""

    config: Callable[[ModelConfig, Tensors], Json]  # from the metadata under the architecture's name
    modules: Mapping[str, str]  # from GGUF's names to those of `transformers`
    interleaves_heads: bool = False  # The rows of queries and keys that rotate together are neighbours.
    adapter_order_varies: bool = False  # For an adapter, that depends on the version of `transformers`.
    tiles_heads: bool = False  # The value heads of recurrent layers take turns among their key heads.
    norm_offset: float = 0  # which the converter added to each norm's weights, but for ssm_norm's
    settings: tuple[str, ...] = ()  # the tensors that became part of the config
    restore: Callable[[Json, dict[str, TensorInfo]], None] | None = None  # undoes any other changes
    mtp_modules: Mapping[str, str] = {}  # for the blocks after the last layer, which N counts from 0
    fuses_attention: bool = False  # The family itself has queries, keys and values in one tensor.
    is_tower_optional: bool = False  # Many run the family for text alone, so a faulty tower must not stop it.


def translate_tensors(architecture: Architecture, config: Json, tensors: Tensors) -> dict[str, TensorInfo]:
    """A text model's tensors, with the names and the values that they had before the converter."""
    own = {name: tensor for name, tensor in tensors.items() if name not in architecture.settings}
    if not architecture.fuses_attention:
        _cut_attention(own, is_gated=config.get("attn_output_gate", False))
    for gate, up, both in joined_pairs(architecture, own):
        own[both] = stacked(both, [own.pop(gate), own.pop(up)])
    if architecture.restore:
        architecture.restore(config, own)
    translated = {}
    for name, tensor in own.items():
        if is_interleaved(architecture, name):
            tensor = with_halves_apart(tensor, config["head_dim"])
        elif architecture.norm_offset and name.endswith("norm.weight") and ".ssm_norm." not in name:
            tensor = computed([tensor], tensor.shape, lambda stored: stored - architecture.norm_offset)
        translated[_mtp_name(architecture, config, name) or renamed(name, architecture.modules)] = tensor
    return translated


def _mtp_name(architecture: Architecture, config: Json, name: str) -> str | None:
    """The name of a tensor of the multi-token-prediction head. One that is unknown stops only the head."""
    match = _BLOCK.fullmatch(name) if architecture.mtp_modules else None
    if not match or (layer := int(match[1]) - config["num_hidden_layers"]) < 0:
        return None
    if layer >= (config.get("mtp_num_hidden_layers") or config.get("num_nextn_predict_layers", 0)):
        return None
    return "mtp." + renamed(f"blk.{layer}.{match[2]}", architecture.mtp_modules).removeprefix("mtp.")


def _cut_attention(tensors: dict[str, TensorInfo], is_gated: bool) -> None:
    """Undoes the converter's --fuse-qkv. The output projection shows how many of the rows are queries."""
    for name in [name for name in tensors if ".attn_qkv." in name]:
        output = tensors.get(f"{name.partition('.attn_qkv.')[0]}.attn_output.weight")
        if output and (queries := output.shape[-1] * (1 + is_gated)) + 1 < (height := tensors[name].shape[0]):
            fused, cuts = tensors.pop(name), (0, queries, (queries + height) // 2, height)
            for part, first, end in zip("qkv", cuts, cuts[1:], strict=False):
                tensors[name.replace(".attn_qkv.", f".attn_{part}.")] = some_rows(fused, range(first, end))


def joined_pairs(architecture: Architecture, names: Collection[str]) -> list[tuple[str, str, str]]:
    """Each gate and up that the converter cut from one tensor, and the name that `modules` has for that."""
    joined = (name.removeprefix("blk.N") for name in architecture.modules if ".ffn_gate_up" in name)
    gates = tuple(f"{name.replace('_up', '')}.weight" for name in joined)
    found = (
        (gate, gate.replace("_gate", "_up"), gate.replace("_gate", "_gate_up"))
        for gate in names
        if gate.endswith(gates)
    )
    return [each for each in found if each[1] in names]


def is_interleaved(architecture: Architecture, name: str) -> bool:
    return architecture.interleaves_heads and (".attn_q." in name or ".attn_k." in name)


def architecture_of(header: GGUFHeader) -> tuple[Architecture, ModelConfig]:
    """A file's architecture, and the metadata under its name."""
    name = header.settings("general.").choice("architecture", ARCHITECTURES)
    if "prism.hadamard.version" in header.metadata:
        header.settings().refuse("prism.hadamard.version", "its weights need their inputs rotated first")
    return ARCHITECTURES[name], header.settings(f"{name}.")


_qwen_hybrid = partial(Architecture, modules=modules.QWEN_HYBRID, norm_offset=1, mtp_modules=modules.QWEN_MTP)
_qwen3_5 = partial(_qwen_hybrid, restore=hybrids.restore_qwen3_5, is_tower_optional=True, tiles_heads=True)
_NEMOTRON_H = Architecture(
    hybrids.nemotron_h,
    modules.NEMOTRON,
    interleaves_heads=True,
    restore=hybrids.restore,
    mtp_modules=modules.NEMOTRON_MTP,
)

# By `general.architecture`. Mistral is stored as "llama". Without their towers the Qwen-VLs are plain Qwens.
ARCHITECTURES = {
    "llama": Architecture(configs.llama, modules.MIXTRAL, interleaves_heads=True),
    "qwen2": Architecture(partial(configs.decoder, "qwen2"), modules.LLAMA),
    "qwen3": Architecture(partial(configs.decoder, "qwen3"), modules.LLAMA),
    "qwen3moe": Architecture(configs.qwen3_moe, modules.QWEN3_MOE),
    "qwen2vl": Architecture(partial(configs.decoder, "qwen2"), modules.LLAMA),
    "qwen3vl": Architecture(partial(configs.decoder, "qwen3"), modules.LLAMA),
    "qwen3next": _qwen_hybrid(hybrids.qwen3_next, restore=hybrids.restore_qwen3_next),
    "qwen35": _qwen3_5(partial(hybrids.qwen3_5, "qwen3_5_text")),
    "qwen35moe": _qwen3_5(partial(hybrids.qwen3_5, "qwen3_5_moe_text")),
    "gemma3": Architecture(configs.gemma3, modules.GEMMA3, norm_offset=1, is_tower_optional=True),
    "gemma4": Architecture(
        configs.gemma4, modules.GEMMA4, settings=("rope_freqs.weight",), is_tower_optional=True
    ),
    "gpt-oss": Architecture(configs.gpt_oss, modules.GPT_OSS),
    "granite": Architecture(configs.granite, modules.GRANITE, interleaves_heads=True),
    "granitemoe": Architecture(configs.granite, modules.GRANITE, interleaves_heads=True),
    "granitehybrid": Architecture(
        hybrids.granite,
        modules.GRANITE_HYBRID,
        interleaves_heads=True,
        adapter_order_varies=True,
        restore=hybrids.restore,
    ),
    "lfm2": Architecture(hybrids.lfm2, modules.LFM2, restore=hybrids.restore),
    "lfm2moe": Architecture(hybrids.lfm2_moe, modules.LFM2, restore=hybrids.restore),
    "nemotron_h": _NEMOTRON_H,
    "nemotron_h_moe": _NEMOTRON_H,
    "mistral3": Architecture(configs.mistral3, modules.MIXTRAL, interleaves_heads=True),
    "phi3": Architecture(
        configs.phi3,
        modules.PHI3,
        settings=("rope_factors_long.weight", "rope_factors_short.weight"),
        fuses_attention=True,
    ),
    "smollm3": Architecture(configs.smollm3, modules.LLAMA, interleaves_heads=True),
    "t5": Architecture(configs.t5, modules.T5),
    "bert": Architecture(encoders.bert, modules.BERT, restore=encoders.restore_bert),
    "nomic-bert": Architecture(encoders.nomic_bert, modules.NOMIC_BERT),
    "modern-bert": Architecture(encoders.modern_bert, modules.MODERN_BERT, fuses_attention=True),
    "gemma-embedding": Architecture(encoders.gemma_embedding, modules.GEMMA3, norm_offset=1),
}
