"""What the model thought might follow the last one, two or three tokens, whenever it has seen them.

The idea is Token Recycling's (Luo et al., 2024): a step's runner-ups cost nothing, and often come up later.
"""

import struct
from collections.abc import Sequence
from math import exp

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


class RunnerUps:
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
