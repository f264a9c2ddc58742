"""Bounds on the work of compiling a constraint. They count work and not time, so load never fails a request.

llguidance has limits of its own, but none on the shapes below, which cost it minutes or gigabytes.
"""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

from fleetwing.errors import RequestError
from fleetwing.threads import WorkerPool

MAX_OPTIONAL_PARTS = 2000  # in one rule or regex, whose cost grows with their square

# Each is about the microseconds that it was measured to take, or more where memory is the danger.
COMPILE_FUEL = 2_000_000
_SUBSCHEMA = 20
_FORMAT = 250
_PROPERTY_PAIRS = 0.1
_PATTERN_PAIRS = 5
_UNICODE_CLASS = 300
_CASELESS_CLASS = 6000

_STACK_BYTES = 256 << 20  # Only what is touched takes memory.
_stack_size_lock = threading.Lock()

_REGEX_PARTS = re.compile(r"\\[pPwWsSdD]|\\.|\(\?[a-zA-Z]*|[?*[]|\{ *[0,]|[(|]\||\|\)", re.DOTALL)
_LARK_PARTS = re.compile(
    r"""^[ \t]*[?!]?(?P<defined>[\w-]++)(?=[^:\n"]{0,200}:)
    | "(?:\\.|[^"\\\n])*+"? | (?:\#|//).* | /(?P<regex>(?:\\.|[^/\\])++)/?(?P<flags>[a-z]*)
    | (?P<json>%json\s*) | (?P<name>[\w-]+) | (?P<optional>[?*[]|[{~]\ *[0,])""",
    re.VERBOSE | re.MULTILINE,
)

T = TypeVar("T")


class OutOfFuel(RequestError):
    """The error of a constraint that takes too much work to compile."""


class Fuel:
    """A budget of work, in about the microseconds that it takes."""

    def __init__(self, amount: float = COMPILE_FUEL) -> None:
        self._left = amount

    def burn(self, amount: float, cause: str = "parts") -> None:
        self._left -= amount
        if self._left < 0:
            raise OutOfFuel(f"it has too many {cause} to compile")


def charge_regex(regex: str, fuel: Fuel, *, ignores_case: bool = False) -> int:
    """Burns what a regex costs to compile, and returns the number of its optional parts."""
    optional = 0
    for part in _REGEX_PARTS.findall(regex):
        is_class = part == "[" or (part[0] == "\\" and part[1] in "pPwWsSdD")
        if part.startswith("(?"):
            ignores_case |= "i" in part
        elif is_class and ignores_case:
            fuel.burn(_CASELESS_CLASS, "classes that ignore case")
        elif is_class and part[-1] in "pPwW":
            fuel.burn(_UNICODE_CLASS, "Unicode classes")
        elif part[0] not in "\\[":
            optional += 1
    _check_optional(optional, "a regex")
    fuel.burn(optional**2 / 50, "optional parts")
    return optional


def charge_schema(schema: Any, fuel: Fuel) -> None:
    """Burns what a schema costs to compile. Every object in it counts as a schema, wherever it stands."""
    values = [schema]
    for value in values:
        if isinstance(value, list):
            values += value
        elif isinstance(value, dict):
            values += value.values()
            fuel.burn(_SUBSCHEMA + _FORMAT * isinstance(value.get("format"), str), "subschemas")
            properties, required, patterns = (
                found if isinstance(found := value.get(key), dict | list) else ()
                for key in ("properties", "required", "patternProperties")
            )
            fuel.burn(_PROPERTY_PAIRS * max(len(properties), len(required)) ** 2, "properties in one object")
            fuel.burn(_PATTERN_PAIRS * len(patterns) ** 2, "patternProperties")
            for pattern in (value.get("pattern"), *patterns):
                if isinstance(pattern, str):
                    charge_regex(pattern, fuel)
    fuel.burn(len(values), "values")


def charge_lark(lark: str, fuel: Fuel) -> None:
    """Burns what a Lark grammar costs. Terminals count with those in them written out, as they compile."""
    optional: dict[str, int] = defaultdict(int)
    terminals: dict[str, list[str]] = defaultdict(list)
    name, at = "", 0
    while found := _LARK_PARTS.search(lark, at):
        at = found.end()
        if found["defined"]:
            name = found["defined"]
        elif found["regex"]:
            optional[name] += charge_regex(found["regex"], fuel, ignores_case="i" in found["flags"])
        elif found["name"] and name.isupper():
            terminals[name].append(found["name"])
        elif found["optional"] or found[0] == '""':
            optional[name] += 1
        elif found["json"]:
            try:
                schema, at = json.JSONDecoder().raw_decode(lark, at)
            except ValueError:
                return  # llguidance says what is wrong.
            charge_schema(schema, fuel)
    path = [*terminals]
    opened = set()
    while path:
        name = path[-1]
        if name not in opened:
            opened.add(name)
            path += [inner for inner in terminals.get(name, ()) if inner not in opened]
        else:
            optional[name] += sum(optional[inner] for inner in terminals.pop(path.pop(), ()))
            _check_optional(optional[name], name)
    for name, count in optional.items():
        _check_optional(count, name)


def _check_optional(count: int, where: str) -> None:
    if count > MAX_OPTIONAL_PARTS:
        raise OutOfFuel(
            f"{where} has more than {MAX_OPTIONAL_PARTS} optional parts; use a count, as in x{{0,9}}"
        )


def on_deep_stack(work: Callable[[], T]) -> T:
    """Runs `work` on a large stack. llguidance recurses down its rules, and an overflow ends the process."""
    with _stack_size_lock:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            result = WorkerPool(1, "fleetwing-compile").submit(work)
        finally:
            threading.stack_size(usual)
    return result.result()
