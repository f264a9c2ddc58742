"""Checks of single values in a request, which raise a `RequestError` that names the field.

Those that take an `owner` read the field from that frozen dataclass, and put its plain form back.
"""

import math
import re
import reprlib
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NoReturn

from fleetwing.errors import RequestError

# A JSON Schema with none of these at its top allows any value.
_BINDING_KEYWORD = re.compile(
    r"type|enum|const|format|pattern|required|items|contains|properties|propertyNames|not|if|\$(ref|\w+Ref)"
    r"|(all|any|one|multiple)Of|(exclusiveM|m)(in|ax)imum|(min|max)(Length|Contains)|\w+(Items|Properties)"
    r"|dependen(cies|tRequired|tSchemas)"
)
_SIZE = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?")
_REMARK = re.compile(r"title|description|default|examples|deprecated|definitions|(read|write)Only|(\$|x-).*")


def check_name(name: str, value: object) -> None:
    if value is None:
        return
    if not isinstance(value, str) or not value:
        refuse(name, "a string that is not empty", value)
    check_unicode(name, value)


def check_unicode(name: str, text: str) -> None:
    """Refuses half of a surrogate pair, which a Python or JSON string can hold but UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}"
        ) from None


def check_integer(
    owner: object, name: str, least: int, most: int | None = None, *, required: bool = False
) -> None:
    """Checks an integer's range, and turns a NumPy integer into a plain one."""
    value = getattr(owner, name)
    if value is None and not required:
        return
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        refuse(name, f"an integer {bounds}", value)
    object.__setattr__(owner, name, int(value))


def check_number(
    owner: object, name: str, *, least: float | None = None, most: float = math.inf, required: bool = False
) -> None:
    """Checks a number's range, and turns it into a plain float. Without `least`, it must be above 0."""
    value = getattr(owner, name)
    if value is None and not required:
        return
    number = as_float(value)
    if not math.isfinite(number) or number > most or (number <= 0 if least is None else number < least):
        lower = "above 0" if least is None else f"of at least {least}"
        upper = "" if most == math.inf else f" and at most {most}"
        refuse(name, f"a finite number {lower}{upper}", value)
    object.__setattr__(owner, name, number)


def check_is_schema(name: str, schema: Mapping[str, Any]) -> None:
    """Refuses an example or a wrapper. The standard ignores unknown keywords, so it would allow anything."""
    unknown = [key for key in schema if not _REMARK.fullmatch(key)]
    if unknown and not any(map(_BINDING_KEYWORD.fullmatch, schema)):
        advice = 'Write {"type": "object", "properties": {...}}'
        if "schema" in schema:
            advice = "Pass only the value of its 'schema'"
        raise RequestError(f"{name} constrains nothing: {reprlib.repr(unknown[0])} is no keyword. {advice}")


def as_float(value: object) -> float:
    try:
        return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        return math.inf


def parse_size(text: str) -> int | None:
    """The bytes in a size such as "2GiB" or "500MB". None if it is not one."""
    match = _SIZE.fullmatch(text.strip().lower())
    if match is None:
        return None
    number, prefix, binary = match.groups()
    if prefix is None:
        return int(number) if number.isdigit() else None
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1)
    return round(float(number) * unit)


def is_token_id(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def is_list_of(value: Any, kind: type) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_list and all(isinstance(item, kind) for item in value)


def refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise RequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
