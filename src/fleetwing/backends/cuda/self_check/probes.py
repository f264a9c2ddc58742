"""What the self-check tries: for each kind of op, a model of that op alone.

Compiling takes nearly all of a check's time. So a probe keeps what changes an op's kernels in kind, such as a
format, a head's size or a mask, and drops its other sizes. Most models then share their probes. An op's
inputs are rows of embeddings, so no error builds up from op to op, and the bounds can be tight.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Literal

import numpy as np

from fleetwing.backends.cuda.self_check.checkpoint import RandomCheckpoint, Storage
from fleetwing.backends.cuda.tiles import SPAN
from fleetwing.backends.step import OverlayRows, Step
from fleetwing.errors import ConfigError
from fleetwing.ir import ops
from fleetwing.ir.cache_spec import attention_spec
from fleetwing.ir.ops import Activation, HeadNorms, Heads, MaskKind, NormKind, QueryGrowth, Value
from fleetwing.ir.program import Program
from fleetwing.ir.recurrent_ops import DeltaNet, Mamba2, Recurrence, ShortConv, StateHeads
from fleetwing.ir.tracer import ENCODER_ONLY_SLOTS, Tracer
from fleetwing.models import Model
from fleetwing.models.layers.moe import MoE

TOKENS = 97  # that a probe's embeddings have
# Each bound is twice or more the error of correct kernels. oracle.py takes the formats' rounding out of that.
_FP32_BOUND, _SHORT_BOUND, _ROTATED_BOUND = 0.0001, 0.01, 0.025
# These leave room for a number that lies between two levels, and that a GPU rounds to the other.
_KV_BOUNDS = {"fp16": 0.005, "int8": 0.005, "fp8": 0.04, "int4": 0.05}
# The kernels take a key bias out only nearly, so many keys are rounded the other way.
_KEY_BIAS_BOUNDS = _KV_BOUNDS | {"int8": 0.015, "fp8": 0.06, "int4": 0.2}
_WINDOW, _SINKS, _RADIUS = 48, 4, 20


@dataclass(frozen=True)
class OpProbe(ABC):
    """One op, in a form that can go to another process. Equal probes compile and run the same kernels."""

    label: ClassVar[str]

    def __str__(self) -> str:
        """For example, "attention (size 128, sharing 2, kv_dtype fp16, norms)"."""
        values = ((each.name, getattr(self, each.name)) for each in fields(self))
        shown = [name if value is True else f"{name} {value}" for name, value in values if value]
        return f"{self.label} ({', '.join(shown)})" if shown else self.label

    @property
    def rows(self) -> int:
        """The length of the sequence that it runs."""
        return 20

    @property
    def bound(self) -> float:
        """The largest error that a row may have, as a share of its norm."""
        return _FP32_BOUND

    @property
    def formats(self) -> tuple[str, str]:
        """Its `quantization` and `kv_dtype`."""
        return "none", "fp16"

    def model(self) -> Model:
        checkpoint = RandomCheckpoint(repr(self), getattr(self, "weights", Storage()), ("mlp",))
        return Model(self._program(Tracer(checkpoint, [None], 0)), checkpoint, TOKENS, 2 * SPAN)

    def add_media(self, batch: Step, rows: range, random: np.random.Generator) -> None:  # noqa: B027
        """Gives the op what an image would, at these rows of the batch."""

    def _program(self, tracer: Tracer) -> Program:
        output = self._trace(tracer)
        return Program(tracer.graph().body, taps=(output,))

    @abstractmethod
    def _trace(self, tracer: Tracer) -> Value: ...


def _given(tracer: Tracer, width: int, name: str = "input") -> Value:
    return tracer.embed(name, TOKENS, width)


@dataclass(frozen=True)
class NormProbe(OpProbe):
    """A norm, with or without a residual."""

    label = "norm"

    kind: NormKind = "rms"
    residual: bool = False

    def _trace(self, tracer: Tracer) -> Value:
        x = _given(tracer, 2560)  # wide enough for eight warps
        residual = _given(tracer, x.width, "residual") if self.residual else None
        return tracer.norm(x, "norm", 1e-5, kind=self.kind, residual=residual)


@dataclass(frozen=True)
class GateProbe(OpProbe):
    """A gate, with a column for each input column or one for all."""

    label = "gate"

    activation: Activation | Literal["sigmoid"] = "sigmoid"
    one_column: bool = False

    def _trace(self, tracer: Tracer) -> Value:
        x, gates = _given(tracer, 256), _given(tracer, 1 if self.one_column else 256, "gates")
        return tracer.add(ops.Gate(tracer.value(256), x, gates, self.activation))


@dataclass(frozen=True)
class ClampProbe(OpProbe):
    """A clamp between -1 and 1."""

    label = "clamp"

    def _trace(self, tracer: Tracer) -> Value:
        return tracer.add(ops.Clamp(tracer.value(256), _given(tracer, 256), -1, 1))


@dataclass(frozen=True)
class CopyProbe(OpProbe):
    """A slice, which stands for all the ops that only copy columns, as they share one kernel."""

    label = "copy"

    def _trace(self, tracer: Tracer) -> Value:
        return tracer.add(ops.Slice(tracer.value(160), _given(tracer, 256), 64))


@dataclass(frozen=True)
class OverlayProbe(OpProbe):
    """An overlay. One that `adds` also stands for the embeddings of positions and of token types."""

    label = "overlay"

    adds: bool = False

    def add_media(self, batch: Step, rows: range, random: np.random.Generator) -> None:
        values = random.standard_normal((len(rows), 320), np.float32)
        batch.overlay = OverlayRows(np.array(rows, np.int32), values)

    def _trace(self, tracer: Tracer) -> Value:
        return tracer.add(ops.Overlay(tracer.value(256), _given(tracer, 256), 64, self.adds))


@dataclass(frozen=True)
class GatedNormProbe(OpProbe):
    """A norm of each group of columns, with a gate before or after it."""

    label = "gated norm"

    gates_first: bool

    def _trace(self, tracer: Tracer) -> Value:
        x, gates, gain = _given(tracer, 256), _given(tracer, 256, "gates"), tracer.tensor("gain", 256)
        return tracer.add(ops.GatedNorm(tracer.value(256), x, gates, 0, gain, 128, 1e-6, self.gates_first))


@dataclass(frozen=True)
class _MatrixProbe(OpProbe):
    """A probe whose op has weights, in one stored type and one `quantization`."""

    weights: Storage = Storage()  # noqa: RUF009 - it is a tuple
    quantization: str = "none"

    @property
    def bound(self) -> float:
        return _SHORT_BOUND if self.quantization == "none" else _ROTATED_BOUND

    @property
    def formats(self) -> tuple[str, str]:
        return self.quantization, "fp16"


@dataclass(frozen=True)
class ProductProbe(_MatrixProbe):
    """One gated product with a bias and a residual, which has all that the other products of a layer have."""

    label = "product"

    activation: Activation = "silu"
    adapter: bool = False

    @property
    def rows(self) -> int:
        """Enough for the tallest tiles."""
        return 70 if self._has_levels or self.adapter else 260

    @property
    def _has_levels(self) -> bool:
        return bool(self.quantization != "none" or self.weights.kind or self.weights.encoded)

    def _trace(self, tracer: Tracer) -> Value:
        # The widest tile, with a ragged one after it. Each loop runs twice or more, and so is pipelined.
        depth, outputs = (1024, 80) if self._has_levels else (512, 144)
        depth = 1536 if self.adapter else depth  # An adapter's loop takes 1024 columns a turn.
        x, residual = _given(tracer, depth), _given(tracer, outputs, "residual")
        stack = {"mlp.gate": outputs, "mlp.up": outputs}
        return tracer.linear(x, stack, bias=True, activation=self.activation, gated=True, residual=residual)


@dataclass(frozen=True)
class RotationProbe(_MatrixProbe):
    """A thin product of rows as wide as a large model's, for the rotation that precedes it.

    Its loop takes `step` groups a turn and runs twice or more. The groups are odd, and the last is ragged.
    """

    label = "rotation"

    quantization: str = "int8"
    step: int = 16

    @property
    def rows(self) -> int:
        return 6

    def _trace(self, tracer: Tracer) -> Value:
        groups = {16: 45, 32: 61}[self.step]
        return tracer.linear(_given(tracer, 64 * groups - 16), {"mlp": 16})


@dataclass(frozen=True)
class ExpertsProbe(_MatrixProbe):
    """Four experts, of which each row takes two."""

    label = "experts"

    activation: Activation = "silu"
    gated: bool = True
    sigmoid: bool = False
    renormalizes: bool = True
    limit: bool = False
    residual: bool = False
    gains: bool = False
    choice_bias: bool = False

    @property
    def rows(self) -> int:
        return 70

    def _trace(self, tracer: Tracer) -> Value:
        count, checkpoint = 4, tracer.checkpoint
        assert isinstance(checkpoint, RandomCheckpoint)
        # Scores lie far apart, so that no rounding changes which experts run.
        ranks = checkpoint.random.permuted(np.tile(np.arange(count), (TOKENS, 1)), axis=1)
        checkpoint.put("scores.weight", ranks / 2 - 1)
        moe = MoE(tracer, count, 2, 128, self.activation, self.renormalizes, float(self.limit), bias=True)
        moe = replace(moe, modules=("gate", "up", "down")[not self.gated :], sigmoid=self.sigmoid)
        if self.choice_bias:
            checkpoint.put("mlp.choice", 0.175 * (np.arange(count) == 1))
            moe = replace(moe, choice_bias="choice")
        x, scores = _given(tracer, 256), _given(tracer, count, "scores")
        gains = tracer.tensor("gains", count) if self.gains else None
        return moe.experts("mlp", x, scores, x if self.residual else None, gains)


@dataclass(frozen=True)
class AttentionProbe(OpProbe):
    """Attention with two KV heads, which includes storing their keys and values."""

    label = "attention"

    size: int
    sharing: int  # query heads for each KV head
    kv_dtype: str
    rotated: int  # pairs of channels
    norms: bool = False
    window: bool = False
    sinks: bool = False
    sink_logits: bool = False
    bias: bool = False
    key_bias: bool = False
    mask: MaskKind = "causal"
    axes: bool = False
    norms_values: bool = False
    keys_are_values: bool = False
    borrows: bool = False  # Another op stores its keys and values.
    query_growth: bool = False
    looks_ahead: bool = False

    @property
    def rows(self) -> int:
        """Enough for two spans to be merged."""
        return SPAN + 4

    @property
    def bound(self) -> float:
        return (_KEY_BIAS_BOUNDS if self.key_bias else _KV_BOUNDS)[self.kv_dtype]

    @property
    def formats(self) -> tuple[str, str]:
        return "none", self.kv_dtype

    def add_media(self, batch: Step, rows: range, random: np.random.Generator) -> None:
        count = len(batch.token_ids)
        if self.axes:
            batch.shifts = np.zeros((count, 3), np.int32)
            batch.shifts[rows] = random.integers(-9, 9, (len(rows), 3))
        if self.looks_ahead:
            batch.lookahead = [rows[-1] - row if row in rows else 0 for row in range(count)]

    def _trace(self, tracer: Tracer) -> Value:
        heads, size, tensor = Heads(2 * self.sharing, 2, self.size), self.size, tracer.tensor
        queries, stored = heads.query * size, (2 - self.keys_are_values) * heads.kv * size
        # The scale keeps values off the points that lie exactly between two levels.
        given = tracer.embed("input", TOKENS, stored + queries * (not self.borrows), scale=1.0371)
        spec = attention_spec(_WINDOW if self.window else None, _SINKS * self.sinks)
        norms = self.norms and HeadNorms(tensor("q", size), tensor("k", size), 1e-6, self.norms_values)
        op = ops.Attention(
            tracer.value(queries),
            given,
            heads,
            tuple(10000 ** (-pair / self.rotated) for pair in range(self.rotated)),
            0.5 / size**0.5,
            ENCODER_ONLY_SLOTS if self.mask == "all" else ops.CacheSlots(0, spec),
            self.mask,
            axes=tuple(pair % 3 for pair in range(self.rotated * self.axes)),
            norms=norms or None,
            bias=tensor("bias", heads.query, 33) if self.bias else None,
            key_bias=_key_bias(tracer, heads, given.width - stored) if self.key_bias else None,
            sink_logits=tensor("sink_logits", heads.query) if self.sink_logits else None,
            rotary_gain=1.1,
            query_growth=QueryGrowth(0.1, 64) if self.query_growth else None,
            looks_ahead=self.looks_ahead,
            radius=_RADIUS if self.window and self.mask == "all" else None,
        )
        if self.borrows:
            only_stores = heads._replace(query=0)
            tracer.add(replace(op, output=tracer.value(0), heads=only_stores, bias=None, sink_logits=None))
            own_norms = op.norms and op.norms._replace(key=None)
            op = replace(op, input=_given(tracer, queries, "queries"), norms=own_norms)
        return tracer.add(op)


def _key_bias(tracer: Tracer, heads: Heads, start: int) -> str:
    """Adds a bias to the keys, from column `start` on. It is large enough to be left out of the cache."""
    checkpoint, bias = tracer.checkpoint, np.tile(9.0 * (np.arange(heads.size) == 1), heads.kv)
    assert isinstance(checkpoint, RandomCheckpoint)
    checkpoint.put("key_bias", bias)
    table = checkpoint.read("input.weight")
    checkpoint.put("input.weight", table + np.pad(bias, (start, table.shape[1] - start - len(bias))))
    return tracer.tensor("key_bias", len(bias))


@dataclass(frozen=True)
class ConvolutionProbe(OpProbe):
    """A short convolution, with its state."""

    label = "convolution"

    taps: int
    gated: bool
    activation: Activation

    def _trace(self, tracer: Tracer) -> Value:
        x, taps = _given(tracer, 256 * (3 if self.gated else 1)), tracer.tensor("taps", self.taps, 256)
        op = ShortConv(tracer.value(256), x, taps, self.taps, 0, tracer.tensor("bias", 256))
        return tracer.add(replace(op, activation=self.activation, gated=self.gated))


@dataclass(frozen=True)
class RecurrenceProbe(OpProbe):
    """A gated delta net or a Mamba-2, as `rule` says."""

    label = "recurrence"

    rule: str
    key_size: int
    value_size: int
    tiled: bool = False

    def _trace(self, tracer: Tracer) -> Value:
        heads = StateHeads(4, 2, self.key_size, self.value_size, self.tiled)
        width = heads.values * heads.value_size
        x, gates = _given(tracer, width + 2 * heads.keys * heads.key_size), _given(tracer, 8, "gates")
        assert isinstance(tracer.checkpoint, RandomCheckpoint)
        tracer.checkpoint.put("rates", np.geomspace(0.02, 1, heads.values))  # Some states last.
        rates, step_bias = (tracer.tensor(name, heads.values) for name in ("rates", "step_bias"))
        shared = tracer.value(width), x, gates, 0, heads, rates, step_bias
        is_mamba = self.rule == Mamba2.__name__
        return tracer.add(
            Mamba2(*shared, tracer.tensor("skip", heads.values)) if is_mamba else DeltaNet(*shared)
        )


@dataclass(frozen=True)
class SamplingProbe(OpProbe):
    """A head, and the choice of tokens. Its vocabulary takes the kernel's widest tile twice."""

    label = "sampling"
    vocab_size: ClassVar[int] = 4500

    soft_cap: bool = False
    vocab_map: bool = False

    @property
    def bound(self) -> float:
        return _SHORT_BOUND

    def model(self) -> Model:
        ids = tuple(id for id in range(self.vocab_size) if id % 5)
        return replace(super().model(), vocab_map=ids if self.vocab_map else None)

    def _program(self, tracer: Tracer) -> Program:
        x, cap = self._trace(tracer), 3 * self.soft_cap
        return tracer.finish(x, "mlp", self.vocab_size, tied_to=None, spare=bool, soft_cap=cap)

    def _trace(self, tracer: Tracer) -> Value:
        return _given(tracer, 32)


def plain_probe(op: ops.Op) -> OpProbe:
    """The probe of an op whose kernels do not depend on the formats of weights or KV."""
    match op:
        case ops.Input() | ops.Join() | ops.Slice() | ops.Fold():
            return CopyProbe()
        case ops.Overlay():
            return OverlayProbe(op.adds)
        case ops.AddEmbedding():
            return OverlayProbe(adds=True)
        case ops.Norm():
            return NormProbe(op.kind, bool(op.residual))
        case ops.Gate():
            return GateProbe(op.activation, op.gate.width == 1)
        case ops.Clamp():
            return ClampProbe()
        case ops.GatedNorm():
            return GatedNormProbe(op.gates_first)
        case ShortConv():
            return ConvolutionProbe(op.taps, op.gated, op.activation)
        case Recurrence():
            return RecurrenceProbe(type(op).__name__, op.heads.key_size, op.heads.value_size, op.heads.tiled)
    raise ConfigError(f"The GPU's self-check has no probe for the op {type(op).__name__}")
