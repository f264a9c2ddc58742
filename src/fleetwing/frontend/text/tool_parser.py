"""Finds tool calls in an answer that arrives in pieces."""

import json
import re
from enum import Enum, auto
from typing import NoReturn

from fleetwing.frontend.text.stops import start_of_partial_match
from fleetwing.frontend.text.tools import Toolset
from fleetwing.results import ToolCall

_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_UP_TO_ARGUMENTS = re.compile(r'\{"name": "([^"]+)", "\w+": ')


class _State(Enum):
    TEXT = auto()
    CALL = auto()  # after the opening tag, or where a call without tags may begin
    AFTER_CALL = auto()


class ToolCallParser:
    """Gives the same text and calls however the answer is cut.

    A call that the model writes freely may turn out malformed, and must then be shown as text, so it is
    held until it is whole. A required call is kept well formed by a grammar, so it is passed on as it grows.
    """

    def __init__(self, toolset: Toolset) -> None:
        self._toolset = toolset
        self._tags = toolset.format.tags
        self._is_list = bool(toolset.format.list_start)
        self._state = _State.TEXT if self._tags else _State.CALL
        self._held = ""
        self._calls = 0
        # Of the call being read:
        self._lead = ""  # what came between the last text and its object
        self._body = ""
        self._passed_on = 0  # how much of `_body`
        self._depth = 0
        self._in_string = self._escaped = False

    @property
    def is_full(self) -> bool:
        """Whether the reply has made the only call that it may."""
        return self._calls > 0 and not self._toolset.parallel

    @property
    def has_only_whole_calls(self) -> bool:
        return self._calls > 0 and not self._passed_on

    def add(self, piece: str) -> tuple[str, list[ToolCall]]:
        """The text and the fragments of calls that are now safe to show."""
        shown = ""
        calls: list[ToolCall] = []
        rest, self._held = self._held + piece, ""
        while rest and not self.is_full:
            if self._state is _State.AFTER_CALL:
                rest = self._skip_call_ending(rest)
                continue
            text, rest = self._read_text(rest) if self._state is _State.TEXT else self._read_call(rest, calls)
            shown += text
        return shown, calls

    def finish(self) -> str:
        """What was held back for a call that never came, or never ended."""
        if self._toolset.required or self._state is _State.AFTER_CALL:
            return ""
        return self._lead + self._body + self._held

    def _read_text(self, text: str) -> tuple[str, str]:
        if self._tags is None:
            return text, ""
        before, opening, after = text.partition(self._tags.opening)
        if not opening:
            shown = text[: start_of_partial_match(text, self._tags.opening)].rstrip()
            self._held = text[len(shown) :]
            return shown, ""
        shown = before.rstrip()
        self._state, self._lead = _State.CALL, before[len(shown) :] + opening
        return shown, after

    def _read_call(self, text: str, calls: list[ToolCall]) -> tuple[str, str]:
        if not self._body:
            start = text.lstrip("[ \t\r\n" if self._is_list else None)
            self._lead += text[: len(text) - len(start)]
            if not start.startswith("{"):
                return (self._give_up() if start else ""), start
            text = start
        end = self._end_of_object(text)
        self._body += text[:end]
        if self._toolset.required:
            calls += self._pass_on(whole=end is not None)
        elif end is not None:
            call = self._parse()
            if call is None:
                return self._give_up(), text[end:]
            calls.append(call)
        if end is None:
            return "", ""
        self._calls += 1
        self._state, self._lead, self._body, self._passed_on = _State.AFTER_CALL, "", "", 0
        return "", text[end:]

    def _skip_call_ending(self, text: str) -> str:
        if self._tags is None:
            if text := text.lstrip("; \t\r\n"):
                self._state = _State.CALL
            return text
        text = text.lstrip()
        if self._is_list and text.startswith(","):
            self._state = _State.CALL
            return text[1:]
        if text.startswith(self._tags.closing):
            return text.removeprefix(self._tags.closing)
        if self._tags.closing.startswith(text):
            self._held = text
            return ""
        self._state = _State.TEXT
        return text

    def _give_up(self) -> str:
        text = self._lead + self._body
        self._state, self._lead, self._body = _State.TEXT, "", ""
        return text

    def _end_of_object(self, text: str) -> int | None:
        for at, char in enumerate(text):
            if self._escaped:
                self._escaped = False
            elif self._in_string:
                self._escaped, self._in_string = char == "\\", char != '"'
            elif char == '"':
                self._in_string = True
            elif char in "{}":
                self._depth += 1 if char == "{" else -1
                if self._depth == 0:
                    return at + 1
        return None

    def _pass_on(self, *, whole: bool) -> list[ToolCall]:
        name = ""
        if not self._passed_on:
            head = _UP_TO_ARGUMENTS.match(self._body)
            if head is None:
                return []
            name, self._passed_on = head[1], head.end()
        arguments = self._body[self._passed_on : -1 if whole else None]
        self._passed_on = len(self._body)
        return [ToolCall(index=self._calls, name=name, arguments=arguments)] if name or arguments else []

    def _parse(self) -> ToolCall | None:
        try:
            call = _STRICT_JSON.decode(self._body)
            name = call.get("name")
            if not isinstance(name, str) or name not in self._toolset.callable:
                return None
            arguments = call.get("arguments", call.get("parameters"))
            # Without tags, an object that has only a name is more likely an answer.
            text = "{}" if arguments is None and self._tags else self._text_of(arguments)
        except (ValueError, RecursionError):
            return None
        return ToolCall(index=self._calls, name=name, arguments=text)

    def _text_of(self, arguments: object) -> str:
        """As the model wrote them: writing them anew could change a number or an escape."""
        if isinstance(arguments, str) and isinstance(_STRICT_JSON.decode(arguments), dict):
            return arguments
        if isinstance(arguments, dict):
            for key in _ARGUMENTS_KEY.finditer(self._body):
                value, end = _STRICT_JSON.raw_decode(self._body, key.end())
                if value == arguments:
                    return self._body[key.end() : end]
        raise ValueError("The arguments are not an object")


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


_STRICT_JSON = json.JSONDecoder(parse_constant=_refuse_constant)
