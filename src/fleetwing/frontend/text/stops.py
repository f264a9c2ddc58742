"""Stop strings, found in text that arrives in pieces."""

from collections.abc import Mapping, Sequence
from itertools import repeat

_MARKS = range(0xD800, 0xE000)  # Lone surrogates, which no reply's text holds.


class StopStrings:
    """A request's stop strings, which may spell special tokens although those have no text.

    A string that is one such token is a stop token. For a longer one, each of its special tokens leaves a
    mark in the text that is scanned.
    """

    def __init__(self, strings: Sequence[str], special: Mapping[int, str]) -> None:
        """`special`: the special tokens in the strings, with their spellings."""
        self.tokens = {token: text for token, text in special.items() if text in strings}
        longer = [token for token in special if token not in self.tokens]
        self.marks = dict(zip(longer, map(chr, _MARKS), strict=False))
        self._no_marks = dict.fromkeys(map(ord, self.marks.values()))
        # By what to scan for. A model can also write a special token's spelling as ordinary text.
        self.given = {text: text for text in strings}
        for text in strings:
            marked = text
            for token, mark in self.marks.items():
                marked = marked.replace(special[token], mark)
            self.given[marked] = text

    def unmarked(self, text: str) -> str:
        return text.translate(self._no_marks) if self.marks else text


class StopScanner:
    """Passes text on up to the first stop string, holding back any ending that could grow into one.

    The first is the one that is complete first, so the cut does not depend on how the text was split.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""
        # Where each stop string's partial match begins in the held text. The next begins no earlier.
        self._starts = (0,) * len(stops)
        self.matched: str | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        """The text that is now safe to show. Unless it `may_stop`, a stop string that ends here is text."""
        if not self._stops:
            return piece
        if self.matched is not None:
            return ""
        text = self._held + piece
        matches = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches and may_stop:
            _, start, self.matched = min(matches)
            self._held = ""
            return text[:start]
        starts = list(map(start_of_partial_match, repeat(text), self._stops, self._starts))
        safe = min(starts)
        self._held, self._starts = text[safe:], tuple(start - safe for start in starts)
        return text[:safe]

    def finish(self) -> str:
        """What was held back for a stop string that never came."""
        return self._held


def start_of_partial_match(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending that could grow into `stop` begins, or the length of the text."""
    at = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
