"""What a wire protocol is: the only code that knows the shape of one API's JSON.

A protocol parses a body into a `GenerationRequest`, and writes the reply, streamed or whole, from typed
events. It also words errors and frames its stream. Whoever uses it, the server's handler or a batch file,
does the rest: keys, limits, cache scopes and the engine.

A reply has one or more choices: choice `i` of prompt `p` has the index `p * n + i`. An `Update` gives one
choice some events, in the order reasoning, text, tool calls, log-probabilities, finish. A stream has an
update for each token, and a whole reply one for each choice. The `Usage` comes last.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import ClassVar, NamedTuple, Self

from fleetwing.errors import FleetwingError, RequestError
from fleetwing.frontend.inputs import ChatOptions
from fleetwing.frontend.text.infill import Infill
from fleetwing.frontend.text.tokenizer import Tokenizer
from fleetwing.params import SamplingParams
from fleetwing.protocols.common.chat_builder import without_message_paths
from fleetwing.protocols.common.json_text import Json, json_pieces, to_json
from fleetwing.protocols.common.store import ScopedStore
from fleetwing.protocols.common.validation import FieldError, JsonObject, Validator
from fleetwing.results import Delta, FinishReason, Metrics, Output, Result, ToolCall


@dataclass(slots=True)
class Reasoning:
    """More of a choice's reasoning. It is never empty."""

    text: str


@dataclass(slots=True)
class Text:
    """More of a choice's answer. It is never empty."""

    text: str


class TokenScore(NamedTuple):
    """A token with its log-probability, and the likeliest tokens in its place."""

    token_id: int
    logprob: float | None  # None for a prompt's first token
    alternatives: dict[int, float] | None  # best first


@dataclass(slots=True)
class Logprobs:
    """The scores of a choice's latest tokens, or of its whole prompt. They can be iterated many times."""

    token_ids: Sequence[int]
    logprobs: Iterable[float | None]
    alternatives: Iterable[dict[int, float] | None] | None
    of_prompt: bool = False

    def __iter__(self) -> Iterator[TokenScore]:
        return map(TokenScore, self.token_ids, self.logprobs, self.alternatives or repeat(None))


@dataclass(slots=True)
class Finish:
    """The end of a choice. A failed or cancelled one has none: the protocol is given an error instead."""

    reason: FinishReason
    stop_string: str | None = None  # that ended it. A stream has it only in the whole choice, at the end.


@dataclass(slots=True)
class Usage:
    """The token counts of a reply, over all its prompts and choices."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reasoning_tokens: int = 0  # among the generated
    metrics: Metrics | None = None  # of a lone prompt, on the server


# In a stream, a `ToolCall` is a fragment, and only a call's first has its id and name.
Event = Reasoning | Text | ToolCall | Logprobs | Finish
Update = tuple[int, list[Event]]  # a choice's index, and its events
RawPrompt = str | list[int] | Infill  # one that no chat template is applied to


class HttpError(FleetwingError):
    """A fault with its HTTP status, for a protocol to word. `param` is the field to blame, if one is."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param, self.headers = status, code, param, headers


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What a body asks of the model, in no protocol's terms. It has either messages or prompts.

    A protocol keeps the options that only its own replies read in a subclass.
    """

    has_bodys_messages: ClassVar[bool] = False  # A path into `messages` is then one into the body.

    params: SamplingParams
    messages: list[Json] = field(default_factory=list)  # as `LLM.chat` takes them, which is OpenAI's form
    chat_options: ChatOptions = field(default_factory=ChatOptions)
    prompts: list[RawPrompt] = field(default_factory=list)
    model: str | None = None
    stream: bool = False
    echo: bool = False  # the reply repeats each prompt
    prompt_only: bool = False  # `max_tokens` is 0. The engine always samples a token, which no event shows
    lists_prompt_logprobs: bool = False  # by themselves, and not only as part of an echo
    hides_reasoning: bool = False
    thinking_cap: int | None = None  # a `thinking_budget` that a model which cannot think meets as it is
    keep_alive: float | None = None  # seconds for which its model may then lie idle, if not the server's

    def with_adapter(self, name: str) -> Self:
        """The request, for a `model` that names an adapter."""
        return replace(self, params=replace(self.params, adapter=named_adapter(name, self.params.adapter)))

    def in_cache_scope(self, scope: str) -> Self:
        """The request of a server's client, whose own salt can narrow its scope but never leave it."""
        salt, user = f"{scope}:{self.params.cache_salt or ''}", self.params.cache_user or ""
        return replace(self, params=replace(self.params, cache_salt=salt, cache_user=user))

    @contextmanager
    def wording_errors(self) -> Iterator[None]:
        """Keeps an error in the block from blaming a field that the body does not have."""
        try:
            yield
        except RequestError as error:
            if not self.has_bodys_messages:
                error.args = (without_message_paths(str(error), self.messages),)
            raise

    def stream_updates(self, deltas: Iterable[tuple[int, Delta]]) -> Iterator[Update]:
        """An update for each delta, which comes with the number of its prompt."""
        for number, delta in deltas:
            if delta.finish_reason not in ("error", "cancelled"):
                yield number * self.params.n + delta.index, self._events(delta, delta.result)

    def whole_updates(self, results: Sequence[Result]) -> Iterator[Update]:
        """An update for each choice, from a result for each prompt."""
        for number, result in enumerate(results):
            for index, output in enumerate(result.outputs):
                yield number * self.params.n + index, self._events(output, result)

    def usage(self, results: Sequence[Result]) -> Usage:
        outputs = [] if self.prompt_only else [output for result in results for output in result.outputs]
        return Usage(
            prompt_tokens=sum(len(result.prompt_token_ids) for result in results),
            cached_tokens=sum(result.num_cached_tokens for result in results),
            generated_tokens=sum(len(output.token_ids) for output in outputs),
            reasoning_tokens=sum(output.num_reasoning_tokens for output in outputs),
        )

    def _events(self, part: Delta | Output, result: Result | None) -> list[Event]:
        if self.prompt_only:
            scores: list[float] | None = None if part.logprobs is None else []
            part = Delta(
                text="", token_ids=[], logprobs=scores, finish_reason=part.finish_reason and "length"
            )
        events: list[Event] = []
        if part.reasoning and not self.hides_reasoning:
            events.append(Reasoning(part.reasoning))
        if part.text:
            events.append(Text(part.text))
        events += part.tool_calls
        if part.logprobs is not None:
            events.append(Logprobs(part.token_ids, part.logprobs, part.top_logprobs))
        if result and result.prompt_logprobs is not None:
            scored = result.prompt_token_ids, result.prompt_logprobs, result.prompt_top_logprobs
            events.append(Logprobs(*scored, of_prompt=True))
        if part.finish_reason:
            stop = part.stop_reason if isinstance(part, Output) else None
            events.append(Finish(part.finish_reason, stop if isinstance(stop, str) else None))
        return events


