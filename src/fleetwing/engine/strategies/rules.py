"""Bias, penalties and `min_tokens` as arrays that a token updates in place, whatever the length."""

import copy
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import LogitEdits
from fleetwing.engine.request import EngineRequest, FinishReason
from fleetwing.engine.sequence import RequestFailure, guarded


class Penalties:
    """The offsets are the stop tokens', then the bias, then one for each distinct generated token."""

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        stops = sorted(request.stop_token_ids) if request.min_tokens else []
        self._stops = len(stops)
        self._ids = np.array([*stops, *request.logit_bias], np.int32)
        self._offsets = np.array([-np.inf] * len(stops) + [*request.logit_bias.values()], np.float32)
        self._size = len(self._ids)
        self._places: dict[int, tuple[int, int]] = {}  # a generated token's index and count
        self._seen: set[int] = set()  # stays empty without a repetition penalty
        if request.repetition_penalty != 1:
            self._seen.update(request.prompt[request.penalties_from :])
        self._repeated = np.array(sorted(self._seen), np.int32)

    @staticmethod
    def count_for(request: EngineRequest) -> bool:
        return bool(request.presence_penalty or request.frequency_penalty or request.repetition_penalty != 1)

    @staticmethod
    def apply_to(request: EngineRequest) -> bool:
        counted = Penalties.count_for(request)
        return bool(counted or request.logit_bias or (request.min_tokens and request.stop_token_ids))

    def edits(self, generated: int, allowed: NDArray[np.int32] | None) -> LogitEdits:
        """Views, which hold until the next `add`."""
        request = self._request
        repeated = self._repeated[: len(self._seen)] if self._seen else None
        live = slice(0 if generated < request.min_tokens else self._stops, self._size)
        if live.start == live.stop:
            return LogitEdits(repeated, request.repetition_penalty, allowed=allowed)
        return LogitEdits(repeated, request.repetition_penalty, self._ids[live], self._offsets[live], allowed)

    def add(self, token: int) -> None:
        request = self._request
        if self._seen and token not in self._seen:
            if len(self._seen) == len(self._repeated):
                self._repeated = np.resize(self._repeated, 2 * len(self._seen))
            self._repeated[len(self._seen)] = token
            self._seen.add(token)
        if request.presence_penalty or request.frequency_penalty:
            index, count = self._places.get(token, (self._size, 0))
            if index == len(self._ids):
                self._ids = np.resize(self._ids, 2 * index + 1)
                self._offsets = np.resize(self._offsets, 2 * index + 1)
            self._size += not count
            self._places[token] = index, count + 1
            self._ids[index] = token
            self._offsets[index] = -request.presence_penalty - request.frequency_penalty * (count + 1)

    def fork(self) -> "Penalties":
        twin = copy.copy(self)
        twin._ids, twin._offsets, twin._places = self._ids.copy(), self._offsets.copy(), self._places.copy()
        twin._repeated, twin._seen = self._repeated.copy(), self._seen.copy()
        return twin


class RecentPenalties(Penalties):
    """For `repeat_last_n`. A token also leaves the window, so the arrays are made anew for each sample."""

    def __init__(self, request: EngineRequest, length: int) -> None:
        super().__init__(request)
        prompt = request.prompt[max(request.penalties_from, len(request.prompt) - length) :]
        self._length = length
        self._window = deque(prompt)
        self._counts = Counter(prompt)
        self._generated: Counter[int] = Counter()  # those in the window that are not the prompt's
        self._of_prompt = len(prompt)

    def edits(self, generated: int, allowed: NDArray[np.int32] | None) -> LogitEdits:
        request = self._request
        repeated = (
            np.fromiter(self._counts, np.int32) if request.repetition_penalty != 1 and self._counts else None
        )
        first = 0 if generated < request.min_tokens else self._stops
        counts = np.fromiter(self._generated.values(), np.float64)
        offsets = (-request.presence_penalty - request.frequency_penalty * counts).astype(np.float32)
        offsets = np.concatenate([self._offsets[first:], offsets])
        ids = np.concatenate([self._ids[first:], np.fromiter(self._generated, np.int32)])
        if not len(ids):
            return LogitEdits(repeated, request.repetition_penalty, allowed=allowed)
        return LogitEdits(repeated, request.repetition_penalty, ids, offsets, allowed)

    def add(self, token: int) -> None:
        self._window.append(token)
        self._counts[token] += 1
        self._generated[token] += 1
        if len(self._window) > self._length:
            oldest = self._window.popleft()
            for counts in (self._counts,) if self._of_prompt else (self._counts, self._generated):
                counts[oldest] -= 1
                if not counts[oldest]:
                    del counts[oldest]
            self._of_prompt = max(self._of_prompt - 1, 0)

    def fork(self) -> "RecentPenalties":
        twin = copy.copy(self)
        twin._window, twin._counts, twin._generated = (
            self._window.copy(),
            self._counts.copy(),
            self._generated.copy(),
        )
        return twin


