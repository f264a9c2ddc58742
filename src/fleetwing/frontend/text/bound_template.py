"""A chat template with its variables, and the probes that find out what it can print."""

from itertools import groupby
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import REASONING_KEYS, Chat, joined_texts

if TYPE_CHECKING:
    from jinja2 import Template

PROBE = "fleetwing_probe"
PROBE_ID = "123456789"  # Some templates insist on nine characters.
PROBE_PART = {"type": "text", "text": PROBE}
QUESTION = {"role": "user", "content": "A"}

_REPLY = {"role": "assistant", "content": "A"}
_CALLED = f"{PROBE}_called"
_AS_PART = "part"  # Mistral's templates take reasoning as a part of the content.


class RefusedError(RequestError):
    """A template failed on some messages, within the sandbox's limits."""


def probe_call(name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    return {"id": PROBE_ID, "type": "function", "function": {"name": name, "arguments": arguments}}


class BoundTemplate(NamedTuple):
    """A compiled template with a request's variables, on which its abilities may depend."""

    template: "Template"
    variables: dict[str, Any]
    image_marker: str | None = None  # what stands for an image, if the template takes only strings

    def with_variables(self, **variables: object) -> Self:
        return self._replace(variables=self.variables | variables)

    def run(self, chat: Chat) -> str:
        from jinja2.exceptions import SecurityError

        from fleetwing.frontend.text.sandbox import render_template

        try:
            return render_template(self.template, {**self.variables, "messages": chat})
        except Exception as error:  # A template is a program, and can fail in any way.
            if all("content" in message for message in chat):
                kind = RequestError if isinstance(error, SecurityError) else RefusedError
                raise kind(f"The chat template failed on these messages: {error}") from error
        # Templates that know about tool calls expect content to be missing; the others need a string.
        return self.run([{"content": ""} | message for message in chat])

    def probe(self, chat: Chat) -> str:
        """Its text for this chat, or "" if it fails."""
        try:
            return self.run(chat)
        except RequestError:
            return ""

    def probe_fitted(self, chat: Chat) -> str:
        return self.probe(self.fit(chat))

    def fit(self, chat: Chat) -> Chat:
        """The chat with contents that it can print, and with `reasoning_content` where it looks for that."""
        chat, key = self._fit_content(chat), REASONING_KEYS[0]
        reasoned = [message["role"] == "assistant" and isinstance(message.get(key), str) for message in chat]
        if not any(reasoned) or (place := self._place_of_reasoning()) is None:
            return chat
        return [
            _with_reasoning(message, place, message[key]) if has_reasoned and message[key] else message
            for message, has_reasoned in zip(chat, reasoned, strict=True)
        ]

    def _fit_content(self, chat: Chat) -> Chat:
        """Many templates take only strings, and some only lists of parts."""
        chat = [*map(dict, chat)]
        with_parts = [message for message in chat if isinstance(message.get("content"), list)]
        with_strings = [message for message in chat if isinstance(message.get("content"), str)]
        if with_parts and not self._prints_parts():
            for message in with_parts:
                message["content"] = self._as_string(message["content"])
        elif with_strings and not self._prints_strings() and self._prints_parts():
            for message in with_strings:
                message["content"] = [{"type": "text", "text": message["content"]}]
        else:
            roles = {message["role"] for message in with_parts} & {"system", "tool"}
            garbled = set(filter(self._garbles_parts, roles))
            for message in with_parts:
                if message["role"] in garbled and all("text" in part for part in message["content"]):
                    message["content"] = joined_texts(message["content"])
        return chat

    def _as_string(self, parts: list[dict[str, Any]]) -> str:
        if self.image_marker is None and any("text" not in part for part in parts):
            raise RequestError("The chat template takes only strings, so it has no place for an image")
        runs = groupby(parts, key=lambda part: "text" in part)
        marker = self.image_marker or ""
        return "".join(joined_texts(run) if is_text else marker * len([*run]) for is_text, run in runs)

    def prints_calls(self) -> bool:
        return _CALLED in self.probe_fitted(
            [QUESTION, {"role": "assistant", "tool_calls": [probe_call(_CALLED, {})]}]
        )

    def prints_instructions(self, role: str, chat: Chat) -> bool:
        """Whether it prints messages of that role, wherever the chat has any. Some print only the first."""
        first, second, late = ({"role": role, "content": f"{PROBE}_{place}"} for place in range(3))
        if any(message["role"] == role for message in chat[1:]):
            text = self.probe_fitted([first, second, QUESTION, _REPLY, late, QUESTION])
            return all(message["content"] in text for message in (first, second, late))
        return first["content"] in self.probe_fitted([first, QUESTION])

    def drops_calls(self) -> bool:
        """Whether it takes a message with two calls, but prints only the first."""
        calls = [probe_call("f", {}), probe_call(_CALLED, {})]
        text = self.probe_fitted([QUESTION, {"role": "assistant", "tool_calls": calls}])
        return bool(text) and _CALLED not in text

    def prints_results(self) -> bool:
        """Whether it prints a tool's result that follows a reply with no `tool_calls`."""
        result = {"role": "tool", "tool_call_id": PROBE_ID, "content": _CALLED}
        return _CALLED in self.probe_fitted([QUESTION, _REPLY, result])

    def _place_of_reasoning(self) -> str | None:
        """The first place in which it reads an assistant's reasoning. Some print that only before calls."""
        replies: Chat = [{"content": "A"}, {"tool_calls": [probe_call("f", {})]}]
        for place in (*REASONING_KEYS, _AS_PART):
            for reply in replies:
                text = self.probe([QUESTION, _with_reasoning({"role": "assistant"} | reply, place, _CALLED)])
                if _is_bare(_CALLED, text):
                    return place
        return None

    def _prints_strings(self) -> bool:
        return PROBE in self.probe([{"role": "user", "content": PROBE}])

    def _prints_parts(self) -> bool:
        """Whether it prints the text in a list of parts. Most fail on a list, or print its brackets."""
        return _is_bare(PROBE, self.probe([{"role": "user", "content": [PROBE_PART]}]))

    def _garbles_parts(self, role: str) -> bool:
        """Whether it takes only a string from the system or a tool, although it takes the user's parts."""
        calling = {"role": "assistant", "tool_calls": [probe_call("f", {})]}

        def probe(content: object) -> str:
            message = {"role": role, "content": content, "tool_call_id": PROBE_ID}
            return self.probe([message, QUESTION] if role == "system" else [QUESTION, calling, message])

        parts = [{"type": "text", "text": "A"}, PROBE_PART]  # Some print only the first.
        return not _is_bare(PROBE, probe(parts)) and PROBE in probe(PROBE)


def _is_bare(word: str, text: str) -> bool:
    """Whether the text has the word, and not as a string in a printed list."""
    return word in text and f"'{word}'" not in text and f'"{word}"' not in text


def _with_reasoning(message: dict[str, Any], place: str, reasoning: str) -> dict[str, Any]:
    if place != _AS_PART:
        return {place: reasoning} | message
    content = message.get("content") or []
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    return message | {"content": [{"type": "thinking", "thinking": reasoning}, *parts]}
