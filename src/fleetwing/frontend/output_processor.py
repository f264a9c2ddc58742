"""From the engine's tokens to the caller's deltas and result.

The engine knows only integers, and tells a listener of each token that it samples. An `OutputProcessor` is
that listener for one request. It detokenizes, looks for stop strings, reasoning and tool calls, and tells the
engine when the text says to stop. All this runs on the engine's thread, between two steps.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

from fleetwing.backends.step import SampleResult
from fleetwing.engine.request import EngineRequest, FinishedRequest, TopLogprobArrays
from fleetwing.frontend.handle import RequestHandle
from fleetwing.frontend.renderer import TokenPrompt
from fleetwing.frontend.text.detokenizer import ReplyDelta, ReplyParser
from fleetwing.params import SamplingParams
from fleetwing.results import Delta, FinishReason, Output, Result, ToolCall

if TYPE_CHECKING:
    from fleetwing.frontend.structured.choices import ChoiceTree


class OutputProcessor(RequestHandle[Result]):
    """The handle of a request that generates."""

    def __init__(
        self,
        request: EngineRequest,
        prompt: TokenPrompt,
        params: SamplingParams,
        parser: ReplyParser,
        choice_tree: "ChoiceTree | None" = None,
    ) -> None:
        super().__init__(request, params.adapter)
        self.choice_tree = choice_tree  # of a table's row; it weighs the result's output
        # Set before submitting, to stream. It runs on the engine's thread, so it must not block.
        self.on_delta: Callable[[Delta], object] | None = None
        self._prompt = prompt
        self._params = params
        self._is_packed = False
        self._stopped_itself = False  # The engine takes that for a stop, but it is a cancellation.
        id_prefix = cache(partial(_call_id_prefix, request))
        self._choices = [
            _OutputBuilder(index, request, params, parser.fork(), id_prefix)
            for index in range(request.choices)
        ]
        self._last_delta: Delta | None = None  # of the choice that ended last, kept to carry the result

    def pack(self) -> None:
        """Keeps the result's tokens and scores in arrays, which its reader can only count and iterate over.

        They take an eighth of the memory of lists and dicts. Call it before submitting.
        """
        self._is_packed = True
        for choice in self._choices:
            choice.pack()

    def on_token(self, choice: int, sampled: SampleResult) -> bool:
        """Takes a choice's next token, and returns whether the choice must stop."""
        output = self._choices[choice]
        parsed = output.add(sampled)
        if self.on_delta is not None:
            self.on_delta(output.delta(parsed, [sampled]))
        # Ctrl-C can land between submitting and learning the id; then this is the only way to stop.
        self._stopped_itself |= self.cancelled and self.request_id is None
        return output.parser.is_over or self._stopped_itself

    def on_choice_end(self, choice: int, reason: FinishReason) -> None:
        ended = self._choices[choice]
        delta = ended.delta(ended.end(self._true_reason(reason)), [])
        if all(each.finish_reason for each in self._choices):
            self._last_delta = delta
        elif self.on_delta is not None:
            self.on_delta(delta)

    def on_finish(self, finished: FinishedRequest) -> None:
        super().on_finish(finished)
        if self.on_delta is not None:
            delta = self._last_delta or Delta(text="", token_ids=[], finish_reason=finished.finish_reason)
            self.on_delta(replace(delta, result=self.future.result()))

    def _true_reason(self, reason: FinishReason) -> FinishReason:
        return "cancelled" if self._stopped_itself and reason != "error" else reason

    def _result(self, finished: FinishedRequest) -> Result:
        scores = finished.prompt_scores
        scored = self.request.prompt_logprobs is not None
        given = self._prompt.given_ids
        unpredicted = [None] * (len(given) - len(self._prompt.continued_ids) + 1)
        return Result(
            outputs=self._outputs(self._true_reason(finished.finish_reason)),
            prompt_token_ids=list(given),
            prompt_logprobs=[*unpredicted, *scores.logprobs] if scored else None,
            prompt_top_logprobs=self._prompt_top(scores.top, unpredicted) if scored else None,
            num_cached_tokens=finished.num_cached_tokens,
            error=finished.error,
            metrics=finished.metrics,
        )

    def _prompt_top(self, top: TopLogprobArrays, unpredicted: list[None]) -> Any:
        if self._is_packed:
            return replace(top, counts=array("B", bytes(len(unpredicted))) + top.counts)
        return [*unpredicted, *top]

    def _outputs(self, reason: FinishReason) -> list[Output]:
        # A constraint may leave a beam search fewer hypotheses than were asked for.
        ended = [choice for choice in self._choices if choice.finish_reason]
        if not ended:
            return [Output(text="", token_ids=[], finish_reason=reason)]
        if len(ended) <= self._params.n:
            return [choice.output() for choice in ended]
        ended.sort(key=_OutputBuilder.score, reverse=True)
        best = [choice.output() for choice in ended[: self._params.n]]
        if reason in ("cancelled", "error"):  # A sample that was cut short might have beaten these.
            return [replace(output, finish_reason=reason, stop_reason=None) for output in best]
        return best


