"""A rebuilt tokenizer gives the ids that llama.cpp's test files expect, and those of the source folder."""

import functools
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from gguf_files.making import llama_cpp, rewrite
from huggingface_hub import hf_hub_download

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources import open_source
from fleetwing.sources.gguf.header import read_header
from fleetwing.sources.gguf.tokenizer import Vocabulary
from fleetwing.sources.token_encoder import TokenEncoder

VOCABULARIES = ["llama-spm", "llama-bpe", "qwen2", "qwen35", "deepseek-llm", "deepseek-coder"]
VOCABULARIES += ["phi-3", "gpt-2", "starcoder", "refact", "command-r", "mpt", "gemma-4"]


class VocabularyFile:
    """As much of a source as a tokenizer needs. These files have no tensors."""

    def __init__(self, name, **metadata):
        self.tokenizer_file = llama_cpp() / f"models/ggml-vocab-{name}.gguf"
        header = read_header(self.tokenizer_file)
        self.tokenizer = Vocabulary(header._replace(metadata=header.metadata | metadata)).build


def as_library(stored):
    """A stored tokenizer as the library reads it, whose stages can be run one by one."""
    return tokenizers.Tokenizer.from_str(stored.spec.to_json())


def framed(stored, *given):
    """The ids and token types of a text or a pair."""
    encoder = TokenEncoder(stored.spec)
    frame, parts = encoder.frame(len(given)), encoder.encode(given)
    return frame.around(*parts), frame.types(*map(len, parts))


@functools.cache
def texts(name="ggml-vocab-llama-bpe.gguf"):
    separator = "\n__ggml_vocab_test__\n"
    return (llama_cpp() / f"models/{name}.inp").read_bytes().decode().removesuffix(separator).split(separator)


@pytest.mark.parametrize("name", [*VOCABULARIES, "smaug-bpe", "lfm2"])
def test_the_ids_are_those_that_llama_cpp_expects(name):
    # SmolLM3 has Llama 3's tokenizer, but adds no BOS, so the converter takes it for Smaug's.
    # LFM2's has no test file, and in llama.cpp is another name for Llama 3's.
    renamed = (
        VocabularyFile("llama-bpe", **{"tokenizer.ggml.pre": name}) if name not in VOCABULARIES else None
    )
    # llama.cpp does not compose accents, and qwen35's texts have some apart.
    source = renamed or VocabularyFile(
        name, **{"tokenizer.ggml.normalizer.nfc": False} if name == "qwen35" else {}
    )
    tokenizer = Tokenizer(source)
    given = texts(source.tokenizer_file.name)
    lines = Path(f"{source.tokenizer_file}.out").read_text().splitlines()
    assert len(given) > 40
    for text, line in zip(given, lines, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=False)
        assert ids == [*map(int, line.split())], text
        padded = " " + text if tokenizer.pads_first_word and text else text
        assert b"".join(map(tokenizer.token_bytes, ids)).decode() == padded


@pytest.mark.parametrize(
    ("name", "around", "ends"),
    [("llama-spm", [1], {2}), ("llama-bpe", [128000], {128001, 128009}), ("qwen2", [], {151643, 151645})],
)
def test_the_start_and_end_tokens(name, around, ends):
    tokenizer = Tokenizer(VocabularyFile(name))
    assert tokenizer.encode("") == around and tokenizer.eos_ids >= ends


def test_wordpiece_gives_the_ids_that_llama_cpp_expects():
    """The file is an early one, which does not say whether it lowercases, or what goes around a text."""
    source = VocabularyFile("bert-bge")
    tokenizer, lines = Tokenizer(source, decodes=False), Path(f"{source.tokenizer_file}.out").read_text()
    for text, line in zip(texts(source.tokenizer_file.name), lines.splitlines(), strict=True):
        assert tokenizer.encode(text) == [101, *map(int, line.split()), 102], text


