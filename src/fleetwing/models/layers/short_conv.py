"""LFM2's mixer: a short convolution between two gates."""

from dataclasses import dataclass

from fleetwing.ir.ops import Value
from fleetwing.ir.tracer import Tracer
from fleetwing.models.layers.recurrent import convolution


@dataclass(frozen=True)
class GatedConvolution:
    """The projections in_proj and out_proj around one ShortConv op."""

    tracer: Tracer
    taps: int
    bias: bool = False  # of the convolution and of both projections

    def __call__(self, path: str, x: Value, residual: Value | None = None) -> Value:
        tracer, bias = self.tracer, self.bias
        h = tracer.linear(x, {f"{path}.in_proj": 3 * x.width}, bias=bias)
        h = convolution(tracer, f"{path}.conv", h, x.width, self.taps, bias=bias, gated=True)
        return tracer.linear(h, {f"{path}.out_proj": x.width}, bias=bias, residual=residual)
