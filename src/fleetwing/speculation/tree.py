"""Guesses at what follows one sequence."""

from collections.abc import Iterable
from typing import NamedTuple

ROOT = -1  # as a parent: the sequence's last known token


class Shape(NamedTuple):
    """Bounds on a tree."""

    children: int  # of one node; also how many nodes of a level a draft model continues
    levels: int
    nodes: int  # without the root


class Tree:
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

    def select(self, nodes: Iterable[int]) -> "Tree":
        """These nodes in this order, in which each must come after its parent."""
        tree, places = Tree(), {ROOT: ROOT}
        for node in nodes:
            parent = places[self.parents[node]]
            places[node] = tree.add(self.tokens[node], parent, self.chances[node], self.sources[node])
        return tree

    def best(self, count: int) -> "Tree":
        """The likeliest nodes, depth first, so that the likeliest chain lies where it would end up."""
        below: dict[int, list[int]] = {}
        for node in sorted(range(len(self)), key=self.chances.__getitem__, reverse=True)[:count]:
            below.setdefault(self.parents[node], []).append(node)
        order, stack = [], below.get(ROOT, [])[::-1]
        while stack:
            order.append(stack.pop())
            stack += below.get(order[-1], [])[::-1]
        return self.select(order)
