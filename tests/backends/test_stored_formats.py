"""A quantized checkpoint stays small on the CPU, keeps its values, and works with every feature."""

from dataclasses import replace

import numpy as np
import pytest
from backends.probe import STORED, probe_ids
from backends.running import EVERY_HEIGHT, assert_same_bits, cpu_runner, logits_of, step_for
from support.quantized_models import (
    awq,
    fp8_blocks,
    fp8_channels,
    gptq,
    int8_channels,
    mixed,
    nvfp4,
    packed,
    save_quantized,
    smoothed,
)
from support.random_models import save_random_llama

from fleetwing.backends.cpu import loading, weights
from fleetwing.backends.reference import ReferenceRunner, sample
from fleetwing.backends.step import SampleRequest, Step
from fleetwing.models import load_model

IDS = probe_ids(40)
LAYERS = ("_proj", "lm_head")


@pytest.fixture
def quantized(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 304, "num_hidden_layers": 1}
    source = save_random_llama(tmp_path / "source", tie_word_embeddings=False, **sizes)

    def load(tool, layers=LAYERS):
        save_quantized(source, tmp_path / "model", tool, layers)
        return load_model(tmp_path / "model")

    return load


def formats_of(runner):
    return {slot.format.name for slot in runner.layout.matrices.values()}


def assert_near_reference(runner, model, tolerance=0.02):
    np.testing.assert_allclose(logits_of(runner, IDS), logits_of(ReferenceRunner(model), IDS), atol=tolerance)


def test_any_chunks_and_threads(probe, instruction_set):
    expected = logits_of(cpu_runner(probe(STORED), threads=1), probe_ids(130))
    assert_same_bits(logits_of(cpu_runner(probe(STORED), threads=3), probe_ids(130), EVERY_HEIGHT), expected)


@pytest.mark.parametrize(
    ("tool", "format", "bits"),
    [
        (awq(), "uint4", 4.5),
        (gptq(-1), "uint4", 4.5),
        (gptq(64, desc_act=True), "uint4", 4.5),
        (gptq(32, sym=False, desc_act=True), "uint4_32", 5),
        (packed(), "uint4", 4.5),
        (packed(scale_type=np.float32), "uint4", 4.5),
        (fp8_blocks(), "e4m3", 8.5),
        (fp8_blocks((32, 32)), "e4m3_32", 9),
        (smoothed(int8_channels()), "sint8", 8.5),
        (smoothed(nvfp4()), "nvfp4", 4.5 + 32 / 128),
    ],
)
def test_auto_keeps_the_stored_levels(quantized, monkeypatch, caplog, tool, format, bits):
    monkeypatch.setattr(weights, "_CHUNK_WEIGHTS", 3 * 32 * 128)  # Chunks then end inside tensors.
    model = quantized(tool)
    runner = cpu_runner(model, quantization="auto")
    assert runner.settings["quantization"] == "none"
    assert runner.settings["stored_as"] == tool.settings["quant_method"]
    assert formats_of(runner) == {"f16", format}
    assert runner.layout.matrices[("lm_head.weight",)].nbytes * 8 == bits * 320 * 128
    assert "32 bits" not in caplog.text
    assert_near_reference(runner, model)


@pytest.mark.parametrize(
    ("tool", "layers"),
    [(awq(16), LAYERS), (fp8_blocks((32, 16)), LAYERS), (packed(), ("embed_tokens",))],
    ids=["small groups", "small blocks", "table"],
)
def test_what_no_compact_format_holds_is_exact_and_logged(quantized, caplog, tool, layers):
    model = quantized(tool, layers)
    runner = cpu_runner(model)
    assert "f32" in formats_of(runner) and "take 32 bits a weight" in caplog.text
    assert_near_reference(runner, model)


@pytest.mark.parametrize(
    ("tool", "layers", "formats"),
    [
        (awq(), ("k_proj",), {"uint4"}),
        (awq(), ("up_proj",), {"uint4"}),
        (mixed(lambda layer: fp8_channels() if "q_proj" in layer else packed(64)), LAYERS, {"uint4", "e4m3"}),
        (
            mixed(lambda layer: packed(64, actorder="group" if "up_proj" in layer else None)),
            LAYERS,
            {"uint4"},
        ),
        (smoothed(awq(), key=str), LAYERS, {"uint4"}),
    ],
    ids=["one of three", "half of a gated pair", "kinds", "orders", "input scales"],
)
def test_layers_that_cannot_be_stacked_are_each_kept_as_stored(quantized, tool, layers, formats):
    model = quantized(tool, layers)
    runner = cpu_runner(model)
    assert formats_of(runner) == {"f16", *formats}
    assert_near_reference(runner, model)


@pytest.mark.parametrize("tool", [nvfp4(), int8_channels()], ids=["nvfp4", "int8"])
def test_the_highest_band_of_rows_has_the_bits_of_small_steps(quantized, tool):
    """Two digits for each of its rows are more than the product takes at once."""
    runner, ids = cpu_runner(quantized(tool), max_step_tokens=520, threads=1), probe_ids(520)
    runner.store.allocate([17])
    samples = [SampleRequest(row) for row in range(0, 520, 19)]
    at_once = runner.logits(Step(ids, [0, 520], [520], [[list(range(17))]], samples))
    assert_same_bits(at_once, logits_of(cpu_runner(runner.layout.model), ids)[::19])


def test_an_explicit_format_rounds_again(quantized):
    model = quantized(fp8_blocks())
    runner = cpu_runner(model, quantization="int8")
    assert formats_of(runner) == {"int8"}
    assert_near_reference(runner, model, tolerance=0.5)


@pytest.mark.parametrize(
    "tool", [awq(), gptq(32, sym=False, desc_act=True), fp8_channels(), smoothed(nvfp4()), int8_channels()]
)
def test_a_reduced_head_has_the_same_logits(quantized, tool):
    model, vocab_map = quantized(tool), tuple(range(3, 300, 7))
    runner = cpu_runner(model, vocab_map=vocab_map)
    expected = sample(logits_of(runner, IDS[:1])[0, vocab_map], SampleRequest(0, logprobs=len(vocab_map)))
    step = replace(step_for(runner, IDS[:1], 1, [0]), samples=[SampleRequest(0, logprobs=len(vocab_map))])
    [sampled] = runner.step(step).result()
    assert dict(sampled.top) == pytest.approx({vocab_map[row]: p for row, p in expected.top}, abs=1e-5)


def test_the_second_start_reads_the_cache(quantized, monkeypatch):
    model = quantized(gptq(64, desc_act=True))
    expected = logits_of(cpu_runner(model), IDS)
    monkeypatch.delattr(loading, "pack_weights")
    assert_same_bits(logits_of(cpu_runner(load_model(model.source.path)), IDS), expected)
