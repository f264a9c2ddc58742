"""Results as the body of an OpenAI response, and faults as the body of an error."""

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

from fleetwing.protocols.common.json_text import json_pieces
from fleetwing.protocols.common.protocol import GenerationRequest
from fleetwing.protocols.openai.logprobs import (
    TextOffsets,
    TokenScore,
    Vocabulary,
    chat_layout,
    generated_scores,
    prompt_scores,
    text_layout,
)
from fleetwing.protocols.openai.messages import input_of
from fleetwing.results import Output, Result, ToolCall

Json = dict[str, Any]


class Responder:
    """Writes the response to one query. It takes a result for each prompt, or one for a chat."""

    def __init__(self, query: GenerationRequest, id: str, model: str, vocabulary: Vocabulary) -> None:
        self.query = query
        self.vocabulary = vocabulary
        self.header = {
            "id": f"chatcmpl-{id}" if query.messages else f"cmpl-{id}",
            "object": "chat.completion" if query.messages else "text_completion",
            "created": int(time.time()),
            "model": query.params.adapter or model,
        }

    def response(self, results: Sequence[Result]) -> Json:
        whole: Json = json.loads("".join(self.pieces(results, {})))
        return whole

    def pieces(self, results: Sequence[Result], extras: Json) -> Iterator[str]:
        """The response as text, made only as it is read. `extras` go beside the usage."""
        yield from json_pieces(
            self.header | {"choices": self.choices(results), "usage": self.usage(results)} | extras
        )

    def choices(self, results: Sequence[Result]) -> Iterator[Json]:
        """For `json_pieces`, as are `extras`."""
        for number, result in enumerate(results):
            contents = (
                map(self._message, result.outputs) if self.query.messages else self._texts(number, result)
            )
            for index, (output, content) in enumerate(zip(result.outputs, contents, strict=True)):
                yield {
                    "index": number * self.query.params.n + index,
                    **content,
                    "finish_reason": self.finish_reason(output.finish_reason),
                    **self.extras(result),
                }

    def finish_reason(self, reason: str) -> str:
        if self.query.prompt_only:
            return "length"
        return "function_call" if reason == "tool_calls" and self.query.uses_functions else reason

    def call(self, call: ToolCall) -> Json:
        if call.name in self.query.custom_tools:
            kind, given = "custom", {"input": input_of(call.arguments)}
        else:
            kind, given = "function", {"arguments": call.arguments}
        return {"id": call.id, "type": kind, kind: {"name": call.name, **given}}

    def calls(self, calls: list[Json]) -> Json:
        """The key of a message or a delta that holds them."""
        if not self.query.uses_functions:
            return {"tool_calls": calls}
        arguments = "".join(call["function"]["arguments"] for call in calls)  # fragments of the one call
        return {"function_call": calls[0]["function"] | {"arguments": arguments}}

    def extras(self, result: Result) -> Json:
        """The keys that a choice has beyond OpenAI's."""
        if not self.query.lists_prompt_logprobs:
            return {}
        return {"prompt_logprobs": chat_layout(prompt_scores(result), self.vocabulary)}

    def usage(self, results: Sequence[Result]) -> Json:
        prompt = sum(len(result.prompt_token_ids) for result in results)
        outputs = [] if self.query.prompt_only else [each for result in results for each in result.outputs]
        completion = sum(len(output.token_ids) for output in outputs)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(result.num_cached_tokens for result in results)},
        }

    def prompt_text(self, number: int) -> str:
        prompt = self.query.prompts[number]
        if isinstance(prompt, str):
            return prompt
        return spell(prompt, self.vocabulary)

    def _message(self, output: Output) -> Json:
        message: Json = {"role": "assistant", "content": output.text, "refusal": None}
        if output.reasoning and not self.query.hides_reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message |= {"content": output.text or None} | self.calls(list(map(self.call, output.tool_calls)))
        logprobs = None
        if self.query.params.logprobs is not None:
            logprobs = {"content": chat_layout(generated_scores(output), self.vocabulary), "refusal": None}
        return {"message": message, "logprobs": logprobs}

    def _texts(self, number: int, result: Result) -> Iterator[Json]:
        query, prompt = self.query, self.prompt_text(number)
        is_scored = query.params.logprobs is not None
        starts = self._prompt_offsets(number, result, prompt) if query.echo and is_scored else ()
        for output in result.outputs:
            if query.prompt_only:
                output = Output(text="", token_ids=[], finish_reason="length")
            logprobs = self._text_scores(result, output, starts, len(prompt)) if is_scored else None
            yield {"text": prompt + output.text if query.echo else output.text, "logprobs": logprobs}

    def _prompt_offsets(self, number: int, result: Result, prompt: str) -> Iterable[int]:
        ids = result.prompt_token_ids
        if isinstance(self.query.prompts[number], str):
            return self.vocabulary.token_starts(prompt)[-len(ids) :]  # A second BOS is no part of a prompt.
        return TextOffsets(self.vocabulary, shows_special=True).add(ids, prompt, last=True)

    def _text_scores(self, result: Result, output: Output, echoed: Iterable[int], start: int) -> Json:
        def scores() -> Iterator[TokenScore]:
            return chain(prompt_scores(result) if self.query.echo else (), generated_scores(output))

        offsets = TextOffsets(self.vocabulary, start).add(output.token_ids, output.text, last=True)
        return text_layout(scores, chain(echoed, offsets), self.vocabulary)


def spell(token_ids: Iterable[int], vocabulary: Vocabulary) -> str:
    """Their text, with special tokens spelled out."""
    spelled = bytearray()  # Joining would take 80 bytes more for each token.
    for token_id in token_ids:
        spelled += vocabulary.token_bytes(token_id)
    return spelled.decode(errors="replace")


def error_body(status: int, message: str, *, param: str | None = None, code: str | None = None) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
