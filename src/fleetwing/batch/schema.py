"""The parts that both request formats share, and the rules for keys that a schema does not list."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from fleetwing.batch import unsupported
from fleetwing.batch.keys import KeyGuide
from fleetwing.errors import RequestError
from fleetwing.params import MAX_LOGPROBS, Retention, RetentionRange


def _whole(value: Any) -> Any:
    """JSON has one number type, and some writers spell every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Temperature = Annotated[float, Field(ge=0)]
TopK = Annotated[int, Field(ge=-1), BeforeValidator(_whole)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(_whole)]
TopP = Annotated[float, Field(gt=0, le=1)]
Stops = Annotated[list[str], BeforeValidator(_listed)]


class _KeyFault(ValueError):
    """A fault whose message starts with the name of the key."""


class Section(BaseModel):
    """One JSON object of a request file. A null counts as a missing key."""

    model_config = ConfigDict(strict=True, frozen=True, defer_build=True)
    allows_own_keys: ClassVar[bool] = True

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            raise ValueError(f"should be an object in braces, not {_excerpt(fields)}")
        assert isinstance(info.context, Validator)
        known = cls.model_fields
        for key, value in fields.items():
            if key not in known:
                info.context.check_unlisted_key(cls, key, value)
        return {key: value for key, value in fields.items() if key in known and value is not None}


SectionType = TypeVar("SectionType", bound=Section)


class Validator:
    """Checks the objects of one file, and remembers which keys it let pass unread."""

    def __init__(self, places: Mapping[type[Section], str]) -> None:
        """`places` names the levels between which users tend to misplace a setting."""
        self.ignored_keys: set[str] = set()
        self._elsewhere = {key: place for section, place in places.items() for key in section.model_fields}
        self._guides: dict[type[Section], KeyGuide] = {}

    def validate(self, section: type[SectionType], value: Any, path: str = "") -> SectionType:
        try:
            return section.model_validate(value, context=self)
        except ValidationError as error:
            raise RequestError(_describe(error, path)) from None

    def check_unlisted_key(self, section: type[Section], key: str, value: Any) -> None:
        if key in unsupported.KEYS:
            try:
                return unsupported.refuse_unless_neutral(key, value, unsupported.KEYS[key])
            except RequestError as error:
                raise _KeyFault(str(error)) from None
        if section not in self._guides:
            self._guides[section] = KeyGuide([*section.model_fields, *unsupported.KEYS], self._elsewhere)
        advice = self._guides[section].advice(key)
        if advice is None and not section.allows_own_keys:
            advice = f"unknown key; use {', '.join(section.model_fields)}"
        if advice is not None:
            raise _KeyFault(f"{repr(key[:64])[1:-1]}: {advice}")
        self.ignored_keys.add(key)
        return None


def _describe(error: ValidationError, path: str) -> str:
    """The first fault, in one line."""
    fault = error.errors(include_url=False)[0]
    for step in fault["loc"]:
        path += f"[{step}]" if isinstance(step, int) else f".{step}"
    path = path.lstrip(".")
    cause = fault.get("ctx", {}).get("error")
    if isinstance(cause, _KeyFault):
        return f"{path}.{cause}".lstrip(".")
    if cause is not None:
        problem = str(cause)
    elif fault["type"] == "missing":
        problem = "missing or null; give it a value"
    elif fault["type"] in ("int_type", "float_type", "bool_type") and isinstance(fault["input"], str):
        problem = f"{fault['msg'].removeprefix('Input ')} without quotes, not {_excerpt(fault['input'])}"
    elif fault["type"] == "too_short":
        problem = "should not be empty"
    else:
        problem = f"{fault['msg'].removeprefix('Input ')}, not {_excerpt(fault['input'])}"
    return f"{path}: {problem}" if path else problem


def _excerpt(value: Any) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    if value is None or isinstance(value, bool):
        return {None: "null", True: "true", False: "false"}[value]
    text = repr(value)
    return text if len(text) <= 40 else text[:40] + "..."


class TextPart(Section):
    type: Literal["text"]
    text: str

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_other_media(cls, kind: Any) -> Any:
        if isinstance(kind, str) and kind in unsupported.CONTENT_TYPES:
            raise unsupported.refusal(kind, unsupported.CONTENT_TYPES[kind])
        return kind


def content_parts(content: Any) -> Any:
    """A message's content as a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Message(Section):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError(f"should be a string or a list of parts, not {_excerpt(content)}")
        return content_parts(content)

    def flattened(self) -> dict[str, str]:
        # "developer" is OpenAI's newer name for a role that chat templates know as "system".
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "".join(part.text for part in self.content)}


Messages = Annotated[list[Message], Field(min_length=1)]


class _RetentionRange(Section):
    allows_own_keys = False

    start: Count = 0
    end: Count | None = None
    priority: Count
    seconds: float | None = None


class RetentionSection(Section):
    allows_own_keys = False

    ranges: list[_RetentionRange] = Field(default_factory=list)
    decode_priority: Count | None = None
    decode_seconds: float | None = None

    def build(self) -> Retention:
        return Retention(
            ranges=[
                RetentionRange(each.start, each.end, each.priority, each.seconds) for each in self.ranges
            ],
            decode_priority=self.decode_priority,
            decode_seconds=self.decode_seconds,
        )
