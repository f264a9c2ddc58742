"""What vision towers share: patches in, transformer layers, and a row out for each square of patches.

A tower's input is a row for each patch: its pixels, then its position embedding if the family has any.
An image processor makes those rows, and finds the embeddings under the name POSITIONS.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fleetwing.ir.ops import Fold, Heads, MaskKind, Slice, Value
from fleetwing.ir.program import Program
from fleetwing.ir.tracer import Tracer
from fleetwing.sources.checkpoint import DerivedTensor
from fleetwing.sources.config import ModelConfig

POSITIONS = "tower.positions"  # [place, width]: a square in reading order, then any class token's
_CHANNELS = 3


@dataclass(frozen=True)
class TowerAttention:
    """A tower's mixer: attention in both directions, which keeps no cache."""

    tracer: Tracer
    heads: Heads
    modules: tuple[str, ...]  # q, k and v, or one that holds them all; and then the output
    frequencies: tuple[float, ...] = ()  # used twice: for a patch's row, then for its column

    def __call__(self, path: str, x: Value, residual: Value, mask: MaskKind = "all") -> Value:
        tracer, (*projections, output) = self.tracer, (f"{path}.{module}" for module in self.modules)
        qkv = tracer.linear(x, dict.fromkeys(projections, 3 * x.width // len(projections)), bias=True)
        axes = (1,) * len(self.frequencies) + (2,) * len(self.frequencies)
        h = tracer.attention(qkv, self.heads, 2 * self.frequencies, mask=mask, axes=axes)
        return tracer.linear(h, {output: x.width}, bias=True, residual=residual)


def fold(tracer: Tracer, x: Value, rows: int) -> Value:
    """Lays so many consecutive patches side by side, as one token."""
    return tracer.add(Fold(tracer.value(x.width * rows, x.fold * rows), x))


def pool(tracer: Tracer, x: Value, rows: int, path: str, *, gain: float = 1) -> Value:
    """The mean of so many consecutive patches, times `gain`, as one token."""
    declare_constant(tracer, f"{path}.pooling.weight", x.width, gain / rows)
    folded, total = fold(tracer, x, rows), None
    for start in range(0, folded.width, x.width):
        patch = tracer.add(Slice(tracer.value(x.width, folded.fold), folded, start))
        total = tracer.norm(patch, f"{path}.pooling", 0, kind="scale", residual=total)
    assert total is not None
    return total


def declare_constant(tracer: Tracer, name: str, width: int, value: float) -> None:
    values = np.full(width, value, np.float32)
    tracer.checkpoint.tensors[name] = DerivedTensor(
        tracer.checkpoint.source.path, "F32", (width,), values.__getitem__
    )


def embed_patches(
    tracer: Tracer, path: str, width: int, size: int, *, frames: int | None = None, bias: bool = True
) -> Value:
    """Traces the patch embedding, a convolution whose stride is its size, as a matrix product.

    Declare any POSITIONS first. For video the image fills each of the `frames`, so their weights add up.
    """
    pixels, has_positions = _CHANNELS * size * size, POSITIONS in tracer.checkpoint.tensors
    patches, *positions = tracer.inputs(pixels, width) if has_positions else tracer.inputs(pixels)
    kernel = tracer.tensor(f"{path}.weight", width, _CHANNELS, *([frames] if frames else []), size, size)

    def matrix(stored: NDArray[np.float32]) -> NDArray[np.float32]:
        # Channels go last, as they lie in an image.
        return np.moveaxis(stored.sum(axis=2) if frames else stored, 1, -1)

    tracer.derive(f"{path}.matrix.weight", (width, pixels), [kernel], matrix)
    if bias:
        tracer.derive(f"{path}.matrix.bias", (width,), [tracer.tensor(f"{path}.bias", width)], lambda b: b)
    return tracer.linear(patches, {f"{path}.matrix": width}, bias=bias, residual=next(iter(positions), None))


def declare_positions(tracer: Tracer, path: str, side: int, width: int) -> None:
    table = tracer.tensor(f"{path}.weight", side * side, width)
    tracer.derive(POSITIONS, (side * side, width), [table], lambda stored: stored)


def tower_heads(
    config: ModelConfig, key: str, width: int, default: int | None = None, *, rotary: bool = False
) -> Heads:
    count = config.count(key, default)
    if width % (count * (4 if rotary else 2)):
        config.refuse(key, f"it must cut {width} into heads whose size is a multiple of {4 if rotary else 2}")
    return Heads(count, count, width // count)


def axial_frequencies(vision: ModelConfig, head_size: int, default_theta: float) -> tuple[float, ...]:
    """The rotary frequencies of one axis. A patch's row turns half of a head, and its column the rest."""
    rope = vision.section("rope_parameters")
    rope.choice("rope_type", ("axial", "default"), "axial")
    theta = rope.number("rope_theta", default_theta)
    return tuple(theta ** (-channel / head_size) for channel in range(0, head_size, 4))


def square_side(config: ModelConfig, key: str, default: int = 0) -> int:
    height, width = config.numbers(key, 2, (default, default))
    if height != width or height < 1 or height % 1:
        config.refuse(key, "it must be the side of a square, in whole pixels")
    return int(height)


def has_tower(program: Program) -> bool:
    return program.encoder is not None and not program.encoder.reads_tokens


def patch_geometry(program: Program) -> tuple[int, int]:
    """The side of a patch in pixels, and the side of a token in patches."""
    assert program.encoder is not None
    pixels = program.encoder.body[0].output.width
    return math.isqrt(pixels // _CHANNELS), math.isqrt(program.encoder.taps[0].fold)
