"""Messages to prompt text, by the model's own Jinja template.

Templates differ in what they can take: some know no tools, no lists of parts or no system role. Nothing
declares that, so `BoundTemplate` finds out by rendering small probes, and the chat is rewritten to fit.
"""

import json
import logging
import os
import re
from collections.abc import Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from fleetwing.checks import check_unicode
from fleetwing.errors import ConfigError, ModelError, RequestError
from fleetwing.frontend.inputs import ChatOptions, template_variables
from fleetwing.frontend.text import chat_forms
from fleetwing.frontend.text.bound_template import PROBE, PROBE_PART, QUESTION, BoundTemplate, RefusedError
from fleetwing.frontend.text.messages import REASONING_KEYS, Chat, clean_messages
from fleetwing.frontend.text.tags import (
    GEMMA_4_REASONING,
    HARMONY_END_TOKENS,
    HARMONY_REASONING,
    find_reasoning_format,
)
from fleetwing.frontend.tools import teaching
from fleetwing.frontend.tools.detection import ToolSupport, detect_tool_support
from fleetwing.frontend.tools.formats import HERMES, MISTRAL, plausible_formats
from fleetwing.sources.base import ModelSource
from fleetwing.sources.config import read_template
from fleetwing.system import expand_home

if TYPE_CHECKING:
    from jinja2 import Template

    from fleetwing.frontend.text.control_tokens import ControlTokens
    from fleetwing.frontend.tools.toolset import Toolset

logger = logging.getLogger("fleetwing")

# Put where the final message ends, to find that place again. The space shows if the template trims.
_END_MARK = "FLEETWING_FINAL_MESSAGE_ENDS_HERE "
_TESTS_THINKING = re.compile(r"if +(?:not +)?thinking *-?%}")
_KNOWS_NO_EFFORT = re.compile(r"""effort[^\n]*["']none["']""")
_NO_THINK = "/no_think"
_HARMONY_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # gpt-oss knows three levels


