"""The Backend verbs, and a walk over a Program's ops."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.reference.ops import LOWERINGS, Floats, GraphRun
from fleetwing.backends.reference.sampling import sample
from fleetwing.backends.step import (
    BLOCK_TOKENS,
    NO_ADAPTER,
    FinishedStep,
    KVGroup,
    Step,
    encoder_step,
    in_order,
    split_sources,
)
from fleetwing.ir.ops import (
    CacheSlots,
    Value,
)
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
        model.program.require_ops(LOWERINGS, "reference")
        self._vocab_map = vocab_map
        self._adapters: list[Adapter | None] = []
        self._program = program = model.program
        self._tensor = functools.cache(model.checkpoint.read)
        self._pools: list[NDArray[np.float16]] = []
        self._values: dict[Value, Floats] = {}
        self._places: dict[CacheSlots, tuple[int, slice]] = {}
        groups = []
        for group, layers in enumerate(program.cache_groups.values()):
            channels = 0
            for op in layers:
                width = 2 * op.heads.kv * op.heads.size
                assert op.cache
                self._places[op.cache] = (group, slice(channels, channels + width))
                channels += width
            groups.append(KVGroup(op.window, op.sink_tokens, len(layers), BLOCK_TOKENS * channels * 2))
        self.kv_groups: Sequence[KVGroup] = groups
        self.weight_bytes = sum(4 * int(np.prod(info.shape)) for info in model.checkpoint.tensors.values())
        self.scratch_bytes = 0
        self.fingerprint = f"reference {model.checkpoint.digest()} {groups}"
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
        pools, places = self._pools, self._places.items()
        cache = {slots: (group, pools[group][:, :, channels]) for slots, (group, channels) in places if pools}
        adapters = {slot: adapter for slot, adapter in enumerate(self._adapters) if adapter}
        self._values |= GraphRun(step, self._tensor, adapters, cache, segments).compute(graph)
