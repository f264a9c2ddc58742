"""Control tokens: those that mark turns, reasoning, tool calls and images. Only a chat template writes them.

A request's text is *escaped* before the template sees it: each character that can delimit a control token
is swapped for a lone surrogate, which valid text never holds. However the template then joins, cuts or
filters that text, it cannot spell a control token. `encode` reads the surrogates as ordinary characters.
"""

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import groupby, zip_longest
from typing import Any

from fleetwing.frontend.text.messages import REASONING_KEYS
from fleetwing.frontend.text.tags import THINKING_TAGS, TOOL_RESULT_TAGS
from fleetwing.frontend.text.tokenizer import RenamedTokenizer, Tokenizer

_BARS = "|\uff5c"
_BARRED = re.compile(f"<[{_BARS}].*[{_BARS}]>")
_BRACKETED = re.compile(r"[<\[].*\w.*[>\]]")
_DELIMITER = re.compile(r"[^\w\s]")
_FIRST_ESCAPE = 0xDB80
_PRINTED_ESCAPE = re.compile(r"\\u(db[89a-f][0-9a-f])")  # as `repr` and ASCII-only JSON write one


def is_barred(text: str) -> bool:
    """Whether it looks like `<|this|>`, which is a control token however it is flagged."""
    return bool(_BARRED.fullmatch(text))


class ControlTokens:
    """A model's control tokens, and the escapes that keep requests from spelling them. Thread-safe."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        is_printed: Callable[[str], bool],
        reasoning_end: str = THINKING_TAGS.closing,
    ) -> None:
        """`is_printed`: whether the model's prompts are marked up with some text."""
        self._tokenizer = tokenizer
        self._reasoning_end = reasoning_end
        tags = (*tokenizer.markers, *TOOL_RESULT_TAGS)
        # Many are not flagged as special. Other added tokens are plain vocabulary: words, spaces or HTML.
        self._ids = {
            text: token
            for token, text in tokenizer.added_tokens.items()
            if (token in tokenizer.special_ids and text.strip())
            or _BARRED.fullmatch(text)
            or text in tags
            or token in tokenizer.structural_tokens
            or (_BRACKETED.fullmatch(text) and (any(text in tag for tag in tags) or is_printed(text)))
        }
        self.ids = frozenset(self._ids.values())
        # Those that a reply shows in its text. One that could open a turn is never taken back from there.
        self._in_replies = [
            text
            for text, token in self._ids.items()
            if (text in tags or not (token in tokenizer.special_ids or _BARRED.fullmatch(text)))
            and token not in tokenizer.structural_tokens
        ]
        marks = {mark for text in self._ids for mark in _delimiters(text) or [text]}
        # A token with no delimiter, such as a bare word, is escaped wherever it is spelled whole.
        escapes = {char: chr(_FIRST_ESCAPE + n) for n, char in enumerate(sorted({m[0] for m in marks}))}
        self._escaped = {mark: escapes[mark[0]] + mark[1:] for mark in sorted(marks)}
        self._unescaped = {escape: char for char, escape in escapes.items()}

    def escape(self, value: Any) -> Any:
        """A copy of some JSON data, in which no string can be part of a control token."""
        if isinstance(value, str):
            for mark, escaped in self._escaped.items():
                value = value.replace(mark, escaped)
            return value
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [*map(self.escape, value)] if isinstance(value, list) else value

    def escape_message(self, message: dict[str, Any]) -> dict[str, Any]:
        """An escaped copy. Tags in the assistant's own words stay tokens, as the model wrote them."""
        escaped: dict[str, Any] = self.escape(message)
        if message["role"].isalpha():
            escaped["role"] = message["role"]
        if message["role"] == "assistant":
            in_reasoning = [tag for tag in self._in_replies if tag not in self._reasoning_end]
            content = escaped.get("content")
            for holder, key, tags in [
                (escaped, "content", self._in_replies),
                *((part, "text", self._in_replies) for part in content or () if isinstance(content, list)),
                *((escaped, key, in_reasoning) for key in REASONING_KEYS),
            ]:
                for tag in tags if isinstance(holder.get(key), str) else ():
                    holder[key] = holder[key].replace(self.escape(tag), tag)
        return escaped

    def unescape(self, text: str) -> str:
        """The text for display. It has the same length, but does not tell text from control tokens."""
        for escape, char in self._unescaped.items():
            text = text.replace(escape, char)
        return text

    def safe_prompt(self, plain: str | None, escaped: str) -> str:
        """Of a template's outputs for a request and for its escaped copy, the one to `encode`.

        The plain one is exact even if the template looks for a delimiter, so it is used unless it has
        other control tokens, or is None because the template refused them.
        """
        pairs = zip_longest(self._pattern.finditer(plain or ""), self._pattern.finditer(escaped))
        if plain is not None and all(one and other and one[0] == other[0] for one, other in pairs):
            return plain
        return _PRINTED_ESCAPE.sub(self._escape_printed_as, escaped)

    def first_in(self, text: str) -> int | None:
        """The control token that the text starts with."""
        return self._ids[found[0]] if (found := self._pattern.match(text)) else None

    def last_before(self, text: str, end: int, skipped: str | None = None) -> tuple[int, int, int] | None:
        """Where the last control token before `end` starts, its id, and how often it came earlier."""
        found = [each for each in self._pattern.finditer(text, 0, end) if each[0] != skipped]
        if not found:
            return None
        *earlier, last = found
        return last.start(), self._ids[last[0]], sum(each[0] == last[0] for each in earlier)

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Token ids with a control token only where the text spells one exactly, and not escaped."""
        if not any(escape in text for escape in self._unescaped):
            ids = self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
            allowed = len(self._pattern.findall(text))
            if add_special_tokens:
                allowed += len(self._tokenizer.encode(""))
            # A normalizer can make more of them, as from full-width brackets.
            if sum(map(self.ids.__contains__, ids)) <= allowed:
                return ids
        renamed = self._renamed
        text = self.unescape(self._pattern.sub(lambda found: renamed.names[self._ids[found[0]]], text))
        return renamed.encode(text, add_special_tokens=add_special_tokens)

    @cached_property
    def _renamed(self) -> RenamedTokenizer:
        return self._tokenizer.renamed(self.ids)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        return re.compile(_any_of(sorted(self._ids)) if self._ids else "(?!)")

    def _escape_printed_as(self, found: re.Match[str]) -> str:
        return escape if (escape := chr(int(found[1], 16))) in self._unescaped else found[0]


def _delimiters(token: str) -> list[str]:
    """A token's brackets, and its bars: a template may put brackets of its own around a request's word."""
    text = token.strip()
    return _DELIMITER.findall(text[:1] + text[-1:]) + [bar for bar in _BARS if bar in text]


def _any_of(texts: Iterable[str]) -> str:
    """A pattern for the longest of some sorted texts. As a trie, it is no slower for thousands of them."""
    branches = []
    for first, group in groupby(texts, key=lambda text: text[:1]):
        alike = list(group)
        rest = _any_of(text[1:] for text in alike) if len(alike) > 1 else re.escape(alike[0][1:])
        branches.append(re.escape(first) + rest)
    return f"(?:{'|'.join(reversed(branches))})"
