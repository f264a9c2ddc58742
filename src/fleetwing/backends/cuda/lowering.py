"""Binds a Graph to weights and to fixed buffers, and turns its ops into kernel launches.

`LOWERINGS` has a function for each op, which launches its kernels for one step. Launches are recorded as a
CUDA graph, so those functions allocate nothing and wait for nothing, and the step's shape alone decides what
they do.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from fleetwing.backends.cuda.adapters import CUDAAdapters
from fleetwing.backends.cuda.attention import AttentionLauncher, Views
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.experts import ExpertsLauncher
from fleetwing.backends.cuda.kernels import rotation
from fleetwing.backends.cuda.kernels import rows as kernels
from fleetwing.backends.cuda.kernels.rows import launch_by_rows, launch_gather
from fleetwing.backends.cuda.linear import LOGIT_ROWS, AdaptedRows, LinearLauncher, launch_rotated
from fleetwing.backends.cuda.recurrent import RecurrentLauncher
from fleetwing.backends.cuda.sampler import CUDASampler
from fleetwing.backends.cuda.staging import StepShape
from fleetwing.backends.cuda.store import KVLayout
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.ir import ops
from fleetwing.ir.liveness import share_buffers
from fleetwing.ir.ops import Value
from fleetwing.ir.program import Graph
from fleetwing.ir.recurrent_ops import DeltaNet, Mamba2, RecurrentOp, ShortConv


class ModelResources(NamedTuple):
    """What all the graphs of one model have in common."""

    device: CUDADevice
    weights: CUDAWeights
    adapters: CUDAAdapters
    sampler: CUDASampler


class OpLaunch(NamedTuple):
    """One op's launch: the buffer that it writes, how many rows, and the step that they belong to."""

    out: torch.Tensor
    rows: int
    shape: StepShape
    views: Views


class LoweredGraph:
    """A Graph that is ready to run on the GPU."""

    def __init__(
        self,
        resources: ModelResources,
        graph: Graph,
        layout: KVLayout,
        rows: int,
        samples: int,
        recurrent: RecurrentLauncher | None = None,
    ) -> None:
        """`recurrent` is that of a graph that this one replaces, whose trees may yet be replayed."""
        self.device, self.weights, adapters, self.sampler = resources
        self._graph, self.samples = graph, samples
        capacities = {
            op.output: samples if op.output.selected else rows // op.output.fold for op in graph.ops
        }
        self.buffers = _allocate(resources, graph, capacities)
        self.attention = AttentionLauncher(self.device, graph, self.weights, layout, rows)
        linears = {op: capacities[op.output] for op in graph.ops_of(ops.Linear)}
        self.linear = LinearLauncher(self.device, self.weights, linears, graph.head)
        self.linear.adapt(adapters)
        mixtures = {op: capacities[op.output] for op in graph.ops_of(ops.Experts)}
        self.experts = ExpertsLauncher(self.device, self.weights, mixtures)
        self.recurrent = recurrent or RecurrentLauncher(self.device, graph, self.weights, layout, rows)
        distinct = {id(buffer): buffer.nbytes for buffer in self.buffers.values()}
        launchers = self.attention, self.linear, self.experts, self.recurrent
        self.nbytes = sum(distinct.values()) + sum(each.nbytes for each in launchers)

    def launch(self, shape: StepShape, views: Views) -> None:
        if not shape.rows:
            self.recurrent.replay(self.buffers, views)
            return
        self.attention.begin(shape, views)
        for op in self._graph.body:
            if rows := shape.samples if op.output.selected else shape.rows // op.output.fold:
                LOWERINGS[type(op)](op, self, OpLaunch(self.buffers[op.output], rows, shape, views))
        if (head := self._graph.head) and shape.samples:
            sampler, x, adapted = self.sampler, self.buffers[head.input], _adapted(head, shape, views)
            self.linear.shrink(head, x, shape.samples, adapted)
            chosen = sampler.mapped_ids if shape.is_reduced else None
            for start in range(0, shape.samples, LOGIT_ROWS):
                samples = range(start, min(start + LOGIT_ROWS, shape.samples))
                self.linear.run(head, sampler.logits, x, samples, adapted, chosen=chosen)
                sampler.run(samples, views["samples"], views["words"])


