"""Messages to prompt text, by the model's own template."""

import os
from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fleetwing.checks import check_unicode
from fleetwing.errors import ConfigError, ModelError, RequestError
from fleetwing.frontend.text.messages import clean_messages, joined_texts, plain_data
from fleetwing.sources.base import ModelSource
from fleetwing.sources.config import read_template
from fleetwing.system import expand_home

if TYPE_CHECKING:
    from jinja2 import Template

    from fleetwing.frontend.text.control_tokens import ControlTokens
    from fleetwing.frontend.tool_parsers import ToolCallFormat, Toolset

# Put where the final message ends, to find that place again. The space shows if the template trims.
_END_MARK = "FLEETWING_FINAL_MESSAGE_ENDS_HERE "
_PROBE = "fleetwing_probe"
_PROBE_PART = {"type": "text", "text": _PROBE}


class _RefusedError(RequestError):
    """A template failed on some messages, within the sandbox's limits."""


class ChatTemplate:
    """Jinja is imported, and a template compiled, only when first needed: plain prompts never pay for it."""

    def __init__(
        self, source: ModelSource, override: str | Path | None = None, fallback: str | None = None
    ) -> None:
        self._special_tokens = source.special_tokens()
        self._texts = source.chat_templates() or ({"default": fallback} if fallback else {})
        self._compiled: dict[str, Template] = {}
        if override is not None:
            self._texts = {"default": _chosen_template(override, self._texts)}
            try:
                self._template("default")
            except ModelError as error:
                raise ConfigError(f"chat_template: {error}") from None

    def mentions(self, text: str) -> bool:
        return any(text in source for source in self._texts.values())

    @cached_property
    def call_format(self) -> "ToolCallFormat":
        from fleetwing.frontend.tool_parsers import detect_call_format

        return detect_call_format(self._texts.get("tool_use") or self._texts.get("default", ""))

    @cached_property
    def image_text(self) -> str:
        """What it prints for an image."""
        text = self.render([{"role": "user", "content": [_PROBE_PART, {"type": "image"}, _PROBE_PART]}])
        return text.partition(_PROBE)[2].rpartition(_PROBE)[0]

    def texts_after_reply(self) -> Iterator[str]:
        """What it prints after the assistant's words: at the end of a chat, and before the user's next."""
        question, reply = {"role": "user", "content": "A"}, {"role": "assistant", "content": _PROBE}
        for chat in ([question, reply], [question, reply, question]):
            try:
                yield self.render(chat, add_generation_prompt=False).partition(_PROBE)[2]
            except (ModelError, RequestError):  # Those are for a chat request to report.
                return

    def text_after_reasoning(self) -> str:
        """What it prints between the assistant's reasoning and its words."""
        reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _PROBE)
        chat = [{"role": "user", "content": "A"}, {"role": "assistant", "content": _PROBE} | reasoning]
        try:
            return "".join(self.render(chat, add_generation_prompt=False).split(_PROBE)[1:-1])
        except (ModelError, RequestError):
            return ""

    def render(
        self,
        messages: object,
        *,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        enable_thinking: bool | None = None,
        toolset: "Toolset | None" = None,
        controls: "ControlTokens | None" = None,
    ) -> str:
        """The text holds every special token that it needs, so encode it without adding any.

        With `controls`, only they can encode or show it, and no part of the request becomes one of them.
        """
        if add_generation_prompt is None:
            add_generation_prompt = not continue_final_message
        elif add_generation_prompt and continue_final_message:
            raise RequestError("add_generation_prompt and continue_final_message cannot both be true")
        given = _given_variables(chat_template_kwargs) | {"add_generation_prompt": add_generation_prompt}
        if enable_thinking is not None:
            given["enable_thinking"] = enable_thinking
        if toolset is not None:
            given["tools"] = toolset.definitions
        uses_tools = given.get("tools") is not None and "tool_use" in self._texts
        template = self._template("tool_use" if uses_tools else "default")
        chat = clean_messages(messages)
        if _has_calls(chat):
            from fleetwing.frontend.text.tool_prompts import parse_past_arguments, shorten_call_ids

            parse_past_arguments(chat)
            if self.call_format.list_start:
                shorten_call_ids(chat)

        def run(chat: list[dict[str, Any]], given: dict[str, Any]) -> str:
            variables = {"tools": None, "documents": None, **self._special_tokens, **given}
            return self._render(template, chat, variables, toolset, continue_final_message)

        if controls is None:
            return run(chat, given)
        escaped = [*map(controls.escape_message, chat)], controls.escape(given)
        is_plain = escaped == (chat, given)
        text = run(chat, given)
        check_unicode("The prompt", text)
        return text if is_plain else controls.safe_prompt(text, run(*escaped))

    def _render(
        self,
        template: "Template",
        chat: list[dict[str, Any]],
        variables: Mapping[str, Any],
        toolset: "Toolset | None",
        continues: bool,
    ) -> str:
        """Adds what the template lacks, and runs it on the first form of the chat that it takes."""
        if _has_calls(chat) and not _prints_calls(template, variables):
            from fleetwing.frontend.text.tool_prompts import spell_out_calls

            chat = spell_out_calls(chat, self.call_format)
        if toolset is not None and not _prints_tools(template, variables):
            from fleetwing.frontend.text.tool_prompts import describe_tools

            chat = describe_tools(chat, variables["tools"], toolset.format)
        if continues:
            chat = [*chat[:-1], _with_end_mark(chat[-1])]
        try:
            text = _run(template, _fitted(template, chat, variables), variables)
        except _RefusedError:
            from fleetwing.frontend.text.tool_prompts import rearrangements

            others = (other for other in rearrangements(chat, self.call_format) if other and other != chat)
            texts = (_probe(template, _fitted(template, other, variables), variables) for other in others)
            if not (text := next(filter(None, texts), "")):
                raise
        return _cut_at_mark(text) if continues else text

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


