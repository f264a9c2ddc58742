"""Products with levels: a checkpoint's own, and those made at load."""

import ml_dtypes
import numpy as np
import pytest
from backends.running import (
    assert_same_bits,
    cpu_runner,
    feed,
    log_softmax,
    logits_of,
    random_ids,
    scattered_table,
)
from cuda.formats import TOOLS, read_as_the_cpu_rounds
from support.quantized_models import save_quantized
from support.random_models import save_random_llama

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import SampleRequest, Step
from fleetwing.models import load_model

IDS = list(range(17))


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """The last product has four parts at 64 columns a group, and the others one."""
    sizes = {"num_hidden_layers": 1, "intermediate_size": 256, "num_attention_heads": 2, "vocab_size": 64}
    return save_random_llama(tmp_path_factory.mktemp("plain"), **sizes)


def formats(runner):
    return sorted(matrix.format for matrix in runner.resources.weights.matrices.values())


@pytest.mark.parametrize("tool", TOOLS)
def test_a_quantized_checkpoint_is_held_as_it_is_stored(gpu, plain, tmp_path, tool):
    save_quantized(plain, tmp_path, TOOLS[tool][0])
    model = load_model(tmp_path)
    runner = gpu.open(model, quantization="auto")
    assert formats(runner) == sorted(["float", *[TOOLS[tool][1]] * 4])
    logits = logits_of(runner, IDS)
    np.testing.assert_allclose(logits, logits_of(ReferenceRunner(model), IDS), atol=0.02)
    assert_same_bits(logits_of(runner, IDS[:2]), logits[:2])


def test_a_key_bias_is_held_only_with_its_matrix(gpu, tmp_path):
    model = load_model(save_random_llama(tmp_path, num_hidden_layers=1, attention_bias=True))
    names = [name for stack in gpu.open(model).resources.weights.vectors for name in stack]
    assert names.count("model.layers.0.self_attn.k_proj.bias") == 1


@pytest.mark.parametrize(("quantization", "body"), [("int8", "rotated8"), ("int4", "rotated4")])
def test_levels_made_at_load_are_the_cpus_and_multiplied_exactly(gpu, plain, quantization, body):
    model = load_model(plain)
    runner = gpu.open(model, quantization=quantization)
    assert runner.settings["instruction_set"] == cpu_runner(model).settings["instruction_set"]
    assert formats(runner) == sorted(["rotated8", *[body] * 4])
    read_as_the_cpu_rounds(model, runner)
    np.testing.assert_allclose(
        logits_of(runner, IDS[:3]), logits_of(ReferenceRunner(model), IDS[:3]), atol=0.02
    )


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_levels_made_at_load_lose_no_more_than_on_the_cpu(gpu, plain, quantization):
    model = load_model(plain)
    exact = log_softmax(logits_of(ReferenceRunner(model), IDS))
    runners = (open(model, quantization=quantization) for open in (gpu.open, cpu_runner))
    ours, cpus = (np.sum(np.exp(exact) * (exact - log_softmax(logits_of(each, IDS)))) for each in runners)
    assert 0 < ours < 1.2 * cpus


@pytest.mark.parametrize("kv_type", ["int8", "int4"])
def test_a_quantized_cache_is_as_close_as_the_cpus(gpu, plain, kv_type):
    model = load_model(plain)
    expected = logits_of(ReferenceRunner(model), IDS)
    ours, cpus = (logits_of(open(model, kv_dtype=kv_type), IDS) for open in (gpu.open, cpu_runner))
    assert 0.5 < np.linalg.norm(ours - expected) / np.linalg.norm(cpus - expected) < 1.5


@pytest.mark.interpreted({"quantization": "int8", "kv_type": "int4"})
@pytest.mark.parametrize("kv_type", ["fp16", "int4"])
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_prefill_and_decoding_agree_at_real_widths(gpu, tmp_path, quantization, kv_type):
    """Only such matrices get a large GPU's widest tiles, and with them its other instructions."""
    gpu.properties["major"] = 9
    width, head, tokens = gpu.sized((2048, 128, 512), (32, 16, 20))
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": width // head}
    model = load_model(save_random_llama(tmp_path, dtype=ml_dtypes.bfloat16, num_hidden_layers=1, **sizes))
    runner = gpu.open(model, quantization=quantization, kv_dtype=kv_type)
    ids, table = random_ids(model, tokens), scattered_table(tokens)
    runner.store.allocate([len(table)])
    samples = [SampleRequest(row) for row in range(tokens - gpu.sized(32, 1), tokens)]
    at_once = runner.logits(Step(ids, [0, tokens], [tokens], [[table]], samples))
    assert_same_bits(feed(runner, ids, table, [1], start=samples[0].row), at_once)
