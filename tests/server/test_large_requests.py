"""Requests at and past the limits of size. Others go on beside them, and their memory is bounded."""

import asyncio
import json
import tracemalloc
from contextlib import closing, contextmanager

import pytest

from fleetwing import SamplingParams
from fleetwing.frontend.async_bridge import OutputCollector
from fleetwing.protocols.common.protocol import GenerationRequest

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
SHORT = {"prompt": "Once", "max_tokens": 1}


@pytest.fixture(scope="module")
def engine_options():
    return {"max_model_len": 2048}


@contextmanager
def memory_under(mebibytes):
    """Of what Python allocates, on every thread."""
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < mebibytes << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_response_is_made_only_as_fast_as_it_is_read(server, monkeypatch, stream):
    tokenizer, listed = server.runtime.tokenizer, []
    token_text = tokenizer.token_text
    monkeypatch.setattr(tokenizer, "token_text", lambda token: listed.append(0) or token_text(token))
    body = {"prompt": [5] * 1000, "n": 32, "max_tokens": 1, "stream": stream}
    body |= {"echo": True, "logprobs": 20} if stream else {"prompt_logprobs": 20}
    with closing(server.send("POST", TEXT, body)) as connection:
        assert connection.getresponse().read(1000)
        assert server.call("GET", "/health").status == server.call("POST", TEXT, SHORT).status == 200
        assert len(listed) < 32 * 1000 * 21 // 2
    server.wait_until_idle()


def test_a_response_of_many_chunks_has_every_score(server, llm):
    params = {"max_tokens": 3, "n": 2, "seed": 1, "temperature": 1, "logprobs": 20, "prompt_logprobs": 20}
    [result] = llm.generate(list(range(5, 205)), SamplingParams(**params))
    response = server.call("POST", TEXT, {"prompt": result.prompt_token_ids, **params})
    assert response.getheader("transfer-encoding") == "chunked"
    for choice, output in zip(response.body["choices"], result.outputs, strict=True):
        tops = [[other["logprob"] for other in each["top_logprobs"]] for each in choice["prompt_logprobs"]]
        assert tops == [list((top or {}).values()) for top in result.prompt_top_logprobs]
        assert choice["logprobs"]["token_logprobs"] == output.logprobs


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        (TEXT, {"prompt": [5] * 1000, "prompt_logprobs": 20, "n": 128}, "prompt_logprobs: would list over"),
        (TEXT, {"prompt": [[5] * 1000] * 128, "echo": True, "logprobs": 20}, "logprobs: would list over"),
        (CHAT, HELLO | {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 781}, "at most 780"),
        (TEXT, {"prompt": ["a"] * 256, "logprobs": 20, "max_tokens": 2000}, "max_tokens: should be at most"),
        ("/detokenize", {"tokens": [5] * 300_000}, "at most 262144 items"),
        (TEXT, SHORT | {"metadata": [[]] * 300_000}, "262,144 strings, lists and objects"),
        (TEXT, SHORT | {"metadata": [0] * 1_100_000}, "1,048,576 values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_past_a_limit_the_engine_does_no_work(server, path, body, message):
    steps = server.gate.steps
    response = server.call("POST", path, body)
    assert (response.status, server.gate.steps) == (400, steps)
    assert message in response.body["error"]["message"]


def test_the_prompts_of_a_body_share_a_limit(server, monkeypatch):
    monkeypatch.setattr("fleetwing.server.limits.MAX_PROMPT_TOKENS", 100)
    bodies = ({"prompt": prompt, "max_tokens": 1} for prompt in ([[5] * 101], [[5] * 50] * 2, [[5] * 51] * 2))
    assert [server.call("POST", TEXT, body).status for body in bodies] == [200, 200, 400]


def test_replies_with_no_max_tokens_end_at_their_share_of_the_limit(server, monkeypatch):
    monkeypatch.setattr("fleetwing.server.limits.MAX_LISTED_TOKENS", 60)
    fields = {"n": 4, "logprobs": True, "top_logprobs": 2, "ignore_eos": True}
    choices = server.chat_both_ways(HELLO["messages"], seed=0, **fields).choices
    assert [(len(each.logprobs.content), each.finish_reason) for each in choices] == [(5, "length")] * 4


@pytest.mark.parametrize(
    "fields", [{"logprobs": 20}, {"logprobs": 20, "max_tokens": 131_072}, {"n": 64, "max_tokens": 38_912}]
)
def test_long_replies_of_an_ordinary_size_are_left_as_asked(fields):
    from fleetwing.server.limits import with_bounded_replies

    request = GenerationRequest(params=SamplingParams(**fields), prompts=["Once"])
    assert with_bounded_replies(request, 131_072) == request


def test_brackets_within_a_string_are_not_counted(server):
    assert server.call("POST", TEXT, SHORT | {"metadata": ["\\", '\\"[{,' * 300_000]}).status == 200


@pytest.mark.parametrize(
    "fields", [{"stop_token_ids": [0.5] * 50_000}, {"messages": [{"role": "user", "content": [0] * 50_000}]}]
)
def test_checking_a_list_stops_at_its_first_fault(server, fields):
    body = json.dumps(HELLO | fields).encode()
    assert server.call("POST", CHAT, HELLO | {"max_tokens": 1}).status == 200  # builds the validators
    with memory_under(10):
        assert server.call("POST", CHAT, body).status == 400


def test_what_waits_for_a_slow_reader_is_kept_small(server, monkeypatch):
    deltas = OutputCollector.deltas

    async def only_once_all_is_generated(outputs, pace):
        await asyncio.gather(*map(asyncio.wrap_future, outputs._futures))
        held.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        async for each in deltas(outputs, pace):
            yield each

    held = []
    body = {"prompt": "Once", "n": 16, "max_tokens": 100, "logprobs": 20, "ignore_eos": True, "seed": 0}
    whole = server.call("POST", TEXT, body | {"temperature": 1}).body["choices"]
    monkeypatch.setattr(OutputCollector, "deltas", only_once_all_is_generated)
    tracemalloc.start()
    events = server.call("POST", TEXT, body | {"temperature": 1, "stream": True}).text.split("\n\n")[:-2]
    assert held[0] < 60 * 16 * 100 * 21
    streamed = [[] for _ in whole]
    for [choice] in (json.loads(event.removeprefix("data: "))["choices"] for event in events):
        streamed[choice["index"]] += (choice["logprobs"] or {}).get("top_logprobs", [])
    assert streamed == [choice["logprobs"]["top_logprobs"] for choice in whole]
