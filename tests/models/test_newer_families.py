"""Random Gemma 4, gpt-oss, Phi, SmolLM3 and Ministral 3 models give the numbers of `transformers`."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from backends.running import cpu_runner, log_softmax, logits_of, random_ids
from models.checkpoints import SMALL, differences, edit_config, randomize
from models.newer_families import FULL, GEMMA_4, GPT_OSS, LONGROPE, MINISTRAL, SLIDING, VARIANTS, save
from models.oracle import TOLERANCE, oracle_logprobs
from safetensors.torch import load_file, save_file
from support.quantized_models import fp8, save_quantized
from support.random_adapters import save_peft_adapter
from support.random_vision_models import save_tokenizer

from fleetwing import LLM, ConfigError, ModelError, SamplingParams
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.batch.fingerprints import describe_setup
from fleetwing.config import EngineConfig
from fleetwing.ir.ops import Attention
from fleetwing.models import load_model, trace_model
from fleetwing.models.adapters import read_adapter
from fleetwing.sources.huggingface import HuggingFaceSource

GEMMA_ROPE, MINISTRAL_ROPE = GEMMA_4["rope_parameters"], MINISTRAL["rope_parameters"]


@pytest.fixture(scope="module")
def originals():
    return {}


@pytest.fixture
def saved(originals, tmp_path, tmp_path_factory):
    """Copies a variant to `tmp_path`, and gives its oracle."""

    def copy(variant):
        if variant not in originals:
            originals[variant] = (folder := tmp_path_factory.mktemp("model")), save(folder, variant)
        shutil.copytree(originals[variant][0], tmp_path, dirs_exist_ok=True)
        return originals[variant][1]

    return copy


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.interpreted({"variant": "Gemma 4, small"}, {"variant": "gpt-oss"})
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches(tmp_path, saved, target, variant):
    of_reference, of_target = differences(tmp_path, saved(variant), target=target)
    assert of_reference < TOLERANCE
    assert of_target < target.tolerance(TOLERANCE, VARIANTS[variant][1].get("dtype") == torch.bfloat16)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_config_alone_gives_the_same_program(tmp_path, saved, variant):
    saved(variant)
    assert trace_model(HuggingFaceSource(tmp_path), from_config=True).program == load_model(tmp_path).program


@pytest.mark.parametrize(
    ("variant", "mistake"),
    [
        ("Gemma 4, small", {"sliding_window": 41}),
        ("Gemma 4, small", {"final_logit_softcapping": 4.5}),
        ("Gemma 4, small", {"rope_parameters": GEMMA_ROPE | {FULL: {"rope_theta": 5000.0}}}),
        ("Gemma 4, experts", {"top_k_experts": 3}),
        ("gpt-oss", {"swiglu_limit": 1.7}),
        ("gpt-oss", {"rope_parameters": GPT_OSS["rope_parameters"] | {"truncate": True}}),
        ("Phi-3", {"sliding_window": 48}),
        ("Phi-4-mini", {"max_position_embeddings": 512}),
        ("Phi-4-mini", {"rope_parameters": LONGROPE | {"short_factor": [1.0, 1.1, 1.3, 1.8, 2.0, 2.5]}}),
        ("SmolLM3", {"no_rope_layers": [1, 1, 1]}),
        ("Ministral 3", {"rope_parameters": MINISTRAL_ROPE | {"llama_4_scaling_beta": 0.17}}),
    ],
    ids=str,
)
def test_these_models_would_show_a_small_mistake(tmp_path, saved, variant, mistake):
    oracle = saved(variant)
    edit_config(tmp_path, **mistake)
    assert min(differences(tmp_path, oracle)) > 5 * TOLERANCE


def scaling(parameters, **changes):
    """The keys of `transformers` 4 for these rope_parameters."""
    outer = {key: parameters[key] for key in ("rope_theta", "partial_rotary_factor") if key in parameters}
    inner = {key: value for key, value in parameters.items() if key not in (*outer, "rope_type")}
    return outer | {"rope_parameters": None, "rope_scaling": inner | changes}


@pytest.mark.parametrize(
    ("variant", "published"),
    [
        (
            "Gemma 4, small",
            {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1},
        ),
        (
            "Gemma 4, experts",
            {"per_layer_config": None, "global_head_dim": 32, "num_global_key_value_heads": 1}
            | {"moe_intermediate_size": None, "expert_intermediate_size": 40},
        ),
        ("Gemma 4, wide heads", {"per_layer_config": None, "layer_types": None}),
        ("gpt-oss", scaling(GPT_OSS["rope_parameters"], rope_type="yarn") | {"layer_types": None}),
        ("Phi-4-mini", scaling(LONGROPE, type="longrope") | {"sliding_window": 262144}),
        ("Phi-4-mini", scaling(LONGROPE, type="su")),
        ("SmolLM3, sliding", {"rope_parameters": None, "no_rope_layers": None, "layer_types": None}),
    ],
)
def test_older_spellings_mean_the_same(tmp_path, saved, variant, published):
    saved(variant)
    expected = load_model(tmp_path).program
    edit_config(tmp_path, **published)
    assert load_model(tmp_path).program == expected


@pytest.mark.parametrize(
    "model_type", ["gemma4_text", "gemma4_unified_text", "gpt_oss", "phi3", "smollm3", "ministral3"]
)
def test_absent_keys_have_the_defaults_of_transformers(tmp_path, model_type):
    sizes = {"vocab_size": 262144, "hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 8}
    sizes |= {"num_hidden_layers": 7} | ({"num_local_experts": 4} if model_type == "gpt_oss" else {})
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
        ("Gemma 4, small", {"use_bidirectional_attention": "all"}, "bidirectional.*only to earlier ones"),
        ("Gemma 4, small", {"num_kv_shared_layers": 4}, "num_kv_shared_layers = 4.*each type"),
        ("Gemma 4, small", {"num_kv_shared_layers": 9}, "num_kv_shared_layers = 9"),
        ("Gemma 4, small", {"num_kv_shared_layers": 1}, r"layers.3.self_attn.k_proj.weight is missing"),
        ("Gemma 4, small", {"vocab_size_per_layer_input": 200}, "vocab_size_per_layer_input = 200"),
        ("Gemma 4, small", {"per_layer_config": {"1": {"head_dim": 32}}}, "per_layer_config.*same heads"),
        ("Gemma 4, small", {"per_layer_config": {"0": {"sliding_window": 9}}}, "config.0.sliding_window = 9"),
        ("Gemma 4, small", {"per_layer_config": {FULL: {}}}, "per_layer_config.*numbers of layers"),
        ("Gemma 4, small", {"rope_parameters": {FULL: {}}}, f"rope_parameters.*{SLIDING}"),
        ("Gemma 4, experts", {"top_k_experts": 7}, "top_k_experts = 7"),
        ("Gemma 4, experts", {"enable_moe_block": False}, "experts.down_proj and .* no place"),
        ("gpt-oss", {"num_local_experts": 1, "num_experts_per_tok": 1}, "num_local_experts = 1.*at least 2"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha = 1.0"),
        ("gpt-oss", {"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ("Phi-3", {"rope_parameters": {"partial_rotary_factor": 0.45}}, "partial_rotary_factor = 0.45.*even"),
        ("Phi-3", {"rope_parameters": {"partial_rotary_factor": 1.5}}, "partial_rotary_factor = 1.5"),
        ("Phi-4-mini", {"rope_parameters": LONGROPE | {"long_factor": [1, 2]}}, "long_factor.*list of 6"),
        ("Phi-4-mini", {"rope_parameters": LONGROPE | {"short_factor": [0] * 6}}, "short_factor.*above 0"),
        ("Phi-4-mini", {"rope_parameters": LONGROPE | {"long_mscale": 1.2}}, "long_mscale = 1.2"),
        ("SmolLM3", {"no_rope_layers": [1, 0]}, "no_rope_layers.*3 layers"),
    ],
)
def test_what_would_be_run_wrongly_is_refused(tmp_path, saved, variant, change, named):
    saved(variant)
    edit_config(tmp_path, **change)
    with pytest.raises(ModelError, match=named):
        load_model(tmp_path)


# LongRoPE


def test_max_model_len_chooses_the_factors(tmp_path):
    """The oracle takes the long ones for these 150 tokens."""
    oracle = save(tmp_path, "Phi-4-mini", original_max_position_embeddings=64, num_hidden_layers=1)
    assert max(differences(tmp_path, oracle, max_model_len=65)) < TOLERANCE
    assert min(differences(tmp_path, oracle, max_model_len=64)) > 5 * TOLERANCE
    asked = [{}, {"max_model_len": 64}, {"max_model_len": 65}, {"attention_window": [65]}]
    assert [load_model(tmp_path, **each).trained_context for each in asked] == [64, 64, 1024, 1024]


def test_nothing_stored_under_one_set_of_factors_serves_the_other(tmp_path, saved, caplog):
    saved("Phi-4-mini")
    save_tokenizer(tmp_path, "smolvlm")
    prompt, params, found = list(range(100)), SamplingParams(max_tokens=1, logprobs=0, temperature=0), []
    for length in (None, 161, 160, 500):
        options = {"threads": 1, "max_model_len": length, "kv_cache_dir": tmp_path / "kv"}
        with caplog.at_level("INFO", "fleetwing"), LLM(tmp_path, **options) as llm:
            [result] = llm.generate([prompt], params)
        setup = describe_setup(HuggingFaceSource(tmp_path), EngineConfig(max_model_len=length))
        found.append((result.num_cached_tokens > 0, result.outputs[0].logprobs, setup))
    hits, scores, setups = zip(*found, strict=True)
    assert hits == (False, False, True, True)
    assert scores[0] == scores[2] != scores[1] == scores[3]
    assert setups[0] == setups[2] != setups[1] == setups[3]
    assert [setup["max_model_len"] for setup in setups[:2]] == ["at most 160", "above 160"]
    assert caplog.text.count("up to 160 tokens. A larger max_model_len") == 1
    with pytest.raises(ConfigError, match="trained context of 1024"):
        LLM(tmp_path, max_model_len=1025)


# The cache


def test_a_window_that_is_asked_for_reaches_the_layers_that_share_keys(tmp_path, saved):
    saved("Gemma 4, small")
    model = load_model(tmp_path, [24, 64, 0], 3)
    seen = [(op.window, op.sink_tokens) for op in model.program.ops_of(Attention)]
    assert seen == [(24, 3), (64, 3), (40, 0), (40, 0), (64, 3)]
    ids = random_ids(model, 100)
    expected, actual = (logits_of(each, ids, [29, 1]) for each in (ReferenceRunner(model), cpu_runner(model)))
    assert np.abs(log_softmax(actual) - log_softmax(expected)).max() < TOLERANCE
    with pytest.raises(ConfigError, match="5 windows, but the model has 3 layers with keys and values"):
        load_model(tmp_path, [24] * 5)


def test_sink_logits_meet_scores_that_hold_a_large_key_bias(tmp_path):
    """A quantized cache keeps the bias apart. Unlike a softmax alone, a sink would notice if it were lost."""
    oracle = save(tmp_path, "gpt-oss", num_hidden_layers=1, num_experts_per_tok=6, dtype=torch.float32)
    attention, slowest = oracle.model.layers[0].self_attn, slice(7, None, 8)
    attention.k_proj.bias.data[slowest] = 300
    attention.q_proj.weight.data[slowest] /= 100
    attention.q_proj.bias.data[slowest] /= 100
    attention.sinks.data += 3
    oracle.save_pretrained(tmp_path)
    model = load_model(tmp_path)
    ids = random_ids(model, 100)
    actual = log_softmax(logits_of(cpu_runner(model, kv_dtype="int8"), ids, [29, 1]))
    assert np.abs(actual - oracle_logprobs(oracle, ids)).mean() < TOLERANCE  # 0.3 with the bias in the cache


# Towers that are left unread

TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def save_with_towers(folder, model_type, text, **towers):
    text = json.loads(json.dumps(SMALL | text))
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **towers)
    oracle = randomize(transformers.AutoModelForImageTextToText.from_config(config))
    oracle.save_pretrained(folder)
    return oracle


def test_gemma_4_as_published_with_an_adapter_that_reaches_what_is_unread(tmp_path):
    audio = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
    save_with_towers(tmp_path, "gemma4", VARIANTS["Gemma 4, small"][1], audio_config=audio)
    modules = r".*(language_model.*(_proj|_projection|_gate)|audio_tower.*q_proj.linear)"
    oracle = save_peft_adapter(tmp_path, tmp_path / "adapter", spread=0.03, target_modules=modules)
    spare = "model.language_model.layers.4.self_attn.k_proj"
    edit_tensors(tmp_path, lambda tensors: tensors | {f"{spare}.weight": torch.ones(64, 64)})
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    factors = load_file(file) | {f"base_model.model.{spare}.lora_{x}.weight": torch.ones(8, 8) for x in "AB"}
    assert any("audio_tower" in name for name in factors)
    save_file(factors, file)
    assert max(differences(tmp_path, oracle, tmp_path / "adapter")) < TOLERANCE
    assert min(differences(tmp_path, oracle)) > 5 * TOLERANCE


def test_the_unified_gemma_4_runs_as_a_text_model(tmp_path):
    text = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    vision = {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2, "mm_posemb_size": 4}
    oracle = save_with_towers(tmp_path, "gemma4_unified", text, vision_config=vision)
    assert max(differences(tmp_path, oracle)) < TOLERANCE


@pytest.mark.parametrize(
    "text",
    [MINISTRAL | {"model_type": "ministral3"}, {"model_type": "mistral", "sliding_window": None}],
    ids=["Ministral 3", "Mistral Small"],
)
def test_the_text_of_mistral3(tmp_path, text):
    is_tied, vision = "head_dim" in text, TOWER | {"model_type": "pixtral", "head_dim": 8}
    towers = {"vision_config": vision, "image_token_index": 256, "tie_word_embeddings": is_tied}
    oracle = save_with_towers(tmp_path, "mistral3", text | {"tie_word_embeddings": is_tied}, **towers)
    assert max(differences(tmp_path, oracle)) < TOLERANCE
    stated = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, remove=["tie_word_embeddings"], text_config=stated | {"tie_word_embeddings": None})

    def published(name):
        inner = name.removeprefix("model.").removeprefix("language_model.").removeprefix("model.")
        is_text = inner.startswith(("layers", "embed_tokens", "norm"))
        return (
            f"language_model.model.{inner}" if is_text else inner.replace("lm_head", "language_model.lm_head")
        )

    edit_tensors(tmp_path, lambda tensors: {published(name): each for name, each in tensors.items()})
    assert max(differences(tmp_path, oracle)) < TOLERANCE


def test_ministral_3_in_fp8_as_published(tmp_path, tmp_path_factory):
    oracle = save(plain := tmp_path_factory.mktemp("plain"), "Ministral 3")
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    tool = fp8(settings, (None, None), "weight_scale_inv", np.squeeze, spare=["activation_scale"])
    values = save_quantized(plain, tmp_path, tool)
    oracle.load_state_dict({name: torch.tensor(array) for name, array in values.items()})
    assert max(differences(tmp_path, oracle)) < TOLERANCE


# Adapters


def test_an_adapter_on_fused_layers(tmp_path, saved):
    saved("Phi-4-mini")
    oracle = save_peft_adapter(tmp_path, tmp_path / "adapter", spread=0.02, target_modules="all-linear")
    assert len(read_adapter(tmp_path / "adapter", load_model(tmp_path)).layers) == 3 * 7
    assert max(differences(tmp_path, oracle, tmp_path / "adapter")) < TOLERANCE
    assert min(differences(tmp_path, oracle)) > 5 * TOLERANCE
