"""A draft's cache has one block table, which serves all its layers, whatever their windows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import Backend, KVGroup
from fleetwing.ir.program import Attention, Op, Program


def within_window(program: Program, group: KVGroup) -> Program:
    """The draft gets as many blocks as `group`, so no layer may look further back. Narrower windows stay."""

    def narrowed(op: Op) -> Op:
        if not isinstance(op, Attention) or group.window is None:
            return op
        if op.window is not None and op.window <= group.window - group.sink_tokens:
            return op
        return op._replace(window=group.window, sink_tokens=group.sink_tokens)

    return replace(program, body=tuple(map(narrowed, program.body)))


class MergedGroups:
    """Shows a cache the blocks with one number, from each group of a back end, as one block."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._groups = range(len(backend.kv_groups))

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        for each in self._groups:
            self._backend.copy_block(each, source, target, tokens)

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return np.concatenate([self._backend.export_blocks(each, blocks) for each in self._groups], axis=1)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        ends = np.cumsum([each.block_bytes for each in self._backend.kv_groups])
        for each, part in enumerate(np.split(data, ends[:-1], axis=1)):
            self._backend.import_blocks(each, blocks, np.ascontiguousarray(part))
