"""What a caller can ask of one request. Every value is checked when its object is made."""

import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NoReturn

from fleetwing.errors import RequestError

MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_PRIORITY = 100


@dataclass(frozen=True)
class RetentionRange:
    """A priority for the prompt's tokens from `start` up to, not including, `end` (None: all the rest)."""

    start: int
    end: int | None
    priority: int
    seconds: float | None = None

    def __post_init__(self) -> None:
        _check_integer(self, "start", 0, required=True)
        _check_integer(self, "end", self.start + 1)
        _check_integer(self, "priority", 0, MAX_PRIORITY, required=True)
        _check_number(self, "seconds")


@dataclass(frozen=True, kw_only=True)
class Retention:
    """How long a request's blocks should outlive others in the cache: 0 to 100, where 35 is ordinary."""

    ranges: Sequence[RetentionRange] = ()
    decode_priority: int | None = None
    decode_seconds: float | None = None

    def __post_init__(self) -> None:
        if not _is_list_of(self.ranges, RetentionRange):
            _refuse("ranges", "a list of RetentionRange", self.ranges)
        ranges = tuple(sorted(self.ranges, key=lambda span: span.start))
        for earlier, later in pairwise(ranges):
            if earlier.end is None or earlier.end > later.start:
                raise RequestError(f"ranges must not overlap, but {earlier} and {later} do")
        object.__setattr__(self, "ranges", ranges)
        _check_integer(self, "decode_priority", 0, MAX_PRIORITY)
        _check_number(self, "decode_seconds")
        if self.decode_seconds is not None and self.decode_priority is None:
            raise RequestError("decode_seconds says how long decode_priority lasts, so set that too")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue one prompt. An unset temperature, top_k or top_p takes the model's own default."""

    max_tokens: int | None = None  # unset: until the context ends
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 or -1 is off
    top_p: float | None = None  # 1 is off
    seed: int | None = None  # unset: a fresh one for each request
    stop: str | Sequence[str] | None = None
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to list; 0 gives only the token's own
    prompt_logprobs: int | None = None
    retention: Retention | None = None
    cache_salt: str | None = None  # requests share cached prefixes only if their salts are equal

    def __post_init__(self) -> None:
        _check_integer(self, "max_tokens", 1)
        _check_number(self, "temperature", zero_allowed=True)
        _check_integer(self, "top_k", -1)
        _check_number(self, "top_p", most=1)
        _check_integer(self, "seed", -(2**63), 2**64 - 1)
        _check_integer(self, "logprobs", 0, MAX_LOGPROBS)
        _check_integer(self, "prompt_logprobs", 0, MAX_LOGPROBS)
        self._check_stop()
        if not isinstance(self.ignore_eos, bool):
            _refuse("ignore_eos", "True or False", self.ignore_eos)
        if not isinstance(self.retention, Retention | None):
            _refuse("retention", "a Retention", self.retention)
        check_cache_salt(self.cache_salt)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    def _check_stop(self) -> None:
        if not isinstance(self.stop, str | None):
            if not _is_list_of(self.stop, str):
                _refuse("stop", "a string or a list of strings", self.stop)
            object.__setattr__(self, "stop", tuple(self.stop))
        if len(self.stop_strings) > MAX_STOP_STRINGS:
            _refuse("stop", f"at most {MAX_STOP_STRINGS} strings", len(self.stop_strings))
        for text in self.stop_strings:
            if not 1 <= len(text) <= MAX_STOP_CHARS:
                _refuse("stop", f"made of strings of 1 to {MAX_STOP_CHARS} characters", text)
            check_unicode("stop", text)


def check_cache_salt(salt: object) -> None:
    if salt is None:
        return
    if not isinstance(salt, str) or not salt:
        _refuse("cache_salt", "a string that is not empty", salt)
    check_unicode("cache_salt", salt)


def check_unicode(name: str, text: str) -> None:
    """Refuses half of a surrogate pair, which a Python or JSON string can hold but UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{name} is not valid Unicode: character {error.start} is the lone surrogate "
            f"U+{ord(text[error.start]):04X}"
        ) from None


def _check_integer(
    owner: object, name: str, least: int, most: int | None = None, *, required: bool = False
) -> None:
    """Also turns a NumPy integer into a plain one."""
    value = getattr(owner, name)
    if value is None and not required:
        return
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or value < least or (most is not None and value > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most}"
        _refuse(name, f"an integer {bounds}", value)
    object.__setattr__(owner, name, int(value))


def _check_number(owner: object, name: str, *, zero_allowed: bool = False, most: float = math.inf) -> None:
    """Also turns any real number into a plain float."""
    value = getattr(owner, name)
    if value is None:
        return
    try:
        number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    except OverflowError:
        number = math.inf
    if not math.isfinite(number) or not 0 <= number <= most or (number == 0 and not zero_allowed):
        lower = "of at least 0" if zero_allowed else "above 0"
        upper = "" if most == math.inf else f" and at most {most}"
        _refuse(name, f"a finite number {lower}{upper}", value)
    object.__setattr__(owner, name, number)


def _is_list_of(value: Any, kind: type) -> bool:
    is_list = isinstance(value, Sequence) and not isinstance(value, str | bytes)
    return is_list and all(isinstance(item, kind) for item in value)


def _refuse(name: str, wanted: str, value: object) -> NoReturn:
    raise RequestError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
