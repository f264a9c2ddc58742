"""Small random models of LFM2, Granite 4 and Nemotron-H. Their slowest states last thousands of tokens."""

import json
import math

import torch
import transformers
from models.checkpoints import SMALL, randomize

CONV, MAMBA, FULL = "conv", "linear_attention", "full_attention"
CONTEXT = {"max_position_embeddings": 8192}
LFM2 = CONTEXT | {"layer_types": [CONV, FULL, CONV], "intermediate_size": 170, "block_multiple_of": 32}
LFM2_MOE = CONTEXT | {
    "layer_types": [CONV, FULL, CONV],
    "num_dense_layers": 1,
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}
GRANITE = CONTEXT | {
    "layer_types": [MAMBA, FULL, MAMBA],
    "position_embedding_type": "nope",
    "tie_word_embeddings": True,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 96,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}
GRANITE_MOE = GRANITE | {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 32}
NEMOTRON = CONTEXT | {
    "num_hidden_layers": 5,
    "hybrid_override_pattern": "M-*M-",
    "head_dim": 32,
    "mamba_num_heads": 4,
    "mamba_head_dim": 32,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 32,
}
NEMOTRON_MOE = NEMOTRON | {
    "hybrid_override_pattern": "ME*ME",
    "n_routed_experts": 6,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
}
# Laid out as the published models are.
VARIANTS = {
    "LFM2": ("lfm2", LFM2),
    "LFM2, experts": ("lfm2_moe", LFM2_MOE),
    "Granite 4": ("granitemoehybrid", GRANITE),
    "Granite 4, experts": ("granitemoehybrid", GRANITE_MOE),
    "Nemotron-H": ("nemotron_h", NEMOTRON),
    "Nemotron-H, experts": ("nemotron_h", NEMOTRON_MOE),
    "Nemotron-H, latent experts": ("nemotron_h", NEMOTRON_MOE | {"moe_latent_size": 32}),
}


def save(folder, variant, dtype=torch.float32, **changes):
    """Saves a config and weights, but no tokenizer. Returns the model in fp32, as the oracle."""
    model_type, settings = VARIANTS[variant]
    config = transformers.AutoConfig.for_model(
        model_type, **json.loads(json.dumps(SMALL | settings | changes))
    )
    model = randomize(transformers.AutoModelForCausalLM.from_config(config))
    for name, weight in model.state_dict().items():
        if name.endswith("A_log"):
            weight.copy_(torch.linspace(math.log(0.003), math.log(3), len(weight)))
        elif name.endswith("dt_bias"):
            weight.uniform_(-3, -1)
        elif name.endswith(".D"):
            weight.uniform_(0.5, 1.5)
        elif name.endswith(("conv.weight", "conv1d.weight")):
            weight.normal_(0, 0.4)
        elif name.endswith(("expert_bias", "correction_bias")):
            weight.normal_(0, 0.1)
        elif name.endswith(("in_proj.weight", "up_proj.weight", "experts.up_proj")):
            weight *= 0.7  # Their outputs are multiplied by each other, or squared.
    for weight in model.parameters():  # `model.to` would round the rotary frequencies too.
        weight.data = weight.data.to(dtype)
    model.save_pretrained(folder)
    return model.float()
