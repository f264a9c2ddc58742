"""Checks the JSON objects of a body or a file against their schemas.

A `JsonObject` subclass is a schema. Other servers' keys are first translated into its own. A key that it
does not list is refused if it asks for something that we lack, or looks like a slip; any other may be the
user's own, and passes unread. The types at the end are the values that several formats have in common.
"""

import difflib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache, lru_cache
from typing import Annotated, Any, ClassVar, NamedTuple, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from fleetwing.errors import RequestError
from fleetwing.frontend.text.messages import url_scheme
from fleetwing.params import MAX_BIAS, MAX_BIASED_TOKENS, MAX_LOGPROBS, Retention, RetentionRange
from fleetwing.protocols.common.json_text import Json

# Judging a key takes a search, so one request may not ask for any number of them.
_MOST_UNLISTED_KEYS = 256
_MOST_RANGES = 4096

_Item = TypeVar("_Item")
# Only the first fault is reported, and Pydantic would keep a kilobyte for each of a million.
Items = Annotated[list[_Item], Field(fail_fast=True)]

# From a key's value and the whole body to the keys that it stands for, which are translated in turn.
# None leaves the key as it is, since a value of another shape may be the user's own. A ValueError refuses it.
Translation = Callable[[Any, Json], Json | None]


class Unsupported(NamedTuple):
    """A key that other servers act on and we do not. It is refused unless its value asks for nothing."""

    feature: str
    neutral: tuple[Any, ...] = ()  # besides null, "", [], {} and, unless true is listed, false
    instead: str | None = None  # our key for the same purpose
    asks_when_empty: bool = False  # `{}` turns it on, with its defaults

    def allows(self, value: Any) -> bool:
        if value is False:
            return not any(each is True for each in self.neutral)
        if value == {}:
            return not self.asks_when_empty
        return value is None or value in ("", []) or value in self.neutral

    @property
    def problem(self) -> str:
        advice = f"use {self.instead}" if self.instead else "remove it"
        return f"this release does not support {self.feature}; {advice}"


class FieldError(RequestError):
    """A fault in one field. `field` is its path, such as `messages[0].role`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}" if field else problem)
        self.field = field
        self.problem = problem


class _BadKeyError(ValueError):
    """A fault in one key, raised by the object that has it."""

    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = repr(key[:64])[1:-1]


def _describe(schema: Json, kind: type[Any]) -> None:
    """Keeps a class's docstring, which is for developers, out of its published schema."""
    schema.pop("description", None)
    if kind.description:
        schema["description"] = kind.description


