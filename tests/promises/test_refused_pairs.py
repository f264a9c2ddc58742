"""The docs list the pairs of features that are refused, and each of them is, with its cause named."""

import re
from pathlib import Path

import pytest
from models.checkpoints import save_t5
from support.random_models import save_random_llama
from support.random_vision_models import VOCAB_SIZE, random_image, save_random_qwen_vl, save_tokenizer

from fleetwing import LLM, FleetwingError, SamplingParams

PAGE = Path(__file__).parents[2] / "docs/python-api.md"
USER = {"role": "user", "content": "Hi"}


def case(cause, model="text", engine=None, params=None, messages=(USER,), **options):
    return cause, model, engine or {}, params or {}, list(messages), options


# By the first cell of its row.
REFUSED = {
    "`beam_width`": [case("with sampling", params={"beam_width": 2, "temperature": 1})],
    "`beam_width`, or `best_of` above `n`": [
        case("with streaming", params={name: 2}) for name in ("beam_width", "best_of")
    ],
    "`n` or `best_of`": [
        case("at most beam_width", params={"beam_width": 2, name: 3}) for name in ("n", "best_of")
    ],
    "`length_penalty`": [case("ranks outputs", params={"length_penalty": 2})],
    "`json_schema`, `regex`, `choice` or `grammar`": [
        case("set only one", params={"regex": "a", "choice": ["a"]})
    ],
    "`thinking_budget` or `thinking_closing`": [
        case("needs thinking tags", params={"thinking_budget": 1}),
        case("needs thinking tags", engine={"thinking_closing": "Done."}),
    ],
    "`continue_final_message`": [
        case("cannot both be true", continue_final_message=True, add_generation_prompt=True)
    ],
    "`prompt_logprobs`": [case("does not predict its input", "t5", params={"prompt_logprobs": 0})],
    "Images or `max_image_tokens`": [
        case("only text", messages=[USER | {"content": [{"type": "image", "image": random_image(8, 8)}]}]),
        case("only text", engine={"max_image_tokens": 64}),
    ],
    "`sink_tokens`": [case("three axes", "qwen_vl", {"attention_window": 32, "sink_tokens": 2})],
    "`attention_window`": [case("changes nothing", "mistral", {"attention_window": 64})],
    "`draft_model`": [
        case("another vocabulary", engine={"draft_model": "other"}),
        case("takes no draft", "t5", {"draft_model": "text"}),
        case("uses no draft_model", engine={"draft_model": "text", "speculation": "lookup"}),
    ],
    "`kv_host_memory` or `kv_cache_dir`": [
        case("need prefix_caching", engine={"prefix_caching": False, name: value})
        for name, value in (("kv_host_memory", "1MiB"), ("kv_cache_dir", "blocks"))
    ],
    "`ttft_target`": [case("changes nothing", engine={"ttft_target": 1, "stage_policy": "prefill-first"})],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    mistral = {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": 32}
    for name, settings in {"text": {}, "other": {}, "mistral": mistral}.items():
        save_tokenizer(save_random_llama(folder / name, vocab_size=VOCAB_SIZE, **settings), "smolvlm")
    (folder / "other/tokenizer.json").write_text('{"model": {"vocab": {"a": 0}, "merges": []}}')
    save_t5(folder / "t5", vocab_size=VOCAB_SIZE)
    save_tokenizer(folder / "t5", "smolvlm")
    save_random_qwen_vl(folder / "qwen_vl", version="3")
    return folder


def test_the_docs_list_these_pairs_and_no_others():
    section = PAGE.read_text("utf-8").partition("## Refused pairs")[2].partition("\n## ")[0]
    assert re.findall(r"^\| (.+?) \|", section, re.MULTILINE)[1:] == list(REFUSED)
    assert section.rstrip().endswith("|")  # No more are named after the table.


@pytest.mark.parametrize("row", REFUSED)
def test_each_is_refused_with_its_cause(models, monkeypatch, row):
    monkeypatch.chdir(models)
    for cause, model, engine, params, messages, options in REFUSED[row]:
        with pytest.raises(FleetwingError, match=cause), LLM(model, quantization="none", **engine) as llm:
            next(llm.stream(messages, SamplingParams(max_tokens=1, **params), **options))
