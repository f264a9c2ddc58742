"""The replies of `/v1/responses`: a response object, and the events that build one up."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.opaque import as_opaque
from fleetwing.protocols.common.protocol import (
    Event,
    HttpError,
    Logprobs,
    Update,
    Usage,
    arguments_of,
    typed_event,
)
from fleetwing.protocols.common.segments import Segment, SegmentedProtocol
from fleetwing.protocols.openai.messages import input_of
from fleetwing.protocols.openai.replies import OpenAIProtocol, chat_layout
from fleetwing.protocols.responses.body import ResponsesBody, ResponsesRequest, responses_validator
from fleetwing.protocols.responses.history import RESPONSE_PREFIX, item_id

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
    "tool_search_call": "tsc",
}
# For each type of part: the stem of its own events, that of its text's events, and the key of its index.
_PART_EVENTS = {
    "output_text": ("content_part", "output_text", "content_index"),
    "reasoning_text": ("content_part", "reasoning_text", "content_index"),
    "summary_text": ("reasoning_summary_part", "reasoning_summary_text", "summary_index"),
}


@dataclass
class ResponsesProtocol(SegmentedProtocol):
    """Responses: each segment is an output item, and one of text or reasoning has a single part."""

    request: ResponsesRequest
    operation, body = "create_response", ResponsesBody
    validator = staticmethod(responses_validator)
    error_body = staticmethod(OpenAIProtocol.error_body)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._created = int(time.time())
        self._numbers = count()
        self._output: list[Json] = []  # the items that are done
        self._scores: list[Json] = []  # of the tokens since the last text item
        self._scores_sent = 0

    def whole_reply(self, choices: Iterator[Update], usage: Usage) -> Json:
        [(_, events)] = choices
        self._take_whole(events)
        return self._finished(usage)

    def stream_start(self) -> Iterator[str]:
        yield self._event("response.created", response=self._response("in_progress"))
        yield self.stream_heartbeat()

    def stream_update(self, index: int, events: list[Event]) -> Iterator[str]:
        for event in events:
            if isinstance(event, Logprobs):
                self._scores += chat_layout(event, self.tokenizer)
        return super().stream_update(index, events)

    def stream_heartbeat(self) -> str:
        return self._event("response.in_progress", response=self._response("in_progress"))

    def stream_end(self, choices: Iterator[Update], usage: Usage) -> Iterator[str]:
        response = self._finished(usage)
        yield self._event(f"response.{response['status']}", response=response)

    def stream_error(self, error: HttpError) -> str:
        """Codex reads the first event, and OpenAI's client raises only at an `error` key, in the second."""
        body = self.error_body(error)
        fault = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        failed = self._event("response.failed", response=self._response("failed") | {"error": fault})
        return failed + self._event("error", code=error.code, message=str(error), param=error.param, **body)

    def _opened(self, segment: Segment) -> Iterator[str]:
        item = self._item(segment, is_done=False)
        yield self._event("response.output_item.added", output_index=segment.index, item=item)
        if segment.kind != "call":
            part: Json = self._part(segment) | ({"logprobs": []} if segment.kind == "text" else {})
            stem, _, index_key = _PART_EVENTS[part["type"]]
            yield self._item_event(f"{stem}.added", segment, **{index_key: 0}, part=part)

    def _grew(self, segment: Segment, piece: str) -> Iterator[str]:
        if segment.kind != "call":
            _, stem, index_key = _PART_EVENTS[self._part_type(segment)]
            fields: Json = {index_key: 0, "delta": piece}
            if segment.kind == "text":
                fields["logprobs"], self._scores_sent = self._scores[self._scores_sent :], len(self._scores)
            yield self._item_event(f"{stem}.delta", segment, **fields)
        elif self._item_type(segment) == "function_call":  # The others' input cannot be read from a piece.
            yield self._item_event("function_call_arguments.delta", segment, delta=piece)

    def _closed(self, segment: Segment) -> Iterator[str]:
        item = self._item(segment, is_done=True)
        match item:
            case {"type": "function_call", "name": name, "arguments": arguments}:
                yield self._item_event(
                    "function_call_arguments.done", segment, name=name, arguments=arguments
                )
            case {"type": "custom_tool_call", "input": text}:
                yield self._item_event("custom_tool_call_input.delta", segment, delta=text)
                yield self._item_event("custom_tool_call_input.done", segment, input=text)
            case {"content": [part]} | {"summary": [part]}:
                part_stem, text_stem, index_key = _PART_EVENTS[part["type"]]
                whole = {key: part[key] for key in ("text", "logprobs") if key in part}
                yield self._item_event(f"{text_stem}.done", segment, **{index_key: 0}, **whole)
                yield self._item_event(f"{part_stem}.done", segment, **{index_key: 0}, part=part)
        if segment.kind == "text":
            self._scores, self._scores_sent = [], 0
        self._output.append(item)
        yield self._event("response.output_item.done", output_index=segment.index, item=item)

    def _item(self, segment: Segment, *, is_done: bool) -> Json:
        kind = self._item_type(segment)
        status = ("incomplete" if segment.is_cut else "completed") if is_done else "in_progress"
        item = {"type": kind, "id": self._item_id(segment), "status": status}
        if segment.kind == "call":
            return item | self._call_fields(segment)
        parts = [self._part(segment)] if is_done else []
        if segment.kind == "text":
            return item | {"role": "assistant", "content": parts}
        places: Json = {"summary": parts} if self.request.as_summary else {"summary": [], "content": parts}
        if self.request.seals_reasoning and is_done:
            places["encrypted_content"] = as_opaque(segment.text)
        return item | places

    def _call_fields(self, segment: Segment) -> Json:
        call = segment.call
        offer = self.request.offers[call.name]
        if offer.item_type == "tool_search_call":
            return {"call_id": call.id, "execution": "client", "arguments": arguments_of(call) or {}}
        is_custom = offer.item_type == "custom_tool_call"
        given = {"input": input_of(call.arguments)} if is_custom else {"arguments": call.arguments}
        group = {"namespace": offer.namespace} if offer.namespace else {}
        return {"call_id": call.id, "name": offer.name, **group, **given}

    def _part(self, segment: Segment) -> Json:
        notes = {"annotations": [], "logprobs": self._scores} if segment.kind == "text" else {}
        return {"type": self._part_type(segment), "text": segment.text, **notes}

    def _part_type(self, segment: Segment) -> str:
        if segment.kind == "text":
            return "output_text"
        return "summary_text" if self.request.as_summary else "reasoning_text"

    def _item_type(self, segment: Segment) -> str:
        if segment.start:
            return self.request.offers[segment.start.name].item_type
        return "message" if segment.kind == "text" else "reasoning"

    def _item_id(self, segment: Segment) -> str:
        return item_id(_ID_PREFIXES[self._item_type(segment)], self.id, segment.index)

    def _item_event(self, kind: str, segment: Segment, **fields: object) -> str:
        place = {"item_id": self._item_id(segment), "output_index": segment.index}
        return self._event(f"response.{kind}", **place, **fields)

    def _event(self, kind: str, **fields: object) -> str:
        # A whole reply runs through the same steps, and has no use for their text.
        return typed_event(kind, sequence_number=next(self._numbers), **fields) if self.request.stream else ""

    def _response(self, status: str) -> Json:
        return {
            "id": RESPONSE_PREFIX + self.id,
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.model,
            "output": self._output,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": None,
            "store": self.request.history.store is not None,
            **self.request.echoed,
        }

    def _finished(self, usage: Usage) -> Json:
        """The last state of the response. It is stored first, as the client may go on from it at once."""
        response = self._response("incomplete" if self.segments[-1].is_cut else "completed")
        response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        }
        return response | {"store": self.request.history.save(response)}
