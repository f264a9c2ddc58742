"""Whatever a format's grammar lets a model write, its parser reads as a call that fits the schema."""

import json
import random
from pathlib import Path
from typing import Literal

import jsonschema
import pydantic
import pytest
from support.grammars import Follower, encode
from support.real_templates import FAMILIES

from fleetwing import RequestError
from fleetwing.frontend.tools.parser import ToolCallParser


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = pydantic.Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    friends: list["Dog"] = pydantic.Field(max_length=2)


class Pets(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    note: str | None = None
    flags: set[bool] | None


def one(schema):
    return {"properties": {"x": schema}, "required": ["x"]}


# Each with arguments that a model must be able to write.
SCHEMAS = {
    "optional": (
        {"properties": {"b": {"type": "string"}, "a": {"type": "integer"}, "a b": {"type": "boolean"}}},
        [{}, {"a": 1}, {"b": 'x "\\\n<', "a b": True}, {"b": ""}],
    ),
    "open": (
        {"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "boolean"}},
        [{"a": 1, "ab": True}],
    ),
    "any": ({"type": "object"}, [{"k": "text", "l": [1, {"m": None}], "n": 2.5}]),
    "enum": (
        one({"enum": ["a", "ab", 1, 12, None, True]}),
        [{"x": each} for each in ("a", "ab", 1, 12, None, True)],
    ),
    "digits": (
        one({"type": "string", "enum": ["1", "22", "true", 3], "maxLength": 2}),
        [{"x": "1"}, {"x": "22"}],
    ),
    "lengths": (one({"type": "string", "minLength": 2, "maxLength": 3}), [{"x": "é\n"}]),
    "long": (one({"type": "string", "minLength": 1, "maxLength": 400}), [{"x": '<<|"</param <'}]),
    "pattern": (one({"type": "string", "pattern": "^[0-9]{2}/[a-c]$"}), [{"x": "12/a"}]),
    "alternatives": (one({"type": "string", "pattern": "^(a|b).$|^c$"}), [{"x": "aé"}, {"x": "c"}]),
    "date": (one({"type": ["string", "null"], "format": "date"}), [{"x": "2024-02-29"}, {"x": None}]),
    "uri": (one({"type": "string", "format": "uri"}), [{"x": "https://example.org/a?b=c#d"}]),
    "text or number": (one({"type": ["string", "integer"]}), [{"x": "3 cats"}, {"x": 3}]),
    "bounded": (
        one({"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 10}]}),
        [{"x": "a"}, {"x": 10}],
    ),
    "text or list": (
        one({"oneOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}, "minItems": 2}]}),
        [{"x": "a"}, {"x": ["a", "b"]}],
    ),
    "tuple": (one({"type": "array", "prefixItems": [{"type": "integer"}], "items": False}), [{"x": [1]}]),
    "unique": (one({"type": "array", "items": {"enum": ["a", "b", 1]}, "uniqueItems": True}), []),
    "either": (
        {
            "properties": {"a": {"type": "string"}, "b": {"type": "null"}},
            "anyOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        [{"a": "1"}, {"b": None}],
    ),
    "pydantic": (Pets.model_json_schema(), []),
}
NOT_JSON = ("qwen3-coder", "gemma4", "lfm2")


def calling(llm, *schemas, **options):
    tools = [{"name": name, "parameters": each} for name, each in zip(("f", "fg"), schemas, strict=False)]
    options = {"tools": tools, "tool_choice": "required", "enable_thinking": False} | options
    return Follower(llm, options), llm._runtime.renderer.toolset(options)


def drawn_calls(follower, toolset, count):
    rng = random.Random(0)
    for _ in range(count):
        if text := follower.draw(rng, favoured=b'",]})<\n1', longest=500, closings=closings(toolset.format)):
            shown, fragments = ToolCallParser(toolset).add(text)
            assert shown == "" and fragments, text
            for index in range(fragments[-1].index + 1):
                own = [each for each in fragments if each.index == index]
                yield own[0].name, json.loads("".join(each.arguments for each in own)), text


def closings(format):
    syntax = format.syntax
    return [text.encode() for key in ("after_value", "raw_quote") if (text := getattr(syntax, key, ""))]


@pytest.mark.parametrize("case", SCHEMAS)
@pytest.mark.parametrize("name", NOT_JSON)
def test_a_required_call_fits_its_schema(family_model, name, case):
    schema, examples = SCHEMAS[case]
    follower, toolset = calling(family_model(name), schema, parallel_tool_calls=False)
    calls = list(drawn_calls(follower, toolset, 8))
    assert calls
    for _, arguments, _ in calls:
        jsonschema.validate(arguments, schema, format_checker=jsonschema.FormatChecker())
    for arguments in examples:
        assert follower.accepts(toolset.format.spell([("f", arguments)])), arguments


@pytest.mark.parametrize("name", NOT_JSON)
def test_the_schemas_that_json_can_enforce_are_enforced(family_model, name):
    for case, schema in json.loads(
        (Path(__file__).parent / "schemas.json").read_text(encoding="utf-8")
    ).items():
        # A function names its parameters, so a map is tried as the value of one.
        if schema.get("type") != "object" or "patternProperties" in schema:
            schema = one(schema) | {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        follower, toolset = calling(family_model(name), schema, parallel_tool_calls=False)
        for _, arguments, text in drawn_calls(follower, toolset, 2):
            assert jsonschema.Draft202012Validator(schema).is_valid(arguments), (case, text)


@pytest.mark.parametrize("name", [*NOT_JSON, "ministral3", "granite3.3", "phi4-mini"])
def test_parallel_calls_each_fit_their_own_schema(family_model, name):
    items = {"type": "array", "items": {"enum": [1, 2]}, "minItems": 2, "maxItems": 2}
    schemas = {"f": one(items | {"uniqueItems": True}), "fg": one(items)}
    follower, toolset = calling(family_model(name), *schemas.values())
    same, different = (
        ('{"x": [1, 1]}', '{"x": [1, 2]}') if name != "gemma4" else ("{x:[1,1]}", '{"x":[1, 2]}')
    )
    if name in ("qwen3-coder", "lfm2"):
        same, different = map(json.loads, (same, different))
    repeats = '{"x":[1, 1]}' if name == "gemma4" else same
    assert follower.accepts(toolset.format.spell([("fg", same), ("f", different), ("fg", same)]))
    assert not follower.accepts(toolset.format.spell([("fg", same), ("f", repeats)]))
    serial, _ = calling(family_model(name), *schemas.values(), parallel_tool_calls=False)
    assert not serial.accepts(toolset.format.spell([("fg", same), ("fg", same)]))


@pytest.mark.parametrize("name", [*NOT_JSON, "gpt-oss", "ministral3", "granite3.3", "phi4-mini"])
def test_a_strict_tool_binds_a_call_after_free_text(family_model, name):
    llm, family = family_model(name), FAMILIES[name]
    schema = {"properties": {"city": {"type": "string"}, "days": {"type": "integer", "maximum": 5}}}
    tools = [{"name": "weather", "strict": True, "parameters": schema}, {"name": "free"}]
    follower = Follower(llm, {"tools": tools})
    lead = "<|channel|>commentary<|message|>So.<|end|><|start|>assistant" if name == "gpt-oss" else "So. "
    wrong = family.call.replace("2", "7")
    for text, is_allowed in [(family.call, True), (wrong, False), (wrong.replace("weather", "free"), True)]:
        assert follower.accepts(encode(llm, lead + text)) == is_allowed, text
    for marker, rest in llm._runtime.renderer.toolset({"tools": tools}).format.other_starts:
        assert not marker or follower.after(f"So. {marker}{rest}other") is None


@pytest.mark.parametrize("name", ["qwen3-coder", "gemma4"])
def test_a_bare_string_cannot_hold_what_ends_it(family_model, name):
    follower, toolset = calling(
        family_model(name), one({"type": "string", "minLength": 30, "maxLength": 400})
    )
    before, _, after = toolset.format.spell([("f", {"x": "@"})]).partition("@")
    assert follower.accepts(before + "a" * 30 + after)
    assert follower.after(before + "a" + closings(toolset.format)[0].decode()) is None


def test_what_a_syntax_cannot_say_is_refused_or_written_as_json(family_model):
    schema = {"properties": {"a": {"type": "null"}}, "additionalProperties": False, "minProperties": 1}
    with pytest.raises(RequestError, match=r"The tool 'f' cannot be enforced: .* minProperties"):
        calling(family_model("qwen3-coder"), schema)
    follower, toolset = calling(family_model("gemma4"), schema, parallel_tool_calls=False)
    assert [arguments for _, arguments, _ in drawn_calls(follower, toolset, 1)] == [{"a": None}]
    for name in NOT_JSON:
        with pytest.raises(RequestError, match="The tool 'f' cannot be enforced at 'x'"):
            calling(family_model(name), one({"not": {"type": "null"}}))
