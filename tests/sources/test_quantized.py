"""Quantized layers are read exactly, and what cannot be is refused by name."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file
from support.quantized_models import (
    Saved,
    awq,
    fp8,
    fp8_blocks,
    fp8_channels,
    gptq,
    int8_channels,
    nvfp4,
    packed,
    save_quantized,
    smoothed,
)
from support.random_models import save_random_llama

from fleetwing import ModelError
from fleetwing.models import load_model

DOWN = "model.layers.1.mlp.down_proj"
SPARE = ("input_scale", "k_scale")
MODELOPT = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}

MIXED = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"lm_head": {"quant_algo": "IQ1_S"}}}
TOOLS = {
    "awq": awq(),
    "awq-32": awq(32),
    "gptq": gptq(),
    "gptq-by-row": gptq(-1),
    "gptq-asymmetric": gptq(64, sym=False),
    "gptq-v2": gptq(32, sym=False, checkpoint_format="gptq_v2"),
    "gptq-reordered": gptq(32, desc_act=True),
    "packed": packed(),
    "packed-by-row": packed(-1, symmetric=False),
    "packed-reordered": packed(64, symmetric=False, actorder="group", scale_type=np.float32),
    "fp8-blocks": fp8_blocks(),
    "fp8-channels": fp8_channels(),
    "fp8-tensor": fp8({"quant_method": "fp8"}, (None, None), reshape=np.squeeze, spare=SPARE),
    "nvfp4": nvfp4(),
    "int8-smoothed": smoothed(int8_channels(), key=str),
    "fbgemm": fp8({"quant_method": "fbgemm_fp8"}, (1, None)),
    "modelopt-channels": fp8(
        {"quant_method": "modelopt", "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (1, None), reshape=np.ravel
    ),
    "modelopt-unnamed": fp8(
        {"producer": {"name": "modelopt"}, "quant_algo": "FP8"}, (None, None), spare=SPARE
    ),
    "modelopt-unnamed-nested": fp8(MODELOPT, (None, None), reshape=np.squeeze),
    "modelopt-blocks": fp8(
        {"quant_method": "modelopt", "quant_algo": "fp8_pb_wo"},
        (128, 128),
        reshape=lambda scales: scales[:, None, :, None],
    ),
}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its last group and block are short."""
    folder = tmp_path_factory.mktemp("source")
    return save_random_llama(folder, intermediate_size=160, vocab_size=304, tie_word_embeddings=False)


def edited(tool, edit):
    """A tool whose tensors are updated with what `edit` gives for them. None removes one."""

    def save_layer(weights, layer):
        tensors, values = tool.save_layer(weights, layer)
        return Saved({k: v for k, v in (tensors | edit(tensors)).items() if v is not None}, values)

    return tool._replace(save_layer=save_layer)


def assert_reads(folder, values):
    checkpoint = load_model(folder).checkpoint
    assert checkpoint.quantized
    for name, expected in values.items():
        for rows in (slice(None), slice(3, 21), slice(13, None)):
            actual = checkpoint.read(name, rows)
            np.testing.assert_array_equal(actual, expected[rows].astype(np.float32), name, strict=True)


@pytest.mark.parametrize("tool", TOOLS)
def test_any_rows_are_read_exactly(source, tmp_path, tool):
    assert_reads(tmp_path, save_quantized(source, tmp_path, TOOLS[tool], layers=("_proj", "lm_head")))


@pytest.mark.parametrize(
    ("file", "tool"),
    [
        ("quantize_config.json", gptq(32)._replace(settings={"bits": 4, "group_size": 32})),
        ("quant_config.json", awq(32)._replace(settings={"w_bit": 4, "q_group_size": 32, "version": "GEMM"})),
        ("hf_quant_config.json", fp8(MODELOPT, (None, None), reshape=np.squeeze, spare=SPARE)),
    ],
)
def test_settings_in_a_file_of_their_own(source, tmp_path, file, tool):
    assert_reads(tmp_path, save_quantized(source, tmp_path, tool, settings_file=file))


