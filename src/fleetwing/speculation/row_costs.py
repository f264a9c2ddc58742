"""What a decode step costs, by its number of rows.

The first rows hide behind the reading of the weights, and later ones come in tiles. Speculation lives in
just those bends, which the scheduler's predictor smooths over. So this is a table, under one factor for all
that moves its entries alike: the length of the contexts, and the machine's present speed.
"""

import math

MOST_ROWS = 128
_KNEE = 6.0  # the first guess at where arithmetic starts to take longer than reading
_MOST_SURPRISE = 0.2  # as a logarithm, so that one stall teaches little
_SPEED_RATE = 0.3
_LEAST_RATE = 0.03


def _first_guess(rows: int) -> float:
    return math.hypot(1, rows / _KNEE)


class RowCosts:
    def __init__(self) -> None:
        self.unit_seconds = 0.0  # what a cost of 1 takes at present
        self._costs = [_first_guess(rows) for rows in range(MOST_ROWS + 1)]
        self._visits = [0] * (MOST_ROWS + 1)

    def observe(self, rows: int, seconds: float) -> None:
        if not self.unit_seconds:
            self.unit_seconds = seconds / self._costs[rows]
        surprise = math.log(seconds / (self.unit_seconds * self._costs[rows]))
        bounded = min(max(surprise, -_MOST_SURPRISE), _MOST_SURPRISE)
        self._visits[rows] += 1
        self._costs[rows] *= math.exp(bounded * max(1 / (self._visits[rows] + 2), _LEAST_RATE))
        self.unit_seconds *= math.exp(bounded * _SPEED_RATE)

    def curve(self, rows: int, more: int) -> list[float]:
        """The cost of `rows`, and of up to `more` beyond. It never falls."""
        costs, last = self._costs, min(rows + more, MOST_ROWS)
        for count in range(2, last + 1):  # What has not been tried follows on from what has.
            if not self._visits[count]:
                costs[count] = costs[count - 1] * _first_guess(count) / _first_guess(count - 1)
        curve = costs[rows : last + 1]
        # An entry that came out too high would never be chosen again, and so never corrected.
        for index in range(len(curve) - 2, -1, -1):
            curve[index] = min(curve[index], curve[index + 1])
        return curve
