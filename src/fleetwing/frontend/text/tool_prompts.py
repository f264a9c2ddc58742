"""Rewrites a chat for a template that knows nothing of tools, or refuses some orders of messages."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import groupby
from typing import Any

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import TOOL_RESULT_TAGS, joined_texts
from fleetwing.frontend.tool_parsers import ToolCallFormat

Chat = list[dict[str, Any]]
Content = str | list[dict[str, Any]]


def parse_past_arguments(chat: Chat) -> None:
    """OpenAI's messages hold arguments as JSON text, which a template would quote a second time."""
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
    """Mistral's templates refuse an id that is not nine letters and digits long."""
    for message in chat:
        for holder, key in [
            (message, "tool_call_id"),
            *((call, "id") for call in message.get("tool_calls", [])),
        ]:
            if key in holder and not re.fullmatch(r"[A-Za-z0-9]{9}", id := str(holder[key])):
                holder[key] = sha256(ascii(id).encode()).hexdigest()[:9]


def describe_tools(chat: Chat, definitions: list[dict[str, Any]], format: ToolCallFormat) -> Chat:
    listing = "\n".join(json.dumps(definition, ensure_ascii=False) for definition in definitions)
    example = format.spell([("NAME", '{"PARAMETER": VALUE}')])
    description = f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"
    if chat[0]["role"] != "system":
        return [{"role": "system", "content": description}, *chat]
    return [chat[0] | {"content": _joined(chat[0].get("content", ""), f"\n\n{description}")}, *chat[1:]]


def spell_out_calls(chat: Chat, format: ToolCallFormat) -> Chat:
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


def rearrangements(chat: Chat, format: ToolCallFormat) -> Iterator[Chat]:
    """Other ways to say the same, from the least changed, for a template that refuses the chat as it is."""
    yield _alternating(chat)
    # Some templates take only one call in a message, or only whole arguments.
    yield [
        message if _is_one_whole_call(message) else _with_calls_as_text(message, format) for message in chat
    ]
    plain = _alternating(spell_out_calls(chat, format))
    yield plain
    yield _alternating([each | {"role": "user"} if each["role"] == "system" else each for each in plain])


def _alternating(chat: Chat) -> Chat:
    """With no empty reply, no two plain turns of one role in a row, and a reply after the last result."""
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


def _with_calls_as_text(message: dict[str, Any], format: ToolCallFormat) -> dict[str, Any]:
    """As the model writes them."""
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


def _joined_by(separator: str, contents: Iterable[Content]) -> Content:
    return _joined(*[piece for content in contents for piece in (separator, content)][1:])


def _joined(*contents: Content) -> Content:
    """One string, unless there is an image among them."""
    parts: list[dict[str, Any]] = []
    for content in contents:
        if not isinstance(content, str) and all("text" in part for part in content):
            content = joined_texts(content)
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts
