"""TensorRT Edge-LLM's request and response files."""

import json
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field

from fleetwing.batch.errors import FileError
from fleetwing.batch.jobs import MAX_REQUESTS, Answer, Chat, Job, Record, Rejected
from fleetwing.batch.schema import (
    Alternatives,
    Integer,
    Messages,
    Positive,
    RetentionSection,
    Section,
    Stops,
    Temperature,
    TopK,
    TopP,
    Validator,
    content_parts,
)
from fleetwing.errors import RequestError
from fleetwing.params import SamplingParams
from fleetwing.results import Output

RESPONSE_VERSION = 1
_GREEDY_BELOW = 0.001


class _Inherited(Section):
    """Keys that the top level sets for all requests, and a request for itself."""

    sampling_seed: Integer | None = None
    num_logprobs: Alternatives = 0
    context_cache_lookup_policy: Literal["use_cache", "bypass"] = "use_cache"
    retention: RetentionSection | None = None
    cache_salt: str | None = None


class _TopLevel(_Inherited):
    requests: Annotated[list[Any], Field(min_length=1)]
    batch_size: Positive = 1
    temperature: Temperature = 1.0
    top_p: TopP = 0.8
    top_k: TopK = 50
    max_generate_length: Positive = 256
    apply_chat_template: bool = True
    add_generation_prompt: bool = True


class _Request(_Inherited):
    messages: Messages
    save_system_prompt_kv_cache: bool = False
    stop: Stops | None = None
    disable_spec_decode: bool = False  # Honoured either way, since nothing speculates.


class EdgeLlmFile:
    def __init__(self, name: str, document: Any) -> None:
        validator = Validator({_Request: "a request", _TopLevel: "the top level of the file"})
        try:
            self._top = validator.validate(_TopLevel, document)
            _params(self._top, self._top, None)  # A fault in a shared setting is reported once.
        except RequestError as error:
            raise FileError(f"{name}: {error}") from None
        if len(self._top.requests) > MAX_REQUESTS:
            raise FileError(f"{name} is over the limit of {MAX_REQUESTS:,} requests; split it")
        self._name = name
        self.entries = [self._read_request(validator, request) for request in self._top.requests]
        self.batch_size = self._top.batch_size
        self.ignored_keys = validator.ignored_keys
        self.models_named: set[str] = set()

    def _read_request(self, validator: Validator, fields: Any) -> Job | Rejected:
        top = self._top
        try:
            request = validator.validate(_Request, fields)
            inherited = _Inherited.model_fields.keys() - request.model_fields_set
            request = request.model_copy(update={key: getattr(top, key) for key in inherited})
            params = _params(top, request, request.stop)
        except RequestError as error:
            return Rejected(str(error))
        messages = [message.flattened() for message in request.messages]
        return Job(
            Chat(messages, top.apply_chat_template, top.add_generation_prompt),
            params,
            pin_system_prompt=request.save_system_prompt_kv_cache,
            bypass_cache=request.context_cache_lookup_policy == "bypass",
        )

    def label(self, index: int) -> str:
        return f"requests[{index}]"

    def answered(self, index: int, answer: Answer, fingerprint: str) -> Record:
        [output] = answer.result.outputs
        record: Record = {
            "output_text": output.text,
            "formatted_system_prompt": answer.system_prompt_text,
            "formatted_complete_request": answer.prompt_text,
            "finish_reason": _finish_reason(output),
        }
        if output.top_logprobs is not None:
            record["logprobs"] = [_alternatives(answer, position) for position in output.top_logprobs]
        return record | {"error": None, "fingerprint": fingerprint}

    def failed(self, error: str, fingerprint: str) -> Record:
        return {
            "output_text": "",
            "formatted_system_prompt": "",
            "formatted_complete_request": "",
            "finish_reason": "error",
            "error": error,
            "fingerprint": fingerprint,
        }

    def text_of(self, record: Record) -> str:
        return str(record["output_text"])

    def write(self, records: Sequence[Record]) -> Iterator[str]:
        name = json.dumps(self._name, ensure_ascii=False)
        yield f'{{\n  "version": {RESPONSE_VERSION},\n  "input_file": {name},\n  "responses": ['
        for index, record in enumerate(records):
            request_idx, batch_idx = divmod(index, self.batch_size)
            messages = _echo_messages(self._top.requests[index])
            response = {"request_idx": request_idx, "batch_idx": batch_idx, "messages": messages}
            response |= {key: value for key, value in record.items() if key not in response}
            yield ",\n" if index else "\n"
            yield _one_key_a_line(response)
        yield "\n  ]\n}\n"

    def read_answered(self, output: str) -> dict[str, Record]:
        document = json.loads(output)
        if document["version"] != RESPONSE_VERSION:
            return {}
        return {record["fingerprint"]: record for record in document["responses"] if record["error"] is None}


def _params(top: _TopLevel, own: _Inherited, stop: list[str] | None) -> SamplingParams:
    return SamplingParams(
        max_tokens=top.max_generate_length,
        temperature=0.0 if top.temperature < _GREEDY_BELOW else top.temperature,
        top_k=top.top_k,
        top_p=top.top_p,
        seed=own.sampling_seed,
        stop=[text for text in stop or () if text] or None,
        logprobs=own.num_logprobs or None,
        retention=own.retention.build() if own.retention else None,
        cache_salt=own.cache_salt or None,
    )


def _finish_reason(output: Output) -> str:
    if output.finish_reason == "length":
        return "max-length"
    return "stop-words" if isinstance(output.stop_reason, str) else "end-of-sequence"


def _alternatives(answer: Answer, logprobs: dict[int, float]) -> list[Record]:
    return [
        {
            "token_id": token_id,
            "token": answer.vocabulary.token_text(token_id),
            "bytes": list(answer.vocabulary.token_bytes(token_id)),
            "logprob": logprob,
        }
        for token_id, logprob in logprobs.items()
    ]


def _echo_messages(request: Any) -> list[Any]:
    """The request's messages with each content as a list, as far as a faulty request allows."""
    messages = request.get("messages") if isinstance(request, dict) else None
    if not isinstance(messages, list):
        return []
    return [
        message | {"content": content_parts(message.get("content")) or []}
        if isinstance(message, dict)
        else message
        for message in messages
    ]


def _one_key_a_line(response: Record) -> str:
    """Readable, without the line for each byte of each token that full indenting would spend."""
    lines = (
        f"      {json.dumps(key)}: {json.dumps(value, ensure_ascii=False, allow_nan=False)}"
        for key, value in response.items()
    )
    return "    {\n" + ",\n".join(lines) + "\n    }"
