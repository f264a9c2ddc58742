"""The grammar of a function's arguments in a syntax other than JSON. It may be narrower than the schema.

Only what differs from JSON is written out here: parameters, bare strings and constants. All else goes to
llguidance as JSON, which every syntax's reader understands. So does a value of Gemma's whose keywords cannot
be restated. What is left, such as a `oneOf` of whole sets of parameters in XML, is refused.
"""

import re
from collections.abc import Iterable
from itertools import accumulate
from typing import Any

from fleetwing.checks import is_list_of
from fleetwing.errors import RequestError
from fleetwing.frontend.structured.branches import Branch, BranchFinder, OnlyJsonError
from fleetwing.frontend.structured.json_schema import JSONSchema, SchemaNode, ipv6_pattern
from fleetwing.frontend.structured.lark_rules import LarkRules
from fleetwing.frontend.structured.limits import charge_regex
from fleetwing.frontend.structured.patterns import lark_literal
from fleetwing.frontend.tools.arguments import kind_of, kinds_of_value
from fleetwing.frontend.tools.formats import (
    JSON_CONSTANTS,
    PYTHON_CONSTANTS,
    LiteralSyntax,
    XmlSyntax,
    as_json,
)

_FIRST_CHARS = {"array": r"\[", "object": r"\{", "number": r"\-0-9", "integer": r"\-0-9"}
_REGEX_PART = re.compile(r"\\.|.", re.DOTALL)
_IN_LARK = {"/": r"\x2f", r"\/": r"\x2f", "\n": r"\n"}
_OTHER_KEY = "/[A-Za-z_][A-Za-z0-9_-]{0,63}/"
_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_URI_CHAR = r"(?:[A-Za-z0-9._~!$&'()*+,;=:@\x2f?-]|%[0-9A-Fa-f]{2})"
_DATE = "(?:[0-9]+D|[0-9]+M(?:[0-9]+D)?|[0-9]+Y(?:[0-9]+M(?:[0-9]+D)?)?)"
_TIME = "T(?:[0-9]+H(?:[0-9]+M(?:[0-9]+S)?)?|[0-9]+M(?:[0-9]+S)?|[0-9]+S)"
# The formats that `JSONSchema` leaves to llguidance, which knows them only in JSON.
_FORMATS = {
    "hostname": rf"{_LABEL}(?:\.{_LABEL}){{0,2}}(?:\.[A-Za-z]{{2,24}}){{0,2}}",
    "uri": rf"[a-z][a-z0-9+.-]*:(?:\x2f\x2f[A-Za-z0-9.-]*(?::[0-9]+)?(?:[\x2f?]{_URI_CHAR}*)?"
    rf"|[A-Za-z0-9+]{_URI_CHAR}*)(?:#{_URI_CHAR}*)?",
    "duration": f"P(?:{_DATE}(?:{_TIME})?|{_TIME}|[0-9]+W)",
    "ipv6": ipv6_pattern(),
}


def parameter_grammar(
    rules: LarkRules, schema: JSONSchema, syntax: XmlSyntax | LiteralSyntax
) -> tuple[str, dict[str, SchemaNode]]:
    """The rule for the arguments, and the subschemas with unique arrays by the text before their JSON.

    That text starts with the separator of members, even for the first.
    """
    grammar = (
        _XmlGrammar(rules, schema, syntax)
        if isinstance(syntax, XmlSyntax)
        else _LiteralGrammar(rules, schema, syntax)
    )
    try:
        return grammar.arguments(), grammar.unique
    except OnlyJsonError as error:
        if isinstance(syntax, LiteralSyntax) and syntax.raw_quote and not schema.unique_arrays:
            return rules.json(schema.document), {}
        reason = (
            f"{schema.label} cannot be enforced: this model's format of calls does not allow {error} there"
        )
        raise schema.blame() or RequestError(reason) from None


