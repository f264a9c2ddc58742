import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest

from fleetwing.batch import edge_llm
from fleetwing.batch.edge_llm_schema import FOREIGN_KEYS
from fleetwing.batch.files import FileError
from fleetwing.batch.fingerprints import fingerprint_entries
from fleetwing.batch.formats import read_request_file
from fleetwing.batch.items import BatchItem, ChatPrompt, ItemError, RequestFile
from fleetwing.frontend.inputs import template_variables
from fleetwing.params import Retention, RetentionRange, SamplingParams

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
Read = Callable[..., RequestFile]


@pytest.fixture
def read(tmp_path: Path) -> Read:
    def read(*requests: Any, **top: Any) -> RequestFile:
        path = tmp_path / "requests.jsonl"  # The extension misleads on purpose.
        path.write_text(json.dumps({**top, "requests": requests}, indent=1))
        return read_request_file(str(path))

    return read


def test_the_defaults_are_edge_llms(read: Read) -> None:
    file = read(HELLO)
    params = SamplingParams(
        max_tokens=256, temperature=1.0, top_k=50, top_p=0.8, min_p=0, repetition_penalty=1
    )
    options = {"add_generation_prompt": True, "enable_thinking": False}
    assert file.entries == [BatchItem(ChatPrompt(HELLO["messages"], options), params)]
    assert file.batch_size == 1


def test_an_effort_decides_thinking_unless_the_file_does_and_is_in_the_fingerprint(read: Read) -> None:
    low, quiet = HELLO | {"reasoning_effort": "low"}, HELLO | {"enable_thinking": False}
    entries = read(HELLO, low, quiet, reasoning_effort="high").entries
    assert [template_variables(entry.prompt.options) for entry in entries] == [
        {"reasoning_effort": "high", "enable_thinking": True},
        {"reasoning_effort": "low", "enable_thinking": True},
        {"reasoning_effort": "high", "enable_thinking": False},
    ]
    assert fingerprint_entries(entries[:1], {}) != fingerprint_entries(entries[1:2], {})


def test_a_request_inherits_and_overrides(read: Read) -> None:
    own = {
        "sampling_seed": 0,
        "num_logprobs": 0,
        "context_cache_lookup_policy": "use_cache",
        "stop": "END",
        "retention": {"ranges": [{"end": 8, "priority": 90, "seconds": 5}]},
    }
    shared = {"sampling_seed": 7, "num_logprobs": 2, "context_cache_lookup_policy": "bypass"}
    first, second = read(HELLO, HELLO | own, **shared, cache_salt="a", temperature=0.0009).entries
    assert (first.params.seed, first.params.logprobs, first.bypass_cache) == (7, 2, True)
    assert (second.params.seed, second.params.logprobs, second.bypass_cache) == (0, None, False)
    assert list(second.params.stop) == ["END"]
    assert second.params.retention == Retention(ranges=[RetentionRange(0, 8, 90, 5)])
    assert (second.params.cache_salt, second.params.temperature) == ("a", 0)


def test_nulls_and_whole_floats_read_like_clean_values(read: Read) -> None:
    untidy = read(HELLO | {"stop": None}, top_k=None, max_generate_length=256.0)
    assert untidy.entries == read(HELLO).entries


def test_keys_of_the_users_own_pass_and_are_listed(read: Read) -> None:
    own = dict.fromkeys(["reference", "id", "request_id", "topic", "step", "type", "text", "category"], "x")
    file = read(HELLO | own, description="mine")
    assert file.entries == read(HELLO).entries
    assert file.ignored_keys == {*own, "description"}


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("Temperature", "did you mean 'temperature'"),
        ("max_generate_lenght", "did you mean 'max_generate_length'"),
        ("topK", "did you mean 'top_k'"),
        ("top_p ", "did you mean 'top_p'"),
        ("max_tokens", "did you mean 'max_generate_length'"),
        ("seed", "did you mean 'sampling_seed'"),
        ("stop", "move it to a request"),
        ("stpo", "did you mean 'stop', in a request"),
    ],
)
def test_a_near_miss_at_the_top_refuses_the_file(read: Read, key: str, advice: str) -> None:
    with pytest.raises(FileError, match=f"{key}: .*{advice}"):
        read(HELLO, **{key: 1})


def said(**message: Any) -> dict[str, Any]:
    return {"messages": [{"role": "user", **message}]}


