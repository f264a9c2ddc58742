"""Makes GGUF files with llama.cpp's own code: its converters, its quantizers and its writer.

The source is the one that the benchmarks time, fetched once into $PEER_DIR.
"""

import ctypes
import functools
import json
import runpy
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import tokenizers
from filelock import FileLock
from support.skipping import tool

PEERS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/shared/peers.py"))


@functools.cache
def llama_cpp():
    """The folder of its source."""
    PEERS["PEER_DIR"].mkdir(parents=True, exist_ok=True)
    with FileLock(PEERS["PEER_DIR"] / "tests.lock"):
        return PEERS["llama_source"]()


class Converter:
    def __init__(self, log):
        command = [sys.executable, Path(__file__).with_name("converter.py"), llama_cpp()]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
        )

    def __call__(self, folder, file, *options, script="convert_hf_to_gguf.py", type="f16"):
        file.parent.mkdir(parents=True, exist_ok=True)
        words = [script, folder, "--outfile", file, "--outtype", type, *options]
        print(json.dumps([*map(str, words)]), file=self.process.stdin, flush=True)
        error = json.loads(self.process.stdout.readline())
        assert error is None, error
        return file

    def adapter(self, folder, base, file):
        return self(folder, file, "--base", base, script="convert_lora_to_gguf.py", type="f32")


@functools.cache
def _ggml():
    """Only the part of llama.cpp with the quantizers, which builds in seconds."""
    source, build = llama_cpp(), PEERS["PEER_DIR"] / "quantizers"
    with FileLock(PEERS["PEER_DIR"] / "tests.lock"):
        if not any(build.glob("bin/libggml-base.*")):
            left_out = [
                f"-DLLAMA_BUILD_{name}=OFF" for name in ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "APP")
            ]
            configure = [tool("cmake"), "-S", source, "-B", build, "-DCMAKE_BUILD_TYPE=Debug", *left_out]
            for command in configure, ["cmake", "--build", build, "--target", "ggml-base"]:
                subprocess.run(command, check=True, capture_output=True)
    return ctypes.CDLL(min(build.glob("bin/libggml-base.*")))


def quantize(values, name):
    """A matrix's rows in one of GGUF's types, as llama-quantize rounds them."""
    type, values = gguf.GGMLQuantizationType[name], np.ascontiguousarray(values, np.float32)
    rows = np.zeros(gguf.quant_shape_to_byte_shape(values.shape, type), np.uint8)
    width = values.shape[-1]
    importance = np.ones(width, np.float32).ctypes if name.startswith(("IQ1", "IQ2")) else None
    sizes = map(ctypes.c_int64, (0, values.size // width, width))
    _ggml().ggml_quantize_chunk(int(type), values.ctypes, rows.ctypes, *sizes, importance)
    return rows


def rewrite(
    source,
    target,
    types=lambda name: None,
    metadata=(),
    tensors=lambda name, values: (name, values),
    added=(),
):
    """A copy of an unquantized file.

    `types` may name another type for a matrix. `metadata` has keys to set, or with None to leave out.
    `tensors` may change a tensor's name and values, or leave it out. `added` has more tensors.
    """
    reader, metadata = gguf.GGUFReader(source), dict(metadata)
    architecture = metadata.pop("general.architecture", reader.fields["general.architecture"].contents())
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target, architecture)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in (*metadata, "general.architecture"):
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for key, value in metadata.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    kept = dict(filter(None, (tensors(each.name, each.data) for each in reader.tensors)))
    for name, values in (kept | dict(added)).items():
        if type := (values.ndim == 2 or "_exps." in name) and name.endswith(".weight") and types(name):
            writer.add_tensor(name, quantize(values, type), raw_dtype=gguf.GGMLQuantizationType[type])
        else:
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def q4_k_m(name):
    """As llama-quantize's recipe of that name mixes types."""
    is_finer = name.startswith(("token_embd", "output", "blk.0.attn_v", "blk.0.ffn_down"))
    return "Q6_K" if is_finer else "Q4_K"


def name_the_tokenizer(folder, name="PreTrainedTokenizerFast"):
    """The converter opens it through `transformers`, which would take it for the family's own."""
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"tokenizer_class": name}))


def save_gemma4_tokenizer(folder, vocab_size, special=()):
    """The converter wants one that spells with bytes what it has no piece for."""
    named = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    pieces = [*named.values(), *(f"<0x{byte:02X}>" for byte in range(256)), "a", "b", "ab", *special]
    pieces += [f"<unused{n}>" for n in range(vocab_size - len(pieces))]
    ids = {piece: id for id, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ids, [("a", "b")], byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "\u2581")
    tokenizer.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"extra_special_tokens": [*special]}))
    name_the_tokenizer(folder)
