"""Prepares the engines that we are timed beside: llama.cpp built for this CPU, GGUF files, and OpenVINO.

    python -m benchmarks peers 135M 360M 1.7B

It needs the `test` extra, CMake and a C++ compiler, and skips whatever is already in $PEER_DIR.
llama.cpp is compiled here because ready-made builds leave out this CPU's vector instructions.
"""

import argparse
import os
import sys
import venv
from pathlib import Path

from benchmarks.shared.peers import (
    HYBRIDS,
    OPENVINO_GENAI,
    OPENVINO_PYTHON,
    PEER_DIR,
    PROGRAMS,
    QUANTS,
    SIZES,
    gguf,
    llama_source,
    model_id,
    quantized,
    run,
)

_TARGETS = ("llama-bench", "llama-completion", "llama-perplexity", "llama-quantize", "llama-server")
_LEFT_OUT = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL")


def _build_llama_cpp() -> None:
    if not all((PROGRAMS / target).exists() for target in _TARGETS):
        # GCC 12's intrinsic declares that it reads 8 bytes of the 64, which crashes llama.cpp's AMX path.
        amx = llama_source() / "ggml/src/ggml-cpu/amx/mmq.cpp"
        load = 'asm volatile("ldtilecfg %0" :: "m"(tc))'
        amx.write_text(amx.read_text().replace("_tile_loadconfig(&tc)", load))
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_NATIVE=ON",
            *(f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT),
        ]
        run("cmake", "-S", llama_source(), "-B", PROGRAMS.parent, *options)
        run("cmake", "--build", PROGRAMS.parent, "--parallel", os.cpu_count(), "--target", *_TARGETS)


def _convert(size: str) -> None:
    from benchmarks.shared.hybrid_shapes import save_random
    from fleetwing.sources import open_source

    full = gguf(size, "f16")
    if not full.exists():
        is_random = size in HYBRIDS
        folder = save_random(size, Path(model_id(size))) if is_random else open_source(model_id(size)).path
        options = ["--outtype", "f16", "--outfile", full, *(["--no-mtp"] if size.startswith("Qwen") else [])]
        run(sys.executable, llama_source() / "convert_hf_to_gguf.py", folder, *options)
    for quant in QUANTS:
        quantized(size, quant)


def _install_openvino() -> None:
    if not OPENVINO_PYTHON.exists():
        venv.create(OPENVINO_PYTHON.parents[1], with_pip=True)
        run(OPENVINO_PYTHON, "-m", "pip", "install", f"openvino-genai=={OPENVINO_GENAI}")
        run(OPENVINO_PYTHON, "-m", "pip", "uninstall", "--yes", "openvino-telemetry")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("sizes", nargs="+", choices=SIZES)


def main(arguments: argparse.Namespace) -> None:
    PEER_DIR.mkdir(parents=True, exist_ok=True)
    _build_llama_cpp()
    for size in arguments.sizes:
        _convert(size)
    _install_openvino()
