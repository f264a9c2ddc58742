import json
from pathlib import Path
from typing import Any

import pytest
from openai.types.chat import ChatCompletion

from fleetwing.batch import formats as request_file
from fleetwing.batch.files import FileError
from fleetwing.batch.items import BatchItem, ChatPrompt, ItemError, ItemResult, RequestFile
from fleetwing.batch.openai_batch import OpenAiBatchFile
from fleetwing.params import SamplingParams
from fleetwing.results import Output, Result, ToolCall

HELLO = [{"role": "user", "content": "Hello"}]


def chat(custom_id: str = "bad", **body: Any) -> dict[str, Any]:
    body = {"model": "any", "messages": HELLO, **body}
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


def completion(custom_id: str = "bad", **body: Any) -> dict[str, Any]:
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}


def read(folder: Path, *lines: dict[str, Any] | bytes) -> RequestFile:
    path = folder / "batch.json"  # The extension misleads on purpose.
    path.write_bytes(b"\n".join(x if isinstance(x, bytes) else json.dumps(x).encode() for x in lines))
    return request_file.read_request_file(str(path))


def test_both_endpoints_become_jobs(tmp_path: Path) -> None:
    developer = [{"role": "developer", "content": [{"type": "text", "text": t} for t in ("Be", "brief")]}]
    file = read(
        tmp_path,
        chat("a", n=1, presence_penalty=0.0, response_format={"type": "text"}, stream=False, store=False),
        chat("b", messages=developer, max_completion_tokens=5, logprobs=True, seed=0),
        completion("c", prompt=["Once"], logprobs=2),
        completion("d", prompt=[1, 2], max_tokens=3),
    )
    assert file.entries == [
        BatchItem(ChatPrompt(HELLO), SamplingParams()),
        BatchItem(
            ChatPrompt([{"role": "system", "content": "Be\nbrief"}]),
            SamplingParams(max_tokens=5, logprobs=0, seed=0),
        ),
        BatchItem("Once", SamplingParams(max_tokens=16, logprobs=2)),
        BatchItem([1, 2], SamplingParams(max_tokens=3)),
    ]
    assert (file.ignored_keys, file.models_named) == ({"store"}, {"any"})


def test_a_line_is_answered_as_the_server_would(tmp_path: Path) -> None:
    tools = [{"type": "function", "function": {"name": "now"}}]
    file = read(tmp_path, b"{", chat(tools=tools, tool_choice="required", n=2, adapter="poet"))
    options = {"tools": tools, "tool_choice": "required"}
    assert file.entries[1] == BatchItem(ChatPrompt(HELLO, options), SamplingParams(n=2, adapter="poet"))

    call = ToolCall(index=0, id="call_1", name="now", arguments="{}")
    output = Output(text="", tool_calls=[call], token_ids=[7], finish_reason="tool_calls")
    result = Result(outputs=[output, output], prompt_token_ids=[1, 2, 3])
    record = file.answered(1, ItemResult(result, "", "", "base", vocabulary=None), "abc")
    body = ChatCompletion.model_validate(record["response"]["body"])
    assert (body.model, body.usage.total_tokens) == ("poet", 5)
    assert body.choices[1].message.tool_calls[0].id == "call_1"
    assert file.text_of(record) == "now({})\n- - -\nnow({})"


def test_model_chooses_an_adapter_if_it_names_one() -> None:
    lines = [chat("a", model="poet"), chat("b"), chat("c", model="poet", adapter="pirate")]
    file = OpenAiBatchFile(enumerate(map(json.dumps, lines), start=1), ["poet", "pirate"])
    adapted, plain, torn = file.entries
    assert (adapted.params.adapter, plain.params.adapter, file.models_named) == ("poet", None, {"any"})
    assert torn.error.startswith("line 3: body.adapter: differs")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_single_request_is_a_batch(tmp_path: Path, indent: int | None) -> None:
    file = read(tmp_path, b"", json.dumps(chat(), indent=indent).encode())
    assert file.entries == [BatchItem(ChatPrompt(HELLO), SamplingParams())]
    assert file.label(0) == "line 2"


def test_only_a_line_feed_ends_a_line_and_joined_files_read_as_one(tmp_path: Path) -> None:
    separator = json.dumps(completion("a", prompt="x\u2028y"), ensure_ascii=False).encode()
    file = read(tmp_path, separator, b" \t", "\ufeff".encode() + json.dumps(chat()).encode())
    assert [entry.prompt for entry in file.entries] == ["x\u2028y", ChatPrompt(HELLO)]
    assert file.label(1) == "line 3"


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (b'  {"custom_id": oops}', "line 2, column 17: expected a value"),
        (b'{"custom_id": "caf\xe9"}', "line 2, column 19: not valid UTF-8"),
        (b'{"body": 1, "body": 2}', "line 2, column 13: the key 'body' appears twice"),
        (b"[]", "line 2: should be an object"),
        (chat() | {"custom_id": None}, "custom_id: missing"),
        (chat() | {"url": "/v1/moderations"}, "url: should be '/v1/chat/completions', '/v1/completions'"),
        (chat() | {"url": "/v1/completions"}, 'needs "url": "/v1/chat/completions"'),
        (chat() | {"temperature": 0}, "temperature: has no effect here; move it to the body"),
        (chat(max_generate_length=4), "body.max_generate_length: unknown key; did you mean 'max_tokens'?"),
        (chat(max_tokens=1, max_completion_tokens=2), "keep one"),
        (chat(top_logprobs=2), 'add "logprobs": true'),
        (chat(top_p=1.5), "body.top_p: should be less than or equal to 1, not 1.5"),
        (chat(stream=True), "body.stream: a file cannot be streamed to"),
        (completion(prompt=["a", "b"]), "body.prompt: holds several prompts"),
        (completion(prompt=[1, "b"]), "body.prompt: should be a string or a list of token ids"),
    ],
)
def test_a_bad_first_line_is_rejected_alone(tmp_path: Path, line: Any, error: str) -> None:
    bad, good = read(tmp_path, b"", line, chat("good")).entries
    assert isinstance(bad, ItemError)
    assert error in bad.error
    assert isinstance(good, BatchItem)


def test_a_repeated_id_rejects_the_later_line(tmp_path: Path) -> None:
    first, second = read(tmp_path, chat("same"), chat("same")).entries
    assert isinstance(first, BatchItem)
    assert second.error.startswith("line 2: custom_id: already used on line 1")


def test_too_many_lines_are_refused(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(request_file, "MAX_REQUESTS", 2)
    assert len(read(tmp_path, chat("a"), b"", chat("b")).entries) == 2
    with pytest.raises(FileError, match="limit of 2 requests"):
        read(tmp_path, chat("a"), chat("b"), chat("c"))
