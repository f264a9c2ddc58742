"""EAGLE3 heads: their arithmetic, their cache, and the checkpoints that people have."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from speculation.drafts import alphabet_ids, save_narrow_llama, save_random_head
from speculation.eagle_oracle import EagleOracle
from support.quantized_models import fp8, save_quantized, smoothed

from fleetwing import LLM, ConfigError, ModelError, SamplingParams
from fleetwing.speculation.drafters.model import ModelDrafter

PARAMS = SamplingParams(max_tokens=24, temperature=1.0, top_k=4, seed=1)
PROMPT = random.Random(0).choices(range(100, 5000), k=150)
TREE = {"speculation": "eagle", "draft_top_k": 3, "draft_steps": 3}


@pytest.fixture
def candidates(monkeypatch):
    """All that the draft says: the known tokens, a path of candidates, and what it expects after them."""
    said, add = [], ModelDrafter._add

    def spy(self, draft, node, number, candidates, budget):
        said.append((draft.tokens.copy(), node.path, candidates))
        add(self, draft, node, number, candidates, budget)

    monkeypatch.setattr(ModelDrafter, "_add", spy)
    return said


@pytest.mark.parametrize(
    ("layers", "overrides"),
    [
        ((2, 3, 3), {}),
        (
            (0, 1, 5),
            {"eagle_aux_hidden_state_layer_ids": [0, 1, 5], "own_embedding": True, "hidden_size": 80},
        ),
        ((1, 3, 5), {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 2, 4]}}),
    ],
)
def test_logits_match_pytorch_at_every_level(tmp_path, base, candidates, layers, overrides):
    head = save_random_head(tmp_path, base, alphabet_ids(base), **overrides)
    check_drafts(base, head, EagleOracle(base, head, layers), candidates)


@pytest.mark.parametrize(
    ("layers", "variants"),
    [
        (None, ["norm_before_residual"]),
        ([1, 2, 5], ["norm_before_fc", "window"]),
        ([0, 4, 2], ["fc_norm", "norm_output", "qwen3"]),
    ],
)
def test_a_head_as_speculators_saves_it(tmp_path, base, candidates, layers, variants):
    window = {"sliding_window": 20, "layer_types": ["sliding_attention"]} if "window" in variants else {}
    plain = save_random_head(tmp_path / "plain", base, alphabet_ids(base), head_dim=16, **window)
    norms = {
        "norm_before_fc": {"input_norm": 192},
        "fc_norm": {f"fc_norm.{index}": 64 for index in range(3)},
        "qwen3": {f"midlayer.self_attn.{name}_norm": 16 for name in "qk"},
    }
    tensors, generator = load_file(plain / "model.safetensors"), torch.Generator().manual_seed(0)
    for name, size in (norm for variant in variants for norm in norms.get(variant, {}).items()):
        tensors[f"{name}.weight"] = 0.5 + torch.rand(size, generator=generator)
    save_file(tensors, plain / "model.safetensors")

    layer = json.loads((plain / "config.json").read_text())
    flags = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")
    config = {flag: flag in variants for flag in flags} | {
        "architectures": ["Eagle3Speculator"],
        "speculators_model_type": "eagle3",
        "speculators_config": {"algorithm": "eagle3", "verifier": {"name_or_path": "base"}},
        "draft_vocab_size": layer.pop("draft_vocab_size"),
        "eagle_aux_hidden_state_layer_ids": layers,
        "target_hidden_size": None,
        "transformer_layer_config": layer | {"model_type": "qwen3" if "qwen3" in variants else "llama"},
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    renamed = {name.replace("midlayer", "layers.0"): tensor for name, tensor in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    check_drafts(base, tmp_path, EagleOracle(base, plain, layers or (2, 3, 3), variants), candidates)


def check_drafts(base, head, oracle, candidates):
    with LLM(base, draft_model=head, quantization="none", **TREE) as llm:
        llm.generate([PROMPT], SamplingParams(max_tokens=10, temperature=0))
    assert {len(path) for _, path, _ in candidates} == {0, 1, 2}
    for known, path, found in candidates:
        expected = oracle.logprobs(known, path)
        assert found == [(token, pytest.approx(expected[token], abs=0.02)) for token, _ in found]
        assert found[0][1] == pytest.approx(max(expected.values()), abs=0.02)


@pytest.mark.parametrize("shared", [63, 64, 65, 149])
@pytest.mark.parametrize("tier", ["memory", "disk"])
def test_a_prefix_hit_changes_no_draft(tmp_path, base, head, candidates, shared, tier):
    def ask(llm):
        candidates.clear()
        [result] = llm.generate([PROMPT], PARAMS)
        return result.num_cached_tokens, result.metrics.tokens_per_step, candidates.copy()

    with LLM(base, draft_model=head, **TREE) as llm:
        _, *cold = ask(llm)
    with LLM(base, draft_model=head, kv_cache_dir=tmp_path, **TREE) as llm:
        llm.generate([[*PROMPT[:shared], 7, 8]], PARAMS)
        if tier == "memory":
            cached, *warm = ask(llm)
    if tier == "disk":
        with LLM(base, draft_model=head, kv_cache_dir=tmp_path, **TREE) as llm:
            cached, *warm = ask(llm)
    assert cached == shared if tier == "memory" else cached >= shared // 32 * 32
    assert warm == cold
    assert cold[0] > 1


def test_a_head_as_edge_llm_quantizes_it(tmp_path, base, candidates):
    """It renames the layer, copies the embedding in, and leaves config.json as it was."""
    plain = save_random_head(tmp_path / "plain", base, alphabet_ids(base), own_embedding=True)
    tool = fp8({"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "FP8"}}, (None, None))
    head, file = tmp_path / "head", "model.safetensors"
    values = save_quantized(plain, head, smoothed(tool), ("_proj", "fc"), "hf_quant_config.json")
    save_file({name: torch.tensor(each) for name, each in values.items()}, plain / file)
    save_file(
        {k.replace("midlayer", "layers.0"): v.clone() for k, v in load_file(head / file).items()}, head / file
    )
    check_drafts(base, head, EagleOracle(base, plain, (2, 3, 3)), candidates)


def test_a_pickled_head_reads_like_its_safetensors(tmp_path, base, head, candidates):
    shutil.copy(head / "config.json", tmp_path)
    torch.save(load_file(head / "model.safetensors"), tmp_path / "pytorch_model.bin")
    runs = []
    for folder in (head, tmp_path):
        with LLM(base, draft_model=folder, **TREE) as llm:
            llm.generate([PROMPT], PARAMS)
        runs.append(candidates.copy())
        candidates.clear()
    assert runs[0] == runs[1] != []


def test_a_pickle_of_more_than_tensors_is_refused(tmp_path, base, head):
    shutil.copy(head / "config.json", tmp_path)
    torch.save({"fc.weight": random.Random(0)}, tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="holds more than tensors"):
        LLM(base, draft_model=tmp_path)


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"vocab_size": 500}, {}, "the base model has 49152 tokens"),
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 6]}, {}, "from 0 to 5"),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 5]}}, {}, "from 0 to 4"),
        ({"fleetwing_format_version": 3}, {}, "a later release wrote this head"),
        ({"speculators_model_type": "dflash"}, {}, "speculators_model_type"),
        ({"norm_before_fc": True}, {}, "input_norm.weight is missing"),
        ({}, {"fc.weight": torch.zeros(64, 128)}, "128 features a token, and the base model has 192"),
        ({}, {"d2t": torch.full((12,), 49150)}, "d2t"),
        ({}, {"d2t": torch.zeros(5)}, "d2t"),
        ({}, {"layers.1.norm.weight": torch.zeros(64)}, "layers.1.norm.weight"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(tmp_path, base, head, config, tensors, message):
    (tmp_path / "config.json").write_text(json.dumps(json.loads((head / "config.json").read_text()) | config))
    save_file(load_file(head / "model.safetensors") | tensors, tmp_path / "model.safetensors")
    with pytest.raises(ModelError, match=f"as the draft: .*{message}"):
        LLM(base, draft_model=tmp_path)


def test_a_draft_with_another_tokenizer_is_refused(tmp_path, base, smol_folder):
    path = save_narrow_llama(tmp_path, smol_folder) / "tokenizer.json"
    tokenizer = json.loads(path.read_bytes())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(ModelError, match="another vocabulary"):
        LLM(base, draft_model=tmp_path)


def test_settings_that_contradict_each_other_are_refused(base, head, small):
    for options, message in [
        ({"speculation": "draft", "draft_model": head}, "is an EAGLE3 head"),
        ({"speculation": "eagle", "draft_model": small}, "is a whole model"),
        ({"speculation": "eagle"}, "needs a draft_model or the folder"),
        ({"speculation": "draft"}, "needs a draft_model"),
        ({"speculation": "lookup", "draft_model": small}, "uses no draft_model"),
        ({"speculation": "off", "draft_steps": 2}, "draft_steps would change nothing"),
        ({"draft_top_k": 65}, "at most 64"),
        ({"draft_model": small, "memory": "100MiB"}, "draft [0-9.]+ MiB"),
    ]:
        with pytest.raises(ConfigError, match=message):
            LLM(base, **options)
