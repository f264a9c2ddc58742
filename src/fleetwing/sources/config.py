"""A model's small files, and typed access to its config, where every failure names the file and the key."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn, Self, TypeVar

from fleetwing.errors import FleetwingError, ModelError
from fleetwing.unicode import EncodingError, decode_text

T = TypeVar("T")


class ModelConfig:
    """A model's settings, or a section of them. A null is absent, and a key with no default is required."""

    def __init__(
        self,
        values: Mapping[str, Any],
        prefix: str = "",
        outer: "ModelConfig | None" = None,
        file: str = "config.json",
    ) -> None:
        self.outer = outer  # the config that this is a section of
        self._given = values
        self._values = {key: value for key, value in values.items() if value is not None}
        self._prefix = prefix
        self.file = file

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def as_dict(self) -> dict[str, Any]:
        return dict(self._values)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "ModelConfig":
        """A copy with defaults for absent keys. As in `transformers`, a null switches a default off."""
        return ModelConfig({**defaults, **self._given}, self._prefix, self.outer, self.file)

    def with_values(self, values: Mapping[str, Any]) -> "ModelConfig":
        """A copy in which these keys are replaced."""
        return ModelConfig({**self._given, **values}, self._prefix, self.outer, self.file)

    def text(self, defaults: Mapping[str, Any] | None = None) -> "ModelConfig":
        """The settings of the language model, which a vision model may keep in a section."""
        key = next((key for key in ("text_config", "llm_config") if key in self), None)
        return (self.section(key) if key else self).with_defaults(defaults or {})

    def count(self, key: str, default: int | None = None) -> int:
        return self._valid(key, default, "a whole number above 0", lambda n: type(n) is int and n > 0)

    def index(self, key: str, default: int) -> int:
        return self._valid(key, default, "a whole number, 0 or above", lambda n: type(n) is int and n >= 0)

    def number(self, key: str, default: float | None = None) -> float:
        return float(self._valid(key, default, "a number above 0", lambda n: _is_finite(n) and n > 0))

    def amount(self, key: str) -> float:
        """A number for which 0 means the same as absent."""
        return self._valid(key, 0, "a number, 0 or above", lambda n: _is_finite(n) and n >= 0)

    def numbers(self, key: str, count: int, default: tuple[float, ...] | None = None) -> tuple[float, ...]:
        """A list of `count` numbers, or a lone number that stands for all of them."""
        value = self._get(key, default)
        items: tuple[Any, ...] = tuple(value) if isinstance(value, list | tuple) else (value,) * count
        if len(items) != count or not all(map(_is_finite, items)):
            self.refuse(key, f"it must be a number, or a list of {count}")
        return items

    def flag(self, key: str, default: bool) -> bool:
        return self._valid(key, default, "true or false", lambda value: isinstance(value, bool))

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in supported:
            self.refuse(key, f"supported: {', '.join(supported)}")
        return value

    def names(self, key: str) -> list[str]:
        return self._list(key, "strings", lambda item: isinstance(item, str))

    def indices(self, key: str, count: int) -> list[int]:
        kind = f"whole numbers from 0 to {count - 1}"
        return self._list(key, kind, lambda item: type(item) is int and 0 <= item < count)

    def section(self, key: str) -> Self:
        values: dict[str, Any] = self._valid(key, {}, "an object", lambda value: isinstance(value, dict))
        return type(self)(values, f"{self._prefix}{key}.", self, self.file)

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = json.dumps(self._values.get(key))[:80]
        raise ModelError(f"{self.file} has {self._prefix}{key} = {value}, which is not supported; {reason}")

    def _valid(self, key: str, default: T | None, wanted: str, is_valid: Callable[[Any], bool]) -> T:
        value: T = self._get(key, default)
        if not is_valid(value):
            self.refuse(key, f"it must be {wanted}")
        return value

    def _list(self, key: str, kind: str, is_valid: Callable[[Any], bool]) -> list[Any]:
        return self._valid(
            key, [], f"a list of {kind}", lambda v: isinstance(v, list) and all(map(is_valid, v))
        )

    def _get(self, key: str, default: object) -> Any:
        value = self._values.get(key, default)
        if value is None:
            raise ModelError(f"{self.file} has no {self._prefix}{key}")
        return value


def _is_finite(value: Any) -> bool:
    return type(value) in (int, float) and -math.inf < value < math.inf


def read_json_value(path: Path) -> Any:
    try:
        return json.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise ModelError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from error
    except (EncodingError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise ModelError(f"{path} must hold a JSON object, not a {type(content).__name__}")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_template(path: Path, error_type: type[FleetwingError]) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise error_type(f"Cannot read the chat template {path}: {error.strerror}") from error
    except EncodingError as error:
        raise error_type(f"Cannot read the chat template {path}: {error}") from error
