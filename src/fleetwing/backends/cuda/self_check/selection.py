"""Which probes a model needs. Choosing them reads no weight."""

from collections.abc import Iterator
from dataclasses import replace

from fleetwing.backends.cpu._native import GROUP
from fleetwing.backends.cuda.kernels.rotation import TILE_GROUPS
from fleetwing.backends.cuda.self_check import probes
from fleetwing.backends.cuda.self_check.checkpoint import Storage
from fleetwing.backends.cuda.self_check.probes import OpProbe, ProductProbe
from fleetwing.backends.sizes import ceil_div
from fleetwing.ir import ops
from fleetwing.ir.program import Graph
from fleetwing.models import Model
from fleetwing.sources.checkpoint import FLOAT_TYPES

_MOST_HEAD_SIZE = 512  # A model with larger heads is refused when it opens.

# For a GPU that is opened before any model is known. Nearly every model has these.
BASIC_PROBES: tuple[OpProbe, ...] = probes.NormProbe(), ProductProbe(), probes.SamplingProbe()


def probes_for(
    model: Model, quantization: str, kv_dtype: str, *, has_adapters: bool = False
) -> list[OpProbe]:
    """The probes of all the model's ops, in these formats."""
    program = model.program
    found = [probe for graph in program.graphs for probe in _probes(model, graph, quantization, kv_dtype)]
    if quantization != "none":
        found += _rotation_probes(model, quantization)
    if has_adapters or model.vision_lora:
        found += [replace(each, adapter=True) for each in found if isinstance(each, ProductProbe)][:1]
    if program.head:
        found.append(probes.SamplingProbe(bool(program.head.soft_cap), bool(model.vocab_map)))
    return list(dict.fromkeys(found))


def _usual_type(model: Model) -> str:
    dtype = model.checkpoint.tensors[min(each.names for each in model.program.all_tensors("table"))[0]].dtype
    return dtype if dtype in FLOAT_TYPES else "BF16"


def _rotation_probes(model: Model, quantization: str) -> Iterator[OpProbe]:
    """A row's tiles of groups are taken in pairs, if they are even."""
    weights = Storage("F16" if _usual_type(model) == "F16" else "BF16")
    for tensor in model.program.all_tensors("matrix", "table"):
        tiles = ceil_div(model.checkpoint.tensors[tensor.names[0]].shape[1], GROUP * TILE_GROUPS.value)
        yield probes.RotationProbe(weights, quantization, 16 if tiles % 2 else 32)


def _probes(model: Model, graph: Graph, quantization: str, kv_dtype: str) -> Iterator[OpProbe]:
    usual, unrounded = _usual_type(model), {op.output for op in graph.unrounded}
    # The products that have no activation share the probe of the first that has one.
    activations = (op.activation for op in graph.ops_of(ops.Linear) if op.activation != "none")
    first: ops.Activation = next(activations, "silu")

    def storage(names: tuple[str, ...]) -> Storage:
        return Storage.of(model.checkpoint, names[0], usual)

    for op in graph.ops:
        match op:
            case ops.Linear():
                own = "int8" if op is graph.head and quantization != "none" else quantization
                activation = first if op.activation == "none" else op.activation
                yield ProductProbe(storage(op.weights), "none" if op.output in unrounded else own, activation)
            case ops.Experts():
                options = (
                    op.gated,
                    op.sigmoid,
                    op.renormalizes,
                    op.limit,
                    op.residual,
                    op.gains,
                    op.choice_bias,
                )
                for names in op.ups, op.downs:
                    yield probes.ExpertsProbe(
                        storage(names), quantization, op.activation, *map(bool, options)
                    )
            case ops.Attention() if op.heads.query:
                yield _attention_probe(op, "fp16" if graph is model.program.encoder else kv_dtype)
            case ops.Embed() | ops.SelectRows() | ops.Attention():
                pass  # Other probes run the kernels of these, and of an attention that only stores.
            case _:
                yield probes.plain_probe(op)


def _attention_probe(op: ops.Attention, kv_dtype: str) -> OpProbe:
    size = min(op.heads.size, _MOST_HEAD_SIZE)
    return probes.AttentionProbe(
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
        mask=op.mask,
        axes=bool(op.axes),
        norms_values=bool(op.norms and op.norms.values),
        keys_are_values=op.keys_are_values,
        borrows=not op.stores,
        query_growth=bool(op.query_growth),
        looks_ahead=op.looks_ahead,
    )