class ChatTemplate:
    """A model's chat templates, or the user's override.

    Jinja is imported, and a template compiled, only when first needed: plain prompts never pay for it.
    """

    def __init__(
        self, source: ModelSource, override: str | Path | None = None, fallback: str | None = None
    ) -> None:
        self._special_tokens = source.special_tokens()
        self._texts = source.chat_templates() or ({"default": fallback} if fallback else {})
        self._compiled: dict[str, Template] = {}
        self.image_marker: str | None = None  # as in `BoundTemplate`
        if override is not None:
            self._texts = {"default": _chosen_template(override, self._texts)}
            try:
                self._template("default")
            except ModelError as error:
                raise ConfigError(f"chat_template: {error}") from None
        self._source = "\n".join(self._texts.values())
        self._tools_template = "tool_use" if "tool_use" in self._texts else "default"
        self.reasoning = find_reasoning_format(self._source)
        formats = plausible_formats(self._source)
        # The tokens that a reply's calls may hold, and those that may end it besides the model's own.
        self.call_markers = sorted({MISTRAL.marker, *(tag for each in formats for tag in each.tags)})
        self.end_tokens = [token for each in formats for token in each.end_tokens]
        self.end_tokens += HARMONY_END_TOKENS if self.reasoning is HARMONY_REASONING else ()

    @property
    def text(self) -> str:
        """The Jinja text of the usual template, or an empty string if there is none."""
        return self._texts.get("default", "")

    def mentions(self, text: str) -> bool:
        return text in self._source

    def tool_support(self, options: ChatOptions) -> ToolSupport:
        """How the template handles tools. The request's variables count only if it fails without them."""
        return self._usual_tool_support or self._detect_tool_support(template_variables(options))

    @cached_property
    def _usual_tool_support(self) -> ToolSupport | None:
        bound = self._bind(self._tools_template, {"tools": []})
        if not bound.probe_fitted([QUESTION]):
            return None
        if (support := self._detect_tool_support({})).is_foreign:
            logger.warning(
                "The chat template's format of tool calls is unknown, so the model is taught Hermes'"
            )
        return support

    def _detect_tool_support(self, variables: dict[str, Any]) -> ToolSupport:
        bound = self._bind(self._tools_template, variables | {"tools": [], "add_generation_prompt": False})
        return detect_tool_support(bound, self._texts[self._tools_template], self.reasoning)

    @cached_property
    def image_text(self) -> str:
        """What it prints for an image."""
        text = self.render([{"role": "user", "content": [PROBE_PART, {"type": "image"}, PROBE_PART]}])
        return text.partition(PROBE)[2].rpartition(PROBE)[0]

    def texts_after_reply(self) -> Iterator[str]:
        """What it prints after the assistant's words: at the end of a chat, and before the user's next."""
        reply = {"role": "assistant", "content": PROBE}
        for chat in ([QUESTION, reply], [QUESTION, reply, QUESTION]):
            try:
                yield self.render(chat, add_generation_prompt=False).partition(PROBE)[2]
            except (ModelError, RequestError):  # Those are for a chat request to report.
                return

    def text_after_reasoning(self) -> str:
        """What it prints between the assistant's reasoning and its words."""
        reasoning = dict.fromkeys(REASONING_KEYS, PROBE)
        chat = [QUESTION, {"role": "assistant", "content": PROBE} | reasoning]
        try:
            return "".join(self.render(chat, add_generation_prompt=False).split(PROBE)[1:-1])
        except (ModelError, RequestError):
            return ""

    def render(
        self,
        messages: object,
        toolset: "Toolset | None" = None,
        controls: "ControlTokens | None" = None,
        **options: Unpack[ChatOptions],
    ) -> str:
        """The prompt's text. It holds every special token that it needs, so encode it without adding any.

        The options' tools count only as the `toolset` read from them. With `controls`, no text of the request
        can become a control token, and the result is for `controls.encode` or `controls.unescape`.
        """
        continues = bool(options.get("continue_final_message"))
        if (opens_turn := options.get("add_generation_prompt")) is None:
            opens_turn = not continues
        elif opens_turn and continues:
            raise RequestError("add_generation_prompt and continue_final_message cannot both be true")
        given = self._own_variables(template_variables(options)) | {"add_generation_prompt": opens_turn}
        if toolset is not None:
            given["tools"] = toolset.definitions
        name = "default" if given.get("tools") is None else self._tools_template
        chat = clean_messages(messages)
        if given.get("enable_thinking") is False and self._takes_no_think:
            chat = chat_forms.with_command(chat, _NO_THINK)
        support = self.tool_support(options) if toolset is not None or chat_forms.has_calls(chat) else None
        if support is not None:
            chat_forms.parse_past_arguments(chat)
            if support.format.has_short_ids:
                chat_forms.shorten_call_ids(chat)
            if support.is_foreign and "default" in self._texts:
                name = "default"

        def run(chat: Chat, given: dict[str, Any], answer_schema: Any) -> str:
            bound = self._bind(name, given)
            if support is not None and toolset is not None:
                reminder = teaching.Reminder(toolset.required, answer_schema)
                text = _run_with_tools(bound, chat, support, continues, reminder)
            else:
                text = _run(bound, chat, support and support._replace(is_foreign=False), continues)
            # Gemma 4's template opens no turn after results if the assistant also spoke when it called.
            if self.reasoning is GEMMA_4_REASONING and opens_turn and text.endswith("<turn|>\n"):
                text += "<|turn>model\n"
            return _cut_at_mark(text) if continues else text

        plain = chat, given, toolset.answer_schema if toolset else None
        if controls is None:
            return run(*plain)
        escaped = [*map(controls.escape_message, chat)], controls.escape(given), controls.escape(plain[2])
        is_plain = escaped == plain
        try:
            text = run(*plain)
        except RefusedError:  # Harmony's template refuses a reply that spells a header.
            if is_plain:
                raise
            check_unicode("The prompt", json.dumps(plain, ensure_ascii=False))
            return controls.safe_prompt(None, run(*escaped))
        check_unicode("The prompt", text)
        return text if is_plain else controls.safe_prompt(text, run(*escaped))

    def _own_variables(self, given: dict[str, Any]) -> dict[str, Any]:
        """The request's variables, with what it says of thinking also in this template's own words."""
        thinks, effort = given.get("enable_thinking"), given.get("reasoning_effort")
        if self.reasoning is HARMONY_REASONING and isinstance(effort, str):
            return given | {"reasoning_effort": _HARMONY_EFFORTS.get(effort, effort)}
        if thinks is None or self.mentions("enable_thinking"):
            return given
        if _TESTS_THINKING.search(self._source):
            return {"thinking": thinks} | given
        return (
            {"reasoning_effort": "none"} | given
            if not thinks and _KNOWS_NO_EFFORT.search(self._source)
            else given
        )

    @cached_property
    def _takes_no_think(self) -> bool:
        """Whether its only switch is a command in a message, which it does not print: Nemotron Nano 2's."""
        if not self.mentions(_NO_THINK) or "default" not in self._texts:
            return False
        bound = self._bind("default", {"add_generation_prompt": True})
        usual = bound.probe_fitted([QUESTION])
        if bound.with_variables(enable_thinking=False).probe_fitted([QUESTION]) != usual:
            return False
        commanded = bound.probe_fitted(chat_forms.with_command([QUESTION], _NO_THINK))
        return commanded not in ("", usual) and _NO_THINK not in commanded

    def render_as_is(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        """The text for messages of any roles, which are neither checked nor rewritten to fit."""
        return self._bind("default", dict(variables)).run(chat)

    def _bind(self, name: str, given: dict[str, Any]) -> BoundTemplate:
        variables = {"tools": None, "documents": None, **self._special_tokens, **given}
        return BoundTemplate(self._template(name), variables, self.image_marker)

    def _template(self, name: str) -> "Template":
        if name in self._compiled:
            return self._compiled[name]
        if not self._texts:
            raise RequestError("This model has no chat template. Set chat_template, or send plain prompts.")
        if name not in self._texts:
            names = ", ".join(sorted(self._texts))
            raise RequestError(
                f"This model has no default chat template. Set chat_template to one of: {names}"
            )

        from fleetwing.frontend.text.sandbox import compile_template

        try:
            self._compiled[name] = compile_template(self._texts[name])
        except Exception as error:  # Besides Jinja's errors, deep nesting overflows Python's compiler.
            line = f" at line {error.lineno}" if hasattr(error, "lineno") else ""
            raise ModelError(f"The chat template is not valid{line}: {error}") from error
        return self._compiled[name]


def _run_with_tools(
    bound: BoundTemplate, chat: Chat, support: ToolSupport, continues: bool, reminder: teaching.Reminder
) -> str:
    """Shows the model the tools in the variable `tools`, in the template's own way if it has one."""
    tools, run = bound.variables["tools"], partial(_run, support=support, continues=continues)
    if support.tools_in == "system":
        return run(bound, chat_forms.list_tools_in_system(chat, tools))
    if (variable := support.tools_in) is not None:
        try:
            return run(bound.with_variables(**{variable: tools}), chat)
        except RefusedError:
            return run(bound.with_variables(**{variable: chat_forms.completed_tools(tools)}), chat)
    chat = chat_forms.with_instructions(chat, teaching.describe_tools(tools, support.format))
    if support.is_foreign:  # Some templates introduce even an empty list, and some need one.
        bound = bound.with_variables(tools=None)
        bound = bound if bound.probe_fitted([QUESTION]) else bound.with_variables(tools=[])
    for form in (chat, chat_forms.without_system(chat)):  # A template may leave out the system message.
        if teaching.INTRODUCTION in (text := run(bound, form, reminder=reminder)):
            return text
    raise RequestError(
        "tools cannot be used with this chat template: it has no format of tool calls that Fleetwing knows, "
        "and leaves out the message that would teach the model one"
    )


def _run(
    bound: BoundTemplate,
    chat: Chat,
    support: ToolSupport | None,
    continues: bool,
    reminder: teaching.Reminder | None = None,
) -> str:
    """Rewrites what the template would leave out, and runs it on the first form that it takes."""
    format = support.format if support else HERMES
    if any(each["role"] == "developer" for each in chat) and not bound.prints_instructions("developer", chat):
        chat = chat_forms.developer_as_system(chat)
    if any(each["role"] == "system" for each in chat[1:]) and not bound.prints_instructions("system", chat):
        chat = chat_forms.with_one_system(chat_forms.developer_as_system(chat))
    if support and chat_forms.has_calls(chat):
        if support.is_foreign or not bound.prints_calls():
            if support.tools_in is not None and bound.prints_results():
                chat = chat_forms.with_calls_as_text(chat, format)
            else:
                chat = chat_forms.spell_out_calls(chat, format, reminder)
        elif any(len(message.get("tool_calls", ())) > 1 for message in chat) and bound.drops_calls():
            chat = chat_forms.one_call_a_message(chat)
    if continues:
        chat = [*chat[:-1], _with_end_mark(chat[-1])]
    try:
        return bound.run(bound.fit(chat))
    except RefusedError:
        others = (other for other in chat_forms.rearrangements(chat, format) if other and other != chat)
        if not (text := next(filter(None, map(bound.probe_fitted, others)), "")):
            raise
        return text


def _chosen_template(choice: str | Path, named: dict[str, str]) -> str:
    """What the `chat_template` setting stands for: one of the `named`, Jinja text, or a file."""
    if isinstance(choice, str):
        if choice in named:
            return named[choice]
        if _is_jinja(choice):
            return choice
    path = expand_home(choice)
    if not os.path.exists(path):  # noqa: PTH110 - pathlib raises on some texts that are no path
        raise ConfigError(
            f"chat_template must be Jinja text, a file of it, or the name of one of the model's own "
            f"({', '.join(sorted(named)) or 'it has none'}), and there is no file {path}"
        )
    text = read_template(path, ConfigError)
    if not _is_jinja(text):
        raise ConfigError(f"chat_template must be Jinja, but {path} has no {{{{ or {{% in it")
    return text


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _with_end_mark(message: dict[str, Any]) -> dict[str, Any]:
    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": content + _END_MARK}
    if not content:
        raise RequestError("continue_final_message is set, but the final message has no content")
    *parts, last = content if "text" in content[-1] else [*content, {"type": "text", "text": ""}]
    return message | {"content": [*parts, last | {"text": last["text"] + _END_MARK}]}


def _cut_at_mark(text: str) -> str:
    at = text.rfind(_END_MARK.rstrip())
    if at < 0:
        raise RequestError("continue_final_message is set, but the chat template leaves that message out")
    return text[:at] if text.startswith(_END_MARK, at) else text[:at].rstrip()
