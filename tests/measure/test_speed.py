"""What is counted and which steps are timed. Nothing here depends on how long they take."""

from contextlib import closing

import numpy as np
import pytest
from backends.running import cpu_runner
from models import qwen_hybrids
from models.checkpoints import save_t5
from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams
from fleetwing.backends.cpu.profiling import CPUCeilings
from fleetwing.backends.step import OverlayRows, SampleRequest, Step
from fleetwing.backends.work import Work, work_by_op
from fleetwing.ir.recurrent_ops import DeltaNet
from fleetwing.measure.speed import Probe, benchmark
from fleetwing.models import load_model


@pytest.fixture
def runner(tmp_path):
    model = load_model(
        save_random_llama(tmp_path, vocab_size=320, num_attention_heads=2, num_key_value_heads=1)
    )
    with closing(cpu_runner(model, kv_dtype="fp16")) as runner:
        yield runner


def test_work_is_counted_from_the_shape_of_a_step(runner):
    # Two layers of width 64, with 2 heads of 32 over 1 KV head. One sequence adds 3 tokens, and one adds 1.
    work = work_by_op(
        runner, Step([5] * 4, [0, 3, 4], [10, 40], [], [SampleRequest(2), SampleRequest(3)]), 320
    )
    assert work["attention"] == Work(2 * 50 * (2 * 32 * 2), {"f32": 2 * (8 + 9 + 10 + 40) * 2 * 64})
    assert work["q+k+v"] == Work(2 * 128 * 64 * 2, {"f16": 2 * 4 * 128 * 64})
    # Past the last attention, only the rows that are drawn from go on.
    assert work["gate+up"].multiply_adds == {"f16": (4 + 2) * 256 * 64}
    assert work["head"] == Work(320 * 64 * 2, {"f16": 2 * 320 * 64})
    assert work_by_op(runner, Step([5], [0, 1], [1], []), 320)["head"] == Work()
    reduced = work_by_op(runner, Step([5], [0, 1], [1], [], [SampleRequest(0)]), head_rows=32)
    assert reduced["head"] == Work(32 * 64 * 2, {"f16": 32 * 64})


def test_an_encoder_is_counted_once_with_the_step_that_begins_its_input(tmp_path):
    save_t5(tmp_path, d_kv=32, num_heads=2)
    with closing(cpu_runner(load_model(tmp_path))) as t5:
        # Two layers of width 64. The first 6 rows of one source, then the last 2 of another, and its start.
        overlay = OverlayRows(np.arange(8), np.zeros((8, 64), np.float32))
        step = Step(
            [5] * 9, [0, 6, 9], [6, 21], [], [SampleRequest(8)], overlay=overlay, source_lengths=[10, 20]
        )
        work = {op: each.multiply_adds.total() for op, each in work_by_op(t5, step, 256).items()}
    assert work["encoder attention"] == 2 * 10 * 10 * 2 * 64
    assert work["encoder q+k+v"] == 2 * 10 * 192 * 64
    assert work["source k+v"] == 2 * 8 * 128 * 64
    assert work["attention"] == 2 * (1 + 20) * 2 * 64


def test_the_ceiling_is_the_slower_of_memory_and_arithmetic(runner):
    ceilings = CPUCeilings(runner)
    ceilings.bytes_per_second, ceilings.multiply_adds_per_second = 10, {"f16": 100, "f32": 50}
    assert ceilings.least_seconds(Work(50, {"f16": 100, "f32": 100})) == 5
    assert ceilings.least_seconds(Work(20, {"f16": 100, "f32": 100})) == 3


@pytest.fixture
def hybrid_folder(tmp_path):
    qwen_hybrids.save_for_chat(tmp_path)
    return tmp_path


def test_a_model_with_recurrent_layers_is_measured_in_every_workload(hybrid_folder, monkeypatch):
    monkeypatch.setattr("fleetwing.backends.cpu.profiling._STREAM_BYTES", 1 << 20)
    sizes = {"prompt_tokens": 40, "context_tokens": 200, "batch_sizes": [3]}
    report = benchmark(str(hybrid_folder), {"threads": 1}, **sizes, seconds=0)
    assert [each.streams for each in report.workloads] == [1, 1, 1, 3]
    for each in report.workloads:
        assert {op.op for op in each.ops if op.share_of_ceiling} >= {"attention", DeltaNet.label}


@pytest.mark.parametrize("folder", ["tiny_folder", "hybrid_folder"])
def test_only_full_decode_steps_are_computed_and_their_contexts_are_real(request, folder):
    folder = request.getfixturevalue(folder)
    prompt = list(range(100, 164))
    params = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
    with LLM(folder, prefix_caching=False, speculation="off", max_step_tokens=70) as llm:
        probe = Probe(llm._runtime.engine)
        with probe.keeping_blocks():
            llm.generate(prompt, SamplingParams(max_tokens=1))
        llm.generate([list(range(200, 300))] * 4, params)  # leaves other keys and values in the blocks

        with probe.timing_decode(streams=1, steps=11):
            [pretended] = llm.generate(prompt, params)
        first, *decoded = pretended.outputs[0].token_ids
        assert decoded == llm.generate([*prompt, first], params)[0].outputs[0].token_ids[:11]

        with probe.timing_decode(streams=3, steps=5) as timed:
            llm.generate([prompt] * 3, params)
    assert [each.step.query_offsets for each in timed] == [[0, 1, 2, 3]] * 5
