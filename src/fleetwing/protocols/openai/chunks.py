"""Deltas as the server-sent events of an OpenAI stream."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby

from fleetwing.protocols.common.json_text import json_pieces, to_json
from fleetwing.protocols.openai.logprobs import (
    TextOffsets,
    TokenScore,
    chat_layout,
    generated_scores,
    text_layout,
)
from fleetwing.protocols.openai.responses import Json, Responder
from fleetwing.results import Delta, Result, ToolCall

DONE = "data: [DONE]\n\n"


def event(body: Json) -> str:
    return f"data: {to_json(body)}\n\n"


class ChunkWriter:
    """Each method gives any number of whole events, in pieces that are made only as they are read."""

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._query = query = responder.query
        self._header = responder.header | ({"object": "chat.completion.chunk"} if query.messages else {})
        # All that comes before a choice is the same in every event, so it is serialized once.
        constant = self._header | ({"usage": None} if query.stream_usage else {})
        self._start = f'data: {to_json(constant)[:-1]},"choices":['
        self._prompt_length = cache(lambda number: len(responder.prompt_text(number)))
        # For each choice of a completion. A score waits while its token's text is held back.
        self._unsent: dict[int, tuple[TextOffsets, deque[TokenScore]]] = {}
        self._held_calls: defaultdict[int, list[ToolCall]] = defaultdict(list)  # fragments, by choice
        # An echo's scores come first but are known last, so such a choice is sent whole, at the end.
        self._sends_whole = query.prompt_only or (query.echo and query.params.logprobs is not None)

    def opening(self) -> Iterator[str]:
        query, n = self._query, self._query.params.n
        if query.messages:
            for index in range(n):
                yield from self._chunk(index, {"delta": {"role": "assistant", "content": ""}})
        elif query.echo and not self._sends_whole:
            for number in range(len(query.prompts)):
                echo = {"text": self._responder.prompt_text(number)}
                for index in range(number * n, (number + 1) * n):
                    yield from self._chunk(index, echo)

    def delta(self, number: int, delta: Delta) -> Iterable[str]:
        """`number` is that of the prompt."""
        if self._sends_whole:
            return ()
        index = number * self._query.params.n + delta.index
        if delta.text and not (delta.reasoning or delta.tool_calls or delta.logprobs or delta.finish_reason):
            return (self._text_only_chunk(index, delta.text),)
        choice = self._message_part(delta) if self._query.messages else self._text_part(number, index, delta)
        if delta.finish_reason:
            choice["finish_reason"] = self._responder.finish_reason(delta.finish_reason)
        if delta.result:
            choice |= self._responder.extras(delta.result)
        return self._chunk(index, choice) if choice else ()

    def closing(self, results: Sequence[Result], extras: Json) -> Iterator[str]:
        """`extras` go with the usage, if that was asked for."""
        for choice in self._responder.choices(results) if self._sends_whole else ():
            yield from self._chunk(choice["index"], choice)
        if self._query.stream_usage:
            yield event(self._header | {"choices": [], "usage": self._responder.usage(results)} | extras)
        yield DONE

    def _chunk(self, index: int, choice: Json) -> Iterator[str]:
        blank: Json = {"delta": {}} if self._query.messages else {"text": ""}
        yield self._start
        yield from json_pieces({"index": index, **blank, "logprobs": None, "finish_reason": None, **choice})
        yield "]}\n\n"

    def _text_only_chunk(self, index: int, text: str) -> str:
        """Nearly every chunk is one of these, and a string is far quicker to serialize than an object."""
        quoted = to_json(text)
        part = f'"delta":{{"content":{quoted}}}' if self._query.messages else f'"text":{quoted}'
        return f'{self._start}{{"index":{index},{part},"logprobs":null,"finish_reason":null}}]}}\n\n'

    def _message_part(self, delta: Delta) -> Json:
        part: Json = {}
        if delta.text:
            part["content"] = delta.text
        if delta.reasoning and not self._query.hides_reasoning:
            part["reasoning_content"] = delta.reasoning
        if calls := self._whole_calls(delta) if self._query.custom_tools else delta.tool_calls:
            part |= self._responder.calls(list(map(self._call_fragment, calls)))
        choice: Json = {"delta": part} if part else {}
        if delta.logprobs:
            content = list(chat_layout(generated_scores(delta), self._responder.vocabulary))
            choice["logprobs"] = {"content": content, "refusal": None}
        return choice

    def _whole_calls(self, delta: Delta) -> list[ToolCall]:
        """All of a choice's, at its end: a custom tool's input cannot be read from a fragment."""
        self._held_calls[delta.index] += delta.tool_calls
        fragments = self._held_calls.pop(delta.index) if delta.finish_reason else []
        runs = (list(run) for _, run in groupby(fragments, key=lambda call: call.index))
        return [replace(run[0], arguments="".join(call.arguments for call in run)) for run in runs]

    def _call_fragment(self, call: ToolCall) -> Json:
        # Clients join every string that they are sent, so the id and name go out only once.
        fragment = self._responder.call(call) if call.name else {"function": {"arguments": call.arguments}}
        return {"index": call.index, **fragment}

    def _text_part(self, number: int, index: int, delta: Delta) -> Json:
        choice: Json = {"text": delta.text} if delta.text else {}
        if delta.logprobs is None:
            return choice
        vocabulary = self._responder.vocabulary
        if index not in self._unsent:
            self._unsent[index] = TextOffsets(vocabulary, self._prompt_length(number)), deque()
        finder, waiting = self._unsent[index]
        waiting.extend(generated_scores(delta))
        if offsets := finder.add(delta.token_ids, delta.text, last=bool(delta.finish_reason)):
            scores = [waiting.popleft() for _ in offsets]
            layout = text_layout(lambda: scores, offsets, vocabulary)
            choice["logprobs"] = {key: list(items) for key, items in layout.items()}
        return choice
