"""Reads chat templates from a model's or a user's files."""

import os
from pathlib import Path

from fleetwing.errors import ConfigError, FleetwingError, ModelError
from fleetwing.frontend.text.tokenizer_config import read_optional_json
from fleetwing.system import expand_home
from fleetwing.unicode import EncodingError, decode_text


def model_templates(folder: Path) -> dict[str, str]:
    """By name. Template files come first, then an image processor's, which a tokenizer's may not match."""
    files = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        files["default"] = folder / "chat_template.jinja"
    if files:
        return {name: _read_template(path, ModelError) for name, path in files.items()}

    for name in ("chat_template.json", "processor_config.json"):
        if isinstance(template := read_optional_json(folder / name).get("chat_template"), str):
            return {"default": template}
    entries = read_optional_json(folder / "tokenizer_config.json").get("chat_template") or []
    if isinstance(entries, str):
        return {"default": entries}
    if not isinstance(entries, list) or not all(map(_is_named_template, entries)):
        raise ModelError(
            f"{folder / 'tokenizer_config.json'}: chat_template must be a string or a list of named templates"
        )
    return {entry["name"]: entry["template"] for entry in entries}


def chosen_template(choice: str | Path, named: dict[str, str]) -> str:
    """What the `chat_template` setting stands for: one of the `named`, Jinja text, or a file."""
    if isinstance(choice, str):
        if choice in named:
            return named[choice]
        if _is_jinja(choice):
            return choice
    path = expand_home(choice)
    if not os.path.exists(path):  # noqa: PTH110 - pathlib raises on some texts that are no path
        raise ConfigError(
            f"chat_template must be Jinja text, a file of it, or the name of one of the model's own "
            f"({', '.join(sorted(named)) or 'it has none'}), and there is no file {path}"
        )
    source = _read_template(path, ConfigError)
    if not _is_jinja(source):
        raise ConfigError(f"chat_template must be Jinja, but {path} has no {{{{ or {{% in it")
    return source


def _is_named_template(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("name", "template"))


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read_template(path: Path, error_type: type[FleetwingError]) -> str:
    try:
        return decode_text(path.read_bytes())
    except OSError as error:
        raise error_type(f"Cannot read the chat template {path}: {error.strerror}") from error
    except EncodingError as error:
        raise error_type(f"Cannot read the chat template {path}: {error}") from error
