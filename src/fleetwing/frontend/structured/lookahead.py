"""Turns patterns with lookaheads and anchors into plain regexes, which is all that llguidance takes.

Lookaheads at the start become regexes of their own, to be met as well. For anything else, derivatives give
an automaton, and eliminating its states gives a regex again.
"""

from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

from fleetwing.errors import RequestError
from fleetwing.frontend.structured.limits import Fuel, OutOfFuel
from fleetwing.frontend.structured.patterns import (
    ANY_CHAR,
    ANYTHING,
    WORD,
    Alternation,
    Anchor,
    Chars,
    Lookahead,
    Node,
    Repeat,
    UnicodeClass,
    parse_pattern,
    plain_regex,
)

_MAX_REGEX_CHARS = 60_000
_CAUSE = "lookaheads"


class _Repeated(NamedTuple):
    """A repeat that has matched `done` times."""

    repeat: Repeat
    done: int


class _Not(NamedTuple):
    """The negation of a condition."""

    condition: "_Condition"


_Rest = tuple[Node | _Repeated, ...]  # what all the remaining text must match
_Condition = frozenset[frozenset[_Rest | _Not]]  # All of any one set must hold.
_ALWAYS: _Condition = frozenset([frozenset()])
_NEVER: _Condition = frozenset()


def regexes_of(pattern: str, fuel: Fuel) -> list[str]:
    """Plain regexes that a whole string matches exactly when the pattern is found in it."""
    return [_regex([each], fuel) for each in _conjuncts(pattern, fuel)]


def regex_of_all(patterns: Iterable[str], fuel: Fuel) -> str:
    """One plain regex that a whole string matches exactly when every pattern is found in it."""
    return _regex([each for pattern in patterns for each in _conjuncts(pattern, fuel)], fuel)


def _conjuncts(pattern: str, fuel: Fuel) -> list[Lookahead]:
    """The pattern as tests of the whole string, which must all hold."""
    fuel.burn(10 * len(pattern), "patterns")
    group = parse_pattern(pattern)
    conjuncts = []
    if len(group.alternatives) == 1 and group.alternatives[0][:1] == (Anchor.START,):
        rest = group.alternatives[0][1:]
        while rest and isinstance(look := rest[0], Lookahead):
            conjuncts.append(Lookahead(_whole(look.body, is_at_start=True), look.is_negated))
            rest = rest[1:]
        group = Alternation(((Anchor.START, *rest),))
    return [Lookahead(_whole(group, is_at_start=False), False), *conjuncts]


def _whole(group: Alternation, *, is_at_start: bool) -> Alternation:
    alternatives: list[tuple[Node, ...]] = []
    for nodes in group.alternatives:
        if len(nodes) == 1 and isinstance(nodes[0], Alternation):
            alternatives += _whole(nodes[0], is_at_start=is_at_start).alternatives
            continue
        if nodes[:1] == (Anchor.START,):
            nodes = nodes[1:]
        elif not is_at_start:
            nodes = (ANYTHING, *nodes)
        alternatives.append(nodes[:-1] if nodes[-1:] == (Anchor.END,) else (*nodes, ANYTHING))
    return Alternation(tuple(alternatives))


def _regex(conjuncts: list[Lookahead], fuel: Fuel) -> str:
    if len(conjuncts) == 1 and not conjuncts[0].is_negated and (plain := plain_regex(conjuncts[0].body)):
        return plain
    wholes = [Lookahead(Alternation(((each.body, Anchor.END),)), each.is_negated) for each in conjuncts]
    moves, accepts = _Derivatives(fuel).automaton((*wholes, ANYTHING))
    return _eliminate(_minimal(moves, accepts, fuel), accepts, fuel)


