"""Experts in each form that they are saved in, and adapters beside them."""

import shutil

import numpy as np
import pytest
import torch
from backends.running import cpu_runner, log_softmax, logits_of, random_ids
from models import newer_families, test_experts
from models.checkpoints import differences, edit_config, save_decoder
from models.oracle import TOLERANCE, load_oracle
from safetensors.numpy import load_file, save_file
from support.quantized_models import awq, fp8, fp8_blocks, fp8_channels, gptq, packed, save_quantized
from support.random_adapters import save_peft_adapter
from transformers import AutoModelForCausalLM
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from fleetwing import ModelError
from fleetwing.backends.cpu.weights import WeightLayout
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.ir.ops import Experts
from fleetwing.models import load_model
from fleetwing.models.adapters import read_adapter

QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "num_hidden_layers": 2}


def formats_of(model, runner):
    """Those of a layer's experts, and of the head."""
    layout = WeightLayout(model, runner.settings["quantization"], runner.settings["instruction_set"])
    op = model.program.ops_of(Experts)[0]
    return [layout.matrices[names].format.name for names in (op.ups, op.downs, model.program.head.weights)]


def with_values(source, folder, values):
    shutil.copytree(source, folder)
    arrays = {name: np.ascontiguousarray(array) for name, array in values.items()}
    save_file(arrays, folder / "model.safetensors", metadata={"format": "pt"})
    return load_oracle(folder, AutoModelForCausalLM)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    save_decoder(folder := tmp_path_factory.mktemp("qwen"), "qwen3_moe", **QWEN)
    return folder


@pytest.mark.parametrize(
    "tool",
    [awq(32), gptq(64), packed(32), fp8_blocks((32, 64)), fp8_channels()],
    ids=["awq", "gptq", "pack-quantized", "fp8", "float-quantized"],
)
def test_quantized_experts_keep_their_values_and_their_size(qwen, tmp_path, tool):
    oracle = with_values(qwen, tmp_path / "plain", save_quantized(qwen, tmp_path / "quantized", tool))
    assert max(differences(tmp_path / "quantized", oracle)) < TOLERANCE
    model = load_model(tmp_path / "quantized")
    assert {"f32", "int8"}.isdisjoint(formats_of(model, cpu_runner(model, quantization="auto"))[:2])
    downs = (name for op in model.program.ops_of(Experts) for name in op.downs)
    assert len({id(model.checkpoint.quantized[name].groups) for name in downs}) == 1


@pytest.mark.parametrize("tool", [gptq(32, desc_act=True), awq(16)], ids=["column orders", "small groups"])
def test_quantized_experts_that_no_compact_format_holds_take_8_bits_and_not_32(qwen, tmp_path, caplog, tool):
    save_quantized(qwen, tmp_path / "quantized", tool)
    model = load_model(tmp_path / "quantized")
    runner, ids = cpu_runner(model, quantization="auto"), random_ids(model, 60)
    assert formats_of(model, runner)[:2] == ["int8", "int8"]
    assert "24 tensors, such as model.layers.0.mlp.experts.0.gate_proj.weight" in caplog.text
    assert "rounded to int8" in caplog.text and "no kernel" not in caplog.text
    expected, actual = (log_softmax(logits_of(each, ids)) for each in (ReferenceRunner(model), runner))
    assert np.median((np.exp(expected) * (expected - actual)).sum(axis=1)) < 0.003


def test_fused_experts_in_4_bits(qwen, tmp_path):
    oracle, tool = load_oracle(qwen, AutoModelForCausalLM), packed(32)
    stored = {name: tensor.numpy() for name, tensor in oracle.state_dict().items()}
    for name in [name for name in stored if ".experts." in name]:
        fused = stored.pop(name)
        parts, fused[:] = zip(*(tool.save_layer(each, name) for each in fused), strict=True)
        for part in ("packed", "scale"):
            stored[f"{name}_{part}"] = np.ascontiguousarray([each[f"weight_{part}"] for each in parts])
    shutil.copy(qwen / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=tool.settings)
    save_file(stored, tmp_path / "model.safetensors")
    assert max(differences(tmp_path, oracle)) < TOLERANCE
    model = load_model(tmp_path)
    assert formats_of(model, cpu_runner(model))[:2] == ["uint4_32", "uint4_32"]


@pytest.mark.parametrize("variant", ["Granite MoE", "Mixtral", "Qwen3 MoE"])
def test_the_layout_that_transformers_has_in_memory(tmp_path, variant):
    oracle = test_experts.save(tmp_path, variant)
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert max(differences(tmp_path, oracle)) < TOLERANCE


@pytest.mark.parametrize("block", [(32, 64), (64, None)], ids=["blocks", "a scale for each projection"])
def test_fused_experts_in_fp8(qwen, tmp_path, block):
    oracle = load_oracle(qwen, AutoModelForCausalLM)
    stored = {name: tensor.numpy() for name, tensor in oracle.state_dict().items()}
    tool = fp8({"quant_method": "fp8", "weight_block_size": block if all(block) else [16, 16]}, block)
    for name, fused in [*stored.items()]:
        if ".experts." in name:
            parts, fused[:] = zip(*(tool.save_layer(each, name) for each in fused), strict=True)
            stored[name] = np.stack([each["weight"] for each in parts])
            stored[f"{name}_scale_inv"] = np.stack([each["weight_scale"] for each in parts])
            stored[f"{name}_activation_scale"] = np.ones(len(parts), np.float32)
    shutil.copy(qwen / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=tool.settings)
    save_file(stored, tmp_path / "model.safetensors")
    assert max(differences(tmp_path, oracle)) < TOLERANCE


