"""OpenAI's batch input and output files: one JSON object a line."""

import base64
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import lru_cache, partial
from itertools import product
from typing import Any, Literal

import numpy as np
from pydantic import field_validator

from fleetwing.batch.fingerprints import digest_json
from fleetwing.batch.items import BatchItem, ChatPrompt, ItemError, ItemResult, PooledResult, Record
from fleetwing.errors import RequestError
from fleetwing.params import SamplingParams
from fleetwing.protocols.common.json_text import JsonError, parse_json
from fleetwing.protocols.common.protocol import ApiProtocol, HttpError, named_adapter
from fleetwing.protocols.common.validation import FieldError, JsonObject, excerpt
from fleetwing.protocols.openai.bodies import ChatBody, CompletionBody, OpenAIRequest, body_validator
from fleetwing.protocols.openai.chat import ChatProtocol
from fleetwing.protocols.openai.completions import CompletionProtocol
from fleetwing.protocols.pooling import EmbeddingBody, PoolingBody, RerankBody
from fleetwing.protocols.responses.body import ResponsesBody, ResponsesRequest, responses_validator
from fleetwing.protocols.responses.protocol import ResponsesProtocol

ID_PREFIX = "batch_req_"

_NUMBERS_SHOWN = 4  # of a vector
_Body = ChatBody | CompletionBody | ResponsesBody | PoolingBody
_Request = OpenAIRequest | ResponsesRequest
_BODY_WITH_KEY: dict[str, type[_Body]] = {
    "messages": ChatBody,
    "prompt": CompletionBody,
    "input": EmbeddingBody,
    "documents": RerankBody,
}


class _Line(JsonObject):
    """One line of the input. Most providers set the route for the whole file, and omit `method` and `url`."""

    custom_id: Any
    method: Literal["POST", "post"] = "POST"
    url: str | None = None
    body: Any

    @field_validator("custom_id")
    @classmethod
    def _is_id(cls, custom_id: Any) -> Any:
        if not _is_id(custom_id):
            raise ValueError(f"should be a string or an integer, not {excerpt(custom_id)}")
        return custom_id

    def body_type(self) -> type[_Body]:
        """A provider's own host, version or deployment may come before the route."""
        keys = self.body if isinstance(self.body, dict) else {}
        if not self.url:
            return next((body for key, body in _BODY_WITH_KEY.items() if key in keys), ChatBody)
        route = "/" + self.url.partition("?")[0].strip(" /")
        if route.endswith("/chat/completions"):
            return ChatBody
        if route.endswith("/responses"):
            return ResponsesBody
        if route.endswith(("/embeddings", "/rerank")):
            return RerankBody if route.endswith("/rerank") else EmbeddingBody
        if not route.endswith("/completions"):
            routes = (
                "'/v1/chat/completions', '/v1/completions', '/v1/responses', '/v1/embeddings' or '/v1/rerank'"
            )
            raise FieldError("url", f"should be {routes}, not {excerpt(self.url)}")
        if "messages" in keys:
            raise FieldError("body.messages", 'needs "url": "/v1/chat/completions"')
        return CompletionBody


