"""A prompt's blocks on their way from one cache to another, where they count as a hit."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import ModelRunner
from fleetwing.cache.blocks import SequenceBlocks
from fleetwing.cache.hashing import TokenHashes, hash_key
from fleetwing.errors import FleetwingError


class KVTransferRefused(FleetwingError):
    """The blocks are not those that the receiver would have computed."""


@dataclass(eq=False)
class KVTransfer:
    """It covers all of a prompt but the last token, which every request computes for its logits."""

    fingerprint: str  # of the back end that exported it
    name: bytes  # of the tokens, with their adapter, salt and media
    indices: list[list[int]]  # for each group, which of the prompt's blocks are here
    data: list[NDArray[np.uint8]]  # for each group, a row for each of those
    spent: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def of(cls, lease: SequenceBlocks, runner: ModelRunner, skip: int = 0) -> "KVTransfer":
        """Copies a computed prompt, less the first `skip` blocks, which the receiver has."""
        tokens, indices, data = lease.prompt_length - 1, [], []
        for table in lease.tables:
            geometry = table.geometry
            needed = geometry.attended(tokens, geometry.blocks(tokens))
            # Under a window, to have a late block says nothing of the earlier ones.
            first = min(skip, tokens // geometry.block_tokens) if geometry.window is None else 0
            indices.append(needed[first:])
            data.append(runner.export_blocks(table.pool.group, [table.slots[i] for i in indices[-1]]))
        return cls(runner.fingerprint, _name(lease.hashes, tokens, geometry.block_tokens), indices, data)

    def check(self, runner: ModelRunner, hashes: TokenHashes, block_tokens: int) -> None:
        """`hashes` is the receiving request's prompt."""
        if self.fingerprint != runner.fingerprint:
            raise KVTransferRefused("the blocks come from other weights, formats or kernels")
        if self.name != _name(hashes, len(hashes.tokens) - 1, block_tokens):
            raise KVTransferRefused("the blocks are of another prompt, adapter or salt")
        wanted = [(len(i), g.block_bytes) for i, g in zip(self.indices, runner.kv_groups, strict=False)]
        if len(wanted) != len(runner.kv_groups) or [each.shape for each in self.data] != wanted:
            raise KVTransferRefused("the blocks have the wrong size")

    def has(self, group: int, indices: Sequence[int]) -> bool:
        return set(indices) <= set(self.indices[group])

    def block(self, group: int, index: int) -> NDArray[np.uint8]:
        row = self.indices[group].index(index)
        return self.data[group][row : row + 1]

    def spend(self) -> None:
        """Lets the memory go, since the request that carries this may run for long."""
        self.data = []
        self.spent.set()


def _name(hashes: TokenHashes, tokens: int, block_tokens: int) -> bytes:
    return hash_key(hashes.key(tokens // block_tokens, tokens))
