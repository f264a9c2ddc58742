"""Writes GBNF's rules in llguidance's Lark, with exactly the same language.

llguidance is quick inside a lexeme, which is a regex, and slow between them. But its lexer is greedy and
never goes back: it ends a lexeme only at a byte that no lexeme can take. GBNF knows only characters. So each
part without recursion starts as one lexeme, and any that could run on past the end of one is broken up.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache
from itertools import groupby, pairwise

from fleetwing.errors import RequestError
from fleetwing.frontend.structured.gbnf import Item, Rule, TokenSet
from fleetwing.frontend.structured.limits import MAX_OPTIONAL_PARTS, Fuel, OutOfFuel
from fleetwing.frontend.structured.patterns import Chars, lark_literal, quantifier

_MAX_LEXEME_SIZE = 300_000  # characters and classes, with its rules written out
_FUEL = 600_000  # under a second; a grammar that needs more is left with single characters

# Sets of what may come next are bits: ASCII, then all other characters as one, since the lexer sees bytes and
# many characters share their first. Tokens follow.
_NOT_ASCII = 128
_TEXT = (1 << (_NOT_ASCII + 1)) - 1


def gbnf_to_lark(root: Rule, vocab_size: int, eos_token_ids: Collection[int]) -> str:
    _drop_dead_ends(root)
    for rule in _reachable(root):
        if rule.name:
            _loop_instead_of_recursing(rule)
    plan = _LexemePlan(root, _token_lexemes(tokens_in(root), vocab_size, eos_token_ids))
    fuel = Fuel(_FUEL)
    try:
        while plan.needs_parser and (greedy := _LexerModel(plan, fuel).overruns()):
            plan.break_up(greedy)
    except OutOfFuel:
        plan.break_up_all()
    return _LarkWriter(plan).text()


def tokens_in(root: Rule) -> list[TokenSet]:
    symbols = (item.symbol for rule in _reachable(root) for item in _items(rule))
    return [*dict.fromkeys(symbol for symbol in symbols if isinstance(symbol, TokenSet))]


def _token_lexemes(
    tokens: list[TokenSet], vocab_size: int, eos: Collection[int]
) -> dict[TokenSet, list[str]]:
    """The lexemes of each set: pieces that no set divides, as llguidance gives an id to one lexeme only."""
    ranges = [*(each for token in tokens for each in token.ranges), *((id, id) for id in eos)]
    cuts = sorted({0, vocab_size, *(edge for low, high in ranges for edge in (low, high + 1))})
    pieces: dict[tuple[TokenSet, ...], list[str]] = defaultdict(list)
    for low, end in pairwise(cuts):
        takers = (token for token in tokens if token.includes(low) != token.is_negated)
        if low in eos:  # It would end the reply, so only a reference to it alone takes it.
            takers = (token for token in takers if token.ranges == ((low, low),))
        pieces[tuple(takers)].append(f"{low}-{end - 1}")
    lexemes: dict[TokenSet, list[str]] = {token: [] for token in tokens}
    for users, spans in pieces.items():
        for token in users:
            lexemes[token].append(f"<[{','.join(spans)}]>")
    for token in tokens:
        if not lexemes[token]:
            raise RequestError(f"grammar cannot be enforced: line {token.line} has a set with no token in it")
    return lexemes


def _items(rule: Rule) -> Iterator[Item]:
    return (item for sequence in rule.alternatives for item in sequence)


def _reachable(root: Rule) -> list[Rule]:
    rules, seen = [root], {root}
    for rule in rules:
        for symbol, _, _ in _items(rule):
            if isinstance(symbol, Rule) and symbol not in seen:
                seen.add(symbol)
                rules.append(symbol)
    return rules


def _bottom_up(needs: Iterable[tuple[Rule, Iterable[object]]]) -> list[Rule]:
    """Orders the rules, each after all the symbols of one of its entries. One that never can is left out."""
    waiting: dict[object, list[tuple[Rule, set[object]]]] = defaultdict(list)
    ready = []
    for rule, symbols in needs:
        lacking = set(symbols)
        for symbol in lacking:
            waiting[symbol].append((rule, lacking))
        if not lacking:
            ready.append(rule)
    for rule in ready:
        for user, lacking in waiting.pop(rule, ()):
            lacking.remove(rule)
            if not lacking:
                ready.append(user)
    return list(dict.fromkeys(ready))


def _drop_dead_ends(root: Rule) -> None:
    """Removes the alternatives that no text fits, since a reply that entered one could never end."""
    rules = _reachable(root)

    def is_in_doubt(item: Item) -> bool:
        return isinstance(item.symbol, Rule) or item.symbol == Chars(())

    def needs(sequence: list[Item]) -> Iterator[object]:
        return (item.symbol for item in sequence if item.least and is_in_doubt(item))

    fit = set(_bottom_up((rule, needs(sequence)) for rule in rules for sequence in rule.alternatives))
    if root not in fit:
        raise RequestError("grammar cannot be enforced: no text fits its root rule")

    def is_dead(item: Item) -> bool:
        return is_in_doubt(item) and item.symbol not in fit

    for rule in rules:
        rule.alternatives = [
            [item for item in sequence if not is_dead(item) and item.symbol != "" and item.most != 0]
            for sequence in rule.alternatives
            if not any(item.least and is_dead(item) for item in sequence)
        ]


def _loop_instead_of_recursing(rule: Rule) -> None:
    """`a ::= x a | y` becomes `a ::= x* y`. Each turn of such a recursion would cost more than the last."""
    turns: list[list[Item]] = []
    exits: list[list[Item]] = []
    endings = [*rule.alternatives]
    for sequence in endings:
        last, least, most = sequence[-1] if sequence else Item("")
        if most != 1 or not isinstance(last, Rule) or (last.name and last is not rule):
            exits.append(sequence)
            continue
        before = sequence[:-1] if len(sequence) < 3 else [Item(Rule([sequence[:-1]]))]
        if last is rule:
            turns.append(before)
        else:
            endings += [before + inner for inner in last.alternatives]
        if not least:
            exits.append(before)
    if turns:
        rule.alternatives = [[Item(Rule(turns), 0, None), Item(Rule(exits))]]


def _merge_classes(rule: Rule) -> None:
    """`[ab] | [bc]` becomes `[a-c]`. llguidance can panic on nested choices of classes that overlap."""

    def class_of(sequence: list[Item]) -> Chars | None:
        symbol, least, most = sequence[0] if len(sequence) == 1 else Item("")
        if isinstance(symbol, Rule) and len(symbol.alternatives) == 1 == len(symbol.alternatives[0]):
            symbol = inner.symbol if (inner := symbol.alternatives[0][0]) == Item(inner.symbol) else ""
        return symbol if isinstance(symbol, Chars) and least == most == 1 else None

    if classes := [*filter(None, map(class_of, rule.alternatives))]:
        merged = Chars.of(each for chars in classes for each in chars.ranges)
        rule.alternatives = [[Item(merged)], *(each for each in rule.alternatives if not class_of(each))]


class _PlannedItem:
    """An item of a rule that the parser follows, and how much of it the lexer matches."""

    def __init__(self, item: Item, is_regular: bool) -> None:
        self.symbol, self.least, self.most = item
        self.is_lexeme = is_regular
        self.lexer_repeats = is_regular  # If not, each repeat is a lexeme or a rule of its own.


class _LexemePlan:
    """The division of a grammar between llguidance's parser and its lexer."""

    def __init__(self, root: Rule, tokens: dict[TokenSet, list[str]]) -> None:
        self.tokens = tokens  # the lexemes of each
        self.rules: dict[Rule, list[list[_PlannedItem]]] = {}  # the parser's
        self._sizes: dict[Rule, tuple[int, int]] = {}  # of those that can be a lexeme
        needs = (
            (rule, (item.symbol for item in _items(rule) if isinstance(item.symbol, Rule | TokenSet)))
            for rule in _reachable(root)
        )
        for rule in _bottom_up(needs):
            _merge_classes(rule)
            self._measure(rule)
        self.needs_parser = root not in self._sizes
        self.start = Rule([[Item(root)]])
        self._parse(self.start)

    def break_up(self, parts: Iterable[_PlannedItem]) -> None:
        """Hands one level of each lexeme to the parser: its repeats, or else its rule or string."""
        for part in parts:
            if part.lexer_repeats and (part.least, part.most) != (1, 1):
                part.lexer_repeats = False
                continue
            if isinstance(part.symbol, str):
                part.symbol = Rule([[Item(char) for char in part.symbol]])
            assert isinstance(part.symbol, Rule)
            part.is_lexeme = part.lexer_repeats = False
            self._parse(part.symbol, joins=False)

    def break_up_all(self) -> None:
        rules = [*self.rules]
        for rule in rules:
            for part in (part for parts in self.rules[rule] for part in parts if part.is_lexeme):
                part.lexer_repeats = False
                if isinstance(part.symbol, Rule) or (isinstance(part.symbol, str) and len(part.symbol) > 1):
                    known = len(self.rules)
                    self.break_up([part])
                    if len(self.rules) > known:
                        rules.append(next(reversed(self.rules)))

    def _measure(self, rule: Rule) -> None:
        size = optional = 0
        for symbol, least, _ in _items(rule):
            if isinstance(symbol, Rule) and symbol not in self._sizes:
                return
            inner = self._sizes[symbol] if isinstance(symbol, Rule) else (0, 0)
            size += inner[0] + (len(symbol) if isinstance(symbol, str) else 1)
            optional += inner[1] + (not least)
        optional += not all(rule.alternatives)
        if size <= _MAX_LEXEME_SIZE and optional <= MAX_OPTIONAL_PARTS // 4:
            self._sizes[rule] = size, optional

    def _is_regular(self, item: Item) -> bool:
        return isinstance(item.symbol, Chars | str) or item.symbol in self._sizes

    def _parse(self, first: Rule, *, joins: bool = True) -> None:
        rules = [first]
        for rule in rules:
            if rule in self.rules:
                continue
            sequences = map(self._joined, rule.alternatives) if joins else rule.alternatives
            self.rules[rule] = [
                [_PlannedItem(item, self._is_regular(item)) for item in each] for each in sequences
            ]
            parsed = (part.symbol for parts in self.rules[rule] for part in parts if not part.is_lexeme)
            rules += [symbol for symbol in parsed if isinstance(symbol, Rule)]

    def _joined(self, sequence: list[Item]) -> list[Item]:
        """The sequence, with each run of items that a lexeme can hold made into one."""
        joined = []
        for is_regular, group in groupby(sequence, self._is_regular):
            run = Rule([[*group]])
            if is_regular and len(run.alternatives[0]) > 1:
                self._measure(run)
            joined += [Item(run)] if run in self._sizes else run.alternatives[0]
        return joined


