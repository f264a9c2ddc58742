"""LoRA adapters: their one form in memory, and the files that hold them, PEFT's or Edge-LLM's."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import FLOAT_TYPES
from fleetwing.sources.config import read_json
from fleetwing.sources.safetensors import read_safetensors
from fleetwing.system import expand_home

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
PROCESSED_WEIGHTS = "processed_adapter_model.safetensors"
MAX_RANK = 1024

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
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


class LoRAFactors(NamedTuple):
    """One layer's part of an adapter. It adds `x @ down.T @ up.T` to the output; `up` is already scaled."""

    down: NDArray[np.float32]  # [rank, inputs]
    up: NDArray[np.float32]  # [outputs, rank]


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter that has been matched to a model."""

    layers: dict[str, LoRAFactors]  # by their paths in the checkpoint, such as "model.layers.0.mlp.up_proj"
    digest: bytes  # of the content, so that cached blocks follow the weights and not a name


class AdapterFile:
    """A stored adapter: a PEFT folder, or Edge-LLM's processed file. Layers go by the file's names."""

    def __init__(self, path: Path) -> None:
        self.path = file = _weights_file(expand_home(path))
        self._config_file = config = file.with_name(PEFT_CONFIG)
        is_peft = file.name == PEFT_WEIGHTS or (file.name != PROCESSED_WEIGHTS and config.exists())
        self._config = _checked(read_json(config), config) if is_peft else None
        self.layers: dict[str, dict[str, NDArray[np.float32]]] = {}  # the matrices "A" and "B" of each
        self.others: dict[str, NDArray[np.float32]] = {}  # the matrices that are no factors
        for name, tensor in read_safetensors(file).tensors.items():
            if tensor.dtype not in FLOAT_TYPES or len(tensor.shape) != 2:
                raise ModelError(f"{file} holds {name}, which is not a floating-point matrix of plain LoRA")
            values = tensor.map().astype(np.float32)
            if match := _FACTOR.fullmatch(name):
                self.layers.setdefault(match[1], {})[match[2]] = values
            else:
                self.others[name] = values

    def factors(self, layer: str, outputs: int, inputs: int) -> LoRAFactors:
        """A layer's factors, checked against the shape that it has in the model."""
        file, stored = self.path, self.layers[layer]
        if len(stored) < 2:
            raise ModelError(f"{file} has only lora_{next(iter(stored))} for {layer}")
        # Edge-LLM stores both factors transposed, with the scale already in the second.
        down, up = (stored[key] if self._config else stored[key].T for key in "AB")
        if down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)) or not 0 < len(down) <= MAX_RANK:
            raise ModelError(
                f"{file} has shapes {list(stored['A'].shape)} and {list(stored['B'].shape)} for {layer}, "
                f"which takes {inputs} inputs and gives {outputs} (ranks go up to {MAX_RANK}); "
                "is it for another model?"
            )
        if self._config:
            up = up * np.float32(_scale(self._config, self._config_file, layer, len(down)))
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise ModelError(f"{file} holds NaN or infinity for {layer}")
        return LoRAFactors(np.ascontiguousarray(down), np.ascontiguousarray(up))


def adapter_files(path: Path) -> list[Path]:
    """The files that identify the adapter at `path`, in the order that stored fingerprints depend on."""
    if path.is_dir():
        return [*sorted(path.glob(f"*{PEFT_WEIGHTS}")), *path.glob(PEFT_CONFIG)]
    return [path, *path.parent.glob(PEFT_CONFIG)]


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
