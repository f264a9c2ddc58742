"""Prepares llama.cpp, GGUF files and OpenVINO, for the benchmarks that time them.

It needs the `test` extra, CMake and a C++ compiler, and skips whatever is already in $PEER_DIR.
llama.cpp is compiled here because ready-made builds leave out this CPU's vector instructions.
A benchmark quantizes the converted file when it first needs a format.
"""

import argparse
import os
import venv
from pathlib import Path

from benchmarks.shared.peers import (
    HYBRIDS,
    OPENVINO_GENAI,
    OPENVINO_PYTHON,
    PEER_DIR,
    PROGRAMS,
    SIZES,
    converted,
    gguf,
    llama_source,
    model_id,
    run,
    size_of,
)
from benchmarks.shared.random_models import save_for_converter
from fleetwing.sources import open_source

_TARGETS = ("llama-completion", "llama-quantize", "llama-server")
_LEFT_OUT = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL")


def _build_llama_cpp() -> None:
    if missing := [target for target in _TARGETS if not (PROGRAMS / target).exists()]:
        # GCC 12's intrinsic declares that it reads 8 bytes of the 64, which crashes llama.cpp's AMX path.
        amx = llama_source() / "ggml/src/ggml-cpu/amx/mmq.cpp"
        load = 'asm volatile("ldtilecfg %0" :: "m"(tc))'
        if load not in (text := amx.read_text()):
            amx.write_text(text.replace("_tile_loadconfig(&tc)", load))
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_NATIVE=ON",
            *(f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT),
        ]
        run("cmake", "-S", llama_source(), "-B", PROGRAMS.parent, *options)
        run("cmake", "--build", PROGRAMS.parent, "--parallel", os.cpu_count(), "--target", *missing)


def _convert(model: str) -> None:
    if not gguf(model, "f16").exists():
        size = size_of(model)
        folder = save_for_converter(size, Path(model)) if size in HYBRIDS else open_source(model).path
        converted(model, folder, "f16", *(["--no-mtp"] if size.startswith("Qwen3.5") else []))


def _install_openvino() -> None:
    if not OPENVINO_PYTHON.exists():
        venv.create(OPENVINO_PYTHON.parents[1], with_pip=True)
        run(OPENVINO_PYTHON, "-m", "pip", "install", f"openvino-genai=={OPENVINO_GENAI}")
        run(OPENVINO_PYTHON, "-m", "pip", "uninstall", "--yes", "openvino-telemetry")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("models", nargs="*", type=model_id, help=f"to convert, such as {', '.join(SIZES)}")
    parser.add_argument("--openvino", action="store_true", help="also install OpenVINO GenAI")


def main(arguments: argparse.Namespace) -> None:
    PEER_DIR.mkdir(parents=True, exist_ok=True)
    _build_llama_cpp()
    for model in arguments.models:
        _convert(model)
    if arguments.openvino:
        _install_openvino()
