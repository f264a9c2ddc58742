"""Reads packed weights and KV blocks from their description in native/formats, without the kernels."""

from typing import NamedTuple

import ml_dtypes
import numpy as np
from scipy.linalg import block_diag, hadamard

PANEL, GROUP, TILE = 32, 64, 32
TILE_BYTES = {"fp16": 2048, "int16": 2112, "int8": 1088, "int4": 576, "fp8": 1088}
BITS = {"int8": 8, "int4": 4, "fp8": 8}  # of the rotated KV types
# For each rotated weight format, its levels from 0 up. Each level m has the twin -m - 1.
_UPPER_LEVELS = {
    "int8": range(128),
    "int5": [*range(12), 13, 15, 18, 22],
    "int4": [1, 4, 7, 10, 14, 18, 23, 31],
}
LEVELS = {name: np.r_[~np.flip(upper), upper] for name, upper in _UPPER_LEVELS.items()}
# The channels whose activations share a scale, where they have two digits.
RUNS = {"uint4": 64, "uint4_32": 32, "sint8": 64, "nvfp4": 32}


def padded(values, multiple, axis=-1):
    widths = [(0, 0)] * values.ndim
    widths[axis] = (0, -values.shape[axis] % multiple)
    return np.pad(values, widths)


def rotated(values, width):
    """The Hadamard transform of each run of `width` channels. It is its own inverse."""
    return (values.reshape(-1, width) @ hadamard(width) / np.sqrt(width)).reshape(values.shape)


