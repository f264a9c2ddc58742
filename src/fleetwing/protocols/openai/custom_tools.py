"""OpenAI's custom tools, whose input is free text. The model calls each as a function of one string."""

import json
import re
from typing import Any

from fleetwing.protocols.openai.sections import FieldError

# Whole characters only, since `max_tokens` can cut a call anywhere, even between two surrogates.
_CHARACTER = r'[^"\\]|\\[^u]|\\ud[89ab]\w\w\\u\w{4}|\\u(?!d[89ab])\w{4}'
_INPUT = re.compile(rf'[^:]*:\s*"((?:{_CHARACTER})*+)', re.IGNORECASE)


def custom_name(tool: Any) -> str | None:
    match tool:
        case {"type": "custom", "custom": {"name": str(name)}}:
            return name
    return None


def as_function(tool: Any) -> Any:
    """Any other tool is left as it is."""
    if (name := custom_name(tool)) is None:
        return tool
    text = {"type": "string"}
    match tool["custom"].get("format"):
        case {"type": "grammar", "grammar": {"syntax": "regex", "definition": str(pattern)}}:
            text["pattern"] = f"^(?:{pattern})$"
        case None | {"type": "text"}:
            pass
        case _:
            raise FieldError("tools", f"the format of {name[:128]!r} cannot be enforced; use text or a regex")
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    function = {
        "name": name,
        "description": tool["custom"].get("description", ""),
        "parameters": schema | {"additionalProperties": False},
        "strict": True,
    }
    return {"type": "function", "function": function}


def as_function_choice(choice: Any) -> Any:
    """A `tool_choice` that names functions where it named custom tools."""
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": [*tools]} as allowed}:
            return choice | {"allowed_tools": {**allowed, "tools": list(map(as_function, tools))}}
    return as_function(choice)


def input_of(arguments: str) -> str:
    """The text in a call's arguments, or as much of it as was written."""
    return str(json.loads(f'"{found[1]}"')) if (found := _INPUT.match(arguments)) else ""