@pytest.mark.parametrize(
    ("request_", "error"),
    [
        ("Hello", "should be an object in braces, not 'Hello'"),
        ({}, "messages: missing"),
        ({"messages": []}, "messages: should not be empty"),
        ({"message": []}, "message: unknown key; did you mean 'messages'?"),
        (HELLO | {"temperature": 0}, "temperature: has no effect here; move it to the top level"),
        (HELLO | {"sampling_seed": True}, "sampling_seed: should be a valid integer, not true"),
        (HELLO | {"stop": [1]}, "stop[0]: should be a valid string, not 1"),
        (HELLO | {"retention": {"forever": True}}, "retention.forever: unknown key; use ranges"),
        (HELLO | {"adapter": "french"}, "did you mean 'lora_name'?"),
        (HELLO | {"logit_bias": {"the": 1}}, "logit_bias: keys should be token ids, not 'the'"),
        (HELLO | {"guided_decoding": {"regex": "a", "choice": ["a"]}}, "has regex and choice; keep one"),
        (HELLO | {"guided_decoding": {"json": {}}}, "guided_decoding.json: unknown key; use json_object"),
        (HELLO | {"n": 3, "beam_width": 2}, "n must be at most beam_width"),
        (said(), "messages[0]: content is missing"),
        (said(content=7), "messages[0].content: should be a string or a list of parts, not 7"),
        (said(Content="Hi"), "messages[0].Content: unknown key; did you mean 'content'?"),
        (said(content="Hi", role="User"), "messages[0].role: should be 'system'"),
        (said(content=[{"type": "video", "video": "cat.mp4"}]), "does not support video"),
    ],
)
def test_a_bad_request_is_rejected_alone(read: Read, request_: Any, error: str) -> None:
    before, bad, after = read(HELLO, request_, HELLO).entries
    assert isinstance(bad, ItemError)
    assert error in bad.error
    assert isinstance(before, BatchItem)
    assert after == before


@pytest.mark.parametrize("key", FOREIGN_KEYS)
def test_another_formats_key_is_refused_by_name_unless_neutral(read: Read, key: str) -> None:
    row, shaped = FOREIGN_KEYS[key], {"choice": ["a"], "regex": "a", "prefix": True}
    shaped["streaming"] = {"enable": True}
    neutral = [value for value in (None, False, "", [], {}, *row.neutral) if row.allows(value)]
    asking = shaped.get(key, [{"name": "a"}] if key in ("documents", "functions") else {"seed": 2})
    *accepted, refused = read(*(HELLO | {key: value} for value in [*neutral, asking])).entries
    assert accepted == read(HELLO).entries * len(neutral)
    assert refused.error.startswith(f"{key}: this release does not support")


def test_our_own_keys_reach_the_parameters_from_either_level(read: Read) -> None:
    keys = {
        "n": 2,
        "best_of": 3,
        "length_penalty": 0.5,
        "min_p": 0.1,
        "min_tokens": 4,
        "ignore_eos": True,
        "presence_penalty": 1,
        "frequency_penalty": -1,
        "repetition_penalty": 1.1,
        "stop_token_ids": (7,),
        "thinking_budget": 0,
        "priority": -5,
    }
    [inherited], [own] = read(HELLO, **keys).entries, read(HELLO | keys, n=5, min_p=0.9).entries
    assert inherited == own
    assert {name: getattr(own.params, name) for name in keys} == keys


def test_beams_leave_the_files_sampling_unless_one_level_asks_for_both(read: Read) -> None:
    sampled, searched = read(HELLO, HELLO | {"beam_width": 2}, temperature=0.7).entries
    assert (sampled.params.temperature, searched.params.temperature) == (0.7, 0)
    assert read(HELLO, beam_width=2).entries == [searched]
    with pytest.raises(FileError, match="beam_width cannot be combined with sampling"):
        read(HELLO, beam_width=2, temperature=0.7)


def test_adapter_paths_start_from_the_working_directory_then_the_file(
    read: Read, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    for folder in ("work/both", "both", "lora/beside"):
        (tmp_path / folder).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")
    paths = {"a": "both", "b": "lora/beside", "c": "lora\\beside"}
    entries = read(*(HELLO | {"lora_name": name} for name in paths), available_lora_weights=paths).entries
    assert [job.adapter_path for job in entries] == [Path("both"), *[tmp_path / "lora/beside"] * 2]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "is empty"),
        ("[]", "is not a request file"),
        ("Why is the sky blue?\n", "is not JSON; write"),
        ('[{"custom_id": "a", "body": {}}]', "put each request on a line of its own"),
        ("```json\n{}\n```", "line 1, column 1: remove this Markdown fence"),
        ('{"top_k": "4", "requests": [{}]}', "top_k: should be a valid integer without quotes"),
        (json.dumps(HELLO), "is not a request file"),
        (f"{json.dumps(HELLO)}\n{json.dumps(HELLO)}", "JSON lines of another kind"),
        ('{"requests": []}', "requests: should not be empty"),
        ('{"requests": [\n{"custom_id": "a", "url": "b", "messages": []}\n}', "line 3, column 1"),
    ],
)
def test_a_file_of_the_wrong_shape_is_explained(tmp_path: Path, text: str, message: str) -> None:
    path = tmp_path / "requests.json"
    path.write_text(text)
    with pytest.raises(FileError, match=message):
        read_request_file(str(path))


def test_too_many_requests_are_refused(read: Read, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(edge_llm, "MAX_REQUESTS", 2)
    assert len(read(HELLO, HELLO).entries) == 2
    with pytest.raises(FileError, match="limit of 2 requests"):
        read(HELLO, HELLO, HELLO)
