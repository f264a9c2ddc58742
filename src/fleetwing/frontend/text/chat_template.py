"""Messages to prompt text, by the model's own Jinja template.

Templates differ in what they can take: some know no tools, no lists of parts or no system role. Nothing
declares that, so `_BoundTemplate` finds out by rendering small probes, and the chat is rewritten to fit.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from fleetwing.checks import check_unicode
from fleetwing.errors import ConfigError, ModelError, RequestError
from fleetwing.frontend.inputs import ChatOptions
from fleetwing.frontend.text.messages import Chat, clean_messages, joined_texts, plain_data
from fleetwing.frontend.text.tags import TOOL_RESULT_TAGS
from fleetwing.sources.base import ModelSource
from fleetwing.sources.config import read_template
from fleetwing.system import expand_home

if TYPE_CHECKING:
    from jinja2 import Template

    from fleetwing.frontend.text.control_tokens import ControlTokens
    from fleetwing.frontend.text.tool_parsers import ToolCallFormat, Toolset

# Put where the final message ends, to find that place again. The space shows if the template trims.
_END_MARK = "FLEETWING_FINAL_MESSAGE_ENDS_HERE "
_PROBE = "fleetwing_probe"
_PROBE_PART = {"type": "text", "text": _PROBE}
_QUESTION = {"role": "user", "content": "A"}

_Content = str | list[dict[str, Any]]


class _RefusedError(RequestError):
    """A template failed on some messages, within the sandbox's limits."""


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
        if override is not None:
            self._texts = {"default": _chosen_template(override, self._texts)}
            try:
                self._template("default")
            except ModelError as error:
                raise ConfigError(f"chat_template: {error}") from None

    def mentions(self, text: str) -> bool:
        return any(text in template for template in self._texts.values())

    @cached_property
    def call_format(self) -> "ToolCallFormat":
        from fleetwing.frontend.text.tool_parsers import detect_call_format

        return detect_call_format(self._texts.get("tool_use") or self._texts.get("default", ""))

    @cached_property
    def image_text(self) -> str:
        """What it prints for an image."""
        text = self.render([{"role": "user", "content": [_PROBE_PART, {"type": "image"}, _PROBE_PART]}])
        return text.partition(_PROBE)[2].rpartition(_PROBE)[0]

    def texts_after_reply(self) -> Iterator[str]:
        """What it prints after the assistant's words: at the end of a chat, and before the user's next."""
        reply = {"role": "assistant", "content": _PROBE}
        for chat in ([_QUESTION, reply], [_QUESTION, reply, _QUESTION]):
            try:
                yield self.render(chat, add_generation_prompt=False).partition(_PROBE)[2]
            except (ModelError, RequestError):  # Those are for a chat request to report.
                return

    def text_after_reasoning(self) -> str:
        """What it prints between the assistant's reasoning and its words."""
        reasoning = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _PROBE)
        chat = [_QUESTION, {"role": "assistant", "content": _PROBE} | reasoning]
        try:
            return "".join(self.render(chat, add_generation_prompt=False).split(_PROBE)[1:-1])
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
        given = _given_variables(options.get("chat_template_kwargs")) | {"add_generation_prompt": opens_turn}
        if (enable_thinking := options.get("enable_thinking")) is not None:
            given["enable_thinking"] = enable_thinking
        if toolset is not None:
            given["tools"] = toolset.definitions
        uses_tools = given.get("tools") is not None and "tool_use" in self._texts
        template = self._template("tool_use" if uses_tools else "default")
        chat = clean_messages(messages)
        if _has_calls(chat):
            _parse_past_arguments(chat)
            if self.call_format.list_start:
                _shorten_call_ids(chat)

        def run(chat: Chat, given: dict[str, Any]) -> str:
            variables = {"tools": None, "documents": None, **self._special_tokens, **given}
            return self._render(_BoundTemplate(template, variables), chat, toolset, continues)

        if controls is None:
            return run(chat, given)
        escaped = [*map(controls.escape_message, chat)], controls.escape(given)
        is_plain = escaped == (chat, given)
        text = run(chat, given)
        check_unicode("The prompt", text)
        return text if is_plain else controls.safe_prompt(text, run(*escaped))

    def _render(self, bound: "_BoundTemplate", chat: Chat, toolset: "Toolset | None", continues: bool) -> str:
        """Adds what the template lacks, and runs it on the first form of the chat that it takes."""
        if _has_calls(chat) and not bound.prints_calls():
            chat = _spell_out_calls(chat, self.call_format)
        if toolset is not None and not bound.prints_tools():
            chat = _describe_tools(chat, bound.variables["tools"], toolset.format)
        if continues:
            chat = [*chat[:-1], _with_end_mark(chat[-1])]
        try:
            text = bound.run(bound.fit_content(chat))
        except _RefusedError:
            others = (other for other in _rearrangements(chat, self.call_format) if other and other != chat)
            texts = (bound.probe(bound.fit_content(other)) for other in others)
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


