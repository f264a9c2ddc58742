"""What a step will cost, learned from the steps so far. The stage policies and draft sizing both ask it.

A step costs the sum of five terms, each a count times a weight. An extended Kalman filter follows the
weights' logarithms. So they stay positive, errors are relative, and a machine that speeds up or slows down
moves all five alike: the filter expects that, and need not learn their proportions again.

That sum smooths over some bends: the first rows hide behind the reading of the weights, and later ones come
in tiles. Speculation gains from just those, so a table holds the factor that each further row adds. It learns
from the ratio of one round's time to the last one's, which the machine's drift hardly affects.

A round trip to another machine is measured, and neither the weights nor the table include it.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from operator import mul

from fleetwing.cache.hashing import TokenHashes
from fleetwing.speculation.sizing import MOST_ROWS

# In seconds: for the step itself, a row, a row attending to a key, a key read, and a sample.
_PRIORS = (1e-2, 5e-4, 2e-7, 1e-6, 2e-4)
_PRIOR_WEIGHT_BYTES = 140 << 20  # They are for a model of this size on two cores, and grow with a larger.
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
# For the table of rows.
_MOST_RATIO_SURPRISE = 0.3  # as a logarithm, so that one stall teaches little
_LEAST_ROW_VARIANCE = 0.03  # as a share of the noise in one ratio
_LEAST_WORK = 0.02  # of a step, however long its round trip is thought to be

# The query-key pairs that some positions of a sequence score, and the keys that they read.
AttentionWork = Callable[[int, int, TokenHashes | None], tuple[float, float]]
Span = tuple[int, int, TokenHashes | None]  # the first arguments of `CostModel.span`


class CostModel:
    """Predicts the seconds that steps take on one runner. `round_trip` is for a model on two machines.

    `cheap_rows` is the prior for where arithmetic starts to take longer than reading the weights, and
    `reading_factor` for how that reading grows with the rows, as each draft token brings in more experts.
    """

    def __init__(
        self,
        attention: AttentionWork,
        weight_bytes: int = 0,
        round_trip: Callable[[], float] | None = None,
        cheap_rows: int = 6,
        reading_factor: Callable[[int], float] = lambda rows: 1,
    ) -> None:
        self.error = 0.0  # the recent mean of |predicted - actual| / actual
        self.widest = 0  # the most sequences seen in one step
        self._attention = attention
        scale = max(weight_bytes / _PRIOR_WEIGHT_BYTES, 1.0)
        self._weights = [prior * scale for prior in _PRIORS]
        self._logs = [math.log(scale)] * len(_PRIORS)  # of each weight over its prior
        terms = range(len(_PRIORS))
        self._covariance = [[_UNKNOWN_SPEED + _UNKNOWN_PROPORTION * (i == j) for j in terms] for i in terms]
        self._observations = 0
        self._round_trip = round_trip or (lambda: 0.0)
        # Entry n is the logarithm of the cost of n + 1 rows over that of n.
        logs = [
            math.log(math.hypot(reading_factor(max(rows, 1)), rows / cheap_rows))
            for rows in range(MOST_ROWS + 1)
        ]
        self._rises = [more - fewer for fewer, more in pairwise(logs)]
        self._rise_variances = [1.0] * MOST_ROWS
        self._last_round: tuple[int, float] | None = None  # its rows, and the seconds of its work

    @property
    def overhead(self) -> float:
        """Seconds for a step, before any of its sequences."""
        return self._weights[0] + self._round_trip()

    def span(self, start: int, end: int, hashes: TokenHashes | None = None, samples: int = 1) -> float:
        """Seconds that computing one sequence's positions `start` to `end`, with samples, adds to a step."""
        _, row, pair, key, sample = self._weights
        pairs, keys = self._attention(start, end, hashes)
        return row * (end - start) + pair * pairs + key * keys + sample * samples

    def most_for_decodes(self, count: int, keys: int) -> float:
        """Seconds for a step of one row for each of `count` sequences, if they attended to all their keys."""
        _, row, pair, key, sample = self._weights
        return self.overhead + (row + sample) * count + (pair + key) * keys

    def doubt(self, start: int, end: int, hashes: TokenHashes | None = None) -> float:
        """The factor by which `span` may well be off. It is large until steps of that kind have been seen."""
        terms = list(map(mul, self._weights, (0, end - start, *self._attention(start, end, hashes), 1)))
        variance = sum(
            term * sum(map(mul, row, terms)) for term, row in zip(terms, self._covariance, strict=True)
        )
        return math.exp(min(_DOUBTED_DEVIATIONS * math.sqrt(max(variance, 0)) / sum(terms), _MOST_DOUBT))

    def draft_factors(self, rows: int, seconds: float, most: int) -> list[float]:
        """The factors by which 0 to `most` draft tokens lengthen a step of so many rows and seconds."""
        logs = list(accumulate(self._rises[rows : rows + most], initial=0.0))
        work = self._work(seconds) / seconds
        return [1 - work + work * math.exp(log) for log in accumulate(reversed(logs), min)][::-1]  # rising

    def without_drafts(self, seconds: float, rows: int, drafts: int) -> float:
        """What a step of so many rows would take, if it takes `seconds` with so many draft tokens besides."""
        return seconds - self._work(seconds) * (1 - math.exp(-sum(self._rises[rows : rows + drafts])))

    def observe(self, spans: Sequence[Span], samples: int, seconds: float, queued: float = 0.0) -> None:
        """Learns the weights from a step that was `queued` behind another, and then took `seconds`.

        Draft tokens count as any other rows and samples: in a lone stream, only they tell the terms apart.
        """
        self.widest = max(self.widest, len(spans))
        seconds = min(seconds, self._work(queued + seconds))  # The wait may have hidden its round trip.
        counts = [1.0, 0.0, 0.0, 0.0, samples]
        for start, end, hashes in spans:
            pairs, keys = self._attention(start, end, hashes)
            counts[1] += end - start
            counts[2] += pairs
            counts[3] += keys
        terms = list(map(mul, self._weights, counts))
        predicted = sum(terms)
        if self._observations:  # The first prediction rests only on the priors.
            error = abs(predicted - seconds) / (seconds + self._round_trip())
            self.error += (error - self.error) / min(self._observations, _ERROR_MEMORY)
        self._observations += 1
        self._correct([term / predicted for term in terms], math.log(seconds / predicted))

    def observe_round(self, rows: int, seconds: float) -> None:
        """Learns the table from a round of speculation that had so many rows, draft tokens included."""
        this = rows, self._work(seconds)
        last, self._last_round = self._last_round, this
        if last and last[0] != rows:
            (few, few_seconds), (many, many_seconds) = sorted([last, this])
            surprise = math.log(many_seconds / few_seconds) - sum(self._rises[few:many])
            surprise = min(max(surprise, -_MOST_RATIO_SURPRISE), _MOST_RATIO_SURPRISE)
            variances = self._rise_variances
            total = sum(variances[few:many]) + 1
            for row in range(few, many):  # a Kalman filter without covariances
                gain = variances[row] / total
                self._rises[row] += gain * surprise
                variances[row] = max(variances[row] * (1 - gain), _LEAST_ROW_VARIANCE)

    def _work(self, seconds: float) -> float:
        """The part of a step's time that is not a round trip."""
        return max(seconds - self._round_trip(), _LEAST_WORK * seconds)

    def _correct(self, shares: list[float], surprise: float) -> None:
        """The terms' shares of the prediction are the derivatives of its logarithm by theirs."""
        links = [sum(map(mul, row, shares)) for row in self._covariance]
        variance = sum(map(mul, links, shares)) + _NOISE
        bound = _MOST_SURPRISE * math.sqrt(variance)
        gain = min(max(surprise, -bound), bound) / variance
        logs = [log + link * gain for log, link in zip(self._logs, links, strict=True)]
        floor = sum(logs) / len(logs) - _MOST_SPREAD
        self._logs = [max(log, floor) for log in logs]
        self._weights = list(map(mul, _PRIORS, map(math.exp, self._logs)))
        for i, row in enumerate(self._covariance):
            for j, link in enumerate(links):
                row[j] += _SPEED_DRIFT - links[i] * link / variance
            if row[i] < _UNKNOWN_PROPORTION:
                row[i] += _PROPORTION_DRIFT
