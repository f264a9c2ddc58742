"""Fill in the middle: the prompt that asks a code model for the text between a prefix and a suffix."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypedDict

from fleetwing.checks import check_unicode
from fleetwing.frontend.text.control_tokens import ControlTokens
from fleetwing.frontend.text.detokenizer import StopChecker
from fleetwing.frontend.text.tokenizer import Tokenizer

_REPOSITORY, _FILE = "<|repo_name|>", "<|file_sep|>"
# A filling ends as a file did in training, which is not how a chat model's config says that a reply ends.
_END_TOKENS = (
    "<|endoftext|>",
    "<|fim_pad|>",
    "<fim_pad>",
    "<|file_separator|>",
    "▁<EOT>",
    _REPOSITORY,
    _FILE,
)


class LineLimits(TypedDict):
    """When a filling ends early, as editors ask. Its first line is always whole."""

    least_indent: int  # It ends at a line with fewer leading spaces and tabs.
    seconds: float | None  # It ends with the line that is under way so long after its first token.


@dataclass(frozen=True)
class Infill:
    """A gap in a text. The names of its fields are part of stored fingerprints."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # the names and texts of others, as context
    line_limits: LineLimits | None = None


class InfillFormat(NamedTuple):
    """The tokens that go before the prefix, the suffix and the middle, in one family's vocabulary."""

    prefix: str
    suffix: str
    middle: str
    is_suffix_first: bool = False
    names_files: bool = False  # It has Qwen's tokens for a repository and for each file of it.

    @property
    def markers(self) -> list[str]:
        return [text for text in (self.prefix, self.suffix, self.middle) if text]

    @property
    def end_tokens(self) -> list[str]:
        return [*self.markers, *_END_TOKENS]

    def prompt(self, infill: Infill, controls: ControlTokens) -> str:
        """The text for `controls.encode`. Code that spells a marker stays code."""

        def escaped(text: str) -> str:
            check_unicode("The prompt", text)
            return str(controls.escape(text))

        sides = [self.prefix + escaped(infill.prefix), self.suffix + escaped(infill.suffix)]
        gap = "".join(sides[::-1] if self.is_suffix_first else sides) + self.middle
        if infill.files and self.names_files:
            files = "".join(f"{_FILE}{escaped(name)}\n{escaped(text)}" for name, text in infill.files)
            return f"{_REPOSITORY}project\n{files}{_FILE}current\n{gap}"
        return "".join(f"{escaped(text)}\n\n" for _, text in infill.files) + gap


_FORMATS = (
    InfillFormat("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma and Granite 4
    InfillFormat("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder's, which Granite 3 has
    InfillFormat("<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"),  # DeepSeek
    InfillFormat("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    InfillFormat("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),  # Seed-Coder
    InfillFormat("[PREFIX]", "[SUFFIX]", "", is_suffix_first=True),  # Mistral
)


def find_infill_format(tokenizer: Tokenizer, controls: ControlTokens) -> InfillFormat | None:
    """The format whose markers are all among a model's control tokens."""

    def has_all(*texts: str) -> bool:
        return len(tokenizer.ids_of(texts) & controls.ids) == len(texts)

    format = next((each for each in _FORMATS if has_all(*each.markers)), None)
    return format and format._replace(names_files=has_all(_REPOSITORY, _FILE))


class LineStopChecker(StopChecker):
    """A `StopChecker` that also ends the text at its `LineLimits`. `matched` is then an empty string."""

    def __init__(self, stops: Sequence[str], limits: LineLimits) -> None:
        super().__init__(stops)
        self._limits = limits
        self._indent: int | None = None  # of the line that has begun, while it has only white space
        self._began: float | None = None

    def add(self, piece: str, *, may_stop: bool = True) -> str:
        if self.matched is not None:
            return ""
        end = self._end_in(piece)
        if end is None or not may_stop:
            return super().add(piece, may_stop=may_stop)
        text = super().add(piece[:end])
        self.matched = self.matched or ""
        return text

    def _end_in(self, piece: str) -> int | None:
        now, seconds = time.monotonic(), self._limits["seconds"]
        self._began = now if self._began is None else self._began
        for at, char in enumerate(piece):
            if self._indent is not None and char in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._limits["least_indent"]:
                return at
            self._indent = 0 if char == "\n" else None
            if char == "\n" and seconds is not None and now - self._began >= seconds:
                return at + 1
        return None
