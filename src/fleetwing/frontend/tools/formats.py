"""The formats in which models write tool calls. They are only data, and the way to write a call in each."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fleetwing.frontend.text.tags import Tags

JSON_CONSTANTS = ("true", "false", "null")
PYTHON_CONSTANTS = ("True", "False", "None")

_BARE_KEY = re.compile(r"[\w$@.-]+")
_TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
_NOTHING = Tags("", "")


def as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


class JsonSyntax(NamedTuple):
    """Arguments as a JSON object."""

    def write(self, arguments: Mapping[str, Any]) -> str:
        return as_json(arguments)


class XmlSyntax(NamedTuple):
    """Arguments as tagged parameters. A string is written bare, so only its schema tells it from a number."""

    key: Tags  # around a parameter's name. The closing one leads up to the value.
    after_value: str
    end: str  # after the last parameter

    def key_text(self, name: str) -> str:
        return self.key.opening + name + self.key.closing

    def write(self, arguments: Mapping[str, Any]) -> str:
        texts = {
            name: value if isinstance(value, str) else as_json(value) for name, value in arguments.items()
        }
        return (
            "".join(self.key_text(name) + text + self.after_value for name, text in texts.items()) + self.end
        )


class LiteralSyntax(NamedTuple):
    """Arguments as a programming language has them, with bare keys. JSON is understood within them too."""

    brackets: Tags
    assignment: str
    separator: str
    constants: tuple[str, str, str]  # true, false and null
    # The mark around strings that have no escapes. With one, objects at every depth are written as the
    # arguments are, with their keys sorted. Without, only the constants differ from JSON.
    raw_quote: str = ""

    def key_text(self, name: str) -> str:
        return (name if _BARE_KEY.fullmatch(name) else as_json(name)) + self.assignment

    def write(self, arguments: Mapping[str, Any]) -> str:
        names = sorted(arguments, key=str.lower) if self.raw_quote else arguments
        members = (self.key_text(name) + self.write_value(arguments[name]) for name in names)
        return self.brackets.opening + self.separator.join(members) + self.brackets.closing

    def write_value(self, value: Any) -> str:
        if isinstance(value, bool | None):
            return self.constants[(True, False, None).index(value)]
        if self.raw_quote:
            if isinstance(value, str) and self.raw_quote not in value:
                return self.raw_quote + value + self.raw_quote
            if isinstance(value, list):
                return f"[{self.separator.join(map(self.write_value, value))}]"
            if isinstance(value, dict):
                return self.write(value)
        return as_json(value)


Syntax = JsonSyntax | XmlSyntax | LiteralSyntax


class Start(NamedTuple):
    """A way to begin calls."""

    marker: str  # what gives them away in a reply's text. Empty if they can only begin the reply.
    rest: str  # from there to the first name


class ToolCallFormat(NamedTuple):
    """How a model writes calls. Each is its name within the tags `name`, its arguments, and `tail`."""

    title: str
    marker: str  # the first characters of `frame.opening + name.opening`; see `Start`
    name: Tags
    syntax: Syntax = JsonSyntax()
    tail: str = ""
    separator: str = ""
    frame: Tags = _NOTHING  # around all the calls, if they make a list
    other_starts: tuple[Start, ...] = ()  # which models also use
    id_marker: str = ""  # The model may put it after the name, with an id of its own.
    end_tokens: tuple[str, ...] = ()  # by which the model stops, to wait for the results
    ends_reasoning: bool = False  # The model may begin a call without closing its reasoning.
    has_short_ids: bool = False  # Its templates refuse ids that are not nine letters and digits.
    hint: str = ""  # a pattern in the source of the templates that expect it, but never print a call

    @property
    def starts(self) -> tuple[Start, ...]:
        usual = (self.frame.opening + self.name.opening).removeprefix(self.marker)
        return Start(self.marker, usual), *self.other_starts

    @property
    def is_object(self) -> bool:
        """Whether a call is one JSON object, with its name inside."""
        return self.name.opening.endswith(_OBJECT_START)

    @property
    def tags(self) -> Iterator[str]:
        """The format's markers that a tokenizer may have as special tokens."""
        texts = [*self.frame, *self.name, self.tail, self.id_marker]
        if isinstance(self.syntax, XmlSyntax):
            texts += (*self.syntax.key, self.syntax.after_value, self.syntax.end)
        elif isinstance(self.syntax, LiteralSyntax):
            texts.append(self.syntax.raw_quote)
        return (tag for text in texts for tag in _TAG.findall(text))

    def head(self, name: str) -> str:
        """All of a call that comes before its arguments."""
        return self.name.opening + name + self.name.closing

    def spell(self, calls: Iterable[tuple[str, Mapping[str, Any] | str]]) -> str:
        """The text of some calls, from their names and arguments. Arguments given as text are kept."""
        spelled = self.separator.join(
            self.head(name) + (given if isinstance(given, str) else self.syntax.write(given)) + self.tail
            for name, given in calls
        )
        return self.frame.opening + spelled + self.frame.closing


_OBJECT_START = '{"name": "'
_OBJECT = Tags(_OBJECT_START, '", "arguments": ')
_UNMARKED_LIST = Start("", "[" + _OBJECT_START)


