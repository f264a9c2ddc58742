"""Records a model function's calls as a Program, checking each tensor it names against the checkpoint."""

import copy
import itertools
from collections.abc import Callable, Mapping, Sequence

from fleetwing.errors import ModelError
from fleetwing.ir.ops import (
    Activation,
    Attention,
    Embed,
    Fold,
    HeadNorms,
    Heads,
    Input,
    Join,
    Linear,
    MaskKind,
    Norm,
    NormKind,
    Op,
    Overlay,
    SelectRows,
    Value,
)
from fleetwing.ir.program import Graph, Program
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.digest import holds_copy


class Tracer:
    """Layers are named by their module path in the checkpoint, without `.weight` or `.bias`."""

    def __init__(self, checkpoint: Checkpoint, windows: Sequence[int | None], sink_tokens: int) -> None:
        self.checkpoint = checkpoint
        self._windows = windows
        self._sink_tokens = sink_tokens
        self._ops: list[Op] = []
        self._ids = itertools.count()
        self._used: set[str] = set()

    def branch(self) -> "Tracer":
        """A tracer for another graph of the same model. End it with `graph`."""
        other = copy.copy(self)
        other._ops = []
        return other

    def graph(self, *outputs: Value) -> Graph:
        return Graph(tuple(self._ops), taps=outputs)

    def embed(self, layer: str, vocab_size: int, width: int, *, scale: float = 1.0) -> Value:
        table = self.tensor(f"{layer}.weight", vocab_size, width)
        return self._record(Embed(self._value(width), table, scale))

    def inputs(self, *widths: int) -> list[Value]:
        """The step's features, cut into parts. Call it first, as they are written before any op runs."""
        starts = itertools.accumulate(widths, initial=0)
        return [self._record(Input(self._value(w), start)) for w, start in zip(widths, starts, strict=False)]

    def overlay(self, x: Value, *, start: int = 0, adds: bool = False) -> Value:
        return self._record(Overlay(self._value(x.width), x, start, adds))

    def join(self, left: Value, right: Value) -> Value:
        return self._record(Join(self._value(left.width + right.width, left.fold), left, right))

    def fold(self, x: Value, rows: int) -> Value:
        return self._record(Fold(self._value(x.width * rows, x.fold * rows), x))

    def norm(
        self, x: Value, layer: str, epsilon: float, *, kind: NormKind = "rms", residual: Value | None = None
    ) -> Value:
        """The kind "layer" has a bias."""
        weight = self.tensor(f"{layer}.weight", x.width)
        bias = self.tensor(f"{layer}.bias", x.width) if kind == "layer" else None
        return self._record(Norm(self._value(x.width, x.fold), x, weight, epsilon, kind, bias, residual))

    def linear(
        self,
        x: Value,
        layers: Mapping[str, int],
        *,
        bias: bool = False,
        activation: Activation = "none",
        residual: Value | None = None,
    ) -> Value:
        """`layers` maps each name to its output width. Their outputs are laid side by side."""
        op = self._linear(x, layers, sum(layers.values()), bias)
        return self._record(op._replace(activation=activation, residual=residual))

    def gated_linear(
        self, x: Value, gate: str, up: str, width: int, *, bias: bool = False, activation: Activation = "silu"
    ) -> Value:
        op = self._linear(x, {gate: width, up: width}, width, bias)
        return self._record(op._replace(gated=True, activation=activation))

    def head_norms(self, query: str, key: str, size: int, epsilon: float) -> HeadNorms:
        return HeadNorms(self.tensor(f"{query}.weight", size), self.tensor(f"{key}.weight", size), epsilon)

    def attention(
        self,
        qkv: Value,
        heads: Heads,
        frequencies: tuple[float, ...] = (),
        *,
        scale: float | None = None,
        window: int | None = None,
        mask: MaskKind = "causal",
        axes: tuple[int, ...] = (),
        norms: HeadNorms | None = None,
        bias: str | None = None,
    ) -> Value:
        """`window` is the model's own. The user's takes its place only where that is narrower."""
        earlier = self.graph().cached_attention
        asked, sinks = self._windows[len(earlier) % len(self._windows)], 0
        if mask == "source":
            window, sinks = earlier[-1].window, earlier[-1].sink_tokens
        elif mask == "causal" and asked and (window is None or asked <= window):
            window, sinks = asked, self._sink_tokens
        output = self._value(heads.query * heads.size)
        scale = heads.size**-0.5 if scale is None else scale
        op = Attention(output, qkv, heads, frequencies, window, sinks, scale, mask, axes, norms, bias)
        return self._record(op._replace(key_bias=self._key_bias(op)))

    def tensor(self, name: str, *shape: int) -> str:
        """Checks a tensor, and counts it as used along with those that it is derived from."""
        self.checkpoint.require(name, shape)
        self._used.update(self.checkpoint.lineage(name))
        return name

    def first_saved(self, *layers: str) -> str:
        """The name that tied layers' weights were saved under, since tools differ in which they keep."""
        return next((layer for layer in layers if f"{layer}.weight" in self.checkpoint.tensors), layers[0])

    def tied(self, layer: str, to: str) -> str:
        """The layer whose weights a tied one uses. As in `transformers`, it keeps any that were saved for it
        and differ, as they do when a fine-tune has trained them."""
        if layer == to or f"{layer}.weight" not in self.checkpoint.tensors:
            return to
        return to if holds_copy(self.checkpoint, f"{layer}.weight", f"{to}.weight") else layer

    def finish(
        self,
        x: Value,
        head: str,
        vocab_size: int,
        *,
        tied_to: str | None,
        spare: Callable[[str], bool],
        encoder: Graph | None = None,
        source: Graph | None = None,
    ) -> Program:
        """Ends the model with its output head. `spare` tells which unused tensors are harmless."""
        hidden = self._select_rows(x, {})
        layer = self.tied(head, tied_to) if tied_to else head
        logits = self._linear(hidden, {layer: vocab_size}, vocab_size, bias=False)
        extra = sorted(name for name in self.checkpoint.tensors.keys() - self._used if not spare(name))
        if extra:
            more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            raise ModelError(f"The weights hold tensor {extra[0]}{more}, which config.json has no place for")
        logits = logits._replace(output=logits.output._replace(selected=True), layers=(head,))
        return Program(tuple(self._ops), logits, encoder, source)

    def _key_bias(self, op: Attention) -> str | None:
        """After a norm of the keys, the bias is no longer a constant part of them."""
        projection = next(each for each in reversed(self._ops) if each.output == op.input)
        biases = projection.biases if isinstance(projection, Linear) else ()
        return biases[1] if len(biases) == 3 and op.mask == "causal" and not op.norms else None

    def _select_rows(self, value: Value, selected: dict[Value, Value]) -> Value:
        """Moves the choice of rows as early as it can go: past the last attention, only they matter."""
        if value not in selected:
            output = selected[value] = self._value(value.width)._replace(selected=True)
            last_attention = max(i for i, op in enumerate(self._ops) if isinstance(op, Attention))
            op = next((op for op in self._ops[last_attention + 1 :] if op.output == value), None)
            if isinstance(op, Norm | Linear):
                self._ops.remove(op)
                op = op._replace(output=output, input=self._select_rows(op.input, selected))
                if op.residual is not None:
                    op = op._replace(residual=self._select_rows(op.residual, selected))
                self._record(op)
            else:
                self._record(SelectRows(output, value))
        return selected[value]

    def _linear(self, x: Value, layers: Mapping[str, int], width: int, bias: bool) -> Linear:
        weights = tuple(self.tensor(f"{layer}.weight", rows, x.width) for layer, rows in layers.items())
        biases = tuple(self.tensor(f"{layer}.bias", rows) for layer, rows in layers.items() if bias)
        return Linear(self._value(width, x.fold), x, weights, biases, layers=tuple(layers))

    def _value(self, width: int, fold: int = 1) -> Value:
        return Value(next(self._ids), width, fold=fold)

    def _record(self, op: Op) -> Value:
        self._ops.append(op)
        return op.output
