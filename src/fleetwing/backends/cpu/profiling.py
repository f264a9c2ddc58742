"""What this machine can do at best, and so the least time that each op of a step could take."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from operator import mul
from time import perf_counter

import numpy as np

from fleetwing.backends.base import BLOCK_TOKENS, FinishedStep, Step
from fleetwing.backends.cpu._native import Format, Plan
from fleetwing.backends.cpu.backend import CPUBackend
from fleetwing.backends.sources import split_sources
from fleetwing.models.program import Attention, Graph, Input, Linear, Norm, Op
from fleetwing.system import available_memory, reserve_memory

_STREAM_BYTES = 512 << 20  # well beyond any processor's cache
_SPIN_ROUNDS = 100_000  # some milliseconds
_TRIES = 3
_ENCODER, _SOURCE = "encoder ", "source "  # before the names of their ops
_ATTENTION_FORMAT = Format.f32  # Whatever the cache holds is widened first.


@dataclass
class Work:
    """What cannot be avoided: reading weights and cached keys and values once, and the multiply-adds."""

    bytes_read: int = 0
    multiply_adds: Counter[str] = field(default_factory=Counter)  # by the format of the arithmetic

    def add(self, other: "Work") -> None:
        self.bytes_read += other.bytes_read
        self.multiply_adds += other.multiply_adds


class Ceilings:
    """The best rates seen so far, on the back end's own threads. A disturbance can only lower a reading."""

    def __init__(self, backend: CPUBackend) -> None:
        self._machine = backend.machine
        self._buffer = np.frombuffer(reserve_memory(min(_STREAM_BYTES, available_memory() // 4)), np.uint8)
        self._buffer[:] = 1  # Untouched pages are all the same page.
        formats = {_ATTENTION_FORMAT, *(slot.format for slot in backend.layout.matrices.values())}
        self.bytes_per_second = 0.0
        self.multiply_adds_per_second = dict.fromkeys(sorted(each.name for each in formats), 0.0)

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

    def memory_seconds(self, work: Work) -> float:
        return work.bytes_read / self.bytes_per_second

    def compute_seconds(self, work: Work) -> float:
        return sum(count / self.multiply_adds_per_second[name] for name, count in work.multiply_adds.items())

    def least_seconds(self, work: Work) -> float:
        return max(self.memory_seconds(work), self.compute_seconds(work))


class OpTimer:
    """Times every op of a step, and those of the encoder if it ran for that step's sources."""

    def __init__(self, backend: CPUBackend) -> None:
        self._backend = backend
        self._encoders: list[Plan] = []
        if backend.encoder and backend.program.source:
            backend.encoder.before_run = lambda lowered: self._start_encoder(lowered.plan)

    def time(self, step: Step) -> tuple[FinishedStep, dict[str, float]]:
        """Runs it, and gives the seconds of each kind of op, summed over the layers."""
        backend, program = self._backend, self._backend.program
        for plan in filter(None, (backend.plan, backend.source_plan)):
            plan.start_timing()
        finished = backend.step(step)
        seconds: defaultdict[str, float] = defaultdict(float)
        if program.encoder and program.source and backend.source_plan:
            seconds.update(dict.fromkeys(_names(program.encoder, _ENCODER), 0.0))
            for plan in self._encoders:
                _add(seconds, _names(program.encoder, _ENCODER), plan.stop_timing()[:-2])
            _add(seconds, _names(program.source, _SOURCE), backend.source_plan.stop_timing()[:-2])
        _add(seconds, [*_names(program), "head", "sampling"], backend.plan.stop_timing())
        self.forget()
        return finished, seconds

    def forget(self) -> None:
        """For a step that is not timed."""
        self._encoders.clear()

    def _start_encoder(self, plan: Plan) -> None:
        if plan not in self._encoders:
            plan.start_timing()
            self._encoders.append(plan)


def work_by_op(backend: CPUBackend, step: Step, head_rows: int) -> dict[str, Work]:
    """For the ops that have a ceiling: matrix products, and attention over whole contexts.

    `head_rows` is the size of the vocabulary, or of the reduced one.
    """
    program, work = backend.program, defaultdict[str, Work](Work)
    sources, answers = split_sources(step)
    if sources and program.source and program.encoder:
        _count(work, backend, program.source, sources, _SOURCE)
        spans = zip(pairwise(step.query_offsets), step.context_lengths, step.source_lengths, strict=True)
        for (start, end), context, length in spans:
            if context == end - start:  # An input is encoded whole, for the step that begins it.
                whole = Step([0] * length, [0, length], [length], [])
                _count(work, backend, program.encoder, whole, _ENCODER)
    if answers:
        block_bytes = sum(group.block_bytes for group in backend.kv_groups)
        work["attention"].bytes_read = sum(answers.context_lengths) * block_bytes // BLOCK_TOKENS
        _count(work, backend, program, answers)
        work["head"] = _product(backend, program.head, answers, head_rows)
    return work


def _count(work: dict[str, Work], backend: CPUBackend, graph: Graph, step: Step, prefix: str = "") -> None:
    rows = [end - start for start, end in pairwise(step.query_offsets)]
    # The last row of a sequence attends to all its context, and each earlier one to a position less.
    earlier = sum(n * length - n * (n - 1) // 2 for n, length in zip(rows, step.context_lengths, strict=True))
    in_source = sum(map(mul, rows, step.source_lengths))
    pairs = {"causal": earlier - in_source, "source": in_source, "all": sum(n * n for n in rows)}
    for op in graph.body:
        if isinstance(op, Linear):
            work[prefix + _name(op)].add(_product(backend, op, step, op.output.width))
        elif isinstance(op, Attention) and op.heads.query:
            multiply_adds = 2 * pairs[op.reach] * op.heads.query * op.heads.size
            work[prefix + _name(op)].multiply_adds[_ATTENTION_FORMAT.name] += multiply_adds


def _names(graph: Graph, prefix: str = "") -> list[str]:
    return [prefix + _name(op) for op in graph.body if not isinstance(op, Input)]


def _add(seconds: dict[str, float], names: Sequence[str], timings: Sequence[float]) -> None:
    for name, taken in zip(names, timings, strict=True):
        seconds[name] += taken


def _product(backend: CPUBackend, op: Linear, step: Step, width: int) -> Work:
    rows = len(step.draws if op.input.selected else step.token_ids)
    if not rows:
        return Work()
    slot = backend.layout.matrices[op.weights]
    multiply_adds = rows * op.input.width * width * (2 if op.gated else 1)
    return Work(prod(slot.shape) * width // op.output.width, Counter({slot.format.name: multiply_adds}))


def _name(op: Op) -> str:
    match op:
        case Linear():  # "model.layers.0.mlp.up_proj.weight" gives "up"
            return "+".join(weight.split(".")[-2].removesuffix("_proj") for weight in op.weights)
        case Attention():
            return "attention"
        case Norm():
            return "norm"
        case _:
            return "gather"
