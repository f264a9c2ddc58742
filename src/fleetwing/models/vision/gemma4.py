"""Gemma 4's encoder: layers like its text model's, over an image of any shape, then a mean and a projection.

The unified model has no such layers, and only embeds each token's pixels.

A patch's position embedding is the sum of one for its column and one for its row. The processor finds those
under the names in POSITION_TABLES.
"""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.ir.ops import Clamp, Gate, HeadNorms, Heads, Linear, Norm, Value
from fleetwing.ir.program import Graph
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.mlp import read_activation
from fleetwing.models.vision import tower
from fleetwing.sources.checkpoint import AssumedCheckpoint, StoredTensor
from fleetwing.sources.config import ModelConfig

POSITION_TABLES = ("tower.column_positions", "tower.row_positions")  # each is [place, width]


def gemma4_encoder(config: ModelConfig, tracer: Tracer, text_width: int) -> Graph:
    vision = config.section("vision_config")
    prefix = tracer.saved_as("model.vision_tower", "vision_tower")
    width, layers = vision.count("hidden_size", 768), _Layers(vision, tracer)
    x = _embed(vision, tracer, f"{prefix}.patch_embedder", width)
    for index in range(vision.count("num_hidden_layers", 16)):
        x = layers(f"{prefix}.encoder.layers.{index}", x)

    x = tower.pool(tracer, x, vision.count("pooling_kernel_size", 3) ** 2, prefix, gain=width**0.5)
    if vision.flag("standardize", False):
        stored = [tracer.tensor(f"{prefix}.std_{name}", width) for name in ("scale", "bias")]
        bias = tracer.derive(f"{prefix}.std_offset", (width,), stored, lambda scale, bias: -scale * bias)
        x = tracer.add(Norm(tracer.value(width, x.fold), x, stored[0], 0, "scale", bias))
    return _project(vision, tracer, tracer.saved_as("model.embed_vision", "embed_vision"), x, text_width)


def gemma4_unified_encoder(config: ModelConfig, tracer: Tracer, text_width: int) -> Graph:
    """One patch is all the pixels of a token."""
    vision = config.section("vision_config")
    outer = tracer.saved_as("model.embed_vision", "embed_vision")
    path = tracer.saved_as("model.vision_embedder", "vision_embedder", outer)
    side = vision.count("patch_size", 16) * vision.count("pooling_kernel_size", 3)
    width, places = vision.count("mm_embed_dim", 3840), vision.count("mm_posemb_size", 1120)
    patches, positions = tracer.inputs(3 * side**2, width)
    tables = tracer.tensor(f"{path}.pos_embedding", places, 2, width)
    for axis, name in enumerate(POSITION_TABLES):
        tracer.derive(name, (places, width), [tables], partial(np.take, indices=axis, axis=1))
    norm = Normalization(tracer, 1e-5, "layer")
    x = tracer.linear(norm(f"{path}.patch_ln1", patches), {f"{path}.patch_dense": width}, bias=True)
    x = norm(f"{path}.pos_norm", norm(f"{path}.patch_ln2", x, residual=positions))
    return _project(vision, tracer, tracer.saved_as(f"{outer}.multimodal_embedder", outer), x, text_width)


def _project(vision: ModelConfig, tracer: Tracer, embedder: str, x: Value, text_width: int) -> Graph:
    tower.declare_constant(tracer, f"{embedder}.norm.weight", x.width, 1)
    x = tracer.norm(x, f"{embedder}.norm", vision.number("rms_norm_eps", 1e-6))
    return tracer.graph(tracer.linear(x, {f"{embedder}.embedding_projection": text_width}))


def _embed(vision: ModelConfig, tracer: Tracer, path: str, width: int) -> Value:
    patches, positions = tracer.inputs(3 * tower.square_side(vision, "patch_size", 16) ** 2, width)
    places = vision.count("position_embedding_size", 10240)
    tables = tracer.tensor(f"{path}.position_embedding_table", 2, places, width)
    for index, name in enumerate(POSITION_TABLES):
        tracer.tensor(tracer.checkpoint.add_slab(name, tables, index), places, width)
    return tracer.linear(patches, {f"{path}.input_proj": width}, residual=positions)


