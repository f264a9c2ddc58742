"""What the replies of OpenAI's two protocols share: their envelope, and the layouts of log-probabilities."""

import codecs
import dataclasses
import time
from abc import abstractmethod
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count
from typing import Any, ClassVar

from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.protocols.common.json_text import Json, json_pieces, to_json
from fleetwing.protocols.common.protocol import (
    ApiProtocol,
    Event,
    Finish,
    HttpError,
    Logprobs,
    Text,
    TokenScore,
    Update,
    Usage,
    server_sent_event,
)
from fleetwing.protocols.openai.bodies import OpenAIRequest, body_validator

# JSON has no infinity, and this is what OpenAI writes in its place.
_IMPOSSIBLE = -9999.0
_HEAD_CHARS = 64


@dataclasses.dataclass
class OpenAIProtocol(ApiProtocol):
    """The envelope of an OpenAI reply. A subclass writes the content of each choice."""

    request: OpenAIRequest
    validator = staticmethod(body_validator)
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    blank_chunk: ClassVar[Json]  # the content of a streamed choice that has none
    text_chunk: ClassVar[str]  # the content of one that has only text, as JSON with %s for the string

    def __post_init__(self) -> None:
        self._created = int(time.time())
        self._ended: set[int] = set()  # the choices whose last chunk has been sent
        # All that comes before a choice is the same in every chunk, so it is serialized once.
        constant = self._header(self.chunk_object) | ({"usage": None} if self.request.stream_usage else {})
        self._chunk_start = f'data: {to_json(constant)[:-1]},"choices":['
        is_scored = self.request.params.logprobs is not None
        # An echo's scores come first but are known last, so such a choice is sent whole, at the end.
        self._sends_whole = self.request.prompt_only or (self.request.echo and is_scored)

    @staticmethod
    def error_body(error: HttpError) -> Json:
        kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
        kind = "server_error" if error.status >= 500 else kinds.get(error.status, "invalid_request_error")
        return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}

    def whole_reply(self, choices: Iterator[Update], usage: Usage) -> Json:
        written = ({"index": index, **self._whole_choice(index, events)} for index, events in choices)
        return self._header(self.whole_object) | {"choices": written} | _usage_fields(usage)

    def stream_update(self, index: int, events: list[Event]) -> Iterable[str]:
        if self._sends_whole:
            return ()
        # Nearly every chunk has only text, and a string is far quicker to serialize than an object.
        if len(events) == 1 and type(event := events[0]) is Text:
            start, text = self._chunk_start, self.text_chunk % to_json(event.text)
            return (f'{start}{{"index":{index},{text},"logprobs":null,"finish_reason":null}}]}}\n\n',)
        choice = self._chunk_content(index, events) | self._ending(events)
        if "finish_reason" in choice:
            self._ended.add(index)
        return self._chunk(index, choice) if choice else ()

    def stream_heartbeat(self) -> str:
        # Clients skip comments before their timers see them, and many fail on a chunk with no choice.
        return "".join(self._chunk(next(index for index in count() if index not in self._ended), {}))

    def stream_end(self, choices: Iterator[Update], usage: Usage) -> Iterator[str]:
        for index, events in choices if self._sends_whole else ():
            yield from self._chunk(index, self._whole_choice(index, events))
        if self.request.stream_usage:
            yield server_sent_event(self._header(self.chunk_object) | {"choices": []} | _usage_fields(usage))
        yield "data: [DONE]\n\n"

    def stream_error(self, error: HttpError) -> str:
        return server_sent_event(self.error_body(error))

    @abstractmethod
    def _whole_content(self, index: int, events: list[Event]) -> Json:
        """A whole choice's message or text, and its `logprobs`."""

    @abstractmethod
    def _chunk_content(self, index: int, events: list[Event]) -> Json:
        """A streamed choice's delta or text, and its `logprobs`, less the keys that have nothing new."""

    def _header(self, kind: str) -> Json:
        return {"id": self.id_prefix + self.id, "object": kind, "created": self._created, "model": self.model}

    def _whole_choice(self, index: int, events: list[Event]) -> Json:
        return self._whole_content(index, events) | {"finish_reason": None} | self._ending(events)

    def _chunk(self, index: int, choice: Json) -> Iterator[str]:
        blank = {"index": index, **self.blank_chunk, "logprobs": None, "finish_reason": None}
        yield self._chunk_start
        yield from json_pieces(blank | choice)
        yield "]}\n\n"

    def _ending(self, events: list[Event]) -> Json:
        ending: Json = {}
        for event in events:
            match event:
                case Finish(reason):
                    is_function = reason == "tool_calls" and self.request.uses_functions
                    ending["finish_reason"] = "function_call" if is_function else reason
                case Logprobs(of_prompt=True) if self.request.lists_prompt_logprobs:
                    ending["prompt_logprobs"] = chat_layout(event, self.tokenizer)
        return ending


