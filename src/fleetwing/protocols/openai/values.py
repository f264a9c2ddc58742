"""The kinds of value that OpenAI's bodies and Edge-LLM's files have in common."""

from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from fleetwing.params import MAX_BIAS, MAX_BIASED_TOKENS, MAX_LOGPROBS, Retention, RetentionRange
from fleetwing.protocols.openai.sections import Items, Section, excerpt

_MOST_RANGES = 4096


def _whole(value: Any) -> Any:
    """JSON has one number type, and some writers spell every number with a point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _none_if_unlimited(value: Any) -> Any:
    """llama.cpp and Ollama write "no limit" as -1, and "until the context is full" as -2."""
    return None if value in (-1, -2) else value


def _bias_object(value: Any) -> Any:
    """llama.cpp also takes a list of pairs, and false for a token that may never come."""
    if isinstance(value, dict | list) and len(value) > MAX_BIASED_TOKENS:
        raise ValueError(f"should have at most {MAX_BIASED_TOKENS} token ids")
    if isinstance(value, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in value):
        # A string there is text to tokenize, even one of digits, so it keeps its quotes and is refused.
        value = {repr(token): bias for token, bias in value}
    if not isinstance(value, dict):
        return value
    return {token: -MAX_BIAS if bias is False else bias for token, bias in value.items()}


def _keyed_by_ids(biases: dict[str, float]) -> dict[str, float]:
    for key in biases:
        if not (key.isascii() and key.isdigit() and len(key) <= 10):
            raise ValueError(f"keys should be token ids, not {excerpt(key)}")
    return biases


Integer = Annotated[int, BeforeValidator(_whole)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_whole)]
Positive = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Temperature = Annotated[float, Field(ge=0)]
TopK = Annotated[int, Field(ge=-1), BeforeValidator(_whole)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS), BeforeValidator(_whole)]
TopP = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[Items[str], BeforeValidator(_listed)]
Biases = Annotated[dict[str, float], BeforeValidator(_bias_object), AfterValidator(_keyed_by_ids)]
Limit = Annotated[Count | None, BeforeValidator(_none_if_unlimited)]
PositiveLimit = Annotated[Positive | None, BeforeValidator(_none_if_unlimited)]


def by_token_id(biases: Biases | None) -> dict[int, float] | None:
    return {int(key): bias for key, bias in biases.items()} if biases else None


class _RetentionRange(Section):
    allows_own_keys = False

    start: Count = 0
    end: Count | None = None
    priority: Count
    seconds: float | None = None


class RetentionSection(Section):
    allows_own_keys = False

    ranges: Items[_RetentionRange] = Field(default_factory=list, max_length=_MOST_RANGES)
    decode_priority: Count | None = None
    decode_seconds: float | None = None

    def build(self) -> Retention:
        return Retention(
            ranges=[
                RetentionRange(each.start, each.end, each.priority, each.seconds) for each in self.ranges
            ],
            decode_priority=self.decode_priority,
            decode_seconds=self.decode_seconds,
        )