class _Grammar:
    """What the syntaxes share: the alternatives of a subschema, and the rules for members and strings."""

    def __init__(self, rules: LarkRules, schema: JSONSchema, syntax: XmlSyntax | LiteralSyntax) -> None:
        self.unique: dict[str, SchemaNode] = {}
        self._rules = rules
        self._schema = schema
        self._finder = BranchFinder(schema, rules.fuel)
        self._key_text = syntax.key_text
        if isinstance(syntax, XmlSyntax):
            self._around_key, self._around, self._separator = tuple(syntax.key), ("", syntax.end), ""
        else:
            self._around_key, self._around, self._separator = (
                ("", syntax.assignment),
                syntax.brackets,
                syntax.separator,
            )
        self._sorts_keys = isinstance(syntax, LiteralSyntax) and bool(syntax.raw_quote)

    def arguments(self) -> str:
        if not self._schema.is_rewritten:
            raise OnlyJsonError("a reference by $id or $anchor")
        branches = self._finder.branches(self._schema.root)
        if len(branches) > 1:  # A member that one of them does not declare could be taken for another's.
            branches = [*map(_without_undeclared, branches)]
        return self._rules.rule(_any_of(self._object(each, is_outermost=True) for each in branches))

    def _value(self, node: Any) -> str:
        """The rule for a member's value, or "" if it can have none."""
        raise NotImplementedError

    def _json(self, node: Any) -> str:
        return self._rules.json(self._schema.document_of(node))

    def _bare_string(self, branch: Branch, closing: str) -> str:
        """The terminal for the branch's strings that do not hold the text which ends them."""
        keywords, regexes = branch.keywords, []
        if "minLength" in keywords or "maxLength" in keywords:
            regexes.append(_repeated("?s:.", *_bounds(keywords, "minLength", "maxLength")))
        if "format" in keywords:
            if keywords["format"] not in [*_FORMATS]:
                raise OnlyJsonError("that format")
            regexes.append(_FORMATS[keywords["format"]])
        for pattern in branch.patterns:
            regexes.append(_whole_regex(pattern))
            charge_regex(regexes[-1], self._rules.fuel)
        return self._rules.terminal(
            " & ".join(f"/{each}/" if each else '""' for each in [*regexes, _without(closing)])
        )

    def _object(self, branch: Branch, *, is_outermost: bool = False) -> str:
        """Its members come in one order, as in JSON, and any that it does not declare come last."""
        rules, keywords = self._rules, branch.only("object").keywords
        if keywords.get("patternProperties"):
            raise OnlyJsonError("patternProperties")
        declared, required = keywords.get("properties", {}), keywords.get("required", [])
        if branch.listed is not None or not isinstance(declared, dict) or not is_list_of(required, str):
            raise OnlyJsonError("such an object")
        others = keywords.get("additionalProperties", True)
        members = declared | {name: others for name in required if name not in declared}
        least, most = _bounds(keywords, "minProperties", "maxProperties")
        if most == len(set(required)):
            members = {name: each for name, each in members.items() if name in required}
        if least > len(set(required)) or (most is not None and most < len(members)):
            raise OnlyJsonError("minProperties or maxProperties")
        room = None if most is None else most - len(members)  # for members that it does not declare
        separator = rules.literal(self._separator)
        first, rest = "", ""  # the rules for the members from here on, if none came before and if one did
        if room != 0 and (value := self._value(others)):
            if is_outermost and self._has_unique_array(others):
                raise OnlyJsonError("uniqueItems")
            opening, closing = map(rules.literal, self._around_key)
            taken = f" & ~({' | '.join(map(lark_literal, members))})" if members else ""
            other = f"{rules.terminal(f'{opening} ({_OTHER_KEY}{taken}) {closing}')} {value}"
            rest = rules.rule(_repeated(f"{separator} {other}", 0, room))
            first = rules.rule(f"({other} {_repeated(f'{separator} {other}', 0, room and room - 1)})?")
        for name in reversed(sorted(members, key=str.lower) if self._sorts_keys else members):
            if member := self._member(name, members[name], is_outermost):
                alone, later = f"{member} {rest}", f"{separator} {member}"
                if name not in required:
                    alone, later = f"{alone} | {first}" if first else f"({alone})?", f"({later})?"
                first, rest = rules.rule(alone), rules.rule(f"{later} {rest}")
            elif name in required:
                raise OnlyJsonError(f"the parameter {name!r}")
        opening, closing = map(rules.literal, self._around)
        return f"{opening} {first} {closing}"

    def _member(self, name: str, node: Any, is_outermost: bool) -> str:
        if is_outermost and self._has_unique_array(node):
            key, value = self._tracked_member(name, node)
            known = self.unique.get(before := self._separator + key)
            self.unique[before] = node if known is None else {"anyOf": [known, node]}
        else:
            key, value = self._key_text(name), self._value(node)
        return value and f"{lark_literal(key)} {value}"

    def _tracked_member(self, name: str, node: Any) -> tuple[str, str]:
        """A key that no inner member has, and a value whose arrays are JSON, to follow `uniqueItems` in."""
        return self._key_text(name), self._value(node)

    def _has_unique_array(self, node: Any) -> bool:
        unique = set(map(id, self._schema.unique_arrays))
        nodes, seen = [node] if unique else [], set()
        for each in nodes:
            if isinstance(each, dict | list) and id(each) not in seen:
                seen.add(id(each))
                nodes += each if isinstance(each, list) else each.values()
                if isinstance(each, dict) and isinstance(each.get("$ref"), str):
                    nodes.append(self._schema.target(each))
        return not unique.isdisjoint(seen)


