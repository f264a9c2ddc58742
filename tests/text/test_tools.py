import json
from dataclasses import replace

import pytest

from fleetwing import RequestError
from fleetwing.frontend.text.chat_template import ChatTemplate
from fleetwing.frontend.tools.formats import HERMES, LLAMA_3, MISTRAL_LIST
from fleetwing.frontend.tools.parser import ToolCallParser
from fleetwing.frontend.tools.toolset import read_tools
from fleetwing.sources.huggingface import HuggingFaceSource

TOOLS = [{"type": "function", "function": {"name": name, "description": f"does {name}"}} for name in "fg"]
TRICKY = '{"a": "}\\"</tool_call>{\\\\", "arguments": {"b": [1.50]}}'
HISTORY = [
    {"role": "user", "content": "Go"},
    {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": '{"x":"é"}'}}] * 2,
    },
    {"role": "tool", "tool_call_id": "1", "content": "one"},
    {"role": "tool", "tool_call_id": "1", "content": [{"type": "text", "text": "two"}]},
]
KNOWS_TOOLS = (
    "{{ tools | tojson }}{% for m in messages %}|{{ m.role }}{% for call in m.tool_calls %}"
    '{"name": "{{ call.function.name }}", "parameters": {{ call.function.arguments | tojson }}}'
    "{% endfor %}{% endfor %}"
)


def hermes(name, arguments="{}"):
    return HERMES.head(name) + arguments + HERMES.tail


def llama(name, arguments="{}"):
    return LLAMA_3.head(name) + arguments + LLAMA_3.tail


def parse_every_way(text, format, choice="auto", parallel=None):
    """The text and the calls, which must not depend on the size of the pieces."""
    readings = []
    for size in range(1, len(text) + 1):
        parser = ToolCallParser(read_tools(TOOLS, choice, parallel, format))
        shown, calls = "", {}
        for at in range(0, len(text), size):
            more, fragments = parser.add(text[at : at + size])
            shown += more
            for each in fragments:
                assert bool(each.name) == (each.index not in calls)
                name, arguments = calls.get(each.index, (each.name, ""))
                calls[each.index] = (name, arguments + each.arguments)
        assert list(calls) == list(range(len(calls)))
        readings.append((shown + parser.finish(), list(calls.values())))
    assert all(reading == readings[0] for reading in readings)
    return readings[0]


@pytest.mark.parametrize(
    ("format", "text", "shown", "calls"),
    [
        (HERMES, f"Sure.\n{hermes('f', TRICKY)}\n{hermes('g')}\n", "Sure.", [("f", TRICKY), ("g", "{}")]),
        (HERMES, f"{hermes('f')} Done. ", "Done. ", [("f", "{}")]),
        (HERMES, f"One.\n{hermes('f')}\n{hermes('f')}\nTwo.", "One.\n\nTwo.", [("f", "{}")] * 2),
        (HERMES, '<tool_call>{"arguments": "{\\"a\\": 1}", "name": "g"}', "", [("g", '{"a": 1}')]),
        (HERMES, '<tool_call>{"name": "g"}</tool_call>', "", [("g", "{}")]),
        (HERMES, hermes("h") + hermes("f"), hermes("h"), [("f", "{}")]),
        (
            MISTRAL_LIST,
            "So. " + MISTRAL_LIST.spell([("f", TRICKY), ("g", "{}")]),
            "So.",
            [("f", TRICKY), ("g", "{}")],
        ),
        (MISTRAL_LIST, '[TOOL_CALLS][{"name": "f", "arguments": {}, "id": "1"}]\n\nOK', "OK", [("f", "{}")]),
        (LLAMA_3, f" {llama('f', TRICKY)}; {llama('g')}\n", "", [("f", TRICKY), ("g", "{}")]),
    ],
)
def test_calls_are_found(format, text, shown, calls):
    assert parse_every_way(text, format) == (shown, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, "a < b, <tool_ca"),
        (HERMES, "Write <tool_call> to call. "),
        (HERMES, "So: " + hermes("f", '{"a": 1,}')),
        (HERMES, hermes("f", '{"a": NaN}')),
        (HERMES, hermes("f", "[1]")),
        (HERMES, hermes("f", '{"a": "cut')),
        (HERMES, '<tool_call>{"name": ["f"]}'),
        (LLAMA_3, '{"name": "f"} is a name'),
        (LLAMA_3, "Like " + llama("f")),
        (LLAMA_3, " \n"),
        (MISTRAL_LIST, "[TOOL_CALLS] [1, 2]"),
        (MISTRAL_LIST, MISTRAL_LIST.spell([("h", "{}"), ("i", "{}")])),
    ],
)
def test_anything_else_stays_text(format, text):
    assert parse_every_way(text, format) == (text, [])


@pytest.mark.parametrize(("format", "write"), [(HERMES, hermes), (LLAMA_3, llama)])
def test_required_calls_are_passed_on_as_they_grow(format, write):
    text = write("f", TRICKY) + format.separator + write("g")
    assert parse_every_way(text, format, "required") == ("", [("f", TRICKY), ("g", "{}")])
    assert parse_every_way(format.head("g") + '{"cut', format, "required") == ("", [("g", '{"cut')])
    assert parse_every_way(text, format, parallel=False) == ("", [("f", TRICKY)])


