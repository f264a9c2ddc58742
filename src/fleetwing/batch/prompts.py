"""The prompts in a user's file: one on each line, a table, a data set in JSON, or a request file."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fleetwing.batch.corpus import read_plain_text, read_records
from fleetwing.batch.errors import FileError
from fleetwing.batch.request_file import filled_lines
from fleetwing.protocols.openai.strict_json import JsonError

logger = logging.getLogger("fleetwing")

Conversation = list[dict[str, Any]]

_HOLDERS = ("requests", "body")
_TEXT_KEYS = ("prompt", "instruction", "question", "input", "text")
# Keys beside a prompt that would change its answer, each with the value that does not.
_UNUSED = {
    "apply_chat_template": True,
    "enable_thinking": False,
    "lora_name": "",
    "adapter": "",
    "system": "",
    "context": "",
    "tools": [],
    "image": "",
    "images": [],
}


def read_prompts(path: Path) -> list[Conversation]:
    """Each ends where the model is to answer."""
    text = read_plain_text(path)
    records = read_records(path, text, _TEXT_KEYS)
    if records is None:
        records = (line.strip() for _, line in filled_lines(text))
    prompts: list[Conversation] = []
    unused: set[str] = set()
    try:
        for item in _items(records, unused):
            if not (conversation := _conversation(item)):
                keys = ", ".join(f'"{key}"' for key in _TEXT_KEYS)
                raise FileError(
                    f'{path}: prompt {len(prompts) + 1} has no "messages", and no text under {keys}'
                )
            prompts.append(conversation)
    except JsonError as error:
        raise FileError(f"{path}: {error}") from None
    if not prompts:
        raise FileError(f"{path} holds no prompts")
    if unused:
        logger.warning("%s: only its prompts are used, and not %s", path, ", ".join(sorted(unused)))
    return prompts


def _items(records: Iterator[Any], unused: set[str]) -> Iterator[Any]:
    for record in records:
        pending = [record]
        while pending:
            value = pending.pop()
            if isinstance(value, dict):
                value = {key.strip().lower(): item for key, item in value.items()}
                unused |= {key for key, usual in _UNUSED.items() if value.get(key) not in (usual, None)}
            if isinstance(value, list) and value and isinstance(value[0], dict) and "role" in value[0]:
                yield {"messages": value}
            elif isinstance(value, list):
                pending += reversed(value)
            elif isinstance(value, dict) and (holder := next((k for k in _HOLDERS if k in value), None)):
                pending.append(value[holder])
            else:
                yield value


def _conversation(item: Any) -> Conversation:
    fields = item if isinstance(item, dict) else {"prompt": item}
    messages = fields.get("messages")
    if isinstance(messages, list) and all(isinstance(message, dict) for message in messages):
        while messages and messages[-1].get("role") == "assistant":
            messages = messages[:-1]
        return messages
    if isinstance(turns := fields.get("turns"), list) and turns:  # MT-Bench's layout
        fields = {"prompt": turns[0]}
    # An instruction and its input make one prompt.
    texts = [text for key in _TEXT_KEYS if isinstance(text := fields.get(key), str) and text.strip()]
    return [{"role": "user", "content": "\n\n".join(texts)}] if texts else []
