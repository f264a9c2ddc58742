"""Random Gemma 4, gpt-oss, Phi, SmolLM3 and Ministral 3 models give the numbers of `transformers`."""

import pytest
import torch
from models.checkpoints import differences, save_decoder
from models.oracle import TOLERANCE
from models.variants import VARIANTS


def save(folder, variant):
    model_type, settings = VARIANTS[variant]
    return save_decoder(folder, model_type, **settings)


@pytest.mark.interpreted({"variant": "SmolLM3"})
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches(tmp_path, target, variant):
    of_reference, of_target = differences(tmp_path, save(tmp_path, variant), target=target)
    print(variant, of_reference, of_target)
    assert of_reference < TOLERANCE
    assert of_target < target.tolerance(TOLERANCE, VARIANTS[variant][1].get("dtype") == torch.bfloat16)
