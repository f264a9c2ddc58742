"""The replies of `/v1/messages`: a message, the events that build one up, and Anthropic's errors."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from fleetwing.protocols.anthropic.body import MessagesBody, MessagesRequest, messages_validator
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.opaque import as_opaque
from fleetwing.protocols.common.protocol import (
    ApiProtocol,
    Event,
    Finish,
    HttpError,
    Update,
    Usage,
    arguments_of,
    typed_event,
)
from fleetwing.protocols.common.segments import Segment, SegmentedProtocol

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
# For each kind of segment: the type of its deltas, and their key.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@dataclass
class MessagesProtocol(SegmentedProtocol):
    """Messages: each segment is a content block."""

    request: MessagesRequest
    operation, body, id_header = "create_message", MessagesBody, "request-id"
    validator = staticmethod(messages_validator)

    @staticmethod
    def api_key(headers: Mapping[str, str]) -> str:
        return ApiProtocol.api_key(headers) or headers.get("x-api-key", "").strip()

    @staticmethod
    def error_body(error: HttpError) -> Json:
        kind = "api_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
        # Claude Code compacts its history when it sees these words.
        lead = "prompt is too long: " if error.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": f"{lead}{error}"}}

    def whole_reply(self, choices: Iterator[Update], usage: Usage) -> Json:
        [(_, events)] = choices
        self._take_whole(events)
        content = [self._block(segment, is_done=True) for segment in self.segments]
        return self._message(content, self._ending(events, usage), usage)

    def stream_start(self) -> Iterator[str]:
        unended = {"stop_reason": None, "stop_sequence": None}
        yield typed_event(
            "message_start", message=self._message([], unended, Usage(self.prompt_tokens, 0, 0))
        )

    def stream_heartbeat(self) -> str:
        return typed_event("ping")

    def stream_end(self, choices: Iterator[Update], usage: Usage) -> Iterator[str]:
        [(_, events)] = choices
        yield typed_event("message_delta", delta=self._ending(events, usage), usage=_usage_fields(usage))
        yield typed_event("message_stop")

    def stream_error(self, error: HttpError) -> str:
        return typed_event("error", error=self.error_body(error)["error"])

    def _opened(self, segment: Segment) -> Iterator[str]:
        block = self._block(segment, is_done=False)
        yield typed_event("content_block_start", index=segment.index, content_block=block)

    def _grew(self, segment: Segment, piece: str) -> Iterator[str]:
        if not (segment.kind == "reasoning" and self.request.omits_thinking):
            yield _delta(segment, *_DELTAS[segment.kind], piece)

    def _closed(self, segment: Segment) -> Iterator[str]:
        if segment.kind == "reasoning":
            yield _delta(segment, "signature_delta", "signature", self._signature(segment))
        yield typed_event("content_block_stop", index=segment.index)

    def _block(self, segment: Segment, *, is_done: bool) -> Json:
        if segment.kind == "text":
            return {"type": "text", "text": segment.text}
        if segment.kind == "reasoning":
            shown = "" if self.request.omits_thinking else segment.text
            return {"type": "thinking", "thinking": shown, "signature": self._signature(segment) * is_done}
        call = segment.call
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_of(call) or {}}

    def _signature(self, segment: Segment) -> str:
        """Clients drop a block that has none."""
        return as_opaque(segment.text if self.request.omits_thinking else "")

    def _message(self, content: list[Json], ending: Json, usage: Usage) -> Json:
        head = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return {**head, "content": content, **ending, "usage": _usage_fields(usage)}

    def _ending(self, events: list[Event], usage: Usage) -> Json:
        finish = events[-1]
        assert isinstance(finish, Finish)
        if finish.reason == "length":
            is_as_asked = self.request.prompt_only or usage.generated_tokens == self.request.params.max_tokens
            reason = "max_tokens" if is_as_asked else "model_context_window_exceeded"
        elif finish.reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if finish.stop_string else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": finish.stop_string if reason == "stop_sequence" else None,
        }


def model_fields(card: Json) -> Json:
    """What Anthropic's clients read of an entry of `/v1/models`, from OpenAI's entry."""
    return {
        "type": "model",
        "display_name": card["id"],
        "created_at": datetime.fromtimestamp(card["created"], UTC).isoformat(),
        "lifecycle": "active",
        "max_input_tokens": card["max_model_len"],
    }


def _delta(segment: Segment, kind: str, key: str, piece: str) -> str:
    return typed_event("content_block_delta", index=segment.index, delta={"type": kind, key: piece})


def _usage_fields(usage: Usage) -> Json:
    """Here `input_tokens` leaves out those that came from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": usage.cached_tokens,
        "output_tokens": usage.generated_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }
