"""Random Qwen3.5 and Qwen3-Next models give the numbers of `transformers`."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from backends.running import (
    chunks,
    cpu_runner,
    log_softmax,
    logits_of,
    random_ids,
    scattered_table,
    step_for,
)
from models.checkpoints import differences, edit_config
from models.oracle import TOLERANCE, SameTies, oracle_logprobs, with_router_taps
from models.qwen_hybrids import FULL, RECURRENT, ROPE, VARIANTS, save
from safetensors.torch import load_file, save_file
from support import real_templates
from support.quantized_models import awq, fp8_blocks, gptq, save_quantized
from support.random_adapters import save_peft_adapter
from vision.oracles import QWEN_3_5, build

from fleetwing import LLM, ConfigError, ModelError, SamplingParams
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.models import load_model, trace_model
from fleetwing.models.layers.delta_net import TILED_KEY
from fleetwing.sources.checkpoint import DerivedTensor
from fleetwing.sources.huggingface import HuggingFaceSource

# With these no router has a choice, so a small error cannot swap two experts.
EVERY_EXPERT = {variant: {} if variant == "Qwen3.5" else {"num_experts_per_tok": 6} for variant in VARIANTS}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    folders = {variant: tmp_path_factory.mktemp("model") for variant in VARIANTS}
    return {variant: (folder, save(folder, variant)) for variant, folder in folders.items()}


@pytest.fixture
def saved(originals, tmp_path):
    """Copies a variant to `tmp_path`, and gives its oracle."""

    def copy(variant):
        shutil.copytree(originals[variant][0], tmp_path, dirs_exist_ok=True)
        return originals[variant][1]

    return copy


def edit_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})


@pytest.mark.interpreted({"variant": "Qwen3.5, experts"})
@pytest.mark.parametrize("variant", VARIANTS)
def test_each_family_matches(originals, target, variant):
    assert max(differences(*originals[variant], target=target)) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        # the heads of the published models, of which the 27B has three for each key head
        (
            "Qwen3.5",
            {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
            | {"linear_num_value_heads": 6, "tie_word_embeddings": True, "dtype": torch.bfloat16},
        ),
        (
            "Qwen3.5",
            {"attention_bias": True, "linear_conv_kernel_dim": 2, "linear_num_value_heads": 2}
            | {"hidden_act": "gelu", "layer_types": [FULL, RECURRENT], "num_hidden_layers": 2},
        ),
        ("Qwen3.5", {"rope_parameters": ROPE | {"rope_type": "yarn", "factor": 4.0}}),
        ("Qwen3-Next", {"norm_topk_prob": False, "decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("Qwen3-Next", {"num_experts": 0, "linear_num_value_heads": 6, "rms_norm_eps": 0.01}),
    ],
    ids=["published heads", "other options", "YaRN", "some dense layers", "no experts"],
)
def test_each_setting_is_honoured(tmp_path, variant, changes):
    assert max(differences(tmp_path, save(tmp_path, variant, **changes))) < TOLERANCE


def errors_along(folder, oracle, length, forgets_at=None):
    """Each token's largest error on the CPU."""
    model = with_router_taps(load_model(folder))
    runner, ids, table = cpu_runner(model, threads=1), random_ids(model, length), scattered_table(length)
    store, logits, scores = runner.store, [], []
    store.allocate([len(table)] * len(store.groups))
    for chunk, context in chunks(ids, [25]):
        if context - len(chunk) == forgets_at:
            state = len(store.groups) - 1, table[:1]
            store.import_blocks(*state, np.zeros_like(store.export_blocks(*state)))
        logits.append(runner.logits(step_for(runner, chunk, context, table)))
        scores += [runner.taps(len(chunk))] if model.program.taps else []
    with SameTies(model, scores):
        expected = oracle_logprobs(oracle, ids)
    return np.abs(log_softmax(np.concatenate(logits)) - expected).max(axis=1)


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_long_prompt_matches(originals, variant):
    assert errors_along(*originals[variant], 3000).max() < TOLERANCE


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_state_lost_200_tokens_earlier_would_show(tmp_path, variant):
    """Attention comes first, since a later layer's keys and values would carry the error on by themselves."""
    layers = {"layer_types": [FULL, RECURRENT], "num_hidden_layers": 2}
    oracle = save(tmp_path, variant, **layers, **EVERY_EXPERT[variant])
    errors = errors_along(tmp_path, oracle, 625, forgets_at=400)
    assert errors[:400].max() < TOLERANCE
    assert errors[600:].min() > 2 * TOLERANCE


@pytest.mark.parametrize("variant", VARIANTS)
def test_int8_stays_close(tmp_path, variant):
    oracle, model = save(tmp_path, variant, **EVERY_EXPERT[variant]), load_model(tmp_path)
    runner, divergences = cpu_runner(model, quantization="auto", threads=1), []
    # A first token's output is its value, with the sign of one product. Rounding flips that in a rare prompt.
    for ids in (random_ids(model, 200, seed) for seed in range(4)):
        actual = log_softmax(logits_of(runner, ids))
        expected = oracle_logprobs(oracle, ids)
        divergences.append((np.exp(expected) * (expected - actual)).sum(axis=1).mean())
    # AVX2 widens its scales, which gives real models 1.6 times the error.
    assert 1e-4 < np.mean(divergences) < 0.015 * (1.6 if runner.device.instruction_set == "avx2" else 1)


def test_the_gates_are_not_rounded(originals):
    program = load_model(originals["Qwen3.5, experts"][0]).program
    assert {op.label for op in program.unrounded} == {"in_proj_a+in_proj_b", "shared_expert_gate", "gate"}


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_config_alone_gives_the_same_program(originals, variant):
    folder = originals[variant][0]
    assert trace_model(HuggingFaceSource(folder), from_config=True).program == load_model(folder).program


@pytest.mark.parametrize("variant", VARIANTS)
def test_absent_keys_have_the_defaults_of_transformers(tmp_path, variant):
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 64, "num_attention_heads": 8}
    sizes |= {"num_hidden_layers": 2, "full_attention_interval": 2}
    model_type, file = VARIANTS[variant][0], tmp_path / "config.json"
    transformers.AutoConfig.for_model(model_type, **sizes).to_json_file(file, use_diff=False)
    stated = trace_model(HuggingFaceSource(tmp_path), from_config=True)
    file.write_text(json.dumps(sizes | {"model_type": model_type}))
    sparse = trace_model(HuggingFaceSource(tmp_path), from_config=True)
    assert (sparse.program, sparse.trained_context) == (stated.program, stated.trained_context)