# MXFP4


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    """gpt-oss with random codes, and the oracle with what `transformers` makes of them."""
    folder, rng = tmp_path_factory.mktemp("mxfp4"), np.random.default_rng(0)
    oracle, stored = newer_families.save(folder, "gpt-oss"), {}
    for name, tensor in oracle.state_dict().items():
        if not name.endswith("_proj"):
            stored[name] = tensor.numpy()
            continue
        count, inputs, outputs = tensor.shape
        blocks = stored[f"{name}_blocks"] = rng.integers(0, 256, (count, outputs, inputs // 32, 16), np.uint8)
        scales = stored[f"{name}_scales"] = rng.integers(121, 124, blocks.shape[:-1], np.uint8)
        tensor[:] = convert_moe_packed_tensors(
            torch.tensor(blocks), torch.tensor(scales), dtype=torch.float32
        )
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]})
    return folder, oracle


def test_mxfp4_has_the_values_that_transformers_reads(mxfp4):
    folder, oracle = mxfp4
    model, experts = load_model(folder), oracle.model.layers[1].mlp.experts
    op, read = model.program.ops_of(Experts)[1], model.checkpoint.read
    np.testing.assert_array_equal(read(op.ups[5], slice(3, 40)), experts.gate_up_proj.data[2].T[1::2][3:40])
    np.testing.assert_array_equal(read(op.downs[4]), experts.down_proj.data[4].T)
    assert differences(folder, oracle)[0] < TOLERANCE


@pytest.mark.parametrize(
    ("quantization", "head", "most_kl"),
    [("none", "f32", 0.0003), ("auto", "int8", 0.003), ("int4", "int8", 0.2)],
)
def test_a_cpu_keeps_mxfp4_and_quantizes_the_rest(mxfp4, quantization, head, most_kl):
    model = load_model(mxfp4[0])
    runner, ids = cpu_runner(model, quantization=quantization), random_ids(model, 60)
    assert [name.upper() for name in formats_of(model, runner)] == ["MXFP4", "MXFP4", head.upper()]
    expected, actual = (log_softmax(logits_of(each, ids)) for each in (ReferenceRunner(model), runner))
    kl = np.median((np.exp(expected) * (expected - actual)).sum(axis=1))  # A near-tie may go either way.
    assert kl < most_kl


@pytest.mark.parametrize(
    ("part", "damage", "named"),
    [
        ("scales", lambda scales: scales | 255, "down_proj_scales holds NaN"),
        ("scales", lambda scales: scales[:, 1:], r"down_proj_blocks has shape \[6, 64, 3, 16\]"),
        ("scales", lambda scales: scales[0], "down_proj_scales has shape"),
        ("blocks", lambda blocks: blocks.view(np.int8), "down_proj_blocks has type I8"),
    ],
)
def test_damaged_mxfp4_is_refused(mxfp4, tmp_path, part, damage, named):
    shutil.copytree(mxfp4[0], tmp_path, dirs_exist_ok=True)
    tensors, name = load_file(tmp_path / "model.safetensors"), f"model.layers.0.mlp.experts.down_proj_{part}"
    save_file(tensors | {name: damage(tensors[name]).copy()}, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=named):
        cpu_runner(load_model(tmp_path))


@pytest.mark.parametrize(
    ("change", "named"),
    [({"quantization_config": None}, "MXFP4.*quantization_config"), ({"num_local_experts": 5}, "implies")],
)
def test_mxfp4_that_does_not_fit_its_config_is_refused(mxfp4, tmp_path, change, named):
    edit_config(shutil.copytree(mxfp4[0], tmp_path, dirs_exist_ok=True), **change)
    with pytest.raises(ModelError, match=named):
        load_model(tmp_path)


# Adapters


@pytest.mark.parametrize(
    ("variant", "router", "modules"),
    [("Mixtral", "gate.weight", []), ("Granite MoE, shared", "router.weight", ["shared_mlp.input_linear"])],
)
def test_an_adapter_on_the_router_and_a_shared_expert(tmp_path, variant, router, modules):
    model_type, settings = test_experts.VARIANTS[variant]
    save_decoder(tmp_path, model_type, **settings, num_hidden_layers=2)
    targets = {"target_modules": ["q_proj", *modules], "target_parameters": [router]}
    oracle = save_peft_adapter(tmp_path, tmp_path / "adapter", spread=0.03, **targets)
    model = load_model(tmp_path)
    assert model.program.unrounded[0].modules[0] in read_adapter(tmp_path / "adapter", model).layers
    assert max(differences(tmp_path, oracle, tmp_path / "adapter")) < TOLERANCE


def test_an_adapter_on_the_experts_is_refused(qwen, tmp_path):
    save_peft_adapter(qwen, tmp_path, target_modules=["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(
        ModelError, match=r"down_proj in target_parameters, which belongs to the experts.*merge"
    ):
        read_adapter(tmp_path, load_model(qwen))
    layer = "model.layers.0.mlp.experts.1.up_proj"  # as `transformers` 4 had them
    factors = {f"{layer}.lora_{x}.weight": np.ones((64, 64), np.float32) for x in "AB"}
    save_file(factors, file := tmp_path / "processed_adapter_model.safetensors")
    with pytest.raises(ModelError, match=f"adapts {layer}, which belongs to the experts"):
        read_adapter(file, load_model(qwen))
