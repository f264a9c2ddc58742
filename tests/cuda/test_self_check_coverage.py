"""Each branch of a kernel that a model launches is launched by one of its probes, but for a listed few."""

from contextlib import suppress

import pytest
import torch
from models import checkpoints, newer_families, qwen_hybrids
from speculation.drafts import save_random_head
from support import random_vision_models as vision
from support.random_embedders import save_embedder
from support.random_models import save_random_llama
from support.stand_in_gpu import StandIn

from fleetwing import LLM, SamplingParams
from fleetwing.backends.cuda import self_check
from fleetwing.backends.cuda.self_check import trial

# docs/gpu.md lists these too.
UNCHECKED = {
    # A probe's result is read in fp32, and a model's may be stored as the next product's operand.
    *(f"{kernel} 16-bit out" for kernel in ("norm", "linear", "attend", "merge", "gather", "gate")),
    # They only leave steps out, and the sampling probe has them if the model has a head.
    *("linear ACTIVATION=none", "linear GATED=False"),
}
# Numbers that also switch a branch on.
SWITCHES = {"SOFT_CAP", "GROWTH_PERIOD", "WINDOW", "SINKS", "RADIUS", "LIMIT", "WAVES", "LAST_IN_WINDOW"}
TWO_TOKENS = SamplingParams(max_tokens=2, temperature=0, ignore_eos=True)
TREE = {"draft_top_k": 2, "draft_steps": 2, "draft_tree_size": 5}


def branches(kernel, arguments, constants):
    given = [name for name, each in zip(kernel.arg_names, arguments, strict=False) if each is not None]
    chosen = [f"{name}={each}" for name, each in constants.items() if isinstance(each, bool | str)]
    chosen += [name for name in SWITCHES if constants.get(name)]
    if arguments[0].dtype in (torch.float16, torch.bfloat16):
        chosen.append("16-bit out")
    if "SIDE" in constants:
        chosen.append(f"STEP={16 if constants['SIDE'] % 32 else 32}")
    return {f"{kernel.fn.__name__} {each}" for each in (*given, *chosen)}


def writes(llm):
    llm.generate([[5, 6, 7, 8] * 5], SamplingParams(max_tokens=5, temperature=0, ignore_eos=True))


def sees(llm):
    image = {"type": "image", "image": vision.random_image(28, 28)}
    llm.chat([{"role": "user", "content": [image]}], TWO_TOKENS)


def with_tokenizer(save, *arguments, **settings):
    def saved(folder):
        save(folder, *arguments, vocab_size=vision.VOCAB_SIZE, **settings)
        vision.save_tokenizer(folder, "smolvlm")

    return saved


def save_with_eagle(folder):
    with_tokenizer(save_random_llama, num_hidden_layers=3, intermediate_size=2048)(folder)
    save_random_head(folder / "head", folder, list(range(100)))


# How to save each, how to use it, its options, and a branch that it is here for.
FAMILIES = {
    "EAGLE": (
        save_with_eagle,
        writes,
        {"draft_model": "head", "quantization": "int4", **TREE},
        "attend TREES=True",
    ),
    "T5": (
        with_tokenizer(checkpoints.save_t5, num_layers=1),
        writes,
        {"kv_dtype": "int8"},
        "attend MASK=cross",
    ),
    "Gemma 4": (
        with_tokenizer(newer_families.save, "Gemma 4, small", vocab_size_per_layer_input=320),
        writes,
        {},
        "store NORMS_VALUES=True",
    ),
    "Qwen3-Next": (
        with_tokenizer(qwen_hybrids.save, "Qwen3-Next"),
        writes,
        {"draft_model": ".", **TREE},
        "gate ONE_COLUMN=True",
    ),
    "Qwen2.5-VL": (vision.save_random_qwen_vl, sees, {}, "turn shifts"),
    "Phi-4": (vision.save_random_phi4, sees, {"max_model_len": 1024}, "linear deltas"),
    "BERT": (save_embedder, lambda llm: llm.embed(["a text"]), {}, "gather under"),
}


@pytest.mark.parametrize(("save", "use", "options", "branch"), FAMILIES.values(), ids=FAMILIES)
def test_a_models_probes_launch_what_it_does(stand_in, monkeypatch, tmp_path, save, use, options, branch):
    launched, wanted, launch, empty = {True: set(), False: set()}, {}, StandIn.launch, StandIn.empty

    def note(gpu, kernel, grid, *arguments, **constants):
        """Only tokens are computed, from logits of zero."""
        launched[gpu.is_on_trial] |= branches(kernel, arguments, constants)
        if kernel.fn.__module__.endswith("sampling") and not gpu.is_on_trial:
            launch(gpu, kernel, grid, *arguments, **constants)

    monkeypatch.delenv("FLEETWING_GPU_CHECK")
    monkeypatch.setattr(self_check, "require_passed", lambda _, probes: wanted.update(dict.fromkeys(probes)))
    monkeypatch.setattr(StandIn, "launch", note)
    monkeypatch.setattr(StandIn, "empty", lambda *given, **named: empty(*given, **named).zero_())
    monkeypatch.setattr(trial, "_compare", lambda *_: 0)
    monkeypatch.setattr(trial, "_require_same_bits", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    save(tmp_path)
    with LLM(tmp_path, device="cuda", **{"max_model_len": 128} | options) as llm:
        use(llm)
    for probe in wanted:
        with suppress(trial._Mismatch):
            trial._try(StandIn(), probe)
    assert branch in launched[False]
    assert launched[False] - launched[True] - UNCHECKED == set()