def test_a_leftover_settings_file_beside_16_bit_weights_is_ignored(tmp_path):
    (save_random_llama(tmp_path) / "quantize_config.json").write_text('{"bits": 3}')
    assert not load_model(tmp_path).checkpoint.quantized


def test_layers_may_be_left_unquantized(source, tmp_path):
    assert_reads(tmp_path, save_quantized(source, tmp_path, awq(), layers=("k_proj", "down_proj")))


@pytest.mark.parametrize(
    "tool",
    [
        edited(gptq(32), lambda _: {"g_idx": None}),
        edited(gptq(), lambda old: {"bias": np.zeros(old["scales"].shape[1], np.float16)}),
        edited(packed(32), lambda old: {"weight_g_idx": np.full(old["weight_shape"][1], -1, np.int32)}),
        edited(packed(32), lambda old: {"weight_zero_point": np.zeros(old["weight_scale"].shape, np.int8)}),
    ],
    ids=["no g_idx", "biases of zero", "g_idx unset", "zero points unpacked"],
)
def test_what_older_tools_saved(source, tmp_path, tool):
    assert_reads(tmp_path, save_quantized(source, tmp_path, tool))


def test_modelopts_nvfp4_with_awq(source, tmp_path):
    def renamed(old):
        own = {"weight": old["weight_packed"], "weight_scale_2": 1 / old["weight_global_scale"][0]}
        return own | {"weight_packed": None, "weight_global_scale": None}

    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ", "group_size": 16}
    tool = edited(smoothed(nvfp4()), renamed)._replace(settings=settings)
    assert_reads(tmp_path, save_quantized(source, tmp_path, tool))


def test_gptq_rules_that_leave_layers_out(source, tmp_path):
    rules = {"-:.*mtp.*": {"bits": 16}, "-:.*attn.*": True, "lm_head": True, "+:.*gate": {"bits": 16}}
    tool = gptq()._replace(settings=gptq().settings | {"dynamic": rules})
    assert_reads(tmp_path, save_quantized(source, tmp_path, tool))


def test_a_zero_point_of_0_wraps_around_in_gptq(source, tmp_path):
    tool = gptq(32, sym=False)
    positive = tool._replace(save_layer=lambda weights, layer: tool.save_layer(np.abs(weights), layer))
    assert_reads(tmp_path, save_quantized(source, tmp_path, positive))


def weights_of(**changes):
    return {"config_groups": {"group_0": {"weights": changes}}}


