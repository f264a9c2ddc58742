"""Records a model function's ops as a Program, checking each tensor that it names against the checkpoint.

Any op is recorded by `add`, with an output from `value` and weights from `tensor`. The ops that every family
uses have a shorthand. Weights are named by their module's path in the checkpoint, without `.weight`.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fleetwing.errors import ModelError
from fleetwing.ir import ops
from fleetwing.ir.cache_spec import CacheSpec, EncoderOnlySpec, attention_spec
from fleetwing.ir.ops import Activation, CacheSlots, Heads, MaskKind, NormKind, Op, Value
from fleetwing.ir.pooling import Pooling
from fleetwing.ir.program import Graph, Layer, Program
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.pooling import PoolingConfig

ENCODER_ONLY_SLOTS = CacheSlots(0, EncoderOnlySpec())  # Every layer of such a model uses these in turn.


class Tracer:
    """The builder of one Graph. `windows` and `sink_tokens` are the user's, and repeat over the layers.

    `context` is the most tokens that the model is set up to read, by which LongRoPE chooses its factors.
    `pooling` is how its files say that it embeds or reranks.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        windows: Sequence[int | None],
        sink_tokens: int,
        context: int = 0,
        pooling: PoolingConfig | None = None,
    ) -> None:
        self.checkpoint, self.context, self.pooling = checkpoint, context, pooling
        self._windows = windows
        self._sink_tokens = sink_tokens
        self._ops: list[Op] = []
        self._layers: list[Layer] = []
        # Branches share these.
        self._value_ids, self._slot_numbers = itertools.count(), itertools.count()
        self._used: set[str] = set()

    def add(self, op: Op) -> Value:
        """Records an op, and returns its output."""
        self._ops.append(op)
        return op.output

    def value(self, width: int, fold: int = 1) -> Value:
        """A new value, for an op's output."""
        return Value(next(self._value_ids), width, fold=fold)

    def tensor(self, name: str, *shape: int) -> str:
        """Checks a tensor, and counts it as used along with those that it is derived from."""
        self.checkpoint.require(name, shape)
        self._used.update(self.checkpoint.lineage(name))
        return name

    def derive(
        self,
        name: str,
        shape: tuple[int, ...],
        stored: list[str],
        compute: Callable[..., NDArray[np.float32]],
    ) -> str:
        """Adds a tensor that is small enough to compute whole from the `stored` ones."""
        checkpoint = self.checkpoint

        def read(rows: slice) -> NDArray[np.float32]:
            return np.ascontiguousarray(compute(*map(checkpoint.read, stored)).reshape(shape)[rows])

        return self.tensor(checkpoint.derive(name, shape, stored, read), *shape)

    def split(
        self, module: str, width: int, parts: Mapping[str, int], *, turns: int = 1, bias: bool = False
    ) -> list[str]:
        """Cuts a module whose matrix stacks `parts` of so many rows into modules of their own.

        With several `turns`, such as one for each head, every part has an equal share of its rows in each.
        """
        height = sum(parts.values())
        stacks = {"weight": (height, width)} | ({"bias": (height,)} if bias else {})
        for kind, shape in stacks.items():
            stacked, start = self.tensor(f"{module}.{kind}", *shape), 0
            for part, rows in parts.items():
                runs = [range(at, at + rows // turns) for at in range(start, height, height // turns)]
                self.checkpoint.add_rows(f"{module}.{part}.{kind}", stacked, *runs)
                start += rows // turns
        return [f"{module}.{part}" for part in parts]

    def saved_as(self, *paths: str) -> str:
        """The first of a module's possible paths that the checkpoint uses, or else the first of all."""
        names = self.checkpoint.tensors
        return next((path for path in paths if any(name.startswith(f"{path}.") for name in names)), paths[0])

    def begin_layer(self, x: Value) -> None:
        """Marks the start of a layer, whose residual stream is `x`."""
        self._layers.append(Layer(x, len(self._ops)))

    def kv_slots(
        self, window: int | None = None, spec: Callable[[int | None, int], CacheSpec] = attention_spec
    ) -> CacheSlots:
        """A new layer of the cache. The user's window replaces the model's own only where it is narrower."""
        number, sinks = next(self._slot_numbers), 0
        asked = self._windows[number % len(self._windows)]
        if asked and (window is None or asked <= window):
            window, sinks = asked, self._sink_tokens
        return CacheSlots(number, spec(window, sinks))

    def branch(self) -> "Tracer":
        """A tracer for another graph of the same model. End it with `graph`."""
        other = copy.copy(self)
        other._ops, other._layers = [], []
        return other

    def graph(self, *taps: Value, name: str = "encoder") -> Graph:
        return Graph(tuple(self._ops), layers=tuple(self._layers), taps=taps, name=name)

    def finish(
        self,
        x: Value,
        head: str,
        vocab_size: int,
        *,
        tied_to: str | None,
        spare: Callable[[str], bool],
        encoder: Graph | None = None,
        before: tuple[Graph, ...] = (),
        soft_cap: float = 0,
        pooling: Pooling | None = None,
    ) -> Program:
        """Ends the model with its output head. `spare` tells which unused tensors are harmless.

        With `pooling` it can also embed or rerank, so every row of `x` is computed.
        """
        hidden = self._select_rows(x, hoists=pooling is None)
        weight = self.tensor(f"{tied_to or head}.weight", vocab_size, hidden.width)
        self._require_all_used(spare)
        logits = ops.Linear(
            self.value(vocab_size)._replace(selected=True),
            hidden,
            (weight,),
            modules=(head,),
            soft_cap=soft_cap,
        )
        program = Program(
            tuple(self._ops), logits, layers=tuple(self._layers), before=before, encoder=encoder
        )
        return replace(program, taps=(x,), pooling=pooling) if pooling else program

    def finish_pooled(self, x: Value, pooling: Pooling, *, spare: Callable[[str], bool]) -> Program:
        """Ends a model that has no output head, with the pooling of its last hidden states."""
        self._require_all_used(spare)
        return Program(tuple(self._ops), layers=tuple(self._layers), taps=(x,), pooling=pooling)

    def _require_all_used(self, spare: Callable[[str], bool]) -> None:
        extra = sorted(name for name in self.checkpoint.tensors.keys() - self._used if not spare(name))
        if extra:
            more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            config = self.checkpoint.source.config.file
            raise ModelError(f"The weights hold tensor {extra[0]}{more}, which {config} has no place for")

    def _select_rows(self, x: Value, *, hoists: bool) -> Value:
        """Keeps only the sampled rows of `x`. If it `hoists`, that moves up to the last op that mixes rows.

        It stays within the last layer, so that every layer's input has all its rows.
        """
        mixing = [index + 1 for index, op in enumerate(self._ops) if op.mixes_rows]
        first = max([*mixing, *(layer.start for layer in self._layers)]) if hoists else len(self._ops)
        tail = {op.output: op for op in self._ops[first:]}
        del self._ops[first:]

        @functools.cache
        def selected(value: Value) -> Value:
            output = self.value(value.width)._replace(selected=True)
            op = tail[value].rewired(output, selected) if value in tail else ops.SelectRows(output, value)
            return self.add(op)

        return selected(x)

    # Shorthands

    def embed(self, module: str, vocab_size: int, width: int, *, scale: float = 1.0) -> Value:
        table = self.tensor(f"{module}.weight", vocab_size, width)
        return self.add(ops.Embed(self.value(width), table, scale))

    def inputs(self, *widths: int) -> list[Value]:
        """The step's features, cut into parts. Call it first, as they are written before any op runs."""
        starts = itertools.accumulate(widths, initial=0)
        return [self.add(ops.Input(self.value(w), start)) for w, start in zip(widths, starts, strict=False)]

    def join(self, left: Value, right: Value) -> Value:
        return self.add(ops.Join(self.value(left.width + right.width, left.fold), left, right))

    def norm(
        self, x: Value, module: str, epsilon: float, *, kind: NormKind = "rms", residual: Value | None = None
    ) -> Value:
        """Adds a norm. Only the kind "layer" has a bias."""
        weight = self.tensor(f"{module}.weight", x.width)
        bias = self.tensor(f"{module}.bias", x.width) if kind == "layer" else None
        return self.add(ops.Norm(self.value(x.width, x.fold), x, weight, epsilon, kind, bias, residual))

    def linear(
        self,
        x: Value,
        modules: Mapping[str, int],
        *,
        bias: bool = False,
        activation: Activation = "none",
        gated: bool = False,
        residual: Value | None = None,
    ) -> Value:
        """`modules` maps each name to its output width. Their outputs lie side by side, unless `gated`.

        They are one product, unless they would then lose the form that they are stored in.
        """
        weights = tuple(self.tensor(f"{module}.weight", rows, x.width) for module, rows in modules.items())
        if not (residual or self.checkpoint.can_stack(weights, gated=gated)):
            own = "none" if gated else activation
            parts = [self.linear(x, dict([each]), bias=bias, activation=own) for each in modules.items()]
            if not gated:
                return functools.reduce(self.join, parts)
            gate, up = parts
            return self.add(ops.Gate(self.value(up.width, x.fold), up, gate, activation))
        biases = tuple(self.tensor(f"{module}.bias", rows) for module, rows in modules.items() if bias)
        output = self.value(sum(modules.values()) // (2 if gated else 1), x.fold)
        return self.add(ops.Linear(output, x, weights, biases, residual, gated, tuple(modules), activation))

    def attention(
        self,
        qkv: Value,
        heads: Heads,
        frequencies: tuple[float, ...] = (),
        *,
        scale: float | None = None,
        cache: CacheSlots | None = None,
        mask: MaskKind = "causal",
        **fields: Any,
    ) -> Value:
        """Adds attention, with any other `fields` of the op.

        Under a causal mask it gets new `kv_slots`, unless `cache` names some.
        """
        cache = cache or (self.kv_slots() if mask == "causal" else None)
        output, scale = self.value(heads.query * heads.size), heads.size**-0.5 if scale is None else scale
        op = ops.Attention(output, qkv, heads, frequencies, scale, cache, mask, **fields)
        return self.add(replace(op, key_bias=self._key_bias(op)))

    def _key_bias(self, op: ops.Attention) -> str | None:
        if op.mask != "causal" or 2 * len(op.frequencies) not in (0, op.heads.size):
            return None
        graph = self.graph()
        if not op.stores:
            return next(other.key_bias for other in graph.cached_attention if other.cache == op.cache)
        if op.norms:  # After a norm of the keys, the projection's bias is not a constant part of them.
            return None
        biases = _biases_in(graph, op.input)
        return biases[1] if len(biases) == 3 else None


def _biases_in(graph: Graph, value: Value) -> tuple[str, ...]:
    """The biases of the products whose outputs lie side by side in a value."""
    op = graph.producer(value)
    if isinstance(op, ops.Join):
        return _biases_in(graph, op.left) + _biases_in(graph, op.right)
    return op.biases if isinstance(op, ops.Linear) else ()
