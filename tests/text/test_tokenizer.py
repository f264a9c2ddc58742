import json
import random

import pytest
import tokenizers
from transformers import AutoTokenizer

from fleetwing import ModelError, RequestError
from fleetwing.frontend.text.detokenizer import Detokenizer
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources.huggingface import HuggingFaceSource

TEXTS = [
    "Hello, world!",
    "  two spaces\tand a tab\r\n\n",
    "In 1999 it cost $12,345.67",
    "naïve café, Ελληνικά, 日本語, עברית",
    "👩‍👩‍👧 🦜\x00",
    "<|im_start|>user\nthe a<|im_end|>",
]


@pytest.fixture(params=["smol_folder", "sentencepiece_folder"])
def folder(request):
    return request.getfixturevalue(request.param)


def library_tokenizer(folder):
    return tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))


def edit_tokenizer(folder, **changes):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_bytes()) | changes))


def pieces(tokenizer, ids, starts_text=True):
    detokenizer = Detokenizer(tokenizer, starts_text=starts_text)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


def test_ids_equal_those_of_transformers(folder):
    ours, theirs = Tokenizer(HuggingFaceSource(folder)), AutoTokenizer.from_pretrained(folder)
    for text in TEXTS:
        assert ours.encode(text) == theirs.encode(text)
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)


def test_no_piece_holds_half_a_character(folder):
    ours, library = Tokenizer(HuggingFaceSource(folder)), library_tokenizer(folder)
    for text in TEXTS:
        ids = ours.encode(text)
        assert "".join(pieces(ours, ids)) == library.decode(ids)
        assert not any("\ufffd" in piece for piece in pieces(ours, ids))


def test_every_byte_level_token_is_spelled_as_the_library_does(smol_folder):
    ours, library = Tokenizer(HuggingFaceSource(smol_folder)), library_tokenizer(smol_folder)
    ids = range(library.get_vocab_size())
    assert list(map(ours.token_text, ids)) == [library.decode([i], skip_special_tokens=False) for i in ids]


def test_joined_pieces_equal_the_whole_text_at_every_length(smol_folder):
    ours, library = Tokenizer(HuggingFaceSource(smol_folder)), library_tokenizer(smol_folder)
    rng = random.Random(0)
    for _ in range(100):
        # The low ids are special tokens and single bytes, which make the broken characters.
        ids = [rng.randrange(rng.choice([260, 49152])) for _ in range(20)]
        for length in range(len(ids) + 1):
            assert "".join(pieces(ours, ids[:length])) == library.decode(ids[:length])


def test_a_text_cut_inside_a_fallback_character_keeps_the_characters_before(sentencepiece_folder):
    ours = Tokenizer(HuggingFaceSource(sentencepiece_folder))
    assert "".join(pieces(ours, ours.encode("日本")[:-1])) == "日\ufffd"


@pytest.mark.parametrize(
    "decoder", [None, {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}]
)
def test_the_first_space_is_kept_only_in_a_continuation(sentencepiece_folder, decoder):
    if decoder:
        edit_tokenizer(sentencepiece_folder, decoder=decoder)
    ours = Tokenizer(HuggingFaceSource(sentencepiece_folder))
    ids = ours.encode("the a")
    assert "".join(pieces(ours, ids, starts_text=True)) == "the a"
    assert "".join(pieces(ours, ids, starts_text=False)) == " the a"


def test_added_tokens_have_text_unless_special(sentencepiece_folder):
    ours = Tokenizer(HuggingFaceSource(sentencepiece_folder))
    assert "".join(pieces(ours, ours.encode("<think></s>"))) == "<think>"


def test_an_id_beyond_the_tokenizer_has_no_bytes(sentencepiece_folder):
    assert Tokenizer(HuggingFaceSource(sentencepiece_folder)).token_bytes(5000) == b""


def test_a_bos_written_in_the_text_is_not_doubled(sentencepiece_folder):
    ours = Tokenizer(HuggingFaceSource(sentencepiece_folder))
    assert ours.encode("<s>the").count(1) == 1
    assert ours.encode("<s><s>the").count(1) == 2
    assert ours.encode("<s><s>the", add_special_tokens=False).count(1) == 2


def test_truncation_saved_in_the_file_does_not_cut_a_prompt(sentencepiece_folder):
    truncation = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_tokenizer(sentencepiece_folder, truncation=truncation)
    assert len(Tokenizer(HuggingFaceSource(sentencepiece_folder)).encode("the the the the the the")) == 7


def test_a_lone_surrogate_is_named(sentencepiece_folder):
    with pytest.raises(RequestError, match=r"character 2 is the lone surrogate U\+D83D"):
        Tokenizer(HuggingFaceSource(sentencepiece_folder)).encode("a \ud83d")


def test_unusable_files_are_named(sentencepiece_folder):
    edit_tokenizer(sentencepiece_folder, decoder={"type": "WordPiece", "prefix": "##", "cleanup": True})
    with pytest.raises(ModelError, match="WordPiece"):
        Tokenizer(HuggingFaceSource(sentencepiece_folder))
    (sentencepiece_folder / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(ModelError, match=r"Cannot read .*tokenizer\.json"):
        Tokenizer(HuggingFaceSource(sentencepiece_folder))
    (sentencepiece_folder / "tokenizer.json").unlink()
    with pytest.raises(ModelError, match=r"has no tokenizer\.json"):
        Tokenizer(HuggingFaceSource(sentencepiece_folder))
