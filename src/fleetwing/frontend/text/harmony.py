"""Harmony, the format of gpt-oss, in which a reply is a series of messages.

Each is `<|start|>assistant`, a header, `<|message|>`, a body and `<|end|>`. The header names a channel:
`analysis` for reasoning, `commentary` for remarks and `final` for the answer. One that names a recipient, as
in `to=functions.weather`, makes the body the arguments of a call. The prompt has the first `<|start|>`, and
an end token takes the place of the last `<|end|>`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, Self

from fleetwing.frontend.text.reasoning import ReasoningPhase
from fleetwing.frontend.text.tags import CALL_SIGN
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.frontend.tools.formats import HARMONY

_MAY_BE_HEADER = re.compile(r"\s*(?:t|to|to=.*)?", re.DOTALL)  # before its first marker
_ROLE = re.compile(r"<\|start\|>\s*([^\s<]+)")
_CHANNEL = re.compile(r"<\|channel\|>\s*(\w+)")
_RECIPIENT = re.compile(r"(?<![^\s>])to=(?!assistant\b|user\b)([^\s<]+)")
_UNMARKED_ANSWER = re.compile(r"<\|channel\|>final\s*+(?!<\|)(.+)", re.DOTALL)  # It lacks `<|message|>`.
_MAX_HEADER_CHARS = 512
_BEFORE_RECIPIENT = HARMONY.marker.removesuffix("functions.")


class ChannelParser:
    """Separates reasoning from the rest of a Harmony reply. It stands in for a `ReasoningParser`.

    Only the markers' own tokens count, so a model can quote their spellings. A call goes into the answer
    under `CALL_SIGN` and one form of header, for a `ToolCallParser` to read.
    """

    def __init__(self, markers: Mapping[int, str], *, may_end: bool) -> None:
        """`markers`: their texts by id. `may_end`: whether the end of the final message ends the reply."""
        self.is_over = False
        self._markers = markers
        self._may_end = may_end
        self._body: Literal["reasoning", "remark", "final", "call"] | None = None  # None in a header
        self._header = ""
        self._has_marker = False  # in that header
        self._held = ""  # white space, which is shown only if more of its kind of text follows
        self._has_reasoned = self._has_spoken = self._is_body_empty = False

    @classmethod
    def after_prompt(cls, prompt: Sequence[int], tokenizer: Tokenizer, *, may_end: bool) -> Self | None:
        """The parser for what follows a prompt, or None if that is no part of the assistant's messages."""
        parser = cls(markers := tokenizer.structural_tokens, may_end=may_end)
        start = next(
            (at for at in reversed(range(len(prompt))) if markers.get(prompt[at]) == "<|start|>"), None
        )
        if start is None:
            return None
        if markers.get(prompt[-1]) == "<|end|>":
            return parser
        for token in prompt[start:]:
            parser.add(tokenizer.token_text(token), token)
            if parser._body is not None:
                break
        if parser._header == "<|start|>assistant":
            parser._header, parser._has_marker = "", False
        parser._is_body_empty = parser._body == "reasoning"
        return None if parser.is_over or parser._body == "call" else parser

    @property
    def phase(self) -> ReasoningPhase:
        if self._body is None:
            return ReasoningPhase.UNDECIDED
        return ReasoningPhase.THINKING if self._body == "reasoning" else ReasoningPhase.ANSWERING

    def add(self, piece: str, token: int = -1) -> tuple[str, str]:
        """The reasoning and the answer that are now safe to show, after the piece that a token spells."""
        marker = self._markers.get(token, "")
        reasoning, answer = self._read(piece.removesuffix(marker))
        if marker == "<|end|>":
            self.is_over |= self._may_end and self._body == "final"
            self._body, self._header, self._has_marker = None, "", False
        elif marker == "<|message|>":
            answer += "" if self._body else self._begin_body()
        elif marker and (self._body is None or marker != "<|constrain|>"):
            self._body, self._header, self._has_marker = None, self._header + marker, True
        return reasoning, answer

    def finish(self) -> tuple[str, str]:
        """What was held back for a header that never came."""
        answer = _UNMARKED_ANSWER.search(self._header)
        # With a brace, it is a malformed call and no header that was cut short.
        is_header = (self._has_marker or "to=" in self._header) and "{" not in self._header
        text = answer[1] if answer else "" if is_header else self._header.strip()
        return "", text and "\n\n" * self._has_spoken + text

    def _read(self, text: str) -> tuple[str, str]:
        if self._body is None:
            self._header += text
            is_header = self._has_marker or _MAY_BE_HEADER.fullmatch(self._header)
            if is_header and len(self._header) <= _MAX_HEADER_CHARS:
                return "", ""
            answer = _UNMARKED_ANSWER.search(self._header)
            text, self._header, self._has_marker = answer[1] if answer else self._header, "", False
            self._body, self._is_body_empty = "final" if answer else "remark", True
        if self._body == "call":
            return "", text
        if self._body == "reasoning":
            return self._trimmed(text), ""
        if text and self._is_body_empty:
            text = "\n\n" * self._has_spoken + text
            self._is_body_empty, self._has_spoken = False, True
        return "", text

    def _trimmed(self, text: str) -> str:
        """The reasoning without white space around any message of it, and with a line break between them."""
        if self._is_body_empty:
            text, self._held = text.lstrip(), "\n" * self._has_reasoned
        text = self._held + text
        shown = text.rstrip()
        self._held = text[len(shown) :]
        if shown:
            self._is_body_empty, self._has_reasoned = False, True
        return shown

    def _begin_body(self) -> str:
        """Goes by the header, and returns what stands for it in the answer."""
        header, self._header, self._has_marker, self._is_body_empty = self._header, "", False, True
        # The model may name a channel that it does not mean before the one that it does.
        channel = ["commentary", *_CHANNEL.findall(header)][-1]
        self.is_over |= self._may_end and any(role != "assistant" for role in _ROLE.findall(header))
        if recipient := _RECIPIENT.search(header):
            self._body = "call"
            return CALL_SIGN + _BEFORE_RECIPIENT + recipient[1] + HARMONY.name.closing
        self._body = "reasoning" if channel == "analysis" else "final" if channel == "final" else "remark"
        return ""