class _XmlGrammar(_Grammar):
    """A value's terminals end with its closing tag, as llguidance's lexer takes the longest match it can."""

    def __init__(self, rules: LarkRules, schema: JSONSchema, syntax: XmlSyntax) -> None:
        super().__init__(rules, schema, syntax)
        self._syntax = syntax

    def _member(self, name: str, node: Any, is_outermost: bool) -> str:
        document = self._schema.document
        if kinds_of_value(document, document, name) != kinds_of_value(document, node):
            raise OnlyJsonError(f"the parameter {name!r} to have a type that depends on the others")
        is_writable = name == name.strip() and self._syntax.key.closing[0] not in name
        return super()._member(name, node, is_outermost) if is_writable else ""

    def _value(self, node: Any) -> str:
        rules, after_value = self._rules, self._syntax.after_value
        closing, tag = lark_literal(after_value), after_value.strip()
        try:
            branches = self._finder.branches(node)
        except OnlyJsonError:
            if "string" in kinds_of_value(self._schema.document, node):
                raise
            return f"{self._json(node)} {closing}"
        takes_any_text = any(each.only("string").is_free for each in branches)
        strings, texts, structured, first_chars = [], [], [], set()
        for branch in branches:
            values = self._finder.listed(branch)
            strings += [lark_literal(each) for each in values if isinstance(each, str) and tag not in each]
            if "string" in branch.kinds and branch.listed is None:
                strings.append(self._bare_string(branch.only("string"), tag))
            kinds = branch.kinds if branch.listed is None else set(map(kind_of, values))
            texts += [text for kind in kinds for text in _spellings(kind)]
            # Free text already spells the values of a kind with no keywords. The reader tells them apart.
            spelled = {kind for kind in kinds if takes_any_text and branch.only(kind).is_free}
            if kinds := (kinds & _FIRST_CHARS.keys()) - spelled:
                structured.append(branch.only(*kinds).node())
                first_chars |= {_FIRST_CHARS[kind] for kind in kinds}
                if branch.listed is not None:
                    structured[-1]["enum"] = [each for each in values if kind_of(each) in kinds]
        bare = [*map(lark_literal, sorted(set(texts)))]
        if strings:
            # One that began as another kind of value does would be read as that.
            unlike = f" & /(?:[^{''.join(sorted(first_chars))}](?s:.*))?/" if first_chars else ""
            bare.append(f"(({' | '.join(strings)}){unlike})")
        ways = [rules.terminal(f"({' | '.join(bare)}) {closing}")] if bare else []
        if structured:
            ways.append(f"{self._json(node if not bare else {'anyOf': structured})} {closing}")
        return rules.rule(" | ".join(ways)) if ways else ""


