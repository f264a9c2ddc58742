"""OpenAI's `/v1/chat/completions`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import ClassVar

from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import Event, Finish, Logprobs, Reasoning, Text
from fleetwing.protocols.openai.bodies import ChatBody
from fleetwing.protocols.openai.messages import input_of
from fleetwing.protocols.openai.replies import OpenAIProtocol, chat_layout
from fleetwing.results import ToolCall


class ChatProtocol(OpenAIProtocol):
    """Chat completions: a choice is a message, which a stream sends as deltas."""

    operation = "complete_chat"
    body = ChatBody
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"
    blank_chunk: ClassVar[Json] = {"delta": {}}
    text_chunk = '"delta":{"content":%s}'

    def __post_init__(self) -> None:
        super().__post_init__()
        self._held_calls: defaultdict[int, list[ToolCall]] = defaultdict(list)  # fragments, by choice

    def stream_start(self) -> Iterator[str]:
        for index in range(self.request.params.n):
            yield from self._chunk(index, {"delta": {"role": "assistant", "content": ""}})

    def _whole_content(self, index: int, events: list[Event]) -> Json:
        texts, calls, scores = _gather(events)
        message = {"role": "assistant", "content": None if calls else "", "refusal": None} | texts
        if calls:
            message |= self._calls_field(list(map(self._call, calls)))
        logprobs = scores and {"content": chat_layout(scores, self.tokenizer), "refusal": None}
        return {"message": message, "logprobs": logprobs}

    def _chunk_content(self, index: int, events: list[Event]) -> Json:
        delta, calls, scores = _gather(events)
        if self.request.custom_tools:  # Their input cannot be read from a fragment, so calls go out whole.
            self._held_calls[index] += calls
            calls = _joined(self._held_calls.pop(index)) if events and isinstance(events[-1], Finish) else []
        if calls:
            delta |= self._calls_field(list(map(self._call_fragment, calls)))
        choice = {"delta": delta} if delta else {}
        if scores and scores.token_ids:
            choice["logprobs"] = {"content": list(chat_layout(scores, self.tokenizer)), "refusal": None}
        return choice

    def _call(self, call: ToolCall) -> Json:
        if call.name in self.request.custom_tools:
            kind, given = "custom", {"input": input_of(call.arguments)}
        else:
            kind, given = "function", {"arguments": call.arguments}
        return {"id": call.id, "type": kind, kind: {"name": call.name, **given}}

    def _call_fragment(self, call: ToolCall) -> Json:
        # Clients join every string that they are sent, so the id and name go out only once.
        fragment = self._call(call) if call.name else {"function": {"arguments": call.arguments}}
        return {"index": call.index, **fragment}

    def _calls_field(self, calls: list[Json]) -> Json:
        """The key of a message or a delta that holds its calls."""
        if not self.request.uses_functions:
            return {"tool_calls": calls}
        arguments = "".join(call["function"]["arguments"] for call in calls)  # fragments of the one call
        return {"function_call": calls[0]["function"] | {"arguments": arguments}}


def _gather(events: list[Event]) -> tuple[Json, list[ToolCall], Logprobs | None]:
    """A message's text fields, its calls, and the scores of its tokens."""
    texts: Json = {}
    calls, scores = [], None
    for event in events:
        match event:
            case Reasoning(text):
                texts["reasoning_content"] = text
            case Text(text):
                texts = {"content": text} | texts
            case ToolCall():
                calls.append(event)
            case Logprobs(of_prompt=False):
                scores = event
    return texts, calls, scores


def _joined(fragments: list[ToolCall]) -> list[ToolCall]:
    runs = (list(run) for _, run in groupby(fragments, key=lambda call: call.index))
    return [replace(run[0], arguments="".join(call.arguments for call in run)) for run in runs]