@pytest.mark.parametrize(
    ("tools", "choice", "message"),
    [
        ("f", None, "tools must be a list"),
        (TOOLS * 65, None, "at most 128"),
        (TOOLS * 2, None, r"tools\[2\] repeats"),
        ([{"type": "web_search"}], None, r"tools\[0\] must be like"),
        ([{"name": "f", "input_schema": {"type": "object"}}], None, "call that 'parameters'"),
        ([{"name": 'a"b'}], None, "needs a name"),
        ([{"name": "a", "parameters": {"type": "array"}}], None, "of an object"),
        ([], "required", "no tools"),
        (TOOLS, "any", "tool_choice must be"),
        (TOOLS, {"type": "function", "function": {"name": "h"}}, "not among the tools"),
    ],
)
def test_bad_tools_are_refused(tools, choice, message):
    with pytest.raises(RequestError, match=message):
        read_tools(tools, choice, None, HERMES)


def test_a_template_that_knows_tools_gets_them_and_sets_the_format(tmp_path):
    template = ChatTemplate(HuggingFaceSource(tmp_path), KNOWS_TOOLS)
    assert template.tool_support({}).format is LLAMA_3
    in_tags = KNOWS_TOOLS.replace('{"name"', '<tool_call>{"name"').replace('"parameters"', '"arguments"')
    assert ChatTemplate(HuggingFaceSource(tmp_path), in_tags).tool_support({}).format is HERMES
    text = template.render(HISTORY, toolset=read_tools(TOOLS, None, None, LLAMA_3))
    calls = llama("f", '{"x": "é"}') * 2
    assert text == f"{json.dumps(TOOLS)}|user|assistant{calls}|tool|tool"


@pytest.mark.parametrize("list_start", [" [", "["])
def test_a_template_that_lists_calls_gets_ids_of_nine_characters(tmp_path, list_start):
    template = ChatTemplate(
        HuggingFaceSource(tmp_path),
        "{% for m in messages %}{% for call in m.tool_calls %}[TOOL_CALLS]"
        + list_start
        + "{{ call.function | tojson }}"
        "|{{ call.id }}|{% endfor %}{% if m.role == 'tool' %}|{{ m.tool_call_id }}|{% endif %}{% endfor %}",
    )
    assert template.tool_support({}).format.frame == ("[TOOL_CALLS]" + list_start, "]")
    ids = template.render(HISTORY).split("|")[1::2]
    assert ids == [ids[0]] * 4 and len(ids[0]) == 9 and ids[0].isalnum()
    assert HISTORY[2]["tool_call_id"] == HISTORY[1]["tool_calls"][0]["id"] == "1"


def test_a_template_that_ignores_tools_is_told_in_messages(smol_folder):
    template = ChatTemplate(HuggingFaceSource(smol_folder))
    toolset = read_tools(TOOLS, None, None, template.tool_support({}).format)
    text = template.render([{"role": "system", "content": "Be brief."}, *HISTORY], toolset=toolset)
    system, _, assistant, results, _ = text.split("<|im_end|>\n")
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert all(json.dumps(tool) in system for tool in TOOLS)
    assert assistant == "<|im_start|>assistant" + ("\n" + hermes("f", '{"x": "é"}')) * 2
    returned = "".join(f"\n<tool_response>\n{result}\n</tool_response>" for result in ("one", "two"))
    assert results.startswith(f"<|im_start|>user{returned}\n\nIf that is all you need")
    assert "does g" in template.render(HISTORY[:1], toolset=toolset)
    with pytest.raises(RequestError, match=r"messages\[0\].tool_calls"):
        template.render([{"role": "assistant", "tool_calls": "f"}])


@pytest.mark.parametrize(
    ("choice", "schema", "reminder"),
    [
        ("auto", None, "in plain words"),
        ("auto", {"title": "Größe"}, "as JSON"),
        ("required", None, "what f returned. Do not repeat"),
    ],
)
def test_a_taught_model_is_told_what_may_follow_results_and_its_prompt_only_grows(
    smol_folder, choice, schema, reminder
):
    template = ChatTemplate(HuggingFaceSource(smol_folder))
    toolset = replace(read_tools(TOOLS, choice, None, HERMES), answer_schema=schema)
    chats = HISTORY[:1], HISTORY, HISTORY + HISTORY[1:]
    first, second, third = (template.render(chat, toolset) for chat in chats)
    assert second.startswith(first) and third.startswith(second)
    assert [text.count(reminder) for text in (first, second, third)] == [0, 1, 2]
    assert third.count('{"title": "Größe"}') == (schema is not None)


def test_a_tool_that_says_it_is_not_strict_is_shown_as_one_that_does_not_say():
    says = [tool | {"function": tool["function"] | {"strict": False}} for tool in TOOLS]
    assert read_tools(says, None, None, HERMES).definitions == TOOLS
    assert says[0]["function"]["strict"] is False


def test_a_template_with_tools_of_its_own_gets_no_reminder(tmp_path):
    template = ChatTemplate(
        HuggingFaceSource(tmp_path), KNOWS_TOOLS.replace("m.role }}", "m.role }}{{ m.content }}")
    )
    text = template.render(HISTORY, read_tools(TOOLS, None, None, LLAMA_3))
    assert text.endswith("|toolone|tooltwo")
