"""Tells a file's format from its content: request files to answer, and the outputs of earlier runs.

An earlier output is read back to resume from it, and so that no other kind of file is overwritten.
"""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from types import UnionType
from typing import Any

from fleetwing.batch.edge_llm import EdgeLlmFile, stored_records
from fleetwing.batch.files import FileError, read_text
from fleetwing.batch.items import MAX_REQUESTS, DropInOptions, RequestFile, StoredAnswer
from fleetwing.batch.openai_batch import ID_PREFIX, OpenAiBatchFile
from fleetwing.protocols.common.json_text import JsonError, parse_json
from fleetwing.unicode import EncodingError, decode_text

_EXPECTED = 'write {"requests": [...]}, or OpenAI batch lines with "custom_id" and "body"'
_FOR_TABLES = 'For a table, add a prompt that names its columns, such as --prompt "Summarize: {text}"'
_NAMES_OF_TABLES = (".csv", ".tsv", ".xlsx", ".parquet")
_LINES_SNIFFED = 100
# Joining files that each begin with a byte-order mark leaves marks at the starts of lines.
_FILLED_LINE = re.compile(r"^\ufeff*+([^\S\n]*+\S.*)", re.MULTILINE)
_BATCH_VERSION = 1  # that of a line with no "version"
_FINGERPRINT = re.compile(r"[0-9a-f]{24}")


def read_request_file(
    name: str,
    adapter_names: Collection[str] = (),
    model: str | None = None,
    drop_in: DropInOptions | None = None,
) -> RequestFile:
    """Raises `FileError` for a fault of the whole file; a faulty request becomes an `ItemError`."""
    try:
        return _read_by_content(name, adapter_names, model, drop_in)
    except FileError as error:
        is_table = Path(name).is_dir() or Path(name).suffix.lower() in _NAMES_OF_TABLES
        if is_table and drop_in is None and _FOR_TABLES not in str(error) and Path(name).exists():
            raise FileError(f"{error}. {_FOR_TABLES}") from None
        raise


def _read_by_content(
    name: str, adapter_names: Collection[str], model: str | None, drop_in: DropInOptions | None
) -> RequestFile:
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
            raise FileError(f"{name} holds JSON lines of another kind; {_EXPECTED}. {_FOR_TABLES}")
        if "{" not in text and "[" not in text:
            raise FileError(f"{name} is not JSON; {_EXPECTED}. {_FOR_TABLES}")
        raise FileError(f"{name}: {error_as_one_document}")
    if next(islice(_FILLED_LINE.finditer(text), MAX_REQUESTS, None), None):
        raise FileError(f"{name} is over the limit of {MAX_REQUESTS:,} requests; split it")
    return filled_lines(text)


def filled_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number."""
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


def read_output(path: Path) -> list[StoredAnswer] | None:
    """The answers in a response file or a batch output. None unless all of it is ours and can be read."""
    text = _json_text(path)
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        document = loose_json(text) or {}
        if "responses" in document:
            is_known = True
            stored = [StoredAnswer(record["fingerprint"], record) for record in stored_records(document)]
        else:
            records = [json.loads(line) for line in text.split("\n") if line.strip()]
            versions = {record.get("version", _BATCH_VERSION) for record in records}
            is_known = versions == {_BATCH_VERSION}
            stored = [StoredAnswer(record["id"].removeprefix(ID_PREFIX), record) for record in records]
        answers = [each for each in stored if each.record["error"] is None]
        is_ours = is_known and all(_FINGERPRINT.fullmatch(each.fingerprint) for each in stored)
        if is_ours and all(each.is_intact for each in answers):
            return answers
    return None


def is_from_edge_llm(path: Path) -> bool:
    """Whether it is a response file of that tool itself, which has no version."""
    return read_report(path).keys() - {"tp_size", "launch_mode"} == {"input_file", "responses"}


def read_report(path: Path) -> dict[str, Any]:
    """The JSON object that a file holds, or an empty one if it holds anything else."""
    return loose_json(_json_text(path)) or {}


def _json_text(path: Path) -> str:
    """Empty for a file that opens no JSON object, so that gigabytes of something else are never read."""
    with path.open("rb") as file, suppress(EncodingError):
        if b"{" in file.read(8):  # Two characters, in the widest encoding.
            file.seek(0)
            return decode_text(file.read())
    return ""


def loose_json(text: str, kinds: type | UnionType = dict) -> Any:
    """The value that Python's lenient parser finds, or None if there is none of these kinds."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, kinds) else None
