"""llama.cpp's `/infill`, which its editor plugins use to fill in the middle."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Annotated, Any

from pydantic import Field

from fleetwing.frontend.text.infill import Infill, LineLimits
from fleetwing.protocols.common import dialects
from fleetwing.protocols.common.generation_body import GenerationBody
from fleetwing.protocols.common.json_text import Json
from fleetwing.protocols.common.protocol import (
    ApiProtocol,
    Event,
    Finish,
    GenerationRequest,
    HttpError,
    Text,
    Update,
    Usage,
    server_sent_event,
    text_of,
)
from fleetwing.protocols.common.validation import Count, Items, JsonObject, Limit, Validator
from fleetwing.protocols.openai.replies import OpenAIProtocol
from fleetwing.results import Metrics


@dataclass(frozen=True, kw_only=True)
class InfillRequest(GenerationRequest):
    """A request with the paths of the only fields that its reply is to have, if it names any."""

    response_fields: list[str] | None = None


class ExtraFile(JsonObject):
    """A piece of another file, as context."""

    filename: str = ""
    text: str


class InfillBody(GenerationBody):
    """The body of `/infill`."""

    translations = dialects.respelled(dialects.GENERATION, "max_tokens", "n_predict")

    input_prefix: str
    input_suffix: str
    input_extra: Items[ExtraFile] | None = None
    prompt: str = ""  # the start of the line at the cursor, which follows the prefix
    n_predict: Limit = None
    n_indent: Count = 0
    t_max_predict_ms: float = 0
    response_fields: Annotated[Items[str], Field(max_length=64)] | None = None

    def request(self) -> InfillRequest:
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else None
        limits = LineLimits(least_indent=self.n_indent, seconds=seconds) if self.n_indent or seconds else None
        files = [(each.filename, each.text) for each in self.input_extra or ()]
        return InfillRequest(
            params=self._params(max_tokens=1 if self.n_predict == 0 else self.n_predict),
            prompts=[Infill(self.input_prefix + self.prompt, self.input_suffix, files, limits)],
            model=self.model or None,
            stream=self.stream,
            prompt_only=self.n_predict == 0,  # Editors send this to have the context cached.
            response_fields=self.response_fields,
        )


@dataclass
class InfillProtocol(ApiProtocol):
    """`/infill`: a reply has `content`, and the last or only one has `stop` and the counts."""

    request: InfillRequest
    operation, body = "infill", InfillBody
    error_body = staticmethod(OpenAIProtocol.error_body)

    @staticmethod
    def validator() -> Validator:
        return Validator({}, dialects.UNSUPPORTED_WITHOUT_SCORES)

    def whole_reply(self, choices: Iterator[Update], usage: Usage) -> Json:
        [(_, events)] = choices
        return self._last(text_of(events), events, usage)

    def stream_start(self) -> Iterator[str]:
        return iter(())

    def stream_update(self, index: int, events: list[Event]) -> Iterator[str]:
        return (_piece(event.text) for event in events if isinstance(event, Text))

    def stream_heartbeat(self) -> str:
        return _piece("")

    def stream_end(self, choices: Iterator[Update], usage: Usage) -> Iterator[str]:
        [(_, events)] = choices
        yield server_sent_event(self._last("", events, usage))

    def stream_error(self, error: HttpError) -> str:
        return server_sent_event(self.error_body(error))

    def _last(self, content: str, events: list[Event], usage: Usage) -> Json:
        finish, times = events[-1], usage.metrics or Metrics()
        assert isinstance(finish, Finish)
        computed = usage.prompt_tokens - usage.cached_tokens
        reply = {
            "index": 0,
            "content": content,
            "stop": True,
            "model": self.model,
            "tokens_predicted": usage.generated_tokens,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_cached": usage.cached_tokens,
            "truncated": False,  # A prompt that does not fit is refused.
            "stop_type": "limit" if finish.reason == "length" else "word" if finish.stop_string else "eos",
            "stopping_word": finish.stop_string or "",
            "timings": {
                "cache_n": usage.cached_tokens,
                **_timings("prompt", computed, times.first_token_seconds - times.queue_seconds),
                **_timings("predicted", usage.generated_tokens, times.decode_seconds),
            },
        }
        if not (paths := self.request.response_fields):
            return reply
        found = ((path, reduce(_member, path.split("/"), reply)) for path in paths)
        return {path: value for path, value in found if value is not None}


def _piece(text: str) -> str:
    return server_sent_event({"index": 0, "content": text, "stop": False})


def _member(holder: Any, key: str) -> Any:
    return holder.get(key) if isinstance(holder, dict) else None


def _timings(stage: str, tokens: int, seconds: float) -> Json:
    return {
        f"{stage}_n": tokens,
        f"{stage}_ms": 1000 * seconds,
        f"{stage}_per_token_ms": 1000 * seconds / tokens if tokens else 0.0,
        f"{stage}_per_second": tokens / seconds if seconds > 0 else 0.0,
    }