def test_xlm_roberta_has_its_published_ids():
    """llama.cpp has no expected ids for this file. These are from the model's tokenizer.json."""
    ids, types = framed(VocabularyFile("nomic-bert-moe").tokenizer(), " Hello \n world\uff01", "<mask>")
    assert ids == [0, 35378, 8999, 38, 2, 2, 250001, 2] and not any(types)


def test_qwen35_composes_and_cuts_as_transformers_does(tiny):
    header, theirs = read_header(tiny.f16), transformers.Qwen3_5Tokenizer().backend_tokenizer
    ours = Vocabulary(header._replace(metadata=header.metadata | {"tokenizer.ggml.pre": "qwen35"})).build()
    for text in texts("ggml-vocab-qwen35.gguf"):
        words = [
            each.pre_tokenizer.pre_tokenize_str(each.normalizer.normalize_str(text))
            for each in (as_library(ours), theirs)
        ]
        assert words[0] == words[1], text


def test_gemma_4_starts_ends_and_marks_its_turns():
    tokenizer = Tokenizer(VocabularyFile("gemma-4", **{"tokenizer.ggml.add_bos_token": False}))
    assert tokenizer.encode("<|turn><|channel></s>")[:3] == [2, 105, 100]
    assert tokenizer.eos_ids == {1, 50, 106} and {48, 49, 51, 52, 100, 101} < tokenizer.special_ids


def test_phi_3s_marks_take_in_the_blanks_after_them():
    tokenizer = Tokenizer(VocabularyFile("phi-3"))
    assert tokenizer.encode("<|user|>\nHi <|end|>\n<|assistant|>\n") == [1, 32010, 6324, 29871, 32007, 32001]
    assert tokenizer.eos_ids == {32000, 32007}


@pytest.mark.parametrize(
    ("marks", "ends"),
    [(["<|end|>", "<|user|>", "<|system|>"], {317}), (["<|end|>", "<|return|>", "<|call|>"], {318, 319})],
    ids=["Phi-4-mini", "Harmony"],
)
def test_what_ends_a_turn(tmp_path, tiny, marks, ends):
    stored = read_header(tiny.f16).metadata
    changes = {"tokenizer.ggml.tokens": stored["tokenizer.ggml.tokens"][:317] + marks}
    changes["tokenizer.ggml.token_type"] = stored["tokenizer.ggml.token_type"][:317] + [3] * 3
    tokenizer = Tokenizer(open_source(rewrite(tiny.f16, tmp_path / "model.gguf", metadata=changes)))
    assert tokenizer.eos_ids & {317, 318, 319} == ends


def test_the_name_of_a_format_is_no_chat_template(tmp_path, tiny):
    file = rewrite(
        tiny.f16, tmp_path / "model.gguf", metadata={"tokenizer.chat_template": "mistral-v7-tekken"}
    )
    with LLM(file) as llm:
        [result] = llm.chat([{"role": "user", "content": "Hi"}])
    assert "has no chat template" in str(result.error)


@pytest.mark.parametrize(
    ("pre", "words"),
    [("tekken", "1|2|3|4| Mc|Coy|'s"), ("tekken-num3", "1|234| Mc|Coy|'s"), ("gpt-4o", "123|4| Mc|Coy's")],
)
def test_where_the_patterns_without_a_test_file_cut(tiny, pre, words):
    header = read_header(tiny.f16)
    built = Vocabulary(header._replace(metadata=header.metadata | {"tokenizer.ggml.pre": pre})).build()
    text = words.replace("|", "")
    assert (
        "|".join(text[a:b] for _, (a, b) in as_library(built).pre_tokenizer.pre_tokenize_str(text)) == words
    )


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({}, " Hi<s>  there"),
        ({"tokenizer.chat_template": "{{ bos_token + ' [INST] ' }}"}, " Hi<s> there"),
        ({"tokenizer.ggml.add_space_prefix": False}, "Hi<s> there"),
    ],
    ids=["Llama 2", "Mistral", "Gemma"],
)
def test_where_sentencepiece_adds_a_space(metadata, expected):
    tokenizer = Tokenizer(VocabularyFile("llama-spm", **metadata))
    ids = tokenizer.encode("Hi<s> there", add_special_tokens=False)
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == expected


