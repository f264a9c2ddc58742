"""The cost of cache operations in a full cache of 10,000 blocks and in one of 100,000.

Run it with `python -m benchmarks cache-operations`. No model is involved: blocks hold nothing.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fleetwing.backends.step import BLOCK_TOKENS
from fleetwing.cache.coordinator import GroupPlan, KVCacheCoordinator
from fleetwing.cache.hashing import TokenHashes
from fleetwing.ir.cache_spec import FullAttentionSpec
from fleetwing.params import Retention, RetentionRange

SIZES = (10_000, 100_000)
ROUNDS, REQUESTS = 7, 300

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
    Workload("miss: evict and store 8 blocks", lambda: text(8), lambda _: text(8)),
    Workload("hit 7 blocks, copy part of 1", lambda: text(8), lambda old: rng.choice(old)[:-9] + text(1)[:9]),
    Workload("all blocks under one parent", lambda: text(1), lambda _: text(1)),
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


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(arguments: argparse.Namespace) -> None:
    print(f"{'microseconds a request':34}{SIZES[0]:>10,}{SIZES[1]:>10,}{'ratio':>8}")
    for name, fill, ask in WORKLOADS:
        caches = [full_cache(size, fill) for size in SIZES]
        rounds = [  # The sizes take turns, so that a busy machine slows both.
            [serve(cache, [ask(old) for _ in range(REQUESTS)]) for cache, old in caches]
            for _ in range(ROUNDS)
        ]
        small, large = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name:34}{small:10.1f}{large:10.1f}{large / small:8.2f}")
