"""Rounds a model's layers to the nearest level, and saves them as each quantization tool would."""

import json
import shutil
import zlib
from typing import NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

AWQ_NIBBLES = [0, 2, 4, 6, 1, 3, 5, 7]  # which of eight neighbours each nibble holds


class Saved(NamedTuple):
    """One layer: its tensors by the last part of their names, and the values that they stand for."""

    tensors: dict
    values: np.ndarray


class Tool(NamedTuple):
    settings: dict
    save_layer: object  # from its weights and its name


def save_quantized(source, folder, tool, layers=("_proj",), settings_file=None):
    """Gives all the tensors of the model that the new folder stands for."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    stored, values = {}, load_file(source / "model.safetensors")
    for name, weights in values.items():
        layer = name.removesuffix(".weight")
        if layer.endswith(layers):
            parts, values[name] = tool.save_layer(weights.astype(np.float32), layer)
            stored |= {f"{layer}.{part}": np.array(array, order="C") for part, array in parts.items()}
        else:
            stored[name] = weights
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    if settings_file:
        (folder / settings_file).write_text(json.dumps(tool.settings))
    else:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": tool.settings}))
    return values


def awq(group_size=128):
    def save_layer(weights, _):
        levels, scales, zeros, values = _to_nibbles(weights, _groups(weights, group_size), False, np.float16)
        words = {"qweight": _words(levels.T, AWQ_NIBBLES), "qzeros": _words(zeros.T, AWQ_NIBBLES)}
        return Saved(words | {"scales": scales.T}, values)

    settings = {"quant_method": "awq", "bits": 4, "group_size": group_size}
    return Tool(settings | {"version": "gemm", "zero_point": True}, save_layer)


def gptq(group_size=128, sym=True, desc_act=False, checkpoint_format="gptq"):
    def save_layer(weights, layer):
        groups = _groups(weights, group_size, layer if desc_act else None)
        levels, scales, zeros, values = _to_nibbles(weights, groups, sym, np.float16)
        words = {
            "qweight": _words(levels).T,
            "qzeros": _words((zeros.T - (checkpoint_format == "gptq")) % 16),
        }
        return Saved(words | {"scales": scales.T, "g_idx": groups}, values)

    settings = {"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": sym, "desc_act": desc_act}
    return Tool(settings | {"checkpoint_format": checkpoint_format}, save_layer)


def packed(group_size=128, symmetric=True, actorder=None, scale_type=ml_dtypes.bfloat16):
    """compressed-tensors' 4 bits."""

    def save_layer(weights, layer):
        groups = _groups(weights, group_size, layer if actorder else None)
        levels, scales, zeros, values = _to_nibbles(weights, groups, symmetric, scale_type)
        parts = {"weight_packed": _words(levels), "weight_scale": scales, "weight_shape": weights.shape}
        parts |= {} if symmetric else {"weight_zero_point": _words(zeros.T).T}
        return Saved(parts | ({"weight_g_idx": groups} if actorder else {}), values)

    weights = {"type": "int", "num_bits": 4, "symmetric": symmetric, "actorder": actorder}
    weights |= {"strategy": "group", "group_size": group_size} if group_size > 0 else {"strategy": "channel"}
    return Tool(_compressed("pack-quantized", weights), save_layer)


def fp8(settings, block, scale_name="weight_scale", reshape=lambda scales: scales, spare=()):
    """`block` is the rows and columns that share a scale, where None is all of them."""

    def save_layer(weights, _):
        rows, columns = (
            np.arange(size) // (run or size) for size, run in zip(weights.shape, block, strict=True)
        )
        largest = np.maximum.reduceat(np.abs(weights), _starts(rows), axis=0)
        scales = np.maximum(np.maximum.reduceat(largest, _starts(columns), axis=1), 1e-12) / np.float32(448)
        each = scales[rows][:, columns]
        codes = np.clip(weights / each, -448, 448).astype(ml_dtypes.float8_e4m3fn)
        parts = {"weight": codes, scale_name: reshape(scales)} | dict.fromkeys(spare, np.float32(0.5))
        return Saved(parts, codes.astype(np.float32) * each)

    return Tool(settings, save_layer)


def fp8_blocks(block=(128, 128)):
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": block,
    }
    return fp8(settings, block, "weight_scale_inv")


