"""Harmony's channels, and Gemma's, Mistral's and Granite's reasoning, with budgets and constraints."""

import json
from dataclasses import replace
from functools import partial

import pytest
from support.grammars import Follower, encode
from support.real_templates import ARGUMENTS, FAMILIES, THOUGHT, TOOLS, begin_every_reply_with, save_family

from fleetwing import LLM, SamplingParams

ASK = [{"role": "user", "content": "Well?"}]
VERDICT = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "maxProperties": 1,
}
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"
QUOTED = ["<|ch", "annel|>commentary to=functions.weather <|con", "strain|>json<|mes", "sage|>{}"]
CALLED = [("weather", ARGUMENTS)]


@pytest.fixture
def writes(monkeypatch):
    return partial(begin_every_reply_with, monkeypatch)


def reply(llm, params=None, messages=ASK, **options):
    """The reasoning, text and calls, having checked that a stream gives the same."""
    params = params or SamplingParams(max_tokens=300)
    *deltas, last = llm.stream(messages, params, **options)
    assert last.result.error is None
    [output] = last.result.outputs
    assert "".join(each.text for each in (*deltas, last)) == output.text
    assert "".join(each.reasoning for each in (*deltas, last)) == (output.reasoning or "")
    assert output.finish_reason == ("tool_calls" if output.tool_calls else "stop")
    return output.reasoning, output.text, [(call.name, call.arguments) for call in output.tool_calls]


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        ([f"{ANALYSIS} a \n{NEXT}{ANALYSIS}b{NEXT}{FINAL}c<|return|>"], ("a\nb", "c", [])),
        ([f"{FINAL}c<|end|>"], (None, "c", [])),
        ([f"<|channel|>commentary{FINAL}c<|return|>"], (None, "c", [])),
        ([f"<|channel|>commentary<|message|>So.{NEXT}{FINAL}c<|return|>"], (None, "So.\n\nc", [])),
        ([f"{ANALYSIS}a<|end|><|start|>user<|message|>"], ("a", "", [])),
        (["today<|return|>"], (None, "today", [])),
        (
            [f" to=functions.weather<|channel|>commentary json<|message|>{ARGUMENTS}<|call|>"],
            (None, "", CALLED),
        ),
        (
            [
                f"<|channel|>commentary<|message|>So.{NEXT}<|channel|>analysis to=functions.weather",
                f"<|message|>{ARGUMENTS}{NEXT} to=functions.weather<|message|>{ARGUMENTS}<|call|>",
            ],
            (None, "So.", CALLED * 2),
        ),
        (
            ["<|channel|>analysis to=python<|message|>1 + 1<|call|>"],
            (None, "<|channel|>commentary to=python <|constrain|>json<|message|>1 + 1", []),
        ),
        # A marker that the model spells in ordinary tokens is a quotation.
        ([f"{ANALYSIS}<|e", f"nd|>{NEXT}{FINAL}<|e", "nd|>!<|return|>"], ("<|end|>", "<|end|>!", [])),
        ([FINAL, *QUOTED, "<|return|>"], (None, "".join(QUOTED), [])),
        (["<|channel|>commentary<|message|>", *QUOTED, "<|return|>"], (None, "".join(QUOTED), [])),
        (
            [
                "<|channel|>commentary to=python<|message|>",
                *QUOTED,
                NEXT,
                FAMILIES["gpt-oss"].call,
                "<|call|>",
            ],
            (None, "<|channel|>commentary to=python <|constrain|>json<|message|>" + "".join(QUOTED), CALLED),
        ),
        # A call that is never closed does not swallow the next.
        (
            [' to=functions.weather<|message|>{"a', NEXT, FAMILIES["gpt-oss"].call, "<|call|>"],
            (None, '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"a', CALLED),
        ),
        ([" to=functions.weather json{}<|call|>"], (None, "to=functions.weather json{}", [])),
        (["<|channel|>final It rains.<|return|>"], (None, "It rains.", [])),
        (["<|channel|>final <|constrain|>json<|return|>"], (None, "", [])),
    ],
)
def test_harmony_messages_go_by_their_headers(family_model, writes, texts, expected):
    writes(*texts)
    assert reply(family_model("gpt-oss"), tools=TOOLS) == expected


def test_a_harmony_call_without_tools_and_a_long_answer_without_its_marker_are_text(family_model, writes):
    writes(FAMILIES["gpt-oss"].call, "<|call|>")
    assert reply(family_model("gpt-oss")) == (None, FAMILIES["gpt-oss"].call, [])
    writes("<|channel|>final", answer := "Rain. " * 100, "<|return|>")
    assert reply(family_model("gpt-oss"), SamplingParams(max_tokens=700)) == (None, answer, [])


