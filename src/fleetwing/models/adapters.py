"""Matches a LoRA adapter's file to the linear layers of a model."""

import hashlib
import re
from pathlib import Path

import numpy as np

from fleetwing.errors import ModelError
from fleetwing.models import Model
from fleetwing.sources.adapters import Adapter, AdapterFile, LoRAFactors, open_adapter

_WRAPPERS = re.compile(r"^((language_|text_)?model\.)+")


def read_adapter(path: Path, model: Model) -> Adapter:
    file = open_adapter(path, model.program.cached_attention[0].heads.size)
    _check_other_tensors(file, model)
    matrices = model.program.all_tensors("matrix")
    weights = {module: name for m in matrices for module, name in zip(m.modules, m.names, strict=False)}
    own_names = {_plain(layer): layer for layer in weights}
    unread = _unread_tensors(model)
    layers = {}
    digest = hashlib.sha256()
    for layer in sorted(file.layers):
        if (own_name := own_names.get(_plain(layer))) is None:
            if f"{_plain(layer)}.weight" in unread:
                continue  # A tower that is left unread has no effect, and nor has its adapter.
            raise ModelError(f"{file.path} adapts {layer}, which is not a linear layer of this model")
        down, up = file.factors(layer, *model.checkpoint.tensors[weights[own_name]].shape)
        up = up[model.checkpoint.row_orders.get(weights[own_name], slice(None))]
        layers[own_name] = LoRAFactors(down, up)
        for part in (f"{layer}\0{len(down)}\0".encode(), down.data, up.data):
            digest.update(part)
    if not layers:
        raise ModelError(f"{file.path} holds no LoRA weights")
    return Adapter(layers, digest.digest())


def _plain(layer: str) -> str:
    """`transformers` has moved the parts of vision models, so adapters and weights name them apart."""
    return _WRAPPERS.sub("", layer).replace("vision_tower.vision_model.", "vision_tower.")


def _unread_tensors(model: Model) -> set[str]:
    """The plain names of the checkpoint's tensors that no op depends on."""
    checkpoint, names = model.checkpoint, (name for t in model.program.all_tensors() for name in t.names)
    read = {each for name in names for each in checkpoint.lineage(name)}
    return set(map(_plain, checkpoint.tensors.keys() - read))


def _check_other_tensors(file: AdapterFile, model: Model) -> None:
    """PEFT saves a copy of an adapted head's base weights, in case they were resized or trained."""
    head = model.program.head
    for name, values in file.others.items():
        if not name.endswith(f"{head.modules[0]}.base_layer.weight"):
            raise ModelError(
                f"{file.path} holds {name}; only lora_A and lora_B of linear layers are supported"
            )
        if not np.array_equal(values, model.checkpoint.read(head.weights[0])):
            raise ModelError(f"{file.path} replaces the weights of {head.modules[0]}, which is not supported")
