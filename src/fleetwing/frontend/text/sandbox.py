"""Runs a chat template, which is a stranger's program, in the Jinja dialect that `transformers` defines.

Jinja's sandbox keeps a template away from Python's internals. On top of that, every loop and call checks
a deadline, and every way of joining or repeating values checks the size of what it makes.
"""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

MAX_TEMPLATE_CHARS = 256 * 1024
MAX_VALUE_SIZE = 16 * 1024 * 1024  # characters of a string, or items of a list
MAX_INTEGER_BITS = 4096
MAX_SECONDS = 5.0

# Methods and filters that make as much as a number asks for.
_TAKE_A_WIDTH = {"batch", "center", "expandtabs", "indent", "ljust", "rjust", "slice", "tojson", "zfill"}
_MAX_WIDTH = 4096
_HUGE_FORMAT_WIDTH = re.compile(r"%[^a-zA-Z%]{0,8}\d{5}|\{[^{}]{0,64}:[^{}]{0,8}\d{5}")

_deadline: ContextVar[float] = ContextVar("deadline", default=float("inf"))


def compile_template(source: str) -> Template:
    if len(source) > MAX_TEMPLATE_CHARS:
        raise SecurityError(f"it has {len(source)} characters, and the limit is {MAX_TEMPLATE_CHARS}")
    tree = _AddChecks().visit(_SANDBOX.parse(source))
    return _SANDBOX.from_string(tree.set_environment(_SANDBOX))


def render_template(template: Template, variables: Mapping[str, Any]) -> str:
    token = _deadline.set(time.monotonic() + MAX_SECONDS)
    try:
        return template.render(variables)
    finally:
        _deadline.reset(token)


def _check_size(size: int) -> None:
    if size > MAX_VALUE_SIZE:
        raise SecurityError(f"it makes a text or list longer than the limit of {MAX_VALUE_SIZE}")


def _checked(value: Any) -> Any:
    if time.monotonic() > _deadline.get():
        raise SecurityError(f"it ran for longer than the limit of {MAX_SECONDS:g} seconds")
    if isinstance(value, str | list | tuple):
        _check_size(len(value))
    return value


def _checked_loop(items: Iterable[Any]) -> Iterator[Any]:
    return map(_checked, items)


def _checked_join(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        size += len(piece)
        _check_size(size)
        kept.append(piece)
    return "".join(kept)


def _check_arguments(name: str, arguments: Iterable[Any]) -> None:
    if name in _TAKE_A_WIDTH and any(isinstance(value, int) and value > _MAX_WIDTH for value in arguments):
        raise SecurityError(f"it passes {name} a width above the limit of {_MAX_WIDTH}")
    if name == "format" and any(isinstance(v, str) and _HUGE_FORMAT_WIDTH.search(v) for v in arguments):
        raise SecurityError("it formats a value to a width above the limit")


def _checked_filter(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        # The first argument is the value being filtered: a width cannot be there, but a format can.
        _check_arguments(name, args[:1] if name == "format" else (*args[1:], *kwargs.values()))
        return _checked(function(*args, **kwargs))

    return run


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter sorts keys and escapes HTML, and models were trained on neither."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


class _GenerationTag(Extension):
    """The tag `{% generation %}`, which marks the assistant's words for training. Only its body matters."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _AddChecks(NodeTransformer):
    """Sends loops and `~` through a checking filter, since Jinja has no hook for them."""

    def visit_For(self, node: nodes.For) -> nodes.Node:
        self.generic_visit(node)
        node.iter = nodes.Filter(node.iter, "_checked_loop", [], [], None, None, lineno=node.lineno)
        return node

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        return nodes.Filter(self.generic_visit(node), "_checked", [], [], None, None, lineno=node.lineno)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Jinja's sandbox with the filters and globals of `transformers`, and with our limits."""

    intercepted_binops = frozenset({"+", "*", "**", "%"})
    concat = staticmethod(_checked_join)

    def __init__(self) -> None:
        # The optimizer would run parts of the template while compiling it, before the deadline is set.
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationTag]
        )
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: _checked_filter(name, function) for name, function in filters.items()}
        self.filters.update(_checked=_checked, _checked_loop=_checked_loop)
        del self.globals["lipsum"]
        self.globals.update(
            raise_exception=_raise_exception, strftime_now=lambda layout: datetime.now().strftime(layout)
        )

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_INTEGER_BITS:
                raise SecurityError(f"it makes an integer above the limit of {MAX_INTEGER_BITS} bits")
        elif operator == "*":
            times, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(times, int) and isinstance(repeated, str | list | tuple):
                _check_size(times * len(repeated))
        elif operator == "%":
            _check_arguments("format", [left])
        return _checked(super().call_binop(context, operator, left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        if name == "format":
            _check_arguments(name, [getattr(getattr(function, "__wrapped__", None), "__self__", None)])
        else:
            _check_arguments(name, (*args, *kwargs.values()))
        return _checked(super().call(context, function, *args, **kwargs))


_SANDBOX = _Sandbox()
