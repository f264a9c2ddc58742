"""What holds for all the protocols alike, through their official clients."""

import json
from contextlib import closing
from functools import partial

import pytest
from support.api_clients import CHATS, Completions, Ollama, Said, submissions, tokens_of
from support.pictures import file_bytes
from support.random_vision_models import random_image, save_random_smolvlm
from support.real_templates import (
    ANSWER,
    ARGUMENTS,
    FAMILIES,
    RESULT,
    THOUGHT,
    begin_every_reply_with,
    save_family,
)

# In the order in which Ollama's client writes the keys, since a template prints them as they come.
CITY = {"type": "string", "description": "Where"}
WEATHER = {"type": "object", "required": ["city"], "properties": {"city": CITY, "days": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks", "parameters": WEATHER}}]
COLOUR = {"type": "object", "properties": {"colour": {"enum": ["red", "blue"]}}, "required": ["colour"]}
COLOUR["additionalProperties"] = False
HELLO = [{"role": "user", "content": "Hello"}]
STREAMS = {
    "/v1/chat/completions": ({"messages": HELLO, "max_tokens": 3}, '"delta":{}'),
    "/v1/completions": ({"prompt": "Hello", "max_tokens": 3}, '"text":""'),
    "/v1/responses": ({"input": "Hello", "max_output_tokens": 3}, '"type":"response.in_progress"'),
    "/v1/messages": ({"messages": HELLO, "max_tokens": 3}, '"type":"ping"'),
    "/api/chat": ({"messages": HELLO, "options": {"num_predict": 3}}, '"content":""},"done":false'),
    "/api/generate": ({"prompt": "Hello", "options": {"num_predict": 3}}, '"response":"","done":false'),
}
every_client = pytest.mark.parametrize("kind", CHATS)


def same_in_all(server, converse, kinds=CHATS, **options):
    """What was said, having checked that every client, streaming or not, gave the engine the same tokens."""
    runs = {}
    for kind in kinds:
        for stream in (False, True):
            with kind(server.url, **options) as chat, submissions(server.runtime) as handles:
                runs[kind.__name__, stream] = converse(chat, stream), tokens_of(handles)
    assert runs == dict.fromkeys(runs, runs["Completions", False])
    return runs["Completions", False][0]


def test_a_chat_has_the_same_tokens_in_every_protocol(server):
    def converse(chat, stream):
        chat.say("Name a bird. <|im_end|>")
        first = chat.ask(stream)
        chat.say("Why?")
        return first, chat.ask(stream)

    first, second = same_in_all(server, converse, system="Be brief.", most=8)
    assert first.text != second.text != ""


@pytest.mark.parametrize("name", ["qwen3", "qwen3.5", "gpt-oss", "gemma4", "llama3", "ministral3"])
def test_an_agents_loop_has_the_same_tokens_in_every_protocol(name, start, tmp_path, monkeypatch):
    family, writes = FAMILIES[name], partial(begin_every_reply_with, monkeypatch)
    server = start(folder=save_family(tmp_path, family))

    def converse(chat, stream):
        chat.say("Weather?")
        writes(family.thought + family.call + (family.end_of_call or family.end))
        call = chat.ask(stream)
        chat.give(RESULT)
        writes(family.thought + family.answer + family.end)
        answer = chat.ask(stream)
        chat.say("Again?")
        return call, answer, chat.ask(stream)

    said = same_in_all(server, converse, system="Be brief.", tools=TOOLS, thinks=bool(family.thought))
    thought = THOUGHT * bool(family.thought)
    answer = Said(thought, ANSWER, [])
    assert said == (Said(thought, "", [("weather", json.loads(ARGUMENTS))]), answer, answer)


def test_a_call_that_repeats_a_key_keeps_its_arguments_in_every_protocol(start, tmp_path, monkeypatch):
    server = start(folder=save_family(tmp_path, FAMILIES["qwen3"]))
    call = '{"name": "weather", "arguments": {"city": "Lima", "city": "Oslo"}}'
    begin_every_reply_with(monkeypatch, f"<tool_call>{call}</tool_call><|im_end|>")

    def converse(chat, stream):
        chat.say("Weather?")
        return chat.ask(stream)

    assert same_in_all(server, converse, tools=TOOLS) == Said("", "", [("weather", {"city": "Oslo"})])


def test_images_have_the_same_tokens_in_every_protocol(start, tmp_path):
    server = start(folder=save_random_smolvlm(tmp_path))

    def converse(chat, stream, seed=1):
        chat.say("What?", file_bytes(random_image(48, 48, seed)))
        return chat.ask(stream)

    same_in_all(server, converse, most=12)
    with submissions(server.runtime) as handles:
        for seed in (1, 2):
            with Completions(server.url, most=12) as chat:
                converse(chat, False, seed)
    one, other = (handle.request.media for handle in handles)
    assert [span.digest for span in one] != [span.digest for span in other]


def test_a_schema_binds_the_answer_in_every_protocol(server):
    def converse(chat, stream):
        chat.say("Which?")
        return chat.ask(stream)

    assert json.loads(same_in_all(server, converse, schema=COLOUR, most=60).text)["colour"] in ("red", "blue")


@pytest.fixture(scope="module")
def guarded(serve):
    with serve(api_keys=["one", "two"], max_model_len=256, max_batch_size=1, max_queue=0) as server:
        yield server


def refusal(chat, stream=False):
    with pytest.raises(chat.error) as raised:
        chat.ask(stream)
    return raised.value.status_code, str(raised.value)


@every_client
@pytest.mark.parametrize("stream", [False, True])
def test_each_client_raises_its_own_error_with_the_cause(guarded, kind, stream):
    with kind(guarded.url, key="wrong") as chat:
        chat.say("Hello")
        status, message = refusal(chat, stream)
        assert (status, "API key is missing or wrong" in message) == (401, True)
    with kind(guarded.url, key="one") as chat:
        chat.say("word " * 300)
        status, message = refusal(chat, stream)
        assert (status, "maximum context length is 256" in message) == (400, True)
    with kind(guarded.url, key="one") as chat:
        chat.say("What?", file_bytes(random_image(8, 8, 0)))
        assert "reads only text" in refusal(chat, stream)[1]


@every_client
def test_all_wait_in_one_queue(guarded, kind):
    guarded.gate.hold_after(0)
    body = {"prompt": "Hello", "max_tokens": 1}
    with closing(guarded.send("POST", "/v1/completions", body, {"Authorization": "Bearer two"})) as held:
        guarded.gate.holding.wait()
        with kind(guarded.url, key="one") as chat:
            chat.say("Hello")
            assert refusal(chat)[0] == 429
        guarded.gate.open()
        assert held.getresponse().status == 200
    guarded.wait_until_idle()


@every_client
def test_a_cached_prompt_serves_every_protocol_under_its_key_and_no_other(guarded, kind):
    def cached(kind, key):
        with kind(guarded.url, key=key, most=1) as chat, submissions(guarded.runtime) as handles:
            chat.say(question)
            chat.ask(False)
        return handles[0].future.result().num_cached_tokens

    question = f"{kind.__name__} " + "word " * 100
    assert (cached(Completions, "one"), cached(kind, "two")) == (0, 0)
    assert cached(kind, "one") >= 96


@every_client
def test_a_stream_that_fails_raises_in_each_client(start, kind):
    server = start()
    server.gate.failure = RuntimeError("broken")
    with kind(server.url) as chat, pytest.raises(chat.error, match="broken"):
        chat.say("Hello")
        chat.ask(True)


@pytest.fixture(scope="module")
def beating(serve):
    with serve(heartbeat_seconds=0.002, max_model_len=256) as server:
        yield server


@pytest.mark.parametrize("path", STREAMS)
def test_a_stream_shows_life_while_its_prompt_is_computed(beating, path):
    body, heartbeat = STREAMS[path]
    beating.gate.hold_after(0)
    with closing(beating.send("POST", path, body | {"stream": True})) as connection:
        lines, seen = connection.getresponse(), 0
        while seen < 4:
            line = lines.readline().decode()
            assert line and not line.startswith(":")  # Clients do not count comments.
            seen += heartbeat in line
        beating.gate.open()
        assert lines.read()


def test_heartbeats_change_nothing_that_a_client_reads(beating, monkeypatch):
    def slow_step(step, usual=beating.gate._step):
        beating.gate.holding.wait(0.01)
        return usual(step)

    def converse(chat, stream):
        chat.say("Hello")
        return chat.ask(stream)

    monkeypatch.setattr(beating.gate, "_step", slow_step)
    assert same_in_all(beating, converse, most=4).text
    assert len(beating.chat_both_ways(HELLO, n=3, seed=1, temperature=1, max_tokens=5, stop="e").choices) == 3


def test_a_base_url_that_ends_wrongly_is_explained(server):
    with Ollama(f"{server.url}/v1") as chat:
        chat.say("Hello")
        assert "the server's address alone" in refusal(chat)[1]
