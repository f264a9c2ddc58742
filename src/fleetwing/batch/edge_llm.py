"""TensorRT Edge-LLM's request and response files."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fleetwing.batch.adapters import resolve_path
from fleetwing.batch.edge_llm_schema import FOREIGN_KEYS, Request, TopLevel, sampling_params
from fleetwing.batch.errors import FileError
from fleetwing.batch.jobs import MAX_REQUESTS, Answer, Chat, Job, Record, Rejected
from fleetwing.errors import RequestError
from fleetwing.llm.inputs import ChatOptions
from fleetwing.openai_api.messages import content_parts
from fleetwing.openai_api.sections import Validator
from fleetwing.results import Output
from fleetwing.text.messages import url_scheme

RESPONSE_VERSION = 1


class EdgeLlmFile:
    def __init__(self, name: str, document: Any) -> None:
        validator = Validator({Request: "a request", TopLevel: "the top level of the file"}, FOREIGN_KEYS)
        try:
            self._top = validator.validate(TopLevel, document)
            sampling_params(self._top, self._top)  # A fault in a shared setting is reported once.
        except RequestError as error:
            raise FileError(f"{name}: {error}") from None
        if len(self._top.requests) > MAX_REQUESTS:
            raise FileError(f"{name} is over the limit of {MAX_REQUESTS:,} requests; split it")
        self._name = name
        listed = self._top.available_lora_weights.items()
        self._adapter_paths = {adapter: resolve_path(path, Path(name)) for adapter, path in listed}
        self.entries = [self._read_request(validator, request) for request in self._top.requests]
        self.batch_size = self._top.batch_size
        self.ignored_keys = validator.ignored_keys
        self.models_named: set[str] = set()

    def _read_request(self, validator: Validator, fields: Any) -> Job | Rejected:
        top = self._top
        try:
            request = validator.validate(Request, fields).inheriting(top)
            params = sampling_params(top, request)
        except RequestError as error:
            return Rejected(str(error))
        options = ChatOptions(
            add_generation_prompt=top.add_generation_prompt, enable_thinking=request.enable_thinking
        )
        messages = [message.flattened() for message in request.messages]
        for parts in (message["content"] for message in messages if isinstance(message["content"], list)):
            for part in parts:
                if "image" in part and not url_scheme(part["image"]):
                    part["image"] = str(resolve_path(part["image"], Path(self._name)))
        return Job(
            Chat(messages, options, top.apply_chat_template),
            params,
            pin_system_prompt=request.save_system_prompt_kv_cache,
            bypass_cache=request.context_cache_lookup_policy == "bypass",
            adapter_path=self._adapter_paths.get(request.lora_name),
        )

    def label(self, index: int) -> str:
        return f"requests[{index}]"

    def answered(self, index: int, answer: Answer, fingerprint: str) -> Record:
        choices = [_choice(answer, output) for output in answer.result.outputs]
        return {
            **choices[0],
            **({"choices": choices} if len(choices) > 1 else {}),
            "formatted_system_prompt": answer.system_prompt_text,
            "formatted_complete_request": answer.prompt_text,
            "error": None,
            "fingerprint": fingerprint,
        }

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
        return "\n- - -\n".join(choice["output_text"] for choice in record.get("choices", [record]))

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

    def is_own(self, record: Record) -> bool:
        return "output_text" in record


def _choice(answer: Answer, output: Output) -> Record:
    choice: Record = {"output_text": output.text, "finish_reason": _finish_reason(output)}
    if output.reasoning is not None:
        choice["reasoning"] = output.reasoning
    if output.cumulative_logprob is not None:
        choice["cumulative_logprob"] = output.cumulative_logprob
    if output.top_logprobs and any(output.top_logprobs):
        choice["logprobs"] = [_alternatives(answer, position) for position in output.top_logprobs]
    return choice


def _finish_reason(output: Output) -> str:
    if output.finish_reason == "length":
        return "max-length"
    return "end-of-sequence" if output.stop_reason is None else "stop-words"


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
