"""Calls in the formats whose arguments are not JSON or whose names stand apart, however the text is cut."""

import json
import random
from copy import copy

import pytest

from fleetwing.frontend.text.tags import CALL_SIGN
from fleetwing.frontend.tools.formats import (
    FORMATS,
    GEMMA_4,
    GRANITE_3,
    HARMONY,
    LFM2,
    MISTRAL,
    PHI_4,
    QWEN_XML,
)
from fleetwing.frontend.tools.parser import ToolCallParser
from fleetwing.frontend.tools.toolset import read_tools

TYPES = {
    "s": {"type": "string"},
    "i": {"$ref": "#/$defs/count"},
    "b": {"type": "boolean"},
    "a": {"type": "array"},
    "o": {"type": "object"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "digit": {"enum": ["1", "2"]},
}
SCHEMA = {"properties": TYPES, "$defs": {"count": {"type": "integer"}}}
TOOLS = [{"name": "f", "parameters": SCHEMA}, {"name": "f.g"}]
Q = '<|"|>'


def parse(pieces, format, choice="auto", tools=TOOLS):
    parser, shown, calls = ToolCallParser(read_tools(tools, choice, None, format)), "", {}
    for piece in pieces:
        copy(parser).add('"}] ' + piece)  # A fork must leave it as it is.
        more, fragments = parser.add(piece)
        shown += more
        for each in fragments:
            assert bool(each.name) == (each.index not in calls)
            name, arguments = calls.get(each.index, (each.name, ""))
            calls[each.index] = (name, arguments + each.arguments)
    return shown + parser.finish(), list(calls.values())


def parse_every_way(text, format, choice="auto"):
    shown, calls = whole = parse([text], format, choice)
    for pieces in (text, *((text[:at], text[at:]) for at in range(len(text)))):
        assert parse(pieces, format, choice) == whole
    return shown, [(name, json.loads(arguments)) for name, arguments in calls]


def xml(name="f", **values):
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>"


def python(calls):
    return f"<|tool_call_start|>[{calls}]<|tool_call_end|>"


def gemma(arguments):
    return f"<|tool_call>call:f{{{arguments}}}<tool_call|>"


@pytest.mark.parametrize(
    ("format", "text", "arguments"),
    [
        (QWEN_XML, xml(s=12, i=12, b="True", digit=1), {"s": "12", "i": 12, "b": True, "digit": "1"}),
        (
            QWEN_XML,
            xml(a="['x', None]", o='{"k": 1.5}', i="many"),
            {"a": ["x", None], "o": {"k": 1.5}, "i": "many"},
        ),
        (QWEN_XML, xml(maybe="None", other=3, more='"x"'), {"maybe": None, "other": 3, "more": '"x"'}),
        (
            QWEN_XML,
            xml(maybe=3, s='\n a "</parameter>" \\\n'),
            {"maybe": "3", "s": '\n a "</parameter>" \\\n'},
        ),
        (
            QWEN_XML,
            "<function=f><parameter=s>x</parameter><parameter=maybe></parameter></function>",
            {"s": "x", "maybe": ""},
        ),
        (
            GEMMA_4,
            gemma(f'a:[1,-2.5e3,{{k:null}},[]],s:{Q}a "b",\\n\n<|{Q}'),
            {"a": [1, -2500, {"k": None}, []], "s": 'a "b",\\n\n<|'},
        ),
        (
            GEMMA_4,
            gemma(f'{Q}a b{Q}: true, "s":"x\\ty", my-key:{Q}{Q}'),
            {"a b": True, "s": "x\ty", "my-key": ""},
        ),
        (
            LFM2,
            python("f(s='it's', b=False, a=(1, .5,), o={'k': None},)"),
            {"s": "it's", "b": False, "a": [1, 0.5], "o": {"k": None}},
        ),
        (
            LFM2,
            python(r"f(s='\'\x41\d\u00e9\U0001f600\\', maybe=" + '"""a\n"b", c""")'),
            {"s": "'A\\dé😀\\", "maybe": 'a\n"b", c'},
        ),
        (MISTRAL, '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"s": "[TOOL_CALLS]"}', {"s": "[TOOL_CALLS]"}),
        (GRANITE_3, '<tool_call>[{"arguments": {"i": 1}, "name": "f"}]', {"i": 1}),
        (PHI_4, ' [{"name": "f", "arguments": {}}]', {}),
    ],
)
def test_arguments_are_read(format, text, arguments):
    assert parse_every_way(text, format) == ("", [("f", arguments)])


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (QWEN_XML, xml("h", s="x")),
        (QWEN_XML, "So: " + xml(s="x")[:-30]),
        (QWEN_XML, xml(s="x").replace("<parameter", "<argument")),
        (QWEN_XML, '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        (GEMMA_4, gemma("s:bare words")),
        (GEMMA_4, gemma("i:NaN")),
        (LFM2, python("f(1)")),
        (LFM2, python("f(i=1 + 1)")),
        (LFM2, python("f(a=[1, 2))")),
        (MISTRAL, '[TOOL_CALLS]f[ARGS]{"i": 1,}'),
        (MISTRAL, "[TOOL_CALLS]f is a tool"),
        (GRANITE_3, "[A link](f)"),
        (GRANITE_3, '[{"name": "f"}]'),
    ],
)
def test_anything_else_stays_text(format, text):
    assert parse_every_way(text, format) == (text, [])


