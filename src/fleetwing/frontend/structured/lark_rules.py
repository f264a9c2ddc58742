"""The rules of one grammar in llguidance's Lark, as they are collected."""

import json
import re
from collections.abc import Mapping
from typing import Any

from fleetwing.frontend.structured.json_schema import JSONSchema, SchemaNode
from fleetwing.frontend.structured.limits import Fuel, charge_lark
from fleetwing.frontend.structured.patterns import lark_literal

ANY_TEXT = "/(?s:.*)/"


class LarkRules:
    """A Lark grammar that is being written.

    Each method adds a rule, a terminal or an inner grammar, and returns the text that refers to it.
    """

    def __init__(self, structural_ids: Mapping[str, int], fuel: Fuel) -> None:
        """`structural_ids`: the tokens that a literal names by their ids, and that no free text holds."""
        self.fuel = fuel
        self.schemas: list[JSONSchema] = []
        self._ids = structural_ids
        self._structure = re.compile(f"({'|'.join(map(re.escape, structural_ids)) or '(?!)'})")
        self._lines: list[str] = []
        self._parts: list[dict[str, Any]] = []
        self._names: dict[tuple[str, str], str] = {}  # by kind and definition, so that none is there twice

    def grammar(self, start: str) -> str:
        lark = "\n".join([f"start: {start}", *self._lines])
        return json.dumps({"grammars": [{"lark_grammar": lark}, *self._parts]})

    def literal(self, text: str) -> str:
        pieces = filter(None, self._structure.split(text))
        return " ".join(
            f"<[{self._ids[each]}]>" if each in self._ids else lark_literal(each) for each in pieces
        )

    def through(self, text: str) -> str:
        """Any text, up to and with the first place where this one comes."""
        if self._structure.match(text):
            return f"{ANY_TEXT} {self.literal(text)}"
        return self.lazy(f"{ANY_TEXT} {lark_literal(text)}")

    def rule(self, body: str) -> str:
        return self._named("rule_{}", "", body)

    def lazy(self, body: str) -> str:
        return self._named("lazy_{}", "[lazy]", body)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL_{}", "", body)

    def reserve(self) -> str:
        """The name of a rule that will refer to itself, for `define`."""
        name = f"ahead_{len(self._names)}"
        return self._names.setdefault((name, ""), name)

    def define(self, name: str, body: str) -> None:
        self.fuel.burn(20 + len(body) / 10, "parameters")
        self._lines.append(f"{name}: {body.strip() or json.dumps('')}")

    def schema(self, schema: SchemaNode, label: str) -> JSONSchema:
        """Rewrites a schema, and keeps it to be blamed for a fault."""
        self.schemas.append(JSONSchema(schema, label, self.fuel))
        return self.schemas[-1]

    def json(self, document: SchemaNode) -> str:
        return self._part(json_schema=document)

    def lark(self, lark: str) -> str:
        charge_lark(lark, self.fuel)
        return self._part(lark_grammar=lark)

    def _named(self, pattern: str, attributes: str, body: str) -> str:
        if (pattern, body) not in self._names:
            self._names[pattern, body] = name = pattern.format(len(self._names))
            self.define(name + attributes, body)
        return self._names[pattern, body]

    def _part(self, **definition: object) -> str:
        if (key := ("part", json.dumps(definition))) not in self._names:
            self._names[key] = name = f"part_{len(self._parts)}"
            self._parts.append({"name": name, **definition})
        return f"@{self._names[key]}"
