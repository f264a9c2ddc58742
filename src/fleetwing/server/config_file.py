"""The TOML file of `serve --config`: the settings of the server, of all its engines, and of each model."""

import difflib
import os
import reprlib
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from fleetwing import config_kinds as kinds
from fleetwing.config import OPTIONS
from fleetwing.config_kinds import Kind, count
from fleetwing.errors import ConfigError
from fleetwing.server.settings import ServerSettings
from fleetwing.sources import split_quant
from fleetwing.system import expand_home
from fleetwing.unicode import EncodingError, decode_text

VERSION = 1
SERVER_OPTIONS = ("memory", "threads")  # engine options that the whole process has one of


def _texts(value: Any) -> list[str] | None:
    items = value if isinstance(value, list) else [value]
    return items if all(isinstance(item, str) and item for item in items) else None


_TEXTS = Kind("a string or a list of strings", _texts)
_SERVER_KEYS = {  # named as the flags are
    "host": kinds.TEXT,
    "port": count(0, 65535),
    "api_key": _TEXTS,
    "allow_host": _TEXTS,
    "allow_origin": _TEXTS,
    "max_queue": count(0),
    "max_body_mib": count(1),
    "drain_seconds": count(0),
    "idle_seconds": replace(
        kinds.SECONDS,
        wanted="a number of seconds above 0, or inf",
        convert=lambda value: value if value == float("inf") else kinds.SECONDS.convert(value),
    ),
    "all_models": kinds.SWITCH,
    "pace": kinds.SWITCH,
    "management": kinds.SWITCH,
    "adapter_dir": kinds.FOLDER,
    **{name: OPTIONS[name].kind for name in SERVER_OPTIONS},
}
_ENGINE_KEYS = {name: option.kind for name, option in OPTIONS.items() if name not in SERVER_OPTIONS}
_MODEL_KEYS = {"model": kinds.MODEL, "aliases": _TEXTS, "keep_loaded": kinds.SWITCH}
_HOMES = {
    "[server]": _SERVER_KEYS,
    "[engine] or a model's table": _ENGINE_KEYS,
    "a model's table": _MODEL_KEYS,
}
_SYNTAX_ADVICE = {  # by what the text has in it
    "\\": "Put a path with backslashes in 'single quotes'",
    "\N{NO-BREAK SPACE}": "Replace its no-break spaces with plain ones",
    "\N{LEFT DOUBLE QUOTATION MARK}": "Replace its curly quotes with straight ones",
    "```": "Remove the lines of backticks around it",
}


@dataclass(frozen=True)
class ModelTable:
    """One table under `models`."""

    location: str
    aliases: list[str] = field(default_factory=list)
    keep_loaded: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    where: str = ""  # the file and the table, for messages


@dataclass(frozen=True)
class ConfigFile:
    """A file's checked values. Its paths hold whatever the working directory is."""

    server: dict[str, Any] = field(default_factory=dict)
    engine: dict[str, Any] = field(default_factory=dict)
    models: dict[str, ModelTable] = field(default_factory=dict)
    where: str = ""  # the file and its table of shared engine options, for messages


