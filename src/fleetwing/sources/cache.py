"""The weight cache: a folder of what was made from models' files, private and of limited size.

Any number of processes share it. An entry's mtime is its last use, or the atime of packed weights if that is
later. A shared lock marks it as in use. The user chooses the folder, so only names of the forms that we write
are counted, changed or deleted.

`weights` and `converted` hold what is large, named after a digest of its model. The rest are small records:
`digests` of large files, `owners` with the paths that a digest's model was opened at, `checks` of whether
we run a model, and `gpu-checks` with the verdicts of the GPU's self-check.
"""

import hashlib
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from fleetwing import system
from fleetwing.checks import parse_size
from fleetwing.errors import ConfigError

DEFAULT_SIZE = "20GiB"
_MOST_DIGESTS = 1000  # and as many checks
_ABANDONED_SECONDS = 3600

CacheSection = Literal["weights", "converted", "digests", "owners", "checks", "gpu-checks"]
_NAMES: dict[CacheSection, re.Pattern[str]] = {
    "weights": re.compile(r"[0-9a-f]{16,32}-[\w-]+\.(packed|[0-9a-f]{16}\.partial)"),
    "converted": re.compile(r"[0-9a-f]{16,32}(\.partial)?"),
    "digests": re.compile(r"[0-9a-f]{32}"),
    "owners": re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}"),
    "checks": re.compile(r"[0-9a-f]{32}"),
    "gpu-checks": re.compile(r"[0-9a-f]{32}"),
}


class Entry(NamedTuple):
    """A file or folder of the cache. Entries sort by their last use."""

    used: float
    size: int
    path: Path
    files: list[Path]

    @property
    def key(self) -> str:
        """The digest that it is named after."""
        return self.path.name.partition("-")[0]

    def is_in_use(self) -> bool:
        """Whether a process has locked it. A partial one has no lock, and counts until it is an hour old."""
        if self.path.suffix == ".partial":
            return self.used >= time.time() - _ABANDONED_SECONDS
        return any(map(system.is_in_use, self.files))


def size_cap() -> int:
    text = os.environ.get("FLEETWING_CACHE_SIZE") or DEFAULT_SIZE
    if (size := parse_size(text)) is None:
        raise ConfigError(f"FLEETWING_CACHE_SIZE must be a size such as {DEFAULT_SIZE}, not {text!r}")
    return size


def open_section(section: CacheSection) -> Path:
    """Makes a folder of the cache if it is missing, and returns it. Raises OSError."""
    root = system.cache_folder()
    root.mkdir(0o700, parents=True, exist_ok=True)
    (root / section).mkdir(0o700, exist_ok=True)
    return root / section


def make_private() -> None:
    """Closes to other users all that is in the cache, whichever release wrote it."""
    for section in ("weights", "converted"):
        with suppress(OSError):
            system.make_private(system.cache_folder() / section, _NAMES[section])
        for entry in _entries(section):
            for path in {entry.path, *entry.files}:
                system.make_private(path)


def mark_used(path: Path, mtime_ns: int | None = None) -> None:
    with suppress(OSError):
        now = time.time_ns()  # The file system's own clock is too coarse to order two quick starts.
        os.utime(path, ns=(now, mtime_ns or now))


def make_room(size: int = 0) -> None:
    """Deletes what was used longest ago, until `size` more bytes fit the cap. What is in use stays."""
    entries = model_entries()
    excess = sum(entry.size for entry in entries) + size - size_cap()
    for entry in entries:
        if (excess > 0 or entry.path.suffix == ".partial") and remove(entry):
            excess -= entry.size


def model_entries() -> list[Entry]:
    """All that is large, from the one used longest ago."""
    return sorted([*_entries("weights"), *_entries("converted")])


def remove(entry: Entry) -> bool:
    """Deletes it unless it is in use, and returns whether it is gone."""
    return not entry.is_in_use() and _delete(entry.path)


def keep_record(section: CacheSection, name: str, content: bytes) -> None:
    """A failure, or a torn write, only costs the time to work it out again."""
    with suppress(OSError), open(open_section(section) / name, "wb", opener=system.open_private) as file:
        file.write(content)
    for entry in sorted(_entries(section))[:-_MOST_DIGESTS]:
        _delete(entry.path)


def read_record(section: CacheSection, name: str) -> bytes:
    """What `keep_record` wrote, which may be torn. Empty if there is none. Reading counts as a use."""
    with suppress(OSError):
        content = (path := system.cache_folder() / section / name).read_bytes()
        mark_used(path)
        return content
    return b""


def forget_records() -> None:
    for entry in (*_entries("digests"), *_entries("checks")):
        _delete(entry.path)


def note_owner(entry: Path, model: Path) -> None:
    """Records where an entry's model lies, so that `list` and `rm` need not hash models to find its owner."""
    path = os.fsencode(model.absolute())
    name = f"{entry.name[:32]}-{hashlib.sha256(path).hexdigest()[:16]}"
    with suppress(OSError):
        if not (system.cache_folder() / "owners" / name).exists():
            forget_owners()
            keep_record("owners", name, path)


def owners() -> dict[str, list[Path]]:
    """By an entry's key, the paths that its model was opened at."""
    found: dict[str, list[Path]] = {}
    for note in _entries("owners"):
        with suppress(OSError):
            if (path := note.path.read_bytes()) and b"\0" not in path:
                found.setdefault(note.key, []).append(Path(os.fsdecode(path)))
    return found


def forget_owners() -> None:
    """Deletes the notes whose entries are gone."""
    notes, keys = _entries("owners"), {entry.key for entry in model_entries()}
    for note in notes:
        if note.key not in keys:
            _delete(note.path)


def _entries(section: CacheSection) -> list[Entry]:
    entries = []
    with suppress(OSError):
        for path in (system.cache_folder() / section).iterdir():
            with suppress(OSError):  # Another process may be deleting it.
                if _NAMES[section].fullmatch(path.name) and not path.is_symlink():
                    files = list(path.iterdir()) if path.is_dir() else [path]
                    size = sum(file.stat().st_size for file in files)
                    status = path.stat()
                    used = max(status.st_mtime, status.st_atime if path.suffix == ".packed" else 0)
                    entries.append(Entry(used, size, path, files))
    return entries


def _delete(path: Path) -> bool:
    """Returns whether it is gone. A process that has just opened the file reads on undisturbed."""
    with suppress(OSError):
        if path.is_dir():
            # It goes under another name, so that half of it is never taken for an entry.
            shutil.rmtree(path.rename(path.with_name(f"{os.urandom(8).hex()}.partial")))
        else:
            path.unlink()
    return not os.path.lexists(path)
