"""Replies that only a trained model would write, put into a random one's mouth: tool calls and reasoning."""

import json
from functools import partial

import openai
import pytest
from support.real_templates import begin_every_reply_with

from fleetwing.protocols.openai.messages import input_of

HELLO = [{"role": "user", "content": "Hello"}]
CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Zürich"]}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": CITY}} for name in ("weather", "time")]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}, TOOLS[1]]
OSLO, ZURICH = '{"city": "Oslo"}', '{"city": "Zürich"}'
BOTH = [("weather", OSLO), ("time", ZURICH)]
END = "<|im_end|>"
FORMATS = {
    "hermes": ('<tool_call>\n{{"name": "{}", "arguments": {}}}\n</tool_call>', "\n"),
    "llama": ('{{"name": "{}", "parameters": {}}}', "; "),
}


@pytest.fixture
def writes(monkeypatch):
    return partial(begin_every_reply_with, monkeypatch)


@pytest.fixture(scope="module", params=FORMATS)
def caller(request, serve):
    """A server for each format of calls, with a function that spells calls in it."""
    call, separator = FORMATS[request.param]
    template = "{{ tools | tojson }}{{ messages[-1].content }}" + "{# " + call + " #}"
    with serve(chat_template=template, thinking_tags=("<think>", "</think>")) as server:
        yield server, lambda *calls: separator.join(call.format(*each) for each in calls)


def replies(server, **fields):
    choices = server.chat_both_ways(**{"messages": HELLO, "tools": TOOLS, "seed": 0} | fields).choices
    ids = [call.id for choice in choices for call in choice.message.tool_calls or ()]
    assert len(set(ids)) == len(ids)
    return [
        (
            choice.message.content,
            [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()],
            choice.finish_reason,
        )
        for choice in choices
    ]


@pytest.mark.parametrize("tools", [TOOLS, STRICT], ids=["free", "strict"])
def test_a_model_may_answer_or_make_parallel_calls_in_each_choice(caller, writes, tools):
    server, spell = caller
    writes(f"<think>Both.</think>\n{spell(*BOTH)}{END}")
    assert replies(server, tools=tools, n=2) == [(None, BOTH, "tool_calls")] * 2
    assert replies(server, tools=tools, parallel_tool_calls=False) == [(None, BOTH[:1], "tool_calls")]
    writes(f"No need, 1 < 2.{END}")
    assert replies(server, tools=tools) == [("No need, 1 < 2.", [], "stop")]


def test_required_calls_may_be_parallel(caller, writes):
    server, spell = caller
    writes(spell(*BOTH) + END)
    assert replies(server, tool_choice="required", n=2) == [(None, BOTH, "tool_calls")] * 2


def test_what_is_no_call_stays_text(caller, writes):
    server, spell = caller
    for text in (spell(("weather", "{city}")), spell(("unknown", OSLO)), spell(BOTH[0])[:25]):
        writes(text + END)
        assert replies(server) == [(text, [], "stop")]
    writes(spell(*BOTH) + END)
    assert replies(server, tool_choice="none") == [(spell(*BOTH), [], "stop")]


@pytest.mark.parametrize("lead", ["", "<think>Hm.</think>"])
def test_a_strict_tool_binds_a_call_that_the_model_begins_by_itself(caller, writes, lead):
    server, spell = caller
    writes(lead + spell(("weather", "@")).partition(" @")[0])
    wild = {"tools": STRICT, "parallel_tool_calls": False, "temperature": 1, "max_tokens": 60}
    for text, [(name, arguments)], reason in replies(server, n=3, **wild):
        assert (text, name, reason) == (None, "weather", "tool_calls")
        assert json.loads(arguments) in ({"city": "Oslo"}, {"city": "Zürich"})
    writes(lead + spell(("time", '{"any": 1}')))
    assert replies(server, **wild) == [(None, [("time", '{"any": 1}')], "tool_calls")]


