"""What clients other than OpenAI's own send, and what they look for in an answer."""

import json

import pytest

CHAT = "/v1/chat/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 1}
ZONE = {"type": "object", "properties": {"zone": {"const": "UTC"}}, "required": ["zone"]}
FUNCTIONS = [{"name": name, "parameters": ZONE} for name in ("date", "time")]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


@pytest.fixture(scope="module")
def server(serve):
    template = "{{ tools | tojson }}{{ messages | tojson }}{{ reasoning_effort }}"
    with serve(chat_template=template, thinking_tags=("<think>", "</think>")) as server:
        yield server


def prompt_of(server, **fields):
    tokens = server.call("POST", "/tokenize", {"messages": HELLO["messages"]} | fields).body["tokens"]
    return server.call("POST", "/detokenize", {"tokens": tokens}).body["prompt"]


def test_a_request_that_offers_http2_keeps_its_body(server, caplog):
    """As from `curl --http2` and Java's client. The cluster extra brings httptools, which would lose it."""
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABk"}
    assert server.call("POST", CHAT, HELLO, offer).status == 200
    assert [record.msg for record in caplog.records if record.levelname == "WARNING"] == []


def test_the_template_gets_the_effort_and_text_parts_on_lines_of_their_own(server):
    parts = [{"type": "text", "text": text} for text in ("Add 12", "34")]
    assert r"Add 12\n34" in prompt_of(server, messages=[{"role": "user", "content": parts}])
    assert prompt_of(server, reasoning_effort="medium").endswith("medium")


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones(server, mode):
    allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "time"}}]}
    fields = {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    assert prompt_of(server, **fields) == prompt_of(server, tools=TOOLS[1:])
    fields |= {"enable_thinking": False, "max_tokens": 60, "parallel_tool_calls": False}
    [choice] = server.chat_both_ways(HELLO["messages"], **fields).choices
    assert [call.function.name for call in choice.message.tool_calls or ()] == ["time"] * (mode == "required")


def test_the_older_form_of_tools_is_answered_in_kind_and_can_be_sent_back(server):
    fields = {"model": "tiny", "functions": FUNCTIONS, "messages": HELLO["messages"], "max_tokens": 60}
    forced = fields | {"function_call": {"name": "time"}, "reasoning_effort": "none"}
    [choice] = server.client.chat.completions.create(**forced).choices
    call = choice.message.function_call
    assert (choice.finish_reason, call.name, json.loads(call.arguments)) == (
        "function_call",
        "time",
        {"zone": "UTC"},
    )

    *parts, last = (
        chunk.choices[0] for chunk in server.client.chat.completions.create(**forced, stream=True)
    )
    fragments = [part.delta.function_call for part in (*parts, last) if part.delta.function_call]
    assert "".join(each.name or "" for each in fragments) == "time"
    assert "".join(each.arguments for each in fragments) == call.arguments
    assert last.finish_reason == "function_call"

    result = {"role": "function", "name": "time", "content": "Noon"}
    prompt = prompt_of(server, messages=[*HELLO["messages"], choice.message.model_dump(), result])
    assert "UTC" in prompt and "Noon" in prompt


def test_reasoning_can_be_left_out_of_the_reply(server):
    opened = [*HELLO["messages"], {"role": "assistant", "content": "<think>", "prefix": True}]
    for shown in (True, False):
        [choice] = server.chat_both_ways(opened, max_tokens=4, include_reasoning=shown).choices
        assert bool(getattr(choice.message, "reasoning_content", None)) == shown


def test_a_prompt_over_the_context_is_refused_in_the_words_that_clients_match(server):
    error = server.call("POST", "/v1/completions", {"prompt": [5] * 3000}).body["error"]
    assert error["message"].startswith("This model's maximum context length is 2048 tokens")
