"""The kinds of value in an `EngineConfig`: how each is checked, reads as a flag, and travels as JSON."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from fleetwing.checks import parse_size
from fleetwing.system import expand_home


@dataclass(frozen=True)
class Kind:
    """A kind of value, such as a count, a size or a path."""

    wanted: str  # completes "<keyword> must be ..."
    convert: Callable[[Any], Any]  # gives the value in its plain form, or None if it is not of this kind
    flag_type: type = str  # what a command line should parse before handing the value over
    metavar: str = "TEXT"
    to_wire: Callable[[Any], Any] = lambda value: value  # gives a form that `convert` takes back


def count(least: int, most: float = math.inf) -> Kind:
    bounds = f"of at least {least}" + (f" and at most {most}" if most < math.inf else "")
    return Kind(f"an integer {bounds}", lambda value: _integer(value, least, most), int, "N")


def count_held_to(most: int) -> Kind:
    """A count that is lowered to `most` and not refused. It suits one that changes no answer."""
    plain = count(1)
    return replace(plain, convert=lambda value: (number := plain.convert(value)) and min(number, most))


def choice(*names: str) -> Kind:
    def convert(value: object) -> str | None:
        return value if isinstance(value, str) and value in names else None

    return Kind("one of " + ", ".join(map(repr, names)), convert, str, "|".join(names))


def size(least: int) -> Kind:
    def convert(value: object) -> int | None:
        return _integer(parse_size(value) if isinstance(value, str) else value, least)

    bytes_wanted = "a positive number of bytes" if least else "a number of bytes"
    return Kind(f"{bytes_wanted} or a size such as '2GiB' or '500MB'", convert, str, "SIZE")


def _integer(value: object, least: int, most: float = math.inf) -> int | None:
    if isinstance(value, Integral) and not isinstance(value, bool) and least <= int(value) <= most:
        return int(value)
    return None


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None


def _text_or_file(value: object) -> str | Path | None:
    return Path(value) if isinstance(value, os.PathLike) else _text(value)


def _path(value: object) -> Path | None:
    path = _text_or_file(value)
    return None if path is None else expand_home(path)


def _absolute(value: str | Path) -> str:
    """A string that names no file is left alone: it is a hub id, or a template's text or name."""
    is_path = isinstance(value, Path) or os.path.exists(value)  # noqa: PTH110 - it never raises
    return str(expand_home(value).absolute() if is_path else value)


def _absolute_model(value: str | Path) -> str:
    """A folder may have a quant after it."""
    folder, _, quant = str(value).rpartition(":")
    return f"{_absolute(folder)}:{quant}" if os.path.isdir(folder) else _absolute(value)  # noqa: PTH112


def _all_absolute(paths: Mapping[str, Path]) -> dict[str, str]:
    return {name: _absolute(path) for name, path in paths.items()}


def _named_paths(value: Any) -> dict[str, Path] | None:
    """A dict, or the "NAME=PATH" strings of a flag that was given several times."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        pairs = [item.partition("=")[::2] for item in value]
    else:
        return None
    paths = {name: path for name, given in pairs if _text(name) and (path := _path(given))}
    return paths if len(paths) == len(pairs) else None


def _tag_pair(value: object) -> tuple[str, str] | None:
    tags = value.split(",") if isinstance(value, str) else value
    if not isinstance(tags, list | tuple) or len(tags) != 2 or not all(map(_text, tags)):
        return None
    opening, closing = (tag.strip() for tag in tags)
    return (opening, closing) if opening and closing and opening != closing else None


def _seconds(value: object) -> float | None:
    if isinstance(value, Real) and not isinstance(value, bool) and 0 < float(value) < math.inf:
        return float(value)
    return None


def _windows(value: object) -> list[int | None] | None:
    if isinstance(value, str):
        value = [int(part) if part.strip().isdecimal() else part for part in value.split(",")]
    entries = value if isinstance(value, Sequence) else [value]
    windows = [0 if entry is None else _integer(entry, 0) for entry in entries]
    if not windows or None in windows:
        return None
    return [window or None for window in windows]


SWITCH = Kind("True or False", lambda value: value if isinstance(value, bool) else None, bool, "")
TEXT = Kind("a string that is not empty", _text)
TEXT_OR_FILE = Kind("a string or a path", _text_or_file, str, "TEXT|FILE", _absolute)
MODEL = Kind("a hub id, a folder or a GGUF file", _text_or_file, str, "ID|PATH", _absolute_model)
FOLDER = Kind("the path of a folder", _path, Path, "DIR", _absolute)
FILE = Kind("the path of a file", _path, Path, "FILE", _absolute)
NAMED_PATHS = Kind(
    "a dict of distinct names to paths, or NAME=PATH", _named_paths, list[str], "NAME=PATH", _all_absolute
)
TAG_PAIR = Kind("an opening and a different closing tag", _tag_pair, str, "OPEN,CLOSE")
SECONDS = Kind("a number of seconds above 0", _seconds, float, "SECONDS")
WINDOWS = Kind("a number of tokens, or a list of them with 0 for no window", _windows, str, "N[,N...]")
