"""LoRA adapters: their one form in memory, and the files that hold them, PEFT's, Edge-LLM's or GGUF."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import FLOAT_TYPES
from fleetwing.sources.config import read_json
from fleetwing.sources.gguf.architectures import architecture_of, is_interleaved, joined_pairs
from fleetwing.sources.gguf.header import is_gguf, read_header
from fleetwing.sources.gguf.modules import renamed
from fleetwing.sources.gguf.tensors import read_tensors, with_halves_apart
from fleetwing.sources.safetensors import read_safetensors
from fleetwing.system import expand_home

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = "adapter_model.safetensors"
PROCESSED_WEIGHTS = "processed_adapter_model.safetensors"
MAX_RANK = 1024
EXPERT_WEIGHTS = re.compile(r"(^|\.)experts\b|block_sparse_moe\.(in|out)put_linear")
ON_EXPERTS = "belongs to the experts. Adapters cannot change those: merge this one into the model's weights"

_FACTOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_GGUF_FACTOR = re.compile(r"(.+\.weight)\.lora_([ab])")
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

    @property
    def held_bytes(self) -> int:
        """Its size in a runner, which holds the factors in 16 bits."""
        return 2 * sum(each.down.size + each.up.size for each in self.layers.values())


class AdapterFile(ABC):
    """A stored adapter. Layers go by their names in `transformers`, as the file has or implies them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.layers: dict[str, dict[str, NDArray[np.float32]]] = {}  # the matrices "A" and "B" of each
        self.others: dict[str, NDArray[np.float32]] = {}  # the matrices that are no factors
        self.tiles_heads = False  # whether value heads are in the order of Qwen3.5's GGUF files

    def factors(self, layer: str, outputs: int, inputs: int) -> LoRAFactors:
        """A layer's factors, checked against the shape that it has in the model."""
        file, stored = self.path, self.layers[layer]
        if len(stored) < 2:
            raise ModelError(f"{file} has only lora_{next(iter(stored))} for {layer}")
        down, up = (self._upright(stored[key]) for key in "AB")
        if down.shape[1:] != (inputs,) or up.shape != (outputs, len(down)) or not 0 < len(down) <= MAX_RANK:
            raise ModelError(
                f"{file} has shapes {list(stored['A'].shape)} and {list(stored['B'].shape)} for {layer}, "
                f"which takes {inputs} inputs and gives {outputs} (ranks go up to {MAX_RANK}); "
                "is it for another model?"
            )
        up = up * np.float32(self._scale(layer, len(down)))
        if not (np.isfinite(down).all() and np.isfinite(up).all()):
            raise ModelError(f"{file} holds NaN or infinity for {layer}")
        return LoRAFactors(np.ascontiguousarray(down), np.ascontiguousarray(up))

    def _upright(self, factor: NDArray[np.float32]) -> NDArray[np.float32]:
        """A factor as [output, input]."""
        return factor

    @abstractmethod
    def _scale(self, layer: str, rank: int) -> float: ...


class _SafetensorsAdapter(AdapterFile):
    """A PEFT folder, or Edge-LLM's processed file, whose factors are transposed and already scaled."""

    def __init__(self, file: Path) -> None:
        super().__init__(file)
        self._config_file = config = file.with_name(PEFT_CONFIG)
        is_peft = file.name == PEFT_WEIGHTS or (file.name != PROCESSED_WEIGHTS and config.exists())
        self._config = _checked(read_json(config), config) if is_peft else None
        for name, tensor in read_safetensors(file).tensors.items():
            if tensor.dtype not in FLOAT_TYPES or len(tensor.shape) not in (2, 4):
                raise ModelError(f"{file} holds {name}, which is not a floating-point matrix of plain LoRA")
            values = tensor.map().astype(np.float32)
            if match := _FACTOR.fullmatch(name):
                flat = values.shape[0], math.prod(values.shape[1:])  # A convolution's have four axes.
                self.layers.setdefault(match[1], {})[match[2]] = values.reshape(flat)
            else:
                self.others[name] = values

    def _upright(self, factor: NDArray[np.float32]) -> NDArray[np.float32]:
        return factor if self._config else factor.T

    def _scale(self, layer: str, rank: int) -> float:
        return _peft_scale(self._config, self._config_file, layer, rank) if self._config else 1