@dataclass(frozen=True, kw_only=True)
class LoadRequest(GenerationRequest):
    """A request with no prompt, which only loads its model. With a `keep_alive` of 0 it unloads it."""

    reply: Json


class RequestBody(JsonObject):
    """The schema of a protocol's body."""

    @abstractmethod
    def request(self) -> GenerationRequest:
        """What the body asks for. Raises `RequestError` if its fields conflict."""

    def request_with(self, store: ScopedStore) -> GenerationRequest:
        """The same on a server, where a body may go on from what its client has stored."""
        return self.request()


@dataclass
class ApiProtocol(ABC):
    """One API for generation. The class reads requests and words errors; an instance writes one reply.

    A reply can be far larger than its request, so it is made only as it is read: a stream as any number of
    pieces of text, and a whole reply as JSON in which an iterator stands for a list.
    """

    operation: ClassVar[str]  # its name in `/openapi.json`
    body: ClassVar[type[RequestBody]]
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    id_header: ClassVar[str] = "x-request-id"  # where its clients look for a request's id

    request: GenerationRequest  # one that `body` gave
    id: str
    base_model: str
    tokenizer: Tokenizer
    prompt_tokens: int = 0  # for a stream that tells them at its start

    @property
    def model(self) -> str:
        return self.request.params.adapter or self.base_model

    @staticmethod
    def api_key(headers: Mapping[str, str]) -> str:
        """The key that a client has sent, or an empty string."""
        scheme, _, key = headers.get("authorization", "").partition(" ")
        return key.strip() if scheme.lower() == "bearer" else ""

    @staticmethod
    @abstractmethod
    def validator() -> Validator:
        """A new validator for `body`, which knows the keys that this API refuses."""

    @staticmethod
    @abstractmethod
    def error_body(error: HttpError) -> Json: ...

    @abstractmethod
    def whole_reply(self, choices: Iterator[Update], usage: Usage) -> Json: ...

    @abstractmethod
    def stream_start(self) -> Iterator[str]: ...

    @abstractmethod
    def stream_update(self, index: int, events: list[Event]) -> Iterable[str]: ...

    @abstractmethod
    def stream_heartbeat(self) -> str:
        """A piece that adds nothing to the reply, but that this API's clients count as a sign of life."""

    @abstractmethod
    def stream_end(self, choices: Iterator[Update], usage: Usage) -> Iterator[str]:
        """The last pieces of a stream. `choices` has each choice again, whole."""

    @abstractmethod
    def stream_error(self, error: HttpError) -> str:
        """What ends a stream that has failed, in place of `stream_end`."""

    def reply_object(self, results: Sequence[Result]) -> Json:
        """The whole reply in memory, with no iterator left in it, as a batch file records it."""
        reply = self.whole_reply(self.request.whole_updates(results), self.request.usage(results))
        return dict(json.loads("".join(json_pieces(reply))))


def named_adapter(model: str, adapter: str | None) -> str:
    """The adapter of a body whose `model` names one, and which may have an `adapter` too."""
    if adapter not in (None, model):
        raise FieldError("adapter", f"differs from the adapter that model names, {model!r}; keep one")
    return model


def server_sent_event(body: Json) -> str:
    return f"data: {to_json(body)}\n\n"


def typed_event(kind: str, **fields: object) -> str:
    """A server-sent event that has its type both as its name and in its body."""
    return f"event: {kind}\n{server_sent_event({'type': kind, **fields})}"


def text_of(events: Iterable[Event]) -> str:
    return "".join(event.text for event in events if isinstance(event, Text))


def arguments_of(call: ToolCall) -> Json | None:
    """A call's arguments as an object, or None if they were cut short."""
    try:  # A body's rules would lose a whole call over a key that the model wrote twice.
        return dict(json.loads(call.arguments, parse_float=_float_or_literal))
    except (ValueError, RecursionError):
        return None


def _float_or_literal(literal: str) -> float | str:
    return number if math.isfinite(number := float(literal)) else literal


def spell(token_ids: Iterable[int], tokenizer: Tokenizer) -> str:
    """The text of some tokens, with special tokens spelled out."""
    spelled = bytearray()  # Joining would take 80 bytes more for each token.
    for token_id in token_ids:
        spelled += tokenizer.token_bytes(token_id)
    return spelled.decode(errors="replace")
