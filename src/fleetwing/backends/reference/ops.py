"""What norms and activations mean."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.ir.ops import Activation, Attention, NormKind

Floats = NDArray[np.float32]

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Floats) -> Floats:
    return np.asarray(0.5 + 0.5 * np.tanh(0.5 * x))


ACTIVATIONS: dict[Activation, Callable[[Floats], Floats]] = {
    "none": lambda x: x,
    "silu": lambda x: x * _sigmoid(x),
    "gelu": lambda x: x * (0.5 + 0.5 * _erf(x * 0.5**0.5)),
    "gelu_tanh": lambda x: x * (0.5 + 0.5 * np.tanh((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "quick_gelu": lambda x: x * _sigmoid(1.702 * x),
    "relu": lambda x: np.maximum(x, 0),
}


def normalize(x: Floats, epsilon: float, kind: NormKind = "rms") -> Floats:
    if kind == "scale":
        return x
    if kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon))


# MERGED: What an Attention op means, for the rows of one sequence.


class SequenceContext(NamedTuple):
    length: int
    table: Sequence[int]
    tree: list[int]
    shifts: NDArray[np.int32]  # for the rows
    source_length: int
    segments: Sequence[int]


def attend(
    op: Attention,
    qkv: Floats,
    context: SequenceContext,
    pool: NDArray[np.float16],
    tensor: Callable[[str], Floats],
) -> Floats:
    """`pool` is the layer's own part of the cache: [block, slot, channel]."""
    heads, everything = op.heads, np.arange(context.length)
    blocks, slots = np.array(context.table)[everything // BLOCK_TOKENS], everything % BLOCK_TOKENS
    rows = everything[-len(qkv) :]
    all_positions, on_path = _unfold(context.tree, context.length, rows)
    positions = all_positions[rows]
    q, k, v = np.split(qkv.reshape(len(qkv), -1, heads.size), [heads.query, heads.query + heads.kv], axis=1)
    if op.norms:
        q = normalize(q, op.norms.epsilon) * tensor(op.norms.query)
        k = normalize(k, op.norms.epsilon) * tensor(op.norms.key)
    if op.mask != "source":
        new = np.concatenate([_rotate(op, k, positions[:, None] + context.shifts), v], axis=1)
        pool[blocks[rows], slots[rows]] = new.reshape(len(qkv), -1)
    if not heads.query:
        return qkv[:, :0]

    cached = pool[blocks, slots].astype(np.float32).reshape(context.length, 2, heads.kv, heads.size)
    keys, values = cached.repeat(heads.query // heads.kv, axis=2).transpose(1, 2, 0, 3)
    window = op.window or context.length
    age = positions[:, None] - all_positions
    is_sink = all_positions < context.source_length + op.sink_tokens

    def scores_at(query_positions: NDArray[np.int64]) -> Floats:
        queries = _rotate(op, q, query_positions[:, None] + context.shifts).transpose(1, 0, 2)
        scores = np.asarray(queries @ keys.transpose(0, 2, 1) * op.scale, np.float32)
        if op.bias:
            radius, offsets = tensor(op.bias).shape[1] // 2, all_positions - query_positions[:, None]
            scores += tensor(op.bias)[:, np.clip(offsets, -radius, radius) + radius]
        return scores

    # Sinks are scored as if the window had never moved, so no distance exceeds those seen in training.
    unmoved = np.minimum(positions, context.source_length + window - 1)
    scores = np.where(is_sink, scores_at(unmoved), scores_at(positions))
    in_source = everything < context.source_length
    segment = np.searchsorted(context.segments, everything, side="right")
    seen = {
        "causal": on_path & ~in_source & (is_sink | (age < window - op.sink_tokens)),
        "source": np.broadcast_to(in_source, age.shape),
        "all": np.ones_like(on_path),
        "segment": segment[rows, None] == segment,
    }
    scores[:, ~seen[op.mask]] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    mixed: Floats = weights @ values / weights.sum(axis=2, keepdims=True)
    return mixed.transpose(1, 0, 2).reshape(len(qkv), -1)


def _unfold(
    tree: list[int], context: int, rows: NDArray[np.int64]
) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The position of each slot, and for each of `rows` the slots that are itself or its ancestors."""
    start = context - len(tree)
    positions = np.arange(context)
    for slot, parent in enumerate(tree, start):
        positions[slot] = (positions[start + parent] if parent >= 0 else start - 1) + 1
    on_path = np.arange(context) <= np.minimum(rows, start - 1)[:, None]
    for seen, slot in zip(on_path, rows, strict=True):
        while slot >= start:
            seen[slot] = True
            slot = start + tree[slot - start]
    return positions, on_path


def _rotate(op: Attention, x: Floats, positions: NDArray[np.int64]) -> Floats:
    if not op.frequencies:
        return x
    angles = positions[:, None, list(op.axes or [0])] * np.array(op.frequencies)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = np.split(x, 2, axis=2)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)
