"""Keeps each answer on disk from the moment it is finished until the output file is written.

The first line is a header with the format's version and the setup that gave the answers. Every other line
is one record. Lines are only appended, so a kill can damage nothing but the last.
"""

import json
import os
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from fleetwing.batch.errors import FileError, explained
from fleetwing.batch.jobs import Record

JOURNAL_VERSION = 1
_FORMAT = "fleetwing-journal"
# A written line survives a kill at once. Surviving a power cut takes a sync, which is too slow for each.
_SYNC_SECONDS = 2.0

Setup = dict[str, Any]
"""The model and the engine settings that change answers."""


class Journal:
    def __init__(self, output: Path) -> None:
        self.path = output.with_name(output.name + ".journal")
        self.setup: Setup = {}  # that of the earlier run; empty if there was none
        self.records: dict[str, Record] = {}  # those of the earlier run
        self._synced_at = time.monotonic()

    def load(self) -> None:
        """Reads what an earlier run left, if it left anything."""
        with self._explained():
            if not self.path.exists():
                return
            with self.path.open("rb") as file:
                first_line = file.readline()
                # A header that was cut short can have no records after it.
                if not first_line.endswith(b"\n") and _header({}).startswith(first_line[:20]):
                    return
                self.setup = self._read_header(first_line)
                for entry in map(_parse, file):
                    if isinstance(entry.get("fingerprint"), str) and isinstance(entry.get("record"), dict):
                        self.records[entry["fingerprint"]] = entry["record"]

    def _read_header(self, line: bytes) -> Setup:
        header = _parse(line)
        if header.get("format") != _FORMAT:
            raise FileError(f"{self.path} is in the way of this run's journal; move it, or pass --restart")
        if header.get("version") != JOURNAL_VERSION or not isinstance(header.get("setup"), dict):
            raise FileError(
                f"{self.path} is a journal of version {header.get('version')}, and this release reads "
                f"version {JOURNAL_VERSION}; finish it with the release that wrote it, or pass --restart"
            )
        return dict(header["setup"])

    def check_setup(self, setup: Setup) -> None:
        """Refuses to go on where that would throw away the loaded records."""
        for name in {**setup, **self.setup} if self.records else ():
            before, now = self.setup.get(name), setup.get(name)
            if before != now:
                raise FileError(
                    f"cannot resume: {self.path} was written with {name}={before or 'unset'}, and this run "
                    f"has {now or 'unset'}; repeat the earlier settings, or pass --restart"
                )

    def begin(self, setup: Setup) -> None:
        """Continues the loaded journal, or starts a new one if that holds no records."""
        if self.records:
            self._write("ab", b"\n")  # Ends a torn line, which would otherwise swallow the next.
        else:
            self._write("wb", _header(setup))

    def add(self, records: Mapping[str, Record]) -> None:
        lines = (_line({"fingerprint": name, "record": record}) for name, record in records.items())
        self._write("ab", b"".join(lines))

    def remove(self) -> None:
        with self._explained():
            self.path.unlink(missing_ok=True)

    def _write(self, mode: str, lines: bytes) -> None:
        with self._explained(), self.path.open(mode) as file:
            file.write(lines)
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                file.flush()
                os.fsync(file.fileno())
                self._synced_at = time.monotonic()

    def _explained(self) -> AbstractContextManager[None]:
        return explained(f"cannot use {self.path}", "fix that, then pass --resume")


def _header(setup: Setup) -> bytes:
    return _line({"format": _FORMAT, "version": JOURNAL_VERSION, "setup": setup})


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _parse(line: bytes) -> dict[str, Any]:
    """A line's object, or an empty one if the line is damaged."""
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
