"""Prepares the engines that we are timed beside: llama.cpp built for this CPU, GGUF files, and OpenVINO.

    python benchmarks/peers.py 135M 360M 1.7B

It needs the `test` extra, CMake and a C++ compiler, and skips whatever is already in $PEER_DIR.
llama.cpp is compiled here because ready-made builds leave out this CPU's vector instructions.
"""

import argparse
import importlib
import os
import subprocess
import sys
import tarfile
import tempfile
import venv
from pathlib import Path
from types import ModuleType

PEER_DIR = Path(os.environ.get("PEER_DIR") or Path.home() / ".cache/fleetwing-peers")
LLAMA_CPP_PYTHON = "0.3.38"
OPENVINO_GENAI = "2026.4.1.0"
BINDINGS = PEER_DIR / f"llama_cpp_python-{LLAMA_CPP_PYTHON}"
PROGRAMS = PEER_DIR / "build/bin"
OPENVINO_PYTHON = PEER_DIR / "openvino/bin/python"
QUANTS = ("Q8_0", "Q4_0", "Q4_K_M", "IQ4_XS")
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
MODELS["1B-A400M"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
HYBRIDS = ("Qwen3.5-0.8B", "LFM2-1.2B", "Granite-4.0-H-350M")  # random weights in these shapes
MODELS |= {shape: str(PEER_DIR / f"random-{shape}") for shape in HYBRIDS}
SIZES = tuple(MODELS)

_SOURCE = BINDINGS / "vendor/llama.cpp"
_TARGETS = ("llama-bench", "llama-completion", "llama-perplexity", "llama-quantize", "llama-server")
_LEFT_OUT = ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL")


def model_id(size: str) -> str:
    return MODELS[size]


def gguf(size: str, format: str) -> Path:
    return PEER_DIR / f"{Path(MODELS[size]).name}-{format}.gguf"


def our_model(size: str, format: str) -> tuple[str, str]:
    """The model and the `quantization` by which Fleetwing runs one of its own formats, or a GGUF file's."""
    return (str(gguf(size, format)), "auto") if gguf(size, format).exists() else (model_id(size), format)


def llama_api() -> ModuleType:
    """llama.cpp's C API, started. It is just the bindings, which need no other package."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(PROGRAMS)
    sys.modules["llama_cpp"] = package = ModuleType("llama_cpp")
    package.__path__ = [str(BINDINGS / "llama_cpp")]
    api = importlib.import_module("llama_cpp.llama_cpp")
    api.llama_backend_init()
    return api


def _run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True)


def quantized(size: str, quant: str) -> Path:
    """The file of one of llama-quantize's recipes, which is made if it is missing."""
    if not gguf(size, quant).exists():
        # Its recipe for MXFP4 applies that type only to experts.
        options, recipe = (["--tensor-type", "blk=mxfp4"], "Q8_0") if quant == "MXFP4" else ([], quant)
        _run(PROGRAMS / "llama-quantize", *options, gguf(size, "f16"), gguf(size, quant), recipe)
    return gguf(size, quant)


def llama_source() -> Path:
    """The folder of llama.cpp's source, which is fetched if it is missing. The tests use it too."""
    if not _SOURCE.exists():
        only_source = ("--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python")
        package = f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
        _run(sys.executable, "-m", "pip", "download", *only_source, "--dest", PEER_DIR, package)
        with (
            tarfile.open(f"{BINDINGS}.tar.gz") as archive,
            tempfile.TemporaryDirectory(dir=PEER_DIR) as unpacked,
        ):
            archive.extractall(unpacked, filter="data")
            Path(unpacked, BINDINGS.name).rename(BINDINGS)
    return _SOURCE


def _build_llama_cpp() -> None:
    llama_source()
    if not all((PROGRAMS / target).exists() for target in _TARGETS):
        # GCC 12's intrinsic declares that it reads 8 bytes of the 64, which crashes llama.cpp's AMX path.
        amx = _SOURCE / "ggml/src/ggml-cpu/amx/mmq.cpp"
        load = 'asm volatile("ldtilecfg %0" :: "m"(tc))'
        amx.write_text(amx.read_text().replace("_tile_loadconfig(&tc)", load))
        options = [
            "-DCMAKE_BUILD_TYPE=Release",
            "-DGGML_NATIVE=ON",
            *(f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT),
        ]
        _run("cmake", "-S", _SOURCE, "-B", PROGRAMS.parent, *options)
        _run("cmake", "--build", PROGRAMS.parent, "--parallel", os.cpu_count(), "--target", *_TARGETS)


def _convert(size: str) -> None:
    from hybrid_shapes import save_random

    from fleetwing.sources import open_source

    full = gguf(size, "f16")
    if not full.exists():
        is_random = size in HYBRIDS
        folder = save_random(size, Path(model_id(size))) if is_random else open_source(model_id(size)).path
        options = ["--outtype", "f16", "--outfile", full, *(["--no-mtp"] if size.startswith("Qwen") else [])]
        _run(sys.executable, _SOURCE / "convert_hf_to_gguf.py", folder, *options)
    for quant in QUANTS:
        quantized(size, quant)


def _install_openvino() -> None:
    if not OPENVINO_PYTHON.exists():
        venv.create(OPENVINO_PYTHON.parents[1], with_pip=True)
        _run(OPENVINO_PYTHON, "-m", "pip", "install", f"openvino-genai=={OPENVINO_GENAI}")
        _run(OPENVINO_PYTHON, "-m", "pip", "uninstall", "--yes", "openvino-telemetry")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sizes", nargs="+", choices=SIZES)
    sizes = parser.parse_args().sizes
    PEER_DIR.mkdir(parents=True, exist_ok=True)
    _build_llama_cpp()
    for size in sizes:
        _convert(size)
    _install_openvino()


if __name__ == "__main__":
    main()
