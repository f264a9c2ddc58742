"""Finds how this CPU reads memory fastest, by trying a few ways on the steps that a model runs anyway.

A step with few rows takes as long as reading its weights. Reading at four places by turns is 1.5x as fast
as at one on a Xeon, and 0.7x on a Zen 5. No way changes a result, so all can be tried on real requests.
"""

from itertools import cycle
from statistics import median
from typing import NamedTuple


class ReadPattern(NamedTuple):
    """How a thread reads what it needs only once; see native/formats/weight_format.h."""

    places: int
    lead: int
    non_temporal: bool


READ_PATTERNS = (
    ReadPattern(1, 6144, False),
    ReadPattern(4, 1024, False),
    ReadPattern(1, 5120, True),
    ReadPattern(4, 512, False),
)
_PAIRS, _HASTY_PAIRS = 15, 3  # of steps in a trial, and in one whose outcome is plain
_PLAIN_RATIO = 1.15
_WINNING_RATIO = 0.995
_REST_STEPS = 1000  # between two rounds of trials


class ReadTuner:
    """Keeps the best pattern so far, and tries each other one against it on alternate steps.

    A machine's speed drifts, so only neighbouring steps are compared, and only if they had the same rows.
    """

    def __init__(self) -> None:
        self.best = self.pattern = READ_PATTERNS[0]  # `pattern` is for the next step
        self._rivals = cycle(READ_PATTERNS)
        self._rest = self._trials = 0
        self._last: tuple[int, float] | None = None  # the rows and seconds of the step before
        self._begin_trial()

    def observe(self, rows: int, seconds: float) -> None:
        """Learns from a step that read as `pattern` said."""
        if self._rest:
            self._rest -= 1
            return
        last, self._last = self._last, (rows, seconds)
        is_rival = self.pattern == self._rival
        self.pattern = self.best if is_rival else self._rival
        if last and last[0] == rows and last[1] > 0 and seconds > 0:
            self._ratios.append(seconds / last[1] if is_rival else last[1] / seconds)
            is_plain = median(self._ratios) > _PLAIN_RATIO or max(self._ratios) < 1 / _PLAIN_RATIO
            if len(self._ratios) >= (_HASTY_PAIRS if is_plain else _PAIRS):
                self._end_trial()

    def _begin_trial(self) -> None:
        self._rival = next(each for each in self._rivals if each != self.best)
        self._ratios: list[float] = []  # of the rival's seconds to the best's
        self._last, self.pattern = None, self.best

    def _end_trial(self) -> None:
        if median(self._ratios) < _WINNING_RATIO:
            self.best = self._rival
        self._trials += 1
        if self._trials % (len(READ_PATTERNS) - 1) == 0:
            self._rest = _REST_STEPS
        self._begin_trial()
