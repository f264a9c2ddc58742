"""What Pydantic and Zod emit is enforced. The oracles are Pydantic, `jsonschema` and `re`."""

import datetime
import enum
import fractions
import ipaddress
import itertools
import json
import random
import re
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from support.grammars import ASK, Follower

from fleetwing import RequestError, SamplingParams

BOOLEAN = {"type": "boolean"}


def written(value):
    return json.dumps(value, ensure_ascii=False)


def drawn(follower, count=5):
    rng = random.Random(0)
    replies = [reply for _ in range(count) if (reply := follower.draw(rng)) is not None]
    assert replies
    return replies


class Colour(enum.StrEnum):
    RED = "red"
    REDDISH = "reddish"


class Cat(pydantic.BaseModel, extra="forbid", frozen=True):
    kind: Literal["cat"] = "cat"
    coats: frozenset[Colour] = frozenset()


class Dog(pydantic.BaseModel, extra="forbid", frozen=True):
    kind: Literal["dog", "puppy"] = "dog"
    coats: tuple[Colour, ...] = ()


Pet = Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
UUID = "123e4567-e89b-42d3-a456-426614174000"


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (pydantic.UUID4, UUID, UUID.replace("-42", "-12")),
        (Path, "/tmp/é.txt", ""),
        (datetime.datetime, "2024-02-29T23:59:59.5+01:00", "2023-02-29T00:00:00Z"),
        (datetime.time, "07:00:00Z", "23:59:60Z"),
        (fractions.Fraction, "-1/3", "1/0"),
        (pydantic.IPvAnyAddress, "fe80::1", "1.2.3.256"),
        (pydantic.IPvAnyInterface, "10.0.0.1/8", "10.0.0.1/33"),
        (ipaddress.IPv4Network, "172.16.0.0/12", "172.17.0.0/12"),
        (ipaddress.IPv6Network, "fe80::/10", "fe90::/10"),
        (pydantic.Base64Bytes, "aGk=", "aGk"),
        (pydantic.SecretStr, "a", 1),
        (set[int], [1234567890123456789, 1234567890123456788, 1, 12], [1, 12, 1]),
        (set[str], ["ab", "a", ""], ["a", "a"]),
        (pydantic.conset(Colour, min_length=2), ["reddish", "red"], ["red", "red"]),
        (set[frozenset[bool]], [[True], [False], []], [[True, True]]),
        (dict[Colour, bool], {"reddish": True}, {"blue": True}),
        (dict[pydantic.UUID4, bool], {UUID: True}, {"a": True}),
        (Pet, {"kind": "dog", "coats": ["red", "red"]}, {"coats": []}),
        (list[Pet], [{"kind": "puppy"}, {"kind": "cat"}], [{"kind": "cat", "coats": ["red", "red"]}]),
        (pydantic.constr(pattern=r"(?i)^ab$"), "aB", "abc"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_pydantic_reads_whatever_its_schema_lets_a_model_write(bytewise, annotation, good, bad):
    adapter = pydantic.TypeAdapter(annotation)
    schema = adapter.json_schema()
    follower = Follower(bytewise, json_schema=schema)
    assert (follower.accepts(written(good)), follower.accepts(written(bad))) == (True, False)
    for reply in [written(good), *drawn(follower)]:
        adapter.validate_json(reply)
        jsonschema.validate(json.loads(reply), schema)


def record(names, **more):
    return {"type": "object", "propertyNames": names, "additionalProperties": BOOLEAN} | more


def string(**keywords):
    return {"type": "string"} | keywords


# In the shapes of Zod 4's `toJSONSchema`, or of zod-to-json-schema for Zod 3.
ZOD = {
    "record": (record(string()), {"any key": True}, {"a": 1}),
    "record of an enum": (
        record(string(enum=["a", "b"]), required=["a", "b"]),
        {"a": True, "b": False},
        {"a": True},
    ),
    "partial record": (record(string(enum=["a", "b"])), {"b": True}, {"c": True}),
    "record of a pattern": (record(string(maxLength=4, pattern="^x-")), {"x-é": True}, {"x-abc": True}),
    "record of a union": (
        record({"anyOf": [string(const="a"), string(format="starts_with", pattern="^q.*")]}),
        {"a": True, "qr": True},
        {"ab": True},
    ),
    "several checks": (
        string(
            maxLength=9, format="includes", allOf=[{"pattern": "^a.*"}, {"pattern": ".*b$"}, {"pattern": "c"}]
        ),
        "a-c-b",
        "ab",
    ),
    "lookaheads": (
        string(minLength=4, maxLength=6, pattern=r"^(?=.*[A-Z])(?=.*\d)(?!.*\s).+$"),
        "a1B!",
        "a1B !",
    ),
    "email": (
        string(format="email", pattern=r"^(?!\.)(?!.*\.\.)[a-z.]{0,4}[a-z]@[a-z]{1,3}\.[a-z]{2}$"),
        "a.b@c.de",
        "a..b@c.de",
    ),
    "jwt": (string(format="jwt", maxLength=20), "e30.e30.c2ln", "e30"),
    "float64": (
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        -1.5,
        "1",
    ),
    "never": (
        {"type": "object", "properties": {"a": {"not": {}}, "b": BOOLEAN}, "additionalProperties": False},
        {"b": True},
        {"a": True},
    ),
    "shared": (
        {
            "type": "object",
            "properties": {
                "x": {"type": "array", "items": BOOLEAN, "uniqueItems": True},
                "y": {"$ref": "#/properties/x"},
            },
            "additionalProperties": False,
        },
        {"x": [True], "y": [True, False]},
        {"y": [True, True]},
    ),
}


@pytest.mark.parametrize("name", ZOD)
def test_what_zod_emits(bytewise, name):
    schema, good, bad = ZOD[name]
    follower = Follower(bytewise, json_schema=schema)
    assert (follower.accepts(written(good)), follower.accepts(written(bad))) == (True, False)
    for reply in [written(good), *drawn(follower)]:
        jsonschema.validate(json.loads(reply), schema)


@pytest.mark.parametrize(
    ("items", "values"),
    [
        ({"enum": ["a", "ab", '"],', 1, 12, None]}, ["a", "ab", '"],', 1, 12, None]),
        ({"type": "integer", "minimum": 0, "maximum": 2}, [0, 1, 2]),
        ({"type": "number", "minimum": 0, "maximum": 1}, [0, 1, 1.0, 0.5]),
        ({"type": "array", "items": BOOLEAN, "maxItems": 1}, [[], [True], [False]]),
        ({"type": "object", "properties": {"a": BOOLEAN}, "additionalProperties": False}, [{}, {"a": True}]),
        (string(pattern="^[aé]?$"), ["", "a", "é"]),
        ({}, [1, True, "1", {"a": 1, "b": 2}, {"b": 2, "a": 1.0}]),
    ],
    ids=range(7),
)
def test_unique_items_takes_exactly_the_valid_arrays_and_never_gets_stuck(bytewise, items, values):
    schema = {"type": "array", "items": items, "uniqueItems": True}
    follower, oracle = Follower(bytewise, json_schema=schema), jsonschema.Draft202012Validator(schema)
    for array in map(list, itertools.product(values, repeat=2)):
        assert follower.accepts(written(array)) == oracle.is_valid(array), array
    rng = random.Random(0)
    for reply in filter(None, (follower.draw(rng, b'",01', 60) for _ in range(10))):
        oracle.validate(json.loads(reply))


def test_a_pattern_that_nothing_can_match_allows_no_character(bytewise):
    schema = record({"enum": ["a", "c"]}, patternProperties={"a": BOOLEAN, "b": BOOLEAN})
    follower = Follower(bytewise, json_schema=schema)
    assert [key for key in "ab\ud7ff\ue000" if follower.accepts(written({key: True}))] == ["a"]


def test_digits_past_a_floats_precision_make_no_new_item(bytewise):
    follower = Follower(bytewise, json_schema={"type": "array", "uniqueItems": True})
    assert follower.accepts("[9007199254740992, 9007199254740993, 1, 1.000000000000001]")
    assert follower.after("[1, 1.00000000000000000") is None


@pytest.mark.parametrize("search", [{"n": 4, "temperature": 1.0}, {"beam_width": 3, "n": 3}])
def test_unique_items_holds_in_a_call_with_real_tokens(tiny, search):
    names = {
        "type": "array",
        "items": {"enum": ["red", "reddish", "green"]},
        "uniqueItems": True,
        "minItems": 3,
    }
    tools = [{"name": "paint", "parameters": {"properties": {"with": names}, "required": ["with"]}}]
    params = SamplingParams(max_tokens=80, seed=0, **search)
    [result] = tiny.chat(ASK, params, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert len(result.outputs) == search["n"]
    for output in result.outputs:
        assert sorted(json.loads(output.tool_calls[0].arguments)["with"]) == ["green", "red", "reddish"]


def test_unique_items_is_not_sought_in_the_reasoning(bytewise):
    follower = Follower(bytewise, chat={}, json_schema={"type": "array", "uniqueItems": True})
    assert follower.accepts("<think>[1, 1]</think>[1, 2]")
    assert not follower.accepts("<think>[1, 2]</think>[1, 1]")
    assert not follower.accepts("[1, 1]")


def draw_pattern(rng, depth):
    """In the syntax that JavaScript and Python share."""
    if not depth:
        return rng.choice(["a", "a", "1", "-", ".", r"\d", r"\w", r"\W", "[^a]", r"[\d-]", "^", "$", r"\b"])
    one, other = (draw_pattern(rng, rng.randrange(depth)) for _ in range(2))
    sign = rng.choice(["?", "*", "+?", "{2}", "{1,2}"])
    shapes = [one + other, f"({one}|{other})", f"(?:{one}){sign}", f"(?={one}){other}", f"(?!{one}){other}"]
    return rng.choice([one + other, *shapes])


def check_drawn_pattern(llm, seed):
    rng = random.Random(seed)
    pattern = rng.choice(["", "^"]) + draw_pattern(rng, 4) + rng.choice(["", "$"])
    texts = ["".join(each) for length in range(4) for each in itertools.product("a1-", repeat=length)]
    expected = {text for text in texts if re.search(pattern, text)}
    follower = Follower(llm, json_schema={"anyOf": [string(pattern=pattern), {"type": "null"}]})
    assert {text[1:-1] for text in follower.sentences('"a1-', 5)} == expected, pattern
    return 0 < len(expected) < len(texts)


def test_random_patterns_match_exactly_what_python_finds(bytewise):
    assert sum(check_drawn_pattern(bytewise, seed) for seed in range(100)) > 40


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\/[\w-]+\/\u00e9\u{1F99C}\ud83e\udd9c$", "/a-b/é🦜🦜", "/é/é🦜🦜"),
        (r"^(?<year>\d{2})[^]\cJ[[]{}$", "24\n\n[{}", "٢٤\n\n[{}"),
        (r"(^\p{Lu}+$)|(^[\p{Script=Greek}.]$)", "ÉA", "é"),
        (r"\A(?!a)\w+\Z", "ba", "ab"),
        (r'^["\\]\s.$', '"\u2003\\', '" \n'),
    ],
    ids=range(5),
)
def test_syntax_that_python_does_not_share(bytewise, pattern, good, bad):
    follower = Follower(bytewise, json_schema=string(pattern=pattern))
    assert (follower.accepts(written(good)), follower.accepts(written(bad))) == (True, False)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (string(format="isbn"), "Unknown format: isbn"),
        (string(pattern=r"(a)\1"), "backreference"),
        (string(pattern="(?<!a)b"), "lookbehind"),
        ({"contains": {}}, "contains"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
        (record({"not": {"const": "a"}}), "propertyNames"),
        ({"$ref": "#/$defs/absent"}, "absent"),
    ],
    ids=range(7),
)
def test_a_refusal_names_the_tool_and_the_field(bytewise, fault, message):
    book = {"type": "object", "properties": {"title": string(), "code": fault}}
    parameters = {
        "properties": {"books": {"type": "array", "items": {"$ref": "#/$defs/Book"}}},
        "$defs": {"Book": book},
    }
    tools = [{"name": "fine", "parameters": {}}, {"name": "order", "parameters": parameters}]
    with pytest.raises(
        RequestError, match=rf"^The tool 'order' cannot be enforced at 'books\[\]\.code': .*{message}"
    ):
        Follower(bytewise, chat={"tools": tools, "tool_choice": "required"})


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        ({"regex": "a?" * 3000}, "optional parts"),
        ({"regex": "(?i)" + r"\w" * 500}, "classes that ignore case"),
        (
            {"grammar": 'start: C\nA: "a"?\nB: ' + "A " * 50 + "\nC: " + "B " * 50},
            "C has more than 2000 optional",
        ),
        (
            {"json_schema": {"properties": dict.fromkeys(map(str, range(5000)), True)}},
            "properties in one object",
        ),
        ({"json_schema": string(pattern="^.(?=.*a.{20}$)")}, "lookaheads"),
    ],
    ids=range(5),
)
def test_what_would_take_too_long_to_compile_is_refused(bytewise, constraint, message):
    with pytest.raises(RequestError, match=message):
        Follower(bytewise, **constraint)


def test_a_long_chain_of_rules_overflows_no_stack(bytewise):
    chain = "".join(f'\nr{place}: "a" r{place + 1}' for place in range(8000))
    assert Follower(bytewise, grammar=f'start: r0{chain}\nr8000: "b"').after("aaa")
