"""Bias, penalties and `min_tokens` as arrays that a token updates in place, whatever the length."""

import copy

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
