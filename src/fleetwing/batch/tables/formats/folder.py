"""A folder as a table, with a row for each file under it: its path, and its text or its image."""

import logging
import os
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

from fleetwing.batch.files import FileError, explained, read_text, refuse_binary
from fleetwing.batch.tables.journal import is_journal
from fleetwing.batch.tables.table import Row, Spool, Table

log = logging.getLogger("fleetwing")

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".ppm")
TEXT_COLUMN, IMAGE_COLUMN = "text", "image"
_MOST_SHOWN = 8
_LEFT_BY_SYSTEMS = ("thumbs.db", "desktop.ini", "__macosx")


def read_folder(name: str, left_out: Collection[Path], on_read: Callable[[Path], None]) -> Table:
    """`left_out` has the resolved paths of the run's own files. `on_read` is told of each file and folder."""
    root = Path(name).resolve()
    paths = Spool(str(path) for path in _walk(root, on_read) if path not in left_out)
    if len(paths) and all(path.endswith((".parquet", "_SUCCESS")) for path in paths):
        raise FileError(f"{name} is a folder of Parquet files; run each one, or join them into one")
    kinds = {_is_image(Path(path)) for path in paths}
    columns = ["file", *[TEXT_COLUMN] * (False in kinds), *[IMAGE_COLUMN] * (True in kinds)]
    rows = Spool(_row(root, Path(path), columns, on_read) for path in paths)
    return Table(name=name, format="folder", columns=columns, rows=rows, length=len(rows), folder=root)


def read_texts(folder: Path) -> Iterator[tuple[str, str]]:
    """The name and the text of each file that has any. A warning names those that cannot be read as text."""
    root, has_text, others = folder.resolve(), False, []
    for path in _walk(root, lambda path: None):
        row = _row(root, path, [TEXT_COLUMN], lambda path: None)
        if (text := row.cells[0]) is None:
            others.append(row.label)
        elif text.strip():
            has_text = True
            yield row.label, text
    if others:
        more = f" and {len(others) - _MOST_SHOWN:,} more" * (len(others) > _MOST_SHOWN)
        log.warning(
            "These are left out, as they cannot be read as text: %s", ", ".join(others[:_MOST_SHOWN]) + more
        )
    if not has_text:
        raise FileError(f"{folder} has no file with text in it")


def _walk(folder: Path, on_read: Callable[[Path], None]) -> Iterator[Path]:
    on_read(folder)
    with explained(f"cannot read {folder}", "fix that, or move it out of the folder"):
        names = sorted(os.listdir(folder))  # noqa: PTH208 - names take less memory than paths
    journals = {name for name in names if name.endswith(".journal") and is_journal(folder / name)}
    for name in names:
        is_ours = name in journals or f"{name}.journal" in journals  # an earlier run's
        if not (name.startswith(".") or name.lower() in _LEFT_BY_SYSTEMS or is_ours):
            path = folder / name
            yield from _walk(path, on_read) if path.is_dir() and not path.is_symlink() else [path]


def _is_image(path: Path) -> bool:
    return path.suffix.lower() in IMAGE_SUFFIXES


def _row(root: Path, path: Path, columns: list[str], on_read: Callable[[Path], None]) -> Row:
    name = path.relative_to(root).as_posix()
    cells, error = {"file": name}, ""
    if not Path(os.path.realpath(path)).is_relative_to(root):
        error = "it is a link that leads out of the folder"
    elif not path.is_file():
        error = "it is not a regular file"
    elif _is_image(path):
        cells[IMAGE_COLUMN] = name
    else:
        on_read(path)
        try:
            cells[TEXT_COLUMN] = refuse_binary(read_text(path), str(path))
        except FileError as fault:
            error = str(fault).replace(str(path), name)
    return Row(name, [cells.get(column) for column in columns], error=error)
