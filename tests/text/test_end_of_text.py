"""Every way that a folder or a request names an end of text ends it."""

import json
import shutil
from dataclasses import replace

import pytest
from safetensors.numpy import load_file
from support.chat_models import IDS, save_chat_model, small_tokenizer

from fleetwing import LLM, SamplingParams
from fleetwing.cli.main import main

HI = [{"role": "user", "content": "Hi"}]
NO_TURNS = "{{ messages | map(attribute='content') | join }}"
START, END, USER = IDS["<|im_start|>"], IDS["<|im_end|>"], IDS["<|user|>"]
A = small_tokenizer().token_to_id("a")
# Each is a template, more files, and the token that they name.
NAMINGS = {
    "eos_token": (NO_TURNS, {"tokenizer_config.json": {"eos_token": {"content": "<|im_end|>"}}}, END),
    "eot_token": (NO_TURNS, {"tokenizer_config.json": {"eot_token": "<|im_end|>"}}, END),
    "special_tokens_map": (
        NO_TURNS,
        {
            "tokenizer_config.json": {"eos_token": "<|endoftext|>", "added_tokens_decoder": {}},
            "special_tokens_map.json": {"eos_token": "<|im_end|>"},
        },
        END,
    ),
    "end of message": (NO_TURNS, {}, IDS["<|eom_id|>"]),
    "end of turn": ("{% for m in messages %}<|im_start|>{{ m.content }} <|im_end|>{% endfor %}", {}, END),
    "next turn": ("{% for m in messages %}{{ '<|' + m.role + '|>' + m.content }}{% endfor %}", {}, USER),
    "stop_strings": (NO_TURNS, {"generation_config.json": {"stop_strings": ["<|im_end|>"]}}, END),
}


def open_model(folder, template=NO_TURNS, files=None):
    return LLM(save_chat_model(folder, template, files=files, eos_token_id=0), threads=1, quantization="none")


def answer(llm, params, **changes):
    return llm.chat(HI, replace(params, **changes))[0].outputs[0]


def assert_ends(llm, token, **fields):
    """The model wants that token most, and then an "a"."""
    params = SamplingParams(max_tokens=6, logit_bias={token: 100, A: 50}, **fields)
    for changes, tokens in [
        ({}, [token]),
        ({"min_tokens": 2}, [A, A, token]),
        ({"beam_width": 2}, [token]),
        ({"regex": "a[a-z]+"}, [A, A, token]),
        ({"regex": "a[a-z]+", "beam_width": 2}, [A, A, token]),
    ]:
        output = answer(llm, params, **changes)
        assert (output.token_ids, output.finish_reason, output.text) == (
            tokens,
            "stop",
            "a" * len(tokens[1:]),
        )
    return params


def test_a_fine_tune_ends_at_its_tokenizers_eos(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "config.json", tmp_path / "generation_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token_id": 0}))
    with LLM(tmp_path, threads=1, quantization="none") as llm:
        params = SamplingParams(max_tokens=4, logit_bias={2: 100})
        assert answer(llm, params).token_ids == llm.generate("Hi", params)[0].outputs[0].token_ids == [2]


@pytest.mark.parametrize("naming", NAMINGS)
def test_a_folder_names_an_end(tmp_path, naming):
    template, files, token = NAMINGS[naming]
    with open_model(tmp_path, template, files) as llm:
        params = assert_ends(llm, token)
        assert llm.generate("<|im_start|>Hi<|im_start|>", params)[0].outputs[0].token_ids == [token]
        assert answer(llm, params, ignore_eos=True).token_ids == [token] * 6


def test_a_token_that_also_closes_the_reasoning_is_no_end(tmp_path):
    parts = "{% for text in [m.reasoning_content, m.content] if text %}{{ text }}<|im_end|>{% endfor %}"
    with open_model(tmp_path, "{% for m in messages %}" + parts + "{% endfor %}") as llm:
        assert answer(llm, SamplingParams(max_tokens=2, logit_bias={END: 100})).token_ids == [END, END]


def test_a_request_names_an_end(tmp_path):
    with open_model(tmp_path) as llm:
        params = assert_ends(llm, END, stop="<|im_end|>")
        assert answer(llm, params, ignore_eos=True).stop_reason == "<|im_end|>"
        assert_ends(llm, END, stop_token_ids=[END])


@pytest.mark.parametrize("beams", [1, 2])
def test_a_stop_string_may_hold_a_special_token(tmp_path, beams):
    params = SamplingParams(max_tokens=5, logit_bias={START: 100}, beam_width=beams)
    with open_model(tmp_path) as llm:
        stop = "<|im_start|><|im_start|>"
        output = answer(llm, params, stop=stop)
        assert (output.token_ids, output.text, output.stop_reason) == ([START, START], "", stop)
        output = answer(llm, params, stop="<|im_start|>user")
        assert (output.token_ids, output.text, output.finish_reason) == ([START] * 5, "", "length")


@pytest.mark.parametrize("beams", [1, 2])
def test_a_folders_stop_strings_join_those_of_the_request(tmp_path, beams):
    params = SamplingParams(max_tokens=6, logit_bias={A: 100}, stop="b", beam_width=beams)
    with open_model(tmp_path, files={"generation_config.json": {"stop_strings": "aaa"}}) as llm:
        output = answer(llm, params)
        assert (output.token_ids, output.text, output.stop_reason) == ([A] * 3, "", "aaa")
        assert answer(llm, params, ignore_eos=True).text == "a" * 6


def test_a_reduced_vocabulary_keeps_an_end_that_only_the_config_adds(tmp_path, monkeypatch):
    size = small_tokenizer().get_vocab_size()
    added = {"added_tokens_decoder": {str(size): {"content": "<|done|>"}}}
    save_chat_model(tmp_path / "model", files={"tokenizer_config.json": added | {"eos_token": "<|done|>"}})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text("Some words")
    flags = ["--model", "model", "--size", str(size + 1), "-o", "map.safetensors"]
    assert main(["reduce-vocab", "corpus.txt", *flags]) == 0
    assert size in load_file("map.safetensors")["vocab_map"]
