"""One of a request's outputs, as it grows."""

from dataclasses import replace

from fleetwing.backends.base import Drawn
from fleetwing.engine.request import TokenRequest
from fleetwing.params import SamplingParams
from fleetwing.results import Delta, FinishReason, Output, ToolCall
from fleetwing.text.reply import Piece, ReplyReader


class Choice:
    def __init__(
        self, index: int, request: TokenRequest, params: SamplingParams, reader: ReplyReader
    ) -> None:
        self.index = index
        self.reader = reader
        self.finish_reason: FinishReason | None = None
        self._request = request
        self._params = params
        self._drawn: list[Drawn] = []
        self._pieces: list[Piece] = []
        self._logprob = 0.0
        self._stop_token: int | None = None

    def add(self, drawn: Drawn) -> Piece:
        self._drawn.append(drawn)
        self._logprob += drawn.logprob
        if drawn.token not in self._request.stop_token_ids:
            return self._keep(self.reader.add(drawn.token))
        if drawn.token in (self._params.stop_token_ids or ()):
            self._stop_token = drawn.token
        return Piece()

    def end(self, reason: FinishReason) -> Piece:
        piece = self._keep(self.reader.finish())
        called = self.reader.tools is not None and self.reader.tools.has_only_whole_calls
        self.finish_reason = "tool_calls" if called and reason == "stop" else reason
        return piece

    def score(self) -> float:
        return self._logprob / float(max(1, len(self._drawn)) ** self._params.length_penalty)

    def delta(self, piece: Piece, drawn: list[Drawn]) -> Delta:
        scored = self._params.logprobs is not None
        return Delta(
            index=self.index,
            text=piece.text,
            reasoning=piece.reasoning,
            tool_calls=list(piece.tool_calls),
            token_ids=[each.token for each in drawn],
            logprobs=[each.logprob for each in drawn] if scored else None,
            top_logprobs=[dict(each.top) for each in drawn] if scored else None,
            cumulative_logprob=self._logprob if scored else None,
            finish_reason=self.finish_reason,
        )

    def output(self) -> Output:
        assert self.finish_reason is not None
        scored = self._params.logprobs is not None
        ranked = self._params.searches_beams or self._params.best_of is not None
        return Output(
            text="".join(piece.text for piece in self._pieces),
            reasoning="".join(piece.reasoning for piece in self._pieces) or None,
            tool_calls=_join([fragment for piece in self._pieces for fragment in piece.tool_calls]),
            token_ids=[drawn.token for drawn in self._drawn],
            finish_reason=self.finish_reason,
            stop_reason=self.reader.stops.matched or self._stop_token,
            logprobs=[drawn.logprob for drawn in self._drawn] if scored else None,
            top_logprobs=[dict(drawn.top) for drawn in self._drawn] if scored else None,
            cumulative_logprob=self._logprob if scored or ranked else None,
        )

    def _keep(self, piece: Piece) -> Piece:
        if piece.tool_calls:
            calls = [
                replace(call, id=self._call_id(call)) if call.name else call for call in piece.tool_calls
            ]
            piece = piece._replace(tool_calls=calls)
        self._pieces.append(piece)
        return piece

    def _call_id(self, call: ToolCall) -> str:
        """The same whenever the reply is bound to be the same, and different in each turn of a chat."""
        from hashlib import blake2b

        seed = self._request.seed if self._request.temperature else None
        origin = (seed, self._request.prompt, self.index, call.index, call.name)
        return "call_" + blake2b(repr(origin).encode(), digest_size=12).hexdigest()


def _join(fragments: list[ToolCall]) -> list[ToolCall]:
    return [
        replace(first, arguments="".join(each.arguments for each in fragments if each.index == first.index))
        for first in fragments
        if first.name
    ]
