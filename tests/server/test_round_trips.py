"""With each family's real template, a call, its result and the answer pass through the official client."""

from functools import partial

import pytest
from support.real_templates import (
    ANSWER,
    ARGUMENTS,
    FAMILIES,
    RESULT,
    THOUGHT,
    TOOLS,
    begin_every_reply_with,
    save_family,
)

ASK = [{"role": "user", "content": "Weather?"}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]


def said(server, messages, **fields):
    [choice] = server.chat_both_ways(messages, **{"tools": TOOLS, "max_tokens": 300} | fields).choices
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or ()]
    return message, (
        getattr(message, "reasoning_content", None),
        message.content,
        calls,
        choice.finish_reason,
    )


@pytest.mark.parametrize("name", FAMILIES)
def test_a_call_its_result_and_the_answer(name, start, tmp_path, monkeypatch):
    family, writes = FAMILIES[name], partial(begin_every_reply_with, monkeypatch)
    server = start(folder=save_family(tmp_path, family))
    thinks = {"reasoning_effort": "high"} if family.thought else {}
    thought = THOUGHT if thinks else None

    writes(family.thought + family.call + (family.end_of_call or family.end))
    for fields in ({"tool_choice": "required"}, {"tools": STRICT}, {}):
        message, reply = said(server, ASK, **thinks, **fields)
        assert reply == (thought, None, [("weather", ARGUMENTS)], "tool_calls")

    chat = [
        *ASK,
        message.to_dict(),
        {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT},
    ]
    writes(family.thought + family.answer + family.end)
    for fields in ({"tools": STRICT}, {}):
        assert said(server, chat, **thinks, **fields)[1] == (thought, ANSWER, [], "stop")

    tokens = server.call("POST", "/tokenize", {"messages": chat, "tools": TOOLS, **thinks}).body["tokens"]
    history = server.call("POST", "/detokenize", {"tokens": tokens}).body["prompt"].partition("Weather?")[2]
    assert history.index("weather") < history.index("Zürich") < history.index(RESULT)
    prints_reasoning = name not in ("smollm3", "nemotron-nano2")
    assert (THOUGHT in history) == (bool(thinks) and prints_reasoning)
