"""`fleetwing bench` and `fleetwing eval`"""

import json
from pathlib import Path

import pytest

TEXT = "".join(f"Line {number} of the café's menu.\n" for number in range(12))


@pytest.fixture
def evaluate(fleetwing, tiny_folder):
    Path("text.txt").write_text(TEXT, "utf-8")
    return lambda *args: fleetwing("eval", "text.txt", "-m", tiny_folder, "--chunk-tokens", 32, *args)


@pytest.fixture
def bench(fleetwing, tiny_folder):
    return lambda *args: fleetwing("bench", "-m", tiny_folder, "--seconds", 0, *args)


def test_eval_scores_every_pair_of_formats(evaluate):
    ran = evaluate(
        "--quantization", "int8, int4", "--kv-dtype", "fp16", "--kv-dtype=int4", "--json", "out.json"
    )
    figures = json.loads(Path("out.json").read_bytes())
    assert (ran.code, figures["format"], figures["version"]) == (0, "fleetwing-eval", 1)
    assert f"only {figures['chunks']} of the 8 chunks" in ran.err
    assert figures["scored_tokens"] == 15 * figures["chunks"]
    kl = {(each["quantization"], each["kv_dtype"]): each["mean_kl"] for each in figures["formats"]}
    assert len(kl) == 4
    assert 0 < kl["int8", "fp16"] < min(kl["int4", "fp16"], kl["int8", "int4"])
    assert figures["reference"]["weight_bytes"] > figures["formats"][0]["weight_bytes"]
    assert f"{kl['int4', 'int4']:.5f}" in ran.out


def test_eval_reads_a_text_the_same_however_it_was_saved(evaluate):
    clean = evaluate("--chunks", 2).out
    Path("text.txt").write_text(TEXT, "utf-16", newline="\r\n")
    assert evaluate("--chunks", 2).out == clean != ""


@pytest.mark.parametrize(
    ("content", "args", "message"),
    [
        (b"Too short", [], "lower --chunk-tokens"),
        (b" \n", [], "is empty"),
        (b"PK\x03\x04\0\0", [], "not a text file"),
        (b"caf\xe9", [], "line 1, column 4: not valid UTF-8"),
        (None, ["--quantization", "int8,q4"], "--quantization must be one of"),
        (None, ["--kv-dtype", "auto"], "--kv-dtype must name"),
        (None, ["--chunk-tokens", 4096], "context of 2048"),
        (None, ["--json", "text.txt"], "also the input"),
    ],
)
def test_eval_explains_what_is_wrong(evaluate, content, args, message):
    if content:
        Path("text.txt").write_bytes(content)
    assert message in evaluate(*args).error


def test_bench_reports_every_workload_and_op(bench):
    ran = bench(
        "--prompt-tokens", 600, "--batch-sizes", "9,1,2", "--quantization", "int4", "--json", "out.json"
    )
    figures = json.loads(Path("out.json").read_bytes())
    assert (ran.code, figures["format"], figures["version"]) == (0, "fleetwing-bench", 1)
    attention = {"int16": "int16", "fp16": "f32"}[figures["settings"]["kv_dtype"]]
    assert figures["multiply_adds_per_second"].keys() == {attention, "int8", "int4"}
    assert [(each["name"], each["streams"], each["context_tokens"]) for each in figures["workloads"]] == [
        ("prefill", 1, 600),
        ("decode", 1, 128),
        ("long_decode", 1, 2026),  # all that this model's context allows
        ("batch_decode", 2, 128),
        ("batch_decode", 9, 128),
    ]
    for each in figures["workloads"]:
        share = each["tokens_per_second"] / each["ceiling_tokens_per_second"]
        assert each["share_of_ceiling"] == pytest.approx(share)
        assert 0 < each["python_share"] < 1
        with_ceiling = [op["op"] for op in each["ops"] if op["share_of_ceiling"]]
        assert with_ceiling == ["q+k+v", "attention", "o", "gate+up", "down", "head"]
    assert all(text in ran.out for text in ("Prefill 600", "Decode 9 x 128", "sampling"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--batch-sizes", "2,x"], "--batch-sizes must list integers"),
        (["--batch-sizes", "0"], "--batch-sizes must list integers"),
        (["--context-tokens", 2048], "does not fit the model's context of 2048"),
        (["--threads", 0], "--threads must be"),
        (["--json", "missing/out.json"], "there is no folder"),
    ],
)
def test_bench_explains_what_is_wrong_before_the_model_loads(bench, no_model, args, message):
    assert message in bench(*args).error


def test_eval_scores_the_text_of_a_data_set(fleetwing, tiny_folder):
    def perplexity(name, content):
        Path(name).write_text(content)
        sizes = ("--chunk-tokens", 8, "--quantization", "int8")
        assert fleetwing("eval", name, "--model", tiny_folder, *sizes, "--json", "eval.json").code == 0
        return json.loads(Path("eval.json").read_text())["reference"]["perplexity"]

    texts = ["The sea is wide, and cold.", "A ferry crosses it at dawn."]
    plain = perplexity("a.txt", "\n\n".join(texts))
    assert perplexity("a.csv", "id,text\n" + "".join(f'7,"{text}"\n' for text in texts)) == plain
    assert perplexity("a.json", json.dumps([{"id": 7, "text": text} for text in texts])) == plain
