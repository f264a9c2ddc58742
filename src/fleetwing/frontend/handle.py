"""`RequestHandle`: what a caller holds of any prepared request, whether it generates or pools."""

from concurrent.futures import Future
from typing import Generic, TypeVar

from fleetwing.backends.step import SampleResult
from fleetwing.engine.request import EngineRequest, FinishedRequest
from fleetwing.results import FinishReason

_T = TypeVar("_T")


class RequestHandle(Generic[_T]):
    """One request's listener and its caller's handle. Whoever waits on `future` is woken only at the end."""

    def __init__(self, request: EngineRequest, adapter_name: str | None) -> None:
        self.request = request
        self.adapter_name = adapter_name
        self.request_id: int | None = None  # the engine's, once submitted
        self.cancelled = False
        self.is_outage = False  # it failed because another machine was lost
        self.future: Future[_T] = Future()
        # Only the engine finishes a request, even a cancelled one, so no one may cancel its future.
        self.future.set_running_or_notify_cancel()

    def on_token(self, choice: int, sampled: SampleResult) -> bool:
        return False

    def on_choice_end(self, choice: int, reason: FinishReason) -> None:
        pass

    def on_finish(self, finished: FinishedRequest) -> None:
        self.is_outage = finished.is_outage
        self.future.set_result(self._result(finished))

    def _result(self, finished: FinishedRequest) -> _T:
        raise NotImplementedError


class PoolingHandle(RequestHandle[FinishedRequest]):
    """The request of one text to embed, or of one pair to score. Its result's `pooled` is the vector."""

    def _result(self, finished: FinishedRequest) -> FinishedRequest:
        return finished
