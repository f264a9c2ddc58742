"""What `--help` prints: the arguments, the common flags, and then the others under their headings.

Typer's own tables cut long names short in a narrow terminal. Here no word is ever cut or broken.
"""

import inspect
import shutil
import textwrap
from collections.abc import Iterable
from enum import Enum
from typing import Any

from typer.core import TyperCommand, TyperGroup

_COMMON, _OTHER = "Common flags", "Other flags"
# A command's own flags with no heading are common too, unless they are rare.
_COMMON_FLAGS = {
    *("--model", "--quantization", "--max-model-len", "--memory", "--device", "--threads"),
    *("--max-tokens", "--temperature", "--host", "--port", "--api-key", "--all-models", "--config"),
}
_RARE_FLAGS = {"--adapter", "--thinking-budget", "--restart", "--overwrite", "--profile", "--debug", "--help"}
_NARROWEST, _WIDEST = 60, 100
_MOST_NAME_COLUMNS = 24  # A longer name gets a line of its own.


class Command(TyperCommand):
    """A command with our help page."""

    def get_help(self, ctx: Any) -> str:
        arguments = [each for each in self.params if each.param_type_name == "argument"]
        usage = " ".join([ctx.command_path, *map(_argument_name, arguments), "[FLAGS]"])
        flags = [each for each in self.get_params(ctx) if each not in arguments]
        sections: dict[str, list[tuple[str, str]]] = {
            "Arguments": [(_argument_name(each).strip("[]"), _description(each)) for each in arguments],
            _COMMON: [],
        }
        for flag in sorted(flags, key=_rank):
            sections.setdefault(_heading(flag), []).append((_flag_name(flag), _description(flag)))
        return _page(usage, self.help, sections)


class Group(TyperGroup):
    """The list of commands, each with the first paragraph of its description."""

    def get_help(self, ctx: Any) -> str:
        commands = [(name, _paragraphs(each.help)[0]) for name, each in self.commands.items()]
        flags = [(_flag_name(each), _description(each)) for each in self.get_params(ctx)]
        page = _page(f"{ctx.command_path} COMMAND [FLAGS]", self.help, {"Commands": commands, "Flags": flags})
        return f"{page}\n\n'{ctx.command_path} COMMAND --help' describes one."


def _heading(flag: Any) -> str:
    if _COMMON_FLAGS.intersection(flag.opts):
        return _COMMON
    usual = _OTHER if _RARE_FLAGS.intersection(flag.opts) else _COMMON
    return getattr(flag, "rich_help_panel", None) or usual


def _rank(flag: Any) -> tuple[bool, ...]:
    heading = _heading(flag)
    return not flag.required, "--model" not in flag.opts, heading == _OTHER, heading == "Cluster"


def _argument_name(argument: Any) -> str:
    name = (argument.metavar or argument.name.upper()).replace("[", "").replace("]", "")
    return str(name if argument.required else f"[{name}]")


def _flag_name(flag: Any) -> str:
    names = ", ".join([*sorted(flag.opts, key=lambda name: name.startswith("--")), *flag.secondary_opts])
    return names if flag.is_flag else f"{names} {flag.metavar or flag.name.upper()}"


def _description(parameter: Any) -> str:
    text, default = str(parameter.help or ""), parameter.default
    if parameter.required:
        return f"{text} Required." if parameter.param_type_name == "option" else text
    if isinstance(parameter.show_default, str):
        default = parameter.show_default
    elif isinstance(default, bool):
        default = "on" if default else None
    elif isinstance(default, Enum):
        default = default.value
    return text if default in (None, (), "") else f"{text} Default:\0{default}"


def _page(usage: str, about: str | None, sections: dict[str, list[tuple[str, str]]]) -> str:
    width = min(max(shutil.get_terminal_size().columns, _NARROWEST), _WIDEST) - 1
    names = (name for rows in sections.values() for name, _ in rows)
    indent = min(max(map(len, names)), _MOST_NAME_COLUMNS) + 4
    blocks = [f"Usage: {usage}", *("\n".join(_wrap(text, width)) for text in _paragraphs(about))]
    for heading, rows in sections.items():
        if rows:
            blocks.append("\n".join([f"{heading}:", *_lines(rows, indent, width)]))
    return "\n\n".join(blocks)


def _lines(rows: Iterable[tuple[str, str]], indent: int, width: int) -> Iterable[str]:
    for name, text in rows:
        start = f"  {name}  "
        if len(start) > indent or not text:
            yield from (f"  {line}" for line in _wrap(name, width - 2))
            start = ""
        for line in _wrap(text, width - indent):
            yield start.ljust(indent) + line
            start = ""


def _paragraphs(text: str | None) -> list[str]:
    return inspect.cleandoc(text or "").split("\n\n")


def _wrap(text: str, width: int) -> list[str]:
    """A NUL is a space at which no line ends."""
    lines = textwrap.wrap(text, width, break_long_words=False, break_on_hyphens=False)
    return [line.replace("\0", " ") for line in lines]
