"""A prompt's blocks on their way from one cache to another, where they count as a hit."""

import threading
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BlockStore
from fleetwing.cache.hashing import TokenHashes, hash_key
from fleetwing.errors import FleetwingError


class KVTransferRefused(FleetwingError):
    """The error for blocks that are not those that the receiver would have computed."""


@dataclass(eq=False)
class KVTransfer:
    """The exported blocks of a prompt. They cover all but its last token, which every request computes."""

    fingerprint: str  # of the store that exported it
    name: bytes  # the `prefix_name` of those tokens
    indices: list[list[int]]  # for each group, which of the prompt's blocks are here
    data: list[NDArray[np.uint8]]  # for each group, a row for each of those
    spent: threading.Event = field(default_factory=threading.Event)

    def check(self, store: BlockStore, hashes: TokenHashes) -> None:
        """Raises unless it is for this store and this prompt."""
        if self.fingerprint != store.fingerprint:
            raise KVTransferRefused("the blocks come from other weights, formats or kernels")
        if self.name != prefix_name(hashes, len(hashes.tokens) - 1):
            raise KVTransferRefused("the blocks are of another prompt, adapter or salt")
        wanted = [(len(i), g.block_bytes) for i, g in zip(self.indices, store.groups, strict=False)]
        if len(wanted) != len(store.groups) or [each.shape for each in self.data] != wanted:
            raise KVTransferRefused("the blocks have the wrong size")

    def block(self, group: int, index: int) -> NDArray[np.uint8]:
        row = self._rows[group][index]
        return self.data[group][row : row + 1]

    @cached_property
    def _rows(self) -> list[dict[int, int]]:
        return [{index: row for row, index in enumerate(indices)} for indices in self.indices]

    def spend(self) -> None:
        """Lets the memory go, since the request that carries this may run for long."""
        self.data = []
        self.spent.set()


def prefix_name(hashes: TokenHashes, tokens: int) -> bytes:
    """A hash of the first tokens, with their adapter, salt and media."""
    return hash_key(hashes.key(tokens // hashes.block_tokens, tokens))