def fp8_channels():
    """compressed-tensors' 8-bit floats."""
    weights = {"type": "float", "num_bits": 8, "symmetric": True, "strategy": "channel"}
    return fp8(_compressed("float-quantized", weights), (1, None))


def int8_channels():
    """compressed-tensors' 8-bit integers, which reach -128."""

    def save_layer(weights, _):
        scales = np.maximum(np.abs(weights).max(axis=1, keepdims=True), 1e-12) / np.float32(127.5)
        levels = np.rint(weights / scales).clip(-128, 127).astype(np.int8)
        return Saved({"weight": levels, "weight_scale": scales}, levels * scales)

    weights = {"type": "int", "num_bits": 8, "symmetric": True, "strategy": "channel"}
    return Tool(_compressed("int-quantized", weights), save_layer)


def nvfp4():
    """compressed-tensors' NVFP4. The global scale is a power of two, so that every product is exact."""

    def save_layer(weights, _):
        groups, overall = _groups(weights, 16), np.exp2(np.floor(np.log2(448 * 6 / np.abs(weights).max())))
        largest = np.maximum.reduceat(np.abs(weights), _starts(groups), axis=1)
        scales = np.maximum(largest * overall / 6, 2**-9).astype(ml_dtypes.float8_e4m3fn)
        each = scales.astype(np.float32)[:, groups] / overall
        codes = (weights / each).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn)
        pairs = codes.view(np.uint8)[:, ::2] | codes.view(np.uint8)[:, 1::2] << 4
        parts = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": [overall]}
        return Saved(parts, codes.astype(np.float32) * each)

    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    return Tool(_compressed("nvfp4-pack-quantized", weights), save_layer)


def smoothed(tool, key=lambda layer: ""):
    """A tool that scales inputs first, as ModelOpt does. Layers of one `key` get the same scales."""

    def save_layer(weights, layer):
        rng = np.random.default_rng(zlib.crc32(key(layer).encode()))
        factors = np.exp2(rng.integers(-1, 2, weights.shape[1])).astype(np.float32)
        tensors, values = tool.save_layer(weights / factors, layer)
        return Saved(tensors | {"pre_quant_scale": factors}, values * factors)

    return tool._replace(save_layer=save_layer)


def mixed(choose):
    """compressed-tensors with a scheme for each layer, which `choose` gives by the layer's name."""
    groups = {f"group_{size}": {"weights": {"num_bits": 4, "group_size": size}} for size in (16, 32, 64)}
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}
    return Tool(settings, lambda weights, layer: choose(layer).save_layer(weights, layer))


def _compressed(format, weights):
    settings = {"quant_method": "compressed-tensors", "format": format, "quantization_status": "compressed"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return settings | {"config_groups": groups, "ignore": ["lm_head"]}


def _groups(weights, size, reordered_layer=None):
    """Layers with one parent are reordered alike, as those that read the same input really are."""
    groups = np.arange(weights.shape[1], dtype=np.int32) // (size if size > 0 else weights.shape[1])
    if reordered_layer is None:
        return groups
    return np.random.default_rng(zlib.crc32(reordered_layer.rpartition(".")[0].encode())).permutation(groups)


def _starts(ascending):
    return np.flatnonzero(np.diff(ascending, prepend=-1))


def _to_nibbles(weights, groups, symmetric, scale_type):
    order = np.argsort(groups, kind="stable")
    low, high = (
        pick(pick.reduceat(weights[:, order], _starts(groups[order]), axis=1), 0)
        for pick in (np.minimum, np.maximum)
    )
    scales = np.maximum((2 * np.maximum(-low, high) if symmetric else high - low) / 15, 1e-5).astype(
        scale_type
    )
    steps = scales.astype(np.float32)
    zeros = np.full_like(steps, 8) if symmetric else np.rint(-low / steps).clip(0, 15)
    levels = np.clip(np.rint(weights / steps[:, groups]) + zeros[:, groups], 0, 15)
    return (
        levels.astype(np.int8),
        scales,
        zeros.astype(np.int8),
        (levels - zeros[:, groups]) * steps[:, groups],
    )


def _words(nibbles, order=range(8)):
    """Packs each row, eight to a word."""
    nibbles = np.pad(nibbles, ((0, 0), (0, -nibbles.shape[1] % 8))).astype(np.uint32)
    return sum(nibbles[:, index::8] << 4 * place for place, index in enumerate(order)).view(np.int32)
