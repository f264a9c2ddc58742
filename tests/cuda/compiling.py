"""Compiles the kernels of real launches for real GPUs, with no GPU. Run it in a process of its own, since
Triton either interprets or compiles. It prints a line of JSON for each kernel. --all compiles every launch,
the self-check's too. Compute capabilities, such as 120, choose among the GPUs.

The models have the shapes of well-known ones, with one layer and no weights: memory is only reserved.
"""

import gc
import json
import os
import re
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from fleetwing.backends.cuda.device import CUDADevice
from fleetwing.backends.cuda.runner import GraphExecutor
from fleetwing.backends.cuda.self_check import probes, selection, trial
from fleetwing.backends.cuda.self_check.checkpoint import STORED_KINDS, Storage
from fleetwing.backends.cuda.weights import CUDAWeights
from fleetwing.backends.step import OverlayRows, SampleRequest, Step
from fleetwing.config import EngineConfig
from fleetwing.ir.cache_spec import CrossAttentionSpec
from fleetwing.ir.ops import AddEmbedding, Clamp, Gate, GatedNorm, Heads, Overlay, QueryGrowth
from fleetwing.ir.pooling import Pooling
from fleetwing.ir.recurrent_ops import DeltaNet, Mamba2, ShortConv, StateHeads
from fleetwing.ir.tracer import ENCODER_ONLY_SLOTS, Tracer
from fleetwing.models import Model
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import head_norms
from fleetwing.models.layers.moe import MoE
from fleetwing.models.media import EncoderInput
from fleetwing.models.vision.tower import fold
from fleetwing.sources.adapters import Adapter, LoRAFactors
from fleetwing.sources.checkpoint import Checkpoint
from fleetwing.sources.quantized import QuantizedMatrix

GPUS = {87: 16, 90: 132, 110: 20, 120: 170}  # the processors of an AGX Orin, an H100, a Thor and an RTX 5090


class Recorder(CUDADevice):
    """Keeps each distinct launch, as Triton's own binder sees it."""

    def __init__(self, capability):
        gpu = SimpleNamespace(name="", multi_processor_count=GPUS[capability], is_integrated=0)
        gpu.major, gpu.minor = divmod(capability, 10)
        cuda = mock.MagicMock(
            get_device_properties=lambda _: gpu, current_device=lambda: 0, is_initialized=bool
        )
        super().__init__(cuda, mock.Mock())
        self.target, self.launches = GPUTarget("cuda", capability, 32), {}
        self._compiler = make_backend(self.target)

    def empty(self, *shape, dtype):
        return torch.empty(shape, dtype=dtype)

    def pinned(self, size, dtype):
        return torch.empty(size, dtype=dtype)

    def launch(self, kernel, grid, *arguments, **constants):
        assert max(grid[1:], default=1) < 1 << 16
        keep = {grid: lambda *given, **named: self._keep(kernel, given, named)}
        super().launch(keep, grid, *arguments, **constants)

    def _keep(self, kernel, given, named):
        binder = create_function_from_signature(kernel.signature, kernel.params, self._compiler)
        bound, specialization, options = binder(*given, **named)
        options, *source = kernel._pack_args(self._compiler, named, bound, specialization, options)
        traits = named | {
            name: value is not None for name, value in zip(kernel.arg_names, given, strict=False)
        }
        self.launches[kernel.__name__, str(specialization)] = ASTSource(kernel, *source), options, traits


