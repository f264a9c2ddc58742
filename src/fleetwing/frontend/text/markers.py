"""The texts by which models set reasoning and tool calls apart from their answer."""

from typing import NamedTuple


class Tags(NamedTuple):
    opening: str
    closing: str


THINKING_TAGS = Tags("<think>", "</think>")
TOOL_CALL_TAGS = Tags("<tool_call>", "</tool_call>")
TOOL_RESULT_TAGS = Tags("<tool_response>", "</tool_response>")
CALL_LIST_TAGS = Tags("[TOOL_CALLS]", "]")  # Mistral's
CALL_MARKERS = (*TOOL_CALL_TAGS, CALL_LIST_TAGS.opening)
