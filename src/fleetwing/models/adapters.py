"""Reads a LoRA adapter, from a PEFT folder or Edge-LLM's processed file, and checks it against a model."""

import hashlib
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.ir.ops import Linear
from fleetwing.models import Model
from fleetwing.models.gemma3 import UNREAD_TOWER
from fleetwing.sources.adapters import Adapter, LoRAFactors
from fleetwing.sources.checkpoint import FLOAT_TYPES, open_tensors
from fleetwing.sources.json_files import read_json
from fleetwing.system import expand_home

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
PROCESSED_WEIGHTS = "processed_adapter_model.safetensors"
MAX_RANK = 1024

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_WRAPPERS = re.compile(r"^((language_)?model\.)+")
# Settings that we apply, or that matter only in training or in choosing layers. Any other that is set
# may change what the adapter computes, so it is refused, including those that PEFT has yet to add.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("auto_mapping", "revision", "task_type", "inference_mode", "peft_version"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "lora_dropout"),
    *("megatron_core", "qalora_group_size", "eva_config", "runtime_config"),
    # PEFT ignores the first for linear layers. The others are read only by a way to start that is refused.
    *("fan_in_fan_out", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),
    # Early PEFT, ms-swift, and what trainers copy from a model's config.
    *("merge_weights", "lora_dtype", "swift_type", "transformers_version", "_name_or_path", "_commit_hash"),
    *("model_type", "torch_dtype", "dtype"),
}
# Notes by Unsloth, LoRA+'s learning rates, and more about the base model.
_TRAINING_PREFIXES = ("unsloth_", "lorap_", "loraplus_", "base_model_")
# The other ways to start training also change the base weights, which the adapter then depends on.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


def read_adapter(path: Path, model: Model) -> Adapter:
    file = _weights_file(expand_home(path))
    config_file = file.with_name(PEFT_CONFIG)
    is_peft = file.name == PEFT_WEIGHTS or (file.name != PROCESSED_WEIGHTS and config_file.exists())
    config = _checked(read_json(config_file), config_file) if is_peft else None
    shapes = _layer_shapes(model)
    own_names = {_plain(layer): layer for layer in shapes}
    has_tower = any(_plain(tensor).startswith(UNREAD_TOWER) for tensor in model.checkpoint.tensors)
    skips_tower = has_tower and model.program.encoder is None
    layers = {}
    digest = hashlib.sha256()
    for layer, factors in sorted(_read_factors(file, model).items()):
        if skips_tower and _plain(layer).startswith(UNREAD_TOWER):
            continue  # A tower that is left unread has no effect on text, and nor has its adapter.
        if (own_name := own_names.get(_plain(layer))) is None:
            raise ModelError(f"{file} adapts {layer}, which is not a linear layer of this model")
        if len(factors) < 2:
            raise ModelError(f"{file} has only lora_{next(iter(factors))} for {layer}")
        # Edge-LLM stores both factors transposed, with the scale already in the second.
        down, up = (factors[key] if config else factors[key].T for key in "AB")
        outputs, inputs = shapes[own_name]
        if down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)) or not 0 < len(down) <= MAX_RANK:
            raise ModelError(
                f"{file} has shapes {list(factors['A'].shape)} and {list(factors['B'].shape)} for {layer}, "
                f"which takes {inputs} inputs and gives {outputs} (ranks go up to {MAX_RANK}); "
                "is it for another model?"
            )
        if config:
            up = up * np.float32(_scale(config, config_file, layer, len(down)))
        layers[own_name] = LoRAFactors(np.ascontiguousarray(down), np.ascontiguousarray(up))
        digest.update(f"{layer}\0{len(down)}\0".encode())
        for factor in layers[own_name]:
            if not np.isfinite(factor).all():
                raise ModelError(f"{file} holds NaN or infinity for {layer}")
            digest.update(factor.data)
    if not layers:
        raise ModelError(f"{file} holds no LoRA weights")
    return Adapter(layers, digest.digest())


def _plain(layer: str) -> str:
    """`transformers` has moved the parts of vision models, so adapters and weights name them apart."""
    return _WRAPPERS.sub("", layer)


def _weights_file(path: Path) -> Path:
    if not path.exists():
        raise ModelError(f"There is no adapter at {path}")
    if not path.is_dir():
        return path
    for name in (PEFT_WEIGHTS, PROCESSED_WEIGHTS):
        if (path / name).exists():
            return path / name
    hint = "; save it again as safetensors, not as a pickle" if (path / "adapter_model.bin").exists() else ""
    raise ModelError(f"{path} has neither {PEFT_WEIGHTS} nor {PROCESSED_WEIGHTS}{hint}")


def _checked(config: dict[str, Any], file: Path) -> dict[str, Any]:
    config.setdefault("peft_type", "LORA")
    for key, value in config.items():
        if key == "peft_type":
            supported = value == "LORA"
        elif key == "init_lora_weights":
            supported = value in _PLAIN_STARTS
        elif key.endswith("_pattern") and key != "layers_pattern":
            supported = not value or isinstance(value, dict)
        else:
            is_known = key in _UNDERSTOOD or key.startswith(_TRAINING_PREFIXES)
            supported = is_known or not value or (key, value) == ("bias", "none")
        if not supported:
            raise ModelError(
                f"{file} has {key} = {value!r}, which is not supported; only LoRA and rsLoRA are"
            )
    return config


def _scale(config: Mapping[str, Any], file: Path, layer: str, rank: int) -> float:
    def setting(key: str, patterns: str) -> float:
        try:
            found = (
                v for p, v in (config.get(patterns) or {}).items() if re.fullmatch(rf"(.*\.)?({p})", layer)
            )
            value = next(found, config.get(key, 8))
        except re.error as error:
            raise ModelError(
                f"{file} has a key in {patterns} that is not a valid pattern: {error}"
            ) from error
        if isinstance(value, bool) or not isinstance(value, int | float):
            raise ModelError(f"{file} gives {layer} {key} = {value!r}, which is not a number")
        return value

    if setting("r", "rank_pattern") != rank:
        raise ModelError(
            f"{file} gives {layer} rank {setting('r', 'rank_pattern')}, but its weights have {rank}"
        )
    return setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _layer_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    ops = (op for graph in model.program.graphs for op in graph.ops if isinstance(op, Linear))
    tensors = model.checkpoint.tensors
    return {
        layer: tensors[name].shape for op in ops for layer, name in zip(op.layers, op.weights, strict=True)
    }


def _read_factors(file: Path, model: Model) -> dict[str, dict[str, NDArray[np.float32]]]:
    import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16

    head = model.program.head
    factors: dict[str, dict[str, NDArray[np.float32]]] = {}
    with open_tensors(file) as tensors:
        for name in tensors.keys():  # noqa: SIM118 - not a dict
            view = tensors.get_slice(name)
            if view.get_dtype() not in FLOAT_TYPES or len(view.get_shape()) != 2:
                raise ModelError(f"{file} holds {name}, which is not a floating-point matrix of plain LoRA")
            values = tensors.get_tensor(name).astype(np.float32)
            if match := _FACTOR.fullmatch(name):
                factors.setdefault(match[1], {})[match[2]] = values
            elif not name.endswith(f"{head.layers[0]}.base_layer.weight"):
                raise ModelError(
                    f"{file} holds {name}; only lora_A and lora_B of linear layers are supported"
                )
            elif not np.array_equal(values, model.checkpoint.read(head.weights[0])):
                # PEFT saves a copy of an adapted head's base weights, in case they were resized or trained.
                raise ModelError(f"{file} replaces the weights of {head.layers[0]}, which is not supported")
    return factors