def _json_list(title: str, marker: str, closing: str = "", gap: str = "", **more: Any) -> ToolCallFormat:
    frame = Tags(f"{marker}{gap}[", f"]{closing}")
    return ToolCallFormat(title, marker, _OBJECT, tail="}", separator=", ", frame=frame, **more)


def _qwen_xml(title: str, tag: str, pad: str, **more: Any) -> ToolCallFormat:
    syntax = XmlSyntax(Tags("<parameter=", f">{pad}"), f"{pad}</parameter>\n", "</function>")
    name = Tags(f"<{tag}>\n<function=", ">\n")
    return ToolCallFormat(title, f"<{tag}>", name, syntax, f"\n</{tag}>", "\n", **more)


def _glm_xml(gap: str) -> ToolCallFormat:
    syntax = XmlSyntax(Tags("<arg_key>", f"</arg_key>{gap}<arg_value>"), f"</arg_value>{gap}", "</tool_call>")
    return ToolCallFormat("GLM", "<tool_call>", Tags("<tool_call>", gap), syntax, separator=gap)


def _python_list(marker: str, closing: str, hint: str = "") -> ToolCallFormat:
    syntax = LiteralSyntax(Tags("(", ")"), "=", ", ", PYTHON_CONSTANTS)
    frame = Tags(f"{marker}[", f"]{closing}")
    return ToolCallFormat("Python", marker, _NOTHING, syntax, separator=", ", frame=frame, hint=hint)


HERMES = ToolCallFormat(
    "Hermes",
    "<tool_call>",
    Tags(f"<tool_call>\n{_OBJECT_START}", _OBJECT.closing),
    tail="}\n</tool_call>",
    separator="\n",
    hint=r'<tool_call>(?:\s|\\n)*\{+\\*"(?:name|arguments)',
)
LLAMA_3 = ToolCallFormat(
    "Llama 3",
    "",
    Tags(_OBJECT_START, '", "parameters": '),
    tail="}",
    separator="; ",
    hint=r'"parameters\\?": |<\|python_tag\|>',
)
MISTRAL_LIST = _json_list(
    "Mistral list", "[TOOL_CALLS]", gap=" ", has_short_ids=True, hint=r"\[TOOL_CALLS\] \["
)
MISTRAL = ToolCallFormat(
    "Mistral", "[TOOL_CALLS]", Tags("[TOOL_CALLS]", "[ARGS]"), id_marker="[CALL_ID]", has_short_ids=True
)
# Granite 3.1 often spells its marker as Hermes does. Both it and Phi may also leave theirs out.
GRANITE_3 = _json_list(
    "Granite 3",
    "<|tool_call|>",
    other_starts=(_UNMARKED_LIST._replace(marker="<tool_call>"), _UNMARKED_LIST),
    hint=r"<\|tool_call\|>",
)
PHI_4 = _json_list(
    "Phi-4", "<|tool_call|>", "<|/tool_call|>", other_starts=(_UNMARKED_LIST,), hint=r"<\|/tool\|>"
)
QWEN_XML = _qwen_xml(
    "Qwen XML", "tool_call", "\n", other_starts=(Start("<function=", ""),), ends_reasoning=True
)
GEMMA_4 = ToolCallFormat(
    "Gemma 4",
    "<|tool_call>",
    Tags("<|tool_call>call:", ""),
    LiteralSyntax(Tags("{", "}"), ":", ",", JSON_CONSTANTS, raw_quote='<|"|>'),
    tail="<tool_call|>",
    end_tokens=("<|tool_response>",),
    ends_reasoning=True,
)
LFM2 = _python_list("<|tool_call_start|>", "<|tool_call_end|>", hint=r"List of tools: ")
# `ChannelParser` writes the header of every call in this one form, whichever the model chose.
HARMONY = ToolCallFormat(
    "Harmony",
    "<|channel|>commentary to=functions.",
    Tags("<|channel|>commentary to=functions.", " <|constrain|>json<|message|>"),
    separator="<|end|><|start|>assistant",
)

# Detection takes the first that fits. Harmony goes with its reasoning, and is not among them.
FORMATS = (
    HERMES,
    QWEN_XML,
    GEMMA_4,
    MISTRAL,
    MISTRAL_LIST,
    _json_list("Mistral list", "[TOOL_CALLS]", has_short_ids=True, hint=r"\[TOOL_CALLS\]\["),
    PHI_4,
    GRANITE_3,
    LFM2,
    _qwen_xml("Seed XML", "seed:tool_call", ""),
    _glm_xml("\n"),
    _glm_xml(""),
    _json_list("Nemotron", "<TOOLCALL>", "</TOOLCALL>"),
    _json_list("Apriel", "<tool_calls>", "</tool_calls>"),
    ToolCallFormat("Functionary", "<function=", Tags("<function=", ">"), tail="</function>"),
    LLAMA_3,
    _python_list("", ""),
)


def plausible_formats(template_source: str) -> list[ToolCallFormat]:
    """The formats that a template may turn out to have, as far as can be told without running it."""
    return [
        each
        for each in FORMATS
        if each is HERMES
        or each.marker in template_source
        or (each.hint and re.search(each.hint, template_source))
    ]
