"""A request's tools and its `tool_choice`."""

import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import plain_data
from fleetwing.frontend.tools.formats import ToolCallFormat
from fleetwing.params import schema_text

MAX_TOOLS = 128
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Toolset:
    """A request's tools and its `tool_choice`, checked."""

    definitions: list[dict[str, Any]]  # as given, for the template
    callable: dict[str, dict[str, Any]]  # by name, the parameters of those that this reply may call
    required: bool
    parallel: bool
    format: ToolCallFormat
    strict: frozenset[str] = frozenset()  # the tools whose schemas bind even a call that is not required
    answer_schema: Any = None  # of a reply that calls nothing, if it must be JSON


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
        function = definition.get("function", definition)
        if function.get("strict") is True:
            strict.add(name)
        elif not function.get("strict"):  # Some clients must write the key, and get the same prompt.
            function.pop("strict", None)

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
    if not isinstance(name, str) or not TOOL_NAME.fullmatch(name):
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
