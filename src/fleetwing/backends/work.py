"""A roofline model: the bytes and multiply-adds that a step needs, and so the least time it could take."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import Protocol

from fleetwing.backends.base import BlockStore
from fleetwing.backends.step import BLOCK_TOKENS, Step
from fleetwing.ir.ops import Op
from fleetwing.ir.program import Graph
from fleetwing.ir.recurrent_ops import RecurrentOp


class Counted(Protocol):
    """A runner whose work can be counted."""

    program: Graph
    store: BlockStore
    attention_format: str  # of attention's arithmetic

    def matrix_of(self, names: tuple[str, ...]) -> tuple[int, str]:
        """The bytes of a matrix, and the format of its arithmetic."""


@dataclass
class Work:
    """The least work of some ops: one read of their weights and cached KV, and their multiply-adds."""

    bytes_read: int = 0
    multiply_adds: Counter[str] = field(default_factory=Counter)  # by the format of the arithmetic

    def add(self, other: "Work") -> None:
        self.bytes_read += other.bytes_read
        self.multiply_adds += other.multiply_adds


class PeakRates(ABC):
    """The highest memory bandwidth and arithmetic rates that have been measured on a device."""

    bytes_per_second: float
    multiply_adds_per_second: dict[str, float]

    @abstractmethod
    def measure(self) -> None:
        """Measures the rates again. Call it only while no step runs."""

    def memory_seconds(self, work: Work) -> float:
        return work.bytes_read / self.bytes_per_second

    def compute_seconds(self, work: Work) -> float:
        return sum(count / self.multiply_adds_per_second[name] for name, count in work.multiply_adds.items())

    def least_seconds(self, work: Work) -> float:
        return max(self.memory_seconds(work), self.compute_seconds(work))


def work_by_op(runner: Counted, step: Step, head_rows: int) -> dict[str, Work]:
    """The work of a step by the ops' labels, for those that state any.

    `head_rows` is the size of the vocabulary, or of the reduced one.
    """
    program, parts, work = runner.program, step.route(), defaultdict[str, Work](Work)
    runs = [(graph, parts[graph.name]) for graph in program.passes if graph.name in parts]
    if program.encoder:
        runs += [(program.encoder, each) for each in step.encoder_steps()]
    for graph, part in runs:
        for op in graph.body:
            if (own := _work_of(op, runner, part)).multiply_adds:
                work[graph.label(op)].add(own)
    if (body := parts.get(program.name)) and (head := program.head):
        for (*_, op), group in zip(program.cache_groups.values(), runner.store.groups, strict=True):
            blocks = (
                len(body.context_lengths) if group.is_recurrent else sum(body.context_lengths) / BLOCK_TOKENS
            )
            work[op.label].bytes_read += int(blocks * group.block_bytes)
        work["head"] = _work_of(replace(head, output=head.output._replace(width=head_rows)), runner, body)
        work["head"].bytes_read = work["head"].bytes_read * head_rows // head.output.width
    return work


def _work_of(op: Op, runner: Counted, step: Step) -> Work:
    rows = len(step.samples if op.output.selected else step.token_ids)
    if not (multiply_adds := op.multiply_adds(rows, step)):
        return Work()
    matrices = [runner.matrix_of(tensor.names) for tensor in op.tensors if tensor.role == "matrix"]
    arithmetic = (
        matrices[0][1] if matrices else "f32" if isinstance(op, RecurrentOp) else runner.attention_format
    )
    return Work(
        round(op.share_read(rows) * sum(size for size, _ in matrices)), Counter({arithmetic: multiply_adds})
    )
