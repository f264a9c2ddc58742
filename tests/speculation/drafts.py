"""Random models that write only a few tokens, so that even a random draft is often right."""

import json

import numpy as np
from safetensors.numpy import load_file, save_file
from support.random_models import CONFIG, random_tensors, save_random_llama
from tokenizers import Tokenizer

ALPHABET = "0123456789,]"
VOCAB_SIZE = 49152


def alphabet_ids(folder):
    return sorted(map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, ALPHABET))


def save_narrow_llama(folder, tokenizer_from, **overrides):
    options = {"vocab_size": VOCAB_SIZE, "tie_word_embeddings": False, "mlp_bias": True} | overrides
    save_random_llama(folder, tokenizer_from=tokenizer_from, **options)
    tensors, ids = load_file(folder / "model.safetensors"), alphabet_ids(folder)
    # The last hidden state gets one channel that is always large, and that counts against all other tokens.
    tensors[f"model.layers.{options.get('num_hidden_layers', 2) - 1}.mlp.down_proj.bias"][0] = 15
    tensors["lm_head.weight"][:, 0] = -6
    tensors["lm_head.weight"][ids, 0] = 0
    save_file(tensors, folder / "model.safetensors")
    return folder


def save_random_head(folder, base_folder, token_ids, *, own_embedding=False, **overrides):
    """An EAGLE3 head in the public layout."""
    base = json.loads((base_folder / "config.json").read_text())
    config = base | {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1} | overrides
    config["draft_vocab_size"] = len(token_ids)
    rng, width = np.random.default_rng(1), config["hidden_size"]
    layer = random_tensors(CONFIG | config | {"vocab_size": len(token_ids), "tie_word_embeddings": False}, 1)
    tensors = {
        name.replace("model.layers.0", "midlayer").removeprefix("model."): v for name, v in layer.items()
    }
    del tensors["embed_tokens.weight"]
    if own_embedding:
        tensors["embed_tokens.weight"] = rng.normal(0, 1, (base["vocab_size"], width))
    for projection in "qkv":
        name = f"midlayer.self_attn.{projection}_proj.weight"
        tensors[name] = rng.normal(0, width**-0.5, (len(tensors[name]), 2 * width))
    tensors["fc.weight"] = rng.normal(0, 0.05, (width, 3 * base["hidden_size"]))
    tensors["midlayer.hidden_norm.weight"] = rng.uniform(0.5, 1.5, width)
    tensors = {name: values.astype(np.float16) for name, values in tensors.items()}
    tensors["d2t"] = np.array(token_ids) - np.arange(len(token_ids))
    tensors["t2d"] = np.isin(np.arange(base["vocab_size"]), token_ids)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
    return folder
