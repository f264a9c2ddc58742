"""How many draft tokens a step verifies: as many as the user says, or as many as repay their rows."""

import logging
import math
from bisect import bisect_right
from itertools import accumulate
from typing import Protocol

from fleetwing.config import EngineConfig
from fleetwing.speculation.drafters.base import ROOT, DraftBudget, DraftState, TreeShape

logger = logging.getLogger("fleetwing")

MOST_ROWS = 128  # A step of so many has no row to spare.
_SHAPE = TreeShape(children=4, levels=23, nodes=23)
_MOST_NODES = 48  # in a step
_LEAST_PRICE = 0.02  # Even a row that the clock cannot see takes a sample and some Python.
_REPRICE_STEPS = 8
_TRIAL_STEPS = 13  # Every so often a tree is one node off the best size, which keeps the costs honest.
_WINS_KEPT = 0.85  # from one round to the next
_TRUST_MEMORY = 6.0  # expected hits
_IDLE_TRUST, _IDLE_HITS = 0.75, 0.02  # Rounds without a tree draw the trust to the first, as by so many hits.
_SMOOTHING = 0.03
_PREFILL_TOKENS, _HURRIED_PREFILL_TOKENS = 512, 16


class DraftCosts(Protocol):
    """What sizing needs of the engine's `CostModel`."""

    def draft_factors(self, rows: int, seconds: float, most: int) -> list[float]: ...

    def observe_round(self, rows: int, seconds: float) -> None: ...


class DraftSizer(Protocol):
    """Decides the size of each round's trees."""

    def budget(self, sequences: int, rows: int, seconds: float, spare_rows: int) -> DraftBudget | None:
        """For a step that has `rows` and takes `seconds` without drafts. None if it should have none."""

    def trim(self, drafts: list[DraftState], budget: DraftBudget, spare_rows: int) -> None:
        """Cuts each tree to what will be verified."""

    def end_round(
        self, nodes: int, accepted: int, hits: int, step_seconds: float, draft_seconds: float
    ) -> float:
        """Learns from a step in which `hits` trees had a token accepted. Returns its rows' cost in tokens."""


