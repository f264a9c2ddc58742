"""Models traced by hand that use every op of the vision and encoder-decoder families, at odd sizes."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from backends.running import chunks, scattered_table, step_for
from safetensors.numpy import save_file

from fleetwing.backends.step import OverlayRows
from fleetwing.ir.cache_spec import CrossAttentionSpec
from fleetwing.ir.ops import Heads, Linear, Overlay
from fleetwing.ir.tracer import Tracer
from fleetwing.models import Model
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import head_norms
from fleetwing.models.media import EncoderInput
from fleetwing.models.vision.tower import fold
from fleetwing.sources.adapters import Adapter, LoRAFactors
from fleetwing.sources.checkpoint import AssumedCheckpoint
from fleetwing.sources.huggingface import HuggingFaceSource

WIDTH, PATCH, VOCAB, RADIUS = 72, 27, 150, 9
HEADS = Heads(4, 2, 24)
FREQUENCIES = tuple(100 ** (-channel / HEADS.size) for channel in range(0, HEADS.size, 2))


def _attention(model, x, layer, heads=HEADS, **options):
    kv = 0 if options.get("mask") == "cross" else heads.kv
    widths = {
        f"{layer}.{name}": n * heads.size for name, n in {"q": heads.query, "k": kv, "v": kv}.items() if n
    }
    x = model.norm(x, f"{layer}.first", 1e-5)
    return model.attention(model.linear(x, widths), heads, **options)


def _mlp(model, x, layer, activation):
    h = model.linear(
        model.norm(x, f"{layer}.norm", 1e-5, kind="layer"), {f"{layer}.up": 88}, activation=activation
    )
    return model.linear(h, {f"{layer}.down": WIDTH}, bias=True, residual=x)


def vision(model):
    tower = model.branch()
    patches, places = tower.inputs(PATCH, WIDTH)
    x, outputs = tower.linear(patches, {"tower.patch": WIDTH}, bias=True, residual=places), []
    for layer, mask, activation in (("tower.0", "segment", "gelu"), ("tower.1", "all", "quick_gelu")):
        h = _attention(tower, x, layer, frequencies=FREQUENCIES, axes=(1,) * 6 + (2,) * 6, mask=mask)
        x = tower.norm(tower.linear(h, {f"{layer}.o": WIDTH}), f"{layer}.gain", 0, kind="scale", residual=x)
        x = _mlp(tower, x, layer, activation)
        outputs.append(tower.linear(fold(tower, x, 4), {f"{layer}.merge": WIDTH}))

    x = model.add(Overlay(model.value(WIDTH), model.embed("embed", VOCAB, WIDTH, scale=3.0)))
    for layer, window in (("0", 20), ("1", None)):
        model.begin_layer(x)
        norms = head_norms(Normalization(model, 1e-6), layer, HEADS.size)
        options = {"frequencies": FREQUENCIES, "axes": (0, 1, 2) * 4, "scale": 0.3}
        h = _attention(model, x, layer, norms=norms, cache=model.kv_slots(window), **options)
        x = model.norm(model.linear(h, {f"{layer}.o": WIDTH}), f"{layer}.after", 1e-5, residual=x)
        h = model.linear(x, {f"{layer}.gate": 88, f"{layer}.up": 88}, activation="gelu_tanh", gated=True)
        x = model.linear(h, {f"{layer}.down": WIDTH}, residual=x)
        x = model.add(Overlay(model.value(WIDTH), x, WIDTH, adds=True)) if window else x
    return _finish(model, x, encoder=tower.graph(*outputs))


def encoder_decoder(model):
    encoder, source = model.branch(), model.branch()
    bias = model.tensor("distances", HEADS.query, 2 * RADIUS + 1)
    x = encoder.embed("embed", VOCAB, WIDTH)
    x = encoder.linear(
        _attention(encoder, x, "encoder", mask="all", bias=bias), {"encoder.o": WIDTH}, residual=x
    )
    encoded = encoder.graph(encoder.norm(x, "encoder.last", 1e-5))

    [given], x = source.inputs(WIDTH), model.embed("embed", VOCAB, WIDTH)
    for layer in "01":
        cache = model.kv_slots(spec=CrossAttentionSpec)
        source.begin_layer(given)
        _attention(source, given, f"{layer}.cross", HEADS._replace(query=0), cache=cache)
        model.begin_layer(x)
        h = _attention(model, x, layer, bias=bias, cache=cache)
        x = model.linear(h, {f"{layer}.o": WIDTH}, residual=x)
        h = _attention(model, x, f"{layer}.cross", mask="cross", cache=cache)
        x = _mlp(model, model.linear(h, {f"{layer}.cross.o": WIDTH}, residual=x), layer, "relu")
    return _finish(model, x, encoder=encoded, before=(source.graph(name="source"),))


def _finish(model, x, **graphs):
    return model.finish(
        model.norm(x, "last", 1e-5), "head", VOCAB, tied_to=None, spare=lambda _: False, **graphs
    )


def traced_model(folder, forward):
    """Traces once to learn which tensors there are, and makes those up."""
    assumed, rng = AssumedCheckpoint(SimpleNamespace(path=folder)), np.random.default_rng(0)
    forward(Tracer(assumed, [None], 0))
    shapes = {name: tensor.shape for name, tensor in assumed.tensors.items()}

    def values(name, shape):
        if len(shape) == 1:
            return rng.uniform(0.5, 1.5, shape) * (0.01 if name.endswith("rates") else 1)  # A state lasts.
        return rng.normal(0, 1 if name == "distances" else 1.3 * shape[1] ** -0.5, shape)

    (folder / "config.json").write_text("{}")
    save_file({k: values(k, v).astype(np.float32) for k, v in shapes.items()}, folder / "model.safetensors")
    checkpoint = HuggingFaceSource(folder).checkpoint()
    return Model(forward(Tracer(checkpoint, [None], 0)), checkpoint, VOCAB, 2048)


def adapter_for(model):
    rng, layers = np.random.default_rng(1), {}
    for op in (op for graph in model.program.graphs for op in graph.ops if isinstance(op, Linear)):
        for layer, weight in zip(op.modules, op.weights, strict=True):
            outputs, inputs = model.checkpoint.tensors[weight].shape
            factors = rng.normal(0, inputs**-0.5, (3, inputs)), rng.normal(0, 0.2, (outputs, 3))
            layers[layer] = LoRAFactors(*(each.astype(np.float16).astype(np.float32) for each in factors))
    return Adapter(layers, b"adapter")


def encoder_input(model, rows):
    """For the tower, a last row is left over from the folding."""
    rng = np.random.default_rng(rows)
    if model.program.before:
        return EncoderInput(token_ids=rng.integers(0, VOCAB, rows).tolist())
    return EncoderInput(
        features=rng.normal(size=(4 * rows + 1, PATCH + WIDTH)).astype(np.float32),
        positions=rng.integers(0, 30, (4 * rows + 1, 3), np.int32),
        segments=sorted({0, 1, *rng.integers(0, 4 * rows, 5).tolist(), 4 * rows + 1}),
        order=rng.permutation(rows),
    )


def logits_after(runner, model, encoded, ids, sizes=(32,), adapter=-1):
    """The logits of `ids`, which follow the tokens that stand for `encoded`."""
    given = len(encoded)
    ids = [0] * given + ids
    table, logits = scattered_table(len(ids)), []
    shifts = np.random.default_rng(2).integers(-20, 20, (len(ids), 3), np.int32)
    runner.store.allocate([len(table)] * len(runner.store.groups))
    for chunk, end in chunks(ids, sizes):
        start = end - len(chunk)
        step, values = step_for(runner, chunk, end, table), encoded[start:end]
        step = replace(
            step, samples=step.samples[len(values) :], adapters=[adapter], shifts=shifts[start:end]
        )
        step.overlay = OverlayRows(np.arange(len(values), dtype=np.int32), values) if len(values) else None
        step.source_lengths = [given] if model.program.before else []
        logits += list(runner.logits(step))
    return np.array(logits)
