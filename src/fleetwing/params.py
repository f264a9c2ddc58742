"""What a caller can ask of one request. Every value is checked when its object is made."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from numbers import Integral
from typing import Any

from fleetwing.checks import (
    as_float,
    check_integer,
    check_is_schema,
    check_name,
    check_number,
    check_unicode,
    is_list_of,
    is_token_id,
    refuse,
)
from fleetwing.errors import RequestError

MAX_LOGPROBS = 20  # for a prompt's tokens, and over HTTP
MAX_OUTPUT_LOGPROBS = 50  # as many as Edge-LLM's request files may ask for
MAX_STOP_STRINGS = 64
MAX_STOP_CHARS = 1024
MAX_STOP_IDS = 256
MAX_PRIORITY = 100
MAX_REQUEST_PRIORITY = 1000
MAX_BIAS = 100
MAX_BIASED_TOKENS = 4096
MAX_CHOICES = 128
MAX_BEAM_WIDTH = 32
MAX_CONSTRAINT_CHARS = 256 * 1024

CONSTRAINT_FIELDS = ("json_schema", "regex", "choice", "grammar")


@dataclass(frozen=True)
class RetentionRange:
    """A priority for the prompt's tokens from `start` up to, not including, `end` (None: all the rest)."""

    start: int
    end: int | None
    priority: int
    seconds: float | None = None

    def __post_init__(self) -> None:
        check_integer(self, "start", 0, required=True)
        check_integer(self, "end", self.start + 1)
        check_integer(self, "priority", 0, MAX_PRIORITY, required=True)
        check_number(self, "seconds")