def test_smollm2_has_the_ids_of_its_folder(tmp_path, convert, tiny_folder):
    source, folder = open_source(convert(tiny_folder, tmp_path / "model.gguf")), open_source(tiny_folder)
    ours, theirs = Tokenizer(source), Tokenizer(folder)
    assert [*map(ours.encode, texts())] == [*map(theirs.encode, texts())]
    assert ours.special_ids == theirs.special_ids and ours.eos_ids >= theirs.eos_ids
    assert source.chat_templates() == folder.chat_templates()
    assert source.special_tokens() == folder.special_tokens()
    assert source.shares_vocabulary(folder) and folder.shares_vocabulary(source)


def test_t5_has_the_ids_of_its_folder(tmp_path, convert):
    for name in ("config.json", "spiece.model", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download("google/flan-t5-small", name), tmp_path / name)
    file = convert(tmp_path, tmp_path / "vocabulary.gguf", "--vocab-only")
    ours = Tokenizer(SimpleNamespace(tokenizer=Vocabulary(read_header(file)).build, tokenizer_file=file))
    theirs = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    for text in texts():
        assert ours.encode(text) == theirs.encode(text), text


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"pre": "new-2031"}, r'tokenizer.ggml.pre = "new-2031", which is not supported; supported: .*qwen2'),
        ({"pre": "default"}, r'tokenizer.ggml.pre = "default"'),
        ({"pre": None}, "does not say how to split text"),
        ({"model": "rwkv"}, r'tokenizer.ggml.model = "rwkv"'),
        ({"token_type": [1, 1]}, "a number for each of the 320 tokens"),
        ({"merges": ["no such"]}, "The tokenizer in .* is damaged"),
        ({"tokens": ["a"] * 320}, "has 'a' twice"),
    ],
)
def test_a_tokenizer_that_we_cannot_rebuild_is_refused(tmp_path, tiny, metadata, message):
    changes = {f"tokenizer.ggml.{key}": value for key, value in metadata.items()}
    with pytest.raises(ModelError, match=message):
        Tokenizer(open_source(rewrite(tiny.f16, tmp_path / "model.gguf", metadata=changes)))


def test_a_turns_marks_are_control_tokens_however_the_file_types_them(tmp_path, tiny):
    changes = {"tokenizer.ggml.token_type": [1] * 320, "tokenizer.ggml.eos_token_id": None}
    ours = Tokenizer(open_source(rewrite(tiny.f16, tmp_path / "model.gguf", metadata=changes)))
    assert ours.encode("<|im_start|><|im_end|>") == [256, 257]
    assert 257 in ours.eos_ids and {256, 257} <= ours.special_ids


@pytest.mark.parametrize(
    ("template", "maker", "count"),
    [
        ("[INST]{{ messages[0].content }}", None, 1),
        ("{{ bos_token }}[INST]{{ messages[0].content }}", None, 1),
        ("User: {{ messages[0].content }}", "Unsloth", 1),
        ("User: {{ messages[0].content }}", None, 0),  # as from the folder
    ],
)
def test_a_bos_that_an_export_took_out_of_the_template_is_put_back(tmp_path, tiny, template, maker, count):
    changes = {"tokenizer.ggml.add_bos_token": True, "tokenizer.ggml.bos_token_id": 258}
    changes |= {"tokenizer.chat_template": template, "general.quantized_by": maker}
    with LLM(rewrite(tiny.f16, tmp_path / "model.gguf", metadata=changes)) as llm:
        [result] = llm.chat([{"role": "user", "content": "Hi"}], SamplingParams(max_tokens=1))
    assert result.prompt_token_ids.count(258) == count == (result.prompt_token_ids[0] == 258)
