"""Finds how a chat template deals with tools, by having it print one and a call to it."""

import re
from typing import Literal, NamedTuple

from fleetwing.frontend.text.bound_template import PROBE, PROBE_ID, QUESTION, BoundTemplate, probe_call
from fleetwing.frontend.text.tags import HARMONY_REASONING, ReasoningFormat
from fleetwing.frontend.tools.formats import FORMATS, HARMONY, HERMES, ToolCallFormat, as_json

_NAME = f"{PROBE}_tool"
_ARGUMENTS = {"key": "value"}
_FUNCTION = {
    "name": _NAME,
    "description": "Probes",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}},
}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_LEAD_CHARS = 12  # enough to tell the start of a turn from the markup of a call


class ToolSupport(NamedTuple):
    """The format in which a template's model is to call tools, and how it is shown them."""

    format: ToolCallFormat
    # The variable that lists them, as older SmolLM3's has one of its own; or "system" for a key of the system
    # message, as in Phi-4-mini's. None if we describe them ourselves.
    tools_in: Literal["tools", "xml_tools", "system"] | None
    is_foreign: bool = False  # The template has a format that we do not know, and must not show it.


def detect_tool_support(
    template: BoundTemplate, source: str, reasoning: ReasoningFormat | None
) -> ToolSupport:
    """A model whose template has no format that we know is taught Hermes."""
    tools_in = _place_of_tools(template)
    template = template.with_variables(tools=_TOOLS)
    if reasoning is HARMONY_REASONING:
        return ToolSupport(HARMONY, tools_in)
    format = None
    if prints_calls := template.prints_calls():
        format = _printed_format(template)
    elif tools_in:
        format = next((each for each in FORMATS if each.hint and re.search(each.hint, source)), None)
    return (
        ToolSupport(format, tools_in) if format else ToolSupport(HERMES, None, prints_calls or bool(tools_in))
    )


def _place_of_tools(template: BoundTemplate) -> Literal["tools", "xml_tools", "system"] | None:
    if _NAME in template.with_variables(tools=_TOOLS).probe_fitted([QUESTION]):
        return "tools"
    if _NAME in template.with_variables(xml_tools=_TOOLS).probe_fitted([QUESTION]):
        return "xml_tools"
    system = {"role": "system", "content": "", "tools": as_json([_FUNCTION])}
    return "system" if _NAME in template.probe_fitted([system, QUESTION]) else None


def _printed_format(template: BoundTemplate) -> ToolCallFormat | None:
    """The format that writes a call as the template does: exactly, or else but for white space and quotes."""
    reply = {"role": "assistant", "tool_calls": [probe_call(_NAME, _ARGUMENTS)]}
    printed = template.probe_fitted([QUESTION, reply]).replace(PROBE_ID, "")
    before, said, _ = template.probe_fitted(
        [QUESTION, {"role": "assistant", "content": f"{PROBE}!"}]
    ).partition(f"{PROBE}!")
    turn_start = _loosely(before)[-_LEAD_CHARS:] if said else ""
    for normalized in (str, _loosely):
        for format in FORMATS:
            call = format.frame.opening + format.head(_NAME) + format.syntax.write(_ARGUMENTS)
            text = printed.replace(format.id_marker, "").replace("<|python_tag|>", "")
            # A call without a marker is in that format only if nothing sets it apart from an answer.
            is_placed = format.marker or turn_start + _loosely(call) in _loosely(text)
            if is_placed and normalized(call) in normalized(text):
                return format
    return None


def _loosely(text: str) -> str:
    return "".join(text.split()).replace("'", '"')