class JsonObject(BaseModel):
    """The schema of one JSON object of a request. A null counts as a missing key."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True, json_schema_extra=_describe)
    description: ClassVar[str | None] = None  # for `/openapi.json`
    allows_own_keys: ClassVar[bool] = True
    translations: ClassVar[Mapping[str, Translation]] = {}  # of other servers' keys

    @classmethod
    @cache
    def listed_keys(cls) -> dict[str, None]:
        """Its keys as they are spelled in JSON, in order."""
        return dict.fromkeys(field.alias or name for name, field in cls.model_fields.items())

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            raise ValueError(f"should be an object in braces, not {excerpt(fields)}")
        assert isinstance(info.context, Validator)
        known = cls.listed_keys()
        kept: Json = {}
        sent_as: dict[str, str] = {}
        for sent, key, value in cls._translated(fields, fields):
            if key not in known:
                info.context.check_unlisted_key(cls, key, value)
            elif key not in kept:
                kept[key], sent_as[key] = value, sent
            elif kept[key] != value:
                raise _BadKeyError(sent, f"differs from {sent_as[key]}, which sets the same thing; keep one")
        return kept

    @classmethod
    def _translated(cls, fields: Json, whole: Json) -> Iterator[tuple[str, str, Any]]:
        """Each key as it was sent, our key for it, and the value."""
        for key, value in fields.items():
            if value is None or (key in cls.translations and value in ("", [], {})):
                continue
            try:
                ours = cls.translations[key](value, whole) if key in cls.translations else None
            except ValueError as error:
                raise _BadKeyError(key, str(error)) from None
            if ours is None:
                yield key, key, value
            else:
                yield from ((key, name, item) for _, name, item in cls._translated(ours, whole))


JsonObjectType = TypeVar("JsonObjectType", bound=JsonObject)


class Validator:
    """Checks the objects of one file or body, and remembers which keys it let pass unread."""

    def __init__(
        self, places: Mapping[type[JsonObject], str], unsupported: Mapping[str, Unsupported]
    ) -> None:
        """`places` names the levels between which users tend to misplace a setting."""
        self.ignored_keys: set[str] = set()
        self._unsupported = unsupported
        self._elsewhere = {key: place for schema, place in places.items() for key in schema.listed_keys()}
        self._advisors: dict[type[JsonObject], KeyAdvisor] = {}
        self._unlisted: set[str] = set()  # in the value being checked

    def validate(self, schema: type[JsonObjectType], value: Any, path: str = "") -> JsonObjectType:
        self._unlisted.clear()
        try:
            return schema.model_validate(value, context=self)
        except ValidationError as error:
            raise _first_fault(error, path) from None

    def check_unlisted_key(self, schema: type[JsonObject], key: str, value: Any) -> None:
        if row := self._unsupported.get(key):
            if not row.allows(value):
                raise _BadKeyError(key, row.problem)
            return
        self._unlisted.add(key)
        if len(self._unlisted) > _MOST_UNLISTED_KEYS:
            raise _BadKeyError(key, f"unknown key, and over the limit of {_MOST_UNLISTED_KEYS} of those")
        if schema not in self._advisors:
            self._advisors[schema] = KeyAdvisor([*schema.listed_keys(), *self._unsupported], self._elsewhere)
        advice = self._advisors[schema].advice(key)
        if advice is None and not schema.allows_own_keys:
            advice = f"unknown key; use {', '.join(schema.listed_keys())}"
        if advice is not None:
            raise _BadKeyError(key, advice)
        self.ignored_keys.add(key)


def one_of(
    kinds: Any, *, default: str | None = None, unsupported: Mapping[str, Unsupported] | None = None
) -> PlainValidator:
    """Checks an object against the schema, in the union `kinds`, that has its `type`.

    Pydantic's own tagged unions would put the type into a fault's path, where the body has no such key.
    """
    by_type = {name: kind for kind in get_args(kinds) for name in get_args(kind.__annotations__["type"])}

    def check(value: Any, info: ValidationInfo) -> JsonObject:
        if not isinstance(value, dict):
            raise ValueError(f"should be an object in braces, not {excerpt(value)}")
        name = value.get("type") or default
        if isinstance(name, str) and name in by_type:
            checked: JsonObject = by_type[name].model_validate(value | {"type": name}, context=info.context)
            return checked
        if isinstance(name, str) and (row := (unsupported or {}).get(name)):
            raise _BadKeyError("type", row.problem)
        raise _BadKeyError("type", f"should be one of {', '.join(by_type)}, not {excerpt(name)}")

    return PlainValidator(check, json_schema_input_type=kinds)


def agreed(fields: Mapping[str, _Item | None]) -> _Item | None:
    """The value of some fields that set one thing, or None if none is set."""
    given = [name for name, value in fields.items() if value is not None]
    for name in given[1:]:
        if fields[name] != fields[given[0]]:
            raise FieldError(name, f"differs from {given[0]}, which sets the same thing; keep one")
    return fields[given[0]] if given else None


def _first_fault(error: ValidationError, path: str) -> FieldError:
    fault = error.errors(include_url=False)[0]
    cause = fault.get("ctx", {}).get("error")
    for step in (*fault["loc"], cause.key) if isinstance(cause, _BadKeyError) else fault["loc"]:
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


# Names that other engines and formats use for one setting.
_SYNONYMS = (
    (
        "max_generate_length",
        "max_tokens",
        "max_completion_tokens",
        "max_new_tokens",
        "max_output_tokens",
        "max_generation_length",
        "max_gen_len",
        "max_length",
        "n_predict",
        "num_predict",
    ),
    ("temperature", "temp"),
    ("sampling_seed", "seed", "random_seed"),
    ("num_logprobs", "logprobs", "top_logprobs"),
    ("stop", "stop_words", "stop_strings", "stop_sequences"),
    ("lora_name", "lora", "adapter"),
    ("repetition_penalty", "repeat_penalty"),
    ("messages", "system", "system_prompt"),
    ("json_schema", "guided_json", "guided_decoding", "structured_outputs"),
    ("regex", "guided_regex"),
    ("choice", "guided_choice"),
    ("grammar", "guided_grammar"),
    ("beam_width", "num_beams", "use_beam_search"),
)
# Just above the score of `request_id` against `requests`, and below one slip in a six-letter key.
_SIMILARITY = 0.83


class KeyAdvisor:
    """Tells a key of the user's own, such as `reference`, from a mistyped or misplaced key of ours."""

    def __init__(self, here: Collection[str], elsewhere: Mapping[str, str]) -> None:
        """`here` has the keys of one level of a format, and `elsewhere` the place of each other key."""
        self._here = frozenset(here)
        self._elsewhere = {key: place for key, place in elsewhere.items() if key not in here}
        self._meanings = {_squash(key): key for key in (*self._elsewhere, *here)}
        for names in _SYNONYMS:
            ours = [name for name in names if name in here] or [name for name in names if name in elsewhere]
            for name in names if ours else ():
                self._meanings.setdefault(_squash(name), ours[0])
        # Every request of a file tends to carry the same few unknown keys.
        self.advice = lru_cache(maxsize=1024)(self._advise)

    def _advise(self, key: str) -> str | None:
        """What to do about a key that this level lacks, or None if it resembles nothing we know."""
        meant = self.meant(key)
        if meant is None:
            return None
        if meant in self._here:
            return f"unknown key; did you mean {meant!r}?"
        if meant == key:
            return f"has no effect here; move it to {self._elsewhere[meant]}"
        return f"unknown key; did you mean {meant!r}, in {self._elsewhere[meant]}?"

    def meant(self, key: str) -> str | None:
        """The known key that this one is, or may be a slip for."""
        squashed = _squash(key)
        if len(squashed) > 64:
            return None
        # Similarity alone misses two swapped letters in a short key.
        for spelling in (squashed, *_swaps(squashed)):
            if spelling in self._meanings:
                return self._meanings[spelling]
        close = difflib.get_close_matches(squashed, self._meanings, n=1, cutoff=_SIMILARITY)
        return self._meanings[close[0]] if close else None


