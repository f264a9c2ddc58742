"""One side of a split model, on whichever device, and the calibration that takes both sides.

Weights that we quantize are balanced by a text that the whole model writes, or reads if it has no head.
That runs once, through the split, so its token ids stay at the edge too. The edge keeps the scales, so that a
cloud can start on a fresh machine without it.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends import open_device
from fleetwing.backends.base import ModelRunner
from fleetwing.backends.cpu.loading import (
    CALIBRATION_ROWS,
    ActivationMeter,
    Balancing,
    balancing_scales,
    calibration_tables,
    needs_calibration,
    run_calibration_text,
)
from fleetwing.backends.cpu.runner import CPUDevice
from fleetwing.backends.cpu.weight_cache import load_or_pack
from fleetwing.backends.cpu.weights import PerChannel, WeightLayout, pack_weights
from fleetwing.backends.split.connection import CloudConnection
from fleetwing.backends.split.slicing import LayerSlice
from fleetwing.backends.step import SampleResult, Step
from fleetwing.config import EngineConfig
from fleetwing.ir.cache_spec import FullAttentionSpec
from fleetwing.models import Model
from fleetwing.system import reserve_memory

if TYPE_CHECKING:
    from fleetwing.backends.cuda.device import CUDADevice
    from fleetwing.backends.cuda.weights import CUDAWeights

logger = logging.getLogger("fleetwing")

Scales = NDArray[np.float32]  # the balancing scales of some matrices, end to end


def identity(model: Model, layers: LayerSlice) -> str:
    """A digest of the model and of the ops that a side runs, which both sides must agree on."""
    return xxhash.xxh3_128_hexdigest(repr((model.checkpoint.digest(), layers)).encode())


class _Passthrough:
    """A runner in the place of an `ActivationMeter`, on a GPU that keeps the stored weights."""

    def __init__(self, runner: ModelRunner) -> None:
        self.runner, self._tables, self._rows = runner, calibration_tables(runner.program), 0
        runner.store.allocate([np.size(tables) for tables in self._tables])

    def run(self, step: Step) -> list[SampleResult]:
        tables, self._rows = [own[: len(step.context_lengths)] for own in self._tables], len(step.token_ids)
        return self.runner.step(replace(step, block_tables=tables)).result()

    def output(self) -> NDArray[np.float32]:
        return self.runner.taps(self._rows)[:, : self.runner.program.taps[0].width]


class Side:
    """The slices that one machine runs, until they are loaded. It is on a GPU only when asked to be.

    `name` tells its packed weights from those of the whole model and of other cuts.
    """

    def __init__(self, name: str, model: Model, config: EngineConfig, slices: Sequence[LayerSlice]) -> None:
        self._name, self._model, self._config = name, model, config
        self._parts = [each.program for each in slices]
        self.device: CPUDevice | CUDADevice = (
            cast("CUDADevice", open_device(config, model))
            if config.device == "cuda"
            else CPUDevice(config.threads)
        )
        self.settings = self.device.settings(model, config)
        self._widths: dict[tuple[str, ...], int] = {}  # of the matrices that it balances
        quantization = str(self.settings["quantization"])
        self._cpu = self.device if isinstance(self.device, CPUDevice) else CPUDevice()  # which quantizes
        self._meters_on_cpu = self._cpu is self.device or quantization != "none"
        if self._meters_on_cpu:
            self._layout = WeightLayout(model, quantization, self._cpu.instruction_set, self._parts)
            if needs_calibration(self._layout):
                matrices = (matrix for part in self._parts for matrix in part.tensors("matrix"))
                self._widths = {matrix.names: matrix.operand.width for matrix in matrices if matrix.operand}
        self.scale_count = sum(self._widths.values())
        self._weight_energies: PerChannel = {}
        self._gpu_weights: CUDAWeights | None = None  # kept from calibration, so that they are loaded once

    def start_calibration(self) -> Sequence[ActivationMeter | _Passthrough]:
        """What runs each slice's share of the text. No setting of the run may change that text."""
        self._meters: Sequence[ActivationMeter | _Passthrough]
        if self._meters_on_cpu:
            context, layout = self._cpu.start_threads(), self._layout
            memory = np.frombuffer(reserve_memory(layout.size), np.uint8)
            self._weight_energies = pack_weights(context, layout, memory, {})
            self._meters = [ActivationMeter(context, part, layout, memory) for part in self._parts]
            return self._meters
        assert not isinstance(self.device, CPUDevice)
        config = EngineConfig(quantization=self._config.quantization, max_step_tokens=CALIBRATION_ROWS)
        parts = [
            part if part.is_encoder_only else part.with_cache(lambda _: FullAttentionSpec())
            for part in self._parts
        ]
        runners = self.device.open_parts(replace(self._model, vocab_map=None), config, parts)
        self._gpu_weights, self._meters = runners[0].resources.weights, [*map(_Passthrough, runners)]
        return self._meters

    def finish_calibration(self) -> Scales:
        """Gives this side's scales, of which there are `scale_count`."""
        energies: dict[tuple[str, ...], NDArray[np.float64]] = {}
        for meter in vars(self).pop("_meters"):
            if isinstance(meter, _Passthrough):
                meter.runner.close()
            else:
                energies |= meter.energies
        found = balancing_scales(energies, self._weight_energies)
        parts = [found.get(names, np.ones(width)) for names, width in self._widths.items()]
        return np.concatenate([np.empty(0), *parts]).astype(np.float32)

    def load(self, scales: Scales) -> Sequence[ModelRunner]:
        """Opens a runner for each slice."""
        parts = np.split(scales.astype(np.float64), np.cumsum(list(self._widths.values()), dtype=int))
        balancing = Balancing(self._name, dict(zip(self._widths, parts, strict=False)))
        if isinstance(self.device, CPUDevice):
            return self.device.open_parts(self._model, self._config, self._parts, balancing)
        return self.device.open_parts(
            self._model, self._config, self._parts, weights=self._gpu_weights, balancing=balancing
        )


def find_scales(
    model: Model, edge: Side, cloud: CloudConnection, name: str, there: Mapping[str, Any]
) -> tuple[Scales, Scales]:
    """The edge's and the cloud's. `there` is what the cloud said of itself, on which the text depends."""
    scales = np.empty(0, np.float32)
    if count := edge.scale_count + there["scale_count"]:
        formats = dict.fromkeys(str(each["quantization"]) for each in (edge.settings, there["settings"]))
        kind = "-".join([*formats, edge.device.kernels[1], name])
        calibrate = partial(_calibrate, model, edge, cloud)
        found = load_or_pack(model.checkpoint, kind, tuple(there["kernels"]), 4 * count, calibrate)
        scales = found.memory.view(np.float32)
    return scales[: edge.scale_count], scales[edge.scale_count :]


def _calibrate(model: Model, edge: Side, cloud: CloudConnection, memory: NDArray[np.uint8]) -> None:
    """Fills `memory` with both sides' scales."""
    logger.info("Calibrating the weights through the cloud; later starts read the outcome from the cache")
    cloud.prepare("start_calibration")
    first, last = edge.start_calibration()

    def run(step: Step) -> list[SampleResult]:
        first.run(replace(step, samples=[]))
        features = cloud.prepare("measure", replace(step, features=first.output()))
        return last.run(replace(step, features=features))

    run_calibration_text(model, run)
    memory.view(np.float32)[:] = np.r_[edge.finish_calibration(), cloud.prepare("finish_calibration")]
