"""One chat request in each of the server's four protocols, and the text of its reply, streamed or whole."""

import http.client
import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from benchmarks.shared import servers

Json = dict[str, Any]


@dataclass(frozen=True)
class Question:
    """A request in no protocol's form."""

    system: str
    user: str
    max_tokens: int
    seed: int
    temperature: float = 0
    schema: Json | None = None
    extra: Json = field(default_factory=dict)  # our own fields, which every protocol takes

    @property
    def turn(self) -> list[Json]:
        return [{"role": "user", "content": self.user}]

    @property
    def messages(self) -> list[Json]:
        return [{"role": "system", "content": self.system}, *self.turn]

    @property
    def sampling(self) -> Json:
        return {"seed": self.seed, "temperature": self.temperature}


class Protocol(ABC):
    """A client's side of one protocol."""

    name: str
    path: str

    def body(self, question: Question, *, stream: bool) -> Json:
        fields = self._fields(question) | {"stream": stream} | question.extra
        return {name: value for name, value in fields.items() if value is not None}

    def events(self, response: http.client.HTTPResponse) -> Iterator[Json]:
        """Raises if the stream carries an error or ends early."""
        event = None
        for line in response:
            if (data := line.removeprefix(b"data: ")).startswith(b"{"):
                if "error" in (event := json.loads(data)):
                    raise RuntimeError(event["error"])
                yield event
        if event is None or not self._is_last(event):
            raise RuntimeError(f"A stream of {self.path} ended with {event}")

    def read(self, port: int, response: http.client.HTTPResponse, *, stream: bool) -> str:
        """The reply's text. Raises unless its status is 200."""
        if response.status != 200:
            raise RuntimeError(f"{self.path} answered {response.status}: {response.read()[:200]!r}")
        pieces = list(self.events(response)) if stream else [json.load(response)]
        self._after(port, pieces[-1])
        return "".join(map(self._streamed_text if stream else self._text, pieces))

    def _after(self, port: int, last: Json) -> None:  # noqa: B027 - most have nothing to do
        """What a client does once it has its reply."""

    @abstractmethod
    def _fields(self, question: Question) -> Json: ...

    @abstractmethod
    def _text(self, reply: Json) -> str: ...

    @abstractmethod
    def _streamed_text(self, event: Json) -> str: ...

    @abstractmethod
    def _is_last(self, event: Json) -> bool: ...


class ChatCompletions(Protocol):
    """OpenAI's older API. Of several choices, the first is the text."""

    name, path = "Chat completions", servers.CHAT

    def _fields(self, question: Question) -> Json:
        form = question.schema and {"type": "json_schema", "json_schema": {"schema": question.schema}}
        own = {"messages": question.messages, "max_tokens": question.max_tokens, "response_format": form}
        return own | question.sampling

    def _text(self, reply: Json) -> str:
        return reply["choices"][0]["message"]["content"]

    def _streamed_text(self, event: Json) -> str:
        return "".join(each["delta"].get("content", "") for each in event["choices"] if not each["index"])

    def _is_last(self, event: Json) -> bool:
        return bool(event["choices"][0]["finish_reason"])


class Responses(Protocol):
    """OpenAI's newer API. A response that the server has stored is read back, and then deleted."""

    name, path = "Responses", "/v1/responses"

    def _fields(self, question: Question) -> Json:
        text = question.schema and {"format": {"type": "json_schema", "name": "x", "schema": question.schema}}
        own = {"instructions": question.system, "input": question.turn, "text": text}
        return own | {"max_output_tokens": question.max_tokens} | question.sampling

    def _text(self, reply: Json) -> str:
        messages = (item for item in reply["output"] if item["type"] == "message")
        return "".join(part["text"] for item in messages for part in item["content"])

    def _streamed_text(self, event: Json) -> str:
        return event["delta"] if event["type"] == "response.output_text.delta" else ""

    def _is_last(self, event: Json) -> bool:
        return event["type"] in ("response.completed", "response.incomplete")

    def _after(self, port: int, last: Json) -> None:
        response = last.get("response", last)
        path = f"{self.path}/{response['id']}"
        if json.loads(servers.get(port, path)[1]) != response:
            raise RuntimeError("A stored response differs from the one that was sent")
        with closing(servers.connect(port)) as connection:
            connection.request("DELETE", path)
            if not json.load(connection.getresponse()).get("deleted"):
                raise RuntimeError("A stored response was not deleted")


class Messages(Protocol):
    """Anthropic's API."""

    name, path = "Messages", "/v1/messages"

    def _fields(self, question: Question) -> Json:
        output = question.schema and {"format": {"type": "json_schema", "schema": question.schema}}
        own = {"system": question.system, "messages": question.turn, "output_config": output}
        return own | {"max_tokens": question.max_tokens} | question.sampling

    def _text(self, reply: Json) -> str:
        return "".join(block["text"] for block in reply["content"] if block["type"] == "text")

    def _streamed_text(self, event: Json) -> str:
        return event.get("delta", {}).get("text", "")

    def _is_last(self, event: Json) -> bool:
        return event["type"] == "message_stop"


class Ollama(Protocol):
    """Ollama's chat API, whose streams are lines of JSON."""

    name, path = "Ollama", "/api/chat"

    def _fields(self, question: Question) -> Json:
        options = {"num_predict": question.max_tokens} | question.sampling
        return {"messages": question.messages, "format": question.schema, "options": options}

    def _text(self, reply: Json) -> str:
        return reply["message"]["content"]

    _streamed_text = _text

    def _is_last(self, event: Json) -> bool:
        return event["done"]


PROTOCOLS = CHAT, RESPONSES, MESSAGES, OLLAMA = ChatCompletions(), Responses(), Messages(), Ollama()
WAYS = [(protocol, stream) for protocol in PROTOCOLS for stream in (False, True)]
