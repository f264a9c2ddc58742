"""Contexts of several spans against the reference. tests/backends shows that all ways to run them agree."""

import numpy as np
import pytest
from backends.running import feed, fill, logits_of, random_ids, scattered_table
from safetensors.numpy import load_file, save_file
from support.random_models import save_random_llama

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.models import load_model


@pytest.mark.parametrize(("window", "sink_tokens"), [(None, 0), (400, 270)])
def test_long_contexts_match_the_reference(gpu, tmp_path, window, sink_tokens):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = load_model(save_random_llama(tmp_path, dtype=np.float32, **sizes), [window], sink_tokens)
    ids, table, results = random_ids(model, 530), scattered_table(530), []
    for runner in gpu.open(model), ReferenceRunner(model):
        runner.store.allocate([len(table)])
        fill(runner, ids[:527], table)
        results.append(feed(runner, ids, table, start=527))
    np.testing.assert_allclose(*results, atol=0.005)


@pytest.mark.parametrize("kv_dtype", ["fp16", "int8", "int4", "fp8"])
def test_queries_keys_and_values_beyond_fp16_saturate(gpu, tmp_path, kv_dtype):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    file = save_random_llama(tmp_path, dtype=np.float32, **sizes) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.0.input_layernorm.weight"] *= 100  # The weights themselves must fit fp16.
    for projection in "qkv":
        tensors[f"model.layers.0.self_attn.{projection}_proj.weight"] *= 1e4
    save_file(tensors, file)
    model = load_model(tmp_path)
    assert np.isfinite(logits_of(gpu.open(model, kv_dtype=kv_dtype), random_ids(model, 4))).all()
