"""The flags that only a table takes, and the texts, schema and choices that they give."""

import csv
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fleetwing.batch.files import FileError, read_plain_text, read_text
from fleetwing.batch.tables.template import RowTemplate
from fleetwing.errors import RequestError
from fleetwing.params import SamplingParams
from fleetwing.protocols.common.json_text import JsonError, parse_json


@dataclass(frozen=True, kw_only=True)
class TableFlags:
    """The flags that only a table takes, besides those of sampling."""

    prompt: str | None = None
    prompt_file: str | None = None
    system: str | None = None
    system_file: str | None = None
    schema: str | None = None
    choices: str | None = None
    image: str | None = None
    sheet: str | None = None
    limit: int | None = None
    thinking: bool | None = None
    dimensions: int | None = None
    truncate: bool = False

    @property
    def files(self) -> list[Path]:
        schema = self.schema if self.schema and not _is_json(self.schema) else None
        return [Path(name) for name in (self.prompt_file, self.system_file, schema) if name is not None]


def read_template(flags: TableFlags) -> RowTemplate:
    prompt = _text_or_file("prompt", flags.prompt, flags.prompt_file)
    return RowTemplate(prompt or "", _text_or_file("system", flags.system, flags.system_file), flags.image)


def _text_or_file(flag: str, text: str | None, file: str | None) -> str | None:
    if file is None:
        if text and len(text.split()) == 1 and os.path.isfile(text.removeprefix("@")):  # noqa: PTH113 - it never raises
            raise FileError(f"--{flag} takes the text itself; to read it from {text}, use --{flag}-file")
        return text
    if text is not None:
        raise FileError(f"--{flag} and --{flag}-file give the same text; pass only one")
    return read_plain_text(Path(file)).strip()


def _is_json(schema: str) -> bool:
    return schema.lstrip().startswith("{")


def read_schema(flags: TableFlags) -> dict[str, Any] | None:
    if (given := flags.schema) is None:
        return None
    if not given.strip():
        raise FileError("--schema is empty; give it a file, or JSON")
    if flags.choices is not None:
        raise FileError("--schema and --choices each describe the whole answer; pass only one")
    name, text = ("--schema", given) if _is_json(given) else (given, read_text(Path(given)))
    try:
        schema = parse_json(text)
    except JsonError as error:
        raise FileError(f"{name}: {error}") from None
    if not isinstance(schema, dict):
        raise FileError(f"{name} is no JSON Schema, which is an object; for a list of labels, use --choices")
    try:
        SamplingParams(json_schema=json.dumps(schema))
    except RequestError as error:
        raise FileError(f"{name}: {str(error).replace('json_schema', 'the schema')}") from None
    return schema


def read_choices(flags: TableFlags) -> list[str] | None:
    if flags.choices is None:
        return None
    lines = csv.reader(flags.choices.splitlines(), skipinitialspace=True)
    choices = list(dict.fromkeys(filter(None, (cell.strip() for line in lines for cell in line))))
    if len(choices) < 2:
        raise FileError(f"--choices needs two or more, with commas between them, not {flags.choices[:60]!r}")
    return choices
