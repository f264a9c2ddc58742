"""Small random Qwen3.5 and Qwen3-Next models, whose states last for hundreds of tokens."""

import json

import torch
import transformers
from models.checkpoints import SMALL, randomize
from support.random_vision_models import VOCAB_SIZE, save_tokenizer

RECURRENT, FULL = "linear_attention", "full_attention"
ROPE = {"rope_type": "default", "rope_theta": 500.0, "partial_rotary_factor": 0.25}
NEXT = {
    "num_hidden_layers": 4,
    "layer_types": [RECURRENT, FULL, RECURRENT, FULL],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 16,
    "max_position_embeddings": 8192,
    "rope_parameters": ROPE,
}
DENSE = NEXT | {"rope_parameters": ROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
EXPERTS = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}
VARIANTS = {
    "Qwen3.5": ("qwen3_5_text", DENSE),
    "Qwen3.5, experts": ("qwen3_5_moe_text", DENSE | EXPERTS),
    "Qwen3-Next": ("qwen3_next", NEXT | EXPERTS),
}


def randomize_hybrid(model):
    """Only the text model's norms have an offset, and of those not the gated ones."""
    for name, weight in randomize(model, norm_offset=1).named_parameters():
        if name.endswith("linear_attn.norm.weight") or ("visual" in name and "norm" in name):
            weight.data += name.endswith("weight")
        elif name.endswith("A_log"):  # from a half-life of thousands of tokens to one of a few
            weight.data = torch.linspace(-8, -2, len(weight)).roll(1)
        elif name.endswith("conv1d.weight"):
            weight.data.normal_(0, 0.5)
        elif name.endswith("q_norm.weight"):  # Sharper scores would show the rounding of the cache.
            weight.data = (weight.data + 1) * 0.8 - 1
    return model


def save(folder, variant="Qwen3.5", dtype=torch.float32, **changes):
    """Saves a text model with no tokenizer. Returns it in fp32, as the oracle."""
    model_type, settings = VARIANTS[variant]
    settings = json.loads(json.dumps(SMALL | settings | changes))
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = randomize_hybrid(transformers.AutoModelForCausalLM.from_config(config))
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    return model.float()


def save_for_chat(folder, variant="Qwen3.5", **changes):
    """The same with a tokenizer of bytes and a plain template, so that `LLM` opens it."""
    oracle = save(folder, variant, **{"vocab_size": VOCAB_SIZE} | changes)
    save_tokenizer(folder, "qwen_vl")
    return oracle
