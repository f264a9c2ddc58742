"""Reasoning in a field that clients send back unread, such as a signature. It is encoded, not encrypted."""

import base64

_VERSION = "fleetwing1:"


def as_opaque(text: str) -> str:
    return _VERSION + base64.b64encode(text.encode()).decode()


def from_opaque(field: str | None) -> str:
    """The text, or an empty string if the field is another provider's, whose reasoning no one can read."""
    if not field or not field.startswith(_VERSION):
        return ""
    try:
        return base64.b64decode(field.removeprefix(_VERSION), validate=True).decode()
    except ValueError:
        return ""