class _LiteralGrammar(_Grammar):
    """Python's values are JSON but for the constants. Gemma's are written out at every depth."""

    def __init__(self, rules: LarkRules, schema: JSONSchema, syntax: LiteralSyntax) -> None:
        super().__init__(rules, schema, syntax)
        self._syntax = syntax
        self._names: dict[int, str] = {}  # of the rules for values, by the ids of their subschemas

    def _tracked_member(self, name: str, node: Any) -> tuple[str, str]:
        if self._syntax.raw_quote:
            return as_json(name) + self._syntax.assignment, self._json(node)
        return super()._tracked_member(name, node)

    def _value(self, node: Any) -> str:
        if node is False:
            return ""
        if id(node) not in self._names:
            self._names[id(node)] = name = self._rules.reserve()
            try:
                ways = self._ways(node)
            except OnlyJsonError:
                ways = []
            self._rules.define(name, " | ".join(ways) or self._json(node))
        return self._names[id(node)]

    def _ways(self, node: Any) -> list[str]:
        ways, quote = [], self._syntax.raw_quote
        for branch in self._finder.branches(node):
            values = self._finder.listed(branch)
            kinds = branch.kinds if branch.listed is None else set(map(kind_of, values))
            ways += [
                lark_literal(text)
                for kind, text in zip(JSON_CONSTANTS, self._syntax.constants, strict=True)
                if kind in kinds
            ]
            if quote:
                ways += self._unlisted(branch) if branch.listed is None else map(self._one_value, values)
        return [*dict.fromkeys(ways)] if quote else [*dict.fromkeys(ways), self._json(node)]

    def _one_value(self, value: Any) -> str:
        if isinstance(value, dict | list):
            raise OnlyJsonError("that enum")
        if isinstance(value, str | bool | None):
            return lark_literal(self._syntax.write_value(value))
        return self._json({"const": value})

    def _unlisted(self, branch: Branch) -> list[str]:
        ways, quote = [], lark_literal(self._syntax.raw_quote)
        if "string" in branch.kinds:
            text = self._bare_string(branch.only("string"), self._syntax.raw_quote)
            ways.append(self._rules.terminal(f"{quote} {text} {quote}"))
        if (numbers := branch.only("number", "integer")).kinds:
            ways.append(self._json(numbers.node()))
        if "array" in branch.kinds:
            ways.append(self._array(branch.only("array").keywords))
        if "object" in branch.kinds:
            ways.append(self._object(branch))
        return ways

    def _array(self, keywords: SchemaNode) -> str:
        items = keywords.get("items", True)
        if (
            "prefixItems" in keywords
            or not isinstance(items, dict | bool)
            or not (item := self._value(items))
        ):
            raise OnlyJsonError("such an array")
        least, most = _bounds(keywords, "minItems", "maxItems")
        if most == 0:
            return '"[" "]"'
        later = _repeated(f"{lark_literal(self._separator)} {item}", max(least - 1, 0), most and most - 1)
        return f'"[" ({item} {later}){"" if least else "?"} "]"'


def _without_undeclared(branch: Branch) -> Branch:
    declared, required = branch.keywords.get("properties"), branch.keywords.get("required", [])
    if isinstance(declared, dict) and is_list_of(required, str) and declared.keys() >= set(required):
        return branch._replace(keywords=branch.keywords | {"additionalProperties": False})
    return branch


def _bounds(keywords: SchemaNode, low: str, high: str) -> tuple[int, int | None]:
    least, most = keywords.get(low, 0), keywords.get(high)
    if (
        type(least) is not int
        or type(most) not in (int, type(None))
        or not 0 <= least <= (least if most is None else most)
    ):
        raise OnlyJsonError(f"those {low} and {high}")
    return least, most


def _repeated(part: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({part}){{{least},{'' if most is None else most}}}"


def _without(tag: str) -> str:
    """The regex of the texts that do not hold a tag, whose first character comes only once in it.

    With a negation, llguidance would try every length that is left before it barred the tag.
    """
    first, *others = (f"\\x{{{ord(char):x}}}" for char in tag)
    after_first = ""
    for char in reversed(others):
        after_first = f"(?:[^{first}{char}][^{first}]*{after_first and f'|{char}{after_first}'})?"
    return f"[^{first}]*(?:{first}{after_first})*"


def _whole_regex(pattern: object) -> str:
    """A pattern as the regex of a whole string, to stand between Lark's slashes."""
    if not isinstance(pattern, str):
        raise OnlyJsonError("that pattern")
    parts = [_IN_LARK.get(part, part) for part in _REGEX_PART.findall(pattern)]
    depths = accumulate((part == "(") - (part == ")") for part in parts)
    if any(part == "|" and not depth for part, depth in zip(parts, depths, strict=True)):
        raise OnlyJsonError("a pattern of alternatives in Rust's syntax")
    parts = parts[1:] if parts[:1] == ["^"] else ["(?s:.*)", *parts]
    return "".join(parts[:-1] if parts[-1:] == ["$"] else [*parts, "(?s:.*)"])


def _spellings(kind: str) -> set[str]:
    """Those of a constant in XML. Qwen's templates write Python's."""
    return {kind, PYTHON_CONSTANTS[JSON_CONSTANTS.index(kind)]} if kind in JSON_CONSTANTS else set()


def _any_of(ways: Iterable[str]) -> str:
    if not (body := " | ".join(ways)):
        raise OnlyJsonError("a schema that nothing fits")
    return body
