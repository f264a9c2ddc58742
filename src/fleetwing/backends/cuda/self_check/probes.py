"""What the self-check tries: for each kind of op that a model has, a model of that op alone.

Compiling takes nearly all of a check's time. So a probe keeps what changes an op's kernels in kind, such as a
format, a head's size or a mask, and drops its other sizes. Most models then share their probes. An op's
inputs are rows of embeddings, so no error builds up from op to op, and the bounds can be tight.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import ClassVar

import numpy as np

from fleetwing.backends.cuda.self_check.checkpoint import RandomCheckpoint, Storage
from fleetwing.backends.cuda.tiles import SPAN
from fleetwing.ir import ops
from fleetwing.ir.cache_spec import attention_spec
from fleetwing.ir.ops import Activation, HeadNorms, Heads, NormKind, Value
from fleetwing.ir.program import Graph, Program
from fleetwing.ir.recurrent_ops import DeltaNet, Mamba2, Recurrence, ShortConv, StateHeads
from fleetwing.ir.tracer import ENCODER_ONLY_SLOTS, Tracer
from fleetwing.models import Model
from fleetwing.models.layers.moe import MoE
from fleetwing.sources.checkpoint import FLOAT_TYPES

TOKENS = 97  # that a probe's embeddings have
# Each bound is twice or more the error of correct kernels.
_FP32_BOUND, _SHORT_BOUND = 0.0001, 0.01
_WEIGHT_BOUNDS = {"none": _SHORT_BOUND, "int8": 0.05, "int4": 0.35}
_KV_BOUNDS = {"fp16": 0.005, "int8": 0.04, "fp8": 0.15, "int4": 0.4}
_MOST_HEAD_SIZE = 512  # A model with larger heads is refused when it opens.
_WINDOW, _SINKS, _RADIUS = 48, 4, 20


@dataclass(frozen=True)
class Probe(ABC):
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

    def _program(self, tracer: Tracer) -> Program:
        output = self._trace(tracer)
        return Program(tracer.graph().body, taps=(output,))

    @abstractmethod
    def _trace(self, tracer: Tracer) -> Value: ...


def _given(tracer: Tracer, width: int, name: str = "input") -> Value:
    return tracer.embed(name, TOKENS, width)


@dataclass(frozen=True)
class NormProbe(Probe):
    label = "norm"

    kind: NormKind = "rms"

    def _trace(self, tracer: Tracer) -> Value:
        return tracer.norm(_given(tracer, 2560), "norm", 1e-5, kind=self.kind)  # wide enough for eight warps


@dataclass(frozen=True)
class GateProbe(Probe):
    label = "gate and clamp"

    def _trace(self, tracer: Tracer) -> Value:
        x = _given(tracer, 256)
        return tracer.add(
            ops.Gate(tracer.value(256), tracer.add(ops.Clamp(tracer.value(256), x, -1, 1)), x, "sigmoid")
        )


@dataclass(frozen=True)
class GatedNormProbe(Probe):
    label = "gated norm"

    gates_first: bool

    def _trace(self, tracer: Tracer) -> Value:
        x, gates, gain = _given(tracer, 256), _given(tracer, 256, "gates"), tracer.tensor("gain", 256)
        return tracer.add(ops.GatedNorm(tracer.value(256), x, gates, 0, gain, 128, 1e-6, self.gates_first))


@dataclass(frozen=True)
class _MatrixProbe(Probe):
    weights: Storage = Storage()  # noqa: RUF009 - it is a tuple
    quantization: str = "none"
    activation: Activation = "silu"

    @property
    def bound(self) -> float:
        is_widened = self.quantization == "none" and self.weights.encoded == "Q8_0"
        return _WEIGHT_BOUNDS["int8" if is_widened else self.quantization]

    @property
    def formats(self) -> tuple[str, str]:
        return self.quantization, "fp16"


@dataclass(frozen=True)
class ProductProbe(_MatrixProbe):
    """One gated product with a bias and a residual, which has all that the other products of a layer have."""

    label = "product"

    adapter: bool = False

    @property
    def rows(self) -> int:
        """Enough for the tallest tiles."""
        return 70 if self._has_levels else 260

    @property
    def _has_levels(self) -> bool:
        return bool(self.quantization != "none" or self.weights.kind or self.weights.encoded)

    def _trace(self, tracer: Tracer) -> Value:
        # The widest tile, with a ragged one after it. Each loop runs twice or more, and so is pipelined.
        depth, outputs = (1024, 80) if self._has_levels else (512, 144)
        x, residual = _given(tracer, depth), _given(tracer, outputs, "residual")
        stack = {"mlp.gate": outputs, "mlp.up": outputs}
        return tracer.linear(x, stack, bias=True, activation=self.activation, gated=True, residual=residual)


@dataclass(frozen=True)
class ExpertsProbe(_MatrixProbe):
    label = "experts"

    gated: bool = True
    sigmoid: bool = False
    renormalizes: bool = True
    limit: bool = False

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
        return moe.experts("mlp", _given(tracer, 256), _given(tracer, count, "scores"))


@dataclass(frozen=True)
class AttentionProbe(Probe):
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
    both_ways: bool = False

    @property
    def rows(self) -> int:
        """Enough for two spans to be merged."""
        return SPAN + 4

    @property
    def bound(self) -> float:
        return _KV_BOUNDS[self.kv_dtype]

    @property
    def formats(self) -> tuple[str, str]:
        return "none", self.kv_dtype

    def _trace(self, tracer: Tracer) -> Value:
        heads, tensor = Heads(2 * self.sharing, 2, self.size), tracer.tensor
        qkv = _given(tracer, (heads.query + 2 * heads.kv) * heads.size)
        frequencies = tuple(10000 ** (-pair / self.rotated) for pair in range(self.rotated))
        op = ops.Attention(
            tracer.value(heads.query * heads.size), qkv, heads, frequencies, 0.5 / self.size**0.5
        )
        if self.both_ways:
            op = replace(op, cache=ENCODER_ONLY_SLOTS, mask="all", radius=_RADIUS if self.window else None)
        else:
            spec = attention_spec(_WINDOW if self.window else None, _SINKS * self.sinks)
            op = replace(op, cache=ops.CacheSlots(0, spec))
        return tracer.add(
            replace(
                op,
                norms=HeadNorms(tensor("q", self.size), tensor("k", self.size), 1e-6) if self.norms else None,
                sink_logits=tensor("sink_logits", heads.query) if self.sink_logits else None,
                bias=tensor("bias", heads.query, 33) if self.bias else None,
                key_bias=_key_bias(tracer, heads) if self.key_bias else None,
            )
        )


def _key_bias(tracer: Tracer, heads: Heads) -> str:
    """Adds a bias to the keys. One of its channels is large enough to be left out of the cache."""
    checkpoint, bias = tracer.checkpoint, np.tile(9.0 * (np.arange(heads.size) == 1), heads.kv)
    assert isinstance(checkpoint, RandomCheckpoint)
    checkpoint.put("key_bias", bias)
    in_keys = np.pad(bias, (heads.query * heads.size, len(bias)))
    checkpoint.put("input.weight", checkpoint.read("input.weight") + in_keys)
    return tracer.tensor("key_bias", len(bias))


@dataclass(frozen=True)
class ConvolutionProbe(Probe):
    label = "convolution"

    taps: int
    gated: bool
    activation: Activation

    def _trace(self, tracer: Tracer) -> Value:
        x, taps = _given(tracer, 256 * (3 if self.gated else 1)), tracer.tensor("taps", self.taps, 256)
        op = ShortConv(tracer.value(256), x, taps, self.taps, 0, tracer.tensor("bias", 256))
        return tracer.add(replace(op, activation=self.activation, gated=self.gated))


@dataclass(frozen=True)
class RecurrenceProbe(Probe):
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
class SamplingProbe(Probe):
    """A head, and the choice of tokens. Its vocabulary takes the kernel's widest tile twice."""

    label = "sampling"
    vocab_size: ClassVar[int] = 4500

    @property
    def bound(self) -> float:
        return _SHORT_BOUND

    def _program(self, tracer: Tracer) -> Program:
        return tracer.finish(self._trace(tracer), "mlp", self.vocab_size, tied_to=None, spare=bool)

    def _trace(self, tracer: Tracer) -> Value:
        return _given(tracer, 32)


