"""Phi-4-multimodal's vision LoRA: an adapter that is part of the model, for the requests that have an image.

The published weights hold it, and name each layer that it adapts `base_layer`. The layout of `transformers`
has it in a PEFT folder beside them. Once it is merged into the weights, there is nothing to apply.
"""

import math
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from fleetwing.errors import ModelError
from fleetwing.sources.adapters import PEFT_CONFIG, PEFT_WEIGHTS, AdapterFile, LoRAFactors, open_adapter
from fleetwing.sources.base import ModelSource
from fleetwing.sources.checkpoint import AssumedCheckpoint, Checkpoint, TensorInfo
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.safetensors import read_safetensors

_FOLDER, _KEY = "vision-lora", "vision_lora"
FILES = (f"{_FOLDER}/{PEFT_CONFIG}", f"{_FOLDER}/{PEFT_WEIGHTS}")
_BASE_LAYER = ".base_layer."
_FACTOR = re.compile(r"(.+)\.lora_([AB])\.vision\.weight")
_COPIES = {"qkv_proj.lora_A": 3, "gate_up_proj.lora_A": 2}  # A runner holds one for each part of the layer.


class VisionLoRA(NamedTuple):
    """A vision LoRA that has been found, and not read yet."""

    open: Callable[[], AdapterFile]
    nbytes: int  # as a runner holds it, in 16 bits


def needed_names(source: ModelSource) -> tuple[str, ...]:
    """The files to download. The published weights have their own copy, which a quantized one may lack."""
    model_type = source.config.as_dict().get("model_type")
    is_apart = model_type == "phi4_multimodal" or (model_type == "phi4mm" and source.is_quantized())
    return FILES if is_apart and not _is_stated_merged(source.config) else ()


def unwrap_layers(checkpoint: Checkpoint) -> None:
    """Gives each `base_layer` its plain name too."""
    for name, tensor in list(checkpoint.tensors.items()):
        if _BASE_LAYER in name and tensor.shape:
            plain = checkpoint.add_rows(name.replace(_BASE_LAYER, "."), name, range(tensor.shape[0]))
            del checkpoint.cuts[plain]  # It is a whole layer, and no part of a fused one.


def find_vision_lora(checkpoint: Checkpoint) -> VisionLoRA | None:
    """Finds the model's vision LoRA.

    None if it is merged, or the weights are not here yet. Raises ModelError if it may be missing.
    """
    source, config = checkpoint.source, checkpoint.source.config
    if inside := {name: tensor for name, tensor in checkpoint.tensors.items() if _FACTOR.fullmatch(name)}:
        settings = config.section(_KEY)
        scale = settings.number("lora_alpha") / settings.count("r")
        return VisionLoRA(partial(_InWeights, checkpoint, scale), _held_bytes(inside))
    # Only merging takes the wrappers off the layers of the published layout.
    is_wrapped = any(_BASE_LAYER in name for name in checkpoint.tensors)
    is_unwrapped = config.as_dict().get("model_type") == "phi4mm" and not is_wrapped
    if is_unwrapped or _is_stated_merged(config) or isinstance(checkpoint, AssumedCheckpoint):
        return None
    if missing := [name for name in FILES if not source.sidecar(name).is_file()]:
        raise ModelError(
            f"{source.path} has no {missing[0]}, and the model cannot read images without its vision LoRA. "
            f"Copy the folder {_FOLDER} from the base model or, if that has been merged into these weights, "
            f'set "{_KEY}": null in {config.file}'
        )
    weights = source.sidecar(FILES[1])
    return VisionLoRA(partial(open_adapter, weights, 0), _held_bytes(read_safetensors(weights).tensors))


def _is_stated_merged(config: ModelConfig) -> bool:
    """Whether it has a null there, as TensorRT Edge-LLM writes when it merges."""
    return _KEY not in config.with_defaults({_KEY: True})


def _held_bytes(factors: Mapping[str, TensorInfo]) -> int:
    def copies(name: str) -> int:
        return next((count for part, count in _COPIES.items() if part in name), 1)

    return 2 * sum(copies(name) * math.prod(tensor.shape) for name, tensor in factors.items())


class _InWeights(AdapterFile):
    """The adapter among the model's own tensors. It is large, so it is read a layer at a time."""

    def __init__(self, checkpoint: Checkpoint, scale: float) -> None:
        super().__init__(checkpoint.source.path)
        self._checkpoint, self._own_scale = checkpoint, scale
        self.layers = {found[1]: {} for name in checkpoint.tensors if (found := _FACTOR.fullmatch(name))}

    def factors(self, layer: str, outputs: int, inputs: int) -> LoRAFactors:
        checkpoint, names = self._checkpoint, {key: f"{layer}.lora_{key}.vision.weight" for key in "AB"}
        self.layers[layer] = {key: checkpoint.read(n) for key, n in names.items() if n in checkpoint.tensors}
        factors = super().factors(layer, outputs, inputs)
        self.layers[layer] = {}
        return factors

    def _scale(self, layer: str, rank: int) -> float:
        settings = self._checkpoint.source.config.section(_KEY)
        if settings.count("r") != rank:
            settings.refuse("r", f"the weights of {layer} have rank {rank}")
        return self._own_scale