@pytest.mark.parametrize(
    ("tool", "change", "message"),
    [
        (awq(), {"quant_method": "bitsandbytes"}, 'quant_method = "bitsandbytes".*"awq", "gptq"'),
        (awq(), {"version": "gemv"}, 'version = "gemv"'),
        (awq(), {"format": "gemv_fast"}, 'format = "gemv_fast"'),
        (awq(), {"group_size": "128"}, 'group_size = "128"'),
        (gptq(), {"bits": 8}, "bits = 8"),
        (gptq(), {"checkpoint_format": "marlin"}, 'checkpoint_format = "marlin"'),
        (gptq(), {"is_marlin_format": True}, "is_marlin_format = true"),
        (gptq(), {"dynamic": {"mlp": {"bits": 2}}}, "dynamic.mlp.bits = 2"),
        (fp8_blocks(), {"fmt": "e5m2"}, 'fmt = "e5m2"'),
        (fp8_blocks(), {"weight_block_size": [128]}, r"weight_block_size = \[128\]"),
        (fp8_blocks(), {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, 'quant_algo = "NVFP4_SVD"'),
        (
            fp8_blocks(),
            {"quant_method": "modelopt", **MIXED},
            'quantized_layers.lm_head.quant_algo = "IQ1_S"',
        ),
        (packed(), {"format": "mxfp4-pack-quantized"}, 'format = "mxfp4-pack-quantized"'),
        (nvfp4(), weights_of(type="float", num_bits=4, group_size=32), "config_groups.*group_size = 32"),
        (int8_channels(), weights_of(symmetric=False), "config_groups.group_0.weights.symmetric = false"),
        (packed(), weights_of(num_bits=8), "config_groups.group_0.weights.num_bits = 8"),
        (packed(), {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        (packed(), {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_other_formats_are_refused_by_name(source, tmp_path, tool, change, message):
    save_quantized(source, tmp_path, tool._replace(settings=tool.settings | change), layers=(DOWN,))
    with pytest.raises(ModelError, match=f"config.json has quantization_config.{message}.*16-bit weights"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("tool", "part", "damage", "message"),
    [
        (awq(32), "qzeros", lambda old: None, "is missing"),
        (awq(32), "qzeros", lambda old: old[:-1], r"has shape \[4, 8\]"),
        (awq(32), "qweight", np.ravel, "has shape.*must be a matrix"),
        (awq(32), "scales", lambda old: old * np.float16("inf"), "holds NaN"),
        (gptq(32), "qweight", lambda old: old.view(np.float32), "has type F32"),
        (gptq(32), "g_idx", lambda old: old + 1, "names a group"),
        (gptq(32), "scales", lambda old: old[:, 1:], r"has shape \[5, 63\]"),
        (packed(32), "weight_packed", lambda old: old[:, 1:], r"has shape \[64, 19\]"),
        (packed(32, symmetric=False), "weight_zero_point", lambda old: None, "is missing"),
        (fp8_blocks(), "weight_scale_inv", lambda old: np.ones((1, 3), np.float32), r"has shape \[1, 3\]"),
        (fp8_blocks(), "weight", lambda old: np.full_like(old, np.nan), "holds NaN"),
        (fp8_blocks(), "weight", lambda old: old.view(ml_dtypes.float8_e5m2), "has type F8_E5M2"),
        (nvfp4(), "weight_scale", lambda old: -old, "holds NaN or a negative"),
        (nvfp4(), "weight_scale", lambda old: old[:, 1:], r"has shape \[64, 9\]"),
        (nvfp4(), "weight_global_scale", lambda old: None, "is missing"),
        (nvfp4(), "weight_global_scale", lambda old: [0.0 * old[0]], "is zero"),
        (nvfp4(), "weight_global_scale", lambda old: old * 2, "has shape.*must be one number"),
        (smoothed(nvfp4()), "pre_quant_scale", lambda old: old[1:], r"has shape \[159\]"),
        (smoothed(nvfp4()), "pre_quant_scale", lambda old: old * np.inf, "holds NaN"),
        (fp8_channels(), "weight", lambda old: old[:, 1:], r"has shape \[64, 159\], but config.json"),
    ],
)
def test_damage_names_the_tensor(source, tmp_path, tool, part, damage, message):
    save_quantized(source, tmp_path, edited(tool, lambda old: {part: damage(old[part])}), layers=(DOWN,))
    with pytest.raises(ModelError, match=f"Tensor {re.escape(DOWN)}.{part} {message}"):
        load_model(tmp_path).checkpoint.read(f"{DOWN}.weight")


def test_a_bias_that_the_model_has_no_place_for_must_be_zero(source, tmp_path):
    save_quantized(source, tmp_path, edited(gptq(), lambda _: {"bias": np.ones(64, np.float16)}), (DOWN,))
    with pytest.raises(ModelError, match=f"{DOWN}.bias, which config.json has no place for"):
        load_model(tmp_path)


def test_the_weights_and_the_settings_must_agree(source, tmp_path):
    values = save_quantized(source, tmp_path, fp8_blocks()._replace(settings=awq().settings), (DOWN,))
    with pytest.raises(ModelError, match=f"{DOWN}.weight is not stored as quant_method awq"):
        load_model(tmp_path)
    config = (tmp_path / "config.json").read_text()
    (tmp_path / "config.json").write_text(json.dumps(json.loads(config) | {"quantization_config": None}))
    with pytest.raises(ModelError, match=r"is quantized, but config\.json has no quantization_config"):
        load_model(tmp_path)
    (tmp_path / "config.json").write_text(config)
    save_file(values, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match="no weight is quantized"):
        load_model(tmp_path)