class _Layers:
    """The tower's layers. In the small models, each projection's input and output are clamped."""

    def __init__(self, vision: ModelConfig, tracer: Tracer) -> None:
        self._tracer, self._norm = tracer, Normalization.from_config(vision, tracer)
        self._is_clamped = vision.flag("use_clipped_linears", False)
        self._inner = vision.count("intermediate_size", 3072)
        self._activation = read_activation(vision, "gelu_pytorch_tanh", "hidden_activation")
        query, kv = vision.count("num_attention_heads", 12), vision.count("num_key_value_heads", 12)
        self._heads = heads = Heads(query, kv, vision.count("head_dim", 64))
        if query % kv:
            vision.refuse("num_key_value_heads", f"it must divide num_attention_heads ({query})")
        if heads.size % 4:
            vision.refuse("head_dim", "it must be a multiple of 4")
        self._frequencies = tower.axial_frequencies(vision, heads.size, 100.0)

    def __call__(self, path: str, x: Value) -> Value:
        norm = self._norm
        h = self._attention(f"{path}.self_attn", norm(f"{path}.input_layernorm", x))
        x = norm(f"{path}.post_attention_layernorm", h, residual=x)
        h = self._mlp(f"{path}.mlp", norm(f"{path}.pre_feedforward_layernorm", x))
        return norm(f"{path}.post_feedforward_layernorm", h, residual=x)

    def _attention(self, path: str, x: Value) -> Value:
        tracer, heads, count = self._tracer, self._heads, len(self._frequencies)
        widths = {"q": heads.query * heads.size, "k": heads.kv * heads.size, "v": heads.kv * heads.size}
        weights = {f"{path}.{n}_proj": self._weight(f"{path}.{n}_proj", w, x) for n, w in widths.items()}
        weights |= {name: self._paired(weights[name]) for name in (f"{path}.q_proj", f"{path}.k_proj")}
        if self._is_clamped:
            q, k, v = self._clamped_products(x, weights)
            qkv = tracer.join(tracer.join(q, k), v)
        else:
            qkv = self._product(x, weights)
        query, key = (self._paired(tracer.tensor(f"{path}.{n}_norm.weight", heads.size)) for n in "qk")
        h = tracer.attention(
            qkv,
            heads,
            2 * self._frequencies,
            scale=1.0,
            mask="all",
            axes=(2,) * count + (1,) * count,  # a patch's column, then its row
            norms=HeadNorms(query, key, self._norm.epsilon, values=True),
        )
        return self._project(f"{path}.o_proj", h, x.width)

    def _mlp(self, path: str, x: Value) -> Value:
        tracer, ups = self._tracer, (f"{path}.gate_proj", f"{path}.up_proj")
        if self._is_clamped:
            gate, up = self._clamped_products(x, {each: self._weight(each, self._inner, x) for each in ups})
            h = tracer.add(Gate(tracer.value(self._inner), up, gate, self._activation))
        else:
            widths = {f"{each}.linear": self._inner for each in ups}
            h = tracer.linear(x, widths, activation=self._activation, gated=True)
        return self._project(f"{path}.down_proj", h, x.width)

    def _paired(self, name: str) -> str:
        """A tensor with the two middle quarters of each head swapped.

        As stored, each half of a head turns within itself, by one axis. The op turns a channel with the one
        half a head away. A score is the same for any order that queries and keys share.
        """
        checkpoint = self._tracer.checkpoint
        shape = checkpoint.tensors[name].shape
        order = np.arange(shape[0]).reshape(-1, 2, 2, self._heads.size // 4).swapaxes(1, 2).ravel()
        return self._tracer.tensor(checkpoint.add_reordered(f"{name}.paired", name, order), *shape)

    def _weight(self, path: str, rows: int, x: Value) -> str:
        return self._tracer.tensor(f"{path}.linear.weight", rows, x.width)

    def _project(self, path: str, x: Value, width: int) -> Value:
        weights = {path: self._weight(path, width, x)}
        return self._clamped_products(x, weights)[0] if self._is_clamped else self._product(x, weights)

    def _product(self, x: Value, weights: Mapping[str, str]) -> Value:
        """The products with some projections' weights, side by side."""
        tracer, modules = self._tracer, tuple(f"{path}.linear" for path in weights)
        width = sum(tracer.checkpoint.tensors[name].shape[0] for name in weights.values())
        return tracer.add(Linear(tracer.value(width), x, tuple(weights.values()), modules=modules))

    def _clamped_products(self, x: Value, weights: Mapping[str, str]) -> list[Value]:
        """Projections of one input nearly always have the same bounds for it, and then share the clamp."""
        inputs: dict[tuple[float, float], Value] = {}
        outputs = []
        for path, weight in weights.items():
            if (bounds := self._bounds(f"{path}.input")) not in inputs:
                inputs[bounds] = self._clamp(x, *bounds)
            product = self._product(inputs[bounds], {path: weight})
            outputs.append(self._clamp(product, *self._bounds(f"{path}.output")))
        return outputs

    def _clamp(self, x: Value, low: float, high: float) -> Value:
        is_open = (low, high) == (-math.inf, math.inf)
        return x if is_open else self._tracer.add(Clamp(self._tracer.value(x.width), x, low, high))

    def _bounds(self, stem: str) -> tuple[float, float]:
        low, high = (self._scalar(f"{stem}_{end}").item() for end in ("min", "max"))
        if not low <= high:
            raise ModelError(f"Tensors {stem}_min and {stem}_max hold {low} and {high}, which bound nothing")
        return low, high

    def _scalar(self, name: str) -> NDArray[np.float32]:
        """Unlike a weight, a bound may be infinite."""
        checkpoint = self._tracer.checkpoint
        if isinstance(checkpoint, AssumedCheckpoint):
            return np.zeros(1, np.float32)
        tensor = checkpoint.tensors[self._tracer.tensor(name)]
        return tensor.values(slice(None)) if isinstance(tensor, StoredTensor) else tensor.read(slice(None))
