"""A model's forward pass as data: a short list of coarse ops that every back end can run."""

from typing import Literal, NamedTuple

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu"]
NormKind = Literal["rms", "layer", "scale"]
MaskKind = Literal["causal", "source", "all", "segment"]


class Value(NamedTuple):
    """A matrix of activations: a row for each `fold` tokens of the step or, if `selected`, for each draw."""

    id: int
    width: int
    selected: bool = False
    fold: int = 1


class Embed(NamedTuple):
    output: Value
    table: str
    scale: float = 1.0


class Input(NamedTuple):
    """The columns of the step's `features` from `start` on."""

    output: Value
    start: int


class Overlay(NamedTuple):
    """`input`, with the step's `overlay` from column `start` on written over its rows, or added to them."""

    output: Value
    input: Value
    start: int
    adds: bool


class Join(NamedTuple):
    """Two values side by side."""

    output: Value
    left: Value
    right: Value


class Fold(NamedTuple):
    """Lays each run of consecutive rows side by side. Rows left over at the end are dropped."""

    output: Value
    input: Value


class Norm(NamedTuple):
    """Normalizes each row, multiplies it by `weight`, then adds `bias` and `residual`.

    "rms" divides by the root mean square, "layer" subtracts the mean first, and "scale" does neither.
    """

    output: Value
    input: Value
    weight: str
    epsilon: float
    kind: NormKind = "rms"
    bias: str | None = None
    residual: Value | None = None


class Linear(NamedTuple):
    """The `activation` of `input` times the stacked `weights` plus `biases` and each row's adapter.

    `residual` is added last. If `gated`, the weights are gate and up, and give activation(gate) * up.
    """

    output: Value
    input: Value
    weights: tuple[str, ...]
    biases: tuple[str, ...] = ()
    residual: Value | None = None
    gated: bool = False
    layers: tuple[str, ...] = ()  # what adapters call each of the weights
    activation: Activation = "none"


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class HeadNorms(NamedTuple):
    """RMS weights for each query head and each key head, applied before the rotation."""

    query: str
    key: str
    epsilon: float


class Attention(NamedTuple):
    """Rotates the queries and keys in `input` (laid out q, k, v), stores keys and values, then attends.

    Channels c and c + size / 2 turn by `frequencies[c]` times the position on axis `axes[c]`. With no
    frequencies nothing turns. With no query heads the op only stores. A token sees, by `mask`:

    - "causal": itself and the earlier tokens after its sequence's source, within the window. The sinks
      are the first of those.
    - "source": all of its sequence's source, in the cache of the attention before, whose `window` and
      `sink_tokens` it repeats to name that cache. `input` is queries alone.
    - "all", "segment": in an encoder, which keeps no cache, every row or those of its own segment.

    `bias` is [query head, 2 * radius + 1]. A score gains the entry at radius + key's position - query's
    position, or the nearer end. For sinks, a query's position goes no further than the first window's end.

    `key_bias` changes no result. It names a bias that the keys in `input` already hold, which a back end
    keeps out of a quantized cache.
    """

    output: Value
    input: Value
    heads: Heads
    frequencies: tuple[float, ...]
    window: int | None
    sink_tokens: int
    scale: float  # multiplies the scores
    mask: MaskKind = "causal"
    axes: tuple[int, ...] = ()  # empty: all follow the first
    norms: HeadNorms | None = None
    bias: str | None = None
    key_bias: str | None = None

    @property
    def pool(self) -> tuple[int | None, int]:
        """Layers share a pool of the cache if they give back the same blocks."""
        return self.window, self.sink_tokens


class SelectRows(NamedTuple):
    """Keeps the rows that the step's draws name."""

    output: Value
    input: Value


Op = Embed | Input | Overlay | Join | Fold | Norm | Linear | Attention | SelectRows


def inputs_of(op: Op) -> list[Value]:
    if isinstance(op, Embed | Input):
        return []
    if isinstance(op, Join):
        return [op.left, op.right]
    if isinstance(op, Linear | Norm) and op.residual is not None:
        return [op.input, op.residual]
    return [op.input]
