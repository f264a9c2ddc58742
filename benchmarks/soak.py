"""Sound requests, bad ones and disconnects in all four protocols, and what they leave in the server.

Each request goes out eight times, among the others: through chat completions, Responses, Messages and
Ollama's API, whole and streamed. It passes if each got the status it should and the same text every way,
nothing is left held or stored, and memory stayed flat over the second half. Linux only.
"""

import argparse
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from prometheus_client.samples import Sample

from benchmarks.shared import options, report, servers, soaking
from benchmarks.shared.protocols import CHAT, PROTOCOLS, RESPONSES, WAYS, Json, Protocol, Question
from benchmarks.shared.soaking import MIB, Check, total, words

MAX_MODEL_LEN = 512
SOUND = {"plain": 9, "schema": 1, "choices": 1, "scores": 1}
DEPARTURES = {"leaves at once": 1, "leaves mid-reply": 2, "leaves mid-body": 1}
KINDS = list(Counter(SOUND | {"bad": 3} | DEPARTURES).elements())  # dealt in turn, so a short run has each
SPOILED = (
    b'{"messages": [',
    b"\xff\xfe",
    b"[" * 5000,
    {"temprature": 1},
    {"top_p": -1},
    {"n": 10**6},
    {"model": "another"},
    {"regex": "("},
    {"stop_token_ids": [10**9]},
    "too long",
)


class Sending(NamedTuple):
    """One of the ways in which one request is sent."""

    number: int  # of the request, and its seed
    protocol: Protocol
    stream: bool

    @property
    def kind(self) -> str:
        return KINDS[self.number % len(KINDS)]


class Outcome(NamedTuple):
    """What became of a sending."""

    sending: Sending
    text: str | None = None
    failure: str | None = None


def question_of(number: int) -> Question:
    rng = random.Random(number)
    system = words(random.Random(rng.randrange(8)), 60)  # a few prefixes, so that blocks are shared
    return Question(system, words(rng, 12), rng.randint(1, 16), number, rng.choice([0, 0.8]))


def body_of(sending: Sending) -> Json | bytes:
    number, protocol, stream = sending
    question, extra = question_of(number), {}
    match sending.kind:
        case "schema":
            question = replace(question, schema={"type": "integer", "minimum": 0, "maximum": number})
        case "choices" if protocol is CHAT:
            extra = {"n": 3}
        case "scores" if protocol is CHAT:
            extra = {"logprobs": True, "prompt_logprobs": 1}
        case "bad":
            spoiled = random.Random(f"{number} {protocol.name} {stream}").choice(SPOILED)
            if isinstance(spoiled, bytes):
                return spoiled
            if isinstance(spoiled, dict):
                extra = spoiled
            else:
                question = replace(question, user="river " * MAX_MODEL_LEN)
        case kind if kind in DEPARTURES:
            question = replace(question, max_tokens=200)
            # The reply may end before its client has gone, and no one would then delete it.
            extra = {"ignore_eos": True} | ({"store": False} if protocol is RESPONSES else {})
    return protocol.body(replace(question, extra=extra), stream=stream)


def text_of(port: int, sending: Sending) -> str | None:
    """None if no text is due. Raises if anything is amiss."""
    (number, protocol, stream), kind = sending, sending.kind
    rng = random.Random(number)
    with closing(servers.connect(port)) as connection:
        if kind == "leaves mid-body":
            connection.request("POST", protocol.path, b'{"messages"', {"Content-Length": "500"})
            return None
        servers.post(connection, protocol.path, body_of(sending))
        if kind == "leaves at once" or (kind == "leaves mid-reply" and not stream):
            time.sleep(rng.random() * (0.02 if kind == "leaves at once" else 0.5))
            return None
        with connection.getresponse() as response:
            if kind in SOUND:
                return protocol.read(port, response, stream=stream)
            if response.status not in ((400, 404) if kind == "bad" else (200,)):
                raise RuntimeError(f"status {response.status}: {response.read()[:200]!r}")
            if kind != "bad":
                list(islice(protocol.events(response), rng.randint(1, 6)))
            elif b'"error"' not in (said := response.read()):
                raise RuntimeError(f"A refusal has no error: {said[:200]!r}")
    return None


def send(port: int, sending: Sending) -> Outcome:
    try:
        return Outcome(sending, text_of(port, sending))
    except soaking.FAILURES as error:
        return Outcome(sending, failure=f"{sending.protocol.name}, {sending.kind}: {error!r}")


def show_protocols(outcomes: list[Outcome], samples: list[Sample]) -> Check:
    """Prints what each protocol answered. Refusals and departures are as the server counted them."""
    table = report.Table("Protocol", "Whole replies:", "Streams:", "Refused:", "Clients that left:")
    answered = Counter(each.sending[1:] for each in outcomes if each.text is not None)
    complete = 0
    for protocol in PROTOCOLS:
        counted = partial(total, samples, "http_requests_total", route=protocol.path)
        counts = [answered[protocol, False], answered[protocol, True]]
        counts += [int(counted(status="40")), int(counted(status="499"))]
        table.add(protocol.name, *counts)
        complete += all(counts)
    return Check(f"{complete} of {len(PROTOCOLS)}", complete == len(PROTOCOLS))


def soak(pid: int, port: int, arguments: argparse.Namespace) -> dict[str, Check]:
    before, numbers = servers.metrics(port), range(-(-arguments.requests // len(WAYS)))
    outcomes, memory = [], []
    with ThreadPoolExecutor(arguments.clients) as pool:
        for quarter in range(4):
            sendings = [Sending(number, *way) for number in numbers[quarter::4] for way in WAYS]
            random.Random(quarter).shuffle(sendings)
            outcomes += pool.map(partial(send, port), sendings)
            samples = soaking.idle_metrics(port)
            memory.append(servers.memory_of(pid, "VmRSS") / MIB)
    cancelled = int(total(samples, "outputs_total", finish_reason="cancelled"))
    report.measured |= {"requests": Counter(each.sending.kind for each in outcomes), "memory_mib": memory}
    report.measured["preemptions"] = total(samples, "preemptions_total")
    return {
        "Protocols with all of those": show_protocols(outcomes, samples),
        "Requests that failed": soaking.no_failures(each.failure for each in outcomes),
        "Requests whose text differed": soaking.same_answers((o.sending.number, o.text) for o in outcomes),
        "Outputs that were cancelled": Check(cancelled, cancelled > 0),
        **soaking.left_clean(port, before),
        "MiB after each quarter": Check(
            ", ".join(f"{mib:.0f}" for mib in memory), memory[3] - memory[1] <= arguments.most_growth_mib
        ),
    }


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser, model="135M")
    options.add_count(parser, "--requests", 2000, f"in all; {len(KINDS) * len(WAYS)} have every kind")
    options.add_count(parser, "--clients", 64, "that send them")
    parser.add_argument("--most-growth-mib", type=float, default=8, help="over the second half (8)")


def main(arguments: argparse.Namespace) -> int:
    # A cache this small is soon full, so it evicts and preempts, and its pages do not pass for a leak.
    flags = ("--kv-cache-tokens", 2048, "--max-model-len", MAX_MODEL_LEN, "--threads", arguments.threads)
    with servers.process_and_port(servers.fleetwing_command(arguments.model, *flags)) as (process, port):
        return soaking.verdict(soak(process.pid, port, arguments))
