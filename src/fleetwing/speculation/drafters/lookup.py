"""Drafts that need no weights: matches in the text so far, and runner-ups of earlier steps.

The second is the idea of Token Recycling (Luo et al., 2024): the tokens that nearly won a step cost nothing
to keep, and often come up later. Tokens are held as the characters of a string, so a search needs no index.
"""

import struct
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import exp

from fleetwing.speculation.drafters.base import (
    ROOT,
    AcceptanceRates,
    DraftBudget,
    DraftState,
    Offers,
    TokenPath,
    VerifiedDraft,
    rates_by_salt,
)
from fleetwing.system import reserve_memory

_LOOKBACK = 1 << 14  # how many tokens back a match is looked for
_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 28)  # the grades of a match
# Priors, soon replaced by experience: by grade, and by the length of a remembered context.
_MATCH_PRIORS = (0.0, 0.12, 0.3, 0.45, 0.55, 0.68, 0.8, 0.88, 0.95)
_RECALL_PRIORS = (0.0, 0.6, 0.8, 0.9)
_FAINTEST = 0.02  # a remembered probability below this is not offered
_DEAR = 0.55  # Runner-ups hardly ever reach this chance, so at higher prices they are not gathered.
_CHARACTERS = 0x110000

WIDTH = 6  # runner-ups for each context
ORDERS = 3  # tokens in the longest context
# The hash of a salt and a context, how often it was seen, its best tokens, and their mean probabilities.
_ENTRY = struct.Struct(f"qI{WIDTH}i{WIDTH}f4x")
_ENTRIES = 1 << 17
_MEMORY = 8  # sightings
_KEPT = 0.35  # how much a shorter context still counts once a longer one is known
_PADDING = [(-1, 0.0)] * WIDTH


class RunnerUpTable:
    """The likeliest tokens after short contexts. A newcomer replaces whatever had its place."""

    def __init__(self) -> None:
        self._table = reserve_memory(_ENTRIES * _ENTRY.size)

    def recall(self, salt: str | None, context: str) -> tuple[dict[int, float], int]:
        """Rough probabilities of the next token, and the length of the longest context that was known."""
        chances: dict[int, float] = {}
        weight, longest = 1.0, 0
        for order in range(min(ORDERS, len(context)), 0, -1):
            key = hash((salt, context[-order:]))
            entry = _ENTRY.unpack_from(self._table, key % _ENTRIES * _ENTRY.size)
            if entry[0] == key:
                longest = longest or order
                share = weight if order == 1 else weight * (1 - _KEPT)
                weight -= share
                for token, chance in zip(entry[2 : 2 + WIDTH], entry[2 + WIDTH :], strict=True):
                    chances[token] = chances.get(token, 0.0) + share * chance
        chances.pop(-1, None)
        return chances, longest

    def remember(self, salt: str | None, context: str, best: Sequence[tuple[int, float, float]]) -> None:
        """Averages in a sample's `candidates`."""
        fresh = [(token, exp(logprob)) for token, logprob, _ in best]
        for order in range(1, min(ORDERS, len(context)) + 1):
            key = hash((salt, context[-order:]))
            place = key % _ENTRIES * _ENTRY.size
            entry = _ENTRY.unpack_from(self._table, place)
            seen, ranked = 1, fresh
            if entry[0] == key:
                seen = min(entry[1] + 1, _MEMORY)
                # Sums, in units of which the old mean is worth seen - 1.
                sums = dict(zip(entry[2 : 2 + WIDTH], entry[2 + WIDTH :], strict=True))
                for token, chance in fresh:
                    sums[token] = sums.get(token, 0.0) + chance / (seen - 1)
                scale = (seen - 1) / seen
                ranked = [(t, sums[t] * scale) for t in sorted(sums, key=sums.__getitem__, reverse=True)]
            tokens, chances = zip(*(ranked + _PADDING)[:WIDTH], strict=True)
            _ENTRY.pack_into(self._table, place, key, seen, *tokens, *chances)


@dataclass(slots=True)
class _LookupState:
    """What the drafter keeps of one sequence."""

    text: str = ""
    known: int = 0  # tokens that have gone into it
    # Of the present round:
    offers: Offers = field(default_factory=dict)
    rates: AcceptanceRates = field(default_factory=AcceptanceRates)


