"""The ops that models are made of.

Ops are coarse: a whole attention, or a product with its bias, activation and residual. Each describes itself:
the values that it reads, the tensors that it owns, what it keeps in the cache, and the work that it does.
Weight layouts, calibration, adapters, memory plans, profiles and the cutting of a model read only that. So a
new op needs its class here, and an entry in the `LOWERINGS` table of each back end that can run it.
Those with a recurrent state are in `recurrent_ops.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from operator import mul
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

from fleetwing.ir.cache_spec import CacheSpec

Activation = Literal["none", "silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2"]
NormKind = Literal["rms", "layer", "scale"]
MaskKind = Literal["causal", "cross", "all", "segment"]
TensorRole = Literal["matrix", "table", "vector", "bias"]


class Value(NamedTuple):
    """A matrix of activations: a row for each `fold` tokens of a step or, if `selected`, for each sample."""

    id: int
    width: int
    selected: bool = False
    fold: int = 1


class Tensor(NamedTuple):
    """Weights that an op owns: the checkpoint's tensors `names`, stacked along their first axis.

    A "matrix" multiplies a value, and a "table" is read a row at a time; either may be quantized. A "vector"
    stays in fp32. So does a "bias", whose entries go with the rows of the matrix listed just before it.

    With several `experts`, `names` are so many runs of equal shapes, and each run is a stack of its own.
    """

    role: TensorRole
    names: tuple[str, ...]
    gated: bool = False  # its two halves are gate and up, which a back end may interleave
    operand: Value | None = None  # what a matrix multiplies
    modules: tuple[str, ...] = ()  # what adapters call each of `names`, if they can change it
    experts: int = 1


def by_expert(names: tuple[str, ...], experts: int) -> list[tuple[str, ...]]:
    """A Tensor's names, cut into each expert's."""
    size = len(names) // experts
    return [names[start : start + size] for start in range(0, len(names), size)]


class CacheSlots(NamedTuple):
    """One layer's part of the cache. Ops that have the same slots see what the others store there."""

    number: int
    spec: CacheSpec


class StepSizes(Protocol):
    """The sizes of a step's sequences, which decide its work. A `Step` has them."""

    query_offsets: list[int]
    context_lengths: list[int]
    source_lengths: list[int]


@dataclass(frozen=True)
class Op:
    """One operation of a Graph. It writes `output`, and reads each other field that holds a Value."""

    # Whether a row of the output may depend on other rows, or on where it lies in the step.
    mixes_rows: ClassVar[bool] = True

    output: Value

    @property
    def inputs(self) -> list[Value]:
        return list(self._inputs_by_field().values())

    @property
    def tensors(self) -> list[Tensor]:
        """Its weights, in the order in which they are laid out."""
        return []

    @property
    def cache(self) -> CacheSlots | None:
        """Where it keeps state from one step to the next."""
        return None

    @property
    def label(self) -> str:
        """Its row in a profile."""
        return type(self).__name__.lower()

    def multiply_adds(self, rows: int, step: StepSizes) -> int:
        """The least number of multiply-adds that `rows` rows of output take, or 0 if that is negligible."""
        return 0

    def share_read(self, rows: int) -> float:
        """The share of its matrices that so many rows are expected to read."""
        return 1

    def rewired(self, output: Value, new_input: Callable[[Value], Value]) -> Self:
        """The same op on other values."""
        inputs: dict[str, Any] = {name: new_input(value) for name, value in self._inputs_by_field().items()}
        return replace(self, output=output, **inputs)

    def _inputs_by_field(self) -> dict[str, Value]:
        return {name: v for name, v in vars(self).items() if isinstance(v, Value) and name != "output"}


def vectors(*names: str | None) -> list[Tensor]:
    return [Tensor("vector", (name,)) for name in names if name]


@dataclass(frozen=True)
class Gather(Op):
    """The base of the ops that only move numbers. They share one row of a profile."""

    label = "gather"


@dataclass(frozen=True)
class Embed(Gather):
    """The row of `table` for each token, times `scale`."""

    table: str
    scale: float = 1.0

    @property
    def tensors(self) -> list[Tensor]:
        return [Tensor("table", (self.table,))]


@dataclass(frozen=True)
class AddEmbedding(Gather):
    """`input`, plus the row of `table` for each token's position or type. The table stays in fp32."""

    input: Value
    table: str
    by: Literal["position", "token_type"]

    @property
    def tensors(self) -> list[Tensor]:
        return vectors(self.table)


@dataclass(frozen=True)
class Input(Gather):
    """The columns of the step's `features` from `start` on."""

    start: int


@dataclass(frozen=True)
class Overlay(Gather):
    """`input`, with the step's `overlay` from column `start` on written over its rows, or added to them."""

    input: Value
    start: int = 0
    adds: bool = False