def _embed(op: ops.Embed, on: LoweredGraph, at: OpLaunch) -> None:
    table = on.weights.matrices[(op.table,)]
    arguments = table.weights, table.scales, at.views["tokens"], on.sampler.last_sampled, float(op.scale)
    if table.rotation:
        launch_rotated(
            on.device, rotation.embed_rotated, table, at.rows, at.out, *arguments, WIDTH=op.output.width
        )
        return
    sizes: dict[str, Any] = {"HEIGHT": table.height, "DEPTH": table.depth, "GROUP": table.group}
    launch_by_rows(on.device, kernels.embed, at.out, at.rows, *arguments, **sizes)


def _add_embedding(op: ops.AddEmbedding, on: LoweredGraph, at: OpLaunch) -> None:
    table = on.weights.vectors[(op.table,)].view(-1, op.output.width)
    which = at.views["positions" if op.by == "position" else "types"]
    launch_gather(on.device, at.out, table, at.rows, which_rows=which, under=on.buffers[op.input], adds=True)


def _input(op: ops.Input, on: LoweredGraph, at: OpLaunch) -> None:
    launch_gather(on.device, at.out, _floats(at.views["features"], at.shape.rows)[:, op.start :], at.rows)


def _overlay(op: ops.Overlay, on: LoweredGraph, at: OpLaunch) -> None:
    x = on.buffers[op.input]
    if at.shape.overlaid:
        values, which = _floats(at.views["overlay"], at.shape.overlaid)[:, op.start :], at.views["overlaid"]
        launch_gather(on.device, at.out, values, at.rows, which_rows=which, under=x, adds=op.adds)
    else:
        launch_gather(on.device, at.out, x, at.rows)


def _join(op: ops.Join, on: LoweredGraph, at: OpLaunch) -> None:
    launch_gather(on.device, at.out[:, : op.left.width], on.buffers[op.left], at.rows)
    launch_gather(on.device, at.out[:, op.left.width :], on.buffers[op.right], at.rows)


def _slice(op: ops.Slice, on: LoweredGraph, at: OpLaunch) -> None:
    launch_gather(on.device, at.out, on.buffers[op.input][:, op.start :], at.rows)


def _fold(op: ops.Fold, on: LoweredGraph, at: OpLaunch) -> None:
    folded = on.buffers[op.input].view(-1)[: at.rows * op.output.width].view(at.rows, -1)
    launch_gather(on.device, at.out, folded, at.rows)


def _select_rows(op: ops.SelectRows, on: LoweredGraph, at: OpLaunch) -> None:
    launch_gather(on.device, at.out, on.buffers[op.input], at.rows, which_rows=at.views["selected"])


def _norm(op: ops.Norm, on: LoweredGraph, at: OpLaunch) -> None:
    vectors, residual = map(on.weights.vector, (op.weight, op.bias)), op.residual and on.buffers[op.residual]
    arguments = on.buffers[op.input], *vectors, residual, float(op.epsilon)
    launch_by_rows(on.device, kernels.norm, at.out, at.rows, *arguments, whole_rows=True, KIND=op.kind)


def _gate(op: ops.Gate, on: LoweredGraph, at: OpLaunch) -> None:
    given = on.buffers[op.input], on.buffers[op.gate]
    constants: dict[str, Any] = {"ACTIVATION": op.activation, "ONE_COLUMN": op.gate.width == 1}
    launch_by_rows(on.device, kernels.gate, at.out, at.rows, *given, **constants)


def _gated_norm(op: ops.GatedNorm, on: LoweredGraph, at: OpLaunch) -> None:
    groups, gates = op.output.width // op.group, on.buffers[op.gate][:, op.start :]
    launch_by_rows(
        on.device,
        kernels.gated_norm,
        at.out.view(-1, op.group),
        at.rows * groups,
        *(on.buffers[op.input], gates, on.weights.vector(op.weight), float(op.epsilon)),
        whole_rows=True,
        GROUPS=groups,
        GATE_STRIDE=gates.stride(0),
        GATES_FIRST=op.gates_first,
    )


