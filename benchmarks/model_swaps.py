"""A soak over four models in one `fleetwing serve`, with a budget that holds at most two. Linux only.

Clients send a seeded mix of embeddings, rerankings and chats in all four protocols, and some leave early. It
passes if models were swapped, no request fails or waits longer than --most-wait, a repeated request gets the
same answer, nothing is left held, and the server's peak resident memory stays within --memory.
"""

import argparse
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median
from typing import NamedTuple

from benchmarks.shared import options, report, servers, soaking
from benchmarks.shared.protocols import RESPONSES, WAYS, Json, Protocol, Question
from benchmarks.shared.soaking import MIB, Check, total, words
from fleetwing.checks import parse_size

MODELS = [
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "HuggingFaceTB/SmolLM2-360M-Instruct",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
VARIANTS = 6  # different requests for each model, so that each comes again after a swap


class Outcome(NamedTuple):
    """What became of one request."""

    request: tuple[str, int]  # its model and variant
    wait: float  # seconds until its response began
    answer: str | None = None  # None if the client left
    failure: str | None = None


def request_for(card: Json, variant: int, protocol: Protocol, stream: bool) -> tuple[str, Json]:
    rng = random.Random(variant)
    texts = [words(rng, 120, 30) for _ in range(8)]
    if "rerank" in card["tasks"]:
        return "/v1/rerank", {"query": words(rng, 8, 2), "documents": texts}
    if "embed" in card["tasks"]:
        return "/v1/embeddings", {"input": texts, "truncate": True}
    extra = {"regex": "[a-z ]+"} if variant == 1 else {}
    question = Question(words(rng, 200, 50), words(rng, 12, 3), 12, variant, extra=extra)
    return protocol.path, protocol.body(question, stream=stream)


def one_request(port: int, card: Json, rng: random.Random) -> Outcome:
    key, (protocol, stream) = (card["id"], rng.randrange(VARIANTS)), rng.choice(WAYS)
    (path, body), leaves = request_for(card, key[1], protocol, stream), rng.random() < 0.05
    body["model"] = rng.choice([card["id"], *card["aliases"]])
    if leaves and path == RESPONSES.path:  # No one would delete it.
        body["store"] = False
    began = time.monotonic()
    try:
        with closing(servers.connect(port)) as connection:
            servers.post(connection, path, body)
            if leaves:
                time.sleep(rng.random() * 0.2)
                return Outcome(key, 0)
            response = connection.getresponse()
            wait = time.monotonic() - began
            if response.status != 200:
                return Outcome(key, wait, failure=f"status {response.status}: {response.read()[:200]!r}")
            if path == protocol.path:
                return Outcome(key, wait, protocol.read(port, response, stream=stream))
            return Outcome(key, wait, json.dumps(json.load(response)["data"]))
    except soaking.FAILURES as error:
        return Outcome(key, time.monotonic() - began, failure=repr(error))


def cards_of(port: int) -> list[Json]:
    return json.loads(servers.get(port, "/v1/models")[1])["data"]


def show_models(port: int, outcomes: list[Outcome]) -> Check:
    """Prints what each model did. Some model must have been unloaded and loaded again."""
    table = report.Table("Model", "Context:", "Requests:", "Loads:", "Median wait:", "Longest wait:")
    samples, cards = servers.metrics(port), cards_of(port)
    loads = {each.labels["model"]: int(each.value) for each in samples if each.name.endswith("_loads_total")}
    for card in cards:
        waits = [each.wait for each in outcomes if each.request[0] == card["id"]]
        seconds = (f"{summary(waits or [0]):.2f} s" for summary in (median, max))
        table.add(card["id"], card["max_model_len"], len(waits), loads[card["id"]], *seconds)
    return Check(
        int(total(samples, "model_loads_total")), min(loads.values()) > 0 and max(loads.values()) > 1
    )


def soak(pid: int, port: int, arguments: argparse.Namespace) -> dict[str, Check]:
    before, cards, deadline = servers.metrics(port), cards_of(port), time.monotonic() + arguments.seconds

    def client(number: int) -> list[Outcome]:
        rng, outcomes = random.Random(arguments.seed * 1000 + number), []
        while time.monotonic() < deadline:
            card = rng.choice(cards)
            outcomes += (one_request(port, card, rng) for _ in range(rng.randint(1, 3)))
        return outcomes

    together, unhealthy = Counter[int](), 0
    with ThreadPoolExecutor(arguments.clients) as pool:
        running = [pool.submit(client, number) for number in range(arguments.clients)]
        while not all(each.done() for each in running):
            time.sleep(0.25)
            together[sum(card["loaded"] for card in cards_of(port))] += 1
            unhealthy += not servers.is_healthy(port)
    outcomes = [outcome for each in running for outcome in each.result()]
    report.measured["polls_by_models_loaded"] = dict(sorted(together.items()))
    waits = [each.wait for each in outcomes]
    checks = {
        "Loads": show_models(port, outcomes),
        "Requests that failed": soaking.no_failures(each.failure for each in outcomes),
        "Requests whose answer changed": soaking.same_answers((o.request, o.answer) for o in outcomes),
        "Median and longest wait": Check(
            f"{median(waits):.2f} s, {max(waits):.2f} s", max(waits) <= arguments.most_wait
        ),
        "Health checks that failed": soaking.none_of(unhealthy),
        **soaking.left_clean(port, before),
    }
    return checks | memory_once_idle(pid, port, arguments)


def memory_once_idle(pid: int, port: int, arguments: argparse.Namespace) -> dict[str, Check]:
    deadline = time.monotonic() + arguments.idle_seconds + 30
    while (is_loaded := any(card["loaded"] for card in cards_of(port))) and time.monotonic() < deadline:
        time.sleep(0.25)
    time.sleep(1)  # A model is listed as unloaded from when its unloading begins.
    peak, budget = servers.memory_of(pid), parse_size(arguments.memory) or 0
    return {
        "Peak memory": Check(f"{peak // MIB:,} of {budget // MIB:,} MiB", peak <= budget),
        "Memory once all are unloaded": Check(f"{servers.memory_of(pid, 'VmRSS') // MIB} MiB", not is_loaded),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--memory", default="1190MiB")
    options.add_count(parser, "--max-model-len", 1024, "for each model")
    options.add_count(parser, "--seconds", 60, "for which clients send")
    options.add_count(parser, "--clients", 8, "that send")
    options.add_count(parser, "--most-wait", 120, "seconds, beyond which a request starved")
    options.add_count(parser, "--idle-seconds", 10, "after which the server unloads a model")
    parser.add_argument("--seed", type=int, default=0)


def main(arguments: argparse.Namespace) -> int:
    first, *others = arguments.models
    flags = [word for model in others for word in ("--model", model)]
    flags += ["--memory", arguments.memory, "--max-model-len", arguments.max_model_len, "--device", "cpu"]
    flags += ["--idle-seconds", arguments.idle_seconds, "--threads", arguments.threads]
    with servers.process_and_port(servers.fleetwing_command(first, *flags)) as (process, port):
        return soaking.verdict(soak(process.pid, port, arguments))
