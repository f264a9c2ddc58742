import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.base import Draw

_Floats = NDArray[np.float32]
_Bytes = NDArray[np.uint8]
_Drawn = tuple[int, float, list[tuple[int, float]], list[tuple[int, float, float]]]

BUILD: str
PANEL: int
GROUP: int
TILE: int
RANK_STEP: int
MAX_HEAD_SIZE: int

class Format(enum.Enum):
    f32 = 0
    f16 = 1
    bf16 = 2
    int8 = 3
    int4 = 4

class KVType(enum.Enum):
    fp16 = 0
    int8 = 1
    int4 = 2

def instruction_sets() -> list[str]: ...
def group_bytes(format: Format, /) -> int: ...
def tile_bytes(type: KVType, /) -> int: ...

class Buffer:
    def __init__(self, rows: _Floats, selected: bool) -> None: ...

class Matrix:
    def __init__(self, panels: _Bytes, format: Format, input_scales: _Floats | None) -> None: ...

class Machine:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def spin(self, format: Format, rounds: int, /) -> float: ...
    def stream(self, data: _Bytes, /) -> None: ...
    def pack(
        self, format: Format, weights: _Floats, input_scales: _Floats | None, panels: _Bytes
    ) -> None: ...
    def draw(self, logits: _Floats, draw: Draw, /) -> _Drawn: ...

class Plan:
    def __init__(self, machine: Machine, max_rows: int) -> None: ...
    def add_pool(self, type: KVType, window: int, sinks: int, /) -> int: ...
    def add_embed(self, output: Buffer, table: Matrix, width: int, /) -> None: ...
    def add_norm(
        self, output: Buffer, input: Buffer, weight: _Floats, width: int, epsilon: float, /
    ) -> None: ...
    def add_linear(
        self,
        output: Buffer,
        input: Buffer,
        matrix: Matrix,
        bias: _Floats | None,
        residual: Buffer | None,
        gated: bool,
    ) -> None: ...
    def add_attention(
        self,
        output: Buffer,
        input: Buffer,
        heads: tuple[int, int, int],
        frequencies: Sequence[float],
        pool: int,
        /,
    ) -> None: ...
    def add_join(
        self, output: Buffer, left: Buffer, left_width: int, right: Buffer, right_width: int, /
    ) -> None: ...
    def add_select(self, output: Buffer, input: Buffer, /) -> None: ...
    def set_head(self, logits: Buffer, input: Buffer, matrix: Matrix, vocab_size: int, /) -> None: ...
    def set_reduced_head(
        self, logits: Buffer, input: Buffer, matrix: Matrix, ids: NDArray[np.int32], /
    ) -> None: ...
    def add_low_rank(
        self,
        slot: int,
        linear: int,
        down: NDArray[np.uint16],
        scales: _Floats,
        up: NDArray[np.uint16],
        panels: NDArray[np.int32],
        /,
    ) -> None: ...
    def remove_adapter(self, slot: int, /) -> None: ...
    def block_bytes(self, pool: int, /) -> int: ...
    def scratch_bytes(self) -> int: ...
    def bind_pool(self, pool: int, blocks: _Bytes) -> None: ...
    def move_slots(self, pool: int, table: Sequence[int], moves: Sequence[tuple[int, int]], /) -> None: ...
    def run(
        self,
        token_ids: list[int],
        query_offsets: list[int],
        context_lengths: list[int],
        block_tables: list[list[list[int]]],
        draws: list[Draw],
        adapters: list[int],
        trees: list[list[int]],
        /,
    ) -> list[_Drawn]: ...
    def start_timing(self) -> None: ...
    def stop_timing(self) -> list[float]: ...
