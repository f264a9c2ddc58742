"""What the files, flags and scripts of TensorRT Edge-LLM's users count on."""

import dataclasses
import json
from pathlib import Path

import pytest

from fleetwing import LLM, SamplingParams
from fleetwing.batch.formats import read_request_file
from fleetwing.protocols.openai.bodies import ChatBody, CompletionBody

FAILURE = "TensorRT Edge LLM cannot handle this request. Fails."
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SYSTEM = {"role": "system", "content": "You are a careful assistant who answers briefly. " * 5}


def question(text, system=SYSTEM, **keys):
    return {"messages": [system, {"role": "user", "content": text}], **keys}


@pytest.fixture
def read(write_requests):
    def read(*requests, **top):
        write_requests(*requests, **top)
        return read_request_file("in.json").entries

    return read


@pytest.mark.parametrize("command", ["llm_inference", "run"])
def test_a_failed_request_has_their_text_and_is_no_answer_to_resume(
    request, command, write_requests, responses
):
    run = request.getfixturevalue(command)
    write_requests("Hello", "word " * 100)
    assert run("--max-model-len", 64).code == 1
    assert [each["output_text"] == FAILURE for each in responses()] == [False, True]
    assert "1 of them kept" in run("--resume").out
    assert responses()[1]["output_text"] != FAILURE


def test_output_text_holds_the_reasoning_as_it_was_written(
    llm_inference, run, write_requests, responses, thinking_flags, tiny_folder
):
    closed = HELLO | {"thinking_budget": 3, "guided_decoding": {"choice": ["yes"]}}
    write_requests(closed, HELLO, HELLO | {"n": 2}, enable_thinking=True, max_generate_length=12)
    assert llm_inference(*thinking_flags).code == 0
    written = Path("out.json").read_text()
    ended, cut, several = responses()
    with LLM(tiny_folder) as llm:
        [plain] = llm.generate(
            cut["formatted_complete_request"], SamplingParams(max_tokens=12, temperature=0)
        )
    assert (cut["output_text"], cut["finish_reason"]) == (plain.outputs[0].text, "max-length")
    assert ended["output_text"].lstrip().startswith(ended["reasoning"])
    assert ended["output_text"].endswith("</r>yes")
    assert [each["output_text"] for each in several["choices"]] == [cut["output_text"]] * 2
    assert (json.loads(written)["version"], ended["answer_text"], cut["answer_text"]) == (2, "yes", "")

    assert "3 of them kept" in llm_inference("--resume", *thinking_flags).out
    assert Path("out.json").read_text() == written
    # Each command writes its own layout, whichever made the answers.
    ran = run("--resume", *thinking_flags)
    assert "3 of them kept" in ran.out and "while thinking have only `reasoning` (3)" in ran.err
    assert [each["output_text"] for each in responses()] == ["yes", "", ""]
    assert "3 of them kept" in llm_inference("--resume", *thinking_flags).out
    assert ended["reasoning"] in responses()[0]["output_text"]
    assert not list(Path().glob("out.json?*"))


def test_only_a_saved_system_prompt_is_reused(profile, write_requests):
    long = "Tell me all that you know. " * 10
    write_requests(question(long), question(long))
    whole = profile()["prefill"]
    assert whole["reused_tokens"] == 0

    other = {"role": "system", "content": SYSTEM["content"] + "Or not."}
    write_requests(question(long, save_system_prompt_kv_cache=True), question(long))
    saved = profile()["prefill"]
    assert 45 * 2 <= saved["reused_tokens"] < whole["computed_tokens"] / 2
    assert saved["reused_tokens"] + saved["computed_tokens"] == whole["computed_tokens"]
    write_requests(question(long, save_system_prompt_kv_cache=True), question(long, other))
    assert profile()["prefill"]["reused_tokens"] == saved["reused_tokens"] / 2


def test_a_run_of_the_profile_is_a_batch(profile, write_requests):
    write_requests(*"abcde", batch_size=2, max_generate_length=6)
    figures = profile()
    prefill, generation = figures["prefill"], figures["generation"]
    assert [each["total_runs"] for each in (prefill, generation, *figures["stages"])] == [3] * 4
    assert generation["average_tokens_per_run"] == pytest.approx(5 * 5 / 3)
    assert prefill["average_time_per_run_ms"] == pytest.approx(
        figures["stages"][0]["gpu_time_stats"]["mean_ms"]
    )
    assert figures["version"] == 2
    assert profile("--batchSize=5")["prefill"]["total_runs"] == 1


def test_the_profile_has_a_jetsons_keys(profile, write_requests):
    write_requests("Hello")
    figures = profile()
    assert figures["peak_unified_memory_bytes"] == figures["peak_cpu_memory_bytes"] > 0
    assert figures["peak_unified_memory_mb"] == figures["peak_unified_memory_bytes"] / 2**20


