"""The GPU's formats with levels: which tools lead to them, and what their bytes stand for."""

import numpy as np
from backends.layouts import LEVELS, in_panel_order, read_slot, row_rotation
from backends.running import cpu_runner
from support.quantized_models import awq, fp8_blocks, gptq, int8_channels, nvfp4, smoothed

from fleetwing.backends.step import BODY
from fleetwing.ir.ops import by_expert

TOOLS = {
    "AWQ": (awq(64), "uint4"),
    "GPTQ, reordered": (gptq(32, sym=False, desc_act=True), "uint4"),
    "FP8": (fp8_blocks((32, 64)), "e4m3"),
    "NVFP4": (nvfp4(), "nvfp4"),
    "INT8, smoothed": (smoothed(int8_channels()), "int8"),
    "GPTQ, reordered and smoothed": (smoothed(gptq(32, desc_act=True)), "uint4"),
}


def values_of(matrix):
    """Reads a rotated format's layout as `CUDAMatrix` describes it."""
    codes = matrix.weights.cpu().numpy().astype(np.int32)
    if matrix.format == "rotated8":
        levels = codes - 128
    else:
        pairs = codes.reshape(matrix.height, -1, matrix.group // 2)
        nibbles = np.concatenate([pairs & 15, pairs >> 4], axis=2).reshape(matrix.height, -1)
        levels = LEVELS["int4"][8:][nibbles & 7] ^ -(nibbles >> 3)
    values = levels * matrix.scales.cpu().numpy().T @ row_rotation(matrix.depth).T
    return values[:, : matrix.columns] * matrix.input_scales.cpu().numpy()


def read_as_the_cpu_rounds(model, runner):
    """Checks that a runner has the CPU's rounded weights, and makes the checkpoint give those."""
    cpu = cpu_runner(model, quantization=runner.settings["quantization"])
    for names, matrix in runner.resources.weights.matrices.items():
        if matrix.format == "float":
            continue
        slot = cpu.layout.matrices[names]
        parts = np.split(values_of(matrix), np.cumsum(matrix.heights)[:-1])
        expected = np.split(read_slot(slot, cpu.passes[BODY]._weights).dequantized(), slot.experts)
        for own, theirs in zip(by_expert(parts, slot.experts), expected, strict=True):
            ours = in_panel_order(own, slot.gated)
            np.testing.assert_allclose(ours, theirs[: len(ours), : matrix.columns], atol=1e-6)
        for name, values in zip(names, parts, strict=True):
            model.checkpoint.derive(name, values.shape, [name], values.astype(np.float32).__getitem__)
