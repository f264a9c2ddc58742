"""What a probe is compared with: the reference back end, with the rounding of the probe's formats.

Rounding to 4 bits changes a result more than many faults do. Nothing here is read back from the GPU.
"""

from functools import partial

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.cpu.loading import Balancing, load_weights
from fleetwing.backends.cpu.runner import CPUDevice
from fleetwing.backends.cpu.weights import MatrixSlot, Names, WeightLayout, read_codes
from fleetwing.backends.cuda.kernels.store import SCALED_CHANNELS
from fleetwing.backends.cuda.self_check.probes import OpProbe
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.reference.activations import Floats
from fleetwing.sources.quantized import code_values

UNBALANCED = Balancing("self-check", {})  # One op cannot write a text to calibrate on.
_RUN: int = SCALED_CHANNELS.value
_E4M3 = code_values("e4m3")[:127] / 256
# For each type of KV cache: its levels, rising, and the one that a run's largest value is scaled to.
_KV_LEVELS = {
    "int8": (np.arange(-128, 128), 127),
    "int4": (np.arange(-8, 8), 7.5),
    "fp8": (np.r_[-_E4M3[:0:-1], _E4M3], _E4M3[-1]),
}


def open_oracle(probe: OpProbe, rotated: list[Names]) -> ReferenceRunner:
    """`rotated` names the matrices that get the levels of the CPU's quantizer."""
    model, (quantization, kv_dtype) = probe.model(), probe.formats
    if rotated:
        cpu, tensors = CPUDevice(None), model.checkpoint.tensors
        layout = WeightLayout(model, quantization, cpu.instruction_set)
        memory = load_weights(cpu.start_threads(), layout, UNBALANCED).memory
        for names in rotated:
            heights = [tensors[name].shape[0] for name in names]
            stack = _dequantized(layout.matrices[names], memory, heights)[:, : tensors[names[0]].shape[1]]
            for name, values in zip(names, np.split(stack, np.cumsum(heights)[:-1]), strict=True):
                model.checkpoint.derive(name, values.shape, [name], values.__getitem__)
    return ReferenceRunner(model, round_kv=partial(_rounded_kv, kv_dtype) if kv_dtype != "fp16" else None)


def _dequantized(slot: MatrixSlot, memory: NDArray[np.uint8], heights: list[int]) -> Floats:
    assert slot.input_scales
    rotation = np.eye(slot.columns, dtype=np.float32)
    slot.format.rotate(rotation)
    levels, values = np.array(slot.format.levels), np.empty((sum(heights), slot.columns), np.float32)
    for rows, codes, scales in read_codes(slot, memory, heights):
        values[rows] = levels[codes] * scales[:, None]
    return values @ rotation.T * slot.input_scales.within(memory)[: slot.columns]


def _rounded_kv(kv_dtype: str, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Keys and values as a cache of this type gives them back. cuda/store.py describes it."""
    (levels, extent), size = _KV_LEVELS[kv_dtype], keys.shape[-1]
    keys, values = (np.pad(x, ((0, 0), (0, 0), (0, -size % _RUN))) for x in (keys, values))
    hadamard = np.ones((1, 1), np.float32)
    while len(hadamard) < _RUN:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]]) / np.float32(2**0.5)

    def rounded(runs: Floats) -> Floats:
        steps = np.maximum(np.abs(runs).max(axis=1, keepdims=True) / extent, 6e-8).astype(np.float16)
        return np.asarray(levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, runs / steps)] * steps)

    spread = keys.reshape(-1, _RUN).astype(np.float16).astype(np.float32) @ hadamard
    keys = (rounded(spread) @ hadamard).reshape(keys.shape)
    return keys[..., :size], rounded(values.reshape(-1, _RUN)).reshape(values.shape)[..., :size]
