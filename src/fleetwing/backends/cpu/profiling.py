"""What this machine can do at best, and so the least time that each op of a step could take."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import prod
from time import perf_counter

import numpy as np

from fleetwing.backends.base import BLOCK_TOKENS, Step
from fleetwing.backends.cpu._native import Format
from fleetwing.backends.cpu.backend import CPUBackend
from fleetwing.models.program import Attention, Linear, Norm, Op
from fleetwing.system import available_memory, reserve_memory

_STREAM_BYTES = 512 << 20  # well beyond any processor's cache
_SPIN_ROUNDS = 100_000  # some milliseconds
_TRIES = 3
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


def seconds_by_op(backend: CPUBackend, timings: Sequence[float]) -> dict[str, float]:
    """Sums what `Plan.stop_timing` gave over the layers."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for name, taken in zip([*map(_name, backend.program.body), "head", "sampling"], timings, strict=True):
        seconds[name] += taken
    return seconds


def work_by_op(backend: CPUBackend, step: Step, head_rows: int) -> dict[str, Work]:
    """For the ops that have a ceiling: matrix products, and attention over whole contexts.

    `head_rows` is the size of the vocabulary, or of the reduced one.
    """
    rows = [end - start for start, end in pairwise(step.query_offsets)]
    # The last row of a sequence attends to all its context, and each earlier one to a position less.
    pairs = sum(n * length - n * (n - 1) // 2 for n, length in zip(rows, step.context_lengths, strict=True))
    kv_bytes = (
        sum(step.context_lengths) * sum(group.block_bytes for group in backend.kv_groups) // BLOCK_TOKENS
    )
    work: defaultdict[str, Work] = defaultdict(Work, attention=Work(kv_bytes))
    for op in backend.program.body:
        if isinstance(op, Linear):
            work[_name(op)].add(_product(backend, op, step, op.output.width))
        elif isinstance(op, Attention):
            work["attention"].multiply_adds[_ATTENTION_FORMAT.name] += (
                2 * pairs * op.heads.query * op.heads.size
            )
    work["head"] = _product(backend, backend.program.head, step, head_rows)
    return work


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
