"""Small random vision models, with a tokenizer and a chat template, written without PyTorch.

The tokenizer has a token for each byte, and then the family's special ones.
"""

import itertools
import json

import numpy as np
import tokenizers
from PIL import Image
from safetensors.numpy import save_file
from support.random_models import CONFIG, random_tensors

VOCAB_SIZE = 320
WIDTH = 32  # of the towers
SPECIAL_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<end_of_utterance>"),
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *(f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)),
    *("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"),
    *("<img>", "</img>", "<IMG_CONTEXT>", "<video>"),
    *("<start_of_image>", "<end_of_image>", "<image_soft_token>"),
    *("<|image>", "<image|>", "<|image|>", "<|video|>", "<|audio>", "<audio|>", "<|audio|>"),
]
PHI_4_MARKER = "<|endoftext10|>"
TOKEN_IDS = {token: 256 + index for index, token in enumerate([*SPECIAL_TOKENS, PHI_4_MARKER])}
IMAGE_TEXTS = {
    "smolvlm": "<image>",
    "qwen_vl": "<|vision_start|><|image_pad|><|vision_end|>",
    "internvl": "<IMG_CONTEXT>\n",
    "gemma3": "<start_of_image>",
    "gemma4": "<|image|>",
    "gemma4_unified": "<|image|>",
    "phi4": PHI_4_MARKER,
}
_TEMPLATE = """\
{% for message in messages %}<|im_start|>{{ message.role }}
{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}\
{{ IMAGE if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
# Like Phi-4-multimodal's, it takes only strings.
PHI_4_TEMPLATE = """\
{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}\
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
PHI_4_IMAGES = {
    "crop_size": 32,
    "hd_transform_order": "sub_glb",
    "image_token_compression_cls": "avg_pool_2d",
    "projection_cls": "mlp",
    "use_hd_transform": True,
    "with_learnable_separator": True,
}
_TEXT = CONFIG | {"vocab_size": VOCAB_SIZE, "eos_token_id": TOKEN_IDS["<|im_end|>"]}
_SIGLIP = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 4}


