"""A side on an NVIDIA GPU. Its formats need no calibration."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import triton
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.cpu.loading import CALIBRATION_BLOCKS, CALIBRATION_SEQUENCES
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.runner import CUDAStage, room_for_model, settings_of
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.split.side import Scales, graphs_of
from fleetwing.backends.split.slicing import LayerSlice
from fleetwing.backends.step import SampleResult, Step
from fleetwing.config import EngineConfig
from fleetwing.ir.program import Graph
from fleetwing.models import Model


class _Passage:
    """Takes the sample through a slice, and measures nothing."""

    def __init__(self, device: CUDADevice, weights: CUDAWeights, graph: Graph) -> None:
        # As on a CPU, no setting of the run may change the sample.
        config = EngineConfig(max_step_tokens=CALIBRATION_SEQUENCES)
        self._stage = CUDAStage(device, weights, graph.with_window(None, 0), None, config)
        self._stage.allocate_kv([CALIBRATION_BLOCKS])
        self._taps = graph.taps

    def run(self, step: Step) -> list[SampleResult]:
        return self._stage.run(None, step)

    def output(self) -> NDArray[np.float32]:
        return self._stage.taps(CALIBRATION_SEQUENCES)[:, : self._taps[0].width]


class CardSide:
    machine = None
    needs_scales = False

    def __init__(
        self,
        device: CUDADevice,
        model: Model,
        config: EngineConfig,
        slices: Sequence[LayerSlice],
        encoder: Graph | None,
    ) -> None:
        self.device, self.settings = device, settings_of(model, config, device)
        self.kernels = f"Triton {triton.__version__}", "sm_{}{}".format(*device.capability)
        self._model, self._config, self._slices, self._encoder = model, config, slices, encoder

    def start_calibration(self) -> list[_Passage]:
        with room_for_model(self._config):
            return [_Passage(self.device, self._loaded[0], each.graph) for each in self._slices]

    def finish_calibration(self) -> Scales:
        return np.empty(0, np.float32)

    def load(self, scales: Scales | None) -> list[CUDAStage]:
        with room_for_model(self._config):
            (weights, digest), config = self._loaded, self._config
            covered = digest, self.settings["kv_dtype"], self._slices
            self.fingerprint = xxhash.xxh3_128_hexdigest(repr(covered).encode())
            self.weight_bytes = weights.nbytes
            return [
                CUDAStage(
                    self.device,
                    weights,
                    each.graph,
                    each.source,
                    config,
                    None if at else self._encoder,
                    self._model.vocab_map,
                )
                for at, each in enumerate(self._slices)
            ]

    def room(self) -> int | None:
        return max(self.device.free() * 9 // 10, 1)

    @cached_property
    def _loaded(self) -> tuple[CUDAWeights, str]:
        graphs = [*graphs_of(self._slices), *([self._encoder] if self._encoder else [])]
        weights = CUDAWeights(self.device, self._model, self._config.quantization, graphs)
        return weights, weights.load()
