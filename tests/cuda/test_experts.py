"""Experts in each weight format, in padded steps and graphs, and what they read and take."""

from dataclasses import replace

import numpy as np
import pytest
from backends.gguf_types import dequantized
from backends.running import assert_same_bits, feed, logits_of, step_for
from cuda.formats import TOOLS, read_as_the_cpu_rounds
from support.quantized_models import save_quantized
from support.random_models import MIXTRAL, save_random_llama

from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import BODY, NOT_FINITE, SampleRequest, Step
from fleetwing.backends.work import work_by_op
from fleetwing.errors import ModelError
from fleetwing.ir.ops import Experts
from fleetwing.models import load_model

IDS = [3, 1, 4]
COUNT, CHOSEN, INNER = 7, 2, 128


def save(folder, layers=1):
    sizes = {
        "num_hidden_layers": layers,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "vocab_size": 64,
    }
    sizes |= {"tie_word_embeddings": False}
    sizes |= {"num_local_experts": COUNT, "num_experts_per_tok": CHOSEN, "intermediate_size": INNER}
    return save_random_llama(folder, **MIXTRAL | sizes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save(tmp_path_factory.mktemp("experts"))


def matrices_of(runner):
    """The router's, the experts' gates and ups, and their downs."""
    router, op = runner.program.unrounded[0], runner.program.ops_of(Experts)[0]
    return [runner.resources.weights.matrices[names] for names in (router.weights, op.ups, op.downs)]


def assert_runs_in(format, runner, model):
    assert [matrix.format for matrix in matrices_of(runner)] == ["float", format, format]
    np.testing.assert_allclose(logits_of(runner, IDS), logits_of(ReferenceRunner(model), IDS), atol=0.02)


def store_as(model, type, random_run):
    """Replaces the experts with random rows of one of GGUF's types, which holds runs of 32 weights."""
    checkpoint, [op] = model.checkpoint, model.program.ops_of(Experts)
    for name in op.ups + op.downs:
        height, width = checkpoint.tensors[name].shape
        rows = random_run(height * width // 32).reshape(height, -1)
        checkpoint.derive(name, (height, width), [name], dequantized(rows, type).__getitem__, type)
        checkpoint.tensors[name] = checkpoint.tensors[name]._replace(read_encoded=rows.__getitem__)
    return model


def mxfp4(model, exponents=(121, 124)):
    rng = np.random.default_rng(0)
    low, high = ([exponent, *[code] * 16] for exponent, code in zip(exponents, (0, 256), strict=True))
    return store_as(model, "MXFP4", lambda count: rng.integers(low, high, (count, 17)).astype(np.uint8))


@pytest.mark.parametrize("tool", TOOLS)
def test_quantized_experts_are_held_as_they_are_stored(gpu, folder, tmp_path, tool):
    """GPTQ reorders each expert's columns in its own way."""
    save_quantized(folder, tmp_path, TOOLS[tool][0], layers=("w1", "w2", "w3"))
    model = load_model(tmp_path)
    assert_runs_in(TOOLS[tool][1], gpu.open(model, quantization="auto"), model)


@pytest.mark.parametrize(("quantization", "format"), [("int8", "rotated8"), ("int4", "rotated4")])
def test_levels_made_at_load_spare_the_router(gpu, folder, quantization, format):
    model = load_model(folder)
    runner = gpu.open(model, quantization=quantization)
    read_as_the_cpu_rounds(model, runner)
    assert_runs_in(format, runner, model)


def test_mxfp4_is_held_as_it_is_stored_and_other_gguf_types_in_8_bits(gpu, folder):
    model, rng = mxfp4(load_model(folder)), np.random.default_rng(0)
    assert_runs_in("e2m1", gpu.open(model), model)
    assert matrices_of(gpu.open(model, quantization="int8"))[1].format == "e2m1"

    def q8_0(count):
        levels = rng.integers(-127, 128, (count, 31), np.int8).view(np.uint8)
        return np.hstack(
            [
                np.full((count, 1), 0.002, np.float16).view(np.uint8),
                levels,
                np.full((count, 1), 127, np.uint8),
            ]
        )

    assert_runs_in("int8", gpu.open(store_as(model, "Q8_0", q8_0)), model)


def test_an_mxfp4_scale_that_is_out_of_range_is_refused(gpu, folder):
    with pytest.raises(ModelError, match=r"experts\.0\.w1\.weight has a scale that is out of range"):
        gpu.open(mxfp4(load_model(folder), exponents=(255, 256)))


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_many_rows_get_the_bits_of_a_few(gpu, folder, quantization, monkeypatch):
    """They take higher tiles, and several rounds to sort."""
    gpu.properties["major"] = 9
    monkeypatch.setattr("fleetwing.backends.cuda.experts.TILE_SIZE", 64)
    runner, ids, table = gpu.open(load_model(folder), quantization=quantization), list(range(60)), [1, 0]
    runner.store.allocate([2])
    many = feed(runner, ids, table, [60])
    assert_same_bits(feed(runner, ids, table, start=57), many[57:])


def test_a_replayed_graph_routes_anew_and_reads_only_the_chosen_experts(stand_in, tmp_path, monkeypatch):
    model = load_model(save(tmp_path, layers=2))
    op = model.program.ops_of(Experts)[0]
    model = replace(model, program=replace(model.program, taps=(op.scores,)))
    runner, read = stand_in.open(model), set()
    runner.store.allocate([1])
    ups = matrices_of(runner)[1].weights

    def note(pointers, mask):
        offsets = pointers.data[mask.data.astype(bool)].astype(np.int64) - ups.data_ptr()
        read.update(offsets[(offsets >= 0) & (offsets < ups.nbytes)] * COUNT // ups.nbytes)

    logits = [runner.logits(step_for(runner, ids, len(ids), [0])) for ids in ([7, 7, 7, 9], [2, 6, 5, 3])]
    monkeypatch.setattr("support.interpreter._check", note)
    assert_same_bits(runner.logits(step_for(runner, [7, 7, 7], 3, [0])), logits[0][:3])
    chosen = set(np.argsort(-runner.taps(4))[:3, :CHOSEN].ravel())
    # The row that pads the step has scores too, and must not act on them.
    assert read == chosen != set(np.argsort(-runner.taps(4))[:, :CHOSEN].ravel())
    assert runner.device.cuda.replays == 2


def test_scores_that_are_not_numbers_fail_only_their_own_row(gpu, folder):
    runner = gpu.open(load_model(folder))
    runner.store.allocate([2])
    step = Step([1, 2], [0, 1, 2], [1, 1], [[[0], [1]]], [SampleRequest(row, logprobs=0) for row in (0, 1)])
    expected = runner.step(step).result()[1]
    runner.resources.weights.matrices["model.embed_tokens.weight",].weights[1] = np.nan
    spoiled, other = runner.step(step).result()
    assert spoiled.token == NOT_FINITE and other == expected


def test_memory_and_work_are_counted(stand_in, folder):
    from support.interpreter import MEMORY

    before = MEMORY.in_use()
    runner = stand_in.open(load_model(folder), max_step_tokens=1024)
    ring = runner._passes[BODY]._ring.words.nbytes
    assert runner.weight_bytes + runner.scratch_bytes == pytest.approx(
        MEMORY.in_use() - before - ring, abs=4096
    )
    one, many = (work_by_op(runner, step_for(runner, [1] * n, n, [0, 1]), 64)["experts"] for n in (1, 64))
    expert = 3 * INNER * 64
    assert (one.bytes_read, many.bytes_read) == (2 * CHOSEN * expert, 2 * COUNT * expert)
    assert one.multiply_adds == {"f16": CHOSEN * expert}