class FixedSizer:
    """Fills trees of the shape that the user gave, whatever they cost. A step takes at most `most_nodes`."""

    def __init__(self, shape: TreeShape, most_nodes: float = math.inf) -> None:
        self._shape, self._most_nodes = shape, most_nodes
        self._has_warned = False

    def budget(self, sequences: int, rows: int, seconds: float, spare_rows: int) -> DraftBudget | None:
        nodes = self._shape.nodes
        if spare_rows < sequences * nodes and rows == sequences and not self._has_warned:
            self._has_warned = True
            if spare_rows == self._most_nodes:
                message = "Trees are cut: there are %d of %d tokens, and recurrent layers verify %d in a step"
                logger.warning(message, sequences, nodes + 1, spare_rows)
            else:
                message = "Trees are cut to fit the step: %d x %d tokens need max_step_tokens=%d or more"
                logger.warning(message, sequences, nodes + 1, sequences * (nodes + 1))
        return DraftBudget(self._shape._replace(nodes=min(nodes, -(-spare_rows // sequences))))

    def trim(self, drafts: list[DraftState], budget: DraftBudget, spare_rows: int) -> None:
        for draft in drafts:
            draft.tree = draft.tree.best(min(budget.shape.nodes, spare_rows))
            spare_rows -= len(draft.tree)

    def end_round(
        self, nodes: int, accepted: int, hits: int, step_seconds: float, draft_seconds: float
    ) -> float:
        return 0.0


class AdaptiveSizer:
    """Takes the draft tokens that promise more than they cost, with time priced at the rate of recent rounds.

    Maximizing that surplus in each round maximizes tokens a second in the long run.

    Two rules guard against chances that are too high, which matters where rows are dear, as with experts.
    Trees must repay their rows even if their first tokens come true no more often than recent ones did. And
    a round stakes at most a plain step's time, plus what the last rounds won.
    """

    def __init__(self, cost_model: DraftCosts, tpot_target: float | None) -> None:
        self._cost_model = cost_model
        self._tpot_target = tpot_target
        self._steps = 0
        self._sequences = self._rows = 0
        self._seconds = 0.0  # that this step would take without drafts: a plain step
        self._tokens = self._time = 1.0  # of recent rounds, as multiples of a plain step's
        self._rate = 1.0  # the tokens that a plain step's time is worth
        self._factors = [1.0]  # on that time, for each number of nodes
        self._costs = [0.0]  # the same in tokens
        self._budget = DraftBudget(_SHAPE)
        self._won = 0.0  # tokens, by the last rounds
        self._expected_hits = 0.0  # how many of this round's trees should get a token accepted
        self._trust = 1.0  # hits for each expected one

    def budget(self, sequences: int, rows: int, seconds: float, spare_rows: int) -> DraftBudget | None:
        if rows >= MOST_ROWS:
            return None
        self._steps += 1
        self._seconds = seconds
        is_due = self._steps % _REPRICE_STEPS == 2  # first in round 2, as soon as a step has been timed
        if is_due or (sequences, rows) != (self._sequences, self._rows):
            self._reprice(sequences, rows)
        return self._budget

    def trim(self, drafts: list[DraftState], budget: DraftBudget, spare_rows: int) -> None:
        offered = [(chance, index) for index, draft in enumerate(drafts) for chance in draft.tree.chances]
        affordable = bisect_right(self._costs, self._rate * self._factors[0] + self._won) - 1
        offered = sorted(offered, reverse=True)[: min(spare_rows, affordable)]
        gains = accumulate((chance for chance, _ in offered), initial=0.0)
        options = zip(gains, self._costs, strict=False)
        surpluses = [gain - cost if self._trust * gain >= cost else -math.inf for gain, cost in options]
        count = surpluses.index(max(surpluses))
        if self._steps % _TRIAL_STEPS == 0:
            count = max(count + (1 if self._steps % 2 else -1), 0)
        owners = [index for _, index in offered[:count]]
        for index, draft in enumerate(drafts):
            if draft.tree:
                draft.tree = draft.tree.best(owners.count(index))
        nodes = (
            node for draft in drafts for node in zip(draft.tree.parents, draft.tree.chances, strict=True)
        )
        self._expected_hits = sum(chance for parent, chance in nodes if parent == ROOT)

    def end_round(
        self, nodes: int, accepted: int, hits: int, step_seconds: float, draft_seconds: float
    ) -> float:
        plain, expected = self._factors[0], self._factors[nodes]
        # The clock has the last word, so that a wrong table cannot hide a loss. A stall is no one's fault.
        factor = min(step_seconds / self._seconds, 2 * expected) if nodes else expected
        self._cost_model.observe_round(self._rows + nodes, step_seconds)
        self._time += _SMOOTHING * (factor * (1 + draft_seconds / step_seconds) / plain - self._time)
        self._tokens += _SMOOTHING * (1 + accepted / self._sequences - self._tokens)
        self._won = max(accepted, _WINS_KEPT * self._won)
        due, came = (self._expected_hits, hits) if nodes else (_IDLE_HITS, _IDLE_HITS * _IDLE_TRUST)
        self._trust += (came - self._trust * due) / (_TRUST_MEMORY + due)
        return self._rate * (factor - plain)

    def _reprice(self, sequences: int, rows: int) -> None:
        self._sequences, self._rows = sequences, rows
        most = min(_SHAPE.nodes * sequences, _MOST_NODES)
        factors = self._cost_model.draft_factors(rows, self._seconds, most)
        if self._tpot_target:
            factors = factors[: max(bisect_right(factors, self._tpot_target / self._seconds), 1)]
        # Rows that are not these sequences' lose time too, but a prefill's many rows only as one.
        waiting = sequences + (rows > sequences)
        self._rate = rate = max(self._tokens / self._time, 1.0) * waiting / factors[0]
        self._factors = factors
        self._costs = [rate * (each - factors[0]) + _LEAST_PRICE * n for n, each in enumerate(factors)]
        prefill_tokens = _HURRIED_PREFILL_TOKENS if self._tpot_target else _PREFILL_TOKENS
        prices = _slopes(self._costs)[::sequences] or [math.inf]
        self._budget = DraftBudget(_SHAPE, prices, rate / self._seconds, prefill_tokens)


def _slopes(costs: list[float]) -> list[float]:
    """The rise from each entry to the next, evened out so that it never falls."""
    runs: list[tuple[float, int]] = []
    for index in range(1, len(costs)):
        rise, length = costs[index] - costs[index - 1], 1
        while runs and runs[-1][0] / runs[-1][1] >= rise / length:
            earlier_rise, earlier_length = runs.pop()
            rise, length = rise + earlier_rise, length + earlier_length
        runs.append((rise, length))
    return [rise / length for rise, length in runs for _ in range(length)]


def choose_sizer(config: EngineConfig, cost_model: DraftCosts, most_nodes: int) -> DraftSizer:
    if not config.fixed_tree:
        return AdaptiveSizer(cost_model, config.tpot_target)
    children, levels, size = config.fixed_tree
    return FixedSizer(TreeShape(children, levels, size - 1), most_nodes)  # The size counts the root.
