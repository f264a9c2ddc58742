"""Every kind of RoPE scaling gives the frequencies, and so the numbers, of `transformers`."""

import numpy as np
import pytest
import transformers
from models.checkpoints import differences, edit_config, save_decoder
from models.oracle import TOLERANCE
from support.random_models import MIXTRAL, save_random_llama
from transformers.models.qwen2.modeling_qwen2 import Qwen2RotaryEmbedding

from fleetwing import ModelError
from fleetwing.models import load_model
from fleetwing.models.layers.rope import ThreeAxes, read_rope, rope_axes, trained_context
from fleetwing.sources.config import ModelConfig

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}


@pytest.mark.parametrize(
    "scaling",
    [
        YARN,
        {"type": "yarn", "factor": 2.5},
        YARN | {"factor": None, "original_max_position_embeddings": 4096},
        YARN | {"factor": 0.5},
        YARN | {"attention_factor": 0.9, "mscale": 2.0, "mscale_all_dim": 1.0},
        YARN | {"mscale": 0.707, "mscale_all_dim": 1.3},
        YARN | {"mscale": 0.707, "mscale_all_dim": 0},
        YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
        YARN | {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
        YARN | {"original_max_position_embeddings": 64},
        {"type": "linear", "factor": 3.0},
        {"type": "dynamic", "factor": 2.0},
    ],
    ids=str,
)
@pytest.mark.parametrize("key", ["rope_scaling", "rope_parameters"])
def test_frequencies_and_gain(scaling, key):
    values = {"rope_theta": 1e6, "max_position_embeddings": 40960}
    oracle = Qwen2RotaryEmbedding(transformers.Qwen2Config(**values, **{key: dict(scaling)}))
    rope = read_rope(ModelConfig(values | {key: scaling}), 128)
    np.testing.assert_allclose(rope.frequencies, oracle.inv_freq, rtol=1e-5)
    assert rope.gain == pytest.approx(oracle.attention_scaling**2)


@pytest.mark.parametrize(
    "scaling", [YARN | {"original_max_position_embeddings": 64}, {"rope_type": "linear", "factor": 3.0}]
)
def test_a_scaled_model_matches_and_an_unscaled_one_would_not(tmp_path, scaling):
    oracle = save_decoder(tmp_path, "qwen2", rope_parameters=scaling | {"rope_theta": 500.0})
    assert max(differences(tmp_path, oracle)) < TOLERANCE
    edit_config(tmp_path, rope_parameters={"rope_theta": 500.0})
    assert min(differences(tmp_path, oracle)) > 10 * TOLERANCE


@pytest.mark.parametrize(
    ("scaling", "context"),
    [
        (YARN, 131072),
        (YARN | {"original_max_position_embeddings": 4096}, 40960),
        ({"type": "linear", "factor": 8.0}, 40960),
        ({"type": "dynamic", "factor": 8.0}, 40960),
    ],
)
def test_only_yarn_lengthens_the_stated_context(scaling, context):
    assert (
        trained_context(ModelConfig({"max_position_embeddings": 40960, "rope_scaling": scaling})) == context
    )


def test_attn_factor_multiplies_yarns_own_factor(tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B's cancels it. `transformers` knows that only as an attention_factor of 1."""
    yarn = YARN | {"original_max_position_embeddings": 64, "rope_theta": 500.0}
    oracle = save_decoder(tmp_path, "qwen3", head_dim=16, rope_parameters=yarn | {"attention_factor": 1.0})
    edit_config(tmp_path, rope_parameters=yarn | {"attn_factor": 0.8782488562869419})
    assert max(differences(tmp_path, oracle)) < TOLERANCE


@pytest.mark.parametrize(
    ("scaling", "same"),
    [
        (YARN | {"attn_factor": 0.5, "attention_factor": 0.9}, YARN | {"attention_factor": 0.9}),
        (YARN | {"attn_factor": 0.5, "apply_yarn_scaling": False}, YARN | {"attention_factor": 0.5}),
        (YARN | {"extrapolation_factor": 0, "attention_factor": 1}, {"type": "linear", "factor": 4.0}),
        ({"type": "dynamic", "alpha": 1000.0}, {"rope_theta": 1e4 * 1000 ** (128 / 126)}),
    ],
    ids=str,
)
def test_keys_that_only_vllm_and_sglang_read(scaling, same):
    actual, expected = (read_rope(ModelConfig({"rope_scaling": each}), 128) for each in (scaling, same))
    assert (*actual.frequencies, actual.gain) == pytest.approx((*expected.frequencies, expected.gain))


@pytest.mark.parametrize(
    "change",
    [MIXTRAL | {"is_causal": False}, {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}],
    ids=str,
)
def test_keys_that_would_change_attention_are_refused(tmp_path, change):
    with pytest.raises(ModelError, match=r"is_causal = false|llama_4_scaling_beta = 0.1"):
        load_model(save_random_llama(tmp_path, **change))


def test_three_axes():
    config = ModelConfig({"rope_scaling": {"type": "mrope", "mrope_section": [4, 2, 1]}})
    assert rope_axes(config, 14, ThreeAxes((16, 24, 24))) == (0, 0, 0, 0, 1, 1, 2)
    assert rope_axes(config, 14, ThreeAxes((24, 20, 20), interleaved=True)) == (0, 1, 2, 0, 1, 0, 0)
    assert rope_axes(ModelConfig({}), 8, ThreeAxes((1, 1, 2))) == (0, 1, 2, 2)
    with pytest.raises(ModelError, match=r"mrope_section.*add up to 8"):
        rope_axes(config, 16, ThreeAxes((16, 24, 24)))