def _given_variables(extra: Mapping[str, Any] | None) -> dict[str, Any]:
    if not isinstance(extra, Mapping | None):
        raise RequestError(f"chat_template_kwargs must be a dict, not a {type(extra).__name__}")
    given: dict[str, Any] = plain_data(extra or {}, "chat_template_kwargs")
    for name in ("messages", "add_generation_prompt", "continue_final_message"):
        if name in given:
            raise RequestError(f"{name} is an argument of its own, not a key of chat_template_kwargs")
    return given


def _has_calls(chat: list[dict[str, Any]]) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in chat)


def _run(template: "Template", chat: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    from jinja2.exceptions import SecurityError

    from fleetwing.frontend.text.sandbox import render_template

    try:
        return render_template(template, {**variables, "messages": chat})
    except Exception as error:  # A template is a program, and can fail in any way.
        if all("content" in message for message in chat):
            kind = RequestError if isinstance(error, SecurityError) else _RefusedError
            raise kind(f"The chat template failed on these messages: {error}") from error
    # Templates that know about tool calls expect content to be missing; the others need a string.
    return _run(template, [{"content": ""} | message for message in chat], variables)


def _probe(template: "Template", chat: list[dict[str, Any]], variables: Mapping[str, Any]) -> str:
    try:
        return _run(template, chat, variables)
    except RequestError:
        return ""


def _fitted(
    template: "Template", chat: list[dict[str, Any]], variables: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """Most text models' templates take only strings, and some vision models' only lists of parts."""
    chat = [*map(dict, chat)]
    with_parts = [message for message in chat if isinstance(message.get("content"), list)]
    with_strings = [message for message in chat if isinstance(message.get("content"), str)]
    if with_parts and not _understands_parts(template, variables):
        for message in with_parts:
            if any("text" not in part for part in message["content"]):
                raise RequestError("The chat template takes only strings, so it has no place for an image")
            message["content"] = joined_texts(message["content"])
    elif with_strings and _needs_parts(template, variables):
        for message in with_strings:
            message["content"] = [{"type": "text", "text": message["content"]}]
    return chat


def _needs_parts(template: "Template", variables: Mapping[str, Any]) -> bool:
    prints_strings = _PROBE in _probe(template, [{"role": "user", "content": _PROBE}], variables)
    return not prints_strings and _understands_parts(template, variables)


def _understands_parts(template: "Template", variables: Mapping[str, Any]) -> bool:
    """Whether it prints the text in a list of parts. Most fail on a list, or print its brackets."""
    text = _probe(template, [{"role": "user", "content": [_PROBE_PART]}], variables)
    return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"' not in text


def _prints_tools(template: "Template", variables: Mapping[str, Any]) -> bool:
    function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
    tools = [{"type": "function", "function": function}]
    return _PROBE in _probe(template, [{"role": "user", "content": "A"}], {**variables, "tools": tools})


def _prints_calls(template: "Template", variables: Mapping[str, Any]) -> bool:
    # Some templates insist on an id of nine characters.
    call = {"id": "123456789", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
    chat: list[dict[str, Any]] = [
        {"role": "user", "content": "A"},
        {"role": "assistant", "tool_calls": [call]},
    ]
    return _PROBE in _probe(template, chat, variables)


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
