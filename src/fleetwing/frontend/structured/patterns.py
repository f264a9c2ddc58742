"""Regexes: sets of characters, and a parser for JSON Schema's patterns, which are JavaScript's.

What is written back out is in Rust's syntax, which llguidance reads. The GBNF parser shares `Chars` and
`Scanner`.
"""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NoReturn

from fleetwing.errors import RequestError

_LAST = 0x10FFFF
_SCALARS = ((0, 0xD7FF), (0xE000, _LAST))  # UTF-8 has no surrogates.


@dataclass(frozen=True)
class Chars:
    """A set of characters."""

    ranges: tuple[tuple[int, int], ...]  # of code points: inclusive, in order and apart

    @classmethod
    def of(cls, ranges: Iterable[tuple[int, int]]) -> "Chars":
        merged: list[tuple[int, int]] = []
        for low, high in sorted((max(a, c), min(b, d)) for a, b in ranges for c, d in _SCALARS):
            if low > high:
                continue
            if merged and low <= merged[-1][1] + 1:
                merged[-1] = merged[-1][0], max(high, merged[-1][1])
            else:
                merged.append((low, high))
        return cls(tuple(merged))

    @classmethod
    def among(cls, text: str) -> "Chars":
        return cls.of((ord(char), ord(char)) for char in text)

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __contains__(self, point: int) -> bool:
        return any(low <= point <= high for low, high in self.ranges)

    def __or__(self, other: "Chars") -> "Chars":
        return Chars.of(self.ranges + other.ranges)

    def __invert__(self) -> "Chars":
        lows = [0, *(high + 1 for _, high in self.ranges)]
        highs = [*(low - 1 for low, _ in self.ranges), _LAST]
        return Chars.of(zip(lows, highs, strict=True))

    @property
    def members(self) -> str:
        """The text between the brackets of its character class."""
        return "".join(_escaped(a) if a == b else f"{_escaped(a)}-{_escaped(b)}" for a, b in self.ranges)

    @property
    def regex(self) -> str:
        if len(self.ranges) == 1 and self.ranges[0][0] == self.ranges[0][1]:
            return self.members
        # Rust's negation of the two ranges around the surrogates would leave their neighbours in.
        return f"[{self.members}]" if self else r"[^\x00-\x{10ffff}]"


ANY_CHAR = Chars(_SCALARS)


def quantifier(least: int, most: int | None) -> str:
    """The suffix for so many repeats, in a regex and in Lark alike."""
    short = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return short.get((least, most), f"{{{least},{'' if most is None else most}}}")


def lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _escaped(point: int) -> str:
    if point < 0x80:
        return chr(point) if chr(point).isalnum() else f"\\x{point:02x}"
    return f"\\x{{{point:x}}}"


_MAX_DEPTH = 100

WORD = Chars.of([(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)])
_SPACE = Chars.among("\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000") | Chars.of([(0x2000, 0x200A)])
# JavaScript and Pydantic disagree on whether these are spaces, so neither \s nor \S gives them.
_DISPUTED = Chars.among("\x85\ufeff")
_SHORTHANDS = {"d": Chars.of([(0x30, 0x39)]), "w": WORD, "s": _SPACE}
_NOT_LINE_END = ~Chars.among("\n\r\u2028\u2029")
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "b": 8, "0": 0}

_RUST_ONLY = re.compile(r"\\\\|(\(\?[-a-zA-Z]+[:)]|\\[xU]\{|\\U|\\[pP][A-Z]|\[:\^?[a-z]+:\]|(?:&&|--)\[\^)")
_GROUP = re.compile(r"\((?:\?(?:(?P<look><?[=!])|:|P?<\w+>))?")
_REPEATS = re.compile(r"(?:(?P<sign>[*+?])|\{(?P<least>[0-9]{1,9})(?P<comma>,(?P<most>[0-9]{0,9}))?\})\??")
_PROPERTY = re.compile(r"\\[pP]\{[\w=]+\}")
_HEX = re.compile(
    r"\\u([dD][89abAB]\w\w)\\u([dD][c-fC-F]\w\w)|\\(?:x(\w\w)|u(\w{4})|u\{(\w{1,6})\})", re.ASCII
)
_CONTROL_LETTER = re.compile(r"\\c([a-zA-Z])")


class Anchor(Enum):
    """A test of a position, which matches no character."""

    START = auto()
    END = auto()
    WORD_EDGE = auto()
    NOT_WORD_EDGE = auto()


_ANCHORS = {
    **dict.fromkeys(("^", r"\A"), Anchor.START),
    **dict.fromkeys(("$", r"\z", r"\Z"), Anchor.END),  # The last two are Rust's and Python's.
    r"\b": Anchor.WORD_EDGE,
    r"\B": Anchor.NOT_WORD_EDGE,
}


@dataclass(frozen=True, eq=False)
class UnicodeClass:
    """A class with a property such as \\p{L}, whose members only llguidance knows."""

    regex: str


@dataclass(frozen=True, eq=False)
class Alternation:
    """A choice among sequences of nodes."""

    alternatives: tuple[tuple["Node", ...], ...]


@dataclass(frozen=True, eq=False)
class Lookahead:
    """A test of the text that follows, which consumes none."""

    body: Alternation
    is_negated: bool


@dataclass(frozen=True, eq=False)
class Repeat:
    """A node that comes from `least` to `most` times. None stands for no limit."""

    body: "Node"
    least: int
    most: int | None


