"""Keeps a large key bias out of a KV cache of 8 bits or fewer.

Qwen2's key biases can be a hundred times the rest of a key, which would then be lost between two levels.
But once rotated, the bias is a known function of the position: in each channel, a cosine wave. So a back end
subtracts the waves from a key before it rounds it, and adds the query's product with them to the score.

The two cancel whatever the waves are, so they need only be near the rotated bias, and kernels use a short
polynomial for the cosine. With three axes a slot does not tell its position, so the cache also keeps each
token's shifts.
"""

import cmath
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.ir.ops import Attention

# A trained key's channels are about this large anyway, so a smaller wave is not worth its time.
_LEAST_AMPLITUDE = 1.0


class Wave(NamedTuple):
    """`amplitude` times the cosine of `phase` + `rate` * position. Angles wrap around as integers do."""

    channel: int
    axis: int
    amplitude: float
    phase: int  # a turn is 2**32
    rate: int  # a turn is 2**64


def key_waves(op: Attention, bias: NDArray[np.float32]) -> list[list[Wave]]:
    """The waves of each KV head, or no lists at all if none has any. `bias` is the tensor `op.key_bias`."""
    half, waves = op.heads.size // 2, []
    for firsts, seconds in bias.reshape(op.heads.kv, 2, half).tolist():
        own = []
        for channel, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
            if first * first + second * second <= _LEAST_AMPLITUDE**2:
                continue
            amplitude, angle = cmath.polar(complex(first, second))
            axis = op.axes[channel] if op.axes else 0
            rate = _in_units(op.frequencies[channel], 64) if op.frequencies else 0
            own.append(Wave(channel, axis, amplitude, _in_units(angle, 32), rate))
            own.append(Wave(channel + half, axis, amplitude, _in_units(angle - math.pi / 2, 32), rate))
        waves.append(own)
    return waves if any(waves) else []


def _in_units(angle: float, bits: int) -> int:
    return round(angle / math.tau * (1 << bits)) % (1 << bits)
