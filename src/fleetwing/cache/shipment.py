"""A prompt's blocks on their way from one cache to another, where they count as a hit."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import Backend
from fleetwing.cache.keys import History, hash_key
from fleetwing.cache.lease import Lease
from fleetwing.errors import FleetwingError


class ShipmentRefused(FleetwingError):
    """The blocks are not those that the receiver would have computed."""


@dataclass(eq=False)
class Shipment:
    """It covers all of a prompt but the last token, which every request computes for its logits."""

    fingerprint: str  # of the back end that exported it
    name: bytes  # of the tokens, with their adapter, salt and media
    indices: list[list[int]]  # for each group, which of the prompt's blocks are here
    data: list[NDArray[np.uint8]]  # for each group, a row for each of those
    spent: threading.Event = field(default_factory=threading.Event)

    @classmethod
    def of(cls, lease: Lease, backend: Backend, skip: int = 0) -> "Shipment":
        """Copies a computed prompt, less the first `skip` blocks, which the receiver has."""
        tokens, indices, data = lease.prompt_length - 1, [], []
        for table in lease.tables:
            geometry = table.geometry
            needed = geometry.attended(tokens, geometry.blocks(tokens))
            # Under a window, to have a late block says nothing of the earlier ones.
            first = min(skip, tokens // geometry.block_tokens) if geometry.window is None else 0
            indices.append(needed[first:])
            data.append(backend.export_blocks(table.pool.group, [table.slots[i] for i in indices[-1]]))
        return cls(backend.fingerprint, _name(lease.history, tokens, geometry.block_tokens), indices, data)

    def check(self, backend: Backend, history: History, block_tokens: int) -> None:
        """`history` is the receiving request's prompt."""
        if self.fingerprint != backend.fingerprint:
            raise ShipmentRefused("the blocks come from other weights, formats or kernels")
        if self.name != _name(history, len(history.tokens) - 1, block_tokens):
            raise ShipmentRefused("the blocks are of another prompt, adapter or salt")
        wanted = [(len(i), g.block_bytes) for i, g in zip(self.indices, backend.kv_groups, strict=False)]
        if len(wanted) != len(backend.kv_groups) or [each.shape for each in self.data] != wanted:
            raise ShipmentRefused("the blocks have the wrong size")

    def has(self, group: int, indices: Sequence[int]) -> bool:
        return set(indices) <= set(self.indices[group])

    def block(self, group: int, index: int) -> NDArray[np.uint8]:
        row = self.indices[group].index(index)
        return self.data[group][row : row + 1]

    def spend(self) -> None:
        """Lets the memory go, since the request that carries this may run for long."""
        self.data = []
        self.spent.set()


def _name(history: History, tokens: int, block_tokens: int) -> bytes:
    return hash_key(history.key(tokens // block_tokens, tokens))
