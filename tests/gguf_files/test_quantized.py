"""Files that llama.cpp's quantizers made stay their own size, and add little to their own error."""

import re

import gguf
import numpy as np
import pytest
import transformers
from backends.gguf_types import TYPES
from backends.running import cpu_runner, log_softmax, logits_of, random_ids
from gguf_files.making import rewrite
from gguf_files.test_families import save_text_model
from models.oracle import load_oracle, oracle_logprobs

from fleetwing.backends.cpu import weights
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.models import load_model

MOST_KL = 0.003


def mean_kl(file, runner, count=64):
    """From `transformers`, on the weights as its own reader of GGUF dequantizes them."""
    ids = random_ids(load_model(file), count)
    oracle = load_oracle(file.parent, transformers.AutoModelForCausalLM, gguf_file=file.name)
    expected = oracle_logprobs(oracle, ids)
    return (np.exp(expected) * (expected - log_softmax(logits_of(runner, ids)))).sum(axis=1).mean()


@pytest.fixture(scope="module")
def int8_kl(tiny):
    """What int8 costs this random model in 16 bits. It loses several times as much as a trained one does."""
    return mean_kl(tiny.f16, cpu_runner(load_model(tiny.f16), quantization="int8"))


def formats_of(runner):
    return {slot.format.name for slot in runner.layout.matrices.values()}


@pytest.mark.parametrize("name", TYPES)
def test_a_type_with_a_kernel(tmp_path, tiny, caplog, monkeypatch, name):
    monkeypatch.setattr(weights, "_CHUNK_WEIGHTS", 3 * 8 * 256)  # Chunks then end inside heads.
    file = rewrite(tiny.f16, tmp_path / "model.gguf", lambda _: name)
    runner = cpu_runner(load_model(file), quantization="auto")
    assert formats_of(runner) == {name} and runner.settings["stored_as"] == "gguf"
    assert runner.weight_bytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    assert mean_kl(file, runner) < MOST_KL and "int8" not in caplog.text


def test_a_stack_keeps_each_parts_type(tmp_path, tiny, caplog, int8_kl):
    types = {"attn_q": "IQ3_S", "attn_k": "Q5_K", "attn_v": None}
    file = rewrite(tiny.f16, tmp_path / "model.gguf", lambda name: types.get(name.split(".")[-2], "Q4_0"))
    runner = cpu_runner(load_model(file))
    assert formats_of(runner) == {"int8", "Q5_K", "f16", "Q4_0"}
    assert mean_kl(file, runner) < 2 * int8_kl and "2 tensors of type IQ3_S" in caplog.text


def test_a_gate_and_an_up_of_two_types_keep_both(tmp_path, tiny, caplog):
    file = rewrite(tiny.f16, tmp_path / "model.gguf", lambda name: "Q5_K" if "gate" in name else "Q4_K")
    runner = cpu_runner(load_model(file), quantization="auto")
    assert runner.weight_bytes == sum(tensor.n_bytes for tensor in gguf.GGUFReader(file).tensors)
    assert mean_kl(file, runner) < MOST_KL and "int8" not in caplog.text


def test_a_row_that_ends_inside_a_group(tmp_path, convert):
    save_text_model(tmp_path, "Llama, tied, with biases", hidden_size=96, intermediate_size=160)
    file = rewrite(convert(tmp_path, tmp_path / "f16.gguf"), tmp_path / "model.gguf", lambda _: "Q5_1")
    model = load_model(file)
    ids = random_ids(model, 40)
    expected, found = (log_softmax(logits_of(each(model), ids)) for each in (ReferenceRunner, cpu_runner))
    assert (np.exp(expected) * (expected - found)).sum(axis=1).mean() < MOST_KL


@pytest.mark.parametrize(
    ("types", "logged"),
    [
        (
            lambda _: "IQ3_XXS",
            r"16 tensors of type IQ3_XXS .* take 1\.3 MiB of memory, and 0\.5 MiB in the file",
        ),
        (lambda name: "TQ2_0" if "ffn" in name else "Q8_0", "6 tensors of type TQ2_0"),
    ],
    ids=["codebooks", "ternary"],
)
def test_what_has_no_kernel_goes_through_int8_and_is_logged(tmp_path, tiny, caplog, int8_kl, types, logged):
    file = rewrite(tiny.f16, tmp_path / "model.gguf", types)
    runner = cpu_runner(load_model(file))
    assert "int8" in formats_of(runner) and re.search(logged, caplog.text)
    assert mean_kl(file, runner) < 2 * int8_kl


def test_an_explicit_format_rounds_again(tiny, caplog, int8_kl):
    runner = cpu_runner(load_model(tiny.quantized), quantization="int8")
    assert formats_of(runner) == {"int8"} and "no kernel" not in caplog.text
    assert mean_kl(tiny.quantized, runner) < 2 * int8_kl


def test_a_gpu_loads_it_in_8_bits(tiny, gpu, caplog):
    runner = gpu.open(load_model(tiny.quantized))
    assert "16 tensors of type Q4_K or Q6_K" in caplog.text
    assert mean_kl(tiny.quantized, runner, gpu.sized(64, 8)) < MOST_KL
