import enum
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import SampleRequest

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
    uint4 = 5
    uint4_32 = 6
    e4m3 = 7

class KVType(enum.Enum):
    fp16 = 0
    int8 = 1
    int4 = 2

class Activation(enum.Enum):
    none = 0
    silu = 1
    gelu = 2
    gelu_tanh = 3
    quick_gelu = 4
    relu = 5

class NormKind(enum.Enum):
    rms = 0
    layer = 1
    scale = 2

class Reach(enum.Enum):
    causal = 0
    source = 1
    all = 2
    segment = 3

def instruction_sets() -> list[str]: ...
def group_bytes(format: Format, /) -> int: ...
def tile_bytes(type: KVType, /) -> int: ...

class Buffer:
    def __init__(self, rows: _Floats, selected: bool, fold: int) -> None: ...

class Matrix:
    def __init__(
        self,
        panels: _Bytes,
        format: Format,
        input_scales: _Floats | None,
        input_order: NDArray[np.int32] | None = None,
    ) -> None: ...

class Machine:
    def __init__(self, instruction_set: str, threads: int) -> None: ...
    def spin(self, format: Format, rounds: int, /) -> float: ...
    def stream(self, data: _Bytes, /) -> None: ...
    def pack(
        self, format: Format, weights: _Floats, input_scales: _Floats | None, panels: _Bytes
    ) -> None: ...
    def draw(self, logits: _Floats, draw: SampleRequest, /) -> _Drawn: ...

class Plan:
    def __init__(self, machine: Machine, max_rows: int) -> None: ...
    def add_pool(self, type: KVType, window: int, sinks: int, /) -> int: ...
    def add_embed(self, output: Buffer, table: Matrix, width: int, scale: float, /) -> None: ...
    def add_overlay(self, output: Buffer, input: Buffer, start: int, width: int, adds: bool, /) -> None: ...
    def add_fold(self, output: Buffer, input: Buffer, width: int, /) -> None: ...
    def add_norm(
        self,
        output: Buffer,
        input: Buffer,
        weight: _Floats,
        bias: _Floats | None,
        residual: Buffer | None,
        width: int,
        epsilon: float,
        kind: NormKind,
    ) -> None: ...
    def add_linear(
        self,
        output: Buffer,
        input: Buffer,
        matrix: Matrix,
        bias: _Floats | None,
        residual: Buffer | None,
        gated: bool,
        activation: Activation,
    ) -> None: ...
    def add_attention(
        self,
        output: Buffer,
        input: Buffer,
        heads: tuple[int, int, int],
        turns: Sequence[tuple[float, int]],
        pool: int,
        scale: float,
        reach: Reach,
        norms: tuple[_Floats, _Floats, float] | None,
        bias: _Floats | None,
        waves: Sequence[Sequence[tuple[int, int, float, int, int]]] = (),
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
        draws: list[SampleRequest],
        adapters: list[int],
        trees: list[list[int]],
        overlay: tuple[NDArray[np.int32], _Floats] | None,
        shifts: NDArray[np.int32] | None,
        source_lengths: list[int],
        segments: Sequence[int],
    ) -> list[_Drawn]: ...
    def start_timing(self) -> None: ...
    def stop_timing(self) -> list[float]: ...
