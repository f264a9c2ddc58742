"""The order in which sequences without blocks get them."""

from bisect import insort
from collections import OrderedDict
from heapq import heapify, heappop, heappush
from operator import attrgetter

from fleetwing.engine.sequence import Sequence

MOST_OVERTAKES = 7
_STALE_ALLOWANCE = 64


class WaitingQueue:
    """Requests under way resume first. New ones go by priority, and among equals by arrival.

    After `MOST_OVERTAKES` in a row have passed the oldest, it goes next, so no priority can starve another.
    """

    def __init__(self) -> None:
        self._resuming: list[Sequence] = []  # by rank; short, as nothing new starts while it has any
        self._new: OrderedDict[int, Sequence] = OrderedDict()  # by arrival
        self._heap: list[tuple[int, int]] = []  # deleted from lazily
        self._overtakes = 0
        self.size = 0

    def add(self, sequence: Sequence) -> None:
        self.size += 1
        if sequence.task.turn is None:
            self._new[sequence.id] = sequence
            heappush(self._heap, (-sequence.task.request.priority, sequence.id))
        else:
            insort(self._resuming, sequence, key=attrgetter("rank"))

    def head(self) -> Sequence:
        if self._resuming:
            return self._resuming[0]
        if self._overtakes >= MOST_OVERTAKES:
            return next(iter(self._new.values()))
        while self._heap[0][1] not in self._new:
            heappop(self._heap)
        return self._new[self._heap[0][1]]

    def pop(self) -> None:
        """Removes the head, which has been admitted."""
        head = self.head()
        if not self._resuming:
            self._overtakes = 0 if head.id == next(iter(self._new)) else self._overtakes + 1
        self.discard(head)

    def discard(self, sequence: Sequence) -> None:
        if self._new.pop(sequence.id, None):
            if len(self._heap) > 2 * len(self._new) + _STALE_ALLOWANCE:
                self._heap = [entry for entry in self._heap if entry[1] in self._new]
                heapify(self._heap)
        elif sequence in self._resuming:
            self._resuming.remove(sequence)
        self.size = len(self._new) + len(self._resuming)
