"""Mixtures of experts, and the other newer families, come back from llama.cpp's converter and quantizers."""

import functools

import gguf
import numpy as np
import pytest
import torch
from backends.running import cpu_runner, log_softmax, logits_of, random_ids
from gguf_files.making import name_the_tokenizer, quantize, rewrite, save_gemma4_tokenizer
from gguf_files.test_quantized import MOST_KL, formats_of
from models import newer_families, test_experts
from models.checkpoints import differences, save_decoder
from models.oracle import TOLERANCE, oracle_logprobs
from support.random_vision_models import VOCAB_SIZE, save_tokenizer

from fleetwing import ModelError
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.models import load_model, trace_model
from fleetwing.sources.checkpoint import StoredTensor
from fleetwing.sources.gguf import tensors
from fleetwing.sources.gguf.header import read_header
from fleetwing.sources.gguf.source import GGUFSource

# What the converter drops has the value of the published models here.
PUBLISHED = {
    "Granite": {},
    "Granite MoE": {},
    "Granite MoE, shared": {},
    "Mixtral": {"sliding_window": None, "intermediate_size": 128},
    "Qwen3 MoE": {},
    "Gemma 4, small": {"vocab_size_per_layer_input": VOCAB_SIZE},
    "Gemma 4, experts": {},
    "gpt-oss": {"swiglu_limit": 7.0},
    "Phi-3": {},
    "Phi-4-mini": {},
    "SmolLM3": {},
    "Ministral 3": {},
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory, convert):
    """Gives a variant's file and its oracle."""

    @functools.cache
    def make(name, *options, **changes):
        folder = tmp_path_factory.mktemp("newer")
        model_type, settings = (test_experts.VARIANTS | newer_families.VARIANTS)[name]
        settings = settings | PUBLISHED[name] | {"vocab_size": VOCAB_SIZE, "dtype": torch.float16} | changes
        oracle = save_decoder(folder, model_type, **settings)
        if model_type == "gemma4_text":
            save_gemma4_tokenizer(folder, VOCAB_SIZE)
        else:
            save_tokenizer(folder, "qwen_vl")
            name_the_tokenizer(folder, *["GPT2Tokenizer"] * (model_type == "phi3"))
        return convert(folder, folder / "model.gguf", *options), oracle

    return make


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_family(converted, name):
    assert max(differences(*converted(name))) < TOLERANCE


@pytest.mark.parametrize("name", ["Mixtral", "gpt-oss", "Gemma 4, small"])
def test_queries_keys_and_values_in_one_tensor(converted, name):
    file, oracle = converted(name, "--fuse-qkv")
    assert "blk.0.attn_qkv.weight" in read_header(file).tensors
    assert max(differences(file, oracle)) < TOLERANCE


def test_an_early_mixtral_has_a_tensor_for_each_expert(tmp_path, converted):
    file, oracle = converted("Mixtral")
    stacks = {each.name: each.data for each in gguf.GGUFReader(file).tensors if "_exps" in each.name}
    added = {name.replace("_exps", f".{n}"): one for name in stacks for n, one in enumerate(stacks[name])}
    early = rewrite(
        file, tmp_path / "early.gguf", tensors=lambda *each: None if each[0] in stacks else each, added=added
    )
    assert max(differences(early, oracle)) < TOLERANCE


def test_what_early_files_leave_out(tmp_path, converted):
    for (file, oracle), key in [
        (converted("gpt-oss"), "gpt-oss.rope.scaling.yarn_truncate"),
        (
            converted("SmolLM3", num_hidden_layers=5, no_rope_layer_interval=4),
            "smollm3.attention.rope_pattern",
        ),
    ]:
        assert key in read_header(file).metadata
        assert (
            max(differences(rewrite(file, tmp_path / "early.gguf", metadata={key: None}), oracle)) < TOLERANCE
        )


def test_phis_long_factors(converted):
    file, oracle = converted("Phi-4-mini")
    model = load_model(file, max_model_len=512)
    ids = random_ids(model, 170)
    found = log_softmax(logits_of(cpu_runner(model), ids))
    assert np.abs(found - oracle_logprobs(oracle, ids)).max() < TOLERANCE


@pytest.mark.parametrize("name", ["Phi-4-mini", "Gemma 4, experts"])
def test_a_header_alone_is_enough_to_check_a_model(tmp_path, converted, name):
    file = converted(name)[0]
    header = read_header(file)._replace(path=tmp_path / "absent.gguf")
    remote = GGUFSource(tmp_path, "absent.gguf", ["absent.gguf"], lambda _: header, False)
    assert len(trace_model(remote, from_config=True).program.ops) == len(load_model(file).program.ops)