@dataclass(frozen=True)
class Join(Gather):
    """Two values side by side."""

    mixes_rows = False

    left: Value
    right: Value


@dataclass(frozen=True)
class Slice(Gather):
    """The columns of `input` from `start` on."""

    mixes_rows = False

    input: Value
    start: int


@dataclass(frozen=True)
class Fold(Gather):
    """Each run of consecutive rows, side by side. Rows left over at the end are dropped."""

    input: Value


@dataclass(frozen=True)
class SelectRows(Gather):
    """The rows that the step samples from."""

    input: Value


@dataclass(frozen=True)
class Norm(Op):
    """Each row normalized and multiplied by `weight`, plus `bias` and `residual`.

    "rms" divides by the root mean square, "layer" subtracts the mean first, and "scale" does neither.
    """

    mixes_rows = False

    input: Value
    weight: str
    epsilon: float
    kind: NormKind = "rms"
    bias: str | None = None
    residual: Value | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return vectors(self.weight, self.bias)


@dataclass(frozen=True)
class Gate(Op):
    """`input` times the `activation` of `gate`, column by column. A gate of one column serves them all."""

    mixes_rows = False

    input: Value
    gate: Value
    activation: Activation | Literal["sigmoid"] = "none"


@dataclass(frozen=True)
class GatedNorm(Op):
    """An RMS norm of each `group` columns of `input`, times `weight`, and times the SiLU of a gate.

    The gate is the columns of `gate` from `start` on. If it `gates_first`, the product is what is normalized.
    """

    mixes_rows = False
    label = "norm"

    input: Value
    gate: Value
    start: int
    weight: str  # for every column
    group: int
    epsilon: float
    gates_first: bool = False

    @property
    def tensors(self) -> list[Tensor]:
        return vectors(self.weight)


@dataclass(frozen=True)
class Clamp(Op):
    """`input`, held between two bounds."""

    mixes_rows = False

    input: Value
    low: float
    high: float


@dataclass(frozen=True)
class Linear(Op):
    """The `activation` of `input` times the stacked `weights` plus `biases` and each row's adapter.

    `residual` is added last. If `gated`, the weights are gate and up, and give activation(gate) * up.
    Only a head may have a `soft_cap`, which turns each logit y into soft_cap * tanh(y / soft_cap).
    """

    mixes_rows = False

    input: Value
    weights: tuple[str, ...]
    biases: tuple[str, ...] = ()
    residual: Value | None = None
    gated: bool = False
    modules: tuple[str, ...] = ()  # what adapters call each of the weights
    activation: Activation = "none"
    soft_cap: float = 0

    @property
    def tensors(self) -> list[Tensor]:
        matrix = Tensor("matrix", self.weights, self.gated, self.input, self.modules)
        return [matrix, Tensor("bias", self.biases, self.gated)] if self.biases else [matrix]

    @property
    def label(self) -> str:
        """For example, "up" for model.layers.0.mlp.up_proj.weight."""
        return "+".join(weight.split(".")[-2].removesuffix("_proj") for weight in self.weights)

    @property
    def row_weights(self) -> int:
        """How many weights multiply each row."""
        return self.input.width * self.output.width * (2 if self.gated else 1)

    def multiply_adds(self, rows: int, step: StepSizes) -> int:
        return rows * self.row_weights


@dataclass(frozen=True)
class Experts(Op):
    """A mixture of experts: the weighted sum of the `chosen` MLPs that score highest, plus `residual`.

    `scores` has a column for each expert, and of equal ones the first wins. The weights are a softmax of the
    chosen scores if it `renormalizes`, and otherwise of all. Each is then multiplied by its expert's entry in
    `gains`. A row's terms are added in the order of their scores, whatever else is in the step.

    With `sigmoid`, each score is first replaced by its sigmoid, and those are the weights, divided by their
    sum if it `renormalizes`. `choice_bias` is then added for the choice and the order, but not to a weight.

    With a `limit`, an expert's inner values are activation(min(gate, limit)) * (clip(up, ±limit) + 1).
    """

    mixes_rows = False

    input: Value
    scores: Value
    chosen: int
    inner: int  # the width of one expert
    ups: tuple[str, ...]  # each expert's gate and up in turn or, unless `gated`, its up
    downs: tuple[str, ...]
    activation: Activation
    renormalizes: bool = True
    up_biases: tuple[str, ...] = ()
    down_biases: tuple[str, ...] = ()
    gains: str | None = None
    limit: float = 0
    residual: Value | None = None
    gated: bool = True
    sigmoid: bool = False
    choice_bias: str | None = None

    @property
    def count(self) -> int:
        return len(self.downs)

    @property
    def tensors(self) -> list[Tensor]:
        """What the down matrices multiply never leaves the op, so they have no operand."""
        stacks = [
            Tensor("matrix", self.ups, self.gated, self.input, experts=self.count),
            Tensor("bias", self.up_biases, self.gated, experts=self.count),
            Tensor("matrix", self.downs, experts=self.count),
            Tensor("bias", self.down_biases, experts=self.count),
        ]
        return [stack for stack in stacks if stack.names] + vectors(self.gains, self.choice_bias)

    @property
    def row_weights(self) -> int:
        return self.chosen * self.inner * ((1 + self.gated) * self.input.width + self.output.width)

    def multiply_adds(self, rows: int, step: StepSizes) -> int:
        return rows * self.row_weights

    def share_read(self, rows: int) -> float:
        """The expected share, if rows choose independently. Rows of one text agree more, and read less."""
        return 1 - (1 - self.chosen / self.count) ** rows


