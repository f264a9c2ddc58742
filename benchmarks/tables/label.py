"""Labelling a table with `fleetwing run`, beside `llama-server`.

Both get the same messages, choices, threads and weight width. Our time is that of the whole command, with
loading and writing; the server's starts once it is loaded and warm.
"""

import argparse
import csv
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median

from benchmarks.shared import servers
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.peers import quantized
from benchmarks.shared.report import Table, figure, spread
from benchmarks.shared.turns import ratios, take_turns
from benchmarks.tables import CHOICES, PROMPT, reviews, run_ours, save_table

INSTRUCTION = """\
You label customer reviews for an online shop that sells things for the home, the garden and the road. \
Read the review, and decide how its writer feels about the product as a whole. Answer with exactly one \
word: positive, negative or neutral. Choose positive if the writer is pleased, would buy the product \
again, or recommends it to others, even with a small complaint. Choose negative if the writer is \
disappointed, reports a fault, asks for a refund, or warns others away, even with a little praise. \
Choose neutral if the review only states facts, such as when the parcel came or what was in it, or if \
praise and complaint are evenly balanced. Judge the product and not the courier. Ignore spelling \
mistakes, and do not be misled by sarcasm or by what the writer says about other products. Never explain \
your answer, never repeat the review, and never write anything besides the one word. The review follows, \
and you label it by itself alone."""


def run_peer(texts: list[str], arguments: argparse.Namespace) -> tuple[float, list[str]]:
    grammar = "root ::= " + " | ".join(map(json.dumps, CHOICES))
    file, slots = quantized(arguments.model, "Q8_0"), arguments.slots
    command = servers.llama_command(file, arguments.threads, slots, 512 * slots, *arguments.peer_flag)

    def label(text: str) -> str:
        messages = [
            {"role": "system", "content": INSTRUCTION},
            {"role": "user", "content": PROMPT.format(text=text)},
        ]
        body = {"messages": messages, "grammar": grammar, "temperature": 0, "cache_prompt": True}
        return servers.call(port, servers.CHAT, body)["choices"][0]["message"]["content"]

    with servers.running(command) as port, ThreadPoolExecutor(arguments.slots) as pool:
        list(pool.map(label, ["Warm up."] * arguments.slots))  # Each slot then has the instruction.
        started = time.perf_counter()
        labels = list(pool.map(label, texts))
        return time.perf_counter() - started, labels


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=3)
    add_count(parser, "--rows", 1000, "in the table")
    add_count(parser, "--slots", 16, "of llama-server")
    parser.add_argument("--peer-flag", action="append", default=[], help="such as --peer-flag=--kv-unified")


def main(arguments: argparse.Namespace) -> None:
    texts = [text for text, _ in islice(reviews(), arguments.rows)]
    flags = ("--model", arguments.model, "--system", INSTRUCTION, "--threads", arguments.threads)
    with tempfile.TemporaryDirectory() as folder:
        table, output = Path(folder, "in.csv"), Path(folder, "out.csv")
        save_table(table, arguments.rows)
        run_ours(table, output, *flags, "--limit", 1)  # packs the weights, if this is their first use
        runs = {"ours": partial(run_ours, table, output, *flags), "peer": partial(run_peer, texts, arguments)}
        found = take_turns("seconds", runs, arguments.rounds)
        with output.open(newline="") as file:
            labels = [row["label"] for row in csv.DictReader(file)]
    ours, theirs = ([seconds for seconds, _ in own] for own in found.values())
    same = statistics.mean(map(str.__eq__, labels, found["peer"][-1][1]))
    setting = f"`{' '.join(arguments.peer_flag)}`" if arguments.peer_flag else "Its defaults"
    cells = figure(median(theirs)), figure(median(ours)), spread(ratios(theirs, ours)), f"{same:.0%}"
    Table("`llama-server` with", "Its seconds:", "Ours:", "Ratio", "The same label:").add(setting, *cells)