def _usage_fields(usage: Usage) -> Json:
    counts = {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
    return {"usage": counts} | ({"metrics": dataclasses.asdict(usage.metrics)} if usage.metrics else {})


def chat_layout(scores: Iterable[TokenScore], tokenizer: Tokenizer) -> Iterator[Json]:
    """The layout of chats: an entry for each token."""

    def entry(token_id: int, logprob: float | None) -> Json:
        return {
            "token": tokenizer.token_text(token_id),
            "logprob": _finite(logprob),
            "bytes": list(tokenizer.token_bytes(token_id)),
        }

    for token_id, logprob, others in scores:
        yield entry(token_id, logprob) | {"top_logprobs": [entry(*other) for other in (others or {}).items()]}


def text_layout(
    runs: Sequence[Iterable[TokenScore]], offsets: Iterable[int], tokenizer: Tokenizer
) -> dict[str, Iterator[Any]]:
    """The layout of completions. `runs` are joined, and each must allow several passes."""
    return {
        "tokens": (tokenizer.token_text(scored.token_id) for scored in chain(*runs)),
        "token_logprobs": (_finite(scored.logprob) for scored in chain(*runs)),
        "top_logprobs": (_by_text(scored, tokenizer) for scored in chain(*runs)),
        "text_offset": iter(offsets),
    }


class TextOffsets:
    """Finds where tokens begin, in characters, in the text that was made from them.

    Tokens that share a character all begin at it. Those past the text's end, such as a stop string's, begin
    at that end.
    """

    def __init__(self, tokenizer: Tokenizer, start: int = 0, *, shows_special: bool = False) -> None:
        self._tokenizer = tokenizer
        self._start = start
        self._hidden = frozenset() if shows_special else tokenizer.special_ids
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = ""  # the first characters that the tokens spell
        self._spelled = 0  # how many they spell in all
        self._shown = 0  # how many the text has
        self._dropped = 0  # 1 if the text lacks the space that SentencePiece puts before a first word
        self._waiting = array("q")

    def add(self, token_ids: Iterable[int], text: str, *, last: bool) -> "array[int]":
        """Takes more tokens and more text. Gives the offsets of the tokens that the text has now reached."""
        self._waiting.extend(map(self._spell, token_ids))
        if text and not self._shown and self._head.startswith(" "):
            self._dropped = int(not self._head.startswith(text[: len(self._head)]))
        self._shown += len(text)
        end = len(self._waiting) if last else bisect_right(self._waiting, self._shown + self._dropped)
        reached, self._waiting = self._waiting[:end], self._waiting[end:]
        return array("q", (self._start + min(max(at - self._dropped, 0), self._shown) for at in reached))

    def _spell(self, token_id: int) -> int:
        spelled = b"" if token_id in self._hidden else self._tokenizer.token_bytes(token_id)
        # Its first byte is part of a character still to be completed, or else of the last one so far.
        text = self._decoder.decode(spelled[:1])
        at = self._spelled + len(text) - bool(text and not self._decoder.getstate()[0])
        text += self._decoder.decode(spelled[1:])
        self._spelled += len(text)
        if len(self._head) < _HEAD_CHARS:
            self._head += text
        return at


def _by_text(scored: TokenScore, tokenizer: Tokenizer) -> dict[str, float | None] | None:
    """This layout lists the chosen token among the alternatives, even when it is not a top one."""
    if scored.logprob is None:
        return None
    listed: dict[str, float | None] = {}
    for token_id, logprob in (*(scored.alternatives or {}).items(), (scored.token_id, scored.logprob)):
        # Parts of characters all show as U+FFFD. Harnesses look for the maximum, so the best one stays.
        listed.setdefault(tokenizer.token_text(token_id), _finite(logprob))
    return listed


def _finite(logprob: float | None) -> float | None:
    return logprob if logprob is None or logprob > _IMPOSSIBLE else _IMPOSSIBLE
