"""What this CPU can do at best, and how long each op of a step takes on it."""

from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from fleetwing.backends.cpu._native import Format, Plan
from fleetwing.backends.cpu.runner import CPURunner
from fleetwing.backends.work import ENCODER, SOURCE, PeakRates, op_name
from fleetwing.ir.ops import Input
from fleetwing.ir.program import Graph
from fleetwing.system import available_memory, reserve_memory

_STREAM_BYTES = 512 << 20  # well beyond any processor's cache
_SPIN_ROUNDS = 100_000  # some milliseconds
_TRIES = 3


class CPUCeilings(PeakRates):
    """The best rates seen so far, on the back end's own threads. A disturbance can only lower a reading."""

    def __init__(self, runner: CPURunner) -> None:
        self._machine = runner.machine
        self._buffer = np.frombuffer(reserve_memory(min(_STREAM_BYTES, available_memory() // 4)), np.uint8)
        self._buffer[:] = 1  # Untouched pages are all the same page.
        formats = {runner.attention_format, *(slot.format.name for slot in runner.layout.matrices.values())}
        self.bytes_per_second = 0.0
        self.multiply_adds_per_second = dict.fromkeys(sorted(formats), 0.0)

    def measure(self) -> None:
        """Call it only while no step runs."""
        rates = self.multiply_adds_per_second
        for _ in range(_TRIES):
            started = perf_counter()
            self._machine.stream(self._buffer)
            self.bytes_per_second = max(self.bytes_per_second, self._buffer.size / (perf_counter() - started))
            for name, best in rates.items():
                started = perf_counter()
                done = self._machine.spin(Format[name], _SPIN_ROUNDS)
                rates[name] = max(best, done / (perf_counter() - started))


class OpTimer:
    """Times every op of a step, and those of the encoder if it ran for that step's sources."""

    def __init__(self, runner: CPURunner) -> None:
        self._runner = runner
        self._encoders: list[Plan] = []
        program = runner.program
        self._names = [*_names(program), "head", "sampling"]
        self._encoder_names = _names(program.encoder, ENCODER) if program.encoder else []
        self._source_names = _names(program.source, SOURCE) if program.source else []
        if runner.encoder and runner.program.source:
            runner.encoder.before_run = lambda lowered: self._start_encoder(lowered.plan)

    def start(self) -> None:
        for plan in filter(None, (self._runner.plan, self._runner.source_plan)):
            plan.start_timing()

    def stop(self) -> dict[str, float]:
        """The seconds of each kind of op since `start`, summed over the layers."""
        runner = self._runner
        seconds: defaultdict[str, float] = defaultdict(float)
        if self._encoder_names and runner.source_plan:
            seconds.update(dict.fromkeys(self._encoder_names, 0.0))
            for plan in self._encoders:
                _add(seconds, self._encoder_names, plan.stop_timing()[:-2])
            _add(seconds, self._source_names, runner.source_plan.stop_timing()[:-2])
        _add(seconds, self._names, runner.plan.stop_timing())
        self.forget()
        return seconds

    def forget(self) -> None:
        """For a step that is not timed."""
        self._encoders.clear()

    def _start_encoder(self, plan: Plan) -> None:
        if plan not in self._encoders:
            plan.start_timing()
            self._encoders.append(plan)


def _names(graph: Graph, prefix: str = "") -> list[str]:
    return [prefix + op_name(op) for op in graph.body if not isinstance(op, Input)]


def _add(seconds: dict[str, float], names: Sequence[str], timings: Sequence[float]) -> None:
    for name, taken in zip(names, timings, strict=True):
        seconds[name] += taken