class _BoundTemplate(NamedTuple):
    """A compiled template with a request's variables, on which its abilities may depend."""

    template: "Template"
    variables: dict[str, Any]

    def run(self, chat: Chat) -> str:
        from jinja2.exceptions import SecurityError

        from fleetwing.frontend.text.sandbox import render_template

        try:
            return render_template(self.template, {**self.variables, "messages": chat})
        except Exception as error:  # A template is a program, and can fail in any way.
            if all("content" in message for message in chat):
                kind = RequestError if isinstance(error, SecurityError) else _RefusedError
                raise kind(f"The chat template failed on these messages: {error}") from error
        # Templates that know about tool calls expect content to be missing; the others need a string.
        return self.run([{"content": ""} | message for message in chat])

    def probe(self, chat: Chat) -> str:
        """Its text for this chat, or "" if it fails."""
        try:
            return self.run(chat)
        except RequestError:
            return ""

    def fit_content(self, chat: Chat) -> Chat:
        """The chat with contents that it can print. Many take only strings, and some only lists of parts."""
        chat = [*map(dict, chat)]
        with_parts = [message for message in chat if isinstance(message.get("content"), list)]
        with_strings = [message for message in chat if isinstance(message.get("content"), str)]
        if with_parts and not self._prints_parts():
            if any("text" not in part for message in with_parts for part in message["content"]):
                raise RequestError("The chat template takes only strings, so it has no place for an image")
            for message in with_parts:
                message["content"] = joined_texts(message["content"])
        elif with_strings and not self._prints_strings() and self._prints_parts():
            for message in with_strings:
                message["content"] = [{"type": "text", "text": message["content"]}]
        return chat

    def prints_tools(self) -> bool:
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        variables = self.variables | {"tools": [{"type": "function", "function": function}]}
        return _PROBE in _BoundTemplate(self.template, variables).probe([_QUESTION])

    def prints_calls(self) -> bool:
        # Some templates insist on an id of nine characters.
        call = {"id": "123456789", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        return _PROBE in self.probe([_QUESTION, {"role": "assistant", "tool_calls": [call]}])

    def _prints_strings(self) -> bool:
        return _PROBE in self.probe([{"role": "user", "content": _PROBE}])

    def _prints_parts(self) -> bool:
        """Whether it prints the text in a list of parts. Most fail on a list, or print its brackets."""
        text = self.probe([{"role": "user", "content": [_PROBE_PART]}])
        return _PROBE in text and f"'{_PROBE}'" not in text and f'"{_PROBE}"' not in text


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


def _has_calls(chat: Chat) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in chat)


def _parse_past_arguments(chat: Chat) -> None:
    """Turns each call's arguments from JSON text, which a template would quote again, into an object."""
    for index, message in enumerate(chat):
        calls = message.get("tool_calls", [])
        for function in map(_function_of, calls) if isinstance(calls, list) else [None]:
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise RequestError(
                    f"messages[{index}].tool_calls must be a list of calls that name a function"
                )
            arguments = function["arguments"] = function.get("arguments") or {}
            if isinstance(arguments, str):
                with suppress(ValueError, RecursionError):
                    function["arguments"] = json.loads(arguments)
        if not calls:  # Many templates look only for the key.
            message.pop("tool_calls", None)


