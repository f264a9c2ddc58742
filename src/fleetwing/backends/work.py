"""The work that a step cannot avoid, and so the least time that it could take."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from operator import mul
from typing import Protocol

from fleetwing.backends.base import BlockStore
from fleetwing.backends.step import BLOCK_TOKENS, Step
from fleetwing.ir.ops import Attention, Linear, Norm, Op
from fleetwing.ir.program import Graph, Program

ENCODER, SOURCE = "encoder ", "source "  # before the names of their ops


class Counted(Protocol):
    """A back end whose work can be counted."""

    program: Graph
    store: BlockStore
    attention_format: str

    def matrix_of(self, op: Linear) -> tuple[int, str]:
        """Its bytes, and the format of its arithmetic."""


@dataclass
class Work:
    """What cannot be avoided: reading weights and cached keys and values once, and the multiply-adds."""

    bytes_read: int = 0
    multiply_adds: Counter[str] = field(default_factory=Counter)  # by the format of the arithmetic

    def add(self, other: "Work") -> None:
        self.bytes_read += other.bytes_read
        self.multiply_adds += other.multiply_adds


class PeakRates(ABC):
    """The best that a device has been seen to do."""

    bytes_per_second: float
    multiply_adds_per_second: dict[str, float]

    @abstractmethod
    def measure(self) -> None:
        """Call it only while no step runs."""

    def memory_seconds(self, work: Work) -> float:
        return work.bytes_read / self.bytes_per_second

    def compute_seconds(self, work: Work) -> float:
        return sum(count / self.multiply_adds_per_second[name] for name, count in work.multiply_adds.items())

    def least_seconds(self, work: Work) -> float:
        return max(self.memory_seconds(work), self.compute_seconds(work))


def work_by_op(runner: Counted, step: Step, head_rows: int) -> dict[str, Work]:
    """For the ops that have a ceiling: matrix products, and attention over whole contexts.

    `head_rows` is the size of the vocabulary, or of the reduced one.
    """
    program, work = runner.program, defaultdict[str, Work](Work)
    parts = step.route()
    sources, answers = parts.get("source"), parts.get("")
    if sources and program.source and program.encoder:
        _count(work, runner, program.source, sources, SOURCE)
        spans = zip(pairwise(step.query_offsets), step.context_lengths, step.source_lengths, strict=True)
        for (start, end), context, length in spans:
            if context == end - start:  # An input is encoded whole, for the step that begins it.
                whole = Step([0] * length, [0, length], [length], [])
                _count(work, runner, program.encoder, whole, ENCODER)
    if answers and isinstance(program, Program):
        block_bytes = sum(group.block_bytes for group in runner.store.groups)
        work["attention"].bytes_read = sum(answers.context_lengths) * block_bytes // BLOCK_TOKENS
        _count(work, runner, program, answers)
        work["head"] = _product(runner, program.head, answers, head_rows)
    return work


def _count(work: dict[str, Work], runner: Counted, graph: Graph, step: Step, prefix: str = "") -> None:
    rows = [end - start for start, end in pairwise(step.query_offsets)]
    # The last row of a sequence attends to all its context, and each earlier one to a position less.
    earlier = sum(n * length - n * (n - 1) // 2 for n, length in zip(rows, step.context_lengths, strict=True))
    in_source = sum(map(mul, rows, step.source_lengths))
    pairs = {"causal": earlier - in_source, "source": in_source, "all": sum(n * n for n in rows)}
    for op in graph.body:
        if isinstance(op, Linear):
            work[prefix + op_name(op)].add(_product(runner, op, step, op.output.width))
        elif isinstance(op, Attention) and op.heads.query:
            multiply_adds = 2 * pairs[op.mask] * op.heads.query * op.heads.size
            work[prefix + op_name(op)].multiply_adds[runner.attention_format] += multiply_adds


def _product(runner: Counted, op: Linear, step: Step, width: int) -> Work:
    rows = len(step.samples if op.input.selected else step.token_ids)
    if not rows:
        return Work()
    size, arithmetic = runner.matrix_of(op)
    multiply_adds = rows * op.input.width * width * (2 if op.gated else 1)
    return Work(size * width // op.output.width, Counter({arithmetic: multiply_adds}))


def op_name(op: Op) -> str:
    match op:
        case Linear():  # "model.layers.0.mlp.up_proj.weight" gives "up"
            return "+".join(weight.split(".")[-2].removesuffix("_proj") for weight in op.weights)
        case Attention():
            return "attention"
        case Norm():
            return "norm"
        case _:
            return "gather"
