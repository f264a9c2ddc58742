"""Random weights in the shapes of published models, and in a tiny one."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers
from support.random_models import save_random_llama

from fleetwing.config import DEFAULT_MODEL
from fleetwing.models import Model, trace_model
from fleetwing.sources import open_source
from fleetwing.sources.huggingface import HuggingFaceSource


def decoder(
    family: str, vocab: int, width: int, inner: int, layers: int, heads: tuple[int, int, int]
) -> dict[str, Any]:
    sizes = {
        "vocab_size": vocab,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
    }
    named = zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    return {"model_type": family, **sizes, **dict(named), "tie_word_embeddings": False}


HYBRIDS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    },
    "LFM2-1.2B": {
        "model_type": "lfm2",
        "vocab_size": 65536,
        "hidden_size": 2048,
        "intermediate_size": 12288,  # of which the model takes two thirds
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
    },
    "Granite-4.0-H-350M": {
        "model_type": "granitemoehybrid",
        "vocab_size": 100352,
        "hidden_size": 768,
        "intermediate_size": 2048,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "num_hidden_layers": 32,
        "layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)],
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "position_embedding_type": "nope",
        "mamba_n_heads": 48,
        "mamba_d_head": 32,
        "mamba_d_state": 128,
    },
}
TIED = {"tie_word_embeddings": True}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3-0.6B": decoder("qwen3", 151936, 1024, 3072, 28, (16, 8, 128)) | TIED,
    "Llama-3.1-8B": decoder("llama", 128256, 4096, 14336, 32, (32, 8, 128)),
    "Qwen3-30B-A3B": decoder("qwen3_moe", 151936, 2048, 6144, 48, (32, 4, 128))
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
    **{name: HYBRIDS[name] | TIED for name in HYBRIDS},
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
    """Adds bf16 weights and a tokenizer to the folder of a model from `traced`, quickly. Vectors are ones."""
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


def save_for_converter(shape: str, folder: Path) -> Path:
    """Has `transformers` write the model, for llama.cpp. The tokenizer names only the first ids."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=32768)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(open_source(DEFAULT_MODEL).path / name, folder / name)
    if "layer_types" not in SHAPES[shape]:
        return folder
    # The converter knows Granite's layers by their older names, which `transformers` would replace.
    older = json.loads((folder / "config.json").read_text()) | {"layer_types": SHAPES[shape]["layer_types"]}
    del older["model_type"]
    copy = shutil.copytree(folder, folder.with_name(f"{folder.name}-older"), dirs_exist_ok=True)
    (copy / "config.json").write_text(json.dumps(older))
    return Path(copy)


def save_tiny(folder: Path, **settings: object) -> Path:
    """A Llama whose arithmetic costs next to nothing, with the default model's tokenizer."""
    save_random_llama(folder, tokenizer_from=open_source(DEFAULT_MODEL).path, vocab_size=49152, **settings)
    return folder


def _in_bf16(values: np.ndarray) -> np.ndarray:
    return (values.view(np.uint32) >> 16).astype(np.uint16)
