"""Tool calling: a request's tools, the formats in which models call them, and the parser of those calls.

A `ToolCallFormat` is detected from the chat template's text. It serves three users: the template, to show a
model tools that it would leave out; the grammar, to force a well-formed call; and `ToolCallParser`.
"""

import json
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, NoReturn

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import plain_data
from fleetwing.frontend.text.tags import CALL_LIST_TAGS, TOOL_CALL_TAGS, Tags, start_of_partial_match
from fleetwing.params import schema_text
from fleetwing.results import ToolCall

MAX_TOOLS = 128

_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_ARGUMENTS_KEY = re.compile(r'"(?:arguments|parameters)"\s*:\s*')
_UP_TO_ARGUMENTS = re.compile(r'\{"name": "([^"]+)", "\w+": ')


@dataclass(frozen=True)
class ToolCallFormat:
    """How a model writes calls, each a JSON object with a name and arguments."""

    tags: Tags | None  # Without any, calls can only begin a reply.
    arguments_key: str
    separator: str
    list_start: str = ""  # If there is one, the tags enclose all calls as a JSON list, and not each call.

    def head(self, name: str) -> str:
        """All of a call that comes before its arguments."""
        opening = f"{self.tags.opening}\n" if self.tags and not self.list_start else ""
        return f'{opening}{{"name": {json.dumps(name)}, "{self.arguments_key}": '

    @property
    def tail(self) -> str:
        return f"}}\n{self.tags.closing}" if self.tags and not self.list_start else "}"

    @property
    def frame(self) -> Tags:
        """What comes before the first call, and after the last."""
        if self.tags and self.list_start:
            return Tags(self.tags.opening + self.list_start, self.tags.closing)
        return Tags("", "")

    def spell(self, calls: Iterable[tuple[str, str]]) -> str:
        """The text of some calls, from each one's name and the text of its arguments."""
        spelled = self.separator.join(self.head(name) + arguments + self.tail for name, arguments in calls)
        return self.frame.opening + spelled + self.frame.closing


HERMES = ToolCallFormat(TOOL_CALL_TAGS, "arguments", "\n")
LLAMA_3 = ToolCallFormat(None, "parameters", "; ")
MISTRAL = ToolCallFormat(CALL_LIST_TAGS, "arguments", ", ", list_start=" [")


def detect_call_format(template_source: str) -> ToolCallFormat:
    """The format that a chat template writes. A model with none that we know is taught Hermes."""
    if listed := re.search(r"\[TOOL_CALLS\]( ?\[)", template_source):
        return replace(MISTRAL, list_start=listed[1])
    writes_llama_calls = re.search(r'"parameters\\?": |<\|python_tag\|>', template_source)
    return LLAMA_3 if writes_llama_calls and TOOL_CALL_TAGS.opening not in template_source else HERMES


@dataclass(frozen=True)
class Toolset:
    """A request's tools and its `tool_choice`, checked."""

    definitions: list[dict[str, Any]]  # as given, for the template
    callable: dict[str, dict[str, Any]]  # by name, the parameters of those that this reply may call
    required: bool
    parallel: bool
    format: ToolCallFormat
    strict: frozenset[str] = frozenset()  # the tools whose schemas bind even a call that is not required


def read_tools(
    tools: object, choice: object, parallel: bool | None, format: ToolCallFormat
) -> Toolset | None:
    """Checks a request's tools and `tool_choice`. None if the reply can call nothing."""
    if isinstance(tools, str) or not isinstance(tools, Sequence | None) or len(tools or ()) > MAX_TOOLS:
        raise RequestError(f"tools must be a list of at most {MAX_TOOLS} tools, not {reprlib.repr(tools)}")
    definitions = plain_data(list(tools or ()), "tools")
    parameters: dict[str, dict[str, Any]] = {}
    strict: set[str] = set()
    for index, definition in enumerate(definitions):
        name, schema = _read_function(definition, f"tools[{index}]")
        if name in parameters:
            raise RequestError(f"tools[{index}] repeats the name {name!r}")
        parameters[name] = schema
        if definition.get("function", definition).get("strict") is True:
            strict.add(name)

    if isinstance(choice, Mapping) and choice.get("type") == "allowed_tools":
        choice, allowed = _allowed_tools(choice, parameters.keys())
        # A model that is shown a tool may call it, so it is shown only those.
        definitions = [each for each, name in zip(definitions, parameters, strict=True) if name in allowed]
        parameters = {name: schema for name, schema in parameters.items() if name in allowed}
        strict &= allowed
    if choice in (None, "auto", "none", "required"):
        if choice == "required" and not parameters:
            raise RequestError('tool_choice is "required", but there are no tools')
        if choice == "none" or not parameters:
            return None
        required = choice == "required"
        return Toolset(definitions, parameters, required, parallel is not False, format, frozenset(strict))
    name = _chosen_name(choice, parameters.keys())
    return Toolset(definitions, {name: parameters[name]}, True, False, format)


def _read_function(definition: Any, where: str) -> tuple[str, dict[str, Any]]:
    if isinstance(definition, dict) and definition.get("type") == "custom":
        raise RequestError(
            f"{where} is a custom tool, but models call only functions; give it a string parameter"
        )
    is_function = isinstance(definition, dict) and definition.get("type", "function") == "function"
    function = definition.get("function", definition) if is_function else None
    if not isinstance(function, dict):
        raise RequestError(f'{where} must be like {{"type": "function", "function": {{"name": ...}}}}')
    name, schema = function.get("name"), function.get("parameters")
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise RequestError(
            f"{where} needs a name of 1 to 128 letters, digits or any of _.:/-, not {reprlib.repr(name)}"
        )
    if "input_schema" in function and schema is None:
        raise RequestError(f"{where} has 'input_schema'; call that 'parameters'")
    if schema is not None and (not isinstance(schema, dict) or schema.get("type", "object") != "object"):
        raise RequestError(f"{where}: parameters must be the JSON Schema of an object")
    schema_text(f"{where}: parameters", schema or {})
    return name, schema or {"properties": {}}


def _allowed_tools(choice: Mapping[str, Any], names: Collection[str]) -> tuple[str, set[str]]:
    """The mode of an `allowed_tools` choice, and the names that it allows."""
    match choice.get("allowed_tools", choice):
        case {"mode": "auto" | "required" as mode, "tools": [*tools]}:
            return mode, {_chosen_name(tool, names) for tool in tools}
    raise RequestError(
        'tool_choice: allowed_tools must be like {"mode": "auto" or "required", "tools": [...]}'
    )


def _chosen_name(choice: object, names: Collection[str]) -> str:
    if isinstance(choice, Mapping) and choice.get("type", "function") == "function":
        function = choice.get("function", choice)
        if isinstance(function, Mapping) and isinstance(name := function.get("name"), str):
            if name not in names:
                raise RequestError(f"tool_choice names {reprlib.repr(name)}, which is not among the tools")
            return name
    raise RequestError(
        'tool_choice must be "auto", "none", "required", {"type": "function", "function": {"name": ...}} '
        'or {"type": "allowed_tools", ...}, '
        f"not {reprlib.repr(choice)}"
    )


class _State(Enum):
    """What a `ToolCallParser` is reading."""

    TEXT = auto()
    CALL = auto()  # after the opening tag, or where a call without tags may begin
    AFTER_CALL = auto()


class ToolCallParser:
    """Finds tool calls in an answer that arrives in pieces, with the same result wherever those are cut.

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
        """The arguments as the model wrote them: writing them anew could change a number or an escape."""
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