@pytest.mark.parametrize(
    ("name", "sizes", "up", "down"),
    [
        ("Qwen3 MoE", {"moe_intermediate_size": 256, "num_experts": 3}, "Q4_K", "Q6_K"),
        ("gpt-oss", {"num_local_experts": 2}, "MXFP4", "MXFP4"),
        ("Gemma 4, experts", {"moe_intermediate_size": 96, "num_experts": 2}, "Q4_K", "Q5_0"),
        (
            "Granite MoE, shared",
            {"intermediate_size": 64, "shared_intermediate_size": 96, "num_local_experts": 2},
            "Q4_0",
            "Q4_1",
        ),
    ],
)
def test_quantized_experts_keep_their_types(tmp_path, converted, monkeypatch, name, sizes, up, down):
    """Every expert is chosen, so that rounding cannot change which are."""

    def type_of(name):
        return "exp" in name and name.endswith(".weight") and (down if "down" in name else up)

    def rounded(name, values):
        type = type_of(name)
        return name, gguf.dequantize(
            quantize(values, type), gguf.GGMLQuantizationType[type]
        ) if type else values

    whole = converted(name, hidden_size=256, **sizes)[0]
    file = rewrite(whole, tmp_path / "model.gguf", type_of)
    plain = load_model(rewrite(whole, tmp_path / "plain.gguf", tensors=rounded))
    mapped, map_tensor = [], StoredTensor.map
    monkeypatch.setattr(StoredTensor, "map", lambda self: mapped.append(self.name) or map_tensor(self))
    model = load_model(file)
    assert set(mapped) <= {"rope_freqs.weight"}
    runner, ids = cpu_runner(model, quantization="auto"), random_ids(model, 48)
    assert formats_of(runner) - {"f16", "f32"} == {up, down}
    expected, found = (log_softmax(logits_of(each, ids)) for each in (ReferenceRunner(plain), runner))
    assert (np.exp(expected) * (expected - found)).sum(axis=1).mean() < MOST_KL


@pytest.mark.parametrize("finer", [".ffn_gate.", ".ffn_down.1."], ids=["gate and up", "among experts"])
def test_experts_that_differ_in_type_are_rounded_to_int8(tmp_path, converted, caplog, finer):
    whole = converted("Mixtral")[0]
    stacks = {each.name: each.data for each in gguf.GGUFReader(whole).tensors if "_exps" in each.name}
    file = rewrite(
        whole,
        tmp_path / "model.gguf",
        lambda name: name.count(".") == 4 and ("Q8_0" if finer in name else "Q4_0"),
        tensors=lambda *each: None if each[0] in stacks else each,
        added={name.replace("_exps", f".{n}"): one for name in stacks for n, one in enumerate(stacks[name])},
    )
    model = load_model(file)
    runner, ids = cpu_runner(model, quantization="auto"), random_ids(model, 240)
    assert formats_of(runner) - {"f16", "f32"} == {"int8", "Q4_0"}
    assert "no one compact format" in caplog.text and "no kernel" not in caplog.text
    expected, found = (log_softmax(logits_of(each, ids)) for each in (ReferenceRunner(model), runner))
    assert np.median((np.exp(expected) * (expected - found)).sum(axis=1)) < MOST_KL


@pytest.mark.parametrize(
    ("name", "metadata", "message"),
    [
        ("Granite", {"rope.scaling.finetuned": False}, "switches the rotary positions off"),
        ("Mixtral", {"expert_used_count": 7}, r"llama.expert_used_count = 7, .* exceed expert_count \(6\)"),
        ("Mixtral", {"expert_count": 5}, r"block_sparse_moe.gate.weight has shape \[6, 64\]"),
        ("Mixtral", {"expert_weights_scale": 2.5}, "expert_weights_scale = 2.5"),
        ("SmolLM3", {"attention.rope_pattern": [True]}, "true or false for each of 3 layers"),
        ("gpt-oss", {"rope.freq_base_swa": 10.0}, "all layers must rotate alike"),
        (
            "Phi-4-mini",
            {"rope.dimension_count": 8},
            "must have a tensor rope_factors_long.weight of 4 values",
        ),
        ("Phi-3", {"rope.dimension_count": 18}, "at most the size of a head, 16"),
        ("Gemma 4, experts", {"attention.head_count_kv": [2, 1, 1]}, "the same for all layers of a kind"),
        ("Gemma 4, experts", {"attention.sliding_window_pattern": [False, False, True]}, "the last layer"),
        (
            "Gemma 4, small",
            {"feed_forward_length": [128, 128, 128, 64, 64]},
            "as wide as the others, or twice",
        ),
        ("Gemma 4, small", {"attention.shared_kv_layers": 1 << 30}, r"less than block_count \(5\)"),
    ],
)
def test_what_we_would_run_wrongly_is_refused(tmp_path, converted, name, metadata, message):
    file = converted(name)[0]
    architecture = read_header(file).metadata["general.architecture"]
    changes = {f"{architecture}.{key}": value for key, value in metadata.items()}
    with pytest.raises(ModelError, match=message):
        load_model(rewrite(file, tmp_path / "model.gguf", metadata=changes))


def test_other_rotary_factors_than_gemma_4s_are_refused(tmp_path, converted):
    def halved(name, values):
        return name, values / 2 if name == "rope_freqs.weight" else values

    with pytest.raises(ModelError, match="not that of Gemma 4's proportional RoPE"):
        load_model(rewrite(converted("Gemma 4, small")[0], tmp_path / "model.gguf", tensors=halved))


def test_a_stack_of_too_many_experts_is_not_cut_to_its_end(converted, monkeypatch):
    monkeypatch.setattr(tensors, "MOST_TENSORS", 20)
    with pytest.raises(ModelError, match="too many experts: the limit is 20 tensors"):
        load_model(converted("Mixtral")[0])