class Heads(NamedTuple):
    """How many query heads and KV heads an attention has, and the channels of each."""

    query: int
    kv: int
    size: int


class HeadNorms(NamedTuple):
    """RMS weights for each query head and each key head, applied before the rotation."""

    query: str
    key: str | None  # None if the op has no keys
    epsilon: float
    values: bool = False  # Each value head is normalized too, with no weights.


class QueryGrowth(NamedTuple):
    """A factor on the query at position p: 1 + rate * ln(1 + p // period)."""

    rate: float
    period: int


@dataclass(frozen=True)
class Attention(Op):
    """Attention over the cache: it rotates queries and keys, stores keys and values, and then attends.

    `input` is queries, keys and values side by side. Without values, the keys serve as them, as they are
    before their norm. With queries alone the op stores nothing, and with no query heads it only stores.

    With n `frequencies`, channels c and c + n turn by `frequencies[c]` times the position on axis `axes[c]`.
    A query's first 2n channels are also multiplied by `rotary_gain`. A token sees, by `mask`:

    - "causal": itself and the earlier tokens within the window, and the sinks. In an encoder-decoder model
      these all come after the sequence's source. If it `looks_ahead`, also the step's `lookahead` later ones.
    - "cross": all of its sequence's source. In a Program's encoder, that is the first `keys` of its input.
    - "all": every token of its sequence or, with a `radius`, those at most so many positions away.
    - "segment": in a Program's encoder, the rows of its own segment.

    `bias` is [query head, 2 * reach + 1]. A score gains the entry at reach + key's position - query's
    position, or the nearer end. For sinks, a query's position goes no further than the first window's end.

    `sink_logits` has a score for each query head, which takes its share of the softmax and has no value.

    `key_bias` changes no result. It names a bias that the keys in `input` already hold, which a back end
    keeps out of a quantized cache.
    """

    input: Value
    heads: Heads
    frequencies: tuple[float, ...]
    scale: float  # multiplies the scores
    cache: CacheSlots | None = None
    mask: MaskKind = "causal"
    axes: tuple[int, ...] = ()  # empty: all follow the first
    norms: HeadNorms | None = None
    bias: str | None = None
    key_bias: str | None = None
    sink_logits: str | None = None
    rotary_gain: float = 1
    query_growth: QueryGrowth | None = None
    looks_ahead: bool = False
    radius: int | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return vectors(self.bias, self.key_bias, self.sink_logits, *(self.norms[:2] if self.norms else ()))

    @property
    def stores(self) -> bool:
        """Whether `input` has keys."""
        return self.input.width > self.output.width

    @property
    def keys_are_values(self) -> bool:
        return self.input.width == (self.heads.query + self.heads.kv) * self.heads.size

    @property
    def window(self) -> int | None:
        """How many tokens a query sees at most, sinks included. Only a causal mask has a window."""
        return self.cache.spec.window if self.cache and self.mask == "causal" else None

    @property
    def sink_tokens(self) -> int:
        return self.cache.spec.sink_tokens if self.cache and self.mask == "causal" else 0

    def multiply_adds(self, rows: int, step: StepSizes) -> int:
        """Counts the pairs of a query and a key that the mask lets through, whatever the window."""
        counts = [end - start for start, end in pairwise(step.query_offsets)]
        in_source: int = sum(map(mul, counts, step.source_lengths))
        in_context: int = sum(map(mul, counts, step.context_lengths))
        # A sequence's last row sees all its context, and under a causal mask each earlier row one key less.
        hidden = sum(n * (n - 1) // 2 for n in counts) if self.mask == "causal" else 0
        pairs = in_source if self.mask == "cross" else in_context - hidden - in_source
        return 2 * pairs * self.output.width
