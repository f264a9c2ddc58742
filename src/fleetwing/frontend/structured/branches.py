"""A subschema as a list of plain alternatives, for the grammars that restate it in another syntax."""

from itertools import combinations
from typing import Any, NamedTuple

from llguidance import LLMatcher

from fleetwing.checks import is_list_of
from fleetwing.frontend.structured.json_schema import JSONSchema, SchemaNode
from fleetwing.frontend.structured.limits import Fuel
from fleetwing.frontend.tools.arguments import kind_of, kinds_of_types
from fleetwing.frontend.tools.formats import as_json

_NUMBER_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OBJECT_SHAPE = {"properties", "patternProperties", "additionalProperties"}
_ARRAY_SHAPE = {"items", "prefixItems", "additionalItems"}
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": _NUMBER_KEYWORDS,
    "integer": _NUMBER_KEYWORDS,
    "array": _ARRAY_SHAPE | {"minItems", "maxItems"},
    "object": _OBJECT_SHAPE | {"required", "minProperties", "maxProperties"},
}
_OWN_KEYWORDS = set[str]().union(*_KEYWORDS.values()) - {"pattern"}
# The rest of JSON Schema's assertions. llguidance enforces or refuses them.
_FOREIGN_KEYWORDS = {
    *("not", "if", "then", "else", "contains", "minContains", "maxContains", "propertyNames", "uniqueItems"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef", "divisibleBy", "extends", "disallow"),
}
_ALL_KINDS = kinds_of_types(None)
_MAX_DEPTH = 32


class OnlyJsonError(Exception):
    """The signal that a subschema can be enforced only on JSON. Its argument names the reason."""


class Branch(NamedTuple):
    """One alternative of a subschema, with no references or combinations left at its own level."""

    kinds: frozenset[str] = _ALL_KINDS
    keywords: SchemaNode = {}  # noqa: RUF012 (it is never changed)
    patterns: tuple[str, ...] = ()
    listed: tuple[Any, ...] | None = None  # by `enum` or `const`

    def node(self) -> SchemaNode:
        """The branch as a subschema, without its list of values."""
        types = sorted({"boolean" if kind in ("true", "false") else kind for kind in self.kinds})
        patterns = {"allOf": [{"pattern": each} for each in self.patterns]} if self.patterns else {}
        return self.keywords | patterns | {"type": types}

    def only(self, *kinds: str) -> "Branch":
        """The branch for values of those kinds."""
        names = set[str]().union(*(_KEYWORDS.get(kind, ()) for kind in kinds))
        keywords = {key: value for key, value in self.keywords.items() if key in names}
        return Branch(self.kinds & set(kinds), keywords, self.patterns * ("string" in kinds), self.listed)

    @property
    def is_free(self) -> bool:
        return bool(self.kinds) and not self.keywords and not self.patterns and self.listed is None


class BranchFinder:
    """Follows the references in one rewritten schema, and multiplies out its combinations."""

    def __init__(self, schema: JSONSchema, fuel: Fuel) -> None:
        self._schema = schema
        self._fuel = fuel

    def branches(self, node: Any, depth: int = 0) -> list[Branch]:
        if isinstance(node, bool):
            return [Branch()] * node
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            raise OnlyJsonError("a schema that refers to itself")
        if foreign := _FOREIGN_KEYWORDS & node.keys():
            raise OnlyJsonError(min(foreign))
        listed = [node["const"]] if "const" in node else node.get("enum")
        if not isinstance(listed, list | None) or ("const" in node and "enum" in node):
            raise OnlyJsonError("that enum")
        own = Branch(
            kinds_of_types(node.get("type")),
            {key: value for key, value in node.items() if key in _OWN_KEYWORDS},
            (node["pattern"],) if "pattern" in node else (),
            None if listed is None else tuple(listed),
        )
        parts = [*node.get("allOf", ()), *([self._schema.target(node)] if "$ref" in node else [])]
        choices = [self.branches(part, depth + 1) for part in parts]
        for key in node.keys() & {"anyOf", "oneOf"}:
            groups = [self.branches(each, depth + 1) for each in node[key]]
            if key == "oneOf" and not all(self._are_apart(*pair) for pair in combinations(groups, 2)):
                raise OnlyJsonError("a oneOf whose branches may overlap")
            choices.append([branch for group in groups for branch in group])
        branches = [own]
        for choice in choices:
            self._fuel.burn(20 + 20 * len(branches) * len(choice), "branches")
            branches = [both for one in branches for other in choice if (both := _merged(one, other)).kinds]
        return branches

    def _are_apart(self, ones: list[Branch], others: list[Branch]) -> bool:
        self._fuel.burn(1 + len(ones) * len(others), "branches")
        return all(
            not one.kinds & other.kinds
            or (one.listed and other.listed and not any(map(other.listed.__contains__, one.listed)))
            for one in ones
            for other in others
        )

    def listed(self, branch: Branch) -> list[Any]:
        """The values that it lists, and that its other keywords allow."""
        values = [value for value in branch.listed or () if kind_of(value) in branch.kinds]
        if not branch.keywords and not branch.patterns:
            return values
        self._fuel.burn(300 * len(values), "listed values")
        grammars = (self._schema.grammar_of(branch.node() | {"const": value}) for value in values)
        return [
            value
            for value, each in zip(values, grammars, strict=True)
            if not LLMatcher.validate_grammar(each)
        ]


def _merged(one: Branch, other: Branch) -> Branch:
    """The branch for the values that fit both."""
    keywords = one.keywords | other.keywords
    if all(is_list_of(each.keywords.get("required"), str) for each in (one, other)):
        keywords["required"] = [*dict.fromkeys(one.keywords["required"] + other.keywords["required"])]
    # The keywords of a shape mean something only together.
    for group in (_OBJECT_SHAPE, _ARRAY_SHAPE, *({key} for key in sorted(keywords.keys() - {"required"}))):
        parts = [{key: each.keywords[key] for key in group & each.keywords.keys()} for each in (one, other)]
        if all(parts) and parts[0] != parts[1]:
            raise OnlyJsonError(f"{min(parts[0])} on two levels")
    listed = one.listed if other.listed is None else other.listed
    if one.listed is not None and other.listed is not None:
        texts = set(map(as_json, one.listed))
        listed = tuple(value for value in other.listed if as_json(value) in texts)
    return Branch(one.kinds & other.kinds, keywords, one.patterns + other.patterns, listed)
