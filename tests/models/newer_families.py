"""Settings for small models of the newer families. Prompts of 150 tokens reach beyond their windows."""

import torch
from models.checkpoints import save_decoder

SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA_4 = {
    "head_dim": 16,
    "global_head_dim": 32,
    "sliding_window": 40,
    "layer_types": [SLIDING, SLIDING, FULL],
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 100.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0},
    },
}
SHARED_KV = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
PER_LAYER_INPUTS = {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": 256}
GEMMA_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 6,
    "top_k_experts": 2,
    "moe_intermediate_size": 40,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 16.0, "original_max_position_embeddings": 32}
GPT_OSS = {
    "head_dim": 16,
    "intermediate_size": 96,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 40,
    "swiglu_limit": 1.5,
    "max_position_embeddings": 512,
    "rope_parameters": YARN | {"truncate": False, "factor": 2.0, "original_max_position_embeddings": 256},
}
PHI = {"pad_token_id": 0, "eos_token_id": 2}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 500.0,
    "partial_rotary_factor": 0.75,
    "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5],
    "long_factor": [1.2, 2.0, 3.0, 5.0, 8.0, 13.0],
}
PHI_MINI = PHI | {
    "rope_parameters": LONGROPE,
    "original_max_position_embeddings": 160,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": True,
}
SMOLLM3 = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "no_rope_layer_interval": 2}
MINISTRAL = {
    "head_dim": 24,
    "max_position_embeddings": 512,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.2},
}
VARIANTS = {
    "Gemma 4, small": ("gemma4_text", GEMMA_4 | SHARED_KV | PER_LAYER_INPUTS),
    "Gemma 4, experts": ("gemma4_text", GEMMA_4 | GEMMA_EXPERTS),
    "Gemma 4, wide heads": (
        "gemma4_text",
        GEMMA_4 | {"dtype": torch.bfloat16, "global_head_dim": 512, "attention_bias": True},
    ),
    "gpt-oss": ("gpt_oss", GPT_OSS | {"dtype": torch.bfloat16}),
    "Phi-3": ("phi3", PHI | {"sliding_window": 47}),
    "Phi-4-mini": ("phi3", PHI_MINI),
    "SmolLM3": ("smollm3", SMOLLM3 | {"dtype": torch.bfloat16}),
    "SmolLM3, sliding": ("smollm3", SMOLLM3 | {"use_sliding_window": True, "sliding_window": 50}),
    "Ministral 3": ("ministral3", MINISTRAL),
}


def save(folder, variant, **changes):
    model_type, settings = VARIANTS[variant]
    return save_decoder(folder, model_type, **settings | changes)
