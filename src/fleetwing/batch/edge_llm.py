"""TensorRT Edge-LLM's request and response files."""

import json
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from fleetwing.batch.edge_llm_schema import (
    FOREIGN_KEYS,
    KEYS_WITHOUT_EFFECT,
    EdgeLlmRequest,
    EdgeLlmTopLevel,
    sampling_params,
)
from fleetwing.batch.files import FileError
from fleetwing.batch.items import (
    MAX_REQUESTS,
    BatchItem,
    ChatPrompt,
    DropInOptions,
    ItemError,
    ItemResult,
    PooledResult,
    Record,
    resolve_images,
    resolve_path,
)
from fleetwing.errors import RequestError
from fleetwing.frontend.inputs import ChatOptions, resolve_effort
from fleetwing.frontend.text.tags import THINKING_TAGS
from fleetwing.protocols.common.chat_builder import content_parts
from fleetwing.protocols.common.protocol import spell
from fleetwing.protocols.common.validation import Validator
from fleetwing.results import Output

log = logging.getLogger("fleetwing")

# That tool's accuracy scripts leave out the responses that have exactly this text.
FAILURE_TEXT = "TensorRT Edge LLM cannot handle this request. Fails."
# The versions of the response file, by what `output_text` holds.
_ANSWER_ALONE, _WITH_REASONING = 1, 2


class EdgeLlmFile:
    """The `RequestFile` of Edge-LLM. Its records have version 1's layout, plus `full_text` if they reason."""

    def __init__(self, name: str, document: Any, drop_in: DropInOptions | None = None) -> None:
        self._shows_reasoning = drop_in is not None
        # As in that tool, a value that a flag overrides need not be valid.
        for key in drop_in.overridden if drop_in else ():
            if not (isinstance(value := document.get(key), int | float) and value >= 1):
                document = document | {key: None}
        self._from_flags: Record = {}  # They win over both levels of the file.
        if drop_in and drop_in.num_logprobs is not None:
            self._from_flags["num_logprobs"] = drop_in.num_logprobs
        validator = Validator(
            {EdgeLlmRequest: "a request", EdgeLlmTopLevel: "the top level of the file"}, FOREIGN_KEYS
        )
        try:
            self._top = validator.validate(EdgeLlmTopLevel, document | self._from_flags)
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
        self.ignored_keys = validator.ignored_keys | (KEYS_WITHOUT_EFFECT & self._top.model_fields_set)
        self.models_named: set[str] = set()

    def _read_request(self, validator: Validator, fields: Any) -> BatchItem | ItemError:
        top = self._top
        fields = fields | self._from_flags if isinstance(fields, dict) else fields
        try:
            own = validator.validate(EdgeLlmRequest, fields)
            request = own.inheriting(top)
            params, options = sampling_params(top, request), _chat_options(top, own, request)
        except RequestError as error:
            return ItemError(str(error))
        model = fields.get("model")
        if isinstance(model, str) and model in self._adapter_paths and model != params.adapter:
            return ItemError("model: names an adapter, but has no effect here; use lora_name")
        messages = [message.flattened() for message in request.messages]
        resolve_images(messages, Path(self._name))
        return BatchItem(
            ChatPrompt(messages, options, top.apply_chat_template),
            params,
            pin_system_prompt=request.save_system_prompt_kv_cache,
            bypass_cache=request.context_cache_lookup_policy == "bypass",
            asks_for_reuse="context_cache_lookup_policy" in own.model_fields_set | top.model_fields_set,
            adapter_path=self._adapter_paths.get(request.lora_name),
        )

    def label(self, index: int) -> str:
        return f"requests[{index}]"

    def answered(self, index: int, answer: ItemResult | PooledResult, fingerprint: str) -> Record:
        assert isinstance(answer, ItemResult)  # Its requests all generate.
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
            "output_text": FAILURE_TEXT,
            "formatted_system_prompt": "",
            "formatted_complete_request": "",
            "finish_reason": "error",
            "error": error,
            "fingerprint": fingerprint,
        }

    def text_of(self, record: Record) -> str:
        record = _each_choice(record, _with_reasoning) if self._shows_reasoning else record
        return "\n- - -\n".join(choice["output_text"] for choice in _choices(record))

    def write(self, records: Sequence[Record]) -> Iterator[str]:
        name = json.dumps(self._name, ensure_ascii=False)
        choices = [choice for record in records for choice in _choices(record)]
        # A file with no reasoning means the same in both versions, and more programs read the first.
        joins = self._shows_reasoning and any("reasoning" in choice for choice in choices)
        unfinished = sum("reasoning" in each and not each["output_text"] for each in choices)
        if unfinished and not joins:
            log.warning("Replies that ended while thinking have only `reasoning` (%s)", unfinished)
        version = _WITH_REASONING if joins else _ANSWER_ALONE
        yield f'{{\n  "version": {version},\n  "input_file": {name},\n  "responses": ['
        for index, record in enumerate(records):
            request_idx, batch_idx = divmod(index, self.batch_size)
            messages = _echo_messages(self._top.requests[index])
            response = {"request_idx": request_idx, "batch_idx": batch_idx, "messages": messages}
            if record["error"] is None:
                record = _each_choice(record, _with_reasoning if joins else _answer_alone)
            response |= {key: value for key, value in record.items() if key not in response}
            yield ",\n" if index else "\n"
            yield _one_key_a_line(response)
        yield "\n  ]\n}\n"

    def is_own(self, record: Record) -> bool:
        return "output_text" in record


