"""Parses GBNF, the grammar notation of llama.cpp, into rules."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from fleetwing.errors import RequestError
from fleetwing.frontend.structured.patterns import ANY_CHAR, Chars, Scanner

MAX_REPEATS = 100_000
MAX_TOKEN_REFERENCES = 256

_SPACE = re.compile(r"(?:[ \t]+|#[^\r\n]*)*+")
_SPACE_AND_LINES = re.compile(r"(?:[ \t\r\n]+|#[^\r\n]*)*+")
_NAME = re.compile(r"[\w-]+", re.ASCII)
_FIRST_RULE = re.compile(rf"{_SPACE_AND_LINES.pattern}{_NAME.pattern}[ \t]*::=", re.ASCII)
_NUMBER = re.compile(r"[0-9]{1,12}")
_TOKEN = re.compile(r"<\[[-,0-9]+\]>|<(?!\[)[^>]*>")
_IDS = re.compile(r"([0-9]{1,12})(?:-([0-9]{1,12}))?")
_CHAR = re.compile(r"[^\\]|\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[trn\\\"\[\]-])")
_CONTROLS = {"t": "\t", "r": "\r", "n": "\n"}
_OPERATORS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


@dataclass(frozen=True)
class TokenSet:
    """A reference to tokens, which matches any one of a set, or any one outside it."""

    ranges: tuple[tuple[int, int], ...]  # of ids, inclusive
    is_negated: bool
    line: int

    def includes(self, id: int) -> bool:
        return any(low <= id <= high for low, high in self.ranges)


@dataclass(eq=False)
class Rule:
    """A choice among sequences of items. A group in parentheses is a rule without a name."""

    alternatives: list[list["Item"]] = field(default_factory=list)
    name: str = ""


class Item(NamedTuple):
    """A symbol that comes from `least` to `most` times. None stands for no limit."""

    symbol: "Rule | TokenSet | Chars | str"
    least: int = 1
    most: int | None = 1


def is_gbnf(text: str) -> bool:
    return _FIRST_RULE.match(text) is not None


def parse_gbnf(text: str, find_token: Callable[[str | int], int | None]) -> Rule:
    """Returns the root rule. `find_token` gives the id for a token's text or id, if the vocabulary has it."""
    return _GBNFParser(text, find_token).parse()


