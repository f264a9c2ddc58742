"""The `gpu` benchmark runs from end to end at a toy size, where its figures mean nothing."""

import importlib
import os
import signal
import socket
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import psutil
import pytest
from support.gates import wait_until

ROOT = Path(__file__).parents[2]
SIZES = ["--batch-sizes", "1", "2", "--prompt-tokens", "6", "--new-tokens", "2", "--rounds", "1"]
pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")


@pytest.fixture
def load():
    return lambda name: importlib.import_module(f"benchmarks.gpu.{name}")


def run_toy(tmp_path, *arguments):
    path = [ROOT, ROOT / "tests", os.environ.get("PYTHONPATH")]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, path))),
        "TMPDIR": str(tmp_path),
    }
    command = [sys.executable, "-P", Path(__file__).with_name("toy_benchmark.py"), *SIZES, *arguments]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0 and "Not finished" not in ended.stdout, ended.stdout + ended.stderr
    return ended.stdout


def test_the_benchmark_checks_and_reports(gpu, tmp_path):
    models = ["Qwen3-0.6B", "Qwen3-30B-A3B", "Qwen3.5-0.8B"]
    report = run_toy(tmp_path, "--models", *models, "--quantization", "none", "int8", "--jobs", "2")
    assert report.startswith("# Fleetwing on a GPU") and "GB/s measured" in report and "Triton 3." in report
    assert "| Self-check: first start | passed | 4 probes" in report
    assert report.count("batch: bit-identical; chunks: bit-identical; cache hit: bit-identical") == 4
    assert report.count("reference: log-probabilities within") == 3
    for name in (*(f"{model}, {kind}" for model in models for kind in ("bf16", "int8")), "transformers"):
        assert sum(f"{name} | " in line and " of " in line[:50] for line in report.splitlines()) == 2, name
    assert "80% of bandwidth | not measured" in report and "5x transformers | not measured" not in report
    assert not list(tmp_path.glob("tmp*"))


def test_a_model_is_cut_to_the_gpus_memory_or_left_out(stand_in, load, tmp_path, monkeypatch):
    parts, models = load("parts"), importlib.import_module("benchmarks.shared.random_models")
    monkeypatch.setitem(models.SHAPES, "toy", models.decoder("llama", 64, 64, 1024, 10, (2, 1, 32)))
    monkeypatch.setenv("FLEETWING_CACHE", str(tmp_path))  # The part changes it.
    stand_in.properties["memory"] = 3_000_000  # A layer takes 418,000 bytes.
    saved, layers = parts.saved_to_fit("toy", tmp_path, 100)
    assert layers == "5 of 10" and (saved / "model.safetensors").stat().st_size < 0.75 * 3_000_000
    stand_in.properties["memory"] = 1_000_000
    with pytest.raises(parts.LeftOut, match="2 layers take"):
        parts.saved_to_fit("toy", tmp_path, 100)


def test_a_part_that_fails_crashes_or_hangs_loses_nothing_else(load):
    budget = load("time_budget")

    def part(then, seconds=60):
        def work(folder):
            yield folder
            yield then()

        return budget.Part("", work, seconds)

    def hang(folder):
        yield subprocess.Popen(["sleep", "60"]).pid
        time.sleep(60)

    def leave():
        raise budget.LeftOut("no room")

    crash, too_long = part(lambda: os.kill(os.getpid(), signal.SIGKILL)), part(list, 1000)
    parts = [part(lambda: 1 / 0), crash, budget.Part("", hang, 2), part(leave), too_long, part(list)]
    budget.run_parts(parts, time.monotonic() + 100, jobs=2)
    assert [(each.outcome, each.reason, len(each.results)) for each in parts] == [
        ("failed", "ZeroDivisionError: division by zero", 1),
        ("failed", "its process ended with status -9", 1),
        ("cut short", "its time ran out", 1),
        ("left out", "no room", 1),
        ("left out", "no time was left", 0),
        ("done", "", 2),
    ]
    assert not crash.results[0].exists()
    sleeper = parts[2].results[0]
    wait_until(
        lambda: all(
            each.pid != sleeper or each.info["status"] == "zombie" for each in psutil.process_iter(["status"])
        )
    )


def test_the_report_judges_the_targets_and_keeps_nothing_private(load, tmp_path, monkeypatch):
    benchmark, parts, Part = load("command"), load("parts"), load("time_budget").Part
    monkeypatch.setattr(socket, "gethostname", lambda: "ada-laptop.example")
    monkeypatch.setenv("HOME", "/home/Ada Byron")

    def timed(name, decode, step_bytes=0):
        return Part(
            f"Speed: {name}", None, 0, True, [parts.Speed("2 of 2", 1, 1, decode, step_bytes)], "done"
        )

    private = "ptxas failed on ada-laptop, in /home/Ada Byron/secret/a.ptx and '/srv/secret'"
    done = [
        timed("Llama-3.1-8B, bf16", 50, 16e9),
        timed("Qwen3-0.6B, bf16", 490, 1e9),
        timed("Qwen3-0.6B, transformers", 100),
        Part("Answers", None, 0, False, [parts.Check("batch", False, private)], "failed", private),
    ]
    machine = Part("Machine", None, 0, True, [{"bandwidth": 1e12}], "done")
    report = benchmark.report(machine, done, Namespace(prompt_tokens=1, new_tokens=1, minutes=8), 1)
    assert "| 80.0% | met |" in report and "| 4.90x | MISSED |" in report
    assert report.count("ptxas failed on <host>, in <path> and '<path>'") == 2