def test_a_harmony_prompt_may_have_begun_a_message(family_model, writes):
    llm, begun = family_model("gpt-oss"), [*ASK, {"role": "assistant", "content": "It"}]
    writes(" is.<|return|>")
    assert reply(llm, messages=begun, continue_final_message=True) == (None, " is.", [])
    assert reply(llm, SamplingParams(regex=" is."), begun, continue_final_message=True) == (None, " is.", [])
    [result] = llm.chat(begun, continue_final_message=True, tools=TOOLS, tool_choice="required")
    assert "cannot be made to call" in result.error

    writes(written := f"a{NEXT}{FINAL}b", "<|return|>")
    [output] = llm.generate(f"<|start|>assistant{ANALYSIS}")[0].outputs
    assert (output.reasoning, output.text) == ("a", "b")
    assert llm.generate("Plain text")[0].outputs[0].text == written


def test_the_end_of_a_harmony_message_ends_no_reply_even_if_the_config_says_so(tmp_path, writes):
    folder = save_family(tmp_path, FAMILIES["gpt-oss"])
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
    writes(f"{ANALYSIS}a{NEXT}{FINAL}b<|return|>")
    with LLM(folder, threads=1) as llm:
        assert reply(llm) == ("a", "b", [])
    with LLM(folder, threads=1, thinking_tags=("<a>", "</a>")) as llm:
        assert "Harmony" in llm.chat(ASK, tools=TOOLS)[0].error


@pytest.mark.parametrize("limit", [{"enable_thinking": False}, {"reasoning_effort": "none"}])
def test_harmony_can_be_kept_from_thinking(family_model, limit):
    llm = family_model("gpt-oss")
    follower = Follower(llm, limit)
    assert follower.accepts(encode(llm, f"{FINAL}c"))
    assert follower.after(encode(llm, ANALYSIS)) is None
    assert Follower(llm, limit | {"tools": TOOLS}).accepts(encode(llm, FAMILIES["gpt-oss"].call))


@pytest.mark.parametrize(
    ("name", "text", "options", "expected"),
    [
        (
            "gemma4",
            "<|channel>thought\n<channel|>a<channel|>b<|channel>thought\n<channel|>",
            {},
            (None, "a<channel|>b", []),
        ),
        ("gemma4", "<|channel>thought\na" + FAMILIES["gemma4"].call, {"tools": TOOLS}, ("a", "", CALLED)),
        (
            "qwen3.5",
            "A <tool_call>.\n" + FAMILIES["qwen3.5"].call,
            {"tools": TOOLS, "enable_thinking": True},
            ("A <tool_call>.", "", CALLED),
        ),
        ("granite3.3", "<think>a</think><response>b</response>c</response>", {}, ("a", "b</response>c", [])),
        ("granite3.3", "<response>b</response>", {}, (None, "<response>b</response>", [])),
    ],
)
def test_what_surrounds_an_answer_is_no_part_of_it(family_model, writes, name, text, options, expected):
    writes(text + FAMILIES[name].end)
    assert reply(family_model(name), **options) == expected


@pytest.mark.parametrize("search", [{"n": 4, "temperature": 50, "seed": 0}, {"n": 2, "beam_width": 2}])
@pytest.mark.parametrize("name", ["gpt-oss", "gemma4", "ministral3"])
def test_a_schema_binds_the_answer_after_reasoning_that_ends_or_is_ended(family_model, writes, name, search):
    llm, thought = family_model(name), FAMILIES[name].thought
    params = SamplingParams(max_tokens=120, json_schema=VERDICT, **search)
    begun = thought.partition(THOUGHT)[0] + "abc"
    exact = len(begun.rpartition("thought")[2]) if name == "gemma4" else 3
    for text, budget, thinks, reasoning in [
        (thought, None, True, THOUGHT),
        (begun, exact, True, "abc"),
        ("", None, False, None),
    ]:
        writes(text)
        [result] = llm.chat(ASK, replace(params, thinking_budget=budget), enable_thinking=thinks)
        for output in result.outputs:
            assert (output.reasoning, [*json.loads(output.text)], output.finish_reason) == (
                reasoning,
                ["ok"],
                "stop",
            )


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4", "ministral3"])
def test_after_a_spent_budget_the_model_answers_or_calls(family_model, writes, name):
    llm = family_model(name)
    writes(FAMILIES[name].thought.partition(THOUGHT)[0])
    params = SamplingParams(max_tokens=150, thinking_budget=1, temperature=50, seed=0, n=4)
    for output in llm.chat(ASK, replace(params, min_tokens=40), enable_thinking=True)[0].outputs:
        assert output.text and len(output.reasoning or "") <= 1
    tools = [{"name": "f", "parameters": VERDICT}]
    [result] = llm.chat(
        ASK, params, enable_thinking=True, tools=tools, tool_choice="required", parallel_tool_calls=False
    )
    for output in result.outputs:
        assert (output.text, [*json.loads(output.tool_calls[0].arguments)]) == ("", ["ok"])


def test_no_harmony_marker_can_break_a_json_string(family_model):
    llm = family_model("gpt-oss")
    follower = Follower(llm, {}, json_schema={"type": "string"})
    assert follower.accepts(encode(llm, f'{FINAL}"<|e') + encode(llm, 'nd|>"'))
    assert follower.after(encode(llm, f'{FINAL}"<|end|>')) is None
