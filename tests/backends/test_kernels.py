"""Each instruction set computes what it should, in each weight format and KV type."""

from collections import defaultdict

import numpy as np
import pytest
from backends.audit import Recording, audit
from backends.layouts import LEVELS, RUNS, read_slot
from backends.probe import FORMATS, KV_TYPES, STORED, long_rows_model, probe_ids, probe_model
from backends.running import EVERY_HEIGHT, chunks, cpu_runner, logits_of, scattered_table, step_for
from safetensors.numpy import load_file, save_file
from support.random_models import save_random_llama

from fleetwing import ConfigError, ModelError
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.ir.ops import Attention, Heads
from fleetwing.models import load_model


def record(model, ids, quantization="none", kv_dtype="fp16"):
    lowered = []

    def lower(*arguments, **options):
        lowered.append(LoweredProgram(*arguments, **options, keep_values=True))
        return lowered[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fleetwing.backends.cpu.runner.LoweredProgram", lower)
        runner = cpu_runner(model, quantization=quantization, kv_dtype=kv_dtype, max_step_tokens=32)
    table, groups = scattered_table(len(ids)), range(len(runner.store.groups))
    runner.store.allocate([len(table) for _ in groups])
    rows, logprobs = defaultdict(list), []
    for chunk, context in chunks(ids, EVERY_HEIGHT):
        sampled = runner.step(step_for(runner, chunk, context, table)).result()
        logprobs += [each.logprob for each in sampled]
        for value, array in lowered[0].arrays.items():
            rows[value].append(array[: len(chunk)].copy())

    matrices = {names: read_slot(slot, lowered[0]._weights) for names, slot in runner.layout.matrices.items()}
    values = {value: np.concatenate(parts) for value, parts in rows.items()}
    blocks = [runner.store.export_blocks(group, table) for group in groups]
    instruction_set = runner.settings["instruction_set"]
    return Recording(instruction_set, ids, kv_dtype, values, matrices, blocks, np.array(logprobs))


@pytest.mark.parametrize("kv_type", KV_TYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_every_op_is_exact_but_for_its_rounding(probe, instruction_set, format, kv_type):
    run = record(probe(format), probe_ids(280), FORMATS[format][1], kv_type)
    assert format in {matrix.format for matrix in run.matrices.values()}
    audit(probe(format), run)


@pytest.mark.parametrize("format", LEVELS)
def test_long_rows_are_exact_too(tmp_path, instruction_set, format):
    model = long_rows_model(tmp_path)
    audit(model, record(model, probe_ids(140), format, "int16"))


def test_int16_sums_do_not_overflow_when_every_term_is_at_its_highest(tmp_path, instruction_set):
    """The same token throughout has the same values, and without rotary positions the same weight."""
    model = probe_model(tmp_path, heads=[Heads(2, 1, 256)], windows=[None], sink_tokens=0)
    [op] = (op for op in model.program.body if isinstance(op, Attention))
    object.__setattr__(op, "frequencies", (0.0,) * 128)
    audit(model, record(model, [0] * 260, kv_dtype="int16"))


def test_stored_levels_are_kept_and_multiplied_exactly(probe, instruction_set):
    run = record(probe(STORED), probe_ids(150))
    assert {matrix.format for matrix in run.matrices.values()} == {"f32", *RUNS, "e4m3", "e4m3_32"}
    audit(probe(STORED), run)


@pytest.mark.parametrize(
    ("windows", "sink_tokens", "kv_type"),
    [
        ([None, 1], 0, "fp16"),
        ([None, 1], 0, "int16"),
        ([32, 256], 0, "int8"),
        ([33, 520], 32, "int4"),
        ([300, 600], 290, "fp16"),
        ([300, 600], 290, "int16"),
    ],
)
def test_long_contexts_windows_and_sinks(tmp_path, instruction_set, windows, sink_tokens, kv_type):
    model = probe_model(tmp_path, "f32", [Heads(2, 1, 24), Heads(1, 1, 256)], windows, sink_tokens)
    audit(model, record(model, probe_ids(800), kv_dtype=kv_type))


@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_keys_and_values_beyond_fp16_saturate(tmp_path, instruction_set, kv_type):
    tensors = load_file(save_random_llama(tmp_path, dtype=np.float32) / "model.safetensors")
    for projection in "kv":
        tensors[f"model.layers.0.self_attn.{projection}_proj.weight"] *= 1e8
    save_file(tensors, tmp_path / "model.safetensors")
    assert np.isfinite(logits_of(cpu_runner(load_model(tmp_path), kv_dtype=kv_type), probe_ids(40))).all()


def test_the_chosen_instruction_set_is_the_one_used(probe, instruction_set):
    assert cpu_runner(probe()).settings["instruction_set"] == instruction_set


def test_an_instruction_set_that_the_cpu_lacks_is_refused(probe, monkeypatch):
    monkeypatch.setenv("FLEETWING_ISA", "altivec")
    with pytest.raises(ConfigError, match=r"'altivec'.*portable"):
        cpu_runner(probe())


def test_heads_too_large_for_the_kernels_are_refused(tmp_path):
    with pytest.raises(ModelError, match="head_dim is 514"):
        cpu_runner(load_model(save_random_llama(tmp_path, head_dim=514)))
