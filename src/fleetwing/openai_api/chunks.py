"""Deltas as the server-sent events of an OpenAI stream."""

import json
from collections.abc import Sequence

from fleetwing.openai_api.logprobs import chat_layout, generated_scores, text_layout
from fleetwing.openai_api.responses import Json, Responder, tool_call
from fleetwing.results import Delta, Result, ToolCall

DONE = "data: [DONE]\n\n"

# ASCII only: some readers split lines at U+2028, and a message may quote a lone surrogate.
to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":"), check_circular=False).encode


def event(body: Json) -> str:
    return f"data: {to_json(body)}\n\n"


class ChunkWriter:
    """Each method gives any number of whole events."""

    def __init__(self, responder: Responder) -> None:
        self._responder = responder
        self._query = query = responder.query
        self._header = responder.header | ({"object": "chat.completion.chunk"} if query.messages else {})
        # All that comes before a choice is the same in every event, so it is serialized once.
        constant = self._header | ({"usage": None} if query.stream_usage else {})
        self._start = f'data: {to_json(constant)[:-1]},"choices":['
        self._prompts = [responder.prompt_text(number) for number in range(len(query.prompts))]
        self._offsets = [len(text) for text in self._prompts for _ in range(query.params.n)]
        # An echo's scores come first but are known last, so such a choice is sent whole, at the end.
        self._sends_whole = query.prompt_only or (query.echo and query.params.logprobs is not None)

    def opening(self) -> str:
        query, n = self._query, self._query.params.n
        if query.messages:
            role = {"delta": {"role": "assistant", "content": ""}}
            return "".join(self._chunk(index, role) for index in range(n))
        if not query.echo or self._sends_whole:
            return ""
        indices = range(n * len(self._prompts))
        return "".join(self._chunk(index, {"text": self._prompts[index // n]}) for index in indices)

    def delta(self, number: int, delta: Delta) -> str:
        """`number` is that of the prompt."""
        if self._sends_whole:
            return ""
        index = number * self._query.params.n + delta.index
        if delta.text and not (delta.reasoning or delta.tool_calls or delta.logprobs or delta.finish_reason):
            return self._text_only_chunk(index, delta.text)
        choice = self._message_part(delta) if self._query.messages else self._text_part(index, delta)
        if delta.finish_reason:
            choice["finish_reason"] = self._responder.finish_reason(delta.finish_reason)
        if delta.result:
            choice |= self._responder.extras(delta.result)
        return self._chunk(index, choice) if choice else ""

    def closing(self, results: Sequence[Result], extras: Json) -> str:
        """`extras` go with the usage, if that was asked for."""
        choices = self._responder.choices(results) if self._sends_whole else []
        events = [self._chunk(choice["index"], choice) for choice in choices]
        if self._query.stream_usage:
            events.append(
                event(self._header | {"choices": [], "usage": self._responder.usage(results)} | extras)
            )
        return "".join(events) + DONE

    def _chunk(self, index: int, choice: Json) -> str:
        blank: Json = {"delta": {}} if self._query.messages else {"text": ""}
        whole = {"index": index, **blank, "logprobs": None, "finish_reason": None, **choice}
        return f"{self._start}{to_json(whole)}]}}\n\n"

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
        if delta.tool_calls:
            part |= self._responder.calls(list(map(_call_fragment, delta.tool_calls)))
        choice: Json = {"delta": part} if part else {}
        if delta.logprobs:
            content = chat_layout(generated_scores(delta), self._responder.vocabulary)
            choice["logprobs"] = {"content": content, "refusal": None}
        return choice

    def _text_part(self, index: int, delta: Delta) -> Json:
        choice: Json = {"text": delta.text} if delta.text else {}
        if delta.logprobs:
            layout = text_layout(generated_scores(delta), self._responder.vocabulary, self._offsets[index])
            self._offsets[index] += sum(map(len, layout["tokens"]))
            choice["logprobs"] = layout
        return choice


def _call_fragment(call: ToolCall) -> Json:
    # Clients join every string that they are sent, so the id and name go out only once.
    fragment = tool_call(call) if call.name else {"function": {"arguments": call.arguments}}
    return {"index": call.index, **fragment}
