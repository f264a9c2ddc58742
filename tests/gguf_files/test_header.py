"""A file that is damaged, or holds what we cannot run, is refused by name from its header alone."""

import io
import random
import struct

import gguf
import numpy as np
import pytest
from backends.running import cpu_runner
from gguf_files.making import llama_cpp, rewrite

from fleetwing import LLM, FleetwingError, ModelError
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.text.generation_config import GenerationConfig
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.models import load_model
from fleetwing.models.adapters import read_adapter
from fleetwing.sources import open_source
from fleetwing.sources.gguf.header import MOST_HEADER_BYTES, parse_header, read_header


def text(string):
    return struct.pack("<Q", len(string)) + string.encode()


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def entry(name, *sizes, type=0, offset=0):
    return text(name) + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type, offset)


def array(kind, count):
    return start(keys=1) + text("key") + struct.pack("<IIQ", 9, kind, count)


class Endless(io.RawIOBase):
    """A huge file that is zeros after its start, and counts what is read of it."""

    def __init__(self, content):
        self.content, self.taken = content, 0

    def read(self, count):
        self.taken += count
        return self.content[self.taken - count : self.taken].ljust(count, b"\0")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"<!doctype html>", "is not a GGUF file: it starts with b'<!doctype"),
        (b"version https://git-lfs.github.com/spec/v1", "only a Git LFS pointer"),
        (start(version=1), "GGUF version 1; supported: 2, 3"),
        (start(version=3 << 24), "big-endian"),
        (start(tensors=1 << 60), "claims 1,152,921,504,606,846,976 tensors, and the limit is 65,536"),
        (start(keys=1 << 17), "131,072 metadata keys"),
        (start(keys=1) + struct.pack("<Q", 1 << 30), "bytes in a name"),
        (start(keys=1) + text("a\x1b[2J"), r"the name 'a\\x1b"),
        (start(keys=2) + 2 * (text("key") + struct.pack("<IB", 0, 1)), "has key twice"),
        (start(keys=1) + text("key") + struct.pack("<I", 13), "values of kind 13"),
        (start(keys=1) + text("key") + struct.pack("<IQ", 8, MOST_HEADER_BYTES), "larger than the limit"),
        (start(keys=1) + text("general.alignment") + struct.pack("<II", 4, 0), "no power of two"),
        (array(9, 1), "values of kind 9"),
        (array(8, 1 << 40), "items in key"),
        (start(1) + entry("t", 1, 1, 1, 1, 1), "5 axes"),
        (start(1) + entry("t", 32, 0), r"shape \[0, 32\]"),
        (start(1) + entry("t", 96, 2, type=12), "which Q4_K cannot hold"),
        (start(1) + entry("t", 1 << 62, 1 << 62), "is truncated or damaged"),
        (start(1) + entry("t", 8, offset=1 << 63), "tensor t and those after it need"),
        (start(1) + entry("t", 8, offset=4), "is not aligned"),
        (start(1) + entry("t", 32, type=250), "Tensor t in x has the unknown type 250"),
        (start(1) + entry("t", 256, type=15), "Tensor t in x has the type Q8_K, which is not supported"),
        (start(2) + entry("t", 8) + entry("t", 8, offset=32), "has t twice"),
        (start(2) + entry("a", 16) + entry("b", 8, offset=32), "a and b overlap"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_header_is_refused_after_a_small_read(content, message):
    stream = Endless(content)
    with pytest.raises(ModelError, match=message):
        parse_header(stream, 50 << 30, "x")
    assert stream.taken <= 1 << 20


def test_it_reads_what_the_gguf_package_reads(tiny):
    for file in tiny.quantized, llama_cpp() / "models/ggml-vocab-llama-spm.gguf":
        ours, theirs = read_header(file), gguf.GGUFReader(file)
        fields = {
            key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")
        }
        assert ours.metadata == {
            k: pytest.approx(v) if isinstance(v, float) else v for k, v in fields.items()
        }
        assert {name: (t.type.name, t.offset, t.nbytes) for name, t in ours.tensors.items()} == {
            t.name: (t.tensor_type.name, t.data_offset, t.n_bytes) for t in theirs.tensors
        }


def test_a_file_that_is_cut_anywhere_is_called_truncated(tmp_path, tiny):
    content, file = tiny.quantized.read_bytes(), tmp_path / "model.gguf"
    for length in [0, 2, 4, 23, *random.Random(0).sample(range(12_000), 60), len(content) - 1]:
        file.write_bytes(content[:length])
        with pytest.raises(ModelError, match=f"is truncated or damaged: it has {length:,} bytes"):
            open_source(file)


def test_a_header_with_random_damage_loads_or_is_refused(tmp_path, tiny):
    """Most changes fall among the settings and the tensors' entries, where nearly every byte matters."""
    content, file, rng = tiny.quantized.read_bytes(), tmp_path / "model.gguf", random.Random(0)
    header = read_header(tiny.quantized)
    end = header.table_at + len(header.table)
    spans = [(0, content.index(b"tokenizer.ggml.tokens") + 50), (header.table_at - 700, end), (0, end)]
    file.write_bytes(content)
    refused = 0
    for _ in range(1500):
        damaged = bytearray(content[:end])
        for _ in range(rng.choice([1, 1, 3])):
            damaged[rng.randrange(*rng.choice(spans))] = rng.choice(
                [0, 1, 8, 9, 127, 255, rng.randrange(256)]
            )
        with file.open("r+b") as stream:
            stream.write(damaged)
        try:
            source = load_model(file).source
            Tokenizer(source).encode("Hello, 世界 <|im_end|>")
            GenerationConfig.load(source)
            ChatTemplate(source)
        except FleetwingError:
            refused += 1
    assert 500 < refused < 1500


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, 'general.architecture = "rwkv7", .* supported: llama, qwen2'),
        ({"llama.expert_count": 8}, "has no llama.expert_used_count"),
        ({"llama.expert_count": 1 << 30, "llama.expert_used_count": 2}, "the limit is 262,144 tensors"),
        ({"llama.block_count": 1 << 30}, "llama.block_count = 1073741824, .* the limit is 1024"),
        ({"prism.hadamard.version": 1}, "need their inputs rotated"),
        ({"llama.rope.dimension_count": 16}, "llama.rope.dimension_count = 16"),
        ({"llama.rope.scaling.type": "longrope"}, 'llama.rope.scaling.type = "longrope"'),
        ({"llama.rope.scaling.attn_factor": 2.0}, "attn_factor = 2.0"),
        ({"llama.pooling_type": 5}, "llama.pooling_type = 5"),
        ({"llama.pooling_type": 4}, "is a reranker, but has no tensor cls.output.weight"),
        ({"llama.attention.causal": False}, "writes no text, and the file has no pooling_type"),
        ({"llama.block_count": None}, "has no llama.block_count"),
        ({"llama.block_count": 1}, "tensor model.layers.1.* has no place for"),
        (
            {"llama.feed_forward_length": 256},
            r"has shape \[512, 256\], but .*model.gguf implies \[256, 256\]",
        ),
        ({"general.type": "adapter"}, "is an adapter. Pass its base model"),
    ],
)
def test_what_we_would_run_wrongly_is_refused(tmp_path, tiny, metadata, message):
    with pytest.raises(ModelError, match=message):
        load_model(rewrite(tiny.f16, tmp_path / "model.gguf", metadata=metadata))


def test_a_model_is_no_adapter(tiny):
    with pytest.raises(ModelError, match="is a whole model"):
        read_adapter(tiny.f16, load_model(tiny.f16))


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_a_scale_that_is_no_number_names_its_tensor(tmp_path, tiny, quantization):
    content, file = bytearray(tiny.quantized.read_bytes()), tmp_path / "model.gguf"
    at = read_header(tiny.quantized).tensors["blk.1.ffn_down.weight"].offset + 144 * 70 + 2
    content[at : at + 2] = np.float16("inf").tobytes()
    file.write_bytes(content)
    with pytest.raises(ModelError, match=r"1\..*down.* holds NaN or infinity; .*model.gguf is damaged"):
        LLM(file, quantization=quantization)


def test_a_file_that_is_replaced_while_it_loads_is_not_misread(tmp_path, tiny):
    file = tmp_path / "model.gguf"
    file.write_bytes(tiny.quantized.read_bytes())
    model = load_model(file)
    file.write_bytes(tiny.f16.read_bytes())
    with pytest.raises(ModelError, match="changed while it was loaded"):
        cpu_runner(model)
