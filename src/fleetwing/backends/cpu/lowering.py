"""Binds a Graph to packed weights and to buffers, once, as a native Plan that replays it for every step.

`LOWERINGS` has a function for each op, which adds its native op to the plan. Buffers are shared in place, so
a native op must allow its output to be an input of the same shape.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from itertools import zip_longest
from math import inf
from time import perf_counter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu import _native as native
from fleetwing.backends.cpu._native import GROUP, MAX_HEAD_SIZE, Buffer, CPUContext, KVType, Matrix, Plan
from fleetwing.backends.cpu.adapters import PackedLowRank
from fleetwing.backends.cpu.reading import READ_PATTERNS, ReadTuner
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.backends.key_bias import key_waves
from fleetwing.backends.sizes import round_up
from fleetwing.backends.step import SampleResult, Step
from fleetwing.errors import ConfigError, ModelError
from fleetwing.ir import ops
from fleetwing.ir.cache_spec import FullAttentionSpec
from fleetwing.ir.liveness import share_buffers
from fleetwing.ir.ops import Value
from fleetwing.ir.program import Graph
from fleetwing.ir.recurrent_ops import DeltaNet, Mamba2, Recurrence, ShortConv
from fleetwing.system import reserve_memory

LOGIT_ROWS = 32  # The head runs on so many rows at a time, which bounds the memory for logits.
_MOST_TUNED_ROWS = 32  # More wait for arithmetic on any CPU, and not for memory.


class LoweredProgram:
    """A Graph that is ready to run on the CPU.

    With `keep_values`, no buffer is reused, so every op's input can be read after a step. A `lender` has
    the matrices that the layout has borrowed.
    """

    def __init__(
        self,
        context: CPUContext,
        graph: Graph,
        layout: WeightLayout,
        weights: NDArray[np.uint8],
        *,
        max_rows: int,
        kv_type: KVType,
        vocab_map: tuple[int, ...] | None = None,
        keep_values: bool = False,
        lender: "LoweredProgram | None" = None,
    ) -> None:
        self.plan = Plan(context, max_rows)
        # One for each doubling of the rows: a pattern that does 16 rows no harm may slow one row.
        self._tuners = defaultdict[int, ReadTuner](ReadTuner)
        self.graph, self.kv_type = graph, kv_type
        self.arrays, self.scratch_bytes = _allocate(graph, max_rows, keep_values)
        self.inputs: list[ops.Input] = []  # These have no native op: `run` fills their buffers.
        self.layout, self._weights, self._lender = layout, weights, lender
        # An encoder keeps no cache, but its keys and values need a pool while a layer runs.
        is_encoder = not (graph.layers or graph.cache_groups)
        specs = [FullAttentionSpec()] if is_encoder else list(graph.attention_groups)
        self.pools = {spec: self.plan.add_pool(kv_type, spec.window or 0, spec.sink_tokens) for spec in specs}
        for op in graph.body:
            LOWERINGS[type(op)](op, self)
        if graph.head:
            self._add_head(graph.head, vocab_map)
        self.scratch_bytes += self.plan.scratch_bytes()

    def run(self, step: Step) -> list[SampleResult]:
        for op in self.inputs:
            assert step.features is not None
            part = step.features[:, op.start : op.start + op.output.width]
            self.arrays[op.output][: len(part), : op.output.width] = part
        rows = len(step.token_ids)
        tuner = self._tuners[rows.bit_length()] if rows <= _MOST_TUNED_ROWS else None
        self.plan.set_read_pattern(tuner.pattern if tuner else READ_PATTERNS[0])
        started = perf_counter()
        sampled = self.plan.run(step)
        if tuner:
            tuner.observe(rows, perf_counter() - started - self.plan.waited_seconds)
        return [SampleResult(*fields) for fields in sampled]

    def taps(self, rows: int) -> list[NDArray[np.float32]]:
        """Views of what the last step's first `rows` rows left."""
        return [self.arrays[tap][: rows // tap.fold, : tap.width] for tap in self.graph.taps]

    def add_adapter(self, slot: int, factors: Mapping[int, PackedLowRank]) -> None:
        for linear, packed in factors.items():
            self.plan.add_low_rank(slot, linear, *packed)

    @property
    def labels(self) -> list[str]:
        """The name in a profile of each native op of the body."""
        return [self.graph.label(op) for op in self.graph.body if not isinstance(op, ops.Input)]

    def buffer(self, value: Value) -> Buffer:
        return Buffer(self.arrays[value], value.selected, value.fold)

    def matrices(self, *names: str) -> list[Matrix]:
        owner = self._owner(names)
        return [slot.native(owner._weights) for slot in owner.layout.slots(names)]

    def vector(self, *names: str) -> NDArray[np.float32]:
        """A packed vector, which is padded with zeros."""
        return self.layout.vectors[names].within(self._weights)

    def _owner(self, names: tuple[str, ...]) -> "LoweredProgram":
        return self._lender if self._lender and names not in self.layout.stacks else self

    def _add_head(self, head: ops.Linear, vocab_map: tuple[int, ...] | None) -> None:
        owner = self._owner(head.weights)
        slot, weights = owner.layout.matrices[head.weights], owner._weights
        logits, hidden = self.buffer(head.output), self.buffer(head.input)
        self.plan.set_head(logits, hidden, slot.native(weights), head.output.width, head.soft_cap)
        if vocab_map:
            ids = np.array(vocab_map, np.int32)
            matrix, matrix_bytes = slot.native_rows(weights, ids)
            self.plan.set_reduced_head(logits, hidden, matrix, ids, head.soft_cap)
            self.scratch_bytes += matrix_bytes


def _embed(op: ops.Embed, to: LoweredProgram) -> None:
    to.plan.add_embed(to.buffer(op.output), to.matrices(op.table)[0], op.output.width, op.scale)


def _add_embedding(op: ops.AddEmbedding, to: LoweredProgram) -> None:
    buffers, shape = (
        (to.buffer(op.output), to.buffer(op.input)),
        to.layout.model.checkpoint.tensors[op.table].shape,
    )
    to.plan.add_add_embedding(*buffers, to.vector(op.table), shape[0], op.output.width, op.by == "position")


def _input(op: ops.Input, to: LoweredProgram) -> None:
    to.inputs.append(op)


def _overlay(op: ops.Overlay, to: LoweredProgram) -> None:
    to.plan.add_overlay(to.buffer(op.output), to.buffer(op.input), op.start, op.output.width, op.adds)


def _join(op: ops.Join, to: LoweredProgram) -> None:
    left, right = to.buffer(op.left), to.buffer(op.right)
    to.plan.add_join(to.buffer(op.output), left, op.left.width, right, op.right.width)


def _slice(op: ops.Slice, to: LoweredProgram) -> None:
    to.plan.add_slice(to.buffer(op.output), to.buffer(op.input), op.start, op.output.width)


def _fold(op: ops.Fold, to: LoweredProgram) -> None:
    to.plan.add_fold(to.buffer(op.output), to.buffer(op.input), op.input.width)


def _select_rows(op: ops.SelectRows, to: LoweredProgram) -> None:
    to.plan.add_select_rows(to.buffer(op.output), to.buffer(op.input))


def _norm(op: ops.Norm, to: LoweredProgram) -> None:
    output, input = to.buffer(op.output), to.buffer(op.input)
    residual, kind = op.residual and to.buffer(op.residual), native.NormKind[op.kind]
    weight, bias = to.vector(op.weight), to.vector(op.bias) if op.bias else None
    to.plan.add_norm(output, input, weight, bias, residual, op.input.width, op.epsilon, kind)


def _gate(op: ops.Gate, to: LoweredProgram) -> None:
    buffers = to.buffer(op.output), to.buffer(op.input), to.buffer(op.gate)
    to.plan.add_gate(*buffers, op.output.width, op.gate.width == 1, native.Activation[op.activation])


def _gated_norm(op: ops.GatedNorm, to: LoweredProgram) -> None:
    buffers, weight = (to.buffer(op.output), to.buffer(op.input), to.buffer(op.gate)), to.vector(op.weight)
    to.plan.add_gated_norm(*buffers, op.start, weight, op.output.width, op.group, op.epsilon, op.gates_first)


def _clamp(op: ops.Clamp, to: LoweredProgram) -> None:
    to.plan.add_clamp(to.buffer(op.output), to.buffer(op.input), op.output.width, op.low, op.high)


def _linear(op: ops.Linear, to: LoweredProgram) -> None:
    output, input = to.buffer(op.output), to.buffer(op.input)
    residual = op.residual and to.buffer(op.residual)
    parts, bias = to.matrices(*op.weights), to.vector(*op.biases) if op.biases else None
    to.plan.add_linear(output, input, parts, bias, residual, op.gated, native.Activation[op.activation])


def _experts(op: ops.Experts, to: LoweredProgram) -> None:
    buffers = to.buffer(op.output), to.buffer(op.input), to.buffer(op.scores)
    (up,), (down,) = to.matrices(*op.ups), to.matrices(*op.downs)
    up_bias, down_bias = (to.vector(*names) if names else None for names in (op.up_biases, op.down_biases))
    to.plan.add_experts(
        *buffers,
        residual=op.residual and to.buffer(op.residual),
        up=up,
        up_bias=up_bias,
        down=down,
        down_bias=down_bias,
        count=op.count,
        chosen=op.chosen,
        renormalizes=op.renormalizes,
        gains=to.vector(op.gains) if op.gains else None,
        activation=native.Activation[op.activation],
        limit=op.limit,
        gated=op.gated,
        sigmoid=op.sigmoid,
        choice_bias=to.vector(op.choice_bias) if op.choice_bias else None,
    )


def _attention(op: ops.Attention, to: LoweredProgram) -> None:
    size, options = op.heads.size, native.AttentionOptions()
    if size > MAX_HEAD_SIZE or size % 2:
        raise ModelError(f"head_dim is {size}; the CPU kernels take even sizes of at most {MAX_HEAD_SIZE}")
    options.scale, options.mask, options.looks_ahead = op.scale, native.MaskKind[op.mask], op.looks_ahead
    options.slots, options.radius = op.cache.number if op.cache else 0, op.radius
    options.stores, options.keys_are_values = op.stores, op.keys_are_values
    options.rotary, options.rotary_gain = (
        list(zip_longest(op.frequencies, op.axes, fillvalue=0)),
        op.rotary_gain,
    )
    if op.norms:
        options.query_norm, options.epsilon = to.vector(op.norms.query).tolist(), op.norms.epsilon
        options.key_norm = to.vector(op.norms.key).tolist() if op.norms.key else []
        options.value_norm = [1.0] * round_up(size, GROUP) * op.norms.values
    if op.bias:
        options.bias = to.vector(op.bias)[: to.layout.model.checkpoint.size([op.bias])].tolist()
    if op.sink_logits:
        options.sink_logits = to.vector(op.sink_logits)[: op.heads.query].tolist()
    if op.query_growth:
        options.growth_rate, options.growth_period = op.query_growth
    waves = []
    if op.key_bias and to.kv_type not in (KVType.fp16, KVType.int16):
        waves = key_waves(op, to.vector(op.key_bias)[: op.heads.kv * size])
    pool = to.pools[op.cache.spec] if op.cache else 0
    to.plan.add_attention(to.buffer(op.output), to.buffer(op.input), op.heads, pool, options, waves)


def _short_conv(op: ShortConv, to: LoweredProgram) -> None:
    output, input, activation = to.buffer(op.output), to.buffer(op.input), native.Activation[op.activation]
    weight, bias = to.vector(op.weight), to.vector(op.bias) if op.bias else None
    to.plan.add_short_conv(
        output, input, op.start, op.output.width, weight, bias, op.taps, activation, op.gated
    )


def _recurrence(op: Recurrence, to: LoweredProgram) -> None:
    buffers = to.buffer(op.output), to.buffer(op.input), to.buffer(op.gates)
    skip, limits = (to.vector(op.skip), op.step_limits) if isinstance(op, Mamba2) else (None, (0, inf))
    vectors = to.vector(op.rates), to.vector(op.step_bias), skip
    to.plan.add_recurrence(*buffers, op.start, *op.heads[:4], op.heads.tiled, *vectors, *limits)


LOWERINGS: dict[type[ops.Op], Callable[[Any, LoweredProgram], None]] = {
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
    ShortConv: _short_conv,
    DeltaNet: _recurrence,
    Mamba2: _recurrence,
}


def _allocate(graph: Graph, max_rows: int, keep_values: bool) -> tuple[dict[Value, NDArray[np.float32]], int]:
    """An array for each value, and their total size."""
    owners = share_buffers(graph, lambda value: value if keep_values else value._replace(id=0), in_place=True)
    heights = {owner: max(max_rows // owner.fold, 1) for owner in owners.values()}
    if head := graph.head:
        owners[head.output], heights[head.output] = head.output, LOGIT_ROWS
    sizes = [rows * round_up(owner.width, GROUP) for owner, rows in heights.items()]
    try:
        memory = np.frombuffer(reserve_memory(4 * sum(sizes)), np.float32)
    except OSError as error:
        if not graph.layers:  # An encoder's rows are not the step's.
            raise
        raise ConfigError(
            f"Steps of {max_rows:,} tokens need {4 * sum(sizes) >> 20:,} MiB of buffers, which the system "
            "refused. Lower max_step_tokens."
        ) from error
    parts = dict(zip(heights, np.split(memory, np.cumsum(sizes)), strict=False))
    return {value: parts[owner].reshape(heights[owner], -1) for value, owner in owners.items()}, memory.nbytes
