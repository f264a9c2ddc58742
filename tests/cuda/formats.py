"""The GPU's formats with levels: which tools lead to them, and what their bytes stand for."""

import numpy as np
from support.quantized_models import awq, fp8_blocks, gptq

TOOLS = {
    "AWQ": (awq(64), "uint4"),
    "GPTQ, reordered": (gptq(32, sym=False, desc_act=True), "uint4"),
    "FP8": (fp8_blocks((32, 64)), "e4m3"),
}


def values_of(matrix):
    """Reads the layout as `CUDAMatrix` describes it."""
    codes = matrix.weights.cpu().numpy().astype(np.int32).reshape(matrix.height, len(matrix.scales), -1)
    scales = matrix.scales.cpu().numpy().T[..., None]
    if matrix.format == "int8":
        return ((codes - 128) * scales).reshape(matrix.height, -1)
    levels = np.concatenate([codes & 15, codes >> 4], axis=2) - (scales.view(np.int32) & 15)
    return (levels * scales).reshape(matrix.height, -1)


def read_as_rounded(model, runner):
    """Makes the checkpoint give the runner's rounded weights. Returns the largest relative error of one."""
    errors = []
    for names, matrix in runner.resources.weights.matrices.items():
        if matrix.format != "float":
            rounded = np.split(values_of(matrix).astype(np.float32), np.cumsum(matrix.heights)[:-1])
            for name, values in zip(names, rounded, strict=True):
                given = model.checkpoint.read(name)
                errors.append(np.linalg.norm(values - given) / np.linalg.norm(given))
                model.checkpoint.derive(name, values.shape, [name], values.__getitem__)
    return np.max(errors)