Node = Chars | UnicodeClass | Anchor | Alternation | Lookahead | Repeat
ANYTHING = Repeat(ANY_CHAR, 0, None)


def has_rust_syntax(pattern: str) -> bool:
    """Whether it has syntax that JavaScript lacks. Pydantic's patterns may, and llguidance reads that."""
    return any(_RUST_ONLY.findall(pattern))


def parse_pattern(pattern: str) -> Alternation:
    return _PatternParser(pattern).parse()


def plain_regex(node: Node) -> str | None:
    """The node in Rust's syntax, or None if it has an anchor or a lookahead."""
    if isinstance(node, Chars | UnicodeClass):
        return node.regex
    if isinstance(node, Repeat):
        body = plain_regex(node.body)
        return body and body + quantifier(node.least, node.most)
    if not isinstance(node, Alternation):
        return None
    alternatives = [[plain_regex(each) for each in sequence] for sequence in node.alternatives]
    if any(None in sequence for sequence in alternatives):
        return None
    return f"(?:{'|'.join(''.join(filter(None, sequence)) for sequence in alternatives)})"


class Scanner:
    """A text and a position in it, which moves past whatever `_take` or `_match` finds there."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._at = 0

    def _take(self, text: str) -> bool:
        if is_next := self._text.startswith(text, self._at):
            self._at += len(text)
        return is_next

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self._text, self._at):
            self._at = found.end()
        return found


class _PatternParser(Scanner):
    """A recursive-descent parser of one pattern."""

    def parse(self) -> Alternation:
        group = self._group(0)
        if self._at < len(self._text):
            self._fail("has an unopened group")
        return group

    def _group(self, depth: int) -> Alternation:
        if depth > _MAX_DEPTH:
            self._fail("is nested too deeply")
        alternatives: list[list[Node]] = [[]]
        while self._at < len(self._text) and self._text[self._at] != ")":
            sequence = alternatives[-1]
            if self._take("|"):
                alternatives.append([])
            elif found := self._match(_REPEATS):
                if not sequence or isinstance(sequence[-1], Repeat):
                    self._fail("has a repeat of nothing")
                sequence.append(Repeat(sequence.pop(), *self._counts(found)))
            else:
                sequence.append(self._atom(depth))
        return Alternation(tuple(map(tuple, alternatives)))

    def _counts(self, found: re.Match[str]) -> tuple[int, int | None]:
        if found["sign"]:
            return int(found["sign"] == "+"), 1 if found["sign"] == "?" else None
        least = int(found["least"])
        most = int(found["most"]) if found["most"] else None if found["comma"] else least
        if most is not None and most < least:
            self._fail("has counts out of order")
        return least, most

    def _atom(self, depth: int) -> Node:
        if found := self._match(_GROUP):
            if (found["look"] or "").startswith("<"):
                self._fail("has a lookbehind")
            group = self._group(depth + 1)
            if not self._take(")"):
                self._fail("has an unclosed group")
            return Lookahead(group, found["look"] == "!") if found["look"] else group
        for spelled, anchor in _ANCHORS.items():
            if self._take(spelled):
                return anchor
        if self._take("."):
            return _NOT_LINE_END
        if self._take("["):
            return self._class()
        member = self._member(is_negated=False)
        if isinstance(member, int):
            return Chars.of([(member, member)])
        return UnicodeClass(member) if isinstance(member, str) else member

    def _class(self) -> Chars | UnicodeClass:
        is_negated = self._take("^")
        ranges: list[tuple[int, int]] = []
        properties = ""
        while not self._take("]"):
            members = [self._member(is_negated=is_negated)]
            if not self._text.startswith("-]", self._at) and self._take("-"):
                low, high = members[0], self._member(is_negated=is_negated)
                if isinstance(low, int) and isinstance(high, int):
                    if high < low:
                        self._fail("has a range out of order")
                    ranges.append((low, high))
                    continue
                members += [ord("-"), high]
            for member in members:
                if isinstance(member, str):
                    properties += member
                else:
                    ranges += [(member, member)] if isinstance(member, int) else member.ranges
        chars = Chars.of(ranges)
        if properties:
            return UnicodeClass(f"[{'^' * is_negated}{properties}{chars.members}]")
        return ~chars if is_negated else chars

    def _member(self, *, is_negated: bool) -> int | Chars | str:
        """A code point, a shorthand's set or a Unicode property."""
        if found := self._match(_PROPERTY):
            return found[0]
        if found := self._match(_CONTROL_LETTER):
            return ord(found[1]) % 32
        if found := self._match(_HEX):
            try:
                units = [int(digits, 16) for digits in found.groups() if digits]
            except ValueError:
                self._fail(f"has the escape {found[0]}")
            return units[0] if len(units) == 1 else 0x10000 + (units[0] & 0x3FF) * 0x400 + (units[1] & 0x3FF)
        is_escaped = self._take("\\")
        if self._at == len(self._text):
            self._fail("ends too soon")
        char = self._text[self._at]
        self._at += 1
        if not is_escaped or not (char.isascii() and char.isalnum()):
            return ord(char)
        if chars := _SHORTHANDS.get(char.lower()):
            if char in "sS" and char.isupper() != is_negated:
                chars |= _DISPUTED
            return ~chars if char.isupper() else chars
        if char not in _CONTROLS:
            self._fail("has a backreference" if char.isdigit() or char == "k" else f"has the escape \\{char}")
        return _CONTROLS[char]

    def _fail(self, problem: str) -> NoReturn:
        raise RequestError(f"the pattern {self._text[:80]!r} {problem}")
