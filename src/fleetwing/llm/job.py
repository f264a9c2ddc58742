"""One request on its way through the engine, turning its tokens into text."""

import math
from collections.abc import Callable
from concurrent.futures import Future

from fleetwing.backends.base import Drawn
from fleetwing.engine.request import Outcome, TokenRequest
from fleetwing.results import Delta, Metrics, Output, Result
from fleetwing.text.detokenizer import Detokenizer
from fleetwing.text.stops import StopScanner


class Job:
    """The engine's listener for a request. Whoever waits on `future` is woken once, at the end."""

    def __init__(self, request: TokenRequest, detokenizer: Detokenizer, stops: StopScanner) -> None:
        self.request = request
        self.request_id: int | None = None  # the engine's, once submitted
        self.cancelled = False
        # Set before submitting, to stream. It runs on the engine's thread, so it must not block.
        self.on_delta: Callable[[Delta], object] | None = None
        self.future: Future[Result] = Future()
        # Only the engine ends a job, even a cancelled one; asyncio must not cancel the future under it.
        self.future.set_running_or_notify_cancel()
        self._detokenizer = detokenizer
        self._stops = stops
        self._drawn: list[Drawn] = []
        self._pieces: list[str] = []

    def on_token(self, choice: int, drawn: Drawn) -> bool:
        self._drawn.append(drawn)
        is_eos = drawn.token in self.request.stop_token_ids
        text = "" if is_eos else self._stops.add(self._detokenizer.add(drawn.token))
        self._pieces.append(text)
        if self.on_delta is not None:
            logprobs = None if self.request.logprobs is None else [drawn.logprob]
            self.on_delta(Delta(text=text, token_ids=[drawn.token], logprobs=logprobs))
        # Ctrl-C can land between submitting and learning the id; then this is the only way to stop.
        return self._stops.matched is not None or (self.cancelled and self.request_id is None)

    def on_choice_end(self, choice: int, reason: str) -> None:
        """With one choice, `on_finish` says the same."""

    def on_finish(self, outcome: Outcome) -> None:
        tail = self._stops.add(self._detokenizer.finish()) + self._stops.finish()
        self._pieces.append(tail)
        result = self._result(outcome)
        self.future.set_result(result)
        if self.on_delta is not None:
            logprobs: list[float] | None = None if self.request.logprobs is None else []
            reason = result.outputs[0].finish_reason
            self.on_delta(
                Delta(text=tail, token_ids=[], logprobs=logprobs, finish_reason=reason, result=result)
            )

    def _result(self, outcome: Outcome) -> Result:
        scores = outcome.prompt_scores
        scored = self.request.prompt_logprobs is not None
        return Result(
            outputs=[self._output(outcome)],
            prompt_token_ids=self.request.prompt,
            prompt_logprobs=[None, *(drawn.logprob for drawn in scores)] if scored else None,
            prompt_top_logprobs=[None, *(dict(drawn.top) for drawn in scores)] if scored else None,
            num_cached_tokens=outcome.num_cached_tokens,
            error=outcome.error,
            metrics=Metrics(
                queue_seconds=outcome.queue_seconds,
                first_token_seconds=outcome.first_token_seconds,
                decode_seconds=outcome.decode_seconds,
                mean_batch_size=outcome.mean_batch_size,
                tokens_per_step=outcome.tokens_per_step,
            ),
        )

    def _output(self, outcome: Outcome) -> Output:
        scored = self.request.logprobs is not None
        logprobs = [drawn.logprob for drawn in self._drawn]
        return Output(
            text="".join(self._pieces),
            token_ids=[drawn.token for drawn in self._drawn],
            finish_reason=outcome.finish_reason,
            stop_reason=self._stops.matched,
            logprobs=logprobs if scored else None,
            top_logprobs=[dict(drawn.top) for drawn in self._drawn] if scored else None,
            cumulative_logprob=math.fsum(logprobs) if scored else None,
        )


def refused(error: Exception) -> Result:
    """The result of a request that never reached the engine."""
    output = Output(text="", token_ids=[], finish_reason="error")
    return Result(outputs=[output], prompt_token_ids=[], error=str(error))
