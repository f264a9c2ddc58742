"""The flags that mean the same in every benchmark."""

import argparse
from pathlib import Path

from benchmarks.shared.peers import SIZES, model_id
from fleetwing.system import usable_cpus


def positive(text: str) -> int:
    if (value := int(text)) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return value


def add_count(parser: argparse.ArgumentParser, flag: str, default: int, meaning: str) -> None:
    parser.add_argument(flag, type=positive, default=default, metavar="N", help=f"{meaning} ({default})")


def add_model(parser: argparse.ArgumentParser, default: str) -> None:
    """A size becomes its hub id."""
    meaning = f"a hub id, a folder, or a size: {', '.join(SIZES)} ({default})"
    parser.add_argument("--model", type=model_id, default=default, help=meaning)


def add_common(
    parser: argparse.ArgumentParser,
    *,
    model: str | None = None,
    rounds: int | None = None,
    threads: int | None = usable_cpus(),
) -> None:
    """Adds `--json`, and each flag whose default is not None."""
    if model:
        add_model(parser, model)
    if rounds:
        add_count(parser, "--rounds", rounds, "turns that each side takes")
    if threads:
        add_count(parser, "--threads", threads, "for each engine")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the tables and each round here")
