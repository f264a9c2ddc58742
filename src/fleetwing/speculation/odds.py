"""How often guesses of each kind have come true."""

from collections.abc import Callable, Hashable
from functools import lru_cache

Path = tuple[int, ...]  # guessed tokens, from the root
Offers = dict[Path, list[tuple[int, Hashable]]]  # the tokens thought to follow each, with their kinds

_PRIOR_TRIES = 6.0
_MEMORY = 200.0  # tries
_MOST_SALTS = 64


class Odds:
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


def odds_by_salt() -> Callable[[str | None, bool], Odds]:
    """Gives the odds for a `cache_salt`, greedy or not. Only the most recent salts are remembered."""

    @lru_cache(_MOST_SALTS)
    def odds(salt: str | None, is_greedy: bool) -> Odds:
        return Odds()

    return odds
