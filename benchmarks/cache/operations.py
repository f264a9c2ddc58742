"""Microseconds of bookkeeping for a request in a full cache, as the cache grows tenfold.

No model is involved: blocks hold nothing.
"""

import argparse
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.shared.options import add_common, add_count
from benchmarks.shared.report import Table
from benchmarks.shared.turns import take_turns
from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cache.coordinator import GroupPlan, KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes
from fleetwing.ir.cache_spec import FullAttentionSpec
from fleetwing.params import Retention, RetentionRange

REQUESTS = 300

Prompt = list[int]

rng = random.Random(0)


class EmptyBlocks:
    def copy_block(self, group: int, source: int, target: int, tokens: int) -> None:
        pass

    def export_blocks(self, group: int, blocks: Sequence[int]) -> NDArray[np.uint8]:
        return np.empty((len(blocks), 0), np.uint8)

    def import_blocks(self, group: int, blocks: Sequence[int], data: NDArray[np.uint8]) -> None:
        pass


def text(blocks: int) -> Prompt:
    return np.frombuffer(rng.randbytes(2 * blocks * BLOCK_TOKENS), np.uint16).tolist()


class Workload(NamedTuple):
    name: str
    fill: Callable[[], Prompt]  # what the cache is full of
    ask: Callable[[list[Prompt]], Prompt]  # what is timed, given the later half of that


WORKLOADS = [
    Workload("A miss that evicts and stores 8 blocks", lambda: text(8), lambda _: text(8)),
    Workload(
        "A hit on 7 blocks and part of another",
        lambda: text(8),
        lambda old: rng.choice(old)[:-9] + text(1)[:9],
    ),
    Workload("With every block under one parent", lambda: text(1), lambda _: text(1)),
]


def serve(cache: KVCacheCoordinator, prompts: list[Prompt]) -> float:
    """Microseconds to admit, commit and release one request."""
    retentions = [Retention(ranges=[RetentionRange(0, None, priority, 3600)]) for priority in (30, 35, 40)]
    started = time.perf_counter()
    for id, prompt in enumerate(prompts):
        seq = cache.admit(id, TokenHashes(prompt, BLOCK_TOKENS), retention=retentions[id % 3])
        cache.allocate_slots(id, len(prompt) - seq.length)
        cache.commit(id, len(prompt))
        cache.release(id)
        cache.refresh()
    return (time.perf_counter() - started) / len(prompts) * 1e6


def full_cache(size: int, fill: Callable[[], Prompt]) -> tuple[KVCacheCoordinator, list[Prompt]]:
    cache = KVCacheCoordinator(
        [GroupPlan(FullAttentionSpec(), size, size // 10)],
        EmptyBlocks(),
        block_tokens=BLOCK_TOKENS,
        step_tokens=512,
    )
    prompts = []
    while cache.stats().evictions < size // 10:  # until the secondary tier is full too
        prompts += [fill() for _ in range(REQUESTS)]
        serve(cache, prompts[-REQUESTS:])
    return cache, prompts[len(prompts) // 2 :]


def timed(ask: Callable[[list[Prompt]], Prompt], cache: KVCacheCoordinator, old: list[Prompt]) -> float:
    return serve(cache, [ask(old) for _ in range(REQUESTS)])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_common(parser, rounds=7, threads=None)
    add_count(parser, "--blocks", 10_000, "in the smaller cache")


def main(arguments: argparse.Namespace) -> None:
    sizes = arguments.blocks, 10 * arguments.blocks
    table = Table("Request", *(f"{size:,} blocks:" for size in sizes), "Ratio:")
    for name, fill, ask in WORKLOADS:
        runs = {size: partial(timed, ask, *full_cache(size, fill)) for size in sizes}
        small, large = map(median, take_turns(name, runs, arguments.rounds).values())
        table.add(name, f"{small:.0f}", f"{large:.0f}", f"{large / small:.2f}")
