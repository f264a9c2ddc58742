"""The parser of tool calls, for every `ToolCallFormat`."""

import re
from collections.abc import Iterable
from copy import copy
from enum import Enum, auto
from functools import cache
from typing import Self

from fleetwing.frontend.text.tags import CALL_SIGN, start_of_partial_match
from fleetwing.frontend.tools.arguments import (
    STRICT_JSON,
    ArgumentReader,
    JsonReader,
    literal_end,
    reader_for,
    skip_space,
)
from fleetwing.frontend.tools.formats import HARMONY, Start, ToolCallFormat
from fleetwing.frontend.tools.toolset import TOOL_NAME, Toolset
from fleetwing.results import ToolCall

_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_TAG_OR_SIGN = re.compile(r"<[^<>]+>|\S")


class _State(Enum):
    """What a `ToolCallParser` is reading."""

    TEXT = auto()
    CALL = auto()  # after a marker, or where a call without one may begin
    AFTER_CALL = auto()


class _IncompleteError(Exception):
    """The signal that the head of a call may be right so far, but has not ended."""


class ToolCallParser:
    """Finds tool calls in an answer that arrives in pieces, with the same result wherever those are cut.

    A call that the model writes freely may turn out malformed, and must then be shown as text, so it is
    held until it is whole. A required call is kept well formed by a grammar, so it is passed on as it grows.
    """

    def __init__(self, toolset: Toolset) -> None:
        self._toolset = toolset
        self._format = toolset.format
        starts = self._format.starts
        # No grammar holds to its schema a call that only leaves out its marker.
        unmarked = [
            each for each in starts if not each.marker and not (toolset.strict and self._format.marker)
        ]
        # A Harmony call begins only at a `CALL_SIGN`, so that a model can quote a header.
        self._starts = [each for each in starts if each.marker and self._format is not HARMONY]
        self._state = _State.TEXT
        self._held = ""
        self._calls = 0
        self._has_spoken = False
        self._gap = ""  # It keeps the words after calls from running into those before.
        self._is_in_list = False  # so that a separator leads to another call
        # Of the call being read:
        self._start = starts[0]
        self._lead = ""  # its marker, with the white space before that
        self._body = ""  # all that came after
        self._name = ""  # empty in a free call that is one JSON object, whose keys may come in any order
        self._reader: ArgumentReader | None = None
        self._arguments = ""  # as JSON, less what was passed on
        if unmarked and not (toolset.required and self._format.marker):
            self._begin(unmarked[0], "")

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__ | {"_reader": copy(self._reader)}
        return twin

    @property
    def is_full(self) -> bool:
        """Whether the reply has made the only call that it may."""
        return self._calls > 0 and not self._toolset.parallel

    @property
    def has_only_whole_calls(self) -> bool:
        return self._calls > 0 and not (self._toolset.required and self._reader)

    def add(self, piece: str) -> tuple[str, list[ToolCall]]:
        """The text and the fragments of calls that are now safe to show."""
        calls: list[ToolCall] = []
        first, *messages = piece.split(CALL_SIGN)
        shown = self._read(first, calls)
        for message in messages:
            shown += self.finish()
            self._end_call(_State.TEXT)
            self._begin(Start("", self._format.name.opening), "")
            shown += self._read(message, calls)
        return shown, calls

    def finish(self) -> str:
        """What was held back for a call that never came, or never ended."""
        if self._toolset.required or self._state is _State.AFTER_CALL:
            return ""
        return self._spoken(self._lead + self._body + self._held)

    def _spoken(self, text: str) -> str:
        if text:
            text, self._gap, self._has_spoken = self._gap + text, "", True
        return text

    def _read(self, piece: str, calls: list[ToolCall]) -> str:
        shown = ""
        rest, self._held = self._held + piece, ""
        while rest and not self.is_full:
            if self._state is _State.AFTER_CALL:
                rest = self._skip_call_ending(rest)
                continue
            text, rest = self._read_text(rest) if self._state is _State.TEXT else self._read_call(rest, calls)
            shown += self._spoken(text)
        return shown

    def _read_text(self, text: str) -> tuple[str, str]:
        if not self._starts:
            return text, ""
        found = [(at, start) for start in self._starts if (at := text.find(start.marker)) >= 0]
        if not found:
            shown = text[: min(start_of_partial_match(text, each.marker) for each in self._starts)].rstrip()
            self._held = text[len(shown) :]
            return shown, ""
        at, start = min(found)
        shown, end = text[:at].rstrip(), at + len(start.marker)
        self._begin(start, text[len(shown) : end])
        return shown, text[end:]

    def _begin(self, start: Start, lead: str) -> None:
        self._state, self._start, self._lead = _State.CALL, start, lead

    def _read_call(self, text: str, calls: list[ToolCall]) -> tuple[str, str]:
        self._body += text
        is_new = self._reader is None
        try:
            if self._reader is None:
                self._reader, text = self._read_head(self._body)
            written, rest = self._reader.read(text)
        except _IncompleteError:
            return "", ""
        except ValueError:
            return self._give_up(self._body)
        if self._toolset.required:
            if is_new or written:
                calls.append(ToolCall(index=self._calls, name=self._name * is_new, arguments=written))
        else:
            self._arguments += written
            if rest is not None:
                try:
                    calls.append(self._whole_call())
                except (ValueError, RecursionError):
                    return self._give_up(rest)
        if rest is None:
            return "", ""
        self._calls += 1
        self._gap = "\n\n" * self._has_spoken
        self._is_in_list = bool(self._format.frame.opening)
        self._end_call(_State.AFTER_CALL)
        return "", rest

    def _read_head(self, text: str) -> tuple[ArgumentReader, str]:
        """The reader of what follows the head, and the text that does."""
        format = self._format
        if format.is_object and not self._toolset.required:
            if not (text := text.lstrip("[ \t\r\n" if format.frame.opening else None)):
                raise _IncompleteError
            return JsonReader(), text
        at = skip_space(text, _after(self._start.rest, text, 0))
        name, at = _name_at(text, at)
        if name not in self._toolset.callable:
            raise ValueError("No tool has that name")
        if format.id_marker and literal_end(text, format.id_marker, at) != -1:
            _, at = _name_at(text, _after(format.id_marker, text, at))
        at = _after(format.name.closing, text, at)
        self._name = name
        return reader_for(format.syntax, self._toolset.callable[name]), text[at:]

    def _whole_call(self) -> ToolCall:
        written = STRICT_JSON.decode(self._arguments)
        if self._name:
            return ToolCall(index=self._calls, name=self._name, arguments=self._arguments)
        name = written.get("name")
        if not isinstance(name, str) or name not in self._toolset.callable:
            raise ValueError("No tool has that name")
        arguments = written.get("arguments", written.get("parameters"))
        # Without a marker, an object that has only a name is more likely an answer.
        is_marked = self._start.marker or (self._calls and self._format.marker)
        text = "{}" if arguments is None and is_marked else _text_of(arguments, self._arguments)
        return ToolCall(index=self._calls, name=name, arguments=text)

    def _give_up(self, unread: str) -> tuple[str, str]:
        """Shows what was taken for a call, but for its `unread` end, in which another may begin."""
        text = self._lead + self._body[: len(self._body) - len(unread)]
        self._end_call(_State.TEXT)
        return text, unread

    def _end_call(self, state: _State) -> None:
        self._state, self._reader = state, None
        self._lead = self._body = self._name = self._arguments = ""

    def _skip_call_ending(self, text: str) -> str:
        if not (text := text.lstrip()):
            return ""
        format = self._format
        separator = format.separator.strip()
        if self._is_in_list and text.startswith(separator):
            self._begin(Start("", format.name.opening), "")
            return text.removeprefix(separator)
        for ending in _endings(format):
            if text.startswith(ending):
                self._is_in_list &= ending not in format.frame.closing
                return text.removeprefix(ending)
            if ending.startswith(text):
                self._held = text
                return ""
        if format.marker:
            self._state = _State.TEXT
        else:
            self._begin(format.starts[0], "")
        return text


@cache
def _endings(format: ToolCallFormat) -> Iterable[str]:
    """The tags and signs that may follow a call's arguments. A model may leave out any of them."""
    return _TAG_OR_SIGN.findall(format.tail + format.frame.closing + format.separator * (not format.marker))


def _after(literal: str, text: str, at: int) -> int:
    if (end := literal_end(text, literal, at)) is None:
        raise _IncompleteError
    if end < 0:
        raise ValueError(f"{literal!r} is missing")
    return end


def _name_at(text: str, at: int) -> tuple[str, int]:
    """The name that starts there, which may be empty, and where it ends."""
    end = found.end() if (found := TOOL_NAME.match(text, at)) else at
    if end == len(text):
        raise _IncompleteError
    return text[at:end], end


def _text_of(arguments: object, call: str) -> str:
    """The arguments as the model wrote them in a call's object."""
    if isinstance(arguments, str) and isinstance(STRICT_JSON.decode(arguments), dict):
        return arguments
    if isinstance(arguments, dict):
        for key in _ARGUMENTS_KEY.finditer(call):
            value, end = STRICT_JSON.raw_decode(call, key.end())
            if value == arguments:
                return call[key.end() : end]
    raise ValueError("The arguments are not an object")