class OpenAiBatchFile:
    """The `RequestFile` of OpenAI's batch API. Each line holds a body that the server would take."""

    def __init__(
        self, lines: Iterable[tuple[int, str]], adapter_names: Collection[str] = (), model: str | None = None
    ) -> None:
        """Takes the lines that are not blank, each with its number, and the names that `model` may have."""
        self._adapter_names = adapter_names
        self._model = model
        self._misspelt_adapter = lru_cache(partial(_misspelt, adapter_names))
        self._validator = body_validator({_Line: "the top of the line"})
        self._pooling_validator = PoolingBody.validator({_Line: "the top of the line"})
        self._responses_validator = responses_validator()
        self._line_numbers: list[int] = []
        self._custom_ids: list[str | int | None] = []
        self._line_of_id: dict[str | int, int] = {}
        self._request_of_line: dict[int, _Request | PoolingBody] = {}
        self.entries = [self._read_line(number, line) for number, line in lines]
        self.batch_size = 1
        validators = self._validator, self._pooling_validator, self._responses_validator
        self.ignored_keys = {key for each in validators for key in each.ignored_keys}
        named = {request.model for request in self._request_of_line.values() if request.model}
        self.models_named = named.difference(adapter_names)

    def _read_line(self, number: int, line: str) -> BatchItem | ItemError:
        custom_id = None
        try:
            fields = parse_json(line, first_line=number)
            if isinstance(fields, dict) and _is_id(fields.get("custom_id")):
                custom_id = fields["custom_id"]
                if (first := self._line_of_id.setdefault(custom_id, number)) != number:
                    raise RequestError(f"custom_id: already used on line {first}; give each line its own")
            self._request_of_line[number], item = self._read_request(fields)
            return item
        except JsonError as error:
            return ItemError(str(error))
        except RequestError as error:
            return ItemError(f"line {number}: {error}")
        finally:
            self._line_numbers.append(number)
            self._custom_ids.append(custom_id)

    def _read_request(self, fields: Any) -> tuple[_Request | PoolingBody, BatchItem]:
        line = self._validator.validate(_Line, fields)
        kind = line.body_type()
        validator = self._pooling_validator if issubclass(kind, PoolingBody) else self._validator
        validator = self._responses_validator if kind is ResponsesBody else validator
        body: _Body = validator.validate(kind, line.body, "body")
        try:
            if isinstance(body, PoolingBody):
                pooling = replace(body.request(), adapter=self._adapter(body.model, body.adapter or None))
                params = _pooling_params(pooling.adapter, pooling.priority)
                return body, BatchItem(pooling, params, layout=body.layout)
            if isinstance(body, ResponsesBody) and body.previous_response_id:
                raise FieldError(
                    "previous_response_id", "a file stores no responses; put every turn in input"
                )
            request = _fit_for_a_file(body.request())
            if adapter := self._adapter(request.model, request.params.adapter):
                request = request.with_adapter(adapter)
        except FieldError as error:
            raise FieldError(f"body.{error.field}", error.problem) from None
        prompt = (
            ChatPrompt(request.messages, request.chat_options) if request.messages else request.prompts[0]
        )
        return request, BatchItem(
            prompt, request.params, has_files_messages=request.has_bodys_messages, layout=_layout(request)
        )

    def _adapter(self, model: str | None, adapter: str | None) -> str | None:
        """The adapter that a body names, by either key."""
        if model and model in self._adapter_names:
            return named_adapter(model, adapter)
        # Any other name is a provider's model, for which ours stands in.
        if model and model != self._model and adapter is None and (meant := self._misspelt_adapter(model)):
            raise FieldError("model", f"no adapter is named {excerpt(model)}; did you mean {meant!r}?")
        return adapter

    def label(self, index: int) -> str:
        return f"line {self._line_numbers[index]}"

    def answered(self, index: int, answer: ItemResult | PooledResult, fingerprint: str) -> Record:
        request = self._request_of_line[self._line_numbers[index]]
        if isinstance(answer, PooledResult):
            assert isinstance(request, PoolingBody)
            reply = request.reply(answer.call, fingerprint, answer.call.request.adapter or answer.model)
        else:
            assert not isinstance(request, PoolingBody)
            protocol: type[ApiProtocol] = ChatProtocol if request.messages else CompletionProtocol
            protocol = ResponsesProtocol if isinstance(request, ResponsesRequest) else protocol
            writer = protocol(request, fingerprint, answer.model, answer.vocabulary)
            reply = writer.reply_object([answer.result])
        record = _record(fingerprint, 200, reply, None)
        return record | {"custom_id": self._custom_ids[index]}  # Outside the output, nothing else names it.

    def failed(self, error: str, fingerprint: str) -> Record:
        # Readers of these files look for a failure in one place or the other, so it is in both.
        body = ChatProtocol.error_body(HttpError(400, error))
        return _record(fingerprint, 400, body, {"code": "invalid_request", "message": error})

    def text_of(self, record: Record) -> str:
        if "output" in (body := record["response"]["body"]):
            return "\n".join(_item_text(item) for item in body["output"] if item["type"] != "reasoning")
        if "choices" not in body:
            return "\n".join(map(_vector_or_score_text, body["data"]))
        return "\n- - -\n".join(map(_choice_text, body["choices"]))

    def write(self, records: Sequence[Record]) -> Iterator[str]:
        for record, custom_id in zip(records, self._custom_ids, strict=True):
            # ASCII only, since some readers split lines at U+2028 and its kin.
            yield json.dumps(record | {"custom_id": custom_id}, allow_nan=False, default=list) + "\n"

    def is_own(self, record: Record) -> bool:
        return "response" in record


