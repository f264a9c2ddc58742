"""What `bench` and `eval` show and write: tables for people, and the same figures as JSON."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, TextIO

import typer

from fleetwing.batch.files import OutputFile

JsonPath = Annotated[
    str | None, typer.Option("--json", metavar="OUT", help="Also write the figures as JSON.")
]


def json_destination(
    name: str, format: str, version: int, *, overwrite: bool, sources: Sequence[Path] = ()
) -> OutputFile:
    """Where `write_json` may write a report of this format."""
    from fleetwing.batch.formats import read_report

    def is_same_kind(path: Path) -> bool:
        report = read_report(path)
        return report.get("format") == format and report.get("version") in range(1, version + 1)

    output = OutputFile(name, sources)
    for source in sources:
        output.refuse_if_same(source, "input")
    if not overwrite:
        output.refuse_unless(is_same_kind, f"a {format} report")
    return output


def write_json(output: OutputFile, format: str, version: int, figures: dict[str, Any]) -> None:
    from fleetwing import __version__

    document = {"format": format, "version": version, "fleetwing": __version__, **figures}
    output.write([json.dumps(document, indent=2), "\n"])


def print_table(rows: Sequence[Sequence[str]], out: TextIO) -> None:
    """Names on the left and figures on the right, never wrapped, so that it pastes as it looks."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    print(file=out)
    for name, *cells in rows:
        print("  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip(), file=out)
