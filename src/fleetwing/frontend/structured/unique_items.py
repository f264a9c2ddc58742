"""Enforces `uniqueItems`, which no grammar can, by reading along with the JSON that is written.

A token is refused if it completes an item that the array has already, or leaves the item no other way to end.
"""

import json
import re
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from fleetwing.frontend.structured.json_schema import JSONSchema, SchemaNode
from fleetwing.frontend.structured.vocabulary import GrammarVocabulary

_NUMBER = re.compile(rb"[-0-9][-+.0-9eE]*")
_LONGEST_INTEGER = 400  # Python refuses to read some thousands of digits.


class _ItemGrammar:
    """The grammar of one unique array's items, byte by byte."""

    def __init__(self, grammar: str) -> None:
        self._matcher = LLMatcher(_byte_tokenizer(), grammar, log_level=0)
        self._known: dict[bytes, tuple[bytes, bool] | None] = {}

    def after(self, start: bytes) -> tuple[bytes, bool] | None:
        """The bytes that may follow, and whether the item may end here. None if no item starts so."""
        if start not in self._known:
            matcher, self._known[start] = self._matcher.deep_copy(), None
            if not matcher.is_error() and matcher.try_consume_tokens(list(start)) == len(start):
                can_end = matcher.is_accepting()
                following = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[:255])
                self._known[start] = bytes(following.tolist()), can_end
        return self._known[start]


class _Frame(NamedTuple):
    """An array or object that is open."""

    nodes: list[SchemaNode]  # the schemas that it may have to fit
    is_array: bool
    start: int  # of the present item, key or value
    place: int | str = 0  # the present index or key
    items: Sequence[_ItemGrammar] = ()  # Only a unique array has these.
    values: frozenset[str] = frozenset()  # of its items so far
    texts: tuple[bytes, ...] = ()  # the same as they were written, sorted


class UniqueItemsSchema:
    """A schema that has unique arrays, with the grammars of their items."""

    def __init__(self, schema: JSONSchema, root: SchemaNode | None = None) -> None:
        """`root`: the subschema of the JSON that is read, if that is not the whole."""
        self.schema = schema
        self._root = schema.root if root is None else root
        grammars = {
            id(node): schema.grammar_of({"anyOf": _item_schemas(node)}) for node in schema.unique_arrays
        }
        compiled = {grammar: _ItemGrammar(grammar) for grammar in set(grammars.values())}
        self._items = {key: compiled[grammar] for key, grammar in grammars.items()}

    def open(self, outer: _Frame | None, is_array: bool, start: int) -> _Frame:
        inner = [self._root]
        if outer:
            inner = [each for node in outer.nodes for each in _inner(node, outer.place)]
        nodes = [node for each in inner for node in self.schema.alternatives(each)]
        nodes = list({id(node): node for node in nodes}.values())
        items = [self._items[id(node)] for node in nodes if is_array and id(node) in self._items]
        return _Frame(nodes, is_array, start, items=items)

    def narrowed(self, frame: _Frame, value: bytes) -> list[SchemaNode]:
        """The frame's schemas, less the branches of a union that this value rules out, as a tag does."""
        if not value.startswith(b'"'):
            return frame.nodes
        text = json.loads(value)
        listed = (self.schema.values(node.get("properties", {}).get(frame.place)) for node in frame.nodes)
        return [
            node for node, values in zip(frame.nodes, listed, strict=True) if not values or text in values
        ]


@dataclass(frozen=True)
class UniqueItemsTracker:
    """A reply's position within its JSON, and the items so far. It is immutable: `read` gives a new one."""

    schemas: Mapping[bytes, UniqueItemsSchema]  # by the text that comes just before their JSON
    awaited: bytes = b""  # Nothing counts before this, which ends the reasoning.
    schema: UniqueItemsSchema | None = None  # of the JSON being read
    text: bytes = b""  # that JSON so far, or else the last bytes
    frames: tuple[_Frame, ...] = ()
    in_string: bool = False
    is_escaped: bool = False

    def read(self, piece: bytes) -> "UniqueItemsTracker | None":
        """The tracker after this text, or None if a unique array must then repeat an item."""
        if self.schema is None:
            return self._look_for_json(self.text + piece)
        if (
            not self.text and b"" not in self.schemas and piece[:1] not in b"[{"
        ):  # It is a scalar, or no JSON.
            return UniqueItemsTracker(self.schemas).read(piece)
        try:
            return self._read_json(self.schema, self.text + piece)
        except (ValueError, RecursionError):  # It was prose that looked like the head of a call.
            return UniqueItemsTracker(self.schemas)

    def refused_tokens(self, allowed: NDArray[np.bool_], vocabulary: GrammarVocabulary) -> Iterator[int]:
        """The allowed tokens that `read` would refuse."""
        quoting = vocabulary.tokens_with_quote
        suspects = quoting[allowed[quoting]] if self.in_string else allowed.nonzero()[0]
        yield from (token for token in suspects.tolist() if self.read(vocabulary.tokens[token]) is None)
        for frame in self.frames if self.in_string else ():
            start = self.text[frame.start :].lstrip()
            for text in _starting_with(start, frame.texts):
                rest = text[len(start) :][: vocabulary.longest_token]
                for piece in (rest[:end] for end in range(len(rest), 0, -1) if rest[:end] in vocabulary.ids):
                    if self.read(piece) is not None:
                        break  # Then so are the shorter ones.
                    yield from vocabulary.ids[piece]

    @property
    def is_in_unique_array(self) -> bool:
        return any(frame.items for frame in self.frames)

    def _look_for_json(self, text: bytes) -> "UniqueItemsTracker | None":
        if self.awaited:
            _, found, rest = text.partition(self.awaited)
            if found:
                return UniqueItemsTracker(self.schemas).read(rest)
            return replace(self, text=text[-len(self.awaited) :])
        for head, schema in self.schemas.items():
            if (at := text.find(head)) >= 0:
                return UniqueItemsTracker(self.schemas, schema=schema).read(text[at + len(head) :])
        return replace(self, text=text[-max(map(len, self.schemas), default=1) :])

    def _read_json(self, schema: UniqueItemsSchema, text: bytes) -> "UniqueItemsTracker | None":
        frames, in_string, is_escaped = [*self.frames], self.in_string, self.is_escaped
        for at in range(len(self.text), len(text)):
            char = chr(text[at])
            if in_string:
                in_string, is_escaped = is_escaped or char != '"', not is_escaped and char == "\\"
            elif char == '"':
                in_string = True
            elif char in "[{":
                frames.append(schema.open(frames[-1] if frames else None, char == "[", at + 1))
            elif frames and char == ":":
                key = str(json.loads(text[frames[-1].start : at]))
                frames[-1] = frames[-1]._replace(place=key, start=at + 1)
            elif frames and char in ",]}":
                frame = frames.pop()
                value = text[frame.start : at].strip()
                if frame.items and value:
                    if (known := _value(value)) in frame.values:
                        return None
                    texts = tuple(sorted((*frame.texts, value)))
                    frame = frame._replace(values=frame.values | {known}, texts=texts)
                if char == "," and frame.is_array:
                    frames.append(frame._replace(place=int(frame.place) + 1, start=at + 1))
                elif char == ",":
                    frames.append(frame._replace(nodes=schema.narrowed(frame, value), start=at + 1))
                elif not frames:
                    return UniqueItemsTracker(self.schemas, text=text[at + 1 :])
        if any(frame.values and _must_repeat(text[frame.start :].lstrip(), frame) for frame in frames):
            return None
        return UniqueItemsTracker(self.schemas, b"", schema, text, tuple(frames), in_string, is_escaped)


