"""Rewrites a JSON Schema in the keywords that llguidance enforces. It may get narrower, never wider.

Patterns become plain regexes, formats become patterns, `propertyNames` becomes properties, and references
move under numbers. `uniqueItems` is taken out, for `unique_items.py` to enforce.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from llguidance import LLMatcher

from fleetwing.checks import is_list_of
from fleetwing.errors import RequestError
from fleetwing.frontend.structured.limits import Fuel, OutOfFuel, charge_schema
from fleetwing.frontend.structured.lookahead import regex_of_all, regexes_of
from fleetwing.frontend.structured.patterns import has_rust_syntax
from fleetwing.frontend.tools.arguments import follow_pointer

SchemaNode = dict[str, Any]

# One layout of JSON: no run of white space to get lost in, and more tokens that need no step of their own.
# This replaces a schema's own options, which could otherwise turn enforcement off.
_OPTIONS = {"x-guidance": {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}}
_MAX_DEPTH = 64
_WIDEST_BOUND = 9 * 10**18  # for those that 64 bits cannot hold
_DEFINITIONS = "#/$defs/"
_REFERENCE = re.compile(r'"\$ref": "#/\$defs/([0-9]+)"')
# llguidance offers an option that we do not, and names places in the rewritten schema.
_ASIDE = re.compile(r"(?:\. Enable 'coerce_one_of'|while processing json-schema:).*", re.DOTALL)
_ANNOTATIONS = {
    "title",
    "description",
    "default",
    "examples",
    "deprecated",
    "readOnly",
    "writeOnly",
    "$comment",
}


class _NotAPointer(Exception):
    """The signal that a reference goes by `$id` or `$anchor`, which only llguidance follows."""


class JSONSchema:
    """A schema after rewriting: `document` is what llguidance gets. `label` names it in an error."""

    def __init__(self, schema: SchemaNode, label: str, fuel: Fuel) -> None:
        self.label = label
        self.unique_arrays: list[SchemaNode] = []  # those that had `uniqueItems`
        self.is_rewritten = True  # If not, it has references that only llguidance can follow.
        self._fuel = fuel
        self._original = schema
        self._definitions: dict[str, Any] = {}  # Whatever is referred to moves here, under a number.
        self._numbers: dict[str, str] = {}
        self._referred: list[tuple[str, Any, str]] = []
        self._places: list[tuple[str, SchemaNode]] = []  # each subschema's field, inner ones first
        with self._at(""):
            charge_schema(schema, fuel)
        try:
            root = self._rewrite(schema, "", 0)
            self.root: SchemaNode = schema if root is False else root
            for number, target, field in self._referred:
                self._definitions[number] = self._rewrite(target, field, 0)
        except _NotAPointer:
            self.root, self.unique_arrays, self._places, self._definitions = schema, [], [], {}
            self.is_rewritten = False
        for _, node in self._places:
            self._require_tags(node)
        self.document = self.root | ({"$defs": self._definitions} if self._definitions else {}) | _OPTIONS

    def grammar_of(self, node: Any) -> str:
        """The llguidance grammar of one subschema by itself."""
        return _grammar(self.document_of(node))

    def document_of(self, node: Any) -> SchemaNode:
        definitions: dict[str, Any] = {}
        parts = [node]
        for part in parts:
            for number in _REFERENCE.findall(json.dumps(part)):
                if number in self._definitions and number not in definitions:
                    parts.append(definitions.setdefault(number, self._definitions[number]))
        dialect = {key: value for key, value in self.root.items() if key == "$schema"}
        document = dialect | {"allOf": [node], "$defs": definitions} | _OPTIONS
        charge_schema(document, self._fuel)
        return document

    def alternatives(self, node: Any) -> list[SchemaNode]:
        """The node, and every subschema that may bear on the same value."""
        nodes, seen = [node], set()
        for each in nodes:
            if isinstance(each, dict) and id(each) not in seen:
                seen.add(id(each))
                nodes.append(self.target(each))
                nodes += [branch for key in ("allOf", "anyOf", "oneOf") for branch in each.get(key, ())]
        return list({id(each): each for each in nodes if isinstance(each, dict)}.values())

    def blame(self) -> RequestError | None:
        """llguidance's reason to refuse it, with the field that causes it."""
        if not (fault := LLMatcher.validate_grammar(_grammar(self.document))):
            return None
        with suppress(OutOfFuel):
            # The deepest first, since whatever holds a faulty field or refers to it has the fault too.
            for field, node in sorted(self._places, key=lambda place: -sum(map(place[0].count, ".["))):
                own = LLMatcher.validate_grammar(self.grammar_of(node)) if field else ""
                if own and own.partition("\n")[0] in fault:
                    return self._error(field, own)
        return self._error("", fault)

    def _error(self, field: str, problem: object) -> RequestError:
        place = f" at {field.removeprefix('.')[-200:]!r}" if field else ""
        words = _ASIDE.sub("", str(problem)).split()
        return RequestError(f"{self.label} cannot be enforced{place}: {' '.join(words)[:300]}")

    @contextmanager
    def _at(self, field: str) -> Iterator[None]:
        try:
            yield
        except RequestError as error:
            raise self._error(field, error) from None

    def _rewrite(self, schema: Any, field: str, depth: int) -> Any:
        if not isinstance(schema, dict):
            return schema
        if depth > _MAX_DEPTH:
            raise self._error(field, "it is nested too deeply")
        if schema.get("not") in ({}, True):  # Zod's `never` and `undefined`
            return False
        if depth and isinstance(schema.get("$id"), str):
            raise _NotAPointer
        node = {key: value for key, value in schema.items() if key not in ("$defs", "definitions", "$id")}
        with self._at(field):
            self._fuel.burn(20, "subschemas")
            regexes = [regex for pattern in _take_patterns(node) for regex in regexes_of(pattern, self._fuel)]
            self._rewrite_keys(node)
        for key, value in node.items():
            if key in ("properties", "patternProperties") and isinstance(value, dict):
                node[key] = {
                    name: self._rewrite(each, f"{field}.{name if key == 'properties' else '*'}", depth + 1)
                    for name, each in value.items()
                }
            elif key in ("allOf", "anyOf", "oneOf"):
                if not isinstance(value, list):
                    raise self._error(field, f"{key} must be a list")
                node[key] = [self._rewrite(each, field, depth + 1) for each in value]
            elif key in ("prefixItems", "items") and isinstance(value, list):
                node[key] = [self._rewrite(each, f"{field}[{i}]", depth + 1) for i, each in enumerate(value)]
            elif key in ("items", "additionalItems", "additionalProperties"):
                node[key] = self._rewrite(value, field + ("[]" if "tems" in key else ".*"), depth + 1)
            elif key == "$ref":
                node[key] = _DEFINITIONS + self._number(value, field)
        _narrow_bounds(node)
        if regexes:
            node["allOf"] = [*node.get("allOf", ()), *({"pattern": f"^{regex}$"} for regex in regexes)]
        if isinstance(node.get("uniqueItems"), bool) and node.pop("uniqueItems"):
            self.unique_arrays.append(node)
        self._places.append((field, node))
        return node

    def _number(self, reference: object, field: str) -> str:
        if str(reference) not in self._numbers:
            with self._at(field):
                target = self._resolve(reference)
            number = self._numbers[str(reference)] = str(len(self._numbers))
            self._referred.append((number, target, field[-200:]))
        return self._numbers[str(reference)]

    def _resolve(self, reference: object) -> Any:
        if not isinstance(reference, str) or reference[:2] not in ("#", "#/"):
            raise _NotAPointer
        try:
            return follow_pointer(self._original, reference)
        except LookupError:
            raise RequestError(f"$ref points at nothing: {reference[:80]!r}") from None

    def target(self, node: SchemaNode) -> Any:
        return self._definitions.get(node.get("$ref", "").removeprefix(_DEFINITIONS))

    def _rewrite_keys(self, node: SchemaNode) -> None:
        """`propertyNames` becomes properties if it lists the names, and else a part of each pattern."""
        names, patterned = node.pop("propertyNames", True), node.get("patternProperties", {})
        declared, required = node.get("properties", {}), node.get("required", [])
        if not (isinstance(patterned, dict) and isinstance(declared, dict) and isinstance(required, list)):
            if names is not True:
                node["propertyNames"] = names
            return
        ways = self._name_rules(names, 0)
        if [] in ways:
            if patterned:
                keys = [key if has_rust_syntax(key) else self._key_regex([[key]]) for key in patterned]
                if len(set(keys)) < len(keys):
                    raise RequestError("two of its patternProperties mean the same")
                node["patternProperties"] = dict(zip(keys, patterned.values(), strict=True))
            return
        others, node["additionalProperties"] = node.get("additionalProperties", True), False
        if not patterned and all(len(way) == 1 and isinstance(way[0], _ExactName) for way in ways):
            listed = dict.fromkeys((way[0].text for way in ways if isinstance(way[0], _ExactName)), others)
            node["properties"] = listed | {name: each for name, each in declared.items() if name in listed}
            return
        if declared:
            regex = self._key_regex(ways)
            self._fuel.burn(len(declared) * (100 + len(regex)), "properties")
            node["properties"] = {name: _matches(regex, name) and each for name, each in declared.items()}
        if patterned:
            node["patternProperties"] = {
                self._key_regex([[key, *way] for way in ways]): each for key, each in patterned.items()
            }
        else:
            node["patternProperties"] = {self._key_regex(ways): others}

    def _name_rules(self, names: Any, depth: int) -> list[list[str]]:
        """`propertyNames` as lists of patterns. A name must match every pattern of any one list."""
        if isinstance(names, bool):
            return [[]] if names else []
        if not isinstance(names, dict) or depth > _MAX_DEPTH:
            raise RequestError("propertyNames must be the schema of a string")
        left = {key: value for key, value in names.items() if key not in _ANNOTATIONS}
        if "string" not in (types if isinstance(types := left.pop("type", "string"), list) else [types]):
            return []
        patterns = _take_patterns(left)
        if "minLength" in left or "maxLength" in left:
            least, most = left.pop("minLength", 0), left.pop("maxLength", "")
            patterns.append(f"^[^]{{{least},{most}}}$")
        choices = [[patterns]]
        for listed in (left.pop("enum", None), [left.pop("const")] if "const" in left else None):
            if isinstance(listed, list):
                choices.append([[_ExactName(name)] for name in listed if isinstance(name, str)])
        if "$ref" in left:
            choices.append(self._name_rules(self._resolve(left.pop("$ref")), depth + 1))
        if isinstance(left.get("allOf"), list):
            choices += [self._name_rules(each, depth + 1) for each in left.pop("allOf")]
        if isinstance(left.get("anyOf"), list):
            choices.append([way for each in left.pop("anyOf") for way in self._name_rules(each, depth + 1)])
        if left:
            raise RequestError(f"propertyNames cannot have {json.dumps(left)[:80]}")
        ways: list[list[str]] = [[]]
        for choice in choices:
            self._fuel.burn(20 + 10 * len(ways) * len(choice), "propertyNames")
            ways = [way + more for way in ways for more in choice]
        return ways

    def _key_regex(self, ways: list[list[str]]) -> str:
        return f"^(?:{'|'.join(regex_of_all(way, self._fuel) for way in ways or [['[]']])})$"

    def _require_tags(self, node: SchemaNode) -> None:
        """A `oneOf` of objects that a tag tells apart becomes an `anyOf`, in which the tag must be written.

        A tag with a default is optional in the schema, though Pydantic needs it to choose a branch.
        """
        if "oneOf" not in node or "anyOf" in node:
            return
        branches = [self._objects(branch) for branch in node["oneOf"]]
        if not branches or not all(branches):
            return
        for tag in branches[0][0]["properties"]:
            with self._at(""):
                self._fuel.burn(10 * sum(map(len, branches)), "branches")
            values = [[self.values(each["properties"].get(tag)) for each in branch] for branch in branches]
            if all(all(branch) for branch in values):
                sets = [set().union(*branch) for branch in values]
                if sum(map(len, sets)) == len(set().union(*sets)):
                    for each in (each for branch in branches for each in branch):
                        each["required"] = [*dict.fromkeys([*each.get("required", ()), tag])]
                    node["anyOf"] = node.pop("oneOf")
                    return

    def _objects(self, branch: Any) -> list[SchemaNode]:
        """The schemas that a branch is a union of. Empty unless they are all objects with properties."""
        nodes, objects, seen = [branch], [], set()
        for node in nodes:
            with self._at(""):
                self._fuel.burn(10, "branches")
            if not isinstance(node, dict):
                return []
            if node.get("type") == "object" and isinstance(node.get("properties"), dict):
                if not is_list_of(node.get("required", []), str):
                    return []
                objects.append(node)
            else:
                inner = node.get("oneOf") or node.get("anyOf") or [self.target(node)]
                nodes += [] if id(node) in seen else inner
                seen.add(id(node))
        return objects

    def values(self, node: Any) -> set[object]:
        """The scalars in a node's `enum` or `const`. Empty if it lists none, or something else."""
        for each in (node, self.target(node)) if isinstance(node, dict) else ():
            listed = isinstance(each, dict) and ([each["const"]] if "const" in each else each.get("enum"))
            if isinstance(listed, list) and not any(isinstance(value, list | dict) for value in listed):
                return set(listed)
        return set()


