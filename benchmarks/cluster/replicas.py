"""A server with two replicas against two independent engines. Needs root.

Each engine has one thread. The server stands idle while the independent engines take their turn.
"""

import argparse
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from multiprocessing.queues import Queue
from pathlib import Path
from statistics import median
from time import perf_counter

from support.namespaces import Namespace
from support.servers import ServerProcess

from benchmarks.cluster import PLAIN, completion, random_prompt
from benchmarks.shared import servers
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.report import Table, figure, spread
from benchmarks.shared.turns import ratios, take_turns
from fleetwing import LLM, SamplingParams
from fleetwing.sources import open_source


def independent_engine(arguments: argparse.Namespace, half: int, rounds: Queue, rates: Queue) -> None:
    params = SamplingParams(max_tokens=arguments.tokens, temperature=0, ignore_eos=True)
    with LLM(arguments.model, threads=1, speculation="off") as llm:
        for round in iter(rounds.get, None):
            seeds = [(round, index) for index in range(half, arguments.streams, 2)]
            prompts = [random_prompt(seed, arguments.tokens) for seed in seeds]
            start = perf_counter()
            llm.generate(prompts, params)
            rates.put(len(prompts) * arguments.tokens / (perf_counter() - start))


@contextmanager
def independent_engines(arguments: argparse.Namespace) -> Iterator[Callable[[object], float]]:
    """Gives a function that runs one round on both, and adds their rates."""
    inboxes, rates = [multiprocessing.Queue() for _ in range(2)], multiprocessing.Queue()
    for half, inbox in enumerate(inboxes):
        multiprocessing.Process(target=independent_engine, args=(arguments, half, inbox, rates)).start()

    def rate(round: object) -> float:
        for inbox in inboxes:
            inbox.put(round)
        return sum(rates.get(timeout=900) for _ in inboxes)

    try:
        yield rate
    finally:
        for inbox in inboxes:
            inbox.put(None)


def processor_seconds(namespace: Namespace) -> dict[int, float]:
    """By thread id."""
    seconds = {}
    for pid in namespace.processes():
        for task in Path(f"/proc/{pid}/task").iterdir():
            fields = (task / "stat").read_text().rpartition(")")[2].split()
            seconds[int(task.name)] = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
    return seconds


def served_rate(server: ServerProcess, arguments: argparse.Namespace, round: object, stream: bool) -> float:
    def ask(index: int) -> None:
        body = completion(random_prompt((round, index), arguments.tokens), arguments.tokens)
        with closing(server.send("POST", servers.TEXT, body | {"stream": stream})) as connection:
            assert b'"length"' in connection.getresponse().read()

    start = perf_counter()
    with ThreadPoolExecutor(arguments.streams) as pool:
        list(pool.map(ask, range(arguments.streams)))
    return arguments.streams * arguments.tokens / (perf_counter() - start)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=3, threads=None)
    add_count(parser, "--streams", 16, "requests at once")
    add_count(parser, "--tokens", 128, "in each prompt and each reply")


def main(arguments: argparse.Namespace) -> None:
    seeds = itertools.count()
    with (
        independent_engines(arguments) as independent_rate,
        Namespace() as namespace,
        ServerProcess(namespace, open_source(arguments.model).path, "--replicas", 2, *PLAIN) as server,
    ):

        def served(stream: bool) -> tuple[float, float]:
            """With the share of processor time that went to all but the engines, the two busiest threads."""
            before = processor_seconds(namespace)
            rate = served_rate(server, arguments, next(seeds), stream)
            spent = sorted(now - before.get(id, 0) for id, now in processor_seconds(namespace).items())
            return rate, sum(spent[:-2]) / sum(spent)

        runs = {
            "Whole": partial(served, False),
            "independent": lambda: independent_rate(next(seeds)),
            "Streamed": partial(served, True),
        }
        independent_rate("warm")
        served(False)
        found = take_turns("tokens a second", runs, arguments.rounds)
    alone = found.pop("independent")
    table = Table(
        "Replies", "Two engines:", "Two replicas:", "Ratio", "Processor time of the driver and Ray:"
    )
    for name, rounds in found.items():
        rates, overheads = zip(*rounds, strict=True)
        speeds = figure(median(alone)), figure(median(rates))
        table.add(name, *speeds, spread(ratios(rates, alone), ".0%"), f"{median(overheads):.0%}")
