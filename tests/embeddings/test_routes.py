"""The routes that embed and rerank, through the official `openai` client where it has them."""

import logging
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from server.conftest import live_server, wait_until

TEXTS = ["one", "two words", "and some more"]
LONG = "a " * 300


@pytest.fixture(scope="module")
def server(folders):
    models = {name.replace(" ", "-"): folder for name, folder in folders.items()}
    with live_server(models=models, speculation="lookup") as server:  # None of the embedders can use that.
        yield server


def embed(server, input, model="embedder", **fields):
    reply = server.client.embeddings.create(model=model, input=input, extra_body=fields)
    assert [each.index for each in reply.data] == list(range(len(reply.data))) and reply.model == model
    return np.array([each.embedding for each in reply.data], np.float32)


def test_embeddings_have_the_bits_of_the_python_api(server, llms):
    llm, create = llms["embedder"], server.client.embeddings.create
    assert (embed(server, TEXTS) == llm.embed(TEXTS)).all()  # The client asks for base64.
    reply = create(model="embedder", input="one", encoding_format="float", dimensions=8, user="u")
    assert reply.data[0].embedding == llm.embed("one", dimensions=8)[0].tolist()
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (5, 5)
    many = [str(n) for n in range(200)]  # in several batches, and several chunks
    reply = create(model="embedder", input=many, encoding_format="float")
    assert [each.embedding for each in reply.data] == llm.embed(many).tolist()


@pytest.mark.parametrize(
    ("fields", "text", "options"),
    [
        ({"truncate": True}, LONG, {"truncate": True}),
        ({"truncate": "END"}, LONG, {"truncate": True}),
        ({"truncate_prompt_tokens": -1}, LONG, {"truncate": True}),
        ({"truncate_prompt_tokens": 5}, "a a a", {}),
        ({"prompt_name": "query", "truncate": True}, LONG, {"prompt_name": "query", "truncate": True}),
        ({"input_type": "document", "truncate": True}, LONG, {"prompt_name": "passage", "truncate": True}),
    ],
    ids=lambda value: "" if value is LONG else str(value),
)
def test_extensions(server, llms, fields, text, options):
    assert (embed(server, LONG, **fields) == llms["embedder"].embed(text, **options)).all()


@pytest.mark.parametrize(
    ("input", "fields", "message"),
    [
        ([[9906, 1917]], {}, "check_embedding_ctx_length=False"),
        ([9906, 1917], {}, "check_embedding_ctx_length=False"),
        ([], {}, "input: should not be empty"),
        (["a", None], {}, r"input\[1\]: should be a valid string"),
        (["a"] * 2049, {}, "at most 2048 items"),
        (["a", LONG], {}, r"input\[1\] has 302 tokens"),
        ("a", {"dimensions": 65}, "from 1 to this model's 64"),
        ("a", {"dimension": 8}, "did you mean .*dimensions"),
        ("a", {"truncate_prompt_tokens": 500}, "maximum context length of 200"),
        ("a", {"truncate_prompt_tokens": 5, "truncate": False}, "keep one"),
        ("a", {"input_type": "query", "prompt_name": "query"}, "keep one"),
        ("a", {"normalize": True}, "own files decide"),
        ("a", {"add_special_tokens": False}, "does not support"),
        ("a", {"model": "reranker"}, "a reranker: it can rerank documents, but cannot embed"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_refusals(server, input, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        embed(server, input, **fields)


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank"])
def test_reranking(server, llms, path):
    logits = llms["reranker"].rerank("q", TEXTS)
    best = np.argsort(-logits).tolist()
    body = {"query": "q", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "max_tokens_per_doc": None}
    reply = server.call("POST", path, body).body
    assert reply["model"] == "reranker" and reply["results"] == reply["data"]
    assert reply["results"] == [
        {"index": index, "relevance_score": pytest.approx(1 / (1 + math.exp(-logits[index])))}
        for index in best
    ]
    [top] = server.call("POST", path, body | {"top_n": 1, "return_documents": True}).body["results"]
    assert top == reply["results"][0] | {"document": {"text": TEXTS[best[0]]}}


@pytest.mark.parametrize("model", ["reranker", "causal-reranker"])
def test_max_tokens_per_doc(server, model):
    def results(document, **fields):
        body = {"model": model, "query": "q", "documents": [document]}
        return server.call("POST", "/v2/rerank", body | fields).body["results"]

    assert results(LONG, max_tokens_per_doc=3) == results("a a a")
    assert results(LONG, max_tokens_per_doc=4000) == results(LONG, truncate=True)


def test_other_routes_work_or_say_why_not(server):
    def call(path, **body):
        return server.call("POST", path, {"model": "embedder"} | body).body

    assert call("/tokenize", prompt="yes no") == {"tokens": [0, 5, 6, 2], "count": 4, "max_model_len": 200}
    assert call("/tokenize", prompt=LONG, add_special_tokens=False)["count"] == 300
    assert call("/v1/embeddings", input=LONG)["error"]["code"] == "context_length_exceeded"
    assert "only encodes" in call("/detokenize", tokens=[5])["error"]["message"]
    assert "cannot generate" in call("/v1/completions", prompt="a")["error"]["message"]
    assert "cannot rerank" in call("/v1/rerank", query="q", documents=["a"])["error"]["message"]


def test_a_cache_scope_keeps_prefixes_apart(server, caplog):
    def cached(key, **fields):
        body = {"model": "causal-embedder", "input": "a " * 100} | fields
        caplog.clear()
        server.call("POST", "/v1/embeddings", body, {"Authorization": f"Bearer {key}"})
        wait_until(lambda: any("texts=1 prompt=102 cached=" in line for line in caplog.messages))
        return "cached=0" not in caplog.text

    with caplog.at_level(logging.INFO, "fleetwing"):
        assert [cached("a"), cached("a"), cached("b"), cached("a", user="u")] == [False, True, False, False]


def test_a_large_body_starves_no_one_and_ends_when_its_client_leaves(folders):
    with live_server(folders["embedder"], max_batch_size=4, max_queue=4, api_keys=["key"]) as server:
        assert server.call("POST", "/v1/embeddings", {"input": "a"}).status == 401
        allowed, step = threading.Semaphore(0), server.engine.runner.step
        server.engine.runner.step = lambda given: allowed.acquire(timeout=60) and step(given)

        def in_engine():
            return [handle for handle, _ in list(server.service._open.values())]

        large = server.send(
            "POST", "/v1/embeddings", {"input": ["a"] * 2048}, {"Authorization": "Bearer key"}
        )
        wait_until(lambda: len(in_engine()) == 8)
        with ThreadPoolExecutor(1) as pool:
            small = pool.submit(embed, server, "bcd", "tiny")
            wait_until(lambda: len(in_engine()) == 9)
            allowed.release(2)
            assert small.result(60).shape == (1, 64)
        large.close()
        wait_until(lambda: all(handle.cancelled for handle in in_engine()))
        allowed.release(1000)
        server.wait_until_idle()
        assert server.gate.steps < 6
        assert 0 < server.service.metrics.registry.get_sample_value("fleetwing_prompt_tokens_total") < 100
