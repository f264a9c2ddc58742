"""What a decode step costs, by its number of rows.

The first rows hide behind the reading of the weights, and later ones come in tiles. Speculation lives in
just those bends, which the scheduler's predictor smooths over. So this is a table of what each row adds. It
learns only from the ratio of one step's time to the last one's, which the machine's drift hardly affects.
A round trip to another machine is measured, and need not be learned.
"""

import math
from collections.abc import Callable
from itertools import accumulate

MOST_ROWS = 128
_KNEE = 6.0  # the first guess at where arithmetic starts to take longer than reading
_MOST_SURPRISE = 0.3  # as a logarithm, so that one stall teaches little
_LEAST_DOUBT = 0.03  # as a share of the noise in one ratio
_SPEED_RATE = 0.2
_LEAST_WORK = 0.02  # of a step, however long its round trip is thought to be


class RowCosts:
    def __init__(self, round_trip: Callable[[], float] | None = None) -> None:
        self._round_trip = round_trip or (lambda: 0.0)
        self.unit_seconds = 0.0  # what a cost of 1 takes at present
        guesses = [math.log(math.hypot(1, rows / _KNEE)) for rows in range(MOST_ROWS + 1)]
        # Entry n is the logarithm of the cost of n + 1 rows over that of n, and how unsure it is.
        self._rises = [guesses[rows + 1] - guesses[rows] for rows in range(MOST_ROWS)]
        self._doubts = [1.0] * MOST_ROWS
        self._last = 0, 0.0  # rows and seconds

    def observe(self, rows: int, seconds: float) -> None:
        seconds = max(seconds - self._round_trip(), _LEAST_WORK * seconds)
        last, self._last = self._last, (rows, seconds)
        if last[0] and last[0] != rows:
            (few, few_seconds), (many, many_seconds) = sorted([last, self._last])
            surprise = _bounded(math.log(many_seconds / few_seconds) - sum(self._rises[few:many]))
            total = sum(self._doubts[few:many]) + 1
            for row in range(few, many):  # a Kalman filter without covariances
                gain = self._doubts[row] / total
                self._rises[row] += gain * surprise
                self._doubts[row] = max(self._doubts[row] * (1 - gain), _LEAST_DOUBT)
        seen = seconds / math.exp(sum(self._rises[:rows]))
        unit = self.unit_seconds or seen
        self.unit_seconds = unit * math.exp(_SPEED_RATE * _bounded(math.log(seen / unit)))

    def curve(self, rows: int, more: int) -> list[float]:
        """The cost of `rows`, and of up to `more` beyond. It never falls."""
        logs = list(accumulate(self._rises[rows : rows + more], initial=sum(self._rises[:rows])))
        fixed = self._round_trip() / self.unit_seconds if self.unit_seconds else 0.0
        return [fixed + math.exp(log) for log in accumulate(reversed(logs), min)][::-1]


def _bounded(surprise: float) -> float:
    return min(max(surprise, -_MOST_SURPRISE), _MOST_SURPRISE)