def _shorten_call_ids(chat: Chat) -> None:
    """Hashes each id to nine letters and digits. Mistral's templates refuse any other."""
    for message in chat:
        of_calls = [(call, "id") for call in message.get("tool_calls", [])]
        for holder, key in [(message, "tool_call_id"), *of_calls]:
            if key in holder and not re.fullmatch(r"[A-Za-z0-9]{9}", id := str(holder[key])):
                holder[key] = sha256(ascii(id).encode()).hexdigest()[:9]


def _describe_tools(chat: Chat, definitions: list[dict[str, Any]], format: "ToolCallFormat") -> Chat:
    listing = "\n".join(json.dumps(definition, ensure_ascii=False) for definition in definitions)
    example = format.spell([("NAME", '{"PARAMETER": VALUE}')])
    description = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
    if chat[0]["role"] != "system":
        return [{"role": "system", "content": description}, *chat]
    return [chat[0] | {"content": _joined(chat[0].get("content", ""), f"\n\n{description}")}, *chat[1:]]


def _spell_out_calls(chat: Chat, format: "ToolCallFormat") -> Chat:
    """Calls join the assistant's text, and each run of results becomes one turn of the user's."""
    spelled: Chat = []
    opening, closing = TOOL_RESULT_TAGS
    for are_results, run in groupby(chat, key=lambda message: message["role"] == "tool"):
        if are_results:
            results = (_joined(f"{opening}\n", each.get("content", ""), f"\n{closing}") for each in run)
            spelled.append({"role": "user", "content": _joined_by("\n", results)})
        else:
            spelled += (_with_calls_as_text(message, format) for message in run)
    return spelled


def _rearrangements(chat: Chat, format: "ToolCallFormat") -> Iterator[Chat]:
    """Other ways to say the same, from the least changed, for a template that refuses the chat as it is."""
    yield _alternating(chat)
    # Some templates take only one call in a message, or only whole arguments.
    yield [
        message if _is_one_whole_call(message) else _with_calls_as_text(message, format) for message in chat
    ]
    plain = _alternating(_spell_out_calls(chat, format))
    yield plain
    yield _alternating([each | {"role": "user"} if each["role"] == "system" else each for each in plain])


def _alternating(chat: Chat) -> Chat:
    """The chat with no empty reply, no two plain turns of one role in a row, and a reply after results."""
    runs: list[Chat] = []
    for message in chat:
        role, last = message["role"], runs[-1][-1] if runs else {"role": None}
        if role == "assistant" and not message.get("content") and "tool_calls" not in message:
            continue
        if role == last["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        elif (last["role"], role) == ("tool", "user"):
            runs += [{"role": "assistant", "content": ""}], [message]
        else:
            runs.append([message])
    return [_as_one_turn(run) if len(run) > 1 else run[0] for run in runs]


def _as_one_turn(run: Chat) -> dict[str, Any]:
    content = _joined_by("\n\n", (message["content"] for message in run if message.get("content")))
    return {key: value for message in run for key, value in message.items()} | {"content": content}


def _is_one_whole_call(message: dict[str, Any]) -> bool:
    calls = message.get("tool_calls", [])
    return len(calls) == 1 and isinstance(_function_of(calls[0])["arguments"], dict)


def _with_calls_as_text(message: dict[str, Any], format: "ToolCallFormat") -> dict[str, Any]:
    """The message with its calls in its content, as the model writes them."""
    if "tool_calls" not in message:
        return message
    calls = format.spell(map(_name_and_arguments, message["tool_calls"]))
    said = _joined(message.get("content", ""), f"\n{calls}")
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": said.lstrip() if isinstance(said, str) else said}


def _function_of(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else None


def _name_and_arguments(call: dict[str, Any]) -> tuple[str, str]:
    function = _function_of(call)
    arguments = function["arguments"]  # still text if the call was cut short
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return function["name"], text


def _joined_by(separator: str, contents: Iterable[_Content]) -> _Content:
    return _joined(*[piece for content in contents for piece in (separator, content)][1:])


def _joined(*contents: _Content) -> _Content:
    """One string, unless there is an image among them."""
    parts: list[dict[str, Any]] = []
    for content in contents:
        if not isinstance(content, str) and all("text" in part for part in content):
            content = joined_texts(content)
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
