"""A model's forward pass as data, which every back end can run.

A Graph is a list of ops in the order they run, with the places where its layers start. A Program is the Graph
from tokens to hidden states, with the head that gives logits or the pooling that gives a vector. What they
say of their weights and their cache is gathered from the ops' own descriptions.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import NamedTuple, Self, TypeVar

from fleetwing.errors import ModelError
from fleetwing.ir.cache_spec import CacheSpec, EncoderOnlySpec, PayloadSpec, RecurrentSpec
from fleetwing.ir.ops import (
    Attention,
    CacheSlots,
    Embed,
    Experts,
    Gate,
    Input,
    Linear,
    Op,
    Overlay,
    Tensor,
    TensorRole,
    Value,
)
from fleetwing.ir.pooling import Pooling
from fleetwing.ir.recurrent_ops import Recurrence, RecurrentOp

_Op = TypeVar("_Op", bound=Op)


class Layer(NamedTuple):
    """Where a layer starts, and the residual stream there. In most models it reads no other earlier value."""

    input: Value
    start: int  # the index of its first op


@dataclass(frozen=True)
class Graph:
    """Ops in the order they run, and the other graphs that they depend on.

    An `encoder` makes the rows of a step's overlay, as a vision tower does from an image: its taps, side by
    side. The graphs `before` this one fill its cache. Each has the same layers, and takes some of a step's
    rows in its place. A `head` gives logits, which are large, so back ends run it on a few rows at a time.
    """

    body: tuple[Op, ...]
    head: Linear | None = None
    _: KW_ONLY
    layers: tuple[Layer, ...] = ()  # none in an encoder, which always runs whole
    taps: tuple[Value, ...] = ()  # values that a runner keeps readable after a step, such as hidden states
    name: str = ""  # by which a step routes rows to it, and a profile labels its ops; none for the body
    before: tuple["Graph", ...] = ()
    encoder: "Graph | None" = None
    payload: PayloadSpec | None = None  # with one, the cache keeps the taps of every token

    @property
    def ops(self) -> tuple[Op, ...]:
        return (*self.body, self.head) if self.head else self.body

    @property
    def passes(self) -> list["Graph"]:
        """The graphs that a step runs, in order, over the same pools."""
        return [*self.before, self]

    @property
    def graphs(self) -> list["Graph"]:
        return [self, *self.before, *([self.encoder] if self.encoder else [])]

    def ops_of(self, kind: type[_Op]) -> list[_Op]:
        """Its ops of one kind, for the code that implements that kind."""
        return [op for op in self.ops if isinstance(op, kind)]

    def tensors(self, *roles: TensorRole) -> list[Tensor]:
        """The weights of its ops that have one of these roles, or all. A shared one comes up repeatedly."""
        return [tensor for op in self.ops for tensor in op.tensors if not roles or tensor.role in roles]

    def all_tensors(self, *roles: TensorRole) -> list[Tensor]:
        """The weights with these roles in all its `graphs`."""
        return [tensor for graph in self.graphs for tensor in graph.tensors(*roles)]

    def require_ops(self, lowerings: Container[type[Op]], backend: str) -> None:
        """Refuses the model if it has an op that a back end's table lacks."""
        kinds = {type(op) for graph in self.graphs for op in graph.ops}
        if missing := sorted(kind.__name__ for kind in kinds if kind not in lowerings):
            raise ModelError(
                f"This model needs the op {' and the op '.join(missing)}, which the {backend} back end lacks"
            )

    def reading_factor(self, rows: int) -> float:
        """How many times more weights so many rows are expected to read than one does."""
        if Experts not in map(type, self.body):
            return 1
        products = [op for op in self.ops if isinstance(op, Linear | Experts)]
        read = sum(op.row_weights * op.share_read(rows) / op.share_read(1) for op in products)
        return read / sum(op.row_weights for op in products)

    def producer(self, value: Value) -> Op:
        return next(op for op in reversed(self.body) if op.output == value)

    def label(self, op: Op) -> str:
        return f"{self.name} {op.label}".lstrip()

    @property
    def reads_tokens(self) -> bool:
        """Whether it starts from token ids, and not from features."""
        return isinstance(self.body[0], Embed)

    @property
    def feature_width(self) -> int:
        """How many columns of a step's features it reads."""
        return max((op.start + op.output.width for op in self.ops_of(Input)), default=0)

    @property
    def overlay_columns(self) -> range:
        """Which columns of a step's overlay it reads."""
        edges = [edge for op in self.ops_of(Overlay) for edge in (op.start, op.start + op.output.width)]
        return range(min(edges, default=0), max(edges, default=0))

    @property
    def looks_ahead(self) -> bool:
        """Whether any of its attention reads a step's `lookahead`."""
        return any(op.looks_ahead for op in self.ops_of(Attention))

    @property
    def unrounded(self) -> list[Linear]:
        """The small products in which an error does most harm: routers, and the gates of a head or a row."""
        outputs = {op.scores for op in self.ops_of(Experts)}
        outputs |= {op.gate for op in self.ops_of(Gate) if op.gate.width == 1}
        outputs |= {op.gates for op in self.ops_of(Recurrence) if op.gates.width == op.gate_width}
        return [op for op in self.ops_of(Linear) if op.output in outputs]

    @property
    def cached_attention(self) -> list[Attention]:
        """For each layer of the cache, an op that stores its keys and values."""
        return list({op.cache: op for op in self.ops_of(Attention) if op.cache and op.stores}.values())

    @property
    def is_encoder_only(self) -> bool:
        """Whether each sequence must be computed whole, in one step."""
        return EncoderOnlySpec() in self.attention_groups

    @property
    def attention_groups(self) -> dict[CacheSpec, list[Attention]]:
        """`cached_attention` by spec."""
        groups: dict[CacheSpec, list[Attention]] = {}
        for op in self.cached_attention:
            assert op.cache
            groups.setdefault(op.cache.spec, []).append(op)
        return groups

    @property
    def recurrent_ops(self) -> list[RecurrentOp]:
        return self.ops_of(RecurrentOp)

    @property
    def cache_groups(self) -> dict[CacheSpec, Sequence[Op]]:
        """The ops that share each pool and block table: the attention groups, and last any recurrent ops."""
        groups: dict[CacheSpec, Sequence[Op]] = {**self.attention_groups}
        return groups | {RecurrentSpec(): ops} if (ops := self.recurrent_ops) else groups

    def with_cache(self, change: Callable[[CacheSpec], CacheSpec]) -> Self:
        """The same graph, with `change` applied to the cache spec of every attention."""

        def changed(op: Op) -> Op:
            if not (isinstance(op, Attention) and op.cache):
                return op
            return replace(op, cache=op.cache._replace(spec=change(op.cache.spec)))

        before = tuple(graph.with_cache(change) for graph in self.before)
        return replace(self, body=tuple(map(changed, self.body)), before=before)

    def cut(self, start: int, stop: int) -> "Graph":
        """Layers `start` to `stop` as a graph of their own.

        It reads the residual stream from the step's features, and its first tap is the stream that it passes
        on. The first part has the embedding and the encoder instead, and the last has the head. Only a part
        with no `missing_values` and no `missing_slots` can run.
        """
        first, following = self.layers[start], self.layers[stop : stop + 1]
        begin = first.start if start else 0
        ops = self.body[begin : following[0].start if following else None]
        made = {op.output for op in ops}
        passed_on = [layer.input for layer in following if layer.input != first.input]
        opening = (Input(first.input, 0),) if start else ()
        return Graph(
            (*opening, *ops),
            None if following else self.head,
            layers=tuple(Layer(x, index - begin + len(opening)) for x, index in self.layers[start:stop]),
            taps=tuple(dict.fromkeys([*passed_on, *(tap for tap in self.taps if tap in made)])),
            name=self.name,
            before=tuple(graph.cut(start, stop) for graph in self.before),
            encoder=None if start else self.encoder,
        )

    @property
    def missing_values(self) -> set[Value]:
        """The values that its ops read, and none of them writes."""
        return {x for op in self.ops for x in op.inputs} - {op.output for op in self.ops}

    @property
    def missing_slots(self) -> set[CacheSlots]:
        """The layers of the cache that its ops attend to, and none of them stores."""
        attended = {op.cache for op in self.ops_of(Attention) if op.cache}
        return attended - {op.cache for op in self.cached_attention}

    def with_own_overlay(self) -> Self:
        """The same graph, for an overlay that has only its `overlay_columns`."""
        first = self.overlay_columns.start
        body = (replace(op, start=op.start - first) if isinstance(op, Overlay) else op for op in self.body)
        return replace(self, body=tuple(body))


@dataclass(frozen=True)
class Program(Graph):
    """A whole model. With a head it generates, and with `pooling` of its one tap it embeds or reranks."""

    stream_scale: float = 1  # The model's own hidden states are so many times its layers' inputs.
    pooling: Pooling | None = None

    @property
    def lm_head(self) -> Linear:
        """The head, for what only a model that generates can do."""
        if self.head is None:
            kind = "a reranker" if self.pooling and self.pooling.task == "rerank" else "an embedding model"
            raise ModelError(f"This is {kind}, which writes no text")
        return self.head

    @property
    def hidden_size(self) -> int:
        return (self.head.input if self.head else self.taps[0]).width
