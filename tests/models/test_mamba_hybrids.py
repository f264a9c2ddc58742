"""Random LFM2, Granite 4 and Nemotron-H models give the numbers of `transformers`."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from backends.running import (
    chunks,
    cpu_runner,
    feed,
    fill,
    log_softmax,
    random_ids,
    scattered_table,
    step_for,
)
from models.checkpoints import differences, edit_config
from models.mamba_hybrids import FULL, VARIANTS, save
from models.oracle import TOLERANCE, SameTies, oracle_logprobs, with_router_taps
from models.test_expert_checkpoints import with_values
from safetensors.torch import load_file, save_file
from support.quantized_models import fp8_channels, packed, save_quantized
from support.random_adapters import save_peft_adapter
from support.random_vision_models import VOCAB_SIZE, save_tokenizer

from fleetwing import LLM, ModelError, SamplingParams
from fleetwing.models import load_model, trace_model
from fleetwing.models.adapters import read_adapter
from fleetwing.sources.huggingface import HuggingFaceSource

ONE_OF_EACH = ["LFM2", "LFM2, experts", "Granite 4, experts", "Nemotron-H, latent experts"]


@pytest.fixture(scope="module")
def originals():
    return {}


@pytest.fixture
def saved(originals, tmp_path, tmp_path_factory):
    """Copies a variant to `tmp_path`, and gives its oracle."""

    def copy(variant):
        if variant not in originals:
            folder = tmp_path_factory.mktemp("model")
            originals[variant] = folder, save(folder, variant, vocab_size=VOCAB_SIZE)
            save_tokenizer(folder, "qwen_vl")
        shutil.copytree(originals[variant][0], tmp_path, dirs_exist_ok=True)
        return originals[variant][1]

    return copy


def edit_tensors(path, change):
    save_file(change(load_file(path)), path, {"format": "pt"})


@pytest.mark.interpreted({"variant": "Nemotron-H, latent experts"})
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches(tmp_path, saved, target, variant):
    assert max(differences(tmp_path, saved(variant), target=target)) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("LFM2", {"conv_bias": True, "conv_L_cache": 5, "block_ffn_dim_multiplier": 0.7, "norm_eps": 0.05}),
        ("LFM2", {"block_auto_adjust_ff_dim": False, "tie_embedding": False, "dtype": torch.bfloat16}),
        (
            "LFM2, experts",
            {
                "use_expert_bias": False,
                "norm_topk_prob": False,
                "routed_scaling_factor": 1.5,
                "num_dense_layers": 0,
            },
        ),
        ("Granite 4", {"layer_types": [FULL] * 3, "position_embedding_type": "rope", "mamba_d_state": 7}),
        (
            "Granite 4",
            {
                "mamba_n_groups": 2,
                "mamba_expand": 3,
                "mamba_n_heads": 4,
                "mamba_d_conv": 2,
                "hidden_act": "gelu",
            }
            | {"mamba_proj_bias": True, "mamba_conv_bias": False, "attention_bias": True}
            | {"time_step_limit": [0.1, 0.2], "rms_norm_eps": 0.05, "position_embedding_type": "rope"},
        ),
        (
            "Nemotron-H, latent experts",
            {"use_bias": True, "mlp_bias": True, "use_conv_bias": False, "norm_topk_prob": False}
            | {"mlp_hidden_act": "silu", "mamba_hidden_act": "relu", "mamba_head_dim": 80, "conv_kernel": 3}
            | {"time_step_limit": [0.1, math.inf], "layer_norm_epsilon": 0.05},
        ),
    ],
)
def test_other_settings_are_honoured(tmp_path, variant, settings):
    assert max(differences(tmp_path, save(tmp_path, variant, **settings))) < TOLERANCE


@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_a_long_prompt_matches_and_would_show_a_lost_state(tmp_path, saved, variant):
    """A convolution remembers only a few tokens, so LFM2 loses its state later."""
    oracle, model = saved(variant), with_router_taps(load_model(tmp_path))
    runner, ids, table = cpu_runner(model), random_ids(model, 3000), scattered_table(3000)
    lost_at, logits, scores = len(ids) - (2 if "LFM2" in variant else 200), [], []
    runner.store.allocate([len(table)] * 2)
    for chunk, context in chunks(ids, [32, 1, 23]):
        logits.append(runner.logits(step_for(runner, chunk, context, table)))
        scores += [runner.taps(len(chunk))] if model.program.taps else []
    with SameTies(model, scores):
        expected = oracle_logprobs(oracle, ids)
    assert np.abs(log_softmax(np.concatenate(logits)) - expected).max() < TOLERANCE

    fill(runner, ids[:lost_at], table)
    runner.store.import_blocks(1, table[:1], np.zeros_like(runner.store.export_blocks(1, table[:1])))
    assert (
        np.abs(log_softmax(feed(runner, ids, table, start=lost_at))[-1] - expected[-1]).max() > 5 * TOLERANCE
    )


@pytest.mark.parametrize("variant", ONE_OF_EACH)
def test_the_default_format_stays_close(tmp_path, saved, variant):
    oracle, prompt = saved(variant), list(range(40, 140))
    with LLM(tmp_path, threads=1) as llm:
        [result] = llm.generate(prompt, SamplingParams(max_tokens=40, ignore_eos=True, logprobs=0, seed=0))
    ids, scores = result.outputs[0].token_ids, result.outputs[0].logprobs
    expected = oracle_logprobs(oracle, prompt + ids)[len(prompt) - 1 : -1][range(40), ids]
    assert 0.001 < np.median(np.abs(scores - expected)) < 0.1  # Above 0.001, it was indeed rounded.


@pytest.mark.parametrize(
    ("variant", "layers"),
    [
        ("LFM2", "in_proj out_proj q_proj k_proj v_proj w1 w2 w3"),
        ("Granite 4, experts", "in_proj out_proj q_proj o_proj input_linear output_linear"),
        # PEFT refuses this family's out_proj.
        ("Nemotron-H, latent experts", "in_proj v_proj up_proj down_proj fc1_latent_proj fc2_latent_proj"),
    ],
)
def test_adapters_match_peft(tmp_path, saved, variant, layers):
    plain, adapter = saved(variant), tmp_path / "adapter"
    tuned = save_peft_adapter(tmp_path, adapter, spread=0.03, target_modules=layers.split())
    assert np.abs(oracle_logprobs(tuned, [1, 2, 3]) - oracle_logprobs(plain, [1, 2, 3])).max() > 5 * TOLERANCE
    assert max(differences(tmp_path, tuned, adapter)) < TOLERANCE


def test_an_adapter_may_name_nemotron_as_published(tmp_path, saved):
    saved("Nemotron-H")
    save_peft_adapter(tmp_path, adapter := tmp_path / "adapter", target_modules=["in_proj", "up_proj"])
    expected = read_adapter(adapter, model := load_model(tmp_path)).layers
    edit_tensors(
        adapter / "adapter_model.safetensors",
        lambda tensors: {name.replace("model.layers", "backbone.layers"): t for name, t in tensors.items()},
    )
    assert len(expected) == 4
    np.testing.assert_equal(read_adapter(adapter, model).layers, expected)


@pytest.mark.parametrize("variant", ONE_OF_EACH[1:])
def test_the_layout_that_transformers_has_in_memory(tmp_path, saved, variant):
    oracle = saved(variant)
    assert not any(name.endswith("experts.down_proj") for name in load_file(tmp_path / "model.safetensors"))
    oracle.save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.down_proj") for name in load_file(tmp_path / "model.safetensors"))
    assert max(differences(tmp_path, oracle)) < TOLERANCE


@pytest.mark.parametrize("tool", [packed(32), fp8_channels()], ids=["4 bits", "fp8"])
def test_a_quantized_checkpoint_keeps_its_values(tmp_path, tmp_path_factory, saved, tool):
    saved("Nemotron-H, experts")
    values = save_quantized(tmp_path, quantized := tmp_path_factory.mktemp("quantized"), tool)
    assert any(".in_proj." in name for name in load_model(quantized).checkpoint.quantized)
    oracle = with_values(tmp_path, quantized / "plain", values)
    assert max(differences(quantized, oracle)) < TOLERANCE


def test_a_prediction_head_is_no_extra_tensor(tmp_path, saved):
    saved("Nemotron-H")
    expected, head = load_model(tmp_path).program, {"mtp.layers.0.enorm.weight": torch.ones(64)}
    edit_tensors(tmp_path / "model.safetensors", lambda tensors: tensors | head)
    assert load_model(tmp_path).program == expected


@pytest.mark.parametrize(
    ("variant", "published"),
    [
        (
            "LFM2",
            {"layer_types": None, "full_attn_idxs": [1], "rope_parameters": None, "rope_theta": 1e6}
            | {
                "intermediate_size": 1,
                "block_ff_dim": 170,
                "tie_word_embeddings": False,
                "tie_embedding": True,
            },
        ),
        ("LFM2", {"block_ffn_dim_multiplier": None, "intermediate_size": 193, "block_multiple_of": 256}),
        ("Granite 4", {"layer_types": ["mamba", "attention", "mamba"], "mamba_d_head": "auto"}),
        ("Granite 4", {"layer_types": None, "layers_block_type": ["mamba", "attention", "mamba"]}),
        (
            "Nemotron-H",
            {
                "layers_block_type": None,
                "hybrid_override_pattern": "M-*M-",
                "time_step_limit": [0.0, math.inf],
            }
            | {"head_dim": None, "attention_head_dim": 32, "n_groups": 8, "mamba_n_groups": 2},
        ),
        ("Nemotron-H, experts", {"layers_block_type": ["mamba", "moe", "attention", "mamba", "moe"]}),
        ("Nemotron-H, experts", {"n_group": 2, "topk_group": 2}),
    ],
)
def test_other_spellings_mean_the_same(tmp_path, saved, variant, published):
    saved(variant)
    expected = load_model(tmp_path).program
    edit_config(tmp_path, **published)
    assert load_model(tmp_path).program == expected


@pytest.mark.parametrize(
    ("model_type", "layers"),
    [
        ("lfm2", {"full_attn_idxs": [1]}),
        ("lfm2_moe", {"layer_types": ["conv", FULL, "conv"], "moe_intermediate_size": 32}),
        ("granitemoehybrid", {"layer_types": ["mamba", "attention", "mamba"]}),
        (
            "nemotron_h",
            {
                "hybrid_override_pattern": "M*E-",
                "moe_intermediate_size": 8,
                "moe_shared_expert_intermediate_size": 8,
            },
        ),
    ],
)
def test_absent_keys_have_the_defaults_of_transformers(tmp_path, model_type, layers):
    sizes = {"vocab_size": 256, "hidden_size": 1024, "intermediate_size": 64, "num_attention_heads": 16}
    sizes |= {"num_hidden_layers": 3} | layers
    transformers.AutoConfig.for_model(model_type, **sizes).to_json_file(
        tmp_path / "config.json", use_diff=False
    )
    stated = trace_model(HuggingFaceSource(tmp_path), from_config=True)
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"model_type": model_type}))
    sparse = trace_model(HuggingFaceSource(tmp_path), from_config=True)
    assert (sparse.program, sparse.trained_context) == (stated.program, stated.trained_context)


@pytest.mark.parametrize(
    ("variant", "change", "named"),
    [
        ("LFM2", {"layer_types": ["conv", "sliding_attention", "conv"]}, "layer_types"),
        ("LFM2", {"layer_types": ["conv", FULL]}, "each of 3 layers"),
        ("LFM2", {"layer_types": None, "full_attn_idxs": [3]}, "full_attn_idxs"),
        ("LFM2", {"layer_types": ["conv"] * 3}, "no attention layer"),
        ("LFM2", {"conv_L_cache": 1}, "conv_L_cache = 1"),
        ("LFM2", {"hidden_size": 72}, "hidden_size = 72"),
        ("LFM2", {"block_use_swiglu": False}, "block_use_swiglu"),
        ("LFM2", {"use_pos_enc": False}, "use_pos_enc"),
        ("Granite 4", {"position_embedding_type": "alibi"}, "position_embedding_type"),
        ("Granite 4", {"mamba_n_groups": 3}, "mamba_n_groups = 3"),
        ("Granite 4", {"mamba_d_state": 512}, "mamba_d_state = 512"),
        ("Granite 4", {"mamba_d_head": 32}, "mamba_d_head = 32"),
        ("Granite 4", {"mamba_d_head": "auto", "mamba_n_heads": 1000}, "mamba_n_heads = 1000"),
        ("Granite 4", {"time_step_limit": [0.2, 0.1]}, "time_step_limit"),
        ("Granite 4", {"time_step_limit": 1}, "time_step_limit"),
        ("Nemotron-H", {"layers_block_type": None, "hybrid_override_pattern": "M-W"}, "M-W"),
        ("Nemotron-H", {"layers_block_type": []}, "layers_block_type"),
        ("Nemotron-H", {"mamba_head_dim": 24}, "mamba_head_dim = 24"),
        ("Nemotron-H", {"sliding_window": 128}, "sliding_window"),
        ("Nemotron-H, experts", {"n_group": 2}, "n_group = 2"),
    ],
)
def test_what_would_run_wrongly_is_refused_before_any_download(tmp_path, saved, variant, change, named):
    saved(variant)
    edit_config(tmp_path, **change)
    with pytest.raises(ModelError, match=named):
        trace_model(HuggingFaceSource(tmp_path), from_config=True)


def test_a_rate_of_decay_beyond_fp32_stays_finite(tmp_path, saved):
    saved("Granite 4")
    path, tensors = "model.layers.0.mamba", load_file(file := tmp_path / "model.safetensors")
    save_file(tensors | {f"{path}.A_log": torch.full((8,), 100.0)}, file)
    rates = load_model(tmp_path).checkpoint.read(f"{path}.rates")
    assert np.isfinite(rates).all() and rates.min() > 1e38