def test_a_call_without_its_marker_stays_text_where_a_grammar_should_have_bound_it():
    text = '[{"name": "f", "arguments": {}}]'
    assert parse([text], GRANITE_3, tools=[TOOLS[0] | {"strict": True}]) == (text, [])


def test_what_follows_a_list_is_no_part_of_it():
    assert parse_every_way(python("f()") + ", f(i=1)", LFM2) == (", f(i=1)", [("f", {})])


@pytest.mark.parametrize("format", [*FORMATS, HARMONY], ids=lambda format: format.title)
def test_what_a_format_writes_it_reads(format):
    tricky = "a \"b\" 'c', \\ é\n<x>{[(" + "".join(format.tags).replace("</parameter>", "").replace(
        "</arg_value>", ""
    )
    arguments = {"s": tricky, "i": -3, "b": False, "a": [1.5, None, {"k y": [True]}], "o": {}, "maybe": None}
    calls = [("f", arguments), ("f.g", {})]
    text = format.spell(calls)
    if format is HARMONY:  # Its `ChannelParser` takes out what is between messages.
        text = CALL_SIGN + text.replace(format.separator + format.marker, CALL_SIGN + format.marker)
    lead, gap = "Sure." if format.marker else "", "" if format is HARMONY else "\n"
    assert parse_every_way(f"{lead}{gap}{text}\n", format) == (lead, calls)
    assert parse_every_way(text, format, "required") == ("", calls)

    # A required call that is cut short gives a start of its arguments, and a long string as it grows.
    whole = parse([text], format, "required")[1][0][1]
    cut = parse([text[: text.index("é")]], format, "required")[1][0][1]
    assert whole.startswith(cut) and "'c'" in cut


@pytest.mark.parametrize(
    "format", [QWEN_XML, GEMMA_4, LFM2, MISTRAL, GRANITE_3], ids=lambda format: format.title
)
def test_damaged_calls_are_read_alike_however_they_are_cut(format):
    rng = random.Random(0)
    text = format.spell([("f", {"s": "x\\", "a": [1, {"k": True}]}), ("f.g", {})]) * 2
    for _ in range(150):
        start, other = rng.randrange(len(text)), rng.randrange(len(text))
        damaged = text[:start] + text[other : other + rng.randrange(12)] + text[start + rng.randrange(6) :]
        shown, calls = parse([damaged], format)
        assert parse(damaged, format) == (shown, calls), damaged
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
