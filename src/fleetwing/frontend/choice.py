"""One of a request's outputs, as it grows."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from fleetwing.backends.step import SampleResult
from fleetwing.engine.request import EngineRequest, TopLogprobArrays
from fleetwing.frontend.text.detokenizer import ReplyDelta, ReplyParser
from fleetwing.params import SamplingParams
from fleetwing.results import Delta, FinishReason, Output, ToolCall

if TYPE_CHECKING:
    from hashlib import blake2b


class OutputBuilder:
    """It grows in the form that its `Output` has, so that ending a long one does not hold up the engine."""

    def __init__(
        self,
        index: int,
        request: EngineRequest,
        params: SamplingParams,
        reader: ReplyParser,
        origin: Callable[[], "blake2b"],
    ) -> None:
        self.index = index
        self.reader = reader
        self.finish_reason: FinishReason | None = None
        self._request = request
        self._params = params
        self._origin = origin
        self._token_ids: Any = []  # These three are lists, or what `pack` puts in their place.
        self._logprobs: Any = []
        self._top_logprobs: Any = []
        self._text = bytearray()
        self._reasoning = bytearray()
        self._calls: dict[
            int, tuple[ToolCall, bytearray]
        ] = {}  # each one's first fragment, and its arguments
        self._logprob = 0.0
        self._stop_token: int | str | None = None

    def pack(self) -> None:
        self._token_ids, self._logprobs, self._top_logprobs = array("i"), array("d"), TopLogprobArrays()

    def add(self, sampled: SampleResult) -> ReplyDelta:
        self._token_ids.append(sampled.token)
        if self._params.logprobs is not None:
            self._logprobs.append(sampled.logprob)
            self._top_logprobs.append(dict(sampled.top))
        self._logprob += sampled.logprob
        if sampled.token not in self._request.stop_token_ids:
            return self._keep(self.reader.add(sampled.token))
        is_by_id = sampled.token in (self._params.stop_token_ids or ())
        self._stop_token = sampled.token if is_by_id else self.reader.stop_strings.tokens.get(sampled.token)
        return ReplyDelta()

    def end(self, reason: FinishReason) -> ReplyDelta:
        piece = self._keep(self.reader.finish())
        called = self.reader.tools is not None and self.reader.tools.has_only_whole_calls
        self.finish_reason = "tool_calls" if called and reason == "stop" else reason
        return piece

    def score(self) -> float:
        return self._logprob / float(max(1, len(self._token_ids)) ** self._params.length_penalty)

    def delta(self, piece: ReplyDelta, sampled: list[SampleResult]) -> Delta:
        scored = self._params.logprobs is not None
        return Delta(
            index=self.index,
            text=piece.text,
            reasoning=piece.reasoning,
            tool_calls=list(piece.tool_calls),
            token_ids=[each.token for each in sampled],
            logprobs=[each.logprob for each in sampled] if scored else None,
            top_logprobs=[dict(each.top) for each in sampled] if scored else None,
            cumulative_logprob=self._logprob if scored else None,
            finish_reason=self.finish_reason,
        )

    def output(self) -> Output:
        assert self.finish_reason is not None
        scored = self._params.logprobs is not None
        ranked = self._params.searches_beams or self._params.best_of is not None
        return Output(
            text=self._text.decode(),
            reasoning=self._reasoning.decode() or None,
            tool_calls=[replace(call, arguments=text.decode()) for call, text in self._calls.values()],
            token_ids=self._token_ids,
            finish_reason=self.finish_reason,
            stop_reason=self.reader.stop_string or self._stop_token,
            logprobs=self._logprobs if scored else None,
            top_logprobs=self._top_logprobs if scored else None,
            cumulative_logprob=self._logprob if scored or ranked else None,
        )

    def _keep(self, piece: ReplyDelta) -> ReplyDelta:
        if piece.tool_calls:
            calls = [
                replace(call, id=self._call_id(call)) if call.name else call for call in piece.tool_calls
            ]
            piece = piece._replace(tool_calls=calls)
            for call in calls:
                self._calls.setdefault(call.index, (call, bytearray()))[1].extend(call.arguments.encode())
        self._text += piece.text.encode()
        if piece.reasoning:
            self._reasoning += piece.reasoning.encode()
        return piece

    def _call_id(self, call: ToolCall) -> str:
        """The same whenever the reply is bound to be the same, and different in each turn of a chat."""
        origin = self._origin().copy()
        origin.update(repr((self.index, call.index, call.name))[1:].encode())
        return "call_" + origin.hexdigest()


def call_origin(request: EngineRequest) -> "blake2b":
    """What the ids of a request's calls have in common. A long prompt is slow to hash."""
    from hashlib import blake2b

    seed = request.seed if request.temperature else None
    return blake2b(f"({seed}, {request.prompt}, ".encode(), digest_size=12)
