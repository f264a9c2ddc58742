"""The regex of a Lark grammar in which no rule leads back to itself, such as Codex's for patches.

A custom tool's text is a JSON string to the model, and a regex is what a schema can hold a string to.
"""

import json
import re

_DEFINITION = re.compile(r"^[ \t]*[?!]?(\w+)(?:\.-?\d+)?[ \t]*:", re.MULTILINE)
_TOKEN = re.compile(
    r"""\s+|//[^\n]*|\#[^\n]*|->\s*\w+
    |(?P<low>"(?:[^"\\\n]|\\.)*+")(?:\.\.(?P<high>"(?:[^"\\\n]|\\.)*+"))?
    |/(?P<regex>(?:[^/\\\n]|\\.)++)/(?!\w)
    |(?P<name>[^\W\d]\w*)
    |(?P<repeat>[?*+]|\{\d+(?:,\d*)?\})
    |~\s*(?P<least>\d+)(?:\s*\.\.\s*(?P<most>\d+))?
    |(?P<sign>[()\[\]|])""",
    re.VERBOSE,
)
_IMPORT = re.compile(r"^[ \t]*%import\s+common\.(\w+)[ \t]*\r?$", re.MULTILINE)
_COMMON = {
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "WS": r"[ \t\f\r\n]+",
    "WS_INLINE": r"[ \t]+",
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "NUMBER": r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]+)?",
    "LETTER": "[A-Za-z]",
    "WORD": "[A-Za-z]+",
    "CNAME": "[A-Za-z_][A-Za-z0-9_]*",
}
_SIGNS = {"(": "(?:", ")": ")", "[": "(?:", "]": ")?", "|": "|"}
_SPECIAL = re.compile(r"[\\^$.*+?()\[\]{}|/-]")
_MOST_CHARS = 1 << 16
_MOST_DEPTH = 32


def lark_regex(grammar: str) -> str:
    """Raises a ValueError that says why, if the grammar has no regex."""
    if len(grammar) > _MOST_CHARS:
        raise ValueError(f"it has over {_MOST_CHARS} characters")
    known = {name: _COMMON[name] for name in _IMPORT.findall(grammar) if name in _COMMON}
    lead, *pieces = _DEFINITION.split(_IMPORT.sub("", grammar))
    bodies = dict(zip(pieces[::2], pieces[1::2], strict=True))

    def of_name(name: str, within: tuple[str, ...]) -> str:
        if name in within:
            raise ValueError(f"its rule {name[:64]!r} is recursive")
        if len(within) > _MOST_DEPTH:
            raise ValueError("it is nested too deeply")
        if name not in known:
            if name not in bodies:
                raise ValueError(f"it does not define {name[:64]!r}")
            known[name] = of_body(bodies[name], (*within, name))
        return known[name]

    def of_body(body: str, within: tuple[str, ...]) -> str:
        regex, at = "", 0
        while at < len(body):
            if (token := _TOKEN.match(body, at)) is None:
                raise ValueError(f"it has {body[at : at + 20]!r}")
            regex += f"(?:{of_name(token['name'], within)})" if token["name"] else _of_token(token)
            at = token.end()
            if len(regex) > _MOST_CHARS:
                raise ValueError(f"its regex would have over {_MOST_CHARS} characters")
        return regex

    if of_body(lead, ()):
        raise ValueError("it does not begin with a rule")
    for body in bodies.values():  # A directive such as %ignore may follow a rule that is never used.
        if directive := re.search(r"^[ \t]*%\w+", body, re.MULTILINE):
            raise ValueError(f"it has {directive[0].strip()}")
    return of_name("start", ())


def _of_token(token: re.Match[str]) -> str:
    if token["high"]:
        return f"[{_literal(token['low'])}-{_literal(token['high'])}]"
    if token["low"]:
        return f"(?:{_literal(token['low'])})"
    if token["regex"]:
        return f"(?:{token['regex']})"
    if token["least"]:
        return f"{{{token['least']},{token['most'] or token['least']}}}"
    return token["repeat"] or _SIGNS.get(token["sign"], "")


def _literal(quoted: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", json.loads(quoted, strict=False))
