"""The first token after a 2,000-token system prompt: cold, from memory and from disk.

Each round is two processes. The first asks one question cold and another from memory; the second asks a
third, and finds the prompt on disk.
"""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

from benchmarks.shared.options import add_common
from benchmarks.shared.report import Table, note
from benchmarks.shared.turns import in_new_process, ratios, take_turns
from fleetwing import LLM, SamplingParams

SYSTEM_PROMPT = " ".join(f"Rule {number}: always be brief and polite." for number in range(100, 267))


def ask(arguments: argparse.Namespace, folder: str, *questions: str) -> list[float]:
    seconds = []
    with LLM(arguments.model, threads=arguments.threads, kv_cache_dir=folder) as llm:
        for question in questions:
            messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": question}]
            start = perf_counter()
            [result] = llm.chat([messages], SamplingParams(max_tokens=1))
            seconds.append(perf_counter() - start)
            note(f"{result.num_cached_tokens} of {len(result.prompt_token_ids)} tokens reused")
    return seconds


def evict(folder: str) -> None:
    for path in Path(folder).rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def one_round(arguments: argparse.Namespace) -> list[float]:
    with tempfile.TemporaryDirectory(dir=".") as folder:  # The usual place may be in memory.
        seconds = in_new_process(ask, arguments, folder, "What is rule 120?", "Are you allowed to be rude?")
        if arguments.evict:
            evict(folder)
        return seconds + in_new_process(ask, arguments, folder, "How many rules are there?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=5)
    parser.add_argument("--evict", action="store_true", help="drop the files from the page cache first")


def main(arguments: argparse.Namespace) -> None:
    [rounds] = take_turns("seconds", {"tiers": partial(one_round, arguments)}, arguments.rounds).values()
    cold, memory, disk = zip(*rounds, strict=True)
    table = Table("The prompt is", "First token:", "Sooner than cold:")
    for name, own in ("Cold", cold), ("In memory", memory), ("On disk, in a new process", disk):
        table.add(
            name, f"{1000 * median(own):,.0f} ms", f"{median(ratios(cold, own)):.0f}x" * (own is not cold)
        )
