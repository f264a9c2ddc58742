"""Opens a request file, telling its format from its content."""

import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from fleetwing.batch.decoding import read_text
from fleetwing.batch.edge_llm import EdgeLlmFile
from fleetwing.batch.errors import FileError
from fleetwing.batch.jobs import MAX_REQUESTS, DropIn, RequestFile
from fleetwing.batch.openai_batch import OpenAiBatchFile
from fleetwing.protocols.openai.strict_json import JsonError, parse_json

_EXPECTED = 'write {"requests": [...]}, or OpenAI batch lines with "custom_id" and "body"'
_LINES_SNIFFED = 100
# Joining files that each begin with a byte-order mark leaves marks at the starts of lines.
_FILLED_LINE = re.compile(r"^\ufeff*+([^\S\n]*+\S.*)", re.MULTILINE)


def read_request_file(
    name: str, adapter_names: Collection[str] = (), model: str | None = None, drop_in: DropIn | None = None
) -> RequestFile:
    """Raises `FileError` for a fault of the whole file; a faulty request becomes a `Rejected` entry."""
    text = read_text(Path(name), escape_bad_bytes=True)
    if not text or text.isspace():
        raise FileError(f"{name} is empty; {_EXPECTED}")
    try:
        document = parse_json(text)
    except JsonError as error:
        return OpenAiBatchFile(_batch_lines(name, text, error), adapter_names, model)
    if _is_batch_line(document):
        first_line = text.count("\n", 0, text.index("{")) + 1
        return OpenAiBatchFile([(first_line, text.lstrip("\n"))], adapter_names, model)
    if isinstance(document, list) and any(map(_is_batch_line, document[:_LINES_SNIFFED])):
        raise FileError(f"{name} is a JSON list; put each request on a line of its own, with no list around")
    if not isinstance(document, dict) or ("messages" in document and "requests" not in document):
        raise FileError(f"{name} is not a request file; {_EXPECTED}")
    return EdgeLlmFile(name, document, drop_in)


def _batch_lines(name: str, text: str, error_as_one_document: JsonError) -> Iterator[tuple[int, str]]:
    sample = [_parse_or_none(line) for _, line in islice(filled_lines(text), _LINES_SNIFFED)]
    if not any(map(_is_batch_line, sample)):
        if len(sample) > 1 and all(isinstance(value, dict) for value in sample):
            raise FileError(f"{name} holds JSON lines of another kind; {_EXPECTED}")
        if "{" not in text and "[" not in text:
            raise FileError(f"{name} is not JSON; {_EXPECTED}")
        raise FileError(f"{name}: {error_as_one_document}")
    if next(islice(_FILLED_LINE.finditer(text), MAX_REQUESTS, None), None):
        raise FileError(f"{name} is over the limit of {MAX_REQUESTS:,} requests; split it")
    return filled_lines(text)


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    number, counted_to = 1, 0
    for line in _FILLED_LINE.finditer(text):
        number += text.count("\n", counted_to, line.start())
        counted_to = line.start()
        yield number, line[1]


def _parse_or_none(line: str) -> Any:
    try:
        return parse_json(line)
    except JsonError:
        return None


def _is_batch_line(value: Any) -> bool:
    if not isinstance(value, dict) or "requests" in value or "messages" in value:
        return False
    return len(value.keys() & {"custom_id", "method", "url", "body"}) >= 2