def test_a_strict_schema_that_cannot_be_enforced_is_refused(caller):
    function = {"name": "f", "strict": True, "parameters": {"properties": {"a": {"not": {"type": "null"}}}}}
    with pytest.raises(openai.BadRequestError, match="The tool 'f' cannot be enforced at 'a'"):
        replies(caller[0], tools=[{"type": "function", "function": function}])


def custom_calls(server, *, format=None, **fields):
    """Of a whole response, having checked that a stream gives the same and that they can be sent back."""
    tools = [{"type": "custom", "custom": {"name": "shell", "format": format}}, *TOOLS]
    body = {"model": "tiny", "messages": HELLO, "tools": tools, "temperature": 0} | fields
    create = server.client.chat.completions.create
    [choice] = create(**body).choices
    calls = [call.to_dict() for call in choice.message.tool_calls]
    streamed = [
        call for each in create(**body, stream=True) for call in each.choices[0].delta.tool_calls or ()
    ]
    assert [call.to_dict(warnings=False) for call in streamed] == [
        {"index": index} | call for index, call in enumerate(calls)
    ]
    assert create(**body | {"messages": [*HELLO, choice.message, *HELLO], "max_tokens": 1}).choices
    return [call[call["type"]] for call in calls], choice.finish_reason


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_custom_tool_is_called_with_text(caller, writes, mode):
    server, spell = caller
    writes(spell(("shell", r'{"input": "echo \"é\"\n"}'), BOTH[0]) + END)
    expected = [{"name": "shell", "input": 'echo "é"\n'}, {"name": "weather", "arguments": OSLO}]
    assert custom_calls(server, tool_choice=mode) == (expected, "tool_calls")


def test_a_custom_tool_can_be_chosen_and_held_to_a_regex(caller):
    server, named = caller[0], {"type": "custom", "custom": {"name": "shell"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    regex, lark = (
        {"type": "grammar", "grammar": {"syntax": s, "definition": "ls|pwd"}} for s in ("regex", "lark")
    )
    for choice in (named, allowed):
        fields = {"tool_choice": choice, "parallel_tool_calls": False, "reasoning_effort": "none"}
        [call], _ = custom_calls(server, format=regex, **fields)
        assert call["input"] in ("ls", "pwd")
    with pytest.raises(openai.BadRequestError, match="the format of 'shell' cannot be enforced"):
        custom_calls(server, format=lark)


def test_a_custom_call_that_is_cut_anywhere_gives_the_start_of_its_text():
    text = 'a: "é\\u\n😀'
    arguments = json.dumps({"input": text})
    inputs = [input_of(arguments[:end]) for end in range(len(arguments) + 1)]
    assert list(dict.fromkeys(inputs)) == [text[:end] for end in range(len(text) + 1)]


@pytest.mark.parametrize(("prompt", "opening"), [("Q", " <think>"), ("What is <think> for?", "")])
def test_a_completion_keeps_all_that_the_model_wrote(server, llm, writes, prompt, opening):
    def text(**fields):
        create = server.client.completions.create
        plain = create(model="tiny", prompt=prompt, **fields).choices[0].text
        chunks = create(model="tiny", prompt=prompt, stream=True, **fields)
        assert "".join(chunk.choices[0].text for chunk in chunks) == plain
        return plain

    writes(f"{opening} Hm. </think>\n\nYes{END}")
    assert text() == f"{opening} Hm. </think>\n\nYes"
    assert text(stop="</think>") == f"{opening} Hm. "
    [output] = llm.generate(prompt)[0].outputs
    assert (output.reasoning, output.text) == ("Hm.", "Yes")


def test_a_completion_obeys_a_budget_and_a_constraint(server):
    def texts(prompt, **fields):
        fields = {"regex": "[0-9]", "logit_bias": {44: 5}} | fields
        completion = server.client.completions.create(model="tiny", prompt=prompt, n=2, extra_body=fields)
        return [choice.text for choice in completion.choices]

    for text in texts("Q<think>", thinking_budget=2, beam_width=2):
        reasoning, _, answer = text.partition("</think>")
        assert reasoning
        assert answer.isdigit()
    assert all(map(str.isdigit, texts("Q", temperature=1, seed=0)))
