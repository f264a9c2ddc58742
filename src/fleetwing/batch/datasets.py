"""Text and prompts from a user's file: plain text, a table, a data set in JSON, or one of our own files.

`read_passages` finds all the text, for `eval` and `reduce-vocab`. `read_prompts` finds prompts to answer, for
`train-draft`.
"""

import io
import logging
import re
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from fleetwing.batch.edge_llm import FAILURE_TEXT
from fleetwing.batch.files import FileError, read_plain_text
from fleetwing.batch.formats import filled_lines, loose_json
from fleetwing.batch.tables.formats.delimited import delimited_rows, find_delimited_header, sniff_header
from fleetwing.batch.tables.table import name_key
from fleetwing.protocols.common.json_text import JsonError, parse_json

logger = logging.getLogger("fleetwing")

RawConversation = list[dict[str, Any]]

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
_TABLE_SUFFIXES = (".csv", ".tsv")
_CHARS_SNIFFED = 1 << 16
_COLUMN_NAME = re.compile(r"\w+([ .-]\w+)?")
_CONTAINER_KEYS = ("requests", "body")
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


class Passage(NamedTuple):
    """A piece of text, which is either input to a model or a sample of its output."""

    text: str
    is_output: bool


def read_passages(path: Path) -> Iterator[Passage]:
    """Yields all the text in a file. What is neither clearly input nor output counts as output."""
    text = read_plain_text(path)
    records = read_records(path, text, (*_NEUTRAL_KEYS[:2], *_INPUT_KEYS, *_OUTPUT_KEYS))
    if records is None:
        yield Passage(text, is_output=True)
        return
    found = False
    for record in records:
        for passage in _passages(record):
            found = True
            yield passage
    if not found:
        raise FileError(f'{path} has no text under a key such as "text", "messages", "prompt" or "output"')


def read_records(path: Path, text: str, columns: Collection[str]) -> Iterator[Any] | None:
    """The JSON values or table rows of a file, or None for plain text. A table needs one of `columns`."""
    if (document := loose_json(text, dict | list)) is not None:
        return iter([document])
    first_line = next((line for _, line in filled_lines(text)), "")
    if path.suffix.lower() in _JSON_SUFFIXES[1:] or loose_json(first_line) is not None:
        return (_parse(path, line, number) for number, line in filled_lines(text))
    if path.suffix.lower() in _JSON_SUFFIXES:
        return iter([_parse(path, text, 1)])
    if path.suffix.lower() in _TABLE_SUFFIXES or _is_table(text, columns):
        return _table_records(path, text, columns)
    return None


def _is_table(text: str, columns: Collection[str]) -> bool:
    """Whether it has a header with one of `columns`, or opens with short names, above a row like it."""
    start = text[:_CHARS_SNIFFED].lstrip("\n")
    lines = partial(io.StringIO, start)
    header = sniff_header(lines, partial(_has_any, columns))
    if header is None:  # Then it may be a table with no column of text, which is an error.
        header = sniff_header(lines, lambda names: all(map(_COLUMN_NAME.fullmatch, names)))
        header = None if header and header.above else header
    return bool(header and header.delimiter in "".join(start.split("\n")[header.last_line :][:9]))


def _has_any(columns: Collection[str], names: Sequence[str]) -> bool:
    return any(name_key(name) in columns for name in names)


def _table_records(path: Path, text: str, columns: Collection[str]) -> Iterator[dict[str, str]]:
    """Each row's filled cells by the names in the header, in lower case."""
    lines = partial(io.StringIO, text)
    header = find_delimited_header(lines, partial(_has_any, columns), any_titles=True)
    if header is None:
        first = text.lstrip().partition("\n")[0].strip()
        raise FileError(
            f"{path} is a table, and its header, {first[:60]!r}, has no column of text; name one "
            + ", ".join(f'"{name}"' for name in islice(columns, 5))
        )
    names = list(map(name_key, header.names))
    if repeated := next((name for name in names if name and names.count(name) > 1), None):
        raise FileError(
            f"{path}: line {header.first_line}: two columns are named {repeated[:40]!r}; rename one"
        )
    for row in delimited_rows(str(path), lines, header._replace(is_spaced=True)):
        if record := {
            name: cell.strip() for name, cell in zip(names, row.cells, strict=False) if cell.strip()
        }:
            yield record


def _parse(path: Path, text: str, first_line: int) -> Any:
    """Data sets are often lax, with NaN for a missing value, so the strict parser only explains faults."""
    try:
        return value if (value := loose_json(text, dict | list)) is not None else parse_json(text, first_line)
    except JsonError as error:
        raise FileError(f"{path}: {error}") from None


def _passages(record: Any) -> Iterator[Passage]:
    """The passages in one record, in the order in which they are written."""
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


def read_prompts(path: Path) -> list[RawConversation]:
    """The prompts in a file, each as a conversation that ends where the model is to answer."""
    text = read_plain_text(path)
    records = read_records(path, text, _TEXT_KEYS)
    if records is None:
        records = (line.strip() for _, line in filled_lines(text))
    prompts: list[RawConversation] = []
    unused: set[str] = set()
    for item in _items(records, unused):
        if not (conversation := _conversation(item)):
            keys = ", ".join(f'"{key}"' for key in _TEXT_KEYS)
            raise FileError(f'{path}: prompt {len(prompts) + 1} has no "messages", and no text under {keys}')
        prompts.append(conversation)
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
            elif isinstance(value, dict) and (key := next((k for k in _CONTAINER_KEYS if k in value), None)):
                pending.append(value[key])
            else:
                yield value


def _conversation(item: Any) -> RawConversation:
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
