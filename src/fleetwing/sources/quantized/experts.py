"""Quantized tensors that hold one projection of all a layer's experts, cut into a matrix for each.

Those of the tensor NAME become `NAME.0.weight` and so on, as [output, input].
"""

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import FLOAT_TYPES, Checkpoint, DerivedTensor, StoredTensor
from fleetwing.sources.gguf.types import dequantize

MOST_EXPERTS = 4096  # of one layer
_MXFP4_BLOCK = 32  # weights that share a scale
_LOW_NIBBLES = np.uint64(0x0F0F0F0F0F0F0F0F)


def refuse_fused_by_modelopt(checkpoint: Checkpoint) -> None:
    """ModelOpt's export cuts most families' experts apart. Those that it leaves fused are not read."""
    for name in checkpoint.tensors:
        if "_proj_weight_quantizer" in name:
            raise ModelError(
                f"Tensor {name} is ModelOpt's range for experts that are fused and not yet rounded. Save the "
                "model with ModelOpt's export_hf_checkpoint, or pass the one that it was made from"
            )
        if name.endswith("_proj_weight_scale"):
            raise ModelError(
                f"Tensor {name} is for experts that ModelOpt exported fused and transposed, which is not "
                "supported. Pass the model that it was made from"
            )


def cut_fp8_experts(checkpoint: Checkpoint) -> set[str]:
    """Leaves each expert with the tensors of an ordinary FP8 layer, and returns those layers."""
    tensors, layers = checkpoint.tensors, set()
    for name in [name for name, each in tensors.items() if each.dtype == "F8_E4M3" and len(each.shape) == 3]:
        layers |= _cut(checkpoint, name, checkpoint.take(name, ("F8_E4M3",)), "weight")
        tensors.pop(f"{name}_activation_scale", None)
    return layers


def cut_packed_experts(checkpoint: Checkpoint) -> None:
    """Leaves each expert with the tensors of an ordinary 4-bit layer of compressed-tensors."""
    for name in [
        name.removesuffix("_packed") for name in checkpoint.tensors if name.endswith("_proj_packed")
    ]:
        _cut(checkpoint, name, checkpoint.take(f"{name}_packed", ("I32",)), "weight_packed")


def cut_mxfp4_experts(checkpoint: Checkpoint) -> bool:
    """Replaces gpt-oss's `_blocks` and `_scales` by tensors of GGUF's type MXFP4. Tells if there were any."""
    fused = [name.removesuffix("_blocks") for name in checkpoint.tensors if name.endswith("_proj_blocks")]
    for name in fused:
        blocks, scales = (checkpoint.take(f"{name}_{part}", ("U8",)) for part in ("blocks", "scales"))
        if len(scales.shape) != 3:
            scales.refuse(f"has shape {list(scales.shape)}, but must be [expert, output, block]")
        blocks.require_shape(*scales.shape, _MXFP4_BLOCK // 2)
        for index, pair in enumerate(zip(_by_expert(blocks), _by_expert(scales), strict=True)):
            checkpoint.tensors[f"{name}.{index}.weight"] = _mxfp4(*pair)
    return bool(fused)


def _cut(checkpoint: Checkpoint, name: str, codes: StoredTensor, part: str) -> set[str]:
    """Gives each expert's layer its codes, as `part`, and its scales. Returns those layers."""
    tensors, inverse, weights = checkpoint.tensors, f"{name}_scale_inv", _by_expert(codes)
    scales = checkpoint.take(inverse if inverse in tensors else f"{name}_scale", FLOAT_TYPES)
    scales.require_shape(len(weights), *scales.shape[1:])
    layers = [f"{name}.{index}" for index in range(len(weights))]
    for layer, weight, scale in zip(layers, weights, _by_expert(scales), strict=True):
        tensors[f"{layer}.{part}"], tensors[f"{layer}.weight_scale"] = weight, scale
    return set(layers)


def _by_expert(tensor: StoredTensor) -> list[StoredTensor]:
    if not tensor.shape or 0 in tensor.shape or tensor.shape[0] > MOST_EXPERTS:
        tensor.refuse(f"has shape {list(tensor.shape)}, but must hold from 1 to {MOST_EXPERTS} experts")
    size = tensor.nbytes // tensor.shape[0]
    offsets = range(tensor.offset, tensor.offset + tensor.nbytes, size)
    return [tensor._replace(shape=tensor.shape[1:], offset=offset) for offset in offsets]


def _mxfp4(blocks: StoredTensor, scales: StoredTensor) -> DerivedTensor:
    """The codes and scales mean the same in GGUF. But there a byte holds weights 16 apart, not neighbours."""
    height, count = scales.shape

    def read_encoded(rows: slice) -> NDArray[np.uint8]:
        exponents, halves = scales.map()[rows], blocks.map()[rows].view(np.uint64)
        if exponents.max(initial=0) == 255:
            scales.refuse("holds NaN")
        first, second = halves[..., 0], halves[..., 1]
        even = (first & _LOW_NIBBLES) | (second & _LOW_NIBBLES) << 4
        odd = (first >> 4 & _LOW_NIBBLES) | (second & ~_LOW_NIBBLES)
        pairs = even.view(np.uint8).astype(np.uint16) | odd.view(np.uint8).astype(np.uint16) << 8
        codes = pairs.view(np.uint8).reshape(-1, count, _MXFP4_BLOCK // 2)
        return np.concatenate([exponents[..., None], codes], axis=2).reshape(len(codes), -1)

    def read(rows: slice) -> NDArray[np.float32]:
        values = dequantize(read_encoded(rows), "MXFP4")
        if not np.isfinite(values).all():
            raise ModelError(f"Tensor {scales.name} holds scales beyond fp32; {scales.file} is damaged")
        return values

    return DerivedTensor(blocks.file, "MXFP4", (height, count * _MXFP4_BLOCK), read, (), read_encoded)
