"""Some layers of a model, or all, with their KV pools and adapters."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import NO_ADAPTER, Drawn, KVGroup, Step
from fleetwing.backends.cpu.encoder import Encoder
from fleetwing.backends.cpu.kv_pool import KVPool
from fleetwing.backends.cpu.low_rank import pack_adapter
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.config import EngineConfig
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter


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
        self.encoder = Encoder(partial(lower, encoder)) if encoder else None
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

    def run(self, sources: Step | None, answers: Step | None) -> list[Drawn]:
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
