"""The Backend verbs on an NVIDIA GPU."""

from dataclasses import replace

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.base import Draw, Step
from fleetwing.backends.cuda.checks import require
from fleetwing.backends.cuda.device import Device
from fleetwing.backends.cuda.products import LOGIT_ROWS
from fleetwing.backends.cuda.profiling import OPERANDS
from fleetwing.backends.cuda.stage import CUDAStage, RunningStep, room_for_model, settings_of
from fleetwing.backends.cuda.weights import Weights
from fleetwing.backends.sources import split_sources
from fleetwing.config import EngineConfig
from fleetwing.ir.program import Linear
from fleetwing.models import Model
from fleetwing.sources.adapters import Adapter


class CUDABackend(CUDAStage):
    overlaps = True
    encodes_concurrently = False
    attention_format = "f16"

    def __init__(self, model: Model, config: EngineConfig, device: Device) -> None:
        self.program = program = model.program
        self.device_memory = device
        with room_for_model(config):
            weights = Weights(device, model, config.quantization, program.graphs)
            super().__init__(
                device, weights, program, program.source, config, program.encoder, model.vocab_map
            )
            digest = weights.load()
        self.weight_bytes = weights.nbytes
        self.settings = settings_of(model, config, device)
        covered = digest, self.settings["kv_dtype"], program
        self.fingerprint = xxhash.xxh3_128_hexdigest(repr(covered).encode())

    def step(self, step: Step) -> RunningStep:
        return self.start(*split_sources(step))

    def logits(self, step: Step) -> NDArray[np.float32]:
        """Runs the step, and gives the whole row of logits of each row that its draws name."""
        draws = {draw.row: Draw(draw.row, in_prompt=True) for draw in step.draws}
        require(len(draws) <= LOGIT_ROWS, f"logits are kept for at most {LOGIT_ROWS} draws")
        self.step(replace(step, draws=list(draws.values()))).result()
        return self.device.download(
            self._shared.sampler.logits[: len(draws), : self.program.head.output.width]
        )

    def matrix_of(self, op: Linear) -> tuple[int, str]:
        """Levels are widened before they are multiplied, so the arithmetic is that of the operands."""
        matrix = self._shared.weights.matrices[op.weights]
        return matrix.nbytes, next(name for name, dtype in OPERANDS.items() if dtype is matrix.operand)

    def load_adapter(self, adapter: Adapter) -> int:
        slot = self._shared.adapters.free_slot()
        self.add_adapter(slot, adapter)
        return slot

    def unload_adapter(self, slot: int) -> None:
        self.remove_adapter(slot)
