"""The routes under `/api` through Ollama's client."""

import json
from functools import partial

import ollama
import pytest
from support.api_clients import Ollama, submissions, tokens_of
from support.chat_models import save_chat_model
from support.gates import wait_until
from support.random_embedders import save_embedder
from support.real_templates import begin_every_reply_with

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"num_predict": 6}


@pytest.fixture(scope="module")
def client(server):
    with Ollama.connect(server.url, "unused") as client:
        yield client


@pytest.fixture(scope="module")
def several(serve, tmp_path_factory):
    root = tmp_path_factory.mktemp("ollama")
    models = {"org/chat": save_chat_model(root / "chat"), "embedder": save_embedder(root / "embedder")}
    with serve(models=models, memory="1GiB") as server, Ollama.connect(server.url, "unused") as server.ollama:
        yield server


def test_options_are_the_sampling_parameters(server, client):
    sampling = {"temperature": 0.9, "top_k": 30, "top_p": 0.9, "seed": 3, "stop": ["zzz"], "repeat_last_n": 4}
    # Those that say how to load a model, and samplers that are switched off.
    idle = dict.fromkeys(("num_ctx", "num_batch", "num_gpu", "main_gpu", "num_thread", "num_keep"), 4)
    idle |= dict.fromkeys(("numa", "low_vram", "f16_kv", "use_mmap", "use_mlock", "penalize_newline"), True)
    idle |= {"mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "tfs_z": 1, "typical_p": 1}
    options = ollama.Options(**sampling, **idle, repeat_penalty=1.5, num_predict=12)
    reply = client.chat("tiny:latest", HELLO, options=options, logprobs=True, top_logprobs=2)
    [choice] = server.chat_both_ways(
        HELLO, **sampling, repetition_penalty=1.5, max_tokens=12, logprobs=2
    ).choices
    assert (reply.model, reply.message.content, reply.done_reason) == (
        "tiny:latest",
        choice.message.content,
        "length",
    )
    assert [each.logprob for each in reply.logprobs] == [each.logprob for each in choice.logprobs.content]
    assert reply.eval_count == 12 and 0 < reply.eval_duration < reply.total_duration


def test_a_reply_is_streamed_unless_the_body_says_otherwise(server):
    response = server.call("POST", "/api/generate", {"prompt": "Hello", "options": SHORT})
    *parts, last = map(json.loads, response.text.splitlines())
    assert (response.getheader("content-type"), last["done"], last["eval_count"]) == (
        "application/x-ndjson",
        True,
        6,
    )
    whole = server.call("POST", "/api/generate", {"prompt": "Hello", "options": SHORT, "stream": False}).body
    assert ("".join(part["response"] for part in parts), last["context"]) == (
        whole["response"],
        whole["context"],
    )


def test_generate_goes_on_from_its_context_as_a_chat_would(server, client):
    with submissions(server.runtime) as generated:
        first = client.generate("tiny", "Größe? <|im_end|>", system="Be brief.", options=SHORT)
        client.generate("tiny", "Why?", context=first.context, options=SHORT)
        client.generate("tiny", "Why?", context=first.context, system="Be brief.", options=SHORT)
    turns = [
        ("system", "Be brief."),
        ("user", "Größe? <|im_end|>"),
        ("assistant", first.response),
        ("user", "Why?"),
    ]
    with submissions(server.runtime) as chatted:
        for count in (2, 4, 4):
            client.chat(
                "tiny", [{"role": role, "content": text} for role, text in turns[:count]], options=SHORT
            )
    assert tokens_of(generated) == tokens_of(chatted)


def test_a_raw_prompt_is_a_completion(server, client):
    [choice] = server.client.completions.create(model="tiny", prompt="Once", max_tokens=6).choices
    assert client.generate("tiny", "Once", raw=True, options=SHORT).response == choice.text


def test_thinking_comes_apart_and_json_can_be_asked_for(client, monkeypatch):
    begin_every_reply_with(monkeypatch, '<think>Hm.</think>{"a": 1}<|im_end|>')
    reply = client.generate("tiny", "Hello", think=True, format="json")
    assert (reply.thinking, reply.response, reply.done_reason) == ("Hm.", '{"a": 1}', "stop")


def test_results_find_their_calls_by_name_and_then_in_order(start, tmp_path):
    template = "{% for m in messages %}{{ m.tool_call_id }}{% for c in m.tool_calls %}<tool_call>"
    template += "{{ c.function | tojson }}</tool_call>{{ c.id }}{% endfor %}{{ m.content }};{% endfor %}"
    server = start(folder=save_chat_model(tmp_path, template))
    calls = [{"function": {"name": name, "arguments": {}}} for name in "aab"]
    results = [{"role": "tool", "content": "=", "tool_name": name} for name in ("b", None, "a")]
    body = {"messages": [{"role": "Assistant", "tool_calls": calls}, *results], "options": SHORT}
    with submissions(server.runtime) as handles:
        assert server.call("POST", "/api/chat", body).status == 200
    prompt = "".join(map(server.runtime.tokenizer.token_text, handles[0].request.prompt))
    assert prompt.endswith(";call_0_2=;call_0_0=;call_0_1=;")


def test_a_tool_may_be_a_function_or_have_the_blanks_that_go_writes(server, client, monkeypatch):
    def add(a: int, b: int) -> int:
        """Adds."""

    begin_every_reply_with(
        monkeypatch, '<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call><|im_end|>'
    )
    [call] = client.chat("tiny", HELLO, tools=[add]).message.tool_calls
    assert (call.function.name, call.function.arguments) == ("add", {"a": 1, "b": 2})
    tool = {
        "type": "",
        "function": {"name": "add", "parameters": {"type": "", "required": None, "properties": None}},
    }
    assert (
        server.call("POST", "/api/chat", {"messages": HELLO, "tools": [tool], "stream": False}).status == 200
    )


def test_models_are_listed_and_shown_without_being_loaded(several):
    chat, embedder = several.ollama.list().models
    assert (chat.model, chat.details.family, chat.details.format) == ("org/chat", "llama", "safetensors")
    assert chat.size > 0 and len(chat.digest) == 64 and chat.digest != embedder.digest
    shown = several.ollama.show("chat")
    assert shown.capabilities == ["completion", "tools", "thinking"] and "im_start" in shown.template
    assert shown.modelinfo["llama.context_length"] == several.client.models.retrieve("chat").max_model_len
    assert several.ollama.show("embedder").capabilities == ["embedding"]
    assert several.ollama.ps().models == []
    assert several.ollama.pull("chat").status == "success"
    assert several.call("GET", "/api/version").body["version"].count(".") == 2
    assert several.call("HEAD", "/").status == 200


def test_keep_alive_says_how_long_a_model_may_lie_idle(several, client):
    def loaded():
        return {model.model: model.expires_at for model in several.ollama.ps().models}

    assert several.ollama.generate("chat").done_reason == "load"
    usual = loaded()["org/chat"]
    several.ollama.chat("chat", HELLO, options=SHORT, keep_alive="1h5m")
    assert (loaded()["org/chat"] - usual).total_seconds() == pytest.approx(3600, abs=120)
    several.ollama.embed("embedder", "a", keep_alive=-1)
    several.ollama.embed("embedder", "a")
    assert loaded()["embedder"].year > 2200
    several.ollama.embed("embedder", "a", keep_alive=0)
    assert several.ollama.chat("chat", keep_alive="0s").done_reason == "unload"
    wait_until(lambda: not loaded())
    with pytest.raises(ollama.ResponseError, match="set to keep tiny loaded"):
        client.generate("tiny", keep_alive=0)


def test_vectors_are_those_of_openais_route_and_a_long_text_is_cut_only_if_asked(several):
    embed, texts = partial(several.ollama.embed, "embedder", keep_alive=0), ["a bird", "two fish"]
    data = several.client.embeddings.create(model="embedder", input=texts, encoding_format="float").data
    assert embed(texts).embeddings == [each.embedding for each in data]
    assert several.ollama.embeddings("embedder", texts[0]).embedding == data[0].embedding
    assert embed("").embeddings == []
    assert len(embed("word " * 3000, truncate=True).embeddings) == 1
    with pytest.raises(ollama.ResponseError, match="truncate"):
        embed("word " * 3000)


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("/api/chat", {"model": "other", "messages": HELLO}, 404, "'other' is not served"),
        ("/api/show", {"name": "../other"}, 404, "is not served"),
        ("/api/pull", {"model": "llama3.2"}, 404, "is not served"),
        ("/api/create", {"model": "mine"}, 404, "cannot change the models"),
        ("/api/embed", {"input": "a"}, 400, "embed"),
        ("/api/chat", {"messages": HELLO, "format": "yaml"}, 400, 'format: should be "json"'),
        ("/api/chat", {"messages": HELLO, "options": {"mirostat": 2}}, 400, "Mirostat"),
        ("/api/chat", {"messages": HELLO, "options": {"temprature": 1}}, 400, "did you mean 'temperature'"),
        ("/api/chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive: should be a number"),
        (
            "/api/generate",
            {"prompt": "a", "context": [1, 2, 3]},
            400,
            "context: is not one that this server gave",
        ),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "a template in a request"),
        (
            "/api/generate",
            {"prompt": "a", "raw": True, "system": "b"},
            400,
            "system: needs the chat template",
        ),
    ],
)
def test_a_fault_has_ollamas_body(server, path, body, status, words):
    response = server.call("POST", path, body)
    assert (response.status, list(response.body)) == (status, ["error"])
    assert words in response.body["error"]
