"""Streamed equals unstreamed equals the Python API, as the official client sees them."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from fleetwing import SamplingParams

HELLO = [{"role": "user", "content": "Hello there"}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"seed": 1, "temperature": 1.2, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
        {"seed": 2, "temperature": 1, "n": 3},
        {"temperature": 0, "presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
        {"seed": 3, "temperature": 1, "stop": ["e"], "n": 2},
        {"seed": 4, "temperature": 1, "logit_bias": {2: 100}, "min_tokens": 3},
        {"seed": 5, "temperature": 1, "choice": ["naïve 🦊", "河"]},
        {"seed": 6, "temperature": 1, "regex": "[0-9]{4}", "priority": 3, "cache_salt": "tenant"},
    ],
)
def test_every_way_gives_the_same_reply(server, llm, fields):
    completion = server.chat_both_ways(HELLO, max_tokens=12, logprobs=True, top_logprobs=2, **fields)
    [result] = llm.chat(HELLO, SamplingParams(max_tokens=12, logprobs=2, **fields))
    for choice, output in zip(completion.choices, result.outputs, strict=True):
        assert (choice.message.content, choice.finish_reason) == (output.text, output.finish_reason)
        assert [entry.logprob for entry in choice.logprobs.content] == output.logprobs
        tops = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
        assert tops == [list(position.values()) for position in output.top_logprobs]
    assert completion.usage.prompt_tokens == len(result.prompt_token_ids)
    assert completion.usage.completion_tokens == sum(len(output.token_ids) for output in result.outputs)


@pytest.mark.parametrize("fields", [{"beam_width": 3, "n": 2}, {"best_of": 3, "seed": 1, "temperature": 1}])
def test_a_search_answers_unstreamed_only(server, llm, fields):
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 5, "extra_body": fields}
    choices = server.client.chat.completions.create(**request).choices
    [result] = llm.chat(HELLO, SamplingParams(max_tokens=5, **fields))
    assert [each.message.content for each in choices] == [output.text for output in result.outputs]
    assert choices[0].logprobs is None
    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        server.client.chat.completions.create(**request, stream=True)


def test_usage_counts_cached_tokens_and_a_salt_keeps_them_apart(server):
    def cached(salt):
        messages = [{"role": "user", "content": "again " * 60}]
        completion = server.client.chat.completions.create(
            model="tiny", messages=messages, max_tokens=1, extra_body={"cache_salt": salt}
        )
        assert completion.metrics["first_token_seconds"] > 0
        return completion.usage.prompt_tokens_details.cached_tokens

    assert cached("one") == 0
    assert cached("one") >= 60
    assert cached("other") == 0


def test_model_chooses_an_adapter(server, llm):
    assert [model.id for model in server.client.models.list()] == ["tiny", "pirate"]
    assert server.client.models.retrieve("pirate").parent == "tiny"
    adapted, base = (
        server.chat_both_ways(HELLO, model, max_tokens=8, temperature=0) for model in ("pirate", "tiny")
    )
    [result] = llm.chat(HELLO, SamplingParams(max_tokens=8, temperature=0, adapter="pirate"))
    assert adapted.model == "pirate"
    assert adapted.choices[0].message.content == result.outputs[0].text != base.choices[0].message.content
    with pytest.raises(openai.NotFoundError, match="use tiny or pirate") as caught:
        server.chat_both_ways(HELLO, "pirat")
    assert caught.value.code == "model_not_found"


def test_the_client_parses_a_response_format(server):
    class Verdict(pydantic.BaseModel):
        mood: Literal["glad", "sad"]
        sure: bool

    completion = server.client.chat.completions.parse(
        model="tiny", messages=HELLO, response_format=Verdict, seed=0, reasoning_effort="none"
    )
    assert isinstance(completion.choices[0].message.parsed, Verdict)


def test_reasoning_is_kept_apart_from_the_answer(server, llm):
    messages = [*HELLO, {"role": "assistant", "content": "<think>"}]
    fields = {"max_tokens": 16, "thinking_budget": 5, "seed": 0, "temperature": 1}
    [choice] = server.chat_both_ways(messages, continue_final_message=True, **fields).choices
    [result] = llm.chat(messages, SamplingParams(**fields), continue_final_message=True)
    assert choice.message.reasoning_content == result.outputs[0].reasoning != ""
    assert choice.message.content == result.outputs[0].text != ""


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "time"}}])
def test_a_forced_tool_call_and_the_turn_after_it(start, tool_choice):
    server = start()
    [choice] = server.chat_both_ways(
        HELLO, tools=TOOLS, tool_choice=tool_choice, parallel_tool_calls=False, seed=0
    ).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert call.function.name in (("weather", "time") if tool_choice == "required" else ("time",))
    assert json.loads(call.function.arguments)["city"] in ("Oslo", "Lima")

    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Raining"}]
    assert server.chat_both_ways(messages, tools=TOOLS, max_tokens=3, seed=0).choices[0].message.content
    sent = [*HELLO, choice.message.model_dump(), messages[-1]]
    tokens = server.call("POST", "/tokenize", {"messages": sent, "tools": TOOLS}).body["tokens"]
    prompt = server.call("POST", "/detokenize", {"tokens": tokens}).body["prompt"]
    assert "Raining" in prompt
    assert f'"name": "{call.function.name}", "arguments": {{"city"' in prompt
