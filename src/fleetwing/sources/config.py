"""A model's small files, and typed access to its config, where every failure names the file and the key."""

import json
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NoReturn

from fleetwing.errors import FleetwingError, ModelError
from fleetwing.unicode import EncodingError, decode_text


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
        """As in `transformers`, a null switches a default off."""
        return ModelConfig({**defaults, **self._given}, self._prefix, self.outer, self.file)

    def text(self, defaults: Mapping[str, Any] | None = None) -> "ModelConfig":
        """The settings of the language model, which a vision model may keep in a section."""
        key = next((key for key in ("text_config", "llm_config") if key in self), None)
        return (self.section(key) if key else self).with_defaults(defaults or {})

    def count(self, key: str, default: int | None = None) -> int:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            self.refuse(key, "it must be a whole number above 0")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self._get(key, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a number above 0")
        return float(value)

    def index(self, key: str, default: int) -> int:
        value = self._get(key, default)
        if type(value) is not int or value < 0:
            self.refuse(key, "it must be a whole number, 0 or above")
        return value

    def amount(self, key: str) -> float:
        """A number for which 0 means the same as absent."""
        value = self._get(key, 0)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
            self.refuse(key, "it must be a number, 0 or above")
        return value

    def numbers(self, key: str, count: int, default: tuple[float, ...]) -> tuple[float, ...]:
        """A lone number stands for all of them."""
        value = self._get(key, default)
        items: tuple[Any, ...] = tuple(value) if isinstance(value, list | tuple) else (value,) * count
        if len(items) != count or not all(
            type(item) in (int, float) and math.isfinite(item) for item in items
        ):
            self.refuse(key, f"it must be a number, or a list of {count}")
        return items

    def flag(self, key: str, default: bool) -> bool:
        value = self._get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "it must be true or false")
        return value

    def choice(self, key: str, supported: Collection[str], default: str | None = None) -> str:
        value = self._get(key, default)
        if not isinstance(value, str) or value not in supported:
            self.refuse(key, f"supported: {', '.join(supported)}")
        return value

    def names(self, key: str) -> list[str]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            self.refuse(key, "it must be a list of strings")
        return value

    def indices(self, key: str, count: int) -> list[int]:
        value = self._get(key, [])
        if not isinstance(value, list) or not all(type(item) is int and 0 <= item < count for item in value):
            self.refuse(key, f"it must be a list of whole numbers from 0 to {count - 1}")
        return value

    def section(self, key: str) -> "ModelConfig":
        value = self._get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "it must be an object")
        return ModelConfig(value, f"{self._prefix}{key}.", self, self.file)

    def refuse(self, key: str, reason: str) -> NoReturn:
        value = json.dumps(self._values.get(key))[:80]
        raise ModelError(f"{self.file} has {self._prefix}{key} = {value}, which is not supported; {reason}")

    def _get(self, key: str, default: object) -> object:
        value = self._values.get(key, default)
        if value is None:
            raise ModelError(f"{self.file} has no {self._prefix}{key}")
        return value


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(decode_text(path.read_bytes()))
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}") from error
    except json.JSONDecodeError as error:
        raise ModelError(
            f"{path} is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        ) from error
    except (EncodingError, ValueError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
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
