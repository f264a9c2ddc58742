"""Results as the body of an OpenAI response, and faults as the body of an error."""

import time
from collections.abc import Sequence
from typing import Any

from fleetwing.openai_api.logprobs import (
    Vocabulary,
    chat_layout,
    generated_scores,
    prompt_scores,
    text_layout,
)
from fleetwing.openai_api.query import Query
from fleetwing.results import Output, Result, ToolCall

Json = dict[str, Any]


class Responder:
    """Writes the response to one query. It takes a result for each prompt, or one for a chat."""

    def __init__(self, query: Query, id: str, model: str, vocabulary: Vocabulary) -> None:
        self.query = query
        self.vocabulary = vocabulary
        self.header = {
            "id": f"chatcmpl-{id}" if query.messages else f"cmpl-{id}",
            "object": "chat.completion" if query.messages else "text_completion",
            "created": int(time.time()),
            "model": query.params.adapter or model,
        }

    def response(self, results: Sequence[Result]) -> Json:
        return self.header | {"choices": self.choices(results), "usage": self.usage(results)}

    def choices(self, results: Sequence[Result]) -> list[Json]:
        choices = []
        for number, result in enumerate(results):
            for index, output in enumerate(result.outputs, start=number * self.query.params.n):
                content = self._message(output) if self.query.messages else self._text(number, result, output)
                reason = self.finish_reason(output.finish_reason)
                choices.append({"index": index, **content, "finish_reason": reason, **self.extras(result)})
        return choices

    def finish_reason(self, reason: str) -> str:
        if self.query.prompt_only:
            return "length"
        return "function_call" if reason == "tool_calls" and self.query.uses_functions else reason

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
        return b"".join(map(self.vocabulary.token_bytes, prompt)).decode(errors="replace")

    def _message(self, output: Output) -> Json:
        message: Json = {"role": "assistant", "content": output.text, "refusal": None}
        if output.reasoning and not self.query.hides_reasoning:
            message["reasoning_content"] = output.reasoning
        if output.tool_calls:
            message |= {"content": output.text or None} | self.calls(list(map(tool_call, output.tool_calls)))
        logprobs = None
        if self.query.params.logprobs is not None:
            logprobs = {"content": chat_layout(generated_scores(output), self.vocabulary), "refusal": None}
        return {"message": message, "logprobs": logprobs}

    def _text(self, number: int, result: Result, output: Output) -> Json:
        query, prompt = self.query, self.prompt_text(number)
        choice: Json = {"text": prompt if query.echo else "", "logprobs": None}
        scores = prompt_scores(result) if query.echo else []
        if not query.prompt_only:
            choice["text"] += output.text
            scores += generated_scores(output)
        if query.params.logprobs is not None:
            choice["logprobs"] = text_layout(scores, self.vocabulary, 0 if query.echo else len(prompt))
        return choice


def tool_call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def error_body(status: int, message: str, *, param: str | None = None, code: str | None = None) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}
