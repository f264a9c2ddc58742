"""Binds a Program, or one of its graphs, to packed weights and to buffers, as a native Plan."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import zip_longest

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import (
    GROUP,
    MAX_HEAD_SIZE,
    Activation,
    Buffer,
    KVType,
    Machine,
    NormKind,
    Plan,
    Reach,
)
from fleetwing.backends.cpu.adapters import PackedLowRank
from fleetwing.backends.cpu.weights import WeightLayout, round_up
from fleetwing.backends.key_bias import key_waves
from fleetwing.backends.step import KVGroup, SampleResult, Step
from fleetwing.errors import ConfigError, ModelError
from fleetwing.ir.ops import (
    Attention,
    Embed,
    Fold,
    Input,
    Join,
    Linear,
    Norm,
    Op,
    Overlay,
    SelectRows,
    Value,
)
from fleetwing.ir.program import Graph, Program
from fleetwing.system import reserve_memory

LOGIT_ROWS = 32


class LoweredProgram:
    """With `keep_values`, no buffer is reused, so every op's input can be read after a step."""

    def __init__(
        self,
        machine: Machine,
        graph: Graph,
        layout: WeightLayout,
        weights: NDArray[np.uint8],
        *,
        max_rows: int,
        kv_type: KVType,
        vocab_map: tuple[int, ...] | None = None,
        keep_values: bool = False,
    ) -> None:
        self.plan = Plan(machine, max_rows)
        self.graph, self.max_rows, self.kv_type = graph, max_rows, kv_type
        self.arrays, self.scratch_bytes = _allocate(graph, max_rows, keep_values)
        self._inputs = [op for op in graph.body if isinstance(op, Input)]
        self._layout, self._weights = layout, weights
        pools = dict.fromkeys(op.pool for op in graph.body if isinstance(op, Attention))
        self._pools = {pool: self.plan.add_pool(kv_type, pool[0] or 0, pool[1]) for pool in pools}
        for op in graph.body:
            self._add(op)
        if isinstance(graph, Program):
            self._add_head(graph.head, vocab_map)
        self.kv_groups = [
            KVGroup(ops[0].window, ops[0].sink_tokens, len(ops), self.plan.block_bytes(pool))
            for pool, ops in enumerate(graph.attention_groups)
        ]
        self.scratch_bytes += self.plan.scratch_bytes()

    def run(self, step: Step, segments: Sequence[int] = ()) -> list[SampleResult]:
        for op in self._inputs:
            assert step.features is not None
            part = step.features[:, op.start : op.start + op.output.width]
            self.arrays[op.output][: len(part), : op.output.width] = part
        sampled = self.plan.run(
            step.token_ids,
            step.query_offsets,
            step.context_lengths,
            step.block_tables,
            step.samples,
            step.adapters,
            step.trees,
            step.overlay,
            step.shifts,
            step.source_lengths,
            segments,
        )
        return [SampleResult(*fields) for fields in sampled]

    def taps(self, rows: int) -> list[NDArray[np.float32]]:
        """Views of what the last step's first `rows` rows left."""
        return [self.arrays[tap][: rows // tap.fold, : tap.width] for tap in self.graph.taps]

    def add_adapter(self, slot: int, factors: Mapping[int, PackedLowRank]) -> None:
        for linear, packed in factors.items():
            self.plan.add_low_rank(slot, linear, *packed)

    def _add(self, op: Op) -> None:
        plan, layout, weights, output = self.plan, self._layout, self._weights, self._buffer(op.output)
        match op:
            case Embed():
                table = layout.matrices[(op.table,)].native(weights)
                plan.add_embed(output, table, op.output.width, op.scale)
            case Overlay():
                plan.add_overlay(output, self._buffer(op.input), op.start, op.output.width, op.adds)
            case Norm():
                weight, bias = self._vector(op.weight), self._vector(op.bias) if op.bias else None
                input, residual = self._buffer(op.input), self._buffer(op.residual) if op.residual else None
                kind = NormKind[op.kind]
                plan.add_norm(output, input, weight, bias, residual, op.input.width, op.epsilon, kind)
            case Linear():
                matrix = layout.matrices[op.weights].native(weights)
                bias = self._vector(*op.biases) if op.biases else None
                input, residual = self._buffer(op.input), self._buffer(op.residual) if op.residual else None
                plan.add_linear(output, input, matrix, bias, residual, op.gated, Activation[op.activation])
            case Attention():
                self._add_attention(op)
            case Join():
                left, right = self._buffer(op.left), self._buffer(op.right)
                plan.add_join(output, left, op.left.width, right, op.right.width)
            case Fold():
                plan.add_fold(output, self._buffer(op.input), op.input.width)
            case SelectRows():
                plan.add_select(output, self._buffer(op.input))

    def _add_attention(self, op: Attention) -> None:
        size, norms, bias, waves = op.heads.size, None, None, []
        if size > MAX_HEAD_SIZE or size % 2:
            raise ModelError(
                f"head_dim is {size}; the CPU kernels take even sizes of at most {MAX_HEAD_SIZE}"
            )
        if op.norms:
            norms = self._vector(op.norms.query), self._vector(op.norms.key), op.norms.epsilon
        if op.bias:
            bias = self._vector(op.bias)[: self._layout.count(op.bias)]
        if op.key_bias and self.kv_type is not KVType.fp16:
            waves = key_waves(op, self._vector(op.key_bias)[: op.heads.kv * size])
        turns = list(zip_longest(op.frequencies or [0.0] * (size // 2), op.axes, fillvalue=0))
        buffers, pool = (self._buffer(op.output), self._buffer(op.input)), self._pools[op.pool]
        self.plan.add_attention(*buffers, op.heads, turns, pool, op.scale, Reach[op.mask], norms, bias, waves)

    def _add_head(self, head: Linear, vocab_map: tuple[int, ...] | None) -> None:
        slot = self._layout.matrices[head.weights]
        logits, hidden = self._buffer(head.output), self._buffer(head.input)
        self.plan.set_head(logits, hidden, slot.native(self._weights), head.output.width)
        if vocab_map:
            ids = np.array(vocab_map, np.int32)
            matrix, matrix_bytes = slot.native_rows(self._weights, ids)
            self.plan.set_reduced_head(logits, hidden, matrix, ids)
            self.scratch_bytes += matrix_bytes

    def _vector(self, *names: str) -> NDArray[np.float32]:
        return self._layout.vectors[names].within(self._weights)

    def _buffer(self, value: Value) -> Buffer:
        return Buffer(self.arrays[value], value.selected, value.fold)


def _allocate(graph: Graph, max_rows: int, keep_values: bool) -> tuple[dict[Value, NDArray[np.float32]], int]:
    """An array for each value, and their total size. An op may write over an input that it reads last."""
    head = graph.head if isinstance(graph, Program) else None
    last_reader = {value: op for op in graph.ops for value in op.inputs}
    shapes: list[tuple[int, int]] = []
    places: dict[Value, int] = {}
    free: defaultdict[Value, list[int]] = defaultdict(list)  # by all but the id
    for op in graph.ops:
        for value in dict.fromkeys(op.inputs):
            is_kept = keep_values or op is head or value in graph.taps
            if last_reader[value] is op and not is_kept:
                free[value._replace(id=0)].append(places[value])
        spare = free[op.output._replace(id=0)]
        if not spare or op is head:
            spare.append(len(shapes))
            rows = LOGIT_ROWS if op is head else max(max_rows // op.output.fold, 1)
            shapes.append((rows, round_up(op.output.width, GROUP)))
        places[op.output] = spare.pop()

    sizes = [rows * columns for rows, columns in shapes]
    try:
        memory = np.frombuffer(reserve_memory(4 * sum(sizes)), np.float32)
    except OSError as error:
        if head is None:  # An encoder's rows are not the step's.
            raise
        raise ConfigError(
            f"Steps of {max_rows:,} tokens need {4 * sum(sizes) >> 20:,} MiB of buffers, which the system "
            "refused. Lower max_step_tokens."
        ) from error
    arrays = [
        part.reshape(shape) for part, shape in zip(np.split(memory, np.cumsum(sizes)), shapes, strict=False)
    ]
    return {value: arrays[place] for value, place in places.items()}, memory.nbytes