@pytest.mark.parametrize(
    ("variant", "change", "named"),
    [
        ("Qwen3.5", {"attn_output_gate": False}, "attn_output_gate = false"),
        ("Qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("Qwen3.5", {"layer_types": [RECURRENT, "sliding_attention"] * 2}, "layer_types"),
        ("Qwen3.5", {"layer_types": [RECURRENT, FULL]}, "layer_types.*4 layers"),
        ("Qwen3.5", {"linear_num_key_heads": 3}, "linear_num_key_heads = 3.*divide"),
        ("Qwen3.5", {"linear_key_head_dim": 512}, "linear_key_head_dim = 512.*up to 256"),
        ("Qwen3.5", {"linear_value_head_dim": 24}, "linear_value_head_dim = 24.*multiples of 16"),
        ("Qwen3.5", {"linear_conv_kernel_dim": 1}, "linear_conv_kernel_dim = 1"),
        ("Qwen3.5, experts", {"norm_topk_prob": False}, "norm_topk_prob = false"),
        ("Qwen3-Next", {"linear_num_value_heads": 2}, "in_proj_qkvz.weight has shape"),
    ],
)
def test_what_would_be_run_wrongly_is_refused(tmp_path, saved, variant, change, named):
    saved(variant)
    edit_config(tmp_path, **change)
    with pytest.raises(ModelError, match=named):
        load_model(tmp_path)


# Other forms of the weights


def test_experts_as_published(tmp_path, saved):
    """They are fused, the text model has the prefix of a vision model's, and a drafter's tensors lie by."""
    oracle = saved("Qwen3.5, experts")
    tensors = {name.replace("model.", "model.language_model."): t for name, t in oracle.state_dict().items()}
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    spare = {"mtp.fc.weight": torch.ones(64, 128), "model.visual.pos_embed.weight": torch.ones(4, 4)}
    edit_tensors(tmp_path, lambda _: tensors | spare)
    edit_config(tmp_path, ["layer_types"], full_attention_interval=2, output_gate_type="swish")
    assert max(differences(tmp_path, oracle)) < TOLERANCE


@pytest.mark.parametrize("depth", [1, 2, 3])
def test_fine_tunes_that_were_saved_with_repeated_wrappers(tmp_path, depth):
    def renamed(name):
        name = name.replace("model.language_model", "model" + ".language_model" * depth)
        return name.replace("model.visual", "model.language_model.visual")

    oracle = build(QWEN_3_5, tmp_path)
    edit_tensors(tmp_path, lambda tensors: {renamed(name): t for name, t in tensors.items()})
    assert load_model(tmp_path).program.encoder is not None
    assert max(differences(tmp_path, oracle)) < TOLERANCE
    edit_tensors(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "merger" not in name})
    assert load_model(tmp_path).program.encoder is None


def test_a_vision_model_without_its_tower_runs_for_text(tmp_path):
    oracle = build(QWEN_3_5, tmp_path)
    edit_tensors(tmp_path, lambda tensors: {name: t for name, t in tensors.items() if "merger" not in name})
    assert "merger.norm.weight is missing" in load_model(tmp_path).why_no_images
    assert max(differences(tmp_path, oracle)) < TOLERANCE


def test_sinks_take_the_place_of_images(tmp_path):
    build(QWEN_3_5, tmp_path)
    model = load_model(tmp_path, [24], 3)
    assert "sink_tokens" in model.why_no_images and model.program.encoder is None
    assert [(op.window, op.sink_tokens) for op in model.program.cached_attention] == [(24, 3)] * 2
    ids = random_ids(model, 100)
    expected, actual = (logits_of(each, ids, [29, 1]) for each in (ReferenceRunner(model), cpu_runner(model)))
    assert np.abs(log_softmax(actual) - log_softmax(expected)).max() < TOLERANCE
    with pytest.raises(ConfigError, match="3 windows, but the model has 2 layers"):
        load_model(tmp_path, [24] * 3, 3)


def test_value_heads_in_tiled_order(tmp_path, saved):
    oracle, order = saved("Qwen3.5"), [0, 2, 1, 3]

    def tiled(name, tensor):
        if "linear_attn" not in name or "norm" in name:
            return tensor
        axis, start = "out_proj" in name, 128 if "qkv" in name or "conv1d" in name else 0
        moved = torch.arange(start, tensor.shape[axis]).reshape(4, -1)[order].ravel()
        return tensor.index_select(int(axis), torch.cat([torch.arange(start), moved]))

    edit_tensors(tmp_path, lambda tensors: {name: tiled(name, each) for name, each in tensors.items()})
    assert min(differences(tmp_path, oracle)) > 5 * TOLERANCE
    edit_config(tmp_path, **{TILED_KEY: True})
    assert max(differences(tmp_path, oracle)) < TOLERANCE


