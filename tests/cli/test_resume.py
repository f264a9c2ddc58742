import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fleetwing.batch.files import OutputFile, sole_writer

JOURNAL = Path("out.json.journal")


def texts(responses):
    return [response["output_text"] for response in responses()]


@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
@pytest.mark.parametrize(("signal_name", "code"), [("SIGINT", 130), ("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_signal_loses_no_finished_answer(run, tiny_folder, signal_name, code):
    def write(*lengths):
        bodies = [{"prompt": "Once", "max_tokens": n, "ignore_eos": True} for n in lengths]
        lines = [{"custom_id": str(i), "url": "/v1/completions", "body": b} for i, b in enumerate(bodies)]
        Path("in.json").write_text("\n".join(map(json.dumps, lines)))

    write(3, 4, *[1000] * 500)  # Two end at once, and the rest keep the process busy.
    older = '{"version": 1, "input_file": "older.json", "responses": []}'
    Path("out.json").write_text(older)
    command = [sys.executable, "-m", "fleetwing", "run", "in.json", "-o", "out.json", "-m", tiny_folder]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(
            signal.SIGINT, signal.SIG_DFL
        ),  # A background job inherits "ignore".
    ) as process:
        try:
            while process.poll() is None and not (JOURNAL.exists() and JOURNAL.read_text().count("\n") >= 3):
                time.sleep(0.01)
            process.send_signal(getattr(signal, signal_name))
            _, err = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == code
    assert "Traceback" not in err
    assert signal_name == "SIGKILL" or "--resume" in err
    assert Path("out.json").read_text() == older

    # The answers are unseeded samples, so only kept ones can be equal.
    kept = [json.loads(line)["record"]["response"] for line in JOURNAL.read_text().splitlines()[1:3]]
    write(3, 4, 5)
    assert run("--resume").code == 0
    *first_two, third = (json.loads(line)["response"] for line in Path("out.json").read_text().splitlines())
    assert first_two == kept
    assert third["body"]["usage"]["completion_tokens"] == 5
    assert not JOURNAL.exists()


def test_resume_follows_content_and_not_position(run, interrupted_run, write_requests, responses):
    write_requests("same", "same", "edited", temperature=5, top_k=0, top_p=1)
    interrupted_run()
    kept = {entry["record"]["output_text"] for entry in map(json.loads, JOURNAL.read_text().splitlines()[1:])}
    write_requests("inserted", "same", "Edited", "same", temperature=5, top_k=0, top_p=1)
    assert "2 of them kept" in run("--resume", "--threads", 1).out
    assert [text in kept for text in texts(responses)] == [False, True, False, True]
    assert len(set(texts(responses))) == 4


def test_a_journal_is_never_discarded_unasked(run, interrupted_run, write_requests):
    write_requests("Hello")
    interrupted_run()
    before = JOURNAL.read_bytes()
    assert "pass --resume to keep that work, or --restart" in run().error
    assert "quantization" in run("--resume", "--quantization", "int4").error
    assert "memory" in run("--restart", "--memory", 1).error
    assert JOURNAL.read_bytes() == before
    ran = run("--restart")
    assert (ran.code, "kept" in ran.out, JOURNAL.exists()) == (0, False, False)


def test_a_model_changed_in_place_cannot_resume(run, interrupted_run, write_requests, tiny_folder):
    shutil.copytree(tiny_folder, "model")
    write_requests("Hello")
    interrupted_run("--model", "model")
    with Path("model/model.safetensors").open("r+b") as weights:
        weights.seek(-4, os.SEEK_END)
        weights.write(bytes(4))
    assert "cannot resume" in run("--resume", "--model", "model").error


def test_resume_after_a_finished_run_redoes_only_failures_and_changes(run, write_requests, responses):
    sampled = {"temperature": 5, "top_k": 0, "top_p": 1}
    write_requests("Hello", {"mesages": []}, **sampled)
    assert run("--resume").code == 1  # With nothing to resume, it simply runs.
    [hello, _] = texts(responses)

    write_requests("Hello", "Mended", **sampled)
    assert "1 of them kept" in run("--resume").out
    assert texts(responses)[0] == hello
    finished = Path("out.json").read_bytes()
    assert "2 of them kept" in run("--resume").out
    assert Path("out.json").read_bytes() == finished
    assert "kept" not in run("--resume", "--quantization", "int4").out


def test_resuming_a_rerun_does_not_fall_back_on_the_older_output(
    run, write_requests, responses, interrupted_run
):
    write_requests("Hello", temperature=5, top_k=0, top_p=1)
    run()
    older = texts(responses)
    interrupted_run()
    JOURNAL.write_text(JOURNAL.read_text().splitlines(keepends=True)[0])
    assert run("--resume").code == 0
    assert texts(responses) != older


def test_answers_taken_from_the_output_survive_another_interruption(run, write_requests, interrupted_run):
    write_requests("One")
    run()
    write_requests("One", "Two")
    interrupted_run("--resume")
    assert "2 of them kept" in run("--resume").out


def test_a_second_run_on_one_output_is_refused(run, interrupted_run, write_requests):
    write_requests("Hello")
    interrupted_run()
    before = JOURNAL.read_bytes()
    with sole_writer(OutputFile(str(Path("out.json").resolve()))):
        for flag in ("--resume", "--restart"):
            assert "another run is writing out.json" in run(flag).error
        assert run("-o", "other.json").code == 0
    assert JOURNAL.read_bytes() == before
    assert run("--resume").code == 0
    assert {path.name for path in Path().iterdir()} == {"in.json", "out.json", "other.json"}


@pytest.mark.skipif(sys.platform == "win32", reason="needs flock")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_still_takes_an_output(run, write_requests, monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    write_requests("Hello")
    monkeypatch.setattr("fcntl.flock", refuse)
    assert run().code == 0
    assert {path.name for path in Path().iterdir()} == {"in.json", "out.json"}
