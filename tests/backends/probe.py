"""A model traced by hand to be awkward for the kernels: odd sizes, unlike layers, and extreme values."""

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file
from support.quantized_models import (
    fp8,
    fp8_channels,
    int8_channels,
    mixed,
    nvfp4,
    packed,
    save_quantized,
    smoothed,
)
from support.random_models import CONFIG, random_tensors

from fleetwing.ir.ops import Heads
from fleetwing.ir.tracer import Tracer
from fleetwing.models import Model
from fleetwing.models.layers import Normalization
from fleetwing.models.layers.attention import head_norms
from fleetwing.sources.huggingface import HuggingFaceSource

WIDTH, INNER, VOCAB, RADIUS = 72, 88, 150, 40
# Attention's rows are tokens times query heads for each KV head, so only the last reaches every tile height.
HEADS = (Heads(6, 2, 40), Heads(4, 1, 16), Heads(1, 1, 128))

# For each weight format: the checkpoint's type, and the quantization that then leads to it.
FORMATS = {
    "f32": (np.float32, "none"),
    "f16": (np.float16, "none"),
    "bf16": (ml_dtypes.bfloat16, "none"),
    "int8": (np.float32, "int8"),
    "int5": (np.float32, "int5"),
    "int4": (np.float32, "int4"),
}
# The probe in this format is a quantized checkpoint, with every format that holds stored levels.
STORED = "stored"
KV_TYPES = ("fp16", "int16", "int8", "fp8", "int4")


def probe_model(folder, format="f32", heads=HEADS, windows=(None, 70), sink_tokens=3, inner=INNER):
    sizes = {"hidden_size": WIDTH, "intermediate_size": inner, "vocab_size": VOCAB}
    config = CONFIG | sizes | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
    tensors = {}
    for index, (query, kv, size) in enumerate(heads):
        layer = {"num_hidden_layers": 1, "num_attention_heads": query, "num_key_value_heads": kv}
        for name, values in random_tensors(config | layer | {"head_dim": size}, seed=index).items():
            tensors[name.replace("layers.0", f"layers.{index}")] = values
    _add_variants(tensors, heads)
    _add_extremes(tensors)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    dtype = np.float32 if format == STORED else FORMATS[format][0]
    save_file({k: v.astype(dtype) for k, v in tensors.items()}, folder / "model.safetensors")
    if format == STORED:
        save_quantized(folder, folder / STORED, mixed(_stored_scheme), layers=("_proj", "lm_head"))
        folder /= STORED
    checkpoint = HuggingFaceSource(folder).checkpoint()
    return Model(_trace(Tracer(checkpoint, windows, sink_tokens), heads, inner), checkpoint, VOCAB, 2048)


def long_rows_model(folder):
    """Its rows of 19 groups take several chunks of unequal length, and halve unevenly in the rotation."""
    return probe_model(folder, heads=HEADS[1:2], inner=1200)


def _stored_scheme(layer):
    if "layers.1" in layer:
        tools = {
            "o_proj": fp8_channels(),
            "down_proj": fp8({}, (1, 32)),
            "up_proj": nvfp4(),
            "gate_proj": nvfp4(),
        }
        return smoothed(tools.get(layer.rpartition(".")[2], int8_channels()))
    size, actorder = 64 if "layers.0" in layer else 32, "group" if "mlp" in layer else None
    tool = packed(size, symmetric="o_proj" in layer, actorder=actorder, scale_type=np.float16)
    return smoothed(tool) if "down_proj" in layer else tool


def _add_variants(tensors, heads):
    """Layers after the first have what Llama lacks: head norms, a bias on scores, and layer norms."""
    rng = np.random.default_rng(0)
    for index, (query, _, size) in list(enumerate(heads))[1:]:
        layer = f"model.layers.{index}"
        tensors |= {f"{layer}.{name}_norm.weight": rng.uniform(0.5, 1.5, size) for name in "qk"}
        tensors[f"{layer}.distances"] = rng.normal(0, 1, (query, 2 * RADIUS + 1))
        tensors[f"{layer}.post_attention_layernorm.bias"] = rng.normal(0, 0.3, WIDTH)


def _add_extremes(tensors):
    """The rotation turns a lone channel into 64 of equal size. Where a token and a weight row have the same
    one, every product is as large as it can be, and all have one sign: the worst case for a narrow sum."""
    lone = np.eye(WIDTH)[[0, 1, 37, 63, 64]]
    rows = np.concatenate([lone, -lone, np.zeros((1, WIDTH))])
    tensors["model.embed_tokens.weight"][: 2 * len(rows)] = np.concatenate([rows, 1000 * rows])
    tensors["model.embed_tokens.weight"][-1] *= 1e-4  # subnormal in fp16
    for projection in "qkv":
        weight = tensors[f"model.layers.0.self_attn.{projection}_proj.weight"]
        weight[np.linspace(0, len(weight) - 1, len(rows), dtype=int)] = rows  # in both halves of a panel
    tensors["model.layers.0.self_attn.k_proj.bias"][:40] *= 8  # which an integer cache leaves out
    tensors["model.layers.0.mlp.gate_proj.bias"][:2] = (-200, 200)  # beyond the range of exp
    tensors["model.layers.0.mlp.down_proj.weight"][:, 1] /= 200


def _trace(model, layers, inner):
    x = model.embed("model.embed_tokens", VOCAB, WIDTH)
    for index, heads in enumerate(layers):
        model.begin_layer(x)
        layer = f"model.layers.{index}"
        counts = {"q": heads.query, "k": heads.kv, "v": heads.kv}
        qkv = {f"{layer}.self_attn.{name}_proj": count * heads.size for name, count in counts.items()}
        frequencies = tuple(10_000 ** (-channel / heads.size) for channel in range(0, heads.size, 2))
        h = model.norm(x, f"{layer}.input_layernorm", 1e-5)
        norms = bias = None
        if index:
            norms = head_norms(Normalization(model, 1e-6), layer, heads.size)
            bias = model.tensor(f"{layer}.distances", heads.query, 2 * RADIUS + 1)
        h = model.attention(model.linear(h, qkv, bias=True), heads, frequencies, norms=norms, bias=bias)
        x = model.linear(h, {f"{layer}.self_attn.o_proj": WIDTH}, bias=True, residual=x)
        h = model.norm(x, f"{layer}.post_attention_layernorm", 1e-5, kind="layer" if index else "rms")
        widths = {f"{layer}.mlp.{name}_proj": inner for name in ("gate", "up")}
        activation = ("silu", "gelu", "gelu_tanh")[index % 3]
        h = model.linear(h, widths, bias=True, activation=activation, gated=True)
        x = model.linear(h, {f"{layer}.mlp.down_proj": WIDTH}, bias=True, residual=x)
    return model.finish(
        model.norm(x, "model.norm", 1e-5), "lm_head", VOCAB, tied_to=None, spare=lambda _: False
    )


def probe_ids(count):
    """Every token in turn, so that each extreme one comes up."""
    return np.resize(np.random.default_rng(0).permutation(VOCAB), count).tolist()
