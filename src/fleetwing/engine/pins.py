"""A pin is a request that generates nothing, and whose blocks stay held after it ends."""

import logging
import os
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Self

from fleetwing.backends.step import SampleResult
from fleetwing.engine.request import FinishedRequest
from fleetwing.errors import EngineError
from fleetwing.results import FinishReason

logger = logging.getLogger("fleetwing")


class Pin:
    """Keeps a prefix in the cache until it is closed, or until a request cannot run without its blocks."""

    def __init__(self, tokens: int, is_held: Callable[[], bool], release: Callable[[], None]) -> None:
        self._tokens = tokens
        process = os.getpid()  # A forked child's copy holds nothing, and has no engine to wait for.
        self._is_held: Callable[[], bool] = lambda: os.getpid() == process and is_held()
        self._release = release

    @property
    def num_tokens(self) -> int:
        """How many tokens it holds now: all of the prefix, or none."""
        return self._tokens if self._is_held() else 0

    def close(self) -> None:
        """Gives the blocks back, waiting at most for the step under way. They stay cached like any others."""
        if self._is_held():
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class PinListener:
    """Settles `future` when the prefix is computed, refused, or overtaken by the engine's end."""

    def __init__(self, pin: Pin, why_stopped: Callable[[], str | None]) -> None:
        self.future: Future[Pin] = Future()
        self._pin = pin
        self._why_stopped = why_stopped

    def on_token(self, choice: int, sampled: SampleResult) -> bool:
        raise AssertionError("A pin samples no token")

    def on_choice_end(self, choice: int, reason: FinishReason) -> None:
        """Only the outcome matters."""

    def on_finish(self, outcome: FinishedRequest) -> None:
        if stopped := self._why_stopped():
            with suppress(InvalidStateError):
                self.future.set_exception(EngineError(stopped))
        else:
            self.settle(outcome.error)

    def settle(self, refusal: str | None) -> None:
        if refusal:
            logger.warning("A prefix was not pinned: %s", refusal)
        try:
            self.future.set_result(self._pin)
        except InvalidStateError:  # The caller cancelled, so no one else can close it.
            self._pin.close()
