"""The `structural_tag` of an Edge-LLM request, which has XGrammar's layout, as a Lark grammar.

We read its form for tool calls: free text in which a trigger, once written, must go on as one of the tags.
"""

import json
from functools import cached_property
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from fleetwing.errors import RequestError
from fleetwing.protocols.common.json_text import JsonError, parse_json
from fleetwing.protocols.common.validation import Items, JsonObject, excerpt

_Text = Annotated[str, Field(min_length=1)]


class _Format(JsonObject):
    """A part of a structural tag. Its type is checked first, since the keys depend on it."""

    allows_own_keys = False

    @model_validator(mode="before")
    @classmethod
    def _is_of_a_known_type(cls, fields: Any) -> Any:
        known = get_args(cls.model_fields["type"].annotation)
        if isinstance(fields, dict) and (kind := fields.get("type", known[0])) not in known:
            supported = " or ".join(known)
            raise ValueError(f"this release supports only {supported} here, not {excerpt(kind)}; use ebnf")
        return fields


class _Content(_Format):
    """What stands between a tag's two ends."""

    type: Literal["json_schema", "any_text"]
    json_schema: dict[str, Any] | None = None
    style: Literal["json"] = "json"

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if (self.json_schema is None) == (self.type == "json_schema"):
            raise ValueError("the type json_schema, and no other, needs the key json_schema")
        return self


class _Tag(_Format):
    """One way for a trigger to go on."""

    type: Literal["tag"] = "tag"
    begin: _Text
    content: _Content
    end: _Text


class _TriggeredTags(_Format):
    """Free text, with tags in it."""

    type: Literal["triggered_tags"]
    triggers: Annotated[Items[_Text], Field(min_length=1)]
    tags: Annotated[Items[_Tag], Field(min_length=1)]
    at_least_one: bool = False  # The reply opens with a tag.
    stop_after_first: bool = False

    @model_validator(mode="after")
    def _each_tag_has_a_trigger(self) -> Self:
        for tag in self.tags:
            if sum(map(tag.begin.startswith, self.triggers)) != 1:
                raise ValueError(f"exactly one of the triggers should begin the tag {excerpt(tag.begin)}")
        for trigger in self.triggers:
            if not any(tag.begin.startswith(trigger) for tag in self.tags):
                raise ValueError(f"the trigger {excerpt(trigger)} begins no tag")
        return self

    @cached_property
    def lark(self) -> str:
        from fleetwing.frontend.structured.lark_rules import ANY_TEXT  # It loads llguidance.
        from fleetwing.frontend.structured.patterns import lark_literal

        rules, opening, triggered = [], [], []
        for index, trigger in enumerate(self.triggers):
            rules.append(f"trigger_{index}[lazy]: {ANY_TEXT} {lark_literal(trigger)}")
        for index, tag in enumerate(self.tags):
            if tag.content.json_schema is None:
                rules.append(f"body_{index}[lazy]: {ANY_TEXT} {lark_literal(tag.end)}")
            else:
                rules.append(f"body_{index}: {_json_rule(tag.content.json_schema)} {lark_literal(tag.end)}")
            at = next(at for at, trigger in enumerate(self.triggers) if tag.begin.startswith(trigger))
            rest = tag.begin.removeprefix(self.triggers[at])
            opening.append(f"{lark_literal(tag.begin)} body_{index}")
            triggered.append(f"trigger_{at} {lark_literal(rest) if rest else ''} body_{index}")
        first, later = (f"({' | '.join(each)})" for each in (opening, triggered))
        if self.stop_after_first:
            start = first if self.at_least_one else f"{later} | {ANY_TEXT}"
        else:
            start = f"{first * self.at_least_one} {later}* {ANY_TEXT}"
        return "\n".join([f"start: {start}", *rules])


class StructuralTag(_Format):
    """The value of `structural_tag`: an object, or the JSON text of one."""

    type: Literal["structural_tag"] = "structural_tag"
    format: _TriggeredTags

    @model_validator(mode="before")
    @classmethod
    def _in_todays_form(cls, value: Any) -> Any:
        try:
            value = parse_json(value) if isinstance(value, str) else value
        except JsonError as error:
            raise ValueError(str(error)) from None
        match value:
            case {"structures": list(structures), "triggers": triggers}:  # XGrammar's first form
                tags = list(map(_as_tag, structures))
                return {"format": {"type": "triggered_tags", "triggers": triggers, "tags": tags}}
        return value


def _as_tag(structure: Any) -> Any:
    match structure:
        case {"schema": schema, **rest}:
            return rest | {"content": {"type": "json_schema", "json_schema": schema}}
    return structure


def _json_rule(schema: dict[str, Any]) -> str:
    from fleetwing.frontend.structured.json_schema import JSONSchema
    from fleetwing.frontend.structured.limits import Fuel, on_deep_stack

    rewritten = on_deep_stack(lambda: JSONSchema(schema, "structural_tag", Fuel()))
    if rewritten.unique_arrays:
        raise RequestError("structural_tag cannot be enforced: a tag's schema may not have uniqueItems")
    return f"%json {json.dumps(rewritten.document)}"
