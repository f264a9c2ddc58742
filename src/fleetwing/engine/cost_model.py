"""What a step will cost, learned from the steps so far.

A step costs the sum of five terms, each a count times a weight. An extended Kalman filter follows the
weights' logarithms. So they stay positive, errors are relative, and a machine that speeds up or slows down
moves all five alike: the filter expects that, and need not learn their proportions again.
"""

import math
from collections.abc import Sequence
from operator import mul

from fleetwing.backends.step import KVGroup

# First guesses, in seconds: for the step itself, a row, a row attending to a key, a key read, and a draw.
_GUESSES = (1e-2, 5e-4, 2e-7, 1e-6, 2e-4)
_GUESSED_WEIGHT_BYTES = 140 << 20  # They are for a model of this size on two cores, and grow with a larger.
# Variances of logarithms.
_UNKNOWN_SPEED = 3.0**2
_UNKNOWN_PROPORTION = 1.0**2
_SPEED_DRIFT = 0.05**2  # from one observation to the next, like the one below
_PROPORTION_DRIFT = 0.02**2
_NOISE = 0.1**2
_MOST_SURPRISE = 2.5  # in standard deviations, so that one stall teaches little
_MOST_SPREAD = 4.0  # A weight that sank further below the others could never be seen to matter again.
_DOUBTED_DEVIATIONS, _MOST_DOUBT = 2.0, math.log(1.7)
_ERROR_MEMORY = 100  # observations


class CostModel:
    def __init__(self, groups: Sequence[KVGroup], weight_bytes: int = 0) -> None:
        self.error = 0.0  # the recent mean of |predicted - actual| / actual
        self.widest = 0  # the most sequences seen in one step
        self._reach = max(group.window or math.inf for group in groups)
        scale = max(weight_bytes / _GUESSED_WEIGHT_BYTES, 1.0)
        self._weights = [guess * scale for guess in _GUESSES]
        self._logs = [math.log(scale)] * len(_GUESSES)  # of each weight over its guess
        terms = range(len(_GUESSES))
        self._covariance = [[_UNKNOWN_SPEED + _UNKNOWN_PROPORTION * (i == j) for j in terms] for i in terms]
        self._observations = 0

    @property
    def overhead(self) -> float:
        """Seconds for a step, before any of its sequences."""
        return self._weights[0]

    def span(self, start: int, end: int, source: int = 0, samples: int = 1) -> float:
        """Seconds that computing one sequence's positions `start` to `end`, with draws, adds to a step."""
        _, row, pair, key, sample = self._weights
        pairs, keys = self._attention(start, end, source)
        return row * (end - start) + pair * pairs + key * keys + sample * samples

    def doubt(self, start: int, end: int, source: int = 0) -> float:
        """The factor by which `span` may well be off. It is large until steps of that kind have been seen."""
        terms = list(map(mul, self._weights, (0, end - start, *self._attention(start, end, source), 1)))
        variance = sum(
            term * sum(map(mul, row, terms)) for term, row in zip(terms, self._covariance, strict=True)
        )
        return math.exp(min(_DOUBTED_DEVIATIONS * math.sqrt(max(variance, 0)) / sum(terms), _MOST_DOUBT))

    def observe(self, spans: Sequence[tuple[int, ...]], samples: int, seconds: float) -> None:
        """Each of `spans` is a start, an end and perhaps a source, as for `span`."""
        self.widest = max(self.widest, len(spans))
        counts = [1.0, 0.0, 0.0, 0.0, samples]
        for start, end, *source in spans:
            pairs, keys = self._attention(start, end, *source)
            counts[1] += end - start
            counts[2] += pairs
            counts[3] += keys
        terms = list(map(mul, self._weights, counts))
        predicted = sum(terms)
        if self._observations:  # The first prediction is only a guess.
            error = abs(predicted - seconds) / seconds
            self.error += (error - self.error) / min(self._observations, _ERROR_MEMORY)
        self._observations += 1
        self._correct([term / predicted for term in terms], math.log(seconds / predicted))

    def _attention(self, start: int, end: int, source: int = 0) -> tuple[float, float]:
        """The rows of a source attend to nothing. Those after it see all of it, besides their window."""
        if end <= source:
            return 0, 0
        start, reach = max(start, source), source + self._reach
        return (end - start) * min((start + end) / 2, reach), min(end, reach + end - start)

    def _correct(self, shares: list[float], surprise: float) -> None:
        """The terms' shares of the prediction are the derivatives of its logarithm by theirs."""
        links = [sum(map(mul, row, shares)) for row in self._covariance]
        variance = sum(map(mul, links, shares)) + _NOISE
        bound = _MOST_SURPRISE * math.sqrt(variance)
        gain = min(max(surprise, -bound), bound) / variance
        logs = [log + link * gain for log, link in zip(self._logs, links, strict=True)]
        floor = sum(logs) / len(logs) - _MOST_SPREAD
        self._logs = [max(log, floor) for log in logs]
        self._weights = list(map(mul, _GUESSES, map(math.exp, self._logs)))
        for i, row in enumerate(self._covariance):
            for j, link in enumerate(links):
                row[j] += _SPEED_DRIFT - links[i] * link / variance
            if row[i] < _UNKNOWN_PROPORTION:
                row[i] += _PROPORTION_DRIFT
