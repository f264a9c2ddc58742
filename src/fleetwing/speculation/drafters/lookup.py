"""What the model thought might follow the last one, two or three tokens, whenever it has seen them.

The idea is Token Recycling's (Luo et al., 2024): a step's runner-ups cost nothing, and often come up later.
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

WIDTH = 6
ORDERS = 3
# The hash of a salt and a context, how often it was seen, its best tokens, and their mean probabilities.
_ENTRY = struct.Struct(f"qI{WIDTH}i{WIDTH}f4x")
_ENTRIES = 1 << 17
TABLE_BYTES = _ENTRIES * _ENTRY.size
_MEMORY = 8  # sightings
_KEPT = 0.35  # how much a shorter context still counts once a longer one is known
_PADDING = [(-1, 0.0)] * WIDTH


class RunnerUpTable:
    """A table of fixed size, in which a newcomer replaces whatever had its place."""

    def __init__(self) -> None:
        self._table = reserve_memory(TABLE_BYTES)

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
        """`best` is `Drawn.candidates`."""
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


# MERGED: Drafts with no weights: text repeats itself, and so do the model's second thoughts.
# MERGED:
# MERGED: Tokens are held as the characters of a string, so that searching them needs no index.


_REACH = 1 << 14  # how many tokens back a match is looked for
_LENGTHS = (1, 2, 3, 4, 6, 10, 16, 28)  # the grades of a match
# First guesses, soon replaced by experience: by grade, and by the length of a remembered context.
_MATCH_PRIORS = (0.0, 0.12, 0.3, 0.45, 0.55, 0.68, 0.8, 0.88, 0.95)
_RECALL_PRIORS = (0.0, 0.6, 0.8, 0.9)
_FAINTEST = 0.02  # a remembered probability below this is not offered
_DEAR = 0.55  # Runner-ups hardly ever reach this chance, so at higher prices they are not gathered.
_CHARACTERS = 0x110000


@dataclass(slots=True)
class _Notes:
    text: str = ""
    known: int = 0  # tokens that have gone into it
    # Of the present round:
    offers: Offers = field(default_factory=dict)
    odds: AcceptanceRates = field(default_factory=AcceptanceRates)


class LookupDrafter:
    prefill_seconds = 0.0

    def __init__(self) -> None:
        self._notes: dict[DraftState, _Notes] = {}
        self._runner_ups = RunnerUpTable()
        self._odds = rates_by_salt()

    def runner_ups(self, terms: DraftBudget) -> int:
        return WIDTH if terms.price(0) < _DEAR else 0

    def propose(self, tracks: list[DraftState], terms: DraftBudget) -> None:
        recalls = bool(self.runner_ups(terms))
        for track in tracks:
            notes = self._notes.get(track) or self._notes.setdefault(track, _Notes())
            new = track.tokens[max(notes.known, len(track.tokens) - _REACH) :]
            notes.text = (notes.text + "".join([chr(token % _CHARACTERS) for token in new]))[-_REACH:]
            notes.known, notes.offers = len(track.tokens), {}
            notes.odds = self._odds(track.salt, track.is_greedy)
            self._grow(track, notes, terms, recalls)

    def learn(self, verdict: VerifiedDraft) -> None:
        track, notes = verdict.track, self._notes[verdict.track]
        notes.odds.learn(notes.offers, verdict.taken)
        if not verdict.sampled[0].candidates:
            return
        contexts = [notes.text[-ORDERS:]]
        for token, parent in zip(track.tree.tokens, track.tree.parents, strict=True):
            contexts.append(contexts[parent + 1][1 - ORDERS :] + chr(token % _CHARACTERS))
        for context, sampled in zip(contexts, verdict.sampled, strict=True):
            self._runner_ups.remember(track.salt, context, sampled.candidates)

    def forget(self, track: DraftState) -> None:
        self._notes.pop(track, None)

    def _grow(self, track: DraftState, notes: _Notes, terms: DraftBudget, recalls: bool) -> None:
        """Best first, so it can stop at the first node that is not worth its price."""
        tree, shape = track.tree, terms.shape
        levels, least = min(shape.levels, track.room), terms.price(0)
        # Minus the chance, the path, the parent, the context before the last token, and its match's grade.
        waiting: list[tuple[float, TokenPath, int, str, int]] = []
        path: TokenPath = ()
        node, chance, context, grade = ROOT, 1.0, notes.text[-_LENGTHS[-1] :], 0
        while True:
            if len(path) < levels:
                copied, grade = _match(notes.text, context, grade)
                options = self._options(track, notes, path, context, copied, grade, recalls)
                for share, token in options[: shape.children]:
                    if chance * share > least:
                        known_grade = grade if token == copied else 0
                        heappush(waiting, (-chance * share, (*path, token), node, context, known_grade))
            if not waiting or -waiting[0][0] <= terms.price(len(tree)):
                return
            negated, path, parent, context, grade = heappop(waiting)
            chance, context = -negated, context + chr(path[-1] % _CHARACTERS)
            node = tree.add(path[-1], parent, chance, self)
            if len(tree) >= shape.nodes:
                return

    def _options(
        self,
        track: DraftState,
        notes: _Notes,
        path: TokenPath,
        context: str,
        copied: int,
        grade: int,
        recalls: bool,
    ) -> list[tuple[float, int]]:
        """The chance and the id of each token that may follow a path, best first."""
        recalled, order = self._runner_ups.recall(track.salt, context) if recalls else ({}, 0)
        if grade:
            recalled.setdefault(copied, 0.0)
        options, odds = [], notes.odds
        offers: list[tuple[int, Hashable]] = []
        for token, probability in recalled.items():
            if token == copied:
                own_grade = grade
            elif probability < _FAINTEST:
                continue
            else:
                own_grade = -(grade > 2)  # A good match for another token speaks against this one.
            kind = own_grade, order, int(6 * probability**0.5)
            if (chance := odds.chance(kind)) is None:
                misses = (1 - _MATCH_PRIORS[max(own_grade, 0)]) * (1 - probability * _RECALL_PRIORS[order])
                chance = odds.start(kind, 1 - misses)
            options.append((chance, token))
            offers.append((token, kind))
        notes.offers[path] = offers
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
