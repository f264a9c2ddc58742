"""The reference device and runner. `ops.py` computes each op."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from fleetwing.backends.base import BlockStore, Device, KVGroup, ModelRunner, choose_slot
from fleetwing.backends.reference.activations import Floats
from fleetwing.backends.reference.ops import LOWERINGS, GraphRun, KVRounding
from fleetwing.backends.reference.recurrent import ReferenceStates
from fleetwing.backends.reference.sampling import sample
from fleetwing.backends.step import BLOCK_TOKENS, FinishedStep, Step
from fleetwing.backends.store import ArrayStore, JoinedStore
from fleetwing.config import EngineConfig
from fleetwing.ir.ops import CacheSlots, Value
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.sources.adapters import Adapter


class ReferenceDevice(Device):
    """NumPy, on the calling thread. It has one number format, so a config changes nothing."""

    kernels = f"NumPy {np.__version__}", "reference"

    def open_parts(self, model: Model, config: EngineConfig, parts: Sequence[Graph]) -> Sequence[ModelRunner]:
        return [ReferenceRunner(model, part) for part in parts]


class ReferenceRunner(ModelRunner):
    """A runner with full-precision weights and fp16 KV. A slot has its layers' channels side by side."""

    overlaps = False
    encodes_concurrently = False
    scratch_bytes = 0

    def __init__(
        self, model: Model, program: Graph | None = None, round_kv: KVRounding | None = None
    ) -> None:
        program, self._vocab_map, self._round_kv = program or model.program, model.vocab_map, round_kv
        program.require_ops(LOWERINGS, "reference")
        self._passes = {graph.name: graph for graph in program.passes}
        self._adapters: dict[int, Adapter] = {}
        self._tensor = functools.cache(model.checkpoint.read)
        self._values: dict[Value, Floats] = {}
        self._places: dict[CacheSlots, tuple[int, slice]] = {}
        groups = []
        for group, (spec, layers) in enumerate(program.attention_groups.items()):
            channels = 0
            for op in layers:
                width = 2 * op.heads.kv * op.heads.size
                assert op.cache
                self._places[op.cache] = (group, slice(channels, channels + width))
                channels += width
            groups.append(KVGroup(spec, len(layers), BLOCK_TOKENS * channels * 2))
        self.weight_bytes = 4 * model.checkpoint.size(model.checkpoint.tensors)
        self._kv = ArrayStore(groups, np.float16, f"reference {model.checkpoint.digest()} {groups}")
        self._states = ReferenceStates(ops, self._tensor) if (ops := program.recurrent_ops) else None
        store: BlockStore = self._kv
        if self._states:
            store = JoinedStore((store, range(len(groups))), (self._states, [len(groups)]))
        super().__init__(ReferenceDevice(), program, store, {"device": "reference"})

    def run(self, parts: Mapping[str, Step]) -> FinishedStep:
        for name, part in parts.items():
            output = self._compute(self._passes[name], part)
        rows = zip(output, part.samples, strict=True) if part.samples else ()
        return FinishedStep([sample(logits, request, self._vocab_map) for logits, request in rows])

    def run_encoder(self, step: Step) -> Floats:
        encoder = self.program.encoder
        assert encoder is not None
        self._compute(encoder, step)
        return np.concatenate([self._values[tap] for tap in encoder.taps], axis=1)

    def encoding_bytes(self, tokens: int) -> int:
        """Nothing is counted, as the reference keeps to no memory budget."""
        return 0

    def taps(self, rows: int) -> Floats:
        return np.concatenate([self._values[tap][:rows] for tap in self.program.taps], axis=1)

    def logits(self, step: Step) -> Floats:
        """Runs the step, and gives a row of logits for each of its samples."""
        self.step(step)
        head = self.program.ops[-1].output
        return self._values[head] if step.samples else np.empty((0, head.width), np.float32)

    def load_adapter(self, adapter: Adapter, slot: int | None = None) -> int:
        slot = choose_slot(slot, self._adapters)
        self._adapters[slot] = adapter
        return slot

    def unload_adapter(self, slot: int) -> None:
        del self._adapters[slot]

    def close(self) -> None:
        super().close()
        self._tensor.cache_clear()

    def _compute(self, graph: Graph, step: Step) -> Floats:
        """Keeps every op's output, and gives the last."""
        pools, places = self._kv.pools, self._places.items()
        cache = {slots: (group, pools[group][:, :, channels]) for slots, (group, channels) in places if pools}
        run = GraphRun(step, self._tensor, self._adapters, cache, self._states, self._round_kv)
        self._values |= run.compute(graph)
        return self._values[graph.ops[-1].output]
