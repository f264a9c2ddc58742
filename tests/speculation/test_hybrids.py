"""Every drafter over a model with recurrent layers, and a draft model that has them."""

import random
from dataclasses import replace

import pytest
import torch
from speculation.drafts import save_random_head
from speculation.hybrids import ALPHABET, MTPOracle, save_hybrid
from speculation.test_eagle import candidates  # noqa: F401
from speculation.test_overlapped import deferred  # noqa: F401
from speculation.test_same_output import answers
from support.chat_models import save_chat_model
from support.random_adapters import save_peft_adapter

from fleetwing import LLM, ConfigError, SamplingParams
from fleetwing.cli.main import main
from fleetwing.speculation.drafters.model import DraftModel

# ruff: noqa: F811

GREEDY = SamplingParams(max_tokens=40, temperature=0, logprobs=2, ignore_eos=True)
SAMPLED = replace(GREEDY, temperature=2, top_k=4, seed=5)
REQUESTS = [GREEDY, SAMPLED, replace(SAMPLED, n=2), replace(SAMPLED, regex="[:-C]{30}", ignore_eos=False)]
TREE = {"draft_top_k": 4, "draft_steps": 4, "draft_tree_size": 20, "threads": 1}


def prompt_for(seed, length=30):
    return random.Random(seed).choices(ALPHABET, k=length)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return MTPOracle(tmp_path_factory.mktemp("hybrid")).folder


@pytest.fixture(scope="module")
def plain(hybrid):
    with LLM(hybrid, speculation="off", prefix_caching=False, threads=1) as llm:
        yield llm


@pytest.fixture(scope="module", params=["lookup", "attention", "recurrent", "eagle", "mtp", "auto"])
def drafting(request, tmp_path_factory, hybrid):
    folder = tmp_path_factory.mktemp("draft")
    if request.param == "recurrent":
        save_hybrid(folder, "Nemotron-H")
    elif request.param == "attention":
        save_hybrid(folder, layer_types=["full_attention"], num_hidden_layers=1)
    elif request.param == "eagle":
        save_random_head(folder, save_chat_model(folder / "sizes"), list(ALPHABET))
    else:
        return {"speculation": request.param, **TREE}
    return {"speculation": "eagle" if request.param == "eagle" else "draft", "draft_model": folder, **TREE}


def test_answers_are_those_of_plain_decoding(hybrid, plain, drafting, moves):
    prompts = [prompt_for(seed) for seed in range(len(REQUESTS))]
    expected = answers(plain.generate(prompts, REQUESTS))
    for room in {}, {"kv_cache_tokens": 192, "kv_cache_states": 3}:
        moves.clear()
        with LLM(hybrid, **drafting, **room) as llm:
            results, stats = llm.generate(prompts, REQUESTS), llm.cache_stats()
        assert answers(results) == expected
        assert results[1].metrics.tokens_per_step > 1
        assert moves
        assert (stats.held_blocks, bool(stats.preemptions)) == (0, bool(room))


def test_the_next_turn_resumes_where_an_answer_stopped_inside_an_accepted_path(hybrid, plain, drafting):
    cut = 0
    with LLM(hybrid, **drafting) as llm:
        verifier = llm._runtime.engine._core.verifier
        paths, learn = [], verifier.speculator.learn
        verifier.speculator.learn = lambda verified: paths.append(verified.path) or learn(verified)
        for seed in range(60):
            paths.clear()
            prompt, params = prompt_for(seed), replace(SAMPLED, min_tokens=12, stop=[*":;<=>"])
            [first] = llm.generate([prompt], params)
            written = first.outputs[0].token_ids
            cut += len(written) < 1 + sum(1 + len(path) for path in paths)
            turn = [*prompt, *written, *prompt_for("turn", 5)]
            [second] = llm.generate([turn], short := replace(SAMPLED, max_tokens=3))
            assert second.num_cached_tokens == len(prompt) + len(written) - 1
            assert answers([second]) == answers(plain.generate([turn], short))
            if cut == 2:
                break
    assert cut == 2


@pytest.mark.parametrize("drafting", ["recurrent", "auto"], indirect=True)
def test_with_steps_that_overlap(hybrid, plain, drafting, deferred, moves):
    prompts = [prompt_for(seed) for seed in range(len(REQUESTS))]
    with LLM(hybrid, max_step_tokens=48, **drafting) as llm:
        assert answers(llm.generate(prompts, REQUESTS)) == answers(plain.generate(prompts, REQUESTS))
    assert all([moves, deferred[0].overlapped])


