"""Prompt tokens reused in chats by the prefix router, over round-robin. Needs root.

A round has new chats, each on a document of 300 words. A cache has room for two thirds of them.
"""

import argparse
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from support.namespaces import Namespace
from support.servers import ServerProcess

from benchmarks.cluster import PLAIN
from benchmarks.shared import servers
from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.report import Table, spread
from benchmarks.shared.turns import ratios
from fleetwing.sources import open_source

WORDS = ["river", "stone", "lamp", "winter", "garden", "letter", "market", "window", "forest", "paper"]


def chat_turn(server: ServerProcess, turn: int, messages: list[dict[str, str]]) -> dict[str, Any]:
    messages.append({"role": "user", "content": f"Which word is number {turn + 1}?"})
    body = {"messages": messages, "max_tokens": 12, "temperature": 0}
    reply = server.call("POST", servers.CHAT, body)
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, model="135M", rounds=5, threads=None)
    add_count(parser, "--chats", 12, "in a round")
    add_count(parser, "--turns", 5, "of a chat")


def main(arguments: argparse.Namespace) -> None:
    model, reused, room = open_source(arguments.model).path, {}, arguments.chats * 2 // 3 * 480
    table = Table("Router", "Tokens reused:", "Of those from earlier turns:", "Over round-robin")
    for name in ("round-robin", "prefix"):
        flags = ("--replicas", 2, "--router", name, "--kv-cache-tokens", room, *PLAIN)
        with Namespace() as namespace, ServerProcess(namespace, model, *flags) as server:
            rounds = [reused_in_chats(server, arguments, seed) for seed in range(arguments.rounds)]
        reused[name], reusable = zip(*rounds, strict=True)
        ratio = spread(ratios(reused[name], reused["round-robin"])) if name == "prefix" else ""
        table.add(name, f"{sum(reused[name]):,}", f"{sum(reusable):,}", ratio)