@pytest.mark.parametrize(
    ("variant", "tool"),
    [
        ("Qwen3.5", fp8_blocks((48, 64))),
        ("Qwen3.5", gptq(32, desc_act=True)),
        ("Qwen3-Next", fp8_blocks((48, 64))),
        ("Qwen3-Next", gptq(32, sym=False)),
        ("Qwen3-Next", awq(32)),
    ],
    ids=lambda value: value if isinstance(value, str) else value.settings["quant_method"],
)
def test_quantized_projections_keep_their_stored_values(tmp_path, variant, tool, caplog):
    """FP8's blocks of 48 rows reach across the edges of heads."""
    sizes = {"num_hidden_layers": 2, "layer_types": [RECURRENT, FULL]}
    sizes |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    oracle, layers = save(tmp_path / "plain", variant, **sizes), ("_proj", "_qkv", "_z", "_qkvz", "_ba")
    values = save_quantized(tmp_path / "plain", tmp_path / "rounded", tool, layers)
    edit_tensors(tmp_path / "plain", lambda _: {name: torch.tensor(each) for name, each in values.items()})
    oracle = type(oracle).from_pretrained(tmp_path / "plain", dtype=torch.float32)
    assert max(differences(tmp_path / "rounded", oracle)) < TOLERANCE
    checkpoint = load_model(tmp_path / "rounded").checkpoint
    assert checkpoint.cuts and checkpoint.cuts.keys() <= checkpoint.quantized.keys()
    assert not [record for record in caplog.records if record.name == "fleetwing"]


@pytest.mark.parametrize(
    ("variant", "own"),
    [
        ("Qwen3.5", "in_proj_qkv in_proj_z in_proj_a in_proj_b gate_proj up_proj down_proj"),
        ("Qwen3.5, experts", "shared_expert.up_proj shared_expert.down_proj shared_expert_gate"),
        ("Qwen3-Next", "in_proj_qkvz in_proj_ba"),
    ],
)
def test_an_adapter_on_every_projection(tmp_path, saved, variant, own):
    saved(variant)
    modules = ["q_proj", "k_proj", "v_proj", "o_proj", "out_proj", *own.split()]
    oracle = save_peft_adapter(tmp_path, tmp_path / "adapter", spread=0.03, target_modules=modules)
    adapted = " ".join(load_file(tmp_path / "adapter" / "adapter_model.safetensors"))
    assert all(f".{module}.lora_B" in adapted for module in modules)
    assert max(differences(tmp_path, oracle, tmp_path / "adapter")) < TOLERANCE
    assert min(differences(tmp_path, oracle)) > 5 * TOLERANCE


def test_any_slice_of_a_cut_is_read_as_it_is_stored(originals):
    """GGUF's types are packed from their own bytes, a few rows at a time."""
    checkpoint, stored = (
        load_model(originals["Qwen3.5"][0]).checkpoint,
        np.arange(40, dtype=np.uint8)[:, None],
    )
    checkpoint.tensors["whole"] = DerivedTensor(
        Path(), "Q8_0", (40, 1), (stored / 2).__getitem__, (), stored.__getitem__
    )
    runs = range(3, 8), range(20, 30, 2), range(11, 12)
    cut, expected = (
        checkpoint.tensors[checkpoint.add_rows("cut", "whole", *runs)],
        stored[np.concatenate(runs)],
    )
    for rows in itertools.starmap(slice, itertools.product(range(13), range(13), (1, 3))):
        np.testing.assert_array_equal(cut.read_encoded(rows), expected[rows], strict=True)
        np.testing.assert_array_equal(cut.read(rows), expected[rows] / 2, strict=True)


def test_the_real_template_gives_reasoning_and_a_call(tmp_path, monkeypatch):
    family = real_templates.FAMILIES["qwen3.5"]
    real_templates.save_family(tmp_path, family)
    save(tmp_path, vocab_size=load_model(tmp_path).vocab_size)
    real_templates.begin_every_reply_with(monkeypatch, family.thought + family.call + family.end)
    with LLM(tmp_path, threads=1, speculation="off") as llm:
        chat = [{"role": "user", "content": "Does it rain?"}]
        [result] = llm.chat(chat, SamplingParams(max_tokens=200), tools=real_templates.TOOLS)
    [output] = result.outputs
    assert output.reasoning.strip() == real_templates.THOUGHT
    assert [(call.name, call.arguments) for call in output.tool_calls] == [
        ("weather", real_templates.ARGUMENTS)
    ]
