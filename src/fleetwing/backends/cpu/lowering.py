"""Binds a Program to packed weights and to buffers, as a native Plan."""

from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import KVGroup
from fleetwing.backends.cpu._native import GROUP, MAX_HEAD_SIZE, Buffer, KVType, Machine, Plan
from fleetwing.backends.cpu.layout import Layout, round_up
from fleetwing.errors import ModelError
from fleetwing.models.program import (
    Attention,
    Embed,
    Input,
    Join,
    Linear,
    Norm,
    Op,
    Program,
    SelectRows,
    Value,
    inputs_of,
)
from fleetwing.system import reserve_memory

LOGIT_ROWS = 32


class LoweredProgram:
    """With `keep_values`, no buffer is reused, so every op's input can be read after a step."""

    def __init__(
        self,
        machine: Machine,
        program: Program,
        layout: Layout,
        weights: NDArray[np.uint8],
        *,
        max_rows: int,
        kv_type: KVType,
        vocab_map: tuple[int, ...] | None = None,
        keep_values: bool = False,
    ) -> None:
        self.plan = Plan(machine, max_rows)
        self.arrays, buffer_bytes = _allocate(program, max_rows, keep_values)
        self.inputs = [op for op in program.body if isinstance(op, Input)]
        self._layout, self._weights = layout, weights
        groups = program.attention_groups
        self._pools = {
            ops[0].window: self.plan.add_pool(kv_type, ops[0].window or 0, ops[0].sink_tokens)
            for ops in groups
        }
        for op in program.body:
            self._add(op)
        head = program.head
        slot, logits, hidden = (
            layout.matrices[head.weights],
            self._buffer(head.output),
            self._buffer(head.input),
        )
        self.plan.set_head(logits, hidden, slot.native(weights), head.output.width)
        if vocab_map:
            ids = np.array(vocab_map, np.int32)
            matrix, matrix_bytes = slot.native_rows(weights, ids)
            self.plan.set_reduced_head(logits, hidden, matrix, ids)
            buffer_bytes += matrix_bytes
        self.kv_groups = [
            KVGroup(ops[0].window, ops[0].sink_tokens, len(ops), self.plan.block_bytes(pool))
            for pool, ops in enumerate(groups)
        ]
        self.scratch_bytes = buffer_bytes + self.plan.scratch_bytes()

    def _add(self, op: Op) -> None:
        plan, layout, weights, output = self.plan, self._layout, self._weights, self._buffer(op.output)
        match op:
            case Embed():
                plan.add_embed(output, layout.matrices[(op.table,)].native(weights), op.output.width)
            case Norm():
                weight = layout.vectors[(op.weight,)].within(weights)
                plan.add_norm(output, self._buffer(op.input), weight, op.input.width, op.epsilon)
            case Linear():
                matrix = layout.matrices[op.weights].native(weights)
                bias = layout.vectors[op.biases].within(weights) if op.biases else None
                residual = self._buffer(op.residual) if op.residual else None
                plan.add_linear(output, self._buffer(op.input), matrix, bias, residual, op.gated)
            case Attention():
                if op.heads.size > MAX_HEAD_SIZE:
                    raise ModelError(
                        f"head_dim is {op.heads.size}; the CPU kernels take at most {MAX_HEAD_SIZE}"
                    )
                plan.add_attention(
                    output, self._buffer(op.input), op.heads, op.frequencies, self._pools[op.window]
                )
            case Join():
                left, right = self._buffer(op.left), self._buffer(op.right)
                plan.add_join(output, left, op.left.width, right, op.right.width)
            case SelectRows():
                plan.add_select(output, self._buffer(op.input))

    def _buffer(self, value: Value) -> Buffer:
        return Buffer(self.arrays[value], value.selected)


def _allocate(
    program: Program, max_rows: int, keep_values: bool
) -> tuple[dict[Value, NDArray[np.float32]], int]:
    """An array for each value, and their total size. An op may write over an input that it reads last."""
    ops = (*program.body, program.head)
    last_reader = {value: op for op in ops for value in inputs_of(op)}
    shapes: list[tuple[int, int]] = []
    places: dict[Value, int] = {}
    free: defaultdict[tuple[int, bool], list[int]] = defaultdict(list)
    for op in ops:
        for value in dict.fromkeys(inputs_of(op)):
            is_kept = keep_values or op is program.head or value in program.taps
            if last_reader[value] is op and not is_kept:
                free[value.width, value.selected].append(places[value])
        spare = free[op.output.width, op.output.selected]
        if not spare or op is program.head:
            spare.append(len(shapes))
            shapes.append((LOGIT_ROWS if op is program.head else max_rows, round_up(op.output.width, GROUP)))
        places[op.output] = spare.pop()

    sizes = [rows * columns for rows, columns in shapes]
    memory = np.frombuffer(reserve_memory(4 * sum(sizes)), np.float32)
    arrays = [
        part.reshape(shape) for part, shape in zip(np.split(memory, np.cumsum(sizes)), shapes, strict=False)
    ]
    return {value: arrays[place] for value, place in places.items()}, memory.nbytes
