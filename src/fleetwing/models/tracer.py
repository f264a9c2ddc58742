"""Records a model function's calls as a Program, checking each tensor it names against the checkpoint."""

import itertools
from collections.abc import Callable, Mapping, Sequence

from fleetwing.errors import ModelError
from fleetwing.models.program import (
    Attention,
    Embed,
    Heads,
    Input,
    Join,
    Linear,
    Norm,
    Op,
    Program,
    SelectRows,
    Value,
)
from fleetwing.weights.checkpoint import Checkpoint


class Tracer:
    """Layers are named by their module path in the checkpoint, without `.weight` or `.bias`."""

    def __init__(self, checkpoint: Checkpoint, windows: Sequence[int | None], sink_tokens: int) -> None:
        self._checkpoint = checkpoint
        self._windows = itertools.cycle(windows)
        self._sink_tokens = sink_tokens
        self._ops: list[Op] = []
        self._ids = itertools.count()
        self._used: set[str] = set()

    def embed(self, layer: str, vocab_size: int, width: int) -> Value:
        return self._record(Embed(self._value(width), self._tensor(f"{layer}.weight", vocab_size, width)))

    def inputs(self, *widths: int) -> list[Value]:
        """The step's features, cut into parts. Call it first, as they are written before any op runs."""
        starts = itertools.accumulate(widths, initial=0)
        return [self._record(Input(self._value(w), start)) for w, start in zip(widths, starts, strict=False)]

    def join(self, left: Value, right: Value) -> Value:
        return self._record(Join(self._value(left.width + right.width), left, right))

    def norm(self, x: Value, layer: str, epsilon: float) -> Value:
        return self._record(Norm(self._value(x.width), x, self._tensor(f"{layer}.weight", x.width), epsilon))

    def linear(
        self, x: Value, layers: Mapping[str, int], *, bias: bool = False, residual: Value | None = None
    ) -> Value:
        """`layers` maps each name to its output width. Their outputs are laid side by side."""
        return self._record(self._linear(x, layers, sum(layers.values()), bias)._replace(residual=residual))

    def gated_linear(self, x: Value, gate: str, up: str, width: int, *, bias: bool = False) -> Value:
        return self._record(self._linear(x, {gate: width, up: width}, width, bias)._replace(gated=True))

    def attention(self, qkv: Value, heads: Heads, frequencies: tuple[float, ...]) -> Value:
        window = next(self._windows)
        output = self._value(heads.query * heads.size)
        return self._record(
            Attention(output, qkv, heads, frequencies, window, self._sink_tokens if window else 0)
        )

    def finish(
        self, x: Value, head: str, vocab_size: int, *, tied_to: str | None, spare: Callable[[str], bool]
    ) -> Program:
        """Ends the model with its output head. `spare` tells which unused tensors are harmless."""
        hidden = self._select_rows(x, {})
        logits = self._linear(hidden, {tied_to or head: vocab_size}, vocab_size, bias=False)
        extra = sorted(name for name in self._checkpoint.tensors.keys() - self._used if not spare(name))
        if extra:
            more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
            raise ModelError(f"The weights hold tensor {extra[0]}{more}, which config.json has no place for")
        return Program(
            tuple(self._ops), logits._replace(output=logits.output._replace(selected=True), layers=(head,))
        )

    def _select_rows(self, value: Value, selected: dict[Value, Value]) -> Value:
        """Moves the choice of rows as early as it can go: past the last attention, only they matter."""
        if value not in selected:
            output = selected[value] = self._value(value.width)._replace(selected=True)
            last_attention = max(i for i, op in enumerate(self._ops) if isinstance(op, Attention))
            op = next((op for op in self._ops[last_attention + 1 :] if op.output == value), None)
            if isinstance(op, Norm | Linear):
                self._ops.remove(op)
                op = op._replace(output=output, input=self._select_rows(op.input, selected))
                if isinstance(op, Linear) and op.residual is not None:
                    op = op._replace(residual=self._select_rows(op.residual, selected))
                self._record(op)
            else:
                self._record(SelectRows(output, value))
        return selected[value]

    def _linear(self, x: Value, layers: Mapping[str, int], width: int, bias: bool) -> Linear:
        weights = tuple(self._tensor(f"{layer}.weight", rows, x.width) for layer, rows in layers.items())
        biases = tuple(self._tensor(f"{layer}.bias", rows) for layer, rows in layers.items() if bias)
        return Linear(self._value(width), x, weights, biases, layers=tuple(layers))

    def _tensor(self, name: str, *shape: int) -> str:
        self._checkpoint.require(name, shape)
        self._used.add(name)
        return name

    def _value(self, width: int) -> Value:
        return Value(next(self._ids), width)

    def _record(self, op: Op) -> Value:
        self._ops.append(op)
        return op.output
