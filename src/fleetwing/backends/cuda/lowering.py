"""Binds a Graph to weights and to fixed buffers, and turns its ops into launches."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fleetwing.backends.cuda.adapters import CUDAAdapters
from fleetwing.backends.cuda.attention import AttentionLauncher, Views
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels import rows as kernels
from fleetwing.backends.cuda.linear import LOGIT_ROWS, AdaptedRows, LinearLauncher
from fleetwing.backends.cuda.rowwise import gather, launch_by_rows
from fleetwing.backends.cuda.sampler import CUDASampler
from fleetwing.backends.cuda.staging import StepShape
from fleetwing.backends.cuda.store import KVLayout
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.ir.ops import (
    Attention,
    Embed,
    Fold,
    Input,
    Join,
    Linear,
    Norm,
    Op,
    Overlay,
    SelectRows,
    Value,
)
from fleetwing.ir.program import Graph, Program


class ModelResources(NamedTuple):
    """What all the graphs of one model have in common."""

    device: CUDADevice
    weights: CUDAWeights
    adapters: CUDAAdapters
    sampler: CUDASampler


class LoweredGraph:
    """`launch` allocates nothing and waits for nothing, and the Shape alone decides what it does."""

    def __init__(
        self, shared: ModelResources, graph: Graph, layout: KVLayout, rows: int, samples: int
    ) -> None:
        self._device, self._weights, self._adapters, self._sampler = shared
        self._graph, self._head = graph, graph.head if isinstance(graph, Program) else None
        self.samples = samples
        capacities = {
            op.output: samples if op.output.selected else rows // op.output.fold for op in graph.ops
        }
        self.buffers = _allocate(shared, graph, capacities)
        self.attending = AttentionLauncher(self._device, graph, self._weights, layout, rows)
        linears = {op: capacities[op.output] for op in graph.ops if isinstance(op, Linear)}
        self._products = LinearLauncher(self._device, self._weights, linears, self._head)
        self.adapt()
        distinct = {id(buffer): buffer.nbytes for buffer in self.buffers.values()}
        self.nbytes = sum(distinct.values()) + self.attending.nbytes + self._products.nbytes

    def adapt(self) -> None:
        """Call it after the adapters change."""
        self._products.adapt(self._adapters)

    def launch(self, shape: StepShape, views: Views) -> None:
        self.attending.begin(shape, views)
        for op in self._graph.body:
            if rows := shape.samples if op.output.selected else shape.rows // op.output.fold:
                self._launch(op, rows, shape, views)
        if (head := self._head) and shape.samples:
            sampler, x, adapted = self._sampler, self.buffers[head.input], _adapted(head, shape, views)
            self._products.shrink(head, x, shape.samples, adapted)
            chosen = sampler.mapped_ids if shape.is_reduced else None
            for start in range(0, shape.samples, LOGIT_ROWS):
                samples = range(start, min(start + LOGIT_ROWS, shape.samples))
                self._products.run(head, sampler.logits, x, samples, adapted, chosen=chosen)
                sampler.run(samples, views["draws"], views["words"])

    def _launch(self, op: Op, rows: int, shape: StepShape, views: Views) -> None:
        device, weights, buffers = self._device, self._weights, self.buffers
        out = buffers[op.output]
        match op:
            case Embed():
                table = weights.matrices[(op.table,)]
                given = (
                    table.weights,
                    table.scales,
                    views["tokens"],
                    self._sampler.last_sampled,
                    float(op.scale),
                )
                sizes = {"HEIGHT": table.height, "DEPTH": table.depth, "GROUP": table.group}
                launch_by_rows(device, kernels.embed, out, rows, *given, **sizes)
            case Input():
                gather(device, out, _floats(views["features"], shape.rows)[:, op.start :], rows)
            case Overlay() if shape.overlaid:
                values, under = _floats(views["overlay"], shape.overlaid)[:, op.start :], buffers[op.input]
                gather(device, out, values, rows, which_rows=views["overlaid"], under=under, adds=op.adds)
            case Overlay():
                gather(device, out, buffers[op.input], rows)
            case Join():
                gather(device, out[:, : op.left.width], buffers[op.left], rows)
                gather(device, out[:, op.left.width :], buffers[op.right], rows)
            case Fold():
                gather(device, out, buffers[op.input].view(-1)[: rows * out.shape[1]].view(rows, -1), rows)
            case SelectRows():
                gather(device, out, buffers[op.input], rows, which_rows=views["selected"])
            case Norm():
                vectors = weights.vector(op.weight), weights.vector(op.bias)
                residual = buffers[op.residual] if op.residual else None
                arguments = buffers[op.input], *vectors, residual, float(op.epsilon)
                launch_by_rows(device, kernels.norm, out, rows, *arguments, KIND=op.kind)
            case Linear():
                x, adapted = buffers[op.input], _adapted(op, shape, views)
                self._products.shrink(op, x, rows, adapted)
                self._products.run(
                    op, out, x, range(rows), adapted, buffers[op.residual] if op.residual else None
                )
            case Attention():
                self.attending.run(op, out, buffers[op.input], shape, views)


def _floats(words: torch.Tensor, rows: int) -> torch.Tensor:
    return words.view(torch.float32).view(rows, -1)


def _adapted(op: Linear, shape: StepShape, views: Views) -> AdaptedRows | None:
    prefix, count = ("draw_", shape.draw_adapted) if op.output.selected else ("", shape.adapted)
    return AdaptedRows(views[f"{prefix}slots"], views[f"{prefix}adapted"], count) if count else None


def _allocate(
    shared: ModelResources, graph: Graph, capacities: Mapping[Value, int]
) -> dict[Value, torch.Tensor]:
    """A value that only products read has their operands' type. All others, such as residuals, are fp32."""
    wanted: defaultdict[Value, set[torch.dtype]] = defaultdict(
        set, {tap: {torch.float32} for tap in graph.taps}
    )
    last_reader: dict[Value, int] = {}
    for index, op in enumerate(graph.ops):
        for place, value in enumerate(op.inputs):
            is_operand = isinstance(op, Linear) and not place
            operand = shared.weights.matrices[op.weights].operand if isinstance(op, Linear) else None
            wanted[value].add(operand if operand and is_operand else torch.float32)
            last_reader[value] = index

    buffers: dict[Value, torch.Tensor] = {}
    free: defaultdict[tuple[object, ...], list[torch.Tensor]] = defaultdict(list)
    for index, op in enumerate(graph.body):
        types, size = wanted[op.output], (capacities[op.output], op.output.width)
        dtype = next(iter(types)) if len(types) == 1 else torch.float32
        spare = free[*size, dtype]
        buffers[op.output] = spare.pop() if spare else shared.device.empty(*size, dtype=dtype)
        # Only now, since a kernel's programs would otherwise write over what others have yet to read.
        for value in set(op.inputs):
            if last_reader[value] == index and value not in graph.taps:
                free[*buffers[value].shape, buffers[value].dtype].append(buffers[value])
    return buffers
