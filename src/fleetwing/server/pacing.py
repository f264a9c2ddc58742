"""Spaces out the tokens of a stream, so that a burst reads as a steady flow."""

from collections import defaultdict, deque
from collections.abc import Iterable

from fleetwing.results import Delta

IndexedDelta = tuple[int, Delta]  # with the number of its prompt

_MOST_HELD = 4096  # Beyond this the engine is far ahead of the pace, and memory matters more.


class Pacer:
    """Gives out one piece of each choice per interval. A choice's first is never held."""

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._held: defaultdict[tuple[int, int], deque[IndexedDelta]] = defaultdict(deque)
        self._due: dict[tuple[int, int], float] = {}

    @property
    def next_release(self) -> float | None:
        return min((self._due[choice] for choice, held in self._held.items() if held), default=None)

    def release(self, arrived: Iterable[IndexedDelta], now: float, *, flush: bool) -> list[IndexedDelta]:
        """Takes new pieces, and gives those whose time has come."""
        for number, delta in arrived:
            self._held[number, delta.index].append((number, delta))
        flush = flush or sum(map(len, self._held.values())) > _MOST_HELD
        released: list[IndexedDelta] = []
        for choice, held in self._held.items():
            while held and (flush or now >= self._due.setdefault(choice, now)):
                released.append(held.popleft())
                _, delta = released[-1]
                # A token that shows nothing, such as half a character, must not delay the one that does.
                if delta.text or delta.reasoning or delta.tool_calls:
                    self._due[choice] = now + self._interval
        return released
