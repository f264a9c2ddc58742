"""The edge/cloud split beside one engine, with and without 20 ms of round trip. Needs root.

The sides are two Ray nodes on this machine, joined by a virtual cable, with `--threads` each. The delay is
`tc netem` on that cable if the kernel has it, and otherwise a wait before each message leaves the edge.
"""

import argparse
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

from support.namespaces import TwoNodes

from benchmarks.shared.editing_prompts import EDITING_PROMPTS
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.prompts import as_chat
from benchmarks.shared.report import Table, note
from fleetwing import LLM, Result, SamplingParams
from fleetwing.sources import open_source

OPEN_PROMPTS = [
    f"Write a few paragraphs about {topic}."
    for topic in ("rivers", "bread", "chess", "winter", "bridges", "bees", "maps", "glass")
]


class DelayedTransport:
    """Holds each message back for a round trip. Like a cable, it can hold several at once."""

    def __init__(self, transport: Any, seconds: float) -> None:
        self._transport, self._seconds, self._sender = transport, seconds, ThreadPoolExecutor(1)
        self.is_up, self.restart, self.close = transport.is_up, transport.restart, transport.close

    def send(self, message: bytes) -> Future[Any]:
        return self._sender.submit(self._send_at, perf_counter() + self._seconds, message)

    def receive(self, pending: Future[Any], timeout: float) -> Any:
        return self._transport.receive(pending.result(), timeout)

    def _send_at(self, due: float, message: bytes) -> Any:
        sleep(max(due - perf_counter(), 0))
        return self._transport.send(message)


def cable_bytes() -> int:
    """Both ways, with all that Ray and TCP add."""
    [line] = [line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wire:" in line]
    counts = line.partition(":")[2].split()
    return int(counts[0]) + int(counts[8])


def measure(settings: dict[str, Any], options: dict[str, Any], held_back: float) -> dict[str, list[float]]:
    """By workload: tokens a second, tokens a step, and bytes a token in messages and on the cable."""
    tokens, streams = settings["tokens"], settings["streams"]
    answer = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    with LLM(settings["model"], threads=settings["threads"], device="cpu", **options) as llm:
        cloud = getattr(llm._runtime.engine.runner, "cloud", None)
        if cloud and held_back:
            cloud._transport = DelayedTransport(cloud._transport, held_back)

        def traffic() -> tuple[int, int]:
            return (cloud.bytes_sent + cloud.bytes_received, cable_bytes()) if cloud else (0, 0)

        def timed(count: int, call: Callable[[], list[Result]]) -> list[float]:
            before, start = traffic(), perf_counter()
            results = call()
            seconds, after = perf_counter() - start, traffic()
            assert not any(result.error for result in results)
            per_step = median(result.metrics.tokens_per_step for result in results)
            return [
                count / seconds,
                per_step,
                *((new - old) / count for new, old in zip(after, before, strict=True)),
            ]

        def decode(prompts: list[str], first: int, count: int) -> list[float]:
            chats = [as_chat(prompts[(first + n) % len(prompts)]) for n in range(count)]
            llm.chat(chats, SamplingParams(max_tokens=1))  # so that the prompts are cached
            return timed(count * tokens, lambda: llm.chat(chats, answer))

        def prefill(round: int) -> list[float]:
            prompt = [1000 + round, *range(2000, 2000 + settings["prompt_tokens"] - 1)]
            return timed(len(prompt), lambda: llm.generate([prompt], SamplingParams(max_tokens=1)))

        workloads = {
            "One stream": lambda round: decode(OPEN_PROMPTS, round, 1),
            "One stream that edits its prompt": lambda round: decode(EDITING_PROMPTS, round, 1),
            f"{streams} streams": lambda round: decode(OPEN_PROMPTS, round, streams),
            f"{streams} streams that edit their prompts": lambda round: decode(
                EDITING_PROMPTS, round, streams
            ),
        }
        if options["speculation"] == "off":
            workloads[f"Prefill, {settings['prompt_tokens']:,} tokens"] = prefill
        llm.generate("Once upon a time", answer)  # warms up, and teaches speculation what a step costs
        return {
            name: [median(column) for column in zip(*map(run, range(settings["rounds"])), strict=True)]
            for name, run in workloads.items()
        }


def delay_cable(nodes: TwoNodes, milliseconds: float) -> bool:
    """False if this kernel cannot."""
    netem = ["tc", "qdisc", "replace", "dev", "wire", "root", "netem", "delay", f"{milliseconds / 2}ms"]
    return not any(
        side.run([*netem, "limit", 100000], check=False).returncode for side in (nodes.head, nodes.worker)
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=3, threads=1)
    add_count(parser, "--streams", 8, "in a batch")
    add_count(parser, "--tokens", 64, "in each reply")
    add_count(parser, "--prompt-tokens", 1024, "of the prefill")


def main(arguments: argparse.Namespace) -> None:
    settings = vars(arguments) | {"model": open_source(arguments.model).path}
    rows: dict[tuple[str, str], list[list[float]]] = {}
    with TwoNodes(lifetime=3600) as nodes:
        split = {"edge_first_layers": 1, "cloud_threads": arguments.threads, "ray_address": nodes.address}
        for where, milliseconds in ({}, 0), (split, 0), (split, 20):
            held_back = milliseconds / 1000 if milliseconds and not delay_cable(nodes, milliseconds) else 0
            for speculation in ("off", "auto"):
                options = where | {"speculation": speculation}
                for name, own in nodes.head.call(measure, settings, options, held_back, timeout=1200).items():
                    rows.setdefault((name, speculation), []).append(own)
    note("The 20 ms were a wait before each message" if held_back else "The 20 ms were netem's")
    places = "One engine:", "Split:", "Split, 20 ms more:"
    table = Table(
        "Workload", "Speculation", *places, "Tokens a step at 20 ms:", "Bytes a token:", "On the cable:"
    )
    for key, own in sorted(rows.items(), key=lambda row: row[0][0]):
        _, per_step, sent, carried = own[-1]
        table.add(
            *key, *(f"{each[0]:.0f}" for each in own), f"{per_step:.1f}", f"{sent:,.0f}", f"{carried:,.0f}"
        )
