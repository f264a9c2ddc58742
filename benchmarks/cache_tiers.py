"""How soon the first token comes after a 2,000-token system prompt: cold, from memory and from disk.

    python -m benchmarks cache-tiers

Each round is two processes. The first asks one question cold and another from memory; the second asks a
third, and finds the prompt on disk. With --evict, the files are dropped from the page cache first.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median
from time import perf_counter

from fleetwing import LLM, SamplingParams

SYSTEM_PROMPT = " ".join(f"Rule {number}: always be brief and polite." for number in range(100, 267))


def ask(folder: str, questions: list[str]) -> None:
    with LLM(kv_cache_dir=folder) as llm:
        for question in questions:
            messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
            start = perf_counter()
            [result] = llm.chat([messages], SamplingParams(max_tokens=1))
            print(
                json.dumps([perf_counter() - start, len(result.prompt_token_ids), result.num_cached_tokens])
            )


def in_new_process(folder: str, *questions: str) -> list[list[float]]:
    command = [sys.executable, "-m", "benchmarks", "cache-tiers", "--ask", folder, *questions]
    return [json.loads(line) for line in subprocess.check_output(command, text=True).splitlines()]


def evict(folder: str) -> None:
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--evict", action="store_true")
    parser.add_argument("--ask", nargs="+", help=argparse.SUPPRESS)


def main(arguments: argparse.Namespace) -> None:
    if arguments.ask:
        ask(arguments.ask[0], arguments.ask[1:])
        return

    rounds = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            runs = in_new_process(folder, "What is rule 120?", "Are you allowed to be rude?")
            if arguments.evict:
                evict(folder)
            rounds.append(runs + in_new_process(folder, "How many rules are there?"))
    for index, source in enumerate(("cold", "memory", "disk")):
        seconds = median(runs[index][0] for runs in rounds)
        ratio = median(runs[0][0] / runs[index][0] for runs in rounds)
        _, prompt, cached = rounds[0][index]
        print(f"{source}: {seconds * 1000:.0f} ms, {ratio:.1f}x; {cached} of {prompt} tokens reused")