@dataclass(frozen=True)
class ParameterTracker:
    """The same for calls in which only the values of parameters are JSON. Tools may share their names."""

    tools: Mapping[bytes, UniqueItemsTracker]  # by the head of a call
    awaited: bytes = b""
    current: UniqueItemsTracker | None = None  # of the call being read
    text: bytes = b""  # the last bytes

    def read(self, piece: bytes) -> "ParameterTracker | None":
        text, heads = self.text + piece, [self.awaited] if self.awaited else self.tools
        if not (self.current and self.current.frames):
            ends = [(at + len(head), len(head), head) for head in heads if (at := text.rfind(head)) >= 0]
            end, _, head = max(ends, default=(0, 0, b""))  # One tool's name may begin or end another's.
            if end > len(self.text):
                return ParameterTracker(self.tools, b"", self.tools.get(head), text[:end]).read(text[end:])
        current = self.current and self.current.read(piece)
        if self.current and not current:
            return None
        return replace(self, current=current, text=text[-max(map(len, heads)) :])

    def refused_tokens(self, allowed: NDArray[np.bool_], vocabulary: GrammarVocabulary) -> Iterator[int]:
        return self.current.refused_tokens(allowed, vocabulary) if self.current else iter(())

    @property
    def is_in_unique_array(self) -> bool:
        return self.current is not None and self.current.is_in_unique_array


Tracker = UniqueItemsTracker | ParameterTracker


def _must_repeat(first: bytes, frame: _Frame) -> bool:
    """Whether every item that starts so is in the array already."""
    starts = [first]
    for start in starts:
        if _NUMBER.fullmatch(start) and _value(start.rstrip(b"-+.eE") or b"0") in frame.values:
            if b"e" in start.lower() or (b"." in start and _value(start + b"9") in frame.values):
                continue  # It is past a float's precision, or has an exponent, which is not followed.
        elif _repeats(start, frame):
            continue
        elif not any(_starting_with(start, frame.texts)):
            return False
        ways = [items.after(start) for items in frame.items]
        if not any(ways):
            return False
        for following, can_end in filter(None, ways):
            if can_end and _value(start) not in frame.values:
                return False
            starts += [start + bytes([byte]) for byte in following]
    return True


def _repeats(text: bytes, frame: _Frame) -> bool:
    try:
        return text.endswith((b'"', b"]", b"}")) and _value(text) in frame.values
    except ValueError:  # It is not whole yet.
        return False


def _starting_with(start: bytes, texts: Sequence[bytes]) -> Iterator[bytes]:
    for index in range(bisect_left(texts, start), len(texts)):
        if not texts[index].startswith(start):
            return
        yield texts[index]


def _float(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def _integer(text: str) -> int | str:
    return int(text) if len(text) < _LONGEST_INTEGER else text


_DECODER = json.JSONDecoder(parse_float=_float, parse_int=_integer)
_ENCODER = json.JSONEncoder(sort_keys=True)


def _value(text: bytes) -> str:
    """The canonical spelling of a JSON value, which is the same for 1 and 1.0."""
    return _ENCODER.encode(_DECODER.decode(text.decode()))


def _item_schemas(node: SchemaNode) -> list[Any]:
    items = node.get("items", True)
    if isinstance(items, list):
        return [*items, node.get("additionalItems", True)]
    return [*node.get("prefixItems", ()), items]


def _inner(node: SchemaNode, place: int | str) -> list[Any]:
    """The subschemas that may bear on the value at an index or a key."""
    if isinstance(place, int):
        schemas = _item_schemas(node)
        return [schemas[min(place, len(schemas) - 1)]]
    own = node.get("properties", {}).get(place, node.get("additionalProperties"))
    return [own, *node.get("patternProperties", {}).values()]


@cache
def _byte_tokenizer() -> LLTokenizer:
    return LLTokenizer("byte")