class _GBNFParser(Scanner):
    """A parser of one grammar. Unlike llama.cpp, it takes `_` in names, a leading `|` and left recursion."""

    def __init__(self, text: str, find_token: Callable[[str | int], int | None]) -> None:
        super().__init__(text)
        self._find_token = find_token
        self._token_references = 0
        self._rules: dict[str, Rule] = {}
        self._first_uses: dict[Rule, int] = {}

    def parse(self) -> Rule:
        self._match(_SPACE_AND_LINES)
        while self._at < len(self._text):
            rule = self._rule(self._expect(_NAME, "a rule's name"))
            self._match(_SPACE)
            if not self._take("::="):
                self._fail("expected ::=")
            self._match(_SPACE_AND_LINES)
            rule.alternatives = self._body()  # Of two definitions, the later counts.
            self._match(_SPACE_AND_LINES)
        for rule, at in self._first_uses.items():
            if not rule.alternatives:
                self._at = at
                self._fail(f"the rule {rule.name!r} is not defined")
        if "root" not in self._rules:
            raise RequestError("grammar is not valid GBNF: it has no root rule")
        return self._rules["root"]

    def _body(self) -> list[list[Item]]:
        groups = [Rule([[]])]  # those that are open, within the rule's own
        while True:
            self._match(_SPACE_AND_LINES if len(groups) > 1 else _SPACE)
            sequence, char = groups[-1].alternatives[-1], self._text[self._at : self._at + 1]
            if char in ("", "\r", "\n"):
                if len(groups) > 1:
                    self._fail("expected )")
                self._match(_SPACE_AND_LINES)
                if not self._text.startswith("|", self._at):
                    return groups[0].alternatives
            elif self._take("|"):
                self._match(_SPACE_AND_LINES)
                groups[-1].alternatives.append([])
            elif self._take("("):
                groups.append(Rule([[]]))
                sequence.append(Item(groups[-1]))
            elif len(groups) > 1 and self._take(")"):
                groups.pop()
            elif char in "*+?{":
                if not sequence:
                    self._fail(f"{char} has nothing before it to repeat")
                last = sequence.pop()
                symbol = last.symbol if (last.least, last.most) == (1, 1) else Rule([[last]])
                sequence.append(Item(symbol, *self._repeats()))
            else:
                sequence.append(Item(self._symbol()))

    def _symbol(self) -> Rule | TokenSet | Chars | str:
        if self._take('"'):
            return self._literal()
        if self._take("["):
            return self._class()
        if self._take("."):
            return ANY_CHAR
        if self._text[self._at] in "<!":
            return self._token()
        return self._rule(self._expect(_NAME, "a string, a class, a rule's name or the end of the line"))

    def _literal(self) -> str:
        start, chars = self._at, []
        while not self._take('"'):
            if (point := self._char(start, '"')) not in ANY_CHAR:
                self._fail(f"U+{point:04X} is not a character")
            chars.append(chr(point))
        return "".join(chars)

    def _class(self) -> Chars | str:
        start, is_negated, ranges = self._at, self._take("^"), []
        while not self._take("]"):
            low = high = self._char(start, "]")
            if not self._text.startswith("-]", self._at) and self._take("-"):
                high = self._char(start, "]")
            ranges.append((low, high))
        if not ranges:
            return ""  # as in llama.cpp
        return ~Chars.of(ranges) if is_negated else Chars.of(ranges)

    def _char(self, start: int, closing: str) -> int:
        if self._at == len(self._text):
            self._at = start - 1
            self._fail(f"this has no closing {closing}")
        spelled = self._expect(_CHAR, r"one of the escapes \xXX \uXXXX \UXXXXXXXX \t \r \n \\ \" \[ \] \-")
        if len(spelled) > 2:
            return int(spelled[2:], 16)
        return ord(spelled if len(spelled) == 1 else _CONTROLS.get(spelled[1], spelled[1]))

    def _token(self) -> TokenSet:
        start, is_negated = self._at, self._take("!")
        spelled = self._expect(_TOKEN, "a token, such as <think>, <[7]> or <[7,10-15]>")
        end, self._at = self._at, start
        if spelled.startswith("<["):
            ranges = tuple(map(self._ids, spelled[2:-2].split(",")))
        else:
            ranges = ((self._id(spelled),) * 2,)
        self._token_references += len(ranges)
        if self._token_references > MAX_TOKEN_REFERENCES:
            self._fail(f"a grammar may name {MAX_TOKEN_REFERENCES} tokens or ranges of them at most")
        self._at = end
        return TokenSet(ranges, is_negated, self._line)

    def _ids(self, spelled: str) -> tuple[int, int]:
        found = _IDS.fullmatch(spelled) or self._fail("expected ids, as in <[7,10-15]>")
        low, high = self._id(int(found[1])), self._id(int(found[2] or found[1]))
        if high < low:
            self._fail("the ids of a range must be in order")
        return low, high

    def _id(self, name: str | int) -> int:
        if (id := self._find_token(name)) is None:
            self._fail(f"{str(name)[:80]} is not one token of this model")
        return id

    def _repeats(self) -> tuple[int, int | None]:
        if not self._take("{"):
            self._at += 1
            return _OPERATORS[self._text[self._at - 1]]
        self._match(_SPACE_AND_LINES)
        least = int(self._expect(_NUMBER, "a number"))
        most: int | None = least
        self._match(_SPACE_AND_LINES)
        if self._take(","):
            self._match(_SPACE_AND_LINES)
            most = int(digits[0]) if (digits := self._match(_NUMBER)) else None
            self._match(_SPACE_AND_LINES)
        if not least <= (least if most is None else most) <= MAX_REPEATS:
            self._fail(f"the counts must be in order, and at most {MAX_REPEATS}")
        if not self._take("}"):
            self._fail("expected }")
        return least, most

    def _rule(self, name: str) -> Rule:
        if name not in self._rules:
            self._rules[name] = Rule(name=name)
            self._first_uses[self._rules[name]] = self._at - len(name)
        return self._rules[name]

    def _expect(self, pattern: re.Pattern[str], what: str) -> str:
        return (self._match(pattern) or self._fail(f"expected {what}"))[0]

    @property
    def _line(self) -> int:
        return self._text.count("\n", 0, self._at) + 1

    def _fail(self, problem: str) -> NoReturn:
        place = self._text[self._at : self._at + 20].partition("\n")[0]
        where = f"line {self._line}, at {repr(place) if place else 'its end'}"
        raise RequestError(f"grammar is not valid GBNF: {where}: {problem}")