def _clamp(op: ops.Clamp, on: LoweredGraph, at: OpLaunch) -> None:
    launch_by_rows(
        on.device, kernels.clamp, at.out, at.rows, on.buffers[op.input], float(op.low), float(op.high)
    )


def _linear(op: ops.Linear, on: LoweredGraph, at: OpLaunch) -> None:
    x, adapted = on.buffers[op.input], _adapted(op, at.shape, at.views)
    on.linear.shrink(op, x, at.rows, adapted)
    on.linear.run(op, at.out, x, range(at.rows), adapted, op.residual and on.buffers[op.residual])


def _experts(op: ops.Experts, on: LoweredGraph, at: OpLaunch) -> None:
    real_rows = at.views["real samples" if op.output.selected else "real rows"]
    on.experts.route(op, on.buffers[op.scores], at.rows, real_rows)
    on.experts.run(op, at.out, on.buffers[op.input], at.rows, op.residual and on.buffers[op.residual])


def _attention(op: ops.Attention, on: LoweredGraph, at: OpLaunch) -> None:
    on.attention.run(op, at.out, on.buffers[op.input], at.shape, at.views)


def _recurrent(op: RecurrentOp, on: LoweredGraph, at: OpLaunch) -> None:
    on.recurrent.run(op, on.buffers, at.views)


LOWERINGS: dict[type[ops.Op], Callable[[Any, LoweredGraph, OpLaunch], None]] = {
    ops.Embed: _embed,
    ops.AddEmbedding: _add_embedding,
    ops.Input: _input,
    ops.Overlay: _overlay,
    ops.Join: _join,
    ops.Slice: _slice,
    ops.Fold: _fold,
    ops.SelectRows: _select_rows,
    ops.Norm: _norm,
    ops.Gate: _gate,
    ops.GatedNorm: _gated_norm,
    ops.Clamp: _clamp,
    ops.Linear: _linear,
    ops.Experts: _experts,
    ops.Attention: _attention,
    ShortConv: _recurrent,
    DeltaNet: _recurrent,
    Mamba2: _recurrent,
}


def _floats(words: torch.Tensor, rows: int) -> torch.Tensor:
    return words.view(torch.float32).view(rows, -1)


def _adapted(op: ops.Linear, shape: StepShape, views: Views) -> AdaptedRows | None:
    prefix, count = ("sampled_", shape.sampled_adapted) if op.output.selected else ("", shape.adapted)
    return AdaptedRows(views[f"{prefix}slots"], views[f"{prefix}adapted"], count) if count else None


def _allocate(
    resources: ModelResources, graph: Graph, capacities: Mapping[Value, int]
) -> dict[Value, torch.Tensor]:
    """A buffer for each value of the body. One that only matrices multiply has their operands' type."""
    wanted = defaultdict[Value, set[torch.dtype]](set, {tap: {torch.float32} for tap in graph.taps})
    for op in graph.ops:
        matrices = [(tensor.operand, tensor.names) for tensor in op.tensors if tensor.operand]
        for value, names in matrices:
            wanted[value].add(resources.weights.matrices[names].operand)
        for value in Counter(op.inputs) - Counter(value for value, _ in matrices):
            wanted[value].add(torch.float32)

    def kind(value: Value) -> tuple[int, int, torch.dtype]:
        types = wanted[value]
        return capacities[value], value.width, next(iter(types)) if len(types) == 1 else torch.float32

    # Never in place, since a kernel's programs would write over what others have yet to read.
    owners = share_buffers(graph, kind, in_place=False)
    kinds = {owner: kind(owner) for owner in owners.values()}
    held = {
        owner: resources.device.empty(rows, width, dtype=dtype)
        for owner, (rows, width, dtype) in kinds.items()
    }
    return {value: held[owner] for value, owner in owners.items()}
