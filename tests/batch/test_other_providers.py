"""Batch files as they were written for other providers of OpenAI's batch API."""

import json

import pytest

from fleetwing.batch.fingerprints import fingerprint_entries
from fleetwing.batch.formats import read_request_file
from fleetwing.batch.items import BatchItem, ChatPrompt, ItemError
from fleetwing.params import SamplingParams

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def read(tmp_path):
    def read(lines, *names):
        (path := tmp_path / "batch.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        return read_request_file(str(path), *names)

    return read


@pytest.mark.parametrize(
    "route",
    [
        {},  # Together, Mistral and Fireworks
        {"method": "POST", "url": "/chat/completions"},  # Azure
        {"method": "post", "url": "v1/chat/completions/"},
        {"url": "/v4/chat/completions"},
        {"url": "https://api.example/openai/deployments/mini/chat/completions?api-version=2024-10-21"},
    ],
)
def test_a_line_needs_no_route_and_may_have_a_providers_own(read, route):
    chat = {"custom_id": "a", "body": {"model": "gpt-4o-mini", "messages": HELLO}} | route
    text = {"custom_id": "b", "body": {"prompt": "Once"}} | {
        k: v.replace("chat/", "") for k, v in route.items()
    }
    expected = [
        BatchItem(ChatPrompt(HELLO), SamplingParams()),
        BatchItem("Once", SamplingParams(max_tokens=16)),
    ]
    assert read([chat, text]).entries == expected


def test_an_integer_id_comes_back_as_it_was(read):
    lines = [
        {"custom_id": id, "url": "/v1/chat/completions", "body": {"messages": HELLO}} for id in (0, "0", 0)
    ]
    file = read(lines)
    assert [type(entry) for entry in file.entries] == [BatchItem, BatchItem, ItemError]
    assert [json.loads(line)["custom_id"] for line in file.write([{}] * 3)] == [0, "0", 0]


def lines_for(*models):
    bodies = [{"model": model, "messages": HELLO} for model in models]
    return [{"custom_id": body["model"], "url": "/v1/chat/completions", "body": body} for body in bodies]


@pytest.mark.parametrize("typed", ["pirat", "priate", "Pirate", "pirate ", "pirate-v2", "base:pirate"])
def test_a_misspelt_adapter_fails_its_line_while_a_providers_model_runs(read, typed):
    others = ["gpt-4o-mini", "o3", "mistral-small-latest", "meta-llama/Llama-3.3-70B-Instruct", "phi4"]
    misspelt, adapted, *plain = read(lines_for(typed, "pirate", *others), ["sql", "pirate"]).entries
    assert isinstance(misspelt, ItemError) and "did you mean 'pirate'?" in misspelt.error
    assert [job.params.adapter for job in (adapted, *plain)] == ["pirate", *[None] * len(others)]


def test_the_models_own_name_is_no_slip(read):
    [job] = read(lines_for("smol-135m"), ["smol-135m-fr"], "smol-135m").entries
    assert job.params.adapter is None


def test_a_fingerprint_changes_with_what_is_written_and_not_with_the_dialect(read):
    def fingerprint(**fields):
        file = read([{"custom_id": "a", "body": {"messages": HELLO, **fields}}])
        return fingerprint_entries(file.entries, {})

    assert fingerprint(n_predict=5, cache_prompt=False) == fingerprint(max_tokens=5)
    assert fingerprint(include_reasoning=False) != fingerprint()
