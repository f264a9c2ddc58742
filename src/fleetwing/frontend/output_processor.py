"""One request on its way through the engine, turning its tokens into deltas and a result."""

from array import array
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

from fleetwing.backends.step import SampleResult
from fleetwing.engine.request import EngineRequest, FinishedRequest, FinishReason, TopLogprobArrays
from fleetwing.frontend.choice import OutputBuilder, call_origin
from fleetwing.frontend.renderer import TokenPrompt
from fleetwing.frontend.text.detokenizer import ReplyParser
from fleetwing.params import SamplingParams
from fleetwing.results import Delta, Metrics, Output, Result


class OutputProcessor:
    """The engine's listener for a request. Whoever waits on `future` is woken once, at the end."""

    def __init__(
        self, request: EngineRequest, prompt: TokenPrompt, params: SamplingParams, reader: ReplyParser
    ) -> None:
        self.request = request
        self.adapter_name = params.adapter
        self.request_id: int | None = None  # the engine's, once submitted
        self.cancelled = False
        self.is_outage = False  # as its outcome says
        # Set before submitting, to stream. It runs on the engine's thread, so it must not block.
        self.on_delta: Callable[[Delta], object] | None = None
        self.future: Future[Result] = Future()
        # Only the engine ends a job, even a cancelled one; asyncio must not cancel the future under it.
        self.future.set_running_or_notify_cancel()
        self._prompt = prompt
        self._params = params
        self._is_packed = False
        self._stopped_itself = False  # The engine takes that for a stop, but it is a cancellation.
        origin = cache(partial(call_origin, request))
        self._choices = [
            OutputBuilder(index, request, params, reader.fork(), origin) for index in range(request.choices)
        ]
        self._last_delta: Delta | None = None  # of the choice that ended last, kept to carry the result

    def pack(self) -> None:
        """Makes the result's tokens and scores arrays, which a reader can only count and iterate over.

        They take an eighth of the memory of lists and dicts. Call it before submitting.
        """
        self._is_packed = True
        for choice in self._choices:
            choice.pack()

    def on_token(self, choice: int, sampled: SampleResult) -> bool:
        growing = self._choices[choice]
        piece = growing.add(sampled)
        if self.on_delta is not None:
            self.on_delta(growing.delta(piece, [sampled]))
        # Ctrl-C can land between submitting and learning the id; then this is the only way to stop.
        self._stopped_itself |= self.cancelled and self.request_id is None
        return growing.reader.is_over or self._stopped_itself

    def on_choice_end(self, choice: int, reason: FinishReason) -> None:
        ended = self._choices[choice]
        delta = ended.delta(ended.end(self._true_reason(reason)), [])
        if all(each.finish_reason for each in self._choices):
            self._last_delta = delta
        elif self.on_delta is not None:
            self.on_delta(delta)

    def on_finish(self, outcome: FinishedRequest) -> None:
        result, self.is_outage = self._result(outcome), outcome.is_outage
        self.future.set_result(result)
        if self.on_delta is not None:
            delta = self._last_delta or Delta(text="", token_ids=[], finish_reason=outcome.finish_reason)
            self.on_delta(replace(delta, result=result))

    def _true_reason(self, reason: FinishReason) -> FinishReason:
        return "cancelled" if self._stopped_itself and reason != "error" else reason

    def _result(self, outcome: FinishedRequest) -> Result:
        scores = outcome.prompt_scores
        scored = self.request.prompt_logprobs is not None
        given = self._prompt.given_ids
        unpredicted = [None] * (len(given) - len(self._prompt.continued_ids) + 1)
        return Result(
            outputs=self._outputs(self._true_reason(outcome.finish_reason)),
            prompt_token_ids=list(given),
            prompt_logprobs=[*unpredicted, *scores.logprobs] if scored else None,
            prompt_top_logprobs=self._prompt_top(scores.top, unpredicted) if scored else None,
            num_cached_tokens=outcome.num_cached_tokens,
            error=outcome.error,
            metrics=Metrics(
                queue_seconds=outcome.queue_seconds,
                first_token_seconds=outcome.first_token_seconds,
                decode_seconds=outcome.decode_seconds,
                mean_batch_size=outcome.mean_batch_size,
                tokens_per_step=outcome.tokens_per_step,
                **asdict(outcome.blocks),
            ),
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
        best = [
            choice.output()
            for choice in sorted(ended, key=OutputBuilder.score, reverse=True)[: self._params.n]
        ]
        if reason in ("cancelled", "error"):  # A sample that was cut short might have beaten these.
            return [replace(output, finish_reason=reason, stop_reason=None) for output in best]
        return best


def rejected_result(error: Exception) -> Result:
    """The result of a request that never reached the engine."""
    output = Output(text="", token_ids=[], finish_reason="error")
    return Result(outputs=[output], prompt_token_ids=[], error=str(error))