class _Derivatives:
    """The builder of a pattern's automaton, whose states are conditions on the rest of the text."""

    def __init__(self, fuel: Fuel) -> None:
        self._fuel = fuel
        self._before: bool | None = None  # whether the last character was a word's; None at the start
        self._char: int | None = None  # None at the end

    def automaton(self, rest: tuple[Node, ...]) -> tuple[list[dict[int, Chars]], list[bool]]:
        """For each state, the characters that lead to each other one, and whether it accepts. 0 starts."""
        kinds = self._kinds(rest)
        states: list[tuple[_Condition, bool | None]] = [(frozenset([frozenset([rest])]), None)]
        numbers = {states[0]: 0}
        moves: list[dict[int, Chars]] = []
        accepts = []
        for condition, self._before in states:
            self._char = None
            accepts.append(bool(self._of_condition(condition)))
            moves.append({})
            for kind in kinds:
                self._char = kind.ranges[0][0]
                if after := self._of_condition(condition):
                    state = after, self._char in WORD
                    if (number := numbers.setdefault(state, len(states))) == len(states):
                        states.append(state)
                    moves[-1][number] = moves[-1].get(number, Chars(())) | kind
        return moves, accepts

    def _kinds(self, rest: tuple[Node, ...]) -> list[Chars]:
        """The largest sets of characters that no part of the pattern tells apart."""
        nodes, sets = [*rest], {WORD, ANY_CHAR}
        for node in nodes:
            if isinstance(node, UnicodeClass):
                raise RequestError(f"a pattern has {node.regex[:80]} under a lookahead or between anchors")
            if isinstance(node, Chars):
                sets.add(node)
            elif isinstance(node, Alternation):
                nodes += [each for sequence in node.alternatives for each in sequence]
            elif not isinstance(node, Anchor):
                nodes.append(node.body)
        edges = sorted({edge for chars in sets for low, high in chars.ranges for edge in (low, high + 1)})
        self._fuel.burn(len(edges) * sum(len(chars.ranges) for chars in sets), _CAUSE)
        kinds: dict[tuple[bool, ...], list[tuple[int, int]]] = {}
        for low, end in pairwise(edges):
            kinds.setdefault(tuple(low in chars for chars in sets), []).append((low, end - 1))
        return [kind for ranges in kinds.values() if (kind := Chars.of(ranges))]

    def _of_condition(self, condition: _Condition) -> _Condition:
        """The condition on the text after the present character."""
        after = _NEVER
        for terms in condition:
            parts = [
                _negated(self._of_condition(t.condition)) if isinstance(t, _Not) else self._of(t)
                for t in terms
            ]
            after |= self._all(parts)
        return _ALWAYS if after >= _ALWAYS else after

    def _all(self, conditions: list[_Condition]) -> _Condition:
        self._fuel.burn(5 * len(conditions), _CAUSE)
        both = _ALWAYS
        for condition in sorted(conditions, key=len):
            self._fuel.burn(len(both) * len(condition), _CAUSE)
            both = frozenset(one | other for one in both for other in condition)
        return both

    def _of(self, first: _Rest, outer: frozenset[_Rest] = frozenset()) -> _Condition:
        after: set[frozenset[_Rest | _Not]] = set()
        rests, seen = [first], {*outer}  # A loop may come round without reading.
        for rest in rests:
            self._fuel.burn(2 + len(rest) // 4, _CAUSE)
            if rest in seen:
                continue
            seen.add(rest)
            if rest == (ANYTHING,) or (not rest and self._char is None):
                return _ALWAYS
            if not rest:
                continue
            node, tail = rest[0], rest[1:]
            if isinstance(node, Chars):
                if self._char is not None and self._char in node:
                    after.add(frozenset([] if tail == (ANYTHING,) else [tail]))
            elif isinstance(node, Alternation):
                rests += [sequence + tail for sequence in node.alternatives]
            elif isinstance(node, Anchor):
                rests += [tail] if self._holds(node) else []
            elif isinstance(node, Lookahead):
                ahead = self._of((node.body, ANYTHING))
                ahead = _negated(ahead) if node.is_negated else ahead
                after |= self._all([ahead, self._of(tail, outer | {rest})])
            elif isinstance(node, Repeat | _Repeated):
                repeat, done = node if isinstance(node, _Repeated) else (node, 0)
                if done >= repeat.least:
                    rests.append(tail)
                if repeat.most is None:
                    again = _Repeated(repeat, min(done + 1, repeat.least)) if repeat.least else repeat
                    rests.append((repeat.body, again, *tail))
                elif done < repeat.most:
                    rests.append((repeat.body, _Repeated(repeat, done + 1), *tail))
        return _ALWAYS if after >= _ALWAYS else frozenset(after)

    def _holds(self, anchor: Anchor) -> bool:
        if anchor in (Anchor.START, Anchor.END):
            return (self._before if anchor is Anchor.START else self._char) is None
        is_edge = bool(self._before) != (self._char is not None and self._char in WORD)
        return is_edge == (anchor is Anchor.WORD_EDGE)


def _negated(condition: _Condition) -> _Condition:
    if condition in (_ALWAYS, _NEVER):
        return _NEVER if condition else _ALWAYS
    return frozenset([frozenset([_Not(condition)])])


def _minimal(moves: list[dict[int, Chars]], accepts: list[bool], fuel: Fuel) -> dict[int, dict[int, Chars]]:
    """Minimizes an automaton: states that no text tells apart are merged into the first of them."""
    heads = [0] * len(moves)
    while True:
        fuel.burn(5 * sum(map(len, moves)), _CAUSE)
        merged: list[dict[int, Chars]] = [{} for _ in moves]
        for state, targets in enumerate(moves):
            for target, chars in targets.items():
                known = merged[state].get(heads[target])
                merged[state][heads[target]] = known | chars if known else chars
        firsts: dict[object, int] = {}
        finer = [
            firsts.setdefault((heads[state], accepts[state], frozenset(merged[state].items())), state)
            for state in range(len(moves))
        ]
        if finer == heads:
            return {state: merged[state] for state in firsts.values()}
        heads = finer


def _eliminate(moves: dict[int, dict[int, Chars]], accepts: list[bool], fuel: Fuel) -> str:
    start, end = -1, -2
    edges = {state: {target: chars.regex for target, chars in each.items()} for state, each in moves.items()}
    edges[start] = {0: ""}
    for state in moves:
        if accepts[state]:
            edges[state][end] = ""
    left = [*moves]
    while left:
        fuel.burn(sum(map(len, edges.values())), _CAUSE)
        sources: dict[int, list[int]] = {state: [] for state in (*left, end)}
        for source, targets in edges.items():
            for target in targets.keys() - {source}:
                sources[target].append(source)
        state = min(left, key=lambda state: _growth(state, sources[state], edges))
        left.remove(state)
        onward = edges.pop(state)
        loop = f"(?:{onward.pop(state)})*" if state in onward else ""
        for source in sources[state]:
            before = edges[source].pop(state)
            for target, after in onward.items():
                path = before + loop + after
                if target in edges[source]:
                    path = f"(?:{edges[source][target]}|{path})"
                if len(path) > _MAX_REGEX_CHARS:
                    raise OutOfFuel("a pattern's lookaheads are too intricate to compile")
                edges[source][target] = path
    return f"(?:{edges[start].get(end, Chars(()).regex)})"


def _growth(state: int, sources: list[int], edges: dict[int, dict[int, str]]) -> int:
    """How much longer the regexes get without this state."""
    entries = [len(edges[source][state]) for source in sources]
    exits = [len(regex) for target, regex in edges[state].items() if target != state]
    loop = len(edges[state].get(state, ""))
    copies = len(entries) * len(exits)
    return sum(entries) * (len(exits) - 1) + sum(exits) * (len(entries) - 1) + loop * (copies - 1)
