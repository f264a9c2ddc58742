"""From a checkpoint to packed weights: out of the cache if they are there, else converted and cached."""

import logging

import numpy as np
import xxhash
from numpy.typing import NDArray

from fleetwing.backends.cpu._native import Format, Machine
from fleetwing.backends.cpu.calibration import Meter, balancing_scales, write_sample
from fleetwing.backends.cpu.layout import Layout
from fleetwing.backends.cpu.packing import Energies, pack_weights
from fleetwing.backends.cpu.weight_cache import PackedWeights, cached
from fleetwing.ir.program import Input
from fleetwing.models import Model
from fleetwing.system import reserve_memory

log = logging.getLogger("fleetwing")


def load_weights(
    machine: Machine,
    instruction_set: str,
    model: Model,
    layout: Layout,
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
            meter = Meter(machine, model.program, layout, memory)
            write_sample(model.program.head.output.width, meter.run)
            balanced = balancing_scales(meter.energies, weight_energies)
            pack_weights(machine, model.checkpoint, layout, memory, balanced)
        return memory

    details = model.config.as_dict(), layout.matrices, layout.vectors, digests
    return cached(model.checkpoint, f"{kind}-{part[0]}" if part else kind, details, layout.size, pack)


def needs_calibration(model: Model, quantization: str) -> bool:
    """A model that needs another's features cannot write a sample by itself."""
    is_dependent = model.program.source or any(isinstance(op, Input) for op in model.program.body)
    return quantization != "none" and not is_dependent


def _warn_of_widened(model: Model, layout: Layout) -> None:
    wide = (name for names, slot in layout.matrices.items() if slot.format is Format.f32 for name in names)
    if widened := [name for name in wide if name in model.checkpoint.quantized]:
        log.warning(
            "No compact format holds the stored values of %d quantized tensors, such as %s, so they take 32 "
            "bits a weight. Quantization int8 or int4 would round them again, to be smaller and faster",
            *(len(widened), widened[0]),
        )
