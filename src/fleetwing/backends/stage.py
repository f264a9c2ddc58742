"""What both the CPU and the GPU give for a part of a model. A back end is one such stage, of all of it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import NO_ADAPTER, KVGroup, SampleResult, Step
from fleetwing.models.media import EncoderInput
from fleetwing.sources.adapters import Adapter


class Stage(Protocol):
    """Some layers and perhaps the encoder, with their KV pools and adapters. Most verbs are `Backend`'s."""

    kv_groups: Sequence[KVGroup]
    scratch_bytes: int

    def allocate_kv(self, blocks: Sequence[int]) -> None: ...

    def run(self, sources: Step | None, answers: Step | None) -> list[SampleResult]:
        """Takes a step as `split_sources` gives it, and waits for it."""

    def encode(self, input: EncoderInput, adapter: int = NO_ADAPTER) -> NDArray[np.float32]: ...

    def encoding_bytes(self, tokens: int) -> int: ...

    def taps(self, rows: int) -> NDArray[np.float32]: ...

    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None: ...

    def move_slots(self, group: int, table: Sequence[int], moves: Sequence[tuple[int, int]]) -> None: ...

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]: ...

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None: ...

    def add_adapter(self, slot: int, adapter: Adapter) -> None:
        """The caller chooses the slot, so that all stages of a model agree on it."""

    def remove_adapter(self, slot: int) -> None: ...

    def close(self) -> None: ...
