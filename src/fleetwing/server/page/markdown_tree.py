"""Markdown as a tree of a few harmless elements, which the chat page builds without parsing any markup.

A node is a string or `[tag, attributes, children]`. `renderer.py` runs this file as a script, so it imports
nothing of ours, and the server never imports the two libraries.
"""

import json
import os
import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any, TypeAlias

from markdown_it import MarkdownIt
from markdown_it.token import Token
from pygments import token as kinds
from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

Element: TypeAlias = tuple[str, dict[str, Any], list["Node"]]
Node: TypeAlias = str | Element

_PARSE_SECONDS = 1.5  # of CPU time, as is the next
_HIGHLIGHT_SECONDS = 0.5
_LONGEST_HIGHLIGHTED_LINE = 1000
_MOST_URL_CHARACTERS = 1 << 20
_MOST_REPLY_BYTES = 4 << 20
_NICENESS = 5
# What follows can still join the last block to the one before it, as "2" and then ". b" does to a list.
_UNSETTLED_BLOCKS = 2

_SAFE_URL = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINE_BREAK = re.compile(r"<br ?/?>")  # Models write it in tables, whose cells can have no other.
_CLASSES = {
    kinds.Comment: "comment",
    kinds.Comment.Preproc: "keyword",
    kinds.Keyword: "keyword",
    kinds.Keyword.Constant: "constant",
    kinds.Keyword.Type: "name",
    kinds.Operator.Word: "keyword",
    kinds.String: "string",
    kinds.Number: "constant",
    kinds.Name.Attribute: "constant",
    kinds.Name.Builtin: "constant",
    kinds.Name.Class: "name",
    kinds.Name.Decorator: "name",
    kinds.Name.Function: "name",
    kinds.Name.Tag: "name",
    kinds.Generic.Heading: "name",
    kinds.Generic.Inserted: "string",
    kinds.Generic.Deleted: "keyword",
}


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        """A link that fails this stays as it was written."""
        return bool(_SAFE_URL.match(url))


_PARSER = _Parser("js-default", {"html": False})  # CommonMark, tables and strikethrough


class _OverLimit(BaseException):
    """The work is too much. It is no `Exception`, so that the libraries cannot catch it."""


def render(text: str) -> dict[str, Any]:
    """The text's `blocks`, and how many of them and of its lines no further text can change."""
    began = time.process_time()
    code_blocks: list[tuple[Element, str]] = []
    with _time_limit(_PARSE_SECONDS):
        tokens = _PARSER.parse(text)
        # Each use of a link's definition repeats its URL, so a short text can make a vast tree.
        inline = (child for token in tokens for child in token.children or ())
        if sum(len(str(value)) for child in inline for value in child.attrs.values()) > _MOST_URL_CHARACTERS:
            raise _OverLimit
        blocks = _nodes(tokens, code_blocks)
    with suppress(_OverLimit), _time_limit(_HIGHLIGHT_SECONDS):
        for (_, attributes, lines), code in code_blocks:
            lines[:] = _highlighted(code, attributes["language"]) or lines
    first_lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
    settled = max(len(first_lines) - _UNSETTLED_BLOCKS, 0)
    return {
        "blocks": blocks,
        "settled_blocks": settled,
        "settled_lines": first_lines[settled] if settled else 0,
        "seconds": time.process_time() - began,
    }


def _nodes(tokens: Iterable[Token], code_blocks: list[tuple[Element, str]]) -> list[Node]:
    """Nests the parser's flat tokens. Code is left plain, and added to `code_blocks`."""
    levels: list[list[Node]] = [[]]
    for token in tokens:
        if token.hidden:  # the paragraphs of a tight list
            continue
        if token.nesting > 0:
            children: list[Node] = []
            levels[-1].append((token.tag, _attributes(token), children))
            levels.append(children)
        elif token.nesting < 0:
            levels.pop()
        else:
            levels[-1] += _leaves(token, code_blocks)
    return levels[0]


def _attributes(token: Token) -> dict[str, Any]:
    attributes = {name: value for name, value in token.attrs.items() if name in ("href", "start")}
    if style := token.attrs.get("style"):
        attributes["align"] = str(style).removeprefix("text-align:")
    return attributes


def _leaves(token: Token, code_blocks: list[tuple[Element, str]]) -> list[Node]:
    match token.type:
        case "inline":
            return _nodes(token.children or (), code_blocks)
        case "fence" | "code_block":
            code, language = token.content.removesuffix("\n"), "".join(token.info.split()[:1])[:32]
            block: Element = ("pre", {"language": language}, _lines([(None, code)]))
            code_blocks.append((block, code))
            return [block]
        case "code_inline":
            return [("code", {}, [token.content])]
        case "image":  # Loading it would tell its host whatever the model put in the URL.
            return [("a", {"href": token.attrs["src"]}, [f"Image: {token.content or token.attrs['src']}"])]
        case "softbreak" | "hardbreak" | "hr":
            return [(token.tag, {}, [])]
    nodes: list[Node] = []
    for piece in _LINE_BREAK.split(token.content):
        nodes += [piece, ("br", {}, [])]
    return [node for node in nodes[:-1] if node]


def _highlighted(code: str, language: str) -> list[Node] | None:
    lexer = _lexer(language.lower())
    if not lexer or max(map(len, code.split("\n"))) > _LONGEST_HIGHLIGHTED_LINE:
        return None
    try:
        pieces = [(_class_of(kind), text) for kind, text in lexer.get_tokens(f"{code}\n")]
    except Exception:  # Lexers have bugs, and plain code is better than none.
        return None
    # Some lexers drop or rewrite text, and what is copied must be what the model wrote.
    return _lines(pieces)[:-1] if "".join(text for _, text in pieces) == f"{code}\n" else None


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, startinline=True)
    except ClassNotFound:
        return None


def _class_of(kind: Any) -> str | None:
    while kind and kind not in _CLASSES:
        kind = kind.parent
    return _CLASSES.get(kind)


def _lines(pieces: Iterable[tuple[str | None, str]]) -> list[Node]:
    """An element for each line, so that the browser lays out only the lines that change."""
    lines: list[list[Node]] = [[]]
    for name, text in pieces:
        for number, part in enumerate(text.split("\n")):
            if number:
                lines.append([])
            line = lines[-1]
            if part and not name and line and isinstance(line[-1], str):
                line[-1] += part
            elif part:
                line.append(("span", {"kind": name}, [part]) if name else part)
    return [("div", {}, line or [("br", {}, [])]) for line in lines]


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raises `_OverLimit` after so much CPU time, even within a regex. Windows has no such timer."""
    if sys.platform == "win32":
        yield
        return

    def expire(*_: object) -> None:
        raise _OverLimit

    signal.signal(signal.SIGVTALRM, expire)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def main() -> None:
    """Reads texts, each after a line with its size. Answers with a line of JSON, or an empty one."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.nice(_NICENESS)  # The engine's threads come first.
    while size := sys.stdin.buffer.readline():
        text, reply = sys.stdin.buffer.read(int(size)).decode(errors="replace"), ""
        with suppress(_OverLimit, RecursionError):
            reply = json.dumps(render(text), separators=(",", ":"))
        print(reply if len(reply) <= _MOST_REPLY_BYTES else "", flush=True)


if __name__ == "__main__":
    main()
