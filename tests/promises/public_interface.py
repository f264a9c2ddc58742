"""Lists what users may rely on, one fact a line. Run it to rewrite the snapshot after adding something."""

import dataclasses
import inspect
import re
from pathlib import Path
from typing import get_args
from unittest.mock import MagicMock

import typer

import fleetwing
from fleetwing.cli import llm_inference, main
from fleetwing.config import OPTIONS
from fleetwing.server.app import create_app
from fleetwing.server.settings import ServerSettings

SNAPSHOT = Path(__file__).with_name("public_interface.txt")
_PROTOCOLS = ("__init__", "__enter__", "__aenter__")


def facts():
    lines = [f"keyword {name}={option.default!r}" for name, option in OPTIONS.items()]
    for name in fleetwing.__all__:
        kind = getattr(fleetwing, name)
        for member in get_args(kind) or [kind]:  # The members of a union are public through it.
            lines += _class_facts(name if member is kind else f"{name}|{member.__name__}", member)
    for name, app in (("fleetwing", main.app), ("llm_inference", llm_inference.app)):
        lines += _command_facts(name, typer.main.get_command(app))
    return sorted({*lines, *_route_facts()})


def _class_facts(name, kind):
    yield f"class {name}"
    yield from (f"class {name}({base.__name__})" for base in kind.__mro__[1:] if issubclass(base, Exception))
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    for position, field in enumerate(fields):
        default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
        yield f"field {name}.{field.name}{default}" + ("" if field.kw_only else f" at {position}")
    for member, value in inspect.getmembers(kind):
        is_made_by_users = member != "__init__" or name.endswith("LLM")
        if isinstance(value, property) and not member.startswith("_"):
            yield f"property {name}.{member}"
        elif inspect.isfunction(value) and (member[0] != "_" or member in _PROTOCOLS) and is_made_by_users:
            yield from _method_facts(f"{name}.{member}", value)


def _method_facts(name, method):
    yield f"{'coroutine' if inspect.iscoroutinefunction(method) else 'method'} {name}"
    for position, parameter in enumerate(list(inspect.signature(method).parameters.values())[1:]):
        if parameter.kind is parameter.VAR_KEYWORD:
            [keywords] = parameter.annotation.__args__
            names = (
                () if name.endswith("__init__") else keywords.__annotations__
            )  # Those have their own lines.
            yield from (f"argument {name}({keyword})" for keyword in names)
        else:
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            place = "" if parameter.kind is parameter.KEYWORD_ONLY else f" at {position}"
            yield f"argument {name}({parameter.name}{default}){place}"


def _command_facts(name, command):
    yield f"command {name}"
    for parameter in command.params:
        for spelling in (*parameter.opts, *parameter.secondary_opts):
            yield f"flag {name} {spelling}" + " (required)" * parameter.required
    for child, subcommand in getattr(command, "commands", {}).items():
        yield from _command_facts(f"{name} {child}", subcommand)


def _route_facts():
    app = create_app(MagicMock(settings=ServerSettings(management=True)))
    described = app.openapi()["paths"]
    for route in app.routes:
        path = re.sub(r":\w+}", "}", route.path)
        for method in route.methods - {"HEAD"}:
            yield f"route {method} {path}"
            body = described.get(path, {}).get(method.lower(), {}).get("requestBody", {})
            schema = body.get("content", {}).get("application/json", {}).get("schema", {})
            for choice in schema.get("anyOf", [schema]):
                yield from (f"route {method} {path} {key}" for key in choice.get("properties", ()))


if __name__ == "__main__":
    SNAPSHOT.write_text("".join(f"{fact}\n" for fact in facts()))
