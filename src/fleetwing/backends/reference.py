"""The meaning of each op, in plain NumPy. It is slow, and exists to be read and to test the others against."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BLOCK_TOKENS, Draw, Drawn, FinishedStep, KVGroup, Step
from fleetwing.models import Model
from fleetwing.models.program import Attention, Embed, Linear, Norm, Op, SelectRows, Value

Floats = NDArray[np.float32]


class ReferenceBackend:
    """Full-precision weights and fp16 KV. A block is [slot, channel], with its layers side by side."""

    def __init__(self, model: Model) -> None:
        self._program = model.program
        self._tensor = functools.cache(model.checkpoint.read)
        self._pools: list[NDArray[np.float16]] = []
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
        return FinishedStep([sample(*pair) for pair in zip(self.logits(step), step.draws, strict=True)])

    def logits(self, step: Step) -> Floats:
        values: dict[Value, Floats] = {}
        for op in (*self._program.body, self._program.head):
            values[op.output] = self._run(op, values, step)
        return values[self._program.head.output]

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._pools[group][target, :tokens] = self._pools[group][source, :tokens]

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return self._pools[group][list(blocks)].reshape(len(blocks), -1).view(np.uint8)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._pools[group][list(blocks)] = data.view(np.float16).reshape(len(blocks), BLOCK_TOKENS, -1)

    def close(self) -> None:
        self._pools = []
        self._tensor.cache_clear()

    def _run(self, op: Op, values: dict[Value, Floats], step: Step) -> Floats:
        match op:
            case Embed():
                return self._tensor(op.table)[step.token_ids]
            case SelectRows():
                return values[op.input][[draw.row for draw in step.draws]]
            case Norm():
                x = values[op.input]
                normed: Floats = x / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + op.epsilon)
                return normed * self._tensor(op.weight)
            case Linear():
                y = np.concatenate([values[op.input] @ self._tensor(name).T for name in op.weights], axis=1)
                if op.biases:
                    y += np.concatenate([self._tensor(name) for name in op.biases])
                if op.gated:
                    gate, up = np.split(y, 2, axis=1)
                    y = gate * (0.5 + 0.5 * np.tanh(0.5 * gate)) * up
                return y if op.residual is None else y + values[op.residual]
            case Attention():
                tables = step.block_tables[self._places[op.output][0]]
                chunks = np.split(values[op.input], step.query_offsets[1:-1])
                sequences = zip(chunks, step.context_lengths, tables, strict=True)
                return np.concatenate([self._attend(op, *sequence) for sequence in sequences])

    def _attend(self, op: Attention, qkv: Floats, context: int, table: list[int]) -> Floats:
        group, channels = self._places[op.output]
        pool, heads = self._pools[group][:, :, channels], op.heads
        everything = np.arange(context)
        blocks, slots = np.array(table)[everything // BLOCK_TOKENS], everything % BLOCK_TOKENS
        positions = everything[-len(qkv) :]
        q, k, v = np.split(
            qkv.reshape(len(qkv), -1, heads.size), [heads.query, heads.query + heads.kv], axis=1
        )
        new = np.concatenate([_rotate(k, positions, op.frequencies), v], axis=1)
        pool[blocks[positions], slots[positions]] = new.reshape(len(qkv), -1)

        cached = pool[blocks, slots].astype(np.float32).reshape(context, 2, heads.kv, heads.size)
        keys, values = cached.repeat(heads.query // heads.kv, axis=2).transpose(1, 2, 0, 3)
        window = op.window or context
        age = positions[:, None] - everything
        is_sink = everything < op.sink_tokens

        def scores_at(query_positions: NDArray[np.int64]) -> Floats:
            queries = _rotate(q, query_positions, op.frequencies).transpose(1, 0, 2)
            return np.asarray(queries @ keys.transpose(0, 2, 1) * heads.size**-0.5, np.float32)

        # Sinks are scored as if the window had never moved, so no distance exceeds those seen in training.
        scores = np.where(is_sink, scores_at(np.minimum(positions, window - 1)), scores_at(positions))
        scores[:, (age < 0) | ~(is_sink | (age < window - op.sink_tokens))] = -np.inf
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        mixed: Floats = weights @ values / weights.sum(axis=2, keepdims=True)
        return mixed.transpose(1, 0, 2).reshape(len(qkv), -1)


def _rotate(x: Floats, positions: NDArray[np.int64], frequencies: tuple[float, ...]) -> Floats:
    angles = positions[:, None, None] * np.array(frequencies)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second = np.split(x, 2, axis=2)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=2)


def sample(logits: Floats, draw: Draw) -> Drawn:
    """Temperature, then top-k, then top-p. Ties go to the lower id, and the draw walks ids in rising order."""
    if not np.isfinite(logits).all():
        return Drawn(-1, np.nan, [])
    shifted = logits.astype(np.float64) - logits.max()
    ranked = np.argsort(-shifted, kind="stable")
    token = draw.token if draw.token >= 0 else int(ranked[0])
    if draw.token < 0 and draw.temperature > 0:
        kept = ranked[: draw.top_k or None]
        mass = np.cumsum(np.exp(shifted[kept] / draw.temperature))
        kept = np.sort(kept[: np.searchsorted(mass, draw.top_p * mass[-1]) + 1])
        mass = np.cumsum(np.exp(shifted[kept] / draw.temperature))
        token = int(kept[np.searchsorted(mass, draw.uniform * mass[-1], side="right")])
    if draw.logprobs < 0:
        return Drawn(token, np.nan, [])
    logprobs = shifted - np.log(np.exp(shifted).sum())
    return Drawn(
        token, float(logprobs[token]), [(int(i), float(logprobs[i])) for i in ranked[: draw.logprobs]]
    )
