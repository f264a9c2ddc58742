"""Random Qwen, Mistral and Gemma models that `transformers` builds and saves give its numbers."""

import numpy as np
import pytest
import torch
import transformers
from backends.running import chunks, cpu_runner, log_softmax, random_ids, step_for
from models.checkpoints import SMALL, differences, edit_config, randomize, save_decoder
from models.oracle import TOLERANCE
from safetensors.numpy import load_file, save_file
from support.random_adapters import save_peft_adapter

from fleetwing import ConfigError, ModelError
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.models import load_model

SLIDING = {"use_sliding_window": True, "sliding_window": 40}
LINEAR = {"rope_type": "linear", "factor": 8.0}
GEMMA = {
    "head_dim": 24,
    "query_pre_attn_scalar": 14,
    "sliding_window": 40,
    "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": LINEAR | {"rope_theta": 5000.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
# The prompts are 150 tokens long, so they reach far beyond these windows.
VARIANTS = {
    "Qwen2": ("qwen2", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
    "Qwen2, sliding": ("qwen2", SLIDING | {"max_window_layers": 1}),
    "Qwen3": ("qwen3", {"dtype": torch.bfloat16, "head_dim": 128, "tie_word_embeddings": True}),
    "Qwen3, sliding": ("qwen3", SLIDING | {"max_window_layers": 0, "head_dim": 22, "attention_bias": True}),
    "Mistral": ("mistral", {"dtype": torch.float16, "sliding_window": None, "head_dim": 32}),
    "Mistral, sliding": ("mistral", {"sliding_window": 33}),
    "Gemma 3": ("gemma3_text", GEMMA),
    "Gemma 3, wide heads": (
        "gemma3_text",
        {"dtype": torch.bfloat16, "num_hidden_layers": 7, "num_key_value_heads": 1, "sliding_window": 64},
    ),
}


def save(folder, variant):
    model_type, settings = VARIANTS[variant]
    return save_decoder(folder, model_type, **settings)


def windows_of(folder, *options):
    return [(op.window, op.sink_tokens) for op in load_model(folder, *options).program.cached_attention]


@pytest.mark.interpreted({"variant": "Gemma 3"}, {"variant": "Qwen2"})
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches(tmp_path, target, variant):
    of_reference, of_target = differences(tmp_path, save(tmp_path, variant), target=target)
    assert of_reference < TOLERANCE
    assert of_target < target.tolerance(TOLERANCE, VARIANTS[variant][1].get("dtype") == torch.bfloat16)


@pytest.mark.parametrize(
    ("variant", "older"),
    [
        ("Qwen2", {"sliding_window": 32, "use_sliding_window": False, "max_window_layers": 1}),
        ("Qwen2, sliding", {}),
        ("Qwen3, sliding", {"rope_scaling": None}),
        ("Mistral, sliding", {}),
        (
            "Gemma 3",
            {
                "rope_theta": 5000,
                "rope_scaling": LINEAR,
                "rope_local_base_freq": 100,
                "sliding_window_pattern": 2,
            },
        ),
        ("Gemma 3, wide heads", {"rope_theta": None}),
    ],
)
def test_the_spelling_of_transformers_4_means_the_same(tmp_path, variant, older):
    save(tmp_path, variant)
    expected = load_model(tmp_path).program
    edit_config(tmp_path, remove=["rope_parameters", "layer_types"], **{"rope_theta": 10000} | older)
    assert load_model(tmp_path).program == expected


@pytest.mark.parametrize(
    ("variant", "mistake"),
    [
        ("Qwen2, sliding", {"sliding_window": 41}),
        ("Qwen2, sliding", {"layer_types": None, "max_window_layers": 2}),
        ("Qwen3", {"rms_norm_eps": 0.01}),
        ("Mistral, sliding", {"sliding_window": 32}),
        ("Gemma 3", {"query_pre_attn_scalar": 16}),
        ("Gemma 3", {"hidden_activation": "silu"}),
        ("Gemma 3", {"rope_scaling": LINEAR | {"factor": 7.0, "rope_theta": 5000.0}}),
    ],
)
def test_these_models_would_show_a_small_mistake(tmp_path, variant, mistake):
    oracle = save(tmp_path, variant)
    edit_config(tmp_path, **mistake)
    assert min(differences(tmp_path, oracle)) > 5 * TOLERANCE


def test_mistral_has_a_window_unless_its_config_says_null(tmp_path):
    save(tmp_path, "Mistral")
    assert windows_of(tmp_path) == [(None, 0)] * 3
    edit_config(tmp_path, remove=["sliding_window"])
    assert windows_of(tmp_path) == [(transformers.MistralConfig().sliding_window, 0)] * 3


@pytest.fixture
def gemma_with_tower(tmp_path):
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = SMALL | {
        "sliding_window": 40,
        "num_hidden_layers": 6,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    }
    text["rope_scaling"] = LINEAR
    config = transformers.Gemma3Config(
        text_config=dict(text),
        vision_config=tower | {"image_size": 28, "patch_size": 14},
        mm_tokens_per_image=4,
    )
    oracle = randomize(transformers.Gemma3ForConditionalGeneration(config), norm_offset=1)
    oracle.save_pretrained(tmp_path)
    # As published: only what differs from the defaults.
    sparse = {key: value for key, value in text.items() if not key.endswith("_heads")}
    edit_config(tmp_path, remove=["tie_word_embeddings"], text_config=sparse)
    return oracle


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_gemma_with_a_tower_runs_as_a_text_model(tmp_path, gemma_with_tower, prefix):
    file = tmp_path / "model.safetensors"
    tensors = {name.replace("language_model.model.", prefix): t for name, t in load_file(file).items()}
    assert f"{prefix}norm.weight" in tensors
    save_file(tensors, file)
    assert load_model(tmp_path).trained_context == 131072
    assert max(differences(tmp_path, gemma_with_tower)) < TOLERANCE


def test_an_adapter_may_name_layers_unlike_the_weights_and_reach_an_unread_tower(tmp_path, gemma_with_tower):
    oracle = save_peft_adapter(tmp_path, tmp_path / "adapter", spread=0.03)
    names = load_file(tmp_path / "adapter" / "adapter_model.safetensors")
    assert any("vision_tower" in name for name in names)
    assert max(differences(tmp_path, oracle, tmp_path / "adapter")) < TOLERANCE
    assert min(differences(tmp_path, oracle)) > 5 * TOLERANCE


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping = 50.0.*soft-capping"),
        ({"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0.*soft-capping"),
        ({"use_bidirectional_attention": "vision"}, "use_bidirectional_attention"),
        ({"layer_types": ["full_attention"]}, "layer_types.*3 layers"),
        ({"layer_types": ["chunked_attention"] * 3}, "layer_types.*chunked_attention"),
        ({"sliding_window": 0}, "sliding_window = 0"),
    ],
)
def test_what_gemma_would_get_wrong_is_refused(tmp_path, change, named):
    save(tmp_path, "Gemma 3")
    edit_config(tmp_path, **change)
    with pytest.raises(ModelError, match=named):
        load_model(tmp_path)


def test_a_window_that_is_asked_for_narrows_those_of_the_model(tmp_path):
    save(tmp_path, "Gemma 3")
    assert windows_of(tmp_path) == [(40, 0), (None, 0), (40, 0)]
    assert windows_of(tmp_path, [64], 4) == [(40, 0), (64, 4), (40, 0)]
    assert windows_of(tmp_path, [40], 4) == [(40, 4)] * 3
    assert windows_of(tmp_path, [32, 0]) == [(32, 0), (None, 0), (32, 0)]
    with pytest.raises(ConfigError, match=r"changes nothing.*\(40\)"):
        load_model(tmp_path, [64, 0], 4)


def test_layers_with_one_window_may_differ_in_their_sinks(tmp_path):
    save(tmp_path, "Gemma 3")
    assert windows_of(tmp_path, [0, 40], 4) == [(40, 0), (40, 4), (40, 0)]
    model, logits = load_model(tmp_path, [0, 40], 4), []
    ids = random_ids(model, 100)
    for runner in ReferenceRunner(model), cpu_runner(model):
        assert [(group.spec.sink_tokens, group.layers) for group in runner.store.groups] == [(0, 2), (4, 1)]
        runner.store.allocate([4, 4])
        steps = (step_for(runner, *chunk, [2, 0, 3, 1]) for chunk in chunks(ids, [29, 1]))
        logits.append(log_softmax(np.concatenate([*map(runner.logits, steps)])))
    assert np.abs(logits[0] - logits[1]).max() < TOLERANCE
