"""The order in which sequences without blocks get them. Each call has a line, and the lines take turns."""

import itertools
import math
from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from operator import attrgetter

from fleetwing.engine.sequence import Sequence
from fleetwing.engine.task import Call

MOST_OVERTAKES = 7
_STALE_ALLOWANCE = 64

_PLACE = attrgetter("place")


class _Line:
    """One call's waiting sequences. Those under way resume first; new ones go by priority, then by arrival.

    After `MOST_OVERTAKES` in a row have passed the oldest, it goes next, so no priority can starve another.
    """

    def __init__(self, turn: int) -> None:
        self.turn = turn  # when it began to wait, or last had one admitted
        self.is_overdue = False  # Other lines have passed it so often that its priority no longer counts.
        self.place: tuple[float, ...] = ()  # among the lines, lowest first
        self.prompt_tokens = 0
        self._resuming: list[Sequence] = []  # by rank; short, as nothing new starts while it has any
        self._new: OrderedDict[int, Sequence] = OrderedDict()  # by arrival
        self._heap: list[tuple[int, int]] = []  # deleted from lazily
        self._overtakes = 0

    def __len__(self) -> int:
        return len(self._new) + len(self._resuming)

    def add(self, sequence: Sequence) -> None:
        self.prompt_tokens += len(sequence.task.request.prompt)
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
        else:
            return
        self.prompt_tokens -= len(sequence.task.request.prompt)

    def find_place(self) -> None:
        if self._resuming:
            self.place = (0, *self._resuming[0].rank)
        else:
            self.place = (1, -math.inf if self.is_overdue else -self.head().task.request.priority, self.turn)


class WaitingQueue:
    """Lines go in the order of their heads, by the same rules as within a line. Among equals they alternate.

    A line is *held up* from when its head is refused or preempted until one of its sequences is admitted.
    """

    def __init__(self) -> None:
        self.size = 0
        self.held_up: dict[Call, int] = {}  # with how many sequences have gone past each since
        self._lines: OrderedDict[Call, _Line] = OrderedDict()  # longest without its turn first
        self._order: list[_Line] = []  # by place
        self._turns = itertools.count()
        self._overtakes = 0

    def __contains__(self, call: Call) -> bool:
        return call in self._lines

    def head(self, call: Call) -> Sequence:
        return self._lines[call].head()

    def heads(self, most: int) -> list[Sequence]:
        return [line.head() for line in self._order[:most]]

    def prompt_tokens(self, call: Call) -> int:
        return self._lines[call].prompt_tokens if call in self._lines else 0

    def held_up_before(self, call: Call) -> Iterator[Call]:
        lines = self._lines
        return (other for other in self.held_up if lines[other].place < lines[call].place)

    def add(self, sequence: Sequence) -> None:
        call = sequence.task.call
        if call not in self._lines:
            self._lines[call] = _Line(next(self._turns))
        self._take_out(call).add(sequence)
        self._put_back(call)

    def pop(self, call: Call) -> None:
        """Removes the call's head, which has been admitted."""
        for other in list(self.held_up_before(call)):
            self.held_up[other] += 1
        self.held_up.pop(call, None)
        line, oldest = self._take_out(call), next(iter(self._lines))
        if line.head().task.turn is None and not line.is_overdue:
            self._overtakes = 0 if call == oldest else self._overtakes + 1
        line.pop()
        line.turn, line.is_overdue = next(self._turns), False
        self._lines.move_to_end(call)
        self._put_back(call)
        if self._overtakes == MOST_OVERTAKES:
            self._overtakes = 0
            self._take_out(oldest).is_overdue = True
            self._lines.move_to_end(oldest)
            self._put_back(oldest)

    def discard(self, sequence: Sequence) -> None:
        if (call := sequence.task.call) in self._lines:
            self._take_out(call).discard(sequence)
            self._put_back(call)

    def _take_out(self, call: Call) -> _Line:
        """A line leaves the order while it changes."""
        line = self._lines[call]
        if line:
            del self._order[bisect_left(self._order, line.place, key=_PLACE)]
            self.size -= len(line)
        return line

    def _put_back(self, call: Call) -> None:
        if line := self._lines[call]:
            line.find_place()
            insort(self._order, line, key=_PLACE)
            self.size += len(line)
        else:
            del self._lines[call]
            self.held_up.pop(call, None)
