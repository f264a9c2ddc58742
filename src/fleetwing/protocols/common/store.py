"""The finished responses that a server remembers, so that a client can go on from one by its id."""

import threading
from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from fleetwing.engine.memory import STORED_RESPONSE_BYTES

_ENTRY_BYTES = 1024  # for the bookkeeping of a response, besides a pointer to each of its turns


class StoredResponse(NamedTuple):
    """A response, with the conversation up to its end. Later responses share the bytes of earlier turns."""

    reply: bytes
    turns: tuple[bytes, ...]

    @property
    def own_bytes(self) -> int:
        return _ENTRY_BYTES + len(self.reply) + 8 * len(self.turns)

    @property
    def whole_bytes(self) -> int:
        return self.own_bytes + sum(map(len, self.turns))


@dataclass
class _Shelf:
    """The responses of one scope, least recently used first."""

    responses: OrderedDict[str, StoredResponse] = field(default_factory=OrderedDict)
    users: Counter[int] = field(default_factory=Counter)  # of each turn, by its identity
    size: int = 0

    def add(self, key: str, response: StoredResponse) -> None:
        self.responses[key] = response
        self.size += response.own_bytes + sum(
            len(turn) for turn in response.turns if not self.users[id(turn)]
        )
        self.users.update(map(id, response.turns))

    def remove(self, key: str) -> None:
        response = self.responses.pop(key)
        self.size -= response.own_bytes
        for turn in response.turns:
            self.users[id(turn)] -= 1
            if not self.users[id(turn)]:
                del self.users[id(turn)]
                self.size -= len(turn)


class ResponseStore:
    """Responses in memory, within a size. The scope that holds the most gives way first. Thread-safe."""

    def __init__(self, capacity: int = STORED_RESPONSE_BYTES) -> None:
        self.capacity = capacity
        self.size = 0
        self._shelves: dict[str, _Shelf] = {}
        self._lock = threading.Lock()

    def of(self, scope: str) -> "ScopedStore":
        return ScopedStore(self, scope)

    def get(self, scope: str, key: str) -> StoredResponse | None:
        with self._lock:
            if (shelf := self._shelves.get(scope)) is None or key not in shelf.responses:
                return None
            shelf.responses.move_to_end(key)
            return shelf.responses[key]

    def put(self, scope: str, key: str, response: StoredResponse) -> None:
        """Stores a response, which must fit the store alone."""
        with self._lock:
            shelf = self._shelves.setdefault(scope, _Shelf())
            self.size -= shelf.size
            shelf.add(key, response)
            self.size += shelf.size
            while self.size > self.capacity:
                oldest = {name: next(iter(each.responses)) for name, each in self._shelves.items()}
                if oldest[scope] == key:
                    del oldest[scope]
                largest = max(oldest, key=lambda name: self._shelves[name].size)
                self._remove(largest, oldest[largest])

    def delete(self, scope: str, key: str) -> None:
        with self._lock:
            if scope in self._shelves and key in self._shelves[scope].responses:
                self._remove(scope, key)

    def _remove(self, scope: str, key: str) -> None:
        shelf = self._shelves[scope]
        self.size -= shelf.size
        shelf.remove(key)
        self.size += shelf.size
        if not shelf.responses:
            del self._shelves[scope]


class ScopedStore(NamedTuple):
    """The part of the store that one cache scope can see."""

    whole: ResponseStore
    scope: str

    def get(self, key: str) -> StoredResponse | None:
        return self.whole.get(self.scope, key)

    def put(self, key: str, response: StoredResponse) -> bool:
        """Returns whether it was stored. No conversation may take over half of the store."""
        if fits := response.whole_bytes <= self.whole.capacity // 2:
            self.whole.put(self.scope, key, response)
        return fits

    def delete(self, key: str) -> None:
        self.whole.delete(self.scope, key)
