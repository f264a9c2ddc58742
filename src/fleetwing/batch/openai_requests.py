"""One line of an OpenAI batch file, as a job."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from fleetwing.batch.jobs import Chat, Job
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
)
from fleetwing.errors import RequestError
from fleetwing.params import SamplingParams


class _Line(Section):
    custom_id: Annotated[str, Field(min_length=1)]
    method: Literal["POST"] = "POST"
    url: Literal["/v1/chat/completions", "/v1/completions"]
    body: Any


class _Body(Section):
    model: str | None = None
    temperature: Temperature | None = None
    top_p: TopP | None = None
    seed: Integer | None = None
    stop: Stops | None = None
    # These four are not OpenAI's.
    top_k: TopK | None = None
    ignore_eos: bool = False
    retention: RetentionSection | None = None
    cache_salt: str | None = None

    def params(self, max_tokens: int | None, logprobs: int | None) -> SamplingParams:
        return SamplingParams(
            max_tokens=max_tokens,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            seed=self.seed,
            stop=[text for text in self.stop or () if text] or None,
            ignore_eos=self.ignore_eos,
            logprobs=logprobs,
            retention=self.retention.build() if self.retention else None,
            cache_salt=self.cache_salt or None,
        )


class _ChatBody(_Body):
    messages: Messages
    max_tokens: Positive | None = None
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    add_generation_prompt: bool = True

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError('body.top_logprobs: has no effect alone; add "logprobs": true')
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise RequestError("body.max_tokens: differs from max_completion_tokens; keep one")
        messages = [message.flattened() for message in self.messages]
        return Job(
            Chat(messages, add_generation_prompt=self.add_generation_prompt),
            self.params(
                self.max_completion_tokens or self.max_tokens, self.top_logprobs if self.logprobs else None
            ),
        )


class _CompletionBody(_Body):
    prompt: str | list[int]
    max_tokens: Positive = 16
    logprobs: Alternatives | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _one_prompt(cls, prompt: Any) -> Any:
        if isinstance(prompt, list) and prompt and all(isinstance(each, str | list) for each in prompt):
            if len(prompt) > 1:
                raise ValueError("holds several prompts; give each a line of its own")
            [prompt] = prompt
        if isinstance(prompt, str) or (
            isinstance(prompt, list) and all(type(each) is int for each in prompt)
        ):
            return prompt
        raise ValueError("should be a string or a list of token ids")

    def job(self) -> Job:
        return Job(self.prompt, self.params(self.max_tokens, self.logprobs))


class LineReader:
    def __init__(self) -> None:
        self.validator = Validator({_Body: "the body", _ChatBody: "the body", _Line: "the top of the line"})
        self.models_named: set[str] = set()

    def read(self, fields: Any) -> Job:
        line = self.validator.validate(_Line, fields)
        body: _ChatBody | _CompletionBody
        if line.url == "/v1/chat/completions":
            body = self.validator.validate(_ChatBody, line.body, "body")
        elif isinstance(line.body, dict) and "messages" in line.body:
            raise RequestError('body.messages: needs "url": "/v1/chat/completions"')
        else:
            body = self.validator.validate(_CompletionBody, line.body, "body")
        if body.model:
            self.models_named.add(body.model)
        return body.job()
