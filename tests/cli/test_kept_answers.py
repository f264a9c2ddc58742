"""What `--resume` keeps, redoes and sets aside. Answers are unseeded samples, so only kept ones are equal."""

import json
import os
import shutil
from pathlib import Path

import pytest

from fleetwing.backends.cpu._native import instruction_sets

SAMPLED = {"temperature": 5, "top_k": 0, "top_p": 1}
UNUSED = Path("out.json.unused")


@pytest.fixture
def texts(responses):
    return lambda: [response["output_text"] for response in responses()]


def unused():
    assert UNUSED.exists(), "The answers are gone"
    return [json.loads(line)["record"] for line in UNUSED.read_text().splitlines()[1:]]


def unused_texts():
    return sorted(record["output_text"] for record in unused())


def write_lines(*prompts, **keys):
    bodies = {prompt: {"prompt": prompt, "max_tokens": 4, "temperature": 2} | keys for prompt in prompts}
    lines = ({"custom_id": name, "url": "/v1/completions", "body": body} for name, body in bodies.items())
    Path("in.json").write_text("\n".join(map(json.dumps, lines)))


def bodies():
    return [json.loads(line)["response"]["body"] for line in Path("out.json").read_text().splitlines()]


def test_a_slip_in_the_requests_destroys_no_answer(run, write_requests, texts):
    write_requests("One", "Two", **SAMPLED)
    run()
    finished, requests = texts(), Path("in.json").read_text()
    Path("in.json").write_text(requests.replace('"user"', '"User"'))
    for _ in range(2):
        ran = run("--resume")
        assert (ran.code, unused_texts()) == (1, sorted(finished))
        assert ran.err.count(UNUSED.name) == 1

    Path("in.json").write_text(requests)
    assert "2 of them kept" in run("--resume").out
    assert (texts(), UNUSED.exists()) == (finished, False)


@pytest.mark.parametrize("is_finished", [True, False])
def test_the_answers_of_removed_requests_are_kept(run, interrupted_run, is_finished):
    write_lines("a", "b", "c", "d")
    (run if is_finished else interrupted_run)()
    write_lines("a", "b")
    assert "2 of them kept" in run("--resume").out
    write_lines("a")
    run("--resume")
    set_aside = {record["custom_id"]: record["response"]["body"] for record in unused()}
    assert sorted(set_aside) == ["b", "c", "d"]

    write_lines("d", "c")
    assert "2 of them kept" in run("--resume").out
    assert bodies() == [set_aside["d"], set_aside["c"]]
    assert sorted(record["custom_id"] for record in unused()) == ["a", "b"]


def test_answers_under_other_settings_are_kept(run, write_requests, texts):
    write_requests("One", **SAMPLED)
    run()
    first = texts()
    run("--resume", "--quantization", "none")
    second = texts()
    assert unused_texts() == first != second
    run("--resume")
    assert (texts(), unused_texts()) == (first, second)


def test_answers_in_the_other_format_are_kept(run, write_requests, texts):
    write_requests("One", **SAMPLED)
    run()
    first = texts()
    write_lines("a")
    assert (run("--resume").code, unused_texts()) == (0, first)


def test_resuming_a_rerun_keeps_the_answers_that_it_replaces(run, interrupted_run, write_requests, texts):
    write_requests("One", **SAMPLED)
    run()
    first = texts()
    interrupted_run()
    ran = run("--resume")
    assert unused_texts() == first != texts()
    assert "to keep those, delete" in ran.err


def test_an_interruption_while_answers_come_back_loses_none(run, interrupted_run):
    write_lines("a", "b")
    run()
    finished = bodies()
    write_lines("a")
    run("--resume")
    write_lines("b")
    interrupted_run("--resume")
    write_lines("a", "b")
    run("--resume")
    assert (bodies(), UNUSED.exists()) == (finished, False)


@pytest.mark.parametrize("is_finished", [True, False])
@pytest.mark.parametrize("limit", ["--kv-cache-tokens", "--max-model-len"])
def test_a_reply_that_the_context_cut_is_redone_with_more_room(run, interrupted_run, limit, is_finished):
    write_lines("Short", "Long " * 40, max_tokens=30, ignore_eos=True)
    (run if is_finished else interrupted_run)(limit, 64)
    assert "2 of them kept" in run("--resume", limit, 64).out
    short, cut = bodies()
    assert cut["usage"]["total_tokens"] == 64

    ran = run("--resume")
    assert [body["usage"]["completion_tokens"] for body in bodies()] == [30, 30]
    assert "1 of them kept" in ran.out and bodies()[0] == short
    assert [record["response"]["body"] for record in unused()] == [cut]
    assert "2 of them kept" in run("--resume", limit, 64).out


def test_a_cut_reply_in_the_journal_is_redone(run, interrupted_run):
    write_lines("Once", max_tokens=80, ignore_eos=True)
    interrupted_run("--kv-cache-tokens", 64)
    run("--resume")
    assert bodies()[0]["usage"]["completion_tokens"] == 80


def test_settings_that_come_to_the_same_are_the_same(run, interrupted_run, write_requests):
    write_requests("One")
    Path("chat.jinja").write_text("{{ messages[0].content }}")
    interrupted_run("--chat-template", "chat.jinja")
    spelled_out = ("--quantization", "int8", "--kv-dtype", "fp16", "--max-model-len", 2048)
    ran = run("--resume", *spelled_out, "--chat-template", "{{ messages[0].content }}")
    assert "1 of them kept" in ran.out
    assert "another processor" not in ran.err


def test_a_journal_is_refused_where_auto_comes_to_another_format(run, interrupted_run, write_requests):
    write_requests("One")
    interrupted_run("--quantization", "none")
    before = Path("out.json.journal").read_bytes()
    assert "--quantization none, and this run has int8" in run("--resume").error
    assert Path("out.json.journal").read_bytes() == before


@pytest.mark.skipif(len(instruction_sets()) < 2, reason="needs two instruction sets")
def test_answers_from_another_processor_are_kept_and_mentioned(run, write_requests, texts, monkeypatch):
    write_requests("One", **SAMPLED)
    monkeypatch.setenv("FLEETWING_ISA", instruction_sets()[0])
    run()
    first = texts()
    write_requests("One", "Two", **SAMPLED)
    monkeypatch.setenv("FLEETWING_ISA", instruction_sets()[-1])
    ran = run("--resume")
    assert texts()[:1] == first
    assert ran.err.count("another processor or release (1)") == 1


def test_answers_from_another_release_are_kept_and_mentioned(run, write_requests, texts):
    write_requests("One", **SAMPLED)
    run()
    first = texts()
    Path("out.json").write_text(Path("out.json").read_text().replace('"release": "', '"release": "0.'))
    ran = run("--resume")
    assert (texts(), ran.err.count("another processor or release (1)")) == (first, 1)


def change_one_byte(path):
    """One that lies between evenly spaced samples. The size and the mtime stay."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 512 * 300 - 2 & ~3)
        [byte] = file.read(1)
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_one_changed_byte_makes_another_model(run, interrupted_run, write_requests, tiny_folder):
    shutil.copytree(tiny_folder, "model")
    write_requests("One")
    run("--model", "model")
    interrupted_run("--model", "model", "-o", "other.json")
    change_one_byte(Path("model/model.safetensors"))
    assert "kept" not in run("--resume", "--model", "model").out
    assert "another model" in run("--resume", "--model", "model", "-o", "other.json").error