class _ExactName(str):
    """The pattern of exactly one name."""

    text: str

    def __new__(cls, text: str) -> "_ExactName":
        pattern = super().__new__(cls, f"^{re.escape(text)}$")
        pattern.text = text
        return pattern


def _narrow_bounds(node: SchemaNode) -> None:
    """Clamps bounds to 64 bits. llguidance fails on those of Zod's `float32` and `float64`."""
    for key in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"):
        sign = -1 if key.endswith("inimum") else 1
        if isinstance(bound := node.get(key), int | float) and sign * bound > 2**63:
            node[key] = sign * _WIDEST_BOUND


def _take_patterns(node: SchemaNode) -> list[str]:
    """Removes the `pattern` and `format` that are ours to translate, and gives their patterns."""
    pattern, format = node.get("pattern"), node.get("format")
    patterns = [node.pop("pattern")] if isinstance(pattern, str) and not has_rust_syntax(pattern) else []
    if format == "multi-host-uri":  # Pydantic's addresses of databases
        format = node["format"] = "uri"
    if not isinstance(format, str) or format in LLGUIDANCE_FORMATS:
        return patterns
    # Zod gives each of its own formats with the pattern that defines it, and several patterns in an `allOf`.
    parts = [node, *parts] if isinstance(parts := node.get("allOf"), list) else [node]
    has_pattern = patterns or any(isinstance(part, dict) and "pattern" in part for part in parts)
    if (has_pattern and format not in STANDARD_FORMATS) or format in ANY_STRING_FORMATS:
        del node["format"]
    elif format in FORMATS:
        patterns.append(f"^(?:{FORMATS[node.pop('format')]})$")
    return patterns