def _is_id(value: Any) -> bool:
    return type(value) in (str, int) and value != ""


def _misspelt(names: Collection[str], typed: str) -> str | None:
    """The one of `names` that `typed` differs from by a few letters, alone or as in `base:name`."""
    typed = typed.casefold()[:256]
    for name, part in product(names, [typed, *re.split("[:/]", typed)]):
        same = sum(block.size for block in SequenceMatcher(None, part, name.casefold()).get_matching_blocks())
        if max(len(part), len(name)) - same <= min(3, same // 2):
            return name
    return None


def _fit_for_a_file(request: _Request) -> _Request:
    """Refuses what a line cannot ask for: a stream, or several prompts."""
    if request.stream:
        raise FieldError("stream", "a file cannot be streamed to; remove it")
    if len(request.prompts) > 1:
        raise FieldError("prompt", "holds several prompts; give each a line of its own")
    return request


def _layout(request: _Request) -> tuple[str, ...]:
    """Without an echo, `prompt_logprobs` among the parameters already says that they are listed."""
    if isinstance(request, ResponsesRequest):
        shown = request.hides_reasoning, request.as_summary, request.seals_reasoning
        return ("response", digest_json([request.echoed, request.offers, *shown]))
    lists = request.echo and request.lists_prompt_logprobs
    asked = {"echo": request.echo, "prompt_only": request.prompt_only, "lists_prompt_logprobs": lists}
    asked |= {"hides_reasoning": request.hides_reasoning, "uses_functions": request.uses_functions}
    asked["custom_tools"] = bool(request.custom_tools)
    return tuple(name for name, is_asked in asked.items() if is_asked)


def _choice_text(choice: Record) -> str:
    if "message" not in choice:
        return str(choice["text"])
    message = choice["message"]
    calls = [message.get("function_call"), *(call[call["type"]] for call in message.get("tool_calls", ()))]
    return "\n".join(filter(None, (message["content"], *(_call_text(call) for call in calls if call))))


def _item_text(item: Record) -> str:
    return str(item["content"][0]["text"]) if item["type"] == "message" else _call_text(item)


def _call_text(call: Record) -> str:
    return f"{call.get('name', call.get('type'))}({call.get('arguments', call.get('input'))})"


def _vector_or_score_text(item: Record) -> str:
    if "embedding" not in item:
        return f"document {item['index']}: {item['relevance_score']:.4f}"
    if isinstance(vector := item["embedding"], str):
        vector = np.frombuffer(base64.b64decode(vector), "<f4")
    return f"{len(vector)} numbers: {' '.join(f'{number:.4f}' for number in vector[:_NUMBERS_SHOWN])} ..."


@lru_cache
def _pooling_params(adapter: str | None, priority: int) -> SamplingParams:
    return SamplingParams(adapter=adapter, priority=priority)


def _record(fingerprint: str, status: int, body: Record, error: Record | None) -> Record:
    return {
        "id": ID_PREFIX + fingerprint,
        "custom_id": None,
        "response": {"status_code": status, "request_id": f"req_{fingerprint}", "body": body},
        "error": error,
    }
