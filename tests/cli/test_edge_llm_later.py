"""The flags, keys and figures that TensorRT Edge-LLM added after release 0.4.0."""

import json
import re
from pathlib import Path

import pytest
from speculation.hybrids import MTPOracle

from fleetwing.batch.formats import read_request_file
from fleetwing.cli.edge_llm_flags import REFUSED_FLAGS
from fleetwing.sources.vocab_map import write_vocab_map

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SYSTEM = {"role": "system", "content": "You are a careful assistant who answers briefly. " * 10}


def question(text, **keys):
    return {"messages": [SYSTEM, {"role": "user", "content": text}], **keys}


@pytest.fixture
def read(write_requests):
    def read(*requests, **top):
        write_requests(*requests, **top)
        return read_request_file("in.json")

    return read


@pytest.fixture
def engine(tiny_folder):
    """An engine's folder for the tiny model."""
    config = json.loads((tiny_folder / "config.json").read_text()) | {"edgellm_version": "0.11.0"}
    (folder := Path("engine")).mkdir()
    (folder / "llm.engine").touch()
    (folder / "config.json").write_text(json.dumps(config | {"reduced_vocab_size": 40}))
    (folder / "vocab_map.safetensors").write_bytes(write_vocab_map(range(40)))
    return folder


def test_flags_with_hyphens_and_neutral_values(llm_inference, write_requests, responses, tiny_folder):
    write_requests("a", "b")
    flags = ("--engine-dir", tiny_folder, "--batch-size=2", "--max-gen", 3, "--spec-draft-top-k", 10)
    assert (
        llm_inference(*flags, "--tp-size", 1, "--dsparkScheduler=off", "--specV=60", "--jump-forward").code
        == 0
    )
    assert [(each["batch_idx"], each["generated_token_count"]) for each in responses()] == [(0, 3), (1, 3)]


def test_each_flag_that_we_lack_is_refused_with_its_reason(llm_inference, no_model):
    typed = {"--tp-size": "--tpSize", "--visual-prune": "--visualPrune", "--enableAud": "--enableAudioOutput"}
    for spelling, flag in (typed | {flag: flag for flag in REFUSED_FLAGS}).items():
        assert (
            f"{spelling} is not supported: {REFUSED_FLAGS[flag].reason}" in llm_inference(spelling, 2).error
        )


def test_num_logprobs_goes_to_50_and_the_flag_wins_over_both_levels(llm_inference, write_requests, responses):
    def widths(*flags):
        assert llm_inference(*flags).code == 0
        return [{*map(len, each.get("logprobs", []))} for each in responses()]

    write_requests(HELLO, HELLO | {"num_logprobs": 50}, num_logprobs=2)
    assert widths() == [{2}, {50}]
    assert widths("--numLogprobs=3") == [{3}, {3}]
    assert widths("--num-logprobs", 0) == [set(), set()]
    write_requests(HELLO, num_logprobs=51)
    assert "num_logprobs" in llm_inference().error


def test_context_reuse_and_its_figures(llm_inference, profile, write_requests, responses):
    write_requests(question("a"), question("b"), question("c", context_cache_lookup_policy="bypass"))
    cold, answers = profile(), responses()
    warm = profile("--enableContextReuse", "--warmup=1")
    assert "context_cache" not in cold and responses() == answers
    assert warm["prefill"]["reused_tokens"] > cold["prefill"]["reused_tokens"] == 0
    assert warm["context_cache"] == {
        "admitted_sequences": 3,
        "hit_sequences": 1,
        "media_aware_sequences": 0,
        "lookup_bypass_sequences": 1,
        "reused_tokens": warm["prefill"]["reused_tokens"],
    }
    clock = warm["wall_clock"]
    assert clock["generated_tokens"] == warm["generation"]["generated_tokens"] == 9
    assert clock["total_time_ms"] >= sum(stage["total_gpu_time_ms"] for stage in warm["stages"])
    assert "drop --no-prefix-caching" in llm_inference("--enableContextReuse", "--no-prefix-caching").error


