"""The stored blocks of one group, found by hash or by the longest run of leading tokens."""

from bisect import bisect_left, insort

from fleetwing.cache.block import Block
from fleetwing.cache.keys import CELL_BYTES, HASH_BYTES, hash_key, shared_tokens

_RUN_LIMIT = 512


class SortedKeys:
    """A sorted set, cut into short runs so that an insertion never shifts more than one of them."""

    def __init__(self) -> None:
        self._runs: list[list[bytes]] = [[]]  # only a lone run may be empty
        self._fences: list[bytes] = []  # run i holds the keys in (fence i - 1, fence i]

    def add(self, key: bytes) -> None:
        index = bisect_left(self._fences, key)
        run = self._runs[index]
        insort(run, key)
        if len(run) > _RUN_LIMIT:
            half = len(run) // 2
            self._runs[index : index + 1] = run[:half], run[half:]
            self._fences.insert(index, run[half - 1])

    def remove(self, key: bytes) -> None:
        index = bisect_left(self._fences, key)
        run = self._runs[index]
        del run[bisect_left(run, key)]
        if not run and self._fences:
            del self._runs[index]
            del self._fences[max(index - 1, 0)]

    def around(self, key: bytes) -> tuple[bytes, bytes]:
        """The last key below `key` and the first at or above it. Empty where there is none."""
        runs = self._runs
        index = bisect_left(self._fences, key)
        run = runs[index]
        at = bisect_left(run, key)
        below = run[at - 1] if at else runs[index - 1][-1] if index else b""
        above = run[at] if at < len(run) else runs[index + 1][0] if index + 1 < len(runs) else b""
        return below, above


class BlockTree:
    """Blocks name their parents by hash, not by reference, so a window may leave gaps in a chain."""

    def __init__(self) -> None:
        self.by_hash: dict[bytes, Block] = {}
        self._keys = SortedKeys()

    def add(self, block: Block) -> None:
        self.by_hash[block.hash] = block
        self._keys.add(block.key)

    def remove(self, block: Block) -> None:
        del self.by_hash[block.hash]
        self._keys.remove(block.key)
        block.key = block.hash = b""

    def longest_match(self, key: bytes, *, whole: bool = False) -> tuple[int, Block | None]:
        """The sibling that shares most leading tokens with `key`, and how many.

        With `whole`, only a sibling counts whose tokens are all shared.
        """
        tokens, best = max((shared_tokens(key, other), other) for other in self._keys.around(key))
        if not whole:  # The best is always a neighbour in key order.
            return (tokens, self.by_hash[hash_key(best)]) if tokens else (0, None)
        for length in range(tokens, 0, -1):
            if block := self.by_hash.get(hash_key(key[: HASH_BYTES + length * CELL_BYTES])):
                return length, block
        return 0, None

    def relatives(self, key: bytes, *, whole: bool = False) -> tuple[Block | None, Block | None]:
        """A sibling that holds only a start of `key`'s tokens, and one that holds them all.

        With `whole`, the second must hold no more than those.
        """
        if whole:
            _, block = self.longest_match(key, whole=True)
            return (None, block) if block and block.key == key else (block, None)
        below, above = self._keys.around(key)
        return (
            self.by_hash[hash_key(below)] if below and key.startswith(below) else None,
            self.by_hash[hash_key(above)] if above.startswith(key) else None,
        )
