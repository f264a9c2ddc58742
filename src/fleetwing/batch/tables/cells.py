"""A table's cells. They keep the values that their file gave them, and become text only where they must."""

import base64
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from datetime import datetime, timedelta
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

# In a number format: text in quotes or after a backslash, a colour or a condition, or one character.
_FORMAT_PIECE = re.compile(r'"([^"]*)"|\\(.)|\[[^\]]*\]|(.)')
_NO_BREAK_SPACES = re.compile("[\xa0\u202f]")
_LEADING_BLANK_LINES = re.compile(r"\A\s*\n")
_LINE_ENDS = re.compile("[\x85\u2028\u2029]")  # Some readers of JSON lines split at these.
_MISSING_TYPES = ("NAType", "NaTType")  # pandas'
_string = json.JSONEncoder(ensure_ascii=False).encode


class SheetCell(NamedTuple):
    """A workbook's number, date or error value, with the format that it is shown in."""

    value: Any
    number_format: str
    is_error: bool = False

    def plain(self) -> Any:
        """The value, or its text if the format is part of its meaning: 7 shown as 007 is a code."""
        shown = _display(self.number_format)
        if not (shown.digits and type(self.value) is int and self.value >= 0):
            return self.value
        digits = str(self.value).zfill(shown.digits)
        surplus = len(digits) - shown.digits
        return shown.pattern.format(digits[: surplus + 1], *digits[surplus + 1 :])

    def __str__(self) -> str:
        if type(self.value) in (int, float) and _display(self.number_format).is_percent:
            return f"{self.value * 100:.15g}%"
        return cell_text(self.plain())


class _Display(NamedTuple):
    """What a number format does that changes a number's meaning."""

    is_percent: bool
    digits: int  # of a code with leading zeros, such as 00000 or "ID-"000; otherwise 0
    pattern: str  # that code, for `str.format`


@lru_cache(maxsize=256)
def _display(number_format: str) -> _Display:
    symbols, pattern = "", ""
    for quoted, escaped, symbol in _FORMAT_PIECE.findall(number_format):
        if symbol == ";":  # The other sections are for negative numbers, zero and text.
            break
        symbols += symbol
        pattern += (
            "{}" if symbol == "0" else (quoted + escaped + symbol).replace("{", "{{").replace("}", "}}")
        )
    is_code = symbols.count("0") > 1 and set(symbols) <= set("0-() ")
    return _Display("%" in symbols, symbols.count("0") if is_code else 0, pattern)


def plain_value(cell: Any) -> Any:
    """A cell for a format that has types, but no number formats."""
    return cell.plain() if isinstance(cell, SheetCell) else cell


def is_missing(cell: Any) -> bool:
    if isinstance(cell, float | np.floating):
        return math.isnan(cell)
    return cell is None or type(cell).__name__ in _MISSING_TYPES


def is_blank(cell: Any) -> bool:
    return not cell.strip() if isinstance(cell, str) else cell is None


def equals_a_float(number: Decimal) -> bool:
    """Whether it would come back from a float with the same digits."""
    return Decimal(repr(float(number))) == number


def cell_text(cell: Any) -> str:
    """A cell for a format that has only text. Text stays exactly as it is."""
    if isinstance(cell, str):
        return str.__str__(cell)
    if is_missing(cell):
        return ""
    if isinstance(cell, SheetCell):
        return str(cell)
    if isinstance(cell, bool | np.bool_ | Mapping | list | tuple | np.ndarray):
        return json_text(cell)
    if isinstance(cell, bytes):
        return base64.b64encode(cell).decode()
    if isinstance(cell, datetime):
        return cell.isoformat(" ")
    if isinstance(cell, timedelta):  # in hours, as a spreadsheet shows it
        length = abs(cell)
        hours, _, rest = str(timedelta(seconds=length.seconds, microseconds=length.microseconds)).partition(
            ":"
        )
        return f"{'-' * (cell != length)}{24 * length.days + int(hours)}:{rest}"
    return str(cell).removesuffix(".0") if isinstance(cell, float | np.floating) else str(cell)


def prompt_text(cell: Any) -> str:
    """A cell as the model reads it: without the differences that nobody sees in a spreadsheet."""
    text = cell_text(cell).replace("\r\n", "\n").replace("\r", "\n").rstrip()
    if not text.isascii():
        text = _NO_BREAK_SPACES.sub(" ", unicodedata.normalize("NFC", text))
    text = _LEADING_BLANK_LINES.sub("", text)
    return text if "\n" in text else text.lstrip()  # Among several lines, the first one's indent has meaning.


def json_text(cell: Any) -> str:
    """A cell as JSON on one line. A decimal keeps its digits, and what JSON has no type for is a string."""
    cell = plain_value(cell)
    if isinstance(cell, str):
        return _LINE_ENDS.sub(lambda found: f"\\u{ord(found[0]):04x}", _string(cell))
    if is_missing(cell):
        return "null"
    if isinstance(cell, bool | np.bool_):
        return "true" if cell else "false"
    if isinstance(cell, Integral | Decimal) or (isinstance(cell, Real) and math.isfinite(cell)):
        return str(cell)
    if isinstance(cell, Mapping):
        pairs = (f"{json_text(cell_text(key))}: {json_text(value)}" for key, value in cell.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(cell, np.ndarray) and cell.ndim == 1 and cell.dtype.kind == "f" and np.isfinite(cell).all():
        return f"[{', '.join(map(str, cell))}]"
    if isinstance(cell, list | tuple | np.ndarray):
        return f"[{', '.join(map(json_text, cell))}]"
    return json_text(cell_text(cell))