def read_config_file(path: Path) -> ConfigFile:
    text = ""
    try:
        tables = tomllib.loads(text := decode_text(expand_home(path).read_bytes()))
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}") from None
    except (EncodingError, tomllib.TOMLDecodeError) as error:
        advice = "".join(f". {each}" for sign, each in _SYNTAX_ADVICE.items() if sign in text)
        raise ConfigError(f"{path} is not valid TOML: {error}{advice}") from None
    except RecursionError:
        raise ConfigError(f"{path} is not valid TOML: it is nested too deeply") from None
    if not tables:
        raise ConfigError(f"{path} has no settings in it")

    version = tables.pop("version", VERSION)
    if type(version) is not int:
        raise ConfigError(f"{path}: 'version' must be a number with no quotes, not {reprlib.repr(version)}")
    if version != VERSION:
        raise ConfigError(f"{path} has version {version}, and this release reads {VERSION}")
    for key in tables.keys() - {"server", "engine", "models"}:
        if key == "model":
            raise ConfigError(f"{path}: each model needs a table of its own, headed [models.NAME]")
        _refuse_key(f"{path}, at the top", key, ["version", "server", "engine", "models"])
    folder = expand_home(path).absolute().parent
    server = _read_table(f"{path}, [server]", tables.get("server", {}), _SERVER_KEYS, folder)
    try:
        ServerSettings.from_flags(server | {"management": True})  # A flag may turn that on.
    except ConfigError as error:
        raise ConfigError(f"{path}, [server]: {error}") from None
    engine = _read_table(f"{path}, [engine]", tables.get("engine", {}), _ENGINE_KEYS, folder)
    if not isinstance(named := tables.get("models", {}), dict):
        raise ConfigError(f"{path}: each model needs a table of its own, headed [models.NAME]")
    models = {}
    for name, table in named.items():
        where = f'{path}, [models."{name}"]'
        if not name:
            raise ConfigError(f"{where}: a model needs a name")
        values = _read_table(where, table, _MODEL_KEYS | _ENGINE_KEYS, folder)
        location = values.pop("model", None) or _beside(folder, name)
        aliases, keep_loaded = values.pop("aliases", []), values.pop("keep_loaded", False)
        models[name] = ModelTable(os.fspath(location), aliases, keep_loaded, values, where)
    return ConfigFile(server, engine, models, f"{path}, [engine]")


def _read_table(where: str, table: object, keys: Mapping[str, Kind], folder: Path) -> dict[str, Any]:
    if isinstance(table, list):  # It is not shown, as it may hold an API key.
        raise ConfigError(f"{where} must be one table, whose heading has single brackets")
    if not isinstance(table, dict):
        raise ConfigError(f"{where} must be a table, not {reprlib.repr(table)}")
    values = {}
    for key, given in table.items():
        if key not in keys:
            if isinstance(given, dict) and "model" in keys and not difflib.get_close_matches(key, keys):
                raise ConfigError(f"{where}: unknown table {key!r}. Put a name that has a dot in quotes")
            _refuse_key(where, key, list(keys))
        kind = keys[key]
        if (value := kind.convert(given)) is None:
            wanted = "true or false" if kind is kinds.SWITCH else kind.wanted
            shown = "" if key == "api_key" else f", not {reprlib.repr(given)}"
            raise ConfigError(f"{where}: {key!r} must be {wanted}{shown}")
        values[key] = _RELOCATIONS[kind](folder, value) if kind in _RELOCATIONS else value
    return values


def _refuse_key(where: str, key: str, known: list[str]) -> NoReturn:
    if home := next((home for home, keys in _HOMES.items() if key in keys), None):
        raise ConfigError(f"{where}: {key!r} belongs in {home}")
    near = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.7)
    hint = f"Did you mean {near[0]!r}?" if near else "docs/server.md lists the keys"
    raise ConfigError(f"{where}: unknown key {key!r}. {hint}")


def _beside(folder: Path, value: str) -> str:
    """A value that may be a path, or else a name or a text. It is a path if it looks like one, or exists."""
    place, _ = split_quant(os.fspath(folder / value))
    is_path = value.startswith(("./", "../", ".\\", "..\\")) or os.path.exists(place)  # noqa: PTH110
    return os.fspath(folder / value) if is_path else value


_RELOCATIONS: dict[Kind, Callable[[Path, Any], Any]] = {
    kinds.FOLDER: Path.joinpath,
    kinds.FILE: Path.joinpath,
    kinds.NAMED_PATHS: lambda folder, paths: {name: folder / path for name, path in paths.items()},
    kinds.TEXT_OR_FILE: _beside,
    kinds.MODEL: _beside,
}
