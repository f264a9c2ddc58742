"""Messages and tools as OpenAI writes them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from fleetwing.openai_api.sections import Section, excerpt
from fleetwing.openai_api.unsupported import CONTENT_TYPES
from fleetwing.text.tools import MAX_TOOLS

MAX_MESSAGES = 16_384


class TextPart(Section):
    type: Literal["text"]
    text: str

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_other_media(cls, kind: Any) -> Any:
        if isinstance(kind, str) and kind in CONTENT_TYPES:
            raise ValueError(f"{kind}: {CONTENT_TYPES[kind].problem}")
        return kind


def content_parts(content: Any) -> Any:
    """A message's content as a list of parts."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class CalledFunction(Section):
    name: str
    arguments: str


class PastToolCall(Section):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Section):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[PastToolCall] | None = None
    tool_call_id: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart] | None)
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError(f"should be a string or a list of parts, not {excerpt(content)}")
        return content_parts(content)

    @model_validator(mode="after")
    def _says_something(self) -> Self:
        if self.content is None and not (self.tool_calls or self.reasoning_content):
            raise ValueError("content is missing or null; give it a value")
        return self

    def flattened(self) -> dict[str, Any]:
        # "developer" is OpenAI's newer name for a role that chat templates know as "system".
        role = "system" if self.role == "developer" else self.role
        rest = self.model_dump(exclude={"role", "content"}, exclude_none=True)
        content = "".join(part.text for part in self.content or ())
        return {"role": role, "content": content} | {key: value for key, value in rest.items() if value}


Messages = Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
# A tool reaches the template exactly as it was written, so the Python API checks it and this layer does not.
Tools = Annotated[list[dict[str, Any]], Field(max_length=MAX_TOOLS)]
