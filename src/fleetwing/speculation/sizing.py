"""How many guesses a step verifies: as the user says, or as many as repay their rows."""

import logging
import math
from bisect import bisect_right
from collections.abc import Callable
from itertools import accumulate
from typing import Protocol

from fleetwing.speculation.drafters.base import DraftBudget, DraftState, TreeShape
from fleetwing.speculation.row_costs import MOST_ROWS, RowCosts

logger = logging.getLogger("fleetwing")

_SHAPE = TreeShape(children=4, levels=23, nodes=23)
_MOST_NODES = 48  # in a step
_LEAST_PRICE = 0.02  # Even a row that the clock cannot see takes a draw and some Python.
_REPRICE_STEPS = 8
_TRIAL_STEPS = 13  # Every so often a tree is one node off the best size, which keeps the costs honest.
_SMOOTHING = 0.03
_PREFILL_TOKENS, _HURRIED_PREFILL_TOKENS = 512, 16


class DraftSizer(Protocol):
    def terms(self, tracks: int, rows: int, spare_rows: int) -> DraftBudget | None:
        """For a step of `rows`, in which so many sequences could speculate. None if they should not."""

    def trim(self, tracks: list[DraftState], terms: DraftBudget, spare_rows: int) -> None:
        """Cuts each tree to what will be verified."""

    def settle(self, nodes: int, accepted: int, step_seconds: float, draft_seconds: float) -> float:
        """Learns from the step, and gives what its extra rows cost, in tokens."""


class FixedSizer:
    def __init__(self, shape: TreeShape) -> None:
        self._shape = shape
        self._has_warned = False

    def terms(self, tracks: int, rows: int, spare_rows: int) -> DraftBudget | None:
        nodes = self._shape.nodes
        if spare_rows < tracks * nodes and rows == tracks and not self._has_warned:
            self._has_warned = True
            message = "Trees are cut to fit the step: %d x %d tokens need max_step_tokens=%d or more"
            logger.warning(message, tracks, nodes + 1, tracks * (nodes + 1))
        return DraftBudget(self._shape._replace(nodes=min(nodes, -(-spare_rows // tracks))))

    def trim(self, tracks: list[DraftState], terms: DraftBudget, spare_rows: int) -> None:
        for track in tracks:
            track.tree = track.tree.best(min(terms.shape.nodes, spare_rows))
            spare_rows -= len(track.tree)

    def settle(self, nodes: int, accepted: int, step_seconds: float, draft_seconds: float) -> float:
        return 0.0


class AdaptiveSizer:
    """Prices time at the rate of recent rounds, and takes the guesses that promise more than they cost.

    Maximizing that surplus in each round maximizes tokens a second in the long run.
    """

    def __init__(self, tpot_target: float | None, round_trip: Callable[[], float] | None = None) -> None:
        self._tpot_target = tpot_target
        self._costs = RowCosts(round_trip)
        self._steps = 0
        self._tracks = self._rows = 0
        self._tokens = self._time = 1.0  # of recent rounds, as multiples of a plain step's
        self._rate = 1.0  # tokens for each unit of cost
        self._curve = [1.0]
        self._bills = [0.0]  # in tokens, for each number of nodes
        self._terms = DraftBudget(_SHAPE)

    def terms(self, tracks: int, rows: int, spare_rows: int) -> DraftBudget | None:
        if rows >= MOST_ROWS:
            return None
        self._steps += 1
        is_due = self._steps % _REPRICE_STEPS == 2  # first in round 2, as soon as a step has been timed
        if is_due or (tracks, rows) != (self._tracks, self._rows):
            self._reprice(tracks, rows)
        return self._terms

    def trim(self, tracks: list[DraftState], terms: DraftBudget, spare_rows: int) -> None:
        offered = [(chance, index) for index, track in enumerate(tracks) for chance in track.tree.chances]
        offered = sorted(offered, reverse=True)[: min(spare_rows, len(self._bills) - 1)]
        gains = accumulate((chance for chance, _ in offered), initial=0.0)
        surpluses = [gain - bill for gain, bill in zip(gains, self._bills, strict=False)]
        count = surpluses.index(max(surpluses))
        if self._steps % _TRIAL_STEPS == 0:
            count = max(count + (1 if self._steps % 2 else -1), 0)
        owners = [index for _, index in offered[:count]]
        for index, track in enumerate(tracks):
            if track.tree:
                track.tree = track.tree.best(owners.count(index))

    def settle(self, nodes: int, accepted: int, step_seconds: float, draft_seconds: float) -> float:
        expected, unit_seconds = self._curve[nodes], self._costs.unit_seconds
        # The clock has the last word, so that a wrong table cannot hide a loss. A stall is no one's fault.
        cost = min(step_seconds / unit_seconds, 2 * expected) if nodes and unit_seconds else expected
        self._costs.observe(self._rows + nodes, step_seconds)
        bill = self._rate * (cost - self._curve[0])
        cost *= 1 + draft_seconds / step_seconds
        self._time += _SMOOTHING * (cost / self._curve[0] - self._time)
        self._tokens += _SMOOTHING * (1 + accepted / self._tracks - self._tokens)
        return bill

    def _reprice(self, tracks: int, rows: int) -> None:
        self._tracks, self._rows = tracks, rows
        curve = self._costs.curve(rows, min(_SHAPE.nodes * tracks, _MOST_NODES))
        unit_seconds = self._costs.unit_seconds or math.inf
        if self._tpot_target:
            curve = curve[: max(bisect_right(curve, self._tpot_target / unit_seconds), 1)]
        # Rows that are not these sequences' lose time too, but a prompt's many rows only as one.
        waiting = tracks + (rows > tracks)
        self._rate = rate = max(self._tokens / self._time, 1.0) * waiting / curve[0]
        self._curve = curve
        self._bills = [rate * (cost - curve[0]) + _LEAST_PRICE * nodes for nodes, cost in enumerate(curve)]
        prefill_tokens = _HURRIED_PREFILL_TOKENS if self._tpot_target else _PREFILL_TOKENS
        prices = _slopes(self._bills)[::tracks] or [math.inf]
        self._terms = DraftBudget(_SHAPE, prices, rate / unit_seconds, prefill_tokens)


def _slopes(bills: list[float]) -> list[float]:
    """The rise from each entry to the next, evened out so that it never falls."""
    runs: list[tuple[float, int]] = []
    for index in range(1, len(bills)):
        rise, length = bills[index] - bills[index - 1], 1
        while runs and runs[-1][0] / runs[-1][1] >= rise / length:
            earlier_rise, earlier_length = runs.pop()
            rise, length = rise + earlier_rise, length + earlier_length
        runs.append((rise, length))
    return [rise / length for rise, length in runs for _ in range(length)]
