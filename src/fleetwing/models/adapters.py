"""Matches a LoRA adapter's file to the linear layers of a model."""

import hashlib
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.ir.ops import Attention
from fleetwing.ir.recurrent_ops import DeltaNet, StateHeads
from fleetwing.models import Model
from fleetwing.sources.adapters import (
    EXPERT_WEIGHTS,
    ON_EXPERTS,
    Adapter,
    AdapterFile,
    LoRAFactors,
    open_adapter,
)

_LEAST_COSINE = 0.5
_WRAPPERS = re.compile(r"^((language_|text_)?model\.|(backbone|(nomic_|distil)?bert|roberta|mpnet)\.)+")
_SPELLINGS = {
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    ".multimodal_embedder.": ".",
    ".block_sparse_moe.": ".mlp.",
    ".router.layer": ".router",
    ".img_projection.0": ".img_projection_up",
    ".img_projection.2": ".img_projection_down",
}
_NOMIC_SPELLINGS = {
    "encoder.": "",
    ".attn.Wqkv.": ".self_attn.",
    ".attn.out_proj": ".self_attn.o_proj",
    ".fc11": ".up_proj",
    ".fc12": ".gate_proj",
    ".fc2": ".down_proj",
}


class _Target(NamedTuple):
    """A module of the Program, as these rows of a layer that an adapter can name."""

    module: str
    weight: str  # the whole layer's
    rows: slice | NDArray[np.intp]
    columns: slice | NDArray[np.intp] = slice(None)


def read_adapter(path: Path, model: Model) -> Adapter:
    return _matched(open_adapter(path, model.program.cached_attention[0].heads.size), model)


def read_vision_lora(model: Model) -> Adapter:
    assert model.vision_lora
    return _matched(model.vision_lora.open(), model)


def descends_from(adapter: Adapter, first: Adapter) -> bool:
    """Whether it is `first`, or was trained on from it. Factors that start afresh share no direction."""
    shapes = [{name: layer.down.shape for name, layer in each.layers.items()} for each in (adapter, first)]
    if not shapes[0].items() >= shapes[1].items():
        return False
    pairs = [(adapter.layers[name].down, layer.down) for name, layer in first.layers.items()]
    products = np.sum([(np.vdot(a, b), np.vdot(a, a), np.vdot(b, b)) for a, b in pairs], axis=0, dtype=float)
    return bool(products[0] > _LEAST_COSINE * math.sqrt(products[1] * products[2]))


def stacked(first: Adapter, second: Adapter) -> Adapter:
    """The adapter that adds what both do. Their ranks lie side by side."""
    layers = first.layers | second.layers
    for name in first.layers.keys() & second.layers.keys():
        downs, ups = zip(first.layers[name], second.layers[name], strict=True)
        layers[name] = LoRAFactors(np.vstack(downs), np.hstack(ups))
    return Adapter(layers, hashlib.sha256(first.digest + second.digest).digest())


def _matched(file: AdapterFile, model: Model) -> Adapter:
    _check_other_tensors(file, model)
    targets, unread = _targets(model), _unread_layers(model)
    pooled = _pooled_layers(model)
    delta_nets = model.program.ops_of(DeltaNet)
    layers: dict[str, LoRAFactors] = {}
    digest = hashlib.sha256()
    for layer in sorted(file.layers):
        if _plain(layer) in pooled:
            raise ModelError(
                f"{file.path} adapts {layer}, which comes after the pooling. Adapters cannot change that: "
                "merge this one into the model's weights"
            )
        if not (parts := targets.get(_plain(layer))):
            if _plain(layer) in unread:
                continue  # It has no effect on the answer, and nor has its adapter.
            problem = ON_EXPERTS if EXPERT_WEIGHTS.search(layer) else "is not a linear layer of this model"
            raise ModelError(f"{file.path} adapts {layer}, which {problem}")
        factors = file.factors(layer, *model.checkpoint.tensors[parts[0].weight].shape)
        if delta_nets and delta_nets[0].heads.tiled != file.tiles_heads:
            factors = _in_order_of(delta_nets[0].heads, layer, factors)
        for part in parts:
            down = np.ascontiguousarray(factors.down[:, part.columns])
            layers[part.module] = LoRAFactors(down, factors.up[part.rows])
        for data in (f"{layer}\0{len(factors.down)}\0".encode(), factors.down.data, factors.up.data):
            digest.update(data)
    if not layers:
        raise ModelError(f"{file.path} holds no LoRA weights")
    return Adapter(layers, digest.digest())


