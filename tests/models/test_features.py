"""No family has code for batching, the cache, adapters or speculation, and each gets them all."""

import json
import random

import numpy as np
import pytest
import torch
from models import newer_families, test_experts
from models.checkpoints import save_decoder
from models.oracle import TOLERANCE, oracle_logprobs
from support.answers import outputs_of, start
from support.random_adapters import save_peft_adapter
from tokenizers import Tokenizer, decoders, models

from fleetwing import ConfigError, SamplingParams
from fleetwing.backends.reference import ReferenceRunner
from fleetwing.backends.step import SampleRequest, Step
from fleetwing.models import load_model
from fleetwing.models.eagle import default_layers, load_eagle, with_taps
from fleetwing.sources.huggingface import HuggingFaceSource
from fleetwing.training.examples import Example
from fleetwing.training.head import Head
from fleetwing.training.workspace import save_tensors

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
FAMILIES = {
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 2},
    "qwen3": {"head_dim": 32, "rope_parameters": YARN},
    "mistral": {"sliding_window": 40},
    "gemma3_text": {
        "head_dim": 32,
        "query_pre_attn_scalar": 20,
        "sliding_window": 40,
        "sliding_window_pattern": 2,
    },
}
TREE = {"draft_top_k": 2, "draft_steps": 3, "draft_tree_size": 6}
PROMPTS = [random.Random(length).choices(range(256), k=length) for length in (110, 7, 45, 70)]
PARAMS = [
    SamplingParams(
        max_tokens=40, ignore_eos=True, logprobs=2, seed=1, temperature=temperature, adapter=adapter
    )
    for temperature, adapter in [(0, None), (1.0, None), (0, "tuned"), (1.0, "tuned")]
]


@pytest.fixture(scope="module", params=FAMILIES)
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_decoder(folder, request.param, max_position_embeddings=256, **FAMILIES[request.param])
    tokenizer = Tokenizer(models.WordLevel({f"▁{id}": id for id in range(256)}, "▁0"))
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def tuned(folder):
    return save_peft_adapter(folder, folder / "adapter", spread=0.03)


@pytest.fixture(scope="module")
def head(folder):
    return save_new_head(folder)


def save_new_head(folder):
    """As `train-draft` starts one, with the example that it has seen."""
    torch.manual_seed(0)
    base, layers = load_model(folder), default_layers(3)
    runner, tokens = ReferenceRunner(with_taps(base, layers)), PROMPTS[0][:32]
    runner.store.allocate([1] * len(runner.store.groups))
    runner.logits(Step(tokens, [0, 32], [32], [[[0]]] * len(runner.store.groups)))
    best = torch.tensor(tokens[8:])[:, None]
    example = Example(torch.tensor(tokens), torch.tensor(runner.taps(32)), best, torch.zeros(best.shape))
    module = Head(base, [example], 256).bfloat16().float()
    (folder / "draft").mkdir()
    save_tensors(folder / "draft" / "model.safetensors", module.public_tensors())
    (folder / "draft" / "config.json").write_text(json.dumps(module.public_config(layers)))
    return module, example


@pytest.fixture(scope="module")
def alone(folder, tuned):
    with start(folder, prefix_caching=False) as llm:
        return outputs_of([llm.generate(*request)[0] for request in zip(PROMPTS, PARAMS, strict=True)])


def test_an_adapted_answer_has_the_scores_of_peft(folder, tuned):
    with start(folder, quantization="none") as llm:
        [[output]] = outputs_of(llm.generate(PROMPTS[3], PARAMS[3]))
    expected = oracle_logprobs(tuned, PROMPTS[3] + output.token_ids)[len(PROMPTS[3]) - 1 : -1]
    assert output.logprobs == pytest.approx(expected[range(40), output.token_ids], abs=TOLERANCE)


def test_batching_and_prefix_reuse_change_nothing(folder, alone):
    with start(folder, max_step_tokens=24) as llm:
        assert outputs_of(llm.generate(PROMPTS, PARAMS)) == alone
        again = llm.generate(PROMPTS, PARAMS)
    assert outputs_of(again) == alone
    assert again[0].num_cached_tokens >= 96


def test_a_model_that_drafts_for_itself_is_always_right(folder, alone):
    """Which it is only if the draft has its own windows, also in a prefix that it reuses."""
    with start(folder, speculation="draft", draft_model=folder, **TREE | {"draft_top_k": 1}) as llm:
        for _ in range(2):
            results = llm.generate(PROMPTS, PARAMS)
            assert outputs_of(results) == alone
            assert results[0].metrics.tokens_per_step > 3.5


@pytest.mark.parametrize("drafter", ["lookup", "eagle"])
def test_other_drafters_change_nothing(folder, alone, head, drafter):
    with start(folder, speculation=drafter, **TREE) as llm:
        assert outputs_of(llm.generate(PROMPTS, PARAMS)) == alone


def test_a_head_drafts_in_the_engine_as_it_did_in_training(folder, head):
    assert_drafts_as_trained(folder, *head)


@pytest.mark.parametrize("variant", ["Granite MoE", "Gemma 4, small", "gpt-oss", "Phi-4-mini", "Ministral 3"])
def test_a_head_for_a_model_unlike_llama_reads_the_hidden_states_of_transformers(tmp_path, variant):
    oracle = (test_experts if variant in test_experts.VARIANTS else newer_families).save(tmp_path, variant)
    module, example = save_new_head(tmp_path)
    assert_drafts_as_trained(tmp_path, module, example)
    program = load_model(tmp_path).program
    states = oracle(example.tokens[None], output_hidden_states=True).hidden_states
    expected = torch.cat([states[layer][0] for layer in default_layers(3)], dim=1).detach()
    assert (example.features * program.stream_scale - expected).abs().median() < TOLERANCE / 10


def assert_drafts_as_trained(folder, module, example):
    runner = ReferenceRunner(load_eagle(HuggingFaceSource(folder / "draft"), load_model(folder)).model)
    runner.store.allocate([1])
    step = Step(
        example.tokens[1:31].tolist(), [0, 30], [30], [[[0]]], [SampleRequest(row) for row in range(7, 30)]
    )
    step.features = np.pad(example.features[:30].numpy(), [(0, 0), (0, 64)])
    expected = next(module.draft_logits(example, 1)).detach().numpy()
    assert np.abs(runner.logits(step) - expected).max() < TOLERANCE


def test_only_a_window_that_is_asked_for_leads_past_the_trained_context(folder, tuned):
    with pytest.raises(ConfigError, match="trained context of 256"):
        start(folder, max_model_len=257)
    prompt, window = (
        PROMPTS[0] * 3,
        {"attention_window": 40 if "mistral" in folder.name else 72, "sink_tokens": 4},
    )
    with (
        start(folder, **window) as plain,
        start(folder, speculation="draft", draft_model=folder, **window, **TREE) as fast,
    ):
        assert outputs_of(fast.generate(prompt, PARAMS[0])) == outputs_of(plain.generate(prompt, PARAMS[0]))
