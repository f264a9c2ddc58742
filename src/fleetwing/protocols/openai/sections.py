"""Checks JSON objects against a schema, with rules for the keys that it does not list."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from fleetwing.errors import RequestError
from fleetwing.protocols.openai.dialects import Fields, Translation
from fleetwing.protocols.openai.keys import KeyGuide
from fleetwing.protocols.openai.unsupported import Unsupported

# Judging a key takes a search, so one request may not ask for any number of them.
_MOST_UNLISTED_KEYS = 256

_Item = TypeVar("_Item")
# Only the first fault is reported, and Pydantic would keep a kilobyte for each of a million.
Items = Annotated[list[_Item], Field(fail_fast=True)]


class FieldError(RequestError):
    """A fault in one field. `field` is its path, such as `messages[0].role`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem


class _KeyFault(ValueError):
    """Raised by an object about one of its keys."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = repr(key[:64])[1:-1]


class Section(BaseModel):
    """One JSON object of a request. A null counts as a missing key."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)
    allows_own_keys: ClassVar[bool] = True
    translations: ClassVar[Mapping[str, Translation]] = {}  # of other servers' keys

    @classmethod
    @cache
    def listed_keys(cls) -> dict[str, None]:
        """As they are spelled in JSON, in order."""
        return dict.fromkeys(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            raise ValueError(f"should be an object in braces, not {excerpt(fields)}")
        assert isinstance(info.context, Validator)
        known = cls.listed_keys()
        kept: Fields = {}
        sent_as: dict[str, str] = {}
        for sent, key, value in cls._translated(fields, fields):
            if key not in known:
                info.context.check_unlisted_key(cls, key, value)
            elif key not in kept:
                kept[key], sent_as[key] = value, sent
            elif kept[key] != value:
                raise _KeyFault(sent, f"differs from {sent_as[key]}, which sets the same thing; keep one")
        return kept

    @classmethod
    def _translated(cls, fields: Fields, whole: Fields) -> Iterator[tuple[str, str, Any]]:
        """Each key as it was sent, our key for it, and the value."""
        for key, value in fields.items():
            if value is None or (key in cls.translations and value in ("", [], {})):
                continue
            try:
                ours = cls.translations[key](value, whole) if key in cls.translations else None
            except ValueError as error:
                raise _KeyFault(key, str(error)) from None
            if ours is None:
                yield key, key, value
            else:
                yield from ((key, name, item) for _, name, item in cls._translated(ours, whole))


SectionType = TypeVar("SectionType", bound=Section)


class Validator:
    """Checks the objects of one file or body, and remembers which keys it let pass unread."""

    def __init__(self, places: Mapping[type[Section], str], unsupported: Mapping[str, Unsupported]) -> None:
        """`places` names the levels between which users tend to misplace a setting."""
        self.ignored_keys: set[str] = set()
        self._unsupported = unsupported
        self._elsewhere = {key: place for section, place in places.items() for key in section.listed_keys()}
        self._guides: dict[type[Section], KeyGuide] = {}
        self._unlisted: set[str] = set()  # in the value being checked

    def validate(self, section: type[SectionType], value: Any, path: str = "") -> SectionType:
        self._unlisted.clear()
        try:
            return section.model_validate(value, context=self)
        except ValidationError as error:
            raise _first_fault(error, path) from None

    def check_unlisted_key(self, section: type[Section], key: str, value: Any) -> None:
        if row := self._unsupported.get(key):
            if not row.allows(value):
                raise _KeyFault(key, row.problem)
            return
        self._unlisted.add(key)
        if len(self._unlisted) > _MOST_UNLISTED_KEYS:
            raise _KeyFault(key, f"unknown key, and over the limit of {_MOST_UNLISTED_KEYS} of those")
        if section not in self._guides:
            self._guides[section] = KeyGuide([*section.listed_keys(), *self._unsupported], self._elsewhere)
        advice = self._guides[section].advice(key)
        if advice is None and not section.allows_own_keys:
            advice = f"unknown key; use {', '.join(section.listed_keys())}"
        if advice is not None:
            raise _KeyFault(key, advice)
        self.ignored_keys.add(key)


def _first_fault(error: ValidationError, path: str) -> FieldError:
    fault = error.errors(include_url=False)[0]
    cause = fault.get("ctx", {}).get("error")
    for step in (*fault["loc"], cause.key) if isinstance(cause, _KeyFault) else fault["loc"]:
        path += f"[{step}]" if isinstance(step, int) else f".{step[:64]}"
    if cause is not None:
        problem = str(cause)
    elif fault["type"] == "missing":
        problem = "missing or null; give it a value"
    elif fault["type"] in ("int_type", "float_type", "bool_type") and isinstance(fault["input"], str):
        problem = f"{fault['msg'].removeprefix('Input ')} without quotes, not {excerpt(fault['input'])}"
    elif fault["type"] == "too_short":
        problem = "should not be empty"
    elif fault["type"] == "too_long":
        problem = f"should have at most {fault['ctx']['max_length']} items"
    else:
        problem = f"{fault['msg'].removeprefix('Input ')}, not {excerpt(fault['input'])}"
    return FieldError(path.lstrip("."), problem)


def excerpt(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    text = repr(value)
    return text if len(text) <= 40 else text[:40] + "..."
