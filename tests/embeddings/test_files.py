"""Embedding and reranking lines in batch files, and the commands that need a model that generates."""

import base64
import io
import json

import numpy as np
import pytest
from cluster.local_replicas import LocalReplicas
from openai.types import CreateEmbeddingResponse

from fleetwing.batch.journal import AnswerStore
from fleetwing.cli import llm_inference, main

LONG = "a " * 300


def line(id, url="/v1/embeddings", **body):
    return {"custom_id": id, "method": "POST", "url": url, "body": body}


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    """Runs some lines, and gives the exit code, the records by id, and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(model, lines, *flags):
        (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
        code = main.main(
            ["run", "in.jsonl", "-o", "out.jsonl", "--model", str(model), "--threads", "1", *flags]
        )
        written = (
            (tmp_path / "out.jsonl").read_text().splitlines() if (tmp_path / "out.jsonl").exists() else []
        )
        records = {record["custom_id"]: record for record in map(json.loads, written)}
        return code, records, "".join(capsys.readouterr())

    return run


def body_of(record):
    return record["response"]["body"]


def test_embedding_lines(run, folders, llms):
    many = [str(n) for n in range(150)]
    lines = [
        line("one", input="Hello"),
        line("many", input=many, dimensions=8, encoding_format="base64"),
        {"custom_id": "no url", "body": {"input": LONG, "truncate": True, "input_type": "query"}},
        line("long", input=["a", LONG]),
        line("ids", input=[1, 2]),
        line("chat", "/v1/chat/completions", messages=[{"role": "user", "content": "a"}]),
    ]
    code, records, shown = run(folders["embedder"], lines, "--show")
    llm, one = llms["embedder"], CreateEmbeddingResponse.model_validate(body_of(records["one"]))
    assert (
        code == 1 and one.data[0].embedding == llm.embed("Hello")[0].tolist() and one.usage.total_tokens == 7
    )
    packed = [base64.b64decode(item["embedding"]) for item in body_of(records["many"])["data"]]
    assert b"".join(packed) == llm.embed(many, dimensions=8).tobytes()
    cut = llm.embed(LONG, truncate=True, prompt_name="query")[0].tolist()
    assert body_of(records["no url"])["data"][0]["embedding"] == cut
    for id, cause in {"long": "input[1] has 302", "ids": "not token ids", "chat": "cannot generate"}.items():
        assert cause in records[id]["error"]["message"] and records[id]["response"]["status_code"] == 400
    assert "--- line 1\n64 numbers: " in shown and "--- line 2\n8 numbers: " in shown


def test_a_run_resumes_and_redoes_what_changed(run, folders, monkeypatch):
    lines = [line(str(n), input=f"text {n}") for n in range(4)] + [line("cut", input=LONG, truncate=True)]
    with monkeypatch.context() as patch:
        patch.setattr(AnswerStore, "finish", lambda self: (_ for _ in ()).throw(KeyboardInterrupt))
        assert run(folders["embedder"], lines)[:2] == (130, {})
    code, first, shown = run(folders["embedder"], lines, "--resume")
    assert code == 0 and "5 of them kept" in shown
    lines[0]["body"]["dimensions"], lines[1]["body"]["encoding_format"] = 4, "base64"
    lines[2]["body"]["user"] = "no part of the answer"
    code, second, shown = run(folders["embedder"], lines, "--resume", "--max-model-len", "250")
    assert [id for id in first if first[id] == second[id]] == ["2", "3"] and "2 of them kept" in shown
    assert body_of(second["cut"])["usage"]["prompt_tokens"] == 250


def test_rerank_lines(run, folders, llms):
    documents = ["one", "two", "three"]
    lines = [
        line("best", "/v1/rerank", query="q", documents=documents, top_n=2),
        line("none", "/v1/rerank", query="q", documents=[]),
    ]
    code, records, shown = run(folders["reranker"], lines, "--show")
    best = np.argsort(-llms["reranker"].rerank("q", documents))[:2].tolist()
    assert code == 0 and [each["index"] for each in body_of(records["best"])["results"]] == best
    assert body_of(records["none"])["results"] == [] and f"document {best[0]}: 0." in shown
    assert "2 of them kept" in run(folders["reranker"], lines, "--resume")[2]


def test_replicas_write_the_same_file(run, folders, monkeypatch):
    monkeypatch.setattr("fleetwing.cluster.runtime.deploy", LocalReplicas().deploy)
    lines = [line(str(n), "/v1/rerank", query="q", documents=["one", "two", "three"][:n]) for n in range(4)]
    alone = run(folders["reranker"], lines)[:2]
    assert run(folders["reranker"], lines, "--replicas", "2")[:2] == alone and alone[0] == 0


def test_commands_that_generate_refuse_an_embedder(folders, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO()))
    chat = {"messages": [{"role": "user", "content": "a"}]}
    (tmp_path / "in.json").write_text(json.dumps({"requests": [chat]}))
    (tmp_path / "text.txt").write_text("some text\n\n" * 100)
    model = str(folders["embedder"])
    for command in (
        "chat a",
        "run in.json -o out.json",
        "bench",
        "eval text.txt",
        "train-draft in.json -o draft",
        "reduce-vocab text.txt --size 50 -o map.safetensors",
    ):
        assert main.main([*command.split(), "--model", model]) == 1
        assert "error: This model is an embedding model" in (shown := capsys.readouterr().err), shown
    assert (
        llm_inference.main(["--engineDir", model, "--inputFile", "in.json", "--outputFile", "out.json"]) == 1
    )
    assert "error: This model is an embedding model" in capsys.readouterr().err
    assert not list(tmp_path.glob("out.json*"))
