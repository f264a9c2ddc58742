"""Sets of characters, strings and repeats, as llguidance's Lark and its regexes (Rust's) spell them."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

_LAST = 0x10FFFF
_SCALARS = ((0, 0xD7FF), (0xE000, _LAST))  # UTF-8 has no surrogates.


@dataclass(frozen=True)
class Chars:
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
        """What stands between the brackets of a class."""
        return "".join(_escaped(a) if a == b else f"{_escaped(a)}-{_escaped(b)}" for a, b in self.ranges)

    @property
    def regex(self) -> str:
        if len(self.ranges) == 1 and self.ranges[0][0] == self.ranges[0][1]:
            return self.members
        # Rust's negation of the two ranges around the surrogates would leave their neighbours in.
        return f"[{self.members}]" if self else r"[^\x00-\x{10ffff}]"


ANY_CHAR = Chars(_SCALARS)


def quantifier(least: int, most: int | None) -> str:
    """Lark writes these as regexes do."""
    short = {(1, 1): "", (0, 1): "?", (0, None): "*", (1, None): "+"}
    return short.get((least, most), f"{{{least},{'' if most is None else most}}}")


def lark_literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def _escaped(point: int) -> str:
    if point < 0x80:
        return chr(point) if chr(point).isalnum() else f"\\x{point:02x}"
    return f"\\x{{{point:x}}}"
