"""Finds which input channels matter, from text that the model writes itself.

It needs no data set and no tokenizer, suits any language, and comes out the same every time.
"""

import logging
import random
from collections.abc import Callable

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import Format, KVType, Machine
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.cpu.store import KVPool
from fleetwing.backends.cpu.weight_cache import PackedWeights, load_or_pack
from fleetwing.backends.cpu.weights import Energies, WeightLayout, pack_weights
from fleetwing.backends.step import BLOCK_TOKENS, SampleRequest, SampleResult, Step
from fleetwing.ir.cache_spec import FullAttentionSpec
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.system import reserve_memory

CALIBRATION_SEQUENCES = 8
_BLOCKS = 2
CALIBRATION_BLOCKS = CALIBRATION_SEQUENCES * _BLOCKS
_ROUNDS = 2
# Keeps a channel that the sample happened not to use from being given no precision at all.
_FLOOR = 0.01


class ActivationMeter:
    """Runs the sample's steps through a model, or some of its layers, and sums their inputs' squares."""

    def __init__(
        self, machine: Machine, graph: Graph, layout: WeightLayout, weights: NDArray[np.uint8]
    ) -> None:
        # Windows are a setting of the run, and must not change the packed weights.
        graph = graph.with_cache(lambda spec: FullAttentionSpec())
        self._lowered = lowered = LoweredProgram(
            machine,
            graph,
            layout,
            weights,
            max_rows=CALIBRATION_SEQUENCES,
            kv_type=KVType.int8,
            keep_values=True,
        )
        pool = KVPool(KVType.int8, lowered.kv_groups[0].block_bytes, CALIBRATION_BLOCKS)
        lowered.plan.bind_pool(0, pool.padded)
        self._operands = [(each.names, each.operand) for each in graph.tensors("matrix") if each.operand]
        self.energies = {names: np.zeros(x.width) for names, x in self._operands}

    def run(self, step: Step) -> list[SampleResult]:
        sampled, arrays = self._lowered.run(step), self._lowered.arrays
        for names, x in self._operands:
            self.energies[names] += np.square(arrays[x][:, : x.width]).sum(axis=0)
        return sampled

    def output(self) -> NDArray[np.float32]:
        """The first tap."""
        return self._lowered.taps(CALIBRATION_SEQUENCES)[0]


def generate_calibration_text(vocab_size: int, run: Callable[[Step], list[SampleResult]]) -> None:
    streams = range(CALIBRATION_SEQUENCES)
    tables = [[list(range(stream * _BLOCKS, (stream + 1) * _BLOCKS)) for stream in streams]]
    uniform = random.Random(0).random
    for _ in range(_ROUNDS):
        # Tokenizers give common words low ids.
        tokens = [int(vocab_size * (0.01 + 0.1 * uniform())) for _ in streams]
        for context in range(1, _BLOCKS * BLOCK_TOKENS + 1):
            samples = [
                SampleRequest(stream, temperature=1.0, top_p=0.98, uniform=uniform()) for stream in streams
            ]
            sampled = run(
                Step(
                    tokens,
                    [*streams, CALIBRATION_SEQUENCES],
                    [context] * CALIBRATION_SEQUENCES,
                    tables,
                    samples,
                )
            )
            tokens = [max(each.token, 0) for each in sampled]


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


# MERGED: From a checkpoint to packed weights: out of the cache if they are there, else converted and cached.


log = logging.getLogger("fleetwing")


def load_weights(
    machine: Machine,
    instruction_set: str,
    model: Model,
    layout: WeightLayout,
    quantization: str,
    part: tuple[str, Energies] | None = None,
) -> PackedWeights:
    """A `part` of a model cannot calibrate by itself, so it comes with a name and its balancing scales."""
    _warn_of_widened(model, layout)
    # Calibration runs on the kernels, so each instruction set has weights of its own.
    kind, scales = f"{quantization}-{instruction_set}", part[1] if part else {}
    digests = [xxhash.xxh3_64_digest(values.tobytes()) for values in scales.values()]

    def pack() -> NDArray[np.uint8]:
        log.info("Packing the weights (quantization %s); later starts read them from the cache", quantization)
        memory = np.frombuffer(reserve_memory(layout.size), np.uint8)
        weight_energies = pack_weights(machine, model.checkpoint, layout, memory, scales)
        if not part and needs_calibration(model, quantization):
            # The plain packing is good enough to show how large each channel's activations are.
            meter = ActivationMeter(machine, model.program, layout, memory)
            generate_calibration_text(model.program.head.output.width, meter.run)
            balanced = balancing_scales(meter.energies, weight_energies)
            pack_weights(machine, model.checkpoint, layout, memory, balanced)
        return memory

    details = model.config.as_dict(), layout.matrices, layout.vectors, digests
    return load_or_pack(model.checkpoint, f"{kind}-{part[0]}" if part else kind, details, layout.size, pack)


def needs_calibration(model: Model, quantization: str) -> bool:
    """A model that needs another's features cannot write a sample by itself."""
    is_dependent = any(graph.feature_width for graph in model.program.passes)
    return quantization != "none" and not is_dependent


def _warn_of_widened(model: Model, layout: WeightLayout) -> None:
    wide = (name for names, slot in layout.matrices.items() if slot.format is Format.f32 for name in names)
    if widened := [name for name in wide if name in model.checkpoint.quantized]:
        log.warning(
            "No compact format holds the stored values of %d quantized tensors, such as %s, so they take 32 "
            "bits a weight. Quantization int8 or int4 would round them again, to be smaller and faster",
            *(len(widened), widened[0]),
        )
