"""`LocalModel`, and the ways of reading other programs' folders that never fail."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from fleetwing.unicode import EncodingError, decode_text

Origin = Literal["huggingface", "ollama", "lmstudio", "llamacpp"]
OWNERS: dict[Origin, str] = {
    "huggingface": "Hugging Face",
    "ollama": "Ollama",
    "lmstudio": "LM Studio",
    "llamacpp": "llama.cpp",
}
PARTIAL = "partial download"
_MOST_TEXT_BYTES = 4 << 20


class HubEntry(NamedTuple):
    """Where a model lies in a cache that has the hub's layout."""

    repo: str
    commit: str
    quant: str | None
    is_main: bool


@dataclass(frozen=True)
class LocalModel:
    """A model on this machine. `open_source(name)` opens it with no network, unless it has a `problem`."""

    name: str
    path: Path  # its folder, or its first GGUF file
    origin: Origin
    store: Path  # the folder in which that program keeps its models
    files: tuple[Path, ...]  # all that it takes on disk. Other models may share some.
    aliases: tuple[str, ...] = ()  # other names, which may mean other models too
    problem: str | None = None  # why it cannot be opened, in a few words, if the layout alone shows that
    hub: HubEntry | None = None
    # Where a manifest says which file is what, and their names do not:
    parts: tuple[Path, ...] = ()
    tower: Path | None = None
    layers: tuple[tuple[str, Path], ...] = ()  # Ollama's, by kind

    @property
    def size(self) -> int:
        return disk_size(self.files)


def disk_size(files: Iterable[Path]) -> int:
    """Bytes in all. A file counts once, however many links lead to it."""
    sizes: dict[object, int] = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            sizes[(status.st_dev, status.st_ino) if status.st_ino else file] = status.st_size
    return sum(sizes.values())


def printable(text: object) -> str:
    """Text from a file or its name, with all that could steer a terminal spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in str(text))


def names_in(folder: Path) -> list[str]:
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (OSError, ValueError):
        return []


def files_under(folder: Path) -> list[str]:
    """Relative names, those of broken links included. No link to a folder is followed."""
    walked = ((Path(parent).relative_to(folder), names) for parent, _, names in os.walk(folder))
    return sorted((parent / name).as_posix() for parent, names in walked for name in names)


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - it never raises


def small_text(path: Path) -> str | None:
    with suppress(OSError, EncodingError):
        if is_file(path) and path.stat().st_size <= _MOST_TEXT_BYTES:
            return decode_text(path.read_bytes())
    return None


def small_json(path: Path) -> dict[str, Any]:
    """Empty unless the file holds a JSON object."""
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(small_text(path) or ""), dict):
            return value
    return {}
