"""What each op means, in plain NumPy. The other back ends are tested against this."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.reference.activations import ACTIVATIONS, Floats, sigmoid
from fleetwing.backends.reference.recurrent import ONE_TOKEN, ReferenceStates
from fleetwing.backends.step import BLOCK_TOKENS, NO_ADAPTER, Step
from fleetwing.ir import ops
from fleetwing.ir.ops import CacheSlots, NormKind, Value
from fleetwing.ir.program import Graph
from fleetwing.ir.recurrent_ops import RecurrentOp
from fleetwing.sources.adapters import Adapter

# Takes keys and values as [row, head, channel], and gives them as a quantized cache would.
KVRounding = Callable[[Floats, Floats], tuple[Floats, Floats]]


@dataclass
class GraphRun:
    """One step through one graph: all that its ops read, and the values that they give."""

    step: Step
    tensor: Callable[[str], Floats]
    adapters: Mapping[int, Adapter]  # by slot
    cache: Mapping[CacheSlots, tuple[int, NDArray[np.float16]]]  # the group, and its [block, slot, channel]
    states: ReferenceStates | None = None
    round_kv: KVRounding | None = None
    values: dict[Value, Floats] = field(default_factory=dict)

    def compute(self, graph: Graph) -> dict[Value, Floats]:
        for op in graph.ops:
            self.values[op.output] = LOWERINGS[type(op)](op, self)
        return self.values

    @property
    def sampled_rows(self) -> list[int]:
        return [request.row for request in self.step.samples]


def _embed(op: ops.Embed, run: GraphRun) -> Floats:
    return run.tensor(op.table)[run.step.token_ids] * np.float32(op.scale)


def _add_embedding(op: ops.AddEmbedding, run: GraphRun) -> Floats:
    step = run.step
    spans = zip(step.context_lengths, np.diff(step.query_offsets), strict=True)
    positions = [position for end, rows in spans for position in range(end - rows, end)]
    indices = positions if op.by == "position" else step.token_types or [0]
    return run.values[op.input] + run.tensor(op.table)[indices]


def _input(op: ops.Input, run: GraphRun) -> Floats:
    assert run.step.features is not None
    return run.step.features[:, op.start : op.start + op.output.width]


def _overlay(op: ops.Overlay, run: GraphRun) -> Floats:
    x = run.values[op.input].copy()
    if run.step.overlay:
        rows, given = run.step.overlay
        x[rows] = given[:, op.start : op.start + op.output.width] + (x[rows] if op.adds else 0)
    return x


def _join(op: ops.Join, run: GraphRun) -> Floats:
    return np.concatenate([run.values[op.left], run.values[op.right]], axis=1)


def _slice(op: ops.Slice, run: GraphRun) -> Floats:
    return run.values[op.input][:, op.start : op.start + op.output.width]


def _fold(op: ops.Fold, run: GraphRun) -> Floats:
    x, count = run.values[op.input], op.output.fold // op.input.fold
    return x[: len(x) // count * count].reshape(-1, op.output.width)


def _select_rows(op: ops.SelectRows, run: GraphRun) -> Floats:
    return run.values[op.input][run.sampled_rows]


def _norm(op: ops.Norm, run: GraphRun) -> Floats:
    y = _normalize(run.values[op.input], op.epsilon, op.kind) * run.tensor(op.weight)
    y = y + run.tensor(op.bias) if op.bias else y
    return y if op.residual is None else y + run.values[op.residual]


def _normalize(x: Floats, epsilon: float, kind: NormKind = "rms") -> Floats:
    if kind == "scale":
        return x
    if kind == "layer":
        x = x - x.mean(axis=-1, keepdims=True)
    return np.asarray(x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon))


def _gate(op: ops.Gate, run: GraphRun) -> Floats:
    return run.values[op.input] * ACTIVATIONS[op.activation](run.values[op.gate])


def _gated_norm(op: ops.GatedNorm, run: GraphRun) -> Floats:
    x = run.values[op.input]
    gate = ACTIVATIONS["silu"](run.values[op.gate][:, op.start : op.start + op.output.width])
    groups = (x * gate if op.gates_first else x).reshape(-1, op.group)
    y = _normalize(groups, op.epsilon).reshape(x.shape) * run.tensor(op.weight)
    return y if op.gates_first else y * gate


def _clamp(op: ops.Clamp, run: GraphRun) -> Floats:
    return np.clip(run.values[op.input], op.low, op.high)


def _linear(op: ops.Linear, run: GraphRun) -> Floats:
    step, x = run.step, run.values[op.input]
    parts = [x @ run.tensor(name).T for name in op.weights]
    slots = np.repeat(step.adapters or [NO_ADAPTER] * len(step.context_lengths), np.diff(step.query_offsets))
    slots = slots[run.sampled_rows] if op.output.selected else slots[: len(x)]
    for slot, adapter in run.adapters.items():
        for module, part in zip(op.modules, parts, strict=False):
            if factors := adapter.layers.get(module):
                part[slots == slot] += x[slots == slot] @ factors.down.T @ factors.up.T
    y = np.concatenate(parts, axis=1)
    if op.biases:
        y += np.concatenate([run.tensor(name) for name in op.biases])
    activate = ACTIVATIONS[op.activation]
    y = activate(y[:, : op.output.width]) * y[:, op.output.width :] if op.gated else activate(y)
    y = np.asarray(op.soft_cap * np.tanh(y / op.soft_cap)) if op.soft_cap else y
    return y if op.residual is None else y + run.values[op.residual]


def _experts(op: ops.Experts, run: GraphRun) -> Floats:
    x, scores = run.values[op.input], run.values[op.scores]
    powers = sigmoid(scores) if op.sigmoid else np.exp(scores - scores.max(axis=1, keepdims=True))
    scores = powers + run.tensor(op.choice_bias) if op.choice_bias else scores
    chosen = np.argsort(-scores, axis=1, kind="stable")[:, : op.chosen]
    weights = np.take_along_axis(powers, chosen, axis=1)
    if op.renormalizes or not op.sigmoid:
        weights /= (weights if op.renormalizes else powers).sum(axis=1, keepdims=True) + 1e-20
    weights *= run.tensor(op.gains)[chosen] if op.gains else 1

    def project(x: Floats, matrices: tuple[str, ...], biases: tuple[str, ...], index: int) -> Floats:
        return x @ run.tensor(matrices[index]).T + (run.tensor(biases[index]) if biases else 0)

    terms = np.zeros((*chosen.shape, op.output.width), np.float32)
    for expert in np.unique(chosen):
        rows, ranks = np.nonzero(chosen == expert)
        gate = project(x[rows], op.ups, op.up_biases, (1 + op.gated) * expert)
        up = project(x[rows], op.ups, op.up_biases, 2 * expert + 1) if op.gated else np.ones_like(gate)
        if op.limit:
            gate, up = np.minimum(gate, op.limit), np.clip(up, -op.limit, op.limit) + 1
        terms[rows, ranks] = project(ACTIVATIONS[op.activation](gate) * up, op.downs, op.down_biases, expert)
    y: Floats = (terms * weights[:, :, None]).sum(axis=1)
    return y if op.residual is None else y + run.values[op.residual]


def _recurrent(op: RecurrentOp, run: GraphRun) -> Floats:
    assert run.states
    return run.states.scan(op, run.step, [run.values[x] for x in op.inputs])


def _attention(op: ops.Attention, run: GraphRun) -> Floats:
    if op.cache:
        group, pool = run.cache[op.cache]
    else:  # An encoder's keys and values are rounded like any others, and then dropped.
        group, blocks = 0, len(run.step.block_tables[0][0])
        pool = np.zeros((blocks, BLOCK_TOKENS, 2 * op.heads.kv * op.heads.size), np.float16)
    tables = run.step.block_tables[group]
    return np.concatenate([_attend(op, run, index, pool, table) for index, table in enumerate(tables)])


def _attend(
    op: ops.Attention, run: GraphRun, sequence: int, pool: NDArray[np.float16], table: list[int]
) -> Floats:
    """The output for one sequence's rows."""
    step, own_rows = run.step, slice(*run.step.query_offsets[sequence : sequence + 2])
    qkv, length = run.values[op.input][own_rows], step.context_lengths[sequence]
    tree = step.trees[sequence] if step.trees else []
    shifts = np.zeros((len(qkv), 3), np.int32) if step.shifts is None else step.shifts[own_rows]
    source = step.source_lengths[sequence] if step.source_lengths else 0
    heads, everything = op.heads, np.arange(length)
    blocks, slots = np.array(table)[everything // BLOCK_TOKENS], everything % BLOCK_TOKENS
    rows = everything[-len(qkv) :]
    all_positions, on_path = _unfold(tree, length, rows)
    positions = all_positions[rows]
    q, k, v = np.split(qkv.reshape(len(qkv), -1, heads.size), [heads.query, heads.query + heads.kv], axis=1)
    v = k if op.keys_are_values else v
    if op.norms:
        q = _normalize(q, op.norms.epsilon) * run.tensor(op.norms.query)
        k = _normalize(k, op.norms.epsilon) * run.tensor(op.norms.key) if op.norms.key else k
        v = _normalize(v, op.norms.epsilon) if op.norms.values else v
    q = q * np.where(np.arange(heads.size) < 2 * len(op.frequencies), op.rotary_gain, 1).astype(np.float32)
    if growth := op.query_growth:
        q *= 1 + growth.rate * np.log1p(positions // growth.period)[:, None, None]
    if op.looks_ahead and step.lookahead:
        on_path |= (everything > rows[:, None]) & (everything <= (rows + step.lookahead[own_rows])[:, None])
    if op.stores:
        turned = positions[:, None] + shifts
        k = _rotate(op, k, turned)
        if run.round_kv:  # A key bias is kept out of what is rounded.
            bias = run.tensor(op.key_bias).reshape(k.shape[1:]) if op.key_bias else np.float32(0)
            waves = _rotate(op, np.broadcast_to(bias, k.shape), turned)
            k, v = run.round_kv(k - waves, v)
            k += waves
        pool[blocks[rows], slots[rows]] = np.concatenate([k, v], axis=1).reshape(len(qkv), -1)
    if not heads.query:
        return qkv[:, :0]

    cached = pool[blocks, slots].astype(np.float32).reshape(length, 2, heads.kv, heads.size)
    keys, values = cached.repeat(heads.query // heads.kv, axis=2).transpose(1, 2, 0, 3)
    window = op.window or length
    age = positions[:, None] - all_positions
    is_sink = all_positions < source + op.sink_tokens

    def scores_at(query_positions: NDArray[np.int64]) -> Floats:
        queries = _rotate(op, q, query_positions[:, None] + shifts).transpose(1, 0, 2)
        scores = np.asarray(queries @ keys.transpose(0, 2, 1) * op.scale, np.float32)
        if op.bias:
            reach, offsets = run.tensor(op.bias).shape[1] // 2, all_positions - query_positions[:, None]
            scores += run.tensor(op.bias)[:, np.clip(offsets, -reach, reach) + reach]
        return scores

    # Sinks are scored as if the window had never moved, so no distance exceeds those seen in training.
    unmoved = np.minimum(positions, source + window - 1)
    scores = np.where(is_sink, scores_at(unmoved), scores_at(positions))
    in_source = everything < source
    segment = np.searchsorted(step.segments, everything, side="right")
    seen = {
        "causal": on_path & ~in_source & (is_sink | (age < window - op.sink_tokens)),
        "cross": np.broadcast_to(in_source, age.shape),
        "all": abs(age) <= (length if op.radius is None else op.radius),
        "segment": segment[rows, None] == segment,
    }
    scores[:, ~seen[op.mask]] = -np.inf
    sink = run.tensor(op.sink_logits)[:, None, None] if op.sink_logits else np.float32(-np.inf)
    top = np.maximum(scores.max(axis=2, keepdims=True), sink)
    weights = np.exp(scores - top)
    mixed: Floats = weights @ values / (weights.sum(axis=2, keepdims=True) + np.exp(sink - top))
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


def _rotate(op: ops.Attention, x: Floats, positions: NDArray[np.int64]) -> Floats:
    if not op.frequencies:
        return x
    angles = positions[:, None, list(op.axes or [0])] * np.array(op.frequencies)
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    first, second, rest = np.split(x, [len(op.frequencies), 2 * len(op.frequencies)], axis=2)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=2)


LOWERINGS: dict[type[ops.Op], Callable[[Any, GraphRun], Floats]] = {
    ops.Embed: _embed,
    ops.AddEmbedding: _add_embedding,
    ops.Input: _input,
    ops.Overlay: _overlay,
    ops.Join: _join,
    ops.Slice: _slice,
    ops.Fold: _fold,
    ops.SelectRows: _select_rows,
    ops.Norm: _norm,
    ops.Gate: _gate,
    ops.GatedNorm: _gated_norm,
    ops.Clamp: _clamp,
    ops.Linear: _linear,
    ops.Experts: _experts,
    ops.Attention: _attention,
    **dict.fromkeys(ONE_TOKEN, _recurrent),
}
