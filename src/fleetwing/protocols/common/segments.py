"""A reply as a row of segments, each one run of reasoning, one run of text or one tool call.

They are the output items of OpenAI's Responses and the content blocks of Anthropic's Messages. Both streams
announce a segment, send its pieces, and close it before the next begins.
"""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from fleetwing.protocols.common.protocol import ApiProtocol, Event, Finish, Reasoning, Text, text_of
from fleetwing.results import ToolCall

SegmentKind = Literal["reasoning", "text", "call"]


@dataclass
class Segment:
    """One part of a reply, as far as it has been written."""

    index: int
    kind: SegmentKind
    start: ToolCall | None = None  # a call's first fragment
    pieces: list[str] = field(default_factory=list)
    is_cut: bool = False  # The reply ran out of tokens within it.

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def call(self) -> ToolCall:
        assert self.start
        return replace(self.start, arguments=self.text)


@dataclass
class SegmentedProtocol(ApiProtocol):
    """A protocol whose reply has one choice, in segments. A subclass words what happens to each."""

    def __post_init__(self) -> None:
        self.segments: list[Segment] = []

    def stream_update(self, index: int, events: list[Event]) -> Iterator[str]:
        for event in events:
            match event:
                case Reasoning(text):
                    yield from self._add("reasoning", text)
                case Text(text):
                    yield from self._add("text", text)
                case ToolCall():
                    yield from self._add("call", event.arguments, event if event.name else None)
                case Finish(reason):
                    yield from self._finish(is_cut=reason == "length")

    @abstractmethod
    def _opened(self, segment: Segment) -> Iterable[str]: ...

    @abstractmethod
    def _grew(self, segment: Segment, piece: str) -> Iterable[str]: ...

    @abstractmethod
    def _closed(self, segment: Segment) -> Iterable[str]: ...

    def _add(self, kind: SegmentKind, piece: str, start: ToolCall | None = None) -> Iterator[str]:
        if start or not self.segments or self.segments[-1].kind != kind:
            if self.segments:
                yield from self._closed(self.segments[-1])
            self.segments.append(Segment(len(self.segments), kind, start))
            yield from self._opened(self.segments[-1])
        if piece:
            self.segments[-1].pieces.append(piece)
            yield from self._grew(self.segments[-1], piece)

    def _finish(self, *, is_cut: bool) -> Iterator[str]:
        if all(segment.kind == "reasoning" for segment in self.segments):
            yield from self._add("text", "")  # Clients read the answer without looking whether there is one.
        self.segments[-1].is_cut = is_cut
        yield from self._closed(self.segments[-1])

    def _take_whole(self, events: list[Event]) -> None:
        """Makes the segments of a reply that is not streamed, just as a stream would."""
        for _ in self.stream_update(0, list(_as_written(events))):
            pass


def _as_written(events: list[Event]) -> Iterator[Event]:
    """A whole choice's events, with its text cut where calls came between."""
    text, start = text_of(events), 0
    for event in events:
        if isinstance(event, ToolCall | Finish):
            end = event.text_offset if isinstance(event, ToolCall) else len(text)
            if end > start:
                yield Text(text[start:end])
                start = end
        if not isinstance(event, Text):
            yield event