def test_with_an_adapter_a_window_and_no_reuse(tmp_path, hybrid):
    save_peft_adapter(hybrid, tmp_path)
    options = {"adapters": {"tuned": tmp_path}, "attention_window": 40, "prefix_caching": False}
    found = []
    for drafter in {"speculation": "off"}, TREE, TREE | {"draft_model": hybrid}:
        with LLM(hybrid, **options, **drafter) as llm:
            [result] = llm.generate([prompt_for(0, 90)], replace(SAMPLED, adapter="tuned"))
        assert (result.metrics.tokens_per_step > 1) == bool(found)
        found.append(answers([result]))
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize(("children", "levels"), [(3, 4), (40, 3)])
def test_a_recurrent_draft_gives_each_node_the_logits_of_its_path(
    tmp_path, hybrid, candidates, children, levels
):
    """The wider trees take more nodes than a step has room for."""
    oracle, tree = save_hybrid(tmp_path, "LFM2"), {"draft_top_k": children, "draft_steps": levels}
    with LLM(hybrid, speculation="draft", draft_model=tmp_path, quantization="none", **tree) as llm:
        llm.generate([prompt_for(0), prompt_for(1)], replace(SAMPLED, max_tokens=8))
    assert {len(path) for _, path, _ in candidates} == set(range(levels))
    for known, path, found in random.Random(0).sample(candidates, 25):
        expected = oracle(torch.tensor([[*known, *path]])).logits[0, -1].log_softmax(0).tolist()
        assert found == [(token, pytest.approx(expected[token], abs=0.02)) for token, _ in found]


def test_a_recurrent_draft_resumes_from_its_own_snapshots(hybrid, monkeypatch):
    reused, follow = {}, DraftModel._follow

    def spy(self, draft):
        seq = follow(self, draft)
        reused[draft] = seq.blocks.reused
        return seq

    monkeypatch.setattr(DraftModel, "_follow", spy)
    prompt, params = prompt_for(0, 100), replace(SAMPLED, max_tokens=20)
    with LLM(hybrid, speculation="draft", draft_model=hybrid, **TREE) as llm:
        request = llm._runtime.prepare(prompt, params)
        request.request = replace(request.request, boundaries=[77])
        llm._runtime.submit([request])
        written = request.future.result().outputs[0].token_ids
        llm.generate([[*prompt, *written, 7, 8]], params)
        llm.generate([[*prompt[:80], 7, 8]], params)
    first, continued, parted = reused.values()
    assert (first, parted) == (0, 77)
    assert continued >= 120 - 1 - TREE["draft_steps"] - 1


def test_trees_that_recurrent_layers_cannot_verify_are_refused_or_cut_with_a_warning(hybrid, plain, caplog):
    with pytest.raises(ConfigError, match="draft_tree_size must be at most 65 for a model with recurrent"):
        LLM(hybrid, draft_tree_size=66)
    prompts = [prompt_for(0), prompt_for(1)]
    with LLM(hybrid, draft_tree_size=65) as llm:
        assert answers(llm.generate(prompts[:1], SAMPLED)) == answers(plain.generate(prompts[:1], SAMPLED))
        assert "Trees are cut" not in caplog.text
        assert answers(llm.generate(prompts, SAMPLED)) == answers(plain.generate(prompts, SAMPLED))
    assert caplog.text.count("there are 2 of 65 tokens, and recurrent layers verify 64 in a step") == 1


@pytest.mark.parametrize("variant", ["Qwen3.5", "LFM2", "Granite 4", "Nemotron-H"])
def test_a_head_is_trained_for_it(tmp_path, variant):
    save_hybrid(model := tmp_path / "model", variant)
    (tmp_path / "prompts.txt").write_text("\n".join(f"Question {number}" for number in range(4)))
    sizes = ["--max-tokens", "24", "--epochs", "2", "--vocab-size", "10", "--threads", "1"]
    places = [str(tmp_path / "prompts.txt"), "-o", str(tmp_path / "head"), "--model", str(model)]
    assert main(["train-draft", *places, *sizes]) == 0
    with LLM(model, speculation="eagle", draft_model=tmp_path / "head", **TREE) as llm:
        drafted, alone = llm.generate([prompt_for(0)] * 2, [SAMPLED, replace(SAMPLED, speculate=False)])
    assert answers([drafted]) == answers([alone])
    assert drafted.metrics.tokens_per_step > 1
