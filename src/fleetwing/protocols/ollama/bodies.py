"""The bodies of `/api/chat` and `/api/generate`, and what each asks of the model."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from fleetwing.frontend.text.infill import Infill
from fleetwing.params import SamplingParams
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.chat_builder import MAX_MESSAGES, ChatBuilder, image_part, text_part
from fleetwing.protocols.common.generation_body import GenerationBody
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import GenerationRequest, LoadRequest
from fleetwing.protocols.common.template_fields import TemplateFields
from fleetwing.protocols.common.validation import (
    FieldError,
    Items,
    JsonObject,
    Limit,
    TopLogprobs,
    Translation,
    Unsupported,
    Validator,
)
from fleetwing.protocols.ollama.context import from_context
from fleetwing.protocols.ollama.keep_alive import KeepAlive
from fleetwing.protocols.openai.messages import PastToolCall, Tools

_UNSUPPORTED = dialects.UNSUPPORTED_WITH_ONE_CHOICE | {
    "template": Unsupported("a template in a request", instead='"raw": true, with a prompt that is complete'),
    "tool_choice": Unsupported("tool_choice on this route", ("auto",), "/v1/chat/completions"),
    "messages": Unsupported("messages on this route", instead="/api/chat"),
    "tools": Unsupported("tools on this route", instead="/api/chat"),
    "prompt": Unsupported("a prompt on this route", instead="/api/generate"),
}


def _format(value: Any, body: Json) -> Json:
    """Elsewhere a `format` of another shape may be the user's own key. Here it can only be a mistake."""
    if (translated := dialects.GENERATION["format"](value, body)) is None:
        raise ValueError('should be "json" or a JSON Schema')
    return translated


_TRANSLATIONS: dict[str, Translation] = {
    **dialects.respelled(dialects.GENERATION, "max_tokens", "num_predict"),
    **dialects.CONVERSATION,
    "format": _format,
}


def now() -> str:
    return datetime.now(UTC).isoformat().replace("+00:00", "Z")


def _said(text: str, images: list[str] | None) -> list[Json]:
    """Images go before the text, as in Ollama. Some clients send a whole data URL."""
    urls = (each if each.startswith("data:") else f"data:;base64,{each}" for each in images or ())
    return [*map(image_part, urls), text_part(text)]


class OllamaMessage(JsonObject):
    """One of a body's messages."""

    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: role.lower() if isinstance(role, str) else role),
    ]
    content: str = ""
    thinking: str = ""
    images: Items[str] | None = None
    tool_calls: Items[PastToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class OllamaBody(GenerationBody, TemplateFields):
    """The fields of both bodies. Those in `options` are read as if they were beside the others."""

    description = "Sampling fields may also be in `options`. `format` and `think` are Ollama's."
    translations = _TRANSLATIONS
    blank_reply: ClassVar[Json]  # the content of a reply that has none

    stream: bool = True
    num_predict: Limit = None
    keep_alive: KeepAlive | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    include_reasoning: bool = True  # not Ollama's

    def _request(self, **own: Any) -> GenerationRequest:
        logprobs = self.top_logprobs if self.logprobs or self.top_logprobs else None
        params = self._params(max_tokens=self.num_predict or None, logprobs=logprobs)
        shared: dict[str, Any] = {"model": self.model or None, "keep_alive": self.keep_alive}
        return GenerationRequest(
            params=params, stream=self.stream, hides_reasoning=not self.include_reasoning, **shared, **own
        )

    def _load_request(self) -> LoadRequest:
        reason = "unload" if self.keep_alive == 0 else "load"
        ending = {"done": True, "done_reason": reason}
        reply = {"model": self.model or "", "created_at": now(), **self.blank_reply, **ending}
        return LoadRequest(params=SamplingParams(), model=self.model, keep_alive=self.keep_alive, reply=reply)


class OllamaChatBody(OllamaBody):
    """The body of `/api/chat`."""

    blank_reply: ClassVar[Json] = {"message": {"role": "assistant", "content": ""}}

    messages: Annotated[Items[OllamaMessage], Field(max_length=MAX_MESSAGES)] | None = None
    tools: Tools | None = None

    def request(self) -> GenerationRequest:
        if not self.messages:
            return self._load_request()
        options, last = self._template_options(), self.messages[-1]
        if last.role == "assistant" and last.content and not last.tool_calls:
            options["continue_final_message"] = True
        if self.tools:
            options["tools"] = list(map(_without_blanks, self.tools))
        return self._request(messages=_conversation(self.messages), chat_options=options)


class OllamaGenerateBody(OllamaBody):
    """The body of `/api/generate`."""

    blank_reply: ClassVar[Json] = {"response": ""}

    prompt: str = ""
    suffix: str = ""
    system: str = ""
    images: Items[str] | None = None
    raw: bool = False
    context: Items[int] | None = None

    def request(self) -> GenerationRequest:
        if not (self.prompt or self.suffix or self.images):
            return self._load_request()
        if self.raw or self.suffix:
            for name in ("system", "images", "context"):
                if getattr(self, name):
                    raise FieldError(name, "needs the chat template, so it goes with neither raw nor suffix")
            return self._request(prompts=[Infill(self.prompt, self.suffix) if self.suffix else self.prompt])
        earlier = from_context(self.context) if self.context else []
        chat = ChatBuilder()
        if self.system:  # A client sends it with every turn.
            earlier = [message for message in earlier if message["role"] != "system"]
            chat.say("system", [text_part(self.system)])
        for message in earlier:
            chat.say(message["role"], [text_part(message["content"])])
        chat.say("user", _said(self.prompt, self.images))
        return self._request(messages=chat.messages(), chat_options=self._template_options())


def _conversation(messages: list[OllamaMessage]) -> list[Json]:
    """Ollama's calls need no ids, but many templates pair a result with its call by one."""
    chat = ChatBuilder()
    unanswered: dict[str, str] = {}  # the names of the latest calls, by their ids
    for index, message in enumerate(messages):
        said, name = _said(message.content, message.images), message.tool_name
        if message.role == "tool":
            fitting = (id for id, called in unanswered.items() if name in (called, None))
            call_id = message.tool_call_id or next(fitting, "")
            chat.result(call_id, said, None if unanswered.pop(call_id, None) else name)
            continue
        if message.role == "assistant":
            chat.reason(message.thinking)
        chat.say(message.role, said)
        unanswered = {}
        for place, call in enumerate(message.tool_calls or ()):
            call_id = call.id or f"call_{index}_{place}"
            chat.call(call_id, call.function.name, call.function.arguments)
            unanswered[call_id] = call.function.name
    return chat.messages()


def _without_blanks(tool: Json) -> Json:
    """Clients in Go write every key of a tool's schema, with null or "" for those that are unset."""
    match tool:
        case {"function": {"parameters": dict(schema)} as function}:
            parameters = {key: value for key, value in schema.items() if value not in (None, "")}
            return tool | {
                "type": tool.get("type") or "function",
                "function": {**function, "parameters": parameters},
            }
    return tool


def ollama_validator() -> Validator:
    return Validator({}, _UNSUPPORTED)
