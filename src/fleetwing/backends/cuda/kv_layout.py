"""Where each attention op's keys and values lie in a block."""

from collections.abc import Sequence
from typing import NamedTuple

from fleetwing.backends.base import BLOCK_TOKENS, KVGroup
from fleetwing.backends.cuda.kernels.store import SCALED_CHANNELS, SHIFT_WORDS
from fleetwing.backends.cuda.sizes import power_of_two, round_up
from fleetwing.backends.sources import borrowed_slots
from fleetwing.errors import ModelError
from fleetwing.ir.program import Attention, Graph, Heads, Value

KV_BITS = {"fp16": 16, "int8": 8, "int4": 4}
_MAX_HEAD_SIZE = 256
_RUN: int = SCALED_CHANNELS.value


class Layer(NamedTuple):
    """Two planes, each [slot, key heads and then value heads, cell]: the levels, and then their fp16 scales.

    In fp16 the levels are the values, and there are no scales. Otherwise a level is stored with 128 or 8
    added, at 4 bits with an even channel in the low half of a byte, and keys are Hadamard-transformed.
    Where a key bias turns on three axes, a third plane has each slot's shifts; see backends/key_bias.py.
    """

    group: int
    start: int  # in bytes
    heads: Heads
    bits: int
    keeps_shifts: bool

    @property
    def stored(self) -> int:
        """Channels of a head in the cache: whole loads of 16 bytes, or whole runs that share a scale."""
        return round_up(self.heads.size, 8 if self.bits == 16 else _RUN)

    @property
    def padded(self) -> int:
        """Channels of a head in a kernel."""
        return max(power_of_two(self.stored), 16)

    @property
    def planes(self) -> list[tuple[int, int]]:
        """Where each starts, and the bytes of one of its slots."""
        channels = 2 * self.heads.kv * self.stored
        levels = channels * self.bits // 8
        scales = [2 * channels // _RUN] if self.bits < 16 else []
        sizes = [levels, *scales, *([4 * SHIFT_WORDS.value] if self.keeps_shifts else [])]
        return [(self.start + BLOCK_TOKENS * sum(sizes[:index]), size) for index, size in enumerate(sizes)]

    @property
    def end(self) -> int:
        start, size = self.planes[-1]
        return start + BLOCK_TOKENS * size


class KVLayout(NamedTuple):
    groups: Sequence[KVGroup]
    layers: dict[Value, Layer]  # by the op's output


def cache_layout(graph: Graph, source: Graph | None, bits: int) -> KVLayout:
    groups, layers = [], {}
    for group, ops in enumerate(graph.attention_groups):
        end = 0
        for op in ops:
            layers[op.output] = _layer(op, group, end, bits)
            end = layers[op.output].end
        groups.append(KVGroup(op.window, op.sink_tokens, len(ops), end))
    layers |= {op: layers[owner] for op, owner in borrowed_slots(graph, source).items()}
    return KVLayout(groups, layers)


def encoder_layout(encoder: Graph) -> KVLayout:
    """Keys and values live for one layer only, so all layers share a place, which is in fp16."""
    layers = {op.output: _layer(op, 0, 0, 16) for op in encoder.body if isinstance(op, Attention)}
    return KVLayout([KVGroup(None, 0, 1, max((layer.end for layer in layers.values()), default=16))], layers)


def _layer(op: Attention, group: int, start: int, bits: int) -> Layer:
    if op.heads.size > _MAX_HEAD_SIZE:
        raise ModelError(f"head_dim is {op.heads.size}; the GPU kernels take at most {_MAX_HEAD_SIZE}")
    return Layer(group, start, op.heads, bits, keeps_shifts=bits < 16 and bool(op.key_bias and op.axes))