class LookupDrafter:
    """Drafts by continuing the best match in a sequence's own text, and from remembered runner-ups."""

    prefill_seconds = 0.0

    def __init__(self) -> None:
        self._states: dict[DraftState, _LookupState] = {}
        self._runner_ups = RunnerUpTable()
        self._rates = rates_by_salt()
        self._recalls = False  # whether this round uses runner-ups

    def runner_ups(self, budget: DraftBudget) -> int:
        return WIDTH if budget.price(0) < _DEAR else 0

    def propose(self, drafts: list[DraftState], budget: DraftBudget) -> None:
        self._recalls = bool(self.runner_ups(budget))
        for draft in drafts:
            state = self._states.get(draft) or self._states.setdefault(draft, _LookupState())
            new = draft.tokens[max(state.known, len(draft.tokens) - _LOOKBACK) :]
            state.text = (state.text + "".join([chr(token % _CHARACTERS) for token in new]))[-_LOOKBACK:]
            state.known, state.offers = len(draft.tokens), {}
            state.rates = self._rates(draft.salt, draft.is_greedy)
            self._grow(draft, state, budget)

    def learn(self, verified: VerifiedDraft) -> None:
        draft, state = verified.draft, self._states[verified.draft]
        state.rates.learn(state.offers, verified.taken)
        if not verified.sampled[0].candidates:
            return
        contexts = [state.text[-ORDERS:]]
        for token, parent in zip(draft.tree.tokens, draft.tree.parents, strict=True):
            contexts.append(contexts[parent + 1][1 - ORDERS :] + chr(token % _CHARACTERS))
        for context, sampled in zip(contexts, verified.sampled, strict=True):
            self._runner_ups.remember(draft.salt, context, sampled.candidates)

    def forget(self, draft: DraftState) -> None:
        self._states.pop(draft, None)

    def _grow(self, draft: DraftState, state: _LookupState, budget: DraftBudget) -> None:
        """Adds nodes best first, and stops at the first that would not repay its row."""
        tree, shape = draft.tree, budget.shape
        levels, least = min(shape.levels, draft.room), budget.price(0)
        # Minus the chance, the path, the parent, the context before the last token, and its match's grade.
        waiting: list[tuple[float, TokenPath, int, str, int]] = []
        path: TokenPath = ()
        node, chance, context, grade = ROOT, 1.0, state.text[-_LENGTHS[-1] :], 0
        while True:
            if len(path) < levels:
                copied, grade = _match(state.text, context, grade)
                options = self._options(draft.salt, state, path, context, copied, grade)
                for share, token in options[: shape.children]:
                    if chance * share > least:
                        known_grade = grade if token == copied else 0
                        heappush(waiting, (-chance * share, (*path, token), node, context, known_grade))
            if not waiting or -waiting[0][0] <= budget.price(len(tree)):
                return
            negated, path, parent, context, grade = heappop(waiting)
            chance, context = -negated, context + chr(path[-1] % _CHARACTERS)
            node = tree.add(path[-1], parent, chance, self)
            if len(tree) >= shape.nodes:
                return

    def _options(
        self, salt: str | None, state: _LookupState, path: TokenPath, context: str, copied: int, grade: int
    ) -> list[tuple[float, int]]:
        """The chance and the id of each token that may follow a path, best first."""
        recalled, order = self._runner_ups.recall(salt, context) if self._recalls else ({}, 0)
        if grade:
            recalled.setdefault(copied, 0.0)
        options, rates = [], state.rates
        offers: list[tuple[int, Hashable]] = []
        for token, probability in recalled.items():
            if token == copied:
                own_grade = grade
            elif probability < _FAINTEST:
                continue
            else:
                own_grade = -(grade > 2)  # A good match for another token speaks against this one.
            kind = own_grade, order, int(6 * probability**0.5)
            if (chance := rates.chance(kind)) is None:
                misses = (1 - _MATCH_PRIORS[max(own_grade, 0)]) * (1 - probability * _RECALL_PRIORS[order])
                chance = rates.start(kind, 1 - misses)
            options.append((chance, token))
            offers.append((token, kind))
        state.offers[path] = offers
        options.sort(reverse=True)
        return options


def _match(text: str, context: str, grade: int) -> tuple[int, int]:
    """The token after the latest of the best matches for the end of `context`, and their grade, or -1 and 0.

    `grade` is one that is likely to be reached, which spares trying the lower ones.
    """
    token, found, end = -1, 0, len(text) - 1
    for trial in range(max(grade, 1), len(_LENGTHS) + 1):
        length = _LENGTHS[trial - 1]
        at = text.rfind(context[-length:], 0, end) if length <= len(context) else -1
        if at < 0:
            return (token, found) if found or trial == 1 else _match(text, context, 0)
        end = at + length  # A longer match is also a shorter one, so it ends no later.
        token, found = ord(text[end]), trial
    return token, found