def test_a_checkpoint_runs_in_place_of_its_engine_with_that_vocabulary(
    llm_inference, write_requests, responses, engine, tiny_folder
):
    write_requests("Hello", num_logprobs=50)
    assert "add --vocab-map engine/vocab_map.safetensors" in llm_inference("--engineDir", engine).error
    assert llm_inference("--engineDir", engine, "--checkpointDir", tiny_folder).code == 0
    assert {each["token_id"] for each in responses()[0]["logprobs"][0]} == set(range(40))
    assert "is no engine" in llm_inference("--checkpointDir", engine).error
    (engine / "config.json").write_text('{"hidden_size": 4096}')
    assert "sizes of the engine" in llm_inference("--engineDir", engine, "--checkpointDir", tiny_folder).error


def test_a_visual_engine_names_its_model(llm_inference, write_requests, engine):
    write_requests("Hello")
    (engine / "config.json").write_text('{"vision_config": {}, "_name_or_path": "Some/Model-VL"}')
    ran = llm_inference("--multimodalEngineDir", engine)
    assert ran.code == 0 and "Pass Some/Model-VL" in ran.err


def test_spec_decode_takes_the_models_mtp_head(profile, write_requests, responses):
    Path("hybrid").mkdir()
    MTPOracle(Path("hybrid").absolute())
    write_requests("abc", apply_chat_template=False, max_generate_length=8, ignore_eos=True)
    plain, answers = profile("--engineDir=hybrid"), responses()
    tree = ("--specDraftTopK=1", "--spec-proposal-tokens=3", "--specVerifySize=4")
    drafted = profile("--engineDir=hybrid", "--spec-decode", *tree)
    assert responses() == answers
    assert drafted["mtp_generation"]["total_generated_tokens"] == plain["generation"]["generated_tokens"] == 7


def test_keys_that_change_no_answer_are_checked_and_listed(read):
    keys = {"context_cache_commit_policy": "prefill_state_only", "spec_proposal_sampling": "greedy"}
    file = read(HELLO, **keys, diffusion_max_denoising_steps=0, streaming={"enable": False})
    assert file.entries == read(HELLO).entries and file.ignored_keys == {*keys, "streaming"}


@pytest.mark.parametrize(
    ("top", "words"),
    [
        ({"talker_temperature": 0.9}, "speech output"),
        ({"streaming": {"enable": True}}, "speech output"),
        ({"diffusion_config": {"max_denoising_steps": 8}}, "diffusion models"),
        ({"request_defaults": {"max_generate_length": 8}}, "at the top level"),
        ({"spec_proposal_sampling": "sometimes"}, "'probabilistic'"),
        ({"system_prompt": "Be brief."}, "'messages'"),
    ],
)
def test_what_we_cannot_honour_stops_the_run(llm_inference, write_requests, no_model, top, words):
    write_requests(question("a"), **top)
    assert re.search(f"{next(iter(top))}: .*{words}", llm_inference().error)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "audio", "audio": "a.flac"}, "audio"),
        ({"type": "video", "frames": ["a.png"], "fps": 1.0}, "video"),
        ({"type": "image", "image": "a.png", "do_resize": False}, "images that skip"),
    ],
)
def test_a_part_that_we_cannot_honour_is_named(read, part, words):
    [entry] = read({"messages": [{"role": "user", "content": [part]}]}).entries
    assert f"does not support {words}" in entry.error


def test_a_system_prompt_that_only_repeats_the_messages_is_the_users_own(read):
    plain = read(question("a"), question("b")).entries
    assert read(question("a"), question("b"), system_prompt=SYSTEM["content"]).entries == plain


def test_jump_forward_and_empty_modes(read):
    def guided(**keys):
        return read(HELLO | {"guided_decoding": keys}).entries[0]

    assert guided(choice=["a"], jump_forward=True, regex="", structural_tag="") == guided(choice=["a"])
    assert "needs a constraint" in guided(jump_forward=True).error
