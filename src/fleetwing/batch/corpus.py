"""The text in a user's file, be it plain, a table, a data set in JSON, or a request or response file."""

import json
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from fleetwing.batch.decoding import read_text, refuse_binary
from fleetwing.batch.edge_llm import FAILURE_TEXT
from fleetwing.batch.errors import FileError
from fleetwing.batch.request_file import filled_lines
from fleetwing.batch.tables import read_table
from fleetwing.protocols.openai.strict_json import JsonError, parse_json

_INPUT_KEYS = ("prompt", "input", "instruction", "question", "context", "article", "document", "system")
_OUTPUT_KEYS = (
    *("output", "output_text", "completion", "response", "answer", "reference", "summary", "highlights"),
    *("target", "reasoning", "reasoning_content"),
)
_NEUTRAL_KEYS = ("text", "content", "value")  # These take the side of what they are in.
_MODEL_ROLES = ("assistant", "gpt", "model")
# Ours and OpenAI's files have objects here whose keys could be taken for those above.
_NOT_TEXT = (
    "logprobs",
    "logit_bias",
    "guided_decoding",
    "response_format",
    "tools",
    "available_lora_weights",
)
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")


class Passage(NamedTuple):
    text: str
    is_output: bool


def read_plain_text(path: Path) -> str:
    text = refuse_binary(read_text(path), str(path))
    if not text or text.isspace():
        raise FileError(f"{path} is empty")
    return text


def read_passages(path: Path) -> Iterator[Passage]:
    """Text that is on neither side counts as output: a sample of what the model is to write."""
    text = read_plain_text(path)
    records = read_records(path, text, (*_NEUTRAL_KEYS[:2], *_INPUT_KEYS, *_OUTPUT_KEYS))
    if records is None:
        yield Passage(text, is_output=True)
        return
    found = False
    try:
        for record in records:
            for passage in _passages(record):
                found = True
                yield passage
    except JsonError as error:
        raise FileError(f"{path}: {error}") from None
    if not found:
        raise FileError(f'{path} has no text under a key such as "text", "messages", "prompt" or "output"')


def read_records(path: Path, text: str, columns: Collection[str]) -> Iterator[Any] | None:
    """None for plain text. A table must have one of `columns`."""
    if (document := _container(text)) is not None:
        return iter([document])
    first_line = next((line for _, line in filled_lines(text)), "")
    if path.suffix.lower() in _JSON_SUFFIXES[1:] or isinstance(_container(first_line), dict):
        return (_parse(line, number) for number, line in filled_lines(text))
    if path.suffix.lower() in _JSON_SUFFIXES:
        return map(parse_json, [text])
    return read_table(path, text, columns)


def _container(text: str) -> Any:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _parse(line: str, number: int) -> Any:
    """Data sets are often lax, with NaN for a missing value, so the strict parser only explains faults."""
    value = _container(line)
    return parse_json(line, first_line=number) if value is None else value


def _passages(record: Any) -> Iterator[Passage]:
    """In the order in which they are written."""
    pending = [(record, True, True)]  # a value, whether a string there is text, and whether it is output
    while pending:
        value, is_text, is_output = pending.pop()
        if isinstance(value, str) and is_text and value not in ("", FAILURE_TEXT):
            # JSON can hold lone surrogates.
            yield Passage(value.encode(errors="replace").decode(), is_output)
        elif isinstance(value, list):
            pending += [(item, is_text, is_output) for item in reversed(value)]
        elif isinstance(value, dict):
            if isinstance(role := value.get("role", value.get("from")), str):
                is_output = role.lower() in _MODEL_ROLES
            for key, item in reversed(value.items()):
                name = key.strip().lower()
                if name in _INPUT_KEYS or name in _OUTPUT_KEYS:
                    pending.append((item, True, name in _OUTPUT_KEYS))
                elif name not in _NOT_TEXT:
                    pending.append((item, name in _NEUTRAL_KEYS, is_output))
