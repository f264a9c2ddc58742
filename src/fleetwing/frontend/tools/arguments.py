"""Readers that turn a call's arguments into JSON text as they arrive, one for each syntax.

A reader holds back only what it cannot yet tell, so its output does not depend on where the text is cut. It
raises `ValueError` at the first character that cannot be right. Its state is in immutable values, which makes
a shallow copy a fork.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, NoReturn, Protocol
from urllib.parse import unquote

from fleetwing.frontend.text.tags import start_of_partial_match
from fleetwing.frontend.tools.formats import (
    JSON_CONSTANTS,
    LFM2,
    PYTHON_CONSTANTS,
    JsonSyntax,
    LiteralSyntax,
    Syntax,
    XmlSyntax,
    as_json,
)

_CONSTANTS = dict(zip(JSON_CONSTANTS + PYTHON_CONSTANTS, JSON_CONSTANTS * 2, strict=True))
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^:=,(){}\[\]\n]+")
_SPACE = re.compile(r"\s*")
_ESCAPE = re.compile(r"\\(?:x[0-9a-fA-F]{0,2}|u[0-9a-fA-F]{0,4}|U[0-9a-fA-F]{0,8}|.|$)", re.DOTALL)
_HEX_ESCAPE_LENGTHS = {"x": 4, "u": 6, "U": 10}
_CLOSINGS = {"{": "}", "[": "]", "(": ")"}
_MAX_KEY_CHARS = 1024
_MAX_VISITS, _MAX_DEPTH = 4096, 64  # in a schema, whose references may go in circles
_KINDS = {str: "string", int: "integer", float: "number", list: "array", dict: "object", type(None): "null"}
_ALL_KINDS = frozenset({*_KINDS.values(), "true", "false"})
_KINDS_OF_TYPE = {"boolean": {"true", "false"}, "number": {"number", "integer"}}


class ArgumentReader(Protocol):
    """Reads the arguments of one call."""

    def read(self, piece: str) -> tuple[str, str | None]:
        """More of their JSON and, once they have ended, the text that follows them."""


def reader_for(syntax: Syntax, parameters: Mapping[str, Any]) -> ArgumentReader:
    if isinstance(syntax, JsonSyntax):
        return JsonReader()
    return XmlReader(syntax, parameters) if isinstance(syntax, XmlSyntax) else LiteralReader(syntax)


def literal_end(text: str, literal: str, at: int = 0) -> int | None:
    """Where a literal ends, white space aside. It is None if the text ends first, and -1 if they differ."""
    for char in "".join(literal.split()):
        at = skip_space(text, at)
        if at == len(text):
            return None
        if text[at] != char:
            return -1
        at += 1
    return at


def skip_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    return found.end() if found else at


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)


class JsonReader:
    """Passes on one JSON object as it was written. Writing it anew could change a number or an escape."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = self._escaped = False

    def read(self, piece: str) -> tuple[str, str | None]:
        if not self._depth and (piece := piece.lstrip())[:1] not in "{":
            raise ValueError("The arguments are not an object")
        for at, char in enumerate(piece):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = char == "\\", char != '"'
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if not self._depth:
                    return piece[: at + 1], piece[at + 1 :]
        return piece, None


