"""`fleetwing run` on a table: beside llama.cpp's `llama-server`, and alone as the table grows.

    python -m benchmarks tables label    # after `python -m benchmarks peers 360M`
    python -m benchmarks tables scale

`label` gives both the same messages, choices, threads and weight width. Runs alternate. Our time is that of
the whole command, with loading and writing; the server's starts once it is loaded and warm.
`scale` uses a model of one tiny layer, so that what it measures is all but the model.
"""

import argparse
import csv
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from pathlib import Path

from benchmarks.shared import peers, servers
from fleetwing.sources import open_source

SIZE = "360M"
CHOICES = ("positive", "negative", "neutral")
PROMPT = "Review: {text}\nSentiment:"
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
THINGS = (
    "kettle",
    "tent",
    "lamp",
    "blender",
    "backpack",
    "chair",
    "drill",
    "radio",
    "heater",
    "pillow",
    "hose",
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


def run_peer(texts: list[str], args: argparse.Namespace) -> tuple[float, list[str]]:
    grammar = "root ::= " + " | ".join(map(json.dumps, CHOICES))
    command = [
        peers.PROGRAMS / "llama-server",
        *("--model", peers.gguf(SIZE, "Q8_0"), "--threads", args.threads, "--threads-batch", args.threads),
        *("--parallel", args.slots, "--ctx-size", 512 * args.slots, *args.peer_flag),
    ]

    def label(text: str) -> str:
        messages = [
            {"role": "system", "content": INSTRUCTION},
            {"role": "user", "content": PROMPT.format(text=text)},
        ]
        body = {"messages": messages, "grammar": grammar, "temperature": 0, "cache_prompt": True}
        with closing(servers.connect(port)) as connection:
            servers.post(connection, "/v1/chat/completions", body)
            return str(json.load(connection.getresponse())["choices"][0]["message"]["content"])

    with servers.running(command) as port, ThreadPoolExecutor(args.slots) as pool:
        list(pool.map(label, ["Warm up."] * args.slots))  # Each slot then has the instruction.
        started = time.perf_counter()
        labels = list(pool.map(label, texts))
        return time.perf_counter() - started, labels


def label(folder: Path, args: argparse.Namespace) -> None:
    table, output = folder / "in.csv", folder / "out.csv"
    save_table(table, args.rows)
    texts, meant = zip(*islice(reviews(), args.rows), strict=True)
    flags = ("--model", peers.model_id(SIZE), "--system", INSTRUCTION, "--threads", args.threads)
    run_ours(table, output, *flags, "--limit", 1)  # packs the weights, if this is their first use
    times: list[tuple[float, float]] = []
    for _ in range(args.runs):
        ours, _ = run_ours(table, output, *flags)
        theirs, their_labels = run_peer(list(texts), args)
        times.append((ours, theirs))
        print(f"fleetwing {ours:.1f} s, llama.cpp {theirs:.1f} s: {theirs / ours:.2f}x", flush=True)
    with output.open(newline="") as file:
        our_labels = [row["label"] for row in csv.DictReader(file)]
    ratio = statistics.median(theirs / ours for ours, theirs in times)
    ours, theirs = map(statistics.median, zip(*times, strict=True))
    print(f"Medians: fleetwing {ours:.1f} s, llama.cpp {theirs:.1f} s, {ratio:.2f}x")
    pairs = {
        "the same": (our_labels, their_labels),
        "ours as meant": (our_labels, meant),
        "theirs as meant": (their_labels, meant),
    }
    for name, (first, second) in pairs.items():
        print(f"Labels {name}: {statistics.mean(map(str.__eq__, first, second)):.1%}")


def save_tiny_model(folder: Path) -> None:
    import torch
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(open_source(peers.model_id(SIZE)).path)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **shape)
    LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def scale(folder: Path, args: argparse.Namespace) -> None:
    # In a child, since a process's peak memory starts from that of its parent.
    if (child := os.fork()) == 0:
        save_tiny_model(folder / "model")
        for rows in args.sizes:
            save_table(folder / f"{rows}.csv", rows)
        os._exit(0)
    os.waitpid(child, 0)
    flags = ("--model", folder / "model", "--threads", 1, "--kv-cache-tokens", 32768)
    print(f"{'rows':>10}{'':10}{'seconds':>9}{'us a row':>10}{'peak MiB':>10}")
    for rows in args.sizes:
        for name, more in (("run", ()), ("resume", ("--resume",))):
            seconds, peak = run_ours(
                folder / f"{rows}.csv", folder / f"{rows}.out.{args.format}", *flags, *more
            )
            print(
                f"{rows:10,}  {name:8}{seconds:9.1f}{seconds / rows * 1e6:10.0f}{peak / 2**20:10.0f}",
                flush=True,
            )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=("label", "scale"))
    parser.add_argument("--rows", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--peer-flag", action="append", default=[], help="such as --peer-flag=--kv-unified")
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000], help="for scale")
    parser.add_argument("--format", default="csv", help="of scale's output")


def main(args: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as folder:
        {"label": label, "scale": scale}[args.what](Path(folder), args)
