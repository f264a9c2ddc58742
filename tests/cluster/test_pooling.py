"""Embedding models and rerankers give one engine's bits across the edge/cloud split and on replicas."""

import http.client
import json
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from backends.running import assert_same_bits
from cluster.local_cloud import LocalTransport
from cluster.local_replicas import PATIENCE, LocalReplicas
from cluster.test_http import serving
from cluster.test_router import assign, router_of
from support.random_embedders import save_causal_reranker, save_embedder, save_reranker

from fleetwing import LLM
from fleetwing.api.llm import run_pooling
from fleetwing.backends.split import runner as split_runner
from fleetwing.cli.main import main
from fleetwing.cluster.messages import dumps, pack_pooling, unpack_pooling
from fleetwing.engine.request import EngineRequest
from fleetwing.frontend.pooling import PoolingRequest
from fleetwing.params import Retention, RetentionRange

TEXTS = ["a", *(f"Text {index}: " + "word " * 3 * index for index in range(7))]
QUERY = "Which of these texts has the most words in it, and why?"
KINDS = ["embedder", "reranker", "causal reranker"]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    new, layers = tmp_path_factory.mktemp, {"num_hidden_layers": 3}
    return {
        "embedder": save_embedder(new("embedder"), "modernbert"),
        "reranker": save_reranker(new("reranker"), **layers),
        "causal reranker": save_causal_reranker(new("causal"), **layers),
    }


def pooled(runtime):
    query = QUERY if "rerank" in runtime.tasks else None
    return run_pooling(runtime, PoolingRequest(texts=TEXTS, query=query)).vectors


@pytest.fixture(scope="module")
def expected(folders):
    vectors = {}
    for kind, folder in folders.items():
        with LLM(folder, threads=1) as llm:
            vectors[kind] = pooled(llm._runtime)
    return vectors


@pytest.mark.parametrize("kind", KINDS)
def test_the_split_gives_the_same_bits_and_sends_no_token(folders, expected, monkeypatch, kind):
    transport = LocalTransport()
    monkeypatch.setattr(split_runner, "open_transport", lambda *_: transport)
    with LLM(folders[kind], threads=1, edge_first_layers=1, max_step_tokens=48) as llm:
        crash_at = len(transport.sent) + 3
        transport.before_message = lambda: len(transport.sent) == crash_at and transport.restart()
        assert_same_bits(pooled(llm._runtime), expected[kind])
    sent = b"".join(transport.sent)
    assert transport.restarts and b'"measure"' in sent and b"context_lengths" in sent
    assert b"token_ids" not in sent and b"token_types" not in sent


@pytest.mark.parametrize("kind", KINDS)
def test_texts_are_never_handed_off_and_outlive_a_replica(folders, expected, open_cluster, kind):
    cluster = open_cluster({"prefill_replicas": 1, "decode_replicas": 1}, folders[kind])
    assert_same_bits(pooled(cluster.driver), expected[kind])
    assert all(cluster.engine(name).status().batch_sizes for name in cluster.handles)
    next(iter(cluster.handles.values())).events_left = 1  # between a text's end and its vector
    assert_same_bits(pooled(cluster.driver), expected[kind])
    assert cluster.stats.resumed and not any(cluster.stats.hand_offs.values())


def test_pooling_goes_to_any_replica_that_writes_no_answer():
    router, (prefill, busy, idle) = router_of("prefill", "decode", "flexible")
    assert assign(router, [1], is_prefilled=True).replica is busy
    request = EngineRequest(prompt=[1] * 50, max_tokens=0, pool_from=0)
    assert Counter(router.assign(request, []).replica for _ in range(10)) == {prefill: 5, idle: 5}
    assert idle.takes_prefills()


def test_a_pooling_request_travels_whole():
    fields = {"pool_from": 0, "token_types": [0, 1], "priority": 3, "cache_salt": "a", "cache_user": "b"}
    retention = Retention(ranges=[RetentionRange(0, None, 0)])
    request = EngineRequest(prompt=[5, 6], max_tokens=0, max_reuse=0, retention=retention, **fields)
    assert unpack_pooling(json.loads(dumps(pack_pooling(request))), [5, 6]) == request


def post(served, path, **body):
    with closing(http.client.HTTPConnection("127.0.0.1", served.port, timeout=PATIENCE)) as connection:
        connection.request("POST", path, dumps(body), {"Authorization": "Bearer key"})
        return json.load(connection.getresponse())


def test_a_server_on_replicas_embeds_and_reranks(folders, expected):
    with serving(folders["embedder"]) as served:
        data = post(served, "/v1/embeddings", model="tiny", input=TEXTS)["data"]
    assert_same_bits(np.array([each["embedding"] for each in data], np.float32), expected["embedder"])
    with serving(folders["reranker"]) as served:
        results = post(served, "/v1/rerank", model="tiny", query=QUERY, documents=TEXTS)["results"]
    assert [each["index"] for each in results] == np.argsort(-expected["reranker"][:, 0]).tolist()


def test_replicas_run_a_file_of_embedding_lines(folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    inputs = [TEXTS, "one", "too long " * 100]
    lines = [
        {"custom_id": str(i), "url": "/v1/embeddings", "body": {"input": x}} for i, x in enumerate(inputs)
    ]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = ["run", "in.jsonl", "--model", str(folders["embedder"]), "--threads", "1", "-o"]
    code = main([*command, "one.jsonl"])
    with LocalReplicas().in_place_of_ray():
        assert main([*command, "two.jsonl", "--replicas", "2"]) == code
    written = Path("two.jsonl").read_text()
    assert written == Path("one.jsonl").read_text() and written.count('"embedding": [') == len(TEXTS) + 1
