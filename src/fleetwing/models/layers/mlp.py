"""The feed-forward block of a dense model."""

from dataclasses import dataclass
from typing import Self

from fleetwing.ir.ops import Activation, Value
from fleetwing.ir.tracer import Tracer
from fleetwing.sources.config import ModelConfig

# By the names in config.json.
ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "relu2": "relu2",
}
GATED = ("gate_proj", "up_proj", "down_proj")


def read_activation(config: ModelConfig, default: str, key: str = "hidden_act") -> Activation:
    return ACTIVATIONS[config.choice(key, ACTIVATIONS, default)]


@dataclass(frozen=True)
class MLP:
    """A projection up to `inner` channels, an activation, and a projection down."""

    tracer: Tracer
    inner: int
    activation: Activation
    modules: tuple[str, ...] = GATED  # gate, up and down; or, with no gate, up and down
    bias: bool = False
    width: int | None = None  # of its output, if not that of its input
    is_fused: bool = False  # The first of its two `modules` has the gate's rows, and then the up's.

    @classmethod
    def from_config(
        cls, config: ModelConfig, tracer: Tracer, activation: Activation | None = None, *, bias: bool = False
    ) -> Self:
        """Llama's gated MLP."""
        inner = config.count("intermediate_size")
        return cls(tracer, inner, activation or read_activation(config, "silu"), bias=bias)

    def __call__(self, path: str, x: Value, residual: Value | None = None) -> Value:
        h, down = self.inner_values(path, x), f"{path}.{self.modules[-1]}"
        return self.tracer.linear(h, {down: self.width or x.width}, bias=self.bias, residual=residual)

    def inner_values(self, path: str, x: Value) -> Value:
        """What the projection down multiplies."""
        ups = [f"{path}.{module}" for module in self.modules[:-1]]
        if self.is_fused:
            ups = self.tracer.split(ups[0], x.width, {"gate": self.inner, "up": self.inner}, bias=self.bias)
        widths, gated = dict.fromkeys(ups, self.inner), len(ups) == 2
        return self.tracer.linear(x, widths, bias=self.bias, activation=self.activation, gated=gated)
