"""What the engine asks of a drafter, and what drafters share.

In a round, each drafter adds nodes to a sequence's `DraftTree`, with the chance that the answer goes through
each. The base model verifies the best of them in one step, and the drafters learn from what it sampled.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Protocol

from fleetwing.backends.step import SampleResult

ROOT = -1  # as a parent: the sequence's last known token
TokenPath = tuple[int, ...]  # draft tokens, from the root
Offers = dict[TokenPath, list[tuple[int, Hashable]]]  # the tokens thought to follow each, with their kinds

_PRIOR_TRIES = 6.0
_MEMORY = 200.0  # tries
_MOST_SALTS = 64


class TreeShape(NamedTuple):
    """Bounds on a tree."""

    children: int  # of one node; also how many nodes of a level a draft model continues
    levels: int
    nodes: int  # without the root


class DraftTree:
    """Draft tokens after one sequence. A parent comes before its children, and is at least as likely."""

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
        """Returns the node for this token after this parent. Siblings differ, so it may be an old one."""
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


@dataclass(slots=True, eq=False)
class DraftState:
    """A sequence as drafters see it, while it has its blocks. A fork, or one that resumes, gets another."""

    tokens: list[int]  # all that are known; the sequence's own list, so it grows
    tables: list[list[int]]  # its own block tables, one for each group of the base model
    salt: str | None
    adapter: str | None
    is_greedy: bool
    extra_ids: Sequence[int] = ()  # as in its `TokenHashes`
    boundaries: Sequence[int] = ()  # as in its `EngineRequest`
    # These are about the present round.
    computed: int = 0  # by the base model, before the step
    generated: int = 0
    room: int = 0  # how many draft tokens in a row the answer could still use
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
    """What the base model sampled along a tree. `draft.tokens` does not show it yet."""

    draft: DraftState
    sampled: Sequence[SampleResult]  # after the last known token, then after each node
    path: list[int]  # the accepted nodes

    @property
    def taken(self) -> list[int]:
        return [self.sampled[0].token, *(self.sampled[node + 1].token for node in self.path)]


class Drafter(Protocol):
    """A source of draft tokens. A round is `propose`, one step of the base model, then `learn`."""

    @property
    def prefill_seconds(self) -> float:
        """The time spent so far on the past of new sequences, which pays off over many rounds."""

    def propose(self, drafts: list[DraftState], budget: DraftBudget) -> None:
        """Adds nodes to each tree."""

    def runner_ups(self, budget: DraftBudget) -> int:
        """How many candidates it wants in each of `VerifiedDraft.sampled`."""

    def learn(self, verified: VerifiedDraft) -> None:
        """Takes the round's outcome. It follows `propose`, unless the sequence has failed."""

    def forget(self, draft: DraftState) -> None:
        """Drops what it keeps for a sequence that has finished or been preempted."""


class AcceptanceRates:
    """How often draft tokens of each kind have been accepted. A drafter defines its own kinds."""

    def __init__(self) -> None:
        self._records: dict[Hashable, list[float]] = {}  # the chance, and the tries that it rests on

    def chance(self, kind: Hashable) -> float | None:
        record = self._records.get(kind)
        return record[0] if record else None

    def start(self, kind: Hashable, prior: float) -> float:
        self._records[kind] = [prior, _PRIOR_TRIES]
        return prior

    def learn(self, offers: Offers, taken: list[int]) -> None:
        """Judges every offer along the path that was taken, also those that got no row."""
        for depth, actual in enumerate(taken):
            for token, kind in offers.get(tuple(taken[:depth]), ()):
                record = self._records[kind]
                if record[1] < _MEMORY:
                    record[1] += 1
                record[0] += ((token == actual) - record[0]) / record[1]


def rates_by_salt() -> Callable[[str | None, bool], AcceptanceRates]:
    """Makes a store of rates by `cache_salt` and greediness, which keeps only the most recent salts."""
    return lru_cache(_MOST_SALTS)(lambda salt, is_greedy: AcceptanceRates())
