"""Mixes sound requests, bad ones and disconnects against a server of its own, and checks what is left.

It passes if every request got the status it should, every block is free, and memory stayed flat over the
second half (on Linux, where the server reports it). The exit code says whether it did.

With --heavy it instead sends the heaviest requests that a server takes, each to a new server, on Linux. Each
passes if another client's short requests get their first token within five times their time alone or two
seconds, /health answers within a second, and peak resident memory stays within --memory.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from benchmarks import heavy_requests
from benchmarks.shared import servers

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
MAX_MODEL_LEN = 512
WORDS = ("river", "stone", "lamp", "orbit", "maple", "quiet", "seven", "copper", "wind", "señal", "河")
KINDS = {"plain": 4, "stream": 6, "choices": 1, "schema": 1, "scores": 1, "bad": 3}
DEPARTURES = {"leaves at once": 1, "leaves mid-stream": 2, "leaves mid-body": 1}


def words(rng: random.Random, most: int) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


def chat_body(rng: random.Random, **fields: Any) -> dict[str, Any]:
    system = words(random.Random(rng.randrange(8)), 60)  # a few prefixes, so that blocks are shared
    messages = [{"role": "system", "content": system}, {"role": "user", "content": words(rng, 12)}]
    return {"messages": messages, "max_tokens": rng.randint(1, 16), "seed": rng.randrange(1 << 32)} | fields


def bad_request(rng: random.Random) -> tuple[str, Any]:
    return rng.choice(
        [
            (CHAT, b'{"messages": ['),
            (CHAT, b"\xff\xfe"),
            (CHAT, b"[" * 5000),
            (CHAT, chat_body(rng, temperature=-1)),
            (CHAT, chat_body(rng, max_token=3)),
            (CHAT, chat_body(rng, n=10**6)),
            (CHAT, chat_body(rng, model="another")),
            (CHAT, chat_body(rng, regex="(")),
            (TEXT, {"prompt": [10**9]}),
            (TEXT, {"prompt": [1] * MAX_MODEL_LEN, "stream": True}),
        ]
    )


def sound_request(rng: random.Random, kind: str) -> tuple[str, dict[str, Any]]:
    if kind == "scores":
        return TEXT, {"prompt": [words(rng, 9), words(rng, 9)], "echo": True, "logprobs": 1, "max_tokens": 0}
    fields = {
        "stream": {"stream": True, "logprobs": True},
        "choices": {"n": 3, "stream": rng.random() < 0.5},
        "schema": {"json_schema": {"type": "integer", "minimum": 0, "maximum": rng.randrange(1000)}},
    }
    return CHAT, chat_body(rng, **fields.get(kind, {}))


def one_request(port: int, seed: int) -> str:
    """Gives the kind of request that the seed drew, or what went wrong with it."""
    rng = random.Random(seed)
    weights = KINDS | DEPARTURES
    [kind] = rng.choices(list(weights), list(weights.values()))
    try:
        with closing(servers.connect(port)) as connection:
            if kind == "leaves mid-body":
                connection.request("POST", CHAT, b'{"messages"', {"Content-Length": "500"})
            elif kind == "leaves at once":
                servers.post(connection, CHAT, chat_body(rng, max_tokens=200, ignore_eos=True))
                time.sleep(rng.random() * 0.05)
            elif kind == "leaves mid-stream":
                servers.post(connection, CHAT, chat_body(rng, max_tokens=200, ignore_eos=True, stream=True))
                with connection.getresponse() as response:
                    list(islice(servers.chunks(response), rng.randint(1, 4)))
            else:
                path, body = bad_request(rng) if kind == "bad" else sound_request(rng, kind)
                servers.post(connection, path, body)
                response = connection.getresponse()
                if response.status not in ((400, 404) if kind == "bad" else (200,)):
                    return f"failed: {kind}: status {response.status}: {response.read()[:200]!r}"
                is_stream = kind != "bad" and body.get("stream")
                list(servers.chunks(response)) if is_stream else json.load(response)
    except (OSError, RuntimeError, ValueError) as error:
        return f"failed: {kind}: {error!r}"
    return kind


def idle_samples(port: int) -> list[Any]:
    """The metrics once departed clients' work has stopped, or after ten seconds if it does not."""
    for _ in range(100):
        time.sleep(0.1)
        families = text_string_to_metric_families(servers.get(port, "/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        if not total(samples, "fleetwing_requests_running") + total(samples, "fleetwing_requests_waiting"):
            break
    return samples


def total(samples: list[Any], name: str, **label_prefixes: str) -> float:
    return sum(
        sample.value
        for sample in samples
        if sample.name == name
        and all(sample.labels[key].startswith(start) for key, start in label_prefixes.items())
    )


def soak(port: int, requests: int, clients: int) -> dict[str, Any]:
    outcomes: Counter[str] = Counter()
    memory_mib = []
    # /health answers 503 until the model has loaded, which is before the soak begins.
    at_start = total(idle_samples(port), "fleetwing_http_requests_total", status="503", route="/health")
    with ThreadPoolExecutor(clients) as pool:
        for quarter in range(4):
            outcomes.update(pool.map(lambda seed: one_request(port, seed), range(quarter, requests, 4)))
            samples = idle_samples(port)
            assert total(samples, "fleetwing_cache_blocks"), "the server reports no blocks"
            assert total(samples, "process_resident_memory_bytes") or sys.platform != "linux"
            memory_mib.append(round(total(samples, "process_resident_memory_bytes") / 2**20, 1))
    return {
        "outcomes": dict(outcomes),
        "server_errors": total(samples, "fleetwing_http_requests_total", status="5") - at_start,
        "cancelled_outputs": total(samples, "fleetwing_outputs_total", finish_reason="cancelled"),
        "preemptions": total(samples, "fleetwing_preemptions_total"),
        "held_blocks": total(samples, "fleetwing_cache_blocks", state="held"),
        "memory_mib_by_quarter": memory_mib,
        "healthy": servers.is_healthy(port),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=64)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--most-growth-mib", type=float, default=8, help="over the second half")
    heavy = parser.add_argument_group("heavy requests")
    names = list(heavy_requests.CASES)
    heavy.add_argument("--heavy", nargs="*", choices=names, metavar="CASE", help=f"all, or some of {names}")
    heavy.add_argument("--memory-mib", type=int, default=768)
    heavy.add_argument("--vision-model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    heavy.add_argument("--vision-memory-mib", type=int, default=1536)
    heavy.add_argument("--stretch", type=float, default=1, help="lets each run so many times as long")


def main(args: argparse.Namespace) -> int:
    if args.heavy is not None:
        text, vision = (
            (servers.fleetwing_command(model, "--threads", args.threads), mib << 20)
            for model, mib in ((args.model, args.memory_mib), (args.vision_model, args.vision_memory_mib))
        )
        return 0 if heavy_requests.run(args.heavy or heavy_requests.CASES, text, vision, args.stretch) else 1

    # A cache this small is soon full, so it evicts and preempts, and its pages do not pass for a leak.
    flags = ("--kv-cache-tokens", 2048, "--max-model-len", MAX_MODEL_LEN, "--threads", args.threads)
    with servers.running(servers.fleetwing_command(args.model, *flags)) as port:
        report = soak(port, args.requests, args.clients)
    memory = report["memory_mib_by_quarter"]
    report["passed"] = (
        report["healthy"]
        and not report["server_errors"]
        and not report["held_blocks"]
        and not any(outcome.startswith("failed") for outcome in report["outcomes"])
        and memory[3] - memory[1] <= args.most_growth_mib
    )
    print(json.dumps(report, indent=2))
    return 0 if report["passed"] else 1
