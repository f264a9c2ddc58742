"""What a run prints: its CPU, and Markdown tables as docs/performance.md has them. `--json` keeps both."""

import argparse
import json
import platform
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median
from typing import Any

import fleetwing

FORMAT_VERSION = 2
_tables: list[list[list[str]]] = []
measured: dict[str, Any] = {}  # every round's figures, by what they are of


def cpu_name() -> str:
    """A virtual machine's name for it may hide the generation, which the family and model tell."""
    with suppress(OSError, KeyError):
        facts = dict(re.findall(r"^(.*?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
        return f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    return platform.processor() or platform.machine()


def fleetwing_version() -> str:
    """With the commit, if it is imported from a checkout."""
    with suppress(OSError, subprocess.CalledProcessError):
        folder = Path(fleetwing.__file__).parent
        for command in (["ls-files", "--error-unmatch", "__init__.py"], ["describe", "--always", "--dirty"]):
            said = subprocess.check_output(
                ["git", *command], cwd=folder, stderr=subprocess.DEVNULL, text=True
            )
        return f"{fleetwing.__version__} ({said.strip()})"
    return fleetwing.__version__


@contextmanager
def recording(arguments: argparse.Namespace) -> Iterator[None]:
    """Names the machine on standard error. At the end it writes `--json`, even if the run failed."""
    facts = {"cpu": cpu_name(), "fleetwing": fleetwing_version()}
    note(f"Fleetwing {facts['fleetwing']} on {facts['cpu']}")
    try:
        yield
    finally:
        if path := getattr(arguments, "json", None):
            record = {"arguments": vars(arguments), "tables": _tables, "measured": measured}
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"version": FORMAT_VERSION} | facts | record, indent=1, default=str))


def table_lines(header: Sequence[str], rows: Iterable[Sequence[object]] = ()) -> list[str]:
    """A title that ends in a colon makes its column flush right."""
    rule = "".join("|--:" if title.endswith(":") else "|---" for title in header) + "|"
    return [_line([title.removesuffix(":") for title in header]), rule, *map(_line, rows)]


def _line(cells: Sequence[object]) -> str:
    return "".join(f"| {cell} " if cell != "" else "| " for cell in cells) + "|"


class Table:
    """A Markdown table that prints each row as it comes. A title that ends in a colon is flush right."""

    def __init__(self, *header: str) -> None:
        self._rows = [[title.removesuffix(":") for title in header]]
        print("\n" * bool(_tables) + "\n".join(table_lines(header)), flush=True)
        _tables.append(self._rows)

    def add(self, *cells: object) -> None:
        assert len(cells) == len(self._rows[0]), cells
        self._rows.append([*map(str, cells)])
        print(_line(cells), flush=True)


def note(text: str) -> None:
    """Progress and details go to standard error, so that the output is all result."""
    print(text, file=sys.stderr, flush=True)


def figure(value: float) -> str:
    """To about three digits, as 1,397, 76.4 or 0.56."""
    return f"{value:,.{0 if value >= 99.95 else 1 if value >= 2 else 2}f}"


def spread(values: Sequence[float], form: str = ".2f") -> str:
    """The median and the range."""
    low, high = format(min(values), form), format(max(values), form)
    return f"**{median(values):{form}}** ({low}\N{EN DASH}{high})"