class LiteralReader:
    """Reads Python's and Gemma's notations, and JSON within them."""

    def __init__(self, syntax: LiteralSyntax) -> None:
        self._syntax = syntax
        self._quotes = (syntax.raw_quote, '"', "'") if syntax.raw_quote else ('"""', "'''", '"', "'")
        self._open: tuple[tuple[str, bool], ...] = ()  # each container's closing, and whether it has keys
        self._wants: Literal["key", "assignment", "value", "separator"] = "value"
        self._quote = ""  # of the string being read
        self._comma = ""  # It is written only once an item follows, as JSON allows none after the last.
        self._held = ""

    def read(self, piece: str) -> tuple[str, str | None]:
        text, self._held, at = self._held + piece, "", 0
        pieces = []
        while at < len(text):
            step = self._in_string(text, at) if self._quote else self._outside(text, at)
            if step is None:
                self._held = text[at:]
                break
            written, at = step
            pieces.append(written)
            if written and not self._open:
                return "".join(pieces), text[at:]
        return "".join(pieces), None

    def _outside(self, text: str, at: int) -> tuple[str, int] | None:
        """The JSON for what starts there, and where that ends. None if more text is needed to tell."""
        char = text[at]
        if char.isspace():
            return "", skip_space(text, at)
        if not self._open:
            if char != self._syntax.brackets.opening:
                raise ValueError("The arguments do not begin")
            return self._begin(char, has_keys=True), at + 1
        closing, has_keys = self._open[-1]
        first: Literal["key", "value"] = "key" if has_keys else "value"
        if char == closing and self._wants in (first, "separator"):
            self._open, self._wants, self._comma = self._open[:-1], "separator", ""
            return "}" if has_keys else "]", at + 1
        if self._wants == "separator" and char == ",":
            self._wants, self._comma = first, ", "
            return "", at + 1
        if self._wants == "assignment" and char in ":=":
            self._wants = "value"
            return ": ", at + 1
        if self._wants not in ("key", "value"):
            raise ValueError(f"{char!r} is out of place")
        if (item := self._item(text, at)) is None:
            return None
        comma, self._comma = self._comma, ""
        return comma + item[0], item[1]

    def _item(self, text: str, at: int) -> tuple[str, int] | None:
        for quote in self._quotes:
            if text.startswith(quote, at):
                self._quote = quote
                return '"', at + len(quote)
            if quote.startswith(text[at : at + len(quote)]):
                return None
        is_key = self._wants == "key"
        if not is_key and text[at] in _CLOSINGS:
            return self._begin(text[at], has_keys=text[at] == "{"), at + 1
        found = (_BARE_KEY if is_key else _WORD).match(text, at)
        if not found or len(found[0]) > _MAX_KEY_CHARS:
            raise ValueError(f"{text[at]!r} begins nothing")
        if found.end() == len(text):
            return None
        self._end_item()
        return as_json(found[0].rstrip()) if is_key else _scalar(found[0]), found.end()

    def _begin(self, opening: str, *, has_keys: bool) -> str:
        self._open += ((_CLOSINGS[opening], has_keys),)
        self._wants = "key" if has_keys else "value"
        return "{" if has_keys else "["

    def _end_item(self) -> None:
        self._wants, self._quote = "assignment" if self._wants == "key" else "separator", ""

    def _in_string(self, text: str, at: int) -> tuple[str, int] | None:
        quote, is_raw = self._quote, self._quote == self._syntax.raw_quote
        if text.startswith(quote, at):
            end = at + len(quote)
            # Some templates escape nothing, so a model may write 'it's'. Only what follows a quote can tell.
            if len(quote) == 1:
                if (after := skip_space(text, end)) == len(text):
                    return None
                if text[after] not in ",:=)]}":
                    return _within_json(quote), end
            self._end_item()
            return '"', end
        if not is_raw and (escape := _ESCAPE.match(text, at)):
            return None if escape.end() == len(text) else (_json_escape(escape[0]), escape.end())
        end = found if (found := text.find(quote, at)) >= 0 else start_of_partial_match(text, quote, at)
        if not is_raw and (found := text.find("\\", at, end)) >= 0:
            end = found
        return (_within_json(text[at:end]), end) if end > at else None


def _within_json(text: str) -> str:
    return as_json(text)[1:-1]


def _scalar(word: str) -> str:
    if word in _CONSTANTS or _NUMBER.fullmatch(word):
        return _CONSTANTS.get(word, word)
    with suppress(ValueError):
        return str(int(word))
    return json.dumps(float(word), allow_nan=False)


def _json_escape(escape: str) -> str:
    """One of Python's or JSON's escapes, as JSON has it. A backslash that begins none stands for itself."""
    letter = escape[1]
    if len(escape) == _HEX_ESCAPE_LENGTHS.get(letter):
        return escape if letter == "u" else json.dumps(chr(min(int(escape[2:], 16), 0x110000)))[1:-1]
    if letter in '"\\/bfnrt':
        return escape
    return letter if letter == "'" else _within_json(escape)


class XmlReader:
    """Reads tagged parameters. One that must be a string is passed on as it grows, and any other whole."""

    def __init__(self, syntax: XmlSyntax, parameters: Mapping[str, Any]) -> None:
        self._syntax = syntax
        self._parameters = parameters
        self._has_keys = False
        self._kinds: frozenset[str] | None = None  # that the value being read may have
        self._pad = ""  # the line break before that value, if it is still to come
        self._value = ""  # so far, unless it was passed on
        self._held = ""

    def read(self, piece: str) -> tuple[str, str | None]:
        text, written = self._held + piece, ""
        while True:
            was_in_value = self._kinds is not None
            if not was_in_value and (end := literal_end(text, self._syntax.end)) not in (None, -1):
                return written + ("}" if self._has_keys else "{}"), text[end:]
            more, text = self._read_value(text) if was_in_value else self._read_key(text)
            written += more
            if was_in_value == (self._kinds is not None):
                self._held = text
                return written, None

    def _read_key(self, text: str) -> tuple[str, str]:
        opening, closing = self._syntax.key
        start = literal_end(text, opening)
        if start is None or literal_end(text, self._syntax.end) is None:
            return "", text
        stop = text.find(closing[0], max(start, 0))
        end = literal_end(text, closing, stop) if stop >= 0 else None
        if start < 0 or end == -1 or (len(text) if stop < 0 else stop) - start > _MAX_KEY_CHARS:
            raise ValueError("No parameter begins")
        if end is None:
            return "", text
        name = text[start:stop].strip()
        written = f"{', ' if self._has_keys else '{'}{as_json(name)}: "
        self._has_keys, self._pad = True, "\n" * closing.endswith("\n")
        self._kinds = kinds_of_value(self._parameters, self._parameters, name)
        return written + '"' * (self._kinds == {"string"}), text[end:]

    def _read_value(self, text: str) -> tuple[str, str]:
        assert self._kinds is not None
        if text and self._pad:
            text, self._pad = text.removeprefix(self._pad), ""
        stop, end = self._end_of_value(text)
        if self._syntax.after_value.startswith("\n") and text.endswith("\n", 0, stop):
            stop -= 1
        if self._kinds == {"string"}:
            written = _within_json(text[:stop]) + '"' * (end is not None)
        else:
            self._value += text[:stop]
            written = "" if end is None else _typed(self._value, self._kinds)
        if end is None:
            return written, text[stop:]
        self._kinds, self._value = None, ""
        return written, text[end:]

    def _end_of_value(self, text: str) -> tuple[int, int | None]:
        """Where its closing tag may begin and, if that is certain, where the tag ends.

        Nothing is escaped, so the tag counts only if another parameter or the end of the call follows it.
        """
        closing = self._syntax.after_value.strip()
        at = text.find(closing)
        while at >= 0:
            end = at + len(closing)
            nexts = {literal_end(text, each, end) for each in (self._syntax.key.opening, self._syntax.end)}
            if nexts != {-1}:
                return at, end if nexts - {-1, None} else None
            at = text.find(closing, end)
        return start_of_partial_match(text, closing), None