@dataclass(frozen=True, kw_only=True)
class Retention:
    """How long a request's blocks should outlive others in the cache: 0 to 100, where 35 is ordinary."""

    ranges: Sequence[RetentionRange] = ()
    decode_priority: int | None = None
    decode_seconds: float | None = None

    def __post_init__(self) -> None:
        if not is_list_of(self.ranges, RetentionRange):
            refuse("ranges", "a list of RetentionRange", self.ranges)
        ranges = tuple(sorted(self.ranges, key=lambda span: span.start))
        for earlier, later in pairwise(ranges):
            if earlier.end is None or earlier.end > later.start:
                raise RequestError(f"ranges must not overlap, but {earlier} and {later} do")
        object.__setattr__(self, "ranges", ranges)
        check_integer(self, "decode_priority", 0, MAX_PRIORITY)
        check_number(self, "decode_seconds")
        if self.decode_seconds is not None and self.decode_priority is None:
            raise RequestError("decode_seconds says how long decode_priority lasts, so set that too")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to continue one prompt. A sampling field left unset takes the model's own default."""

    max_tokens: int | None = None  # unset: until the context ends
    min_tokens: int = 0
    temperature: float | None = None  # 0 is greedy
    top_k: int | None = None  # 0 or -1 is off
    top_p: float | None = None  # 1 is off, and 0 is greedy
    min_p: float | None = None  # 0 is off
    seed: int | None = None  # unset: a fresh one for each request
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None  # 1 is off
    repeat_last_n: int | None = None  # the penalties count only so many of the latest tokens; -1: all
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False

    n: int = 1  # how many outputs to return
    best_of: int | None = None  # how many to sample, of which the best `n` are returned
    beam_width: int | None = None  # above 1, a beam search that returns its best `n`
    length_penalty: float = 1.0  # beams and `best_of` rank by log-probability over length to this power
    logprobs: int | None = None  # how many alternatives to list; 0 gives only the token's own
    prompt_logprobs: int | None = None

    thinking_budget: int | None = None  # most tokens of reasoning
    json_schema: Mapping[str, Any] | str | type | None = None  # or a Pydantic class; kept as JSON text
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None  # Lark or GBNF

    adapter: str | None = None
    speculate: bool = True  # False keeps drafts away from this request; its answer is the same
    priority: int = 0  # higher is sooner
    retention: Retention | None = None
    cache_salt: str | None = None  # requests share cached prefixes only if their salts are equal
    cache_user: str | None = None  # different users share only the leading system messages and the tools

    def __post_init__(self) -> None:
        self._check_sampling()
        self._check_ending()
        self._check_outputs()
        self._check_constraint()
        for name in ("ignore_eos", "speculate"):
            if not isinstance(getattr(self, name), bool):
                refuse(name, "True or False", getattr(self, name))
        check_integer(self, "thinking_budget", 0)
        check_integer(self, "priority", -MAX_REQUEST_PRIORITY, MAX_REQUEST_PRIORITY, required=True)
        if not isinstance(self.retention, Retention | None):
            refuse("retention", "a Retention", self.retention)
        check_name("adapter", self.adapter)
        check_name("cache_salt", self.cache_salt)
        if self.cache_user != "":  # the user of a request that names none
            check_name("cache_user", self.cache_user)

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ())

    @property
    def searches_beams(self) -> bool:
        return (self.beam_width or 1) > 1

    def _check_sampling(self) -> None:
        check_number(self, "temperature", least=0)
        check_integer(self, "top_k", -1)
        check_number(self, "top_p", least=0, most=1)
        check_number(self, "min_p", least=0, most=1)
        check_integer(self, "seed", -(2**63), 2**64 - 1)
        check_number(self, "presence_penalty", least=-2, most=2, required=True)
        check_number(self, "frequency_penalty", least=-2, most=2, required=True)
        check_number(self, "repetition_penalty", least=0.01, most=100)
        check_integer(self, "repeat_last_n", -1)
        if self.logit_bias is None:
            return
        if not isinstance(self.logit_bias, Mapping) or len(self.logit_bias) > MAX_BIASED_TOKENS:
            refuse("logit_bias", f"a dict of at most {MAX_BIASED_TOKENS} token ids", self.logit_bias)
        for token, bias in self.logit_bias.items():
            if not is_token_id(token) or not abs(as_float(bias)) <= MAX_BIAS:
                wanted = f"a dict of token ids to numbers from -{MAX_BIAS} to {MAX_BIAS}"
                refuse("logit_bias", wanted, {token: bias})
        biases = {int(token): float(bias) for token, bias in self.logit_bias.items()}
        object.__setattr__(self, "logit_bias", biases)

    def _check_ending(self) -> None:
        check_integer(self, "max_tokens", 1)
        check_integer(self, "min_tokens", 0, self.max_tokens, required=True)
        if not isinstance(self.stop, str | None):
            if not is_list_of(self.stop, str):
                refuse("stop", "a string or a list of strings", self.stop)
            object.__setattr__(self, "stop", tuple(self.stop))
        if len(self.stop_strings) > MAX_STOP_STRINGS:
            refuse("stop", f"at most {MAX_STOP_STRINGS} strings", len(self.stop_strings))
        for text in self.stop_strings:
            if not 1 <= len(text) <= MAX_STOP_CHARS:
                refuse("stop", f"made of strings of 1 to {MAX_STOP_CHARS} characters", text)
            check_unicode("stop", text)
        if (ids := self.stop_token_ids) is not None:
            if not is_list_of(ids, Integral) or len(ids) > MAX_STOP_IDS or not all(map(is_token_id, ids)):
                refuse("stop_token_ids", f"a list of at most {MAX_STOP_IDS} token ids", ids)
            object.__setattr__(self, "stop_token_ids", tuple(map(int, ids)))

    def _check_outputs(self) -> None:
        check_integer(self, "n", 1, MAX_CHOICES, required=True)
        check_integer(self, "beam_width", 1, MAX_BEAM_WIDTH)
        check_integer(self, "best_of", self.n, MAX_CHOICES)
        check_number(self, "length_penalty", least=-10, most=10, required=True)
        check_integer(self, "logprobs", 0, MAX_OUTPUT_LOGPROBS)
        check_integer(self, "prompt_logprobs", 0, MAX_LOGPROBS)
        if self.beam_width is None or self.beam_width == 1:
            if self.length_penalty != 1 and self.best_of is None:
                raise RequestError("length_penalty ranks outputs, so it needs beam_width or best_of")
            return
        for name in ("n", "best_of"):
            if (getattr(self, name) or 1) > self.beam_width:
                refuse(name, f"at most beam_width, which is {self.beam_width}", getattr(self, name))
        narrows = (self.top_k or 0) > 0 or (self.top_p or 1) < 1 or bool(self.min_p)
        if self.temperature or (self.temperature is None and narrows):
            raise RequestError("beam_width cannot be combined with sampling: set temperature to 0")

    def _check_constraint(self) -> None:
        given = [name for name in CONSTRAINT_FIELDS if getattr(self, name) is not None]
        if len(given) > 1:
            raise RequestError(f"{' and '.join(given)} each describe the whole answer, so set only one")
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", text := schema_text("json_schema", self.json_schema))
            check_is_schema("json_schema", json.loads(text))
        for name in ("regex", "grammar"):
            check_name(name, getattr(self, name))
            _check_size(name, getattr(self, name) or "")
        if self.choice is not None:
            if not is_list_of(self.choice, str) or not self.choice or not all(self.choice):
                refuse("choice", "a list of one or more strings that are not empty", self.choice)
            object.__setattr__(self, "choice", tuple(self.choice))
            _check_size("choice", "".join(self.choice))


def has_constraint(params: SamplingParams) -> bool:
    return any(getattr(params, name) is not None for name in CONSTRAINT_FIELDS)


def schema_text(name: str, schema: Any) -> str:
    """A JSON Schema given as a dict, as JSON text or as a Pydantic class, as checked JSON text."""
    wanted = "a JSON Schema: a dict, the JSON text of one, or a Pydantic class"
    try:
        if isinstance(schema, str):
            _check_size(name, schema)
            schema = json.loads(schema)
        elif isinstance(schema, type) and hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        if not isinstance(schema, Mapping):
            refuse(name, wanted, schema)
        text = json.dumps(dict(schema), ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    except RequestError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise RequestError(f"{name} must be {wanted}: {error}") from None
    _check_size(name, text)
    return text


def _check_size(name: str, text: str) -> None:
    if len(text) > MAX_CONSTRAINT_CHARS:
        refuse(name, f"at most {MAX_CONSTRAINT_CHARS} characters long", len(text))
    check_unicode(name, text)
