"""What a GPU can do at best, as PyTorch's own copies, sums and matrix products show it."""

from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import torch

from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.work import PeakRates

if TYPE_CHECKING:
    from fleetwing.backends.cuda.runner import CUDARunner

OPERANDS = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
STREAM_BYTES = 512 << 20  # well beyond any GPU's cache
SIDE = 4096  # of the matrices that are multiplied
_TRIES, _REPEATS = 3, 20


class CUDACeilings(PeakRates):
    """The best rates seen so far. A disturbance can only lower a reading."""

    def __init__(self, runner: "CUDARunner") -> None:
        self._device, matrices = runner.device, runner.program.all_tensors("matrix")
        formats = {runner.attention_format, *(runner.matrix_of(each.names)[1] for each in matrices)}
        formats |= {"f32"} if runner.program.recurrent_ops else set()
        self.bytes_per_second = 0.0
        self.multiply_adds_per_second = dict.fromkeys(sorted(formats), 0.0)

    def measure(self) -> None:
        device, rates = self._device, self.multiply_adds_per_second
        self.bytes_per_second = max(self.bytes_per_second, bandwidth(device))
        for name, best in rates.items():
            # Equal values would take less power than real ones, and so flatter the GPU.
            left, right, out = (device.empty(SIDE, SIDE, dtype=OPERANDS[name]).normal_() for _ in range(3))
            rates[name] = max(best, SIDE**3 / _seconds(device, partial(torch.mm, left, right, out=out)))


def bandwidth(device: CUDADevice) -> float:
    """Bytes a second: the better of reading a buffer far larger than any cache, and of copying it."""
    words = min(STREAM_BYTES, device.free() // 4) // 4
    source, target = (device.empty(words, dtype=torch.float32).fill_(1) for _ in range(2))
    reading, copying = _seconds(device, source.sum), _seconds(device, partial(target.copy_, source))
    return source.nbytes / min(reading, copying / 2)


def _seconds(device: CUDADevice, work: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIES):
        device.finish()
        started = perf_counter()
        for _ in range(_REPEATS):
            work()
        device.finish()
        times.append(perf_counter() - started)
    return min(times) / _REPEATS
