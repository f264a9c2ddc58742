"""A soak over four models in one `fleetwing serve`, with a budget that holds at most two. Linux only.

Clients send a seeded mix of chats, streams, embeddings and rerankings, and some leave early. It passes if no
request fails or waits longer than --most-wait, a repeated request gets the same answer across swaps, and the
server's peak resident memory stays within --memory. The exit code says whether it did.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from benchmarks.shared import servers
from fleetwing.checks import parse_size

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
WORDS = ("river", "stone", "lamp", "orbit", "maple", "quiet", "seven", "copper", "wind", "harbour")
VARIANTS = 6  # different requests for each model, so that each comes again after a swap
MIB = 1 << 20


class Outcome(NamedTuple):
    """What became of one request."""

    request: tuple[str, int]  # its model and variant
    wait: float  # seconds until its response began
    answer: str | None = None  # None if the client left
    failure: str | None = None


def request_for(card: dict[str, Any], variant: int) -> tuple[str, dict[str, Any]]:
    rng = random.Random(variant)

    def text(most: int) -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(most // 4, most)))

    if "rerank" in card["tasks"]:
        return "/v1/rerank", {"query": text(8), "documents": [text(120) for _ in range(8)]}
    if "embed" in card["tasks"]:
        return "/v1/embeddings", {"input": [text(120) for _ in range(8)], "truncate": True}
    messages = [{"role": "system", "content": text(200)}, {"role": "user", "content": text(12)}]
    body = {"messages": messages, "max_tokens": 12, "seed": variant, "stream": variant % 2 == 0}
    return "/v1/chat/completions", body | ({"regex": "[a-z ]+"} if variant == 1 else {})


def one_request(port: int, card: dict[str, Any], rng: random.Random) -> Outcome:
    key = card["id"], rng.randrange(VARIANTS)
    (path, body), began = request_for(card, key[1]), time.monotonic()
    try:
        with closing(servers.connect(port)) as connection:
            servers.post(connection, path, body | {"model": rng.choice([card["id"], *card["aliases"]])})
            if rng.random() < 0.05:
                time.sleep(rng.random() * 0.2)
                return Outcome(key, 0)
            response = connection.getresponse()
            wait = time.monotonic() - began
            if response.status != 200:
                return Outcome(key, wait, failure=f"status {response.status}: {response.read()[:200]!r}")
            if body.get("stream"):
                deltas = [each["delta"] for chunk in servers.chunks(response) for each in chunk["choices"]]
                return Outcome(key, wait, "".join(delta.get("content") or "" for delta in deltas))
            reply = json.load(response)
            return Outcome(
                key, wait, json.dumps(reply.get("choices") or reply.get("results") or reply["data"])
            )
    except (OSError, RuntimeError, ValueError) as error:
        return Outcome(key, time.monotonic() - began, failure=repr(error))


def cards_of(port: int) -> list[dict[str, Any]]:
    return json.loads(servers.get(port, "/v1/models")[1])["data"]


def memory_of(pid: int, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def soak(pid: int, port: int, options: argparse.Namespace) -> dict[str, Any]:
    cards, deadline = cards_of(port), time.monotonic() + options.seconds

    def client(number: int) -> list[Outcome]:
        rng, outcomes = random.Random(options.seed * 1000 + number), []
        while time.monotonic() < deadline:
            card = rng.choice(cards)
            for _ in range(rng.randint(1, 3)):
                outcomes.append(one_request(port, card, rng))
        return outcomes

    together, unhealthy = Counter[int](), 0
    with ThreadPoolExecutor(options.clients) as pool:
        running = [pool.submit(client, number) for number in range(options.clients)]
        while not all(each.done() for each in running):
            time.sleep(0.25)
            together[sum(card["loaded"] for card in cards_of(port))] += 1
            unhealthy += not servers.is_healthy(port)
    outcomes = [outcome for each in running for outcome in each.result()]
    families = text_string_to_metric_families(servers.get(port, "/metrics")[1])
    samples = [sample for family in families for sample in family.samples]
    loads = {
        each.labels["model"]: int(each.value) for each in samples if each.name.endswith("model_loads_total")
    }
    answers = Counter(key for key, _ in {(each.request, each.answer) for each in outcomes if each.answer})

    unloaded_by = time.monotonic() + options.idle_seconds + 30
    while any(card["loaded"] for card in cards_of(port)) and time.monotonic() < unloaded_by:
        time.sleep(0.25)
    time.sleep(1)  # A model is listed as unloaded from when its unloading begins.
    return {
        "requests": dict(Counter(each.request[0] for each in outcomes)),
        "failures": dict(Counter(each.failure for each in outcomes if each.failure)),
        "failed_health_checks": unhealthy,
        "requests_whose_answer_changed": sum(count > 1 for count in answers.values()),
        "median_wait_seconds": round(median(each.wait for each in outcomes), 2),
        "longest_wait_seconds": round(max(each.wait for each in outcomes), 2),
        "loads": loads,
        "polls_by_models_loaded": dict(sorted(together.items())),
        "max_model_len": {card["id"]: card["max_model_len"] for card in cards},
        "peak_rss_mib": memory_of(pid, "VmHWM") // MIB,
        "rss_mib_with_none_loaded": memory_of(pid, "VmRSS") // MIB,
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--memory", default="1190MiB")
    parser.add_argument("--max-model-len", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument(
        "--most-wait", type=float, default=120, help="seconds, beyond which a request starved"
    )
    parser.add_argument("--idle-seconds", type=float, default=10)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--seed", type=int, default=0)


def main(options: argparse.Namespace) -> int:
    flags = ["--memory", options.memory, "--max-model-len", options.max_model_len, "--device", "cpu"]
    flags += [
        "--idle-seconds",
        options.idle_seconds,
        *(["--threads", options.threads] * bool(options.threads)),
    ]
    command = [sys.executable, "-m", "fleetwing", "serve", *options.models, *flags]
    with servers.process_and_port(command) as (process, port):
        at_start = memory_of(process.pid, "VmRSS") // MIB
        report = soak(process.pid, port, options)
    budget = (parse_size(options.memory) or 0) // MIB
    faults = ("failures", "failed_health_checks", "requests_whose_answer_changed")
    passed = (
        not any(report[key] for key in faults)
        and report["longest_wait_seconds"] <= options.most_wait
        and report["peak_rss_mib"] <= budget
    )
    print(
        json.dumps(report | {"rss_mib_at_start": at_start, "budget_mib": budget, "passed": passed}, indent=2)
    )
    return 0 if passed else 1
