"""Adapters against PEFT, and mixed in one step."""

import json

import numpy as np
import peft
import pytest
import torch
import transformers
from models.checkpoints import differences
from models.oracle import TOLERANCE
from safetensors.numpy import load_file, save_file
from support.random_adapters import ALL_LAYERS, save_peft_adapter
from support.random_models import save_random_llama

from fleetwing import LLM, SamplingParams
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import NO_ADAPTER, SampleRequest, Step
from fleetwing.errors import ModelError
from fleetwing.models import load_model
from fleetwing.models.adapters import read_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = np.random.default_rng(0).integers(0, 300, 30).tolist()
VARIANTS = {
    "plain": {},
    "rslora": {"use_rslora": True, "r": 6, "lora_alpha": 5},
    "patterns": {"rank_pattern": {"k_proj": 3, r"1\.mlp\.up_proj": 17}, "alpha_pattern": {"down_proj": 40}},
    "some layers": {"target_modules": ["v_proj", "up_proj"], "r": 1, "lora_alpha": 4},
    "head": {"target_modules": [*ALL_LAYERS, "lm_head"]},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No width is a multiple of 16, so layers meet in the middle of a panel."""
    sizes = {"hidden_size": 88, "intermediate_size": 200, "head_dim": 20}
    return save_random_llama(tmp_path_factory.mktemp("odd"), **sizes)


@pytest.fixture
def saved(folder, tmp_path):
    save_peft_adapter(folder, tmp_path)
    return tmp_path


def logprobs(runner, slots, tokens=TOKENS):
    runner.store.allocate([len(slots)])
    size = len(tokens)
    step = Step(
        tokens * len(slots),
        [size * index for index in range(len(slots) + 1)],
        [size] * len(slots),
        [[[index] for index in range(len(slots))]],
        [SampleRequest(row, token=tokens[(row + 1) % size], logprobs=0) for row in range(size * len(slots))],
        slots,
    )
    return np.array([sampled.logprob for sampled in runner.step(step).result()]).reshape(len(slots), size)


def oracle_logprobs(model, tokens):
    with torch.no_grad():
        table = model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()
    return table[np.arange(len(tokens)), np.roll(tokens, -1)]


@pytest.mark.interpreted({"variant": "patterns"})
@pytest.mark.parametrize("variant", VARIANTS)
def test_matches_peft(folder, tmp_path, each_target, variant):
    tokens = each_target.sized(TOKENS, TOKENS[:8])
    expected = oracle_logprobs(save_peft_adapter(folder, tmp_path, **VARIANTS[variant]), tokens)
    model = load_model(folder)
    for runner in ReferenceRunner(model), each_target.open(model):
        slot = runner.load_adapter(read_adapter(tmp_path, model))
        adapted, base = logprobs(runner, [slot, NO_ADAPTER], tokens)
        assert np.abs(adapted - expected).max() < 0.02
        assert np.abs(base - expected).max() > 0.3


def test_a_real_model_matches_peft_through_the_api(smol_folder, tmp_path):
    oracle = save_peft_adapter(smol_folder, tmp_path, r=16, spread=0.02)
    with LLM(smol_folder, quantization="none", adapters={"tuned": tmp_path}) as llm:
        params = [SamplingParams(max_tokens=1, prompt_logprobs=0, adapter=name) for name in ("tuned", None)]
        adapted, base = llm.generate(
            ["The quick brown fox jumps over the lazy dog, and then it rests."] * 2, params
        )
    expected = oracle_logprobs(oracle, adapted.prompt_token_ids)[:-1]
    assert np.abs(adapted.prompt_logprobs[1:] - expected).max() < 0.02
    assert np.abs(base.prompt_logprobs[1:] - expected).max() > 0.2


@pytest.mark.interpreted({"quantization": "none"})
@pytest.mark.parametrize("quantization", ["none", "int8", "int4"])
def test_a_mixed_step_equals_each_alone(folder, tmp_path, target, quantization):
    model, tokens = load_model(folder), target.sized(TOKENS, TOKENS[:1])
    runner = target.open(model, quantization=quantization)
    slots = [NO_ADAPTER]
    for seed, variant in enumerate(["plain", "patterns", "head"]):
        save_peft_adapter(folder, tmp_path / variant, seed=seed, **VARIANTS[variant])
        slots.append(runner.load_adapter(read_adapter(tmp_path / variant, model)))
    alone = {slot: logprobs(runner, [slot], tokens)[0] for slot in slots}
    assert len({row.tobytes() for row in alone.values()}) == len(slots)
    mixed = [slots[index] for index in (1, 0, 3, 2, 1, 3, 0)]
    assert np.array_equal(logprobs(runner, mixed, tokens), [alone[slot] for slot in mixed])


def test_a_reused_slot_keeps_nothing_of_the_last_adapter(folder, saved, target):
    model = load_model(folder)
    save_peft_adapter(folder, saved / "small", **VARIANTS["some layers"])
    runner = target.open(model, quantization="auto")
    large, small = (runner.load_adapter(read_adapter(path, model)) for path in (saved, saved / "small"))
    runner.unload_adapter(large)
    assert runner.load_adapter(read_adapter(saved / "small", model)) == large
    assert np.array_equal(*logprobs(runner, [large, small], target.sized(TOKENS, TOKENS[:2])))


def test_edge_llm_file_is_the_same_adapter(folder, saved):
    tensors = {
        name.removeprefix("base_model.model."): np.ascontiguousarray(
            values.T * (2 if "lora_B" in name else 1)
        )
        for name, values in load_file(saved / "adapter_model.safetensors").items()
    }
    (saved / "edge").mkdir()
    save_file(tensors, saved / "edge/processed_adapter_model.safetensors")
    model = load_model(folder)
    paths = (saved, saved / "edge", saved / "edge/processed_adapter_model.safetensors")
    assert len({read_adapter(path, model).digest for path in paths}) == 1


def test_the_digest_follows_the_scale(folder, saved):
    model = load_model(folder)
    before = read_adapter(saved, model).digest
    edit_config(saved, lora_alpha=17)
    assert read_adapter(saved, model).digest != before


def edit_config(folder, **changes):
    file = folder / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"lora_bias": True}, "lora_bias"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_other_variants_are_refused_by_name(folder, tmp_path, config, named):
    save_peft_adapter(folder, tmp_path, **config)
    with pytest.raises(ModelError, match=named):
        read_adapter(tmp_path, load_model(folder))


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"peft_type": "IA3"}, "peft_type"),
        ({"r": 4}, "rank 4"),
        ({"lora_alpha": "16"}, "lora_alpha"),
        ({"new_trick": 1}, "new_trick"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(folder, saved, changes, named):
    edit_config(saved, **changes)
    with pytest.raises(ModelError, match=named):
        read_adapter(saved, load_model(folder))


@pytest.mark.parametrize(
    "added",
    [
        {"unsloth_training_method": "qlora", "unsloth_fixed": True},
        {"lora_dtype": "float32", "lorap_lr_ratio": 16.0, "lorap_emb_lr": 1e-6},
        {"fan_in_fan_out": True, "merge_weights": True},
        {"loftq_config": {"loftq_bits": 4, "loftq_iter": 1}, "transformers_version": "4.51.0"},
    ],
    ids=["Unsloth", "ms-swift", "early PEFT", "unused"],
)
@pytest.mark.filterwarnings("ignore")
def test_keys_that_change_nothing_in_peft_are_passed_over(folder, saved, added):
    def read():
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        logits = peft.PeftModel.from_pretrained(base, saved)(torch.tensor([[1, 2, 3]])).logits
        return logits.tolist(), read_adapter(saved, load_model(folder)).digest

    before = read()
    edit_config(saved, **added)
    assert read() == before


@pytest.mark.parametrize("start", ["mica", "nora"])
def test_ways_to_start_that_leave_the_base_weights_alone(folder, tmp_path, start):
    adapted = save_peft_adapter(folder, tmp_path, spread=0.02, init_lora_weights=start)
    assert max(differences(folder, adapted, tmp_path)) < TOLERANCE


def test_bad_files_name_the_cause(folder, saved, tmp_path_factory):
    model = load_model(folder)
    with pytest.raises(ModelError, match="another model"):
        read_adapter(saved, load_model(save_random_llama(tmp_path_factory.mktemp("other"))))
    with pytest.raises(ModelError, match="no adapter at"):
        read_adapter(saved / "absent", model)
    weights = saved / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(ModelError, match="truncated"):
        read_adapter(saved, model)
    weights.rename(saved / "adapter_model.bin")
    with pytest.raises(ModelError, match="pickle"):
        read_adapter(saved, model)
