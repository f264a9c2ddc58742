"""Mixtures of experts on the CPU. tests/native checks the op in each kind of format, on other CPUs too."""

import numpy as np
import pytest
from backends.running import EVERY_HEIGHT, assert_same_bits, cpu_runner, feed, logits_of, random_ids
from safetensors.numpy import load_file, save_file
from support.random_models import MIXTRAL, save_random_llama

from fleetwing import ModelError
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import SampleRequest, Step
from fleetwing.backends.work import work_by_op
from fleetwing.models import load_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return load_model(save_random_llama(folder, **MIXTRAL, hidden_size=72, intermediate_size=88))


@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_row_has_the_same_bits_in_any_step(model, instruction_set, quantization):
    ids, table = random_ids(model, 1030), list(range(33))
    runner = cpu_runner(model, quantization=quantization, threads=3, max_step_tokens=1000)
    runner.store.allocate([len(table)])
    runner.step(Step(ids[:1000], [0, 1000], [1000], [[table]]))  # An expert's rows take several bands.
    whole = feed(runner, ids, table, start=1000)
    assert_same_bits(
        logits_of(cpu_runner(model, quantization=quantization, threads=1), ids, EVERY_HEIGHT)[1000:], whole
    )


@pytest.mark.parametrize(("quantization", "noise"), [("int8", 0.05), ("int5", 0.2), ("int4", 0.4)])
def test_experts_are_quantized_and_their_router_is_not(model, quantization, noise):
    runner, ids = cpu_runner(model, quantization=quantization), random_ids(model, 64)
    slots = runner.layout.matrices
    assert {slot.format.name for slot in slots.values() if slot.experts == 5} == {quantization}
    assert {slots[router.weights].format.name for router in model.program.unrounded} == {"f16"}
    expected = logits_of(ReferenceRunner(model), ids)
    assert np.median(np.abs(logits_of(runner, ids) - expected)) < noise * expected.std()


def test_a_step_reads_only_the_experts_that_its_rows_may_choose(model):
    runner = cpu_runner(model)

    def read(rows):
        return work_by_op(
            runner, Step([0] * rows, [0, rows], [rows], [], [*map(SampleRequest, range(rows))]), 300
        )["experts"].bytes_read

    assert model.program.reading_factor(1) == 1 < model.program.reading_factor(2) < 1.4
    assert read(1) == pytest.approx(runner.pageable_bytes * 3 / 5, abs=2)
    assert read(40) == runner.pageable_bytes


def test_experts_that_have_no_file_must_fit_the_budget(model, tmp_path, monkeypatch):
    (tmp_path / "cache").write_text("not a folder")
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path / "cache"))
    assert cpu_runner(model).pageable_bytes == 0


def test_a_damaged_expert_is_named(tmp_path):
    file = save_random_llama(tmp_path, **MIXTRAL) / "model.safetensors"
    tensors = load_file(file)
    tensors["model.layers.1.mlp.experts.3.w2.weight"][5, 5] = np.inf
    save_file(tensors, file)
    with pytest.raises(ModelError, match=r"layers\.1\.mlp\.experts\.3\.w2\.weight holds NaN"):
        cpu_runner(load_model(tmp_path))