def decoder(model, width, inner, vocab, heads, *, activation="silu", norms=False, encoder=None):
    x = model.embed("embed", vocab, width)
    x = model.add(Overlay(model.value(width), x, adds=True)) if encoder else x
    norms = head_norms(Normalization(model, 1e-6), "heads", heads.size) if norms else None
    h = model.attention(_qkv(model, x, "", heads), heads, (1.0,) * (heads.size // 2), norms=norms)
    x = model.linear(h, {"o": width}, residual=x)
    h = model.linear(
        model.norm(x, "mlp", 1e-5), {"gate": inner, "up": inner}, activation=activation, gated=True
    )
    x = model.norm(model.linear(h, {"down": width}, residual=x), "last", 1e-5)
    return model.finish(x, "head", vocab, tied_to="embed", spare=lambda _: True, encoder=encoder)


def _qkv(model, x, prefix, heads, kind="rms"):
    counts = {"q": heads.query, "k": heads.kv, "v": heads.kv}
    layers = {prefix + name: count * heads.size for name, count in counts.items()}
    return model.linear(model.norm(x, f"{prefix}first", 1e-5, kind=kind), layers, bias=kind == "layer")


def llama_8b(model):
    return decoder(model, 4096, 14336, 128256, Heads(32, 8, 128))


def gemma_4b(model):
    return decoder(model, 2560, 10240, 262208, Heads(8, 4, 256), activation="gelu_tanh", norms=True)


def gemma4(model):
    """A layer with heads of 512 whose keys are its values, as in the 31B, and the ops of the small ones."""
    x, heads = model.embed("embed", 262144, 5376), Heads(32, 4, 512)
    norms = head_norms(Normalization(model, 1e-6), "heads", heads.size)._replace(values=True)
    qk = model.linear(x, {"q": 32 * 512, "k": 4 * 512})
    x = model.linear(model.attention(qk, heads, (1.0,) * 64, norms=norms, looks_ahead=True), {"o": 256})
    x = model.add(Gate(model.value(256), model.add(Clamp(model.value(256), x, -1, 1)), x, "gelu_tanh"))
    return model.finish(x, "head", 262144, tied_to=None, spare=lambda _: True, soft_cap=30)


def mixture(model, width, heads, moe, **fields):
    x = model.embed("embed", 151936, width)
    h = model.attention(_qkv(model, x, "", heads), heads, (1.0,) * (heads.size // 2), **fields)
    x = moe("mlp", model.norm(model.linear(h, {"o": width}), "mlp", 1e-5), residual=x)
    return model.finish(x, "head", 151936, tied_to="embed", spare=lambda _: True)


def qwen3_30b(model):
    return mixture(model, 2048, Heads(32, 4, 128), MoE(model, 128, 8, 768, "silu"))


def gpt_oss_20b(model):
    fields = {
        "sink_logits": model.tensor("sinks", 64),
        "rotary_gain": 1.8,
        "query_growth": QueryGrowth(0.1, 64),
    }
    return mixture(
        model, 2880, Heads(64, 8, 64), MoE(model, 32, 4, 2880, "quick_gelu", limit=7, bias=True), **fields
    )


def _convolved(model, x, width, taps=4, **fields):
    return model.add(ShortConv(model.value(width), x, model.tensor("taps", taps, width), taps, **fields))


def _recurred(model, kind, x, gates, start, heads, *others):
    vectors = model.tensor("rates", heads.values), model.tensor("step_bias", heads.values), *others
    return model.add(kind(model.value(heads.values * heads.value_size), x, gates, start, heads, *vectors))


def _gated_norm(model, x, gate, start, group, **fields):
    weight = model.tensor("gain", x.width)
    return model.add(GatedNorm(model.value(x.width), x, gate, start, weight, group, 1e-6, **fields))


def qwen3_next(model):
    """A recurrent layer, and the gate of a shared expert."""
    x = model.embed("embed", 151936, 2048)
    projected, gates = model.linear(x, {"qkv": 8192, "z": 4096}), model.linear(x, {"a": 32, "b": 32})
    h = _convolved(model, projected, 8192, activation="silu")
    h = _recurred(model, DeltaNet, h, gates, 0, StateHeads(32, 16, 128, 128))
    x = model.linear(_gated_norm(model, h, projected, 8192, 128), {"o": 2048})
    x = model.add(Gate(model.value(2048), x, model.linear(x, {"shared_gate": 1}), "sigmoid"))
    return model.finish(x, "head", 151936, tied_to="embed", spare=lambda _: True)


def nemotron_30b(model):
    projected = model.linear(model.embed("embed", 131072, 2688), {"in": 4096 + 6144 + 64})
    h = _convolved(model, projected, 6144, start=4096, activation="silu", bias=model.tensor("bias", 6144))
    h = _recurred(model, Mamba2, h, projected, 10240, StateHeads(64, 8, 128, 64), model.tensor("skip", 64))
    x = model.linear(_gated_norm(model, h, projected, 0, 512, gates_first=True), {"o": 2688})
    moe = MoE(model, 128, 6, 1856, "relu2", modules=("up", "down"), sigmoid=True, choice_bias="choice")
    return model.finish(moe("mlp", x), "head", 131072, tied_to="embed", spare=lambda _: True)


def lfm2(model):
    h = _convolved(model, model.linear(model.embed("embed", 65536, 2048), {"in": 6144}), 2048, 3, gated=True)
    return model.finish(model.linear(h, {"o": 2048}), "head", 65536, tied_to="embed", spare=lambda _: True)


def qwen_vl(model):
    tower, heads = model.branch(), Heads(16, 16, 80)
    x = tower.linear(*tower.inputs(1176), {"patch": 1280})
    h = tower.attention(
        _qkv(tower, x, "t", heads, "layer"), heads, (1.0,) * 40, axes=(1,) * 40, mask="segment"
    )
    h = tower.linear(tower.linear(h, {"to": 1280}, residual=x), {"tup": 3420}, activation="gelu")
    merged = tower.linear(fold(tower, tower.linear(h, {"tdown": 1280}), 4), {"merge": 1024})
    return decoder(model, 1024, 3072, 151936, Heads(16, 8, 128), norms=True, encoder=tower.graph(merged))


def qwen2_vl_text(model):
    heads = Heads(28, 4, 128)
    qkv = model.linear(model.embed("embed", 152064, 3584), {"q": 3584, "k": 512, "v": 512}, bias=True)
    x = model.attention(qkv, heads, (1.0,) * 64, axes=(1,) * 64)
    return model.finish(x, "head", 152064, tied_to="embed", spare=lambda _: True)


def t5_base(model):
    encoder, source, heads = model.branch(), model.branch(), Heads(12, 12, 64)
    bias, x = model.tensor("distances", 12, 257), encoder.embed("embed", 32128, 768)
    encoded = encoder.attention(_qkv(encoder, x, "e", heads), heads, mask="all", bias=bias)
    cache = model.kv_slots(spec=CrossAttentionSpec)
    source.attention(
        source.linear(*source.inputs(768), {"sk": 768, "sv": 768}), heads._replace(query=0), cache=cache
    )
    x = model.attention(
        _qkv(model, model.embed("embed", 32128, 768), "", heads), heads, bias=bias, cache=cache
    )
    x = model.attention(model.linear(x, {"cross": 768}, activation="relu"), heads, mask="cross", cache=cache)
    graphs = {"encoder": encoder.graph(encoded), "before": (source.graph(name="source"),)}
    return model.finish(x, "head", 32128, tied_to="embed", spare=lambda _: True, **graphs)


def small_encoder(model):
    """MiniLM's embeddings and heads, with the radius of ModernBERT's local layers."""
    x, heads = model.embed("embed", 30522, 384), Heads(12, 12, 32)
    x = model.add(AddEmbedding(model.value(384), x, model.tensor("places", 1024, 384), "position"))
    x = model.attention(_qkv(model, x, "", heads), heads, cache=ENCODER_ONLY_SLOTS, mask="all", radius=64)
    return model.finish_pooled(x, Pooling("embed", ("mean",), (), 384), spare=lambda _: True)


def open_shapes(device, forward, dtype="BF16", window=None, sinks=0, stored=None, vocab_map=None, **options):
    checkpoint = SimpleNamespace(tensors={}, quantized={}, quant_method=None, lineage=lambda _: [])

    def require(name, shape):
        own = "BF16" if dtype == "MXFP4" and "experts" not in name else dtype
        checkpoint.tensors[name] = SimpleNamespace(shape=shape, dtype=own, read_encoded=own == "MXFP4")

    checkpoint.require = require
    checkpoint.quantized_parts = partial(Checkpoint.quantized_parts, checkpoint)
    checkpoint.read = lambda name: np.full(checkpoint.tensors[name].shape, 9, np.float32)
    checkpoint.size, checkpoint.can_stack = partial(Checkpoint.size, checkpoint), lambda *_, **__: True
    program = forward(Tracer(checkpoint, [window], sinks))
    for name, info in checkpoint.tensors.items() if stored else ():
        groups = np.arange(info.shape[-1]) // 128
        scales = np.ones(len(groups), np.float32) if "int" in stored else None
        checkpoint.quantized[name] = QuantizedMatrix(
            stored, groups[:: -1 if stored == "uint4" else 1], None, None, scales
        )
    with mock.patch.object(CUDAWeights, "load", str), mock.patch.object(GraphExecutor, "warm_up"):
        runner = device.open(Model(program, checkpoint, 0, 0, vocab_map=vocab_map), EngineConfig(**options))
        runner.store.allocate([32])
    return runner


def step_of(rows, **fields):
    """With one layer, only rows that have a sample reach the MLP."""
    samples = [SampleRequest(row) for row in range(sum(fields.get("source_lengths", [])), rows)]
    return Step([1] * rows, [0, rows], [1000], [[list(range(32))]], samples, **fields)


def launch_all(device):
    for options in (
        {"vocab_map": (1, 2, 3) * 10_000},
        {"quantization": "int8", "kv_dtype": "int8"},
        {"quantization": "int4", "kv_dtype": "int4", "window": 512, "sinks": 4},
        {"stored": "uint4", "dtype": "F16"},
        {"stored": "e4m3", "kv_dtype": "fp8"},
        {"stored": "nvfp4"},
        {"stored": "sint8", "dtype": "F16"},
    ):
        runner = open_shapes(device, llama_8b, **options)
        for rows in (1, 512, 64, 256):
            runner.step(step_of(rows))
        runner.step(step_of(8, trees=[[-1] * 8]))
    factors = LoRAFactors(np.zeros((16, 4096), np.float32), np.zeros((4096, 16), np.float32))
    runner.store.copy_block(0, 0, 1, 5)
    runner.step(step_of(1, adapters=[runner.load_adapter(Adapter({"q": factors}, b""))]))

    runner = open_shapes(device, gemma_4b, window=1024)
    for rows in (1, 512):
        runner.step(step_of(rows))

    for forward, options in (
        (gemma4, {}),
        (qwen3_30b, {}),
        (qwen3_30b, {"quantization": "int8"}),
        (qwen3_30b, {"stored": "uint4", "dtype": "F16"}),
        (qwen3_30b, {"stored": "e4m3"}),
        (qwen3_30b, {"stored": "nvfp4"}),
        (gpt_oss_20b, {"dtype": "MXFP4"}),
    ):
        runner = open_shapes(device, forward, **options)
        for rows in (1, 512):
            runner.step(step_of(rows))

    for forward in (nemotron_30b, qwen3_next, lfm2):  # With no attention, their one group is the states.
        runner = open_shapes(device, forward)
        for step in (step_of(1), step_of(512), step_of(8, trees=[[-1] * 4])):
            runner.step(step)
        runner.store.replay(0, 0, [1])
        runner.store.flush()
    # Prefill, decoding, trees and replays get the same bits because they run the same code.
    assert sum(name == "scan" for name, _ in device.launches) == 2

    runner = open_shapes(device, qwen_vl)
    features, positions = np.zeros((1024, 1176), np.float32), np.zeros((1024, 3), np.int32)
    overlay = OverlayRows(
        np.arange(256, dtype=np.int32), runner.encode(EncoderInput(features=features, positions=positions))
    )
    runner.step(step_of(512, overlay=overlay, shifts=positions[:512]))

    runner = open_shapes(device, qwen2_vl_text, kv_dtype="int4")
    for rows in (1, 512):
        runner.step(step_of(rows, shifts=positions[:rows]))

    runner = open_shapes(device, t5_base, dtype="F32", window=128, sinks=4)
    overlay = OverlayRows(np.arange(300, dtype=np.int32), runner.encode(EncoderInput(token_ids=[1] * 300)))
    runner.step(replace(step_of(301, overlay=overlay, source_lengths=[300]), context_lengths=[301]))

    runner = open_shapes(device, small_encoder)
    for rows in (8, 512):
        runner.step(replace(step_of(rows), context_lengths=[rows], samples=[]))


def launch_probes(device):
    """The self-check's shapes are its own, and one that did not compile would shut a sound GPU out."""
    stored = [Storage("F16"), Storage("F32"), Storage("BF16", "MXFP4"), Storage("BF16", "Q8_0")]
    formats = [(each, "none") for each in (*stored, *STORED_KINDS)]
    formats += [(Storage(), quantization) for quantization in ("none", "int8", "int4")]
    wanted = [
        *selection.BASIC_PROBES,
        *(kind(*each) for kind in (probes.ProductProbe, probes.ExpertsProbe) for each in formats),
        *(probes.AttentionProbe(128, 4, name, 64) for name in ("fp16", "int8", "fp8", "int4")),
        *(probes.AttentionProbe(size, 8, "fp16", 32, window=True) for size in (64, 256, 512)),
        probes.AttentionProbe(80, 1, "fp16", 40, mask="all"),
        *(probes.RecurrenceProbe(rule, 128, 128) for rule in ("DeltaNet", "Mamba2")),
        *(probes.ConvolutionProbe(4, False, "silu"), probes.GatedNormProbe(False), probes.GateProbe()),
        *(probes.ProductProbe(quantization=each, adapter=True) for each in ("none", "int4")),
        *(probes.RotationProbe(Storage(), each, step) for each in ("int8", "int4") for step in (16, 32)),
        probes.AttentionProbe(80, 1, "fp16", 40, mask="segment", axes=True),
        probes.AttentionProbe(72, 1, "fp16", 0, mask="cross"),
        probes.AttentionProbe(64, 1, "int8", 0, mask="cross", borrows=True),
        probes.AttentionProbe(128, 7, "int4", 64, key_bias=True, axes=True, query_growth=True),
        probes.AttentionProbe(
            256, 8, "fp16", 128, True, True, norms_values=True, looks_ahead=True, borrows=True
        ),
        probes.AttentionProbe(512, 8, "fp16", 64, norms=True, norms_values=True, keys_are_values=True),
        probes.ExpertsProbe(sigmoid=True, residual=True, gains=True, choice_bias=True),
        *(probes.NormProbe(residual=True), probes.GateProbe("gelu_tanh"), probes.GateProbe(one_column=True)),
        *(probes.ClampProbe(), probes.CopyProbe(), probes.OverlayProbe(), probes.OverlayProbe(adds=True)),
        probes.SamplingProbe(soft_cap=True, vocab_map=True),
    ]
    with mock.patch.object(trial, "_compare", return_value=0), mock.patch.object(trial, "_require_same_bits"):
        for probe in wanted:
            with suppress(trial._Mismatch):  # No kernel has run.
                trial._try(device, probe)


# Every combination of values that one of these groups takes is compiled at least once.
TRAITS = {
    "linear": [
        ("FORMAT", "is_thin"),
        ("GATED", "is_thin"),
        ("OPERAND",),
        ("ACTIVATION",),
        ("deltas",),
        ("chosen",),
        ("SOFT_CAP",),
    ],
    "grouped": [("is_mxfp4", "is_thin"), ("is_float",), ("GATED",), ("LIMIT",), ("is_relu2",)],
    "attend": [
        ("FORMAT",),
        ("is_int8", "partials"),
        ("PADDED", "partials"),
        ("MASK",),
        ("SINKS",),
        ("TREES",),
        ("bias", "has_sinks"),
        ("waves", "partials"),
        ("sink_logits",),
        ("lookahead",),
        ("RADIUS",),
    ],
    "store": [("FORMAT",), ("query_norm",), ("turns",), ("waves",), ("KEYS_ARE_VALUES",), ("GROWTH_PERIOD",)],
    "merge": [("sink_logits",), ("RADIUS",)],
    "embed": [("scales",)],
    "norm": [("KIND",)],
    "gather": [("which_rows",), ("which_columns",), ("factors",), ("under",)],
    "turn": [("shifts",)],
    "route": [("choice_bias",)],
    "gate": [("ONE_COLUMN",)],
    "gated_norm": [("GATES_FIRST",)],
    "convolve": [("GATED",), ("bias",)],
    "scan": [("skip",)],
}
# For time, Blackwell compiles each kernel once. Products and attention also get both kinds of tile, with
# floats and with one or two formats of levels, and the largest heads.
BLACKWELL_FORMATS = {"linear": ("float", "uint4", "rotated4"), "attend": ("fp16", "int8")}
BLACKWELL_TRAITS = {"linear": [("FORMAT", "is_thin")], "attend": [("FORMAT", "partials"), ("is_largest",)]}


def variants(launches, is_blackwell):
    """Few launches that cover the traits, since each takes up to a second to compile."""
    marks = {}
    for key, (_, _, values) in launches.items():
        values = values | {"is_thin": values.get("TILE_ROWS") == 16, "is_int8": values.get("BITS") == 8}
        values["has_sinks"] = bool(values.get("SINKS"))
        values |= {"is_float": values.get("FORMAT") == "float", "is_mxfp4": values.get("FORMAT") == "e2m1"}
        values["is_relu2"] = values.get("ACTIVATION") == "relu2"
        values["is_largest"] = values.get("PADDED") == 512 and not values.get("partials")
        if is_blackwell and key[0] in BLACKWELL_FORMATS and values["FORMAT"] not in BLACKWELL_FORMATS[key[0]]:
            continue
        groups = (BLACKWELL_TRAITS if is_blackwell else TRAITS).get(key[0], [()])
        marks[key] = {(key[0], names, *(str(values[name]) for name in names)) for names in groups}
    missing = set().union(*marks.values())
    while missing:
        best = max(marks, key=lambda key: len(marks[key] & missing))
        missing -= marks[best]
        yield best[0], *launches[best]


def describe(kernel):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    ptx = kernel.asm["ptx"]
    facts = {"tensor_cores": "mma" in ptx, "pipelined": "cp.async" in ptx}
    facts["warp_groups"] = "wgmma" in ptx or "tcgen05.mma" in ptx
    facts["tensor_memory"] = getattr(kernel.metadata, "tmem_size", 0) or 0
    # The neighboring terms of a product that one thread holds, which decides what an instruction adds up.
    facts["terms"] = max([2, *map(int, re.findall(r"kWidth = (\d+)", kernel.asm["ttgir"]))])
    # Older Tritons multiply wrongly where four threads hold more terms than a product has.
    lefts = re.findall(
        r"tt\.dot .*?(\d+)xb?f16, #ttg.dot_op<\{opIdx = 0.*?kWidth = (\d+)", kernel.asm["ttgir"]
    )
    facts["too_shallow"] = any(int(depth) < 4 * int(terms) for depth, terms in lefts)
    return {"shared": kernel.metadata.shared, "registers": registers, "stack": stack, **facts}


def main(capability, everything=False):
    device = Recorder(capability)
    launch_all(device)
    if everything:
        launch_probes(device)
    gc.freeze()  # or Python would search PyTorch's objects over and over
    chosen = [(name, *rest) for (name, _), rest in device.launches.items()]
    for name, source, options, values in (
        chosen if everything else variants(device.launches, capability >= 100)
    ):
        kernel = triton.compile(source, target=device.target, options=options.__dict__)
        constants = {key: str(value) for key, value in values.items() if key.isupper()}
        constants["has_warp_groups"] = device.has_warp_groups
        print(json.dumps({"gpu": capability, "kernel": name, **describe(kernel), **constants}), flush=True)


if __name__ == "__main__":
    os.environ["FLEETWING_GPU_CHECK"] = "off"
    for capability in [int(each) for each in sys.argv[1:] if each != "--all"] or GPUS:
        main(capability, everything="--all" in sys.argv)
    os._exit(0)  # Triton would list all that was frozen as leaked.
