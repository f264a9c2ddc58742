"""Random mixtures of experts, and dense Granite, give the numbers of `transformers`."""

import pytest
import torch
from models.checkpoints import differences, save_decoder
from models.oracle import TOLERANCE
from support.targets import BF16_TOLERANCE

GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,
}
FEW = {"num_local_experts": 6, "num_experts_per_tok": 2, "intermediate_size": 40}
QWEN = {"num_experts": 9, "num_experts_per_tok": 3, "moe_intermediate_size": 72, "head_dim": 32}
VARIANTS = {
    "Granite": ("granite", GRANITE | {"tie_word_embeddings": True}),
    "Granite MoE": ("granitemoe", GRANITE | FEW | {"tie_word_embeddings": True}),
    "Granite MoE, shared": ("granitemoeshared", GRANITE | FEW | {"shared_intermediate_size": 48}),
    "Mixtral": ("mixtral", FEW | {"dtype": torch.float16, "sliding_window": 40}),
    "Qwen3 MoE": ("qwen3_moe", QWEN | {"dtype": torch.bfloat16, "norm_topk_prob": True}),
    "Qwen3 MoE, partly dense": ("qwen3_moe", QWEN | {"mlp_only_layers": [1]}),
}


def save(folder, variant):
    model_type, settings = VARIANTS[variant]
    return save_decoder(folder, model_type, **settings)


@pytest.mark.interpreted({"variant": "Granite MoE, shared"}, {"variant": "Qwen3 MoE"})
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches(tmp_path, target, variant):
    of_reference, of_target = differences(tmp_path, save(tmp_path, variant), target=target)
    assert of_reference < TOLERANCE
    dtype = VARIANTS[variant][1].get("dtype")
    # A GPU multiplies in the model's type. fp16 has three more bits than bf16, so an eighth of its error.
    in_fp16 = BF16_TOLERANCE / 8 if dtype == torch.float16 and not target.is_cpu else 0
    assert of_target < target.tolerance(TOLERANCE + in_fp16, dtype == torch.bfloat16)
