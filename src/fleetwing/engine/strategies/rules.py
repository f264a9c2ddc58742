"""What one answer may say next, and when it is complete: logit edits, guides and stop rules.

Sampling and beam search share these rules. A strategy gives them each token, and asks them for the edits to
the next token's logits, which the runner applies.
"""

import copy
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import LogitEdits
from fleetwing.engine.request import EngineRequest
from fleetwing.engine.sequence import (
    DecodeStrategy,
    RequestFailure,
    Sequence,
    SequenceControl,
    _Arguments,
    _Returned,
    guarded,
)
from fleetwing.results import FinishReason

GUIDE_SECONDS = 0.005  # what a request's guides may take of the engine's thread in each step
_SPARE_REPEATED = 256  # new tokens between two copies of the array of repeated ones


class Penalties:
    """Bias, penalties and `min_tokens`, as arrays that each token updates in place, whatever the length.

    The offsets are the stop tokens', then the bias, then one for each distinct generated token.
    Forks share what is known of the prompt.
    """

    def __init__(self, request: EngineRequest) -> None:
        self._request = request
        stops = sorted(request.stop_token_ids) if request.min_tokens else []
        self._stops = len(stops)
        self._ids = np.array([*stops, *request.logit_bias], np.int32)
        self._offsets = np.array([-np.inf] * len(stops) + [*request.logit_bias.values()], np.float32)
        self._size = len(self._ids)
        self._places: dict[int, tuple[int, int]] = {}  # a generated token's index and count
        last_n, prompt = request.repeat_last_n, request.prompt
        # The first position of the prompt that counts, and the generated tokens that will cease to.
        self._oldest = max(request.penalties_from, 0 if last_n is None else len(prompt) - last_n)
        self._window: deque[int] = deque()
        # How often a token counts is the sum of these two. The first never changes.
        self._in_prompt = Counter(prompt[self._oldest :] if request.repetition_penalty != 1 else ())
        self._since_prompt: dict[int, int] = {}
        self._repeated = np.array(sorted(self._in_prompt), np.int32)  # starts with the tokens that count
        self._num_repeated = len(self._repeated)
        self._shares_repeated = False  # with a fork, so it must be copied before it is written

    def edits(self, generated: int, allowed: NDArray[np.int32] | None) -> LogitEdits:
        """The edits after so many tokens. They are views, which hold until the next `add`."""
        request = self._request
        repeated = self._repeated[: self._num_repeated] if self._num_repeated else None
        live = slice(0 if generated < request.min_tokens else self._stops, self._size)
        if live.start == live.stop:
            return LogitEdits(repeated, request.repetition_penalty, allowed=allowed)
        return LogitEdits(repeated, request.repetition_penalty, self._ids[live], self._offsets[live], allowed)

    def add(self, token: int) -> None:
        """Counts a generated token. Under `repeat_last_n` the oldest may cease to count."""
        self._count(token, 1, is_generated=True)
        if (last_n := self._request.repeat_last_n) is None:
            return
        self._window.append(token)
        prompt = self._request.prompt
        if len(self._window) > last_n:
            self._count(self._window.popleft(), -1, is_generated=True)
        elif len(prompt) - self._oldest + len(self._window) > last_n:
            self._count(prompt[self._oldest], -1, is_generated=False)
            self._oldest += 1

    def fork(self) -> "Penalties":
        self._shares_repeated = True
        twin = copy.copy(self)
        twin._ids, twin._offsets, twin._places = self._ids.copy(), self._offsets.copy(), self._places.copy()
        twin._since_prompt, twin._window = self._since_prompt.copy(), self._window.copy()
        return twin

    def _set_repeated(self, token: int, is_repeated: bool) -> None:
        size = self._num_repeated
        if self._shares_repeated or size == len(self._repeated):
            room = np.empty(_SPARE_REPEATED, np.int32)
            self._repeated, self._shares_repeated = np.concatenate((self._repeated[:size], room)), False
        if is_repeated:
            self._repeated[size] = token
        else:
            self._repeated[np.argmax(self._repeated[:size] == token)] = self._repeated[size - 1]
        self._num_repeated += 1 if is_repeated else -1

    def _count(self, token: int, change: int, *, is_generated: bool) -> None:
        request = self._request
        if request.repetition_penalty != 1:
            since = self._since_prompt[token] = self._since_prompt.get(token, 0) + change
            count = self._in_prompt.get(token, 0) + since
            if 0 in (count, count - change):
                self._set_repeated(token, count > 0)
        if is_generated and (request.presence_penalty or request.frequency_penalty):
            index, count = self._places.get(token, (self._size, 0))
            if index == len(self._ids):
                self._ids = np.resize(self._ids, 2 * index + 1)
                self._offsets = np.resize(self._offsets, 2 * index + 1)
            self._size, count = max(self._size, index + 1), count + change
            self._places[token] = index, count
            self._ids[index] = token
            penalty = request.presence_penalty + request.frequency_penalty * count
            self._offsets[index] = -penalty if count else 0


def _counts_tokens(request: EngineRequest) -> bool:
    return bool(request.presence_penalty or request.frequency_penalty or request.repetition_penalty != 1)


def penalties_for(request: EngineRequest) -> Penalties | None:
    applies = _counts_tokens(request) or request.logit_bias or (request.min_tokens and request.stop_token_ids)
    return Penalties(request) if applies else None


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
        """Starts again from 0. Guides that were slow in the last step are expected to be so in this."""
        self.is_slow, self.seconds = is_crowded or self.seconds > GUIDE_SECONDS, 0.0

    def ask(self, call: Callable[[*_Arguments], _Returned], *arguments: *_Arguments) -> _Returned:
        started = self._clock()
        try:
            return guarded(call, *arguments)
        finally:
            self.seconds += self._clock() - started
            self.is_slow |= self.seconds > GUIDE_SECONDS


class DecodeRules:
    """The penalties, guide and stop rules of one answer, as far as it has come.

    Until its first token it only reads the request's own guide, so a queued request costs no fork.
    """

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
        return self.guide is not None or _counts_tokens(self._request)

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
        """The edits to the next token's logits. So many `unseen` tokens are sampled, and not yet accepted."""
        allowed = None if self.guide is None else self._mask()
        if self._penalties:
            return self._penalties.edits(self.generated + unseen, allowed)
        return None if allowed is None else LogitEdits(allowed=allowed)

    def accept(self, token: int) -> FinishReason | None:
        """Takes a generated token. Returns a reason if it is the answer's last."""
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


class RuledStrategy(DecodeStrategy):
    """A strategy that follows `DecodeRules`, whose guide may then work on another thread."""

    rules: DecodeRules

    @property
    def needs_guide(self) -> bool:
        return self.rules.guide is not None

    @property
    def is_behind(self) -> bool:
        """Whether its guide has tokens still to take before it can sample."""
        return False

    def read_ahead(self) -> None:
        """Does the guide's work for the next sample. It touches only the rules, so any thread may do it."""
        self.rules.prepare()

    def catch_up(self, sequence: Sequence, control: SequenceControl) -> None:
        """Gives the sequence any forced tokens that `read_ahead` found, or ends it if that found its end."""
