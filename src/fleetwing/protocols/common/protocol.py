"""A checked body, in the terms that the model and the response need."""

from dataclasses import dataclass, field, replace
from typing import Any

from fleetwing.frontend.inputs import ChatOptions
from fleetwing.params import SamplingParams
from fleetwing.protocols.common.validation import FieldError

Prompt = str | list[int]


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """What a body asks for. It has either messages or prompts."""

    params: SamplingParams
    messages: list[dict[str, Any]] = field(default_factory=list)
    chat_options: ChatOptions = field(default_factory=ChatOptions)
    prompts: list[Prompt] = field(default_factory=list)
    model: str | None = None
    stream: bool = False
    stream_usage: bool = False
    echo: bool = False
    # For `max_tokens: 0`. The engine always draws a token, so the response leaves it out.
    prompt_only: bool = False
    lists_prompt_logprobs: bool = False
    hides_reasoning: bool = False
    uses_functions: bool = False  # OpenAI's older form of tools, whose reply has one `function_call`
    custom_tools: frozenset[str] = frozenset()  # by name

    def with_adapter(self, name: str) -> "GenerationRequest":
        """For a `model` that names an adapter."""
        if self.params.adapter not in (None, name):
            raise FieldError("adapter", f"differs from the adapter that model names, {name!r}; keep one")
        return replace(self, params=replace(self.params, adapter=name))

    def within(self, cache_scope: str) -> "GenerationRequest":
        """For a client of the server, whose own salt can narrow its scope but never leave it."""
        salt, user = f"{cache_scope}:{self.params.cache_salt or ''}", self.params.cache_user or ""
        return replace(self, params=replace(self.params, cache_salt=salt, cache_user=user))