# For a GPU that is opened before any model is known. Nearly every model has these.
BASIC_PROBES: tuple[Probe, ...] = NormProbe(), ProductProbe(), SamplingProbe()


def probes_for(model: Model, quantization: str, kv_dtype: str, *, has_adapters: bool = False) -> list[Probe]:
    """The probes of all the model's ops, in these formats. It reads no weight."""
    found = [
        probe for graph in model.program.graphs for probe in _probes(model, graph, quantization, kv_dtype)
    ]
    if has_adapters:
        found += [replace(each, adapter=True) for each in found if isinstance(each, ProductProbe)][:1]
    return list(dict.fromkeys([*found, SamplingProbe()] if model.program.head else found))


def _probes(model: Model, graph: Graph, quantization: str, kv_dtype: str) -> Iterator[Probe]:
    checkpoint = model.checkpoint
    usual = checkpoint.tensors[min(table.names for table in model.program.all_tensors("table"))[0]].dtype
    unrounded = {op.output for op in graph.unrounded}
    # The products that have no activation share the probe of those that have one.
    activations = (op.activation for op in graph.ops_of(ops.Linear) if op.activation != "none")
    activation: Activation = next(activations, "silu")

    def storage(names: tuple[str, ...]) -> Storage:
        return Storage.of(checkpoint, names[0], usual if usual in FLOAT_TYPES else "BF16")

    for op in graph.ops:
        match op:
            case ops.Norm():
                yield NormProbe(op.kind)
            case ops.Gate() | ops.Clamp():
                yield GateProbe()
            case ops.GatedNorm():
                yield GatedNormProbe(op.gates_first)
            case ops.Linear():
                own = "int8" if op is graph.head and quantization != "none" else quantization
                yield ProductProbe(storage(op.weights), "none" if op.output in unrounded else own, activation)
            case ops.Experts():
                options = op.activation, op.gated, op.sigmoid, op.renormalizes, bool(op.limit)
                yield from (
                    ExpertsProbe(storage(names), quantization, *options) for names in (op.ups, op.downs)
                )
            case ops.Attention() if op.heads.query and op.mask != "cross":
                yield _attention_probe(op, "fp16" if graph is model.program.encoder else kv_dtype)
            case ShortConv():
                yield ConvolutionProbe(op.taps, op.gated, op.activation)
            case Recurrence():
                yield RecurrenceProbe(
                    type(op).__name__, op.heads.key_size, op.heads.value_size, op.heads.tiled
                )


def _attention_probe(op: ops.Attention, kv_dtype: str) -> AttentionProbe:
    size = min(op.heads.size, _MOST_HEAD_SIZE)
    return AttentionProbe(
        size,
        op.heads.query // op.heads.kv,
        kv_dtype,
        min(len(op.frequencies), size // 2),
        norms=bool(op.norms),
        window=bool(op.window or op.radius),
        sinks=bool(op.sink_tokens),
        sink_logits=bool(op.sink_logits),
        bias=bool(op.bias),
        key_bias=bool(op.key_bias) and kv_dtype != "fp16",
        both_ways=op.mask != "causal",
    )
