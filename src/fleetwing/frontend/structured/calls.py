"""The grammar of tool calls, in any `ToolCallFormat`."""

from typing import Any

from fleetwing.frontend.structured.lark_rules import ANY_TEXT, LarkRules
from fleetwing.frontend.structured.parameters import parameter_grammar
from fleetwing.frontend.structured.unique_items import (
    ParameterTracker,
    Tracker,
    UniqueItemsSchema,
    UniqueItemsTracker,
)
from fleetwing.frontend.text.tags import HARMONY_REASONING, Tags
from fleetwing.frontend.tools.formats import HARMONY, JsonSyntax, LiteralSyntax
from fleetwing.frontend.tools.toolset import Toolset

_MAY_ADD_PROPERTIES = {
    "additionalProperties",
    "patternProperties",
    "minProperties",
    "allOf",
    "anyOf",
    "oneOf",
    "$ref",
}


class CallGrammar:
    """The rules for calls to a request's tools."""

    def __init__(self, rules: LarkRules, toolset: Toolset, *, is_optional: bool) -> None:
        """Where a call `is_optional`, a tool that is not strict takes any arguments."""
        self._rules = rules
        self._format = format = toolset.format
        # For the head of each call, the schemas with unique arrays by the text between it and their JSON.
        self._unique: dict[bytes, dict[bytes, UniqueItemsSchema]] = {}
        named = []
        for name, parameters in toolset.callable.items():
            is_bound = not is_optional or name in toolset.strict
            arguments = self._arguments(name, _closed(parameters if is_bound else {}))
            named.append(f"{rules.literal(name + format.name.closing)} {arguments}")
        # These two begin at the first name.
        self._call = rules.rule(f"({' | '.join(named)}) {rules.literal(format.tail)}")
        more = f"({rules.literal(format.separator + format.name.opening)} {self._call})*"
        self._calls = rules.rule(
            f"{self._call} {more * toolset.parallel} {rules.literal(format.frame.closing)}"
        )

    def alone(self) -> str:
        return f"{self._rules.literal(''.join(self._format.starts[0]))} {self._calls}"

    def within_text(self, thinking: Tags | None) -> str:
        """Free text in which any call, once begun, must be completed."""
        rules, format = self._rules, self._format
        if format is HARMONY:
            remark = f"{rules.literal('<|channel|>commentary<|message|>')} {rules.through(format.separator)}"
            return (
                f"({remark})? ({rules.literal(HARMONY_REASONING.answer_opening)} {ANY_TEXT} | {self.alone()})"
            )
        if not format.marker:
            # Keys come in any order and may be escaped, so no opening of an object is safe to leave free.
            prose = rf"/\s*[^\s\{format.starts[0].rest[0]}](?s:.*)/"
            if thinking is not None:  # Or prose would swallow the reasoning, and a call after it.
                prose += rf" & ~(/\s*/ {rules.literal(thinking.opening)} {ANY_TEXT})"
            return f"{rules.terminal(prose)} | {self.alone()}"
        starts = [
            f"{rules.through(marker)} {rules.literal(rest)}" for marker, rest in format.starts if marker
        ]
        return f"(({' | '.join(starts)}) {self._calls if format.frame.opening else self._call})* {ANY_TEXT}"

    def tracker(self) -> Tracker | None:
        """The tracker that enforces `uniqueItems` in the calls' arguments, if any schema has that."""
        if not any(self._unique.values()):
            return None
        if isinstance(syntax := self._format.syntax, JsonSyntax):
            return UniqueItemsTracker({head: each[b""] for head, each in self._unique.items() if each})
        opening, separator = (
            (syntax.brackets.opening, syntax.separator) if isinstance(syntax, LiteralSyntax) else ("", "")
        )
        trackers = {
            head + opening.encode(): UniqueItemsTracker(each, text=separator.encode())
            for head, each in self._unique.items()
        }
        return ParameterTracker(trackers)

    def _arguments(self, name: str, parameters: dict[str, Any]) -> str:
        format, schema = self._format, self._rules.schema(parameters, f"The tool {name!r}")
        if isinstance(format.syntax, JsonSyntax):
            rule, unique = (
                self._rules.json(schema.document),
                {"": schema.root} if schema.unique_arrays else {},
            )
        else:
            rule, unique = parameter_grammar(self._rules, schema, format.syntax)
        head = format.head(name)
        if format.other_starts:  # Then a call may lack the marker.
            head = head.removeprefix(format.marker).lstrip()
        self._unique[head.encode()] = {
            key.encode(): UniqueItemsSchema(schema, node) for key, node in unique.items()
        }
        return rule


def _closed(parameters: dict[str, Any]) -> dict[str, Any]:
    """A function's schema, without the undeclared arguments that it has no use for but rarely forbids."""
    declared, required = parameters.get("properties"), parameters.get("required", [])
    lists_all = (
        isinstance(declared, dict)
        and isinstance(required, list)
        and all(str(name) in declared for name in required)
    )
    if lists_all and not _MAY_ADD_PROPERTIES & parameters.keys():
        return parameters | {"type": "object", "additionalProperties": False}
    return parameters | {"type": "object"}
