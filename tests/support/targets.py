"""The back ends that the conformance tests run on: the CPU, the GPU's kernels interpreted, and a real GPU."""

from dataclasses import replace

import pytest
from backends.running import open_runner

from fleetwing import system
from fleetwing.config import EngineConfig

ON_GPU = ["interpreted", pytest.param("gpu", marks=pytest.mark.gpu)]
# A GPU multiplies a bf16 model in bf16, so its activations keep 8 bits between the ops.
BF16_TOLERANCE = 0.25


class Target:
    def __init__(self, name, patch):
        self.name = name
        self.is_interpreted = name == "interpreted"
        self.is_cpu = name not in ("interpreted", "gpu")
        self.device = "cpu" if self.is_cpu else "cuda"
        self.properties = {}  # that stand-in GPUs are made with
        self.gpus = []
        if self.is_interpreted:
            self._stand_in(patch)
        elif name == "gpu" and not system.has_nvidia_gpu():
            pytest.skip("needs an NVIDIA GPU, and pytest -m gpu")
        elif self.is_cpu and name != "cpu":
            patch.setenv("FLEETWING_ISA", name)
        if not self.is_cpu:  # The warm-up has a test of its own, and would slow all the others.
            patch.setattr("fleetwing.backends.cuda.runner.WARM_BATCHES", ())
            patch.setattr("fleetwing.backends.cuda.runner.WARM_PROMPTS", ())

    def open(self, model, threads=2, vocab_map=None, **options):
        options = {"quantization": "none", "threads": threads if self.is_cpu else None} | options
        return open_runner(replace(model, vocab_map=vocab_map), EngineConfig(device=self.device, **options))

    def sized(self, usual, interpreted):
        """The interpreter takes some milliseconds for each program of each kernel."""
        return interpreted if self.is_interpreted else usual

    def tolerance(self, usual, is_bf16):
        return BF16_TOLERANCE if is_bf16 and not self.is_cpu else usual

    def _stand_in(self, patch):
        pytest.importorskip("triton")
        from support.stand_in_gpu import StandIn

        def open_gpu():
            self.gpus.append(StandIn(**self.properties))
            return self.gpus[-1]

        patch.setattr("fleetwing.backends.cuda.device.CUDADevice", open_gpu)
        patch.setattr("fleetwing.backends.cuda.profiling.STREAM_BYTES", 1 << 18)
        patch.setattr("fleetwing.backends.cuda.profiling.SIDE", 16)
        patch.setattr(system, "has_nvidia_gpu", lambda: True)
