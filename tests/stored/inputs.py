"""The model and adapter that the stored answers came from, made again byte for byte.

No library writes them and no random generator fills them, since either may change with its release.
"""

import json
from hashlib import shake_256
from math import prod

import numpy as np

_WIDTH, _INNER = 64, 16384  # The weights pass 4 MiB, from where version 1 read only samples of a file.
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_MERGES = ["t h", "th e", "n o", "y e", "ye s", "o x"]
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save_model(folder):
    vocabulary = [*_SPECIAL, *map(chr, range(33, 127)), "\u0120", "\u010a"]  # printable ASCII, as byte-level
    vocabulary += [merge.replace(" ", "") for merge in _MERGES]
    folder.mkdir()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": _WIDTH,
        "intermediate_size": _INNER,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": len(vocabulary),
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    }
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": t, "special": True, **plain} for i, t in enumerate(_SPECIAL)],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {
            "type": "BPE",
            "vocab": {token: i for i, token in enumerate(vocabulary)},
            "merges": _MERGES,
        },
    }
    _save_json(folder / "config.json", config)
    _save_json(folder / "tokenizer.json", tokenizer)
    _save_json(folder / "tokenizer_config.json", {"eos_token": _SPECIAL[2], "chat_template": _TEMPLATE})
    layer = "model.layers.0"
    shapes = {
        "model.embed_tokens": (len(vocabulary), _WIDTH),
        f"{layer}.input_layernorm": (_WIDTH,),
        f"{layer}.post_attention_layernorm": (_WIDTH,),
        **{f"{layer}.self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"},
        f"{layer}.mlp.gate_proj": (_INNER, _WIDTH),
        f"{layer}.mlp.up_proj": (_INNER, _WIDTH),
        f"{layer}.mlp.down_proj": (_WIDTH, _INNER),
        "model.norm": (_WIDTH,),
        "lm_head": (len(vocabulary), _WIDTH),
    }
    _save_weights(folder / "model.safetensors", shapes)
    return folder


def save_adapter(folder):
    folder.mkdir()
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    _save_json(folder / "adapter_config.json", {"peft_type": "LORA", "r": 4, "lora_alpha": 8})
    shapes = {f"{layer}.lora_A": (4, _WIDTH), f"{layer}.lora_B": (_WIDTH, 4)}
    _save_weights(folder / "adapter_model.safetensors", shapes)
    return folder


def _save_json(path, value):
    path.write_bytes(json.dumps(value).encode())


def _save_weights(path, shapes):
    entries, data = {}, b""
    for name, shape in shapes.items():
        levels = np.frombuffer(shake_256(name.encode()).digest(prod(shape)), np.int8)
        values = (levels / 256).astype("<f2").tobytes()
        offsets = [len(data), len(data) + len(values)]
        entries[f"{name}.weight"] = {"dtype": "F16", "shape": shape, "data_offsets": offsets}
        data += values
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
