"""`fleetwing run --replicas 2` against two independent runs of half the file each. Needs root.

Each engine has one thread. The rate is timed from when the models are loaded to the last answer; starting
and stopping are given apart. The target is 85%.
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
from functools import partial
from pathlib import Path
from statistics import median

from support.namespaces import Namespace

from benchmarks.cluster import PLAIN
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.report import Table, figure, spread
from benchmarks.shared.turns import ratios, take_turns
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
    add_common(parser, model="360M", rounds=3, threads=None)
    add_count(parser, "--requests", 64, "in the file")
    add_count(parser, "--tokens", 64, "in each prompt, and in the mean reply")
    add_count(parser, "--max-batch-size", 16, "of each engine")


def main(arguments: argparse.Namespace) -> None:
    flags = [
        "--model",
        open_source(arguments.model).path,
        "--max-batch-size",
        arguments.max_batch_size,
        *PLAIN,
    ]
    lines = request_lines(arguments.requests, arguments.tokens)
    with tempfile.TemporaryDirectory() as folder, Namespace() as namespace, ThreadPoolExecutor(2) as pool:
        whole, *halves = (Path(folder, name) for name in ("whole", "even", "odd"))
        for file, part in zip((whole, *halves), (lines, lines[::2], lines[1::2]), strict=True):
            file.write_text("\n".join(part))

        def independent() -> tuple[float, float]:
            rates, rests = zip(*pool.map(lambda half: timed_run(namespace, half, flags), halves), strict=True)
            return sum(rates), max(rests)

        replicas = partial(timed_run, namespace, whole, [*flags, "--replicas", 2])
        found = take_turns("runs", {"Two engines": independent, "Two replicas": replicas}, arguments.rounds)
    table = Table("", "Tokens a second:", "Ratio", "Seconds to start and stop:")
    alone = [rate for rate, _ in found["Two engines"]]
    for name, rounds in found.items():
        rates, rests = zip(*rounds, strict=True)
        ratio = spread(ratios(rates, alone), ".0%") if name == "Two replicas" else ""
        table.add(name, figure(median(rates)), ratio, figure(median(rests)))
