"""Kernels for processors other than this one, run in emulation."""

import json
import os
import sys
from pathlib import Path

import pytest
from backends.layouts import LEVELS
from native.builds import ON_X86, SOURCES, run
from native.checks import (
    FORMAT_PAIRS,
    check_experts,
    check_gguf_types,
    check_kernels,
    check_matrix_unit,
    check_recurrent,
)
from support.skipping import require, tool

from fleetwing.backends.cpu import _native
from fleetwing.backends.step import SampleRequest

pytestmark = pytest.mark.emulated

WITH_DOT_PRODUCT, WITHOUT_DOT_PRODUCT = "cortex-a76", "cortex-a72"  # Raspberry Pi 5 and 4
WITH_I8MM = "max"
needs_avx2 = pytest.mark.skipif("avx2" not in _native.instruction_sets(), reason="the emulation needs AVX2")


def on_arm(built, cpu):
    return tool("qemu-aarch64", "qemu-user"), "-cpu", cpu, built("arm") / "driver"


def over_simde(built):
    require(Path("/usr/include/simde").is_dir(), "Debian's package libsimde-dev")
    return [built("simde") / "driver"]


def test_an_arm_cpu_gets_only_the_sets_that_it_has(built):
    assert run(*on_arm(built, WITH_I8MM)).split() == ["i8mm", "neon", "portable"]
    assert run(*on_arm(built, WITH_DOT_PRODUCT)).split() == ["neon", "portable"]
    assert run(*on_arm(built, WITHOUT_DOT_PRODUCT)).split() == ["portable"]


@pytest.mark.parametrize(("format", "kv_type"), FORMAT_PAIRS)
def test_neon(built, tmp_path, format, kv_type):
    check_kernels(tmp_path, on_arm(built, WITH_DOT_PRODUCT), "neon", format, kv_type)


@pytest.mark.parametrize("instruction_set", ["neon", "portable"])
def test_gguf_types_on_arm(built, tmp_path, instruction_set):
    check_gguf_types(tmp_path, on_arm(built, WITH_DOT_PRODUCT), instruction_set)


@needs_avx2
@pytest.mark.parametrize("instruction_set", ["avx512vnni", "avxvnni"])
def test_gguf_types_over_simde(built, tmp_path, instruction_set):
    check_gguf_types(tmp_path, over_simde(built), instruction_set)


@pytest.mark.parametrize("format", LEVELS)
def test_i8mm(built, tmp_path, format):
    check_matrix_unit(tmp_path, on_arm(built, WITH_I8MM), "i8mm", "neon", format)


@pytest.mark.parametrize(("format", "kv_type"), [("f16", "int16"), ("int5", "int4")])
def test_portable_on_an_older_arm_cpu(built, tmp_path, format, kv_type):
    check_kernels(tmp_path, on_arm(built, WITHOUT_DOT_PRODUCT), "portable", format, kv_type)


@needs_avx2
@pytest.mark.parametrize(("format", "kv_type"), FORMAT_PAIRS)
@pytest.mark.parametrize("instruction_set", ["avx512vnni", "avxvnni"])
def test_vnni_over_simde(built, tmp_path, instruction_set, format, kv_type):
    check_kernels(tmp_path, over_simde(built), instruction_set, format, kv_type)


@needs_avx2
@pytest.mark.parametrize("format", LEVELS)
def test_amx_over_stand_ins(built, tmp_path, format):
    check_matrix_unit(tmp_path, over_simde(built), "amx", "avx512vnni", format)


@pytest.mark.parametrize(
    ("instruction_set", "format"), [("i8mm", "int4"), ("neon", "int8"), ("neon", "Q4_0")]
)
def test_experts_on_arm(built, tmp_path, instruction_set, format):
    check_experts(tmp_path, on_arm(built, WITH_I8MM), instruction_set, format)


@needs_avx2
@pytest.mark.parametrize("instruction_set", ["amx", "avx512vnni", "avxvnni", "avx2"])
def test_experts_over_simde(built, tmp_path, instruction_set):
    check_experts(tmp_path, over_simde(built), instruction_set, "int4")


def test_recurrent_ops_on_arm(built, tmp_path):
    check_recurrent(tmp_path, on_arm(built, WITH_I8MM), "neon")


@needs_avx2
@pytest.mark.parametrize("instruction_set", ["amx", "avx512vnni", "avx2"])
def test_recurrent_ops_over_simde(built, tmp_path, instruction_set):
    check_recurrent(tmp_path, over_simde(built), instruction_set)


@needs_avx2
def test_where_the_system_refuses_tiles_vnni_takes_over(built):
    """The emulated CPU has tiles, and asks the real kernel for them."""
    sets = run(*over_simde(built), env=os.environ | {"ASK_FOR_TILES": "1"}).split()
    assert sets[0] == ("amx" if "amx" in _native.instruction_sets() else "avx512vnni")


@pytest.mark.skipif(not ON_X86 or sys.platform != "linux", reason="needs the x86-64 Linux extension")
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("Opteron_G3", ["portable"]),  # no byte shuffle
        ("Nehalem", ["portable"]),  # no AVX
        ("IvyBridge", ["portable"]),  # AVX and F16C, but no AVX2
        ("Haswell", ["avx2", "portable"]),  # no VNNI
    ],
)
def test_the_installed_extension_runs_on_an_older_x86_cpu(cpu, expected):
    request = json.dumps(SampleRequest(row=2, temperature=1.0, top_p=0.9, uniform=0.5, logprobs=0))
    command = (sys.executable, SOURCES / "bare_extension.py", _native.__file__, request)
    emulated = json.loads(run(tool("qemu-x86_64", "qemu-user"), "-cpu", cpu, *command))
    assert list(emulated) == expected
    here = json.loads(run(*command))
    for kernels, by_format in emulated.items():
        for format, logprobs in by_format.items():
            # AVX2 rounds rotated formats to scales of its own, so only a real AVX2 gives the same numbers.
            same_rounding = kernels if format in LEVELS else "portable"
            if same_rounding in here:
                assert logprobs == pytest.approx(here[same_rounding][format], abs=1e-4), (kernels, format)