def penalties_for(request: EngineRequest) -> Penalties | None:
    if request.repeat_last_n is not None and Penalties.count_for(request):
        return RecentPenalties(request, request.repeat_last_n)
    return Penalties(request) if Penalties.apply_to(request) else None


# MERGED: What one answer may say next, and when it is complete. Sampling and beam search share these rules.


GUIDE_SECONDS = 0.005  # what a request's guides may take of the engine's thread in each step

Arguments = TypeVarTuple("Arguments")
Result = TypeVar("Result")


class GuideTimer:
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


class DecodeRules:
    """Until its first token it only reads the request's own guide, so a queued request costs no fork."""

    __slots__ = (
        "_allowed",
        "_forced",
        "_penalties",
        "_request",
        "generated",
        "guide",
        "is_prepared",
        "timer",
    )

    def __init__(self, request: EngineRequest, clock: Callable[[], float]) -> None:
        self.generated = 0
        self.guide = request.guide
        self.timer = GuideTimer(clock)  # which its forks share
        self.is_prepared = False  # Whether the guide has been asked all that the next sample needs.
        self._request = request
        self._penalties = penalties_for(request)
        self._forced: deque[int] | None = None
        self._allowed: tuple[NDArray[np.int32] | None] | None = None

    @property
    def edits_logits(self) -> bool:
        return self.guide is not None or self._penalties is not None

    @property
    def needs_tokens(self) -> bool:
        """Whether the edits depend on which tokens came, and not only on how many."""
        return self.guide is not None or (self._penalties is not None and Penalties.count_for(self._request))

    def prepare(self) -> None:
        """Asks the guide now what the next sample would ask it."""
        with suppress(RequestFailure):  # The sample fails in the same way.
            if self.forced() < 0:
                self._mask()
        self.is_prepared = True

    def forced(self) -> int:
        """The token that must come next, or -1."""
        if self.guide is None:
            return -1
        if self._forced is None:
            self._forced = deque(self.timer.ask(self.guide.forced))
        return self._forced[0] if self._forced else -1

    def edits(self, unseen: int = 0) -> LogitEdits | None:
        """`unseen` tokens are sampled, but not yet accepted."""
        allowed = None if self.guide is None else self._mask()
        if self._penalties:
            return self._penalties.edits(self.generated + unseen, allowed)
        return None if allowed is None else LogitEdits(allowed=allowed)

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
                self.guide = self.timer.ask(self.guide.fork)
            if self.timer.ask(self.guide.accept, token):
                return "stop"
        return "length" if self.generated >= self._request.max_tokens else None

    def fork(self) -> "DecodeRules":
        twin = copy.copy(self)
        twin._penalties = self._penalties.fork() if self._penalties else None
        twin._forced = self._forced.copy() if self._forced else None
        twin._allowed, twin.is_prepared = None, False
        if self.guide is not None and self.generated:
            twin.guide = self.timer.ask(self.guide.fork)
        return twin

    def _mask(self) -> NDArray[np.int32] | None:
        assert self.guide is not None
        self._allowed = self._allowed or (self.timer.ask(self.guide.allowed),)
        return self._allowed[0]
