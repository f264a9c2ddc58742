"""The native code under sanitizers. A finding makes the program exit with an error."""

import pytest
from native.builds import BEST, run
from native.checks import (
    FORMAT_PAIRS,
    check_encoder,
    check_experts,
    check_gguf_types,
    check_kernels,
    check_recurrent,
)

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(("format", "kv_type"), FORMAT_PAIRS)
@pytest.mark.parametrize("instruction_set", [BEST, "portable"], ids=["best", "portable"])
def test_no_stray_access_or_undefined_behaviour(built, tmp_path, instruction_set, format, kv_type):
    check_kernels(tmp_path, [built("address") / "driver"], instruction_set, format, kv_type)


@pytest.mark.parametrize("instruction_set", [BEST, "portable"], ids=["best", "portable"])
def test_gguf_types(built, tmp_path, instruction_set):
    check_gguf_types(tmp_path, [built("address") / "driver"], instruction_set)


@pytest.mark.parametrize("format", ["bf16", "int8", "int5", "MXFP4", "Q4_K", "Q6_K"])
def test_experts(built, tmp_path, format):
    check_experts(tmp_path, [built("address") / "driver"], BEST, format)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_recurrent_ops(built, tmp_path, sanitizer):
    check_recurrent(tmp_path, [built(sanitizer) / "driver"], BEST)


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_an_encoders_ops(built, tmp_path, sanitizer):
    check_encoder(tmp_path, [built(sanitizer) / "driver"], BEST)


def test_the_tasks_of_experts_do_not_race(built, tmp_path):
    check_experts(tmp_path, [built("thread") / "driver"], BEST, "int8")


def test_the_thread_pool_runs_each_task_once_without_a_race(built):
    assert run(built("thread") / "pool_stress").split() == ["0"]


def test_the_tasks_of_a_step_do_not_race(built, tmp_path):
    check_kernels(tmp_path, [built("thread") / "driver"], BEST, "int8", "int4")
