"""Random weights in the shapes of published hybrid models, which `peers.py` converts for llama.cpp."""

import json
import shutil
from pathlib import Path
from typing import Any

SHAPES: dict[str, dict[str, Any]] = {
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


def save_random(shape: str, folder: Path) -> Path:
    """Returns the folder to convert. The tokenizer is the default model's. It names only the first ids."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from fleetwing.config import DEFAULT_MODEL
    from fleetwing.sources import open_source

    torch.manual_seed(0)
    config = AutoConfig.for_model(**SHAPES[shape], max_position_embeddings=32768, tie_word_embeddings=True)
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
