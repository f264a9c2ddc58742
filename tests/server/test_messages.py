"""`/v1/messages` through Anthropic's client, whose own types check every object and event."""

import json
from functools import partial
from typing import Literal

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from support.api_clients import Messages, submissions
from support.real_templates import FAMILIES, begin_every_reply_with, save_family

EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)
END = "<|im_end|>"
HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "input_schema": CITY}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
ADAPTIVE = {"type": "adaptive"}


@pytest.fixture
def writes(monkeypatch):
    return partial(begin_every_reply_with, monkeypatch)


@pytest.fixture(scope="module")
def qwen(serve, tmp_path_factory):
    with (
        serve(
            folder=save_family(tmp_path_factory.mktemp("qwen"), FAMILIES["qwen3"]), api_keys=["key"]
        ) as server,
        Messages.connect(server.url, "key") as server.anthropic,
    ):
        yield server


def both_ways(server, **fields):
    """The whole message, having checked that the client's own joining of the stream equals it."""
    messages, body = (
        server.anthropic.messages,
        {"model": "tiny", "messages": HELLO, "max_tokens": 200} | fields,
    )
    whole = Message.model_validate(messages.with_raw_response.create(**body).json())
    for event in messages.create(**body, stream=True):
        EVENT.validate_python(event.to_dict())
    with messages.stream(**body) as events:
        streamed = events.get_final_message()

    def summary(message):
        usage, content = message.usage, [block.model_dump(exclude_none=True) for block in message.content]
        counts = usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens
        return content, message.stop_reason, message.stop_sequence, counts

    assert summary(streamed) == summary(whole)
    return whole


def prompt_of(server, **fields):
    with submissions(server.runtime) as handles:
        server.anthropic.beta.messages.create(
            **{"model": "tiny", "messages": HELLO, "max_tokens": 1} | fields
        )
    return "".join(map(server.runtime.tokenizer.token_text, handles[0].request.prompt))


def after_call(reply, **result):
    answered = {"type": "tool_result", "tool_use_id": reply.content[-1].id, "content": "Sun"} | result
    return [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [answered]}]


def test_thinking_text_and_calls_are_blocks_of_their_own(qwen, writes):
    writes(f"<think>Hm.</think>On it.{CALL}{END}")
    reply = both_ways(qwen, tools=[WEATHER], thinking=ADAPTIVE)
    thinking, text, call = reply.content
    assert (thinking.thinking, text.text, call.name, call.input) == (
        "Hm.",
        "On it.",
        "weather",
        {"city": "Oslo"},
    )
    assert (reply.stop_reason, bool(thinking.signature)) == ("tool_use", True)
    assert [block.type for block in both_ways(qwen, tools=[WEATHER]).content] == ["text", "tool_use"]


def test_thinking_that_is_omitted_still_returns_to_the_prompt(qwen, writes):
    writes(f"<think>Hm.</think>{CALL}{END}")
    reply = both_ways(qwen, tools=[WEATHER], thinking=ADAPTIVE | {"display": "omitted"})
    assert reply.content[0].thinking == ""
    assert "<think>\nHm.\n</think>" in prompt_of(qwen, messages=after_call(reply), tools=[WEATHER])


def test_thinking_can_be_switched_off_or_capped(qwen, writes):
    assert prompt_of(qwen, thinking={"type": "disabled"}, output_config={"effort": "high"}).endswith(
        "</think>\n\n"
    )
    writes("<think>")
    reply = both_ways(qwen, thinking={"type": "enabled", "budget_tokens": 5}, max_tokens=30)
    assert reply.usage.output_tokens_details.thinking_tokens <= 6 < reply.usage.output_tokens


def test_a_model_that_cannot_think_meets_any_budget(start):
    body = {"messages": HELLO, "max_tokens": 2, "thinking": {"type": "enabled", "budget_tokens": 31_999}}
    assert start().call("POST", "/v1/messages", body).body["content"][0]["type"] == "text"


def test_each_way_to_stop_has_its_reason(qwen, writes, server):
    def ending(**fields):
        reply = both_ways(qwen, **fields)
        return reply.content[0].text, reply.stop_reason, reply.stop_sequence

    writes(f"One. Two.{END}")
    assert ending() == ("One. Two.", "end_turn", None)
    assert ending(stop_sequences=["!", ". T"]) == ("One", "stop_sequence", ". T")
    assert ending(max_tokens=2) == ("On", "max_tokens", None)
    assert ending(max_tokens=0) == ("", "max_tokens", None)
    body = {"messages": HELLO, "max_tokens": 32_000, "ignore_eos": True}
    assert server.call("POST", "/v1/messages", body).body["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_call_can_be_required(qwen, choice):
    choice = choice | {"disable_parallel_tool_use": True}
    [call] = both_ways(qwen, tools=[WEATHER], tool_choice=choice, thinking={"type": "disabled"}).content
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})


def test_a_last_message_of_the_assistants_is_continued(qwen):
    assert prompt_of(qwen, messages=[*HELLO, {"role": "assistant", "content": "It is"}]).endswith("It is")


def test_the_client_parses_a_typed_answer(qwen):
    class Colour(pydantic.BaseModel):
        name: Literal["red", "blue"]

    body = {"model": "tiny", "messages": HELLO, "max_tokens": 99, "thinking": {"type": "disabled"}}
    assert qwen.anthropic.messages.parse(**body, output_format=Colour).parsed_output.name in ("red", "blue")


