"""Users get `tokenizers` 1.x, and the other tests run on 0.2x. The product must not show which it has."""

import json
import random

import pytest
import tokenizers
from gguf_files.making import llama_cpp
from support.chat_models import ADDED, small_tokenizer
from support.newest_tokenizers import library, use_newest_tokenizers

from fleetwing import ModelError
from fleetwing.frontend.text.plain_tokenizer import PlainTokenizer
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources import open_source
from fleetwing.sources.gguf.header import read_header
from fleetwing.sources.gguf.tokenizer import Vocabulary
from fleetwing.sources.huggingface import HuggingFaceSource
from fleetwing.sources.tokenizer_spec import TokenizerSpec

KINDS = ["bytes", "prepending", "stripping", "nfkc"]
WORDS = ["Hello", "world", "I'll", "12345", "café", "cafe\u0301", "...", "a_b", "##ing", "İß", "ﬁ", "½"]
WORDS += ["猫が好き", "한국어", "🦙", "＜s＞"]
BLANKS = ["", " ", " ", "  ", "\n", "\n\n", "\t", "\r\n", "\u00a0", "\u3000"]
MARKS = [*ADDED, "<s>", "</s>", "<unk>", "<pad>", "[SEP]", "[UNK]", "\x00", "▁"]


def texts(parts=WORDS + MARKS):
    rng = random.Random(0)
    mixed = ("".join(rng.choice(BLANKS) + rng.choice(parts) for _ in range(n % 9)) for n in range(200))
    return [*BLANKS, *parts, *(text + rng.choice(BLANKS) for text in mixed)]


def as_generator(source):
    tokenizer = Tokenizer(source)
    renamed = tokenizer.renamed(tokenizer.special_ids)
    name = renamed.names[max(renamed.names)]
    for text in texts():
        ids = tokenizer.encode(text)
        yield text, ids, [*map(tokenizer.token_bytes, ids)], tokenizer.token_starts(text)
        yield text, renamed.encode(f"{text}{name} {text}", add_special_tokens=True)
    yield tokenizer.added_tokens, tokenizer.special_ids, tokenizer.eos_ids, tokenizer.token_bytes(10**6)
    yield [*map(tokenizer.token_bytes, range(1000))]  # Grammars know a vocabulary by these.


def as_embedder(source):
    tokenizer = PlainTokenizer(source, texts()[:80], lowercases=True)
    yield from zip(texts(), tokenizer.encode(texts()), strict=True)
    yield from tokenizer.prompts.items()
    yield tokenizer.frame(1), tokenizer.frame(2)


def assert_alike(monkeypatch, source, *uses, newer_source=None):
    expected = [seen for use in uses for seen in use(source)]
    use_newest_tokenizers(monkeypatch)
    found = [seen for use in uses for seen in use(newer_source or source)]
    for one, other in zip(found, expected, strict=True):
        assert one == other


def small_file(kind):
    """The versions differ on a token of blanks after one that takes in blanks: 0.2x gives both."""
    text = small_tokenizer(kind).to_str()
    return text.replace(r'"\n\n"', '"<tr>"') if kind == "stripping" else text


def folder_of(path, text, **config):
    path.mkdir(exist_ok=True)
    (path / "tokenizer.json").write_text(text, encoding="utf-8")
    (path / "tokenizer_config.json").write_text(json.dumps(config))
    return HuggingFaceSource(path)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_chat_tokenizer(monkeypatch, tmp_path, kind):
    source = folder_of(tmp_path, small_file(kind), pad_token="<pad>")
    assert_alike(monkeypatch, source, as_generator, as_embedder)


@pytest.mark.parametrize(
    ("model", "use"),
    [
        ("HuggingFaceTB/SmolLM2-135M-Instruct", as_generator),
        ("google/flan-t5-small", as_generator),
        ("sentence-transformers/all-MiniLM-L6-v2", as_embedder),
    ],
)
def test_real_files(monkeypatch, model, use):
    assert_alike(monkeypatch, open_source(model), use)


@pytest.mark.parametrize("name", ["phi-3", "deepseek-coder"])
def test_gguf_vocabularies(monkeypatch, name):
    class Source:
        tokenizer_file = llama_cpp() / f"models/ggml-vocab-{name}.gguf"
        tokenizer = staticmethod(Vocabulary(read_header(tokenizer_file)).build)

    assert_alike(monkeypatch, Source, as_generator)


@pytest.mark.parametrize("kind", ["bytes", "stripping"])
def test_a_file_that_1x_saved(monkeypatch, tmp_path, kind):
    text, config = small_file(kind), {"tokenizer_class": "LlamaTokenizer"}
    config["add_prefix_space"] = False
    older = folder_of(tmp_path / "older", text, **config)
    newer = folder_of(tmp_path / "newer", library().Tokenizer.from_str(text).to_str(), **config)
    with pytest.raises(ModelError, match="needs 'tokenizers>=1'"):
        Tokenizer(newer)
    assert_alike(monkeypatch, older, as_generator, newer_source=newer)


@pytest.mark.parametrize("kind", ["smol", "prepending", "nfkc"])
def test_tokens_start_where_0_2x_says(tmp_path, smol_folder, kind):
    file = smol_folder / "tokenizer.json"
    theirs = tokenizers.Tokenizer.from_file(str(file)) if kind == "smol" else small_tokenizer(kind)
    ours = Tokenizer(folder_of(tmp_path, theirs.to_str()))
    for text in texts(WORDS + ADDED[1:]):
        starts = [start for start, _ in theirs.encode(text).offsets]
        assert ours.token_starts(text) == starts, text


@pytest.mark.parametrize("kind", ["bytes", "prepending"])
def test_tokens_start_in_place_after_text_that_decodes_otherwise(tmp_path, kind):
    theirs = small_tokenizer(kind)
    theirs.add_tokens([tokenizers.AddedToken("ø", normalized=False)])  # DeepSeek's decodes as the byte 0xF8.
    ours = Tokenizer(folder_of(tmp_path, theirs.to_str()))
    for text in ("aø\n\nøøb", "a\u2581\n\nb\u2581\u2581c\u2581d"):
        starts = [start for start, _ in theirs.encode(text).offsets]
        assert ours.token_starts(text) == starts, text


@pytest.mark.parametrize("key", ["added_tokens", "normalizer", "post_processor", "decoder", "model"])
@pytest.mark.parametrize("value", [7, [7], {"no": 7}, {"type": "Sequence"}])
def test_a_malformed_file_is_refused_by_name(tmp_path, key, value):
    source = folder_of(tmp_path, json.dumps(json.loads(small_file("bytes")) | {key: value}))
    with pytest.raises(ModelError, match=r"tokenizer\.json"):
        Tokenizer(source)


@pytest.mark.parametrize("options", [{"indent": 2}, {"sort_keys": True}])
def test_a_files_layout_does_not_matter(tmp_path, options):
    document = json.loads(small_tokenizer("nfkc").to_str())
    assert json.loads(TokenizerSpec.parse(tmp_path, json.dumps(document, **options)).to_json()) == document