def _chat_options(top: EdgeLlmTopLevel, own: EdgeLlmRequest, request: EdgeLlmRequest) -> ChatOptions:
    """`request` is the request's `own` keys with those that it inherits."""
    options = ChatOptions(
        add_generation_prompt=top.add_generation_prompt, reasoning_effort=request.reasoning_effort
    )
    # Thinking is off unless the file asks for it, as an effort does.
    if (
        request.reasoning_effort == "default"
        or "enable_thinking" in own.model_fields_set | top.model_fields_set
    ):
        options["enable_thinking"] = request.enable_thinking
    return resolve_effort(options)


def _choice(answer: ItemResult, output: Output) -> Record:
    choice: Record = {"output_text": output.text, "finish_reason": _finish_reason(output)}
    choice["generated_token_count"] = len(output.token_ids)
    if output.reasoning is not None:
        choice |= {"reasoning": output.reasoning, "full_text": _full_text(answer, output)}
    if output.cumulative_logprob is not None:
        choice["cumulative_logprob"] = output.cumulative_logprob
    if output.top_logprobs and any(output.top_logprobs):
        choice["logprobs"] = [_alternatives(answer, position) for position in output.top_logprobs]
    return choice


def _full_text(answer: ItemResult, output: Output) -> str:
    """The reply as the model wrote it, with its tags, up to the end of the answer."""
    vocabulary, stop = answer.vocabulary, output.stop_reason
    tokens = output.token_ids[:-1] if isinstance(stop, int) else output.token_ids
    text = spell((token for token in tokens if token not in vocabulary.special_ids), vocabulary)
    before, found, _ = text.rpartition(output.text + stop) if isinstance(stop, str) else ("", "", "")
    return before + output.text if found else text


def stored_records(document: dict[str, Any]) -> list[Record]:
    """The records of a response file. Raises `LookupError` unless we know its version."""
    as_record = {_ANSWER_ALONE: _answer_alone, _WITH_REASONING: _split_again}[document["version"]]
    return [
        each if each["error"] is not None else _each_choice(each, as_record) for each in document["responses"]
    ]


def _choices(record: Record) -> list[Record]:
    choices: list[Record] = record.get("choices", [record])
    return choices


def _each_choice(record: Record, convert: Callable[[Record], Record]) -> Record:
    """A response has its first choice's keys as well."""
    return convert(record) | (
        {"choices": list(map(convert, record["choices"]))} if "choices" in record else {}
    )


def _answer_alone(choice: Record) -> Record:
    return {key: value for key, value in choice.items() if key != "full_text"}


def _with_reasoning(choice: Record) -> Record:
    text = answer = choice["output_text"]
    if "reasoning" in choice:  # One that was resumed from a file of version 1 has lost its own tags.
        closing = f"\n{THINKING_TAGS.closing}\n\n" if answer else ""
        text = choice.get("full_text", choice["reasoning"] + closing + answer)
    return _answer_alone(choice) | {"output_text": text, "answer_text": answer}


def _split_again(choice: Record) -> Record:
    full = {"full_text": choice["output_text"]} if "reasoning" in choice else {}
    rest = {key: value for key, value in choice.items() if key != "answer_text"}
    return rest | {"output_text": choice["answer_text"]} | full


def _finish_reason(output: Output) -> str:
    if output.finish_reason == "length":
        return "max-length"
    return "end-of-sequence" if output.stop_reason is None else "stop-words"


def _alternatives(answer: ItemResult, logprobs: dict[int, float]) -> list[Record]:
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