def _typed(text: str, kinds: frozenset[str]) -> str:
    """A bare value as JSON. It is a string unless it reads as something else that its schema allows."""
    may_be_string = "string" in kinds
    readings = [_CONSTANTS.get(text, text)]
    if not may_be_string:
        readings = [text.strip()]
        with suppress(ValueError):  # Models write Python's notation too, as some templates do.
            written, rest = reader_for(LFM2.syntax, {}).read(f"(_={text})")
            readings += [written.removeprefix('{"_": ')[:-1]] if rest == "" else []
    for reading in readings:
        with suppress(ValueError, RecursionError):
            value, end = STRICT_JSON.raw_decode(reading)
            if end == len(reading) and (not may_be_string or kind_of(value) in kinds - {"string"}):
                return reading
    return as_json(text)


def kind_of(value: object) -> str:
    """Its type as a schema names it, but true and false are kinds of their own."""
    return as_json(value) if isinstance(value, bool) else _KINDS[type(value)]


def kinds_of_types(types: object) -> frozenset[str]:
    """The kinds of value that a schema's `type` allows. One that is missing or unknown allows any."""
    names = map(str, types if isinstance(types, list) else [types])
    kinds = frozenset(kind for name in names for kind in _KINDS_OF_TYPE.get(name, [name]))
    return kinds & _ALL_KINDS or _ALL_KINDS


def kinds_of_value(root: Mapping[str, Any], node: object, member: str | None = None) -> frozenset[str]:
    """The kinds of value that a part of a schema allows, or that it allows for one `member` of an object."""
    visits_left = _MAX_VISITS

    def visit(node: object, member: str | None, depth: int) -> frozenset[str] | None:
        """The kinds of value that the node allows, or None if it does not say."""
        nonlocal visits_left
        visits_left -= 1
        if not isinstance(node, Mapping) or visits_left < 0 or depth > _MAX_DEPTH:
            return frozenset() if node is False else None
        found: list[frozenset[str] | None] = []
        if member is None:
            found.append(kinds_of_types(node.get("type")))
            if isinstance(listed := [node["const"]] if "const" in node else node.get("enum"), list):
                found.append(frozenset(map(kind_of, listed)))
        else:
            declared, others = node.get("properties"), node.get("additionalProperties") or None
            own = declared.get(member, others) if isinstance(declared, Mapping) else others
            found.append(visit(own, None, depth + 1))
        for key in ("anyOf", "oneOf"):
            if isinstance(branches := node.get(key), list):
                ways = [visit(branch, member, depth + 1) for branch in branches]
                if any(ways) and (member is not None or None not in ways):
                    found.append(frozenset[str]().union(*filter(None, ways)))
        parts = [*parts] if isinstance(parts := node.get("allOf"), list) else []
        if isinstance(reference := node.get("$ref"), str) and reference[:2] in ("#", "#/"):
            with suppress(LookupError):
                parts.append(follow_pointer(root, reference))
        found += [visit(part, member, depth + 1) for part in parts]
        known = [kinds for kinds in found if kinds is not None]
        return _ALL_KINDS.intersection(*known) if known else None

    return visit(node, member, 0) or _ALL_KINDS


def follow_pointer(root: Any, reference: str) -> Any:
    """What a reference such as `#/$defs/name` points at. Raises `LookupError` if nothing."""
    try:
        for step in unquote(reference).split("/")[1:]:
            key = step.replace("~1", "/").replace("~0", "~")
            root = root[int(key) if isinstance(root, list) else key]
    except (TypeError, ValueError):
        raise LookupError(reference) from None
    return root
