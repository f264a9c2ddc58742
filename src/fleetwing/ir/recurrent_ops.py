"""The ops of recurrent layers, which carry a state of fixed size from each token to the next.

Each is defined one token at a time, and back ends compute it in that order. So the state after any token has
the same bits however the tokens were cut into steps. `Step` says which state a sequence reads and writes.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from fleetwing.ir.cache_spec import RecurrentSpec
from fleetwing.ir.ops import Activation, CacheSlots, Op, StepSizes, Tensor, Value, vectors

SIZE_MULTIPLE = 16  # of a convolution's channels, and of a head's sizes
MOST_KEY_SIZE = 256


@dataclass(frozen=True)
class RecurrentOp(Op):
    """The base of the ops that have a state. It is fp32, and all zeros before a sequence's first token."""

    input: Value

    @property
    def cache(self) -> CacheSlots:
        return CacheSlots(self.output.id, RecurrentSpec())

    @property
    def state_size(self) -> int:
        """How many numbers the state has."""
        raise NotImplementedError


@dataclass(frozen=True)
class ShortConv(RecurrentOp):
    """A causal convolution of each channel on its own, plus `bias`, and then the `activation`.

    It reads the columns of `input` from `start` on. `weight` is [taps, channel], and its last tap multiplies
    the token itself. The state is the inputs of the `taps - 1` tokens before.

    If `gated`, it reads three times its width, as b, c and x, and gives c * convolution(b * x).
    """

    weight: str
    taps: int
    start: int = 0
    bias: str | None = None
    activation: Activation = "none"
    gated: bool = False

    label = "conv"

    @property
    def tensors(self) -> list[Tensor]:
        return vectors(self.weight, self.bias)

    @property
    def state_size(self) -> int:
        return (self.taps - 1) * self.output.width


class StateHeads(NamedTuple):
    """How many value heads and key heads a recurrence has. A value head's state is [key_size, value_size].

    Value head h takes its key and its query from key head h // (values // keys) or, if `tiled`, h % keys.
    """

    values: int
    keys: int
    key_size: int
    value_size: int
    tiled: bool = False

    def key_head(self, head: int) -> int:
        return head % self.keys if self.tiled else head // (self.values // self.keys)


@dataclass(frozen=True)
class Recurrence(RecurrentOp):
    """The base of the ops whose heads each keep a matrix S, which decays and then takes in a key and a value.

    `gates` has a column g for each head, from `start` on. The token's step is softplus(g + `step_bias`), and
    S is multiplied by exp(-step * `rates`). Both tensors have an entry for each head.
    """

    gates: Value
    start: int
    heads: StateHeads
    rates: str
    step_bias: str

    @property
    def tensors(self) -> list[Tensor]:
        return vectors(self.rates, self.step_bias)

    @property
    def state_size(self) -> int:
        return self.output.width * self.heads.key_size

    @property
    def gate_width(self) -> int:
        """How many columns of `gates` it reads."""
        return self.heads.values


@dataclass(frozen=True)
class DeltaNet(Recurrence):
    """The gated delta rule. `input` is queries, keys and values side by side.

    A query q and a key k are each divided by sqrt(their sum of squares + 1e-6). After the decay,
    S += outer(k, sigmoid(b) * (v - k S)), and the output is q S / sqrt(key_size). The heads' b follow their g
    in `gates`.
    """

    label = "delta_net"

    @property
    def gate_width(self) -> int:
        return 2 * self.heads.values

    def multiply_adds(self, rows: int, step: StepSizes) -> int:
        return 4 * rows * self.state_size


@dataclass(frozen=True)
class Mamba2(Recurrence):
    """Mamba-2's selective state space. `input` is values, keys and queries side by side: its x, B and C.

    The step is held within `step_limits`. After the decay, S += outer(k, step * v), and the output is
    q S + `skip` * v.
    """

    skip: str
    step_limits: tuple[float, float] = (0, math.inf)

    @property
    def tensors(self) -> list[Tensor]:
        return vectors(self.rates, self.step_bias, self.skip)

    def multiply_adds(self, rows: int, step: StepSizes) -> int:
        return 3 * rows * self.state_size
