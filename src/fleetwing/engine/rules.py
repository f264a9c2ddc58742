"""What one answer may say next, and when it is complete. Sampling and beam search share these rules."""

import copy
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import Edits
from fleetwing.engine.penalties import Penalties, penalties_for
from fleetwing.engine.request import FinishReason, TokenRequest
from fleetwing.engine.task import RequestFailure, guarded

GUIDE_SECONDS = 0.005  # what a request's guides may take of the engine's thread in each step

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class Effort:
    """The time that a request's guides have taken since its last step began."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.seconds = 0.0
        self.is_slow = False
        self._clock = clock

    @property
    def has_time_to_spare(self) -> bool:
        return not self.is_slow and self.seconds < GUIDE_SECONDS / 2

    def start_step(self, *, is_crowded: bool) -> None:
        """Guides that were slow in the last step are expected to be so in this."""
        self.is_slow, self.seconds = is_crowded or self.seconds > GUIDE_SECONDS, 0.0

    def ask(self, call: Callable[[*Arguments], Result], *arguments: *Arguments) -> Result:
        started = self._clock()
        try:
            return guarded(call, *arguments)
        finally:
            self.seconds += self._clock() - started
            self.is_slow |= self.seconds > GUIDE_SECONDS


class Rules:
    """Until its first token it only reads the request's own guide, so a queued request costs no fork."""

    __slots__ = (
        "_allowed",
        "_forced",
        "_penalties",
        "_request",
        "effort",
        "generated",
        "guide",
        "is_prepared",
    )

    def __init__(self, request: TokenRequest, clock: Callable[[], float]) -> None:
        self.generated = 0
        self.guide = request.guide
        self.effort = Effort(clock)  # which its forks share
        self.is_prepared = False  # Whether the guide has been asked all that the next draw needs.
        self._request = request
        self._penalties = penalties_for(request)
        self._forced: deque[int] | None = None
        self._allowed: tuple[NDArray[np.int32] | None] | None = None

    @property
    def edit_logits(self) -> bool:
        return self.guide is not None or self._penalties is not None

    @property
    def need_tokens(self) -> bool:
        """Whether the edits depend on which tokens came, and not only on how many."""
        return self.guide is not None or (self._penalties is not None and Penalties.count_for(self._request))

    def prepare(self) -> None:
        """Asks the guide now what the next draw would ask it."""
        with suppress(RequestFailure):  # The draw fails in the same way.
            if self.forced() < 0:
                self._mask()
        self.is_prepared = True

    def forced(self) -> int:
        """The token that must come next, or -1."""
        if self.guide is None:
            return -1
        if self._forced is None:
            self._forced = deque(self.effort.ask(self.guide.forced))
        return self._forced[0] if self._forced else -1

    def edits(self, unseen: int = 0) -> Edits | None:
        """`unseen` tokens are drawn, but not yet accepted."""
        allowed = None if self.guide is None else self._mask()
        if self._penalties:
            return self._penalties.edits(self.generated + unseen, allowed)
        return None if allowed is None else Edits(allowed=allowed)

    def accept(self, token: int) -> FinishReason | None:
        """Gives a reason if this token is the answer's last."""
        self.generated += 1
        if token in self._request.stop_token_ids:
            return "stop"
        if self._penalties:
            self._penalties.add(token)
        if self.guide is not None:
            if self._forced:
                self._forced.popleft()
            self._forced, self._allowed, self.is_prepared = self._forced or None, None, False
            if self.generated == 1:
                self.guide = self.effort.ask(self.guide.fork)
            if self.effort.ask(self.guide.accept, token):
                return "stop"
        return "length" if self.generated >= self._request.max_tokens else None

    def fork(self) -> "Rules":
        twin = copy.copy(self)
        twin._penalties = self._penalties.fork() if self._penalties else None
        twin._forced = self._forced.copy() if self._forced else None
        twin._allowed, twin.is_prepared = None, False
        if self.guide is not None and self.generated:
            twin.guide = self.effort.ask(self.guide.fork)
        return twin

    def _mask(self) -> NDArray[np.int32] | None:
        assert self.guide is not None
        self._allowed = self._allowed or (self.effort.ask(self.guide.allowed),)
        return self._allowed[0]