@pytest.mark.parametrize(
    ("top", "own", "flags"),
    [
        ({"top_p": 0, "temperature": 1}, {}, []),
        ({}, {"priority": "high"}, []),
        ({"batch_size": 0}, {}, ["--batchSize=2"]),
        ({"max_generate_length": -1}, {}, ["--maxGenerateLength=4"]),
        ({}, {}, ["--eagleDraftTopK=100", "--eagleVerifyTreeSize", 1]),
        ({"max_generate_length": 9}, {}, ["--max", 4, "--batch=1", "--de", "--out", "out.json", "--w=0"]),
    ],
    ids=["top_p", "own key", "batch_size", "length", "tree flags", "abbreviations"],
)
def test_what_it_accepts_is_answered(llm_inference, write_requests, responses, tiny_folder, top, own, flags):
    write_requests(HELLO | own, **top)
    assert llm_inference(*flags).code == 0
    with LLM(tiny_folder) as llm:
        [greedy] = llm.chat(HELLO["messages"], SamplingParams(max_tokens=4, temperature=0))
    assert responses()[0]["output_text"] == greedy.outputs[0].text


def test_an_ambiguous_abbreviation_is_refused_and_a_value_is_never_one(llm_inference, write_requests):
    write_requests("Hello")
    assert "--dump could be --dumpOutput or --dumpProfile" in llm_inference("--dump").error
    assert llm_inference("--outputFile", "--dump").code == 0
    assert Path("--dump").exists()


def test_the_columns_of_a_data_set_pass_at_every_level(read):
    columns = {
        "priority": "high",
        "Priority": 3,
        "retention": "30 days",
        "n": "first",
        "temp": "cold",
        "choice": "B",
        "choices": ["a", "b"],
        "options": {"A": "a"},
        "format": "mcq",
        "reasoning": "Since",
        "image_id": "7",
        "images": 2,
        "suffix": "?",
        "prompt": "Hello",
        "prefix": "Q:",
        "model": "mine",
    }
    message = HELLO["messages"][0] | {key: value for key, value in columns.items() if key != "images"}
    plain = read(HELLO)
    assert read(HELLO | columns) == read(HELLO, **columns) == read({"messages": [message]}) == plain
    shown = {"messages": [{"role": "user", "content": [{"type": "image", "image": "cat.png"}]}]}
    assert read(shown | {"image": "cat.png"}) == read(shown)


ASKING = {
    "choice": ["yes", "no"],
    "regex": "a+",
    "ebnf": 'root ::= "a"',
    "images": ["cat.png"],
    "image": "cat.png",
    "options": {"temperature": 0},
    "bad_words": ["a"],
    "num_beams": 2,
    "default_system_prompt": "Be brief.",
}


@pytest.mark.parametrize("key", ASKING)
def test_a_key_that_would_change_the_answer_fails_at_every_level(
    llm_inference, write_requests, responses, key
):
    setting = {key: ASKING[key]}
    part = {"type": "text", "text": "Hello"} | setting
    messages = [HELLO["messages"][0] | setting, {"role": "user", "content": [part]}]
    write_requests(HELLO | setting, *({"messages": [each]} for each in messages), HELLO)
    assert llm_inference().code == 1
    assert [key in (each["error"] or "") for each in responses()] == [True, True, True, False]
    write_requests(HELLO, **setting)
    assert key in llm_inference().error


def test_no_setting_of_another_way_in_is_skipped(read):
    """Each is read, or fails its request, for some value."""
    keys = {*ChatBody.listed_keys(), *CompletionBody.listed_keys(), *ChatBody.translations}
    keys |= {field.name for field in dataclasses.fields(SamplingParams)}
    without_effect = {
        *("cache_prompt", "cache_user", "prompt_cache_key", "safety_identifier", "user", "speculate"),
        *("promptCacheKey", "safetyIdentifier"),
        *("stream", "stream_options", "include_reasoning", "model", "prompt", "suffix"),
        *("parallel_tool_calls", "mirostat_eta", "mirostat_tau", "n_keep"),  # They tune what is refused.
    }
    values, [plain] = [2, "a", True, ["a"], [{"a": 1}], {"seed": 1}], read(HELLO)
    skipped = {key for key in keys if all(job == plain for job in read(*(HELLO | {key: v} for v in values)))}
    assert skipped <= without_effect


def test_a_model_that_names_an_adapter_is_not_skipped(read):
    [entry] = read(HELLO | {"model": "french"}, available_lora_weights={"french": "adapters/french"})
    assert "use lora_name" in getattr(entry, "error", "")


def test_text_parts_are_joined_with_nothing_between(llm_inference, write_requests, responses):
    parts = [{"type": "text", "text": text} for text in ("Add 12", "34")]
    for templated in (True, False):
        write_requests({"messages": [{"role": "user", "content": parts}]}, apply_chat_template=templated)
        assert llm_inference().code == 0
        assert "Add 1234" in responses()[0]["formatted_complete_request"]
