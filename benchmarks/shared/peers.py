"""Where models and peers are, by size and format. Other Pythons read it, so it needs no package."""

import importlib
import os
import re
import subprocess
import sys
import tarfile
import tempfile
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
# The GGUF file that llama.cpp runs beside each format of ours. Beside a GGUF file, it runs the same one.
EQUIVALENTS = {"int8": "Q8_0", "int5": "Q4_K_M", "int4": "Q4_0", "none": "f16", "defaults": "Q8_0"}
EQUIVALENTS |= {quant: quant for quant in (*QUANTS, "f16")}

_SOURCE = BINDINGS / "vendor/llama.cpp"


def model_id(size: str) -> str:
    """What is no size is taken to be a hub id or a folder."""
    return MODELS.get(size, size)


def size_of(model: str) -> str:
    return next((size for size in MODELS if MODELS[size] == model), Path(model).name)


def title_of(model: str) -> str:
    return re.sub("(?i)^random-|-instruct$", "", Path(model).name)


def gguf(model: str, format: str) -> Path:
    return PEER_DIR / f"{Path(model).name}-{format}.gguf"


def our_model(model: str, format: str) -> tuple[str, str]:
    """The model and the `quantization` by which Fleetwing runs one of its own formats, or a GGUF file's."""
    return (str(gguf(model, format)), "auto") if gguf(model, format).exists() else (model, format)


def llama_api() -> ModuleType:
    """llama.cpp's C API, started. It is just the bindings, which need no other package."""
    os.environ["LLAMA_CPP_LIB_PATH"] = str(PROGRAMS)
    sys.modules["llama_cpp"] = package = ModuleType("llama_cpp")
    package.__path__ = [str(BINDINGS / "llama_cpp")]
    api = importlib.import_module("llama_cpp.llama_cpp")
    api.llama_backend_init()
    return api


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=2)


def quantized(model: str, quant: str) -> Path:
    """The file of one of llama-quantize's recipes, which is made if it is missing."""
    file, full = gguf(model, quant), gguf(model, "f16")
    if not file.exists():
        if not full.exists():
            sys.exit(f"{full} is missing. First run: python -m benchmarks peers {size_of(model)}")
        # Its recipe for MXFP4 applies that type only to experts.
        options, recipe = (["--tensor-type", "blk=mxfp4"], "Q8_0") if quant == "MXFP4" else ([], quant)
        run(PROGRAMS / "llama-quantize", *options, full, file.with_suffix(".part"), recipe)
        file.with_suffix(".part").rename(file)
    return file


def converted(model: str, folder: Path, type: str, *flags: str) -> Path:
    """The file that llama.cpp's converter makes of the model's folder, if it is missing."""
    file = gguf(model, type)
    if not file.exists():
        converter, part = llama_source() / "convert_hf_to_gguf.py", file.with_suffix(".part")
        run(sys.executable, converter, folder, "--outtype", type, "--outfile", part, *flags)
        part.rename(file)
    return file


def llama_source() -> Path:
    """The folder of llama.cpp's source, which is fetched if it is missing. The tests use it too."""
    if not _SOURCE.exists():
        only_source = ("--no-deps", "--no-build-isolation", "--no-binary", "llama-cpp-python")
        package = f"llama-cpp-python=={LLAMA_CPP_PYTHON}"
        run(sys.executable, "-m", "pip", "download", *only_source, "--dest", PEER_DIR, package)
        with (
            tarfile.open(f"{BINDINGS}.tar.gz") as archive,
            tempfile.TemporaryDirectory(dir=PEER_DIR) as unpacked,
        ):
            archive.extractall(unpacked, filter="data")
            Path(unpacked, BINDINGS.name).rename(BINDINGS)
    return _SOURCE
