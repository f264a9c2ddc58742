"""Random models of the hybrid families on the GPU's back end, against `transformers` and through `LLM`."""

import numpy as np
import pytest
import torch
from cluster.local_cloud import LocalTransport
from cuda.conftest import SMALL
from cuda.test_llm import answers, on_gpu, params
from models import mamba_hybrids, qwen_hybrids
from models.checkpoints import differences
from models.oracle import TOLERANCE
from support.random_vision_models import VOCAB_SIZE, save_tokenizer

from fleetwing.backends.cuda.profiling import CUDACeilings
from fleetwing.backends.cuda.runner import CUDARunner
from fleetwing.backends.cuda.store import CUDABlockStore
from fleetwing.backends.split import runner as split_runner
from fleetwing.backends.step import Step
from fleetwing.backends.work import work_by_op
from fleetwing.models import load_model

FAMILIES = {name: module for module in (qwen_hybrids, mamba_hybrids) for name in module.VARIANTS}
TWO_LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FEW_TOKENS = dict.fromkeys((5, 6), 100.0)  # Lookup then often guesses right.
LOOKUP = {"speculation": "lookup", "draft_top_k": 2, "draft_steps": 3, "draft_tree_size": 5}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, heads = (
        tmp_path_factory.mktemp("hybrid"),
        {"linear_num_key_heads": 1, "linear_num_value_heads": 2},
    )
    qwen_hybrids.save_for_chat(folder, **SMALL | TWO_LAYERS | heads)
    return folder


@pytest.fixture
def calls(monkeypatch):
    """The steps that the runners were given, and the paths that their stores replayed."""
    steps, paths, step, replay = [], [], CUDARunner.step, CUDABlockStore.replay
    monkeypatch.setattr(CUDARunner, "step", lambda self, s: steps.append(s.copy()) or step(self, s))
    monkeypatch.setattr(CUDABlockStore, "replay", lambda *given: paths.append(given[-1]) or replay(*given))
    return steps, paths


@pytest.mark.interpreted({"variant": "Qwen3-Next", "dtype": torch.bfloat16})
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("variant", FAMILIES)
def test_each_family_matches_transformers(gpu, tmp_path, variant, dtype):
    oracle = FAMILIES[variant].save(tmp_path, variant, dtype, **gpu.sized({}, TWO_LAYERS))
    assert differences(tmp_path, oracle, target=gpu)[1] < gpu.tolerance(TOLERANCE, dtype == torch.bfloat16)


def test_overlap_stops_hits_and_drafts_change_no_answer(gpu, folder, calls, monkeypatch):
    (steps, paths), first = calls, [5, 6, 6, 5, 5, 6, 5, 6, 6, 6]
    with monkeypatch.context() as patch:
        patch.setattr(CUDARunner, "overlaps", False)
        with on_gpu(folder, prefix_caching=False) as llm:
            [opening] = answers(llm.generate([first], params()))
            prompts = [[*first, *opening[0][:3], 5, 6], [*first[:9], 5]]
            biased = params(max_tokens=6, logit_bias=FEW_TOKENS, temperature=1.0, seed=1)
            expected = [each for prompt in prompts for each in answers(llm.generate([prompt], biased))]

    with on_gpu(folder, **LOOKUP, max_step_tokens=12) as llm:
        steps.clear()
        stopping = params(stop_token_ids=[opening[0][2]], max_tokens=9, speculate=False)
        [(tokens, logprobs)] = answers(llm.generate([first], stopping))
        assert (tokens, logprobs) == (opening[0][:3], opening[1][:3])
        assert [step.token_ids for step in steps[1:]] == [[-1]] * 3  # The last ran past the stop.
        results = llm.generate(prompts, biased)
    assert answers(results) == expected
    assert all(result.num_cached_tokens >= 9 for result in results) and paths


def test_a_state_comes_back_from_pinned_memory(gpu, folder):
    first, second = list(range(10)), list(range(100, 110))
    with on_gpu(folder, kv_cache_states=2, kv_host_memory="1MiB") as llm:
        cold, _, warm = (llm.generate([ids], params(max_tokens=1))[0] for ids in (first, second, first))
    assert warm.num_cached_tokens == 9 and answers([warm]) == answers([cold])


def test_a_recurrence_is_held_against_the_rate_of_fp32(gpu, folder):
    runner = gpu.open(load_model(folder), quantization="int8")
    ceilings, work = CUDACeilings(runner), work_by_op(runner, Step([1], [0, 1], [1], []), VOCAB_SIZE)
    ceilings.measure()
    assert (
        work["delta_net"].multiply_adds.keys() == {"f32"} and ceilings.compute_seconds(work["delta_net"]) > 0
    )


def test_parts_with_only_states_only_attention_or_no_cache_give_what_the_whole_does(
    gpu, tmp_path, calls, monkeypatch
):
    monkeypatch.setattr(split_runner, "open_transport", lambda *_: LocalTransport())
    sizes = SMALL | {"vocab_size": VOCAB_SIZE, "num_hidden_layers": 3, "mamba_num_heads": 2}
    mamba_hybrids.save(tmp_path, "Nemotron-H", **sizes, hybrid_override_pattern="*M-")
    save_tokenizer(tmp_path, "smolvlm")
    prompt, request = [6, 5, 5, 5, 5], params(max_tokens=7, logit_bias={5: 100.0})
    with on_gpu(tmp_path) as llm:
        whole = answers(llm.generate([prompt], request))
    with on_gpu(tmp_path, **LOOKUP, edge_first_layers=1, edge_last_layers=1, cloud_device="cuda") as llm:
        assert answers(llm.generate([prompt], request)) == whole and calls[1]
    with on_gpu(tmp_path, device="cpu", quantization="none") as llm:
        [(tokens, logprobs)] = answers(llm.generate([prompt], request))
    assert tokens == whole[0][0]
    np.testing.assert_allclose(logprobs, whole[0][1], atol=TOLERANCE)
