"""Guesses at what follows one sequence."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Protocol

from fleetwing.backends.step import SampleResult

ROOT = -1  # as a parent: the sequence's last known token


class TreeShape(NamedTuple):
    """Bounds on a tree."""

    children: int  # of one node; also how many nodes of a level a draft model continues
    levels: int
    nodes: int  # without the root


class DraftTree:
    """A parent comes before its children and is at least as likely. Siblings differ."""

    __slots__ = ("chances", "children", "parents", "sources", "tokens")

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.parents: list[int] = []
        self.chances: list[float] = []  # that the answer goes through each node
        self.sources: list[object] = []  # the drafter that thought of it first
        self.children: dict[tuple[int, int], int] = {}  # by parent and token

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, token: int, parent: int, chance: float, source: object) -> int:
        node = self.children.setdefault((parent, token), len(self.tokens))
        if node < len(self.tokens):
            self.chances[node] = max(self.chances[node], chance)
            return node
        self.tokens.append(token)
        self.parents.append(parent)
        self.chances.append(chance)
        self.sources.append(source)
        return node

    def select(self, nodes: Iterable[int]) -> "DraftTree":
        """These nodes in this order, in which each must come after its parent."""
        tree, places = DraftTree(), {ROOT: ROOT}
        for node in nodes:
            parent = places[self.parents[node]]
            places[node] = tree.add(self.tokens[node], parent, self.chances[node], self.sources[node])
        return tree

    def best(self, count: int) -> "DraftTree":
        """The likeliest nodes, depth first, so that the likeliest chain lies where it would end up."""
        below: dict[int, list[int]] = {}
        for node in sorted(range(len(self)), key=self.chances.__getitem__, reverse=True)[:count]:
            below.setdefault(self.parents[node], []).append(node)
        order, stack = [], below.get(ROOT, [])[::-1]
        while stack:
            order.append(stack.pop())
            stack += below.get(order[-1], [])[::-1]
        return self.select(order)


# MERGED: What the engine asks of a drafter. A round is `propose`, one step of the base model, then `learn`.


@dataclass(slots=True, eq=False)
class DraftState:
    """A sequence for as long as it holds its blocks. A fork, or one that resumes, gets a new track."""

    tokens: list[int]  # all that are known; the sequence's own list, so it grows
    tables: list[list[int]]  # its own block tables, one for each group of the base model
    salt: str | None
    adapter: str | None
    is_greedy: bool
    extra_ids: Sequence[int] = ()  # as in its `History`
    # These are about the present round.
    computed: int = 0  # by the base model, before the step
    generated: int = 0
    room: int = 0  # how many guesses in a row the answer could still use
    tree: DraftTree = field(default_factory=DraftTree)


class DraftBudget(NamedTuple):
    """What one round's trees may cost. With no prices, they fill their shape at any cost."""

    shape: TreeShape
    prices: Sequence[float] = ()  # in tokens, of a tree's first node, its second, and so on; never falling
    tokens_per_second: float = 0.0  # what time is worth
    prefill_tokens: float = math.inf  # how much of the sequences' past a draft model may compute

    def price(self, nodes: int) -> float:
        """How likely one more node must be to repay its row."""
        return self.prices[min(nodes, len(self.prices) - 1)] if self.prices else 0.0


class VerifiedDraft(NamedTuple):
    """What the base model made of a track's tree. `track.tokens` does not show it yet."""

    track: DraftState
    sampled: Sequence[SampleResult]  # after the last known token, then after each node
    path: list[int]  # the accepted nodes

    @property
    def taken(self) -> list[int]:
        return [self.sampled[0].token, *(self.sampled[node + 1].token for node in self.path)]


class Drafter(Protocol):
    @property
    def prefill_seconds(self) -> float:
        """Spent so far on the past of new tracks, which pays off over many rounds."""

    def propose(self, tracks: list[DraftState], terms: DraftBudget) -> None:
        """Adds to each track's tree."""

    def runner_ups(self, terms: DraftBudget) -> int:
        """How many candidates it wants in each of `VerifiedDraft.drawn`."""

    def learn(self, verdict: VerifiedDraft) -> None:
        """Follows `propose`, unless the sequence has failed."""

    def forget(self, track: DraftState) -> None:
        """Its sequence has ended or been preempted."""


# MERGED: How often guesses of each kind have come true.


TokenPath = tuple[int, ...]  # guessed tokens, from the root
Offers = dict[TokenPath, list[tuple[int, Hashable]]]  # the tokens thought to follow each, with their kinds

_PRIOR_TRIES = 6.0
_MEMORY = 200.0  # tries
_MOST_SALTS = 64


class AcceptanceRates:
    def __init__(self) -> None:
        self._records: dict[Hashable, list[float]] = {}  # the chance, and the tries that it rests on

    def chance(self, kind: Hashable) -> float | None:
        record = self._records.get(kind)
        return record[0] if record else None

    def start(self, kind: Hashable, prior: float) -> float:
        self._records[kind] = [prior, _PRIOR_TRIES]
        return prior

    def learn(self, offers: Offers, taken: list[int]) -> None:
        """Every offer along the real path is judged, also those that were not worth a row."""
        for depth, actual in enumerate(taken):
            for token, kind in offers.get(tuple(taken[:depth]), ()):
                record = self._records[kind]
                if record[1] < _MEMORY:
                    record[1] += 1
                record[0] += ((token == actual) - record[0]) / record[1]


def rates_by_salt() -> Callable[[str | None, bool], AcceptanceRates]:
    """Gives the odds for a `cache_salt`, greedy or not. Only the most recent salts are remembered."""

    @lru_cache(_MOST_SALTS)
    def odds(salt: str | None, is_greedy: bool) -> AcceptanceRates:
        return AcceptanceRates()

    return odds
