"""The Backend verbs over a native Plan."""

from dataclasses import replace
from math import prod

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.base import FinishedStep, Step
from fleetwing.backends.cpu._native import Machine
from fleetwing.backends.cpu.arithmetic import Arithmetic
from fleetwing.backends.cpu.layout import Layout
from fleetwing.backends.cpu.loading import load_weights
from fleetwing.backends.cpu.lowering import LOGIT_ROWS
from fleetwing.backends.cpu.stage import CPUStage
from fleetwing.backends.cpu.weight_cache import PackedWeights
from fleetwing.backends.sources import split_sources
from fleetwing.config import EngineConfig
from fleetwing.ir.program import Linear
from fleetwing.models import Model
from fleetwing.sources.adapters import Adapter
from fleetwing.system import reserve_memory


class CPUBackend(CPUStage):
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
        self.layout = Layout(model, quantization)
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
        rows = len({draw.row for draw in step.draws})
        if rows > LOGIT_ROWS:
            raise ValueError(f"logits are kept for at most {LOGIT_ROWS} draws")
        self.step(replace(step, draws=[draw._replace(in_prompt=True) for draw in step.draws]))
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
