"""The replies of `/api/chat` and `/api/generate`: one object, or a stream of them, each on a line."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from fleetwing.protocols.common.json_text import Json, to_json
from fleetwing.protocols.common.protocol import (
    ApiProtocol,
    Event,
    Finish,
    HttpError,
    Logprobs,
    Reasoning,
    Update,
    Usage,
    arguments_of,
    text_of,
)
from fleetwing.protocols.ollama.bodies import OllamaChatBody, OllamaGenerateBody, now, ollama_validator
from fleetwing.protocols.ollama.context import as_context
from fleetwing.protocols.openai.replies import chat_layout
from fleetwing.results import Metrics, ToolCall


@dataclass
class OllamaProtocol(ApiProtocol):
    """The envelope of an Ollama reply. A subclass places the content."""

    stream_type = "application/x-ndjson"
    validator = staticmethod(ollama_validator)

    @staticmethod
    def error_body(error: HttpError) -> Json:
        return {"error": str(error)}

    def whole_reply(self, choices: Iterator[Update], usage: Usage) -> Json:
        [(_, events)] = choices
        return self._object(events) | self._ending(events, usage)

    def stream_start(self) -> Iterator[str]:
        return iter(())

    def stream_update(self, index: int, events: list[Event]) -> Iterator[str]:
        # No call is ever required here, so each comes whole.
        if any(not isinstance(event, Finish) for event in events):
            yield _line(self._object(events))

    def stream_heartbeat(self) -> str:
        return _line(self._object([]))

    def stream_end(self, choices: Iterator[Update], usage: Usage) -> Iterator[str]:
        [(_, events)] = choices
        yield _line(self._object([]) | self._ending(events, usage))

    def stream_error(self, error: HttpError) -> str:
        return _line(self.error_body(error))

    @abstractmethod
    def _content(self, text: str, thinking: Json, calls: list[ToolCall]) -> Json: ...

    def _object(self, events: list[Event]) -> Json:
        thinking = next(({"thinking": event.text} for event in events if isinstance(event, Reasoning)), {})
        content = self._content(text_of(events), thinking, [e for e in events if isinstance(e, ToolCall)])
        for event in events:
            if isinstance(event, Logprobs) and event.token_ids:
                content["logprobs"] = list(chat_layout(event, self.tokenizer))
        # Clients match a reply to its model by the name that they sent.
        return {"model": self.request.model or self.model, "created_at": now(), **content, "done": False}

    def _ending(self, events: list[Event], usage: Usage) -> Json:
        times = usage.metrics or Metrics()
        return {
            "done": True,
            "done_reason": "length" if Finish("length") in events else "stop",
            "total_duration": _nanoseconds(times.first_token_seconds + times.decode_seconds),
            "load_duration": _nanoseconds(times.queue_seconds),
            "prompt_eval_count": usage.prompt_tokens,
            "prompt_eval_duration": _nanoseconds(times.first_token_seconds - times.queue_seconds),
            "eval_count": usage.generated_tokens,
            "eval_duration": _nanoseconds(times.decode_seconds),
        }


class OllamaChatProtocol(OllamaProtocol):
    """`/api/chat`: the content is a message."""

    operation, body = "ollama_chat", OllamaChatBody

    def _content(self, text: str, thinking: Json, calls: list[ToolCall]) -> Json:
        written = [
            {"id": call.id, "function": {"index": call.index, "name": call.name, "arguments": arguments}}
            for call in calls
            if (arguments := arguments_of(call)) is not None
        ]
        called = {"tool_calls": written} if written else {}
        return {"message": {"role": "assistant", "content": text, **thinking, **called}}


class OllamaGenerateProtocol(OllamaProtocol):
    """`/api/generate`: the content is a text, and the end has the `context` for the next turn."""

    operation, body = "ollama_generate", OllamaGenerateBody

    def _content(self, text: str, thinking: Json, calls: list[ToolCall]) -> Json:
        return {"response": text, **thinking}

    def _ending(self, events: list[Event], usage: Usage) -> Json:
        ending, asked = super()._ending(events, usage), self.request.messages
        if asked:
            ending["context"] = as_context([*asked, {"role": "assistant", "content": text_of(events)}])
        return ending


def _nanoseconds(seconds: float) -> int:
    return max(round(seconds * 1e9), 1)  # Clients divide by it.


def _line(body: Json) -> str:
    return f"{to_json(body)}\n"
