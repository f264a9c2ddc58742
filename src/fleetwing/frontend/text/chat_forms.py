"""Other forms of a chat, for templates that lack tools, leave out calls or refuse an order of turns."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import groupby, takewhile
from typing import Any

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import REASONING_KEYS, Chat, joined_texts
from fleetwing.frontend.text.tags import TOOL_RESULT_TAGS
from fleetwing.frontend.tools.formats import ToolCallFormat, as_json
from fleetwing.frontend.tools.teaching import Reminder

_Content = str | list[dict[str, Any]]


def has_calls(chat: Chat) -> bool:
    return any("tool_calls" in message or message["role"] == "tool" for message in chat)


def developer_as_system(chat: Chat) -> Chat:
    return [each | {"role": "system"} if each["role"] == "developer" else each for each in chat]


def with_one_system(chat: Chat) -> Chat:
    """Its leading system messages as one. Any later one is the user's, so that it keeps its place."""
    leading = list(takewhile(lambda each: each["role"] == "system", chat))
    return ([_as_one_turn(leading)] if len(leading) > 1 else leading) + _system_as_user(chat[len(leading) :])


def with_command(chat: Chat, command: str) -> Chat:
    """The command ends the first message to the model, so that one in any later message overrides it."""
    for index, message in enumerate(chat):
        if message["role"] in ("system", "developer", "user"):
            commanding = message | {"content": _joined(message.get("content", ""), command)}
            return [*chat[:index], commanding, *chat[index + 1 :]]
    return chat


def with_images_at(message: dict[str, Any], reference: re.Pattern[str]) -> dict[str, Any]:
    """A message whose text has one reference for each of its images has them there, in their order."""
    if not isinstance(parts := message.get("content"), list):
        return message
    texts = [reference.split(part["text"]) for part in parts if "text" in part]
    images = [part for part in parts if "text" not in part]
    if not images or sum(len(pieces) - 1 for pieces in texts) != len(images):
        return message
    placed = []
    for pieces in texts:
        for index, piece in enumerate(pieces):
            placed += [images.pop(0)] if index else []
            placed += [{"type": "text", "text": piece}] if piece else []
    return message | {"content": placed}


def parse_past_arguments(chat: Chat) -> None:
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


def shorten_call_ids(chat: Chat) -> None:
    """Hashes each id to nine letters and digits. Mistral's templates refuse any other."""
    for message in chat:
        of_calls = [(call, "id") for call in message.get("tool_calls", [])]
        for holder, key in [(message, "tool_call_id"), *of_calls]:
            if key in holder and not re.fullmatch(r"[A-Za-z0-9]{9}", id := str(holder[key])):
                holder[key] = sha256(ascii(id).encode()).hexdigest()[:9]


def with_instructions(chat: Chat, text: str) -> Chat:
    """The text ends its leading system message, which it is given if it has none."""
    if chat[0]["role"] != "system":
        return [{"role": "system", "content": text}, *chat]
    return [chat[0] | {"content": _joined(chat[0].get("content", ""), f"\n\n{text}")}, *chat[1:]]


def list_tools_in_system(chat: Chat, definitions: list[dict[str, Any]]) -> Chat:
    """The chat with the functions as JSON text under the key `tools` of its system message."""
    if chat[0]["role"] != "system":
        chat = [{"role": "system", "content": "You are a helpful assistant with some tools."}, *chat]
    return [chat[0] | {"tools": as_json([*map(_function_of, definitions)])}, *chat[1:]]


def completed_tools(definitions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tools with all that OpenAI's form lets one leave out. Many templates fail without it."""
    completed = []
    for function in map(_function_of, definitions):
        parameters = {"type": "object", "properties": {}} | (function.get("parameters") or {})
        function = function | {"description": function.get("description") or "", "parameters": parameters}
        completed.append({"type": "function", "function": function})
    return completed


def one_call_a_message(chat: Chat) -> Chat:
    """Each call in a message of its own, with its result after it. Harmony's template prints only one."""
    spread: Chat = []
    at = 0
    while at < len(chat):
        message, at = chat[at], at + 1
        if len(calls := message.get("tool_calls", [])) < 2:
            spread.append(message)
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", chat[at:]))
        at += len(results)
        ids = [call.get("id") for call in calls]
        for call in calls:
            spread.append(message | {"tool_calls": [call]})
            message = {"role": message["role"]}
            # A result with no id, or with that of no call, goes to the first call that has none.
            own = [each for each in results if each.get("tool_call_id") == call.get("id")]
            own = own or [each for each in results if each.get("tool_call_id") not in ids]
            if own:
                spread.append(results.pop(results.index(own[0])))
        spread += results
    return spread


def with_calls_as_text(chat: Chat, format: ToolCallFormat) -> Chat:
    return [_with_calls_as_text(message, format) for message in chat]


def spell_out_calls(chat: Chat, format: ToolCallFormat, reminder: Reminder | None = None) -> Chat:
    """Calls join the assistant's text, and each run of results becomes one turn of the user's."""
    spelled: Chat = []
    opening, closing = TOOL_RESULT_TAGS
    called: list[str] = []
    is_first = True
    for are_results, run in groupby(chat, key=lambda message: message["role"] == "tool"):
        if not are_results:
            messages = list(run)
            called = [_function_of(call)["name"] for call in messages[-1].get("tool_calls", ())]
            spelled += with_calls_as_text(messages, format)
            continue
        results = [_joined(f"{opening}\n", each.get("content", ""), f"\n{closing}") for each in run]
        if reminder is not None:
            results.append(f"\n{reminder.after(called, is_first=is_first)}")
        spelled.append({"role": "user", "content": _joined_by("\n", results)})
        is_first = False
    return spelled


def rearrangements(chat: Chat, format: ToolCallFormat) -> Iterator[Chat]:
    """Other ways to say the same, from the least changed, for a template that refuses the chat as it is."""
    yield _alternating(chat)
    yield _alternating(chat, blank=" ")  # Ministral's template refuses an empty reply.
    yield [*map(_with_remarks_as_reasoning, chat)]
    # Some templates take only one call in a message, or only whole arguments.
    yield [
        message if _is_one_whole_call(message) else _with_calls_as_text(message, format) for message in chat
    ]
    plain = _alternating(spell_out_calls(chat, format))
    yield plain
    yield without_system(plain)
    yield [{REASONING_KEYS[0]: ""} | each if each["role"] == "assistant" else each for each in chat]


def without_system(chat: Chat) -> Chat:
    return _alternating(_system_as_user(chat))


def _system_as_user(chat: Chat) -> Chat:
    return [each | {"role": "user"} if each["role"] == "system" else each for each in chat]


def _with_remarks_as_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Harmony's template takes either reasoning or words before a call, and prints both as reasoning."""
    keys = [key for key in REASONING_KEYS if isinstance(message.get(key), str)]
    if not (keys and "tool_calls" in message and isinstance(words := message.get("content"), str)):
        return message
    return message | {"content": ""} | {key: f"{message[key]}\n\n{words}".strip() for key in keys}


def _alternating(chat: Chat, blank: str = "") -> Chat:
    """The chat with no empty reply, no two plain turns of one role in a row, and a `blank` after results."""
    runs: list[Chat] = []
    for message in chat:
        role, last = message["role"], runs[-1][-1] if runs else {"role": None}
        if role == "assistant" and not message.get("content") and "tool_calls" not in message:
            continue
        if role == last["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(message)
        elif (last["role"], role) == ("tool", "user"):
            runs += [{"role": "assistant", "content": blank}], [message]
        else:
            runs.append([message])
    return [_as_one_turn(run) if len(run) > 1 else run[0] for run in runs]


def _as_one_turn(run: Chat) -> dict[str, Any]:
    content = _joined_by("\n\n", (message["content"] for message in run if message.get("content")))
    return {key: value for message in run for key, value in message.items()} | {"content": content}


def _is_one_whole_call(message: dict[str, Any]) -> bool:
    calls = message.get("tool_calls", [])
    return len(calls) == 1 and isinstance(_function_of(calls[0])["arguments"], dict)


def _with_calls_as_text(message: dict[str, Any], format: ToolCallFormat) -> dict[str, Any]:
    """The message with its calls in its content, as the model writes them."""
    if "tool_calls" not in message:
        return message
    calls = format.spell(map(_name_and_arguments, message["tool_calls"]))
    said = _joined(message.get("content", ""), f"\n{calls}")
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": said.lstrip() if isinstance(said, str) else said}


def _function_of(call: Any) -> Any:
    return call.get("function", call) if isinstance(call, dict) else None


def _name_and_arguments(call: dict[str, Any]) -> tuple[str, dict[str, Any] | str]:
    function = _function_of(call)
    arguments = function["arguments"]  # still text if the call was cut short
    return function["name"], arguments if isinstance(arguments, dict | str) else as_json(arguments)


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
