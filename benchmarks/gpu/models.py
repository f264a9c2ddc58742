"""Random bf16 weights in the shapes of real models, written quickly and without `transformers`."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from benchmarks.shared.hybrid_shapes import SHAPES as HYBRIDS
from fleetwing.models import Model, trace_model
from fleetwing.sources.huggingface import HuggingFaceSource


def decoder(
    family: str, vocab: int, width: int, inner: int, layers: int, heads: tuple[int, int, int]
) -> dict:
    sizes = {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
    }
    named = zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    return {"model_type": family, **sizes, **dict(named), "tie_word_embeddings": False}


TIED = {"tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": decoder("qwen3", 151936, 1024, 3072, 28, (16, 8, 128)) | TIED,
    "Llama-3.1-8B": decoder("llama", 128256, 4096, 14336, 32, (32, 8, 128)),
    "Qwen3-30B-A3B": decoder("qwen3_moe", 151936, 2048, 6144, 48, (32, 4, 128))
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    **{name: HYBRIDS[name] | TIED for name in ("Qwen3.5-0.8B", "LFM2-1.2B")},
}
_POOL = 4_194_319  # random weights, which repeat. It is prime, so no two rows are alike.


def traced(name: str, folder: Path, layers: int) -> Model:
    """Writes the config with at most so many layers, and gives the model that it describes."""
    settings = SHAPES[name] | {"max_position_embeddings": 32768}
    settings["num_hidden_layers"] = layers = min(settings["num_hidden_layers"], layers)
    if "full_attn_idxs" in settings:
        settings["full_attn_idxs"] = [index for index in settings["full_attn_idxs"] if index < layers]
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(settings))
    return trace_model(HuggingFaceSource(folder), from_config=True)


def stored_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in model.checkpoint.tensors.items() if not tensor.parents}


def weight_bytes(model: Model) -> int:
    return 2 * sum(map(math.prod, stored_shapes(model).values()))


def save_random(model: Model) -> None:
    """Adds weights and a tokenizer to the folder of a model from `traced`. Vectors are all ones."""
    folder, shapes, header, end = model.source.path, stored_shapes(model), {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    pool = np.tile(_in_bf16(0.02 * random.standard_normal(_POOL, np.float32)), 2)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for shape in shapes.values():
            size, source = math.prod(shape), pool[random.integers(_POOL) :][:_POOL]
            source = _in_bf16(np.ones(size, np.float32)) if len(shape) == 1 else source
            file.writelines(source[: size - done] for done in range(0, size, len(source)))
    words = {f"t{index}": index for index in range(model.vocab_size)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "t0"))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def _in_bf16(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16)
