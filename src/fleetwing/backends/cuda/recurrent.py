"""Launches the recurrent ops: along a step's sequences, along its trees, and again along accepted paths."""

import math
from collections.abc import Mapping, Sequence

import torch

from fleetwing.backends.cuda.attention import Views
from fleetwing.backends.cuda.chains import CHAIN_FIELDS
from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.kernels import recurrent as kernels
from fleetwing.backends.cuda.kernels.rows import TILE_SIZE, launch_gather
from fleetwing.backends.cuda.store import KVLayout
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.sizes import ceil_div, power_of_two
from fleetwing.backends.step import MOST_RECURRENT_NODES
from fleetwing.ir.ops import Value
from fleetwing.ir.program import Graph
from fleetwing.ir.recurrent_ops import Mamba2, Recurrence, RecurrentOp, ShortConv

_STRIP: int = kernels.STRIP.value
_CONVOLVED_ROWS = 8


class RecurrentLauncher:
    """Launches the recurrent ops of one graph, and keeps the inputs of the last step that had trees."""

    def __init__(
        self, device: CUDADevice, graph: Graph, weights: CUDAWeights, layout: KVLayout, rows: int
    ) -> None:
        self._device, self._weights, self._starts = device, weights, layout.states
        self.pools: Sequence[torch.Tensor] = []
        nodes = min(rows, MOST_RECURRENT_NODES)
        self._kept = {
            op: [device.empty(nodes, len(columns), dtype=torch.float32) for _, columns in _reads(op)]
            for op in graph.recurrent_ops
        }
        self.nbytes = sum(each.nbytes for kept in self._kept.values() for each in kept)

    def run(self, op: RecurrentOp, buffers: Mapping[Value, torch.Tensor], views: Views) -> None:
        inputs = [buffers[value][:, columns.start : columns.stop] for value, columns in _reads(op)]
        self._follow("trunks", op, buffers[op.output], inputs, views)
        if "leaves" in views:
            self._follow("leaves", op, buffers[op.output], inputs, views)
            for kept, given in zip(self._kept[op], inputs, strict=True):
                launch_gather(self._device, kept, given, len(views["nodes"]), which_rows=views["nodes"])

    def replay(self, buffers: Mapping[Value, torch.Tensor], views: Views) -> None:
        """Advances the states by the accepted draft tokens.

        It writes no buffer, and names them only so that the kernels are those of a step.
        """
        for op, kept in self._kept.items():
            self._follow("trunks", op, buffers[op.output], kept, views)

    def _follow(
        self, section: str, op: RecurrentOp, out: torch.Tensor, inputs: Sequence[torch.Tensor], views: Views
    ) -> None:
        pool, vector = self.pools[-1].view(torch.float32), self._weights.vector
        x, count, width = inputs[0], len(views[section]) // CHAIN_FIELDS, op.output.width
        chains = pool.view(-1)[self._starts[op.output] :], views[section], views["tail"]
        if isinstance(op, ShortConv):
            columns = min(power_of_two(width), TILE_SIZE // _CONVOLVED_ROWS)
            self._device.launch(
                kernels.convolve,
                (count, ceil_div(width, columns)),
                *(out, x, x.stride(0), *chains, vector(op.weight), vector(op.bias)),
                WIDTH=width,
                TAPS=op.taps,
                PADDED_TAPS=power_of_two(op.taps - 1),
                GATED=op.gated,
                ACTIVATION=op.activation,
                BLOCK_WORDS=pool.shape[1],
                TILE_ROWS=_CONVOLVED_ROWS,
                TILE_COLUMNS=columns,
            )
            return
        assert isinstance(op, Recurrence)
        skip, limits = (op.skip, op.step_limits) if isinstance(op, Mamba2) else (None, (0, math.inf))
        heads, padded = op.heads, power_of_two(op.heads.key_size)
        strips = math.gcd(width // _STRIP, max(TILE_SIZE // _STRIP // padded, 1))
        self._device.launch(
            kernels.scan,
            (count, width // _STRIP // strips),
            *(out, x, inputs[1], inputs[1].stride(0), *chains),
            *(vector(op.rates), vector(op.step_bias), vector(skip), *map(float, limits)),
            STRIDE=x.stride(0),
            HEADS=heads.values,
            KEY_HEADS=heads.keys,
            KEY_SIZE=heads.key_size,
            VALUE_SIZE=heads.value_size,
            TILED=heads.tiled,
            BLOCK_WORDS=pool.shape[1],
            PADDED=padded,
            STRIPS=strips,
            # A row's sums wait for each other, and within one warp they need no barrier.
            num_warps=max(padded * _STRIP // TILE_SIZE, 1),
        )


def _reads(op: RecurrentOp) -> list[tuple[Value, range]]:
    """Each input, and the columns of it that the op reads."""
    if isinstance(op, ShortConv):
        return [(op.input, range(op.start, op.start + op.output.width * (3 if op.gated else 1)))]
    assert isinstance(op, Recurrence)
    return [(op.input, range(op.input.width)), (op.gates, range(op.start, op.start + op.gate_width))]
