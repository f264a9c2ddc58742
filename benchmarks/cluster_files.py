"""`fleetwing run --replicas 2` against two independent runs of half the file each, with one thread an engine.

    python -m benchmarks cluster-files

The sides take turns, in a network namespace of their own, so this needs root. The rate is timed from when the
models are loaded to the last answer; starting and stopping are given apart. The target is 85%.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from support.namespaces import Namespace

from fleetwing.sources import open_source


def request_lines(count: int, tokens: int) -> list[str]:
    """Lengths vary, so that requests do not end together. Each comes twice, so that the halves are equal."""
    rng, lines = random.Random(0), []
    for index in range(count):
        length = random.Random(index // 2).randint(tokens // 2, 3 * tokens // 2)
        body = {"prompt": rng.choices(range(100, 30000), k=tokens), "max_tokens": length, "ignore_eos": True}
        lines.append(json.dumps({"custom_id": str(index), "url": "/v1/completions", "body": body}))
    return lines


def timed_run(namespace: Namespace, file: Path, flags: list[object]) -> tuple[float, float]:
    """Tokens a second from the journal's first line to its last, and the command's seconds beside that."""
    output, journal = file.with_suffix(".out"), file.with_suffix(".out.journal")
    command = [sys.executable, "-m", "fleetwing", "run", file, "-o", output, *flags]
    start = time.time()
    with (
        tempfile.TemporaryFile("w+") as log,
        namespace.popen(command, stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        while not journal.exists():
            assert process.poll() is None, (log.seek(0), log.read())
            time.sleep(0.02)
        with journal.open() as kept:  # The command deletes it, but only once Ray has stopped.
            begun = time.time()
            assert process.wait() == 0, (log.seek(0), log.read())
            answering = os.fstat(kept.fileno()).st_mtime - begun
    whole = time.time() - start
    bodies = (json.loads(line)["response"]["body"] for line in output.read_text().splitlines())
    return sum(body["usage"]["completion_tokens"] for body in bodies) / answering, whole - answering


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--requests", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=64, help="in each prompt, and in the mean reply")
    parser.add_argument("--max-batch-size", type=int, default=16)


def main(arguments: argparse.Namespace) -> None:
    flags = ["--model", open_source(arguments.model).path, "--max-batch-size", arguments.max_batch_size]
    flags += ["--threads", 1, "--speculation", "off"]
    lines, rounds = request_lines(arguments.requests, arguments.tokens), []
    with tempfile.TemporaryDirectory() as folder, Namespace() as namespace, ThreadPoolExecutor(2) as pool:
        whole, *halves = (Path(folder, name) for name in ("whole", "even", "odd"))
        for file, part in zip((whole, *halves), (lines, lines[::2], lines[1::2]), strict=True):
            file.write_text("\n".join(part))
        for _ in range(arguments.rounds):
            rates, rests = zip(*pool.map(lambda half: timed_run(namespace, half, flags), halves), strict=True)
            rate, rest = timed_run(namespace, whole, [*flags, "--replicas", 2])
            rounds.append((sum(rates), max(rests), rate, rest, rate / sum(rates)))
    alone, alone_rest, rate, rest, ratio = map(median, zip(*rounds, strict=True))
    print(f"two independent engines: {alone:.1f} tokens/s, and {alone_rest:.1f} s to start and stop")
    print(f"two replicas: {rate:.1f} tokens/s, {ratio:.1%} of that, and {rest:.1f} s to start and stop")
    print("each round:", ", ".join(f"{each[-1]:.1%}" for each in rounds))
