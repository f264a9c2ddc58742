"""What this CPU can do at best, and how long each op of a step takes on it."""

from collections import defaultdict
from functools import partial
from itertools import product
from time import perf_counter

import numpy as np

from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.cpu.reading import ReadPattern
from fleetwing.backends.cpu.runner import CPURunner
from fleetwing.backends.work import PeakRates
from fleetwing.system import available_memory, reserve_memory

_STREAM_BYTES = 512 << 20  # well beyond any processor's cache
# More than the kernels choose from, so that the ceiling does not flatter them.
_READ_PATTERNS = [ReadPattern(*each) for each in product((1, 2, 4, 8), (0, 1024, 6144), (False, True))]
_SPIN_ROUNDS = 100_000  # some milliseconds
_TRIES = 3


class CPUCeilings(PeakRates):
    """The peak rates of a runner's own threads. The best reading counts, as noise can only lower one."""

    def __init__(self, runner: CPURunner) -> None:
        self._context = context = runner.context
        self._buffer = np.frombuffer(reserve_memory(min(_STREAM_BYTES, available_memory() // 4)), np.uint8)
        self._buffer[:] = 1  # Untouched pages are all the same page.
        formats = [slot.format for slot in runner.layout.matrices.values()]
        formats += [runner.layout.formats["f32"]] if runner.program.recurrent_ops else []
        self._spins = {format.name: partial(context.spin_product, format) for format in formats}
        self._spins[runner.attention_format] = partial(context.spin_attention, runner.kv_type)
        self._patterns = sorted(_READ_PATTERNS, key=self._read)[-_TRIES:]
        self.bytes_per_second = 0.0
        self.multiply_adds_per_second = dict.fromkeys(sorted(self._spins), 0.0)

    def measure(self) -> None:
        rates = self.multiply_adds_per_second
        for pattern in self._patterns:
            self.bytes_per_second = max(self.bytes_per_second, self._read(pattern))
            for name, best in rates.items():
                started = perf_counter()
                done = self._spins[name](_SPIN_ROUNDS)
                rates[name] = max(best, done / (perf_counter() - started))

    def _read(self, pattern: ReadPattern) -> float:
        started = perf_counter()
        self._context.stream(self._buffer, pattern)
        return self._buffer.size / (perf_counter() - started)


class OpTimer:
    """A profiler of each op in a step. It includes the runs of a text encoder just before that step."""

    def __init__(self, runner: CPURunner) -> None:
        self._passes = list(runner.passes.values())
        self._encoder_runs: list[LoweredProgram] = []
        self._encoder_labels: list[str] = []
        if (encoder := runner.encoder) and encoder.graph.reads_tokens:
            self._encoder_labels = [encoder.graph.label(op) for op in encoder.graph.body]
            encoder.before_run = self._start_encoder

    def start(self) -> None:
        for lowered in self._passes:
            lowered.plan.start_timing()

    def stop(self) -> dict[str, float]:
        """The seconds of each kind of op since `start`, summed over the layers."""
        seconds = defaultdict(float, dict.fromkeys(self._encoder_labels, 0.0))
        for lowered in (*self._encoder_runs, *self._passes):
            *ops, head, sampling = lowered.plan.stop_timing()
            for label, taken in zip(lowered.labels, ops, strict=True):
                seconds[label] += taken
        self.forget()
        return {**seconds, "head": head, "sampling": sampling}  # The body came last.

    def forget(self) -> None:
        """Drops the encoder's runs for a step that is not timed."""
        self._encoder_runs.clear()

    def _start_encoder(self, lowered: LoweredProgram) -> None:
        if lowered not in self._encoder_runs:
            lowered.plan.start_timing()
            self._encoder_runs.append(lowered)