def row_rotation(columns):
    """The orthonormal matrix by which whole rows are multiplied."""

    def across(groups):
        if groups < 2:
            return np.eye(groups)
        mix, first = np.eye(groups), (groups + 1) // 2
        for group in range(groups // 2):
            mix[np.ix_(*[[group, first + group]] * 2)] = hadamard(2) / np.sqrt(2)
        return mix @ block_diag(across(first), across(groups // 2))

    return np.kron(across(columns // GROUP), hadamard(GROUP) / np.sqrt(GROUP))


def in_panel_order(parts, gated):
    """Stacks a linear op's weights or biases, and pads them to whole panels."""
    if not gated:
        return padded(np.concatenate(parts), PANEL, axis=0)
    halves = [padded(part, PANEL // 2, axis=0).reshape(-1, PANEL // 2, *part.shape[1:]) for part in parts]
    return np.stack(halves, axis=1).reshape(-1, *parts[0].shape[1:])


class Packed(NamedTuple):
    """A matrix as [output, channel]. In a rotated format, `stored` is levels times each row's `steps`."""

    format: str
    stored: np.ndarray
    steps: np.ndarray | None = None
    input_scales: np.ndarray | None = None
    input_order: np.ndarray | None = None  # in which the kernel takes the channels

    def dequantized(self):
        if self.steps is None:
            return self.stored if self.input_scales is None else self.stored * self.input_scales
        return self.stored @ row_rotation(self.stored.shape[1]).T * self.input_scales


def read_slot(slot, memory):
    scales, order = (part and part.within(memory) for part in (slot.input_scales, slot.input_order))
    return read_matrix(slot.within(memory), slot.columns // GROUP, slot.format.name, scales, order)


def read_matrix(panels, groups, format, input_scales, input_order=None):
    """`panels` is [panel, byte]."""
    grid = len(panels), groups
    data = (panels[:, : -4 * PANEL] if format in (*LEVELS, "nvfp4") else panels).reshape(*grid, -1)

    def as_matrix(by_output):  # from [panel, group, output, channel]
        return by_output.swapaxes(1, 2).reshape(grid[0] * PANEL, grid[1] * GROUP).astype(np.float64)

    def stored(values):
        order = np.arange(values.shape[1]) if input_order is None else input_order.view(np.int32)
        scales = None if input_scales is None else input_scales[np.argsort(order)].astype(np.float64)
        return Packed(format, values[:, np.argsort(order)], None, scales, order)

    if format.startswith("e4m3"):
        pairs = data[..., : GROUP * PANEL].view(ml_dtypes.float8_e4m3fn).reshape(*grid, GROUP, PANEL // 2, 2)
        codes = pairs.transpose(0, 1, 4, 3, 2).reshape(*grid, PANEL, GROUP).astype(np.float32)
        scales = data[..., GROUP * PANEL :].view(np.float32).reshape(*grid, -1, PANEL).swapaxes(2, 3) / 256
        return stored(as_matrix(codes * scales.repeat(GROUP // scales.shape[3], axis=3)))
    if format in ("sint8", "nvfp4"):
        words = data.reshape(*grid, -1, PANEL, 4).swapaxes(2, 3)
        codes, scales = words[..., :-1, :], words[..., -1, :].copy()
        if format == "sint8":
            levels = (codes ^ 128).view(np.int8).reshape(*grid, PANEL, GROUP)
            return stored(as_matrix(levels * scales.view(np.float32)))
        codes = np.concatenate([codes & 15, codes >> 4], axis=4).view(ml_dtypes.float4_e2m1fn)
        scales = scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32).repeat(16, axis=3)
        halves = panels[:, -4 * PANEL :].copy().view(np.float32).reshape(-1, 1)
        return stored(as_matrix(codes.astype(np.float32)) * as_matrix(scales) * 2 * halves)
    if format in RUNS:
        nibbles, words = np.split(data, [GROUP * PANEL // 2], axis=2)
        nibbles = nibbles.reshape(*grid, GROUP // 4, -1, 4)
        levels = as_matrix(np.concatenate([nibbles & 15, nibbles >> 4], axis=3).swapaxes(2, 3))
        words = words.view(np.int32).reshape(*grid, -1, PANEL).swapaxes(2, 3).repeat(RUNS[format], axis=3)
        return stored((levels - as_matrix(words & 15)) * as_matrix((words & ~15).view(np.float32)))
    if format == "bf16":
        words = data.view(np.uint32).reshape(*grid, GROUP, PANEL // 2)
        both = np.concatenate([words << 16, words & 0xFFFF0000], axis=3).view(np.float32)
        return Packed(format, as_matrix(both.swapaxes(2, 3)))
    if format not in LEVELS:
        values = data.view(np.float16 if format == "f16" else np.float32).reshape(*grid, GROUP, PANEL)
        return Packed(format, as_matrix(values.swapaxes(2, 3)))
    levels = as_matrix(LEVELS[format][_level_indices(data, format)].swapaxes(2, 3))
    steps = panels[:, -4 * PANEL :].copy().view(np.float32).reshape(-1, 1).astype(np.float64)
    return Packed(format, levels * steps, steps, input_scales.astype(np.float64))


def _level_indices(data, format):
    """From [panel, group, byte] to [panel, group, step, output, channel]."""
    if format == "int8":
        return data.reshape(*data.shape[:2], GROUP // 4, PANEL, 4)
    quads = data.reshape(*data.shape[:2], 4, -1, PANEL // 2, 4)
    indices = np.stack([quads[:, :, :, :4] & 15, quads[:, :, :, :4] >> 4], axis=4)
    if format == "int5":
        is_negative = quads[:, :, :, 4, None, None] >> np.arange(8).reshape(4, 2, 1, 1) & 1
        indices = np.where(is_negative, 15 - indices, 16 + indices)
    return indices.reshape(*data.shape[:2], GROUP // 4, PANEL, 4)


def read_tiles(blocks, kv_type):
    """Levels and steps, each as [block, slot, tile pair, key or value, channel]. fp16 has steps of 1."""
    tiles = np.ascontiguousarray(blocks).reshape(len(blocks), -1, 2, TILE_BYTES[kv_type])
    if kv_type == "fp16":
        levels, steps = tiles.view(np.float16), np.ones((*tiles.shape[:3], TILE))
    elif kv_type == "int16":
        words, steps = (part.copy() for part in np.split(tiles, [-2 * TILE], axis=3))
        levels = np.moveaxis(words.view(np.int16).reshape(*tiles.shape[:3], TILE // 2, TILE, 2), 5, 3)
        steps = steps.view(ml_dtypes.bfloat16).astype(np.float32)
    else:
        levels, steps = tiles[..., : -2 * TILE].view(np.int8), tiles[..., -2 * TILE :].copy().view(np.float16)
    levels = levels.reshape(*tiles.shape[:3], TILE, -1)
    if kv_type == "int4":
        levels = np.concatenate([levels << 4 >> 4, levels >> 4], axis=4)
    if kv_type == "fp8":
        codes = np.concatenate([levels[..., ::2], levels[..., 1::2]], axis=4)
        levels, steps = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32), steps.astype(np.float32) / 256
    levels = np.stack([levels[:, :, 0].swapaxes(2, 3), levels[:, :, 1]], axis=2)
    steps = np.broadcast_to(steps[..., None], levels.shape)
    return tuple(np.moveaxis(part, 3, 1).astype(np.float64) for part in (levels, steps))


def read_layers(blocks, kv_type, layers):
    """For each attention op, its levels and steps as [key or value, position, head, padded channel]."""
    parts = [part.reshape(-1, *part.shape[2:]) for part in read_tiles(blocks, kv_type)]
    first = 0
    for op in layers:
        pairs = op.heads.kv * -(-op.heads.size // TILE)
        own = (np.moveaxis(part[:, first : first + pairs], 2, 0) for part in parts)
        yield tuple(part.reshape(2, len(blocks) * TILE, op.heads.kv, -1) for part in own)
        first += pairs
