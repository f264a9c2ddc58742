"""Moving a prompt's blocks from a prefill replica to a decode replica. Needs root.

The cost is the whole wait between the first token and the second, with the second's own step.
"""

import argparse
from contextlib import ExitStack
from statistics import median

from support.namespaces import Namespace, TwoNodes
from support.servers import ServerProcess

from benchmarks.cluster import PLAIN, completion, random_prompt
from benchmarks.shared import servers
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.report import Table
from fleetwing.sources import open_source


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="360M", rounds=3, threads=None)
    add_count(parser, "--prompt-tokens", 1000, "in each prompt")
    parser.add_argument("--two-nodes", action="store_true", help="over a veth pair")


def main(arguments: argparse.Namespace) -> None:
    model = open_source(arguments.model).path
    with ExitStack() as stack:
        flags = ["--prefill-replicas", 1, "--decode-replicas", 1, *PLAIN]
        if arguments.two_nodes:
            nodes = stack.enter_context(TwoNodes(cpus=1))
            namespace, flags = nodes.head, [*flags, "--ray-address", nodes.address]
        else:
            namespace = stack.enter_context(Namespace())
        server = stack.enter_context(ServerProcess(namespace, model, *flags))
        rounds = []
        for round in range(1 + arguments.rounds):
            body = completion(random_prompt(round, arguments.prompt_tokens), 2) | {"logprobs": 0}
            times = server.call("POST", servers.TEXT, body)["metrics"]
            rounds.append((times["first_token_seconds"] - times["queue_seconds"], times["decode_seconds"]))
        assert server.metric("hand_offs_total", how="pulled") == len(rounds), server.log
        size = server.metric("hand_off_bytes_total") / len(rounds)
    prefill, gap = (median(column) for column in zip(*rounds[1:], strict=True))
    table = Table("Prompt tokens:", "Prefill:", "Hand-off:", "MB:", "Of the prefill:", "The first time:")
    times = f"{prefill * 1000:,.0f} ms", f"{gap * 1000:,.0f} ms"
    shares = f"{gap / prefill:.1%}", f"{rounds[0][1] / rounds[0][0]:.1%}"
    table.add(f"{arguments.prompt_tokens:,}", *times, f"{size / 1e6:.0f}", *shares)
