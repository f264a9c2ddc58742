"""Benchmarks of `fleetwing run` on a table of made-up reviews."""

import csv
import os
import random
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

CHOICES = ("positive", "negative", "neutral")
PROMPT = "Review: {text}\nSentiment:"
THINGS = (
    *("kettle", "tent", "lamp", "blender", "backpack", "chair"),
    *("drill", "radio", "heater", "pillow", "hose"),
)
OPENINGS = (
    *("I bought this {} last month.", "We have had the {} for a year.", "My sister gave me this {}."),
    *(
        "This is my second {}.",
        "The {} came on Friday.",
        "Ordered the large {} in blue.",
        "Got a {} on sale.",
    ),
)
VERDICTS = {
    "positive": ("It works beautifully", "We love it", "It is the best I have owned", "Worth every penny"),
    "negative": ("It broke at once", "A waste of money", "I want a refund", "It is flimsy and loud"),
    "neutral": ("It is still in its box", "It has a manual", "It weighs two kilos", "It is made of steel"),
}
ENDINGS = (".", ", as I told my neighbour.", ", and that is all I can say.", ", to be honest.", "!")


def reviews() -> Iterator[tuple[str, str]]:
    """Made-up texts without end, all different, each with the label that its verdict was written for."""
    rng = random.Random(0)
    for number in rng.sample(range(10**7), 10**6 + 1):
        label = rng.choice(CHOICES)
        opening, verdict = rng.choice(OPENINGS).format(rng.choice(THINGS)), rng.choice(VERDICTS[label])
        yield f"{opening} {verdict}{rng.choice(ENDINGS)} Order {number}.", label


def save_table(path: Path, rows: int) -> None:
    with path.open("w", newline="") as file:
        numbered = ((f"{index:07}", text) for index, (text, _) in enumerate(islice(reviews(), rows)))
        csv.writer(file).writerows([("id", "text")])
        csv.writer(file).writerows(numbered)


def run_ours(table: Path, output: Path, *flags: object) -> tuple[float, int]:
    """The seconds and the peak resident bytes of the whole command."""
    command = ["run", table, "-o", output, "--prompt", PROMPT, "--choices", ",".join(CHOICES), *flags]
    started = time.perf_counter()
    words = [sys.executable, "-m", "fleetwing", *map(str, command)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {words}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024