def test_documents_passages_and_failed_results_reach_the_model(qwen, writes):
    document = {"type": "document", "title": "Title", "source": {"type": "text", "data": "Body"}}
    passage = {
        "type": "search_result",
        "source": "Site",
        "title": "Hit",
        "content": [{"type": "text", "text": "Line"}],
    }
    assert "Title\nBody\nHit (Site)\nLine" in prompt_of(
        qwen, messages=[{"role": "user", "content": [document, passage]}]
    )
    writes(CALL + END)
    messages = after_call(both_ways(qwen, tools=[WEATHER]), is_error=True, content="No city")
    assert "Error:\nNo city" in prompt_of(qwen, messages=messages)


def test_a_deferred_tool_is_shown_once_the_conversation_names_it(qwen, writes):
    tools = [
        WEATHER,
        {"name": "tides", "description": "Sea levels", "input_schema": CITY, "defer_loading": True},
    ]
    writes(CALL + END)
    reply, reference = both_ways(qwen, tools=tools), {"type": "tool_reference", "name": "tides"}
    found = after_call(reply, content=[{"type": "tool_reference", "tool_name": "tides"}])
    added = [*HELLO, {"role": "system", "content": [{"type": "tool_addition", "tool": reference}]}]
    removed = [*added, {"role": "system", "content": [{"type": "tool_removal", "tool": reference}]}]
    shown = [
        "Sea levels" in prompt_of(qwen, messages=each, tools=tools) for each in (HELLO, found, added, removed)
    ]
    assert shown == [False, True, True, False]


def test_a_turn_as_claude_code_sends_it_reuses_the_one_before(qwen, writes):
    def turn(number, messages):
        rules = {"type": "text", "text": "Rules. " * 60, "cache_control": {"type": "ephemeral"}}
        return qwen.anthropic.beta.messages.create(
            model="tiny",
            system=[{"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}, rules],
            messages=messages,
            tools=[WEATHER],
            metadata={"user_id": '{"session_id":"1"}'},
            max_tokens=2000,
            thinking=ADAPTIVE | {"display": "omitted"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "high"},
        )

    writes(f"<think>Hm.</think>{CALL}{END}")
    start = [*HELLO, {"role": "system", "content": "Environment. " * 20}]
    first = turn(1, start)
    second = turn(2, [*start, *after_call(first)[1:], {"role": "system", "content": "Reminder"}])
    assert second.usage.cache_read_input_tokens > 0.95 * first.usage.input_tokens


def test_users_under_one_key_do_not_share_their_messages(qwen):
    def cached(user):
        messages = [{"role": "user", "content": "Private. " * 30}]
        create = qwen.anthropic.messages.create
        return create(model="tiny", messages=messages, max_tokens=1, metadata={"user_id": user}).usage

    assert [cached(user).cache_read_input_tokens > 0 for user in "aba"] == [False, False, True]


def test_tokens_are_counted_as_a_message_would_use_them_and_past_the_context(qwen):
    body = {"model": "tiny", "system": "Be kind.", "messages": HELLO, "tools": [WEATHER]}
    usage = qwen.anthropic.messages.create(**body, max_tokens=1).usage
    count = qwen.anthropic.messages.count_tokens
    assert count(**body).input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    assert count(model="tiny", messages=[{"role": "user", "content": "a" * 9000}]).input_tokens > 9000


def test_it_lists_models_and_takes_either_kind_of_key(qwen):
    with anthropic.Anthropic(base_url=qwen.url, auth_token="key") as bearing:
        for client in (qwen.anthropic, bearing):
            [model] = client.models.list()
            assert (model.id, model.display_name, model.max_input_tokens) == ("tiny", "tiny", 8192)


@pytest.mark.parametrize(
    ("fields", "kind", "words"),
    [
        ({"model": "other"}, "not_found_error", "'other' is not served"),
        (
            {"messages": [{"role": "user", "content": "a" * 9000}]},
            "invalid_request_error",
            "prompt is too long",
        ),
        ({"messages": [{"role": "tool", "content": "a"}]}, "invalid_request_error", "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {"type": "base64"}}]}]},
            "invalid_request_error",
            "messages[0].content[0].source.type: this release does not support PDF",
        ),
        (
            {
                "messages": [
                    {
                        "role": "user",
                        "content": [{"type": "image", "source": {"type": "url", "url": "a.png"}}],
                    }
                ]
            },
            "invalid_request_error",
            "should be a data URL",
        ),
        (
            {"tools": [{"type": "web_search_20250305", "name": "a"}]},
            "invalid_request_error",
            "Anthropic's own tool",
        ),
        ({"stop_sequences": [1]}, "invalid_request_error", "stop_sequences[0]"),
    ],
)
def test_a_fault_has_anthropics_body_and_a_request_id(qwen, fields, kind, words):
    with pytest.raises(anthropic.APIStatusError) as raised:
        qwen.anthropic.messages.create(**{"model": "tiny", "messages": HELLO, "max_tokens": 1} | fields)
    body = json.loads(raised.value.response.text)
    assert (body["type"], body["error"]["type"], len(raised.value.request_id)) == ("error", kind, 24)
    assert words in body["error"]["message"]
