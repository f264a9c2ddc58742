from pathlib import Path

import pytest

from fleetwing.engine.stats import StepRecorder

SYSTEM = {"role": "system", "content": "You are a careful assistant who answers briefly. " * 10}


def question(text, **keys):
    return {"messages": [SYSTEM, {"role": "user", "content": text}], **keys}


def test_flags_override_the_file_and_batch_size_is_the_concurrency(
    profile, write_requests, responses, monkeypatch
):
    steps, record = [], StepRecorder.record
    monkeypatch.setattr(StepRecorder, "record", lambda *given: steps.append(1) or record(*given))
    write_requests("a", "b", "c", "d", batch_size=1, max_generate_length=50)

    def decode_steps(*args):
        steps.clear()
        figures = profile("--maxGenerateLength=20", *args)
        assert figures["generation"]["generated_tokens"] == 4 * 19
        return len(steps) - figures["prefill"]["total_runs"]

    assert decode_steps() == 4 * 19
    alone = [response["output_text"] for response in responses()]
    assert decode_steps("--batchSize", 4) < 4 * 19
    assert [response["output_text"] for response in responses()] == alone
    assert [response["batch_idx"] for response in responses()] == [0, 1, 2, 3]


def test_warm_up_leaves_no_trace(profile, write_requests, responses):
    write_requests(question("a", cache_salt="mine"))
    cold, answers = profile(), responses()
    warm = profile("--warmup", 2)
    assert warm["prefill"]["reused_tokens"] == 0
    assert warm["prefill"]["computed_tokens"] == cold["prefill"]["computed_tokens"]
    assert warm["generation"]["generated_tokens"] == cold["generation"]["generated_tokens"]
    assert responses() == answers


def test_warm_up_writes_nothing_to_a_disk_tier(profile, write_requests):
    def blocks_on_disk(folder, *args):
        assert profile("--kv-cache-dir", folder, *args)["prefill"]["reused_tokens"] == 0
        return {path.relative_to(folder) for path in Path(folder).rglob("*")}

    write_requests(question("a"))
    assert blocks_on_disk("warm", "--warmup", 1) == blocks_on_disk("cold") != set()


@pytest.mark.parametrize(
    ("first", "second", "reuses"),
    [
        ({"context_cache_lookup_policy": "use_cache"}, {"context_cache_lookup_policy": "use_cache"}, True),
        ({"context_cache_lookup_policy": "use_cache"}, {"context_cache_lookup_policy": "bypass"}, False),
        ({"context_cache_lookup_policy": "bypass"}, {"context_cache_lookup_policy": "bypass"}, False),
        ({"cache_salt": "a"}, {"cache_salt": "a"}, True),
        ({"cache_salt": "a"}, {"cache_salt": "b"}, False),
    ],
)
def test_cache_keys_decide_reuse(profile, write_requests, first, second, reuses):
    write_requests(question("a", **first), question("b", **second))
    assert (profile()["prefill"]["reused_tokens"] > 0) == reuses


@pytest.mark.parametrize(
    "hold", [{"save_system_prompt_kv_cache": True}, {"retention": {"ranges": [{"priority": 100}]}}]
)
def test_a_held_system_prompt_outlasts_a_flood(profile, write_requests, hold):
    def reused_by_the_last(first):
        flood = [{"messages": [{"role": "user", "content": f"{word} " * 150}]} for word in "abcdef"]
        flood = [request | {"cache_salt": str(index)} for index, request in enumerate(flood)]
        figures = []
        for last in ([], [question("again", cache_salt="s")]):
            write_requests(question("first", cache_salt="s", **first), *flood, *last)
            figures.append(profile("--kv-cache-tokens", 512, "--max-model-len", 256)["prefill"])
        return figures[1]["reused_tokens"] - figures[0]["reused_tokens"]

    assert reused_by_the_last({}) == 0
    assert reused_by_the_last(hold) > 80


def test_the_console_shows_only_what_is_asked(llm_inference, write_requests, responses):
    write_requests("Hello")
    quiet = llm_inference()
    loud = llm_inference("--dumpOutput", "--dumpProfile", "--debug")
    for text in (responses()[0]["output_text"], "llm_prefill", "p99"):
        assert text in loud.out
        assert text not in quiet.out


def test_a_failed_request_exits_1_with_the_output_written(llm_inference, write_requests, responses):
    write_requests({"messages": []}, "Hello")
    assert llm_inference("--warmup", 1).code == 1
    assert [response["finish_reason"] for response in responses()] == ["error", "max-length"]


@pytest.mark.parametrize(
    "args",
    [["--batchSize", 0], ["--maxGenerateLength=-1"], ["--warmup", "x"], ["--nonsense"], ["--batchSize"]],
)
def test_a_bad_argument_exits_1(llm_inference, write_requests, no_model, args):
    write_requests("Hello")
    assert args[0].partition("=")[0] in llm_inference(*args).error


def test_unused_flags_pass_at_their_defaults(llm_inference, write_requests):
    write_requests("Hello")
    assert llm_inference("--eagleDraftTopK=10", "--multimodalEngineDir", "").code == 0


def test_a_tensorrt_folder_gets_advice(llm_inference, write_requests):
    write_requests("Hello")
    Path("llm.engine").touch()
    assert "TensorRT engine" in llm_inference("--engineDir", ".").error