def _squash(key: str) -> str:
    return re.sub(r"[\W_]", "", key.casefold())


def _swaps(word: str) -> list[str]:
    return [word[:i] + word[i + 1] + word[i] + word[i + 2 :] for i in range(len(word) - 1)]


def _whole(value: Any) -> Any:
    """JSON has one number type, and some writers spell every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _none_if_unlimited(value: Any) -> Any:
    """llama.cpp and Ollama write "no limit" as -1, and "until the context is full" as -2."""
    return None if value in (-1, -2) else value


def _bias_object(value: Any) -> Any:
    """llama.cpp also takes a list of pairs, and false for a token that may never come."""
    if isinstance(value, dict | list) and len(value) > MAX_BIASED_TOKENS:
        raise ValueError(f"should have at most {MAX_BIASED_TOKENS} token ids")
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        # A string there is text to tokenize, even one of digits, so it keeps its quotes and is refused.
        value = {repr(token): bias for token, bias in value}
    if not isinstance(value, dict):
        return value
    return {token: -MAX_BIAS if bias is False else bias for token, bias in value.items()}


def _keyed_by_ids(biases: dict[str, float]) -> dict[str, float]:
    for key in biases:
        if not (key.isascii() and key.isdigit() and len(key) <= 10):
            raise ValueError(f"keys should be token ids, not {excerpt(key)}")
    return biases


def _holds_its_data(url: str) -> str:
    if url_scheme(url) != "data":
        raise ValueError(f"should be a data URL (data:image/png;base64,...), not {excerpt(url)}")
    return url


DataUrl = Annotated[str, AfterValidator(_holds_its_data)]
Integer = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Temperature = Annotated[float, Field(ge=0)]
TopK = Annotated[int, Field(ge=-1), BeforeValidator(_whole)]
TopLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(_whole)]
TopP = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[Items[str], BeforeValidator(_listed)]
Biases = Annotated[dict[str, float], BeforeValidator(_bias_object), AfterValidator(_keyed_by_ids)]
Limit = Annotated[Count | None, BeforeValidator(_none_if_unlimited)]
PositiveLimit = Annotated[Positive | None, BeforeValidator(_none_if_unlimited)]


def by_token_id(biases: Biases | None) -> dict[int, float] | None:
    return {int(key): bias for key, bias in biases.items()} if biases else None


class RangeSection(JsonObject):
    """A `RetentionRange` as JSON."""

    allows_own_keys = False

    start: Count = 0
    end: Count | None = None
    priority: Count
    seconds: float | None = None


class RetentionSection(JsonObject):
    """A `Retention` as JSON."""

    allows_own_keys = False

    ranges: Items[RangeSection] = Field(default_factory=list, max_length=_MOST_RANGES)
    decode_priority: Count | None = None
    decode_seconds: float | None = None

    def build(self) -> Retention:
        ranges = [RetentionRange(**dict(each)) for each in self.ranges]
        return Retention(
            ranges=ranges, decode_priority=self.decode_priority, decode_seconds=self.decode_seconds
        )