def _grammar(schema: SchemaNode) -> str:
    return json.dumps({"grammars": [{"json_schema": schema}]})


def _matches(regex: str, text: str) -> bool:
    schema = {"type": "string", "const": text, "pattern": regex}
    return not LLMatcher.validate_grammar(_grammar(schema))


# What each `format` of a string means, as a pattern. The names are JSON Schema's, Pydantic's and Zod's.

_HEX = "[0-9a-fA-F]"
_BYTE = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_BYTE}(?:\.{_BYTE}){{3}}"
_IPV4_PREFIX = "/(?:3[0-2]|[12]?[0-9])"
_IPV6_PREFIX = "/(?:12[0-8]|1[01][0-9]|[1-9]?[0-9])"
_LEAP_YEAR = "(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)"
_YEAR = "(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DAY = "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
_DATE = f"(?:{_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOURS = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOURS}:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-]{_HOURS})"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?"
_EMAIL = rf"(?:[\w'+-]+\.)*[\w'+-]*[\w+-]@(?:{_LABEL}\.)+[A-Za-z]{{2,}}"


def ipv6_pattern() -> str:
    def groups(least: int, most: int) -> str:
        some = f"{_HEX}{{1,4}}(?::{_HEX}{{1,4}}){{{max(least - 1, 0)},{most - 1}}}" if most else ""
        return some if least else f"(?:{some})?"

    shortened = (f"{groups(before, before)}::{groups(0, 7 - before)}" for before in range(8))
    return f"(?:{groups(8, 8)}|{'|'.join(shortened)})"