class _LexerModel:
    """An automaton that does all that llguidance's lexer could under a plan, and somewhat more.

    It forgets counts, and which of a rule's users is to be returned to.
    """

    def __init__(self, plan: _LexemePlan, fuel: Fuel) -> None:
        self._fuel = fuel
        pieces = dict.fromkeys(piece for each in plan.tokens.values() for piece in each)
        bits = {piece: 1 << (_NOT_ASCII + 1 + place) for place, piece in enumerate(pieces)}
        self._token_bits = {token: sum(bits[piece] for piece in each) for token, each in plan.tokens.items()}
        self._owners: list[_PlannedItem | None] = []  # of each node: the lexeme that it lies within
        self._skips: dict[int, list[int]] = defaultdict(list)
        self._moves: dict[int, list[tuple[int, int]]] = defaultdict(list)  # what is read, and where it leads
        self._negations: dict[int, TokenSet] = {}
        ends = {rule: (self._node(), self._node()) for rule in plan.rules}
        self._start = ends[plan.start][0]
        for rule, alternatives in plan.rules.items():
            for parts in alternatives:
                at = ends[rule][0]
                for part in parts:
                    at = self._add_part(part, at, ends)
                self._skips[at].append(ends[rule][1])

    def overruns(self) -> list[_PlannedItem]:
        """The lexemes that can take a character which might also begin the next lexeme."""
        found: set[_PlannedItem | None] = set()
        states = [frozenset([self._start])]
        seen = set(states)
        for state in states:
            inside, exits = self._closure(state, leaves_lexemes=False)
            going_on, beginning = self._moves_from(inside), self._moves_from(self._closure(exits)[0])
            self._check_negations(going_on, beginning)
            for kind in self._kinds([*going_on, *beginning]):
                within = {node for bits, nodes in going_on.items() if bits & kind for node in nodes}
                fresh = {node for bits, nodes in beginning.items() if bits & kind for node in nodes}
                self._fuel.burn(len(going_on) + len(beginning) + len(within) + len(fresh))
                if within and fresh:
                    found.update(self._owners[node] for node in within)
                elif (following := frozenset(within or fresh)) not in seen:
                    seen.add(following)
                    states.append(following)
        return [part for part in dict.fromkeys(self._owners) if part and part in found]

    def _node(self, owner: _PlannedItem | None = None) -> int:
        self._fuel.burn(2)
        self._owners.append(owner)
        return len(self._owners) - 1

    def _repeat(self, item: Item, at: int, owner: _PlannedItem | None) -> tuple[int, int, int]:
        """The nodes before and after one repeat, and the node after them all."""
        first, last, after = self._node(owner), self._node(owner), self._node(owner)
        self._skips[at] += [first] if item.least else [first, after]
        self._skips[last] += [after] if item.most == 1 else [first, after]
        return first, last, after

    def _add_part(self, part: _PlannedItem, at: int, ends: dict[Rule, tuple[int, int]]) -> int:
        whole, once = Item(part.symbol, part.least, part.most), Item(part.symbol)
        first, last, after = self._repeat(once if part.lexer_repeats else whole, at, None)
        if isinstance(token := part.symbol, TokenSet):
            self._moves[first].append((self._token_bits[token], last))
            if token.is_negated:
                self._negations[last] = token
            return after
        if part.is_lexeme:
            entry, exit = self._add_lexeme(whole if part.lexer_repeats else once, part)
        else:
            assert isinstance(part.symbol, Rule)
            entry, exit = ends[part.symbol]
        self._skips[first].append(entry)
        self._skips[exit].append(last)
        return after

    def _add_lexeme(self, lexeme: Item, owner: _PlannedItem) -> tuple[int, int]:
        entry, exit = self._node(owner), self._node(owner)
        work = [([lexeme], entry, exit)]
        for sequence, at, end in work:
            for item in sequence:
                first, last, at = self._repeat(item, at, owner)
                if isinstance(item.symbol, Rule):
                    work += [(inner, first, last) for inner in item.symbol.alternatives]
                    continue
                assert not isinstance(item.symbol, TokenSet)
                for each in item.symbol if isinstance(item.symbol, str) else [item.symbol]:
                    self._moves[first].append((_bits(each), first := self._node(owner)))
                self._skips[first].append(last)
            self._skips[at].append(end)
        return entry, exit

    def _closure(self, nodes: Iterable[int], *, leaves_lexemes: bool = True) -> tuple[list[int], list[int]]:
        """The nodes reached without reading, and those at which it stopped rather than leave a lexeme."""
        reached, exits = [], []
        work = [*nodes]
        seen = set(work)
        for node in work:
            if not leaves_lexemes and self._owners[node] is None:
                exits.append(node)
                continue
            reached.append(node)
            fresh = [other for other in self._skips.get(node, ()) if other not in seen]
            seen.update(fresh)
            work += fresh
        self._fuel.burn(len(work))
        return reached, exits

    def _moves_from(self, nodes: list[int]) -> dict[int, list[int]]:
        moves = defaultdict(list)
        for node in nodes:
            for bits, target in self._moves.get(node, ()):
                moves[bits].append(target)
        return moves

    def _kinds(self, sets: list[int]) -> list[int]:
        """The largest sets that none of these divides."""
        kinds = [-1]
        for bits in sets:
            self._fuel.burn(len(kinds) // 4)
            kinds = [piece for kind in kinds for piece in (kind & bits, kind & ~bits) if piece]
        return kinds

    def _check_negations(self, going_on: dict[int, list[int]], beginning: dict[int, list[int]]) -> None:
        """Refuses a negated token beside text. llguidance reads a token as itself or as text, not both."""
        if self._negations and any(bits & _TEXT for bits in (*going_on, *beginning)):
            tokens = [self._negations.get(node) for nodes in beginning.values() for node in nodes]
            if lines := [token.line for token in tokens if token]:
                raise RequestError(
                    f"grammar cannot be enforced: line {min(lines)} has a negated token where text may come "
                    "as well; end it with a token, as in !</think>* </think>"
                )


@lru_cache(1024)
def _bits(chars: Chars | str) -> int:
    ranges = chars.ranges if isinstance(chars, Chars) else [(ord(chars), ord(chars))]
    bits = 0
    for low, high in ranges:
        bits |= (2 << min(high, _NOT_ASCII)) - (1 << min(low, _NOT_ASCII))
    return bits


class _LarkWriter:
    """The writer of a plan as Lark: the parser's rules, then a terminal for each rule inside a lexeme."""

    def __init__(self, plan: _LexemePlan) -> None:
        self._plan = plan
        self._names = {rule: f"r{place}" if place else "start" for place, rule in enumerate(plan.rules)}
        self._terminals: dict[Rule, str] = {}
        self._unwritten: list[Rule] = []

    def text(self) -> str:
        lines = [
            f"{self._names[rule]}: {_either(map(self._part, parts) for parts in alternatives)}"
            for rule, alternatives in self._plan.rules.items()
        ]
        for rule in self._unwritten:
            body = _either(map(self._item, sequence) for sequence in rule.alternatives)
            lines.append(f"{self._terminals[rule]}: {body}")
        return "\n".join(lines)

    def _part(self, part: _PlannedItem) -> str:
        item = Item(part.symbol, part.least, part.most)
        if isinstance(part.symbol, Rule) and not part.is_lexeme:
            return self._names[part.symbol] + quantifier(part.least, part.most)
        if part.lexer_repeats and (part.least, part.most) != (1, 1):
            return self._item(Item(Rule([[item]])))
        return self._item(item)

    def _item(self, item: Item) -> str:
        symbol = item.symbol
        if isinstance(symbol, Rule):
            if symbol not in self._terminals:
                self._terminals[symbol] = f"T{len(self._terminals)}"
                self._unwritten.append(symbol)
            text = self._terminals[symbol]
        elif isinstance(symbol, TokenSet):
            text = f"({' | '.join(self._plan.tokens[symbol])})"
        else:
            text = lark_literal(symbol) if isinstance(symbol, str) else f"/{symbol.regex}/"
        return text + quantifier(item.least, item.most)


def _either(alternatives: Iterable[Iterable[str]]) -> str:
    return " | ".join(" ".join(sequence) or '""' for sequence in alternatives)
