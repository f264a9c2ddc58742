"""The whole engine on the GPU's back end, against its own plain loop and against the CPU."""

import gc

import numpy as np
import pytest
from backends.encoded import traced_model, vision
from speculation.drafts import save_random_head
from support.interpreter import MEMORY
from support.random_adapters import save_peft_adapter
from support.random_vision_models import save_random_gemma3

from fleetwing import LLM, ConfigError, SamplingParams
from fleetwing.backends.cuda.runner import CUDARunner

PROMPTS = [[5, 6, 7] * 7, [9], [5, 6, 7] * 3 + [8]]


def params(**fields):
    return SamplingParams(**{"max_tokens": 4, "temperature": 0, "logprobs": 1, "ignore_eos": True} | fields)


def answers(results):
    assert not any(result.error for result in results)
    return [(each.token_ids, each.logprobs) for result in results for each in result.outputs]


def on_gpu(folder, **options):
    return LLM(folder, **{"device": "cuda", "speculation": "off", "max_model_len": 96} | options)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_overlapped_steps_give_the_answers_of_the_plain_loop(gpu, small_folder, tmp_path, monkeypatch):
    save_peft_adapter(small_folder, tmp_path, target_modules=["v_proj"])
    requests = [
        params(temperature=1.0, top_p=0.9, seed=1, n=2),
        params(adapter="tuned", max_tokens=6),
        params(repetition_penalty=1.3, regex="[a-z]+"),
    ]
    options = {"adapters": {"tuned": tmp_path}, "max_step_tokens": 20}
    tokens, step = [], CUDARunner.step
    monkeypatch.setattr(CUDARunner, "step", lambda self, s: tokens.extend(s.token_ids) or step(self, s))
    with on_gpu(small_folder, **options) as llm:
        overlapped, profile = answers(llm.generate(PROMPTS, requests)), llm.profile()
    assert min(tokens) < 0
    assert profile["peak_gpu_memory_bytes"] > 0 and profile["stages"][0]["total_gpu_time_ms"] > 0

    tokens.clear()
    monkeypatch.setattr(CUDARunner, "overlaps", False)
    with on_gpu(small_folder, **options) as llm:
        assert answers(llm.generate(PROMPTS, requests)) == overlapped
    assert min(tokens) >= 0
    with LLM(small_folder, device="cpu", quantization="none", **options) as llm:
        for ours, cpus in zip(overlapped, answers(llm.generate(PROMPTS, requests)), strict=True):
            assert ours[0] == cpus[0]
            np.testing.assert_allclose(ours[1], cpus[1], atol=0.02)


@pytest.mark.parametrize("kind", ["draft", "eagle"])
def test_a_draft_shares_the_gpu_and_changes_no_answer(gpu, small_folder, tmp_path, kind):
    draft = small_folder if kind == "draft" else save_random_head(tmp_path, small_folder, list(range(40)))
    with on_gpu(small_folder) as llm:
        expected = answers(llm.generate([[9, 8]], params()))
    tree = {"draft_top_k": 2, "draft_steps": 2, "draft_tree_size": 4}
    with on_gpu(small_folder, speculation=kind, draft_model=draft, **tree) as llm:
        assert answers(llm.generate([[9, 8]], params())) == expected
        profile = llm.profile()
    assert profile["peak_gpu_memory_bytes"] > 0 and len(gpu.gpus) in (0, 2)
    assert profile["eagle_generation"]["average_acceptance_rate"] > (1 if kind == "draft" else 0)


def test_a_prefix_comes_back_from_pinned_memory(gpu, small_folder):
    first, second = list(range(33)), list(range(100, 140))
    with on_gpu(small_folder, max_model_len=64, kv_cache_tokens=64, kv_host_memory="1MiB") as llm:
        cold, _, warm = (llm.generate([ids], params(max_tokens=1))[0] for ids in (first, second, first))
    assert warm.num_cached_tokens == 32 and answers([warm]) == answers([cold])


def test_a_step_is_profiled_by_the_gpus_clock(stand_in, small_folder, monkeypatch):
    monkeypatch.setattr("support.stand_in_gpu.Event.elapsed_time", lambda self, end: 1234.0)
    with on_gpu(small_folder) as llm:
        llm.generate([[9]], params(max_tokens=1))
        assert llm.profile()["stages"][0]["total_gpu_time_ms"] == pytest.approx(1234)


def cache_bytes(folder, **options):
    with on_gpu(folder, max_model_len=2048, max_batch_size=256, **options) as llm:
        return llm._runtime.engine.runner._kv.memory[0].nbytes


def test_the_cache_is_sized_from_the_gpus_free_memory(stand_in, small_folder, monkeypatch):
    sizes = []
    for mebibytes in (12, 22):
        stand_in.properties["memory"] = mebibytes << 20
        sizes.append(cache_bytes(small_folder))
    # Of nine tenths of the difference, each block of 2 KiB is charged 1.5 KiB more for its record.
    assert sizes[1] - sizes[0] == pytest.approx((9 << 20) * 2 / 3.5, rel=0.05)
    assert cache_bytes(small_folder, memory="8MiB") < 8 << 20
    monkeypatch.setattr("fleetwing.system.available_memory", lambda: 1 << 30)
    with pytest.raises(ConfigError, match="pinned"):
        cache_bytes(small_folder, kv_host_memory="2GiB")

    stand_in.properties["is_integrated"] = 1  # The budget is then the host's, as on a CPU.
    with pytest.raises(ConfigError, match="interpreter"):
        cache_bytes(small_folder, memory="8MiB")


def test_an_encoder_says_what_a_large_input_takes(stand_in, tmp_path):
    runner = stand_in.open(traced_model(tmp_path, vision))
    gc.collect()
    before = MEMORY.in_use()
    usual = runner._encoder(4096)
    between = MEMORY.in_use()
    large = runner._encoder(4 * 10_000)
    more = MEMORY.in_use() - between - (between - before)
    assert large.nbytes > usual.nbytes and not runner.encoding_bytes(1024)
    assert more < runner.encoding_bytes(10_000) < 1.5 * more


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_an_adapter_fits_beside_a_cache_that_fills_the_budget(stand_in, small_folder, tmp_path, caplog):
    save_peft_adapter(small_folder, tmp_path, target_modules="all-linear")
    stand_in.properties["memory"] = 12 << 20
    cache_bytes(small_folder, adapters={"tuned": tmp_path})
    assert "Adapters take" not in caplog.text
    cache_bytes(small_folder, adapters={"tuned": tmp_path}, memory="8MiB")
    assert "Adapters take" in caplog.text


def test_a_gpu_that_holds_only_gemmas_text_model_runs_that(stand_in, tmp_path, caplog):
    stand_in.properties["memory"] = 7 << 20
    with on_gpu(save_random_gemma3(tmp_path)) as llm:
        assert not llm._runtime.renderer.takes_images
    assert "cannot start with its vision tower" in caplog.text


def test_what_does_not_fit_the_gpu_is_named(stand_in, small_folder):
    stand_in.properties["memory"] = 100_000
    with pytest.raises(ConfigError, match=r'model does not fit.*"int4"'):
        on_gpu(small_folder)
    stand_in.properties["memory"] = 12 << 20
    with pytest.raises(ConfigError, match="the GPU's free memory"):
        on_gpu(small_folder, kv_cache_tokens=1 << 20)
