import errno
import json
import sys
from pathlib import Path

import pytest


def test_a_full_disk_behind_standard_output_is_one_line(fleetwing, monkeypatch):
    def write(text):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(sys.stdout, "write", write)
        ran = fleetwing("--version")
    assert "No space left on device" in ran.error


def test_a_closed_standard_input_ends_a_chat(fleetwing, tiny_folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert fleetwing("chat", "--model", tiny_folder).code == 0


@pytest.mark.parametrize("closed", [["stdout"], ["stderr"], ["stdout", "stderr"]])
def test_closed_outputs_cost_no_answers(run, write_requests, responses, monkeypatch, closed):
    write_requests("Hello")
    with monkeypatch.context() as patch:
        for name in closed:
            patch.setattr(sys, name, None)
        ran = run("--show")
    assert (ran.code, responses()[0]["error"]) == (0, None)
    assert ("Answered 1 of 1" in ran.out) == ("stdout" not in closed)


@pytest.mark.parametrize("name", ["-", "./-"])
def test_a_dash_as_the_output_is_a_file(fleetwing, write_requests, tiny_folder, name):
    write_requests("Hello")
    ran = fleetwing("run", "in.json", "-o", name, "--model", tiny_folder)
    [response] = json.loads(Path("-").read_bytes())["responses"]
    assert (ran.code, response["error"]) == (0, None)
    assert ran.err.count("write /dev/stdout") == (name == "-")


def test_a_dash_as_the_input_gets_advice(fleetwing, no_model):
    assert "/dev/stdin" in fleetwing("run", "-", "-o", "out.json").error
