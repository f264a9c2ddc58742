"""Tokens that a folder adds outside tokenizer.json, beside transformers."""

import json
import shutil

import pytest
from support.chat_models import small_tokenizer
from transformers import AutoTokenizer

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.sources.huggingface import HuggingFaceSource

SIZE = small_tokenizer("first").get_vocab_size()
TEXT = "a <new> b<other>c <|im_end|> <think> d"


def entry(content, **flags):
    return {"content": content, "special": True, "normalized": False} | flags


FOLDERS = {
    "added_tokens_decoder": {
        "tokenizer_config.json": {
            "added_tokens_decoder": {
                str(SIZE + 1): entry("<other>", special=False),
                str(SIZE): entry("<new>", lstrip=True),
                "2": entry("<|im_end|>", rstrip=True),
            }
        },
        "added_tokens.json": {"<unread>": SIZE},
    },
    "added_tokens.json": {
        "added_tokens.json": {"<other>": SIZE + 1, "<new>": SIZE},
        "tokenizer_config.json": {"additional_special_tokens": ["<new>"]},
    },
    "named": {"tokenizer_config.json": {"pad_token": "<other>", "eos_token": "<new>"}},
    "special_tokens_map": {"special_tokens_map.json": {"eos_token": entry("<new>", rstrip=True)}},
    "additional": {"tokenizer_config.json": {"additional_special_tokens": ["<other>", "<new>"]}},
    "extra": {"tokenizer_config.json": {"extra_special_tokens": {"image_token": "<new>"}}},
    # With a tokenizer.json, that file alone says what goes around a text.
    "add_bos_token": {"tokenizer_config.json": {"add_bos_token": False, "add_eos_token": True}},
}


def save(folder, files):
    small_tokenizer("first").save(str(folder / "tokenizer.json"))
    for name, content in ({"tokenizer_config.json": {}} | files).items():
        (folder / name).write_text(json.dumps(content))
    return folder


def test_a_chat_has_tokens_that_only_the_config_lists(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    content = json.loads((tmp_path / "tokenizer.json").read_bytes())
    content["added_tokens"] = [token for token in content["added_tokens"] if token["id"] not in (1, 2)]
    (tmp_path / "tokenizer.json").write_text(json.dumps(content))
    chat = [{"role": "user", "content": "Hi"}]
    with LLM(tmp_path, threads=1, quantization="none") as llm:
        ids = llm.chat(chat, SamplingParams(max_tokens=1))[0].prompt_token_ids
    theirs = AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(chat, add_generation_prompt=True)
    assert len(ids) == 31 and ids == theirs["input_ids"]


@pytest.mark.parametrize("kind", FOLDERS)
def test_ids_and_special_tokens_are_those_of_transformers(tmp_path, kind):
    ours, theirs = (
        Tokenizer(HuggingFaceSource(save(tmp_path, FOLDERS[kind]))),
        AutoTokenizer.from_pretrained(tmp_path),
    )
    assert ours.encode(TEXT) == theirs.encode(TEXT)
    assert ours.special_ids == {id for id, token in theirs.added_tokens_decoder.items() if token.special}


@pytest.mark.parametrize("kind", ["first", "prepending"])
@pytest.mark.parametrize("adds", [True, False])
def test_a_llama_tokenizer_obeys_add_prefix_space(tmp_path, kind, adds):
    save(tmp_path, {"tokenizer_config.json": {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": adds}})
    small_tokenizer(kind).save(str(tmp_path / "tokenizer.json"))
    ours, theirs = Tokenizer(HuggingFaceSource(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode("Hi there") == theirs.encode("Hi there")
    assert ours.pads_first_word == adds


@pytest.mark.parametrize("added", [["<new>"], {"x": entry("<new>")}, {"9": {"special": True}}, {"9": 9}])
def test_a_list_that_cannot_be_read_is_named(tmp_path, added):
    with pytest.raises(ModelError, match="added or special tokens"):
        Tokenizer(
            HuggingFaceSource(save(tmp_path, {"tokenizer_config.json": {"added_tokens_decoder": added}}))
        )
