"""The Backend verbs over a native Plan."""

from dataclasses import replace
from functools import partial

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.base import NO_ADAPTER, BackendOptions, FinishedStep, Step
from fleetwing.backends.cpu._native import BUILD, Machine
from fleetwing.backends.cpu.arithmetic import Arithmetic
from fleetwing.backends.cpu.encoder import Encoder
from fleetwing.backends.cpu.layout import Layout
from fleetwing.backends.cpu.loading import load_weights
from fleetwing.backends.cpu.low_rank import pack_adapter
from fleetwing.backends.cpu.lowering import LOGIT_ROWS
from fleetwing.backends.cpu.stage import Stage
from fleetwing.backends.sources import split_sources
from fleetwing.models import Model
from fleetwing.models.media import EncoderInput
from fleetwing.weights.adapters import Adapter


class CPUBackend(Stage):
    overlaps = False
    device_memory = None

    def __init__(self, model: Model, options: BackendOptions, machine: Machine | None = None) -> None:
        arithmetic = Arithmetic.of(model, options)
        instruction_set, quantization = arithmetic.instruction_set, arithmetic.quantization
        self.program = program = model.program
        self.machine = machine or Machine(instruction_set, arithmetic.threads)
        self.layout = Layout(model, quantization)
        weights = load_weights(self.machine, instruction_set, model, self.layout, quantization)
        lower = arithmetic.lowering(self.machine, self.layout, weights.memory)
        super().__init__(lower, model, program, program.source, options)
        self.encoder = Encoder(partial(lower, program.encoder)) if program.encoder else None
        self.plan = self._lowered.plan
        self.source_plan = self._source.plan if self._source else None
        self._adapter_slots: set[int] = set()

        self.weight_bytes = self.layout.size
        self.scratch_bytes += self.encoder.scratch_bytes if self.encoder else 0
        self.settings = arithmetic.settings
        covered = (BUILD, instruction_set, weights.checksum, arithmetic.kv_type.name, program)
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr(covered).encode())

    def step(self, step: Step) -> FinishedStep:
        return FinishedStep(self.run(*split_sources(step)))

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]:
        assert self.encoder is not None
        return self.encoder.run(input, adapter)

    def encoding_bytes(self, tokens: int) -> int:
        return self.encoder.bytes_for(tokens) if self.encoder else 0

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs the step, and gives the whole row of logits of each row that its draws name."""
        rows = len({draw.row for draw in step.draws})
        if rows > LOGIT_ROWS:
            raise ValueError(f"logits are kept for at most {LOGIT_ROWS} draws")
        self.step(replace(step, draws=[draw._replace(in_prompt=True) for draw in step.draws]))
        logits = self.program.head.output
        return self._lowered.arrays[logits][:rows, : logits.width].copy()

    def load_adapter(self, adapter: Adapter) -> int:
        slot = min(set(range(len(self._adapter_slots) + 1)) - self._adapter_slots)
        self._adapter_slots.add(slot)
        self.add_adapter(slot, adapter)
        if self.encoder and self.program.encoder:
            self.encoder.add_adapter(slot, pack_adapter(adapter, self.program.encoder, self._tensors))
        return slot

    def unload_adapter(self, slot: int) -> None:
        self.remove_adapter(slot)
        if self.encoder:
            self.encoder.remove_adapter(slot)
        self._adapter_slots.remove(slot)

    def close(self) -> None:
        """Gives back the memory and ends the threads, even if someone still holds this object."""
        for name in ("plan", "source_plan", "_lowered", "_source", "encoder", "_pools", "machine"):
            vars(self).pop(name, None)
