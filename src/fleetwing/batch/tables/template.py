"""`RowTemplate`: a prompt that names columns in braces, and the messages that it makes of a row.

A cell is put in once, as text. Nothing reads it as a template again, and the chat template keeps it from
spelling a control token.
"""

import os
import re
from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path, PureWindowsPath
from typing import Any

from fleetwing.batch.tables.table import MOST_NAMES_SHOWN, name_key
from fleetwing.checks import check_unicode, refuse
from fleetwing.errors import RequestError

# Braces around JSON or a line break hold no name, so that a prompt can show data or code as it is.
_BRACES = re.compile(r"""\{\{|\}\}|\{(?![^{}]*:\s*")( *[^\s{}"'][^{}\n]*)\}""")

_Pieces = list[str | int]  # text, and places in `names`


class _Name(str):
    """A column's name among the pieces of a prompt."""


class RowTemplate:
    """A prompt and any system prompt. `names` are the columns that they read, in the order that they do."""

    def __init__(self, prompt: str, system: str | None = None, image: str | None = None) -> None:
        """`image` names a column of paths. Its image stands where the prompt names it, or else first."""
        for name, text in {"prompt": prompt, "system": system, "image": image}.items():
            if not isinstance(text, str if name == "prompt" else str | None):
                refuse(name, "a string", text)
            check_unicode(name, text or "")
        self.prompt, self.system, self.image = prompt, system, image
        self.names: list[str] = []
        self._system = self._numbered(_parse(system or ""))
        if self.image_place is not None:
            raise RequestError(f"system cannot show the image {image!r}; name it in the prompt")
        pieces = _parse(prompt)
        if image is not None and not any(map(self._is_image, pieces)):
            pieces.insert(0, _Name(image))
        self._prompt = self._numbered(pieces)

    @property
    def image_place(self) -> int | None:
        return self.names.index(self.image) if self.image in self.names else None

    def require_a_column(self, columns: Sequence[str] = ()) -> None:
        """The error lists the table's `columns`, if they are known."""
        if self.names:
            return
        listed = [f"{{{name.strip()[:60]}}}" for name in columns[:MOST_NAMES_SHOWN] if name.strip()]
        example = f": {', '.join(listed)}" if listed else ', as in "Summarize: {text}"'
        raise RequestError(
            "prompt names no column, so every row would get the same answer; write a column's name in "
            f"single braces{example}"
        )

    @property
    def shape(self) -> list[Any]:
        """All that decides the messages besides the values. The columns' names play no part."""
        return [self._system, self._prompt, self.image_place]

    def text(self, values: Sequence[str]) -> str:
        """The prompt alone, for one that has no image."""
        return _filled(self._prompt, values)

    def messages(self, values: Sequence[str]) -> list[dict[str, Any]]:
        """`values` has the text of each of `names`, or for the image its path."""
        system = [] if self.system is None else [{"role": "system", "content": _filled(self._system, values)}]
        if self.image_place is None:
            return [*system, {"role": "user", "content": self.text(values)}]
        parts: list[dict[str, str]] = []
        for is_image, pieces in groupby(self._prompt, lambda piece: piece == self.image_place):
            if is_image:
                parts.append({"type": "image", "image": values[self.image_place]})
            elif text := _filled(pieces, values):
                parts.append({"type": "text", "text": text})
        return [*system, {"role": "user", "content": parts}]

    def _is_image(self, piece: str) -> bool:
        return isinstance(piece, _Name) and self.image is not None and name_key(piece) == name_key(self.image)

    def _numbered(self, pieces: list[str]) -> _Pieces:
        pieces = [_Name(self.image) if self._is_image(piece) else piece for piece in pieces]
        named = (str(piece) for piece in pieces if isinstance(piece, _Name))
        self.names = list(dict.fromkeys([*self.names, *named]))
        return [self.names.index(piece) if isinstance(piece, _Name) else piece for piece in pieces]


def _parse(text: str) -> list[str]:
    pieces, start, doubled = [""], 0, 0
    for found in _BRACES.finditer(text):
        pieces[-1] += text[start : found.start()]
        start = found.end()
        if found[1]:
            pieces += [_Name(found[1].strip()), ""]
        elif found[0] == "{{" or doubled:  # Nested JSON also ends in two braces, and keeps them both.
            doubled += 1 if found[0] == "{{" else -1
            pieces[-1] += found[0][0]
        else:
            pieces[-1] += found[0]
    pieces[-1] += text[start:]
    return pieces


def _filled(pieces: Iterable[str | int], values: Sequence[str]) -> str:
    return "".join(values[piece] if isinstance(piece, int) else piece for piece in pieces)


def image_in(folder: Path, cell: str) -> Path:
    """The file that a cell names. It must be in the folder, wherever links and `..` lead."""
    root = folder.resolve()
    for spelling in (cell, PureWindowsPath(cell.strip()).as_posix()):
        try:
            path = Path(os.path.realpath(root / spelling))
        except ValueError:  # It holds what no path can.
            break
        if not path.is_relative_to(root):
            raise RequestError(f"the image {cell[:200]!r} is outside the table's folder")
        if os.path.isfile(path):  # noqa: PTH113 - it never raises
            return path
    raise RequestError(f"the image {cell[:200]!r} is no file in the table's folder")
