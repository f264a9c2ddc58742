"""Where a prompt's tokens begin in its text. The `tokenizers` library gives no offsets from version 1."""

import unicodedata
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from fleetwing.sources.tokenizer_spec import Stage

_MOST_SKIPPED = 256  # bytes of text that no token spells, such as those of an unknown word
_MOST_JOINED = 32  # characters that are normalized as one. Unicode's stream-safe text has no more.
_FORMS: dict[str, Callable[[str], str]] = {
    "NFC": partial(unicodedata.normalize, "NFC"),
    "NFD": partial(unicodedata.normalize, "NFD"),
    "NFKC": partial(unicodedata.normalize, "NFKC"),
    "NFKD": partial(unicodedata.normalize, "NFKD"),
    "Precompiled": partial(unicodedata.normalize, "NFKC"),  # SentencePiece's map is nearly that.
    "Lowercase": str.lower,
}


def token_starts(text: str, pieces: Iterable[tuple[bytes, bool]], normalizer: list[Stage]) -> list[int]:
    """The character at which each token begins, from its bytes and whether it takes in the blanks after it.

    Tokens that share a character all begin at it. One that spells none of the text takes up none.
    """
    forms = [_FORMS[step["type"]] for step in normalizer if step.get("type") in _FORMS]
    spelled, origins = bytearray(), array("q")
    for at, part in _normalized(text, forms):
        spelled += (encoded := part.encode())
        origins.extend([at] * len(encoded))
    origins.append(len(text))
    starts: list[int] = []
    reached = spaces = 0  # `spaces` counts the tokens just before this one that spell only the text's spaces.
    for piece, strips_after in pieces:
        starts.append(reached)
        if is_exact := spelled.startswith(piece, reached):
            reached += len(piece)
        elif piece.startswith(b" ") and spelled.startswith(piece[1:], reached):
            reached += len(piece) - 1
            for index in range(-spaces, 0):  # The tokenizer added a space, which is the first of them.
                starts[index] -= 1
        elif (
            found := spelled.find(word := piece.lstrip(), reached, reached + _MOST_SKIPPED + len(word))
        ) >= 0:
            if spelled[reached:found].strip():
                starts[-1] = found - (word != piece and spelled[found - 1 : found].isspace())
            reached = found + len(word)
        spaces = spaces + 1 if is_exact and piece and not piece.strip(b" ") else 0
        while strips_after and spelled[reached : reached + 1].isspace():
            reached += 1
    return [origins[start] for start in starts]


def _normalized(text: str, forms: list[Callable[[str], str]]) -> Iterator[tuple[int, str]]:
    """Each run of characters that is normalized as one, such as a letter and its accent, and its start."""

    def normalize(part: str) -> str:
        for form in forms:
            part = form(part)
        return part

    if normalize(text) == text:
        yield from enumerate(text)
        return
    start = 0
    for end in range(1, len(text) + 1):
        run, following = normalize(text[start:end]), text[end : end + 1]
        if end - start == _MOST_JOINED or normalize(text[start : end + 1]) == run + normalize(following):
            yield start, run
            start = end
