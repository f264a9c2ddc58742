"""What a model is told about tools when its chat template says nothing of them.

Given a bare result, a small model repeats its call for ever. The wording decides whether it stops, so try any
change with `python -m benchmarks agents`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from fleetwing.frontend.tools.formats import JsonSyntax, ToolCallFormat, as_json

INTRODUCTION = "You can call these tools:"


def describe_tools(definitions: list[dict[str, Any]], format: ToolCallFormat) -> str:
    listing = "\n".join(map(as_json, definitions))
    is_json = isinstance(format.syntax, JsonSyntax)
    example = format.spell([("NAME", '{"PARAMETER": VALUE}' if is_json else {"PARAMETER": "VALUE"})])
    return (
        f"{INTRODUCTION}\n{listing}\n\nTo call one, write:\n{example}\n\n"
        "If no tool fits the request, answer it yourself."
    )


class Reminder(NamedTuple):
    """Says what the model may do after results. Every run of them keeps its own, so a prompt only grows."""

    must_call: bool
    answer_schema: Any  # None if the answer need not be JSON

    def after(self, called: Sequence[str], *, is_first: bool) -> str:
        if self.must_call:
            names = ", ".join(dict.fromkeys(called)) or "the tool"
            return (
                f"That is what {names} returned. Do not repeat that call. "
                "Call the next tool, using these results."
            )
        if self.answer_schema is None:
            return "If that is all you need, write your answer to me in plain words."
        schema = f"this schema:\n{as_json(self.answer_schema)}" if is_first else "the schema that I gave."
        return f"If that is all you need, write your answer as JSON with {schema}"