def _ipv4_network(prefix: int) -> str:
    """All its bits after the prefix are zero, as in IPv6's."""
    steps = (1 << min(max(end - prefix, 0), 8) for end in (8, 16, 24, 32))
    parts = (_BYTE if step == 1 else f"(?:{'|'.join(map(str, range(0, 256, step)))})" for step in steps)
    return r"\.".join(parts) + f"/{prefix}"


def _ipv6_network(prefix: int) -> str:
    whole, bits = divmod(prefix, 16)
    groups = [f"{_HEX}{{1,4}}"] * whole
    if bits:
        zeros, zero_bits = divmod(16 - bits, 4)
        digit = "".join(f"{value:x}" for value in range(0, 16, 1 << zero_bits))
        groups.append(f"{_HEX}{{0,{3 - zeros}}}[{digit}]{'0' * zeros}")
    return f"{':'.join(groups)}{'::' * (len(groups) < 8)}/{prefix}"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _base64(signs: str) -> str:
    digit = f"[A-Za-z0-9{signs}]"
    return f"(?:{digit}{{4}})*(?:{digit}[AQgw]==|{digit}{{2}}[AEIMQUYcgkosw048]=)?"


_IPV4_NETWORK = "|".join(map(_ipv4_network, range(33)))
_IPV6_NETWORK = "|".join(map(_ipv6_network, range(129)))

