"""The edge/cloud split beside one engine, at two round trips. It makes network namespaces, so it needs root.

python -m benchmarks edge-cloud

The sides are two Ray nodes on this machine, joined by a virtual cable, with `--threads` each. The delay is
`tc netem` on that cable if the kernel has it, and otherwise a wait before each message leaves the edge.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from time import perf_counter, sleep

from support.namespaces import TwoNodes

from benchmarks.shared.editing_prompts import EDITING_PROMPTS
from fleetwing import LLM, SamplingParams
from fleetwing.sources import open_source

OPEN_PROMPTS = [
    f"Write a few paragraphs about {topic}."
    for topic in ("rivers", "bread", "chess", "winter", "bridges", "bees", "maps", "glass")
]


class DelayedTransport:
    """Holds each message back for a round trip. Like a cable, it can hold several at once."""

    def __init__(self, transport, seconds: float) -> None:
        self._transport, self._seconds, self._sender = transport, seconds, ThreadPoolExecutor(1)
        self.is_up, self.restart, self.close = transport.is_up, transport.restart, transport.close

    def send(self, message: bytes):
        return self._sender.submit(self._send_at, perf_counter() + self._seconds, message)

    def receive(self, pending, timeout):
        return self._transport.receive(pending.result(), timeout)

    def _send_at(self, due: float, message: bytes):
        sleep(max(due - perf_counter(), 0))
        return self._transport.send(message)


def cable_bytes() -> int:
    """Both ways, with all that Ray and TCP add."""
    [line] = [line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wire:" in line]
    counts = line.partition(":")[2].split()
    return int(counts[0]) + int(counts[8])


def measure(settings: dict, options: dict, held_back: float) -> dict[str, list[float]]:
    """By workload: tokens a second, tokens a step, and bytes a token in messages and on the cable."""
    tokens, streams = settings["tokens"], settings["streams"]
    answer = SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True)
    with LLM(settings["model"], threads=settings["threads"], device="cpu", **options) as llm:
        cloud = getattr(llm._runtime.engine.runner, "cloud", None)
        if cloud and held_back:
            cloud._transport = DelayedTransport(cloud._transport, held_back)

        def traffic() -> tuple[int, int]:
            return (cloud.bytes_sent + cloud.bytes_received, cable_bytes()) if cloud else (0, 0)

        def timed(count: int, call) -> list[float]:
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
            chats = [[{"role": "user", "content": prompts[(first + n) % len(prompts)]}] for n in range(count)]
            llm.chat(chats, SamplingParams(max_tokens=1))  # so that the prompts are cached
            return timed(count * tokens, lambda: llm.chat(chats, answer))

        def prefill(round: int) -> list[float]:
            prompt = [1000 + round, *range(2000, 2000 + settings["prompt_tokens"] - 1)]
            return timed(len(prompt), lambda: llm.generate([prompt], SamplingParams(max_tokens=1)))

        workloads = {
            "1 stream, open": lambda round: decode(OPEN_PROMPTS, round, 1),
            "1 stream, editing": lambda round: decode(EDITING_PROMPTS, round, 1),
            f"{streams} streams, open": lambda round: decode(OPEN_PROMPTS, round, streams),
            f"{streams} streams, editing": lambda round: decode(EDITING_PROMPTS, round, streams),
        }
        if options["speculation"] == "off":
            workloads["prefill"] = prefill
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
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    for flag, default in {
        "threads": 1,
        "streams": 8,
        "tokens": 64,
        "prompt-tokens": 1024,
        "rounds": 3,
    }.items():
        parser.add_argument(f"--{flag}", type=int, default=default)


def main(arguments: argparse.Namespace) -> None:
    settings = vars(arguments)
    settings["model"] = open_source(settings["model"]).path

    with TwoNodes(lifetime=3600) as nodes:
        split = {"edge_first_layers": 1, "cloud_threads": settings["threads"], "ray_address": nodes.address}
        print("| Where | Speculation | Workload | Tokens/s | Tokens a step | Bytes a token | On the cable |")
        print("|---|---|---|---|---|---|---|")
        for milliseconds in (None, 0, 20):
            where, held_back = "One engine" if milliseconds is None else f"Split, {milliseconds} ms", 0.0
            if milliseconds and delay_cable(nodes, milliseconds):
                where += " (netem)"
            elif milliseconds:
                where, held_back = f"{where} (held back)", milliseconds / 1000
            for speculation in ("off", "auto"):
                options = {"speculation": speculation} | ({} if milliseconds is None else split)
                found = nodes.head.call(measure, settings, options, held_back, timeout=1200)
                for name, (rate, per_step, sent, carried) in found.items():
                    figures = f"{rate:.1f} | {per_step:.2f} | {sent:,.0f} | {carried:,.0f}"
                    print(f"| {where} | {speculation} | {name} | {figures} |", flush=True)
