"""Bias, penalties and `min_tokens` as arrays that a token updates in place, whatever the length."""

import copy
from collections import Counter, deque

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import Edits
from fleetwing.engine.request import TokenRequest


class Penalties:
    """The offsets are the stop tokens', then the bias, then one for each distinct generated token."""

    def __init__(self, request: TokenRequest) -> None:
        self._request = request
        stops = sorted(request.stop_token_ids) if request.min_tokens else []
        self._stops = len(stops)
        self._ids = np.array([*stops, *request.logit_bias], np.int32)
        self._offsets = np.array([-np.inf] * len(stops) + [*request.logit_bias.values()], np.float32)
        self._size = len(self._ids)
        self._places: dict[int, tuple[int, int]] = {}  # a generated token's index and count
        self._seen: set[int] = set()  # stays empty without a repetition penalty
        if request.repetition_penalty != 1:
            self._seen.update(request.prompt[request.source_length :])
        self._repeated = np.array(sorted(self._seen), np.int32)

    @staticmethod
    def count_for(request: TokenRequest) -> bool:
        return bool(request.presence_penalty or request.frequency_penalty or request.repetition_penalty != 1)

    @staticmethod
    def apply_to(request: TokenRequest) -> bool:
        counted = Penalties.count_for(request)
        return bool(counted or request.logit_bias or (request.min_tokens and request.stop_token_ids))

    def edits(self, generated: int, allowed: NDArray[np.int32] | None) -> Edits:
        """Views, which hold until the next `add`."""
        request = self._request
        repeated = self._repeated[: len(self._seen)] if self._seen else None
        live = slice(0 if generated < request.min_tokens else self._stops, self._size)
        if live.start == live.stop:
            return Edits(repeated, request.repetition_penalty, allowed=allowed)
        return Edits(repeated, request.repetition_penalty, self._ids[live], self._offsets[live], allowed)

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
    """For `repeat_last_n`. A token also leaves the window, so the arrays are made anew for each draw."""

    def __init__(self, request: TokenRequest, length: int) -> None:
        super().__init__(request)
        prompt = request.prompt[max(request.source_length, len(request.prompt) - length) :]
        self._length = length
        self._window = deque(prompt)
        self._counts = Counter(prompt)
        self._generated: Counter[int] = Counter()  # those in the window that are not the prompt's
        self._of_prompt = len(prompt)

    def edits(self, generated: int, allowed: NDArray[np.int32] | None) -> Edits:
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
            return Edits(repeated, request.repetition_penalty, allowed=allowed)
        return Edits(repeated, request.repetition_penalty, ids, offsets, allowed)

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


def penalties_for(request: TokenRequest) -> Penalties | None:
    if request.repeat_last_n is not None and Penalties.count_for(request):
        return RecentPenalties(request, request.repeat_last_n)
    return Penalties(request) if Penalties.apply_to(request) else None
