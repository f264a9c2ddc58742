"""Folders that ModelOpt and compressed-tensors write themselves, against their own dequantized weights."""

import numpy as np
import pytest
import torch
from backends.running import cpu_runner, log_softmax, logits_of
from models.checkpoints import differences, save_decoder
from models.oracle import TOLERANCE, oracle_logprobs
from support.vendor_tools import compressed_tensors_folder, modelopt_folder

from fleetwing import ModelError
from fleetwing.models import load_model

pytestmark = pytest.mark.xdist_group("modelopt")  # It takes seconds to import.

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
# Edge-LLM's choices, with the formats that hold them on a CPU and on a GPU.
RECIPES = {
    "INT4_AWQ": ("uint4", "uint4"),
    "NVFP4_DEFAULT": ("nvfp4", "nvfp4"),
    "INT8_SMOOTHQUANT": ("sint8", "int8"),
    "FP8_DEFAULT": ("e4m3", "e4m3"),
    "MXFP8_DEFAULT": ("e4m3_32", "e4m3"),
}
LAYOUTS = pytest.mark.parametrize("exported", [True, False], ids=["exported", "simulated"])


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    save_decoder(folder, "qwen2", torch.float16, **SIZES, num_key_value_heads=1, tie_word_embeddings=False)
    return folder


def assert_matches(folder, oracle, *formats):
    """It has the tool's values, holds them in these formats, and gives the tool's results."""
    model, weights = load_model(folder), oracle.state_dict()
    for name in model.checkpoint.quantized.keys() & weights.keys():
        np.testing.assert_allclose(model.checkpoint.read(name), weights[name], rtol=1e-6, err_msg=name)
    held = {slot.format.name for slot in cpu_runner(model).layout.matrices.values()}
    assert held - {"f16", "f32"} == set(formats) and len(held) == len(formats) + 1
    assert max(differences(folder, oracle)) < TOLERANCE
    return model


def assert_matches_on_gpu(gpu, model, oracle, format):
    runner, ids = gpu.open(model, quantization="auto"), list(range(3, gpu.sized(60, 9)))
    assert {matrix.format for matrix in runner.resources.weights.matrices.values()} == {"float", format}
    np.testing.assert_allclose(
        log_softmax(logits_of(runner, ids)), oracle_logprobs(oracle, ids), atol=TOLERANCE
    )


@LAYOUTS
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_of_edge_llms_recipes(gpu, source, tmp_path, recipe, exported):
    oracle = modelopt_folder(source, tmp_path, recipe, exported=exported)
    model = assert_matches(tmp_path, oracle, RECIPES[recipe][0])
    assert len(model.checkpoint.quantized) == 7 and model.program.cached_attention[0].key_bias
    assert_matches_on_gpu(gpu, model, oracle, RECIPES[recipe][1])


@pytest.mark.parametrize(("recipe", "format"), [("W4A8_AWQ_BETA", "uint4"), ("INT8_WEIGHT_ONLY", "sint8")])
def test_other_recipes(source, tmp_path, recipe, format):
    assert_matches(tmp_path, modelopt_folder(source, tmp_path, recipe), format)


@LAYOUTS
@pytest.mark.parametrize("is_tied", [False, True], ids=["own", "tied"])
def test_a_head_with_a_recipe_of_its_own(tmp_path, is_tied, exported):
    save_decoder(tmp_path / "source", "qwen2", **SIZES, num_key_value_heads=1, tie_word_embeddings=is_tied)
    folder = tmp_path / "model"
    oracle = modelopt_folder(
        tmp_path / "source", folder, "NVFP4_DEFAULT", head="FP8_DEFAULT", exported=exported
    )
    assert_matches(folder, oracle, "nvfp4", "e4m3")


@LAYOUTS
def test_a_folder_in_which_only_the_kv_cache_is_quantized_is_plain(source, tmp_path, exported):
    oracle = modelopt_folder(source, tmp_path, None, exported=exported)
    assert assert_matches(tmp_path, oracle).checkpoint.quant_method is None


@pytest.mark.parametrize("recipe", ["INT4_AWQ", "NVFP4_DEFAULT", "INT8_SMOOTHQUANT"])
def test_experts(tmp_path, recipe):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    save_decoder(tmp_path / "source", "qwen3_moe", **SIZES, num_key_value_heads=1, **experts)
    oracle = modelopt_folder(tmp_path / "source", tmp_path / "model", recipe)
    assert len(assert_matches(tmp_path / "model", oracle, RECIPES[recipe][0]).checkpoint.quantized) == 16


@pytest.mark.parametrize(
    ("family", "exported", "advice"),
    [
        ("qwen3_moe", False, "Save the model with ModelOpt's export"),
        ("gpt_oss", True, "fused and transposed"),
    ],
)
def test_experts_that_are_still_fused_are_refused_with_advice(tmp_path, family, exported, advice):
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 64}
    save_decoder(tmp_path / "source", family, **SIZES, num_key_value_heads=1, **experts)
    modelopt_folder(tmp_path / "source", tmp_path / "model", "FP8_DEFAULT", exported=exported)
    with pytest.raises(ModelError, match=advice):
        load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("preset", "formats"),
    [("NVFP4", ("nvfp4", "nvfp4")), ("NVFP4A16", ("nvfp4", "nvfp4")), ("W8A8", ("sint8", "int8"))],
)
def test_compressed_tensors_presets(gpu, source, tmp_path, preset, formats):
    oracle = compressed_tensors_folder(source, tmp_path, preset)
    assert_matches_on_gpu(gpu, assert_matches(tmp_path, oracle, formats[0]), oracle, formats[1])
