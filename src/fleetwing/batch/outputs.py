"""Reads back the files that an earlier run wrote: to resume from them, and to tell them from other files."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from fleetwing.batch.edge_llm import stored_records
from fleetwing.batch.jobs import StoredAnswer
from fleetwing.batch.openai_batch import ID_PREFIX
from fleetwing.unicode import EncodingError, decode_text

_BATCH_VERSION = 1  # that of a line with no "version"
_FINGERPRINT = re.compile(r"[0-9a-f]{24}")


def read_output(path: Path) -> list[StoredAnswer] | None:
    """The answers in a response file or a batch output. None unless all of it is ours and can be read."""
    text = _json_text(path)
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        document = _parse(text)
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
    return read_report(path).keys() == {"input_file", "responses"}


def read_report(path: Path) -> dict[str, Any]:
    """The JSON object that a file holds, or an empty one if it holds anything else."""
    return _parse(_json_text(path))


def _json_text(path: Path) -> str:
    """Empty for a file that opens no JSON object, so that gigabytes of something else are never read."""
    with path.open("rb") as file, suppress(EncodingError):
        if b"{" in file.read(8):  # Two characters, in the widest encoding.
            file.seek(0)
            return decode_text(file.read())
    return ""


def _parse(text: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
