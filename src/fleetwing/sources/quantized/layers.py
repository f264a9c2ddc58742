"""Turns the tensors that each tool saves for a quantized layer into one `<layer>.weight`."""

import math
import re
from collections.abc import Callable
from dataclasses import replace

from fleetwing.errors import ModelError
from fleetwing.sources.checkpoint import FLOAT_TYPES, Checkpoint
from fleetwing.sources.quantized import readers, simulated
from fleetwing.sources.quantized.experts import (
    cut_fp8_experts,
    cut_mxfp4_experts,
    cut_packed_experts,
    refuse_fused_by_modelopt,
)
from fleetwing.sources.quantized.schemes import QuantScheme, scheme_in_config, scheme_in_own_file

# For engines that round activations or the KV cache.
_SPARE = re.compile(
    r"\.(input_(scale|scale_ub|global_scale|zero_point)|(activation|output|kv|q|k|v|prob)_scale"
    r"|[kv]_zero_point|[kv]_proj\.[kv]_bias|(input|output|softmax|\w_bmm)_quantizer\._(amax|bias_value))$"
)
_INPUT_SCALES = ("pre_quant_scale", "input_quantizer._pre_quant_scale")
# By method, then by the end of the name of the tensor that shows a layer to be quantized.
_READERS: dict[str, dict[str, Callable[[Checkpoint, str, QuantScheme], readers.Layer]]] = {
    "awq": {"qweight": readers.awq},
    "gptq": {"qweight": readers.gptq},
    "compressed-tensors": {"weight_packed": readers.packed, "weight": readers.fp8_or_int8},
    "modelopt": {"weight": readers.modelopt, simulated.AMAX: simulated.rounded_layer},
    **{method: {"weight": readers.fp8} for method in ("fp8", "fbgemm_fp8")},
    "mxfp4": {},  # It has only experts.
}


def merge_quantized_layers(checkpoint: Checkpoint, *, may_be_plain: bool = False) -> None:
    """Replaces each quantized layer's tensors by one `QuantizedMatrix`. A plain checkpoint is unchanged.

    If it `may_be_plain`, its config may be a copy of a quantized model's, as an EAGLE head's is.
    """
    refuse_fused_by_modelopt(checkpoint)
    experts, has_mxfp4 = cut_fp8_experts(checkpoint), cut_mxfp4_experts(checkpoint)
    cut_packed_experts(checkpoint)
    simulated.settle_ranges(checkpoint)
    found = _quantized_layers(checkpoint)
    if may_be_plain and not found:
        return
    source, spare = checkpoint.source, list(filter(_SPARE.search, checkpoint.tensors))
    scheme = scheme_in_config(source.config) or (scheme_in_own_file(source.path) if found or spare else None)
    if has_mxfp4 and not (scheme and scheme.method == "mxfp4"):
        raise ModelError("The experts are in MXFP4, but config.json has no quantization_config for mxfp4")
    if scheme is None:
        for name in (f"{layer}.{part}" for layer, part in found):
            if not name.endswith(".weight") or checkpoint.tensors[name].dtype == "F8_E4M3":
                raise ModelError(f"Tensor {name} is quantized, but config.json has no quantization_config")
        return
    if scheme.has_weights and not (found or has_mxfp4):
        raise ModelError(
            f"config.json has a quantization_config for {scheme.method}, but no weight is quantized; "
            "remove it if the weights were converted back"
        )
    for layer, part in found:
        own = scheme
        if layer in experts and "gate_up_proj" in layer:  # The gate and the up may each have one scale.
            height, columns = checkpoint.tensors[f"{layer}.{part}"].shape
            own = scheme._replace(blocks=(*scheme.blocks, (math.ceil(height / 2), columns)))
        _merge(checkpoint, layer, part, own)
    for name in spare:
        del checkpoint.tensors[name]
    checkpoint.quant_method = scheme.method if found or has_mxfp4 else None


def _quantized_layers(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each layer, and the end of the name of the tensor that shows it to be quantized."""
    return [
        (name.removesuffix(f".{part}"), part)
        for name, tensor in checkpoint.tensors.items()
        for part in ("qweight", "weight_packed", "weight", simulated.AMAX)
        if name.endswith(f".{part}") and (part != "weight" or tensor.dtype not in (*FLOAT_TYPES, "MXFP4"))
    ]


def _merge(checkpoint: Checkpoint, layer: str, part: str, scheme: QuantScheme) -> None:
    name, weight, bias, tensors = f"{layer}.{part}", f"{layer}.weight", f"{layer}.bias", checkpoint.tensors
    if part not in _READERS[scheme.method]:
        raise ModelError(f"Tensor {name} is not stored as quant_method {scheme.method} stores weights")
    file = tensors[name].file
    rows, matrix = _READERS[scheme.method][part](checkpoint, layer, scheme)
    if weight in tensors:
        raise ModelError(f"The weights hold both {weight} and {name}")
    if scales := next((each for end in _INPUT_SCALES if (each := f"{layer}.{end}") in tensors), None):
        stored = checkpoint.take(scales, FLOAT_TYPES).require_shape(len(matrix.groups))
        matrix = replace(matrix, input_scales=stored.widened(stored.map()))
    # AutoGPTQ gave every layer a bias, which is zero where the model has none.
    is_spare = (
        scheme.method == "gptq" and bias in tensors and not checkpoint.stored(bias, FLOAT_TYPES).map().any()
    )
    checkpoint.add_quantized(weight, file, rows, matrix, spare=[bias] if is_spare else [])
