"""The feed-forward block of a mixture of experts: a router, and many small MLPs.

Checkpoints either have a module for each expert, or fuse each projection of all the experts in one tensor.
Those are cut apart here, so that the op always names plain matrices.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from fleetwing.ir import ops
from fleetwing.ir.ops import Activation, Value
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.mlp import GATED
from fleetwing.sources.config import ModelConfig
from fleetwing.sources.quantized.experts import MOST_EXPERTS


class Fused(NamedTuple):
    """A block's tensors that are [expert, output, input]. The first has any gate's rows, then the up's."""

    gate_up: str = "experts.gate_up_proj"
    down: str = "experts.down_proj"
    is_transposed: bool = False  # They are [expert, input, output].
    is_interleaved: bool = False  # The rows of the gate and of the up take turns.


def read_counts(
    config: ModelConfig, count_key: str, chosen_key: str = "num_experts_per_tok"
) -> tuple[int, int]:
    """How many experts a layer has, and how many of them a token takes."""
    count, chosen = config.count(count_key), config.count(chosen_key)
    if not 2 <= count <= MOST_EXPERTS:
        config.refuse(count_key, f"a layer must have at least 2 and at most {MOST_EXPERTS} experts")
    if chosen > count:
        config.refuse(chosen_key, f"it cannot exceed {count_key} ({count})")
    return count, chosen


@dataclass(frozen=True)
class MoE:
    """A router's Linear and one Experts op. A shared expert is an MLP, whose output is the `residual`."""

    tracer: Tracer
    count: int
    chosen: int
    inner: int
    activation: Activation
    renormalizes: bool = True
    limit: float = 0
    bias: bool = False  # of the router and of every projection
    router: str = "gate"
    modules: tuple[str, ...] = GATED  # of each expert, under `experts.N`: any gate, up and down
    fused: Fused = field(default_factory=Fused)
    sigmoid: bool = False
    choice_bias: str | None = None  # the tensor's name within the block
    scale: float = 1  # multiplies the sum of the experts

    def __call__(self, path: str, x: Value, residual: Value | None = None) -> Value:
        return self.experts(path, x, self.scores(path, x), residual)

    def scores(self, path: str, x: Value) -> Value:
        """The router alone."""
        return self.tracer.linear(x, {f"{path}.{self.router}": self.count}, bias=self.bias)

    def experts(
        self, path: str, x: Value, scores: Value, residual: Value | None = None, gains: str | None = None
    ) -> Value:
        """The op alone, for a family with a router of its own. Its `gains` replace the `scale`."""
        ups, downs = self._tensors(path, "weight", (self.inner, x.width), (x.width, self.inner))
        output = self.tracer.value(x.width)
        op = ops.Experts(output, x, scores, self.chosen, self.inner, ups, downs, self.activation)
        if self.bias:
            up_biases, down_biases = self._tensors(path, "bias", (self.inner,), (x.width,))
            op = replace(op, up_biases=up_biases, down_biases=down_biases)
        if self.choice_bias:
            op = replace(op, choice_bias=self.tracer.tensor(f"{path}.{self.choice_bias}", self.count))
        op = replace(op, gated=self._is_gated, sigmoid=self.sigmoid, renormalizes=self.renormalizes)
        return self.tracer.add(
            replace(op, gains=gains or self._gains(path), limit=self.limit, residual=residual)
        )

    @property
    def _is_gated(self) -> bool:
        return len(self.modules) == 3

    def _gains(self, path: str) -> str | None:
        if self.scale == 1:
            return None
        gains, router = np.full(self.count, self.scale, np.float32), f"{path}.{self.router}.weight"
        self.tracer.checkpoint.derive(f"{path}.gains", gains.shape, [router], gains.__getitem__)
        return self.tracer.tensor(f"{path}.gains", self.count)

    def _tensors(
        self, path: str, kind: str, up_shape: tuple[int, ...], down_shape: tuple[int, ...]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The weights or the biases: each expert's gate and up, and each expert's down."""
        tracer = self.tracer
        names = [
            [f"{path}.experts.{n}.{module}.{kind}" for module in self.modules] for n in range(self.count)
        ]
        gate_up, down = (f"{path}.{name}{'_bias' * (kind == 'bias')}" for name in self.fused[:2])
        if gate_up in tracer.checkpoint.tensors or f"{gate_up}.0.weight" in tracer.checkpoint.tensors:
            inner, rows = self.inner, range((1 + self._is_gated) * self.inner)
            halves = (rows[::2], rows[1::2]) if self.fused.is_interleaved else (rows[:inner], rows[inner:])
            pairs, downs = self._slabs(gate_up, (len(rows), *up_shape[1:])), self._slabs(down, down_shape)
            for own, pair, own_down in zip(names, pairs, downs, strict=True):
                parts = *((pair, half) for half in halves if half), (own_down, range(down_shape[0]))
                for name, (slab, part) in zip(own, parts, strict=True):
                    tracer.checkpoint.add_rows(name, slab, part)
        return (
            tuple(tracer.tensor(name, *up_shape) for own in names for name in own[:-1]),
            tuple(tracer.tensor(own[-1], *down_shape) for own in names),
        )

    def _slabs(self, fused: str, shape: tuple[int, ...]) -> list[str]:
        """Each expert's part of a fused tensor. The source has already cut one that is quantized."""
        tracer, transposed = self.tracer, self.fused.is_transposed
        names = [f"{fused}.{index}.weight" for index in range(self.count)]
        if names[0] not in tracer.checkpoint.tensors:
            tracer.tensor(fused, self.count, *(shape[::-1] if transposed else shape))
            for index, name in enumerate(names):
                tracer.checkpoint.add_slab(name, fused, index, transposed=transposed)
        return [tracer.tensor(name, *shape) for name in names]