class _GGUFAdapter(AdapterFile):
    """An adapter that llama.cpp's converter made from a PEFT folder."""

    def __init__(self, file: Path, head_size: int) -> None:
        super().__init__(file)
        header = read_header(file)
        header.require_kind(["adapter"])
        settings, (architecture, _) = header.settings("adapter."), architecture_of(header)
        settings.choice("type", ["lora"])
        if "alora.invocation_tokens" in settings:
            settings.refuse("alora.invocation_tokens", "an adapter applies to every token")
        self._alpha = settings.amount("lora.alpha")
        self.tiles_heads = architecture.tiles_heads
        stored: dict[str, dict[str, NDArray[np.float32]]] = {}
        for name, tensor in read_tensors([header]).items():
            if not (match := _GGUF_FACTOR.fullmatch(name)) or len(tensor.shape) != 2:
                raise ModelError(
                    f"{file} holds {name}; only lora_a and lora_b of linear layers are supported"
                )
            if match[2] == "b" and is_interleaved(architecture, name):
                if architecture.adapter_order_varies:
                    raise ModelError(
                        f"{file} adapts {match[1]}, whose rows llama.cpp's converter writes in either of "
                        "two orders for this family. The file does not say which, so pass the PEFT folder"
                    )
                tensor = with_halves_apart(tensor, head_size)
            stored.setdefault(match[1], {})[match[2].upper()] = tensor.read(slice(None))
        for gate, up, both in joined_pairs(architecture, stored):
            if _are_halves(stored[gate], stored[up]):
                first, second = stored.pop(gate), stored.pop(up)
                stored[both] = {"A": first["A"], "B": np.vstack([first["B"], second["B"]])}
        for name, factors in stored.items():
            self.layers[renamed(name, architecture.modules).removesuffix(".weight")] = factors

    def _scale(self, layer: str, rank: int) -> float:
        return self._alpha / rank if self._alpha else 1


def _are_halves(first: Mapping[str, NDArray[np.float32]], second: Mapping[str, NDArray[np.float32]]) -> bool:
    """Whether these are the factors of one layer whose outputs were cut in two."""
    is_whole = len(first) == len(second) == 2
    return is_whole and np.array_equal(first["A"], second["A"]) and first["B"].shape == second["B"].shape


def open_adapter(path: Path, head_size: int) -> AdapterFile:
    """Reads an adapter's file or folder. GGUF orders rows by heads, whose size only the model knows."""
    file = _weights_file(expand_home(path))
    return _GGUFAdapter(file, head_size) if is_gguf(file) else _SafetensorsAdapter(file)


def adapter_files(path: Path) -> list[Path]:
    """The files that identify the adapter at `path`, in the order that stored fingerprints depend on."""
    if path.is_dir():
        return [*sorted(path.glob(f"*{PEFT_WEIGHTS}")), *path.glob(PEFT_CONFIG)]
    return [path] if is_gguf(path) else [path, *path.parent.glob(PEFT_CONFIG)]


def _weights_file(path: Path) -> Path:
    if not path.exists():
        raise ModelError(f"There is no adapter at {path}")
    if not path.is_dir():
        return path
    for name in (PEFT_WEIGHTS, PROCESSED_WEIGHTS):
        if (path / name).exists():
            return path / name
    hint = "; save it again as safetensors, not as a pickle" if (path / "adapter_model.bin").exists() else ""
    hint = hint or ("; a GGUF adapter is passed as its file" if any(path.glob("*.gguf")) else "")
    raise ModelError(f"{path} has neither {PEFT_WEIGHTS} nor {PROCESSED_WEIGHTS}{hint}")


def _checked(config: dict[str, Any], file: Path) -> dict[str, Any]:
    config.setdefault("peft_type", "LORA")
    for key, value in config.items():
        if key == "peft_type":
            supported = value == "LORA"
        elif key == "init_lora_weights":
            supported = value in _PLAIN_STARTS
        elif key == "target_parameters":
            supported = not value or _are_matrices(value, file)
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


def _are_matrices(parameters: object, file: Path) -> bool:
    """PEFT adapts a router as a parameter, with the factors of a linear layer. It does experts so too."""
    if not isinstance(parameters, list) or not all(isinstance(name, str) for name in parameters):
        return False
    for name in parameters:
        if EXPERT_WEIGHTS.search(name) or name.endswith("_proj"):
            raise ModelError(f"{file} has {name} in target_parameters, which {ON_EXPERTS}")
    return all(name.endswith("weight") for name in parameters)


def _peft_scale(config: Mapping[str, Any], file: Path, layer: str, rank: int) -> float:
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
