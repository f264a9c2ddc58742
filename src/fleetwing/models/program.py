"""A model's forward pass as data: a short list of coarse ops that every back end can run."""

from dataclasses import dataclass, replace
from typing import NamedTuple


class Value(NamedTuple):
    """A matrix of activations: a row for each token of the step or, if `selected`, for each draw."""

    id: int
    width: int
    selected: bool = False


class Embed(NamedTuple):
    output: Value
    table: str


class Input(NamedTuple):
    """The columns of the step's `features` from `start` on."""

    output: Value
    start: int


class Join(NamedTuple):
    """Two values side by side."""

    output: Value
    left: Value
    right: Value


class Norm(NamedTuple):
    """RMS normalization."""

    output: Value
    input: Value
    weight: str
    epsilon: float


class Linear(NamedTuple):
    """`input` times the stacked `weights`, plus `biases` and each row's adapter, plus `residual`.

    If `gated`, the two weights are gate and up, and the result is silu(gate) * up.
    """

    output: Value
    input: Value
    weights: tuple[str, ...]
    biases: tuple[str, ...] = ()
    residual: Value | None = None
    gated: bool = False
    layers: tuple[str, ...] = ()  # what adapters call each of the weights


class Heads(NamedTuple):
    query: int
    kv: int
    size: int


class Attention(NamedTuple):
    """Rotates the queries and keys in `input` (laid out q, k, v), stores keys and values, then attends."""

    output: Value
    input: Value
    heads: Heads
    frequencies: tuple[float, ...]
    window: int | None
    sink_tokens: int


class SelectRows(NamedTuple):
    """Keeps the rows that the step's draws name."""

    output: Value
    input: Value


Op = Embed | Input | Join | Norm | Linear | Attention | SelectRows


@dataclass(frozen=True)
class Program:
    """`head` stands apart because logits are large: back ends run it over a few rows at a time."""

    body: tuple[Op, ...]
    head: Linear
    taps: tuple[Value, ...] = ()  # what can be read after a step

    @property
    def attention_groups(self) -> list[list[Attention]]:
        """The attention ops, grouped by window."""
        groups: dict[int | None, list[Attention]] = {}
        for op in self.body:
            if isinstance(op, Attention):
                groups.setdefault(op.window, []).append(op)
        return list(groups.values())

    @property
    def layer_inputs(self) -> list[Value]:
        """The residual stream as it enters each layer: what is normed and projected for its attention."""
        attentions = (op for op in self.body if isinstance(op, Attention))
        return [self.source_of(self.source_of(op.input)) for op in attentions]

    def source_of(self, value: Value) -> Value:
        return next(inputs_of(op)[0] for op in self.body if op.output == value)

    def with_window(self, window: int | None, sink_tokens: int) -> "Program":
        """The same window in every layer."""
        body = (
            op._replace(window=window, sink_tokens=sink_tokens) if isinstance(op, Attention) else op
            for op in self.body
        )
        return replace(self, body=tuple(body))


def inputs_of(op: Op) -> list[Value]:
    if isinstance(op, Embed | Input):
        return []
    if isinstance(op, Join):
        return [op.left, op.right]
    if isinstance(op, Linear) and op.residual is not None:
        return [op.input, op.residual]
    return [op.input]
