"""Weight files are read strictly, and each fault is named."""

import json

import ml_dtypes
import numpy as np
import pytest
from backends.running import assert_same_bits, cpu_runner, logits_of
from safetensors.numpy import load_file, save_file
from support.random_models import save_random_llama

from fleetwing import ModelError
from fleetwing.models import load_model
from fleetwing.sources.huggingface import HuggingFaceSource

UP = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def folder(tmp_path):
    return save_random_llama(tmp_path / "model")


@pytest.fixture
def sharded(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensors[name] for name in tensors if places[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": places}))
    return folder


def rewrite(folder, changes):
    """None removes a tensor."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: t for name, t in tensors.items() if t is not None}, folder / "model.safetensors")
    return folder


def answer(folder, **options):
    return logits_of(cpu_runner(load_model(folder), **options), [5, 6, 7])


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({UP: None}, f"{UP} is missing"),
        ({UP: np.zeros((64, 128), np.float16)}, rf"{UP} has shape \[64, 128\].*\[128, 64\]"),
        ({UP: np.zeros(128 * 64, np.float16)}, rf"{UP} has shape \[8192\]"),
        ({UP: np.zeros((128, 64), np.int8)}, f"{UP} has type I8"),
        ({"model.layers.0.self_attn.q_norm.weight": np.ones(16, np.float16)}, "q_norm.weight, which config"),
        ({"model.layers.0.self_attn.q_proj.bias": np.ones(64, np.float16)}, "q_proj.bias, which config"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(folder, changes, named):
    with pytest.raises(ModelError, match=named):
        load_model(rewrite(folder, changes))


@pytest.mark.parametrize("quantization", ["none", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_not_finite_is_named(folder, value, quantization):
    weights = np.zeros((128, 64), np.float16)
    weights[-1, -1] = value
    with pytest.raises(ModelError, match=f"{UP} holds NaN or infinity"):
        answer(rewrite(folder, {UP: weights}), quantization=quantization)


def test_a_second_copy_of_a_tied_head_and_a_rotary_table_are_harmless(folder):
    expected = answer(folder)
    spare = {
        "lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"],
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.ones(8, np.float32),
    }
    assert_same_bits(answer(rewrite(folder, spare)), expected)


def test_tensors_of_mixed_types_lose_nothing(folder):
    weights = np.random.default_rng(0).normal(0, 0.1, (128, 64)).astype(ml_dtypes.bfloat16)
    mixed = answer(rewrite(folder, {UP: weights}))
    widened = {name: t.astype(np.float32) for name, t in load_file(folder / "model.safetensors").items()}
    assert_same_bits(mixed, answer(rewrite(folder, widened)))


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_named(folder, length):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:length])
    with pytest.raises(ModelError, match=r"model\.safetensors is truncated or damaged"):
        load_model(folder)


def test_a_folder_with_only_pickled_weights_is_refused(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ModelError, match=r"neither model\.safetensors nor"):
        HuggingFaceSource(folder).checkpoint()


def test_shards_read_like_one_file(sharded, tmp_path):
    assert_same_bits(answer(sharded), answer(save_random_llama(tmp_path / "whole")))


def test_a_missing_shard_is_named(sharded):
    (sharded / "part-1.safetensors").unlink()
    with pytest.raises(ModelError, match=r"part-1\.safetensors is missing"):
        load_model(sharded)


def test_a_tensor_in_two_shards_is_named(sharded):
    (sharded / "part-1.safetensors").write_bytes((sharded / "part-0.safetensors").read_bytes())
    with pytest.raises(ModelError, match=r"in both .*part-0.*part-1"):
        load_model(sharded)


@pytest.mark.parametrize(
    ("index", "named"),
    [
        ({}, "no weight_map"),
        ({"weight_map": {UP: "../model/part-0.safetensors"}}, "not a file in its folder"),
        ({"weight_map": {UP: 7}}, "names 7"),
    ],
)
def test_a_faulty_index_is_named(sharded, index, named):
    (sharded / INDEX).write_text(json.dumps(index))
    with pytest.raises(ModelError, match=named):
        load_model(sharded)
