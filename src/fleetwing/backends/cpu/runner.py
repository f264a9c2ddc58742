"""Runs a Program's encoder, whose input can have any number of rows."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import KVType, Machine
from fleetwing.backends.cpu.adapters import PackedLowRank, pack_adapter
from fleetwing.backends.cpu.arithmetic import Arithmetic
from fleetwing.backends.cpu.loading import load_weights
from fleetwing.backends.cpu.lowering import LOGIT_ROWS, LoweredProgram
from fleetwing.backends.cpu.store import KVPool
from fleetwing.backends.cpu.weight_cache import PackedWeights
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.backends.step import (
    BLOCK_TOKENS,
    NO_ADAPTER,
    FinishedStep,
    KVGroup,
    SampleResult,
    Step,
    encoder_step,
    in_order,
    split_sources,
)
from fleetwing.config import EngineConfig
from fleetwing.ir.ops import Input, Linear
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter
from fleetwing.system import reserve_memory

# Buffers for this many rows are kept, and count as scratch. A larger input has its own while it runs.
_KEPT_ROWS = 2048
# Keys and values live for one layer only, so fewer bits would save nothing.
_KV_TYPE = KVType.fp16


class CPUEncoder:
    """Its plans have threads of their own, and only `run` touches them, so steps can go on meanwhile."""

    def __init__(self, lower: Callable[..., LoweredProgram]) -> None:
        self._lower = lower
        self._adapters: dict[int, dict[int, PackedLowRank]] = {}
        self._kept = self._bind(_KEPT_ROWS)
        self.scratch_bytes = self._kept.scratch_bytes
        self.before_run: Callable[[LoweredProgram], None] | None = None  # for timing

    def bytes_for(self, tokens: int) -> int:
        """What a run that gives so many rows takes beyond the scratch, with its input and its output."""
        graph = self._kept.graph
        rows = tokens * graph.taps[0].fold
        if rows <= _KEPT_ROWS:
            return 0
        features = rows * sum(op.output.width for op in graph.body if isinstance(op, Input))
        outputs = 2 * tokens * sum(tap.width for tap in graph.taps)  # before and after they are put in order
        return self.scratch_bytes * rows // _KEPT_ROWS + 4 * (features + outputs)

    def run(self, input: EncoderInput, adapter: int) -> NDArray[np.float32]:
        lowered = self._kept if input.rows <= _KEPT_ROWS else self._bind(input.rows)
        if self.before_run:
            self.before_run(lowered)
        with ExitStack() as cleanup:
            if adapter != NO_ADAPTER:
                cleanup.callback(lowered.plan.remove_adapter, adapter)
                lowered.add_adapter(adapter, self._adapters[adapter])
            lowered.run(encoder_step(input, adapter), input.segments)
        return in_order(lowered.taps(input.rows), input)

    def add_adapter(self, slot: int, factors: dict[int, PackedLowRank]) -> None:
        self._adapters[slot] = factors

    def remove_adapter(self, slot: int) -> None:
        del self._adapters[slot]

    def _bind(self, rows: int) -> LoweredProgram:
        lowered = self._lower(max_rows=rows, kv_type=_KV_TYPE, own_threads=True)
        pool = KVPool(_KV_TYPE, lowered.plan.block_bytes(0), -(-rows // BLOCK_TOKENS))
        lowered.plan.bind_pool(0, pool.padded)
        lowered.scratch_bytes += pool.padded.nbytes
        return lowered


# MERGED: Some layers of a model, or all, with their KV pools and adapters.


class CPUStage:
    def __init__(
        self,
        lower: Callable[..., LoweredProgram],
        model: Model,
        graph: Graph,
        source: Graph | None,
        config: EngineConfig,
        encoder: Graph | None = None,
    ) -> None:
        self._lowered = lower(graph, vocab_map=model.vocab_map)
        self._source = lower(source) if source else None
        self.encoder = CPUEncoder(partial(lower, encoder)) if encoder else None
        self._encoder_graph = encoder
        self._pools: list[KVPool] = []
        self._tensors = model.checkpoint.tensors
        self._vocab_map = model.vocab_map
        self.kv_groups: Sequence[KVGroup] = self._lowered.kv_groups
        self.scratch_bytes = sum(lowered.scratch_bytes for lowered in self._caching())
        self.scratch_bytes += self.encoder.scratch_bytes if self.encoder else 0

    def allocate_kv(self, blocks: Sequence[int]) -> None:
        groups = zip(self.kv_groups, blocks, strict=True)
        self._pools = [KVPool(self._lowered.kv_type, group.block_bytes, count) for group, count in groups]
        for index, pool in enumerate(self._pools):
            for lowered in self._caching():
                lowered.plan.bind_pool(index, pool.padded)

    def run(self, sources: Step | None, answers: Step | None) -> list[SampleResult]:
        """Takes a step as `split_sources` gives it."""
        if sources and self._source:
            self._source.run(sources)
        return self._lowered.run(answers) if answers else []

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]:
        assert self.encoder is not None
        return self.encoder.run(input, adapter)

    def encoding_bytes(self, tokens: int) -> int:
        return self.encoder.bytes_for(tokens) if self.encoder else 0

    def taps(self, rows: int) -> NDArray[np.float32]:
        return np.concatenate(self._lowered.taps(rows), axis=1)

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        self._pools[group].copy_slots(source, target, tokens)

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None:
        self._lowered.plan.move_slots(group, table, moves)

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return self._pools[group].blocks[list(blocks)]

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        self._pools[group].blocks[list(blocks)] = data

    def add_adapter(self, slot: int, adapter: Adapter) -> None:
        for lowered in self._caching():
            lowered.add_adapter(slot, pack_adapter(adapter, lowered.graph, self._tensors, self._vocab_map))
        if self.encoder and self._encoder_graph:
            self.encoder.add_adapter(slot, pack_adapter(adapter, self._encoder_graph, self._tensors))

    def remove_adapter(self, slot: int) -> None:
        for lowered in self._caching():
            lowered.plan.remove_adapter(slot)
        if self.encoder:
            self.encoder.remove_adapter(slot)

    def close(self) -> None:
        for name in ("_lowered", "_source", "encoder", "_pools"):
            vars(self).pop(name, None)

    def _caching(self) -> list[LoweredProgram]:
        """The plans that read and write the pools."""
        return [self._lowered, self._source] if self._source else [self._lowered]


# MERGED: The Backend verbs over a native Plan.


class CPURunner(CPUStage):
    overlaps = False
    encodes_concurrently = True
    device_memory = None
    attention_format = "f32"  # Whatever the cache holds is widened first.

    def __init__(
        self, model: Model, config: EngineConfig, machine: Machine | None = None, *, is_blank: bool = False
    ) -> None:
        """One that `is_blank` reads no weights. It only tells its sizes, and costs next to no memory."""
        arithmetic = Arithmetic.of(model, config)
        instruction_set, quantization = arithmetic.instruction_set, arithmetic.quantization
        self.program = program = model.program
        self.machine = machine or Machine(instruction_set, arithmetic.threads)
        self.layout = WeightLayout(model, quantization)
        if is_blank:
            weights = PackedWeights(np.frombuffer(reserve_memory(self.layout.size), np.uint8), b"", b"")
        else:
            weights = load_weights(self.machine, instruction_set, model, self.layout, quantization)
        lower = arithmetic.lowering(self.machine, self.layout, weights.memory)
        super().__init__(lower, model, program, program.source, config, program.encoder)
        self.plan = self._lowered.plan
        self.source_plan = self._source.plan if self._source else None
        self._adapter_slots: set[int] = set()

        self.weight_bytes = self.layout.size
        self.settings = arithmetic.settings
        covered = (weights.sources, instruction_set, weights.checksum, arithmetic.kv_type.name, program)
        self.fingerprint = "" if is_blank else xxhash.xxh3_128_hexdigest(repr(covered).encode())

    def step(self, step: Step) -> FinishedStep:
        return FinishedStep(self.run(*split_sources(step)))

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs the step, and gives the whole row of logits of each row that its draws name."""
        rows = len({sample.row for sample in step.samples})
        if rows > LOGIT_ROWS:
            raise ValueError(f"logits are kept for at most {LOGIT_ROWS} draws")
        self.step(replace(step, samples=[sample._replace(in_prompt=True) for sample in step.samples]))
        logits = self.program.head.output
        return self._lowered.arrays[logits][:rows, : logits.width].copy()

    def matrix_of(self, op: Linear) -> tuple[int, str]:
        slot = self.layout.matrices[op.weights]
        return prod(slot.shape), slot.format.name

    def load_adapter(self, adapter: Adapter) -> int:
        slot = min(set(range(len(self._adapter_slots) + 1)) - self._adapter_slots)
        self._adapter_slots.add(slot)
        self.add_adapter(slot, adapter)
        return slot

    def unload_adapter(self, slot: int) -> None:
        self.remove_adapter(slot)
        self._adapter_slots.remove(slot)

    def close(self) -> None:
        """Gives back the memory and ends the threads, even if someone still holds this object."""
        super().close()
        for name in ("plan", "source_plan", "machine"):
            vars(self).pop(name, None)