@dataclass
class _OutputBuilder:
    """One choice, kept in the form of its `Output`, so that finishing a long one stalls no step."""

    index: int
    request: EngineRequest
    params: SamplingParams
    parser: ReplyParser
    id_prefix: Callable[[], blake2b]
    finish_reason: FinishReason | None = None

    def __post_init__(self) -> None:
        self._token_ids: Any = []  # These three are lists, or what `pack` puts in their place.
        self._logprobs: Any = []
        self._top_logprobs: Any = []
        self._text = bytearray()
        self._reasoning = bytearray()
        self._reasoning_tokens = 0
        self._calls: dict[int, tuple[ToolCall, bytearray]] = {}  # first fragments, and arguments
        self._logprob = 0.0
        self._stop_token: int | str | None = None

    def pack(self) -> None:
        self._token_ids, self._logprobs, self._top_logprobs = array("i"), array("d"), TopLogprobArrays()

    def add(self, sampled: SampleResult) -> ReplyDelta:
        self._token_ids.append(sampled.token)
        if self.params.logprobs is not None or self.request.allowed_logprobs:
            self._logprobs.append(sampled.logprob)
            self._top_logprobs.append(dict(sampled.top))
        self._logprob += sampled.logprob
        if sampled.token not in self.request.stop_token_ids:
            return self._keep(self.parser.add(sampled.token))
        is_by_id = sampled.token in (self.params.stop_token_ids or ())
        self._stop_token = sampled.token if is_by_id else self.parser.stop_strings.tokens.get(sampled.token)
        return ReplyDelta()

    def end(self, reason: FinishReason) -> ReplyDelta:
        parsed = self._keep(self.parser.finish())
        called = self.parser.tools is not None and self.parser.tools.has_only_whole_calls
        self.finish_reason = "tool_calls" if called and reason == "stop" else reason
        return parsed

    def score(self) -> float:
        return self._logprob / float(max(1, len(self._token_ids)) ** self.params.length_penalty)

    def delta(self, parsed: ReplyDelta, sampled: list[SampleResult]) -> Delta:
        scored = self.params.logprobs is not None
        return Delta(
            index=self.index,
            text=parsed.text,
            reasoning=parsed.reasoning,
            tool_calls=list(parsed.tool_calls),
            token_ids=[each.token for each in sampled],
            logprobs=[each.logprob for each in sampled] if scored else None,
            top_logprobs=[dict(each.top) for each in sampled] if scored else None,
            cumulative_logprob=self._logprob if scored else None,
            finish_reason=self.finish_reason,
        )

    def output(self) -> Output:
        assert self.finish_reason is not None
        scored = self.params.logprobs is not None
        ranked = self.params.searches_beams or self.params.best_of is not None
        return Output(
            text=self._text.decode(),
            reasoning=self._reasoning.decode() or None,
            tool_calls=[replace(call, arguments=text.decode()) for call, text in self._calls.values()],
            token_ids=self._token_ids,
            num_reasoning_tokens=self._reasoning_tokens,
            finish_reason=self.finish_reason,
            stop_reason=self.parser.stop_string or self._stop_token,
            logprobs=self._logprobs if scored else None,
            top_logprobs=self._top_logprobs if scored or self.request.allowed_logprobs else None,
            cumulative_logprob=self._logprob if scored or ranked else None,
        )

    def _keep(self, parsed: ReplyDelta) -> ReplyDelta:
        self._text += parsed.text.encode()
        if parsed.tool_calls:
            calls = [self._with_id(call) if call.name else call for call in parsed.tool_calls]
            parsed = parsed._replace(tool_calls=calls)
            for call in calls:
                self._calls.setdefault(call.index, (call, bytearray()))[1].extend(call.arguments.encode())
        if parsed.reasoning:
            self._reasoning += parsed.reasoning.encode()
            self._reasoning_tokens = len(self._token_ids)
        return parsed

    def _with_id(self, call: ToolCall) -> ToolCall:
        """The call with an id that repeats whenever the reply is bound to, and differs in each turn."""
        id_prefix = self.id_prefix().copy()
        id_prefix.update(repr((self.index, call.index, call.name))[1:].encode())
        return replace(call, id="call_" + id_prefix.hexdigest(), text_offset=len(self._text.decode()))


def _call_id_prefix(request: EngineRequest) -> blake2b:
    """The hash that the ids of a request's calls all start from. A long prompt is slow to hash."""
    seed = request.seed if request.temperature else None
    return blake2b(f"({seed}, {request.prompt}, ".encode(), digest_size=12)
