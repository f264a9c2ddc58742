"""Runs a Program's encoder, whose input can have any number of rows."""

from collections.abc import Callable
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import BLOCK_TOKENS, NO_ADAPTER
from fleetwing.backends.cpu._native import KVType
from fleetwing.backends.cpu.kv_pool import KVPool
from fleetwing.backends.cpu.low_rank import PackedLowRank
from fleetwing.backends.cpu.lowering import LoweredProgram
from fleetwing.backends.encoding import encoder_step, in_order
from fleetwing.ir.program import Input
from fleetwing.models.media import EncoderInput

# Buffers for this many rows are kept, and count as scratch. A larger input has its own while it runs.
_KEPT_ROWS = 2048
# Keys and values live for one layer only, so fewer bits would save nothing.
_KV_TYPE = KVType.fp16


class Encoder:
    """Its plans have threads of their own, and only `run` touches them, so steps can go on meanwhile."""

    def __init__(self, lower: Callable[..., LoweredProgram]) -> None:
        self._lower = lower
        self._adapters: dict[int, dict[int, PackedLowRank]] = {}
        self._kept = self._bind(_KEPT_ROWS)
        self.scratch_bytes = self._kept.scratch_bytes
        self.before_run: Callable[[LoweredProgram], None] | None = None  # for timing

    def bytes_for(self, tokens: int) -> int:
        """What a run that gives so many rows takes beyond the scratch, with its input and its output."""
        graph = self._kept.graph
        rows = tokens * graph.taps[0].fold
        if rows <= _KEPT_ROWS:
            return 0
        features = rows * sum(op.output.width for op in graph.body if isinstance(op, Input))
        outputs = 2 * tokens * sum(tap.width for tap in graph.taps)  # before and after they are put in order
        return self.scratch_bytes * rows // _KEPT_ROWS + 4 * (features + outputs)

    def run(self, input: EncoderInput, adapter: int) -> NDArray[np.float32]:
        lowered = self._kept if input.rows <= _KEPT_ROWS else self._bind(input.rows)
        if self.before_run:
            self.before_run(lowered)
        with ExitStack() as cleanup:
            if adapter != NO_ADAPTER:
                cleanup.callback(lowered.plan.remove_adapter, adapter)
                lowered.add_adapter(adapter, self._adapters[adapter])
            lowered.run(encoder_step(input, adapter), input.segments)
        return in_order(lowered.taps(input.rows), input)

    def add_adapter(self, slot: int, factors: dict[int, PackedLowRank]) -> None:
        self._adapters[slot] = factors

    def remove_adapter(self, slot: int) -> None:
        del self._adapters[slot]

    def _bind(self, rows: int) -> LoweredProgram:
        lowered = self._lower(max_rows=rows, kv_type=_KV_TYPE, own_threads=True)
        pool = KVPool(_KV_TYPE, lowered.plan.block_bytes(0), -(-rows // BLOCK_TOKENS))
        lowered.plan.bind_pool(0, pool.padded)
        lowered.scratch_bytes += pool.padded.nbytes
        return lowered