def random_image(width, height, seed=0):
    """Blotches, with fine noise on top, so that both a wrong place and a wrong filter show."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 192, (5, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(coarse) + rng.integers(0, 64, (height, width, 3), np.uint8))


def save_tokenizer(folder, family):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS + [PHI_4_MARKER] * (family == "phi4"))
    tokenizer.save(str(folder / "tokenizer.json"))
    template = _TEMPLATE.replace("IMAGE", json.dumps(IMAGE_TEXTS[family]))
    write_json(folder / "chat_template.json", {"chat_template": template})
    write_json(folder / "tokenizer_config.json", {"eos_token": "<|im_end|>"})
    write_json(folder / "generation_config.json", {"eos_token_id": TOKEN_IDS["<|im_end|>"]})


def write_json(path, content):
    path.write_text(json.dumps(content))


def save_random_smolvlm(folder, *, seed=0, longest_edge=64):
    """Tiles of 32 pixels and 16 tokens. A square picture is 4 and a thumbnail; a wide one, 2 and that."""
    config = {
        "model_type": "idefics3",
        "text_config": _TEXT,
        "vision_config": _SIGLIP,
        "scale_factor": 2,
        "image_token_id": TOKEN_IDS["<image>"],
        "tie_word_embeddings": True,
    }
    tensors = _Tensors(random_tensors(_TEXT, seed), seed, text_prefix="model.text_model.")
    tensors.siglip("model.vision_model")
    tensors.linear("model.connector.modality_projection.proj", _TEXT["hidden_size"], 4 * WIDTH, bias=False)
    settings = {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": 32}}
    return _save(folder, "smolvlm", config, settings, tensors)


def save_random_gemma3(folder, *, seed=0, layers=2):
    """An image is 64 tokens that see each other, and every other layer has a window of 40.

    Its tensors have the names that the published checkpoints do.
    """
    text, width = _TEXT | {"num_hidden_layers": layers}, _TEXT["hidden_size"]
    own = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 40, "sliding_window_pattern": 2}
    config = {
        "model_type": "gemma3",
        "text_config": {k: v for k, v in text.items() if k not in ("model_type", "architectures")} | own,
        "vision_config": _SIGLIP,
        "mm_tokens_per_image": 64,
        "image_token_index": TOKEN_IDS["<image_soft_token>"],
    }
    tensors = _Tensors(random_tensors(text, seed), seed, text_prefix="language_model.model.")
    for layer in (f"language_model.model.layers.{index}" for index in range(layers)):
        blocks = (f"{layer}.{side}_feedforward_layernorm" for side in ("pre", "post"))
        tensors.norms(*blocks, width=width, bias=False)
        tensors.norms(f"{layer}.self_attn.q_norm", f"{layer}.self_attn.k_norm", width=16, bias=False)
    tensors.norms("multi_modal_projector.mm_soft_emb_norm", bias=False)
    tensors |= {name: values - 1 for name, values in tensors.items() if name.endswith("norm.weight")}
    tensors.siglip("vision_tower.vision_model")
    projection = np.random.default_rng(seed).normal(0, WIDTH**-0.5, (WIDTH, width))
    tensors["multi_modal_projector.mm_input_projection_weight"] = projection
    return _save(folder, "gemma3", config, {"size": {"height": 32, "width": 32}}, tensors)


def save_random_qwen_vl(folder, *, version="2.5", seed=0, max_tokens=64):
    """A token for each 8 x 8 pixels, and three-axis positions.

    Version "2.5" has windows in its tower, and "3" adds one of its layers' output to the first text layer's.
    """
    is_3, out = {"2.5": False, "3": True}[version], _TEXT["hidden_size"]
    text = _TEXT | {"head_dim": 16, "rope_scaling": {"rope_type": "default", "mrope_section": [4, 2, 2]}}
    vision = {"hidden_size": WIDTH, "intermediate_size": 48, "depth": 2, "num_heads": 2, "patch_size": 4}
    if is_3:
        vision |= {"deepstack_visual_indexes": [0], "num_position_embeddings": 25}
    else:
        vision |= {"fullatt_block_indexes": [1], "window_size": 16}
    config = {
        "model_type": "qwen3_vl" if is_3 else "qwen2_5_vl",
        "text_config": {k: v for k, v in text.items() if k not in ("model_type", "architectures")},
        "vision_config": vision | {"out_hidden_size": out},
        "image_token_id": TOKEN_IDS["<|image_pad|>"],
        "tie_word_embeddings": True,
    }
    plain = random_tensors(_TEXT | {"attention_bias": not is_3}, seed)
    plain = {name: values for name, values in plain.items() if not name.endswith("o_proj.bias")}
    tensors, tower = _Tensors(plain, seed, text_prefix="model.language_model."), "model.visual"
    tensors.linear(f"{tower}.patch_embed.proj", WIDTH, 3, 2, 4, 4, bias=is_3)
    for index in range(2):
        layer = f"{tower}.blocks.{index}"
        tensors.norms(f"{layer}.norm1", f"{layer}.norm2", bias=is_3)
        tensors.linear(f"{layer}.attn.qkv", 3 * WIDTH, WIDTH)
        tensors.linear(f"{layer}.attn.proj", WIDTH, WIDTH)
        *inward, outward = ("linear_fc1", "linear_fc2") if is_3 else ("gate_proj", "up_proj", "down_proj")
        for name in inward:
            tensors.linear(f"{layer}.mlp.{name}", 48, WIDTH)
        tensors.linear(f"{layer}.mlp.{outward}", WIDTH, 48)
        if is_3:
            attention = f"model.language_model.layers.{index}.self_attn"
            tensors.norms(f"{attention}.q_norm", f"{attention}.k_norm", width=16, bias=False)
    norm, first, second = ("norm", "linear_fc1", "linear_fc2") if is_3 else ("ln_q", "mlp.0", "mlp.2")
    for merger, width in [("merger", WIDTH), ("deepstack_merger_list.0", 4 * WIDTH)][: 1 + is_3]:
        tensors.norms(f"{tower}.{merger}.{norm}", width=width, bias=is_3)
        tensors.linear(f"{tower}.{merger}.{first}", 4 * WIDTH, 4 * WIDTH)
        tensors.linear(f"{tower}.{merger}.{second}", out, 4 * WIDTH)
    if is_3:
        tensors.linear(f"{tower}.pos_embed", 25, WIDTH, bias=False)
    settings = {"patch_size": 4, "merge_size": 2, "min_pixels": 4 * 64, "max_pixels": max_tokens * 64}
    return _save(folder, "qwen_vl", config, settings, tensors)


def save_random_phi4(folder, *, seed=0):
    """Phi-4-multimodal as published, with its vision LoRA. Up to two crops of 16 tokens, and a view."""
    config = {key: value for key, value in _TEXT.items() if key != "architectures"} | {
        "model_type": "phi4mm",
        "vision_config": _SIGLIP,
        "embd_layer": {"image_embd_layer": PHI_4_IMAGES},
        "vision_lora": {"r": 4, "lora_alpha": 1},
    }
    tensors, width = _Tensors(random_tensors(_TEXT, seed), seed, text_prefix="model."), _TEXT["hidden_size"]
    fused = {"self_attn": {"qkv": "qkv", "o": "o"}, "mlp": {"gate_up": ("gate", "up"), "down": ("down",)}}
    for index, block in itertools.product(range(_TEXT["num_hidden_layers"]), fused):
        path = f"model.layers.{index}.{block}"
        for name, parts in fused[block].items():
            weight = np.vstack([tensors.pop(f"{path}.{part}_proj.weight") for part in parts])
            tensors[f"{path}.{name}_proj.base_layer.weight"] = weight
            tensors.linear(f"{path}.{name}_proj.lora_A.vision", 4, weight.shape[1], bias=False)
            tensors.linear(f"{path}.{name}_proj.lora_B.vision", len(weight), 4, bias=False)
    images = "model.embed_tokens_extend.image_embed"
    tensors.siglip(f"{images}.img_processor")
    tensors.linear(f"{images}.img_projection.0", width, WIDTH)
    tensors.linear(f"{images}.img_projection.2", width, width)
    row, view = np.random.default_rng(seed).normal(0, 1, (2, 1, 1, WIDTH))
    tensors |= {f"{images}.sub_GN": row[None], f"{images}.glb_GN": view}
    _save(folder, "phi4", config, {"dynamic_hd": 2}, tensors)
    write_json(folder / "chat_template.json", {"chat_template": PHI_4_TEMPLATE})
    return folder


class _Tensors(dict):
    def __init__(self, text, seed, text_prefix):
        super().__init__({name.replace("model.", text_prefix, 1): values for name, values in text.items()})
        self._rng = np.random.default_rng(seed + 1)

    def linear(self, name, rows, *inputs, bias=True):
        self[f"{name}.weight"] = self._rng.normal(0, 1.3 * np.prod(inputs) ** -0.5, (rows, *inputs))
        if bias:
            self[f"{name}.bias"] = self._rng.normal(0, 0.3, rows)

    def siglip(self, tower):
        self.linear(f"{tower}.embeddings.patch_embedding", WIDTH, 3, 4, 4)
        self.linear(f"{tower}.embeddings.position_embedding", 64, WIDTH, bias=False)
        for layer in (f"{tower}.encoder.layers.{index}" for index in range(2)):
            self.norms(f"{layer}.layer_norm1", f"{layer}.layer_norm2")
            for name in ("q", "k", "v", "out"):
                self.linear(f"{layer}.self_attn.{name}_proj", WIDTH, WIDTH)
            self.linear(f"{layer}.mlp.fc1", 48, WIDTH)
            self.linear(f"{layer}.mlp.fc2", WIDTH, 48)
        self.norms(f"{tower}.post_layernorm")

    def norms(self, *names, width=WIDTH, bias=True):
        for name in names:
            self[f"{name}.weight"] = self._rng.uniform(0.5, 1.5, width)
            if bias:
                self[f"{name}.bias"] = self._rng.normal(0, 0.3, width)


def _save(folder, family, config, settings, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    write_json(folder / "preprocessor_config.json", settings)
    stored = {name: values.astype(np.float16) for name, values in tensors.items()}
    save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    save_tokenizer(folder, family)
    return folder
