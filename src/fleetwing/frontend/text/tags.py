"""The tags around reasoning and tool calls, and how to find one that has only partly arrived."""

from typing import NamedTuple


class Tags(NamedTuple):
    """The texts by which a model sets reasoning or a tool call apart from its answer."""

    opening: str
    closing: str


THINKING_TAGS = Tags("<think>", "</think>")
TOOL_CALL_TAGS = Tags("<tool_call>", "</tool_call>")
TOOL_RESULT_TAGS = Tags("<tool_response>", "</tool_response>")
CALL_LIST_TAGS = Tags("[TOOL_CALLS]", "]")  # Mistral's
CALL_MARKERS = (*TOOL_CALL_TAGS, CALL_LIST_TAGS.opening)


def start_of_partial_match(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending that could grow into `stop` begins, or the length of the text."""
    at = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
