"""Contestants take turns, since a machine's speed drifts. A ratio is always between runs of one round."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import TypeVar

from benchmarks.shared import report

Name = TypeVar("Name")
Figure = TypeVar("Figure")


def take_turns(
    title: str,
    contestants: Mapping[Name, Callable[[], Figure]],
    rounds: int,
    *,
    warm_up: bool = False,
    swap: bool = False,
) -> dict[Name, list[Figure]]:
    """What each gave in each round, which `--json` keeps under the title.

    `warm_up` adds a first round that is not counted, and `swap` runs every other round backwards.
    """
    figures: dict[Name, list[Figure]] = {name: [] for name in contestants}
    for run in contestants.values() if warm_up else ():
        run()
    for round in range(rounds):
        for name in reversed(list(contestants)) if swap and round % 2 else contestants:
            figures[name].append(contestants[name]())
    report.measured[title] = {str(name): own for name, own in figures.items()}
    return figures


def in_new_process(function: Callable[..., Figure], *arguments: object) -> Figure:
    """For a turn that must find nothing loaded, and leave nothing behind."""
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def ratios(one: Sequence[float], other: Sequence[float]) -> list[float]:
    """Round by round."""
    return [a / b for a, b in zip(one, other, strict=True)]
