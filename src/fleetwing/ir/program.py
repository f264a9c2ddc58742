"""A model's forward pass as data."""

from dataclasses import dataclass, field, replace
from typing import Self

from fleetwing.ir.ops import Attention, Embed, Linear, Op, Value, inputs_of


@dataclass(frozen=True)
class Graph:
    """Ops in the order they run. An encoder's output is its taps, side by side."""

    body: tuple[Op, ...]
    taps: tuple[Value, ...] = field(default=(), kw_only=True)  # what can be read after a step

    @property
    def ops(self) -> tuple[Op, ...]:
        return self.body

    @property
    def reads_tokens(self) -> bool:
        """An encoder that does so encodes a source."""
        return isinstance(self.body[0], Embed)

    @property
    def cached_attention(self) -> list[Attention]:
        return [op for op in self.body if isinstance(op, Attention) and op.mask == "causal"]

    @property
    def attention_groups(self) -> list[list[Attention]]:
        """The attention ops that own a part of the cache, grouped by pool."""
        groups: dict[object, list[Attention]] = {}
        for op in self.cached_attention:
            groups.setdefault(op.pool, []).append(op)
        return list(groups.values())

    @property
    def layer_inputs(self) -> list[Value]:
        """The residual stream as it enters each layer: what is normed and projected for its attention."""
        return [self.source_of(self.source_of(op.input)) for op in self.cached_attention]

    def source_of(self, value: Value) -> Value:
        return next(inputs_of(op)[0] for op in self.body if op.output == value)

    def with_window(self, window: int | None, sink_tokens: int) -> Self:
        """The same window in every layer."""
        body = (
            op._replace(window=window, sink_tokens=sink_tokens) if isinstance(op, Attention) else op
            for op in self.body
        )
        return replace(self, body=tuple(body))


@dataclass(frozen=True)
class Program(Graph):
    """`head` stands apart because logits are large: back ends run it over a few rows at a time.

    An `encoder` makes the rows of a step's overlay: from an image, or from the input of an encoder-decoder
    model. That input is the first part of its sequence, the source. Its rows do not run the body but
    `source`, which stores each layer's cross-attention keys and values in the slots they hold.
    """

    head: Linear
    encoder: Graph | None = None
    source: Graph | None = None

    @property
    def ops(self) -> tuple[Op, ...]:
        return (*self.body, self.head)

    @property
    def graphs(self) -> list[Graph]:
        return [graph for graph in (self, self.source, self.encoder) if graph]
