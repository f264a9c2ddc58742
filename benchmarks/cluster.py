"""What serving on replicas costs and saves. Each run makes its own network namespace, so it needs root.

python -m benchmarks cluster replicas    # two one-thread replicas against two independent engines
python -m benchmarks cluster router      # tokens reused in chats: by prefix against round-robin
python -m benchmarks cluster hand-off    # moving a prompt's blocks against computing them
"""

import argparse
import json
import multiprocessing
import os
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

from support.namespaces import Namespace, TwoNodes
from support.servers import ServerProcess

from fleetwing import LLM, SamplingParams
from fleetwing.sources import open_source

COMPLETIONS = "/v1/completions"
# Guesses would make the work depend on the text, and so differ between the sides.
PLAIN = ("--threads", 1, "--speculation", "off")
WORDS = ["river", "stone", "lamp", "winter", "garden", "letter", "market", "window", "forest", "paper"]


def random_prompt(seed: object, tokens: int) -> list[int]:
    return random.Random(str(seed)).choices(range(100, 30000), k=tokens)


def completion(prompt: list[int], tokens: int) -> dict:
    return {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}


def independent_engine(arguments: argparse.Namespace, half: int, rounds, rates) -> None:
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
        with closing(server.send("POST", COMPLETIONS, body | {"stream": stream})) as connection:
            assert b'"length"' in connection.getresponse().read()

    start = perf_counter()
    with ThreadPoolExecutor(arguments.streams) as pool:
        list(pool.map(ask, range(arguments.streams)))
    return arguments.streams * arguments.tokens / (perf_counter() - start)


def replicas(arguments: argparse.Namespace) -> None:
    """The sides take turns, so the server stands idle while the independent engines run."""
    shares, overheads = defaultdict(list), defaultdict(list)
    with (
        independent_engines(arguments) as independent_rate,
        Namespace() as namespace,
        ServerProcess(namespace, arguments.model, "--replicas", 2, *PLAIN) as server,
    ):
        independent_rate("warm")
        served_rate(server, arguments, "warm", False)
        for round in range(arguments.rounds):
            rates = {}
            for name, stream in (("whole replies", False), ("streamed", True)):
                before = processor_seconds(namespace)
                rates[name] = served_rate(server, arguments, (name, round), stream)
                spent = sorted(now - before.get(id, 0) for id, now in processor_seconds(namespace).items())
                overheads[name].append(sum(spent[:-2]) / sum(spent))  # The two busiest are the engines.
                if not stream:
                    baseline = independent_rate(round)
            print(f"two independent engines: {baseline:.1f} tokens/s")
            for name, rate in rates.items():
                shares[name].append(rate / baseline)
    for name, each in shares.items():
        print(f"two replicas, {name}: {median(each):.1%} of that ({min(each):.1%}-{max(each):.1%})", end="; ")
        print(f"the driver and Ray took {median(overheads[name]):.1%} of the processor time")


def chat_turn(server: ServerProcess, turn: int, messages: list[dict]) -> dict:
    messages.append({"role": "user", "content": f"Which word is number {turn + 1}?"})
    body = {"messages": messages, "max_tokens": 12, "temperature": 0}
    reply = server.call("POST", "/v1/chat/completions", body)
    messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
    return reply["usage"]


def reused_in_chats(server: ServerProcess, arguments: argparse.Namespace, seed: int) -> tuple[int, int]:
    """The prompt tokens that were reused, and those that earlier turns of the same chats had computed."""
    rng, usages = random.Random(seed), []
    documents = [" ".join(rng.choices(WORDS, k=300)) for _ in range(arguments.chats)]
    chats = [[{"role": "system", "content": document}] for document in documents]
    for turn in range(arguments.turns):
        rng.shuffle(chats)
        with ThreadPoolExecutor(4) as pool:
            usages += pool.map(partial(chat_turn, server, turn), chats)
    reused = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return reused, sum(usage["total_tokens"] - 1 for usage in usages[: -len(chats)])


def router(arguments: argparse.Namespace) -> None:
    """A round has new chats, each on a document of 300 words. A cache has room for two thirds of them."""
    reused, room = {}, arguments.chats * 2 // 3 * 480
    for name in ("prefix", "round-robin"):
        flags = ("--replicas", 2, "--router", name, "--kv-cache-tokens", room, *PLAIN)
        with Namespace() as namespace, ServerProcess(namespace, arguments.model, *flags) as server:
            rounds = [reused_in_chats(server, arguments, seed) for seed in range(arguments.rounds)]
        reused[name], reusable = zip(*rounds, strict=True)
        print(f"{name}: {sum(reused[name])} tokens reused, of {sum(reusable)} from earlier turns", flush=True)
    ratios = [ours / theirs for ours, theirs in zip(*reused.values(), strict=True)]
    print(f"ratio: {median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})")


def hand_off(arguments: argparse.Namespace) -> None:
    """The cost is the whole wait between the first token and the second, with the second's own step."""
    with ExitStack() as stack:
        flags = ["--prefill-replicas", 1, "--decode-replicas", 1, *PLAIN]
        if arguments.two_nodes:
            nodes = stack.enter_context(TwoNodes(cpus=1))
            namespace, flags = nodes.head, [*flags, "--ray-address", nodes.address]
        else:
            namespace = stack.enter_context(Namespace())
        server = stack.enter_context(ServerProcess(namespace, arguments.model, *flags))
        rounds = []
        for round in range(1 + arguments.rounds):
            body = completion(random_prompt(round, arguments.prompt_tokens), 2) | {"logprobs": 0}
            times = server.call("POST", COMPLETIONS, body)["metrics"]
            rounds.append((times["first_token_seconds"] - times["queue_seconds"], times["decode_seconds"]))
        assert server.metric("hand_offs_total", how="pulled") == len(rounds), server.log
        size = server.metric("hand_off_bytes_total") / len(rounds)
    prefill, gap = (median(column) for column in zip(*rounds[1:], strict=True))
    print(f"prefill of {arguments.prompt_tokens} tokens: {prefill * 1000:.0f} ms")
    print(f"hand-off of {size / 1e6:.1f} MB: {gap * 1000:.0f} ms, {gap / prefill:.1%} of that")
    print("each round:", json.dumps([f"{waited / took:.1%}" for took, waited in rounds]))


RUNS = {"replicas": replicas, "router": router, "hand-off": hand_off}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("what", choices=RUNS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, default=16, help="replicas: requests at once")
    parser.add_argument("--tokens", type=int, default=128, help="replicas: in each prompt and each reply")
    parser.add_argument("--chats", type=int, default=12, help="router")
    parser.add_argument("--turns", type=int, default=5, help="router")
    parser.add_argument("--prompt-tokens", type=int, default=1000, help="hand-off")
    parser.add_argument("--two-nodes", action="store_true", help="hand-off: over a veth pair")


def main(arguments: argparse.Namespace) -> None:
    arguments.model = open_source(arguments.model).path
    RUNS[arguments.what](arguments)
