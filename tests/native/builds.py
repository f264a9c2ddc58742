"""Builds the programs of this folder, once for each configuration."""

import os
import platform
import subprocess
from dataclasses import dataclass
from pathlib import Path

from support.skipping import tool

from fleetwing.backends.cpu._native import instruction_sets

SOURCES = Path(__file__).parent
ON_X86 = platform.machine() == "x86_64"


@dataclass(frozen=True)
class Configuration:
    flags: str
    definitions: tuple[str, ...] = ()
    compiler: str = "g++"


def only(*sets):
    every = ("portable", "avx2", "avxvnni", "avx512vnni", "amx", "neon", "i8mm")
    return f"FLEETWING_LEFT_OUT={';'.join(name for name in every if name not in sets)}"


BEST = instruction_sets()[0]
# Optimizing a table of kernels takes far longer than running it on a tiny model.
CONFIGURATIONS = {
    "arm": Configuration(
        "-Og -static", ("CMAKE_SYSTEM_NAME=Linux", "CMAKE_SYSTEM_PROCESSOR=aarch64"), "aarch64-linux-gnu-g++"
    ),
    "simde": Configuration("-O0", ("FLEETWING_EMULATED=ON", only("avx2", "avxvnni", "avx512vnni", "amx"))),
    "address": Configuration(
        "-O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
        " --param asan-instrumentation-with-call-threshold=0",
        (only(BEST, "portable"),),
    ),
    "thread": Configuration("-O0 -g1 -fsanitize=thread", (only(BEST),)),
}


PACKAGES = {"aarch64-linux-gnu-g++": "g++-aarch64-linux-gnu"}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=900, **options)
    assert done.returncode == 0, (
        f"{command} gave {done.returncode}:\n{done.stdout[-4000:]}{done.stderr[:8000]}"
    )
    return done.stdout


def build(name, folder):
    """Brings `folder` up to date with the sources."""
    configuration = CONFIGURATIONS[name]
    definitions = (
        f"CMAKE_CXX_COMPILER={tool(configuration.compiler, PACKAGES.get(configuration.compiler))}",
        f"CMAKE_CXX_FLAGS={configuration.flags}",
        *configuration.definitions,
    )
    run(tool("cmake"), "-S", SOURCES, "-B", folder, *(f"-D{item}" for item in definitions))
    run("cmake", "--build", folder, "--parallel", os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "2"))
    return folder
