"""Kernels for processors other than this one, run in emulation."""

import json
import sys
from pathlib import Path

import pytest
from native.builds import ON_X86, SOURCES, require, run, tool
from native.checks import FORMAT_PAIRS, check_kernels

from fleetwing.backends.cpu import _native
from fleetwing.backends.step import SampleRequest

pytestmark = pytest.mark.emulated

WITH_DOT_PRODUCT, WITHOUT_DOT_PRODUCT = "cortex-a76", "cortex-a72"  # Raspberry Pi 5 and 4


def on_arm(built, cpu):
    return tool("qemu-aarch64"), "-cpu", cpu, built("arm") / "driver"


def test_an_arm_cpu_gets_neon_only_with_the_dot_product(built):
    assert run(*on_arm(built, WITH_DOT_PRODUCT)).split() == ["neon", "portable"]
    assert run(*on_arm(built, WITHOUT_DOT_PRODUCT)).split() == ["portable"]


@pytest.mark.parametrize(("format", "kv_type"), FORMAT_PAIRS)
def test_neon(built, tmp_path, format, kv_type):
    check_kernels(tmp_path, on_arm(built, WITH_DOT_PRODUCT), "neon", format, kv_type)


@pytest.mark.parametrize(("format", "kv_type"), [("f16", "fp16"), ("int8", "int4")])
def test_portable_on_an_older_arm_cpu(built, tmp_path, format, kv_type):
    check_kernels(tmp_path, on_arm(built, WITHOUT_DOT_PRODUCT), "portable", format, kv_type)


@pytest.mark.skipif("avx2" not in _native.instruction_sets(), reason="the emulation itself needs AVX2")
@pytest.mark.parametrize(("format", "kv_type"), FORMAT_PAIRS)
@pytest.mark.parametrize("instruction_set", ["avx512vnni", "avxvnni"])
def test_vnni_over_simde(built, tmp_path, instruction_set, format, kv_type):
    require(Path("/usr/include/simde").is_dir(), "libsimde-dev")
    check_kernels(tmp_path, [built("simde") / "driver"], instruction_set, format, kv_type)


@pytest.mark.skipif(not ON_X86 or sys.platform != "linux", reason="needs the x86-64 Linux extension")
@pytest.mark.parametrize(
    ("cpu", "expected"),
    [
        ("Nehalem", ["portable"]),  # no AVX
        ("IvyBridge", ["portable"]),  # AVX and F16C, but no AVX2
        ("Haswell", ["avx2", "portable"]),  # no VNNI
    ],
)
def test_the_installed_extension_runs_on_an_older_x86_cpu(cpu, expected):
    request = json.dumps(SampleRequest(row=2, temperature=1.0, top_p=0.9, uniform=0.5, logprobs=0))
    command = (sys.executable, SOURCES / "bare_extension.py", _native.__file__, request)
    emulated = json.loads(run(tool("qemu-x86_64"), "-cpu", cpu, *command))
    assert list(emulated) == expected
    here = json.loads(run(*command))
    for kernels, by_format in emulated.items():
        for format, logprobs in by_format.items():
            # AVX2 rounds int8 to scales of its own, so only a real AVX2 gives the same numbers.
            same_rounding = kernels if format == "int8" else "portable"
            if same_rounding in here:
                assert logprobs == pytest.approx(here[same_rounding][format], abs=1e-4), (kernels, format)
