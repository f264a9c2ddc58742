"""Finds which input channels matter, from text that the model writes itself.

It needs no data set and no tokenizer, suits any language, and comes out the same every time.
"""

import random
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BLOCK_TOKENS, Draw, Drawn, Step
from fleetwing.backends.cpu._native import KVType, Machine
from fleetwing.backends.cpu.kv_pool import KVPool
from fleetwing.backends.cpu.layout import Layout
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.cpu.packing import Energies
from fleetwing.ir.program import Graph, Linear

STREAMS = 8
_BLOCKS = 2
SAMPLE_BLOCKS = STREAMS * _BLOCKS
_ROUNDS = 2
# Keeps a channel that the sample happened not to use from being given no precision at all.
_FLOOR = 0.01


class Meter:
    """Runs the sample's steps through a model, or some of its layers, and sums their inputs' squares."""

    def __init__(self, machine: Machine, graph: Graph, layout: Layout, weights: NDArray[np.uint8]) -> None:
        # Windows are a setting of the run, and must not change the packed weights.
        graph = graph.with_window(None, 0)
        self._lowered = lowered = LoweredProgram(
            machine, graph, layout, weights, max_rows=STREAMS, kv_type=KVType.int8, keep_values=True
        )
        pool = KVPool(KVType.int8, lowered.kv_groups[0].block_bytes, SAMPLE_BLOCKS)
        lowered.plan.bind_pool(0, pool.padded)
        self._linears = [op for op in graph.ops if isinstance(op, Linear)]
        self.energies = {op.weights: np.zeros(op.input.width) for op in self._linears}

    def run(self, step: Step) -> list[Drawn]:
        drawn, arrays = self._lowered.run(step), self._lowered.arrays
        for op in self._linears:
            self.energies[op.weights] += np.square(arrays[op.input][:, : op.input.width]).sum(axis=0)
        return drawn

    def output(self) -> NDArray[np.float32]:
        """The first tap."""
        return self._lowered.taps(STREAMS)[0]


def write_sample(vocab_size: int, run: Callable[[Step], list[Drawn]]) -> None:
    streams = range(STREAMS)
    tables = [[list(range(stream * _BLOCKS, (stream + 1) * _BLOCKS)) for stream in streams]]
    uniform = random.Random(0).random
    for _ in range(_ROUNDS):
        # Tokenizers give common words low ids.
        tokens = [int(vocab_size * (0.01 + 0.1 * uniform())) for _ in streams]
        for context in range(1, _BLOCKS * BLOCK_TOKENS + 1):
            draws = [Draw(stream, temperature=1.0, top_p=0.98, uniform=uniform()) for stream in streams]
            drawn = run(Step(tokens, [*streams, STREAMS], [context] * STREAMS, tables, draws))
            tokens = [max(each.token, 0) for each in drawn]


def balancing_scales(activations: Energies, weights: Energies) -> Energies:
    """What to multiply each input channel by, and to divide its weights by.

    After the rotation, a group's rounding noise is proportional to the energy of its inputs times that
    of its weights. That product is least when each channel's energy is the same on both sides.
    """
    scales = {}
    for names, energy in activations.items():
        ratio = _floored(weights[names]) / _floored(energy)
        if np.isfinite(ratio).all():
            scales[names] = np.sqrt(np.sqrt(ratio))
    return scales


def _floored(energy: NDArray[np.float64]) -> NDArray[np.float64]:
    return energy / (float(np.median(energy)) + 1e-6 * float(energy.mean()) + 1e-30) + _FLOOR