# llguidance knows the first four as well, but allows what validators refuse, such as a second numbered 60.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": _EMAIL,
    "name-email": rf"\w+(?: \w+)* <{_EMAIL}>",
    "uuid": _uuid(_HEX, _HEX),
    **{f"uuid{version}": _uuid(str(version), "[89abAB]") for version in range(1, 9)},
    "ipv4": _IPV4,
    "ipv4interface": _IPV4 + _IPV4_PREFIX,
    "ipv6interface": ipv6_pattern() + _IPV6_PREFIX,
    "ipvanyaddress": f"{_IPV4}|{ipv6_pattern()}",
    "ipvanyinterface": f"{_IPV4}{_IPV4_PREFIX}|{ipv6_pattern()}{_IPV6_PREFIX}",
    "ipv4network": _IPV4_NETWORK,
    "ipv6network": _IPV6_NETWORK,
    "ipvanynetwork": f"{_IPV4_NETWORK}|{_IPV6_NETWORK}",
    "base64": _base64("+/"),
    "base64url": _base64("_-"),
    "jwt": r"[\w-]+\.[\w-]+\.[\w-]*",
    "fraction": r"-?[0-9]+(?:/[1-9][0-9]*|\.[0-9]+)?",
    **dict.fromkeys(("path", "file-path", "directory-path"), r"[^\x00]+"),
}
ANY_STRING_FORMATS = frozenset({"binary", "password"})
LLGUIDANCE_FORMATS = frozenset({"duration", "hostname", "ipv6", "uri"})
# These keep their meaning beside a pattern. Any other is taken for that pattern's name.
STANDARD_FORMATS = frozenset({"date", "time", "date-time", "email", "uuid", "ipv4"})
