"""The Backend verbs, and a walk over a Program's ops."""

import functools
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.reference.ops import ACTIVATIONS, Floats, SequenceContext, attend, normalize
from fleetwing.backends.reference.sampling import sample
from fleetwing.backends.step import (
    BLOCK_TOKENS,
    NO_ADAPTER,
    FinishedStep,
    KVGroup,
    Step,
    borrowed_slots,
    encoder_step,
    in_order,
    split_sources,
)
from fleetwing.ir.ops import Attention, Embed, Fold, Input, Join, Linear, Norm, Op, Overlay, SelectRows, Value
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter


class ReferenceRunner:
    """Full-precision weights and fp16 KV. A block is [slot, channel], with its layers side by side."""

    overlaps = False
    encodes_concurrently = False
    device_memory = None

    def __init__(self, model: Model, vocab_map: Sequence[int] | None = None) -> None:
        self._vocab_map = vocab_map
        self._adapters: list[Adapter | None] = []
        self._program = program = model.program
        self._tensor = functools.cache(model.checkpoint.read)
        self._pools: list[NDArray[np.float16]] = []
        self._values: dict[Value, Floats] = {}
        self._places: dict[Value, tuple[int, slice]] = {}
        groups = []
        for group, layers in enumerate(program.attention_groups):
            channels = 0
            for op in layers:
                width = 2 * op.heads.kv * op.heads.size
                self._places[op.output] = (group, slice(channels, channels + width))
                channels += width
            groups.append(KVGroup(op.window, op.sink_tokens, len(layers), BLOCK_TOKENS * channels * 2))
        self._places |= {
            op: self._places[owner] for op, owner in borrowed_slots(program, program.source).items()
        }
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
        rows = zip(self.logits(step), step.samples, strict=True)
        return FinishedStep([sample(logits, request, self._vocab_map) for logits, request in rows])

    def logits(self, step: Step) -> Floats:
        sources, answers = split_sources(step)
        if sources and self._program.source:
            self._run(self._program.source, sources)
        if not answers:
            return np.empty((0, 0), np.float32)
        self._run(self._program, answers)
        return self._values[self._program.head.output]

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> Floats:
        encoder = self._program.encoder
        assert encoder is not None
        self._run(encoder, encoder_step(input, adapter), input.segments)
        return in_order([self._values[tap] for tap in encoder.taps], input)

    def encoding_bytes(self, tokens: int) -> int:
        """It keeps to no memory budget."""
        return 0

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

    def _run(self, graph: Graph, step: Step, segments: Sequence[int] = ()) -> None:
        for op in graph.ops:
            self._values[op.output] = self._compute(op, step, segments)

    def _compute(self, op: Op, step: Step, segments: Sequence[int]) -> Floats:
        values = self._values
        match op:
            case Embed():
                return self._tensor(op.table)[step.token_ids] * np.float32(op.scale)
            case Input():
                assert step.features is not None
                return step.features[:, op.start : op.start + op.output.width]
            case Overlay():
                x = values[op.input].copy()
                if step.overlay:
                    rows, given = step.overlay
                    x[rows] = given[:, op.start : op.start + op.output.width] + (x[rows] if op.adds else 0)
                return x
            case Join():
                return np.concatenate([values[op.left], values[op.right]], axis=1)
            case Fold():
                x, run = values[op.input], op.output.fold // op.input.fold
                return x[: len(x) // run * run].reshape(-1, op.output.width)
            case SelectRows():
                return values[op.input][[request.row for request in step.samples]]
            case Norm():
                y = normalize(values[op.input], op.epsilon, op.kind) * self._tensor(op.weight)
                y = y + self._tensor(op.bias) if op.bias else y
                return y if op.residual is None else y + values[op.residual]
            case Linear():
                x = values[op.input]
                parts = [x @ self._tensor(name).T for name in op.weights]
                self._adapt(op, x, parts, step)
                y = np.concatenate(parts, axis=1)
                if op.biases:
                    y += np.concatenate([self._tensor(name) for name in op.biases])
                activate = ACTIVATIONS[op.activation]
                y = activate(y[:, : op.output.width]) * y[:, op.output.width :] if op.gated else activate(y)
                return y if op.residual is None else y + values[op.residual]
            case Attention():
                return self._attend(op, step, segments)

    def _adapt(self, op: Linear, x: Floats, outputs: list[Floats], step: Step) -> None:
        slots = np.repeat(
            step.adapters or [NO_ADAPTER] * len(step.context_lengths), np.diff(step.query_offsets)
        )
        slots = slots[[request.row for request in step.samples]] if op.output.selected else slots[: len(x)]
        for slot, adapter in enumerate(self._adapters):
            for layer, output in zip(op.layers, outputs, strict=False):
                if adapter and (factors := adapter.layers.get(layer)):
                    output[slots == slot] += x[slots == slot] @ factors.down.T @ factors.up.T

    def _attend(self, op: Attention, step: Step, segments: Sequence[int]) -> Floats:
        if op.output in self._places:
            group, channels = self._places[op.output]
            pool, tables = self._pools[group][:, :, channels], step.block_tables[group]
        else:  # An encoder's keys and values are rounded like any others, and then dropped.
            tables = step.block_tables[0]
            pool = np.zeros((len(tables[0]), BLOCK_TOKENS, 2 * op.heads.kv * op.heads.size), np.float16)
        shifts = np.zeros((len(step.token_ids), 3), np.int32) if step.shifts is None else step.shifts
        outputs = []
        for index, (start, end) in enumerate(pairwise(step.query_offsets)):
            context = SequenceContext(
                step.context_lengths[index],
                tables[index],
                step.trees[index] if step.trees else [],
                shifts[start:end],
                step.source_lengths[index] if step.source_lengths else 0,
                segments,
            )
            outputs.append(attend(op, self._values[op.input][start:end], context, pool, self._tensor))
        return np.concatenate(outputs)
