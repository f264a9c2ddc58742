"""Words a message for someone who typed a command.

Code below the commands names a setting as Python does: `kv_dtype`, or `device="cpu"`. Here that becomes
the flag, if the running command has one.
"""

import dataclasses
import re

import typer

from fleetwing.config import DEFAULT_MODEL
from fleetwing.errors import ConfigError, FleetwingError, RequestError
from fleetwing.params import SamplingParams

# A word that is no part of a path, a flag or a quotation, and the value that it is set to, if any.
_SETTING = re.compile(r"""(?<![\w/\\.'"-])(\w+)(?:=(?:(["'])([\w./-]+)\2)?|(?![\w/\\'"-]|\.\w))""")

flag_of: dict[str, str] = {}
"""The running command's flags, by the keyword that each sets."""


def as_flags(message: str, *, only_with_values: bool = False) -> str:
    """Respells keywords as flags. A plain word like `memory` counts only at the start or with a value."""

    def respell(found: re.Match[str]) -> str:
        keyword, _, quoted_value = found.groups()
        if keyword not in flag_of:
            return found[0]
        if "=" in found[0]:
            return f"{flag_of[keyword]} {quoted_value or ''}"
        is_setting = "_" in keyword or found.start() == 0
        return flag_of[keyword] if is_setting and not only_with_values else keyword

    return _SETTING.sub(respell, message)


def describe_error(error: FleetwingError) -> str:
    # The other errors are about files, whose keys can have the same names as flags.
    return as_flags(str(error), only_with_values=not isinstance(error, ConfigError | RequestError))


def describe_misuse(error: typer.TyperException, program: str) -> str:
    """Typer's own message, with advice for the habits that other tools teach."""
    context = getattr(error, "ctx", None)
    message, unknown = error.format_message().rstrip("."), getattr(error, "option_name", "")
    key = unknown.lstrip("-").replace("-", "_")
    if unknown == "--json" and "requires an argument" in message:
        message += ": a file, or /dev/stdout"
    if context is None:
        return f"{message} (see '{program} --help')"
    if unknown and hasattr(context.command, "commands"):
        message = f"No such option: {unknown}; a command comes first, and its flags after it"
    elif context.command.name in ("run", "serve") and key in _request_keys():
        message = f"No such option: {unknown}; set that in the requests themselves"
    elif context.command.name == "chat" and "extra argument" in message:
        message += "; put the question in quotes, and --model before a model's name"
    elif "extra argument" in message and context.params.get("model") == DEFAULT_MODEL:
        message += "; to choose a model, put --model before its name"
    return f"{message} (see '{context.command_path} --help')"


def _request_keys() -> set[str]:
    # Whoever types --adapter means --adapters, which Typer suggests.
    return {field.name for field in dataclasses.fields(SamplingParams)} - {"adapter"}
