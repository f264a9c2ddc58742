"""A side on a CPU: how its weights are calibrated, packed and loaded."""

from collections.abc import Sequence

import numpy as np
import xxhash

from fleetwing import system
from fleetwing.backends.cpu._native import BUILD, Machine
from fleetwing.backends.cpu.arithmetic import Arithmetic
from fleetwing.backends.cpu.loading import ActivationMeter, balancing_scales, load_weights, needs_calibration
from fleetwing.backends.cpu.runner import CPUStage
from fleetwing.backends.cpu.weights import WeightLayout, pack_weights
from fleetwing.backends.split.side import Scales, graphs_of, linears_of
from fleetwing.backends.split.slicing import LayerSlice
from fleetwing.config import EngineConfig
from fleetwing.ir.program import Graph
from fleetwing.models import Model


class CPUSide:
    """`name` tells its packed weights from those of the whole model and of other cuts."""

    device = None

    def __init__(
        self,
        name: str,
        model: Model,
        config: EngineConfig,
        slices: Sequence[LayerSlice],
        encoder: Graph | None,
    ) -> None:
        self.arithmetic = arithmetic = Arithmetic.of(model, config)
        self.machine = Machine(arithmetic.instruction_set, arithmetic.threads)
        graphs = [*graphs_of(slices), *([encoder] if encoder else [])]
        self.layout = WeightLayout(model, arithmetic.quantization, graphs)
        self._name, self._model, self._config, self._slices = name, model, config, slices
        self._encoder = encoder
        self.settings, self.weight_bytes = arithmetic.settings, self.layout.size
        self.kernels = BUILD, arithmetic.instruction_set
        self.needs_scales = needs_calibration(model, arithmetic.quantization)

    def start_calibration(self) -> list[ActivationMeter]:
        """A meter for each slice, on plainly packed weights."""
        memory = np.frombuffer(system.reserve_memory(self.layout.size), np.uint8)
        self._weight_energies = pack_weights(self.machine, self._model.checkpoint, self.layout, memory, {})
        self._meters = [
            ActivationMeter(self.machine, each.graph, self.layout, memory) for each in self._slices
        ]
        return self._meters

    def finish_calibration(self) -> Scales:
        meters = vars(self).pop("_meters")
        energies = {names: energy for meter in meters for names, energy in meter.energies.items()}
        found = balancing_scales(energies, self._weight_energies)
        parts = [found.get(op.weights, np.ones(op.input.width)) for op in linears_of(self._slices)]
        return np.concatenate(parts).astype(np.float32)

    def load(self, scales: Scales | None) -> list[CPUStage]:
        linears, arithmetic, by_name = linears_of(self._slices), self.arithmetic, {}
        if scales is not None:
            parts = np.split(scales.astype(np.float64), np.cumsum([op.input.width for op in linears]))
            by_name = {op.weights: part for op, part in zip(linears, parts, strict=False)}
        instruction_set, quantization = arithmetic.instruction_set, arithmetic.quantization
        weights = load_weights(
            self.machine, instruction_set, self._model, self.layout, quantization, (self._name, by_name)
        )
        covered = (weights.sources, instruction_set, weights.checksum, arithmetic.kv_type.name, self._slices)
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr(covered).encode())
        lower = arithmetic.lowering(self.machine, self.layout, weights.memory)
        stages = [
            CPUStage(lower, self._model, each.graph, each.source, self._config, None if at else self._encoder)
            for at, each in enumerate(self._slices)
        ]
        self._scratch_bytes = sum(stage.scratch_bytes for stage in stages)
        return stages

    def room(self) -> int | None:
        free = (system.available_memory() - system.mapped_memory()) * 9 // 10 - self._scratch_bytes
        return max(free, 1) if system.available_memory() else None
