"""The parts that families are composed of.

A layer is a mixer, such as attention, and a feed-forward block, each behind a norm and each added to the
residual stream. A family writes those lines in its own file, and `decoder` repeats them between an embedding
and a head. A part holds the settings that all layers share. Calling it, with a module's path in the
checkpoint and an input, traces its ops. Its last op adds the `residual`, which saves a pass over the stream.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from fleetwing.ir.ops import NormKind, Value
from fleetwing.ir.tracer import Tracer
from fleetwing.sources.config import ModelConfig

Block = Callable[[str, Value, Value], Value]  # a part, called with a path, its input and the residual stream


@dataclass(frozen=True)
class Normalization:
    """An RMS norm or a layer norm, whose weights are those stored, plus `offset`, times `scale`."""

    tracer: Tracer
    epsilon: float
    kind: NormKind = "rms"
    offset: float = 0
    scale: float = 1

    @classmethod
    def from_config(cls, config: ModelConfig, tracer: Tracer, *, offset: float = 0) -> Self:
        return cls(tracer, config.number("rms_norm_eps", 1e-6), offset=offset)

    def __call__(self, path: str, x: Value, residual: Value | None = None) -> Value:
        module = self.module(path, x.width)
        return self.tracer.norm(x, module, self.epsilon, kind=self.kind, residual=residual)

    def module(self, path: str, width: int) -> str:
        """The path under which its weights are found with the offset and the scale applied."""
        if (self.offset, self.scale) == (0, 1):
            return path
        offset, scale, stored = self.offset, self.scale, self.tracer.tensor(f"{path}.weight", width)
        self.tracer.derive(f"{path}.adjusted.weight", (width,), [stored], lambda w: (w + offset) * scale)
        return f"{path}.adjusted"
