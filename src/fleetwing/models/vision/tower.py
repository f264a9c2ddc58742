"""What vision towers share: patches in, plain transformer layers, and a row out for each square of patches.

A tower's input is a row for each patch: its pixels, then its position embedding if the family has any.
`fleetwing.frontend.vision` makes those rows, and finds the embeddings under the name POSITIONS.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.ir.ops import Activation, Heads, Input, MaskKind, NormKind, Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.decoder import ACTIVATIONS
from fleetwing.sources.config import ModelConfig

POSITIONS = "tower.positions"  # [place, width]: a square in reading order, then any class token's
_CHANNELS = 3


class ModuleNames(NamedTuple):
    """What a family calls the parts of a layer."""

    norms: tuple[str, str]
    qkv: tuple[str, ...]  # three, or one that holds them all
    output: str
    mlp: tuple[str, ...]  # in and out; or gate, up and down
    scales: tuple[str, str] | None = None  # vectors that multiply what attention and the MLP add
    qk_norms: tuple[str, str] | None = None  # over all heads at once


@dataclass(frozen=True, kw_only=True)
class TowerBlock:
    """Attention in both directions and an MLP, each added to the residual stream."""

    model: Tracer
    names: ModuleNames
    heads: Heads
    inner: int
    activation: Activation
    epsilon: float = 1e-6
    norm_kind: NormKind = "layer"
    qkv_bias: bool = True
    frequencies: tuple[float, ...] = ()  # used twice: for a patch's row, then for its column

    def __call__(self, layer: str, x: Value, mask: MaskKind = "all") -> Value:
        model, names = self.model, self.names
        qkv = self._qkv(layer, self.norm(x, f"{layer}.{names.norms[0]}"))
        axes = (1,) * len(self.frequencies) + (2,) * len(self.frequencies)
        h = model.attention(qkv, self.heads, 2 * self.frequencies, mask=mask, axes=axes)
        x = self._add(layer, x, h, names.output, 0)

        h = self.norm(x, f"{layer}.{names.norms[1]}")
        first, second = (f"{layer}.{name}" for name in names.mlp[:2])
        if len(names.mlp) == 3:
            h = model.gated_linear(h, first, second, self.inner, bias=True, activation=self.activation)
        else:
            h = model.linear(h, {first: self.inner}, bias=True, activation=self.activation)
        return self._add(layer, x, h, names.mlp[-1], 1)

    def norm(self, x: Value, layer: str) -> Value:
        return self.model.norm(x, layer, self.epsilon, kind=self.norm_kind)

    def _qkv(self, layer: str, x: Value) -> Value:
        model, names = self.model, self.names
        widths = {f"{layer}.{name}": 3 * x.width // len(names.qkv) for name in names.qkv}
        if not names.qk_norms:
            return model.linear(x, widths, bias=self.qkv_bias)
        q, k, v = (model.linear(x, {name: x.width}, bias=self.qkv_bias) for name in widths)
        q, k = (
            model.norm(h, f"{layer}.{name}", 1e-6) for h, name in zip((q, k), names.qk_norms, strict=True)
        )
        return model.join(model.join(q, k), v)

    def _add(self, layer: str, x: Value, h: Value, projection: str, half: int) -> Value:
        model, widths = self.model, {f"{layer}.{projection}": x.width}
        if not self.names.scales:
            return model.linear(h, widths, bias=True, residual=x)
        scale = model.tensor(f"{layer}.{self.names.scales[half]}", x.width)
        derive(model, f"{scale}.weight", (x.width,), [scale], lambda stored: stored)
        return model.norm(model.linear(h, widths, bias=True), scale, 0, kind="scale", residual=x)


def embed_patches(
    model: Tracer, layer: str, width: int, size: int, *, frames: int | None = None, bias: bool = True
) -> Value:
    """A convolution whose stride is its size is a matrix. Declare any POSITIONS before calling this.

    One for video sees a picture in each of its `frames`, so its weights for them add up.
    """
    pixels, has_positions = _CHANNELS * size * size, POSITIONS in model.checkpoint.tensors
    patches, *positions = model.inputs(pixels, width) if has_positions else model.inputs(pixels)
    kernel = model.tensor(f"{layer}.weight", width, _CHANNELS, *([frames] if frames else []), size, size)

    def matrix(stored: NDArray[np.float32]) -> NDArray[np.float32]:
        # Channels go last, as they lie in a picture.
        return np.moveaxis(stored.sum(axis=2) if frames else stored, 1, -1)

    derive(model, f"{layer}.matrix.weight", (width, pixels), [kernel], matrix)
    if bias:
        derive(model, f"{layer}.matrix.bias", (width,), [model.tensor(f"{layer}.bias", width)], lambda b: b)
    return model.linear(patches, {f"{layer}.matrix": width}, bias=bias, residual=next(iter(positions), None))


def declare_positions(model: Tracer, layer: str, side: int, width: int) -> None:
    table = model.tensor(f"{layer}.weight", side * side, width)
    derive(model, POSITIONS, (side * side, width), [table], lambda stored: stored)


def derive(
    model: Tracer,
    name: str,
    shape: tuple[int, ...],
    sources: list[str],
    compute: Callable[..., NDArray[np.float32]],
) -> None:
    """Adds a tensor that is small enough to compute whole from its `sources`."""
    checkpoint = model.checkpoint

    def read(rows: slice) -> NDArray[np.float32]:
        return np.ascontiguousarray(compute(*map(checkpoint.read, sources)).reshape(shape)[rows])

    model.tensor(checkpoint.derive(name, shape, sources, read), *shape)


def two_layers(
    model: Tracer, x: Value, first: str, second: str, widths: tuple[int, int], activation: Activation = "gelu"
) -> Value:
    """The MLP that leads from a tower to its text model."""
    x = model.linear(x, {first: widths[0]}, bias=True, activation=activation)
    return model.linear(x, {second: widths[1]}, bias=True)


def tower_heads(config: ModelConfig, key: str, width: int, default: int, *, rotary: bool = False) -> Heads:
    count = config.count(key, default)
    if width % (count * (4 if rotary else 2)):
        config.refuse(key, f"it must cut {width} into heads whose size is a multiple of {4 if rotary else 2}")
    return Heads(count, count, width // count)


def activation_of(config: ModelConfig, default: str, key: str = "hidden_act") -> Activation:
    return ACTIVATIONS[config.choice(key, ACTIVATIONS, default)]


def square_side(config: ModelConfig, key: str, default: int) -> int:
    height, width = config.numbers(key, 2, (default, default))
    if height != width or height < 1 or height % 1:
        config.refuse(key, "it must be the side of a square, in whole pixels")
    return int(height)


def saved_as(model: Tracer, *spellings: str) -> str:
    """The first of a module's paths that the weights use. `transformers` has moved some over the years."""
    names = model.checkpoint.tensors
    return next((s for s in spellings if any(name.startswith(f"{s}.") for name in names)), spellings[0])


def has_tower(program: Program) -> bool:
    return program.encoder is not None and isinstance(program.encoder.body[0], Input)


def patch_geometry(program: Program) -> tuple[int, int]:
    """The side of a patch in pixels, and the side of a token in patches."""
    assert program.encoder is not None
    pixels = program.encoder.body[0].output.width
    return math.isqrt(pixels // _CHANNELS), math.isqrt(program.encoder.taps[0].fold)