def _in_order_of(heads: StateHeads, layer: str, factors: LoRAFactors) -> LoRAFactors:
    """Moves the value heads from the other order to that of `heads`: a folder's, or a GGUF file's."""
    grid = (heads.keys, heads.values // heads.keys)[:: 1 if heads.tiled else -1]

    def moved(rows: NDArray[np.float32]) -> NDArray[np.float32]:
        return rows.reshape(*grid, -1).swapaxes(0, 1).reshape(rows.shape)

    down, up = factors
    match layer.rpartition(".linear_attn.")[2]:
        case "in_proj_qkv":
            first = 2 * heads.keys * heads.key_size
            up = np.vstack([up[:first], moved(up[first:])])
        case "in_proj_z" | "in_proj_a" | "in_proj_b":
            up = moved(up)
        case "out_proj":
            down = moved(down.T).T
    return LoRAFactors(np.ascontiguousarray(down), np.ascontiguousarray(up))


def _targets(model: Model) -> dict[str, list[_Target]]:
    """By the `_plain` name of a layer. One that was cut, such as qkv_proj, has several."""
    targets, matrices = defaultdict(list), model.program.all_tensors("matrix")
    weights = {module: name for m in matrices for module, name in zip(m.modules, m.names, strict=False)}
    for module, weight in weights.items():
        whole, runs = model.checkpoint.cuts.get(weight, ("", ()))
        if whole == f"{module.rpartition('.')[0]}.weight":
            part = _Target(module, whole, np.concatenate(runs))
            targets[_plain(whole.removesuffix(".weight"))].append(part)
            if module.endswith("_proj"):  # `transformers` holds such a part as a layer of its own.
                targets[_plain(module)] = [_Target(module, weight, slice(None))]
        else:
            targets[_plain(module)] = [
                _Target(module, weight, model.checkpoint.row_orders.get(weight, slice(None)))
            ]
        if module.endswith(".matrix") and len(shape := _stored_shape(model, weight)) == 4:
            # A tower's patch convolution, whose matrix has the channels last.
            columns = np.moveaxis(np.arange(math.prod(shape[1:])).reshape(shape[1:]), 0, -1).ravel()
            targets[_plain(module.removesuffix(".matrix"))] = [_Target(module, weight, slice(None), columns)]
    return targets


def _stored_shape(model: Model, derived: str) -> tuple[int, ...]:
    return model.checkpoint.tensors[model.checkpoint.lineage(derived)[1]].shape


def _pooled_layers(model: Model) -> set[str]:
    """The layers of a reranker's classifier, or the head that its score is cut from."""
    pooling, head = model.program.pooling, model.program.head
    names = {each for name in (pooling.tensors if pooling else ()) for each in model.checkpoint.lineage(name)}
    layers = {_plain(name).removesuffix(".weight") for name in names}
    return layers | {*head.modules} if head and head.weights[0] in names else layers


def _unread_layers(model: Model) -> set[str]:
    """The layers of a tower that is left unread, and the keys and values of one that shares others'."""
    program, checkpoint = model.program, model.checkpoint
    used = {each for t in program.all_tensors() for name in t.names for each in checkpoint.lineage(name)}
    unread = {_plain(name).removesuffix(".weight") for name in checkpoint.tensors.keys() - used}
    queries = (program.producer(op.input) for op in program.ops_of(Attention) if not op.stores)
    paths = {_plain(m).rpartition(".")[0] for op in queries for tensor in op.tensors for m in tensor.modules}
    return unread | {f"{path}.{name}" for path in paths for name in ("k_proj", "v_proj")}


def _plain(layer: str) -> str:
    """`transformers` has moved towers and renamed routers, so adapters and weights name them apart."""
    layer = _WRAPPERS.sub("", layer)
    for spelling, plain in (_NOMIC_SPELLINGS if layer.startswith("encoder.layers.") else _SPELLINGS).items():
        layer = layer.replace(spelling, plain)
    return layer


def _check_other_tensors(file: AdapterFile, model: Model) -> None:
    """PEFT saves a copy of an adapted head's base weights, in case they were resized or trained."""
    head = model.program.head
    for name, values in file.others.items():
        if head is None or not name.endswith(f"{head.modules[0]}.base_layer.weight"):
            raise ModelError(
                f"{file.path} holds {name}; only lora_A and lora_B of linear layers are supported"
            )
        if not np.array_equal(values, model.checkpoint.read(head.weights[0])):
            raise ModelError(f"{file.path} replaces the weights of {head.modules[0]}, which is not supported")
