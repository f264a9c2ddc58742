"""The tags around reasoning in each family's replies, and how to find a tag that has only partly arrived."""

from typing import NamedTuple


class Tags(NamedTuple):
    """The texts by which a model sets something apart, such as its reasoning."""

    opening: str
    closing: str


class ReasoningFormat(NamedTuple):
    """How a model sets its reasoning apart from its answer."""

    tags: Tags
    answer_opening: str = ""  # may come between the reasoning and a free answer, and is no part of either
    answer_closings: tuple[str, ...] = ()  # the same after that answer
    is_loose: bool = False  # The model may think although the prompt closed that.


THINKING_TAGS = Tags("<think>", "</think>")
TOOL_RESULT_TAGS = Tags("<tool_response>", "</tool_response>")

PLAIN_REASONING = ReasoningFormat(THINKING_TAGS)
GEMMA_4_REASONING = ReasoningFormat(
    Tags("<|channel>thought", "<channel|>"),
    answer_closings=("<|channel>thought\n<channel|>", "<channel|>"),
    is_loose=True,
)
# A Harmony reply is a series of messages, and `harmony.py` reads their headers. These are the usual ones.
HARMONY_REASONING = ReasoningFormat(
    Tags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"), "<|channel|>final<|message|>"
)
HARMONY_MARKERS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
# It goes before the header of a real Harmony call. No token can spell a lone surrogate.
CALL_SIGN = "\udfff"
HARMONY_END_TOKENS = ("<|return|>", "<|call|>")

# Each with the texts that its chat templates have. The first that fits is taken.
_REASONING_FORMATS = [
    (HARMONY_REASONING, ("<|start|>assistant", "<|channel|>final", "<|message|>")),
    (GEMMA_4_REASONING, GEMMA_4_REASONING.tags),
    (ReasoningFormat(Tags("[THINK]", "[/THINK]")), ("[/THINK]",)),
    (ReasoningFormat(Tags("<seed:think>", "</seed:think>")), ("</seed:think>",)),
    (
        ReasoningFormat(THINKING_TAGS, "<response>", ("</response>",)),
        ("<think></think>", "<response></response>"),
    ),
    (
        ReasoningFormat(_GRANITE_3_2 := Tags("Here is my thought process:", "Here is my response:")),
        _GRANITE_3_2,
    ),
    (PLAIN_REASONING, (THINKING_TAGS.closing,)),
]


def find_reasoning_format(template_source: str) -> ReasoningFormat | None:
    fitting = (
        format for format, signs in _REASONING_FORMATS if all(sign in template_source for sign in signs)
    )
    return next(fitting, None)


def start_of_partial_match(text: str, stop: str, earliest: int = 0) -> int:
    """Where the longest ending that could grow into `stop` begins, or the length of the text."""
    at = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
