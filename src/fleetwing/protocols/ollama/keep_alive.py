"""Ollama's `keep_alive`: how long a model may lie idle, as seconds or as one of Go's durations."""

import math
import re
from typing import Annotated, Any

from pydantic import BeforeValidator

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600, "": 1}
_TERM = re.compile(r"(\d{1,20}(?:\.\d{0,20})?)(ns|us|µs|ms|s|m|h|\Z)", re.ASCII)


def _as_seconds(given: Any) -> Any:
    """Any negative time is for ever."""
    if isinstance(given, str):
        terms = given.strip().removeprefix("-")
        if not terms or len(terms) > 64 or _TERM.sub("", terms):
            raise ValueError('should be a number of seconds, or a duration such as "5m" or "1h30m"')
        seconds = sum(float(amount) * _SECONDS[unit] for amount, unit in _TERM.findall(terms))
        given = -seconds if "-" in given else seconds
    return math.inf if type(given) in (int, float) and not 0 <= given < 1e12 else given


KeepAlive = Annotated[float, BeforeValidator(_as_seconds, json_schema_input_type=float | str)]
