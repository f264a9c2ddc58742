import json
from dataclasses import replace

import pytest
from tokenizers import Tokenizer

from fleetwing import LLM, ConfigError, SamplingParams

STORY = [{"role": "user", "content": "Tell a long story."}]
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
BUDGETED = SamplingParams(max_tokens=14, thinking_budget=6, ignore_eos=True)
VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "maxProperties": 1,
}


@pytest.fixture(scope="module")
def tokenizer(smol_folder):
    return Tokenizer.from_file(str(smol_folder / "tokenizer.json"))


@pytest.mark.parametrize("search", [{}, {"n": 3, "temperature": 1.0, "seed": 0}, {"n": 2, "beam_width": 2}])
@pytest.mark.parametrize("budget", [0, 6])
def test_the_budget_is_exact_for_each_choice_and_beam(smol, tokenizer, budget, search):
    closing = tokenizer.encode("</plan>").ids
    [result] = smol.chat(STORY, replace(BUDGETED, thinking_budget=budget, **search), enable_thinking=True)
    assert len(closing) > 1
    assert len(result.outputs) == search.get("n", 1)
    for output in result.outputs:
        ids, answer_start = output.token_ids, budget + len(closing)
        assert (len(ids), ids[budget:answer_start]) == (14, closing)
        assert (output.reasoning or "") == tokenizer.decode(ids[:budget]).strip()
        assert output.text == tokenizer.decode(ids[answer_start:]).lstrip("\n")


def test_a_stream_keeps_reasoning_and_answer_apart(smol):
    deltas = list(smol.stream(STORY, BUDGETED, enable_thinking=True))
    [output] = smol.chat(STORY, BUDGETED, enable_thinking=True)[0].outputs
    assert sum(bool(delta.reasoning) for delta in deltas) > 1
    assert "".join(delta.reasoning for delta in deltas) == output.reasoning
    assert "".join(delta.text for delta in deltas) == output.text


def test_a_model_may_write_both_tags_itself(smol_folder, tokenizer):
    tags = ("The capital", "is Paris")
    with LLM(smol_folder, thinking_tags=tags, thinking_closing="... so it is Paris\n\n") as llm:
        params = SamplingParams(max_tokens=12, stop="France")
        free, roomy, tight = (
            llm.chat(FRANCE, replace(params, thinking_budget=budget))[0].outputs[0] for budget in (None, 9, 1)
        )
    assert (free.reasoning, free.text[0]) == ("of France", ".")
    assert roomy == free
    assert tight.reasoning == "of... so it"
    assert tokenizer.decode(tight.token_ids).startswith("The capital of... so it is Paris\n\n")


@pytest.mark.parametrize("thinking", [True, False, None])
def test_a_constraint_binds_the_answer_whether_or_not_the_model_thinks(smol, thinking):
    params = SamplingParams(max_tokens=24, thinking_budget=5, json_schema=VERDICT)
    [output] = smol.chat(STORY, params, enable_thinking=thinking)[0].outputs
    assert (list(json.loads(output.text)), output.finish_reason) == (["ok"], "stop")
    assert bool(output.reasoning) == bool(thinking)


def test_a_constraint_follows_tags_that_the_model_writes(tiny_folder, tokenizer):
    # The closing tag is one letter, so that it comes soon, and mostly in the middle of a token.
    with LLM(tiny_folder, threads=1, thinking_tags=("<", "e")) as llm:
        bias = {tokenizer.token_to_id("<|im_end|>"): 100}
        params = SamplingParams(max_tokens=99, temperature=50, seed=0, n=16, regex="d|s|r", logit_bias=bias)
        for each in (params, replace(params, thinking_budget=2)):
            outputs = llm.chat(STORY, each)[0].outputs
            assert all(output.text in ("d", "s", "r") for output in outputs)
            assert {bool(output.reasoning) for output in outputs} == {True, False}
        assert not any(
            output.reasoning for output in llm.chat(STORY, params, enable_thinking=False)[0].outputs
        )


def test_a_model_without_tags_keeps_them_as_text_and_has_no_budget(tiny, tiny_folder):
    text = "<think>a</think>b"
    [output] = tiny.chat(STORY, SamplingParams(choice=[text]))[0].outputs
    assert (output.text, output.reasoning) == (text, None)
    assert "thinking_tags" in tiny.chat(STORY, BUDGETED)[0].error
    with pytest.raises(ConfigError, match="thinking_tags"):
        LLM(tiny_folder, thinking_closing="Enough.")


def test_a_template_that_names_the_usual_tags_turns_them_on(tiny_folder):
    with LLM(
        tiny_folder, threads=1, chat_template="{{ 'a<think>' if enable_thinking else 'a</think>' }}"
    ) as llm:
        on, off = (llm.chat(STORY, BUDGETED, enable_thinking=flag)[0].outputs[0] for flag in (True, False))
    assert (bool(on.reasoning), bool(on.text), off.reasoning) == (True, True, None)
