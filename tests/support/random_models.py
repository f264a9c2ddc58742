"""Small random Llama folders, written without PyTorch so that they are quick to make."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
MIXTRAL = {
    "architectures": ["MixtralForCausalLM"],
    "model_type": "mixtral",
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
}


def random_tensors(config, seed=0):
    """Weights large enough that a wrong mask, position or norm changes the logits plainly."""
    rng = np.random.default_rng(seed)
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    query, kv = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    tensors = {}

    def linear(name, rows, columns, bias=False, gain=1.0):
        tensors[f"{name}.weight"] = rng.normal(0, gain * columns**-0.5, (rows, columns))
        if bias:
            tensors[f"{name}.bias"] = rng.normal(0, 0.3, rows)

    linear("model.embed_tokens", config["vocab_size"], width, gain=2.0)
    if not config["tie_word_embeddings"]:
        linear("lm_head", config["vocab_size"], width, gain=2.0)
    tensors["model.norm.weight"] = rng.uniform(0.5, 1.5, width)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        for norm in ("input_layernorm", "post_attention_layernorm"):
            tensors[f"{layer}.{norm}.weight"] = rng.uniform(0.5, 1.5, width)
        for name, shape in {
            "q": (query, width),
            "k": (kv, width),
            "v": (kv, width),
            "o": (width, query),
        }.items():
            linear(f"{layer}.self_attn.{name}_proj", *shape, config.get("attention_bias"), gain=1.3)
        if experts := config.get("num_local_experts"):
            linear(f"{layer}.mlp.gate", experts, width)
        for block in [f"mlp.experts.{n}" for n in range(experts)] if experts else ["mlp"]:
            modules = ("w1", "w3", "w2") if experts else ("gate_proj", "up_proj", "down_proj")
            for name, shape in zip(modules, [(inner, width), (inner, width), (width, inner)], strict=True):
                linear(f"{layer}.{block}.{name}", *shape, config.get("mlp_bias"))
    return tensors


def save_random_llama(folder, *, tokenizer_from=None, dtype=np.float16, seed=0, **overrides):
    config = CONFIG | overrides
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: values.astype(dtype) for name, values in random_tensors(config, seed).items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    if tokenizer_from:
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            shutil.copyfile(tokenizer_from / name, folder / name)
    return folder
