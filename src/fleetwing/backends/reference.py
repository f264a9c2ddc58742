"""The meaning of each op, in plain NumPy. It is slow: it is there to be read, and tested against."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import (
    BLOCK_TOKENS,
    NO_ADAPTER,
    NOT_FINITE,
    NOTHING_ALLOWED,
    Draw,
    Drawn,
    Edits,
    FinishedStep,
    KVGroup,
    Step,
)
from fleetwing.models import Model
from fleetwing.models.program import Attention, Embed, Input, Join, Linear, Norm, Op, SelectRows, Value
from fleetwing.weights.adapters import Adapter

Floats = NDArray[np.float32]


class ReferenceBackend:
    """Full-precision weights and fp16 KV. A block is [slot, channel], with its layers side by side."""

    def __init__(self, model: Model, vocab_map: Sequence[int] | None = None) -> None:
        self._vocab_map = vocab_map
        self._adapters: list[Adapter | None] = []
        self._program = model.program
        self._tensor = functools.cache(model.checkpoint.read)
        self._pools: list[NDArray[np.float16]] = []
        self._values: dict[Value, Floats] = {}
        self._places: dict[Value, tuple[int, slice]] = {}
        groups = []
        for group, layers in enumerate(model.program.attention_groups):
            channels = 0
            for op in layers:
                width = 2 * op.heads.kv * op.heads.size
                self._places[op.output] = (group, slice(channels, channels + width))
                channels += width
            groups.append(KVGroup(op.window, op.sink_tokens, len(layers), BLOCK_TOKENS * channels * 2))
        self.kv_groups: Sequence[KVGroup] = groups
        self.weight_bytes = sum(4 * int(np.prod(info.shape)) for info in model.checkpoint.tensors.values())
        self.scratch_bytes = 0
        self.fingerprint = f"reference {model.checkpoint.folder} {groups}"
        self.settings: dict[str, str | int] = {"device": "reference"}

    def allocate_kv(self, blocks: Sequence[int]) -> None:
        self._pools = [
            np.zeros((count, BLOCK_TOKENS, group.block_bytes // BLOCK_TOKENS // 2), np.float16)
            for count, group in zip(blocks, self.kv_groups, strict=True)
        ]

    def step(self, step: Step) -> FinishedStep:
        rows = zip(self.logits(step), step.draws, strict=True)
        return FinishedStep([sample(logits, draw, self._vocab_map) for logits, draw in rows])

    def logits(self, step: Step) -> Floats:
        values = self._values
        for op in (*self._program.body, self._program.head):
            values[op.output] = self._run(op, values, step)
        return values[self._program.head.output]

    def taps(self, rows: int) -> Floats:
        return np.concatenate([self._values[tap][:rows] for tap in self._program.taps], axis=1)

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._pools[group][target, :tokens] = self._pools[group][source, :tokens]

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        pool = self._pools[group]
        for source, target in moves:
            content = pool[table[source // BLOCK_TOKENS], source % BLOCK_TOKENS]
            pool[table[target // BLOCK_TOKENS], target % BLOCK_TOKENS] = content

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return self._pools[group][list(blocks)].reshape(len(blocks), -1).view(np.uint8)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._pools[group][list(blocks)] = data.view(np.float16).reshape(len(blocks), BLOCK_TOKENS, -1)

    def load_adapter(self, adapter: Adapter) -> int:
        self._adapters.append(adapter)
        return len(self._adapters) - 1

    def unload_adapter(self, slot: int) -> None:
        self._adapters[slot] = None

    def close(self) -> None:
        self._pools = []
        self._tensor.cache_clear()

    def _run(self, op: Op, values: dict[Value, Floats], step: Step) -> Floats:
        match op:
            case Embed():
                return self._tensor(op.table)[step.token_ids]
            case Input():
                assert step.features is not None
                return step.features[:, op.start : op.start + op.output.width]
            case Join():
                return np.concatenate([values[op.left], values[op.right]], axis=1)
            case SelectRows():
                return values[op.input][[draw.row for draw in step.draws]]
            case Norm():
                x = values[op.input]
                normed: Floats = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + op.epsilon)
                return normed * self._tensor(op.weight)
            case Linear():
                x = values[op.input]
                parts = [x @ self._tensor(name).T for name in op.weights]
                self._adapt(op, x, parts, step)
                y = np.concatenate(parts, axis=1)
                if op.biases:
                    y += np.concatenate([self._tensor(name) for name in op.biases])
                if op.gated:
                    gate, up = np.split(y, 2, axis=1)
                    y = gate * (0.5 + 0.5 * np.tanh(0.5 * gate)) * up
                return y if op.residual is None else y + values[op.residual]
            case Attention():
                tables = step.block_tables[self._places[op.output][0]]
                chunks = np.split(values[op.input], step.query_offsets[1:-1])
                trees = step.trees or [[] for _ in tables]
                sequences = zip(chunks, step.context_lengths, tables, trees, strict=True)
                return np.concatenate([self._attend(op, *sequence) for sequence in sequences])

    def _adapt(self, op: Linear, x: Floats, outputs: list[Floats], step: Step) -> None:
        slots = np.repeat(
            step.adapters or [NO_ADAPTER] * len(step.context_lengths), np.diff(step.query_offsets)
        )
        if op.output.selected:
            slots = slots[[draw.row for draw in step.draws]]
        for slot, adapter in enumerate(self._adapters):
            for layer, output in zip(op.layers, outputs, strict=False):
                if adapter and (factors := adapter.layers.get(layer)):
                    output[slots == slot] += x[slots == slot] @ factors.down.T @ factors.up.T

    def _attend(self, op: Attention, qkv: Floats, context: int, table: list[int], tree: list[int]) -> Floats:
        group, channels = self._places[op.output]
        pool, heads = self._pools[group][:, :, channels], op.heads
        everything = np.arange(context)
        blocks, slots = np.array(table)[everything // BLOCK_TOKENS], everything % BLOCK_TOKENS
        rows = everything[-len(qkv) :]
        all_positions, on_path = _unfold(tree, context, rows)
        positions = all_positions[rows]
        q, k, v = np.split(
            qkv.reshape(len(qkv), -1, heads.size), [heads.query, heads.query + heads.kv], axis=1
        )
        new = np.concatenate([_rotate(k, positions, op.frequencies), v], axis=1)
        pool[blocks[rows], slots[rows]] = new.reshape(len(qkv), -1)

        cached = pool[blocks, slots].astype(np.float32).reshape(context, 2, heads.kv, heads.size)
        keys, values = cached.repeat(heads.query // heads.kv, axis=2).transpose(1, 2, 0, 3)
        window = op.window or context
        age = positions[:, None] - all_positions
        is_sink = all_positions < op.sink_tokens

        def scores_at(query_positions: NDArray[np.int64]) -> Floats:
            queries = _rotate(q, query_positions, op.frequencies).transpose(1, 0, 2)
            return np.asarray(queries @ keys.transpose(0, 2, 1) * heads.size**-0.5, np.float32)

        # Sinks are scored as if the window had never moved, so no distance exceeds those seen in training.
        scores = np.where(is_sink, scores_at(np.minimum(positions, window - 1)), scores_at(positions))
        scores[:, ~on_path | ~(is_sink | (age < window - op.sink_tokens))] = -np.inf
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


def _rotate(x: Floats, positions: NDArray[np.int64], frequencies: tuple[float, ...]) -> Floats:
    angles = positions[:, None, None] * np.array(frequencies)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = np.split(x, 2, axis=2)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)


def sample(logits: Floats, draw: Draw, vocab_map: Sequence[int] | None = None) -> Drawn:
    """Edits, temperature, top-k, top-p, then min-p. Ties go to the lower id; the draw walks ids upwards."""
    if not np.isfinite(logits).all():
        return Drawn(NOT_FINITE, np.nan, [])
    if vocab_map and not draw.in_prompt and (draw.token < 0 or draw.token in vocab_map):
        logits = np.where(np.isin(np.arange(len(logits)), vocab_map), logits, np.float32(-np.inf))
    log_total = np.logaddexp.reduce(logits.astype(np.float64))
    logprobs = logits - log_total
    top = [(int(i), float(logprobs[i])) for i in _ranked(logits)[: max(draw.logprobs, 0)]]
    token, candidates = draw.token, []
    if token < 0:
        edited = _edited(logits, draw.edits or Edits())
        ranked = _ranked(edited)
        if not len(ranked):
            return Drawn(NOTHING_ALLOWED, np.nan, [])
        best = ranked[: draw.candidates]
        candidates = [(int(i), float(logprobs[i]), float(edited[i] - log_total)) for i in best]
        token = int(ranked[0])
        if draw.temperature > 0:
            weights = np.exp((edited.astype(np.float64) - edited.max()) / draw.temperature)
            kept = ranked[: draw.top_k or None]
            mass = np.cumsum(weights[kept])
            kept = kept[: np.searchsorted(mass, draw.top_p * mass[-1]) + 1]
            kept = np.sort(kept[weights[kept] >= draw.min_p])
            mass = np.cumsum(weights[kept])
            token = int(kept[np.searchsorted(mass, draw.uniform * mass[-1], side="right")])
    return Drawn(token, float(logprobs[token]) if draw.logprobs >= 0 else np.nan, top, candidates)


def _ranked(logits: Floats) -> NDArray[np.intp]:
    return np.argsort(-logits, kind="stable")[: np.isfinite(logits).sum()]


def _edited(logits: Floats, edits: Edits) -> Floats:
    logits = logits.copy()
    if edits.repeated is not None:
        repeated = logits[edits.repeated]
        logits[edits.repeated] = np.where(repeated > 0, repeated / edits.penalty, repeated * edits.penalty)
    if edits.offset_ids is not None and edits.offsets is not None:
        np.add.at(logits, edits.offset_ids, edits.offsets)
    if edits.allowed is not None:
        logits[
            np.unpackbits(edits.allowed.view(np.uint8), count=len(logits), bitorder="little") == 0
        ] = -np.inf
    return logits
